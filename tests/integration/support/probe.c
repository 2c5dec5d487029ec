/* Tries one thing, and prints exactly what the kernel said. Every load is small and ends by itself. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <netdb.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define IS(name) (strcmp(argv[1], name) == 0)

static int report(long result) {
    puts(result < 0 ? strerrorname_np(errno) : "ok");
    return result < 0;
}

/* Sends standard input to a port, and prints the reply. */
static int talk(const char *host, const char *port) {
    struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM};
    if (getaddrinfo(host, port, &hints, &found)) return puts("no such host"), 1;
    int peer = socket(found->ai_family, SOCK_STREAM, 0);
    if (connect(peer, found->ai_addr, found->ai_addrlen) < 0) return report(-1);
    char buffer[65536];
    for (ssize_t n; (n = read(0, buffer, sizeof buffer)) > 0;)
        if (write(peer, buffer, n) != n) return report(-1);
    for (ssize_t n; (n = read(peer, buffer, sizeof buffer)) > 0;) fwrite(buffer, 1, n, stdout);
    return 0;
}

/* Leaves a child in its own session that ignores TERM and holds a lock. Then writes to the locked file. */
static int linger(const char *path, int parent_waits) {
    int file = open(path, O_WRONLY | O_CREAT, 0644), started[2];
    char byte;
    if (file < 0 || flock(file, LOCK_EX) < 0 || pipe(started) < 0) return report(-1);
    if (fork() == 0) {
        setsid();
        signal(SIGTERM, SIG_IGN);
        signal(SIGINT, SIG_IGN);
        close(started[1]);
        return sleep(60);
    }
    close(started[1]);
    if (parent_waits) signal(SIGTERM, SIG_IGN), signal(SIGINT, SIG_IGN);
    if (read(started[0], &byte, 1) != 0 || puts("lingering") < 0 || fflush(stdout) || write(file, "up", 2) != 2) return 1;
    return parent_waits ? wait(NULL) < 0 : 0;
}

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static struct sockaddr_in address_of(const char *host, int port) {
    return (struct sockaddr_in){AF_INET, htons(port), {inet_addr(host)}, {0}};
}

static int listen_on(struct sockaddr_in address) {
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    return bind(listener, (void *)&address, sizeof address) < 0 || listen(listener, 64) < 0 ? -1 : listener;
}

/* Greets each connection, for a minute at most. */
static int greet(int listener, const char *greeting) {
    if (listener < 0) return report(-1);
    alarm(60);
    signal(SIGPIPE, SIG_IGN);
    for (int peer; (peer = accept(listener, NULL, NULL)) >= 0; close(peer)) dprintf(peer, "%s\n", greeting);
    return 1;
}

/* Runs a command. Just before its Nth call that changes or syncs a folder, runs `script`, or without one kills it.
   Prints how it ended. */
static int interrupt_at(long countdown, const char *script, char **command) {
    pid_t child = fork(), thread;
    if (child == 0) ptrace(PTRACE_TRACEME, 0, 0, 0), close(1), execv(command[0], command), _exit(127);
    int status;
    waitpid(child, &status, 0);
    ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE | PTRACE_O_EXITKILL);
    ptrace(PTRACE_SYSCALL, child, 0, 0);
    while ((thread = waitpid(-1, &status, __WALL)) > 0 && (thread != child || WIFSTOPPED(status))) {
        if (!WIFSTOPPED(status)) continue;
        struct __ptrace_syscall_info call = {0};
        ptrace(PTRACE_GET_SYSCALL_INFO, thread, sizeof call, &call);
        long number = call.op == PTRACE_SYSCALL_INFO_ENTRY ? (long)call.entry.nr : -1;
        int counts = number == SYS_renameat2 || number == SYS_fsync || number == SYS_unlinkat || number == SYS_fchmod;
        if (counts && countdown-- == 0) script ? system(script) : kill(child, SIGKILL);
        int signal = WSTOPSIG(status) & 0x7f;
        ptrace(PTRACE_SYSCALL, thread, 0, signal == SIGTRAP || signal == SIGSTOP ? 0 : signal);
    }
    return (WIFSIGNALED(status) ? puts("killed") : printf("exited %d\n", WEXITSTATUS(status))) < 0;
}

/* Runs a command, and counts the system calls of all that it starts in `file`: 512 numbers for the command's own
   threads, and 512 for other processes. */
static int count_calls(const char *file, char **command) {
    enum { CALLS = 512 };
    int counts_file = open(file, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), status;
    if (ftruncate(counts_file, 2 * CALLS * sizeof(long)) < 0) return report(-1);
    long *counts = mmap(NULL, 2 * CALLS * sizeof(long), PROT_READ | PROT_WRITE, MAP_SHARED, counts_file, 0);
    pid_t child = fork(), thread;
    if (child == 0) ptrace(PTRACE_TRACEME, 0, 0, 0), execv(command[0], command), _exit(127);
    waitpid(child, &status, 0);
    long follow = PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC;
    ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL | follow);
    ptrace(PTRACE_SYSCALL, child, 0, 0);
    while ((thread = waitpid(-1, &status, __WALL)) > 0 && (thread != child || WIFSTOPPED(status))) {
        if (!WIFSTOPPED(status)) continue;
        struct __ptrace_syscall_info call = {0};
        ptrace(PTRACE_GET_SYSCALL_INFO, thread, sizeof call, &call);
        if (call.op == PTRACE_SYSCALL_INFO_ENTRY && call.entry.nr < CALLS)
            counts[call.entry.nr + (syscall(SYS_tgkill, child, thread, 0) == 0 ? 0 : CALLS)]++;
        int signal = WSTOPSIG(status) & 0x7f;
        ptrace(PTRACE_SYSCALL, thread, 0, signal == SIGTRAP || signal == SIGSTOP ? 0 : signal);
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}

static int enter_namespaces(int more) {
    unsigned uid = geteuid(), gid = getegid();
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS | more) < 0) return -1;
    dprintf(open("/proc/self/setgroups", O_WRONLY | O_CLOEXEC), "deny");
    dprintf(open("/proc/self/uid_map", O_WRONLY | O_CLOEXEC), "%u %u 1", uid, uid);
    dprintf(open("/proc/self/gid_map", O_WRONLY | O_CLOEXEC), "%u %u 1", gid, gid);
    return 0;
}

/* Runs a command on a network of its own, with `hosts` as /etc/hosts. A server there has 203.0.113.7:5432. */
static int with_network(const char *hosts, char **command) {
    if (enter_namespaces(CLONE_NEWNET) < 0 || mount(hosts, "/etc/hosts", NULL, MS_BIND, NULL) < 0) return report(-1);
    struct sockaddr_in address = address_of("203.0.113.7", 5432);
    struct ifreq up = {.ifr_name = "lo", .ifr_flags = IFF_UP}, second = {.ifr_name = "lo:1"};
    memcpy(&second.ifr_addr, &address, sizeof address);
    int any = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (ioctl(any, SIOCSIFFLAGS, &up) < 0 || ioctl(any, SIOCSIFADDR, &second) < 0) return report(-1);
    int listener = listen_on(address);
    if (fork() == 0) prctl(PR_SET_PDEATHSIG, SIGKILL), close(0), close(1), close(2), _exit(greet(listener, "far away"));
    return report(execvp(command[0], command));
}

/* Runs a command in namespaces of its own, where `source` is mounted at `folder`. Without one, a disk of 2 MiB is. */
static int with_mount(const char *source, const char *folder, char **command) {
    if (enter_namespaces(0) < 0) return report(-1);
    int mounted = source ? mount(source, folder, NULL, MS_BIND, NULL) : mount("none", folder, "tmpfs", 0, "size=2m");
    return report(mounted < 0 ? -1 : execvp(command[0], command));
}

/* Runs the command with all but so many of its descriptors taken. */
static int leave_descriptors(int spare, char **command) {
    const int limit = 1024;
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, limit}) < 0) return report(-1);
    for (int number = 3; number < limit - spare; number++) dup2(0, number);
    return report(execvp(command[0], command));
}

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    long number = argc > 2 ? atol(argv[2]) : 0;
    if (IS("talk")) return talk(argc > 3 ? argv[3] : "127.0.0.1", argv[2]);
    if (IS("serve")) return greet(listen_on(address_of("127.0.0.1", number)), argc > 3 ? argv[3] : "served");
    if (IS("with-network")) return with_network(argv[2], argv + 3);
    if (IS("count-calls")) return count_calls(argv[2], argv + 3);
    if (IS("kill-at")) return interrupt_at(number, NULL, argv + 3);
    if (IS("run-at")) return interrupt_at(number, argv[3], argv + 4);
    if (IS("leave-descriptors")) return leave_descriptors(number, argv + 3);
    if (IS("with-run")) return with_mount(argv[2], "/run", argv + 3);
    if (IS("with-disk")) return with_mount(NULL, argv[2], argv + 3);
    if (IS("linger") || IS("abandon")) return linger(argv[2], IS("linger"));
    if (IS("unix")) {
        struct sockaddr_un address = {AF_UNIX, {0}};
        strncpy(address.sun_path, argv[2], sizeof address.sun_path - 1);
        if (argc > 3) {
            int listener = socket(AF_UNIX, SOCK_STREAM, 0);
            if (bind(listener, (void *)&address, sizeof address) < 0 || listen(listener, 1) < 0) return report(-1);
        }
        return report(connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, sizeof address));
    }
    if (IS("touch-megabytes") || IS("reserve-gigabytes")) {
        int touch = IS("touch-megabytes");
        size_t size = (size_t)number << (touch ? 20 : 30);
        char *memory = mmap(NULL, size, touch ? PROT_WRITE : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (memory != MAP_FAILED && touch) memset(memory, 1, size);
        return report(memory == MAP_FAILED ? -1 : 0);
    }
    if (IS("fork")) {
        for (long count = 0; count < number; count++) {
            pid_t child = fork();
            if (child == 0) close(1), close(2), _exit(sleep(20));
            if (child < 0) return printf("%ld ", count), report(-1);
        }
        return report(0);
    }
    if (IS("spin-milliseconds")) {
        double start = seconds(CLOCK_MONOTONIC), used = seconds(CLOCK_PROCESS_CPUTIME_ID);
        while (seconds(CLOCK_PROCESS_CPUTIME_ID) - used < number / 1e3) {}
        return printf("%.0f\n", (seconds(CLOCK_MONOTONIC) - start) * 1e3) < 0;
    }
    if (IS("rename")) return report(rename(argv[2], argv[3]));
    if (IS("socket")) return report(socket(number, SOCK_DGRAM, atoi(argv[3])));
    if (IS("unshare")) return report(unshare(CLONE_NEWUSER));
    if (IS("clone")) {
        long child = syscall(SYS_clone, CLONE_NEWUSER | SIGCHLD, 0, 0, 0, 0);
        return child == 0 ? 0 : report(child);
    }
    if (IS("ptrace")) return report(ptrace(PTRACE_TRACEME, 0, 0, 0));
    if (IS("trace-init")) return report(ptrace(PTRACE_SEIZE, 1, 0, 0));
    /* The rest pass arguments that the kernel itself would refuse, with another error than the filter's. */
    if (IS("clone3")) return report(syscall(SYS_clone3, NULL, 0));
    if (IS("keyctl")) return report(syscall(SYS_keyctl, -1, 0, 0, 0, 0));
    if (IS("mount")) return report(syscall(SYS_mount, NULL, NULL, NULL, 0, NULL));
    if (IS("setns")) return report(setns(-1, 0));
    if (IS("tiocsti")) return report(syscall(SYS_ioctl, -1, TIOCSTI | 1UL << 32, "x"));
    return 2;
}
