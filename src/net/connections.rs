//! Takes one sandbox's connections, holds their number, and ends them with the sandbox.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::io::AsyncWriteExt;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

/// More wait in the backlog, so one sandbox can't use up the broker's descriptors.
const MAX_CONNECTIONS: u64 = 4096;
const BUFFER_BYTES: usize = 64 << 10;
/// How long a run's result waits for what the run has sent to be delivered.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Connections {
    places: Arc<Semaphore>,
    /// Fires when the run's processes have gone.
    run_ended: CancellationToken,
    /// Fires when its result is made.
    closed: CancellationToken,
    last_work: TaskTracker,
}

/// While it is held, an ended run's result waits.
pub struct LastWork {
    pub run_ended: CancellationToken,
    _token: TaskTrackerToken,
}

impl Connections {
    pub fn new() -> Self {
        // Each takes two descriptors, and half of them are left for everything else.
        let room = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
        Self {
            places: Arc::new(Semaphore::new(room.clamp(256, MAX_CONNECTIONS) as usize)),
            run_ended: CancellationToken::new(),
            closed: CancellationToken::new(),
            last_work: TaskTracker::new(),
        }
    }

    pub fn last_work(&self) -> LastWork {
        LastWork {
            run_ended: self.run_ended.clone(),
            _token: self.last_work.token(),
        }
    }

    /// Serves each connection to `listener`. Dropping this closes only the listener.
    pub async fn accept<F>(self, listener: TcpListener, serve: impl Fn(TcpStream) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        while let Some((stream, place)) = self.next(&listener).await {
            self.spawn(serve(stream), place);
        }
    }

    /// The same for a client that may send something and exit without waiting for an answer.
    pub fn deliver<F, S>(
        self,
        listener: TcpListener,
        serve: S,
    ) -> impl Future<Output = ()> + use<F, S>
    where
        F: Future<Output = ()> + Send + 'static,
        S: Fn(TcpStream, LastWork) -> F,
    {
        // Taken now, since the run could end before the future is first polled.
        let backlog = self.last_work();
        async move {
            while let Some(Some((stream, place))) = backlog
                .run_ended
                .run_until_cancelled(self.next(&listener))
                .await
            {
                self.spawn(serve(stream, self.last_work()), place);
            }
            // Asked directly, since the event loop may not have heard of the last ones yet.
            let Ok(listener) = listener.into_std() else {
                return;
            };
            while let Ok((stream, _)) = listener.accept()
                && let Ok(stream) = stream
                    .set_nonblocking(true)
                    .and_then(|()| TcpStream::from_std(stream))
                && let Ok(place) = Arc::clone(&self.places).acquire_owned().await
            {
                self.spawn(serve(stream, self.last_work()), place);
            }
        }
    }

    /// Safe to cancel.
    async fn next(&self, listener: &TcpListener) -> Option<(TcpStream, OwnedSemaphorePermit)> {
        loop {
            let place = Arc::clone(&self.places).acquire_owned().await.ok()?;
            match listener.accept().await {
                Ok((stream, _)) => {
                    let _ = stream.set_nodelay(true);
                    return Some((stream, place));
                }
                // Most likely out of descriptors, which takes a while to pass.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    fn spawn(
        &self,
        connection: impl Future<Output = ()> + Send + 'static,
        place: OwnedSemaphorePermit,
    ) {
        let connection = self.closed.clone().run_until_cancelled_owned(connection);
        tokio::spawn(async move {
            connection.await;
            drop(place);
        });
    }

    /// Waits for the last work of a run whose processes have gone.
    pub async fn finish(&self) {
        self.run_ended.cancel();
        self.last_work.close();
        let _ = tokio::time::timeout(DELIVERY_TIMEOUT, self.last_work.wait()).await;
    }

    pub fn close(&self) {
        self.closed.cancel();
    }
}

pub fn adopt(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// Copies both ways until both have ended. `sending` is dropped when `client` has no more to say.
pub async fn splice(mut client: TcpStream, mut server: TcpStream, sending: Option<LastWork>) {
    let (from_client, to_client) = client.split();
    let (from_server, to_server) = server.split();
    let outwards = async {
        let _sending = sending;
        copy(from_client, to_server).await
    };
    // A peer sees for itself that its connection broke.
    let _ = tokio::try_join!(outwards, copy(from_server, to_client));
}

/// Fails only if `from` does. A peer that takes no more may still have an answer to be read.
async fn copy(from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
    loop {
        from.readable().await?;
        // Only for as long as there is something in it, since most connections are idle.
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        match from.try_read_buf(&mut buffer) {
            Ok(0) => return to.shutdown().await.or(Ok(())),
            Ok(_) if to.write_all(&buffer).await.is_err() => return Ok(()),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
    }
}

/// Closes a connection so that its client sees an error, and not an empty answer.
pub fn reset(client: TcpStream) {
    let _ = client.set_zero_linger();
}
