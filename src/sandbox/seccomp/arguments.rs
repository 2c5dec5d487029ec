//! The rules for calls that are harmless with most arguments. A call that matches one gets `EPERM`.

use std::collections::BTreeMap;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp as Op, SeccompCondition, SeccompFilter,
    SeccompRule,
};

const NEW_NAMESPACES: [i32; 7] = [
    libc::CLONE_NEWUSER,
    libc::CLONE_NEWNS,
    libc::CLONE_NEWPID,
    libc::CLONE_NEWNET,
    libc::CLONE_NEWIPC,
    libc::CLONE_NEWUTS,
    libc::CLONE_NEWCGROUP,
];
const FAMILIES: [i32; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
/// Plain Linux, the query, and the fixed layout that debuggers and sanitizers ask for.
const PERSONALITIES: [i32; 3] = [0, -1, libc::ADDR_NO_RANDOMIZE];

pub fn compile() -> Result<BpfProgram, BackendError> {
    let has_flag = |flag: i32| rule([(0, Op::MaskedEq(flag as u64), flag)]);
    let typing_into_terminal = [libc::TIOCSTI, libc::TIOCLINUX].map(|request| rule([(1, Op::Eq, request as i32)]));
    let other_family = rule(FAMILIES.map(|family| (0, Op::Ne, family)));
    let other_netlink = rule([(0, Op::Eq, libc::AF_NETLINK), (2, Op::Ne, libc::NETLINK_ROUTE)]);

    let rules = [
        (libc::SYS_clone, NEW_NAMESPACES.map(has_flag).into()),
        // `unshare` has one namespace more than `clone`, so here the harmless flags are the ones listed.
        (libc::SYS_unshare, vec![rule([0, libc::CLONE_FS, libc::CLONE_FILES].map(|flags| (0, Op::Ne, flags)))]),
        (libc::SYS_ioctl, typing_into_terminal.into()),
        (libc::SYS_socket, vec![other_family, other_netlink]),
        (libc::SYS_socketpair, vec![rule([(0, Op::Ne, libc::AF_UNIX)])]),
        (libc::SYS_personality, vec![rule(PERSONALITIES.map(|persona| (0, Op::Ne, persona)))]),
    ];
    let mut table = BTreeMap::new();
    for (call, rules) in rules {
        table.insert(call, Vec::into_iter(rules).collect::<Result<_, _>>()?);
    }
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    SeccompFilter::new(table, SeccompAction::Allow, refuse, std::env::consts::ARCH.try_into()?)?.try_into()
}

/// Matches when all its conditions hold. Only 32 bits are compared, because the kernel ignores the rest.
fn rule<const N: usize>(conditions: [(u8, Op, i32); N]) -> Result<SeccompRule, BackendError> {
    let condition =
        |(argument, op, value)| SeccompCondition::new(argument, SeccompCmpArgLen::Dword, op, u64::from(value as u32));
    SeccompRule::new(conditions.into_iter().map(condition).collect::<Result<_, _>>()?)
}
