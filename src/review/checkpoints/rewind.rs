//! An undo of a job, or a restore of a checkpoint, from the first look to the commit.
//!
//! Both take back what differs between two states. For a restore, the second is the present one.

use std::io;
use std::path::{Path, PathBuf};

use cordon_policy::planner;

use super::super::apply::{Step, conflict};
use super::super::listing::{DRY_RUN, LISTED_CHANGES};
use super::super::manifest::Manifest;
use super::super::views::take_turn;
use super::changes::{folders_of, root_of};
use super::files::{Draft, Remarks, Setting};
use super::journals::{recover_undos, transact};
use super::opened::Opened;
use super::reach::Reach;
use super::request::Rewind;
use super::taking::Checkpoints;
use super::work_trees::WorkTree;
use crate::api::text::listed;
use crate::api::{Changes, Code, Context, Name, Result, Review};
use crate::store::CheckpointRecord;
use crate::workspace::snapshot::{Hash, Judge, Kind, Node, Objects, Progress, Role, Stored};

/// One project's part, checked and ready for the journal.
struct Ready {
    changes: Changes,
    /// Each folder with its steps.
    parts: Vec<(PathBuf, Vec<Step>)>,
    /// The checkpoint to record first, unless there is nothing to do.
    first: Option<CheckpointRecord>,
    opened: Opened,
    /// Those of the opened paths that the steps replace, and the modes that folders are to get.
    replaced: Vec<PathBuf>,
    modes: Vec<(PathBuf, u32)>,
}

impl Checkpoints {
    /// In all of the projects, or in none. It can block.
    pub fn rewind(&self, rewinds: Vec<Rewind<'_>>, is_dry_run: bool) -> Result<Changes> {
        recover_undos(&self.store);
        let _turn = take_turn(&self.store)?;
        let objects = &self.objects()?;
        let mut all = Vec::new();
        for rewind in rewinds {
            let prefix = rewind.prefix.clone();
            let ready = self
                .prepare(rewind, objects)
                .map_err(|it| prefix.error(it))?;
            all.push((prefix, ready));
        }

        let mut changes = Changes::none();
        let mut parts = Vec::new();
        for (prefix, ready) in &mut all {
            let mut own = std::mem::take(&mut ready.changes);
            if let Some(first) = ready.first.as_ref().filter(|_| !is_dry_run) {
                let id = self.store.add_checkpoint(first)?;
                own.checkpoint = Some(id);
                let note = || format!("the state before this undo is the checkpoint {id}");
                own.notes.extend(changes.checkpoint.is_some().then(note));
                parts.append(&mut ready.parts);
            }
            prefix.add_to(&mut changes, own, LISTED_CHANGES);
        }
        if is_dry_run {
            changes.review = Review::Applied;
            changes.notes.push(DRY_RUN.into());
            return Ok(changes);
        }
        if let Some(id) = changes.checkpoint {
            transact(&self.store, objects, id, parts)?;
        }
        for (_, mut ready) in all {
            ready
                .replaced
                .iter()
                .for_each(|path| _ = ready.opened.0.remove(path));
            ready.opened.0.extend(ready.modes);
        }
        Ok(changes)
    }

    fn prepare(&self, mut rewind: Rewind<'_>, objects: &Objects) -> Result<Ready> {
        let before = root_of(&rewind.record.root)?;
        let until = rewind.until.map(root_of).transpose()?;
        let mut tracker = self.passing_tracker(&folders_of(objects, before)?);
        let judge = Judge::Like(until.unwrap_or(before).into());
        let look = |tracker: &mut _, reach: &Reach| {
            let taken = self.take(tracker, reach, judge, &Progress::default())?;
            Result::<_>::Ok(taken.state.root)
        };

        let mut opened = Opened::default();
        let mut now = look(&mut tracker, &rewind.reach)?;
        let states = [before, until.unwrap_or(now), now];
        open_closed(objects, states, &rewind.reach, &mut opened).cannot("read the checkpoint")?;
        if !opened.0.is_empty() {
            // A plan hides a folder that it can't search.
            rewind.reach.planned = planner::plan(&rewind.reach.context)?;
            now = look(&mut tracker, &rewind.reach)?;
        }

        // A run that was going on then may have left what had yet to be disarmed.
        let record = rewind.record;
        let is_calm = record.step == 0
            && self
                .store
                .checkpoints_beside(record, record.time)?
                .is_empty();
        let read = |root| Stored::all(objects, root).cannot("read the checkpoint");
        let [befores, afters, nows] = [read(before)?, read(until.unwrap_or(now))?, read(now)?];
        // The git folder of a linked work tree comes last.
        let last = nows.len() - 1;
        let common = Path::new(if last == 0 { ".git" } else { "" });
        let states = [&befores[last], &afters[last], &nows[last]];
        let others = WorkTree::of_others(&record.workspace, states, common);
        let setting = Setting {
            is_calm,
            others: others.cannot("read the checkpoint")?,
        };
        let mut remarks = Remarks::default();
        let mut drafts = Vec::new();
        for ((before, after), now) in befores.iter().zip(&afters).zip(&nows) {
            let draft = Draft::new(
                &rewind,
                objects,
                [before, after, now],
                &setting,
                &mut remarks,
            );
            drafts.push(draft.cannot(format_args!("check {}", before.folder.display()))?);
        }
        rewind.require_named(&remarks)?;
        if !remarks.in_use.is_empty() {
            let names = listed(&remarks.in_use);
            let error = format!("nothing was changed, because a program is at work on {names}");
            return Err(Code::Busy
                .because(error)
                .fix("end that program, or name the other paths"));
        }
        let conflicts = Vec::from_iter(drafts.iter().flat_map(|it| it.revert.conflicts.clone()));
        if !conflicts.is_empty() {
            let fix = "put those back as the job left them, or name the other paths";
            return Err(conflict(conflicts).fix(fix));
        }

        let mut changes = rewind.list(&drafts[0]).cannot("read the checkpoint")?;
        changes.notes = remarks.into_notes();
        let mut modes = Vec::new();
        let mut parts = Vec::new();
        let mut is_outdated = false;
        for (draft, now) in drafts.into_iter().zip(&nows) {
            modes.extend(draft.modes);
            let steps = draft.revert.into_steps();
            for step in &steps {
                // A write through a mapping or a hard link can leave a file's stamp as it was.
                let held = now.get(&step.path.0).cannot("read the checkpoint")?;
                let replaced = step.from.as_ref().and_then(Node::hash);
                if replaced.is_some() && replaced != held.and_then(|it| it.kind.hash()) {
                    tracker.distrust(now.folder.join(&step.path.0));
                    is_outdated = true;
                }
            }
            parts.push((now.folder.clone(), steps));
        }
        if is_outdated {
            now = look(&mut tracker, &rewind.reach)?;
        }
        let replaced = parts
            .iter()
            .flat_map(|(folder, steps)| steps.iter().map(|it| folder.join(&it.path.0)));
        let replaced = Vec::from_iter(replaced.filter(|path| opened.0.contains_key(path)));
        rewind.first.root = now.to_string();
        let has_steps = parts.iter().any(|(_, steps)| !steps.is_empty());
        Ok(Ready {
            changes,
            parts,
            first: has_steps.then_some(rewind.first),
            opened,
            replaced,
            modes,
        })
    }
}

impl Rewind<'_> {
    fn require_named(&self, remarks: &Remarks) -> Result<()> {
        let Some(idle) = self.paths.iter().find(|it| !remarks.named.contains(*it)) else {
            return Ok(());
        };
        let error = format!("nothing has changed at {}", Name(idle.clone()));
        Err(Code::NotFound
            .because(error)
            .fix("name paths relative to the workspace, as `changes` has them"))
    }

    /// Git's own files are left out.
    fn list(&self, draft: &Draft<'_>) -> io::Result<Changes> {
        let mut steps = Vec::new();
        for (path, step) in &draft.revert.steps {
            if step.from != step.to
                && draft.role_of(path)? != Role::Git
                && !path.as_os_str().is_empty()
            {
                steps.push((path.as_path(), step.from.as_ref(), step.to.as_ref()));
            }
        }
        let manifest = Manifest {
            workspace: Name(self.record.workspace.clone()),
            review: Review::Undone,
            ..Manifest::default()
        };
        Ok(manifest.list(steps.into_iter(), LISTED_CHANGES))
    }
}

/// Opens what is closed on the way to each change, and all that the run has closed.
fn open_closed(
    objects: &Objects,
    states: [Hash; 3],
    reach: &Reach,
    opened: &mut Opened,
) -> io::Result<()> {
    let [befores, afters, nows] = states.map(|root| Stored::all(objects, root));
    for ((before, after), now) in befores?.iter().zip(&afters?).zip(&nows?) {
        let mut seen = std::collections::HashSet::new();
        for (path, [old, _]) in before.differences(after, Path::new(""))? {
            if old.is_some_and(|it| it.node().is_none()) {
                continue;
            }
            let way = Vec::from_iter(
                path.ancestors()
                    .take_while(|it| seen.insert(it.to_path_buf())),
            );
            for place in way.into_iter().rev() {
                let absolute = now.folder.join(place);
                match now.get(place)?.map(|item| item.kind) {
                    Some(Kind::Closed { .. }) => opened.open_all(&absolute, reach),
                    Some(Kind::Node(Node::Folder { mode }))
                        if mode & 0o700 != 0o700 && !reach.is_ruled(&absolute) =>
                    {
                        opened.open(&absolute)
                    }
                    _ => {}
                }
            }
        }
    }
    Ok(())
}
