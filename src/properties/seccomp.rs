//! The system call filter, run on a model of the kernel.

use std::sync::LazyLock;

use cordon_sandbox::seccomp::{AUDIT_ARCH, compile, listed};
use libc::{EPERM, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS};
use seccompiler::sock_filter;
use syscalls::Sysno;

const I386: u32 = 0x4000_0003;
const CHECKED: [Sysno; 6] = [
    Sysno::clone,
    Sysno::unshare,
    Sysno::ioctl,
    Sysno::socket,
    Sysno::socketpair,
    Sysno::personality,
];
/// Arguments that some rule tells apart. Each single bit is tried too.
const ARGUMENTS: [u32; 8] = [
    0,
    1,
    2,
    10,
    16,
    libc::TIOCSTI as u32,
    libc::TIOCLINUX as u32,
    u32::MAX,
];

/// Without ptrace, and with it.
static PROGRAMS: LazyLock<[Vec<sock_filter>; 2]> =
    LazyLock::new(|| [false, true].map(|ptrace| compile(ptrace).unwrap()));

/// For any call with any arguments, the program does what the list and the manual say. Returns
/// whether it allows it.
pub fn seccomp(input: &[u8]) -> bool {
    let byte = |index: usize| input.get(index).copied().unwrap_or(0);
    let word = |index: usize| u32::from_le_bytes([0, 1, 2, 3].map(|offset| byte(index + offset)));
    let number = match byte(0) % 4 {
        0 => word(4),
        1 => word(4) % 1024,
        _ => CHECKED[usize::from(byte(0) / 4) % CHECKED.len()].id() as u32,
    };
    let argument = |index: usize| {
        let low = match byte(index) % 3 {
            0 => word(4 * index + 4),
            1 => 1 << (byte(index) / 3 % 32),
            _ => ARGUMENTS[usize::from(byte(index) / 3) % ARGUMENTS.len()],
        };
        [low, word(4 + index)]
    };
    agrees(number, [1, 2, 3].map(argument))
}

/// Each argument is its lower and its upper half.
fn agrees(number: u32, arguments: [[u32; 2]; 3]) -> bool {
    let data = |arch| [&[number, arch, 0, 0], arguments.as_flattened(), &[0; 6]].concat();
    for (program, allow_ptrace) in PROGRAMS.iter().zip([false, true]) {
        let expected = expected(number, arguments.map(|[low, _]| low as i32), allow_ptrace);
        assert_eq!(
            evaluate(program, &data(AUDIT_ARCH)),
            expected,
            "{number} {arguments:x?}"
        );
        assert_eq!(evaluate(program, &data(I386)), SECCOMP_RET_KILL_PROCESS);
    }
    evaluate(&PROGRAMS[0], &data(AUDIT_ARCH)) == SECCOMP_RET_ALLOW
}

fn expected(number: u32, [first, second, third]: [i32; 3], allow_ptrace: bool) -> u32 {
    static LISTED: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| listed().collect());
    let name = Sysno::new(number as usize).map(|call| call.name());
    let is_allowed = match LISTED.iter().find(|(_, listed)| Some(*listed) == name) {
        None => return SECCOMP_RET_ERRNO | libc::ENOSYS as u32,
        Some(("[allow]", _)) => true,
        Some(("[ptrace]", _)) => allow_ptrace,
        // Every CLONE_NEW… flag that `clone` has.
        Some(("[check]", "clone")) => first & 0x7e02_0000 == 0,
        Some(("[check]", "unshare")) => first & !(libc::CLONE_FS | libc::CLONE_FILES) == 0,
        Some(("[check]", "ioctl")) => {
            second != libc::TIOCSTI as i32 && second != libc::TIOCLINUX as i32
        }
        Some(("[check]", "socket")) => matches!(
            (first, third),
            (libc::AF_UNIX | libc::AF_INET | libc::AF_INET6, _)
                | (libc::AF_NETLINK, libc::NETLINK_ROUTE)
        ),
        Some(("[check]", "socketpair")) => first == libc::AF_UNIX,
        Some(("[check]", "personality")) => matches!(first, 0 | -1 | libc::ADDR_NO_RANDOMIZE),
        Some(_) => false,
    };
    if is_allowed {
        SECCOMP_RET_ALLOW
    } else {
        SECCOMP_RET_ERRNO | EPERM as u32
    }
}

/// Runs `program` as the kernel would, on the words of a `struct seccomp_data`.
fn evaluate(program: &[sock_filter], data: &[u32]) -> u32 {
    let mut accumulator = 0;
    let mut next = 0;
    loop {
        let sock_filter { code, jt, jf, k } = program[next];
        let branch = |taken| usize::from(if taken { jt } else { jf });
        next += 1;
        match code {
            0x06 => return k,
            0x20 => accumulator = data[k as usize / 4],
            0x54 => accumulator &= k,
            0x05 => next += k as usize,
            0x15 => next += branch(accumulator == k),
            0x35 => next += branch(accumulator >= k),
            other => panic!("unexpected instruction {other:#x}"),
        }
    }
}

#[test]
fn the_program_agrees_with_the_list_for_every_number() {
    // The second range is the x32 ABI's.
    for number in (0..1024).chain(0x4000_0000..0x4000_0400).chain([u32::MAX]) {
        ARGUMENTS
            .into_iter()
            .for_each(|argument| _ = agrees(number, [[argument, 0]; 3]));
    }
}
