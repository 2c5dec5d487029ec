//! What a caller sends to a running job, and the queue in which it waits to be read.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::keys::Key;
use crate::api::{ByteSize, Code, Error, JobId, Result};

/// So much may wait for a job that does not read.
const MAX_WAITING_BYTES: usize = 1 << 20;
/// What one input takes besides its text.
const OVERHEAD_BYTES: usize = 256;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Input {
    pub text: String,
    /// Pressed after the text.
    pub keys: Vec<Key>,
    pub eof: bool,
}

/// Whoever takes it says through `verdict` whether the job gets it.
pub struct Delivery {
    pub input: Input,
    pub verdict: oneshot::Sender<Result<()>>,
    /// Its place in the queue, which it has until the job has read it.
    pub room: OwnedSemaphorePermit,
}

#[derive(Clone)]
pub struct Inbox {
    deliveries: mpsc::UnboundedSender<Delivery>,
    room: Arc<Semaphore>,
}

pub type Deliveries = mpsc::UnboundedReceiver<Delivery>;

impl Inbox {
    pub fn new() -> (Self, Deliveries) {
        let (deliveries, receiver) = mpsc::unbounded_channel();
        let room = Arc::new(Semaphore::new(MAX_WAITING_BYTES + OVERHEAD_BYTES));
        (Self { deliveries, room }, receiver)
    }

    pub async fn deliver(&self, id: JobId, input: Input) -> Result<()> {
        let size = input.text.len() + input.keys.len() * size_of::<Key>();
        if size > MAX_WAITING_BYTES {
            let limit = ByteSize(MAX_WAITING_BYTES as u64);
            return Err(Code::TooLarge
                .because(format_args!("`text` is larger than {limit}"))
                .fix("put it in a file"));
        }
        let room = Arc::clone(&self.room)
            .try_acquire_many_owned((size + OVERHEAD_BYTES) as u32)
            .map_err(|_| {
                Code::Busy
                    .because(format_args!(
                        "{id} has not read its earlier input, so this was not sent"
                    ))
                    .fix("wait, or use job_kill")
            })?;
        let (verdict, answer) = oneshot::channel();
        let _ = self.deliveries.send(Delivery {
            input,
            verdict,
            room,
        });
        answer.await.unwrap_or_else(|_| Err(has_ended(id)))
    }
}

pub fn has_ended(id: JobId) -> Error {
    Code::Conflict
        .because(format_args!(
            "{id} has ended, or is about to, so it takes no input"
        ))
        .fix("see job_wait for its result; an agent can then go on with `resume`")
}

pub fn takes_none(id: JobId, is_agent: bool) -> Error {
    if is_agent {
        let error = format!("the agent of {id} can't take a message while it works");
        return Code::InvalidArgument.because(error).fix(
            "wait for the job or end it, and then `resume` it with your message as the prompt",
        );
    }
    Code::InvalidArgument
        .because(format_args!("{id} takes no input"))
        .fix("start the command by exec with `tty: true`")
}
