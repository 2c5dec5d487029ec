//! Showing, applying, undoing and discarding what review runs have changed.

use std::fs::File;
use std::io;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::Instant;

use super::Call;
use super::git::Git;
use super::views::view_of;
use crate::broker::Site;
use crate::fileops::{MARGIN_BYTES, fitting};
use crate::plan::{Access, MountKind, Source};
use crate::policy::{Guard, Guards};
use crate::review::View;
use crate::store::JobRecord;
use crate::wire::{Changes, Code, Context, DiffPage, JobId, Result};

const PAGE_BYTES: usize = 32 << 10;
pub const LISTED_CHANGES: usize = 500;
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
            let shown = self.settings.redactor.part(&window, start..start + length);
            let redacted = shown != window[start..start + length];
            let diff = String::from_utf8_lossy(&shown).into_owned();
            let next_offset = Some(offset.saturating_add(length as u64)).filter(|next| *next < size);
            io::Result::Ok(DiffPage { changes, diff, redacted, next_offset })
        };
        page().cannot("read the diff")
    }

    /// The patch is not redacted.
    pub async fn whole_diff(&self, id: JobId, path: Option<&str>) -> Result<(Changes, File)> {
        let record = self.history()?.record(id)?;
        let view = self.await_view(&record).await?;
        let path = view.inner_path(path.unwrap_or_default());
        block_in_place(|| {
            self.refuse_guarded(&record, &view, view.shown_of_host(&path), Guard::hides)?;
            Ok((view.changes(&path, LISTED_CHANGES), view.diff(&path)?))
        })
    }

    pub async fn apply(&self, id: JobId, paths: Option<Vec<String>>) -> Result<Changes> {
        if paths.as_ref().is_some_and(Vec::is_empty) {
            return Err(Code::InvalidArgument.because("`paths` is empty").fix("leave it out to apply every change"));
        }
        let mut view = self.view_to_write(id).await?;
        let record = self.history()?.record(id)?;
        let paths: Option<Vec<PathBuf>> = paths.map(|paths| paths.iter().map(|path| view.inner_path(path)).collect());
        let mut changes = block_in_place(|| {
            let everything = [PathBuf::new()];
            let chosen = paths.as_deref().unwrap_or(&everything).iter().flat_map(|path| view.pending(path));
            self.refuse_guarded(&record, &view, chosen, |_| true)?;
            view.apply(paths.as_deref(), LISTED_CHANGES)
        })?;
        // After the files, so that a conflict leaves no ref behind. After a crash in between, the view is still pending.
        match self.fetch(&mut view, id).await {
            Ok(references) => {
                changes.review = view.note_fetched()?;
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
        block_in_place(|| View::discard(&self.broker.store, view_of(&record)?, LISTED_CHANGES))
    }

    /// A run can't touch a guarded path, but the host may have made one since. A client can't reach that through a view.
    fn refuse_guarded<'a>(
        &self,
        record: &JobRecord,
        view: &View,
        mut paths: impl Iterator<Item = &'a Path>,
        applies: fn(&Guard) -> bool,
    ) -> Result<()> {
        let (settings, workspace) = (&self.settings, view.workspace());
        if self.client.caller.is_operator() {
            return Ok(());
        }
        let profile = settings.profile(&record.run.sandbox.profile).or_else(|_| settings.profile("base"))?;
        let site = Site::of_file(settings, profile, settings.roots.clone(), workspace)?;
        let is_in_view = |folder: &Path| folder.starts_with(workspace) || workspace.starts_with(folder);
        let guards = Guards::find(&site.planner(), &is_in_view)?;
        let guarded =
            |path: &'a Path| Some((path, guards.covering(&workspace.join(path)).filter(|guard| applies(guard))?));
        let Some((path, guard)) = paths.find_map(guarded) else { return Ok(()) };
        let error = Code::AccessDenied.because(format_args!(
            "the view has changed {}, which is guarded now: {}",
            path.display(),
            guard.rule
        ));
        Err(error.fix("name the other paths, or ask the operator"))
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

        Ok(references.into_iter().map(|(_, name)| name).collect())
    }
}
