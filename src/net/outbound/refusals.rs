//! Turns the connections that the kernel refuses in a sandbox into denials.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::config::Target;
use cordon_sandbox::plan::OWN_ADDRESS;
use tokio::time::{Instant, sleep_until};

use crate::api::{Denial, DenialKind};
use crate::net::connections::LastWork;
use crate::net::networks::{Member, Networks};
use crate::net::rules::names::Names;
use crate::sandbox::Resets;

/// A run that waits for its own server is refused many times a second.
const NEIGHBOUR_INTERVAL: Duration = Duration::from_millis(200);
/// Each takes a look at the kernel's tables.
const MAX_NEIGHBOURS: usize = 32;

pub struct Refusals {
    member: Arc<Member>,
    names: Arc<Names>,
    /// The refused ports of the run's own loopback, for which no neighbour has been looked at yet.
    own_ports: BTreeSet<u16>,
}

impl Refusals {
    pub fn new(member: Arc<Member>, names: Arc<Names>) -> Self {
        Self {
            member,
            names,
            own_ports: BTreeSet::new(),
        }
    }

    pub async fn watch(mut self, resets: Resets, work: LastWork) {
        let mut next_look = Instant::now();
        while !work.run_ended.is_cancelled() {
            tokio::select! {
                () = work.run_ended.cancelled() => {}
                Ok(()) = resets.wait() => resets.take().into_iter().for_each(|address| self.note(address)),
                () = sleep_until(next_look), if !self.own_ports.is_empty() => {
                    self.look_at_neighbours().await;
                    next_look = Instant::now() + NEIGHBOUR_INTERVAL;
                }
            }
        }
        resets
            .take()
            .into_iter()
            .for_each(|address| self.note(address));
        self.look_at_neighbours().await;
        self.note_unused_names();
    }

    fn note(&mut self, address: SocketAddr) {
        if address.ip().is_loopback() || address.ip() == OWN_ADDRESS {
            self.own_ports.insert(address.port());
            return;
        }
        let gate = &self.member.gate;
        let target = self.names.target_of(address);
        let trouble = gate.traffic.borrow().netfilter_trouble.clone();
        match trouble {
            Some(cause) if gate.lists(&target) || gate.asks() => {
                let hint = format!(
                    "only a program that honours HTTPS_PROXY can reach {target}, since the \
                     kernel's nftables can't be used ({cause}); the operator can run `cordon \
                     doctor`"
                );
                gate.note_refusal(Denial::new(DenialKind::Network, target, hint));
            }
            _ if !gate.lists(&target) => gate.note_refusal(gate.denial(&target, None)),
            // It was allowed a moment too late.
            _ => {}
        }
    }

    /// A client may have started a server in one call, and expect it in the next.
    async fn look_at_neighbours(&mut self) {
        let mut ports = std::mem::take(&mut self.own_ports);
        if ports.is_empty() {
            return;
        }
        let mut neighbours = Networks::of_process().neighbours(&self.member);
        // A service that is within reach has only been slow to open its port.
        neighbours.sort_by_key(|other| !self.member.can_reach(other));
        for other in neighbours.iter().take(MAX_NEIGHBOURS) {
            for port in other.listening().await {
                if ports.remove(&port) && !self.member.can_reach(other) {
                    self.member
                        .gate
                        .note_refusal(self.about_neighbour(other, port));
                }
            }
        }
    }

    fn about_neighbour(&self, other: &Member, port: u16) -> Denial {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let job = other
            .job
            .as_ref()
            .map(|job| job.id.to_string())
            .unwrap_or_default();
        let why = match (other.is_service(), other.view(), self.member.view()) {
            (false, ..) => format!(
                "{job} listens on that port, but in a sandbox of its own. To reach it from later \
                 calls, start it with exec and `service: true`"
            ),
            (true, Some(_), _) => format!(
                "the service {job} has that port on its view; pass `resume: \"{job}\"` to reach it"
            ),
            (true, None, Some(_)) => format!(
                "a review run can't reach the service {job}. Start another on this view, with \
                 `service: true` and `resume`"
            ),
            (true, None, None) if other.workspace() == self.member.workspace() => format!(
                "the service {job} has that port only for runs that can write its workspace, which those of the profile {} can't",
                self.member.context.profile.name
            ),
            (true, None, None) => format!(
                "the service {job} has that port only for runs that can write {}; start both in \
                 one workspace",
                other.workspace().display()
            ),
        };
        Denial::new(
            DenialKind::Network,
            address,
            format_args!("nothing listens on {address} in this run: {why}"),
        )
    }

    /// A program may only look a name up, or try it over UDP.
    fn note_unused_names(&self) {
        let gate = &self.member.gate;
        for host in self.names.unused() {
            let is_allowed = gate.rules.borrow().iter().any(|rule| rule.covers(&host));
            // A client of the proxy may have looked it up as well.
            let is_reported =
                |target: &String| Target::parse(target, 0).is_ok_and(|target| target.host == host);
            if !is_allowed && !gate.traffic.borrow().refused.keys().any(is_reported) {
                gate.note_refusal(gate.deny(host, "was looked up, but is not on the allow-list"));
            }
        }
    }
}
