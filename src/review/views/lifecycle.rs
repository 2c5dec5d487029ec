//! Opening a view, which first deals with what a crash has left, and getting rid of one.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_policy::config::Account;

use super::migrate;
use super::scan::ScanMode;
use super::set::ViewSet;
use super::sweep::sweep;
use super::view::{BASE, TREE, View};
use crate::api::{Changes, Code, Context, JobId, Result, Review};
use crate::store::{Lock, Store, remove_tree};

impl ViewSet {
    /// Also finishes or rolls back an apply that a crash has cut short.
    pub fn open(store: &Arc<Store>, id: JobId) -> Result<Self> {
        let mut this = Self::of(View::lock(store, id)?);
        this.load()?;
        this.finish_transaction()?;
        for part in &mut this.parts {
            if part.has_tree() && part.manifest.review != Review::Discarded {
                part.lay_kept_over_tree()
                    .cannot(format_args!("open the view of {id}"))?;
            }
            // A crash can come between saving the manifest and this.
            if let Err(error) = part.publish_state() {
                tracing::warn!("{error}");
            }
        }
        Ok(this)
    }

    /// The view as it was last recorded, whoever has it. Nothing may be written to it.
    pub fn peek(store: &Arc<Store>, id: JobId) -> Result<Self> {
        let folder = store.view_folder(id);
        let read = || {
            let mut this = Self::of(View::unread(store, id, share_tree(&folder)));
            this.read(share_tree).map(|()| this)
        };
        match read() {
            Err(_) if migrate::is_due(&folder) => {
                Self::open(store, id).map(drop).and_then(|()| read())
            }
            Ok(this) if this.parts[0].has_journal() || this.workspace().as_os_str().is_empty() => {
                drop(this);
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
        let mut this = Self::peek(store, id)?;
        if !this.is_running() || !this.has_trees() {
            return Ok((this, false));
        }
        let is_live = View::lock(store, id).is_err();
        this.take_live_stock().map(|()| (this, is_live))
    }

    pub fn projects_of(store: &Arc<Store>, id: JobId) -> Result<Vec<PathBuf>> {
        Ok(Self::peek(store, id)?.projects())
    }

    fn take_live_stock(&mut self) -> Result<()> {
        let account = Account::current()?;
        let mut running = self
            .parts
            .iter_mut()
            .filter(|it| it.manifest.is_running && it.has_tree());
        running.try_for_each(|part| part.take_stock(&account, ScanMode::Live).map(drop))
    }

    fn load(&mut self) -> Result<()> {
        let loaded = self.reload();
        let is_read = loaded.is_ok() && !self.workspace().as_os_str().is_empty();
        if !is_read && migrate::is_due(&self.parts[0].folder) {
            self.parts[0].migrate()?;
            return self.reload();
        }
        loaded
    }

    pub(in crate::review) fn reload(&mut self) -> Result<()> {
        self.read(|_| None)
    }

    /// Reads the manifests. `lock` is given the folder of each further part.
    fn read(&mut self, lock: fn(&Path) -> Option<Lock>) -> Result<()> {
        self.parts.truncate(1);
        self.parts[0].reload()?;
        let store = Arc::clone(&self.parts[0].store);
        for number in 1..=self.parts[0].manifest.also.len() {
            let folder = store.part_folder(self.id, number);
            let mut part = View::in_folder(&store, self.id, folder.clone(), lock(&folder));
            match self.parts[0].manifest.committed.get(number - 1) {
                Some(manifest) => part.manifest = manifest.clone(),
                None => part.reload()?,
            }
            self.add(part);
        }
        Ok(())
    }

    /// Deals with every apply that a crash has cut short.
    pub fn recover_all(store: &Arc<Store>) {
        for id in store
            .views()
            .filter(|id| View::unread(store, *id, None).has_journal())
        {
            match Self::open(store, id) {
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
        let mut this = Self::of(View::lock(store, id)?);
        let loaded = this.load();
        // Only so that the list is whole.
        let _ = this.take_live_stock();
        this.require_as_shown(shown)?;
        let mut changes = Changes {
            review: Review::Discarded,
            ..Changes::default()
        };
        if let Err(error) = loaded.clone().and_then(|()| this.finish_transaction()) {
            changes.notes.push(format!(
                "the view is damaged, so what was applied of it may not be undone: {}",
                error.summary()
            ));
        }
        for part in &mut this.parts {
            let named = part.manifest.named(Path::new(""));
            let pending = named.filter(|(_, record)| record.is_pending());
            let dropped =
                pending.map(|(path, record)| (path, record.base.as_ref(), record.view.as_ref()));
            part.prefix
                .add_to(&mut changes, part.manifest.list(dropped, most), most);
            part.manifest.discard();
        }

        // The mark comes first, so that a crash can't leave a pending view without its files.
        // Renaming needs no new inode.
        let mark = store.discard_mark(id);
        let mut states = store.part_folders(id).map(|folder| folder.join("review"));
        if !states.any(|state| fs::rename(state, &mark).is_ok()) {
            fs::File::create(&mark).cannot(format_args!("discard the view of {id}"))?;
        }
        for folder in store.part_folders(id) {
            for name in [TREE, BASE, "upper", "git", "work", "caches", "diffs"] {
                remove_tree(&folder.join(name)).cannot(format_args!("remove the view of {id}"))?;
            }
        }
        // This only makes it smaller.
        for part in this.parts.iter().filter(|_| loaded.is_ok()) {
            let _ = part.save();
        }
        sweep(store, None);
        Ok(changes)
    }

    /// Removes a view whose first run could not be started.
    pub fn remove(mut self) {
        for part in &mut self.parts {
            part.manifest.is_running = false;
        }
        self.give_up_trees();
        let folder = &self.parts[0].folder;
        if let Err(error) = remove_tree(folder) {
            tracing::warn!("can't remove {}: {error}", folder.display());
        }
    }
}

/// Keeps the tree in `folder`, if there is one, from being given up.
fn share_tree(folder: &Path) -> Option<Lock> {
    let tree = folder.join(TREE);
    Lock::share(&tree).ok().filter(|lock| lock.is_at(&tree))
}
