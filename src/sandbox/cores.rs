//! A hint for the scheduler, which would often make a thread that has just woken wait for its waker's core.

use nix::sched::{sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

/// Has `thread` go on at another core than this one, if there is one, and leaves it free to use them all.
/// `wake` is always called.
pub fn elsewhere(thread: Pid, wake: impl FnOnce()) {
    let narrow = || {
        let allowed = sched_getaffinity(thread)?;
        let mut others = allowed;
        others.unset(sched_getcpu()?)?;
        sched_setaffinity(thread, &others).map(|()| allowed)
    };
    let allowed = narrow();
    wake();
    let _ = allowed.and_then(|allowed| sched_setaffinity(thread, &allowed));
}
