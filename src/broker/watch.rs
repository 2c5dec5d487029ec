//! What is done on the host around a run so that its guards hold, and what the caller is told afterwards.

use crate::plan::Access;
use crate::policy::{Account, HostWatch, Planned};
use crate::store::Holds;
use crate::wire::{Context, Result};

pub struct Safeguards {
    watch: Option<HostWatch>,
    holds: Holds,
}

impl Safeguards {
    /// Call it before the command starts. It adds to `notes` what could not be done.
    pub fn begin(planned: &Planned, account: &Account, notes: &mut Vec<String>) -> Result<Self> {
        let mut holds = Holds::new(account);
        let is_writable = |path| planned.plan.access(path) == Some(Access::Write);
        for root in planned.guards.must_stay_plain.iter().filter(|root| is_writable(root)) {
            holds.keep_plain(root).cannot(format_args!("record that {} is no repository", root.display()))?;
        }
        // Under review the host's index is not writable, and the view has the marks instead.
        for hidden in planned.tracked_hidden.iter().filter(|hidden| is_writable(&hidden.git_folder)) {
            if let Err(error) = holds.mark(hidden) {
                let folder = hidden.git_folder.display();
                notes.push(format!(
                    "git may fail on hidden files, since the index in {folder} can't be changed: {error}"
                ));
            }
        }
        Ok(Self { watch: HostWatch::begin(planned, account), holds })
    }

    /// Call it when no process of the run is left. Returns notes.
    pub fn end(self) -> Vec<String> {
        let mut notes = self.watch.map(HostWatch::report).unwrap_or_default();
        notes.extend(self.holds.notes());
        notes
    }
}
