//! The few system calls that no crate offers safely.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

/// Runs `init` in a copy of this process, in new namespaces and optionally in a cgroup v2.
///
/// The copy keeps only `channel` and the standard streams of this process's descriptors.
///
/// # Panics
///
/// If this process has more than one thread. The copy would inherit locks that nobody releases.
pub fn clone(
    namespaces: CloneFlags,
    cgroup: Option<BorrowedFd<'_>>,
    channel: BorrowedFd<'_>,
    init: impl FnOnce(),
) -> io::Result<Pid> {
    // The kernel allows this no-op only in a process that shares its memory with no other thread.
    let alone = nix::sched::unshare(CloneFlags::CLONE_VM) != Err(Errno::EINVAL);
    assert!(
        alone,
        "a sandbox must be cloned from a process with one thread"
    );

    assert!(
        !namespaces.intersects(CloneFlags::CLONE_VM | CloneFlags::CLONE_FILES),
        "the copy must share nothing"
    );
    let flags = namespaces.bits() as u64;
    let pid = Errno::result(match cgroup {
        // SAFETY: there is no other thread, and `CloneFlags` for namespaces share nothing with the
        // copy.
        Some(cgroup) => unsafe { clone_into(flags, cgroup) },
        // Container runtimes often refuse clone3, so it is used only where it is needed.
        // SAFETY: without CLONE_VM or a stack this is a fork, and there is no other thread.
        None => unsafe { libc::syscall(libc::SYS_clone, flags | libc::SIGCHLD as u64, 0, 0, 0, 0) },
    })?;
    if pid != 0 {
        return Ok(Pid::from_raw(pid as libc::pid_t));
    }

    // The caller's frames own the descriptors that are closed here, so control must never return to
    // them.
    let channel = channel.as_raw_fd() as u32;
    let others = [(3, channel - 1), (channel + 1, u32::MAX)];
    // SAFETY: this copy never again runs the code that owns them.
    let close = |(first, last)| unsafe { close_range(first, last) };
    if others.into_iter().all(close) {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(init));
    }
    // SAFETY: `_exit` has no precondition. Unlike `exit`, it runs none of the parent's handlers.
    unsafe { libc::_exit(0) }
}

/// # Safety
///
/// This process must have one thread, and `flags` must not have the copy share its memory.
unsafe fn clone_into(flags: u64, cgroup: BorrowedFd<'_>) -> libc::c_long {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let arguments = libc::clone_args {
        flags: flags | CLONE_INTO_CGROUP,
        exit_signal: libc::SIGCHLD as u64,
        cgroup: cgroup.as_raw_fd() as u64,
        pidfd: 0,
        child_tid: 0,
        parent_tid: 0,
        stack: 0,
        stack_size: 0,
        tls: 0,
        set_tid: 0,
        set_tid_size: 0,
    };
    // SAFETY: without CLONE_VM or a stack this is a fork, and the caller has no other thread.
    unsafe {
        libc::syscall(
            libc::SYS_clone3,
            &raw const arguments,
            size_of_val(&arguments),
        )
    }
}

/// # Safety
///
/// Whatever owns these descriptors must never use or close them again.
unsafe fn close_range(first: u32, last: u32) -> bool {
    // SAFETY: the caller has given them up.
    first > last || unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } == 0
}

/// Keeps every descriptor that is open now, but the standard streams, from the programs that this
/// process starts.
pub fn pass_on_only_streams() -> std::io::Result<()> {
    // SAFETY: with this flag, nothing is closed.
    let outcome = unsafe {
        libc::syscall(
            libc::SYS_close_range,
            3,
            u32::MAX,
            libc::CLOSE_RANGE_CLOEXEC,
        )
    };
    Ok(nix::errno::Errno::result(outcome).map(drop)?)
}

/// Gives every signal its default action. An ignored one would otherwise survive `execve`.
pub fn reset_signal_actions() {
    // All zeroes is SIG_DFL with no flags. The raw call also reaches the two signals that libc
    // reserves.
    let default = [0_u64; 4];
    for signal in 1..=64 {
        // SAFETY: `default` is as large as the kernel's `sigaction`, and installs no handler.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0, 8) };
    }
}

/// Has all threads share one heap. glibc would give each its own, and each keeps its own peak.
pub fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a number, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Gives freed memory back to the system. glibc keeps it for as long as anything above it is in
/// use.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no precondition, and takes the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Sets `MOUNT_ATTR_*` flags on a mount, and with `recursive` on all that are beneath it.
pub fn set_mount_attributes(
    mount: BorrowedFd<'_>,
    attributes: u64,
    recursive: bool,
) -> io::Result<()> {
    let change = libc::mount_attr {
        attr_set: attributes,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let mount = mount.as_raw_fd();
    let size = size_of_val(&change);
    // SAFETY: the path is a C string and `change` is `size` bytes long. The kernel only reads them.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount,
            c"".as_ptr(),
            flags,
            &raw const change,
            size,
        )
    };
    Ok(Errno::result(result).map(drop)?)
}

/// Brings up the loopback interface of the network namespace that `socket` belongs to.
pub fn bring_up_loopback(socket: BorrowedFd<'_>) -> io::Result<()> {
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[0] = b'l' as _;
    ifr_name[1] = b'o' as _;
    let request = libc::ifreq {
        ifr_name,
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_flags: libc::IFF_UP as libc::c_short,
        },
    };
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, and of its union only the flags.
    let result = unsafe {
        libc::ioctl(
            socket.as_raw_fd(),
            libc::SIOCSIFFLAGS as _,
            &raw const request,
        )
    };
    Ok(Errno::result(result).map(drop)?)
}

/// The kernel's Landlock ABI version.
pub fn landlock_abi() -> io::Result<u32> {
    const LANDLOCK_CREATE_RULESET_VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no memory and creates no descriptor.
    let version = unsafe {
        libc::syscall(
            libc::SYS_landlock_create_ruleset,
            0,
            0,
            LANDLOCK_CREATE_RULESET_VERSION,
        )
    };
    Ok(Errno::result(version)? as u32)
}

/// Runs `child` in a new process that borrows this one's memory, and returns once that has called
/// `execve` or ended. Unlike `fork`, this copies no page tables.
///
/// # Safety
///
/// This process must have one thread and no signal handler. `child` must not unwind, and must need
/// less than 256 KiB of stack.
pub unsafe fn vfork(child: impl FnMut() -> isize) -> nix::Result<Pid> {
    let mut stack = vec![0; 256 << 10];
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    // SAFETY: this thread is suspended meanwhile, and the caller has no other. So `child` has the
    // memory to itself, as a plain call would.
    unsafe { nix::sched::clone(Box::new(child), &mut stack, flags, Some(libc::SIGCHLD)) }
}

/// Does `work` as root of another user namespace, in its mount namespace, at the top of that.
///
/// Only a process of one thread can enter a user namespace. So `work` runs in a child that borrows
/// this thread's memory while the thread waits, as with `posix_spawn`.
pub fn in_namespaces(
    user: BorrowedFd<'_>,
    mounts: BorrowedFd<'_>,
    work: impl Fn() -> io::Result<()>,
) -> io::Result<()> {
    let mut outcome = Err(io::Error::other("the helper was killed"));
    let child = || {
        let entered = nix::sched::setns(user, CloneFlags::CLONE_NEWUSER)
            .and_then(|()| nix::sched::setns(mounts, CloneFlags::CLONE_NEWNS));
        outcome = entered.map_err(io::Error::from).and_then(|()| work());
        0
    };
    let mut stack = vec![0; 256 << 10];
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK | CloneFlags::CLONE_FILES;
    // No handler of this process may run in the child.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: this thread is suspended meanwhile, so `child` has its stack frames and thread-local
    // data to itself, as a plain call would. To other threads, it is this thread. A panic aborts
    // at the C frame that calls it.
    let pid = unsafe { nix::sched::clone(Box::new(child), &mut stack, flags, None) };
    let reaped = pid.and_then(|pid| waitpid(pid, Some(WaitPidFlag::__WALL)));
    mask.thread_set_mask()?;
    reaped?;
    outcome
}
