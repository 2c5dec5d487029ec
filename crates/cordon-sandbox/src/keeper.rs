//! The owner's side of a keeper, which holds overlays for several sandboxes. `init/keeper.rs` has
//! the other side, and the reasons.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::channel::Channel;
use crate::error::{Context, Error, Result};
use crate::plan::Overlay;
use crate::readable;

/// A keeper answers at once, unless it is stopped or a disk hangs.
const PATIENCE: Duration = Duration::from_secs(10);

/// The first message to a keeper. It comes with the mounts that have no layers here, and then with
/// any socket on which to serve other owners.
#[derive(Serialize, Deserialize)]
pub(crate) struct Keep {
    pub overlays: Vec<(String, Option<Overlay>)>,
}

/// The answer to that. It comes with each mount's context, and the keeper's pidfd.
pub(crate) type Report = Result<Held>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Held {
    pub names: Vec<String>,
    pub failures: Vec<Error>,
}

/// An overlay that is mounted, and attached nowhere yet.
pub struct KeptMount {
    pub(crate) tree: OwnedFd,
    /// Lets the user's own processes on the host remount it.
    pub(crate) context: OwnedFd,
}

/// What a keeper is to hold.
pub enum Holding {
    New(Overlay),
    Shared(KeptMount),
}

/// Each method can block.
pub struct Keeper {
    channel: std::sync::Mutex<Channel>,
    pidfd: OwnedFd,
    /// Each mount's name and context.
    mounts: Vec<(String, OwnedFd)>,
    /// One for each overlay that could not be mounted.
    pub failures: Vec<Error>,
}

impl KeptMount {
    pub(crate) fn take(descriptors: &mut impl Iterator<Item = OwnedFd>) -> Option<Self> {
        Some(Self {
            tree: descriptors.next()?,
            context: descriptors.next()?,
        })
    }

    /// Copies of all that the keeper at `socket` holds, by name.
    pub fn of_keeper(socket: &Path) -> io::Result<HashMap<String, Self>> {
        let stream = UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let (names, descriptors): (Vec<String>, _) = Channel(stream).receive()?;
        let mut descriptors = descriptors.into_iter();
        Ok(names
            .into_iter()
            .zip(std::iter::from_fn(|| Self::take(&mut descriptors)))
            .collect())
    }
}

impl Keeper {
    /// `stream` leads to a [new keeper](crate::Child::keeper). It serves other owners on `listener`.
    pub fn start(
        stream: UnixStream,
        holdings: Vec<(String, Holding)>,
        listener: Option<UnixListener>,
    ) -> Result<Self> {
        let mut overlays = Vec::new();
        let mut descriptors = Vec::new();
        for (name, holding) in holdings {
            match holding {
                Holding::New(layers) => overlays.push((name, Some(layers))),
                Holding::Shared(KeptMount { tree, context }) => {
                    overlays.push((name, None));
                    descriptors.extend([tree, context]);
                }
            }
        }
        descriptors.extend(listener.map(OwnedFd::from));

        let channel = Channel(stream);
        let ask = || {
            channel.0.set_read_timeout(Some(PATIENCE))?;
            let descriptors = Vec::from_iter(descriptors.iter().map(AsFd::as_fd));
            // If it has gone already, its report says why.
            let _ = channel.send(&Keep { overlays }, &descriptors);
            channel.receive::<Report>()
        };
        let (report, mut contexts) = ask().cannot("start a keeper")?;
        let Held { names, failures } = report?;
        Ok(Self {
            channel: channel.into(),
            pidfd: contexts
                .pop()
                .ok_or_else(|| Error::new("a keeper sent no pidfd"))?,
            mounts: names.into_iter().zip(contexts).collect(),
            failures,
        })
    }

    /// A copy of each mount, by name, for one sandbox.
    pub fn copies(&self) -> Result<HashMap<&str, OwnedFd>> {
        let channel = self
            .channel
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        let answer = channel
            .send(&(), &[])
            .and_then(|()| channel.receive::<()>());
        let ((), trees) = answer.cannot("reach the keeper")?;
        if trees.len() != self.mounts.len() {
            return Err(Error::new("the keeper has failed"));
        }
        Ok(self
            .mounts
            .iter()
            .map(|(name, _)| name.as_str())
            .zip(trees)
            .collect())
    }

    /// Has its overlays look at their lower layers anew. They would otherwise go on showing a file
    /// that the host has replaced, and miss a new one.
    pub fn refresh(&self) -> Result<()> {
        let mut contexts = self.mounts.iter().map(|(_, context)| context);
        contexts
            .try_for_each(rustix::mount::fsconfig_reconfigure)
            .cannot("remount an overlay")
    }

    pub fn is_alive(&self) -> bool {
        !self.has_ended_within(Duration::ZERO)
    }

    /// Returns when its own mounts have gone.
    pub fn end(self) {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, rustix::process::Signal::KILL);
        self.has_ended_within(PATIENCE);
    }

    fn has_ended_within(&self, timeout: Duration) -> bool {
        matches!(
            readable([Some(self.pidfd.as_fd())], Some(timeout)),
            Ok([true])
        )
    }
}
