//! How long one piece of work takes.

use std::time::Duration;

use serde_json::json;

use crate::client::{Piped, Secure, Server};
use crate::machine::{Machine, TRUE, cordon, run, tools};
use crate::report::{chart, race};

const SANDLOCK: &str = r#"
import os, sys
from sandlock import Sandbox
for _ in sys.stdin:
    assert Sandbox(fs_readable=["/usr", "/lib", "/lib64", "/etc"], fs_writable=[os.getcwd()]).run(["/usr/bin/true"]).success
    print('{"result": {}}', flush=True)
"#;

pub fn cold() {
    let machine = Machine::lived_in("cold");
    let empty = Machine::new("empty");
    let start = |machine: &Machine, flags: &[&str]| {
        run(&mut machine.command(&[&[&*cordon(), "run"], flags, &["--", TRUE]].concat()))
    };
    race(
        300,
        &mut [
            ("bare spawn", 1, &mut || run(&mut machine.command(&[TRUE]))),
            ("bubblewrap", 1, &mut || run(&mut machine.bubblewrap())),
            ("cordon run", 1, &mut || start(&machine, &[])),
            ("cordon run, with a flag", 3, &mut || {
                start(&machine, &["--timeout", "9"])
            }),
            ("cordon run, empty home", 3, &mut || start(&empty, &[])),
        ],
    );
}

/// `CORDON_BENCH_CHART` names a file for the chart.
pub fn calls() {
    let machine = Machine::lived_in("calls");
    let tools = tools();
    let exec = || json!({ "argv": [TRUE] });
    machine.write("Work/project/file", &"sixteen letters\n".repeat(256));
    machine.write("srt.json", r#"{"network": {"allowedDomains": [], "deniedDomains": []}, "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []}}"#);
    let mut piped = Piped::cordon(&machine);
    let mut reader = Piped::cordon(&machine);
    let mut secure = Secure::start(&machine);
    let mut shell = Piped::start(
        machine
            .command(&[&format!("{tools}/peers/bin/mcp-shell-server")])
            .env("ALLOW_COMMANDS", "true"),
    );
    let mut sandlock =
        Piped::spawn(&mut machine.command(&[&format!("{tools}/peers/bin/python"), "-c", SANDLOCK]));
    let node = format!("{tools}/node/bin/node");
    let srt = format!("{tools}/srt/node_modules/.bin/srt");
    let settings = machine.home.join("srt.json");
    // It puts files into its workspace, so it has one of its own.
    let apart = Machine::new("srt");

    let medians = race(
        600,
        &mut [
            ("bare spawn", 1, &mut || run(&mut machine.command(&[TRUE]))),
            ("bubblewrap", 1, &mut || run(&mut machine.bubblewrap())),
            ("cordon exec, stdio", 1, &mut || {
                drop(piped.call("exec", exec()))
            }),
            ("cordon exec, TLS", 1, &mut || {
                drop(secure.call("exec", exec()))
            }),
            ("cordon file_read", 2, &mut || {
                drop(reader.call("file_read", json!({ "path": "file" })))
            }),
            ("mcp-shell-server", 5, &mut || {
                drop(shell.call(
                    "shell_execute",
                    json!({ "command": ["true"], "directory": machine.project }),
                ))
            }),
            ("sandlock", 5, &mut || drop(sandlock.call("", json!({})))),
            ("sandbox-runtime", 40, &mut || {
                run(&mut apart.command(&[
                    &node,
                    &srt,
                    "--settings",
                    settings.to_str().unwrap(),
                    TRUE,
                ]))
            }),
        ],
    );
    std::env::var_os("CORDON_BENCH_CHART")
        .into_iter()
        .for_each(|file| std::fs::write(file, chart(&medians)).unwrap());
}

/// `CORDON_BENCH_OTHER` names another build to compare this one with.
pub fn home() {
    let other = std::env::var("CORDON_BENCH_OTHER").unwrap_or_else(|_| cordon());
    let machines = [
        Machine::lived_in("other"),
        Machine::lived_in("lived-in"),
        Machine::new("empty"),
    ];
    let mut others = Piped::start(&mut machines[0].command(&[&other, "serve"]));
    let mut lived_in = Piped::cordon(&machines[1]);
    let mut empty = Piped::cordon(&machines[2]);
    let exec = |client: &mut Piped| drop(client.call("exec", json!({ "argv": [TRUE] })));
    race(
        400,
        &mut [
            ("bare spawn", 1, &mut || {
                run(&mut machines[2].command(&[TRUE]))
            }),
            ("other build, lived-in home", 1, &mut || exec(&mut others)),
            ("exec, lived-in home", 1, &mut || exec(&mut lived_in)),
            ("exec, empty home", 1, &mut || exec(&mut empty)),
        ],
    );
    let start = |build: &str| run(&mut machines[1].command(&[build, "run", TRUE]));
    race(
        400,
        &mut [
            ("other build, cold", 1, &mut || start(&other)),
            ("cordon run, cold", 1, &mut || start(&cordon())),
        ],
    );
}

pub fn remote() {
    let near = Machine::new("near");
    let far = Machine::new("far");
    let keys = near.home.display();
    let home = far.home.display();
    let user = near.shell("id -un");
    near.shell("cd; ssh-keygen -qt ed25519 -N '' -f key");
    near.write("sshd", &format!("ListenAddress 127.0.0.1:2222\nHostKey {keys}/key\nAuthorizedKeysFile {keys}/key.pub\nSetEnv HOME={home}\nStrictModes no\nPermitUserRC no\nPidFile none\n"));
    near.write("ssh", &format!("User {user}\nPort 2222\nIdentityFile {keys}/key\nIdentitiesOnly yes\nUserKnownHostsFile {keys}/known\nStrictHostKeyChecking accept-new\n"));
    near.write(
        ".config/cordon/hosts.toml",
        &format!(
            "[hosts.far]\nssh = '127.0.0.1'\nssh_options = ['-F', '{keys}/ssh']\nprogram = '{}'",
            cordon()
        ),
    );
    let config = format!("{keys}/ssh");
    let socket = format!("{keys}/master");
    let ssh = |rest: &[&str]| {
        near.command(
            &[
                &["/usr/bin/ssh", "-F", &config, "-S", &socket, "127.0.0.1"],
                rest,
            ]
            .concat(),
        )
    };
    let _sshd = Server(
        near.command(&["/usr/sbin/sshd", "-D", "-f", &format!("{keys}/sshd")])
            .spawn()
            .unwrap(),
    );
    std::thread::sleep(Duration::from_millis(500));
    let _master = Server(ssh(&["-M", "-N"]).spawn().unwrap());
    std::thread::sleep(Duration::from_secs(1));
    run(&mut ssh(&["-O", "check"]));

    let mut client = Piped::cordon(&near);
    race(
        100,
        &mut [
            ("ssh over a ControlMaster", 1, &mut || {
                run(&mut ssh(&[TRUE]))
            }),
            ("cordon exec on a host", 1, &mut || {
                drop(client.call("exec", json!({ "host": "far", "argv": [TRUE] })))
            }),
        ],
    );
}

pub fn history() {
    let stored = |count: u32| {
        let machine = Machine::new(&format!("stored-{count}"));
        Piped::cordon(&machine).call("exec", json!({ "argv": [TRUE] }));
        let copies = format!(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})"
        );
        let fill = format!(
            "{copies} INSERT INTO jobs SELECT NULL, abs(random()) % 40000 + i * 40000, owner, client, tool, command, cwd, view, server, started, ended, bytes, run FROM n, jobs WHERE serial = 1 ON CONFLICT DO NOTHING;
             {copies} INSERT INTO audit SELECT NULL, time, owner, client, tool, arguments, server, detail FROM n, audit WHERE id = 1"
        );
        rusqlite::Connection::open(machine.home.join(".local/state/cordon/cordon.db"))
            .unwrap()
            .execute_batch(&fill)
            .unwrap();
        (Piped::cordon(&machine), machine)
    };
    let mut few = stored(1000);
    let mut many = stored(100_000);
    for (tool, arguments) in [("exec", json!({ "argv": [TRUE] })), ("job_list", json!({}))] {
        race(
            150,
            &mut [
                (&format!("{tool}, 1,000 jobs"), 1, &mut || {
                    drop(few.0.call(tool, arguments.clone()))
                }),
                (&format!("{tool}, 100,000 jobs"), 1, &mut || {
                    drop(many.0.call(tool, arguments.clone()))
                }),
            ],
        );
    }
}
