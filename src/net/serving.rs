//! Serves the network of one sandbox, from before its command starts until it has ended.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use cordon_policy::config::HostRule;
use cordon_policy::planner::{PlanContext, Planned};
use cordon_sandbox::Interior;
use cordon_sandbox::plan::{Listener, ListenerRole};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::connections::{Connections, adopt};
use super::credentials::git::Remotes;
use super::credentials::intercept::Exits;
use super::credentials::relay::Relay;
use super::credentials::signatures::Signatures;
use super::inbound::ports;
use super::inbound::ports::Forwarder;
use super::inbound::publish::Port;
use super::networks::{JobIdentity, Member, Membership, Networks};
use super::outbound::divert::Diverter;
use super::outbound::proxy::{self, McpHandler, PackageHandler, Routes};
use super::outbound::refusals::Refusals;
use super::rules::gate::{BeforeRequest, Gate};
use super::rules::health::Health;
use super::rules::names::Names;
use super::traffic::Traffic;
use crate::api::AuditDetail;
use crate::sandbox::{Loopback, Network};
use crate::store::{NewAudit, OPERATOR};

/// How an agent reaches its model.
#[derive(Clone)]
pub enum Uplink {
    Relay(Arc<Relay>),
    /// Through the proxy to these hosts, with credentials that it holds itself.
    Direct(Vec<HostRule>),
}

/// All that a run's network depends on, but for its sandbox.
pub struct EgressSpec {
    pub context: Arc<PlanContext>,
    pub planned: Arc<Planned>,
    pub job: Option<JobIdentity>,
    pub uplink: Option<Uplink>,
    pub before_request: Vec<BeforeRequest>,
    pub mcp: Option<McpHandler>,
    pub packages: Option<PackageHandler>,
    pub published: Vec<Port>,
}

impl EgressSpec {
    fn routes(&self, interior: Weak<Interior>) -> Routes {
        let (record, detail) = record_of(self.job.as_ref(), &self.context, "sign");
        Routes {
            remotes: Remotes::new(&self.context),
            signatures: Signatures::new(record, detail).into(),
            mcp: self.mcp.clone(),
            packages: self.packages.clone(),
            interior,
        }
    }
}

/// The start of an audit record for what a run asks of the broker. One that is no job is the operator's.
pub fn record_of(
    job: Option<&JobIdentity>,
    context: &PlanContext,
    tool: &str,
) -> (NewAudit, AuditDetail) {
    let record = NewAudit {
        owner: job.map_or(OPERATOR.into(), |it| it.owner.clone()),
        client: job.map_or(OPERATOR.into(), |it| it.client.clone()),
        tool: tool.into(),
        arguments: ().into(),
    };
    let detail = AuditDetail {
        profile: Some(context.profile.name.clone()),
        job_id: job.map(|it| it.id),
        ..AuditDetail::default()
    };
    (record, detail)
}

/// Dropping it closes every connection.
pub struct Egress {
    gate: Arc<Gate>,
    relay: Option<Arc<Relay>>,
    connections: Connections,
    tasks: JoinSet<()>,
    membership: Option<Membership>,
}

impl Egress {
    /// When it returns, all that the run may reach can be reached.
    pub async fn start(spec: &EgressSpec, loopback: Loopback) -> io::Result<Self> {
        let networks = Networks::of_process();
        let (relay, api_hosts) = match spec.uplink.clone() {
            Some(Uplink::Relay(relay)) => {
                let name = relay.name.clone().map(HostRule::Exactly);
                (Some(relay), Vec::from_iter(name))
            }
            Some(Uplink::Direct(hosts)) => (None, hosts),
            None => (None, Vec::new()),
        };
        // A question about a run that is no job can be answered only on its terminal.
        let can_ask = spec.job.is_some() || networks.has_terminal();
        let mut gate = Gate::new(&spec.context, api_hosts, can_ask.then(|| networks.asked()));
        gate.before_request = spec.before_request.clone();
        let mut this = Self {
            gate: Arc::new(gate),
            relay: relay.clone(),
            connections: Connections::new(),
            tasks: JoinSet::new(),
            membership: None,
        };

        let mut taken = HashMap::new();
        for (Listener { role, address }, listener) in loopback.listeners {
            if let Some(network) = &loopback.network {
                network.sockets.note_own(address, &listener)?;
            }
            let gate = Arc::clone(&this.gate);
            let connections = this.connections.clone();
            match (role, relay.clone()) {
                (ListenerRole::Proxy, relay) => {
                    let exits = Exits { gate, relay };
                    let routes = Arc::new(spec.routes(loopback.interior.clone()));
                    let serve =
                        move |inside| proxy::serve(inside, exits.clone(), Arc::clone(&routes));

                    this.tasks
                        .spawn(connections.accept(adopt(listener)?, serve));
                }
                (ListenerRole::ApiRelay, Some(relay)) => {
                    let serve = move |inside| {
                        let relay = Arc::clone(&relay);
                        let gate = Arc::clone(&gate);
                        async move { relay.serve(inside, &gate).await }
                    };
                    this.tasks
                        .spawn(connections.accept(adopt(listener)?, serve));
                }
                (ListenerRole::ApiRelay, None) => {}
                (ListenerRole::HostLoopback, _) => {
                    this.tasks.spawn(ports::lead_to_host(
                        adopt(listener)?,
                        address,
                        gate,
                        connections,
                    ));
                }
                (ListenerRole::TakenPort, _) => drop(taken.insert(address, adopt(listener)?)),
            }
        }
        if let Some(network) = loopback.network {
            this.serve_network(spec, network, taken).await;
        }
        Ok(this)
    }

    /// `taken` holds the published ports that are in use on the host.
    async fn serve_network(
        &mut self,
        spec: &EgressSpec,
        network: Network,
        mut taken: HashMap<SocketAddr, TcpListener>,
    ) {
        let networks = Networks::of_process();
        let member = Arc::new(Member {
            gate: Arc::clone(&self.gate),
            relay: self.relay.clone(),
            sockets: network.sockets,
            job: spec.job.clone(),
            context: Arc::clone(&spec.context),
            planned: Arc::clone(&spec.planned),
        });
        self.membership = Some(networks.join(Arc::clone(&member)));
        let connections = || self.connections.clone();

        let names = Arc::new(Names::default());
        let mut diverter = Diverter::new(
            Arc::clone(&member),
            network.netfilter,
            Arc::clone(&names),
            connections(),
        );
        diverter.update().await;
        let mut forwarder = Forwarder::new(Arc::clone(&member), connections());
        forwarder.catch_up().await;

        let refusals = Refusals::new(Arc::clone(&member), names);
        self.tasks
            .spawn(refusals.watch(network.resets, connections().last_work()));
        self.tasks.spawn(diverter.serve(network.resolver));
        self.tasks.spawn(forwarder.follow());
        for port in &spec.published {
            let inside = taken.remove(&port.address);
            if inside.is_some() {
                self.gate.traffic.send_modify(|traffic| {
                    drop(traffic.held.insert(port.address.port(), port.in_use()))
                });
            }
            self.tasks.spawn(
                port.clone()
                    .serve(inside, Arc::clone(&member), connections()),
            );
        }
        if member.is_service() {
            self.tasks.spawn(networks.follow_service(member));
        }
        if self.gate.asks() {
            self.tasks.spawn(Arc::clone(&self.gate).expire_questions());
        }
    }

    /// Call it when no process of the run is left. What they have sent is still delivered. Returns
    /// when the published ports are free again.
    pub async fn stop(mut self) -> Traffic {
        self.membership = None;
        self.gate.drop_questions();
        self.connections.finish().await;
        if let Some(relay) = &self.relay {
            relay.settle().await;
        }
        let mut traffic = self.traffic();
        traffic.listening.clear();
        if !traffic.published.is_empty() {
            self.tasks.shutdown().await;
        }
        traffic
    }

    pub fn api_health(&self) -> &Health {
        &self.gate.health
    }

    pub fn traffic(&self) -> Traffic {
        self.gate.traffic.borrow().clone()
    }

    /// Changes whenever the run's result would.
    pub fn watch_traffic(&self) -> watch::Receiver<Traffic> {
        let mut changes = self.gate.traffic.subscribe();
        if *changes.borrow() != Traffic::default() {
            changes.mark_changed();
        }
        changes
    }
}

impl Drop for Egress {
    fn drop(&mut self) {
        self.connections.close();
    }
}
