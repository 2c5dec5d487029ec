//! Work on many files: it uses several threads, says how far it is, and can be cancelled.

use std::io;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// Each thread gets at least this many files, and a run of neighbours, so that few share a folder.
const LEAST_SHARE: usize = 200;
const MAX_THREADS: usize = 8;

#[derive(Default)]
pub struct Progress {
    done: AtomicUsize,
    is_cancelled: AtomicBool,
}

impl Progress {
    /// How many files have been copied or linked.
    pub fn done(&self) -> usize {
        self.done.load(Relaxed)
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub(super) fn step(&self) -> io::Result<()> {
        self.done.fetch_add(1, Relaxed);
        match self.is_cancelled.load(Relaxed) {
            true => Err(io::Error::other("it was cancelled")),
            false => Ok(()),
        }
    }

    pub(super) fn for_each<T: Send>(
        &self,
        items: &mut [T],
        work: impl Fn(&mut T) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let share = items
            .len()
            .div_ceil(threads.min(MAX_THREADS))
            .max(LEAST_SHARE);
        let work_on = |part: &mut [T]| {
            part.iter_mut()
                .try_for_each(|item| self.step().and_then(|()| work(item)))
        };
        let mut parts = items.chunks_mut(share);
        let own = parts.next().unwrap_or_default();
        std::thread::scope(|scope| {
            let spawn = |part| std::thread::Builder::new().spawn_scoped(scope, || work_on(part));
            let others: io::Result<Vec<_>> = parts.map(spawn).collect();
            work_on(own)?;
            others?
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }
}
