//! A view's use of the journal: saving the manifest commits.

use super::super::manifest::Manifest;
use super::super::views::View;
use super::journal::{Journal, Step, Transaction, rolled_back};
use crate::api::Result;
use crate::workspace::snapshot::Objects;

impl View {
    pub(in crate::review) fn has_journal(&self) -> bool {
        self.journal().exists()
    }

    /// Deals with an apply or undo that a crash has cut short.
    pub(in crate::review) fn finish_transaction(&self) -> Result<()> {
        if self.has_journal() {
            let _turn = self.take_turn()?;
            for leftover in self.settle()? {
                let id = self.id;
                tracing::warn!("an apply of {id} has been taken back, but {leftover}");
            }
        }
        Ok(())
    }

    /// Takes the steps, and saves the manifest that `outcome` makes of them.
    pub(super) fn transact(
        &mut self,
        objects: &Objects,
        steps: Vec<Step>,
        outcome: impl FnOnce(&[Step]) -> Manifest,
    ) -> Result<Vec<Step>> {
        let number = self.manifest.transactions + 1;
        let mut transaction = Transaction { number, steps };
        let attempted = self
            .journal()
            .carry_out(objects, &mut transaction)
            .and_then(|()| {
                self.manifest = Manifest {
                    transactions: number,
                    ..outcome(&transaction.steps)
                };
                self.save()
            });
        // The manifest on disk says whether it has happened.
        self.reload()?;
        match (attempted, self.settle()) {
            (Err(error), settled) if self.manifest.transactions != number => {
                return Err(rolled_back(error, settled));
            }
            (_, Err(error)) => tracing::warn!("{error}"),
            _ => {}
        }
        Ok(transaction.steps)
    }

    fn settle(&self) -> Result<Vec<String>> {
        let leftovers = self.journal().settle(self.manifest.transactions)?;
        self.publish_state().map(|()| leftovers)
    }

    fn journal(&self) -> Journal {
        Journal {
            folder: self.folder.clone(),
            workspace: self.workspace().to_owned(),
            staging: format!(".cordon-{}", self.id).into(),
        }
    }
}
