//! A view's changes as the list that callers get.

use std::path::Path;

use cordon_policy::config::Account;
use cordon_policy::planner::Flags;

use super::manifest::{LeftOut, Manifest, Record};
use crate::api::text::{abridged, listed};
use crate::api::{Change, ChangeKind, Changes, Name};
use crate::workspace::snapshot::{Node, is_folder};

/// In the result of anything but a run.
pub const LISTED_CHANGES: usize = 500;
pub const DRY_RUN: &str = "this is a dry run: nothing was changed";
const NAMED_IGNORED: usize = 20;

impl Manifest {
    pub fn changes(&self, path: &Path, most: usize) -> Changes {
        let is_file = |record: &Record| !is_folder(record.view.as_ref().or(record.base.as_ref()));
        let ignored = self
            .within(path)
            .filter(|(_, record)| record.ignored && record.is_pending() && is_file(record));
        let mut count = 0;
        let mut tops: Vec<&Path> = Vec::new();
        for (file, _) in ignored {
            count += 1;
            if tops.len() < NAMED_IGNORED && tops.last().is_none_or(|top| !file.starts_with(top)) {
                tops.push(self.ignored_top(file));
            }
        }
        Changes {
            ignored_changes: (count > 0).then_some(count),
            ignored_paths: tops
                .into_iter()
                .map(|top| Name(top.to_owned()).to_string())
                .collect(),
            ..self.list(self.differences(path), most)
        }
    }

    /// The outermost ignored folder that holds `path`, or else itself.
    pub fn ignored_top<'a>(&self, path: &'a Path) -> &'a Path {
        let is_ignored = |place: &&Path| {
            self.records
                .get(*place)
                .is_some_and(|record| record.ignored)
        };
        path.ancestors()
            .take_while(is_ignored)
            .last()
            .unwrap_or(path)
    }

    pub fn notes_on_left_out(&self) -> impl Iterator<Item = String> {
        let reasons = [
            (LeftOut::GitFolder, "nothing under .git is ever copied"),
            (
                LeftOut::TooDeep,
                "a path in there is longer than 4,095 bytes",
            ),
            (LeftOut::Sparse, "it is a huge file that is mostly holes"),
        ];
        reasons.into_iter().filter_map(|(kind, reason)| {
            let paths = self.left_out.iter().filter(|(_, its)| **its == kind);
            let names = Vec::from_iter(
                paths.map(|(path, _)| abridged(&path.to_string(), 200).into_owned()),
            );
            (!names.is_empty()).then(|| format!("not applied, since {reason}: {}", listed(&names)))
        })
    }

    /// Takes each path, in order, with what it was and what it becomes.
    pub fn list<'a>(
        &self,
        steps: impl Iterator<Item = (&'a Path, Option<&'a Node>, Option<&'a Node>)>,
        most: usize,
    ) -> Changes {
        let mut steps = steps.peekable();
        let mut changes = Vec::new();
        let account = steps
            .peek()
            .filter(|_| most > 0)
            .and_then(|_| Account::current().ok());
        let mut flags =
            account.map(|account| Flags::new(&self.workspace.0, &account).with_nested());
        while let Some((path, from, to)) = steps.next() {
            let (kind, folder) = match (from, to) {
                (None, _) => (ChangeKind::Added, is_folder(to)),
                (_, None) => (ChangeKind::Deleted, is_folder(from)),
                _ => (ChangeKind::Modified, is_folder(to)),
            };
            // A folder that comes or goes with its files needs no mention.
            if folder
                && kind != ChangeKind::Modified
                && steps
                    .peek()
                    .is_some_and(|(next, ..)| next.starts_with(path))
            {
                continue;
            }
            // It puts a whole folder of programs on the PATH of a shell that trusts `bin/`.
            let is_linked_bin = matches!(to, Some(Node::Link { .. })) && path.ends_with("bin");
            let runs_on_host = flags.as_mut().is_none_or(|flags| flags.runs_on_host(path))
                || self.is_in_new_git_folder(path)
                || is_linked_bin;
            changes.push((path, folder, kind, runs_on_host));
        }
        let more_changes = changes.len().checked_sub(most).filter(|more| *more > 0);
        if more_changes.is_some() {
            // A flood of changes must not push these out of sight.
            changes.sort_by_key(|(.., runs_on_host)| !runs_on_host);
        }
        let change = |&(path, folder, kind, runs_on_host): &(&Path, _, _, _)| {
            let record = self.records.get(path);
            let from = record
                .and_then(|it| it.from.as_ref())
                .filter(|_| kind == ChangeKind::Added);
            Change {
                path: Name(if folder {
                    path.join("")
                } else {
                    path.to_owned()
                })
                .to_string(),
                kind,
                from: from.map(Name::to_string),
                runs_on_host,
                conflict: record.is_some_and(|record| record.conflict),
            }
        };
        Changes {
            review: self.state(),
            changes: changes.iter().take(most).map(change).collect(),
            more_changes,
            ..Changes::default()
        }
    }

    /// Whether `path` is the config or a hook of a git folder that a run has made under another
    /// name than `.git`.
    fn is_in_new_git_folder(&self, path: &Path) -> bool {
        let mut obeyed = path
            .ancestors()
            .filter(|place| place.ends_with("config") || place.ends_with("hooks"));
        obeyed.any(|place| {
            self.records
                .contains_key(place.with_file_name("HEAD").as_path())
        })
    }
}
