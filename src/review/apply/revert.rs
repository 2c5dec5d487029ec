//! Chooses the steps that take changes back, around whatever has been edited since.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::path::{Path, PathBuf};

use super::journal::Step;
use super::merge::merge;
use crate::api::Name;
use crate::workspace::snapshot::{Node, Objects, Tree, is_folder};

pub struct Revert<'a> {
    pub host: Tree,
    pub objects: &'a Objects,
    /// Also for the paths that stay as they are.
    pub steps: BTreeMap<PathBuf, Step>,
    pub conflicts: Vec<Name>,
}

impl<'a> Revert<'a> {
    pub fn new(host: Tree, objects: &'a Objects) -> Self {
        Self {
            host,
            objects,
            steps: BTreeMap::new(),
            conflicts: Vec::new(),
        }
    }

    /// The step at `path`. A new one starts from what the host has there, by its hash, and keeps that.
    pub fn step(&mut self, path: &Path) -> io::Result<&mut Step> {
        Ok(match self.steps.entry(path.to_owned()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(free) => {
                let present = self.host.read(path)?;
                free.insert(Step::new(path, present.clone(), present))
            }
        })
    }

    /// Has the step at `path` also take back the change from `before` to `after`. Returns false if
    /// that clashes with a later change.
    pub fn take_back(
        &mut self,
        path: &Path,
        [before, after]: [Option<&Node>; 2],
    ) -> io::Result<bool> {
        let step = self.step(path)?;
        let (now, is_untouched) = (step.to.clone(), step.to == step.from);
        let now = now.as_ref();
        if before == after || now == before {
            return Ok(true);
        }
        if now == after || (is_folder(now) && is_folder(after) && !is_folder(before)) {
            step.to = before.cloned();
            return Ok(true);
        }
        if is_untouched {
            // A merge reads it from there.
            let present = self.objects.keep(&self.host, path)?;
            *self.step(path)? = Step::new(path, present.clone(), present);
        }
        let objects = self.objects;
        let step = self.step(path)?;
        let merged = merge(objects, [after, step.to.as_ref(), before])?;
        Ok(merged.map(|merged| step.to = Some(merged)).is_some())
    }

    /// Those that change something, each folder before what is in it.
    pub fn into_steps(self) -> Vec<Step> {
        let steps = self.steps.into_values();
        steps.filter(|step| step.from != step.to).collect()
    }

    /// Keeps or makes each folder that something is to be in.
    pub fn fit_folders(&mut self) -> io::Result<()> {
        let mut pending: Vec<_> = self.steps.keys().cloned().collect();
        // Deepest first, so that a folder is judged when it is known what stays in it.
        while let Some(path) = pending.pop() {
            let Step { from, to, .. } = &self.steps[&path];
            if is_folder(from.as_ref()) && !is_folder(to.as_ref()) {
                let stays =
                    |child: &PathBuf| self.steps.get(child).is_none_or(|step| step.to.is_some());
                match (self.host.children(&path)?.into_iter().find(stays), to) {
                    (None, _) => {}
                    (Some(child), Some(_)) => self.conflicts.push(Name(child)),
                    (Some(_), None) => drop(
                        self.steps
                            .entry(path.clone())
                            .and_modify(|it| it.to = it.from.clone()),
                    ),
                }
            }
            let Step { from, to, .. } = &self.steps[&path];
            let Some(parent) = path.parent().filter(|_| to.is_some() && from != to) else {
                continue;
            };
            if !self.steps.contains_key(parent) {
                let present = self.host.node(parent)?;
                if is_folder(present.as_ref()) {
                    continue;
                }
                self.steps.insert(
                    parent.to_owned(),
                    Step::new(parent, present.clone(), present),
                );
                pending.insert(
                    pending.partition_point(|other| other.as_path() < parent),
                    parent.to_owned(),
                );
            }
            let Some(folder) = self.steps.get_mut(parent) else {
                continue;
            };
            match &folder.to {
                Some(Node::Folder { .. }) => {}
                Some(_) => self.conflicts.push(Name(path)),
                None => {
                    let present = folder.from.clone().filter(|node| is_folder(Some(node)));
                    folder.to = present.or(Some(Node::Folder { mode: 0o755 }));
                }
            }
        }
        Ok(())
    }
}
