//! What is done on the host around a run so that its guards hold, and what the caller is told
//! afterwards.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use cordon_policy::planner::{PlanContext, Planned, Purpose};
use cordon_sandbox::plan::Access;

use super::git_copies;
use crate::api::{Context, Result};
use crate::sandbox::Sandbox;
use crate::signing::UnsignedCommits;
use crate::store::Holds;
use crate::workspace::{HostWatch, OtherBranch, Upkeep};

pub struct Safeguards {
    context: Arc<PlanContext>,
    planned: Arc<Planned>,
    watch: Option<HostWatch>,
    upkeep: Option<Upkeep>,
    holds: Holds,
    other_branches: Vec<OtherBranch>,
    unsigned: Option<UnsignedCommits>,
}

impl Safeguards {
    /// Only a program of the caller's choosing has any. It blocks.
    pub fn begin(context: &Arc<PlanContext>, planned: &Arc<Planned>) -> Result<Option<Self>> {
        if context.purpose != Purpose::Program {
            return Ok(None);
        }
        let mut holds = Holds::new(context.account());
        let is_writable = |root: &&PathBuf| planned.plan.access(root) == Some(Access::Write);
        for root in planned.guards.must_stay_plain.iter().filter(is_writable) {
            let step = format_args!("record that {} is no repository", root.display());
            holds.keep_plain(root).cannot(step)?;
        }
        for folder in &planned.guards.absent_projects {
            let step = format_args!("record that {} does not exist", folder.display());
            holds.keep_absent(folder).cannot(step)?;
        }
        let repositories = context.workspaces().flat_map(|it| &it.repository);
        Ok(Some(Self {
            other_branches: repositories
                .flat_map(|it| OtherBranch::all(it, &planned.plan))
                .collect(),
            watch: HostWatch::begin(planned, context.account()),
            upkeep: None,
            unsigned: UnsignedCommits::expect(context, planned),
            holds,
            context: Arc::clone(context),
            planned: Arc::clone(planned),
        }))
    }

    /// Begins to keep up the guards of `sandbox`, whose command is about to start. It blocks.
    pub fn enter(&mut self, sandbox: &mut Sandbox) -> Result<()> {
        let Some(interior) = sandbox.interior.take() else {
            return Ok(());
        };
        let abi = sandbox.enforced.landlock_abi;
        let disarmer = self.watch.as_ref().map(HostWatch::disarmer);
        self.upkeep = Some(Upkeep::begin(
            &self.context,
            &self.planned,
            interior,
            abi,
            disarmer,
        )?);
        Ok(())
    }

    /// Returns only if a guard can't be kept up, so that the run must be ended.
    pub async fn attend(this: Option<&Self>) {
        match this.and_then(|this| this.upkeep.as_ref()) {
            Some(upkeep) => upkeep.attend().await,
            None => std::future::pending().await,
        }
    }

    /// Call it when no process of the run is left. It can block. Returns notes.
    pub fn end(self, setup_folder: Option<OwnedFd>) -> Vec<String> {
        let mut notes = self.upkeep.map(Upkeep::end).unwrap_or_default();
        if let Some(watch) = self.watch {
            let disarmer = watch.disarmer();
            notes.extend(
                self.planned
                    .absent_sources
                    .iter()
                    .filter_map(|path| disarmer.disarm_new_source(path)),
            );
            notes.extend(watch.settle());
        }
        if let Some(setup) = setup_folder {
            notes.extend(git_copies::settle(&self.context, &self.planned, &setup));
        }
        notes.extend(self.other_branches.iter().filter_map(OtherBranch::restore));
        notes.extend(self.unsigned.and_then(|it| it.note(&self.context)));
        notes.extend(self.holds.notes());
        notes
    }
}
