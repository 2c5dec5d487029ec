//! MCP, as one face of the tools: the handler, the stdio transport, the drop-ins, and the bridge to
//! a remote server.

pub mod bridge;
mod compat;
mod consent;
pub mod envelope;
mod handler;
mod offer;
pub mod outline;
mod output;
mod progress;
pub mod stdio;

pub use handler::{Exchange, Server};
pub use offer::ToolList;
pub use progress::{HEARTBEAT, QUICK_CALL};
