//! Plain data that describes one sandbox: a [`Plan`] says what is allowed, a [`Command`] what runs.
//!
//! The two travel separately, so a sandbox can be built before its command is known.

use std::ffi::OsString;
use std::fs::Metadata;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::num::NonZeroU16;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::any_path;
use crate::error::{Context, Result};

pub const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
/// Where a run finds what cordon has made for it, such as the copies of git's config.
pub const SETUP_FOLDER: &str = "/run/setup";
/// A sandbox's one address outside 127/8. No real host has it, since 198.18.0.0/15 is kept for benchmarks.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// Where the stub resolver answers. Programs also look there if they find no `resolv.conf`.
pub const RESOLVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 53);
/// The kernel's own limit on links in one path.
pub const MAX_LINKS: usize = 40;

/// Everything that a sandbox allows. Mounts and Landlock rules both derive from it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// Sorted by path, so a folder comes before what is mounted in it.
    pub mounts: Vec<Mount>,
    pub listeners: Vec<Listener>,
    /// Whether it has names, plain TCP and services, besides its listeners.
    pub has_network: bool,
    /// As opposed to built-in work, which init carries out itself.
    pub is_for_program: bool,
    pub limits: Limits,
    pub allow_ptrace: bool,
    /// As root, a setuid file would give root to whoever runs it on the host.
    pub forbid_setuid: bool,
}

impl Plan {
    /// How the sandbox may use the host's file at `path`, which holds no links. `None`: not at all.
    pub fn access(&self, path: &Path) -> Option<Access> {
        self.covering(path)?.kind.access()
    }

    /// Where an absolute path leads inside the sandbox, or else the first place on the way that
    /// can't be entered. `read_link` is asked only about host files that the sandbox can see.
    pub fn follow(&self, path: &Path, read_link: impl Fn(&Path) -> Option<PathBuf>) -> PathBuf {
        let mut place = PathBuf::new();
        let mut links = 0;
        let mut pending: Vec<_> = path.iter().rev().map(OsString::from).collect();
        while let Some(part) = pending.pop() {
            if part == ".." {
                if self.access(&place).is_none() && !self.leads_on(&place) {
                    break;
                }
                place.pop();
                continue;
            }
            place.push(part);
            let target = match self.covering(&place).map(|mount| &mount.kind) {
                Some(MountKind::Link(target)) => Some(target.clone()),
                Some(
                    MountKind::Host(..) | MountKind::TempOverlay { .. } | MountKind::Layered { .. },
                ) => read_link(&place),
                _ => None,
            };
            if let Some(target) = target.filter(|_| links < MAX_LINKS) {
                links += 1;
                place.pop();
                pending.extend(target.iter().rev().map(OsString::from));
            }
        }
        place.components().collect()
    }

    /// Whether something is mounted at `folder` or beneath it.
    pub fn leads_on(&self, folder: &Path) -> bool {
        self.mounts
            .iter()
            .any(|mount| mount.path.starts_with(folder))
    }

    pub fn caches(&self) -> impl Iterator<Item = &Cache> {
        self.mounts.iter().filter_map(|mount| match &mount.kind {
            MountKind::Cache(cache) => Some(cache),
            _ => None,
        })
    }

    /// The size of the set-up folder, if it has one.
    pub fn setup_bytes(&self) -> Option<u64> {
        self.mounts.iter().find_map(|mount| match mount.kind {
            MountKind::Setup { bytes } => Some(bytes),
            _ => None,
        })
    }

    pub fn writes_host(&self) -> bool {
        self.mounts
            .iter()
            .any(|mount| mount.kind.access() == Some(Access::Write))
    }

    pub fn has_overlay(&self) -> bool {
        self.mounts
            .iter()
            .any(|mount| matches!(mount.kind, MountKind::Overlay(_)))
    }

    /// The mount at `path`, or else the nearest above it.
    pub fn covering(&self, path: &Path) -> Option<&Mount> {
        let find = |place: &Path| {
            self.mounts
                .binary_search_by(|mount| mount.path.as_path().cmp(place))
                .ok()
        };
        path.ancestors()
            .find_map(find)
            .map(|position| &self.mounts[position])
    }
}

/// A socket that listens on the sandbox's own loopback, and that the supervisor serves from
/// outside.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listener {
    pub role: ListenerRole,
    pub address: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ListenerRole {
    /// The HTTP proxy, which also relays git.
    Proxy,
    /// The way to an agent's API.
    ApiRelay,
    /// Leads to the same address on the host.
    HostLoopback,
    /// A port that the run may publish, but that is in use on the host. It is then in use inside as
    /// well.
    TakenPort,
}

/// One entry of the sandbox's file tree. A host file has the same path inside as outside.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub kind: MountKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MountKind {
    /// The host's file or folder, provided that it is still the one that was planned.
    Host(Inode, Access),
    /// A folder in cordon's state that is this run's alone. It is writable, and has another path
    /// outside.
    Private(Source),
    /// Folders laid over each other, none of which is written but the upper one.
    Overlay(Overlay),
    /// The host's entry, if there is one, with what `layers` add to it. Read-only. Where both have a
    /// file, the host's shows.
    Layered {
        host: Option<Inode>,
        layers: Vec<Source>,
    },
    /// What an overlay has at this path, mounted on itself so that it can't be moved.
    Pin(Access),
    /// What a package manager downloads. Its folders come with the plan, as [`CacheFolders`].
    Cache(Cache),
    /// A socket of the host's that may be connected to.
    Socket(Inode),
    /// A symbolic link to this target.
    Link(#[serde(with = "any_path")] PathBuf),
    /// An empty, writable folder that goes away with the sandbox.
    Scratch { bytes: u64 },
    /// The scratch folder at [`SETUP_FOLDER`]. The supervisor can read it when the run has ended.
    Setup { bytes: u64 },
    /// A file that a scratch folder starts with.
    Copy { content: Vec<u8>, executable: bool },
    /// Covers a host file with a link to its copy. A program can replace the copy by renaming,
    /// which a mount point would not allow.
    Redirect(#[serde(with = "any_path")] PathBuf),
    /// The host's folder, with what is written going to `changes` in the set-up folder instead.
    TempOverlay { inode: Inode, changes: String },
    /// The sandbox's own cgroup, read-only, where runtimes look for their limits.
    Cgroup,
    /// A read-only folder that holds nothing but the way down to deeper mounts.
    EmptyDir,
    /// Covers a host file or folder with one that can't be opened.
    Mask { folder: bool },
    /// Covers a host file with a read-only one that has this content.
    File(Vec<u8>),
    /// A read-only `/proc` that shows the sandbox's own processes.
    Proc,
    /// The harmless devices and a private set of pseudo-terminals.
    Devices,
}

impl MountKind {
    /// Whether it is empty but for what the plan puts there, and writable.
    pub fn is_scratch(&self) -> bool {
        matches!(self, Self::Scratch { .. } | Self::Setup { .. })
    }

    /// How the host's files show through this mount, if they do.
    pub fn access(&self) -> Option<Access> {
        match self {
            Self::Host(_, access) => Some(*access),
            Self::Redirect(_) | Self::TempOverlay { .. } | Self::Layered { host: Some(_), .. } => {
                Some(Access::Read)
            }
            _ => None,
        }
    }
}

/// What can be put over a path while a sandbox runs. It only ever takes away.
#[derive(Clone, Debug, PartialEq)]
pub enum Cover {
    ReadOnly,
    /// Can't be opened. Its stand-ins can be looked at, so that git takes them for its files.
    Mask(Vec<StandIn>),
    File(Vec<u8>),
    Link(PathBuf),
}

/// An empty shell with the size and time that git has recorded for a hidden file.
#[derive(Clone, Debug, PartialEq)]
pub struct StandIn {
    /// It starts at the mask, and so is empty if that covers this very file.
    pub path: PathBuf,
    pub size: u64,
    pub modified: SystemTime,
    pub is_executable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Access {
    Read,
    Write,
}

/// Which file a path named when the plan was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inode {
    pub device: u64,
    pub number: u64,
    pub folder: bool,
}

impl From<&Metadata> for Inode {
    fn from(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            number: metadata.ino(),
            folder: metadata.is_dir(),
        }
    }
}

/// A folder of the host, by a path that holds no links.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub inode: Inode,
}

impl Source {
    pub fn at(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let metadata = path
            .symlink_metadata()
            .cannot(format_args!("find {}", path.display()))?;
        Ok(Self {
            inode: Inode::from(&metadata),
            path,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overlay {
    /// The topmost first.
    pub lower: Vec<Source>,
    /// Where writes go, and an empty folder beside it for the kernel. Without them, it is
    /// read-only.
    pub upper: Option<(Source, Source)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cache {
    /// As the profile writes it.
    pub name: String,
    /// Shows through from beneath, and is never written.
    pub host_copy: Option<Source>,
    /// If there can be no overlay, a run can do without the host's downloads, but not without its
    /// programs.
    pub holds_programs: bool,
}

/// The folders in cordon's state that a sandbox gets for one of its plan's caches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CacheFolders {
    /// What earlier runs have written. It is left out if a keeper has mounted it, or if it would
    /// only show that it is empty.
    pub kept: Option<Source>,
    pub writes: CacheWrites,
}

/// Where a run's writes to a cache go.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CacheWrites {
    Kept,
    /// Into the first folder, which is laid over what is kept. The second is for the kernel.
    Aside(Source, Source),
    /// Into a scratch folder that is laid over what is kept.
    Nowhere,
}

/// What the sandbox is held to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: u64,
    /// Processes and threads, not counting init.
    pub pids: u32,
    pub cpus: Option<f64>,
    /// What it may add to its view and caches. The supervisor sees to this one, and the cgroup to
    /// the others.
    pub disk_bytes: Option<u64>,
}

/// The one piece of work that a sandbox does.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    Program(Program),
    /// A request for the [`Builtin`](crate::Builtin), which init runs itself.
    Builtin(Vec<u8>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Program {
    /// Looked up on the `PATH` of `env`, unless it holds a slash.
    pub name: OsString,
    pub args: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    #[serde(with = "any_path")]
    pub cwd: PathBuf,
    /// Standard input, output and error.
    pub streams: [Attach; 3],
    /// Whether the sandbox lasts for as long as any of its processes, and not only this one.
    pub is_service: bool,
}

/// The rows and columns of a job's terminal.
pub const TERMINAL_SIZE: [NonZeroU16; 2] =
    [NonZeroU16::new(40).unwrap(), NonZeroU16::new(120).unwrap()];

/// What becomes of the descriptor that the supervisor sends for a standard stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attach {
    Directly,
    /// It is the caller's terminal. The command gets the sandbox's own, with the same settings.
    Terminal,
    /// The command gets a terminal of the sandbox's own, of [`TERMINAL_SIZE`].
    NewTerminal,
    /// The command gets the sandbox's `/dev/null`. Through the host's, root could change its mode.
    Null,
}

impl Attach {
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Terminal | Self::NewTerminal)
    }
}
