//! The tools that look after the machine itself, and that list the others.

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Effect, Tool};
use crate::broker::{Call, HostSummary};
use crate::host::{Action, Errand};
use crate::policy::AccessLevel;
use crate::wire::host::{Log, ProcessList, Unit};
use crate::wire::{Result, Run};

const DEFAULT_LINES: usize = 100;

/// Lists the machine's processes, at most 2000, the largest in memory first.
///
/// Those that cordon has started are shown without their arguments.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Processes {}

impl Tool for Processes {
    type Output = ProcessList;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<ProcessList> {
        call.processes().await
    }
}

/// Gives the state of one of the machine's systemd units. tail_log has its log.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UnitStatus {
    /// For example: nginx, or backup.timer
    name: String,
}

impl Tool for UnitStatus {
    type Output = Unit;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Unit> {
        call.unit_status(&self.name).await
    }
}

/// Gives the last lines of a systemd unit's journal, or of a file in /var/log or the roots.
///
/// With neither unit nor path, it reads the whole journal.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TailLog {
    /// For example: nginx
    unit: Option<String>,
    /// Absolute, or relative to the first root.
    path: Option<String>,
    /// Default 100, and at most 2000.
    lines: Option<NonZeroUsize>,
}

impl Tool for TailLog {
    type Output = Log;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Log> {
        let [unit, path] = [self.unit, self.path].map(|given| given.filter(|text| !text.is_empty()));
        call.tail_log(unit.as_deref(), path.as_deref(), self.lines.map_or(DEFAULT_LINES, NonZeroUsize::get)).await
    }
}

/// Starts, stops or restarts a systemd unit of the machine, if its administrator has listed that unit.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Service {
    /// For example: nginx
    name: String,
    action: Action,
}

impl Tool for Service {
    type Output = Run;
    const LEVEL: AccessLevel = AccessLevel::Manage;
    const EFFECT: Effect = Effect::Changes;

    async fn act(self, call: &mut Call) -> Result<Run> {
        call.ask_root(Errand::Service, Some(self.action), &[self.name]).await
    }
}

/// Installs packages on the machine with pacman, if its administrator has listed them.
///
/// If state is "running", the job goes on: follow it with job_wait.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Install {
    /// Their names.
    packages: Vec<String>,
}

impl Tool for Install {
    type Output = Run;
    const LEVEL: AccessLevel = AccessLevel::Manage;
    const EFFECT: Effect = Effect::Runs;

    async fn act(self, call: &mut Call) -> Result<Run> {
        call.ask_root(Errand::Package, None, &self.packages).await
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Hosts {
    hosts: Vec<HostSummary>,
}

/// Lists the machines that the other tools can work on, by their `host`. status there names its roots.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {}

impl Tool for List {
    type Output = Hosts;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Hosts> {
        Ok(Hosts { hosts: call.hosts() })
    }
}
