//! Finds the paths that an overlay's upper layer has a say on. The time that takes does not depend
//! on the lower one.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode};

use super::tree::{Tree, is_git, stamp};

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
    /// If it is a file that can't change any more without getting another.
    pub stamp: Option<String>,
}

/// What is known of a path from the folder that holds it.
#[derive(Clone, Copy)]
struct Parent {
    covers: bool,
    is_in_lower: bool,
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
    let workspace = Parent {
        covers: false,
        is_in_lower: true,
    };
    let mut pending: Vec<_> = top.into_iter().map(|path| (path, workspace)).collect();
    while let Some((path, parent)) = pending.pop() {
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
        if let Some((touched, children)) =
            stock.allow_for_run(visit(upper, lower, path, parent, stock))?
        {
            pending.extend(children);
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
    parent: Parent,
    stock: Stock,
) -> io::Result<(Touched, Vec<(PathBuf, Parent)>)> {
    let mut above = upper.metadata(&path)?;
    if above.is_none() && !parent.covers {
        return Err(io::ErrorKind::NotFound.into());
    }
    // A run that is still on the view would notice.
    if stock == Stock::Final
        && let Some(mode) = above.as_ref().and_then(readable_mode)
    {
        rustix::fs::chmodat(&upper.0, &path, mode, AtFlags::empty())?;
        above = upper.metadata(&path)?;
    }
    let below = parent.is_in_lower && lower.is_folder(&path)?;
    let is_folder = above.as_ref().is_some_and(|above| above.is_dir());
    let covers = parent.covers || !is_folder || is_opaque(&upper.folder(&path)?)?;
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
    let is_replaced = above
        .as_ref()
        .is_some_and(|above| above.is_file() || above.is_symlink());
    // The next run begins after a tick of the clock. Some file systems count only whole seconds.
    let is_settled =
        |file: &Metadata| stock == Stock::Final && file.is_file() && file.ctime_nsec() != 0;
    let touched = Touched {
        path,
        is_folder: is_folder || (below && !is_replaced),
        covers,
        stamp: above.filter(is_settled).as_ref().map(stamp),
    };
    let parent = Parent {
        covers,
        is_in_lower: below,
    };
    Ok((
        touched,
        children.into_iter().map(|child| (child, parent)).collect(),
    ))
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
/// applied. Returns the mode that gives them back, if it has.
fn readable_mode(entry: &Metadata) -> Option<Mode> {
    let needed = if entry.is_dir() { 0o500 } else { 0o400 };
    ((entry.is_dir() || entry.is_file()) && entry.mode() & needed != needed)
        .then(|| Mode::from(entry.mode() | needed))
}
