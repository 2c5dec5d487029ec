//! An SQLite database and its log are one thing. With only one of them taken back, or with both
//! taken back under a program that has them open, the database would be corrupt.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use rustix::process::{FlockType, fcntl_getlk};

use super::files::{Draft, Remarks};
use super::request::{LOGS, database_of};
use crate::api::Name;
use crate::workspace::snapshot::{Hash, Node};

const MAGIC: &[u8; 16] = b"SQLite format 3\0";

impl Draft<'_> {
    pub(super) fn keep_databases_whole(&mut self, remarks: &mut Remarks) -> io::Result<()> {
        let steps = self.revert.steps.iter();
        let changing = steps.filter(|(_, step)| step.from != step.to);
        let stems = BTreeSet::from_iter(changing.map(|(path, _)| database_of(path).to_owned()));
        for stem in stems {
            let Some(file) = self.database_at(&stem) else {
                continue;
            };
            let parts = ["", LOGS[0], LOGS[1]].map(|suffix| {
                let mut name = stem.clone().into_os_string();
                name.push(suffix);
                PathBuf::from(name)
            });
            let mut fits = true;
            for part in &parts {
                fits &= self.ends_as_it_was(part)?;
            }
            let is_open =
                fcntl_getlk(&file, &FlockType::WriteLock.into()).is_ok_and(|it| it.is_some());
            if fits && !is_open {
                continue;
            }
            parts
                .iter()
                .for_each(|it| drop(self.revert.steps.remove(it)));
            match (self.is_output(&stem)?, is_open) {
                (true, _) => remarks.changed_since.push(Name(stem)),
                (false, true) => remarks.in_use.push(Name(stem)),
                (false, false) => self.revert.conflicts.push(Name(stem)),
            }
        }
        Ok(())
    }

    fn database_at(&self, path: &Path) -> Option<std::fs::File> {
        let mut file = self.revert.host.file(path).ok()?;
        let mut start = [0; MAGIC.len()];
        io::Read::read_exact(&mut file, &mut start).ok()?;
        (start == *MAGIC).then_some(file)
    }

    /// An empty log is as good as none.
    fn ends_as_it_was(&mut self, path: &Path) -> io::Result<bool> {
        let empty = Hash::of(io::empty())?;
        let old = self.before.get(path)?.and_then(|item| item.kind.hash());
        let new = self.revert.step(path)?.to.as_ref().and_then(Node::hash);
        Ok(old.unwrap_or(empty) == new.unwrap_or(empty))
    }
}
