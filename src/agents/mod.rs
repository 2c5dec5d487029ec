//! What running a coding agent takes: finding it, its private state, its credentials, and reading
//! what it says.

mod conversation;
mod credential;
mod dialogue;
mod import;
mod install;
mod invocation;
mod login;
mod own_servers;
mod servers;
mod settings_file;
mod slash_commands;
mod state;
mod status;
mod transcript;

pub use conversation::{Conversation, Resumption};
pub use credential::Credential;
pub use dialogue::Dialogue;
pub use install::Install;
pub use invocation::{Invocation, Mode, Request};
pub use login::{LoginFile, find_token};
pub use own_servers::OwnServer;
pub use servers::{Server, ServerPlace};
pub use status::{AgentChecker, AgentStatus, is_offered};
pub use transcript::Transcript;
