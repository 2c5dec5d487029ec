//! Takes stock of a view: turns a scan of its tree into records.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use cordon_policy::config::Account;
use cordon_policy::git::{Changes, Entry, MAX_TEXT_BYTES};
use cordon_policy::paths::read_plain_file;
use rustix::fs::CWD;

use super::super::manifest::{LeftOut, Record};
use super::scan::{ScanMode, Scanner, Touched};
use super::view::View;
use crate::api::text::listed;
use crate::api::{Context, Name, Result, Review};
use crate::workspace::snapshot::{
    EMPTY, IgnoreRules, Kind, Node, Role, Snapshot, Snapshots, Tree, is_folder, unless_absent,
};

/// A larger file is not read, and has no diff.
pub const MAX_READ_BYTES: u64 = 256 << 20;

/// What has changed in git folders, which no record tells.
#[derive(Default)]
pub struct GitChanges {
    /// As absolute paths.
    pub files: Vec<PathBuf>,
    pub notes: Vec<String>,
}

struct Recorder<'a> {
    upper: Tree,
    lower: Tree,
    base: &'a Snapshot,
    rules: IgnoreRules<'a>,
    mode: ScanMode,
    earlier: &'a BTreeMap<Name, Record>,
    records: BTreeMap<Name, Record>,
}

impl View {
    /// Brings the manifest up to date with the tree. It saves nothing, so it needs no space.
    pub(in crate::review) fn take_stock(
        &mut self,
        account: &Account,
        mode: ScanMode,
    ) -> Result<GitChanges> {
        let step = format!("list the changes to {}", self.workspace().display());
        let changes = self.record_all(account, mode).cannot(step)?;
        if self.manifest.has_pending() {
            self.manifest.review = Review::Pending;
        }
        Ok(changes)
    }

    fn record_all(&mut self, account: &Account, mode: ScanMode) -> io::Result<GitChanges> {
        let bases = self.base()?;
        let mut git = GitChanges::default();
        let mut scans = Vec::new();
        for layer in self.layers() {
            let folders = self.folders_of(&layer);
            let top = folders[0].metadata()?.mode();
            if mode == ScanMode::Final && top & 0o700 != 0o700 {
                fs::set_permissions(&folders[0], Permissions::from_mode(top | 0o700))?;
            }
            let [upper, lower] = folders.map(|path| Tree::open(&path));
            let (upper, lower) = (upper?, lower?);
            let base = bases.of(&layer.host).unwrap_or(&EMPTY);
            let scan = Scanner {
                upper: &upper,
                lower: &lower,
                base,
                mode,
            }
            .scan()?;
            git.files
                .extend(scan.in_git.iter().map(|path| layer.host.join(path)));
            scans.push((scan, upper, lower, base));
        }
        let (scan, upper, lower, base) = scans.swap_remove(0);

        let repository = self.manifest.repository();
        let layers = self.bare_layers().map_err(io::Error::other)?;
        let locate = |path: &Path| Some(layers.find(path)?.0);
        let mut recorder = Recorder {
            upper,
            lower,
            base,
            rules: IgnoreRules::new(self.workspace(), repository.as_ref(), account, &locate),
            mode,
            earlier: &self.manifest.records,
            records: BTreeMap::new(),
        };
        for (path, touched) in scan.touched {
            recorder.add(path, touched)?;
        }
        let records = recorder.finish()?;
        self.manifest.records = records;
        self.manifest.left_out = scan
            .left_out
            .into_iter()
            .map(|(path, why)| (Name(path), why))
            .collect();
        self.find_moves(base)?;
        self.ignore_folders_of_ignored();
        git.notes = self.notes_on_git(&git.files, &bases)?;
        Ok(git)
    }

    /// A folder that has come or gone with nothing but ignored files, as a tool's cache does, counts
    /// as ignored too.
    fn ignore_folders_of_ignored(&mut self) {
        // For each folder: whether all the changes in it are ignored.
        let too_deep = self
            .manifest
            .left_out
            .iter()
            .filter(|(_, why)| **why == LeftOut::TooDeep);
        let mut folders = BTreeMap::from_iter(
            too_deep.filter_map(|(Name(path), _)| Some((path.parent()?, true))),
        );
        for (Name(path), record) in self.manifest.records.iter_mut().rev() {
            if !record.is_pending() {
                continue;
            }
            let is_whole_folder = matches!(
                (&record.base, &record.view),
                (None, Some(Node::Folder { .. })) | (Some(Node::Folder { .. }), None)
            );
            record.ignored |= is_whole_folder && folders.get(path.as_path()) == Some(&true);
            *folders.entry(path.parent().unwrap_or(path)).or_insert(true) &= record.ignored;
        }
    }

    fn notes_on_git(&self, changed: &[PathBuf], bases: &Snapshots) -> io::Result<Vec<String>> {
        let Some(git_folder) = self.manifest.repository().map(|it| it.common) else {
            return Ok(Vec::new());
        };
        let mut notes = Vec::new();
        let config = git_folder.join("config");
        if changed.contains(&config) {
            let before = bases
                .0
                .iter()
                .find_map(|(folder, base)| base.node(config.strip_prefix(folder).ok()?)?.hash());
            let before = before
                .and_then(|hash| io::read_to_string(self.objects().ok()?.file(hash).ok()?).ok());
            let after = self
                .upper_path(&config)
                .and_then(|path| read_plain_file(CWD, &path, MAX_TEXT_BYTES).ok());
            let [before, after] = [before.map(String::into_bytes), after].map(|text| {
                text.and_then(|text| Entry::parse_all(&text))
                    .unwrap_or_default()
            });
            let keys = listed(&Vec::from_iter(Changes::between(before, after).keys()));
            notes.extend((!keys.is_empty()).then(|| {
                format!(
                    "under review, changes to {} stay in the view: {keys}",
                    config.display()
                )
            }));
        }
        let hooks = git_folder.join("hooks");
        let names = BTreeSet::from_iter(changed.iter().flat_map(|path| path.strip_prefix(&hooks)));
        if !names.is_empty() {
            let names = listed(&Vec::from_iter(names.iter().map(|name| name.display())));
            notes.push(format!(
                "under review, changes in {} stay in the view: {names}",
                hooks.display()
            ));
        }
        Ok(notes)
    }
}

impl Recorder<'_> {
    /// A folder must come before what is in it.
    fn add(
        &mut self,
        path: PathBuf,
        Touched {
            stat,
            is_over_lower,
        }: Touched,
    ) -> io::Result<()> {
        let earlier = self.earlier.get(path.as_path());
        let mut record = match earlier {
            Some(earlier) => earlier.clone(),
            None => Record {
                base: self.base_at(&path, is_over_lower)?,
                ..Record::default()
            },
        };
        let stat = stat.filter(|stat| stat.is_folder() || stat.is_file() || stat.kind.is_symlink());
        let was_ignored = self.was_ignored(&path);
        let ignored = match stat {
            // A rule that the run has added hides no change to a file that was there.
            Some(stat) => was_ignored != Some(false) && self.rules.ignores(&path, stat.is_folder()),
            None => was_ignored
                .unwrap_or_else(|| self.rules.ignores(&path, is_folder(record.base.as_ref()))),
        };
        let stamp = stat.map(|stat| stat.stamp);
        if stamp.is_none() || record.stamp.as_deref() != stamp.as_ref() || record.ignored != ignored
        {
            // An ignored folder can hold a whole build, but a single ignored file, such as .env,
            // deserves a diff.
            let is_in_ignored = ignored
                && path
                    .parent()
                    .and_then(|it| self.records.get(it))
                    .is_some_and(|it| it.ignored);
            let is_worth_reading = stat.is_some_and(|stat| {
                let has_hashed_base = record
                    .base
                    .as_ref()
                    .is_some_and(|base| base.hash().is_some());
                stat.is_file()
                    && !stat.is_sparse
                    && stat.stamp.size <= MAX_READ_BYTES
                    && (!is_in_ignored || has_hashed_base)
            });
            let view = match (stat, is_worth_reading) {
                (None, _) => Ok(None),
                (Some(stat), false) => self.upper.node_of(&path, &stat).map(Some),
                (Some(_), true) => self.upper.read(&path),
            };
            record.view = match view {
                Err(_) if self.mode == ScanMode::Live => record.view,
                view => view?,
            };
            record.stamp = stamp
                .filter(|_| is_worth_reading && self.mode == ScanMode::Final)
                .map(Box::new);
        }
        if record.is_pending() || !record.is_applied() {
            record = Record {
                ignored,
                from: None,
                is_moved_ignored: false,
                is_carried: false,
                ..record
            };
        }
        self.records.insert(Name(path), record);
        Ok(())
    }

    /// Adds the earlier records of paths that are now as the snapshot has them.
    fn finish(mut self) -> io::Result<BTreeMap<Name, Record>> {
        for (name, earlier) in self.earlier {
            if !self.records.contains_key(name) {
                let view = self.base_at(&name.0, true)?;
                let record = Record {
                    view,
                    stamp: None,
                    ..earlier.clone()
                };
                if record.is_pending() || record.is_applied() {
                    self.records.insert(name.clone(), record);
                }
            }
        }
        Ok(self.records)
    }

    fn base_at(&self, path: &Path, is_over_lower: bool) -> io::Result<Option<Node>> {
        match self.base.node(path) {
            None if is_over_lower => Ok(unless_absent(self.lower.node(path))?.flatten()),
            node => Ok(node.cloned()),
        }
    }

    /// `None` if the snapshot does not say.
    fn was_ignored(&self, path: &Path) -> Option<bool> {
        let (place, entry) = path
            .ancestors()
            .find_map(|place| Some((place, self.base.get(place)?)))?;
        (place == path || entry.kind == Kind::Bulk).then_some(entry.role == Role::Ignored)
    }
}
