//! A sandbox's only ways out and in.
//!
//! Each is a socket that listens inside the sandbox, and that is served from outside it.
//!
//! ```text
//! proxy      HTTP and CONNECT, and git's remotes ──┐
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
mod divert;
mod fetch;
mod forward;
mod gate;
mod git;
mod health;
mod intercept;
mod mask;
mod names;
mod networks;
mod ports;
mod providers;
mod proxy;
mod publish;
mod questions;
mod refusals;
mod relay;
mod serving;
mod subscription;
mod tcp;
mod traffic;
mod upstream;

pub use dialer::Dialer;
pub use fetch::fetch_public;
#[cfg(any(test, fuzzing))]
pub use forward::strip_hop_by_hop;
#[cfg(any(test, fuzzing))]
pub use gate::vet;
#[cfg(any(test, fuzzing))]
pub use names::Names;
pub use networks::{JobIdentity, Networks};
#[cfg(any(test, fuzzing))]
pub use proxy::target_of;
pub use publish::Port;
pub use questions::Verdict;
pub use relay::Relay;
pub use serving::{Egress, EgressSpec, Uplink};
pub use subscription::Subscription;
pub use tcp::tune;
pub use traffic::Traffic;
