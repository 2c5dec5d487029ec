//! A second filter, for root: no file gets a setuid or setgid bit. The sandbox's mounts ignore
//! those bits, but the host's don't.

use std::collections::BTreeMap;
use std::io;

use seccompiler::{BpfProgram, SeccompAction, SeccompCmpOp as Op, SeccompFilter, SeccompRule};
use syscalls::Sysno;

use super::arguments::rule;
use crate::error::{Context, Result};

/// Each call that takes a mode: the position of that, and of any flags that say whether it counts.
const CALLS: [(&str, u8, Option<u8>); 9] = [
    ("chmod", 1, None),
    ("fchmod", 1, None),
    ("fchmodat", 2, None),
    ("fchmodat2", 2, None),
    ("creat", 1, None),
    ("mknod", 1, None),
    ("mknodat", 2, None),
    ("open", 2, Some(1)),
    ("openat", 3, Some(2)),
];
const CREATING: [i32; 2] = [libc::O_CREAT, libc::O_TMPFILE];

pub fn forbid_setuid() -> Result<()> {
    let forbid = || {
        let mut with_mode = BTreeMap::new();
        for (name, mode, flags) in CALLS {
            let has = |argument, bits: i32| (argument, Op::MaskedEq(bits as u64), bits);
            let mut rules = Vec::new();
            for bit in [libc::S_ISUID, libc::S_ISGID].map(|bit| bit as i32) {
                match flags {
                    Some(flags) => {
                        rules.extend(CREATING.map(|flag| rule([has(mode, bit), has(flags, flag)])))
                    }
                    None => rules.push(rule([has(mode, bit)])),
                }
            }
            // An architecture may lack the older calls.
            if let Ok(call) = name.parse::<Sysno>() {
                with_mode.insert(
                    call.id().into(),
                    rules.into_iter().collect::<Result<_, _>>()?,
                );
            }
        }
        refuse(with_mode, libc::EPERM)?;
        // A filter can't see its mode. Programs fall back to `openat`, as on an older kernel.
        refuse([(libc::SYS_openat2, Vec::new())].into(), libc::ENOSYS)
    };
    forbid()
        .map_err(io::Error::other)
        .cannot("forbid setuid files")
}

fn refuse(rules: BTreeMap<i64, Vec<SeccompRule>>, errno: i32) -> seccompiler::Result<()> {
    let refusal = SeccompAction::Errno(errno as u32);
    let arch = std::env::consts::ARCH.try_into()?;
    let program: BpfProgram =
        SeccompFilter::new(rules, SeccompAction::Allow, refusal, arch)?.try_into()?;
    seccompiler::apply_filter(&program)
}
