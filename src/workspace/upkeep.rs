//! Keeps a run's guards in place for as long as it goes on.
//!
//! The watcher's thread covers a path again as soon as it hears of it. Slower work, and whatever no
//! event tells of, is done by [`Upkeep::attend`].

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use cordon_policy::host::watcher::{Events, Subscription};
use cordon_policy::planner::{PlanContext, Planned};
use cordon_sandbox::plan::{Cover, MountKind};
use cordon_sandbox::{Interior, SOCKET_ABI};
use nix::sys::inotify::AddWatchFlags as Kind;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::covers::Covers;
use super::disarm::Disarmer;
use super::git_folders::{Findings, GitFolders};
use super::hidden_in_git::{Needs, by_repository};
use super::new_matches::{Found, NewMatches};
use super::sockets;
use crate::api::{Code, Result};
use crate::blocking::{sleep_for, unblock};

/// A run that is over by then has no tree searched for it a second time.
const SEARCH_DELAY: Duration = Duration::from_millis(20);
/// Between two looks at what can't be watched.
const POLL_INTERVAL: Duration = Duration::from_millis(40);
/// A run can make git folders without end.
const MAX_LOOKS: usize = 4;

pub struct Upkeep(Arc<Shared>);

struct Shared {
    /// Taken when the run has ended.
    state: Mutex<Option<State>>,
    new_matches: NewMatches,
    /// Something is left for a later look.
    postponed: Notify,
    breach: CancellationToken,
    ended: CancellationToken,
}

struct State {
    context: Arc<PlanContext>,
    planned: Arc<Planned>,
    covers: Covers,
    git_folders: Option<GitFolders>,
    /// The files by whose change the hidden ones need other covers.
    git_files: BTreeSet<PathBuf>,
    /// When to look at those again in any case.
    settles_at: Option<SystemTime>,
    hides_sockets: bool,
    /// Whether the trees must be searched again for new matches.
    is_search_due: bool,
}

impl Upkeep {
    /// Call it before the command starts. It can block.
    pub fn begin(
        context: &Arc<PlanContext>,
        planned: &Arc<Planned>,
        interior: Arc<Interior>,
        landlock_abi: u32,
        disarmer: Option<Arc<Disarmer>>,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            state: Mutex::new(None),
            new_matches: NewMatches::new(context, &planned.plan),
            postponed: Notify::new(),
            breach: CancellationToken::new(),
            ended: CancellationToken::new(),
        });
        // Held from here on, so that the first events wait for it.
        let mut slot = shared.state.lock();
        let weak = Arc::downgrade(&shared);
        let events = Subscription::new(move || Shared::wake(&weak))
            .ok()
            .map(Arc::new);
        let repositories = context
            .workspaces()
            .flat_map(|it| it.repository.clone())
            .collect();
        let state = slot.insert(State {
            context: Arc::clone(context),
            planned: Arc::clone(planned),
            covers: Covers::new(context, planned, interior, events, shared.breach.clone()),
            git_folders: disarmer.map(|disarmer| GitFolders::new(disarmer, planned, repositories)),
            git_files: BTreeSet::new(),
            settles_at: None,
            hides_sockets: landlock_abi < SOCKET_ABI,
            is_search_due: !shared.new_matches.trees.is_empty(),
        });
        if let Some(findings) = state
            .git_folders
            .as_mut()
            .map(|it| it.begin(&state.covers.interior))
        {
            state.take_in(findings);
        }
        state.hide_sockets(Duration::ZERO);
        state.suit_git();
        if let Some(time) = state.settles_at {
            std::thread::sleep(time.duration_since(SystemTime::now()).unwrap_or_default());
            state.suit_git();
        }
        state.covers.begin();
        if let Some(cause) = state.covers.failure() {
            return Err(Code::Unavailable.because(cause).fix("try again"));
        }
        drop(slot);
        Ok(Self(shared))
    }

    /// Returns only if the run must be ended. [`Self::end`] says why.
    pub async fn attend(&self) {
        let chores = async {
            let mut pause = Some(SEARCH_DELAY);
            loop {
                tokio::select! {
                    () = sleep_for(pause) => {}
                    () = self.0.postponed.notified(), if pause.is_none() => {}
                }
                let shared = Arc::clone(&self.0);
                pause = unblock(move || shared.do_chores()).await;
            }
        };
        tokio::select! {
            () = self.0.breach.cancelled() => {}
            never = chores => never,
        }
    }

    /// Call it when no process of the run is left. It can block. Returns notes.
    pub fn end(self) -> Vec<String> {
        self.0.ended.cancel();
        let state = self.0.state.lock().take();
        state.map(|state| state.covers.end()).unwrap_or_default()
    }
}

impl Drop for Upkeep {
    fn drop(&mut self) {
        self.0.ended.cancel();
    }
}

impl Shared {
    fn wake(this: &Weak<Self>) {
        let Some(this) = this.upgrade() else { return };
        if let Some(state) = &mut *this.state.lock() {
            state.catch_up(&this.new_matches);
            if state.next_chore().is_some() {
                this.postponed.notify_one();
            }
        }
    }

    /// Returns how long until there are more.
    fn do_chores(&self) -> Option<Duration> {
        let began = Instant::now();
        let (events, is_search_due) = {
            let mut state = self.state.lock();
            let state = state.as_mut()?;
            state.poll();
            (
                state.covers.events.clone(),
                std::mem::take(&mut state.is_search_due),
            )
        };
        // Without the lock, so that a displaced guard need not wait for the walk.
        let goes_on = || !self.ended.is_cancelled();
        let trees = self.new_matches.trees.iter().filter(|_| is_search_due);
        let found: Vec<_> = trees
            .map(|tree| self.new_matches.look(tree, events.as_deref(), &goes_on))
            .collect();

        let mut state = self.state.lock();
        let state = state.as_mut()?;
        found.into_iter().for_each(|found| state.add_matches(found));
        state.catch_up(&self.new_matches);
        // Where each look is a walk, looking takes a tenth of the time at most.
        state
            .next_chore()
            .map(|pause| pause.max(began.elapsed() * 9))
    }
}

impl State {
    /// Acts on all events so far.
    fn catch_up(&mut self, new_matches: &NewMatches) {
        // The covers come first, since each moment without one counts.
        let Events {
            list,
            are_some_lost,
        } = self.covers.restore();
        self.is_search_due |= are_some_lost && !new_matches.trees.is_empty();
        let arrivals: BTreeSet<_> = list
            .iter()
            .filter_map(|event| new_matches.arrival(event))
            .collect();
        for path in arrivals {
            self.add_matches(new_matches.look(path, self.covers.events.as_deref(), &|| true));
        }
        let minds =
            |folders: &GitFolders| are_some_lost || list.iter().any(|event| folders.minds(event));
        if self.git_folders.as_ref().is_some_and(minds) {
            self.look_at_git_folders();
        }
        let saved = list.iter().filter(|event| {
            event
                .kind
                .intersects(Kind::IN_MOVED_TO | Kind::IN_CLOSE_WRITE)
        });
        if saved
            .map(|event| &event.path)
            .any(|path| self.git_files.contains(path))
            || are_some_lost
            || self.covers.take_newly_hidden()
        {
            self.suit_git();
        }
        self.covers.place_due();
    }

    /// Looks at what no event tells of.
    fn poll(&mut self) {
        self.hide_sockets(POLL_INTERVAL / 2);
        if self.covers.has_blind_spot {
            self.covers.check_all();
            self.look_at_git_folders();
        }
        if self.covers.has_blind_spot || self.settles_at.is_some() {
            self.suit_git();
        }
        self.covers.place_due();
    }

    fn next_chore(&self) -> Option<Duration> {
        let polls = self.hides_sockets || self.covers.has_blind_spot || self.is_search_due;
        let settling = self
            .settles_at
            .map(|time| time.duration_since(SystemTime::now()).unwrap_or_default());
        polls
            .then_some(POLL_INTERVAL)
            .into_iter()
            .chain(settling)
            .min()
    }

    fn add_matches(&mut self, found: Found) {
        self.is_search_due |= found.has_blind_spot;
        found
            .guards
            .iter()
            .for_each(|guard| self.covers.add_guard(guard));
    }

    /// What happens in a new folder before it is watched gives no event. So the last look is one
    /// that finds nothing more to watch.
    fn look_at_git_folders(&mut self) {
        let mut watched = Vec::new();
        for _ in 0..MAX_LOOKS {
            let Some(folders) = &mut self.git_folders else {
                return;
            };
            let findings = folders.look(&self.covers.interior);
            let is_complete = findings.to_watch.iter().all(|it| watched.contains(it));
            watched.clone_from(&findings.to_watch);
            self.take_in(findings);
            if is_complete {
                return;
            }
        }
    }

    fn take_in(&mut self, findings: Findings) {
        findings
            .to_watch
            .iter()
            .for_each(|folder| self.covers.watch(folder));
        findings
            .of_others
            .into_iter()
            .for_each(|folder| self.covers.add_passing(folder, Cover::ReadOnly));
        findings
            .notes
            .into_iter()
            .for_each(|note| self.covers.note(note));
    }

    fn suit_git(&mut self) {
        self.settles_at = None;
        for (repository, hidden) in by_repository(self.covers.hidden()) {
            let files = [
                repository.own.join("index"),
                repository.common.join("info/exclude"),
            ];
            for file in files.into_iter().filter(|_| self.context.view.is_none()) {
                self.covers.watch(file.parent().unwrap_or(&file));
                self.git_files.insert(file);
            }
            let needs = Needs::of(
                &repository,
                &hidden,
                &self.covers.interior,
                self.context.view.is_some(),
            );
            self.settles_at = self.settles_at.max(needs.settles_at);
            needs
                .covers
                .into_iter()
                .for_each(|(path, cover)| self.covers.set(path, cover));
            // The run is unlikely to use git outside its workspace.
            let trouble = needs.trouble.filter(|_| {
                self.context
                    .workspaces()
                    .any(|it| repository.top.starts_with(&it.path))
            });
            trouble.into_iter().for_each(|note| self.covers.note(note));
        }
    }

    fn hide_sockets(&mut self, max_age: Duration) {
        if !self.hides_sockets {
            return;
        }
        for socket in sockets::of_host(max_age).iter() {
            // One that the profile names by itself is meant to be reached.
            let mount = self
                .planned
                .plan
                .covering(socket)
                .filter(|mount| mount.path != *socket);
            if mount.is_some_and(|mount| matches!(mount.kind, MountKind::Host(..))) {
                self.covers
                    .add_passing(socket.clone(), Cover::Mask(Vec::new()));
            }
        }
    }
}
