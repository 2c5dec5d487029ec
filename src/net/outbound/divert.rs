//! Plain TCP: answers a sandbox's look-ups, and has its allowed connections diverted to the gate.
//!
//! A connection that is not diverted is refused by the kernel at once, and `refusals` sees that.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use cordon_policy::config::HostRule;
use cordon_sandbox::{Diversion, Netfilter};
use rustix::net::sockopt;
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::records;
use crate::blocking::unblock;
use crate::net::connections::{Connections, LastWork, reset};
use crate::net::credentials::intercept::{self, Exits};
use crate::net::networks::Member;
use crate::net::rules::names::{Answer, Names};
use crate::sandbox::NetnsSockets;

/// The largest question that plain DNS allows.
const MAX_QUESTION_BYTES: usize = 512;
/// Further ones get no answer, and are asked again.
const MAX_INQUIRIES: usize = 16;

pub struct Diverter {
    member: Arc<Member>,
    names: Arc<Names>,
    connections: Connections,
    rules: watch::Receiver<Vec<HostRule>>,
    /// Gone once it has failed.
    netfilter: Option<Netfilter>,
    diverted: BTreeSet<Diversion>,
    /// How many of the names have had their diversions under the present rules.
    names_done: usize,
    listeners: JoinSet<()>,
}

impl Diverter {
    pub fn new(
        member: Arc<Member>,
        netfilter: Netfilter,
        names: Arc<Names>,
        connections: Connections,
    ) -> Self {
        Self {
            rules: member.gate.rules.subscribe(),
            member,
            names,
            connections,
            netfilter: Some(netfilter),
            diverted: BTreeSet::new(),
            names_done: 0,
            listeners: JoinSet::new(),
        }
    }

    pub async fn serve(mut self, resolver: std::net::UdpSocket) {
        let Ok(resolver) = resolver
            .set_nonblocking(true)
            .and_then(|()| UdpSocket::from_std(resolver))
        else {
            return;
        };
        let mut question = [0; MAX_QUESTION_BYTES];
        let mut inquiries = JoinSet::new();
        loop {
            tokio::select! {
                _ = self.rules.changed() => {
                    self.names_done = 0;
                    self.update().await;
                }
                Ok((length, asker)) = resolver.recv_from(&mut question) => {
                    let answer = self.names.answer(&question[..length], &self.rules.borrow());
                    // First, since the connection follows the answer at once.
                    self.update().await;
                    match answer {
                        Some(Answer::Known(answer)) => drop(resolver.send_to(&answer, asker).await),
                        Some(Answer::Wanted(inquiry)) if inquiries.len() < MAX_INQUIRIES => {
                            inquiries.spawn(async move { (records::look_up(inquiry).await, asker) });
                        }
                        _ => {}
                    }
                }
                Some(done) = inquiries.join_next() => {
                    if let Ok((Some(answer), asker)) = done {
                        let _ = resolver.send_to(&answer, asker).await;
                    }
                }
            }
        }
    }

    /// Diverts all that the rules may allow. A run that needs none of this never touches netfilter.
    pub async fn update(&mut self) {
        let names = self.names.after(self.names_done);
        self.names_done += names.len();
        let mut wanted = BTreeSet::new();
        if self.member.gate.asks() {
            wanted.insert(Diversion {
                address: None,
                port: None,
            });
        }
        for rule in self
            .rules
            .borrow()
            .iter()
            .filter(|_| !self.member.gate.asks())
        {
            let to = |address| Diversion {
                address,
                port: Some(rule.port()),
            };
            match (rule, rule.address()) {
                (HostRule::Anywhere(_), _) => wanted.extend([to(None)]),
                // A loopback address has a listener of its own.
                (_, Some(listed)) => {
                    wanted.extend((!listed.ip().is_loopback()).then(|| to(Some(listed.ip()))))
                }
                _ => {
                    let named = names.iter().filter(|(name, _)| rule.covers(name));
                    wanted.extend(named.map(|(_, address)| to(Some(IpAddr::V4(*address)))));
                }
            }
        }
        let added: Vec<_> = wanted.difference(&self.diverted).copied().collect();
        // Any name needs the rule that keeps the run's own servers from answering for it.
        if added.is_empty() && names.is_empty() {
            return;
        }
        self.diverted.extend(&added);
        if let Err(error) = self.divert(added).await {
            let traffic = &self.member.gate.traffic;
            traffic.send_modify(|traffic| traffic.netfilter_trouble = Some(error.to_string()));
        }
    }

    async fn divert(&mut self, added: Vec<Diversion>) -> io::Result<()> {
        let Some(mut netfilter) = self.netfilter.take() else {
            return Ok(());
        };
        if self.listeners.is_empty() && !added.is_empty() {
            for listener in self
                .member
                .sockets
                .listen_on_both(NetnsSockets::ANY, Netfilter::PORT)
                .await?
            {
                let exits = self.member.exits();
                let names = Arc::clone(&self.names);
                let serve = move |client, sending| {
                    carry(client, Arc::clone(&names), exits.clone(), sending)
                };
                self.listeners
                    .spawn(self.connections.clone().deliver(listener, serve));
            }
        }
        self.netfilter = Some(unblock(move || netfilter.divert(&added).map(|()| netfilter)).await?);
        Ok(())
    }
}

async fn carry(client: TcpStream, names: Arc<Names>, exits: Exits, sending: LastWork) {
    match meant_for(&client) {
        Ok(address) if !address.ip().is_loopback() => {
            intercept::or_pass(client, names.target_of(address), exits, sending).await
        }
        // The run has come to the port by itself.
        _ => reset(client),
    }
}

/// Where a connection went before it was diverted.
fn meant_for(client: &TcpStream) -> io::Result<SocketAddr> {
    Ok(match client.local_addr()? {
        SocketAddr::V4(_) => sockopt::ip_original_dst(client)?.into(),
        SocketAddr::V6(_) => sockopt::ipv6_original_dst(client)?.into(),
    })
}
