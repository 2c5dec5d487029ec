//! Finds the paths that an overlay's upper layer has a say on. The time that takes does not depend
//! on the lower one.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode};

use super::tree::{Tree, is_git};

#[derive(Clone, Copy, PartialEq)]
pub enum Stock {
    /// No run is on the view.
    Final,
    /// A run may change it again, so stock must still be taken when that has ended.
    Snapshot,
}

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

/// `git_folder` is passed over like any `.git`.
pub fn scan(
    upper: &Tree,
    lower: &Tree,
    git_folder: Option<&Path>,
    stock: Stock,
) -> io::Result<Scan> {
    let mut scan = Scan::default();
    let top = upper.children(Path::new(""))?;
    let mut pending: Vec<_> = top.into_iter().map(|path| (path, false)).collect();
    while let Some((path, covered)) = pending.pop() {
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
        // A run that is still on the view would notice.
        if stock == Stock::Final {
            make_readable(upper, &path)?;
        }
        if let Some((touched, children)) =
            stock.allow_for_run(visit(upper, lower, path, covered))?
        {
            pending.extend(children.into_iter().map(|child| (child, touched.covers)));
            scan.touched.push(touched);
        }
    }
    Ok(scan)
}

impl Stock {
    /// A snapshot leaves out a path that can't be read just now, as when the run has removed it.
    pub fn allow_for_run<T>(self, outcome: io::Result<T>) -> io::Result<Option<T>> {
        match self {
            Self::Final => outcome.map(Some),
            Self::Snapshot => Ok(outcome.ok()),
        }
    }
}

/// Also returns the paths directly beneath it that the upper layer has a say on.
fn visit(
    upper: &Tree,
    lower: &Tree,
    path: PathBuf,
    covered: bool,
) -> io::Result<(Touched, Vec<PathBuf>)> {
    let above = upper.metadata(&path)?;
    if above.is_none() && !covered {
        return Err(io::ErrorKind::NotFound.into());
    }
    let below = lower.is_folder(&path)?;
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
    // Anything but a file, folder or link in the upper layer counts as a removal.
    let is_replaced = above.is_some_and(|above| above.is_file() || above.is_symlink());
    let touched = Touched {
        path,
        is_folder: is_folder || (below && !is_replaced),
        covers,
    };
    Ok((touched, children))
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
