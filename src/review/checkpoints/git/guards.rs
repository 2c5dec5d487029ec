//! Keeps an undo from doing what no run may: changing what is guarded, or leaving something for git on
//! the host to run.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cordon_policy::git::{Entry, is_armed, redirects, without};

use super::super::files::{Draft, Remarks};
use crate::api::Name;
use crate::api::text::listed;
use crate::workspace::snapshot::{Node, is_folder, is_git};

/// How git on the host obeys a file.
enum Obeyed {
    Config,
    Hook,
    /// It says where else to look.
    Pointer,
}

impl Draft<'_> {
    pub(in super::super) fn keep_guards(&mut self, remarks: &mut Remarks) -> io::Result<()> {
        let reach = &self.rewind.reach;
        let changing = self
            .revert
            .steps
            .iter()
            .filter(|(_, step)| step.from != step.to);
        let changing = Vec::from_iter(
            changing.map(|(path, step)| (path.clone(), step.from.clone(), step.to.clone())),
        );
        let mut withheld = Vec::new();
        for (path, from, to) in changing {
            let absolute = self.before.folder.join(&path);
            if to.is_none() && self.is_in_new_repository(&path)? && !reach.is_ruled_at(&absolute) {
                continue;
            }
            if !reach.is_whole && reach.is_guarded(&absolute) {
                remarks.guarded.push(Name(path.clone()));
                self.revert.steps.remove(&path);
                continue;
            }
            let Some(obeyed) = self.obeyed(&path)? else {
                continue;
            };
            // If no run can write it, it was the user who has changed it.
            let is_users = !reach.may_change(&absolute);
            let is_sample = path.as_os_str().as_bytes().ends_with(b".sample");
            if !is_users
                && (self.setting.is_calm || to.is_none() || is_folder(to.as_ref()) || is_sample)
            {
                continue;
            }
            let is_kept = match obeyed {
                Obeyed::Config => self.disarm_config(&path, [&from, &to], is_users)?,
                Obeyed::Hook | Obeyed::Pointer => {
                    self.revert.steps.remove(&path);
                    is_users
                }
            };
            withheld.extend((!is_kept).then_some(Name(path)));
        }
        if !withheld.is_empty() {
            remarks.on_git.push(format!(
                "not brought back in full, since git on the host would obey it, and a run may have written it: {}",
                listed(&withheld)
            ));
        }
        Ok(())
    }

    /// Its hooks and config were not guarded during the job, and go with the rest of it.
    fn is_in_new_repository(&self, path: &Path) -> io::Result<bool> {
        Ok(path.starts_with(".git") && !self.before.has(Path::new(".git"))?)
    }

    fn obeyed(&self, path: &Path) -> io::Result<Option<Obeyed>> {
        // A bare repository need not be called `.git`, and a run can empty a git folder.
        let is_in_git_folder = |place: &Path| {
            let head = place.with_file_name("HEAD");
            let has_head = self.before.has(&head)? || self.now.has(&head)?;
            io::Result::Ok(has_head || place.parent().is_some_and(is_git))
        };
        for hooks in path.ancestors().filter(|place| place.ends_with("hooks")) {
            if is_in_git_folder(hooks)? {
                return Ok(Some(Obeyed::Hook));
            }
        }
        let step = &self.revert.steps[path];
        Ok(match path.file_name().unwrap_or_default().as_bytes() {
            _ if is_folder(step.to.as_ref()) => None,
            b"config" | b"config.worktree" if is_in_git_folder(path)? => Some(Obeyed::Config),
            b"commondir" if is_in_git_folder(path)? => Some(Obeyed::Pointer),
            _ => is_git(path).then_some(Obeyed::Pointer),
        })
    }

    /// Leaves the keys that run or redirect something as they are now. Returns whether the caller
    /// need not be told.
    fn disarm_config(
        &mut self,
        path: &Path,
        versions: [&Option<Node>; 2],
        is_users: bool,
    ) -> io::Result<bool> {
        let text = |node: &Option<Node>| {
            let hash = node.as_ref().and_then(Node::hash);
            hash.and_then(|hash| self.revert.objects.read(hash).ok())
        };
        let [present, wanted] = versions.map(text);
        let known = present
            .and_then(|text| Entry::parse_all(&text))
            .unwrap_or_default();
        let entries = wanted.as_deref().and_then(Entry::parse_all);
        let is_doubtful = |entry: &&Entry| is_armed(entry) || redirects(entry, &known);
        let new = entries
            .iter()
            .flatten()
            .filter(is_doubtful)
            .filter(|it| !known.contains(it));
        let new = Vec::from_iter(new.cloned());
        let loses_some = || {
            known
                .iter()
                .filter(is_doubtful)
                .any(|it| !entries.iter().flatten().any(|other| other == it))
        };
        let rest = wanted.and_then(|text| without(&text, &new, &known));
        match rest.filter(|_| !(is_users && loses_some())) {
            Some(_) if new.is_empty() => {}
            Some(rest) => self.write(path, &rest)?,
            None => drop(self.revert.steps.remove(path)),
        }
        Ok(is_users || (new.is_empty() && entries.is_some()))
    }
}
