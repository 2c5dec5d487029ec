//! The MCP server: tools, and the two transports that carry them.

mod bounds;
pub mod bridge;
mod compat;
mod consent;
mod handler;
pub mod http;
mod output;
mod progress;
mod schema;
pub mod stdio;
mod tools;

pub use handler::Server;
pub use tools::Toolbox;
