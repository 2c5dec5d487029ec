//! One process's hold on the layer that a workspace's runs write.
//!
//! A cache that the host has too is an overlay of the two. It is mounted once, by the
//! [keeper](cordon_sandbox::Keeper) of whichever process comes first, and each run gets a copy of
//! that mount. Any other cache is a plain folder.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use cordon_policy::planner::PlanContext;
use cordon_sandbox::plan::{Cache, CacheFolders, CacheWrites, MountKind, Overlay, Plan, Source};
use cordon_sandbox::{Holding, KeptMount};
use walkdir::WalkDir;

use super::{Caches, OVERLAID, UPPER, entries, make_folder, mark_as_used, migrate, random_name};
use crate::api::text::name_for;
use crate::api::{Context, Result};
use crate::sandbox::{IdleKeeper, OwnedKeeper};
use crate::store::{Lock, remove_tree};

/// Ends the name of a keeper's socket. A keeper serves only its own version.
const SOCKET: &str = concat!(env!("CARGO_PKG_VERSION"), ".socket");

/// How much of what earlier keepers have left can wait to be removed.
const MAX_LEFT: usize = 256;

/// Which layer a run gets, and which caches in it.
#[derive(Clone, PartialEq)]
pub struct LayerSpec {
    state_folder: PathBuf,
    workspace: PathBuf,
    /// What one run may read, it can copy into a cache. So profiles that hide different things get
    /// different layers.
    hidden: BTreeSet<String>,
    /// Each with its place in the run.
    caches: Vec<(PathBuf, Cache)>,
}

/// Where one run's writes go.
#[derive(Clone, PartialEq)]
pub enum Destination {
    Layer,
    /// The folder of its view.
    View(PathBuf),
    /// A run that can't write its workspace must not reach later runs through a cache either.
    Nowhere,
}

pub struct Layer {
    pub spec: LayerSpec,
    /// The workspace's.
    folder: PathBuf,
    /// One for each cache.
    uppers: Vec<Source>,
    keeper: Option<OwnedKeeper>,
    /// Why a cache lacks the host's copy, if one does.
    pub trouble: Option<String>,
    in_use: Lock,
}

/// What one sandbox is built with.
#[derive(Default)]
pub struct CacheMounts {
    pub folders: Vec<CacheFolders>,
    pub shared: Vec<(PathBuf, OwnedFd)>,
    /// Where the run's writes land on the disk.
    pub written: Vec<PathBuf>,
    /// The folders that are left out for being empty.
    pub left_out: Vec<PathBuf>,
}

impl LayerSpec {
    /// `None` if `plan` has no caches.
    pub fn of(context: &PlanContext, plan: &Plan) -> Option<Self> {
        let caches = plan.mounts.iter().filter_map(|mount| match &mount.kind {
            MountKind::Cache(cache) => Some((mount.path.clone(), cache.clone())),
            _ => None,
        });
        let caches = Some(Vec::from_iter(caches)).filter(|caches| !caches.is_empty())?;
        Some(Self {
            state_folder: context.account().state_folder.clone(),
            workspace: context.workspace.path.clone(),
            hidden: context
                .profile
                .files
                .hide
                .iter()
                .map(ToString::to_string)
                .collect(),
            caches,
        })
    }
}

impl Layer {
    /// It blocks.
    pub fn open(spec: LayerSpec, keeper: impl FnOnce() -> Result<IdleKeeper>) -> Result<Self> {
        let step = format!("use {}", spec.state_folder.display());
        let caches = Caches::new(&spec.state_folder);
        let _turn = caches.take_turn().cannot(&step)?;
        let (mut this, layer) = Self::hold(spec, &caches).cannot(&step)?;
        if this
            .spec
            .caches
            .iter()
            .any(|(_, cache)| cache.host_copy.is_some())
        {
            // Without a keeper, the run still has the layer.
            this.keeper = this
                .start_keeper(&layer, keeper)
                .inspect_err(|error| this.trouble = Some(error.message.clone()))
                .ok();
            let failure = this.keeper.iter().flat_map(|it| &it.keeper.failures).next();
            this.trouble = this.trouble.take().or(failure.map(ToString::to_string));
        }
        Ok(this)
    }

    /// Also returns the layer's folder.
    fn hold(spec: LayerSpec, caches: &Caches) -> io::Result<(Self, PathBuf)> {
        let folder = caches.of(&spec.workspace);
        if !folder.exists() {
            caches.add(&spec.workspace)?;
        }
        let rules = Vec::from_iter(spec.hidden.iter().map(String::as_str)).join("\0");
        let layer = folder.join(name_for(Path::new(&rules)));
        let mut left = Vec::new();
        if Lock::try_take(&folder)?.is_some() {
            migrate::claim(&folder, &layer)?;
            left.extend(entries(&layer.join("keepers")));
        }
        let in_use = Lock::share(&folder)?;
        mark_as_used(&folder);

        let marks = layer.join(OVERLAID);
        let overlaid = BTreeSet::from_iter(entries(&marks));
        let mut uppers = Vec::new();
        for (_, cache) in &spec.caches {
            let upper = made(&layer.join(UPPER).join(folder_name(cache)))?;
            let mark = marks.join(folder_name(cache));
            match (cache.host_copy.is_some(), overlaid.contains(&mark)) {
                (true, false) => make_folder(&marks).and_then(|()| fs::write(mark, ""))?,
                (false, true) => {
                    remove_whiteouts(&upper.path).and_then(|()| fs::remove_file(mark))?
                }
                _ => {}
            }
            uppers.push(upper);
        }
        sweep(left)?;
        Ok((
            Self {
                spec,
                folder,
                uppers,
                keeper: None,
                trouble: None,
                in_use,
            },
            layer,
        ))
    }

    fn start_keeper(
        &self,
        layer: &Path,
        keeper: impl FnOnce() -> Result<IdleKeeper>,
    ) -> Result<OwnedKeeper> {
        let keeper = keeper()?;
        let keepers = layer.join("keepers");
        let prepare = || {
            make_folder(&keepers)?;
            // A socket's path can't be longer than 107 bytes.
            let handle = File::open(&keepers)?;
            let short = PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()));
            let mut mounted = mounts_of_keepers(&short)?;
            let mut holdings = Vec::new();
            for ((_, cache), upper) in self.spec.caches.iter().zip(&self.uppers) {
                let Some(host) = &cache.host_copy else {
                    continue;
                };
                let name = mount_name(cache, host);
                let holding = match mounted.remove(&name) {
                    Some(mount) => Holding::Shared(mount),
                    // A volatile overlay never takes the same work folder twice.
                    None => Holding::New(Overlay {
                        lower: vec![host.clone()],
                        upper: Some((upper.clone(), made(&keepers.join(random_name()?))?)),
                    }),
                };
                holdings.push((name, holding));
            }
            let listener = UnixListener::bind(short.join(format!("{}-{SOCKET}", random_name()?)))?;
            io::Result::Ok((holdings, listener))
        };
        let (holdings, listener) = prepare().cannot("share the workspace's caches")?;
        keeper.hold(holdings, Some(listener))
    }

    /// Whether nobody has removed its folders or ended its keeper.
    pub fn is_whole(&self) -> bool {
        self.in_use.is_at(&self.folder) && self.keeper.iter().all(|it| it.keeper.is_alive())
    }

    /// Has its overlays show what the host has now.
    pub fn refresh(&self) -> Result<()> {
        Ok(self.keeper.iter().try_for_each(|it| it.keeper.refresh())?)
    }

    /// It blocks.
    pub fn mounts_for(&self, destination: &Destination) -> Result<CacheMounts> {
        // Init covers the files in them that hold a secret, and must find each.
        self.refresh()?;
        let copies = self.keeper.as_ref().map(|it| it.keeper.copies());
        let mut copies = copies.transpose()?.unwrap_or_default();
        if let Destination::View(view) = destination {
            remove_tree(&view.join("caches/work")).cannot("prepare the view's caches")?;
        }
        let mut mounts = CacheMounts::default();
        for ((place, cache), upper) in self.spec.caches.iter().zip(&self.uppers) {
            let copy = cache
                .host_copy
                .as_ref()
                .and_then(|host| copies.remove(mount_name(cache, host).as_str()));
            let is_left_out =
                copy.is_none() && *destination != Destination::Layer && is_empty(&upper.path);
            mounts
                .left_out
                .extend(is_left_out.then(|| upper.path.clone()));
            let writes = match destination {
                Destination::Layer => {
                    mounts.written.push(upper.path.clone());
                    CacheWrites::Kept
                }
                Destination::View(view) => {
                    let own = |part| {
                        made(&view.join("caches").join(part).join(folder_name(cache)))
                            .cannot("prepare the view's caches")
                    };
                    let upper = own(UPPER)?;
                    mounts.written.push(upper.path.clone());
                    // Without an overlay, it needs no work folder.
                    let work = if is_left_out {
                        upper.clone()
                    } else {
                        own("work")?
                    };
                    CacheWrites::Aside(upper, work)
                }
                Destination::Nowhere => CacheWrites::Nowhere,
            };
            let kept = (copy.is_none() && !is_left_out).then(|| upper.clone());
            mounts.folders.push(CacheFolders { kept, writes });
            mounts.shared.extend(copy.map(|copy| (place.clone(), copy)));
        }
        Ok(mounts)
    }
}

impl Drop for Layer {
    fn drop(&mut self) {
        mark_as_used(&self.folder);
    }
}

/// Removes what earlier keepers have `left`. Each folder takes the disk a moment, so that is done
/// while the run goes on. What a short run does not get to stays for the next.
fn sweep(mut left: Vec<PathBuf>) -> io::Result<()> {
    let remove = |left: Vec<PathBuf>| left.iter().for_each(|entry| drop(remove_tree(entry)));
    remove(left.split_off(left.len().min(MAX_LEFT)));
    if !left.is_empty() {
        std::thread::Builder::new().spawn(move || remove(left))?;
    }
    Ok(())
}

/// Copies of all that the keepers with a socket in `folder` hold.
fn mounts_of_keepers(folder: &Path) -> io::Result<HashMap<String, KeptMount>> {
    let mut mounts = HashMap::new();
    for socket in
        entries(folder).filter(|entry| entry.extension().is_some_and(|end| end == "socket"))
    {
        let is_own_version = socket.to_string_lossy().ends_with(&format!("-{SOCKET}"));
        let found = match is_own_version {
            true => KeptMount::of_keeper(&socket),
            false => std::os::unix::net::UnixStream::connect(&socket).and(Err(io::Error::other(
                "another version of cordon is using them",
            ))),
        };
        match found {
            Ok(found) => mounts.extend(found),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::Other | io::ErrorKind::WouldBlock
                ) =>
            {
                return Err(error);
            }
            // That keeper has ended.
            Err(_) => drop(fs::remove_file(socket)),
        }
    }
    Ok(mounts)
}

/// When the host replaces its folder, an overlay of the old one is of no more use.
fn mount_name(cache: &Cache, host: &Source) -> String {
    format!("{} {} {}", cache.name, host.inode.device, host.inode.number)
}

fn folder_name(cache: &Cache) -> String {
    cache.name.replace('%', "%25").replace('/', "%2F")
}

fn made(folder: &Path) -> io::Result<Source> {
    let found = folder
        .symlink_metadata()
        .or_else(|_| make_folder(folder).and_then(|()| folder.symlink_metadata()))?;
    Ok(Source {
        path: folder.to_owned(),
        inode: (&found).into(),
    })
}

pub fn is_empty(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none())
}

/// An overlay marks what a run has removed of the host's with a device. A plain folder would show
/// those.
fn remove_whiteouts(upper: &Path) -> io::Result<()> {
    let all = WalkDir::new(upper).into_iter().flatten();
    for mark in all.filter(|entry| {
        fs::symlink_metadata(entry.path()).is_ok_and(|it| it.file_type().is_char_device())
    }) {
        // A run may be at work there, and put a link in the place of a folder.
        let (folder, name) = cordon_policy::paths::open_parent(mark.path())?;
        // One in a read-only folder stays.
        let _ = rustix::fs::unlinkat(folder, name, rustix::fs::AtFlags::empty());
    }
    Ok(())
}
