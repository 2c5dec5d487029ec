//! A [keeper](cordon_sandbox::Keeper), together with what keeps its process in existence.

use std::os::unix::net::{UnixListener, UnixStream};

use cordon_sandbox::channel::Channel;
use cordon_sandbox::launcher::Request;
use cordon_sandbox::{Child, Holding, Keeper};

use super::handle::Owner;
use super::launcher::Launcher;
use crate::api::{Context, Result};

/// A keeper that waits to hear what it is to hold.
pub struct IdleKeeper {
    stream: UnixStream,
    owner: Owner,
}

/// Dropping it ends the keeper. The copies of its mounts live on.
pub struct OwnedKeeper {
    pub keeper: Keeper,
    _owner: Owner,
}

impl IdleKeeper {
    pub fn from_launcher(launcher: &Launcher) -> Result<Self> {
        let (stream, lease) = launcher.launch(Request::Keep)?;
        Ok(Self {
            stream,
            owner: Owner::Launcher { _lease: lease },
        })
    }

    /// Clones it from this very process, which must not have started a thread or read a secret yet.
    pub fn as_child() -> Result<Self> {
        let (stream, theirs) = UnixStream::pair().cannot("make a channel to a keeper")?;
        let child = Child::keeper(&Channel(theirs))?;
        Ok(Self {
            stream,
            owner: Owner::ThisProcess(child),
        })
    }

    /// It blocks. The keeper serves other processes on `listener`.
    pub fn hold(
        self,
        holdings: Vec<(String, Holding)>,
        listener: Option<UnixListener>,
    ) -> Result<OwnedKeeper> {
        Ok(OwnedKeeper {
            keeper: Keeper::start(self.stream, holdings, listener)?,
            _owner: self.owner,
        })
    }
}
