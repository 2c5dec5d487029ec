//! Memory, process and CPU limits: one cgroup for each sandbox, beneath the one that cordon was
//! given.

mod discover;
mod systemd;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, io};

use nix::errno::Errno;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::plan::Limits;

const CPU_PERIOD_MICROSECONDS: u64 = 100_000;

/// Where cordon may make cgroups.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cgroups(Folders);

/// The cgroup of one sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cgroup(Folders);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Folders {
    V2(PathBuf),
    /// Each controller has a hierarchy of its own.
    V1 {
        memory: PathBuf,
        pids: PathBuf,
        cpu: Option<PathBuf>,
        /// cordon's own folder for each controller that a sandbox may stay in. Java trusts no limit
        /// unless it finds them all.
        inherited: BTreeMap<String, PathBuf>,
    },
}

/// Init's way into a sandbox's cgroup, on v1.
pub struct Membership(Vec<(PathBuf, File)>);

/// What a sandbox has used.
#[derive(Default)]
pub struct Reading {
    pub peak_bytes: Option<u64>,
    pub oom_kills: u64,
    pub refused_forks: u64,
}

impl Folders {
    fn all(&self) -> Vec<&PathBuf> {
        match self {
            Self::V2(folder) => vec![folder],
            Self::V1 {
                memory, pids, cpu, ..
            } => [memory, pids].into_iter().chain(cpu).collect(),
        }
    }
}

impl Cgroups {
    /// Names a new cgroup. On v2 it is made at once, since init is cloned into it.
    pub(super) fn reserve(&self) -> Result<Cgroup> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let name = format!(
            "cordon-{}-{}",
            std::process::id(),
            SERIAL.fetch_add(1, Ordering::Relaxed)
        );
        Ok(Cgroup(match &self.0 {
            Folders::V2(parent) => {
                make(&parent.join(&name)).map(|()| Folders::V2(parent.join(name)))?
            }
            Folders::V1 {
                memory,
                pids,
                cpu,
                inherited,
            } => Folders::V1 {
                inherited: inherited.clone(),
                memory: memory.join(&name),
                pids: pids.join(&name),
                cpu: cpu.as_ref().map(|cpu| cpu.join(name)),
            },
        }))
    }

    /// Removes the cgroups of launchers that were killed. The kernel keeps any that is still in
    /// use.
    pub fn sweep(&self) {
        let abandoned = |name: &str| {
            let owner = name
                .strip_prefix("cordon-")?
                .split_once('-')?
                .0
                .parse()
                .ok()?;
            Some(nix::sys::signal::kill(Pid::from_raw(owner), None) == Err(Errno::ESRCH))
        };
        for entry in self
            .0
            .all()
            .into_iter()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten()
        {
            if entry.file_name().to_str().and_then(abandoned) == Some(true) {
                let _ = fs::remove_dir(entry.path());
            }
        }
    }
}

impl Cgroup {
    pub(super) fn limit(&self, limits: &Limits) -> Result<()> {
        let memory = limits.memory_bytes;
        // Init counts too.
        let pids = u64::from(limits.pids) + 1;
        let quota = limits
            .cpus
            .map(|cpus| (cpus * CPU_PERIOD_MICROSECONDS as f64) as u64);
        let no_cpu_controller = || {
            let error = Error::new("can't limit CPU: cordon's cgroup has no cpu controller");
            error.fix("delegate it to cordon, or drop the cpus limit")
        };
        match &self.0 {
            Folders::V2(folder) => {
                set(folder, "memory.max", memory)?;
                // With swap, the limit would only make the sandbox slow.
                set_if_offered(folder, "memory.swap.max", 0)?;
                // A build with one process killed is of no use, so all go together.
                set(folder, "memory.oom.group", 1)?;
                set(folder, "pids.max", pids)?;
                if let Some(quota) = quota
                    && !set_if_offered(
                        folder,
                        "cpu.max",
                        format!("{quota} {CPU_PERIOD_MICROSECONDS}"),
                    )?
                {
                    return Err(no_cpu_controller());
                }
            }
            Folders::V1 {
                memory: memory_folder,
                pids: pids_folder,
                cpu,
                ..
            } => {
                self.to_join(limits)
                    .into_iter()
                    .try_for_each(|folder| make(folder))?;
                set(memory_folder, "memory.limit_in_bytes", memory)?;
                // This one counts memory and swap together. Without it, the sandbox is asked not to
                // swap.
                if !set_if_offered(memory_folder, "memory.memsw.limit_in_bytes", memory)? {
                    set(memory_folder, "memory.swappiness", 0)?;
                }
                set(pids_folder, "pids.max", pids)?;
                if let Some(quota) = quota {
                    set(
                        cpu.as_ref().ok_or_else(no_cpu_controller)?,
                        "cpu.cfs_quota_us",
                        quota,
                    )?;
                }
            }
        }
        Ok(())
    }

    /// On v2, the folder to clone init into.
    pub(super) fn entrance(&self) -> Result<Option<File>> {
        let Folders::V2(folder) = &self.0 else {
            return Ok(None);
        };
        File::open(folder)
            .map(Some)
            .cannot(format_args!("open the cgroup {}", folder.display()))
    }

    /// On v1, `tasks` moves a thread in. `cgroup.procs` would take a global lock that can stall.
    pub(super) fn membership(&self, limits: &Limits) -> Result<Membership> {
        let open = |folder: &PathBuf| {
            Ok((
                folder.clone(),
                joining(
                    folder,
                    File::options().write(true).open(folder.join("tasks")),
                )?,
            ))
        };
        self.to_join(limits)
            .into_iter()
            .map(open)
            .collect::<Result<_>>()
            .map(Membership)
    }

    fn to_join(&self, limits: &Limits) -> Vec<&PathBuf> {
        match &self.0 {
            Folders::V2(_) => Vec::new(),
            Folders::V1 {
                memory, pids, cpu, ..
            } => [memory, pids]
                .into_iter()
                .chain(limits.cpus.and(cpu.as_ref()))
                .collect(),
        }
    }

    /// The folders that the sandbox is in, each by its usual place beneath `/sys/fs/cgroup`.
    pub(super) fn folders(&self, limits: &Limits) -> BTreeMap<&str, &PathBuf> {
        match &self.0 {
            Folders::V2(folder) => [("", folder)].into(),
            Folders::V1 {
                memory,
                pids,
                cpu,
                inherited,
            } => {
                let cpu = limits.cpus.and(cpu.as_ref());
                // Two controllers can share a hierarchy, as `cpu,cpuacct` do.
                let is_with_cpu = |folder| inherited.get("cpu") == Some(folder);
                let others = inherited.iter().map(|(name, folder)| {
                    (
                        name.as_str(),
                        cpu.filter(|_| is_with_cpu(folder)).unwrap_or(folder),
                    )
                });
                others.chain([("memory", memory), ("pids", pids)]).collect()
            }
        }
    }

    pub fn read(&self) -> Reading {
        let (memory, peak, events, pids) = match &self.0 {
            Folders::V2(folder) => (folder, "memory.peak", "memory.events", folder),
            Folders::V1 { memory, pids, .. } => (
                memory,
                "memory.max_usage_in_bytes",
                "memory.oom_control",
                pids,
            ),
        };
        Reading {
            peak_bytes: counter(&memory.join(peak), ""),
            oom_kills: counter(&memory.join(events), "oom_kill ").unwrap_or(0),
            refused_forks: counter(&pids.join("pids.events"), "max ").unwrap_or(0),
        }
    }

    /// Returns whether it is gone. Whatever stays is swept by a later start.
    pub(super) fn remove(&self) -> bool {
        let stays = |folder: &&PathBuf| {
            fs::remove_dir(folder).is_err_and(|error| error.kind() != io::ErrorKind::NotFound)
        };
        self.0.all().into_iter().filter(stays).count() == 0
    }
}

impl Membership {
    pub fn take(self) -> Result<()> {
        self.0
            .into_iter()
            .try_for_each(|(folder, mut tasks)| joining(&folder, tasks.write_all(b"0")))
    }
}

fn joining<T>(folder: &Path, outcome: io::Result<T>) -> Result<T> {
    match outcome {
        // An init outlives a launcher that dies just after the clone, and the next one sweeps the
        // empty cgroup.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => {
            Err(Error::went_away("its cgroup was removed"))
        }
        other => other.cannot(format_args!("join the cgroup {}", folder.display())),
    }
}

fn make(folder: &Path) -> Result<()> {
    let made = match fs::create_dir(folder) {
        // Left by a killed launcher that had this pid. Its counters must not carry over.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            fs::remove_dir(folder).and_then(|()| fs::create_dir(folder))
        }
        other => other,
    };
    made.cannot(format_args!("create the cgroup {}", folder.display()))
}

fn set(folder: &Path, file: &str, value: impl ToString) -> Result<()> {
    let path = folder.join(file);
    let value = value.to_string();
    write(&path, &value).cannot(format_args!("write {value} to {}", path.display()))
}

fn write(path: &Path, value: &str) -> io::Result<()> {
    File::options()
        .write(true)
        .open(path)?
        .write_all(value.as_bytes())
}

/// For the files that depend on the kernel's configuration. Returns whether this one exists.
fn set_if_offered(folder: &Path, file: &str, value: impl ToString) -> Result<bool> {
    match set(folder, file, value) {
        Err(error) if error.errno == Some(libc::ENOENT) => Ok(false),
        other => other.map(|()| true),
    }
}

fn counter(file: &Path, label: &str) -> Option<u64> {
    fs::read_to_string(file)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(label)?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joining_a_swept_cgroup_asks_for_another_try() {
        let folder = tempfile::tempdir().unwrap();
        let cgroup = Cgroup(Folders::V1 {
            memory: folder.path().into(),
            pids: folder.path().into(),
            cpu: None,
            inherited: BTreeMap::new(),
        });
        let limits = Limits {
            memory_bytes: 1 << 30,
            pids: 1,
            cpus: None,
            disk_bytes: None,
        };
        File::create(folder.path().join("tasks")).unwrap();
        assert_eq!(
            cgroup.membership(&limits).and_then(Membership::take),
            Ok(())
        );

        folder.close().unwrap();
        assert_eq!(
            cgroup.membership(&limits).and_then(Membership::take),
            Err(Error::went_away("its cgroup was removed"))
        );
    }
}
