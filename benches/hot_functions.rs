//! Rewrites `src/hot-functions.txt`, from cold runs with a breakpoint on every function. For x86_64.

#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "speed/machine.rs"]
mod machine;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use machine::{Machine, TRUE, cordon};
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

const BREAKPOINT: [u8; 1] = [0xcc];
const HEADER: &str = "\
# The functions that a cold `cordon run` calls, as patterns of their symbols. build.rs has them linked side by side.
# Generated: see docs/performance.md. An outdated list costs only speed.
";

struct Function {
    bytes: u64,
    pattern: String,
}

fn main() {
    assert_eq!(std::env::consts::ARCH, "x86_64");
    let functions = functions();
    assert!(!functions.is_empty(), "the binary has no symbols; set CARGO_PROFILE_BENCH_STRIP=false");
    let (machine, cached) = (Machine::new("plain"), Machine::new("cached"));
    cached.shell("mkdir -p ~/.cargo/registry");

    let mut patterns: Vec<&String> = Vec::new();
    for (machine, flags, stream) in
        [(&machine, "", Stdio::null as fn() -> _), (&cached, "", Stdio::piped), (&machine, "--timeout 9", Stdio::null)]
    {
        // The first run makes the folders that later ones find. The shell then waits to be traced.
        let run = format!("\"$0\" run {flags} -- {TRUE} </dev/null");
        let mut shell = machine.command(&["/bin/sh", "-c", &format!("{run}; echo; read _; exec {run}"), &cordon()]);
        let known = patterns.len();
        for offset in trace(shell.stderr(stream()), &functions) {
            let pattern = &functions[&offset].pattern;
            patterns.extend(Some(pattern).filter(|pattern| !patterns.contains(pattern)));
        }
        // A pattern brings along a generic function's other instances, so those with the most go last.
        patterns[known..].sort_by_cached_key(|pattern| {
            functions.values().filter(|it| it.pattern == **pattern).skip(1).map(|it| it.bytes).sum::<u64>()
        });
    }
    let lines: String = patterns.iter().map(|pattern| format!("{pattern}\n")).collect();
    fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/src/hot-functions.txt"), [HEADER, &lines].concat()).unwrap();
}

/// Rust's own, by their offsets in the binary.
fn functions() -> BTreeMap<u64, Function> {
    let table = Command::new("nm").args(["--print-size", "--defined-only", &cordon()]).output().unwrap().stdout;
    let parse = |line: &str| {
        let [start, bytes, "t" | "T", symbol] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
        Some((hex(start), Function { bytes: hex(bytes), pattern: pattern(symbol)? }))
    };
    String::from_utf8(table).unwrap().lines().filter_map(parse).collect()
}

/// A symbol without the hashes that change with the compiler, in either of its manglings.
fn pattern(symbol: &str) -> Option<String> {
    if symbol.starts_with("_ZN") {
        return symbol.rfind("17h").map(|hash| symbol[..hash + 3].to_owned());
    }
    let mut parts = symbol.split('.').next().filter(|_| symbol.starts_with("_R"))?.split("Cs");
    let first = parts.next()?.to_owned();
    Some(parts.fold(first, |pattern, part| format!("{pattern}Cs*{}", &part[part.find('_').unwrap_or(0)..])))
}

/// The offsets of the functions that cordon and its init call, in order.
fn trace(shell: &mut Command, functions: &BTreeMap<u64, Function>) -> Vec<u64> {
    #[allow(clippy::zombie_processes)] // The loop reaps it.
    let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(shell.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    let first = Pid::from_raw(shell.id() as i32);
    let follow = Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACECLONE;
    ptrace::seize(first, follow | Options::PTRACE_O_TRACEVFORK).unwrap();
    drop(shell.stdin.take());

    let memory = |pid: Pid| File::options().write(true).read(true).open(format!("/proc/{pid}/mem")).unwrap();
    let (mut base, mut replaced, mut offsets) = (0, BTreeMap::new(), Vec::new());
    while let Ok(status) = waitpid(None, Some(WaitPidFlag::__WALL)) {
        // A process that has just been killed can't be resumed, and needs no more.
        let _ = match status {
            WaitStatus::PtraceEvent(pid, _, libc::PTRACE_EVENT_EXEC) if pid != first => ptrace::detach(pid, None),
            WaitStatus::PtraceEvent(pid, _, libc::PTRACE_EVENT_EXEC) => {
                base = hex(fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().split('-').next().unwrap());
                let memory = memory(pid);
                for address in functions.keys().map(|offset| base + offset) {
                    memory.read_exact_at(replaced.entry(address).or_insert([0]), address).unwrap();
                    memory.write_all_at(&BREAKPOINT, address).unwrap();
                }
                ptrace::cont(pid, None)
            }
            WaitStatus::Stopped(pid, Signal::SIGTRAP) => step_back(pid).and_then(|address| {
                memory(pid).write_all_at(&replaced[&address], address).unwrap();
                offsets.push(address - base);
                ptrace::cont(pid, None)
            }),
            WaitStatus::Stopped(pid, signal) => ptrace::cont(pid, signal),
            WaitStatus::PtraceEvent(pid, ..) => ptrace::cont(pid, None),
            other => {
                assert!(other.pid() != Some(first) || other == WaitStatus::Exited(first, 0), "{other:?}");
                Ok(())
            }
        };
    }
    offsets
}

/// Returns the address of the breakpoint, where the thread now stands again.
fn step_back(thread: Pid) -> nix::Result<u64> {
    const RIP: usize = 16 * 8;
    let address = ptrace::read_user(thread, RIP as _)? - 1;
    ptrace::write_user(thread, RIP as _, address).map(|()| address as u64)
}

fn hex(digits: &str) -> u64 {
    u64::from_str_radix(digits, 16).unwrap()
}
