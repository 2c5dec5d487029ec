//! Holds ports on a sandbox's loopback that lead elsewhere: to a service, or to the host.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use cordon_policy::config::HostRule;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::api::{Denial, DenialKind, JobId};
use crate::net::connections::{Connections, LastWork, reset, splice};
use crate::net::credentials::intercept::{self, Exits};
use crate::net::networks::{Member, Networks};
use crate::net::rules::gate::Gate;
use crate::sandbox::NetnsSockets;

/// Follows the services that one run can reach, and the host's ports that it is allowed later.
pub struct Forwarder {
    member: Arc<Member>,
    connections: Connections,
    rules: watch::Receiver<Vec<HostRule>>,
    services_changed: watch::Receiver<()>,
    /// Each with the tasks that listen for it.
    open: BTreeMap<Forward, JoinSet<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Forward {
    ToHost(SocketAddr),
    ToService(u16),
}

impl Forwarder {
    pub fn new(member: Arc<Member>, connections: Connections) -> Self {
        Self {
            rules: member.gate.rules.subscribe(),
            services_changed: Networks::of_process().watch_services(),
            member,
            connections,
            open: BTreeMap::new(),
        }
    }

    /// For a run that is about to start. A service may have opened a port since it was last looked
    /// at.
    pub async fn catch_up(&mut self) {
        for service in Networks::of_process().services_for(&self.member) {
            Networks::of_process().look_at_service(&service).await;
        }
        self.update().await;
    }

    pub async fn follow(mut self) {
        loop {
            tokio::select! {
                _ = self.rules.changed() => {}
                _ = self.services_changed.changed() => {}
            }
            self.update().await;
        }
    }

    async fn update(&mut self) {
        let planned = &self.member.planned.plan.listeners;
        let on_host: Vec<_> = {
            let rules = self.rules.borrow();
            let addresses = rules.iter().filter_map(HostRule::address);
            addresses
                .filter(|address| address.ip().is_loopback())
                .collect()
        };
        // No service may stand in for the proxy, a relay or the host, not even over IPv6 alone.
        let mut reserved = self.member.service_ports();
        reserved.extend(planned.iter().map(|listener| listener.address.port()));
        reserved.extend(on_host.iter().map(SocketAddr::port));
        let mut services = BTreeMap::new();
        for service in Networks::of_process().services_for(&self.member) {
            for port in service.service_ports().difference(&reserved) {
                services
                    .entry(*port)
                    .or_insert(service.job.as_ref().map(|job| job.id));
            }
        }
        let added = on_host
            .into_iter()
            .filter(|address| planned.iter().all(|listener| listener.address != *address));
        let wanted: Vec<_> = added
            .map(Forward::ToHost)
            .chain(services.keys().copied().map(Forward::ToService))
            .collect();

        let gone: Vec<_> = self
            .open
            .extract_if(.., |forward, _| !wanted.contains(forward))
            .collect();
        for (_, mut listeners) in gone {
            listeners.shutdown().await;
        }
        for forward in wanted {
            // If the run has the port itself, it keeps it.
            if !self.open.contains_key(&forward)
                && let Ok(listeners) = self.listen(forward).await
            {
                self.open.insert(forward, listeners);
                if let Forward::ToService(port) = forward {
                    self.note_held(port, services[&port]);
                }
            }
        }
    }

    async fn listen(&self, forward: Forward) -> io::Result<JoinSet<()>> {
        let Member { gate, sockets, .. } = &*self.member;
        let mut listeners = JoinSet::new();
        match forward {
            Forward::ToHost(address) => {
                let listener = sockets.listen(address).await?;
                listeners.spawn(lead_to_host(
                    listener,
                    address,
                    Arc::clone(gate),
                    self.connections.clone(),
                ));
            }
            Forward::ToService(port) => {
                for listener in sockets
                    .listen_on_both(NetnsSockets::LOCALHOST, port)
                    .await?
                {
                    let member = Arc::clone(&self.member);
                    let serve = move |client, sending| {
                        join_service(client, Arc::clone(&member), port, sending)
                    };
                    listeners.spawn(self.connections.clone().deliver(listener, serve));
                }
            }
        }
        Ok(listeners)
    }

    fn note_held(&self, port: u16, service: Option<JobId>) {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let hint = format!(
            "port {port} is that of the service {}; use that, end it with job_kill, or listen on \
             another port",
            service.map(String::from).unwrap_or_default()
        );
        self.member.gate.traffic.send_if_modified(|traffic| {
            traffic
                .held
                .insert(port, Denial::new(DenialKind::Publish, address, hint));
            // The run has been too early, and was told to start a service.
            traffic.refused.remove(&address.to_string()).is_some()
        });
    }
}

/// Joins each connection to a listed loopback port inside to the same address outside.
pub fn lead_to_host(
    listener: TcpListener,
    address: SocketAddr,
    gate: Arc<Gate>,
    connections: Connections,
) -> impl Future<Output = ()> {
    let hint = format!(
        "{address} leads to the host, since the profile {} allows it; listen on another port, or \
         ask the operator to take it out of `allow`",
        gate.context.profile.name
    );
    gate.traffic.send_if_modified(|traffic| {
        traffic.held.insert(
            address.port(),
            Denial::new(DenialKind::Publish, address, hint),
        );
        false
    });
    let exits = Exits { gate, relay: None };
    connections.deliver(listener, move |client, sending| {
        intercept::or_pass(client, address.into(), exits.clone(), sending)
    })
}

async fn join_service(client: TcpStream, user: Arc<Member>, port: u16, sending: LastWork) {
    // Looked up for each connection, since the service may have been restarted.
    let services = Networks::of_process().services_for(&user);
    let service = services
        .into_iter()
        .find(|service| service.service_ports().contains(&port));
    let server = async { service?.sockets.connect(port).await.ok() };
    match server.await {
        Some(server) => splice(client, server, Some(sending)).await,
        None => reset(client),
    }
}
