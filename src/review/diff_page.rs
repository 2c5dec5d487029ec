//! A view's changes for a person to read: a page of files, each with its patch.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_policy::paths::without_dots;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::listing::LISTED_CHANGES;
use super::views::{View, ViewSet};
use crate::api::{Change, Changes, Code, Context, JobId, Result, Review};
use crate::store::Store;

/// Stands for all that an apply, an undo or a discard would do, and each of them changes it. Whoever
/// has been shown a view passes it back.
pub type Fingerprint = String;

#[derive(Serialize)]
pub struct Sheet {
    /// Whether a run is on the view.
    is_snapshot: bool,
    /// Without the changes themselves.
    #[serde(flatten)]
    summary: Changes,
    fingerprint: Fingerprint,
    has_commits: bool,
    projects: Vec<String>,
    branches: BTreeSet<String>,
    /// What an undo would take back.
    applied: Changes,
    /// Whether `files` are what an apply would still do. Otherwise they are what was applied.
    is_due: bool,
    /// The applied files that no longer are as the apply left them.
    changed_since: Vec<String>,
    total: usize,
    files: Vec<FilePatch>,
}

#[derive(Serialize)]
struct FilePatch {
    #[serde(flatten)]
    change: Change,
    patch: String,
    /// How many lines of the patch come before and after this part.
    skipped_lines: usize,
    more_lines: usize,
}

/// Which part of a view to show.
pub enum Part<'a> {
    /// Those that run on the host come first.
    Files { offset: usize, count: usize },
    /// One file's patch, from this line on.
    File { path: &'a str, line: usize },
}

const LINES_IN_A_LIST: usize = 120;
const LINES_OF_A_FILE: usize = 3000;
/// A part has as many whole lines as fit, and at least one.
const BYTES_A_LINE: usize = 200;

impl ViewSet {
    /// It takes no lock, so that looking never keeps a run from starting.
    pub fn sheet(store: &Arc<Store>, id: JobId, part: Part<'_>) -> Result<Sheet> {
        let (view, is_snapshot) = Self::peek_now(store, id)?;
        let mut sheet = view.sheet_of(part, is_snapshot)?;
        let is_open = matches!(sheet.summary.review, Review::Pending | Review::Undone);
        for FilePatch { change, .. } in sheet.files.iter_mut().filter(|_| is_open) {
            let path = view.inner_path(&change.path);
            let mut places = view.split(&path).into_iter();
            change.conflict |= places.any(|(part, inner)| part.is_in_conflict(inner));
        }
        let has_changed = |name: &String| {
            let path = view.inner_path(name);
            let mut places = view.split(&path).into_iter();
            places.any(|(part, inner)| part.has_changed_since_apply(inner))
        };
        let names = sheet.applied.changes.iter().map(|it| it.path.clone());
        sheet.changed_since = names.filter(has_changed).collect();
        Ok(sheet)
    }

    pub fn sheet_of(&self, part: Part<'_>, is_snapshot: bool) -> Result<Sheet> {
        let mut summary = self.changes(Path::new(""), usize::MAX);
        let mut changes = std::mem::take(&mut summary.changes);
        changes.sort_by_key(|change| !change.runs_on_host);
        let total = changes.len();
        let files = match part {
            Part::Files { offset, count } => {
                let page = changes.into_iter().skip(offset).take(count);
                page.map(|change| self.file_patch(change, 0, LINES_IN_A_LIST))
                    .collect::<io::Result<_>>()
            }
            Part::File { path, line } => {
                let named = changes.into_iter().filter(|change| change.path == path);
                named
                    .map(|change| self.file_patch(change, line, LINES_OF_A_FILE))
                    .collect()
            }
        };
        let mut applied = Changes::none();
        for View {
            manifest, prefix, ..
        } in &self.parts
        {
            let records = manifest
                .within(Path::new(""))
                .filter(|(_, it)| it.is_applied());
            let steps = records.map(|(path, record)| {
                let last = record.applies.last().and_then(|last| last.view.as_ref());
                (path, record.original(), last)
            });
            prefix.add_to(
                &mut applied,
                manifest.list(steps, LISTED_CHANGES),
                LISTED_CHANGES,
            );
        }
        Ok(Sheet {
            is_snapshot,
            summary,
            fingerprint: self.fingerprint()?,
            has_commits: self.parts.iter().any(|it| it.manifest.unfetched),
            projects: self
                .projects()
                .iter()
                .map(|it| it.display().to_string())
                .collect(),
            branches: self
                .parts
                .iter()
                .flat_map(|it| it.manifest.branches.clone())
                .collect(),
            applied,
            is_due: self.parts.iter().any(|it| it.manifest.has_pending()),
            changed_since: Vec::new(),
            total,
            files: files.cannot("make the diff")?,
        })
    }

    /// Refuses if the view is no longer as it was when it was `shown`.
    pub fn require_as_shown(&self, shown: Option<&str>) -> Result<()> {
        match shown {
            Some(shown) if shown != self.fingerprint()? => Err(Code::Conflict
                .because("the view has changed since it was shown, so nothing was done")
                .fix("read it again")),
            _ => Ok(()),
        }
    }

    /// Refuses if an apply of `ticked` would take another listed change along, as one of a folder
    /// takes what is in it.
    pub fn require_no_more_than(&self, ticked: &[PathBuf]) -> Result<()> {
        let absolute = |path: &Path| without_dots(&self.workspace().join(path));
        let mut along = BTreeSet::from_iter(self.choose(Some(ticked))?);
        for path in ticked {
            along.remove(&absolute(path));
        }
        let mut listed = self.changes(Path::new(""), usize::MAX).changes.into_iter();
        match listed.find(|change| along.contains(&absolute(&self.inner_path(&change.path)))) {
            None => Ok(()),
            Some(Change { path, .. }) => Err(Code::Conflict
                .because(format_args!(
                    "nothing was applied: what you chose can't be applied without {path}"
                ))
                .fix("choose that too")),
        }
    }

    fn fingerprint(&self) -> Result<Fingerprint> {
        let mut hash = Sha256::new();
        for View { manifest, .. } in &self.parts {
            let differences = manifest.differences(Path::new(""));
            let differences =
                Vec::from_iter(differences.map(|(path, from, to)| (path.as_os_str(), from, to)));
            let all = serde_json::json!([
                differences,
                manifest.histories,
                manifest.transactions,
                manifest.review
            ]);
            hash.update(all.to_string());
        }
        Ok(hex::encode(hash.finalize()))
    }

    fn file_patch(
        &self,
        change: Change,
        skipped_lines: usize,
        most: usize,
    ) -> io::Result<FilePatch> {
        let mut whole = Vec::new();
        if !change.path.ends_with('/') && self.require_kept().is_ok() {
            self.write_diff(&self.inner_path(&change.path), None, &mut whole)?;
        }
        let whole = String::from_utf8_lossy(&whole);
        // The rest of a binary patch means nothing to a person.
        let end = whole
            .find("\nGIT binary patch\n")
            .map_or(whole.len(), |start| start + "\nGIT binary patch\n".len());
        let mut lines = whole[..end]
            .split_inclusive('\n')
            .skip(skipped_lines)
            .peekable();
        let mut patch = String::new();
        for _ in 0..most {
            let fits =
                |line: &&str| patch.len() + line.len() <= most * BYTES_A_LINE || patch.is_empty();
            let Some(line) = lines.next_if(fits) else {
                break;
            };
            patch.push_str(line);
        }
        Ok(FilePatch {
            change,
            patch,
            skipped_lines,
            more_lines: lines.count(),
        })
    }
}
