//! Changes the workspace wholly or not at all, through a crash or a full disk.
//!
//! All that takes room is done first, in a staging folder at the top of the workspace. Then the
//! journal is written, and old entries are renamed into that folder and new ones out of it. So rolling
//! back needs nothing but renames. Its owner commits, by storing the transaction's number.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::{fs, io, thread};

use rustix::fs::{AtFlags, Mode};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::conflict::conflict;
use crate::api::{Code, Context, Error, Name, Result};
use crate::attributes::Attributes;
use crate::store::write_atomically;
use crate::workspace::snapshot::{Node, Objects, Tree, is_folder, unless_absent};

const JOURNAL: &str = "journal.json";
/// Exists for as long as the staging folder may.
const MARKER: &str = "staging";
/// With more steps than this, syncing the whole file system is quicker than syncing each file.
const MOST_SINGLE_SYNCS: usize = 200;
/// How many threads clear the staging folder at most, and how many entries are worth one.
const REMOVERS: usize = 8;
const LEAST_SHARE: usize = 100;

/// The content of its files is among the objects.
#[derive(Serialize, Deserialize)]
pub struct Step {
    pub path: Name,
    pub from: Option<Node>,
    pub to: Option<Node>,
    /// Going in, those to give the new entry if it replaces nothing like it. Coming out, those of
    /// the entry that it has taken away, if it puts nothing like that in its place.
    #[serde(skip)]
    pub attributes: Option<Box<Attributes>>,
}

#[derive(Serialize, Deserialize)]
pub struct Transaction {
    /// Its owner's count of transactions, once this one is committed.
    pub number: u64,
    /// Each folder comes before what is in it.
    pub steps: Vec<Step>,
}

pub struct Journal {
    /// Where it is kept, in cordon's state.
    pub folder: PathBuf,
    /// The folder that it changes.
    pub workspace: PathBuf,
    /// The name of the staging folder in there.
    pub staging: PathBuf,
}

struct WorkDirs {
    host: Tree,
    staging: Tree,
    syncs_each: bool,
}

impl Journal {
    /// Whether a transaction is under way, or was cut short.
    pub fn exists(&self) -> bool {
        self.folder.join(MARKER).exists()
    }

    /// Takes the steps. Whatever comes of it, [`Self::settle`] must follow.
    pub fn carry_out(&self, objects: &Objects, transaction: &mut Transaction) -> Result<()> {
        // First, so that a crash can't leave a staging folder that nobody knows of.
        write_atomically(&self.folder.join(MARKER), "", 0o600)?;
        let place = WorkDirs::create(self, transaction.steps.len())
            .cannot("make a staging folder in the workspace")?;
        for (index, step) in transaction.steps.iter_mut().enumerate() {
            place.stage(objects, index, step)?;
        }
        let steps = &transaction.steps;
        // The journal must never name a file that a power cut can still take away.
        let replaced = steps.iter().filter_map(|step| step.from.as_ref()?.hash());
        let replaced: Vec<_> = replaced
            .filter(|hash| objects.file(*hash).is_ok())
            .collect();
        objects
            .sync(Some(&replaced[..]).filter(|_| place.syncs_each))
            .and_then(|()| place.sync([&place.staging, &place.host]))
            .cannot("sync the staged files")?;
        let text =
            serde_json::to_string(transaction).map_err(|error| Code::Internal.because(error))?;
        write_atomically(&self.folder.join(JOURNAL), &text, 0o600)?;

        // Up to here the workspace is as it was. From here, the journal says how to get it back.
        let set_aside = place.swap(steps)?;
        place.sync_parents(steps).cannot("sync the workspace")?;
        // A program that had one of them open writes to it still, and that would be lost with the
        // staging folder.
        for (index, stamp) in set_aside {
            let path = &steps[index].path;
            let now = place.staging.node(&old_name(index));
            if now.cannot(format_args!("check {path}"))? != stamp {
                return Err(conflict(vec![path.clone()]));
            }
        }
        Ok(())
    }

    /// Rolls a transaction back unless its number is the `committed` one, and clears up after it.
    /// Says what could not be put back.
    pub fn settle(&self, committed: u64) -> Result<Vec<String>> {
        let mut leftovers = Vec::new();
        let mut settle = || -> io::Result<()> {
            let text = unless_absent(fs::read(self.folder.join(JOURNAL)))?;
            let transaction: Option<Transaction> =
                text.map(|text| serde_json::from_slice(&text)).transpose()?;
            let steps = transaction.as_ref().map_or(0, |it| it.steps.len());
            let place = unless_absent(WorkDirs::open(self, steps))?;
            if let Some(Transaction { number, steps }) = transaction {
                if let Some(place) = place.as_ref().filter(|_| number != committed) {
                    leftovers = place.roll_back(&steps)?;
                    place.sync_parents(&steps)?;
                }
                // Gone for good before the staging folder is cleared, or a later roll-back would
                // miss the old files.
                fs::remove_file(self.folder.join(JOURNAL))?;
                File::open(&self.folder)?.sync_all()?;
            }
            place.map_or(Ok(()), |place| place.clear(&self.staging))
        };
        settle().cannot(format_args!(
            "put the workspace in order, and its earlier files are in {}",
            self.workspace.join(&self.staging).display()
        ))?;
        unless_absent(fs::remove_file(self.folder.join(MARKER)))
            .map(|_| leftovers)
            .cannot("complete the journal")
    }
}

/// What to say of a transaction that has failed with `error`, and has then been `settled`.
pub fn rolled_back(error: Error, settled: Result<Vec<String>>) -> Error {
    match settled {
        Ok(leftovers) if !leftovers.is_empty() => Code::Conflict
            .because(format_args!(
                "the host wrote to the workspace meanwhile, so this was taken back, but {}",
                leftovers.join("; ")
            ))
            .fix("look at those paths, and try again when they are as they were"),
        Ok(_) if error.code == Code::Conflict => error,
        Ok(_) => error
            .code
            .because(format_args!("nothing was changed: {error}")),
        Err(worse) => worse
            .code
            .because(format_args!("the workspace is changed in part: {worse}")),
    }
}

impl WorkDirs {
    fn create(journal: &Journal, steps: usize) -> io::Result<Self> {
        let Tree(workspace) = Tree::open(&journal.workspace)?;
        rustix::fs::mkdirat(workspace, &journal.staging, Mode::RWXU)?;
        Self::open(journal, steps)
    }

    fn open(journal: &Journal, steps: usize) -> io::Result<Self> {
        let host = Tree::open(&journal.workspace)?;
        Ok(Self {
            staging: host.folder(&journal.staging)?,
            host,
            syncs_each: steps <= MOST_SINGLE_SYNCS,
        })
    }

    /// Makes the new entry.
    fn stage(&self, objects: &Objects, index: usize, step: &mut Step) -> Result<()> {
        let staged = new_name(index);
        let present = self.host.attributes(&step.path.0, step.from.as_ref());
        let present = present.cannot(format_args!("inspect {}", step.path))?;
        let kind = |node: &Option<Node>| node.as_ref().map(std::mem::discriminant);
        let (inherited, removed) = match kind(&step.from) == kind(&step.to) {
            true => (present, None),
            false => (None, present),
        };
        let restored = std::mem::replace(&mut step.attributes, removed.map(Box::new));
        let finish = |file: &File, mode| match (&inherited, &restored) {
            (Some(attributes), _) => attributes.give_to(file, mode),
            (_, Some(attributes)) => attributes.restore_to(file, mode),
            _ => set_mode(file, mode),
        };
        let make = || match &step.to {
            Some(Node::Folder { mode }) if !is_folder(step.from.as_ref()) => {
                rustix::fs::mkdirat(&self.staging.0, &staged, Mode::RWXU)?;
                finish(&self.staging.folder(&staged)?.0, *mode)
            }
            Some(Node::Link { target }) => self.staging.make_link(&staged, target),
            Some(node @ Node::File { mode, .. }) => {
                let file = self.staging.create(&staged)?;
                objects.copy(node.hash().ok_or(io::ErrorKind::InvalidData)?, &file)?;
                finish(&file, *mode)?;
                if self.syncs_each {
                    file.sync_all()
                } else {
                    Ok(())
                }
            }
            Some(Node::Folder { .. } | Node::Special) | None => Ok(()),
        };
        make().cannot(format_args!("write {}", step.path))
    }

    /// Returns the number of each step whose old entry it has set aside, and how that entry was
    /// then.
    fn swap(&self, steps: &[Step]) -> Result<Vec<(usize, Option<Node>)>> {
        let mut stamps = Vec::new();
        // The deepest first, so that a folder is empty when its turn comes.
        for (index, step) in steps.iter().enumerate().rev() {
            if step.from.is_none() || step.new_modes().is_some() {
                continue;
            }
            let old = old_name(index);
            let mut set_aside = || {
                self.host.rename(&step.path.0, &self.staging, &old)?;
                stamps.push((index, self.staging.node(&old)?));
                // Checked again once it is out of the way, so that no edit can slip in between.
                let is_emptied =
                    !self.staging.is_folder(&old)? || self.staging.children(&old)?.is_empty();
                Ok(is_emptied && self.staging.holds(&old, step.from.as_ref())?)
            };
            if !unless_raced(set_aside(), step)? {
                return Err(conflict(vec![step.path.clone()]));
            }
        }
        // The outermost first, so that a file finds its folder.
        for (index, step) in steps
            .iter()
            .enumerate()
            .filter(|(_, step)| step.to.is_some())
        {
            let placed = match step.new_modes() {
                Some((_, mode)) => set_folder_mode(&self.host, &step.path.0, mode),
                None => self
                    .staging
                    .rename(&new_name(index), &self.host, &step.path.0),
            };
            unless_raced(placed, step)?;
        }
        Ok(stamps)
    }

    /// Can be cut short and begun again. What the user has written meanwhile is left alone.
    ///
    /// Returns a line about each path that is therefore not as it was.
    fn roll_back(&self, steps: &[Step]) -> io::Result<Vec<String>> {
        let mut leftovers = Vec::new();
        for (index, step) in steps
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, step)| step.to.is_some())
        {
            let path = &step.path.0;
            let is_untouched = self.host.holds(path, step.to.as_ref())?;
            if let Some((mode, _)) = step.new_modes() {
                if is_untouched {
                    set_folder_mode(&self.host, path, mode)?;
                }
            } else if self.staging.stat(&new_name(index))?.is_some() {
                // It was never put in place.
            } else if is_untouched
                && (!is_folder(step.to.as_ref()) || self.host.children(path)?.is_empty())
            {
                self.host.rename(path, &self.staging, &new_name(index))?;
            } else if step.from.is_none() && self.host.stat(path)?.is_some() {
                leftovers.push(format!(
                    "{} is new, and stays with what was written there",
                    step.path
                ));
            }
        }
        // Only now, when the new entries are out of the way.
        for (index, step) in steps.iter().enumerate() {
            if self.staging.stat(&old_name(index))?.is_some() {
                let place = self.put_back(&old_name(index), &step.path.0)?;
                if place != step.path.0 {
                    let place = Name(place);
                    leftovers.push(format!(
                        "{} stays as it was saved, and its earlier content is in {place}",
                        step.path
                    ));
                }
            }
        }
        Ok(leftovers)
    }

    /// Returns where it has been put: at `path`, or beside what is there now.
    fn put_back(&self, old: &Path, path: &Path) -> io::Result<PathBuf> {
        let mut place = path.to_owned();
        loop {
            match self.staging.rename(old, &self.host, &place) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    place.add_extension("before-cordon")
                }
                other => return other.map(|()| place),
            };
        }
    }

    fn sync<'a>(&self, folders: impl IntoIterator<Item = &'a Tree>) -> io::Result<()> {
        let sync = |Tree(folder): &Tree| {
            if self.syncs_each {
                folder.sync_all()
            } else {
                Ok(rustix::fs::syncfs(folder)?)
            }
        };
        folders.into_iter().try_for_each(sync)
    }

    fn sync_parents(&self, steps: &[Step]) -> io::Result<()> {
        let parents = steps
            .iter()
            .filter(|_| self.syncs_each)
            .filter_map(|step| step.path.0.parent());
        let parents: std::collections::BTreeSet<_> = parents.collect();
        let folders: Vec<_> = parents
            .into_iter()
            .filter_map(|parent| self.host.folder(parent).ok())
            .collect();
        self.sync(folders.iter().chain([&self.staging]))
    }

    /// Every folder in there is empty, unless someone has put something in it, which then stays.
    fn clear(self, name: &Path) -> io::Result<()> {
        let remove = |entry: &PathBuf| match rustix::fs::unlinkat(
            &self.staging.0,
            entry,
            AtFlags::empty(),
        ) {
            Err(Errno::ISDIR) => rustix::fs::unlinkat(&self.staging.0, entry, AtFlags::REMOVEDIR),
            other => other,
        };
        let entries = self.staging.children(Path::new(""))?;
        // Each removal can wait for the disk, as it does where freed blocks are discarded.
        let share = entries.len().div_ceil(REMOVERS).max(LEAST_SHARE);
        thread::scope(|scope| {
            let threads = entries.chunks(share).map(|part| {
                thread::Builder::new().spawn_scoped(scope, || part.iter().try_for_each(remove))
            });
            let threads: io::Result<Vec<_>> = threads.collect();
            threads?.into_iter().try_for_each(|thread| {
                io::Result::Ok(thread.join().unwrap_or_else(|panic| resume_unwind(panic))?)
            })
        })?;
        Ok(rustix::fs::unlinkat(
            &self.host.0,
            name,
            AtFlags::REMOVEDIR,
        )?)
    }
}

impl Step {
    pub fn new(path: &Path, from: Option<Node>, to: Option<Node>) -> Self {
        Self {
            path: Name(path.to_owned()),
            from,
            to,
            attributes: None,
        }
    }

    /// The modes before and after, if it is a folder that stays.
    fn new_modes(&self) -> Option<(u32, u32)> {
        match (&self.from, &self.to) {
            (Some(Node::Folder { mode: from }), Some(Node::Folder { mode: to })) => {
                Some((*from, *to))
            }
            _ => None,
        }
    }
}

/// A path that has come or gone since it was checked is a conflict like any other.
fn unless_raced<T>(outcome: io::Result<T>, step: &Step) -> Result<T> {
    match outcome {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::AlreadyExists | io::ErrorKind::NotFound
            ) =>
        {
            Err(conflict(vec![step.path.clone()]))
        }
        other => other.cannot(format_args!("replace {}", step.path)),
    }
}

fn set_folder_mode(tree: &Tree, path: &Path, mode: u32) -> io::Result<()> {
    set_mode(&tree.folder(path)?.0, mode)
}

/// A setgid bit that a folder has stays.
fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    let special = file.metadata()?.permissions().mode() & 0o7000;
    file.set_permissions(Permissions::from_mode(special | mode))
}

fn new_name(index: usize) -> PathBuf {
    format!("new-{index}").into()
}

fn old_name(index: usize) -> PathBuf {
    format!("old-{index}").into()
}
