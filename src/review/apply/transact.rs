//! A view's use of the journal. Each of its parts has one, and saving the first part's manifest commits
//! them all.

use super::super::manifest::Manifest;
use super::super::views::{View, ViewSet};
use super::journal::{Journal, Step, Transaction, rolled_back};
use crate::api::Result;
use crate::workspace::snapshot::Objects;

impl ViewSet {
    /// Deals with an apply or undo that a crash has cut short.
    pub(in crate::review) fn finish_transaction(&mut self) -> Result<()> {
        if self.parts[0].has_journal() {
            let _turn = self.parts[0].take_turn()?;
            for leftover in self.settle()? {
                let id = self.id;
                tracing::warn!("an apply of {id} has been taken back, but {leftover}");
            }
        }
        Ok(())
    }

    /// Takes each part's steps, and saves the manifest that `outcome` makes of them and the part's
    /// number.
    pub(super) fn transact(
        &mut self,
        objects: &Objects,
        steps: Vec<Vec<Step>>,
        mut outcome: impl FnMut(usize, &[Step]) -> Manifest,
    ) -> Result<Vec<Vec<Step>>> {
        let number = self.parts[0].manifest.transactions + 1;
        let mut transactions =
            Vec::from_iter(steps.into_iter().map(|steps| Transaction { number, steps }));
        let mut attempt = || {
            let mut manifests = Vec::new();
            for (position, transaction) in transactions.iter_mut().enumerate() {
                let part = &self.parts[position];
                // The first part's journal says that something is under way.
                if position == 0 || !transaction.steps.is_empty() {
                    let done = part.journal().carry_out(objects, transaction);
                    done.map_err(|error| part.prefix.error(error))?;
                }
                manifests.push(Manifest {
                    transactions: number,
                    ..outcome(position, &transaction.steps)
                });
            }
            let first = &mut self.parts[0];
            first.manifest = manifests.remove(0);
            first.manifest.committed = manifests;
            first.save()
        };
        let attempted = attempt();
        // The manifest on disk says whether it has happened.
        self.reload()?;
        match (attempted, self.settle()) {
            (Err(error), settled) if self.parts[0].manifest.transactions != number => {
                return Err(rolled_back(error, settled));
            }
            (_, Err(error)) => tracing::warn!("{error}"),
            _ => {}
        }
        Ok(transactions.into_iter().map(|it| it.steps).collect())
    }

    fn settle(&mut self) -> Result<Vec<String>> {
        let committed = self.parts[0].manifest.transactions;
        let mut leftovers = Vec::new();
        for part in self.parts[1..].iter().filter(|it| it.has_journal()) {
            let own = part.journal().settle(committed)?;
            leftovers.extend(own.into_iter().map(|it| part.prefix.note(it)));
        }
        if !self.parts[0].manifest.committed.is_empty() {
            self.parts[1..].iter().try_for_each(View::save)?;
            self.parts[0].manifest.committed.clear();
            self.parts[0].save()?;
        }
        leftovers.extend(self.parts[0].journal().settle(committed)?);
        self.parts[0].publish_state().map(|()| leftovers)
    }
}

impl View {
    pub(in crate::review) fn has_journal(&self) -> bool {
        self.journal().exists()
    }

    fn journal(&self) -> Journal {
        Journal {
            folder: self.folder.clone(),
            workspace: self.workspace().to_owned(),
            staging: format!(".cordon-{}", self.id).into(),
        }
    }
}
