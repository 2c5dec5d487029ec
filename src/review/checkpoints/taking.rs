//! Takes the state of a workspace, with one tracker for each that this process has in use.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cordon_policy::config::Account;
use cordon_policy::config::file::Config;
use cordon_policy::paths::Resolved;
use cordon_policy::planner::Planned;
use parking_lot::Mutex;

use super::super::views::sweep_now;
use super::reach::Reach;
use crate::api::text::name_for;
use crate::api::{Code, Context, Error, Name, Result};
use crate::store::Store;
use crate::workspace::snapshot::{Judge, Objects, Progress, State, Subject, Tracker};

/// Beyond these, the tracker that was used longest ago is dropped.
const MAX_IDLE: usize = 4;
/// A workspace that does not fit takes at most this part of the time in further attempts.
const RETRY_FACTOR: u32 = 20;
/// What a look at one path takes, times the factor by which a job must be longer than all of them.
const UNNOTICED_PER_PATH: Duration = Duration::from_micros(20);
const UNFIT: &str = "unfit";

pub struct Checkpoints {
    pub(super) store: Arc<Store>,
    /// The one that was used last comes last.
    followed: Mutex<Vec<Arc<Followed>>>,
    /// What this process has stored since it last swept.
    added_bytes: AtomicU64,
}

/// A workspace, as the calls that leave out the same see it.
pub struct Followed {
    key: Key,
    inner: Mutex<Following>,
}

#[derive(PartialEq)]
struct Key {
    folders: Vec<PathBuf>,
    hide_rules: Vec<String>,
    other_projects: BTreeSet<PathBuf>,
}

struct Following {
    tracker: Tracker,
    hidden: BTreeSet<PathBuf>,
    /// That of the last call. While a call has the same, the workspace is still the same folder.
    plan: Weak<Planned>,
    /// Until when it is known not to fit.
    unfit: Option<(Instant, Error)>,
}

/// While it lasts, its content can't be swept away. So keep it until the state is recorded.
pub struct Taken {
    pub state: State,
    pub objects: Objects,
}

impl Checkpoints {
    pub fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            followed: Mutex::default(),
            added_bytes: 0.into(),
        }
    }

    /// The state before a call with this plan, if that is known without a look at the disk.
    pub(super) fn at_once(
        &self,
        planned: &Arc<Planned>,
        workspace: &Path,
    ) -> Option<(Arc<Followed>, State)> {
        let all = self.followed.lock();
        let mut own = all.iter().rev().filter(|it| it.key.folders[0] == workspace);
        own.find_map(|followed| {
            let mut inner = followed.inner.try_lock()?;
            (inner.plan.as_ptr() == Arc::as_ptr(planned)).then_some(())?;
            Some((Arc::clone(followed), inner.tracker.at_once(Judge::Rules)?))
        })
    }

    /// Takes the state before a call. This and all that follows can block.
    pub fn take_before(
        &self,
        reach: &Reach,
        progress: &Progress,
    ) -> Result<(Arc<Followed>, Taken)> {
        let mark = self.stamps_of(reach.workspace()).with_extension(UNFIT);
        let tell_doctor = |error: &Error| {
            let facts = (Name(reach.workspace().to_owned()), error.summary());
            let _ = std::fs::write(&mark, serde_json::json!(facts).to_string());
        };
        if let Some(error) = refusal_of(reach.workspace(), reach.context.account()) {
            if !mark.exists() {
                tell_doctor(&error);
            }
            return Err(error);
        }
        let followed = self.follow(reach);
        let mut inner = followed.inner.lock();
        if let Some((_, error)) = inner
            .unfit
            .as_ref()
            .filter(|(until, _)| Instant::now() < *until)
        {
            return Err(error.clone());
        }
        let Following {
            tracker,
            hidden,
            plan,
            ..
        } = &mut *inner;
        hidden
            .symmetric_difference(&reach.hidden)
            .for_each(|path| tracker.judge_anew(path));
        hidden.clone_from(&reach.hidden);
        // The list has it, and so does each job that is under way.
        if Arc::strong_count(&followed) == 2 {
            tracker.note_no_runs();
        }
        *plan = Weak::new();

        let began = Instant::now();
        let is_first = tracker.paths() == 0;
        let taken = self.take(tracker, reach, Judge::Rules, progress);
        match &taken {
            Ok(_) => {
                inner.plan = Arc::downgrade(&reach.planned);
                if inner.unfit.take().is_some() || is_first {
                    let _ = std::fs::remove_file(&mark);
                }
            }
            Err(error) if error.code == Code::TooLarge => {
                tell_doctor(error);
                inner.unfit = Some((began + began.elapsed() * RETRY_FACTOR, error.clone()));
            }
            Err(_) => {}
        }
        drop(inner);
        Ok((followed, taken?))
    }

    /// Takes a state that can be compared with `earlier`. A job that has lasted for `duration` may
    /// be long enough for a look at every file to go unnoticed.
    pub(super) fn take_later(
        &self,
        followed: &Followed,
        reach: &Reach,
        earlier: State,
        duration: Duration,
    ) -> Result<Taken> {
        let tracker = &mut followed.inner.lock().tracker;
        if affords_check(tracker, duration) {
            tracker.distrust_events();
        }
        self.take(tracker, reach, Judge::Like(earlier), &Progress::default())
    }

    /// A tracker that looks at every file each time.
    pub(super) fn passing_tracker(&self, folders: &[PathBuf]) -> Tracker {
        Tracker::new(folders, self.stamps_of(&folders[0]), false)
    }

    pub(super) fn take(
        &self,
        tracker: &mut Tracker,
        reach: &Reach,
        judge: Judge,
        progress: &Progress,
    ) -> Result<Taken> {
        let context = &reach.context;
        let objects = self.objects()?;
        let subject = Subject {
            account: context.account(),
            repository: reach.project.repository.as_ref(),
            hides: &|path| reach.leaves_out(path),
            objects: &objects,
            progress,
            max_bytes: context.settings.config.checkpoints.max_bytes.0,
        };
        let (state, added) = match tracker.take(&subject, judge) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::FileTooLarge | io::ErrorKind::StorageFull
                ) =>
            {
                return Err(
                    Code::TooLarge.because(format_args!("the workspace does not fit: {error}"))
                );
            }
            other => other.cannot(format_args!("save {}", reach.workspace().display()))?,
        };
        self.added_bytes.fetch_add(added, Relaxed);
        Ok(Taken { state, objects })
    }

    pub(super) fn objects(&self) -> Result<Objects> {
        Objects::open(self.store.objects_folder()).cannot("open cordon's objects")
    }

    /// Sweeps once there is a sixteenth of the allowance to gain. Call it without a [`Taken`].
    pub fn keep_within(&self, config: &Config) {
        if self.added_bytes.load(Relaxed) > config.checkpoints.max_bytes.0 / 16
            && sweep_now(&self.store, Some(config))
        {
            self.added_bytes.store(0, Relaxed);
        }
    }

    fn follow(&self, reach: &Reach) -> Arc<Followed> {
        let key = Key {
            folders: reach.folders(),
            hide_rules: reach.hide_rules(),
            other_projects: reach.other_projects.clone(),
        };
        let mut all = self.followed.lock();
        let followed = match all.iter().position(|it| it.key == key) {
            Some(position) => all.remove(position),
            None => {
                let inner = Following {
                    tracker: Tracker::new(&key.folders, self.stamps_of(reach.workspace()), true),
                    hidden: BTreeSet::new(),
                    plan: Weak::new(),
                    unfit: None,
                };
                Arc::new(Followed {
                    key,
                    inner: inner.into(),
                })
            }
        };
        let is_idle = |it: &Arc<Followed>| Arc::strong_count(it) == 1;
        let is_crowded = all.iter().filter(|it| is_idle(it)).count() >= MAX_IDLE;
        let oldest = all.iter().position(is_idle).filter(|_| is_crowded);
        let dropped = oldest.map(|position| all.remove(position));
        all.push(Arc::clone(&followed));
        // It takes a while, and the event loop may want the list.
        drop(all);
        drop(dropped);
        followed
    }

    fn stamps_of(&self, workspace: &Path) -> PathBuf {
        self.store.stamps_folder().join(name_for(workspace))
    }
}

impl Followed {
    /// Whether [`Checkpoints::take_later`] is known to find the same state.
    pub(super) fn is_still(&self, earlier: State, duration: Duration) -> bool {
        self.inner.try_lock().is_some_and(|mut inner| {
            let now = inner.tracker.at_once(Judge::Like(earlier));
            now.is_some_and(|now| now.root == earlier.root)
                && !affords_check(&inner.tracker, duration)
        })
    }
}

/// A check of every stamp finds what has no event, such as a write through a hard link deep in bulk.
fn affords_check(tracker: &Tracker, duration: Duration) -> bool {
    duration > UNNOTICED_PER_PATH * tracker.paths() as u32
        && (tracker.has_bulk() || duration > Duration::from_secs(1))
}

/// Why `workspace` can have no checkpoint at all, if so.
pub fn refusal_of(workspace: &Path, account: &Account) -> Option<Error> {
    let what = match account.home.path.starts_with(workspace) {
        true => "the home folder",
        false
            if Resolved::new(&account.state_folder)
                .path
                .starts_with(workspace) =>
        {
            "cordon's state"
        }
        false => return None,
    };
    Some(Code::Unavailable.because(format_args!("the workspace holds {what}")))
}

/// Those whose last checkpoint did not fit, each with the cause.
pub fn unfit_workspaces(store: &Store) -> Vec<(Name, String)> {
    let files = std::fs::read_dir(store.stamps_folder())
        .into_iter()
        .flatten()
        .flatten();
    let marks = files
        .map(|it| it.path())
        .filter(|it| it.extension() == Some(UNFIT.as_ref()));
    let read = |mark| serde_json::from_slice::<(Name, String)>(&std::fs::read(mark).ok()?).ok();
    marks
        .filter_map(read)
        .filter(|(Name(workspace), _)| workspace.is_dir())
        .collect()
}
