//! What `status` reports: the machine, the layers that work on it, and the agents.

use std::collections::BTreeMap;
use std::fs;

use schemars::JsonSchema;
use serde::Serialize;

use super::site::Site;
use super::{Broker, Call};
use crate::policy::{Purpose, Roots};
use crate::wire::{Code, Confinement, Context, Layer, Result};

#[derive(Serialize, JsonSchema)]
pub struct Status {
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
    agents: BTreeMap<String, super::agent::AgentStatus>,
    running_jobs: usize,
}

#[derive(Serialize, JsonSchema)]
struct Capacity {
    total_bytes: u64,
    available_bytes: u64,
}

impl Broker {
    /// Builds a real sandbox, once, to learn what this machine enforces.
    pub async fn probe(&self) -> Result<&Confinement> {
        let probe = async || {
            let settings = self.settings();
            let site =
                Site::of_file(&settings, settings.profile("base")?, settings.roots.clone(), settings.roots.first())?;
            let plan = site.plan(Purpose::Program)?.plan;
            let (sandbox, _) = self.launcher.launch(&plan.limits)?.confine(&plan).await?;
            Ok(Confinement {
                profile: site.profile.name.clone(),
                enforced: sandbox.layers(),
                landlock_abi: sandbox.landlock_abi,
            })
        };
        self.probe.get_or_try_init(probe).await
    }
}

impl Call {
    pub async fn status(&self) -> Result<Status> {
        // This is the call that says what is wrong, so it must answer when a root has gone.
        let roots = self.roots();
        let (present, missing): (Vec<_>, Vec<_>) =
            roots.iter().flat_map(Roots::iter).map(|root| &root.path).partition(|root| root.is_dir());
        let machine = nix::sys::sysinfo::sysinfo().cannot("read the machine's load")?;
        let first = present.first().map_or(self.settings.roots.first(), |root| root.as_path());
        let disk = first.ancestors().find_map(|place| nix::sys::statvfs::statvfs(place).ok());
        let disk = disk.ok_or_else(|| Code::Unavailable.because("can't read the free space"))?;
        let probe = self.broker.probe().await;
        let mut problems: Vec<_> =
            missing.iter().map(|root| format!("the root {} no longer exists", root.display())).collect();
        problems.extend(roots.as_ref().err().map(ToString::to_string));
        problems.extend(match (&probe, &self.broker.cgroups) {
            (Err(error), _) => Some(error.to_string()),
            (_, Err(reason)) => Some(format!("there is no cgroup: {reason}")),
            _ => None,
        });
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            hostname: nix::unistd::gethostname().cannot("read the host name")?.to_string_lossy().into_owned(),
            uptime_s: machine.uptime().as_secs(),
            load: <[f64; 3]>::from(machine.load_average()).map(|load| (load * 100.0).round() / 100.0).into(),
            memory: Capacity {
                total_bytes: machine.ram_total(),
                available_bytes: available_memory().unwrap_or(machine.ram_unused()),
            },
            disk: Capacity {
                total_bytes: disk.blocks() * disk.fragment_size(),
                available_bytes: disk.blocks_available() * disk.fragment_size(),
            },
            roots: present.iter().map(|root| root.to_string_lossy().into_owned()).collect(),
            layers: probe.iter().flat_map(|probe| probe.enforced.clone()).collect(),
            landlock_abi: probe.as_ref().ok().map(|probe| probe.landlock_abi),
            problem: (!problems.is_empty()).then(|| problems.join("; ")),
            agents: self.agent_statuses().await,
            running_jobs: self.broker.slots.running(),
        })
    }
}

/// Unlike free memory, this counts the caches that the kernel would give up.
fn available_memory() -> Option<u64> {
    let table = fs::read_to_string("/proc/meminfo").ok()?;
    let line = table.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    line.split_whitespace().next()?.parse().ok().map(|kibibytes: u64| kibibytes * 1024)
}
