//! An agent gets a checkpoint at each request to its model.

use super::*;
use crate::agents::obedient;
use crate::support::{Outcome, Terminal, WebServer};

#[test]
fn each_request_after_a_change_gets_a_checkpoint_to_go_back_to_or_to_start_from() {
    let web = WebServer::answering(|_| (200, String::new()));
    let api = format!(
        "[agent.api]\nupstream = 'http://{}'\nurl_env = 'URL'\nkeys = [{{ secret = 'KEY' }}]",
        web.address
    );
    let host = obedient(&api).with_probe();
    let ask = r"printf 'POST / HTTP/1.0\r\n\r\n' | probe talk ${URL##*:} > /dev/null";
    let work = format!(
        "{ask}; echo one > file; git add file; git commit -qm one; {ask}; {ask}; echo two > file; {ask}; \
         git commit -qam two; touch last"
    );
    let agent = |args: &[&str]| {
        let mut command = host.cordon(["agent", "mine"].into_iter().chain(args.iter().copied()));
        Outcome::of(command.env("KEY", "made-up-key"))
    };
    let steps = || {
        let list = host.cli(["checkpoint", "list", "--json"]).json();
        let all = list["checkpoints"].as_array().unwrap().iter();
        Vec::from_iter(all.map(|it| {
            (
                it["step"].as_u64().unwrap(),
                it["id"].as_str().unwrap().to_owned(),
            )
        }))
    };
    agent(&[&work]).succeeds();
    let [(4, _), (2, first), (0, _)] = &steps()[..] else {
        panic!("{:?}", steps());
    };

    let fork = agent(&[
        "--from",
        first,
        "--json",
        "cat file; git log --format=%s; git status -s; ls; touch other",
    ])
    .json();
    assert_eq!(
        (&fork["stdout"], &fork["changes"][0]["path"]),
        (&json!("one\none\nfile\n"), &json!("other")),
        "{fork:#}"
    );
    assert_eq!(
        (host.read("file"), host.exists("other")),
        ("two\n".into(), false)
    );
    host.cli(["checkpoint", "restore", first]).succeeds();
    host.cli(["job", "apply", "last"]).succeeds();
    host.outside("cat file; git log --format=%s; git status -s")
        .succeeds_with("one\none\n?? other");

    let terminal = Terminal::new(&host);
    terminal.press("KEY=made-up-key $CORDON agent mine; echo code-$?\n");
    crate::support::eventually("the terminal is raw", || terminal.is_raw());
    terminal.press(&format!("rm file; {ask}; exit 5\r"));
    terminal.expect("code-5");
    assert_eq!(steps()[0].0, 1);
    host.cli(["job", "undo", "last"]).succeeds();
    assert_eq!(host.read("file"), "one\n");
}
