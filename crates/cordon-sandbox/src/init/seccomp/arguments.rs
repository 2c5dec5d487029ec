//! The rules for calls that are harmless with most arguments. A call that matches none of its rules
//! gets `EPERM`.

use std::collections::BTreeMap;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp as Op,
    SeccompCondition, SeccompFilter, SeccompRule,
};

const NEW_NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP;
/// Plain Linux, the query, and the fixed layout that debuggers and sanitizers ask for.
const PERSONALITIES: [i32; 3] = [0, -1, libc::ADDR_NO_RANDOMIZE];

pub(super) fn compile_rules() -> Result<BpfProgram, BackendError> {
    let without = |flags: i32| vec![rule([(0, Op::MaskedEq(u64::from(flags as u32)), 0)])];
    let first_is = |value| rule([(0, Op::Eq, value)]);
    let not_typing =
        rule([libc::TIOCSTI, libc::TIOCLINUX].map(|request| (1, Op::Ne, request as i32)));
    let routes = rule([
        (0, Op::Eq, libc::AF_NETLINK),
        (2, Op::Eq, libc::NETLINK_ROUTE),
    ]);

    let rules = [
        (libc::SYS_clone, without(NEW_NAMESPACES)),
        (
            libc::SYS_unshare,
            without(!(libc::CLONE_FS | libc::CLONE_FILES)),
        ),
        (libc::SYS_ioctl, vec![not_typing]),
        (
            libc::SYS_socket,
            vec![
                first_is(libc::AF_UNIX),
                first_is(libc::AF_INET),
                first_is(libc::AF_INET6),
                routes,
            ],
        ),
        (libc::SYS_socketpair, vec![first_is(libc::AF_UNIX)]),
        (libc::SYS_personality, PERSONALITIES.map(first_is).into()),
    ];
    let mut table = BTreeMap::new();
    for (call, rules) in rules {
        table.insert(call, Vec::into_iter(rules).collect::<Result<_, _>>()?);
    }
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    SeccompFilter::new(
        table,
        refuse,
        SeccompAction::Allow,
        std::env::consts::ARCH.try_into()?,
    )?
    .try_into()
}

/// Matches when all its conditions hold. Only 32 bits are compared, because the kernel ignores the
/// rest.
pub(super) fn rule<const N: usize>(
    conditions: [(u8, Op, i32); N],
) -> Result<SeccompRule, BackendError> {
    let condition = |(argument, op, value)| {
        SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            op,
            u64::from(value as u32),
        )
    };
    SeccompRule::new(
        conditions
            .into_iter()
            .map(condition)
            .collect::<Result<_, _>>()?,
    )
}
