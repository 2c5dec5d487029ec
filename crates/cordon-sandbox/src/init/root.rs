//! Builds the sandbox's file tree on an empty root, and moves into it.
//!
//! Every mount goes from descriptor to descriptor, and no path is resolved through a link. So a
//! process that changes the workspace meanwhile can make set-up fail, but can't redirect it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use libc::{MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, MoveMountFlags, UnmountFlags};

use super::mounts::{
    INERT, clone_tree, host_tree, lay, move_mount, new_filesystem, open_source, open_upper,
    open_without_links, overlay, scratch_upper,
};
use super::sys;
use crate::cgroup::Cgroup;
use crate::error::{Context, Error, Result};
use crate::plan::{
    Access, Cache, CacheFolders, CacheWrites, DEVICES, Mount, MountKind, Overlay, Plan,
    SETUP_FOLDER, Source,
};

/// Devices work on a read-only mount. It keeps root from changing the mode of the host's nodes.
const DEVICE: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NOEXEC | MOUNT_ATTR_RDONLY;
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// Nobody can open these. A mask that was merely empty would be read, and committed, as the truth.
pub const FOLDER_MASK: &str = "run/.hidden-folder";
const FILE_MASK: &str = "run/.hidden-file";

/// The new root, while the host's is still in reach.
pub struct Root {
    top: OwnedFd,
    /// Writable only for as long as mount points are being made in them.
    passages: Vec<OwnedFd>,
    files_made: usize,
    /// The set-up folder, if the plan has one.
    pub setup: Option<OwnedFd>,
    /// Why a cache shows nothing of its lower layers, if one does not.
    pub cache_trouble: Option<String>,
    /// The plan's overlays that a keeper has mounted already, by their paths.
    pub shared: BTreeMap<PathBuf, OwnedFd>,
    /// For the caches that are still to be mounted.
    pub caches: std::vec::IntoIter<CacheFolders>,
}

impl Root {
    /// With `/dev` and `/proc`, which are the same in every sandbox. Landlock opens them only where
    /// the plan says.
    pub fn with_devices() -> Result<Self> {
        let root = Self::create().cannot("create the sandbox's root")?;
        root.devices(Path::new("/dev"))
            .cannot("mount /dev in the sandbox")?;
        root.proc(Path::new("/proc"))
            .cannot("mount /proc in the sandbox")?;
        Ok(root)
    }

    /// Shows `mounted` each mount as it is made.
    pub fn build(
        mut self,
        plan: &Plan,
        cgroup: Option<&Cgroup>,
        mut mounted: impl FnMut(&MountKind, &OwnedFd) -> io::Result<()>,
    ) -> Result<Self> {
        // Out of its turn: an overlay that comes earlier may need a folder in it.
        if let Some(bytes) = plan.setup_bytes() {
            let setup = scratch(bytes).cannot("create the set-up folder")?;
            self.attach(&setup, Path::new(SETUP_FOLDER), true)
                .cannot("mount the set-up folder")?;
            self.setup = Some(setup);
        }
        let cgroup_folders = cgroup
            .map(|cgroup| cgroup.folders(&plan.limits))
            .unwrap_or_default();

        let mut enclosing: Vec<&Mount> = Vec::new();
        for mount in &plan.mounts {
            enclosing.retain(|outer| mount.path.starts_with(&outer.path));
            let outer = enclosing.last().map(|outer| &outer.kind);
            let mut add = || {
                if mount.kind == MountKind::Cgroup {
                    for (name, folder) in &cgroup_folders {
                        mounted(&mount.kind, &self.cgroup(folder, &mount.path.join(name))?)?;
                    }
                }
                let tree = self.add(mount, outer)?;
                tree.iter()
                    .try_for_each(|tree| mounted(&mount.kind, tree))?;
                io::Result::Ok(tree)
            };
            let step = format_args!("mount {} in the sandbox", mount.path.display());
            // Whatever the kernel's error, the caller's path or rights are not at fault.
            let tree = add().cannot(step).map_err(Error::new)?;
            self.passages
                .extend(tree.filter(|_| mount.kind == MountKind::EmptyDir));
            enclosing.push(mount);
        }
        Ok(self)
    }

    pub fn create() -> io::Result<Self> {
        // From here on no mount event travels between the host and the sandbox, either way.
        rustix::mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;
        let top = new_filesystem("tmpfs", &[("mode", "755")], INERT)?;
        // Stacked on `/`, it hides nothing: an absolute path starts beneath such a mount.
        move_mount(&top, open_without_links(CWD, Path::new("/"))?)?;
        // One of each mask, which is cloned for every hidden path.
        rustix::fs::mkdirat(&top, "run", Mode::from(0o755))?;
        rustix::fs::mkdirat(&top, FOLDER_MASK, Mode::empty())?;
        rustix::fs::mknodat(&top, FILE_MASK, FileType::RegularFile, Mode::empty(), 0)?;
        Ok(Self {
            top,
            passages: Vec::new(),
            files_made: 0,
            setup: None,
            cache_trouble: None,
            shared: BTreeMap::new(),
            caches: Default::default(),
        })
    }

    fn add(
        &mut self,
        Mount { path, kind }: &Mount,
        outer: Option<&MountKind>,
    ) -> io::Result<Option<OwnedFd>> {
        // A mount point that is made inside a host folder, or through a link, would stay there.
        let on_host = outer.is_some_and(|outer| {
            !outer.is_scratch() && !matches!(outer, MountKind::EmptyDir | MountKind::Devices)
        });
        let (tree, folder) = match kind {
            MountKind::Host(inode, access) => (host_tree(path, *inode, *access)?, inode.folder),
            MountKind::Socket(inode) => (host_tree(path, *inode, Access::Read)?, false),
            MountKind::Private(Source { path, inode }) => {
                (host_tree(path, *inode, Access::Write)?, true)
            }
            MountKind::Overlay(layers) => match self.shared.remove(path) {
                // The keeper's is writable, for whichever run may write it.
                Some(tree) if layers.upper.is_none() => {
                    sys::set_mount_attributes(tree.as_fd(), MOUNT_ATTR_RDONLY, true)?;
                    (tree, true)
                }
                Some(tree) => (tree, true),
                None => (overlay(layers)?.tree, true),
            },
            MountKind::Layered { host, layers } => {
                let path = path.clone();
                let host = host.map(|inode| Source { path, inode });
                let lower = Vec::from_iter(host.into_iter().chain(layers.iter().cloned()));
                match &lower[..] {
                    [Source { path, inode }] => {
                        (host_tree(path, *inode, Access::Read)?, inode.folder)
                    }
                    _ => (overlay(&Overlay { lower, upper: None })?.tree, true),
                }
            }
            MountKind::Pin(access) => {
                let read_only = if *access == Access::Read {
                    MOUNT_ATTR_RDONLY
                } else {
                    0
                };
                let itself = open_without_links(&self.top, relative(path))?;
                (clone_tree(itself, INERT | read_only)?, true)
            }
            MountKind::Cache(cache) => {
                match self.cache(path, cache, outer.is_some_and(MountKind::is_scratch))? {
                    Some(tree) => (tree, true),
                    None => return Ok(None),
                }
            }
            MountKind::Scratch { bytes } => (scratch(*bytes)?, true),
            MountKind::TempOverlay { inode, changes } => {
                let lower = open_source(&Source {
                    path: path.clone(),
                    inode: *inode,
                })?;
                let laid = self
                    .upper_in_setup(changes)
                    .and_then(|upper| lay(&[lower], Some(upper)));
                // Where there can be no overlay, writing fails instead.
                let tree = laid
                    .map(|laid| laid.tree)
                    .or_else(|_| host_tree(path, *inode, Access::Read))?;
                (tree, true)
            }
            MountKind::Redirect(target) => return self.redirect(path, target).map(|()| None),
            MountKind::Copy { .. } if on_host => return Err(Errno::EXIST.into()),
            MountKind::Copy {
                content,
                executable,
            } => {
                let mode = Mode::from(if *executable { 0o755 } else { 0o644 });
                self.make_folder_for(path)?;
                return self.write(relative(path), content, mode).map(|_| None);
            }
            // It can be several mounts, which `build` has made.
            MountKind::Cgroup => return Ok(None),
            MountKind::EmptyDir => (new_filesystem("tmpfs", &[("mode", "755")], INERT)?, true),
            MountKind::Mask { folder } => (self.mask(*folder)?, *folder),
            MountKind::File(content) => (self.file(content)?, false),
            MountKind::Link(_) if on_host => return Err(Errno::EXIST.into()),
            MountKind::Link(target) => return self.link(path, target).map(|()| None),
            MountKind::Proc | MountKind::Devices | MountKind::Setup { .. } => {
                return open_without_links(&self.top, relative(path)).map(Some);
            }
        };
        match on_host {
            true => {
                let target = match open_without_links(&self.top, relative(path)) {
                    // An earlier run has removed it from a cache, so there is nothing to cover.
                    Err(error)
                        if error.kind() == io::ErrorKind::NotFound
                            && matches!(kind, MountKind::File(_) | MountKind::Mask { .. }) =>
                    {
                        return Ok(None);
                    }
                    target => target?,
                };
                // Had the file become a link since it was planned, the mount would cover the link
                // and not the file.
                if is_link(&target)? != is_link(&tree)? {
                    return Err(Errno::LOOP.into());
                }
                move_mount(&tree, target)?
            }
            false => self.attach(&tree, path, folder)?,
        }
        Ok(Some(tree))
    }

    fn cache(
        &mut self,
        path: &Path,
        cache: &Cache,
        is_in_scratch: bool,
    ) -> io::Result<Option<OwnedFd>> {
        let writable = |folder: &Source| host_tree(&folder.path, folder.inode, Access::Write);
        let shared = self.shared.remove(path);
        // Without an overlay, a run can do without the host's downloads, but not without its
        // programs.
        let programs = cache
            .host_copy
            .as_ref()
            .filter(|_| cache.holds_programs && shared.is_none());
        let (None, Some(CacheFolders { kept, writes })) = (programs, self.caches.next()) else {
            return programs
                .map(|host| host_tree(&host.path, host.inode, Access::Read))
                .transpose();
        };
        let kept = shared
            .map(Ok)
            .or_else(|| kept.as_ref().map(writable))
            .transpose()?;

        if let Some(kept) = kept {
            let upper = match &writes {
                CacheWrites::Kept => return Ok(Some(kept)),
                CacheWrites::Aside(upper, work) => open_upper(upper, work)?,
                CacheWrites::Nowhere => {
                    self.upper_in_setup(&format!("cache-{}", self.caches.len()))?
                }
            };
            // Only what is attached can be a layer. It stays beneath whatever is mounted next.
            sys::set_mount_attributes(kept.as_fd(), MOUNT_ATTR_RDONLY, false)?;
            self.attach_in_place(&kept, path)?;
            match lay(&[kept.try_clone()?], Some(upper)) {
                Ok(laid) => return Ok(Some(laid.tree)),
                Err(error) => _ = self.cache_trouble.get_or_insert(error.to_string()),
            }
            if cache.holds_programs {
                return clone_tree(kept, INERT | MOUNT_ATTR_RDONLY).map(Some);
            }
        }
        match &writes {
            CacheWrites::Aside(upper, _) => writable(upper).map(Some),
            _ if is_in_scratch && self.cache_trouble.is_none() => {
                self.make(path, true).map(|()| None)
            }
            _ => {
                let [upper, _] = self.upper_in_setup(&format!("empty-{}", self.caches.len()))?;
                clone_tree(upper, INERT).map(Some)
            }
        }
    }

    fn upper_in_setup(&self, name: &str) -> io::Result<[OwnedFd; 2]> {
        scratch_upper(self.setup.as_ref().ok_or(Errno::INVAL)?, name)
    }

    /// On the folder at `path`, which is made only if it is not there.
    fn attach_in_place(&self, tree: &OwnedFd, path: &Path) -> io::Result<()> {
        match open_without_links(&self.top, relative(path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.attach(tree, path, true),
            target => move_mount(tree, target?),
        }
    }

    fn cgroup(&self, folder: &Path, place: &Path) -> io::Result<OwnedFd> {
        // Read-only, or a run could lift its own limits.
        let tree = clone_tree(
            open_without_links(CWD, folder)?,
            INERT | MOUNT_ATTR_NOEXEC | MOUNT_ATTR_RDONLY,
        )?;
        self.attach(&tree, place, true)?;
        Ok(tree)
    }

    fn redirect(&mut self, path: &Path, target: &Path) -> io::Result<()> {
        let covered = open_without_links(&self.top, relative(path))?;
        // Had the file become a link since it was planned, what that leads to would stay uncovered.
        if is_link(&covered)? {
            return Err(Errno::LOOP.into());
        }
        let link = self.next_name();
        rustix::fs::symlinkat(target, &self.top, &link)?;
        let tree = clone_tree(
            open_without_links(&self.top, &link)?,
            INERT | MOUNT_ATTR_RDONLY,
        )?;
        move_mount(&tree, covered)
    }

    fn proc(&self, folder: &Path) -> io::Result<()> {
        // All of it is read-only: as root, `sys` and `sysrq-trigger` need no capability.
        let attributes = INERT | MOUNT_ATTR_NOEXEC | MOUNT_ATTR_RDONLY;
        self.attach(
            &new_filesystem("proc", &[("hidepid", "ptraceable")], attributes)?,
            folder,
            true,
        )
    }

    fn devices(&self, folder: &Path) -> io::Result<()> {
        for name in DEVICES {
            let device = clone_tree(
                open_without_links(CWD, &Path::new("/dev").join(name))?,
                DEVICE,
            )?;
            self.attach(&device, &folder.join(name), false)?;
        }
        for (name, target) in DEVICE_LINKS {
            self.link(&folder.join(name), Path::new(target))?;
        }
        // A new instance, so that the host's terminals are out of reach.
        let options = [("ptmxmode", "666"), ("mode", "620"), ("max", "256")];
        self.attach(
            &new_filesystem("devpts", &options, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NOEXEC)?,
            &folder.join("pts"),
            true,
        )
    }

    fn mask(&self, folder: bool) -> io::Result<OwnedFd> {
        let mask = Path::new(if folder { FOLDER_MASK } else { FILE_MASK });
        clone_tree(
            open_without_links(&self.top, mask)?,
            INERT | MOUNT_ATTR_RDONLY,
        )
    }

    fn file(&mut self, content: &[u8]) -> io::Result<OwnedFd> {
        let name = self.next_name();
        let file = self.write(&name, content, Mode::from(0o444))?;
        file.set_modified(SystemTime::UNIX_EPOCH)?;
        clone_tree(file, INERT | MOUNT_ATTR_RDONLY)
    }

    /// For something that is made only to be mounted elsewhere.
    fn next_name(&mut self) -> PathBuf {
        self.files_made += 1;
        format!("run/.file-{}", self.files_made).into()
    }

    fn write(&self, name: &Path, content: &[u8], mode: Mode) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::openat(&self.top, name, flags, mode)?);
        file.write_all(content)?;
        Ok(file)
    }

    fn make_folder_for(&self, path: &Path) -> io::Result<()> {
        self.make(path.parent().ok_or(Errno::INVAL)?, true)
    }

    /// Makes a mount point and mounts on it. The way there is init's own, so nobody can have put a
    /// link in it.
    pub fn attach(&self, tree: &OwnedFd, path: &Path, folder: bool) -> io::Result<()> {
        self.make(path, folder)?;
        Ok(rustix::mount::move_mount(
            tree,
            "",
            &self.top,
            relative(path),
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
        )?)
    }

    fn link(&self, path: &Path, target: &Path) -> io::Result<()> {
        self.with_parents(path, |path| rustix::fs::symlinkat(target, &self.top, path))
    }

    fn make(&self, path: &Path, folder: bool) -> io::Result<()> {
        self.with_parents(path, |path| match folder {
            true => rustix::fs::mkdirat(&self.top, path, Mode::from(0o755)),
            false => {
                rustix::fs::mknodat(&self.top, path, FileType::RegularFile, Mode::from(0o644), 0)
            }
        })
    }

    fn with_parents(
        &self,
        path: &Path,
        create: impl Fn(&Path) -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        match (create(relative(path)), path.parent()) {
            (Ok(()) | Err(Errno::EXIST), _) => Ok(()),
            (Err(Errno::NOENT), Some(parent)) => {
                self.make(parent, true)?;
                Ok(create(relative(path))?)
            }
            (Err(error), _) => Err(error.into()),
        }
    }

    /// Makes the new root the only one.
    pub fn pivot(self) -> Result<()> {
        let pivot = || -> io::Result<()> {
            // No more mount points are needed. A write to one of these must fail, not vanish.
            for tree in self.passages.iter().chain([&self.top]) {
                sys::set_mount_attributes(tree.as_fd(), MOUNT_ATTR_RDONLY, false)?;
            }
            rustix::process::fchdir(&self.top)?;
            // With both arguments the same, the old root ends up on top of the new one, ready to be
            // detached.
            rustix::process::pivot_root(".", ".")?;
            Ok(rustix::mount::unmount(".", UnmountFlags::DETACH)?)
        };
        pivot().cannot("enter the sandbox's root")
    }
}

fn scratch(bytes: u64) -> io::Result<OwnedFd> {
    new_filesystem(
        "tmpfs",
        &[("mode", "755"), ("size", &bytes.to_string())],
        INERT,
    )
}

pub fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

fn is_link(file: &OwnedFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode) == FileType::Symlink)
}
