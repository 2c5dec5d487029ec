//! What a view keeps while it has no tree, and how that gets into its next one.
//!
//! Content that has been applied is among the objects. The rest is moved, since a build can be large.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;

use super::view::View;
use crate::api::Name;
use crate::store::remove_tree;
use crate::workspace::snapshot::{Node, Objects, Snapshot, Tree, is_folder, unless_absent};

impl View {
    /// Moves the changes that are ignored or left out from the tree to the view's own folder.
    pub(super) fn keep_from_tree(&self) -> io::Result<()> {
        let manifest = &self.manifest;
        let pending = manifest
            .within(Path::new(""))
            .filter(|(_, record)| record.is_pending());
        let mut ignored: Vec<&Path> = Vec::new();
        for (path, _) in pending {
            if ignored.last().is_none_or(|top| !path.starts_with(top)) {
                ignored.push(manifest.ignored_top(path));
            }
        }
        let left_out = manifest.left_out.keys().map(|Name(path)| path.as_path());
        let tree = Tree::open(&self.layers_folder.join("upper"))?;
        for top in BTreeSet::from_iter(ignored.into_iter().chain(left_out)) {
            if tree.stat(top)?.is_some() {
                let kept = Tree::open_or_create(&self.folder.join("upper"))?;
                kept.make_folders(top.parent().unwrap_or(top))?;
                tree.rename(top, &kept, top)?;
            }
        }
        Ok(())
    }

    /// Has the records start from `snapshot`, and repeats those that are pending in its `tree`.
    pub(super) fn rebase(
        &mut self,
        snapshot: &Snapshot,
        tree: &Path,
        objects: &Objects,
    ) -> io::Result<()> {
        let upper = Tree::open(&tree.join("upper"))?;
        let lower = Tree::open(&tree.join("lower"))?;
        let records = &mut self.manifest.records;
        for (Name(path), record) in records.iter_mut() {
            record.stamp = None;
            if !record.is_pending() {
                record.base = snapshot
                    .node(path)
                    .cloned()
                    .map_or_else(|| lower.node(path), |node| Ok(Some(node)))?;
                record.view = record.base.clone();
            }
        }
        let is_hidden = |path: &Path| {
            path.ancestors()
                .any(|it| snapshot.hidden.contains(it.as_os_str()))
        };
        let pending = || {
            records
                .iter()
                .filter(|(Name(path), record)| record.is_pending() && !is_hidden(path))
        };
        for (Name(path), record) in pending().rev() {
            let is_in_use = upper.is_folder(path)?
                && (is_folder(record.view.as_ref())
                    || record.view.is_none() && !upper.children(path)?.is_empty());
            if !is_in_use {
                upper.remove(path)?;
            }
        }
        let kept = unless_absent(Tree::open(&self.folder.join("upper")))?;
        for (Name(path), record) in pending() {
            // That comes back with one rename.
            let is_kept = || {
                kept.as_ref()
                    .is_some_and(|kept| kept.stat(path).is_ok_and(|it| it.is_some()))
            };
            let Some(node) = record
                .view
                .as_ref()
                .filter(|_| !(record.ignored && is_kept()))
            else {
                continue;
            };
            // The host has put a file in the place of a folder on the way. That is a conflict.
            let in_the_way = path.ancestors().skip(1).find(|above| {
                upper
                    .stat(above)
                    .is_ok_and(|stat| stat.is_some_and(|it| !it.is_folder()))
            });
            in_the_way.map_or(Ok(()), |file| upper.remove(file))?;
            upper.make_folders(path.parent().unwrap_or(path))?;
            match (node, node.hash().filter(|hash| objects.file(*hash).is_ok())) {
                (Node::Folder { mode }, _) => {
                    upper.make_folders(path)?;
                    rustix::fs::fchmod(upper.folder(path)?.0, Mode::from(*mode))?;
                }
                (Node::Link { target }, _) => upper.make_link(path, target)?,
                (Node::File { mode, .. }, Some(hash)) => {
                    drop(objects.check_out(hash, *mode, &upper, path)?)
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Moves what the view has kept into its tree. It can be cut short and begun again.
    pub(super) fn lay_kept_over_tree(&self) -> io::Result<()> {
        for layer in self.layers() {
            let folder = self.folder.join(layer.upper);
            let Some(kept) = unless_absent(Tree::open(&folder))? else {
                continue;
            };
            let [upper, lower] = self.folders_of(&layer).map(|path| Tree::open(&path));
            let (upper, lower) = (upper?, lower?);
            let mut pending = kept.list(Path::new(""))?;
            while let Some((path, stat)) = pending.pop() {
                let record = self
                    .manifest
                    .records
                    .get(path.as_path())
                    .filter(|_| layer.upper == "upper");
                let is_whole = self.manifest.left_out.contains_key(path.as_path());
                let has_folder = upper.is_folder(&path)?;
                // The folders on the way have served only to hold the rest.
                let is_way = !is_whole && record.is_none_or(|record| !record.ignored);
                if stat.is_folder() && !is_whole && (has_folder || is_way) {
                    pending.extend(kept.list(&path)?);
                    if kept.folder(&path)?.is_opaque() && record.is_some_and(|it| it.ignored) {
                        let Tree(folder) = upper.folder(&path)?;
                        rustix::fs::fsetxattr(
                            folder,
                            "user.overlay.opaque",
                            b"y",
                            rustix::fs::XattrFlags::empty(),
                        )?;
                    }
                    continue;
                }
                let is_wanted = stat.is_folder() || record.is_none_or(|record| record.is_pending());
                if !is_wanted || (stat.is_whiteout && has_folder) {
                    continue;
                }
                upper.remove(&path)?;
                let parent: PathBuf = path.parent().unwrap_or(&path).into();
                if (!stat.is_whiteout || lower.stat(&path)?.is_some())
                    && upper.make_folders(&parent).is_ok()
                {
                    kept.rename(&path, &upper, &path)?;
                }
            }
            remove_tree(&folder)?;
        }
        Ok(())
    }
}
