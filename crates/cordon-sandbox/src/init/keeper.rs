//! Keeps overlays mounted for several sandboxes.
//!
//! Two overlays on one upper layer would each cache their own idea of it. So sandboxes that write
//! one at the same time get copies of one mount. Only a process in that mount's namespace, and with
//! capabilities, can make a copy, and a sandbox's init has given those up. A keeper runs no
//! program, and no sandbox can see it.
//!
//! A keeper ends with its owner. It also hands copies to other owners, for keepers of their own.
//! So an overlay lasts until the last of them has gone, and none depends on another's life.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;

use super::mounts::{INERT, clone_tree, overlay};
use super::namespaces::{self, User};
use super::root::Root;
use crate::channel::Channel;
use crate::error::{Context, Error, Result};
use crate::keeper::{Held, Keep, KeptMount, Report};
use crate::readable;

pub fn main(owner: &Channel, user: User) {
    if let Err(error) = serve(owner, user) {
        let _ = owner.send(&Report::Err(error), &[]);
    }
}

fn serve(owner: &Channel, user: User) -> Result<()> {
    let pidfd = super::leave_parent().cannot("start a keeper")?;
    namespaces::enter_for_mounts(user)?;
    let root = Root::create().cannot("create the keeper's root")?;
    let (Keep { overlays }, descriptors) = owner.receive().cannot("reach the keeper's owner")?;
    let mut descriptors = descriptors.into_iter();

    let mut held = Vec::new();
    let mut failures = Vec::new();
    for (number, (name, layers)) in overlays.into_iter().enumerate() {
        let mount = match layers {
            Some(layers) => overlay(&layers),
            None => KeptMount::take(&mut descriptors).ok_or(io::ErrorKind::InvalidData.into()),
        };
        let place = Path::new("/run").join(number.to_string());
        match mount.and_then(|mount| root.attach(&mount.tree, &place, true).map(|()| mount)) {
            Ok(mount) => held.push((name, mount)),
            Err(error) => failures.push(Error::new(error)),
        }
    }
    // It needs none of the host's mounts any more, and would keep them busy.
    root.pivot()?;

    let (names, mounts): (Vec<_>, Vec<_>) = held.into_iter().unzip();
    let contexts = Vec::from_iter(mounts.iter().map(|mount| mount.context.as_fd()));
    let report = Report::Ok(Held {
        names: names.clone(),
        failures,
    });
    owner
        .send(&report, &[&contexts[..], &[pidfd.as_fd()]].concat())
        .cannot("reach the keeper's owner")?;

    let listener = descriptors.next().map(UnixListener::from);
    loop {
        let sources = [Some(owner.as_fd()), listener.as_ref().map(AsFd::as_fd)];
        let [is_asked, has_visitor] = readable(sources, None).cannot("wait for a request")?;
        let copies = mounts.iter().map(|mount| clone_tree(&mount.tree, INERT));
        let copies = || {
            copies
                .collect::<io::Result<Vec<OwnedFd>>>()
                .cannot("copy a mount")
        };

        if is_asked {
            if owner.receive::<()>().is_err() {
                return Ok(());
            }
            let copies = copies()?;
            owner
                .send(&(), &Vec::from_iter(copies.iter().map(AsFd::as_fd)))
                .cannot("reach the keeper's owner")?;
        } else if has_visitor
            && let Some(Ok((other, _))) = listener.as_ref().map(UnixListener::accept)
        {
            let copies = copies()?;
            let pairs = copies
                .iter()
                .zip(&contexts)
                .flat_map(|(tree, context)| [tree.as_fd(), *context]);
            // It may have given up waiting.
            let _ = Channel(other).send(&names, &Vec::from_iter(pairs));
        }
    }
}
