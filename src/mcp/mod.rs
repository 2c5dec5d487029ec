//! The MCP server: tools, and the two transports that carry them.

pub mod bridge;
mod compat;
mod consent;
mod handler;
pub mod http;
mod progress;
mod schema;
pub mod stdio;
mod tools;

pub use handler::Server;
pub use tools::Toolbox;

/// The most that one JSON-RPC message may be.
const MAX_MESSAGE_BYTES: usize = 16 << 20;
