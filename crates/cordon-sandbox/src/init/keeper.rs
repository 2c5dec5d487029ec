//! Keeps a view's overlays mounted for several sandboxes.
//!
//! Two overlays on one upper layer would each cache their own idea of it. So sandboxes that work on
//! a view at the same time get copies of one mount. Only a process in that mount's namespace, and
//! with capabilities, can make a copy, and a sandbox's init has given those up. A keeper runs no
//! program, and no sandbox can see it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use super::mounts::{INERT, clone_tree, overlay};
use super::root::Root;
use crate::channel::{Channel, Event};
use crate::error::{Context, Result};
use crate::plan::Overlay;

/// Answers each request with a copy of every overlay, until the supervisor has gone.
pub fn serve(channel: &Channel, root: Root, overlays: &[Overlay]) -> Result<()> {
    let mount = |(number, layers): (usize, &Overlay)| {
        let tree = overlay(layers)?;
        root.attach(&tree, &Path::new("/run").join(number.to_string()), true)?;
        Ok(tree)
    };
    let trees: io::Result<Vec<OwnedFd>> = overlays.iter().enumerate().map(mount).collect();
    let trees = trees.cannot("mount the view")?;
    // It needs none of the host's mounts any more, and would keep them busy.
    root.pivot()?;
    channel
        .send(&Event::Running, &[])
        .cannot("reach the supervisor")?;

    while channel.receive::<()>().is_ok() {
        let copies: io::Result<Vec<_>> = trees.iter().map(|tree| clone_tree(tree, INERT)).collect();
        let copies = copies.cannot("copy the view's mount")?;
        channel
            .send(
                &Event::Mounts,
                &Vec::from_iter(copies.iter().map(AsFd::as_fd)),
            )
            .cannot("reach the supervisor")?;
    }
    Ok(())
}
