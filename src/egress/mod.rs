//! A sandbox's only ways out, and its published ports.
//!
//! The ways are the proxy, which also relays git, listed loopback ports, and the relay to an
//! agent's API. Each is a socket that listens inside the sandbox and is served from outside it.

mod forward;
mod gate;
mod git;
mod health;
mod proxy;
mod publish;
mod relay;
mod tcp;
mod upstream;

use std::collections::HashMap;
use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

#[cfg(any(test, fuzzing))]
pub use forward::strip_hop_by_hop;
use gate::Gate;
pub use gate::Traffic;
#[cfg(any(test, fuzzing))]
pub use gate::vet;
pub use git::Remotes;
pub use health::Health;
#[cfg(any(test, fuzzing))]
pub use proxy::target_of;
pub use publish::Port;
pub use relay::Relay;
pub use tcp::tune;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
pub use upstream::{secure, system_authorities};

use crate::config::{Host, HostRule, Profile, Target};
use crate::plan::{Listener, ListenerRole};
use crate::sandbox::Loopback;

/// For each listening socket. More wait in its backlog, so one sandbox can't use up the broker's
/// descriptors.
const MAX_CONNECTIONS: usize = 256;

/// How an agent reaches its model.
pub enum Uplink {
    Relay(Box<Relay>),
    /// Through the proxy to these hosts, with credentials that it holds itself.
    Direct(Vec<HostRule>),
}

/// Serves one sandbox. Dropping it closes every connection.
pub struct Egress {
    gate: Arc<Gate>,
    services: JoinSet<()>,
}

impl Egress {
    pub fn start(
        Loopback { listeners, sockets }: Loopback,
        profile: &Profile,
        takes_flags: bool,
        api: Option<Uplink>,
        remotes: Remotes,
        ports: Vec<Port>,
    ) -> io::Result<Self> {
        let (mut relay, api_hosts) = match api {
            Some(Uplink::Relay(relay)) => (Some(*relay), Vec::new()),
            Some(Uplink::Direct(hosts)) => (None, hosts),
            None => (None, Vec::new()),
        };
        let gate = Arc::new(Gate::new(profile, takes_flags, api_hosts));
        let remotes = Arc::new(remotes);
        let adopt = |listener: std::net::TcpListener| {
            listener
                .set_nonblocking(true)
                .and_then(|()| TcpListener::from_std(listener))
        };
        let mut services = JoinSet::new();
        let mut taken = HashMap::new();
        for (Listener { role, address }, listener) in listeners {
            let gate = Arc::clone(&gate);
            match role {
                ListenerRole::Proxy => {
                    let remotes = Arc::clone(&remotes);
                    let serve =
                        move |inside| proxy::serve(inside, Arc::clone(&gate), Arc::clone(&remotes));
                    services.spawn(accept(adopt(listener)?, serve));
                }
                ListenerRole::ApiRelay => {
                    let Some(relay) = relay.take().map(Arc::new) else {
                        continue;
                    };
                    let serve = move |inside| Arc::clone(&relay).serve(inside, Arc::clone(&gate));
                    services.spawn(accept(adopt(listener)?, serve));
                }
                ListenerRole::HostLoopback => {
                    let serve = move |inside| mirror(inside, address, Arc::clone(&gate));
                    services.spawn(accept(adopt(listener)?, serve));
                }
                ListenerRole::TakenPort => drop(taken.insert(address, adopt(listener)?)),
            }
        }
        if let Some(sockets) = sockets.map(Arc::new) {
            for port in ports {
                port.obstacle()
                    .into_iter()
                    .for_each(|denial| gate.note_refusal(denial));
                let inside = taken.remove(&port.address);
                services.spawn(port.serve(inside, Arc::clone(&sockets), Arc::clone(&gate)));
            }
        }
        Ok(Self { gate, services })
    }

    /// Returns when the published ports are free again.
    pub async fn stop(mut self) -> Traffic {
        let traffic = self.traffic();
        if !traffic.published.is_empty() {
            self.services.shutdown().await;
        }
        traffic
    }

    pub fn api_health(&self) -> &Health {
        &self.gate.health
    }

    pub fn traffic(&self) -> Traffic {
        self.gate.traffic.borrow().clone()
    }

    /// Changes when a host is reached or refused for the first time.
    pub fn watch_traffic(&self) -> watch::Receiver<Traffic> {
        let mut changes = self.gate.traffic.subscribe();
        if *changes.borrow() != Traffic::default() {
            changes.mark_changed();
        }
        changes
    }
}

async fn accept<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    serve: impl Fn(TcpStream) -> F,
) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((inside, _)) => {
                    let _ = inside.set_nodelay(true);
                    connections.spawn(serve(inside));
                }
                // Most likely out of descriptors, which takes a while to pass.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            },
            Some(_) = connections.join_next() => {}
        }
    }
}

/// Joins a connection to a listed loopback port inside to the same address outside.
async fn mirror(mut inside: TcpStream, address: SocketAddr, gate: Arc<Gate>) {
    let target = Target {
        host: Host::Address(address.ip()),
        port: address.port(),
    };
    if let Ok(mut outside) = gate.dial(&target).await {
        forward::splice(&mut inside, &mut outside).await;
    }
}
