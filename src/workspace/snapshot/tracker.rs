//! Keeps a workspace's snapshot up to date, and stores each state that it is asked for.
//!
//! Events say which paths to look at. Where they can't be had, or can't be trusted, it walks the
//! whole workspace, and stamps say which files to read.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::{io, thread};

use cordon_policy::config::Account;
use cordon_policy::git::Repository;

use super::events::{News, Touch, Watch};
use super::layer::{Layer, is_linked, size_of};
use super::take::{Camera, Entries, Usage};
use super::{EMPTY, Hash, IgnoreRules, Kind, Objects, Progress, Snapshot, Snapshots, Stored, Tree};
use super::{save, stored};
use crate::api::ByteSize;

/// It looks again while the workspace changes under it, so that git's refs and objects fit together.
const MOST_LOOKS: usize = 3;
/// What a file takes on the disk at least.
const BLOCK: u64 = 4096;
/// The stamps are saved once a new process would have to read this part of the workspace without them.
const UNSAVED_PART: u64 = 20;

pub struct Tracker {
    layers: Vec<Layer>,
    /// Where the snapshot is kept for the next process.
    stamps: PathBuf,
    is_lasting: bool,
    watch: Option<Watch>,
    news: News,
    latest: Option<State>,
    judgements: u64,
    unsaved_bytes: u64,
}

/// A state of the workspace that is among the objects.
#[derive(Clone, Copy)]
pub struct State {
    pub root: Hash,
    /// Equal for two states of one tracker in which the same is ignored and left out.
    judgement: Option<u64>,
}

/// What decides which paths are ignored, and which are bulk.
#[derive(Clone, Copy)]
pub enum Judge {
    /// Git's rules, as they are now.
    Rules,
    /// That state, for the paths that it has. So a run can't hide a change by changing the rules.
    /// And what does not fit is left out, so that the rest can still be taken back.
    Like(State),
}

/// What a tracker needs for a look.
pub struct Subject<'a> {
    pub account: &'a Account,
    pub repository: Option<&'a Repository>,
    /// Takes an absolute path.
    pub hides: &'a dyn Fn(&Path) -> bool,
    pub objects: &'a Objects,
    pub progress: &'a Progress,
    pub max_bytes: u64,
}

/// What a walk of one layer has found.
struct Found {
    host: Tree,
    starts: Vec<PathBuf>,
    touched: BTreeMap<PathBuf, Touch>,
    entries: Entries,
}

impl From<Hash> for State {
    fn from(root: Hash) -> Self {
        Self {
            root,
            judgement: None,
        }
    }
}

impl Tracker {
    /// The workspace's own folder comes first. Unless it `is_lasting`, it watches nothing.
    pub fn new(folders: &[PathBuf], stamps: PathBuf, is_lasting: bool) -> Self {
        let layer = |folder: &PathBuf| Layer::empty(folder.clone());
        Self {
            layers: folders.iter().map(layer).collect(),
            stamps,
            is_lasting,
            watch: None,
            news: News::default(),
            latest: None,
            judgements: 0,
            unsaved_bytes: 0,
        }
    }

    /// What [`Self::take`] would give, if that is known without a look at the disk.
    pub fn at_once(&mut self, judge: Judge) -> Option<State> {
        self.read_events();
        let latest = self.latest?;
        let is_judged = match judge {
            Judge::Rules => self.layers.iter().all(|layer| layer.to_judge.is_empty()),
            Judge::Like(state) => state.judgement == latest.judgement,
        };
        let is_watched = self.watch.is_some() && self.layers.iter().all(|it| it.linked.is_empty());
        (is_watched && is_judged && self.news.is_empty()).then_some(latest)
    }

    /// Has the next look read the file at this absolute path, whatever its stamp says.
    pub fn distrust(&mut self, path: PathBuf) {
        self.news.add(path, Touch::Written);
    }

    /// Has the next look that goes by the rules ask anew whether this absolute path is hidden.
    pub fn judge_anew(&mut self, path: &Path) {
        for layer in &mut self.layers {
            let inner = path.strip_prefix(&layer.folder);
            layer.to_judge.extend(inner.map(Path::to_owned));
        }
    }

    /// Has the next look check the stamp of every file.
    pub fn distrust_events(&mut self) {
        self.news.may_have_linked = true;
    }

    /// Says that no run has caused the events so far. The user's hard links are not looked for, or
    /// each `git status` of an editor would cost a check of every file.
    pub fn note_no_runs(&mut self) {
        self.read_events();
        self.news.may_have_linked = false;
        self.news.arrivals.clear();
    }

    pub fn paths(&self) -> usize {
        self.layers.iter().map(|it| it.snapshot.entries.len()).sum()
    }

    pub fn has_bulk(&self) -> bool {
        self.layers.iter().any(|layer| layer.bulk > 0)
    }

    /// Also returns how many bytes it has read. A workspace beyond `max_bytes` is `FileTooLarge`,
    /// and one beyond the disk's room `StorageFull`.
    pub fn take(&mut self, subject: &Subject<'_>, judge: Judge) -> io::Result<(State, u64)> {
        let unsaved = self.unsaved_bytes;
        let looked = self.look(subject, judge);
        if looked.is_err() {
            // It has used up its news.
            self.news.is_incomplete = true;
            self.layers[0].to_judge.insert(PathBuf::new());
        }
        looked?;
        let mut tops = Vec::new();
        self.latest = None;
        for layer in &mut self.layers {
            let top = layer.store(subject.objects)?;
            tops.push((layer.folder.as_os_str().as_bytes(), top));
        }
        let state = State {
            root: stored::write(subject.objects, &tops)?,
            judgement: Some(self.judgements),
        };
        self.latest = Some(state);
        let read = self.unsaved_bytes - unsaved;
        self.save_stamps();
        Ok((state, read))
    }

    fn look(&mut self, subject: &Subject<'_>, judge: Judge) -> io::Result<()> {
        self.read_events();
        if self.watch.is_none() {
            let folders = self.layers.iter().map(|layer| &*layer.folder);
            let removals = subject.objects.removals()?;
            self.watch = self
                .is_lasting
                .then(|| Watch::new(folders, removals).ok())
                .flatten();
            self.news.are_objects_removed = true;
            // Nor has it heard of changes to the rules.
            self.layers[0].to_judge.insert(PathBuf::new());
        }
        if self.news.are_objects_removed {
            self.check_objects(subject.objects)?;
        }
        for layer in &self.layers {
            for path in &layer.linked {
                self.news.add(layer.folder.join(path), Touch::Suspected);
            }
        }
        let is_all_judged = self.layers[0].to_judge.contains(Path::new(""));
        match judge {
            Judge::Like(state) if state.judgement != Some(self.judgements) => {
                let stored = Stored::all(subject.objects, state.root)?;
                let judged: io::Result<Vec<_>> = stored.iter().map(Stored::to_snapshot).collect();
                self.news.is_incomplete = true;
                self.update(subject, judge, Some(&judged?))?;
                self.layers[0].to_judge.insert(PathBuf::new());
            }
            Judge::Rules if is_all_judged => self.news.is_incomplete = true,
            _ => self.update(subject, judge, None)?,
        }
        if matches!(judge, Judge::Rules) {
            for layer in &mut self.layers {
                for path in std::mem::take(&mut layer.to_judge) {
                    self.news.add(layer.folder.join(path), Touch::Suspected);
                }
            }
            self.update(subject, judge, Some(&[]))?;
            self.layers.iter_mut().for_each(|it| it.to_judge.clear());
        }
        for _ in 1..MOST_LOOKS {
            self.read_events();
            if self.news.is_empty() || self.news.are_objects_removed {
                break;
            }
            self.update(subject, judge, None)?;
        }
        Ok(())
    }

    fn read_events(&mut self) {
        self.watch.take_if(|watch| !watch.read_into(&mut self.news));
    }

    fn check_objects(&mut self, objects: &Objects) -> io::Result<()> {
        for layer in &mut self.layers {
            let mut own = std::mem::take(&mut layer.snapshot);
            own.distrust_lost(objects)?;
            layer.adopt(own);
        }
        self.news.are_objects_removed = false;
        self.news.is_incomplete = true;
        Ok(())
    }

    /// Takes in the news. Paths stay as they are judged in `judged`, or else in the layers themselves.
    fn update(
        &mut self,
        subject: &Subject<'_>,
        judge: Judge,
        judged: Option<&[Snapshot]>,
    ) -> io::Result<()> {
        let mut news = std::mem::take(&mut self.news);
        if news.is_empty() {
            return Ok(());
        }
        let is_in_bulk = |path: &PathBuf| self.layers.iter().any(|layer| layer.is_in_bulk(path));
        if !news.is_incomplete && (news.may_have_linked || news.arrivals.iter().any(is_in_bulk)) {
            for layer in &self.layers {
                for path in layer.outdated_files()? {
                    news.paths.entry(path).or_insert(Touch::Suspected);
                }
            }
        }
        let workspace = self.layers[0].folder.clone();
        let locate = |path: &Path| Some(path.to_owned());
        let mut rules = IgnoreRules::new(&workspace, subject.repository, subject.account, &locate);
        // The first walk takes as long as the loading of the last process's stamps, and needs none.
        let stamps = (self.paths() == 0).then(|| self.stamps.clone());
        let mut all = Vec::new();
        let objects = subject.objects;
        let saved = thread::scope(|scope| {
            let load = |file| thread::Builder::new().spawn_scoped(scope, || load(file, objects));
            let loading = stamps.map(load).transpose()?;
            for number in 0..self.layers.len() {
                let judged = judged.map(|all| all.get(number).unwrap_or(&EMPTY));
                all.push(self.walk(number, subject, &news, judged, &mut rules)?);
            }
            let saved = loading.map(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)));
            saved.transpose()
        })?;
        for (folder, earlier) in saved.unwrap_or_default().0 {
            if let Some(layer) = self.layers.iter_mut().find(|it| it.folder == folder) {
                layer.adopt(earlier);
            }
        }
        for (layer, found) in self.layers.iter().zip(&mut all) {
            layer.reuse_hashes(&mut found.entries, &found.touched);
        }
        self.make_fit(subject, judge, &mut all)?;
        let mut is_judged_anew = false;
        for (layer, mut found) in self.layers.iter_mut().zip(all) {
            objects.read_unread(&found.host, &mut found.entries, subject.progress)?;
            is_judged_anew |= layer.replace(&found.starts, found.entries);
        }
        self.judgements += u64::from(is_judged_anew && judged.is_some());
        if news.paths.keys().any(|path| path.ends_with("index")) {
            let tops = Vec::from_iter(self.layers[0].ignored_tops());
            self.layers[0].to_judge.extend(tops);
        }
        Ok(())
    }

    fn walk(
        &mut self,
        number: usize,
        subject: &Subject<'_>,
        news: &News,
        judged: Option<&Snapshot>,
        rules: &mut IgnoreRules<'_>,
    ) -> io::Result<Found> {
        let layer = &mut self.layers[number];
        let folder = layer.folder.clone();
        let host = Tree::open(&folder)?;
        let inner = |(path, touch): (&'_ PathBuf, &Touch)| {
            Some((path.strip_prefix(&folder).ok()?.to_owned(), *touch))
        };
        let touched = BTreeMap::from_iter(news.paths.iter().filter_map(inner));
        let is_incomplete = news.is_incomplete;
        let starts = touched.keys().map(|path| layer.start_for(path).to_owned());
        let starts = BTreeSet::from_iter(starts.chain(is_incomplete.then(PathBuf::new)));
        let mut starts = Vec::from_iter(starts);
        starts.dedup_by(|inner, outer| inner.starts_with(outer));

        let mut sizes = HashMap::new();
        let touched_starts = touched.keys().map(|path| layer.start_for(path).to_owned());
        // Also where the walk starts further up, since this notes the folders that have grown.
        for path in Vec::from_iter(touched_starts) {
            layer.above(&path, &host, &mut sizes);
        }
        let aboves = Vec::from_iter(starts.iter().map(|it| layer.above(it, &host, &mut sizes)));
        let is_watched = Cell::new(true);
        let watch = |path: &Path, is_bulk| {
            let add = |watch: &Watch| watch.add(&folder.join(path), is_bulk).is_ok();
            is_watched.set(is_watched.get() && self.watch.as_ref().is_some_and(add));
        };
        let camera = Camera {
            host: &host,
            git_folder: match number {
                0 => subject
                    .repository
                    .and_then(|it| it.common.strip_prefix(&folder).ok()),
                _ => Some(Path::new("")),
            },
            usage: Usage::Checkpoint {
                hides: &|path| (subject.hides)(&folder.join(path)),
                judged: judged.unwrap_or(&layer.snapshot),
                watch: &watch,
            },
        };
        let mut entries = Entries::new();
        for (start, above) in starts.iter().zip(aboves) {
            camera.walk(start, above, rules, &mut entries)?;
        }
        let is_new_link = |(path, entry): &(std::ffi::OsString, _)| {
            is_linked(path.as_ref(), entry) && !layer.linked.contains(Path::new(path))
        };
        // Its other name may be here too.
        self.news.may_have_linked |= !is_incomplete && entries.iter().any(is_new_link);
        self.watch.take_if(|_| !is_watched.get());
        Ok(Found {
            host,
            starts,
            touched,
            entries,
        })
    }

    fn make_fit(
        &mut self,
        subject: &Subject<'_>,
        judge: Judge,
        all: &mut [Found],
    ) -> io::Result<()> {
        let mut total = 0;
        for (layer, found) in self.layers.iter().zip(&*all) {
            let replaced: u64 = found.starts.iter().map(|it| layer.bytes_within(it)).sum();
            let new: u64 = found.entries.iter().map(|(_, entry)| size_of(entry)).sum();
            total += layer.bytes - replaced + new;
        }
        let entries = all.iter_mut().flat_map(|found| &mut found.entries);
        let mut unread = Vec::from_iter(entries.map(|(_, it)| it).filter(|it| it.is_unread()));
        let on_disk = |size: u64| size.next_multiple_of(BLOCK);
        let mut needed: u64 = unread.iter().map(|it| on_disk(it.stamp.size)).sum();
        let room = Objects::room(subject.objects.folder());
        if matches!(judge, Judge::Like(_)) && (total > subject.max_bytes || needed > room) {
            unread.sort_unstable_by_key(|entry| entry.stamp.size);
            while (total > subject.max_bytes || needed > room)
                && let Some(largest) = unread.pop()
            {
                total -= largest.stamp.size;
                needed -= on_disk(largest.stamp.size);
                largest.kind = Kind::Bulk;
            }
        } else if total > subject.max_bytes {
            let cause = format!(
                "it holds {} MB, and `max_bytes` under [checkpoints] is {}",
                total.div_ceil(1 << 20),
                ByteSize(subject.max_bytes)
            );
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
        } else if needed > room {
            let cause = format!(
                "it needs {} MB, which would nearly fill the disk of cordon's state",
                needed.div_ceil(1 << 20)
            );
            return Err(io::Error::new(io::ErrorKind::StorageFull, cause));
        }
        self.unsaved_bytes += needed;
        Ok(())
    }

    fn save_stamps(&mut self) {
        let bytes: u64 = self.layers.iter().map(|layer| layer.bytes).sum();
        if self.unsaved_bytes * UNSAVED_PART > bytes + BLOCK * self.paths() as u64 {
            let snapshots = self
                .layers
                .iter()
                .map(|it| (it.folder.as_os_str(), &it.snapshot));
            // Without them, the next process only reads more.
            let _ = save(&Vec::from_iter(snapshots), &self.stamps);
            self.unsaved_bytes = 0;
        }
    }
}

/// What [`Tracker::save_stamps`] has left, as far as its content is still there.
fn load(file: PathBuf, objects: &Objects) -> io::Result<Snapshots> {
    let mut saved = Snapshots::load(&file).unwrap_or_default();
    for (_, snapshot) in &mut saved.0 {
        snapshot.distrust_lost(objects)?;
    }
    Ok(saved)
}
