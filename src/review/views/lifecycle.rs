//! Opening a view, which first deals with what a crash has left, and getting rid of one.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_policy::config::Account;

use super::migrate;
use super::scan::ScanMode;
use super::sweep::sweep;
use super::view::{BASE, TREE, View};
use crate::api::{Changes, Code, Context, JobId, Result, Review};
use crate::store::{Lock, Store, remove_tree};

impl View {
    /// Also finishes or rolls back an apply that a crash has cut short.
    pub fn open(store: &Arc<Store>, id: JobId) -> Result<Self> {
        let mut view = Self::lock(store, id)?;
        view.load()?;
        view.finish_transaction()?;
        if view.has_tree() && view.manifest.review != Review::Discarded {
            view.lay_kept_over_tree()
                .cannot(format_args!("open the view of {id}"))?;
        }
        // A crash can come between saving the manifest and this.
        if let Err(error) = view.publish_state() {
            tracing::warn!("{error}");
        }
        Ok(view)
    }

    /// The view as it was last recorded, whoever has it. Nothing may be written to it.
    pub fn peek(store: &Arc<Store>, id: JobId) -> Result<Self> {
        let folder = store.view_folder(id);
        let tree = folder.join(TREE);
        let read = || {
            let lock = Lock::share(&tree).ok().filter(|lock| lock.is_at(&tree));
            let mut view = Self::unread(store, id, lock);
            view.reload().map(|()| view)
        };
        match read() {
            Err(_) if migrate::is_due(&folder) => {
                Self::open(store, id).map(drop).and_then(|()| read())
            }
            Ok(view) if view.has_journal() || view.manifest.workspace.0.as_os_str().is_empty() => {
                drop(view);
                match Self::open(store, id) {
                    Err(error) if error.code != Code::Busy => Err(error),
                    _ => read(),
                }
            }
            other => other,
        }
    }

    /// The same, with the changes of a run that is on it, or that a crash has ended. It needs no
    /// free space. Also returns whether a run is on it.
    pub fn peek_now(store: &Arc<Store>, id: JobId) -> Result<(Self, bool)> {
        let mut view = Self::peek(store, id)?;
        if !view.manifest.is_running || !view.has_tree() {
            return Ok((view, false));
        }
        let is_live = Self::lock(store, id).is_err();
        view.take_stock(&Account::current()?, ScanMode::Live)?;
        Ok((view, is_live))
    }

    pub fn workspace_of(store: &Arc<Store>, id: JobId) -> Result<PathBuf> {
        Ok(Self::peek(store, id)?.workspace().to_owned())
    }

    fn load(&mut self) -> Result<()> {
        let loaded = self.reload();
        let is_read = loaded.is_ok() && !self.workspace().as_os_str().is_empty();
        if !is_read && migrate::is_due(&self.folder) {
            self.migrate()?;
            return self.reload();
        }
        loaded
    }

    /// Deals with every apply that a crash has cut short.
    pub fn recover_all(store: &Arc<Store>) {
        for id in store
            .views()
            .filter(|id| Self::unread(store, *id, None).has_journal())
        {
            match View::open(store, id) {
                Err(error) if error.code != Code::Busy => tracing::error!("{error}"),
                _ => {}
            }
        }
    }

    /// Drops the changes that are not applied. What is applied can still be undone.
    ///
    /// This is the way out of every trouble with a view, so it needs neither a sound manifest nor
    /// free space.
    pub fn discard(
        store: &Arc<Store>,
        id: JobId,
        shown: Option<&str>,
        most: usize,
    ) -> Result<Changes> {
        let mut view = Self::lock(store, id)?;
        let loaded = view.load();
        if view.manifest.is_running && view.has_tree() {
            // Only so that the list is whole.
            let _ = view.take_stock(&Account::current()?, ScanMode::Live);
        }
        view.require_as_shown(shown)?;
        let mut notes = Vec::new();
        if let Err(error) = loaded.clone().and_then(|()| view.finish_transaction()) {
            notes.push(format!(
                "the view is damaged, so what was applied of it may not be undone: {}",
                error.summary()
            ));
        }
        let pending = view
            .manifest
            .named(Path::new(""))
            .filter(|(_, record)| record.is_pending());
        let dropped =
            pending.map(|(path, record)| (path, record.base.as_ref(), record.view.as_ref()));
        let changes = Changes {
            review: Review::Discarded,
            notes,
            ..view.manifest.list(dropped, most)
        };
        view.manifest.discard();

        // The mark comes first, so that a crash can't leave a pending view without its files.
        // Renaming needs no new inode.
        let mark = store.discard_mark(id);
        let marked = fs::rename(view.folder.join("review"), &mark)
            .or_else(|_| fs::File::create(&mark).map(drop));
        marked.cannot(format_args!("discard the view of {id}"))?;
        for part in [TREE, BASE, "upper", "git", "work", "caches", "diffs"] {
            remove_tree(&view.folder.join(part)).cannot(format_args!("remove the view of {id}"))?;
        }
        // This only makes it smaller.
        if loaded.is_ok() {
            let _ = view.save();
        }
        sweep(store, None);
        Ok(changes)
    }

    /// Removes a view whose first run could not be started.
    pub fn remove(mut self) {
        self.manifest.is_running = false;
        self.give_up_tree();
        if let Err(error) = remove_tree(&self.folder) {
            tracing::warn!("can't remove {}: {error}", self.folder.display());
        }
    }
}
