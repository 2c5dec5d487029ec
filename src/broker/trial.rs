//! Real sandboxes that show `cordon doctor` what this machine enforces.

use std::path::Path;
use std::time::Duration;

use super::Broker;
use super::helper::Helper;
use super::site::Site;
use crate::plan::{MountKind, Overlay, Program, Source};
use crate::policy::{Environment, Planned, Purpose};
use crate::wire::{Code, Context, Result};

const PATIENCE: Duration = Duration::from_secs(30);

impl Broker {
    /// Runs a script in a sandbox that has no project files, and returns what it prints.
    pub async fn try_script(&self, script: &str) -> Result<String> {
        self.try_with(script, |_| ()).await
    }

    /// Writes to an overlay like a view's.
    pub async fn try_overlay(&self) -> Result<()> {
        let draft = self.store.draft()?;
        let layer = |name| {
            std::fs::create_dir(draft.path.join(name))
                .cannot("make a folder")
                .and_then(|()| Source::at(draft.path.join(name)))
        };
        let overlay = Overlay { lower: vec![layer("lower")?], upper: Some((layer("upper")?, layer("work")?)) };
        self.try_with(": > /run/trial/file", |planned| {
            planned.plan.mount(Path::new("/run/trial"), MountKind::Overlay(overlay))
        })
        .await
        .map(drop)
    }

    async fn try_with(&self, script: &str, adjust: impl FnOnce(&mut Planned)) -> Result<String> {
        let settings = self.settings();
        let profile = settings.profile("base")?.without_data();
        let site = Site::of_file(&settings, &profile, settings.roots.clone(), settings.roots.first())?;
        let mut planned = site.plan(Purpose::Program)?;
        adjust(&mut planned);
        let environment = Environment::new(&site.planner(), &planned).into_pairs();
        let program = Program::new(["/bin/sh", "-c", script].map(Into::into).into(), environment, &planned.home);
        match self
            .run_helper(Helper { plan: &planned.plan, program, input: &[], output: None, patience: PATIENCE })
            .await?
        {
            said if said.succeeded => Ok(String::from_utf8_lossy(&said.output).into_owned()),
            said => Err(Code::Unavailable.because(format_args!("a trial run failed: {}", said.errors.trim()))),
        }
    }

    /// The error says why there is none.
    pub fn cgroup(&self) -> Result<()> {
        self.cgroups.as_ref().map(drop).map_err(Clone::clone)
    }
}
