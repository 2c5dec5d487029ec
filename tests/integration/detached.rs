//! A detached job has a process of its own, and outlasts whoever has asked for it.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::agents::obedient;
use crate::support::{Client, Host, Process, Terminal, eventually};

/// It also ends by itself, so that a test which fails leaves nothing behind for long.
const WAITING: &str =
    "touch began; timeout 120 sh -c 'until test -e go; do sleep 0.02; done'; echo done";

fn detach(client: &mut Client, host: &Host, mut arguments: Value) -> Value {
    for (key, value) in [
        ("script", json!(WAITING)),
        ("cwd", json!("project")),
        ("wait", json!(0)),
    ] {
        arguments
            .as_object_mut()
            .unwrap()
            .entry(key)
            .or_insert(value);
    }
    arguments["detach"] = true.into();
    let run = client.call("exec", arguments).ok();
    eventually("it has begun", || host.exists("began"));
    run
}

/// The processes that hold a FIFO of a detached job.
fn processes(host: &Host) -> Vec<i32> {
    let find = "for mark in ~/.local/state/cordon/servers/*.detached; do \
        test -e $mark && find /proc/[0-9]*/fd -lname ${mark%.detached} 2> /dev/null | cut -d / -f 3 | uniq; done";
    host.outside(find)
        .stdout
        .lines()
        .map(|pid| pid.parse().unwrap())
        .collect()
}

fn state(host: &Host, run: &Value) -> Value {
    let id = run["job_id"].as_str().unwrap();
    host.cli(["job", "show", id, "--json"]).json()["state"].take()
}

#[test]
fn it_outlasts_its_server_and_an_upgrade_and_is_followed_from_the_next() {
    let host = Host::new();
    host.outside("cp $CORDON ~/old").succeeds();
    let mut client = Client::start(
        host.command(host.path("~/old"))
            .args(["serve", "--root", &host.root]),
    );
    let plain = json!({ "job_id": client.background("sleep 600") });
    let run = detach(
        &mut client,
        &host,
        json!({ "script": "touch began; read line; echo got-$line", "tty": true }),
    );
    host.outside("rm ~/old").succeeds();
    client.server.signal(Signal::SIGKILL);
    client.server.exit_code();
    assert_eq!(
        [state(&host, &plain), state(&host, &run)],
        ["interrupted", "running"]
    );

    let mut client = host.serve();
    client
        .call(
            "job_input",
            json!({ "job_id": run["job_id"], "text": "it\n" }),
        )
        .ok();
    let ended = client.on_job("job_wait", &run).ok();
    assert_eq!(ended["stdout"], "it\ngot-it\n");
    assert_eq!(ended["changes"][0]["path"], "began");
    eventually("its process has gone", || processes(&host).is_empty());
    let audit = host.cli(["audit", "--json"]).stdout;
    let own = Vec::from_iter(audit.lines().filter(|line| line.contains("\"detach\"")));
    assert!(own.len() == 1 && own[0].contains("\"exited\""), "{audit}");
}

#[test]
fn a_short_one_gives_its_result_and_a_refusal_its_cause() {
    let host = Host::new();
    let mut client = host.serve();
    let mut call = |arguments| client.call("exec", arguments);
    assert_eq!(
        call(json!({ "script": "echo hi", "detach": true })).ok()["stdout"],
        "hi\n"
    );
    call(json!({ "argv": ["absent"], "detach": true })).refused("not_found", "absent");
    call(json!({ "argv": ["true"], "detach": true, "service": true }))
        .refused("invalid_argument", "service");
    let timed = call(json!({ "argv": ["sleep", "60"], "detach": true, "timeout": 0.2 })).ok();
    assert_eq!(timed["state"], "timed_out");

    host.config("jobs.detach = false");
    host.serve()
        .call("exec", json!({ "argv": ["true"], "detach": true }))
        .refused("not_allowed", "[jobs]");
}

#[test]
fn it_holds_a_place_on_every_server_until_it_is_killed_or_its_process_dies() {
    let host = Host::new();
    host.config("jobs.max_running = 1");
    let mut earlier = host.serve();
    for dies in [false, true] {
        let run = detach(&mut host.serve(), &host, json!({}));
        let another = json!({ "argv": ["true"], "wait": 0 });
        for client in [&mut earlier, &mut host.serve()] {
            client
                .call("exec", another.clone())
                .refused("busy", "max_running");
        }
        match dies {
            true => kill(Pid::from_raw(processes(&host)[0]), Signal::SIGKILL).unwrap(),
            false => drop(earlier.on_job("job_kill", &run).ok()),
        }
        assert_eq!(earlier.exec("rm began")["exit_code"], 0);
        assert_eq!(
            state(&host, &run),
            if dies { "interrupted" } else { "killed" }
        );
        let sandbox = format!(
            "grep -ls 'until test -e g[o]' /proc/*/cmdline | xargs -r dirname | \
            xargs -r -I_ readlink _/cwd | grep -qx {}",
            host.project
        );
        eventually("its sandbox has gone", || {
            host.outside(&sandbox).code == Some(1)
        });
    }
}

#[test]
fn a_revoked_token_ends_it_after_its_server_has_gone() {
    let host = Host::new();
    let mut server = host.serve_http();
    let token = host
        .cli(["token", "add", "guest", "--access", "exec", "--json"])
        .json();
    let arguments = json!({ "script": WAITING, "wait": 0, "detach": true });
    let run = server
        .call_as(token["token"].as_str().unwrap(), "exec", arguments)
        .ok();
    host.cli(["drain"]).succeeds();
    assert_eq!(server.process.exit_code(), Some(0));
    assert_eq!(state(&host, &run), "running");
    host.cli(["token", "revoke", "guest"]).succeeds();
    eventually("it has ended", || state(&host, &run) == "cancelled");
}

#[test]
fn a_drain_of_all_waits_for_it() {
    let host = Host::new();
    let run = detach(&mut host.serve(), &host, json!({}));
    host.cli(["drain", "--all", "--timeout", "0.3"]).exits(124);
    let mut drain = Process::spawn(&mut host.cordon(["drain", "--all"]));
    host.write("go", "");
    assert_eq!(drain.exit_code(), Some(0));
    assert_eq!(state(&host, &run), "exited");
}

#[test]
fn a_service_is_drained_only_once_it_has_ended_since_systemd_would_end_it() {
    let host = Host::new();
    let token = "made-up-token-of-the-service";
    let mut command = host.cordon(["serve", "--http", "127.0.0.1:0"]);
    command
        .env("NOTIFY_SOCKET", host.path("~/systemd"))
        .env("CORDON_SERVE_TOKEN", token);
    let server = crate::support::HttpServer::start(&host, &mut command, token);
    let arguments = json!({ "script": WAITING, "wait": 0, "detach": true });
    server.call_as(token, "exec", arguments).ok();
    host.cli(["drain", "--timeout", "0.3"]).exits(124);
    host.write("go", "");
    host.cli(["drain"]).succeeds();
}

#[test]
fn it_is_confirmed_once_and_no_secret_is_fetched_again() {
    let host = obedient("");
    let fetch = host.script(
        "~/.local/bin/fetch",
        "echo x >> ~/fetched; echo made-up-secret",
    );
    host.config(&format!(
        "secrets.KEY.command = ['{fetch}']\ntools.mine_execute.confirm = true"
    ));
    let job = host.cli([
        "agent",
        "mine",
        "--detach",
        &format!("{WAITING} made-up-secret"),
    ]);
    let mut attached = host.cordon(["job", "attach", job.succeeds().trim()]);
    host.write("go", "");
    let shown = crate::support::Outcome::of(&mut attached);
    assert!(
        shown.succeeds().contains("done") && !shown.stdout.contains("made-up"),
        "{shown:?}"
    );
    assert_eq!(host.read("~/fetched"), "x\n");
}

#[test]
fn a_terminal_is_left_and_taken_up_again_with_its_screen_keys_and_size() {
    let host = obedient("");
    let terminal = Terminal::new(&host);
    terminal.press("$CORDON agent mine --detach --timeout 120\n");
    eventually("the terminal is raw", || terminal.is_raw());
    terminal.press("printf '\\033]52;c;YQ==\\007first-%s\\n' screen\r");
    terminal.expect("first-screen");
    terminal.press("\x1d");
    terminal.expect("come back with");
    drop(terminal);

    let terminal = Terminal::new(&host);
    terminal.press("$CORDON job attach last\n");
    terminal.expect("first-screen");
    terminal.resize(31, 97);
    terminal.press("until stty size | grep -q 97; do sleep 0.02; done; stty size | tr ' ' x\r");
    terminal.expect("31x97");
    terminal.press("exit 3\r");
    terminal.expect("exited 3");
    eventually("the terminal is as it was", || !terminal.is_raw());
}
