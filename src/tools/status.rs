//! What `status` reports: the machine, the layers that work on it, and the agents.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use cordon_policy::config::{AccessLevel, Roots};
use cordon_policy::planner::PlanContext;
use procfs_core::{FromRead, Meminfo};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::tool::{Effect, Tool};
use crate::agents::AgentStatus;
use crate::api::files::{FileAction, FileOp};
use crate::api::{Code, Confinement, Layer, Result};
use crate::broker::{Broker, Call};
use crate::run::{RunSpec, ShortRun, Work};

const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

/// Call it first. It gives the roots, which are the folders that you can work in, the agents that
/// are ready, and the machine's load, memory and disk.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Status {}

#[derive(Serialize, JsonSchema)]
pub struct Report {
    version: String,
    hostname: String,
    uptime_s: u64,
    /// Averages over 1, 5 and 15 minutes.
    load: Vec<f64>,
    memory: Capacity,
    /// The file system of the first root.
    disk: Capacity,
    roots: Vec<String>,
    /// What confines each run on this machine.
    layers: Vec<Layer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    landlock_abi: Option<u32>,
    /// Why a layer or a root is missing, or why no sandbox can start.
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
    agents: BTreeMap<String, AgentStatus>,
    running_jobs: usize,
}

#[derive(Serialize, JsonSchema)]
struct Capacity {
    total_bytes: u64,
    available_bytes: u64,
}

/// Runs a real sandbox, once, to learn what this machine enforces.
pub async fn probe(broker: &Broker) -> Result<&Confinement> {
    let run = async || {
        let settings = broker.settings();
        let context = PlanContext::without_data(&settings, settings.profile("base")?)?;
        let spec = RunSpec::new(
            context,
            Work::File(FileOp::new(Path::new("/"), FileAction::Stat)),
        );
        let output = ShortRun::within(PROBE_TIMEOUT)
            .collect(&broker.runner, spec.plan().await?, "an empty sandbox")
            .await?;
        Ok(output.run.sandbox)
    };
    broker.confinement.get_or_try_init(run).await
}

impl Tool for Status {
    type Output = Report;
    const LEVEL: AccessLevel = AccessLevel::None;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Report> {
        // This is the call that says what is wrong, so it must answer when a root has gone.
        let roots = call.roots();
        let (present, missing): (Vec<_>, Vec<_>) = roots
            .iter()
            .flat_map(Roots::iter)
            .map(|root| &root.path)
            .partition(|root| root.is_dir());
        let machine = rustix::system::sysinfo();
        let first = present
            .first()
            .map_or(call.settings.roots.first(), |root| root.as_path());
        let disk = first
            .ancestors()
            .find_map(|place| rustix::fs::statvfs(place).ok());
        let disk = disk.ok_or_else(|| Code::Unavailable.because("can't read the free space"))?;
        let probe = probe(&call.broker).await;
        let mut problems: Vec<_> = missing
            .iter()
            .map(|root| format!("the root {} no longer exists", root.display()))
            .collect();
        problems.extend(roots.as_ref().err().map(ToString::to_string));
        problems.extend(match (&probe, &call.broker.runner.cgroups) {
            (Err(error), _) => Some(error.to_string()),
            (_, Err(reason)) => Some(format!("there is no cgroup: {reason}")),
            _ => None,
        });
        Ok(Report {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            hostname: rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned(),
            uptime_s: machine.uptime.unsigned_abs(),
            // The kernel gives them in 65,536ths.
            load: machine
                .loads
                .map(|load| (load as f64 / 655.36).round() / 100.0)
                .into(),
            memory: Capacity {
                total_bytes: machine.totalram * u64::from(machine.mem_unit),
                available_bytes: available_memory()
                    .unwrap_or(machine.freeram * u64::from(machine.mem_unit)),
            },
            disk: Capacity {
                total_bytes: disk.f_blocks * disk.f_frsize,
                available_bytes: disk.f_bavail * disk.f_frsize,
            },
            roots: present
                .iter()
                .map(|root| root.to_string_lossy().into_owned())
                .collect(),
            layers: probe
                .iter()
                .flat_map(|probe| probe.enforced.clone())
                .collect(),
            landlock_abi: probe.as_ref().ok().map(|probe| probe.landlock_abi),
            problem: (!problems.is_empty()).then(|| problems.join("; ")),
            agents: call.broker.agents.check_all(&call.settings).await,
            running_jobs: call.broker.jobs.slots.running() + call.broker.jobs.slots.detached(),
        })
    }
}

/// Unlike free memory, this counts the caches that the kernel would give up.
fn available_memory() -> Option<u64> {
    Meminfo::from_file("/proc/meminfo").ok()?.mem_available
}
