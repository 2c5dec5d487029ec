//! Gemini CLI's attempts at one reply of the model's. It asks again if a reply is cut, blocked or
//! malformed. When it gives up, it ends the turn as if all were well.

/// After this many it gives up.
const MAX_RETRIES: usize = 3;

#[derive(Default)]
pub struct Retries {
    has_retried: bool,
    /// The current attempt has come to its end, which it shows by reporting its usage.
    is_whole: bool,
    /// How many whole replies it has turned down.
    rejected: usize,
}

impl Retries {
    pub fn note_usage(&mut self) {
        self.is_whole = true;
    }

    pub fn note_retry(&mut self) {
        self.has_retried = true;
        self.rejected += usize::from(std::mem::take(&mut self.is_whole));
    }

    /// It does not say whether it has turned down its last attempt too. That is taken to be so if
    /// it has turned down all the others.
    pub fn have_failed(&self) -> bool {
        self.has_retried && (!self.is_whole || self.rejected >= MAX_RETRIES)
    }
}
