//! The one path that every call takes: record it, check its rate and its rights, confirm it, and
//! redact its result.
//!
//! A tool can act only through a [`Call`], and only [`Broker::call`] makes one.

mod audit;
mod call;
mod caller;
mod consent;
mod rate;
mod transfers;

use std::sync::Arc;

use arc_swap::ArcSwap;
pub use audit::Trail;
pub use call::{Answer, Call, Client};
pub use caller::{Caller, CallerKind, ToolSpec};
use cordon_policy::config::Settings;
use tokio::sync::{OnceCell, Semaphore};
pub use transfers::{Direction, Route, Ticket};

use crate::agents::AgentChecker;
use crate::api::Confinement;
use crate::fleet::Fleet;
use crate::jobs::Jobs;
use crate::review::{Checkpoints, Views, ViewsInUse};
use crate::run::Runner;
use crate::store::Store;

/// File operations are short, so they queue apart from jobs, which may hold their places for hours.
const PARALLEL_FILE_OPERATIONS: usize = 32;

/// What the pipeline needs, and the services that it hands to a tool.
pub struct Broker {
    settings: ArcSwap<Settings>,
    pub rates: rate::Rates,
    pub jobs: Arc<Jobs>,
    pub runner: Arc<Runner>,
    pub fleet: Fleet,
    pub agents: AgentChecker,
    pub file_slots: Semaphore,
    pub transfers: transfers::Transfers,
    pub checkpoints: Arc<Checkpoints>,
    views_in_use: Arc<ViewsInUse>,
    /// What a sandbox has enforced on this machine, once one has been tried.
    pub confinement: OnceCell<Confinement>,
}

impl Broker {
    pub fn new(settings: Arc<Settings>, jobs: Arc<Jobs>, runner: Arc<Runner>) -> Arc<Self> {
        Arc::new(Self {
            settings: ArcSwap::new(settings),
            rates: rate::Rates::default(),
            agents: AgentChecker::new(Arc::clone(&jobs.store), Arc::clone(&runner)),
            checkpoints: Checkpoints::new(Arc::clone(&jobs.store)).into(),
            jobs,
            runner,
            fleet: Fleet::default(),
            file_slots: Semaphore::new(PARALLEL_FILE_OPERATIONS),
            transfers: transfers::Transfers::new(),
            views_in_use: Arc::default(),
            confinement: OnceCell::new(),
        })
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    /// Calls and jobs keep the settings that they started with.
    pub fn set_settings(&self, settings: Arc<Settings>) {
        self.settings.store(settings);
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.jobs.store
    }

    pub fn views(&self) -> Views {
        Views {
            store: Arc::clone(self.store()),
            runner: Arc::clone(&self.runner),
            settings: self.settings(),
            in_use: Arc::clone(&self.views_in_use),
        }
    }
}
