//! The stub resolver. The look-up of a name that is not allowed carries nothing out.
//!
//! Each name gets an address that stands for it in one sandbox. The address of a connection then
//! tells which name was meant, and only then is the port known that the rules need.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use cordon_policy::config::{BEFORE_NAMES, Host, HostRule, Target};
use parking_lot::Mutex;
use simple_dns::rdata::RData;
use simple_dns::{
    CLASS, Name, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE,
};

const MAX_NAMES: usize = 8191;
/// By RFC 6335.
const MAX_SERVICE_BYTES: usize = 15;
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

pub enum Answer {
    Known(Vec<u8>),
    Wanted(Inquiry),
}

/// A question for records that can't be made up, about a name that is allowed.
pub struct Inquiry {
    /// In lower case, which is all of the question that may leave.
    pub name: String,
    pub kind: TYPE,
    id: u16,
    question: Question<'static>,
}

impl Inquiry {
    /// The answer, from what a resolver outside has said.
    pub fn answer(self, outside: Option<Packet<'_>>) -> Option<Vec<u8>> {
        let code = outside.as_ref().map_or(RCODE::ServerFailure, Packet::rcode);
        let records = outside.into_iter().flat_map(|packet| packet.answers);
        // Without the aliases and addresses that came with them. A run could not use those.
        let wanted = records.filter(|record| record.rdata.type_code() == self.kind);
        reply(
            self.id,
            self.question.clone(),
            code,
            wanted.map(|it| (it.ttl, it.rdata)),
        )
    }
}

impl Names {
    /// What to do about a DNS message, unless that is no question.
    pub fn answer(&self, message: &[u8], rules: &[HostRule]) -> Option<Answer> {
        let query = Packet::parse(message).ok()?;
        if query.has_flags(PacketFlag::RESPONSE) || query.opcode() != OPCODE::StandardQuery {
            return None;
        }
        let id = query.id();
        let [question] = <[Question<'_>; 1]>::try_from(query.questions).ok()?;
        let host = host_in(&question);
        if let (Some(host @ Host::Name(_)), Some(name)) = (&host, text_of(&question.qname))
            && let QTYPE::TYPE(kind @ (TYPE::SRV | TYPE::TXT | TYPE::MX)) = question.qtype
            && rules.iter().any(|rule| rule.covers(host))
        {
            let question = question.into_owned();
            return Some(Answer::Wanted(Inquiry {
                name,
                kind,
                id,
                question,
            }));
        }
        let address = host.and_then(|host| self.address_of(host, rules));
        let code = address.map_or(RCODE::NameError, |_| RCODE::NoError);
        // It has no other record. Outside, it may still lead to an IPv6 address.
        let address = address.filter(|_| question.qtype == QTYPE::TYPE(TYPE::A));
        let record = address.map(|address| (TTL_SECONDS, RData::A(address.into())));
        reply(id, question, code, record).map(Answer::Known)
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
    Ipv4Addr::from_bits(BEFORE_NAMES.to_bits() + 1 + position as u32)
}

/// Each record comes with its lifetime.
fn reply<'a>(
    id: u16,
    question: Question<'a>,
    code: RCODE,
    records: impl IntoIterator<Item = (u32, RData<'a>)>,
) -> Option<Vec<u8>> {
    let mut reply = Packet::new_reply(id);
    // Without these, glibc and Go take an empty answer for a server's failure.
    reply.set_flags(
        PacketFlag::AUTHORITATIVE_ANSWER
            | PacketFlag::RECURSION_DESIRED
            | PacketFlag::RECURSION_AVAILABLE,
    );
    *reply.rcode_mut() = code;
    let record = |(ttl, data)| ResourceRecord::new(question.qname.clone(), CLASS::IN, ttl, data);
    reply.answers.extend(records.into_iter().map(record));
    reply.questions.push(question);
    reply.build_bytes_vec_compressed().ok()
}

/// A question for `_service._tcp.HOST` is one about that host.
fn host_in(question: &Question<'_>) -> Option<Host> {
    let name = text_of(&question.qname)?;
    let is_service = |label: &str| {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
        let name = label.strip_prefix('_');
        name.is_some_and(|it| {
            (1..=MAX_SERVICE_BYTES).contains(&it.len()) && it.bytes().all(is_plain)
        })
    };
    match Vec::from_iter(name.splitn(3, '.'))[..] {
        [service, "_tcp" | "_udp", host]
            if question.qtype == QTYPE::TYPE(TYPE::SRV) && is_service(service) =>
        {
            host.parse().ok()
        }
        _ => name.parse().ok(),
    }
}

/// In DNS a label can hold any byte, even a dot.
fn text_of(name: &Name<'_>) -> Option<String> {
    let labels = name.as_bytes().map(|label| {
        str::from_utf8(label)
            .ok()
            .filter(|label| !label.contains('.'))
    });
    Some(
        labels
            .collect::<Option<Vec<_>>>()?
            .join(".")
            .to_ascii_lowercase(),
    )
}

/// Programs look up the machine's own name to find an address to listen on.
pub fn is_this_machine(name: &str) -> bool {
    name.ends_with(".localhost")
        || rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .eq_ignore_ascii_case(name)
}
