//! Covers paths in a sandbox that is running, or gives it more of a folder that it has.
//!
//! Init has given up its right to mount by then. So this runs in a short-lived child of the
//! supervisor that has entered the sandbox's user and mount namespaces. The run can't see it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use libc::MOUNT_ATTR_RDONLY;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use super::mounts::{INERT, clone_tree, move_mount, new_filesystem, open_without_links};
use super::root::FOLDER_MASK;
use crate::plan::{Cover, StandIn};

/// A path that has gone meanwhile needs no cover, and is passed over.
pub fn place(covers: &[(PathBuf, Cover)]) -> io::Result<()> {
    in_workshop(|workshop| {
        let mut covers = covers.iter().enumerate();
        covers.try_for_each(|(number, (path, cover))| {
            match place_one(workshop, Path::new(&number.to_string()), path, cover) {
                Err(error)
                    if matches!(
                        Errno::from_io_error(&error),
                        Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
                    ) =>
                {
                    Ok(())
                }
                other => other,
            }
        })
    })
}

/// Puts each folder of the detached `tree` that `names` lists in the place of its namesake in
/// `folder`. Landlock's rule for `folder` holds for them.
pub fn graft(tree: &OwnedFd, folder: &Path, names: &[PathBuf]) -> io::Result<()> {
    in_workshop(|workshop| {
        rustix::fs::mkdirat(workshop, "tree", Mode::empty())?;
        move_mount(tree, open_without_links(workshop, Path::new("tree"))?)?;
        names.iter().try_for_each(|name| {
            let part = clone_tree(open_without_links(tree, name)?, INERT | MOUNT_ATTR_RDONLY)?;
            move_mount(&part, open_without_links(CWD, &folder.join(name))?)
        })
    })
}

/// Only a file system that is mounted can be cloned. The run can't enter this one.
fn in_workshop(work: impl FnOnce(&OwnedFd) -> io::Result<()>) -> io::Result<()> {
    let workshop = new_filesystem("tmpfs", &[("mode", "0")], INERT)?;
    move_mount(&workshop, open_without_links(CWD, Path::new(FOLDER_MASK))?)?;
    let outcome = work(&workshop);
    rustix::mount::unmount(FOLDER_MASK, UnmountFlags::DETACH)?;
    outcome
}

fn place_one(workshop: &OwnedFd, name: &Path, path: &Path, cover: &Cover) -> io::Result<()> {
    let target = open_without_links(CWD, path)?;
    let is_folder = FileType::from_raw_mode(rustix::fs::fstat(&target)?.st_mode).is_dir();
    match cover {
        Cover::ReadOnly => {
            return move_mount(&clone_tree(&target, INERT | MOUNT_ATTR_RDONLY)?, target);
        }
        Cover::Mask(stand_ins) if is_folder => make_folder(workshop, name, stand_ins)?,
        _ if is_folder => make_folder(workshop, name, &[])?,
        Cover::Mask(stand_ins) => {
            match stand_ins.iter().find(|it| it.path.as_os_str().is_empty()) {
                Some(stand_in) => make_stand_in(workshop, name, stand_in)?,
                None => drop(create(workshop, name, Mode::empty())?),
            }
        }
        Cover::File(content) => create(workshop, name, Mode::from(0o444))?.write_all(content)?,
        Cover::Link(link) => rustix::fs::symlinkat(link, workshop, name)?,
    }
    let made = open_without_links(workshop, name)?;
    move_mount(&clone_tree(made, INERT | MOUNT_ATTR_RDONLY)?, target)
}

/// The way to a stand-in can be followed, but no folder can be listed.
fn make_folder(workshop: &OwnedFd, name: &Path, stand_ins: &[StandIn]) -> io::Result<()> {
    rustix::fs::mkdirat(workshop, name, Mode::empty())?;
    for stand_in in stand_ins
        .iter()
        .filter(|it| !it.path.as_os_str().is_empty())
    {
        let mut place = name.to_owned();
        for part in &stand_in.path {
            let _ = rustix::fs::mkdirat(workshop, &place, Mode::empty());
            rustix::fs::chmodat(workshop, &place, Mode::XUSR, AtFlags::empty())?;
            place.push(part);
        }
        // An index that a run has written can name a path twice, or as a file and a folder.
        let _ = make_stand_in(workshop, &place, stand_in);
    }
    Ok(())
}

fn make_stand_in(workshop: &OwnedFd, name: &Path, stand_in: &StandIn) -> io::Result<()> {
    let file = create(
        workshop,
        name,
        if stand_in.is_executable {
            Mode::XUSR
        } else {
            Mode::empty()
        },
    )?;
    file.set_len(stand_in.size)?;
    file.set_modified(stand_in.modified)
}

fn create(workshop: &OwnedFd, name: &Path, mode: Mode) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(workshop, name, flags, mode)?.into())
}
