//! The tools. Each file has one family: the arguments, the level and the body of each, side by
//! side.
//!
//! A new tool is a type that implements [`Tool`], and a line in [`all`].

mod agent;
mod arguments;
mod checkpoints;
mod commands;
mod detach;
mod files;
mod hosts;
mod input;
mod jobs;
mod launch;
mod packages;
mod read;
mod review;
mod schema;
mod search;
mod status;
mod system;
mod target;
mod tool;
pub mod transfer;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use agent::{Prompt, prompt_agent};
pub use arguments::VERBATIM;
pub use arguments::is_word_for_nothing;
pub use checkpoints::{Selection, Viewer, find_checkpoint, restore};
pub use commands::start_folder;
pub use detach::{DETACHED_ARGUMENT, Handover, Report};
pub use hosts::{FOR_EVER, list_hosts};
pub use launch::{AgentPart, add_job};
pub use review::{Landing, apply, diff_page, undo};
pub use status::probe;
pub use target::{Target, Use};
pub use tool::{Effect, Entry, Tool};

use cordon_policy::config::{AccessLevel, Profile, Settings, nearest};
use cordon_policy::planner;
use cordon_policy::planner::{PlanContext, Purpose};

use crate::api::{Code, Result, Run};
use crate::broker::Call;
use crate::system::{PrivilegedAction, has_systemd};

/// What the process of a detached job is to do. Each variant reads what its tool has handed over.
#[derive(serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DetachedWork {
    Exec(commands::Exec),
    Agent(Prompt),
}

impl DetachedWork {
    pub async fn act(self, call: &mut Call) -> Result<Run> {
        match self {
            Self::Exec(exec) => exec.act(call).await,
            Self::Agent(prompt) => prompt_agent(call, prompt).await,
        }
    }
}

/// Each with its name and its default profile.
fn all<'a>(agents: impl Iterator<Item = &'a Profile>) -> Vec<Entry> {
    let agents: Vec<_> = agents.collect();
    let mut job_input = Entry::new::<input::JobInput>("job_input", None);
    job_input
        .spec
        .stands_for
        .extend(agents.iter().map(|profile| profile.tool_name()));
    let mut host_list = Entry::new::<system::List>("host_list", None).listed_if(false);
    host_list.travels = false;
    let mut tools = vec![
        Entry::new::<status::Status>("status", None),
        host_list,
        Entry::new::<commands::Exec>("exec", Some("command")),
        Entry::new::<commands::SystemRun>("system_run", Some("command")),
        Entry::new::<commands::ListAllowed>("list_allowed_commands", None),
        Entry::new::<read::Read>("file_read", Some("files")),
        Entry::new::<search::FileSearch>("file_search", Some("files")),
        Entry::new::<files::List>("file_list", Some("files")),
        Entry::new::<files::Stat>("file_stat", Some("files")),
        Entry::new::<files::Write>("file_write", Some("files")),
        Entry::new::<files::Edit>("file_edit", Some("files")),
        Entry::new::<transfer::Transfer>(transfer::NAME, Some("files")),
        Entry::new::<jobs::Status>("job_status", None),
        Entry::new::<jobs::Wait>("job_wait", None),
        Entry::new::<jobs::Output>("job_output", None),
        Entry::new::<jobs::List>("job_list", None),
        job_input,
        Entry::new::<jobs::Kill>("job_kill", None),
        Entry::new::<system::Processes>("ps", Some("observe")),
        Entry::new::<system::TailLog>("tail_log", Some("observe")),
        Entry::new::<system::UnitStatus>("svc_status", Some("observe")).listed_if(has_systemd()),
        Entry::new::<system::Service>("svc", Some("manage"))
            .listed_if(PrivilegedAction::Service.is_offered()),
        Entry::new::<system::Install>("pkg_install", Some("manage"))
            .listed_if(PrivilegedAction::Package.is_offered()),
        Entry::new::<review::Diff>("job_diff", None),
        Entry::new::<review::Apply>("job_apply", None),
        Entry::new::<review::Undo>("job_undo", None),
        Entry::new::<review::Discard>("job_discard", None),
    ];
    tools.extend(agents.into_iter().map(|profile| {
        let mut entry = Entry::new::<agent::Execute>(&profile.tool_name(), Some(&profile.name));
        entry.preface = format!("{} ", profile.description);
        entry
    }));
    tools
}

/// The tools of one set of settings.
pub struct Toolbox(Vec<Entry>);

impl Toolbox {
    /// Also checks the parts of the config that concern tools.
    pub fn new(settings: &Arc<Settings>) -> Result<Self> {
        let mut toolbox = Self::with_agents(settings.agents().map(|profile| &**profile));
        for entry in &mut toolbox.0 {
            entry.is_listed |= entry.name() == "pkg_install" && packages::are_offered(settings);
        }
        let config = &settings.config;
        for name in config.tools.keys() {
            toolbox
                .check_name(name.get_ref())
                .map_err(|error| config.document.error_at(name.span().start, error))?;
        }
        let mut profiles = BTreeSet::new();
        for Entry { spec, .. } in &toolbox.0 {
            let own = config.tool(&spec.name);
            for name in own.profiles.iter().chain(
                own.profile
                    .iter()
                    .filter(|_| spec.level == AccessLevel::Exec),
            ) {
                let place = config
                    .tools
                    .get_key_value(spec.name.as_str())
                    .map_or(0, |(key, _)| key.span().start);
                settings
                    .profile(name)?
                    .admit_any_program()
                    .map_err(|error| config.document.error_at(place, error))?;
            }
            if own.enabled {
                profiles.extend(
                    own.profile
                        .or(spec.profile.clone())
                        .into_iter()
                        .chain(own.profiles),
                );
            }
        }
        profiles
            .iter()
            .try_for_each(|profile| check_privacy(settings, profile))?;
        for tool in &mut toolbox.0 {
            // Another host may have what this machine lacks.
            tool.is_listed |= settings.machines.has_others();
        }
        Ok(toolbox)
    }

    pub fn with_agents<'a>(agents: impl Iterator<Item = &'a Profile>) -> Self {
        Self(all(agents))
    }

    pub fn into_entries(self) -> Vec<Entry> {
        self.0
    }

    pub fn check_name(&self, name: &str) -> Result<&Entry> {
        self.0
            .iter()
            .find(|tool| tool.spec.name == name)
            .ok_or_else(|| {
                let nearest = nearest(name, self.0.iter().map(|tool| tool.spec.name.as_str()))
                    .unwrap_or_default();
                Code::NotFound.because(format_args!(
                    "unknown tool `{name}`; the nearest is `{nearest}`"
                ))
            })
    }
}

/// Refuses, before any call comes, a root that would put one of cordon's own files in a sandbox.
fn check_privacy(settings: &Arc<Settings>, profile: &str) -> Result<()> {
    let profile = settings.profile(profile)?;
    for root in settings.roots.iter() {
        let context = PlanContext::at_file(
            settings,
            Arc::clone(profile),
            settings.roots.clone(),
            &root.path,
            Purpose::HostTool,
        )?;
        planner::plan(&context)?;
    }
    Ok(())
}
