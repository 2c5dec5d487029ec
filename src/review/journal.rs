//! Changes the workspace wholly or not at all, through a crash or a full disk.
//!
//! All that takes room is done first, in a staging folder at the top of the workspace. Then the
//! journal is written, old entries are renamed into that folder and new ones out of it, and saving
//! the manifest commits. So rolling back needs nothing but renames.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::{fs, io, thread};

use rustix::fs::{AtFlags, Mode};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::View;
use super::conflict::conflict;
use super::manifest::Manifest;
use super::tree::{Content, Node, Tree, digest, is_folder, unless_absent};
use crate::attributes::Attributes;
use crate::store::write_atomically;
use crate::wire::Name;
use crate::wire::{Code, Context, Result};

const JOURNAL: &str = "journal.json";
/// Exists for as long as the staging folder may.
const MARKER: &str = "staging";
/// With more steps than this, syncing the whole file system is quicker than syncing each file.
const MOST_SINGLE_SYNCS: usize = 200;
/// How many threads clear the staging folder at most, and how many entries are worth one.
const REMOVERS: usize = 8;
const LEAST_SHARE: usize = 100;

#[derive(Serialize, Deserialize)]
pub struct Step {
    pub path: Name,
    pub from: Option<Node>,
    pub to: Option<Node>,
    /// Then `to` is among the blobs. A roll-back need not know.
    #[serde(skip)]
    pub is_merged: bool,
    /// Those of the file or folder that it takes away, if it puts nothing like that in its place.
    #[serde(skip)]
    pub removed_attributes: Option<Attributes>,
}

/// Where the new content comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum ContentSource {
    View,
    Blobs,
}

#[derive(Serialize, Deserialize)]
struct Journal {
    /// The manifest's count of transactions, once this one is committed.
    number: u64,
    /// Each folder comes before what is in it.
    steps: Vec<Step>,
}

struct WorkDirs {
    host: Tree,
    staging: Tree,
    syncs_each: bool,
}

pub fn is_under_way(view_folder: &Path) -> bool {
    view_folder.join(MARKER).exists()
}

/// Takes the steps, and saves the manifest that `outcome` makes of them.
pub fn transact(
    view: &mut View,
    steps: Vec<Step>,
    origin: ContentSource,
    outcome: impl FnOnce(&[Step]) -> Manifest,
) -> Result<Vec<Step>> {
    let mut journal = Journal {
        number: view.manifest.transactions + 1,
        steps,
    };
    let attempt = || {
        // First, so that a crash can't leave a staging folder that nobody knows of.
        write_atomically(&view.folder.join(MARKER), "", 0o600)?;
        let place = WorkDirs::create(view, journal.steps.len())
            .cannot("make a staging folder in the workspace")?;
        for (index, step) in journal.steps.iter_mut().enumerate() {
            place.stage(view, index, step, origin)?;
        }
        // The journal must never name a file that a power cut can still take away.
        let blobs = view.tree("blobs");
        blobs
            .and_then(|blobs| place.sync([&blobs, &place.staging, &place.host]))
            .cannot("sync the staged files")?;
        let text =
            serde_json::to_string(&journal).map_err(|error| Code::Internal.because(error))?;
        write_atomically(&view.folder.join(JOURNAL), &text, 0o600)?;

        // Up to here the workspace is as it was. From here, the journal says how to get it back.
        let set_aside = place.swap(&journal.steps)?;
        place
            .sync_parents(&journal.steps)
            .cannot("sync the workspace")?;
        // A program that had one of them open writes to it still, and that would be lost with the
        // staging folder.
        for (index, stamp) in set_aside {
            let path = &journal.steps[index].path;
            if place
                .staging
                .stat_node(&old_name(index))
                .cannot(format_args!("check {path}"))?
                != stamp
            {
                return Err(conflict(vec![path.clone()]));
            }
        }
        // This is the commit: the journal's number is in the manifest, or it is not.
        view.manifest = Manifest {
            transactions: journal.number,
            ..outcome(&journal.steps)
        };
        view.save()
    };
    let attempted = attempt();
    // The manifest on disk says whether it has happened.
    view.reload()?;
    let settled = settle(view);
    match attempted {
        Err(error) if view.manifest.transactions != journal.number => Err(match settled {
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
        }),
        _ => {
            if let Err(error) = settled {
                tracing::warn!("{error}");
            }
            Ok(journal.steps)
        }
    }
}

/// Rolls a transaction back unless it is committed, and clears up after it. Says what could not be
/// put back.
pub fn settle(view: &View) -> Result<Vec<String>> {
    let mut leftovers = Vec::new();
    let mut settle = || -> io::Result<()> {
        let journal = unless_absent(fs::read(view.folder.join(JOURNAL)))?;
        let journal: Option<Journal> = journal
            .map(|text| serde_json::from_slice(&text))
            .transpose()?;
        let place = unless_absent(WorkDirs::open(
            view,
            journal.as_ref().map_or(0, |journal| journal.steps.len()),
        ))?;
        if let Some(journal) = journal {
            if let Some(place) = place
                .as_ref()
                .filter(|_| journal.number != view.manifest.transactions)
            {
                leftovers = place.roll_back(&journal.steps)?;
                place.sync_parents(&journal.steps)?;
            }
            // Gone for good before the staging folder is cleared, or a later roll-back would miss
            // the old files.
            fs::remove_file(view.folder.join(JOURNAL))?;
            File::open(&view.folder)?.sync_all()?;
        }
        place.map_or(Ok(()), |place| place.clear(&staging_name(view)))
    };
    let staging = view.workspace().join(staging_name(view));
    settle().cannot(format_args!(
        "put the workspace in order, and its earlier files are in {}",
        staging.display()
    ))?;
    view.publish_state()?;
    unless_absent(fs::remove_file(view.folder.join(MARKER)))
        .map(|_| leftovers)
        .cannot("complete the journal")
}

impl WorkDirs {
    fn create(view: &View, steps: usize) -> io::Result<Self> {
        rustix::fs::mkdirat(
            Tree::open(view.workspace())?.0,
            staging_name(view),
            Mode::RWXU,
        )?;
        Self::open(view, steps)
    }

    fn open(view: &View, steps: usize) -> io::Result<Self> {
        let host = Tree::open(view.workspace())?;
        Ok(Self {
            staging: host.folder(&staging_name(view))?,
            host,
            syncs_each: steps <= MOST_SINGLE_SYNCS,
        })
    }

    /// Keeps the old content for an undo, and makes the new entry. Both are then known by their
    /// digests.
    fn stage(
        &self,
        view: &View,
        index: usize,
        step: &mut Step,
        origin: ContentSource,
    ) -> Result<()> {
        let path = &step.path.0;
        let staged = new_name(index);
        if let (ContentSource::View, Some(Node::File { .. })) = (origin, &step.from) {
            let keep = || {
                // As a rule it was kept when the run ended, but not synced.
                let is_intact = |name| {
                    File::open(view.blob(name))
                        .and_then(|blob| digest(blob, &mut io::sink()))
                        .is_ok_and(|found| found == Content::Sha256(String::from(name)))
                };
                let kept = match step
                    .from
                    .as_ref()
                    .and_then(Node::digest)
                    .is_some_and(is_intact)
                {
                    true => step.from.clone(),
                    false => view.keep(&self.host, path)?,
                };
                if let Some(name) = kept
                    .as_ref()
                    .and_then(Node::digest)
                    .filter(|_| self.syncs_each)
                {
                    File::open(view.blob(name))?.sync_all()?;
                }
                io::Result::Ok(
                    (kept == step.from || self.host.holds(path, step.from.as_ref())?)
                        .then_some(kept),
                )
            };
            let kept = keep().cannot(format_args!("keep a copy of {}", step.path))?;
            step.from = kept.ok_or_else(|| conflict(vec![step.path.clone()]))?;
        }
        let present = self
            .host
            .attributes(path, step.from.as_ref())
            .cannot(format_args!("inspect {}", step.path))?;
        let kind = |node: &Option<Node>| node.as_ref().map(std::mem::discriminant);
        let (inherited, removed) = match kind(&step.from) == kind(&step.to) {
            true => (present, None),
            false => (None, present),
        };
        step.removed_attributes = removed;
        let record = view.manifest.paths.get(path.as_path());
        let restored = record
            .filter(|record| kind(&record.original) == kind(&step.to))
            .and_then(|record| record.original_attributes.as_deref());
        let finish = |file: &File, mode| match (&inherited, restored) {
            (Some(attributes), _) => attributes.give_to(file, mode),
            (_, Some(attributes)) => attributes.restore_to(file, mode),
            _ => set_mode(file, mode),
        };
        let is_new_folder = !is_folder(step.from.as_ref());
        let mut make = || match &mut step.to {
            Some(Node::Folder { mode }) if is_new_folder => {
                rustix::fs::mkdirat(&self.staging.0, &staged, Mode::RWXU)?;
                finish(&self.staging.folder(&staged)?.0, *mode)
            }
            Some(Node::Link { target }) => {
                Ok(rustix::fs::symlinkat(&target.0, &self.staging.0, &staged)?)
            }
            Some(Node::File { mode, content }) => {
                let is_kept = origin == ContentSource::Blobs || step.is_merged;
                let source = match &*content {
                    Content::Sha256(name) if is_kept => File::open(view.blob(name))?,
                    _ => view.tree("upper")?.file(path)?,
                };
                // Copied, not moved: the view must stay whole for a roll-back, and for its next
                // run.
                let mut file = self.staging.create(&staged)?;
                let copied = digest(source, &mut file)?;
                if matches!(content, Content::Sha256(_)) && *content != copied {
                    return Err(io::Error::other(
                        "cordon's copy is damaged, perhaps by a power cut",
                    ));
                }
                *content = copied;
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
                stamps.push((index, self.staging.stat_node(&old)?));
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
            } else if self.staging.metadata(&new_name(index))?.is_some() {
                // It was never put in place.
            } else if is_untouched
                && (!is_folder(step.to.as_ref()) || self.host.children(path)?.is_empty())
            {
                self.host.rename(path, &self.staging, &new_name(index))?;
            } else if step.from.is_none() && self.host.metadata(path)?.is_some() {
                leftovers.push(format!(
                    "{} is new, and stays with what was written there",
                    step.path
                ));
            }
        }
        // Only now, when the new entries are out of the way.
        for (index, step) in steps.iter().enumerate() {
            if self.staging.metadata(&old_name(index))?.is_some() {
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

fn staging_name(view: &View) -> PathBuf {
    format!(".cordon-{}", view.id).into()
}

fn new_name(index: usize) -> PathBuf {
    format!("new-{index}").into()
}

fn old_name(index: usize) -> PathBuf {
    format!("old-{index}").into()
}
