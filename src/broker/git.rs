//! Runs git for cordon's own ends. It obeys the repository's config, so it gets a sandbox that holds nothing else.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use super::helper::Helper;
use super::site::Site;
use super::{Broker, Settings};
use crate::plan::{Access, Program};
use crate::policy::{Environment, Planned, Planner, Purpose, Resolved, Roots};
use crate::review::View;
use crate::wire::text::abridged;
use crate::wire::{Code, Result};

const PATIENCE: Duration = Duration::from_secs(300);
const OPTIONS: [&str; 7] =
    ["git", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false", "-c", "transfer.fsckObjects=true"];

pub struct Git<'a> {
    pub broker: &'a Broker,
    pub planned: Planned,
    pub env: Vec<(OsString, OsString)>,
    pub input: Vec<u8>,
}

impl<'a> Git<'a> {
    /// `access` is to the git folder. The work tree is read-only.
    pub fn on_host(broker: &'a Broker, settings: &Settings, workspace: &Path, access: Access) -> Result<Self> {
        Self::new(broker, settings, workspace, Access::Read, access)
    }

    /// All of it is read-only.
    pub fn on_view(broker: &'a Broker, settings: &Settings, view: &View) -> Result<Self> {
        let mut git = Self::new(broker, settings, view.workspace(), Access::Write, Access::Write)?;
        view.show(&mut git.planned).map(|()| git)
    }

    fn new(broker: &'a Broker, settings: &Settings, workspace: &Path, tree: Access, history: Access) -> Result<Self> {
        let profile = settings.profile("base")?.without_data();
        let site =
            Site::in_folder(settings, &profile, Roots::new(&[workspace.to_owned()], &settings.account)?, workspace)?;
        let grants = [(workspace, tree)].into_iter().chain(site.workspace.git_folder().map(|folder| (folder, history)));
        let extra: Vec<_> = grants.map(|(path, access)| (Resolved::new(path), access)).collect();
        let planner = Planner { extra: &extra, ..site.planner() };
        let planned = planner.plan(Purpose::Program)?;
        let mut environment = Environment::new(&planner, &planned);
        environment.keep_trusted_path(&planner, &planned);
        Ok(Self { broker, planned, env: environment.into_pairs(), input: Vec::new() })
    }

    /// Returns standard output, unless that goes to `output`.
    pub async fn run(&self, args: &[&str], output: Option<&File>) -> Result<Vec<u8>> {
        let argv = OPTIONS.iter().chain(args).map(OsString::from).collect();
        let program = Program::new(argv, self.env.clone(), &self.planned.workspace.path);
        let helper = Helper { plan: &self.planned.plan, program, input: &self.input, output, patience: PATIENCE };
        match self.broker.run_helper(helper).await? {
            said if said.succeeded => Ok(said.output),
            said => Err(Code::Unavailable.because(format_args!(
                "git {} failed: {}",
                args[0],
                abridged(said.errors.trim(), 500)
            ))),
        }
    }
}
