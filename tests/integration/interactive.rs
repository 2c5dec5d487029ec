//! Jobs that have a terminal, and `job_input`.

use serde_json::{Value, json};

use crate::support::{Client, Host, status_of};

fn start(client: &mut Client, script: &str) -> Value {
    client
        .call(
            "exec",
            json!({ "script": script, "cwd": "project", "tty": true }),
        )
        .ok()
}

fn input(client: &mut Client, run: &Value, mut arguments: Value) -> crate::support::Reply {
    arguments["job_id"] = run["job_id"].clone();
    client.call("job_input", arguments)
}

#[test]
fn a_question_is_answered() {
    let host = Host::new();
    let mut client = host.serve();
    // Its last letter is how a web token begins.
    let run = start(
        &mut client,
        "stty size; read -p 'Your name' name; echo \"hello $name\"; cat; exit 3",
    );
    assert_eq!(
        [&run["state"], &run["stdout"]],
        ["running", "40 120\nYour name"]
    );
    let answer = input(&mut client, &run, json!({ "text": "you\n" })).ok();
    assert_eq!(
        [&answer["state"], &answer["stdout"]],
        ["running", "you\nhello you\n"]
    );
    assert_eq!(answer.get("screen"), None);
    assert_eq!(
        input(
            &mut client,
            &run,
            json!({ "text": "a", "eof": true, "until": "never" })
        )
        .ok()["exit_code"],
        3
    );
    input(&mut client, &run, json!({ "text": "late" })).refused("conflict", "has ended");
    assert!(
        host.cli(["audit", "--json"])
            .succeeds()
            .contains(r#""text":"you\n""#)
    );
}

#[test]
fn until_is_not_met_by_the_echo_and_ctrl_c_interrupts() {
    let host = Host::new();
    let mut client = host.serve();
    let run = start(&mut client, "PS1='> ' sh -i");
    let typed = json!({ "text": "true\nsleep 0.7; echo; echo done; sleep 60\n", "until": "done" });
    assert!(
        input(&mut client, &run, typed).ok()["stdout"]
            .as_str()
            .unwrap()
            .ends_with("\ndone\n")
    );
    input(&mut client, &run, json!({ "text": "\u{3}", "until": "> " })).ok();
    // From a shell too, through the job's server.
    host.cli(["job", "input", run["job_id"].as_str().unwrap(), "exit 7"])
        .succeeds();
    assert_eq!(client.on_job("job_wait", &run).ok()["exit_code"], 7);
}

#[test]
fn git_stages_one_hunk() {
    let host = Host::new();
    host.outside(
        "seq 40 > a && git add a && git commit -qm a && sed -i 's/^1$/one/; s/^40$/forty/' a",
    )
    .succeeds();
    let mut client = host.serve();
    let run = start(&mut client, "git add -p");
    input(
        &mut client,
        &run,
        json!({ "text": "n\n", "until": "(2/2)" }),
    )
    .ok();
    input(
        &mut client,
        &run,
        json!({ "text": "y\n", "until": "never" }),
    )
    .ok();
    host.outside("git diff --cached | grep '^+[a-z]'")
        .succeeds_with("+forty");
}

#[test]
fn the_screen_has_what_a_person_would_see_and_no_secret() {
    let host = Host::new();
    let secret = host.write("/secret", "made-up-secret");
    host.config(&format!("secrets.KEY.file = '{secret}'"));
    let mut client = host.serve();
    let script = r"stty -echo; printf '\e[?1049h\e[Hold\e[2;3Hmade-\e[1mup-secret\e[Hnew\e[6n'; read -d R place
        read; printf '\e[?1049l%s' ${place#??}; read";
    let run = start(&mut client, script);
    assert_eq!(run["screen"], "new\n  [REDACTED]");
    let after = input(&mut client, &run, json!({ "text": "\n" })).ok();
    assert_eq!(
        (after.get("screen"), &after["stdout"]),
        (None, &json!("1;4"))
    );
}

#[test]
fn input_that_can_not_be_taken_is_refused_and_does_not_pile_up() {
    let host = Host::new();
    let mut client = host.serve();
    let plain = json!({ "job_id": client.background("cat; sleep 60") });
    input(&mut client, &plain, json!({ "text": "a" })).refused("invalid_argument", "tty");
    host.cli(["job", "input", plain["job_id"].as_str().unwrap(), "a"])
        .fails_with("takes no input");

    let deaf = start(&mut client, "printf x; sleep 60");
    input(&mut client, &deaf, json!({})).refused("invalid_argument", "text");
    input(&mut client, &deaf, json!({ "text": "a".repeat(5000) })).refused("too_large", "4095");
    let flood = json!({ "text": "a line\n".repeat(100_000), "wait": 0 });
    input(&mut client, &deaf, flood.clone()).ok();
    let memory = |client: &Client| status_of(client.server.0.id() as i32, "RssAnon").unwrap();
    let before = memory(&client);
    for _ in 0..60 {
        input(&mut client, &deaf, flood.clone()).refused("busy", "has not read");
    }
    assert!(memory(&client) < before + 30_000);
}

#[test]
fn input_obeys_the_settings_of_exec() {
    let host = Host::new();
    let mut client = host.serve();
    let run = start(&mut client, "printf x; cat");
    for (settings, code) in [
        ("confirm = true", "declined"),
        ("enabled = false", "not_allowed"),
    ] {
        host.config(&format!("tools.exec.{settings}"));
        input(&mut host.serve(), &run, json!({ "text": "no\n" })).refused(code, "");
    }
    host.config("");
    input(
        &mut host.serve(),
        &run,
        json!({ "text": "yes\n", "eof": true }),
    )
    .ok();
    assert_eq!(
        client.on_job("job_wait", &run).ok()["stdout"],
        "xyes\nyes\n"
    );
}

#[test]
fn a_line_that_would_be_cut_is_refused_however_it_arrives() {
    let host = Host::new();
    let mut client = host.serve();
    let line = |length| "x".repeat(length);
    let exec = |stdin| json!({ "script": "touch ran; head -1 | wc -c", "cwd": "project", "tty": true, "stdin": stdin, "wait": 30 });
    client
        .call("exec", exec(line(4096) + "\n"))
        .refused("too_large", "would cut");
    assert!(!host.exists("ran"));
    let fits = client.call("exec", exec(line(4095) + "\n")).ok();
    assert!(fits["stdout"].as_str().unwrap().ends_with("4096\n"));

    let run = start(&mut client, "stty -echo; printf '> '; head -1 | wc -c");
    input(&mut client, &run, json!({ "text": line(3000), "wait": 0 })).ok();
    input(&mut client, &run, json!({ "text": line(3000) })).refused("too_large", "would cut");
    input(&mut client, &run, json!({ "text": "\n", "until": "3001" })).ok();

    // The program that gets the second line is not the one that has set the terminal.
    let run = start(
        &mut client,
        "stty -icanon -echo; printf '> '; head -1 | wc -c",
    );
    let pasted = format!("cat\n{}\n", line(9000));
    input(&mut client, &run, json!({ "text": pasted })).refused("too_large", "would cut");
    input(
        &mut client,
        &run,
        json!({ "text": line(9000) + "\n", "until": "9001" }),
    )
    .ok();
}

#[test]
fn keys_follow_the_terminals_mode_and_a_menus_choice_is_told() {
    let host = Host::new();
    let mut client = host.serve();
    let script = r"stty raw -echo; printf ready; head -c 3 > normal
        printf '\033[?1h\033[?1049h\033[HOpen\r\n\033[7m Save as \033[m\r\nQuit'; head -c 5 > application";
    let job = client
        .call(
            "exec",
            json!({ "script": script, "cwd": "project", "tty": true, "wait": 0 }),
        )
        .ok()["job_id"]
        .take();
    client
        .call("job_wait", json!({ "job_id": job, "until": "ready" }))
        .ok();
    client
        .call("job_input", json!({ "job_id": job, "keys": ["Dwn"] }))
        .refused("invalid_argument", "is no key");
    let menu = client
        .call(
            "job_input",
            json!({ "job_id": job, "keys": ["Down"], "until": "Quit" }),
        )
        .ok();
    let mut status = || client.call("job_status", json!({ "job_id": job })).ok();
    crate::support::eventually("the choice is shown", || {
        status()["highlighted"] == json!(["row 2: Save as", "cursor: row 3, column 5"])
    });
    assert_eq!(menu["state"], "running");
    client
        .call(
            "job_input",
            json!({ "job_id": job, "text": "x", "keys": ["Down", "Enter"] }),
        )
        .ok();
    client.call("job_wait", json!({ "job_id": job })).ok();
    assert_eq!(
        [host.read("normal"), host.read("application")],
        ["\x1b[B", "x\x1bOB\r"]
    );
}
