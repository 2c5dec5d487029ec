//! What has happened to a path between the loss of its cover and the next one.
//!
//! Events name no writer. But a run can't replace a mount point, so the save that displaced the
//! cover is the host's. Whatever came after it could be anyone's.

use std::time::{Duration, Instant};

use nix::sys::inotify::AddWatchFlags as Kind;

/// An editor removes a file and makes the new one within this time.
const LONGEST_SAVE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Gap {
    /// How often something was put at the path, less the times that a cover was in the way.
    arrivals: i32,
    removed: Option<Instant>,
    /// Whether the save that made the file has yet to close it.
    is_being_saved: bool,
    /// How often the file was written in place after a save.
    pub writes: usize,
    /// Something came that was no part of the host's save, or events were lost.
    pub is_foreign: bool,
}

impl Gap {
    pub fn note(&mut self, kind: Kind) {
        if kind.intersects(Kind::IN_CREATE | Kind::IN_MOVED_TO) {
            self.arrivals += 1;
            self.is_being_saved = kind.contains(Kind::IN_CREATE);
            self.is_foreign |= self
                .removed
                .take()
                .is_some_and(|time| time.elapsed() > LONGEST_SAVE);
        } else if kind.intersects(Kind::IN_DELETE | Kind::IN_MOVED_FROM) {
            self.removed = Some(Instant::now());
        } else if kind.contains(Kind::IN_CLOSE_WRITE) {
            self.is_being_saved = false;
        } else if self.is_open() && !self.is_being_saved {
            self.writes += 1;
        }
    }

    /// The path was covered, and the host has replaced it again.
    pub fn excuse_one_arrival(&mut self) {
        self.arrivals -= 1;
    }

    pub fn is_open(&self) -> bool {
        self.arrivals > 0 || self.removed.is_some()
    }

    /// Whether it saw one save and nothing else.
    pub fn is_only_a_save(&self) -> bool {
        self.arrivals == 1 && !self.has_further_change() && !self.is_foreign
    }

    pub fn has_further_change(&self) -> bool {
        self.arrivals > 1 || self.writes > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_only_a_save(events: &[Kind]) -> bool {
        let mut gap = Gap::default();
        events.iter().for_each(|kind| gap.note(*kind));
        gap.is_only_a_save()
    }

    #[test]
    fn one_save_is_the_hosts_and_anything_more_is_doubtful() {
        let write = [Kind::IN_MODIFY, Kind::IN_CLOSE_WRITE];
        let renamed = [&write[..], &[Kind::IN_MOVED_TO]].concat();
        let made_anew = [&[Kind::IN_MOVED_FROM, Kind::IN_CREATE], &write[..]].concat();
        for save in [renamed, made_anew] {
            assert!(is_only_a_save(&save));
            assert!(!is_only_a_save(&[&save, &write[..]].concat()));
            assert!(!is_only_a_save(&[&save[..], &[Kind::IN_MOVED_TO]].concat()));
        }
        assert!(!is_only_a_save(&[]));
    }
}
