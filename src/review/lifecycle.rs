//! Opening a view, which first deals with what a crash has left, and getting rid of one.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use super::journal;
use super::view::View;
use crate::store::{Store, remove_tree};
use crate::wire::{Changes, Code, Context, JobId, Result, Review};

impl View {
    /// Also finishes or rolls back an apply that a crash has cut short.
    pub fn open(store: &Arc<Store>, id: JobId) -> Result<Self> {
        let mut view = Self::lock(store, id)?;
        view.reload()?;
        view.finish_transaction()?;
        // Format 1 calls some clean views pending.
        if let Err(error) = view.publish_state() {
            tracing::warn!("{error}");
        }
        Ok(view)
    }

    fn finish_transaction(&self) -> Result<()> {
        if journal::is_under_way(&self.folder) {
            let _turn = self.take_turn()?;
            for leftover in journal::settle(self)? {
                tracing::warn!(
                    "an apply of {} has been taken back, but {leftover}",
                    self.id
                );
            }
        }
        Ok(())
    }

    /// Deals with every apply that a crash has cut short.
    pub fn recover_all(store: &Arc<Store>) {
        for id in store
            .views()
            .filter(|id| journal::is_under_way(&store.view_folder(*id)))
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
        let loaded = view.reload();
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
            pending.map(|(path, record)| (path, record.host.as_ref(), record.view.as_ref()));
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
        // They hold what an apply has replaced. Without a manifest, nobody knows whether there was
        // one.
        let blobs = (loaded.is_ok() && view.manifest.paths.is_empty()).then_some("blobs");
        for part in ["upper", "git", "work", "caches", "commits", "diffs"]
            .into_iter()
            .chain(blobs)
        {
            remove_tree(&view.folder.join(part)).cannot(format_args!("remove the view of {id}"))?;
        }
        // This only makes it smaller.
        if loaded.is_ok() {
            let _ = view.save();
        }
        Ok(changes)
    }

    /// Removes a view whose first run could not be started.
    pub fn remove(self) {
        if let Err(error) = remove_tree(&self.folder) {
            tracing::warn!("can't remove {}: {error}", self.folder.display());
        }
    }
}
