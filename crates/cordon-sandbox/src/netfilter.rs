//! Diverts a sandbox's allowed connections to one port, where the supervisor takes them.
//!
//! A listener for each allowed port would need no netfilter, but would keep the run from binding
//! that port itself. These rules decide nothing: the gate judges each connection anew. As `nft`
//! would list them:
//!
//! ```text
//! table inet cordon {
//!     chain output {
//!         type nat hook output priority dstnat
//!         meta l4proto != tcp accept
//!         ip daddr { 127.0.0.0/8, 198.18.0.1 } accept
//!         ip6 daddr ::1 accept
//!         jump allowed
//!         reject with tcp reset
//!     }
//!     chain allowed {
//!         ip daddr 28.198.0.1 tcp dport 5432 dnat to :1021
//!     }
//! }
//! ```

use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::OwnedFd;

use netlink_bindings::nftables::{
    CmpOps, MetaKeys, Nfgenmsg, PayloadBase, PushExprListAttrs, Registers, RejectTypes, Request,
    VerdictCode,
};
use netlink_bindings::utils::Pusher;

use crate::netlink::Requests;
use crate::plan::OWN_ADDRESS;

const TABLE: &CStr = c"cordon";
const OUTPUT: &CStr = c"output";
const ALLOWED: &CStr = c"allowed";
const REGISTER: u32 = Registers::Reg1 as u32;

pub struct Netfilter {
    /// Absent if the kernel has no netfilter.
    socket: Option<OwnedFd>,
    has_table: bool,
}

/// The connections to an address and port. `None` stands for any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Diversion {
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
}

/// One step of a rule. Steps pass a value on in a register.
enum Step {
    Meta(MetaKeys),
    /// So many bytes at an offset in a header.
    Load(PayloadBase, u32, usize),
    Constant(Vec<u8>),
    /// Ends the rule unless it holds.
    Compare(CmpOps, Vec<u8>),
    Accept,
    Jump(&'static CStr),
    ChangePort,
    Reset,
}

impl Netfilter {
    /// Where diverted connections arrive. A run can't bind a port this low, and no service uses it.
    pub const PORT: u16 = 1021;

    pub fn new(socket: Option<OwnedFd>) -> Self {
        Self {
            socket,
            has_table: false,
        }
    }

    /// The first call also makes the table, and may wait for the kernel to load its modules.
    pub fn divert(&mut self, diversions: &[Diversion]) -> io::Result<()> {
        if !self.has_table {
            self.commit(add_table)?;
            self.has_table = true;
        }
        // One at a time, since a long list would not fit in one message.
        for Diversion { address, port } in diversions {
            let mut steps = Vec::new();
            steps.extend(address.iter().flat_map(|address| goes_to(*address)));
            if let Some(port) = port {
                steps.push(Step::Load(PayloadBase::TransportHeader, 2, 2));
                steps.push(Step::Compare(CmpOps::Eq, port.to_be_bytes().into()));
            }
            steps.push(Step::Constant(Self::PORT.to_be_bytes().into()));
            steps.push(Step::ChangePort);
            self.commit(|requests| add_rule(requests, ALLOWED, steps))?;
        }
        Ok(())
    }

    /// This process may change the sandbox's network, because it owns the user namespace.
    fn commit(&self, add: impl FnOnce(&mut Requests)) -> io::Result<()> {
        let socket = self.socket.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let mut batch = Nfgenmsg::new();
        batch.set_res_id(libc::NFNL_SUBSYS_NFTABLES as u16);
        let mut requests = Requests::default();
        requests.push(&Request::new().op_batch_begin_do(&batch));
        add(&mut requests);
        requests.push(&Request::new().op_batch_end_do(&batch));
        requests.send(socket)
    }
}

fn both_families() -> Nfgenmsg {
    Nfgenmsg {
        nfgen_family: libc::NFPROTO_INET as u8,
        ..Nfgenmsg::new()
    }
}

fn add_table(requests: &mut Requests) {
    let mut table = Request::new().set_create().op_newtable_do(&both_families());
    table.encode().push_name(TABLE);
    requests.push(&table);
    for name in [ALLOWED, OUTPUT] {
        let mut chain = Request::new().set_create().op_newchain_do(&both_families());
        chain.encode().push_table(TABLE).push_name(name);
        if name == OUTPUT {
            let hook = chain.encode().push_type(c"nat").nested_hook();
            hook.push_num(libc::NF_INET_LOCAL_OUT as u32)
                .push_priority(libc::NF_IP_PRI_NAT_DST);
        }
        requests.push(&chain);
    }

    let is_not_tcp = vec![
        Step::Meta(MetaKeys::L4Proto),
        Step::Compare(CmpOps::Neq, vec![libc::IPPROTO_TCP as u8]),
    ];
    let passing = [
        is_not_tcp,
        goes_to_prefix(libc::NFPROTO_IPV4, &[127]),
        goes_to(OWN_ADDRESS.into()),
        goes_to(Ipv6Addr::LOCALHOST.into()),
    ];
    for mut steps in passing {
        steps.push(Step::Accept);
        add_rule(requests, OUTPUT, steps);
    }
    add_rule(requests, OUTPUT, vec![Step::Jump(ALLOWED)]);
    // Every address is local, so a server of the run's own would otherwise answer for it.
    add_rule(requests, OUTPUT, vec![Step::Reset]);
}

fn goes_to(address: IpAddr) -> Vec<Step> {
    match address {
        IpAddr::V4(address) => goes_to_prefix(libc::NFPROTO_IPV4, &address.octets()),
        IpAddr::V6(address) => goes_to_prefix(libc::NFPROTO_IPV6, &address.octets()),
    }
}

fn goes_to_prefix(family: i32, prefix: &[u8]) -> Vec<Step> {
    let destination = if family == libc::NFPROTO_IPV4 { 16 } else { 24 };
    vec![
        Step::Meta(MetaKeys::Nfproto),
        Step::Compare(CmpOps::Eq, vec![family as u8]),
        Step::Load(PayloadBase::NetworkHeader, destination, prefix.len()),
        Step::Compare(CmpOps::Eq, prefix.to_vec()),
    ]
}

fn add_rule(requests: &mut Requests, chain: &CStr, steps: Vec<Step>) {
    let mut rule = Request::new()
        .set_create()
        .set_append()
        .op_newrule_do(&both_families());
    let list = rule
        .encode()
        .push_table(TABLE)
        .push_chain(chain)
        .nested_expressions();
    steps.into_iter().fold(list, Step::encode).end_nested();
    requests.push(&rule);
}

impl Step {
    fn encode<P: Pusher>(list: PushExprListAttrs<P>, step: Self) -> PushExprListAttrs<P> {
        let element = list.nested_elem();
        match step {
            Self::Meta(key) => {
                let meta = element.nested_data_meta().push_dreg(REGISTER);
                meta.push_key(key as u32).end_nested().end_nested()
            }
            Self::Load(header, offset, bytes) => {
                let load = element.nested_data_payload().push_dreg(REGISTER);
                let load = load.push_base(header as u32).push_offset(offset);
                load.push_len(bytes as u32).end_nested().end_nested()
            }
            Self::Constant(value) => {
                let set = element.nested_data_immediate().push_dreg(REGISTER);
                let set = set.nested_data().push_value(&value).end_nested();
                set.end_nested().end_nested()
            }
            Self::Compare(operator, value) => {
                let compare = element.nested_data_cmp().push_sreg(REGISTER);
                let data = compare.push_op(operator as u32).nested_data();
                let compare = data.push_value(&value).end_nested();
                compare.end_nested().end_nested()
            }
            Self::Accept | Self::Jump(_) => {
                let set = element
                    .nested_data_immediate()
                    .push_dreg(Registers::RegVerdict as u32);
                let verdict = set.nested_data().nested_verdict();
                let verdict = match step {
                    Self::Jump(chain) => verdict
                        .push_code(VerdictCode::Jump as u32)
                        .push_chain(chain),
                    _ => verdict.push_code(VerdictCode::Accept as u32),
                };
                verdict.end_nested().end_nested().end_nested().end_nested()
            }
            Self::ChangePort => {
                let nat = element
                    .nested_data_nat()
                    .push_type(libc::NFT_NAT_DNAT as u32);
                let nat = nat.push_family(libc::NFPROTO_INET as u32);
                nat.push_reg_proto_min(REGISTER).end_nested().end_nested()
            }
            Self::Reset => {
                let reject = element
                    .nested_data_reject()
                    .push_type(RejectTypes::TcpRst as u32);
                reject.end_nested().end_nested()
            }
        }
    }
}
