//! The overlays of a workspace's layer over the host's caches, as one process's keeper holds them.
//!
//! Each is mounted once, by the [keeper](cordon_sandbox::Keeper) of whichever process comes first.
//! A remount has it show what the host has changed since, but for the files and folders that a run
//! has in use. For a download that is at worst a cache miss. An outdated program would be a wrong
//! result, so a folder of programs is mounted anew once the host has changed it.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use cordon_policy::host::{self, Memo, Names};
use cordon_sandbox::plan::{Cache, Overlay, Source};
use cordon_sandbox::{Holding, KeptMount};

use super::{entries, made, make_folder, random_name};
use crate::api::{Context, Result};
use crate::sandbox::{IdleKeeper, OwnedKeeper};
use crate::store::remove_tree;
use crate::workspace::snapshot::{Moment, file_clock};

/// Ends the name of a keeper's socket. A keeper serves only its own version.
const SOCKET: &str = concat!(env!("CARGO_PKG_VERSION"), ".socket");
/// How much of what earlier keepers have left can wait to be removed.
const MAX_LEFT: usize = 256;
/// How much of a folder of programs is looked at, from the top. An upgrade shows there.
const MAX_ENTRIES: usize = 20_000;

/// The folders of one cache.
pub struct Stack<'a> {
    pub cache: &'a Cache,
    pub upper: &'a Source,
    /// The topmost first. Never empty.
    pub lower: &'a [Source],
}

pub struct Overlays {
    owned: OwnedKeeper,
    /// By the names of the caches.
    mounts: HashMap<String, Mounted>,
}

struct Mounted {
    /// What the keepers know it by: its cache and lower folders, and then its time.
    name: String,
    since: Moment,
    /// The host's folder, if that holds programs.
    programs: Option<PathBuf>,
}

impl Overlays {
    /// `folder` has the keepers' sockets. It blocks, and needs the caches' turn.
    pub fn start(folder: &Path, stacks: &[Stack<'_>], keeper: IdleKeeper) -> Result<Self> {
        let mut mounts = HashMap::new();
        let mut prepare = || {
            make_folder(folder)?;
            // A socket's path can't be longer than 107 bytes.
            let handle = File::open(folder)?;
            let short = PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()));
            let mut offered = mounts_of_keepers(&short)?;
            let mut holdings = Vec::new();
            for stack in stacks {
                let newest = offered
                    .keys()
                    .filter_map(|name| stack.mounted_as(name))
                    .max_by_key(|it| it.since);
                let shared = newest
                    .filter(Mounted::is_current)
                    .and_then(|it| Some((Holding::Shared(offered.remove(&it.name)?), it)));
                let (holding, mounted) = match shared {
                    Some(shared) => shared,
                    None => {
                        // A volatile overlay never takes the same work folder twice.
                        let work = made(&folder.join(random_name()?))?;
                        let upper = Some((stack.upper.clone(), work));
                        (
                            Holding::New(Overlay {
                                lower: stack.lower.to_vec(),
                                upper,
                            }),
                            stack.mounted(file_clock()),
                        )
                    }
                };
                holdings.push((mounted.name.clone(), holding));
                mounts.insert(stack.cache.name.clone(), mounted);
            }
            let listener = UnixListener::bind(short.join(format!("{}-{SOCKET}", random_name()?)))?;
            io::Result::Ok((holdings, listener))
        };
        let (holdings, listener) = prepare().cannot("share the workspace's caches")?;
        let owned = keeper.hold(holdings, Some(listener))?;
        owned.keeper.refresh()?;
        Ok(Self { owned, mounts })
    }

    /// Why one could not be mounted, if one could not.
    pub fn failure(&self) -> Option<String> {
        self.owned.keeper.failures.first().map(ToString::to_string)
    }

    /// Has them show what the host has now. Returns whether they can. It blocks.
    pub fn refresh(&self) -> bool {
        let keeper = &self.owned.keeper;
        keeper.is_alive()
            && self.mounts.values().all(Mounted::is_current)
            && keeper.refresh().is_ok()
    }

    /// For one sandbox, by the names of the caches. It blocks.
    pub fn copies(&self) -> Result<HashMap<&str, OwnedFd>> {
        let mut copies = self.owned.keeper.copies()?;
        let named = self.mounts.iter();
        Ok(named
            .filter_map(|(cache, mounted)| {
                Some((cache.as_str(), copies.remove(mounted.name.as_str())?))
            })
            .collect())
    }
}

impl Stack<'_> {
    fn mounted(&self, since: Moment) -> Mounted {
        let lower = Vec::from_iter(self.lower.iter().map(|folder| folder.inode));
        let programs = self
            .cache
            .host_copy
            .as_ref()
            .filter(|_| self.cache.holds_programs);
        Mounted {
            name: format!("{} {lower:?} {}.{}", self.cache.name, since.0, since.1),
            since,
            programs: programs.map(|host| host.path.clone()),
        }
    }

    /// `None` if the mount with this name is of other folders.
    fn mounted_as(&self, name: &str) -> Option<Mounted> {
        let (seconds, nanoseconds) = name.rsplit_once(' ')?.1.split_once('.')?;
        Some(self.mounted((seconds.parse().ok()?, nanoseconds.parse().ok()?)))
            .filter(|it| it.name == name)
    }
}

impl Mounted {
    fn is_current(&self) -> bool {
        static LAST_CHANGES: Memo<PathBuf, Moment> = Memo::new();
        self.programs.as_ref().is_none_or(|folder| {
            LAST_CHANGES.get(folder.clone(), || last_change(folder)).0 < self.since
        })
    }
}

/// When an entry has last come or gone in `top`, or beneath it.
fn last_change(top: &Path) -> Moment {
    let mut last = (0, 0);
    let mut seen = 0;
    let mut pending = VecDeque::from([top.to_owned()]);
    while let Some(folder) = pending.pop_front().filter(|_| seen < MAX_ENTRIES) {
        let entries = host::list(&folder, &Names::All).unwrap_or_default();
        if let Ok(found) = host::entry(&folder) {
            last = last.max((found.ctime(), found.ctime_nsec()));
        }
        seen += entries.len();
        let folders = entries.iter().filter(|(_, kind)| kind.is_dir());
        pending.extend(folders.map(|(name, _)| folder.join(name)));
    }
    last
}

/// Removes what earlier keepers have `left`. Each folder takes the disk a moment, so that is done
/// while the run goes on. What a short run does not get to stays for the next.
pub fn sweep(mut left: Vec<PathBuf>) -> io::Result<()> {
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
            false => UnixStream::connect(&socket).and(Err(io::Error::other(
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
