//! What a sandbox can't do, each next to a control that can.

use std::os::unix::net::UnixListener;

use crate::support::{Host, Outcome, Process, eventually, is_root, status_of};

const ABSENT: &str = "No such file or directory";
const READ_ONLY: &str = "Read-only file system";

fn landlock_abi(host: &Host) -> u64 {
    host.run(["--json", "true"]).json()["sandbox"]["landlock_abi"]
        .as_u64()
        .unwrap()
}

#[test]
fn a_file_outside_the_roots_is_unreadable() {
    let host = Host::new();
    let secret = host.write("/outside/secret", "secret");

    host.run(["--read", &secret, "--", "cat", &secret])
        .succeeds_with("secret");
    host.run(["--", "cat", &secret]).fails_with(ABSENT);
    host.inside(&format!("ln -s {secret} link && cat link"))
        .fails_with(ABSENT);
}

#[test]
fn a_read_grant_is_read_only_in_every_way() {
    let host = Host::new();
    let file = host.write("/outside/file", "kept");
    for change in ["echo x >> $0", "chmod 600 $0", "touch $0"] {
        host.run(["--read", &file, "sh", "-c", change, &file])
            .fails_with(READ_ONLY);
    }
    assert_eq!(host.read("/outside/file"), "kept");
    host.run(["--write", &file, "sh", "-c", "echo x >> $0", &file])
        .succeeds();
    assert_eq!(host.read("/outside/file"), "keptx\n");
    host.inside("touch /usr/cordon-test").fails_with(READ_ONLY);
}

#[test]
fn landlock_holds_where_the_mounts_do_not() {
    let host = Host::new();
    let file = host.write("/outside/file", "kept");
    // Standard input leads to the host's own, writable mount.
    let reopen = "sh -c 'echo changed > /proc/self/fd/0'";
    host.outside(&format!("$CORDON run -- {reopen} < {file}"))
        .fails_with("Permission denied");
    assert_eq!(host.read("/outside/file"), "kept");
    host.outside(&format!("{reopen} < {file}")).succeeds();
    assert_eq!(host.read("/outside/file"), "changed\n");
}

#[test]
fn every_namespace_is_new_and_the_user_is_the_same() {
    let host = Host::new();
    let script =
        "for name in user mnt pid ipc uts cgroup net; do readlink /proc/self/ns/$name; done";
    let outside = host.outside(script);
    let inside = host.inside(script);
    assert_eq!(inside.succeeds().lines().count(), 7);
    assert!(
        inside
            .stdout
            .lines()
            .all(|namespace| !outside.succeeds().contains(namespace))
    );
    host.inside("id -u; id -g; uname -n")
        .succeeds_with(host.outside("id -u; id -g; uname -n").succeeds());
}

#[test]
fn no_capability_is_left_and_none_can_be_gained() {
    let status = Host::new()
        .inside("grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status | cut -f2 | tr '\n' ' '");
    status.succeeds_with(&format!("{}1 2", "0000000000000000 ".repeat(5)));
}

#[test]
fn dangerous_system_calls_are_refused() {
    let host = Host::new().with_probe();
    for call in [
        "unshare",
        "clone",
        "mount",
        "setns",
        "keyctl",
        "tiocsti",
        "ptrace",
        "socket 40 0",
        "socket 16 15",
    ] {
        assert_ne!(
            host.outside(&format!("exec probe {call}")).stdout,
            "EPERM\n",
            "{call}"
        );
        host.inside(&format!("probe {call}")).fails_with("EPERM");
    }
    host.outside("probe clone3").fails_with("EINVAL");
    host.inside("probe clone3").fails_with("ENOSYS");
    host.inside("probe socket 1 0 && probe socket 2 0 && probe socket 16 0")
        .succeeds();
}

#[test]
fn a_profile_can_allow_ptrace_but_never_of_init() {
    let host = Host::new().with_probe();
    host.profile("debug", "extends = 'command'\nsyscalls.allow = ['ptrace']");
    host.run(["--profile", "debug", "probe", "ptrace"])
        .succeeds_with("ok");
    host.run(["--profile", "debug", "probe", "trace-init"])
        .fails_with("EPERM");
}

#[test]
fn init_can_be_neither_read_nor_signalled() {
    let host = Host::new();
    host.inside("cat /proc/$$/cmdline > /dev/null && kill -0 $$")
        .succeeds();
    host.inside("cat /proc/1/environ")
        .fails_with("not permitted");
    host.inside("kill -KILL 1; kill -STOP 1; kill -TERM 1; echo alive")
        .succeeds_with("alive");
    if landlock_abi(&host) >= 6 {
        host.inside("kill -0 1").fails_with("not permitted");
    }
}

#[test]
fn a_command_never_meets_the_thread_that_built_its_files() {
    let host = Host::new();
    let mut run =
        Process::spawn(&mut host.cordon(["run", "--", "sh", "-c", "touch up; exec sleep 60"]));
    eventually("the command runs", || host.exists("up"));
    let init = run.children()[0];
    let shown = ["Threads", "CapPrm", "Seccomp"].map(|name| status_of(init, name));
    assert_eq!(shown, [Some(1), Some(0), Some(2)]);
    run.signal(nix::sys::signal::Signal::SIGTERM);
    run.exit_code();
}

#[test]
fn no_descriptor_or_signal_setting_is_inherited() {
    let host = Host::new();
    let report = "sh -c 'ls /proc/$$/fd; grep -E \"Sig(Ign|Blk)\" /proc/$$/status; true'";
    let setting = "trap '' USR1 PIPE; exec 7< /dev/null;";
    let control = host.outside(&format!("{setting} {report}"));
    assert!(
        control.stdout.contains("7\n") && !control.stdout.contains("SigIgn:\t0000000000000000")
    );
    host.outside(&format!("{setting} $CORDON run -- ls /proc/self/fd"))
        .succeeds_with("0\n1\n2\n3");
    let signals = host.outside(&format!(
        "{setting} $CORDON run -- grep -E 'Sig(Ign|Blk)' /proc/self/status"
    ));
    signals.succeeds_with("SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000");
}

#[test]
fn only_named_variables_get_in() {
    let host = Host::new();
    let run = |flags: &[&str]| {
        let mut command = host.cordon(
            [
                &["run"],
                flags,
                &["sh", "-c", "echo $MADE_UP/$LC_TIME/$CORDON_SERVE_TOKEN"],
            ]
            .concat(),
        );
        Outcome::of(
            command
                .env("MADE_UP", "key")
                .env("LC_TIME", "C")
                .env("CORDON_SERVE_TOKEN", "token"),
        )
    };
    run(&[]).succeeds_with("/C/");
    run(&["--env", "MADE_UP", "--env", "CORDON_SERVE_TOKEN"]).succeeds_with("key/C/");
    run(&["--env", "MADE_UP=a=b"]).succeeds_with("a=b/C/");
}

#[test]
fn scratch_is_fresh_and_everything_else_is_kept_or_fails() {
    let host = Host::new();
    let mark = format!("mark-{}", std::process::id());
    host.inside(&format!("touch ~/{mark} /tmp/{mark} /dev/shm/{mark} kept"))
        .succeeds();
    assert!(host.exists("kept") && !host.exists(&format!("~/{mark}")));
    for folder in ["~", "/tmp", "/dev/shm"] {
        host.inside(&format!("ls {folder}/{mark}"))
            .fails_with(ABSENT);
    }
    for folder in ["..", "/", "/run", "/dev", "/etc", &host.path("/")] {
        host.inside(&format!("touch {folder}/{mark}"))
            .fails_with(READ_ONLY);
    }
}

#[test]
fn tool_chains_and_the_git_identity_are_visible_but_not_their_credentials() {
    let host = Host::new();
    host.script("~/.cargo/bin/tool", "echo cargo");
    host.script("~/.local/share/mise/installs/node/22/bin/node", "echo mise");
    host.script(
        "~/.local/share/mise/shims/shimmed",
        "exec ~/.local/share/mise/installs/node/22/bin/node",
    );
    host.inside("tool; shimmed; git config user.name; mkdir ~/.cargo/new")
        .succeeds_with("cargo\nmise\nTest");
    for secret in [
        "~/.cargo/credentials.toml",
        "~/.git-credentials",
        "~/.config/git/credentials",
        "~/.ssh/id",
        "~/.bashrc",
    ] {
        host.write(secret, "made up");
        host.outside(&format!("cat {secret}")).succeeds();
        host.inside(&format!("cat {secret}")).fails_with(ABSENT);
    }
}

#[test]
fn the_secrets_of_etc_are_unreadable_even_as_root() {
    let host = Host::new();
    host.inside("test -r /etc/passwd").succeeds();
    host.outside("test -e /etc/shadow").succeeds();
    host.inside("test -r /etc/shadow").exits(1);
    host.run(["--read", "/etc", "test", "-r", "/etc/shadow"])
        .exits(1);
}

#[test]
fn proc_is_read_only() {
    let host = Host::new();
    host.outside("echo name > /proc/self/comm").succeeds();
    host.inside("echo name > /proc/self/comm")
        .fails_with(READ_ONLY);
    host.inside("test -r /proc/sys/kernel/hostname && test ! -w /proc/sys/kernel/hostname")
        .succeeds();
}

#[test]
fn as_root_someone_elses_workspace_is_refused() {
    let host = Host::new();
    host.inside("true").succeeds();
    if is_root() {
        std::os::unix::fs::chown(&host.project, Some(1234), None).unwrap();
        host.inside("true")
            .fails_with("run cordon as its owner")
            .exits(125);
    } else {
        // For anyone else, ordinary permissions decide.
        host.run(["--cwd", "/usr/share", "touch", "cordon-test"])
            .fails_with("Permission denied");
    }
}

#[test]
fn a_socket_of_the_host_does_not_answer() {
    let host = Host::new().with_probe();
    let outside = host.path("/socket");
    let in_project = host.path("socket");
    let _listeners = [&outside, &in_project].map(|path| UnixListener::bind(path).unwrap());
    host.outside(&format!("probe unix {outside} && probe unix socket"))
        .succeeds();

    host.run(["probe", "unix", &outside]).fails_with("ENOENT");
    host.inside("probe unix own listen && probe unix /tmp/own listen")
        .succeeds();
    host.run(["probe", "unix", "socket"]).fails_with("EACCES");

    let mut client = host.serve();
    // Before ABI 9, it is covered a moment after it has been bound.
    let script = "while probe unix later; do sleep 0.02; done";
    let call = client.begin_paused(&host, "true", script);
    let _later = UnixListener::bind(host.path("later")).unwrap();
    let run = client.resume(&host, call);
    assert!(
        run["stdout"].as_str().unwrap().ends_with("EACCES\n"),
        "{run}"
    );
}

#[test]
fn a_run_in_the_home_folder_gets_all_but_its_dot_entries() {
    let host = Host::new();
    host.write("~/notes", "one\n");
    host.write("~/.ssh/id", "made up");
    host.script("~/.cargo/bin/tool", "echo tool");
    let run = |script: &str| host.run(["--cwd", &host.home, "sh", "-c", script]);

    run("echo two >> notes && echo new > Work/new && touch $HOME/scratch").succeeds();
    assert_eq!(
        (host.read("~/notes"), host.read("~/Work/new")),
        ("one\ntwo\n".into(), "new\n".into())
    );
    assert!(!host.exists("~/scratch"));
    run("$HOME/.cargo/bin/tool; git config user.name").succeeds_with("tool\nTest");
    run("cat .ssh/id").fails_with(ABSENT);
    run("touch new").fails_with(READ_ONLY);
    run("touch .bashrc").fails_with(READ_ONLY);

    let above = |script: &str| host.run(["--cwd", &host.path("/"), "sh", "-c", script]);
    above("touch beside-home && cat home/notes").succeeds_with("one\ntwo");
    above("cat home/.ssh/id").fails_with(ABSENT);
    above("mv home moved").fails_with("busy");
}

#[test]
fn the_root_of_the_file_system_is_never_granted() {
    let host = Host::new();
    host.run(["--cwd", "/", "true"])
        .fails_with("can't be a root")
        .exits(125);
    for path in ["/", "/proc", "/run", "/dev"] {
        host.run(["--read", path, "true"])
            .fails_with("a sandbox has its own")
            .exits(125);
    }
}
