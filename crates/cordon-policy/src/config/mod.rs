//! From the operator's files to typed settings: the config, profiles, hosts, secrets and roots.
//!
//! [`Settings::load`] is the one way in. Nothing here knows what a sandbox is made of: that is the
//! planner's job.

mod account;
mod agent;
mod allow_scope;
mod catalog;
mod certificates;
mod commands;
pub mod compat;
mod credential;
mod document;
pub mod file;
mod hosts;
mod level;
mod machines;
mod mcp_server;
mod origins;
mod patterns;
mod profile;
mod project_folder;
mod projects;
mod remote;
mod roots;
mod secrets;
mod settings;
mod subprocess;
mod upstream_proxy;
mod url_path;
mod user_setup;
mod variable;
mod words;

pub use account::{Account, own_search_path};
pub use agent::{
    Agent, AgentState, Api, ApiKey, InnerPath, Login, McpSettings, OutputFormat, Provider,
    SessionPattern, Steering,
};
pub use allow_scope::AllowScope;
pub use catalog::Catalog;
pub use certificates::{
    certificate_expiry, certificate_names, read_certificates, unusable_for_tls,
};
pub use commands::CommandRule;
pub use commands::Commands;
pub use credential::{Credential, Header, TOKEN_USER, placeholder};
pub use document::{Document, nearest};
pub use file::Config;
pub use hosts::{BEFORE_NAMES, Host, HostRule, Origin, Target, is_public};
pub use level::AccessLevel;
pub use machines::{LOCAL, Machine, Machines};
pub use mcp_server::{McpServer, McpTransport};
pub use origins::Origins;
pub use patterns::{Anchor, PathSpec, Pattern};
pub use profile::{Cpus, ExtraSyscall, Profile};
pub use project_folder::ProjectFolder;
pub use projects::{Project, Projects, Standing};
pub use remote::{GIT_ROUTE, Remote};
pub use roots::{Roots, Workspace, is_reserved};
pub use secrets::Secrets;
pub use settings::{Overrides, Scope, Settings};
pub use subprocess::{answer_within, output_within};
pub use upstream_proxy::{Proxy, UpstreamNetwork};
pub use url_path::PathPattern;
pub use url_path::PlainPath;
pub use user_setup::{Location, Names, SettingsFile, SettingsFormat, UserPath};
pub use variable::{NEVER_PASSED, VariableName};
pub use words::split_words;
