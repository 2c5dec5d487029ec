//! Finds the paths that an overlay's upper layer has a say on. The time that takes does not depend
//! on the lower one.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode};

use super::tree::{Tree, is_git};

#[derive(Default)]
pub struct Scan {
    pub touched: Vec<Touched>,
    /// The `.git` entries that were passed over.
    pub git_paths: Vec<PathBuf>,
}

pub struct Touched {
    pub path: PathBuf,
    pub is_folder: bool,
    /// Nothing of the lower layer shows beneath it.
    pub covers: bool,
}

/// No run may be using `upper`. `git_folder` is passed over like any `.git`.
pub fn scan(upper: &Tree, lower: &Tree, git_folder: Option<&Path>) -> io::Result<Scan> {
    let mut scan = Scan::default();

    let mut pending: Vec<_> = upper
        .children(Path::new(""))?
        .into_iter()
        .map(|path| (path, false))
        .collect();
    while let Some((path, covered)) = pending.pop() {
        let above = upper.metadata(&path)?;
        let below = lower.is_folder(&path)?;
        if is_git(&path) || Some(&*path) == git_folder {
            // `git status` rewrites the index, and so does the mark on a hidden file.
            if !upper
                .children(&path)
                .is_ok_and(|children| children.iter().all(|child| child.ends_with("index")))
            {
                scan.git_paths.push(path);
            }
            continue;
        }
        make_readable(upper, &path)?;
        let is_folder = above.as_ref().is_some_and(|above| above.is_dir());
        let covers = covered || !is_folder || is_opaque(&upper.folder(&path)?)?;
        let mut children = if is_folder {
            upper.children(&path)?
        } else {
            Vec::new()
        };
        if covers && below {
            children.extend(lower.children(&path)?);
            children.sort_unstable();
            children.dedup();
        }
        pending.extend(children.into_iter().map(|child| (child, covers)));
        // Anything but a file, folder or link in the upper layer counts as a removal.
        let is_replaced = above.is_some_and(|above| above.is_file() || above.is_symlink());
        scan.touched.push(Touched {
            path,
            is_folder: is_folder || (below && !is_replaced),
            covers,
        });
    }
    Ok(scan)
}

/// Whether the folder replaces the lower one, instead of being merged with it.
fn is_opaque(folder: &Tree) -> io::Result<bool> {
    let mut value = [0];
    match rustix::fs::fgetxattr(&folder.0, "user.overlay.opaque", &mut value) {
        Err(rustix::io::Errno::NODATA) => Ok(false),
        other => Ok(other.map(|_| value == *b"y")?),
    }
}

/// A run can take its owner's permissions from a file, which could then be neither shown nor
/// applied.
fn make_readable(upper: &Tree, path: &Path) -> io::Result<()> {
    let Some(metadata) = upper
        .metadata(path)?
        .filter(|found| found.is_dir() || found.is_file())
    else {
        return Ok(());
    };
    let needed = if metadata.is_dir() { 0o500 } else { 0o400 };
    if metadata.mode() & needed != needed {
        rustix::fs::chmodat(
            &upper.0,
            path,
            Mode::from(metadata.mode() | needed),
            AtFlags::empty(),
        )?;
    }
    Ok(())
}
