//! The stub resolver. It asks nobody, so a look-up carries nothing out.
//!
//! Each name gets an address that stands for it in one sandbox. The address of a connection then
//! tells which name was meant, and only then is the port known that the rules need.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use cordon_policy::config::{Host, HostRule, Target};
use cordon_sandbox::plan::OWN_ADDRESS;
use parking_lot::Mutex;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};

const MAX_NAMES: usize = 8192;
/// An address stands for its name for as long as the run lasts.
const TTL_SECONDS: u32 = 3600;

/// In the order of their addresses.
#[derive(Default)]
pub struct Names(Mutex<Vec<Entry>>);

struct Entry {
    host: Host,
    /// Whether a connection to it has been seen.
    is_used: bool,
}

impl Names {
    /// The answer to a DNS message, unless that is no question.
    pub fn answer(&self, message: &[u8], rules: &[HostRule]) -> Option<Vec<u8>> {
        let query = Packet::parse(message).ok()?;
        if query.has_flags(PacketFlag::RESPONSE) || query.opcode() != OPCODE::StandardQuery {
            return None;
        }
        let [question] = <[Question<'_>; 1]>::try_from(query.questions.clone()).ok()?;
        let mut reply = Packet::new_reply(query.id());
        // Without these, glibc and Go take an empty answer for a server's failure.
        reply.set_flags(
            PacketFlag::AUTHORITATIVE_ANSWER
                | PacketFlag::RECURSION_DESIRED
                | PacketFlag::RECURSION_AVAILABLE,
        );
        match name_in(&question).and_then(|name| self.address_of(name, rules)) {
            Some(address) if question.qtype == QTYPE::TYPE(TYPE::A) => {
                let record = RData::A(address.into());
                reply.answers.push(ResourceRecord::new(
                    question.qname.clone(),
                    CLASS::IN,
                    TTL_SECONDS,
                    record,
                ));
            }
            // The name has no other record. Outside, it may still lead to an IPv6 address.
            Some(_) => {}
            None => *reply.rcode_mut() = RCODE::NameError,
        }
        reply.questions.push(question);
        reply.build_bytes_vec_compressed().ok()
    }

    fn address_of(&self, host: Host, rules: &[HostRule]) -> Option<Ipv4Addr> {
        let is_listed = || rules.iter().any(|rule| rule.names(&host));
        match &host {
            Host::Address(address) => {
                return (*address == Ipv4Addr::LOCALHOST).then_some(Ipv4Addr::LOCALHOST);
            }
            Host::Name(name) if is_this_machine(name) && !is_listed() => {
                return Some(Ipv4Addr::LOCALHOST);
            }
            Host::Name(_) if host.is_beneath("arpa") && !is_listed() => return None,
            Host::Name(_) => {}
        }
        let mut entries = self.0.lock();
        let known = entries.iter().position(|entry| entry.host == host);
        if known.is_none() && entries.len() < MAX_NAMES {
            entries.push(Entry {
                host,
                is_used: false,
            });
            return Some(address_at(entries.len() - 1));
        }
        known.map(address_at)
    }

    /// What a connection to `address` was meant for.
    pub fn target_of(&self, address: SocketAddr) -> Target {
        let position = match address.ip().to_canonical() {
            IpAddr::V4(address) => address.to_bits().checked_sub(address_at(0).to_bits()),
            IpAddr::V6(_) => None,
        };
        let mut entries = self.0.lock();
        let Some(entry) = position.and_then(|position| entries.get_mut(position as usize)) else {
            return address.into();
        };
        entry.is_used = true;
        Target {
            host: entry.host.clone(),
            port: address.port(),
        }
    }

    /// Each name with its address, but for the first `known`.
    pub fn after(&self, known: usize) -> Vec<(Host, Ipv4Addr)> {
        let entries = self.0.lock();
        let each = entries.iter().enumerate().skip(known);
        each.map(|(position, entry)| (entry.host.clone(), address_at(position)))
            .collect()
    }

    /// The names that were looked up, and never connected to.
    pub fn unused(&self) -> Vec<Host> {
        let entries = self.0.lock();
        entries
            .iter()
            .filter(|entry| !entry.is_used)
            .map(|entry| entry.host.clone())
            .collect()
    }
}

fn address_at(position: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(OWN_ADDRESS.to_bits() + 1 + position as u32)
}

/// In DNS a label can hold any byte, even a dot.
fn name_in(question: &Question<'_>) -> Option<Host> {
    let labels = question.qname.as_bytes().map(|label| {
        str::from_utf8(label)
            .ok()
            .filter(|label| !label.contains('.'))
    });
    labels.collect::<Option<Vec<_>>>()?.join(".").parse().ok()
}

/// Programs look up the machine's own name to find an address to listen on.
pub fn is_this_machine(name: &str) -> bool {
    name.ends_with(".localhost")
        || rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .eq_ignore_ascii_case(name)
}
