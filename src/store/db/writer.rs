//! The thread on which a server writes to the database, so that a lock or a slow disk never stalls
//! its event loop.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::api::{Code, Context, Result};
use crate::store::{BUSY_TIMEOUT, Store};

type Write = Box<dyn FnOnce(&Store) + Send>;

/// Does writes one after the other, in the order in which they were handed in.
#[derive(Clone)]
pub struct Writer(Sender<Write>);

impl Writer {
    /// The thread ends when the last clone is dropped.
    pub fn start(store: Arc<Store>) -> Result<Self> {
        let (sender, writes) = std::sync::mpsc::channel::<Write>();
        let work = move || {
            for write in writes {
                // One that panics drops its answer, which tells its caller.
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| write(&store)));
            }
        };
        std::thread::Builder::new()
            .name("database".into())
            .spawn(work)
            .cannot("start the database's thread")?;
        Ok(Self(sender))
    }

    /// Hands `write` in at once. It is done whether or not the future is awaited.
    pub fn submit<T, F>(&self, write: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Store) -> Result<T> + Send + 'static,
    {
        let (answer, answered) = oneshot::channel();
        let deadline = Instant::now() + BUSY_TIMEOUT;
        let _ = self.0.send(Box::new(move |store| {
            // Its time in the queue counts, or each write would wait for a lock anew.
            store.wait_for_locks(
                deadline
                    .saturating_duration_since(Instant::now())
                    .max(LEAST_BUSY_TIMEOUT),
            );
            let _ = answer.send(write(store));
        }));
        async {
            answered.await.unwrap_or_else(|_| {
                Err(Code::Internal.because("cordon hit a bug in a write to its database"))
            })
        }
    }
}

/// Enough for another process's ordinary commit.
const LEAST_BUSY_TIMEOUT: Duration = Duration::from_millis(100);
