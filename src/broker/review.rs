//! Showing, applying, undoing and discarding what review runs have changed.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::Instant;

use super::Call;
use super::git::Git;
use super::views::view_of;
use crate::fileops::{MARGIN_BYTES, fitting};
use crate::plan::{Access, MountKind, Source};
use crate::review::View;
use crate::store::JobRecord;
use crate::wire::{Changes, Code, Context, DiffPage, JobId, Result};

const PAGE_BYTES: usize = 32 << 10;
const LISTED_CHANGES: usize = 500;
/// Long enough for another call to finish with a view, but no wait for a run.
const PATIENCE: Duration = Duration::from_secs(1);
const BUNDLE_FOLDER: &str = "/run/commits";

impl Call {
    pub async fn diff(&self, id: JobId, path: Option<&str>, offset: u64) -> Result<DiffPage> {
        let (mut changes, file) = self.whole_diff(id, path).await?;
        if offset > 0 {
            (changes.changes, changes.more_changes) = (Vec::new(), None);
        }
        let page = || {
            let (before, mut window) = (offset.min(MARGIN_BYTES as u64), Vec::new());
            let size = file.metadata()?.len();
            (&file).seek(SeekFrom::Start(offset.min(size + before) - before))?;
            (&file).take(before + (PAGE_BYTES + MARGIN_BYTES) as u64).read_to_end(&mut window)?;
            let start = window.len().min(before as usize);
            let length = fitting(&window[start..], PAGE_BYTES);
            let diff =
                String::from_utf8_lossy(&self.settings.redactor.part(&window, start..start + length)).into_owned();
            let next_offset = Some(offset.saturating_add(length as u64)).filter(|next| *next < size);
            io::Result::Ok(DiffPage { changes, diff, next_offset })
        };
        page().cannot("read the diff")
    }

    /// The patch is not redacted.
    pub async fn whole_diff(&self, id: JobId, path: Option<&str>) -> Result<(Changes, File)> {
        let record = self.history()?.record(id)?;
        let view = self.await_view(&record).await?;
        let path = view.inner_path(path.unwrap_or_default());
        block_in_place(|| Ok((view.changes(&path, LISTED_CHANGES), view.diff(&path)?)))
    }

    pub async fn apply(&self, id: JobId, paths: Option<Vec<String>>) -> Result<Changes> {
        if paths.as_ref().is_some_and(Vec::is_empty) {
            return Err(Code::InvalidArgument.because("`paths` is empty").fix("leave it out to apply every change"));
        }
        let mut view = self.view_to_write(id).await?;
        let paths: Option<Vec<PathBuf>> = paths.map(|paths| paths.iter().map(|path| view.inner_path(path)).collect());
        block_in_place(|| view.check(paths.as_deref()))?;
        // Before the files, since a crash in between then leaves only a ref that nothing uses.
        let fetched = self.fetch(&mut view, id).await;
        let mut changes = block_in_place(|| view.apply(paths.as_deref(), LISTED_CHANGES))?;
        match fetched {
            Ok(references) => {
                let (own, others): (Vec<_>, Vec<_>) =
                    references.into_iter().partition(|name| *name == format!("refs/cordon/{id}"));
                changes.reference = own.into_iter().next();
                changes.notes.extend(others.iter().map(|name| format!("further commits are in {name}")));
            }
            Err(error) => changes.notes.push(format!("the commits are not fetched; apply again to retry: {error}")),
        }
        let left = view.changes(Path::new(""), 0);
        (changes.ignored_changes, changes.ignored_paths) = (left.ignored_changes, left.ignored_paths);
        if let Err(error) = block_in_place(|| self.broker.store.count_view(id, view.id)) {
            tracing::warn!("{error}");
        }
        Ok(changes)
    }

    pub async fn undo(&self, id: JobId) -> Result<Changes> {
        let mut view = self.view_to_write(id).await?;
        block_in_place(|| view.undo(LISTED_CHANGES))
    }

    pub async fn discard(&self, id: JobId) -> Result<Changes> {
        let record = self.history()?.own_record(id)?;
        // No stock is taken, so that a view for which that fails can be got rid of.
        block_in_place(|| View::open(&self.broker.store, view_of(&record)?)?.discard(LISTED_CHANGES))
    }

    async fn view_to_write(&self, id: JobId) -> Result<View> {
        let record = self.history()?.own_record(id)?;
        let (view, roots) = (self.await_view(&record).await?, self.roots()?);
        match roots.holding(view.workspace(), &self.settings.account) {
            Some(_) => Ok(view),
            None => Err(roots.outside(view.workspace())),
        }
    }

    async fn await_view(&self, record: &JobRecord) -> Result<View> {
        let (id, deadline) = (view_of(record)?, Instant::now() + PATIENCE);
        loop {
            match self.broker.open_view(id).await {
                Err(error) if error.code == Code::Busy && record.server.is_none() && Instant::now() < deadline => {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                other => return other,
            }
        }
    }

    /// Returns the refs that it has made.
    async fn fetch(&self, view: &mut View, id: JobId) -> Result<Vec<String>> {
        let references = view.bundled_refs(id)?;
        if !references.is_empty() {
            let mut git = Git::on_host(&self.broker, &self.settings, view.workspace(), Access::Write)?;
            git.planned.plan.mount(Path::new(BUNDLE_FOLDER), MountKind::Private(Source::at(view.bundle_folder())?));
            git.input = references.iter().flat_map(|(from, to)| format!("+{from}:{to}\n").into_bytes()).collect();
            let bundle = format!("{BUNDLE_FOLDER}/bundle");
            let only_that = ["--no-tags", "--no-write-fetch-head", "--no-auto-gc", "--no-recurse-submodules"];
            git.run(&[&["fetch", "--quiet", "--stdin"], &only_that[..], &[&bundle]].concat(), None).await?;
        }
        view.set_unfetched(false);
        Ok(references.into_iter().map(|(_, name)| name).collect())
    }
}
