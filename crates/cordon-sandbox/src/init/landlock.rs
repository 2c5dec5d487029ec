//! Landlock rules that say again what the mounts say, so that either layer holds without the other.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};
use rustix::fs::OFlags;

use super::sys;
use crate::channel::Layer;
use crate::error::{Context, Error, Result};
use crate::plan::{Access, MountKind, Overlay};

/// The first ABI that governs truncation.
const MINIMUM_ABI: u32 = 3;

/// Uses every right that the kernel has, but those for the network: the namespace has only its own
/// loopback, where any port may be used.
pub struct Rules {
    ruleset: RulesetCreated,
    version: u32,
}

impl Rules {
    /// Those of `streams` that are files can be opened again.
    pub fn new(streams: Vec<OwnedFd>) -> Result<Self> {
        let version = kernel_abi()?;
        let abi = ABI::from(version as i32);
        let mut ruleset = create(abi, AccessFs::from_all(abi))?;
        for stream in streams {
            // Without a rule the stream still works. Only opening it again by name fails.
            let _ = allow_reopening(&mut ruleset, stream.into());
        }
        Ok(Self { ruleset, version })
    }

    pub fn allow(&mut self, kind: &MountKind, tree: &OwnedFd) -> io::Result<()> {
        rights(kind, ABI::from(self.version as i32))
            .map_or(Ok(()), |rights| add_rule(&mut self.ruleset, tree, rights))
    }

    /// The kernel's.
    pub fn abi(&self) -> u32 {
        self.version
    }

    /// In the new root, lets the folders that lead down to a mount be listed.
    pub fn completed(mut self) -> Result<Self> {
        allow_everywhere(&mut self.ruleset, AccessFs::ReadDir).map(|()| self)
    }

    /// Restricts init, and all that it starts.
    pub fn enforce(self) -> Result<Layer> {
        let status = self
            .ruleset
            .restrict_self()
            .map_err(io::Error::other)
            .cannot("enforce the Landlock ruleset")?;
        match status.ruleset {
            RulesetStatus::FullyEnforced => Ok(Layer::Landlock),
            other => Err(Error::new(format_args!(
                "the kernel left the Landlock ruleset {other:?}"
            ))),
        }
    }
}

/// A ruleset that puts the command in a domain beneath init's, from which it can't signal init.
///
/// Before ABI 6 there is none, and such a signal is merely without effect, as for any PID 1.
pub fn command_domain(version: u32) -> Result<Option<RulesetCreated>> {
    let abi = ABI::from(version as i32);
    if abi < ABI::V6 {
        return Ok(None);
    }
    // On some kernels every layer forbids renaming between folders, unless it says otherwise.
    let mut ruleset = create(abi, AccessFs::Refer.into())?;
    allow_everywhere(&mut ruleset, AccessFs::Refer)?;
    Ok(Some(ruleset))
}

fn kernel_abi() -> Result<u32> {
    let refusal = match sys::landlock_abi() {
        Ok(version) if version >= MINIMUM_ABI => return Ok(version),
        Ok(version) => {
            format!("this kernel has Landlock ABI {version}, and cordon needs {MINIMUM_ABI}")
        }
        Err(error) => format!("this kernel offers no Landlock: {error}"),
    };
    Err(Error::new(refusal).fix("boot Linux 6.2 or later, with landlock in its lsm= list"))
}

fn create(abi: ABI, handled: BitFlags<AccessFs>) -> Result<RulesetCreated> {
    // The crate's default is to drop, in silence, whatever it can't enforce.
    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(handled);
    if abi >= ABI::V6 {
        ruleset = ruleset.and_then(|ruleset| ruleset.scope(Scope::from_all(abi)));
    }
    ruleset
        .and_then(Ruleset::create)
        .map_err(io::Error::other)
        .cannot("create a Landlock ruleset")
}

fn rights(kind: &MountKind, abi: ABI) -> Option<BitFlags<AccessFs>> {
    let read = AccessFs::from_read(abi);
    // ResolveUnix concerns only sockets that were made outside the sandbox, so no tree gets it.
    let never = AccessFs::ResolveUnix | AccessFs::MakeChar | AccessFs::MakeBlock;
    let device = AccessFs::from_file(abi) & !never & !AccessFs::Execute;
    let write = AccessFs::from_all(abi) & !never & !AccessFs::IoctlDev;
    match kind {
        MountKind::Host(inode, access) => {
            let rights = if *access == Access::Write {
                write
            } else {
                read
            };
            Some(if inode.folder {
                rights
            } else {
                rights & AccessFs::from_file(abi)
            })
        }
        MountKind::Layered { layers, .. } if layers.iter().any(|it| !it.inode.folder) => {
            Some(read & AccessFs::from_file(abi))
        }
        MountKind::Layered { .. } | MountKind::Overlay(Overlay { upper: None, .. }) => Some(read),
        MountKind::Scratch { .. }
        | MountKind::Setup { .. }
        | MountKind::TempOverlay { .. }
        | MountKind::Private(_)
        | MountKind::Overlay(_)
        | MountKind::Cache(_) => Some(write),
        MountKind::Socket(_) => Some(AccessFs::from_all(abi) & AccessFs::ResolveUnix)
            .filter(|rights| !rights.is_empty()),
        MountKind::Proc | MountKind::Cgroup | MountKind::File(_) => Some(AccessFs::ReadFile.into()),
        MountKind::Devices => Some(device),
        MountKind::Link(_)
        | MountKind::Redirect(_)
        | MountKind::Copy { .. }
        | MountKind::EmptyDir
        | MountKind::Pin(_)
        | MountKind::Mask { .. } => None,
    }
}

fn add_rule(
    ruleset: &mut RulesetCreated,
    file: impl AsFd,
    rights: BitFlags<AccessFs>,
) -> io::Result<()> {
    ruleset
        .add_rule(PathBeneath::new(file, rights))
        .map(drop)
        .map_err(io::Error::other)
}

fn allow_everywhere(ruleset: &mut RulesetCreated, right: AccessFs) -> Result<()> {
    File::open("/")
        .and_then(|root| add_rule(ruleset, root, right.into()))
        .cannot("add a Landlock rule for /")
}

/// Lets a stream that is a file be opened through `/dev/fd`, for no more than it is open for.
fn allow_reopening(ruleset: &mut RulesetCreated, stream: File) -> io::Result<()> {
    let rights = match rustix::fs::fcntl_getfl(&stream)? & OFlags::ACCMODE {
        OFlags::RDONLY => AccessFs::ReadFile.into(),
        _ => AccessFs::WriteFile | AccessFs::Truncate,
    };
    if stream.metadata()?.is_file() {
        add_rule(ruleset, stream, rights)?;
    }
    Ok(())
}
