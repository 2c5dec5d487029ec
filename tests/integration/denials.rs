//! A refusal says how to allow it, and doing as it says works.

use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::support::{Host, Terminal, WebServer};

#[test]
fn a_path_outside_the_view_is_named_whether_or_not_the_host_has_it() {
    let host = Host::new();
    let present = host.write("/outside/yes", "text");
    let absent = host.path("/outside/not");
    let mut client = host.serve();
    let denials =
        [&present, &absent].map(|path| client.exec(&format!("cat {path}"))["denials"].clone());
    assert_eq!(
        denials[0].to_string().replace("/yes", "/not"),
        denials[1].to_string()
    );
    assert_eq!(
        (&denials[0][0]["kind"], &denials[0][0]["target"]),
        (&json!("read"), &json!(present))
    );
    assert!(client.exec("cat missing /usr/bin/missing; /bin/missing")["denials"].is_null());

    let line = denials[0][0]["hint"]
        .as_str()
        .unwrap()
        .split('`')
        .nth(1)
        .unwrap();
    host.profile("command", &format!("extends = 'command'\n[files]\n{line}"));
    host.run(["cat", &present]).succeeds_with("text");
}

#[test]
fn a_read_only_path_is_named_with_what_would_allow_the_write() {
    let host = Host::new();
    host.write("../other/file", "");
    host.write("deploy/file", "");
    host.profile(
        "command",
        "extends = 'command'\nfiles.protect = ['$workspace/deploy']",
    );
    let mut client = host.serve();
    let mut hint = |script| {
        client.exec(script)["denials"][0]["hint"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    assert!(hint("touch deploy/file").contains("out of `protect`"));
    assert!(hint("rm .git/config").contains("git on the host obeys it"));
    assert!(hint("echo 1 > ../other/new").contains("start it in that project"));
}

#[test]
fn renaming_a_folder_with_bulk_under_review_names_the_way_round() {
    let host = crate::frozen::with_bulk();
    host.outside("mv target src").succeeds();
    host.run(["--review", "git", "mv", "src", "lib"])
        .fails_with("use `mv OLD NEW`");
    host.run([
        "--review",
        "sh",
        "-c",
        "mv src lib && git add -A && git status -s | grep -c ^R",
    ])
    .succeeds_with("2");
}

#[test]
fn cordon_run_prints_denials_after_the_output_on_any_kind_of_stream() {
    let host = Host::new();
    let script = "echo 1; cat /srv/x; echo 2; echo 3 >&2";
    let merged = host.outside(&format!(
        "$CORDON run -- sh -c '{script}' >log 2>&1; grep -v WARN log | cut -c1-27"
    ));
    merged.succeeds_with("1\ncat: /srv/x: No such file o\n2\n3\ncordon: read denial: /srv/x");

    let terminal = Terminal::new(&host);
    terminal.press(&format!("$CORDON run -- sh -c '{script}'\n"));
    terminal.expect("3\r\ncordon: read denial: /srv/x");
}

#[test]
fn allow_adds_a_host_keeps_the_file_as_it_was_and_reaches_a_running_server() {
    let host = Host::new();
    let web = WebServer::start();
    let before = "\u{feff}# Mine\r\nextends = 'command' # the shipped one\r\n\r\n[network]\r\nallow = [\r\n  'a.example.com', # first\r\n]\r\n";
    host.profile("command", before);
    let mut client = host.serve();
    let fetch = format!("git ls-remote http://{}/x", web.address);
    let refused = client.exec(&fetch);
    assert!(
        refused["denials"][0]["target"] == web.address && web.requests().is_empty(),
        "{refused}"
    );

    let answer = |text: &str| {
        let mut allow = host.cordon(["allow", "--from", refused["job_id"].as_str().unwrap()]);
        let mut allow = allow
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        allow
            .stdin
            .take()
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap();
        String::from_utf8(allow.wait_with_output().unwrap().stderr).unwrap()
    };
    assert!(answer("").contains(&format!("refused {}", web.address)));
    assert_eq!(host.read("~/.config/cordon/profiles/command.toml"), before);
    answer("y\n");
    assert!(client.exec(&fetch)["denials"].is_null() && !web.requests().is_empty());

    host.cli(["allow", "B.example.com", "a.example.com:443"])
        .succeeds();
    let added = format!(
        "# first\r\n  \"{}\",\r\n  \"b.example.com\",\r\n",
        web.address
    );
    assert_eq!(
        host.read("~/.config/cordon/profiles/command.toml"),
        before.replace("# first\r\n", &added)
    );
}

#[test]
fn allow_extends_a_shipped_profile_and_leaves_a_broken_file_alone() {
    let host = Host::new();
    host.cli(["explain", "--profile", "claude", "connect", "example.com"])
        .exits(1);
    host.cli(["allow", "example.com", "--profile", "claude"])
        .succeeds();
    host.cli(["explain", "--profile", "claude", "connect", "example.com"])
        .succeeds();
    assert_eq!(
        host.cli(["profile", "show", "claude", "--json"]).json()["agent"]["program"],
        "claude"
    );

    host.profile("command", "[network");
    host.cli(["allow", "example.com"])
        .fails_with("command.toml:1");
    assert_eq!(
        host.read("~/.config/cordon/profiles/command.toml"),
        "[network"
    );
    host.cli(["allow", "example.com", "--profile", "onlin"])
        .fails_with("the nearest is `online`");
}

#[test]
fn a_missing_engine_sudo_and_an_earlier_calls_scratch_file_get_true_hints() {
    let host = Host::new();
    let mut client = host.serve();
    let no_daemon = "Cannot connect to the Docker daemon at unix:///var/run/docker.sock. Is the docker daemon running?";
    client.exec("echo 1 > /tmp/earlier");
    for (script, kind, hint) in [
        (
            &*format!("echo '{no_daemon}' >&2"),
            "container",
            "no container engine",
        ),
        ("sudo -n true", "package", "cordon pkg add"),
        ("cat /tmp/earlier", "read", "scratch folder"),
    ] {
        let denials = client.exec(script)["denials"].take();
        assert!(
            denials[0]["kind"] == kind && denials.to_string().contains(hint),
            "{denials}"
        );
    }
}
