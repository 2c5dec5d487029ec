//! Which refs go back, and which tips that displaces.
//!
//! Nobody can tell who has moved a ref. So those that are surely someone else's stay, and no commit is
//! left without a name.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::super::files::{Draft, Remarks};
use super::super::refs::{REMOTES, Refs, STASH};
use super::super::work_trees::branch_in_use;
use super::refs::Updates;
use crate::api::Name;
use crate::api::text::listed;

/// What has become of one repository's refs, each by its name.
#[derive(Default)]
struct Outcome {
    moved: Vec<String>,
    left: Vec<String>,
    /// Each with its id.
    displaced: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Draft<'_> {
    /// `folders` are those of the repository's git folders in which refs have changed.
    pub(super) fn take_back_refs(
        &mut self,
        common: &Path,
        mut folders: BTreeSet<PathBuf>,
        remarks: &mut Remarks,
    ) -> io::Result<()> {
        if folders.is_empty() {
            return Ok(());
        }
        folders.remove(common);
        let mut outcome = Outcome::default();
        let (mut in_use, mut heads) = (Vec::new(), Vec::new());
        for folder in self
            .now
            .children(&common.join("worktrees"))?
            .into_iter()
            .chain([common.into()])
        {
            let now = Refs::read(self.now, &folder)?;
            let head = now.values.get(&b"HEAD"[..]);
            let branch = branch_in_use(self.now, &folder)?;
            if !self.is_ours(&folder)? {
                in_use.extend(branch);
            } else if !self.before.has(&folder)? {
                outcome
                    .displaced
                    .extend(head.map(|id| (b"HEAD".to_vec(), id.clone())));
            } else if branch != branch_in_use(self.after, &folder)?
                && branch != branch_in_use(self.before, &folder)?
            {
                heads.extend(branch);
            }
        }
        // The shared folder comes last, since it gets the tips of all.
        for folder in folders.iter().map(PathBuf::as_path).chain([common]) {
            let now = Refs::read(self.now, folder)?;
            if now.is_empty() {
                continue;
            }
            let states = [
                Refs::read(self.before, folder)?,
                Refs::read(self.after, folder)?,
            ];
            let mut updates = self.updates(folder, &states, &now, &in_use, &mut outcome)?;
            // The user has switched to it since.
            for name in heads.iter().filter(|name| updates.contains_key(*name)) {
                self.revert
                    .conflicts
                    .push(Name(folder.join(name.to_os_str_lossy())));
            }
            let stash = merged_stash(&states, &now, &mut outcome);
            if let Some(lines) = &stash {
                updates.insert(
                    STASH.to_vec(),
                    lines.last().map(|line| id_in(line).to_vec()),
                );
            }
            if folder == common {
                self.keep_displaced(common, &now, &mut updates, &outcome, remarks)?;
            }
            self.update_refs(folder, &now, &updates, stash.as_deref())?;
        }
        Ok(())
    }

    fn updates(
        &mut self,
        folder: &Path,
        [before, after]: &[Refs; 2],
        now: &Refs,
        in_use: &[Vec<u8>],
        outcome: &mut Outcome,
    ) -> io::Result<Updates> {
        let is_ours = self.is_ours(folder)?;
        // `git fetch --prune` removes a few. All go only with the repository or the remote.
        let has_lost_remote = |name: &[u8]| {
            let remote = name.split_inclusive(|byte| *byte == b'/').take(3);
            let remote = Vec::from_iter(remote).concat();
            !after.values.keys().any(|it| it.starts_with(&remote))
        };
        let mut updates = Updates::new();
        for name in BTreeSet::from_iter(before.values.keys().chain(after.values.keys())) {
            let [old, new, present] = [before, after, now].map(|refs| refs.values.get(name));
            if old == new || old == present || (name == STASH && before.stash != after.stash) {
                continue;
            }
            let is_others = match &name[..] {
                b"HEAD" => !is_ours && present.is_some(),
                _ if name.starts_with(REMOTES) => present.is_some() || !has_lost_remote(name),
                _ => {
                    (name.starts_with(b"refs/cordon/") || in_use.contains(name))
                        && present.is_some()
                }
            };
            let shown = name.to_str_lossy().into_owned();
            if is_others {
                outcome.left.extend(
                    (name != b"HEAD" && !name.starts_with(b"refs/cordon/")).then_some(shown),
                );
            } else if present != new {
                self.revert.conflicts.push(Name(folder.join(shown)));
            } else {
                outcome
                    .displaced
                    .extend(present.map(|id| (name.clone(), id.clone())));
                outcome.moved.push(shown);
                updates.insert(name.clone(), old.cloned());
            }
        }
        Ok(updates)
    }

    fn keep_displaced(
        &self,
        common: &Path,
        now: &Refs,
        updates: &mut Updates,
        outcome: &Outcome,
        remarks: &mut Remarks,
    ) -> io::Result<()> {
        let record = self.rewind.record;
        let job = record.job.filter(|_| !self.rewind.reach.is_whole);
        let label = job.map_or(record.id.to_string(), String::from);
        let places = (1..).map(|number| match number {
            1 => format!("refs/cordon/undone/{label}/"),
            _ => format!("refs/cordon/undone/{label}-{number}/"),
        });
        let is_free =
            |place: &String| !now.values.keys().any(|it| it.starts_with(place.as_bytes()));
        let place = places.into_iter().find(is_free).unwrap_or_default();
        let mut has_kept = false;
        for (name, id) in &outcome.displaced {
            if self.has_object(common, id)? {
                let mut kept = [
                    place.as_bytes(),
                    name.strip_prefix(b"refs/").unwrap_or(name),
                ]
                .concat();
                while updates.contains_key(&kept) {
                    kept.push(b'+');
                }
                updates.insert(kept, Some(id.clone()));
                has_kept = true;
            }
        }
        let within = match self.is_workspace() && common != Path::new(".git") {
            true => format!("in {}, ", Name(common.to_owned())),
            false => String::new(),
        };
        if !outcome.moved.is_empty() {
            let kept = has_kept.then(|| format!("; what they named is kept under {place}"));
            let moved = listed(&outcome.moved);
            remarks.on_git.push(format!(
                "{within}these refs go back: {moved}{}",
                kept.unwrap_or_default()
            ));
        }
        if !outcome.left.is_empty() {
            let left = listed(&outcome.left);
            remarks.on_git.push(format!(
                "{within}not moved, since a remote or another work tree has it: {left}"
            ));
        }
        Ok(())
    }

    /// A ref to an object that is not there would stop `git gc`.
    fn has_object(&self, common: &Path, id: &[u8]) -> io::Result<bool> {
        let Some(raw) = hex::decode(id)
            .ok()
            .filter(|raw| matches!(raw.len(), 20 | 32))
        else {
            return Ok(false);
        };
        let (objects, id) = (common.join("objects"), id.to_str_lossy());
        for state in [self.now, self.before] {
            if state.has(&objects.join(&id[..2]).join(&id[2..]))?
                || state.has(&objects.join("info/alternates"))?
            {
                return Ok(true);
            }
            for file in state.children(&objects.join("pack"))? {
                let is_index = file.extension() == Some("idx".as_ref());
                if is_index
                    && state
                        .content(&file)?
                        .is_some_and(|ids| ids.contains_str(&raw))
                {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

/// The stash with the entries that the job has dropped, and without those that it has added. `None`
/// if it stays as it is.
fn merged_stash(
    [before, after]: &[Refs; 2],
    now: &Refs,
    outcome: &mut Outcome,
) -> Option<Vec<Vec<u8>>> {
    let has = |refs: &Refs, line: &[u8]| refs.stash.iter().any(|it| id_in(it) == id_in(line));
    let earlier = before
        .stash
        .iter()
        .filter(|it| has(now, it) || !has(after, it));
    let (added, later): (Vec<_>, Vec<_>) = now
        .stash
        .iter()
        .filter(|it| !has(before, it))
        .partition(|it| has(after, it));
    let merged = Vec::from_iter(earlier.chain(later).cloned());
    let ids = |lines: &[Vec<u8>]| Vec::from_iter(lines.iter().map(|line| id_in(line).to_vec()));
    if before.stash == after.stash || ids(&merged) == ids(&now.stash) {
        return None;
    }
    outcome.moved.push("refs/stash".into());
    outcome.displaced.extend(
        added
            .iter()
            .map(|line| (STASH.to_vec(), id_in(line).to_vec())),
    );
    Some(merged)
}

/// The commit that a line of a log leads to.
fn id_in(line: &[u8]) -> &[u8] {
    line.split_str(" ").nth(1).unwrap_or_default()
}
