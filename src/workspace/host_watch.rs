//! Spares a server from looking at the files that the host obeys before and after every run.
//!
//! Once a plan has come twice, those files are put under a [`Tripwire`] in the background. For as
//! long as that holds, nothing has changed.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use cordon_sandbox::plan::Plan;
use parking_lot::Mutex;

use super::disarm::Disarmer;
use super::host_files::{HostFiles, Inputs};
use crate::config::Settings;
use crate::planner::Planned;
use crate::watch::Tripwire;

const MAX_PLACES: usize = 4;
/// How long files that can't be watched are left alone.
const RETRY_TIME: Duration = Duration::from_secs(300);

/// The one that was used last comes last.
static PLACES: Mutex<Vec<Arc<Place>>> = Mutex::new(Vec::new());

pub struct HostWatch {
    began: SystemTime,
    before: Arc<HostFiles>,
    wire: Option<Arc<Mutex<Tripwire>>>,
    /// If this plan has come before.
    place: Option<Arc<Place>>,
    settings: Arc<Settings>,
}

/// What is kept for one plan.
struct Place {
    plan: Arc<Plan>,
    plain_roots: Vec<PathBuf>,
    wired: Mutex<Option<Wired>>,
    /// Locked while a wire is being laid.
    next_try: Mutex<Instant>,
}

#[derive(Clone)]
struct Wired(Arc<HostFiles>, Arc<Mutex<Tripwire>>);

impl HostWatch {
    /// Notes how things are. `None` if the run can write nothing of the host's.
    pub fn begin(planned: &Planned, settings: &Arc<Settings>) -> Option<Self> {
        if !planned.plan.writes_host() {
            return None;
        }
        let place = settings
            .indexes
            .is_enabled()
            .then(|| Place::known(planned))
            .flatten();
        let wired = place.as_ref().and_then(|place| place.wired.lock().clone());
        let (before, wire) = match wired {
            Some(Wired(files, wire)) if !wire.lock().has_tripped() => (files, Some(wire)),
            _ => (
                HostFiles::now(
                    &planned.plan,
                    &planned.guards.plain_roots,
                    &settings.account,
                )
                .into(),
                None,
            ),
        };
        Some(Self {
            began: SystemTime::now(),
            before,
            wire,
            place,
            settings: Arc::clone(settings),
        })
    }

    pub fn disarmer(&self) -> Arc<Disarmer> {
        Arc::clone(&self.before.disarmer)
    }

    /// Disarms what has appeared or changed since, and returns notes.
    pub fn settle(self) -> Vec<String> {
        let Self {
            began,
            before,
            wire,
            place,
            settings,
        } = self;
        if wire.is_some_and(|wire| !wire.lock().has_tripped()) {
            return Vec::new();
        }
        let notes = HostFiles::clone(&before).settle(began);
        if let Some(place) = place.filter(|place| place.is_due()) {
            let _ = std::thread::Builder::new().spawn(move || place.rewire(&before, &settings));
        }
        notes
    }
}

impl Place {
    /// `None` the first time.
    fn known(planned: &Planned) -> Option<Arc<Self>> {
        let plain_roots = &planned.guards.plain_roots;
        let mut places = PLACES.lock();
        let position = places
            .iter()
            .position(|place| place.plan == planned.plan && place.plain_roots == *plain_roots);
        let known = position.map(|position| places.remove(position));
        if places.len() == MAX_PLACES {
            // Plans that come only once, as each agent's does, must not push out those that return.
            let unwired = places.iter().position(|place| place.wired.lock().is_none());
            places.remove(unwired.unwrap_or(0));
        }
        places.push(known.clone().unwrap_or_else(|| {
            Arc::new(Self {
                plan: Arc::clone(&planned.plan),
                plain_roots: plain_roots.clone(),
                wired: Mutex::default(),
                next_try: Instant::now().into(),
            })
        }));
        known
    }

    fn is_due(&self) -> bool {
        self.next_try
            .try_lock()
            .is_some_and(|time| *time <= Instant::now())
    }

    fn rewire(&self, earlier: &HostFiles, settings: &Settings) {
        let Some(mut next_try) = self.next_try.try_lock() else {
            return;
        };
        let began = Instant::now();
        let outcome = self.lay(&earlier.inputs(), settings);
        // Where every run trips the wire, laying it takes a tenth of the time at most.
        *next_try = Instant::now()
            + if outcome.is_ok() {
                began.elapsed() * 9
            } else {
                RETRY_TIME
            };
        *self.wired.lock() = outcome.ok().flatten();
    }

    /// The wire comes first and the look after it, so that no change slips in between. `None` if
    /// that look needs more than was expected.
    fn lay(&self, expected: &Inputs, settings: &Settings) -> io::Result<Option<Wired>> {
        let mut wire = Tripwire::new()?;
        let mut add_all = || {
            expected.files.iter().try_for_each(|path| wire.add(path))?;
            expected
                .folders
                .iter()
                .try_for_each(|path| wire.add_folders_in(path, &[".git", "HEAD"]))?;
            io::Result::Ok(wire.size())
        };
        // A link can be changed before its folder is watched. The second time, that shows.
        let is_steady = add_all()? == add_all()?;
        let files = HostFiles::now(&self.plan, &self.plain_roots, &settings.account);
        Ok((is_steady && files.inputs() == *expected)
            .then(|| Wired(files.into(), Arc::new(wire.into()))))
    }
}
