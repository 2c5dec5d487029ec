//! `packages/` in the state.
//!
//! ```text
//! database/              the manager's own lists of what the repositories have
//! unpacked/NAME_VERSION/ files/ has a package's files, and `script` what it would run
//! layers/ID/             root/ has hard links to those files, and contents.json says which;
//!                        database/ has links to the lists that they were chosen from
//! projects/HASH          a link to the project's layer
//! ```

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cordon_policy::config::Account;
use cordon_policy::host::{self, Memo};
use cordon_policy::paths::Resolved;
use serde::{Deserialize, Serialize};

use crate::api::text::{abridged, name_for};
use crate::api::{Code, Context, Result};
use crate::store::{Lock, remove_tree, write_atomically};

const CONTENTS: &str = "contents.json";

/// It can't be taken for an option, a pattern or a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PackageName(String);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Package {
    pub name: PackageName,
    pub version: String,
}

/// Changes whenever the host's packages do.
pub type HostStamp = Vec<Option<SystemTime>>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Contents {
    /// What was asked for.
    pub names: BTreeSet<PackageName>,
    /// Those and their dependencies, but for what the host has.
    pub packages: Vec<Package>,
    /// The host that it fits.
    pub host: HostStamp,
    pub refused: Option<Refusal>,
}

/// Why a layer could not be made anew for a later host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub host: HostStamp,
    pub time: SystemTime,
    pub cause: String,
}

/// It is not removed while this exists.
pub struct Layer {
    pub folder: PathBuf,
    _use: Lock,
}

#[derive(Clone)]
pub struct Shelf(PathBuf);

impl PackageName {
    pub fn parse(text: &str) -> Result<Self> {
        Self::exact(&text.trim().to_ascii_lowercase())
    }

    pub(super) fn exact(name: &str) -> Result<Self> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"+-._@".contains(&byte);
        let has_plain_ends = name.starts_with(char::is_alphanumeric) && !name.ends_with('-');
        if has_plain_ends && name.len() <= 100 && name.bytes().all(is_plain) {
            return Ok(Self(name.to_owned()));
        }
        let error = format!("{:?} is not the name of a package", abridged(name, 100));
        Err(Code::InvalidArgument
            .because(error)
            .fix("give each name by itself, with no version"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Layer {
    pub fn root(&self) -> PathBuf {
        self.folder.join("root")
    }

    pub fn database(&self) -> PathBuf {
        self.folder.join("database")
    }

    pub fn contents(&self) -> Result<Contents> {
        let file = self.folder.join(CONTENTS);
        let contents = fs::read(&file).and_then(|text| Ok(serde_json::from_slice(&text)?));
        contents.cannot(format_args!("read {}", file.display()))
    }

    pub fn describe(&self, contents: &Contents) -> Result<()> {
        let text = serde_json::json!(contents).to_string();
        write_atomically(&self.folder.join(CONTENTS), &text, 0o600)
    }
}

impl Shelf {
    pub fn of(account: &Account) -> Self {
        Self(account.state_folder.join("packages"))
    }

    /// A server knows this without a system call.
    pub fn has_layer(&self, project: &Path) -> bool {
        static KNOWN: Memo<PathBuf, bool> = Memo::new();
        let link = self.link_of(project);
        KNOWN.get(link.clone(), || host::is_link(&link)).0
    }

    pub fn layer_of(&self, project: &Path) -> Result<Option<Layer>> {
        let link = self.link_of(project);
        loop {
            let folder = match link.canonicalize() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                other => other.cannot(format_args!("follow {}", link.display()))?,
            };
            match Lock::share(&folder) {
                Ok(lock) if link.canonicalize().is_ok_and(|now| now == folder) => {
                    return Ok(Some(Layer { folder, _use: lock }));
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(error).cannot(format_args!("open {}", folder.display()));
                }
                // It has just been replaced.
                _ => {}
            }
        }
    }

    /// Whoever changes the shelf holds this. It blocks.
    pub fn lock(&self) -> Result<Lock> {
        let mut private = fs::DirBuilder::new();
        private.recursive(true).mode(0o700);
        let mut parts = ["database", "unpacked", "layers", "projects"].into_iter();
        let made = parts.try_for_each(|part| private.create(self.0.join(part)));
        made.and_then(|()| Lock::take(&self.0))
            .cannot(format_args!("open {}", self.0.display()))
    }

    pub fn database(&self) -> PathBuf {
        self.real("database")
    }

    pub fn unpacked(&self, Package { name, version }: &Package) -> PathBuf {
        self.real("unpacked").join(format!("{}_{version}", name.0))
    }

    /// An empty one. Unless a project gets it, the next sweep removes it.
    pub fn new_layer(&self) -> Result<Layer> {
        let made = tempfile::Builder::new()
            .prefix("")
            .tempdir_in(self.real("layers"));
        let layer = made.and_then(|made| {
            let folder = made.keep();
            Lock::share(&folder).map(|lock| Layer { folder, _use: lock })
        });
        layer.cannot("make a folder for the packages")
    }

    /// Returns once all that has been written to it would outlast a power cut.
    pub fn sync(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(fs::File::open(&self.0)?)?)
    }

    pub fn give(&self, project: &Path, layer: Option<&Layer>) -> io::Result<()> {
        let link = self.link_of(project);
        let Some(Layer { folder, .. }) = layer else {
            return remove_tree(&link);
        };
        let draft = folder.join("link");
        symlink(
            Path::new("../layers").join(folder.file_name().unwrap_or_default()),
            &draft,
        )?;
        self.sync()?;
        fs::rename(draft, link)
    }

    /// Removes the layers that no project or run has, and the packages that no project has.
    pub fn sweep(&self) {
        let entries = |part| {
            let entries = fs::read_dir(self.real(part)).into_iter().flatten();
            entries.flatten().map(|entry| entry.path())
        };
        let mut kept = BTreeSet::new();
        for folder in entries("projects").filter_map(|link| link.canonicalize().ok()) {
            let layer = Lock::share(&folder).map(|lock| Layer {
                folder: folder.clone(),
                _use: lock,
            });
            let packages = layer
                .ok()
                .and_then(|it| it.contents().ok())
                .unwrap_or_default()
                .packages;
            kept.extend(packages.iter().map(|it| self.unpacked(it)).chain([folder]));
        }
        for folder in entries("unpacked").chain(entries("layers")) {
            if !kept.contains(&folder)
                && let Ok(Some(_unused)) = Lock::try_take(&folder)
            {
                // By way of a name that nobody takes for a whole package.
                let doomed = self.real("layers").join("doomed");
                let _ = remove_tree(&doomed)
                    .and_then(|()| fs::rename(&folder, &doomed))
                    .and_then(|()| remove_tree(&doomed));
            }
        }
    }

    fn link_of(&self, project: &Path) -> PathBuf {
        self.0.join("projects").join(name_for(project))
    }

    /// A sandbox takes only a path without links.
    fn real(&self, part: &str) -> PathBuf {
        Resolved::new(&self.0.join(part)).path
    }
}
