//! What the operator allows: config, profiles, command rules and levels, which yield a plan.

mod account;
mod agent;
mod catalog;
mod commands;
pub mod compat;
pub mod config;
mod document;
mod environment;
mod explain;
mod flagged;
mod git;
mod guards;
mod hidden_in_git;
mod hindsight;
mod host_watch;
mod hosts;
mod layout;
mod level;
mod machines;
mod paths;
mod planned;
mod planner;
mod profile;
mod remote;
mod roots;
mod secrets;
mod subprocess;
mod tree;
mod words;

pub use account::Account;
pub use agent::{Agent, AgentState, Api, ApiKey, InnerPath, Login, OutputFormat};
pub use catalog::Catalog;
pub use commands::{CommandRule, Commands};
pub use config::Config;
pub use document::{Document, nearest};
pub use environment::{Environment, NEVER_PASSED, VariableName};
pub use explain::Explanation;
pub use flagged::Flags;
pub use git::Index;
pub use guards::{Guard, Guards};
pub use hidden_in_git::TrackedHidden;
pub use hindsight::Hindsight;
pub use host_watch::HostWatch;
pub use hosts::{Host, HostRule, Origin, Target, is_public};
pub use level::AccessLevel;
pub use machines::{LOCAL, Machine, Machines};
pub use paths::{PathSpec, Pattern, Resolved};
pub use planned::{Cache, Planned};
pub use planner::{Planner, Purpose};
pub use profile::{Cpus, Profile, allow_command};
pub use remote::{GIT_ROUTE, Remote};
pub use roots::{Roots, Workspace};
pub use secrets::Secrets;
pub use subprocess::output_within;
pub use words::split_words;

/// Has serde read a type through its `FromStr`, and write it through its `Display`.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::wire::parse_scalar(deserializer)
            }
        }
    };
}
use serde_as_text;
