//! `pkg_install` with `cwd`: system packages for one project.

use std::sync::Arc;
use std::time::Instant;

use cordon_policy::config::Settings;
use cordon_policy::planner::PlanContext;

use super::launch;
use crate::api::{Code, Result, Run};
use crate::broker::Call;
use crate::packages::{Change, Installer, PackageName};

/// Whether any project could get some.
pub fn are_offered(settings: &Settings) -> bool {
    let mut projects = settings.projects.iter();
    settings
        .profile(&deciding_profile(settings))
        .is_ok_and(|it| it.adds_packages())
        || projects.any(|it| it.rules.adds_packages())
}

/// That of `exec`, whose runs they are for.
fn deciding_profile(settings: &Settings) -> String {
    let named = settings.config.tool("exec").profile;
    named.map_or("command".into(), |name| name.trim().to_owned())
}

pub async fn add(call: &mut Call, cwd: &str, names: &[String]) -> Result<Run> {
    let (settings, roots) = (Arc::clone(&call.settings), call.roots()?);
    if names.is_empty() {
        return Err(Code::InvalidArgument.because("`packages` is empty"));
    }
    let parsed = names.iter().map(|name| PackageName::parse(name));
    let parsed = parsed.collect::<Result<_>>()?;
    let cwd = launch::absolute(&settings, &roots, cwd)?;
    let profile = Arc::clone(settings.profile(&deciding_profile(&settings))?);
    let context = PlanContext::in_folder(&settings, profile, roots, &cwd)?;
    let project = context.workspace.main_folder().to_owned();
    if !context.adds_packages() {
        let error = format!("clients may not add packages to {}", project.display());
        return Err(Code::NotAllowed.because(error).fix(format_args!(
            "the operator can run `cordon pkg add` there, or set `packages = true` in the profile {}",
            context.profile.name
        )));
    }
    call.confirm(|| format!("Folder: {project:?}\nPackages: {}", names.join(" ")))
        .await?;
    let began = Instant::now();
    let runner = Arc::clone(&call.broker.runner);
    let installer = Installer {
        runner,
        settings,
        project,
    };
    let installed = call
        .unless_cancelled(installer.apply(Change::Add(parsed)))
        .await??;
    Ok(Run {
        stdout: installed.listing(),
        duration_ms: began.elapsed().as_millis() as u64,
        ..installed.run
    })
}
