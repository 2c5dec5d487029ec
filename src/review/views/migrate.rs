//! Brings a view of the formats 1 to 3 to this one.
//!
//! Such a view was an overlay's upper layer on the live workspace. That layer stays where it is, as
//! what the view has [kept](super::kept), and its next run gets a tree beneath it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use cordon_policy::config::Account;
use cordon_policy::git::Repository;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::super::manifest::{Applied, History, Manifest, Record};
use super::scan::ScanMode;
use super::view::{MANIFEST, View};
use crate::api::{Context, Name, Result, Review};
use crate::attributes::Attributes;
use crate::store::remove_tree;
use crate::workspace::snapshot::{Content, Node, Objects, Stamp, Tree, is_folder, unless_absent};

const MAX_HEADER_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
struct OldManifest {
    workspace: Name,
    git_folder: Option<Name>,
    #[serde(default)]
    start: OldHead,
    review: Review,
    unsealed: Option<Baseline>,
    unfetched: bool,
    transactions: u64,
    paths: BTreeMap<Name, OldRecord>,
}

#[derive(Default, Deserialize)]
struct OldHead {
    commit: Option<String>,
}

/// Of a run whose changes were never listed.
#[derive(Deserialize)]
struct Baseline {
    began: (i64, i64),
    inode: u64,
    /// The entries of the topmost folders, with their inodes.
    folders: BTreeMap<Name, BTreeMap<Name, u64>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OldRecord {
    original: Value,
    original_attributes: Option<Box<Attributes>>,
    host: Value,
    view: Value,
    ignored: bool,
    doubtful: bool,
    merged: Option<OldMerge>,
}

#[derive(Deserialize)]
struct OldMerge {
    before: Value,
    after: Value,
    base: Value,
}

pub(super) fn is_due(folder: &Path) -> bool {
    #[derive(Deserialize)]
    struct Old {
        #[serde(rename = "paths")]
        _paths: IgnoredAny,
    }
    fs::read(folder.join(MANIFEST)).is_ok_and(|text| serde_json::from_slice::<Old>(&text).is_ok())
}

impl View {
    /// It needs the view's lock. Until the manifest is replaced, the view is as it was.
    pub(super) fn migrate(&mut self) -> Result<()> {
        let step = format!("bring the view of {} to this release's format", self.id);
        let objects = self.objects().cannot(&step)?;
        if let Some(baseline) = self.convert(&objects).cannot(&step)? {
            let known: Vec<_> = self.manifest.records.keys().cloned().collect();
            fs::create_dir_all(self.folder.join("upper")).cannot(&step)?;
            if self.layers().len() > 1 {
                fs::create_dir_all(self.folder.join("git")).cannot(&step)?;
            }
            self.take_stock(&Account::current()?, ScanMode::Final)?;
            self.find_bases(&known, &baseline, &objects).cannot(&step)?;
        }
        objects.sync(None).cannot(&step)?;
        self.save()?;

        let mut outdated = vec![
            "baseline.json".into(),
            "blobs".into(),
            "commits".into(),
            "diffs".into(),
        ];
        if !self.manifest.unfetched && !self.manifest.is_running {
            // Over a newer snapshot, its index would take the user's commits back.
            let git_folder = self
                .manifest
                .repository()
                .and_then(|it| self.upper_path(&it.common));
            outdated.extend(git_folder);
        }
        let remove = |part: &std::path::PathBuf| remove_tree(&self.folder.join(part));
        outdated.iter().try_for_each(remove).cannot(&step)
    }

    fn convert(&mut self, objects: &Objects) -> io::Result<Option<Baseline>> {
        let old: OldManifest = serde_json::from_slice(&fs::read(self.folder.join(MANIFEST))?)?;
        let apart = unless_absent(fs::read(self.folder.join("baseline.json")))?;
        let baseline = apart
            .map(|text| serde_json::from_slice(&text))
            .transpose()?
            .or(old.unsealed);
        let baseline = baseline.filter(|_| !self.store.discard_mark(self.id).exists());
        for blob in fs::read_dir(self.folder.join("blobs"))
            .into_iter()
            .flatten()
        {
            objects.add(File::open(blob?.path())?)?;
        }
        let host = Tree::open(&old.workspace.0).ok();
        let upper = Tree::open(&self.folder.join("upper")).ok();
        let mut records = BTreeMap::new();
        for (name, record) in old.paths {
            let record =
                record.convert(&name.0, host.as_ref(), upper.as_ref(), old.transactions)?;
            if let Some(upper) = upper.as_ref().filter(|_| record.is_applied()) {
                objects.keep(upper, &name.0)?;
            }
            records.insert(name, record);
        }

        let now = Repository::of_work_tree(&old.workspace.0);
        let git_dir = old.git_folder.map(|Name(common)| {
            Name(
                now.filter(|it| it.common == common)
                    .map_or(common, |it| it.own),
            )
        });
        let history = git_dir
            .clone()
            .map(|git_dir| self.history_in_bundle(git_dir, old.start.commit));
        self.manifest = Manifest {
            workspace: old.workspace,
            git_dir,
            review: old.review,
            // Its commits are still to be found.
            is_running: baseline.is_some(),
            histories: history.transpose()?.into_iter().collect(),
            unfetched: old.unfetched,
            transactions: old.transactions,
            records,
            ..Manifest::default()
        };
        Ok(baseline)
    }

    fn history_in_bundle(&self, git_dir: Name, start: Option<String>) -> io::Result<History> {
        let mut history = History {
            git_dir,
            ..History::default()
        };
        if let Some(bundle) = unless_absent(File::open(self.folder.join("commits/bundle")))? {
            let lines = BufReader::new(bundle.take(MAX_HEADER_BYTES)).lines();
            for line in lines.map_while(|line| line.ok().filter(|line| !line.is_empty())) {
                let (id, name) = line.split_once(' ').unwrap_or((&line, ""));
                match id.strip_prefix('-') {
                    Some(needed) => drop(history.known.insert(needed.into())),
                    None if line.starts_with(['#', '@']) => {}
                    None => drop(history.tips.insert(name.into(), id.into())),
                }
            }
        }
        // The first formats did not record it.
        history.start = start
            .or_else(|| history.known.first().cloned())
            .or(Some("HEAD".into()));
        history.head = history.tips.get("HEAD").cloned().or(history.start.clone());
        Ok(history)
    }

    /// For the records that are not among the `known`: the run saw what the host has now only if
    /// that is older than the run.
    fn find_bases(
        &mut self,
        known: &[Name],
        baseline: &Baseline,
        objects: &Objects,
    ) -> io::Result<()> {
        let host = Tree::open(self.workspace())?;
        let new = self
            .manifest
            .records
            .iter_mut()
            .filter(|(name, _)| known.binary_search(name).is_err());
        for (Name(path), record) in new {
            if !record.ignored {
                record.base = objects.keep(&host, path)?;
            }
            record.conflict =
                !is_folder(record.view.as_ref()) && !baseline.vouches_for(&host, path)?;
        }
        Ok(())
    }
}

impl Baseline {
    fn vouches_for(&self, host: &Tree, path: &Path) -> io::Result<bool> {
        for place in path.ancestors() {
            let now = host.stat(place)?;
            let is_old = |place: &Path| {
                io::Result::Ok(
                    host.stat(place)?
                        .is_none_or(|it| it.stamp.is_settled_at(self.began)),
                )
            };
            let is_as_listed = match place.parent().zip(place.file_name()) {
                Some((parent, name)) => match self.folders.get(parent) {
                    Some(entries) => {
                        entries.get(Path::new(name)).copied() == now.map(|it| it.stamp.inode)
                    }
                    None => is_old(parent)?,
                },
                None => now.is_some_and(|it| it.stamp.inode == self.inode),
            };
            if !is_as_listed || (place == path && !is_old(place)?) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl OldRecord {
    fn convert(
        self,
        path: &Path,
        host: Option<&Tree>,
        upper: Option<&Tree>,
        transaction: u64,
    ) -> io::Result<Record> {
        let original = node(self.original, path, host)?;
        let base = node(self.host, path, host)?;
        let mut applies = Vec::new();
        let mut add = |base, view, merged| {
            applies.push(Applied {
                transaction,
                base,
                view,
                merged,
                attributes: self.original_attributes.clone(),
            })
        };
        match self.merged {
            Some(merge) => {
                let between = node(merge.base, path, host)?;
                if original != between {
                    add(original, between.clone(), None);
                }
                let on_host = [
                    node(merge.before, path, host)?,
                    node(merge.after, path, host)?,
                ];
                add(between, base.clone(), Some(on_host.into()));
            }
            None if original != base => add(original, base.clone(), None),
            None => {}
        }
        Ok(Record {
            base,
            view: match (self.view.pointer("/file/content/stamp"), upper) {
                (Some(_), Some(upper)) => upper.node(path)?,
                _ => node(self.view, path, None)?,
            },
            ignored: self.ignored,
            conflict: self.doubtful,
            applies,
            ..Record::default()
        })
    }
}

/// A file that was not read was known by its inode, size and time of change. `tree` may have it.
fn node(mut old: Value, path: &Path, tree: Option<&Tree>) -> io::Result<Option<Node>> {
    if let Some(known) = old.pointer("/file/content/stamp").and_then(Value::as_str) {
        let now = tree
            .and_then(|tree| tree.stat(path).ok()?)
            .map(|it| it.stamp);
        let text =
            |Stamp {
                 inode,
                 size,
                 changed,
                 ..
             }: &Stamp| format!("{inode}:{size}:{}.{}", changed.0, changed.1);
        // No file has the default, so the path is a conflict.
        let Stamp { size, modified, .. } = now.filter(|now| text(now) == known).unwrap_or_default();
        old["file"]["content"] = serde_json::to_value(Content::Unread { size, modified })?;
    }
    Ok(serde_json::from_value(old)?)
}
