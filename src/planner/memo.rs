//! Remembers what was made from some files for as long as none of them changes.
//!
//! Every call is planned afresh, and parsing the user's files each time would be most of the work.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::api::Timestamp;

const MAX_ENTRIES: usize = 32;
/// A file can change twice within one tick of its file system's clock, and then keeps its time.
const LONGEST_TICK: Duration = Duration::from_secs(2);

/// The oldest entry comes first.
pub struct Memo<K, V>(Mutex<Vec<Arc<Entry<K, V>>>>);

struct Entry<K, V> {
    key: K,
    inputs: Inputs,
    value: Arc<V>,
}

/// The files that a value is made from, present or not.
#[derive(Default)]
pub struct Inputs(Vec<(PathBuf, Option<Stamp>)>);

#[derive(PartialEq)]
struct Stamp {
    device: u64,
    inode: u64,
    changed: (i64, i64),
}

impl<K: PartialEq, V> Memo<K, V> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn get(&self, key: K, make: impl FnOnce(&mut Inputs) -> V) -> Arc<V> {
        let known = self.0.lock().iter().find(|entry| entry.key == key).cloned();
        if let Some(entry) = known.filter(|entry| entry.inputs.are_unchanged()) {
            return Arc::clone(&entry.value);
        }
        let mut inputs = Inputs::default();
        let settled = Timestamp::ago(LONGEST_TICK).0 / 1000;
        let value = Arc::new(make(&mut inputs));
        let mut entries = self.0.lock();
        entries.retain(|entry| entry.key != key);
        if inputs
            .0
            .iter()
            .flat_map(|(_, stamp)| stamp)
            .all(|stamp| stamp.changed.0 < settled)
        {
            if entries.len() == MAX_ENTRIES {
                entries.remove(0);
            }
            entries.push(Arc::new(Entry {
                key,
                inputs,
                value: Arc::clone(&value),
            }));
        }
        value
    }
}

impl Inputs {
    /// Call it before reading `path`. Returns whether anything is there.
    pub fn add(&mut self, path: &Path) -> bool {
        let stamp = Stamp::of(path);
        let exists = stamp.is_some();
        self.0.push((path.to_owned(), stamp));
        exists
    }

    fn are_unchanged(&self) -> bool {
        self.0.iter().all(|(path, then)| Stamp::of(path) == *then)
    }
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        Some(Self {
            device: file.dev(),
            inode: file.ino(),
            changed: (file.ctime(), file.ctime_nsec()),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_value_is_made_again_only_when_an_input_has_changed_or_is_too_new_to_tell() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        let memo = Memo::new();
        let read = || {
            memo.get((), |inputs| {
                inputs.add(Path::new("/bin/sh"));
                inputs.add(&file);
                fs::read_to_string(&file).unwrap_or_default()
            })
        };
        assert!(Arc::ptr_eq(&read(), &read()));
        for text in ["one", "two"] {
            fs::write(&file, text).unwrap();
            assert_eq!(*read(), text);
        }
        assert!(!Arc::ptr_eq(&read(), &read()));
    }
}
