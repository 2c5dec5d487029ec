//! The system call filter.
//!
//! The kernel takes longer to load a filter the longer it is. So `syscalls.txt` becomes a binary
//! search over ranges of numbers, and only the rules about arguments come from seccompiler.

mod arguments;
mod setuid;

use std::io;
use std::sync::OnceLock;

use libc::{BPF_ABS, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use seccompiler::{BpfProgram, sock_filter};
pub use setuid::forbid_setuid;
use syscalls::Sysno;

use crate::channel::Layer;
use crate::error::{Context, Result};

#[cfg(target_arch = "x86_64")]
pub const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
pub const AUDIT_ARCH: u32 = 0xc000_00b7;

/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Allow,
    CheckArguments,
    Fail(i32),
}

pub struct Filter(BpfProgram);

impl Filter {
    /// Compiled once. An init inherits what its launcher has compiled.
    pub fn get(allow_ptrace: bool) -> Result<&'static Self> {
        static COMPILED: [OnceLock<Result<Filter>>; 2] = [const { OnceLock::new() }; 2];
        let compile = || {
            compile(allow_ptrace)
                .map(Self)
                .cannot("compile the seccomp filter")
        };
        COMPILED[usize::from(allow_ptrace)]
            .get_or_init(compile)
            .as_ref()
            .map_err(Clone::clone)
    }

    /// For init, and all that it starts.
    pub fn install(&self) -> Result<Layer> {
        seccompiler::apply_filter(&self.0)
            .map(|()| Layer::Seccomp)
            .map_err(io::Error::other)
            .cannot("install the seccomp filter")
    }
}

pub fn compile(allow_ptrace: bool) -> io::Result<BpfProgram> {
    let mut program = vec![
        statement(BPF_LD | BPF_W | BPF_ABS, ARCH),
        // The same number means another call in another ABI.
        jump_if(BPF_JEQ, AUDIT_ARCH, 1),
        statement(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS),
        statement(BPF_LD | BPF_W | BPF_ABS, NUMBER),
    ];
    let mut ranges: Vec<_> = (0..).zip(verdicts(allow_ptrace)).collect();
    ranges.dedup_by_key(|(_, verdict)| *verdict);
    search(&ranges, 0, &mut program)?;
    program.extend(arguments::compile_rules().map_err(io::Error::other)?);
    Ok(program)
}

/// Each name in `syscalls.txt`, with the heading that it stands under.
pub fn listed() -> impl Iterator<Item = (&'static str, &'static str)> {
    let lines = include_str!("syscalls.txt")
        .lines()
        .filter(|line| !line.starts_with('#'));
    let mut heading = "";
    lines
        .flat_map(str::split_ascii_whitespace)
        .filter_map(move |word| {
            if word.starts_with('[') {
                heading = word;
                return None;
            }
            Some((heading, word))
        })
}

/// Indexed by number. The last entry stands for all higher ones, the x32 ABI's among them.
fn verdicts(allow_ptrace: bool) -> Vec<Verdict> {
    let mut verdicts = vec![Verdict::Fail(libc::ENOSYS); Sysno::last().id() as usize + 2];
    for (heading, name) in listed() {
        let Ok(call) = name.parse::<Sysno>() else {
            continue;
        };
        verdicts[call.id() as usize] = match heading {
            "[allow]" => Verdict::Allow,
            "[ptrace]" if allow_ptrace => Verdict::Allow,
            "[check]" => Verdict::CheckArguments,
            _ => Verdict::Fail(libc::EPERM),
        };
    }
    verdicts
}

/// Appends a search among `ranges`, each given by its first number. `following` more instructions
/// lie between this part and the argument rules.
fn search(ranges: &[(u32, Verdict)], following: usize, program: &mut BpfProgram) -> io::Result<()> {
    if let [(_, verdict)] = ranges {
        program.push(match verdict {
            Verdict::Allow => statement(BPF_RET, libc::SECCOMP_RET_ALLOW),
            Verdict::Fail(errno) => statement(BPF_RET, libc::SECCOMP_RET_ERRNO | *errno as u32),
            Verdict::CheckArguments => statement(BPF_JMP | BPF_JA, following as u32),
        });
        return Ok(());
    }
    let length = |ranges: &[_]| 2 * ranges.len() - 1;
    let (lower, upper) = ranges.split_at(ranges.len() / 2);
    program.push(jump_if(
        BPF_JGE,
        upper[0].0,
        length(lower).try_into().map_err(io::Error::other)?,
    ));
    search(lower, following + length(upper), program)?;
    search(upper, following, program)
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    }
}

fn jump_if(comparison: u32, k: u32, skip: u8) -> sock_filter {
    sock_filter {
        jt: skip,
        ..statement(BPF_JMP | comparison, k)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_name_is_a_system_call_and_is_listed_once() {
        let mut seen = std::collections::HashSet::new();
        for (_, name) in listed() {
            let known = name.parse::<syscalls::x86_64::Sysno>().is_ok()
                || name.parse::<syscalls::aarch64::Sysno>().is_ok();
            assert!(known && seen.insert(name), "{name}");
        }
    }
}
