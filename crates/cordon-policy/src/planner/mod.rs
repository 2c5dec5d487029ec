//! From a profile and the state of the host to a [`Plan`].
//!
//! All that shapes a sandbox is in its [`PlanContext`]. [`plan`] turns that into a plan, checks it
//! last of all, and hands it out behind an `Arc`, so that nothing can change it afterwards. A server
//! remembers it until something that the planner has read has changed.

mod context;
mod diagnose;
mod environment;
#[cfg(any(test, feature = "testing"))]
pub mod fixture;
mod guards;
mod mounts;
mod planned;
mod projects;
mod remembered;
#[cfg(test)]
mod tests;
mod trust;
mod user_config;

use std::net::Ipv4Addr;
use std::num::NonZeroU16;
use std::sync::Arc;

pub use context::{AGENT_STATE, AgentFolder, PlanContext, Purpose, ViewLayers};
use cordon_sandbox::plan::Plan;
pub use diagnose::denials::DenialDetector;
pub use diagnose::explain::Explanation;
pub use environment::Environment;
pub use guards::flagged::{Flags, environment_files};
pub use guards::later::LaterMatches;
pub use guards::{Guard, Guards, Rule};
use mounts::Tree;
pub use planned::{ConfigCopy, Planned};
pub use remembered::{plan, remembered_plan, remembered_workspace};

use crate::api::{Code, Result};
use crate::config::ExtraSyscall;
use crate::host;

impl Planned {
    fn new(context: &PlanContext) -> Result<Self> {
        let profile = &context.profile;
        if matches!(context.purpose, Purpose::Program | Purpose::Helper) {
            profile.admit_any_program()?;
        }
        let is_hosts = |port: &&NonZeroU16| {
            profile
                .allowed_hosts()
                .any(|rule| rule.address() == Some((Ipv4Addr::LOCALHOST, port.get()).into()))
        };
        if let Some(port) = profile.network.publish.iter().find(is_hosts) {
            let error = format!(
                "the profile {} both publishes port {port} and allows the host's",
                profile.name
            );
            return Err(Code::InvalidArgument
                .because(error)
                .fix("take it out of `allow` or of `publish`"));
        }

        // A page from there could read the operator's sign-in, even while no server runs.
        let settings = &context.settings;
        let is_consoles = |port: &&NonZeroU16| {
            settings
                .config
                .http
                .console_ports()
                .any(|own| own == port.get())
                || host::exists(&settings.account.console_mark(port.get()))
        };
        if let Some(port) = profile.network.publish.iter().find(is_consoles) {
            return Err(Code::NotAllowed
                .because(format_args!(
                    "port {port} is the console's, so no run may publish it"
                ))
                .fix("publish another"));
        }

        let Tree {
            mounts,
            home,
            search_path,
            dotfiles,
            guards,
            git,
            absent_sources,
            notes,
        } = mounts::lay_out(context)?;
        let is_for_program = context.purpose.is_program();
        let plan = Plan {
            mounts,
            listeners: if is_for_program {
                context.listeners()
            } else {
                Vec::new()
            },
            has_network: context.purpose == Purpose::Program,
            is_for_program,
            limits: profile.limits.for_plan(),
            allow_ptrace: profile.syscalls.allow.contains(&ExtraSyscall::Ptrace),
            forbid_setuid: is_for_program && context.account().uid.is_root(),
        };
        Ok(Self {
            plan: Arc::new(plan),
            home,
            search_path,
            dotfiles,
            guards,
            git,
            absent_sources,
            notes,
        })
    }
}
