//! Values that are kept for as long as nothing changes that was read to make them.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::memory::{Mark, Memory};

const MAX_VALUES: usize = 32;

thread_local! {
    /// What this thread has read since its innermost [`record`] began.
    static RECORDING: RefCell<Option<Recording>> = const { RefCell::new(None) };
    static IS_UNRECORDED: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
struct Recording {
    marks: Vec<Mark>,
    /// Something was read that can change unseen.
    has_blind_spot: bool,
}

/// All that one value was made from.
#[derive(Clone)]
pub struct Basis(Option<Arc<Marks>>);

struct Marks {
    all: Vec<Mark>,
    /// The memory's [generation](Memory::generation) in which they were last found whole.
    checked: AtomicU64,
}

/// The value that was used last comes last.
pub struct Memo<K, V>(Mutex<Vec<(K, V, Basis)>>);

/// Notes what `work` reads through this module.
pub fn record<T>(work: impl FnOnce() -> T) -> (T, Basis) {
    // Or it could be given a listing that an event has outdated.
    let is_possible = Memory::caught_up().is_some();
    let (value, recording) = with_recording(is_possible.then(Recording::default), work);
    let whole = recording.filter(|recording| !recording.has_blind_spot);
    let basis = Basis(whole.map(|Recording { mut marks, .. }| {
        marks.sort_unstable_by_key(Mark::as_ptr);
        marks.dedup_by_key(|mark| mark.as_ptr());
        marks.shrink_to_fit();
        Arc::new(Marks {
            all: marks,
            checked: AtomicU64::new(0),
        })
    }));
    basis.pass_on();
    (value, basis)
}

/// Has `work` read everything from the host itself, and find nothing in a [`Memo`].
pub fn unrecorded<T>(work: impl FnOnce() -> T) -> T {
    IS_UNRECORDED.set(true);
    let (value, _) = with_recording(None, work);
    IS_UNRECORDED.set(false);
    value
}

/// Whether what this thread is making can still be kept.
pub fn is_recording() -> bool {
    RECORDING.with_borrow(|recording| recording.as_ref().is_some_and(|it| !it.has_blind_spot))
}

fn with_recording<T>(own: Option<Recording>, work: impl FnOnce() -> T) -> (T, Option<Recording>) {
    /// Puts the enclosing recording back, also after a panic.
    struct Enclosing(Option<Recording>);
    impl Drop for Enclosing {
        fn drop(&mut self) {
            RECORDING.set(self.0.take());
        }
    }
    let _enclosing = Enclosing(RECORDING.replace(own));
    (work(), RECORDING.take())
}

/// If that is of any use, has `watch` add the marks of a read that is about to be made.
pub(super) fn note<T>(watch: impl FnOnce(&mut Memory, &mut Vec<Mark>) -> Option<T>) {
    is_recording().then(|| note_always(watch));
}

/// The same if this thread is recording at all.
pub(super) fn note_always<T>(
    watch: impl FnOnce(&mut Memory, &mut Vec<Mark>) -> Option<T>,
) -> Option<T> {
    RECORDING.with_borrow_mut(|recording| {
        let recording = recording.as_mut()?;
        let watched =
            Memory::lock().and_then(|mut memory| watch(&mut memory, &mut recording.marks));
        recording.has_blind_spot |= watched.is_none();
        watched
    })
}

impl Basis {
    /// Whether all of it is known to be unchanged, up to this moment.
    pub fn holds(&self) -> bool {
        let Some((marks, memory)) = self.0.as_ref().zip(Memory::caught_up()) else {
            return false;
        };
        let holds = marks.checked.load(Ordering::Relaxed) == memory.generation
            || marks.all.iter().all(|mark| mark.strong_count() > 0);
        if holds {
            marks.checked.store(memory.generation, Ordering::Relaxed);
        }
        holds
    }

    /// What is made from a value depends on all that the value does.
    fn pass_on(&self) {
        note(|_, marks| self.0.as_ref().map(|own| marks.extend_from_slice(&own.all)));
    }
}

impl<K: PartialEq, V: Clone> Memo<K, V> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// The value for `key`, if one is kept and still holds.
    pub fn find(&self, key: &K) -> Option<(V, Basis)> {
        let mut values = self.0.lock();
        let position = values.iter().position(|(other, ..)| other == key)?;
        let (key, value, basis) = values.remove(position);
        basis.holds().then(|| {
            basis.pass_on();
            values.push((key, value.clone(), basis.clone()));
            (value, basis)
        })
    }

    pub fn keep(&self, key: K, value: V, basis: Basis) {
        let mut values = self.0.lock();
        values.retain(|(other, ..)| *other != key);
        if values.len() == MAX_VALUES {
            values.remove(0);
        }
        values.extend(basis.0.is_some().then_some((key, value, basis)));
    }

    pub fn get(&self, key: K, make: impl FnOnce() -> V) -> (V, Basis) {
        if IS_UNRECORDED.get() {
            return (make(), Basis(None));
        }
        self.find(&key).unwrap_or_else(|| {
            let (value, basis) = record(make);
            self.keep(key, value.clone(), basis.clone());
            (value, basis)
        })
    }
}

impl<K: PartialEq, V: Clone> Default for Memo<K, V> {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::path::Path;

    use proptest::prelude::*;

    use super::*;
    use crate::host;

    /// What each kind of read says of `path`.
    fn look(path: &Path) -> String {
        let kinds = (
            host::is_link(path),
            host::is_folder(path),
            host::exists(path),
        );
        let beneath = Vec::from_iter(host::files_beneath(path));
        format!(
            "{kinds:?} {:?} {:?} {beneath:?}",
            host::read_link(path).ok(),
            host::read(path).ok()
        )
    }

    #[test]
    fn a_value_is_kept_until_what_it_has_read_changes() {
        host::start_remembering();
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let file = folder.path().join("file");
        let (_, basis) = record(|| record(|| host::read(&file)));
        fs::write(folder.path().join("other"), "").unwrap();
        assert!(basis.holds());
        fs::write(&file, "").unwrap();
        assert!(!basis.holds());
        let short_of_descriptors =
            || host::vetted::<()>(Err(std::io::Error::from_raw_os_error(libc::EMFILE)));
        assert!(!record(short_of_descriptors).1.holds());
        let holds = |path: &str| record(|| host::exists(Path::new(path))).1.holds();
        assert!(holds("/sys/devices/system/cpu") && !holds("/proc/self"));
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(200))]

        #[test]
        fn a_kept_value_is_what_a_new_look_finds(
            steps in prop::collection::vec((0..8, "[ab](/[ab]){0,2}", "[ab](/[ab]){0,2}"), 1..40)
        ) {
            host::start_remembering();
            let folder = tempfile::tempdir_in("/dev/shm").unwrap();
            let memo = Memo::new();
            for (step, (kind, one, other)) in steps.into_iter().enumerate() {
                let [one, other] = [one, other].map(|name| folder.path().join(name));
                let _ = match kind {
                    0 | 1 => fs::create_dir_all(one),
                    2 | 3 => fs::write(one, step.to_string()),
                    4 => fs::rename(one, other),
                    5 => symlink(one, other),
                    6 => fs::hard_link(one, other),
                    _ => fs::remove_file(&one).or_else(|_| fs::remove_dir_all(&one)),
                };
                for name in ["a", "b/a", "a/b/a", "b/../a/b"] {
                    let path = folder.path().join(name);
                    prop_assert_eq!(memo.get(name, || look(&path)).0, look(&path));
                }
            }
        }
    }
}
