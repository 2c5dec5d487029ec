//! A sandbox's only ways out and in.
//!
//! Each is a socket that listens inside the sandbox, and that is served from outside it.
//!
//! ```text
//! proxy      HTTP and CONNECT, and its own routes ─┐
//! divert     plain TCP, by name or by address    ──┼─> gate ──> dialer     match, ask, resolve, vet; connect
//! ports      the host's listed loopback ports    ──┘
//!            the ports of services               ────> another sandbox
//! relay      an agent's API                      ────> dialer
//! publish    the host's 127.0.0.1                ────> this sandbox
//! ```
//!
//! On the way to a host that has a credential, `intercept` comes before the gate.

mod connections;
mod credentials;
mod dialer;
mod expect;
mod forward;
mod http2;
mod inbound;
mod networks;
mod outbound;
mod rules;
mod serving;
mod tcp;
mod tls;
mod traffic;

pub use credentials::budget::Budget;
pub use credentials::endpoint::Endpoint;
pub use credentials::relay::Relay;
pub use credentials::subscription::Subscription;
#[cfg(any(test, fuzzing))]
pub use credentials::usage::Usage;
pub use dialer::Dialer;
#[cfg(any(test, fuzzing))]
pub use forward::strip_hop_by_hop;
pub use forward::{Body, Reply, body, plain};
pub use inbound::publish::Port;
pub use networks::{JobIdentity, Networks};
pub use outbound::fetch::fetch_public;
#[cfg(any(test, fuzzing))]
pub use outbound::proxy::target_of;
pub use outbound::proxy::{MCP_ROUTE, McpHandler, PackageHandler};
pub use rules::gate::BeforeRequest;
#[cfg(any(test, fuzzing))]
pub use rules::gate::vet;
#[cfg(any(test, fuzzing))]
pub use rules::names::{Answer, Names};
pub use rules::questions::Verdict;
pub use serving::{Egress, EgressSpec, Uplink, record_of};
pub use tcp::tune;
pub use tls::secure;
pub use traffic::{Tokens, Traffic};
