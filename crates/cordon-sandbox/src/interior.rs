//! A running sandbox's file tree and processes, as its supervisor can see and narrow them.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use bstr::ByteSlice;
use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, StatVfsMountFlags, StatxAttributes, StatxFlags,
};

use crate::init::{covers, open_without_links, relative};
use crate::plan::{Access, Cover};
use crate::sys;

const MAX_MAPS_BYTES: u64 = 64 << 20;

/// It keeps the sandbox's mounts in existence.
pub struct Interior {
    user_namespace: OwnedFd,
    mount_namespace: OwnedFd,
    /// A path that starts here crosses the sandbox's mounts, and not the host's.
    root: OwnedFd,
    /// Those who mount in it use one place for that.
    turn: Mutex<()>,
}

/// What a sandbox has at a path.
#[derive(Clone, Copy, PartialEq)]
pub enum Sight {
    Nothing,
    /// Something that is no mount point, or that can't be looked at.
    Bare,
    /// The mount with this id.
    Mount(u64),
}

impl Interior {
    /// Takes the way in from the descriptors of an `Event::Confined`.
    pub fn new(descriptors: &mut impl Iterator<Item = OwnedFd>) -> Option<Self> {
        Some(Self {
            user_namespace: descriptors.next()?,
            mount_namespace: descriptors.next()?,
            root: descriptors.next()?,
            turn: Mutex::default(),
        })
    }

    /// An absolute path in the sandbox, as a folder and a path that starts there.
    pub fn at<'a>(&self, path: &'a Path) -> (BorrowedFd<'_>, &'a Path) {
        (self.root.as_fd(), relative(path))
    }

    /// For looking at, not for reading. No link is followed.
    pub fn find(&self, path: &Path) -> io::Result<File> {
        open_without_links(&self.root, relative(path)).map(File::from)
    }

    pub fn sight(&self, path: &Path) -> Sight {
        let stat = |file| {
            Ok(rustix::fs::statx(
                file,
                "",
                AtFlags::EMPTY_PATH,
                StatxFlags::MNT_ID,
            )?)
        };
        match self.find(path).and_then(stat) {
            Ok(found) if found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) => {
                Sight::Mount(found.stx_mnt_id)
            }
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP)
                ) =>
            {
                Sight::Nothing
            }
            _ => Sight::Bare,
        }
    }

    pub fn is_writable(&self, path: &Path) -> bool {
        self.find(path).is_ok_and(is_on_writable_mount)
    }

    pub fn cover(&self, covers: &[(PathBuf, Cover)]) -> io::Result<()> {
        self.within(|| covers::place(covers))
    }

    /// Replaces the folders `names` in `folder` with those of `tree`, a detached mount. That hides
    /// whatever is mounted in them.
    pub fn graft(&self, tree: &OwnedFd, folder: &Path, names: &[PathBuf]) -> io::Result<()> {
        self.within(|| covers::graft(tree, folder, names))
    }

    fn within(&self, work: impl Fn() -> io::Result<()>) -> io::Result<()> {
        let _turn = self.turn.lock();
        let (user, mounts) = (self.user_namespace.as_fd(), self.mount_namespace.as_fd());
        sys::in_namespaces(user, mounts, work)
    }

    /// The first of `covered` that a process has opened before it was covered, and still can use
    /// in the way that is named with it.
    pub fn still_open<'a>(&self, covered: &[(&'a Path, Access)]) -> Option<&'a Path> {
        let processes = self.open(Path::new("/proc"))?;
        let numbers =
            names_in(&processes).filter(|name| name.as_os_str().as_bytes()[0].is_ascii_digit());
        let mut processes =
            numbers.filter_map(|number| self.open(&Path::new("/proc").join(number)));
        processes.find_map(|process| {
            let descriptors = open_folder(&process, Path::new("fd"));
            let links = descriptors
                .iter()
                .flat_map(names_in)
                .map(|name| Path::new("fd").join(name));
            let mut links = links.chain(["cwd".into()]);
            links
                .find_map(|link| opened_through(&process, &link, covered))
                .or_else(|| mapped(&process, covered))
        })
    }

    fn open(&self, folder: &Path) -> Option<OwnedFd> {
        open_folder(&self.root, relative(folder))
    }
}

/// `link` is one of the links in a process's folder in `/proc`.
fn opened_through<'a>(
    process: &OwnedFd,
    link: &Path,
    covered: &[(&'a Path, Access)],
) -> Option<&'a Path> {
    let target = rustix::fs::readlinkat(process, link, Vec::new()).ok()?;
    let (path, access) = beneath(target.as_bytes(), covered)?;
    let file =
        rustix::fs::openat(process, link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mode = rustix::fs::fstat(&file).ok()?.st_mode;
    // The link's own mode says what a descriptor is open for.
    let opened_for = Mode::from(
        rustix::fs::statat(process, link, AtFlags::SYMLINK_NOFOLLOW)
            .ok()?
            .st_mode,
    );
    let is_usable = match access {
        // A mask has no rights for reading.
        Access::Read => mode & 0o444 != 0,
        Access::Write if FileType::from_raw_mode(mode).is_dir() => is_on_writable_mount(file),
        Access::Write => opened_for.contains(Mode::WUSR),
    };
    is_usable.then_some(path)
}

fn mapped<'a>(process: &OwnedFd, covered: &[(&'a Path, Access)]) -> Option<&'a Path> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(process, "maps", flags, Mode::empty()).ok()?);
    let mut maps = Vec::new();
    file.take(MAX_MAPS_BYTES).read_to_end(&mut maps).ok()?;
    maps.lines().find_map(|line| {
        let (path, access) = beneath(&line[line.find_byte(b'/')?..], covered)?;
        let is_shared = line.fields().nth(1)?.ends_with(b"s");
        (access == Access::Read || is_shared).then_some(path)
    })
}

fn beneath<'a>(path: &[u8], covered: &[(&'a Path, Access)]) -> Option<(&'a Path, Access)> {
    let path = Path::new(std::ffi::OsStr::from_bytes(path));
    covered
        .iter()
        .copied()
        .find(|(top, _)| path.starts_with(top))
}

fn is_on_writable_mount(file: impl AsFd) -> bool {
    rustix::fs::fstatvfs(file).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::RDONLY))
}

fn open_folder(parent: &OwnedFd, path: &Path) -> Option<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat(parent, path, flags, Mode::empty()).ok()
}

fn names_in(folder: &OwnedFd) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = Dir::read_from(folder)
        .into_iter()
        .flatten()
        .map_while(Result::ok);
    entries.map(|entry| std::ffi::OsStr::from_bytes(entry.file_name().to_bytes()).into())
}
