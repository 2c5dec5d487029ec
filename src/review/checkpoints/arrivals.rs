//! Tells a file that a job has made from one that was only moved there, out of bulk or from outside
//! the workspace. No checkpoint could put that back where it came from, so an undo leaves it.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::changes::is_removed_bulk;
use crate::api::Timestamp;
use crate::workspace::snapshot::{Differences, Hash, Item, Node, Tree};

/// The clock of files lags behind the real one.
const LAG_MS: u64 = 20;

pub struct Arrivals {
    checkpoint: SystemTime,
    /// The content that the job has removed or replaced.
    known: std::collections::HashSet<Hash>,
    has_removed_bulk: bool,
}

impl Arrivals {
    pub fn new(checkpoint: Timestamp, differences: &Differences) -> io::Result<Self> {
        let olds = differences.values().filter_map(|[old, _]| old.as_ref());
        let known = olds.map(content_of).filter_map(Result::transpose);
        let millis = (checkpoint.0 as u64).saturating_sub(LAG_MS);
        Ok(Self {
            checkpoint: SystemTime::UNIX_EPOCH + Duration::from_millis(millis),
            known: known.collect::<io::Result<_>>()?,
            has_removed_bulk: differences
                .values()
                .any(|it| is_removed_bulk(it.each_ref())),
        })
    }

    /// `new` is what the job has added at `path`.
    pub fn has(&self, host: &Tree, path: &Path, new: &Item) -> io::Result<bool> {
        if content_of(new)?.is_none_or(|hash| self.known.contains(&hash)) {
            return Ok(false);
        }
        let Some(found) = host.find(path)?.map(|it| it.metadata()).transpose()? else {
            return Ok(false);
        };
        let is_old = |time: io::Result<SystemTime>| time.is_ok_and(|it| it < self.checkpoint);
        // Otherwise it is rather a known file that was renamed and edited, or a further name of one.
        let is_untouched = is_old(found.modified()) && found.nlink() == 1;
        Ok(is_old(found.created()) && (is_untouched || self.has_removed_bulk))
    }
}

fn content_of(item: &Item) -> io::Result<Option<Hash>> {
    match item.node() {
        Some(Node::Link { target }) => Hash::of(target.0.as_os_str().as_encoded_bytes()).map(Some),
        _ => Ok(item.kind.hash()),
    }
}
