//! Real sandboxes that show `cordon doctor` what this machine enforces.

use std::sync::Arc;
use std::time::Duration;

use cordon_policy::config::HostRule;
use cordon_policy::planner::{PlanContext, Purpose};
use cordon_sandbox::plan::{Mount, MountKind, Overlay, Source};

use crate::api::{Code, Context, Result};
use crate::broker::Broker;
use crate::run::{CommandOutput, ProgramSpec, RunSpec, ShortRun};
const TIMEOUT: Duration = Duration::from_secs(30);

/// Runs a script in a sandbox that has no project files.
pub async fn run_script(
    broker: &Broker,
    script: &str,
    own_mounts: Vec<Mount>,
) -> Result<CommandOutput> {
    let settings = broker.settings();
    let context = PlanContext {
        own_mounts,
        ..PlanContext::without_data(&settings, settings.profile("base")?)?
    };
    let program = ProgramSpec {
        starts_at_home: true,
        ..ProgramSpec::new(["/bin/sh", "-c", script])
    };
    ShortRun::within(TIMEOUT)
        .succeed(&broker.runner, RunSpec::program(context, program))
        .await
}

/// Writes to an overlay like a view's.
pub async fn write_overlay(broker: &Broker) -> Result<()> {
    let staging = broker.store().staging_dir()?;
    let layer = |name| {
        let path = staging.path.join(name);
        std::fs::create_dir(&path).cannot("make a folder")?;
        Result::<_>::Ok(Source::at(path)?)
    };
    let overlay = Overlay {
        lower: vec![layer("lower")?],
        upper: Some((layer("upper")?, layer("work")?)),
    };
    let mount = Mount {
        path: "/run/selftest".into(),
        kind: MountKind::Overlay(overlay),
    };
    run_script(broker, ": > /run/selftest/file", vec![mount])
        .await
        .map(drop)
}

/// Has a sandbox's connections diverted, though it makes none.
pub async fn divert_connections(broker: &Broker) -> Result<()> {
    let settings = broker.settings();
    let mut context = PlanContext::without_data(&settings, settings.profile("base")?)?;
    context.purpose = Purpose::Program;
    Arc::make_mut(&mut context.profile)
        .network
        .allow
        .push(HostRule::Anywhere(443));
    let program = ProgramSpec {
        starts_at_home: true,
        ..ProgramSpec::new(["/bin/sh", "-c", ":"])
    };
    let output = ShortRun::within(TIMEOUT)
        .succeed(&broker.runner, RunSpec::program(context, program))
        .await?;
    let trouble = output.traffic.netfilter_trouble;
    trouble.map_or(Ok(()), |cause| Err(Code::Unavailable.because(cause)))
}
