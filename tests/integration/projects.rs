//! `[projects."DIR"]`: rules that hold for one project, with any profile.

use serde_json::json;

use crate::support::{Client, Host, WebServer};

/// The project, a linked work tree of it and another repository, each with a `.env`.
fn neighbours(rules: &str) -> Host {
    let host = Host::new();
    host.outside(
        "echo .env > .gitignore; git add .; git commit -qm first; git worktree add -q ../linked
         git init -q ../other; for it in project linked other; do echo of-$it > ../$it/.env; done",
    )
    .succeeds();
    host.config(&format!("roots = ['~/Work']\n{rules}"));
    host
}

fn exec(client: &mut Client, cwd: &str, script: &str) -> serde_json::Value {
    client
        .call("exec", json!({ "script": script, "cwd": cwd }))
        .ok()
}

#[test]
fn grants_hold_in_the_project_its_views_and_work_trees_and_for_writers_only() {
    let host = neighbours(
        "tools.exec.profiles = ['readonly']
         [projects.'~/Work/project']\nenv.set.MARK = 'granted'
         [projects.'~/Work/other']\nenv.set.OTHER = 'other'",
    );
    host.write("inner/file", "");
    host.outside("ln -s project ../alias").succeeds();
    let mut client = host.serve();
    for (arguments, wanted) in [
        (json!({ "cwd": "project" }), "granted"),
        (json!({ "cwd": "project/inner" }), "granted"),
        (json!({ "cwd": "alias" }), "granted"),
        (json!({ "cwd": "linked" }), "granted"),
        (json!({ "cwd": "project", "review": true }), "granted"),
        (json!({ "cwd": "other" }), "other"),
        (json!({ "cwd": "." }), ""),
        (json!({}), ""),
        (json!({ "cwd": "project", "profile": "readonly" }), ""),
        (json!({ "cwd": "other", "also": ["project"] }), ""),
        (json!({ "cwd": "project", "also": ["other"] }), ""),
    ] {
        let mut arguments = arguments;
        arguments["script"] = "printf %s $MARK$OTHER".into();
        assert_eq!(
            client.call("exec", arguments.clone()).ok()["stdout"],
            wanted,
            "{arguments}"
        );
    }
    host.inside("echo $MARK").succeeds_with("granted");
    host.run(["--env", "MARK=flag", "sh", "-c", "echo $MARK"])
        .succeeds_with("flag");
}

#[test]
fn a_call_over_two_projects_gets_the_grants_that_they_share_and_both_restrictions() {
    let host = neighbours(
        "[projects.'~/Work/project']\nenv.set = { BOTH = 'both', ONE = 'one' }
         [projects.'~/Work/other']\nenv.set.BOTH = 'both'\nreview = true",
    );
    let run = host
        .run([
            "--json",
            "--also",
            "../other",
            "sh",
            "-c",
            "echo $BOTH$ONE | tee new",
        ])
        .json();
    assert_eq!(
        (&run["stdout"], &run["review"]),
        (&json!("both\n"), &json!("pending"))
    );
    assert!(!host.exists("new"));
}

#[test]
fn what_a_project_hides_or_protects_holds_wherever_a_call_starts() {
    let host = neighbours(
        "[projects.'~/Work/project']\nfiles = { hide = ['$workspace/.env'], protect = ['$workspace/**/*.lock'] }",
    );
    host.write("deep/a.lock", "kept");
    let mut client = host.serve();
    for cwd in ["project", "linked", "other", "."] {
        let run = exec(&mut client, cwd, "cat ~/Work/{project,linked,other}/.env");
        assert_eq!(run["stdout"], "of-other\n", "{run}");
        assert!(
            run["denials"][0]["hint"]
                .as_str()
                .unwrap()
                .contains("[projects.\"~/Work/project\"]")
        );
    }
    let mut read = |path: &str| client.call("file_read", json!({ "path": path }));
    read("linked/.env").refused("access_denied", "hidden");
    read("other/.env").ok();
    let run = exec(
        &mut client,
        ".",
        "echo x | tee project/deep/a.lock other/a.lock",
    );
    assert_eq!(
        [host.read("deep/a.lock"), host.read("../other/a.lock")],
        ["kept", "x\n"],
        "{run}"
    );
    host.run([
        "--read",
        "..",
        "--cwd",
        "../other",
        "cat",
        "../project/.env",
    ])
    .fails_with("denied");
    let view = client.review("cat .env 2>&1 || true");
    assert!(view["stdout"].as_str().unwrap().contains("denied"));
}

#[test]
fn a_project_can_demand_review_and_lower_limits_but_not_turn_review_off() {
    let host = neighbours(
        "tools.exec.profiles = ['careful', 'readonly']
         [projects.'~/Work/project']\nreview = true\nlimits.max_timeout = 7
         [projects.'~/Work/other']\nreview = false",
    );
    host.profile("careful", "extends = 'command'\nreview = true");
    let mut client = host.serve();
    for cwd in ["project", "linked"] {
        assert_eq!(exec(&mut client, cwd, "touch new")["review"], "pending");
    }
    let careful = json!({ "script": "touch new", "cwd": "other", "profile": "careful" });
    assert_eq!(client.call("exec", careful).ok()["review"], "pending");
    let write = |path: &str| json!({ "path": path, "content": "x" });
    client
        .call("file_write", write("project/new"))
        .refused("not_allowed", "review");
    client.call("file_write", write("other/new")).ok();
    let above = exec(
        &mut client,
        ".",
        "touch project/new linked/new other/second",
    );
    assert!(
        above["denials"].to_string().contains("demands review"),
        "{above}"
    );
    assert!(!host.exists("new") && !host.exists("../linked/new") && host.exists("../other/second"));
    for (cwd, is_cut) in [("project", true), ("other", false)] {
        let run = json!({ "script": "true", "cwd": cwd, "profile": "readonly", "timeout": 60 });
        assert_eq!(
            client.call("exec", run).ok()["notes"]
                .to_string()
                .contains("max_timeout"),
            is_cut
        );
    }
}

#[test]
fn no_rename_or_link_gives_a_run_another_projects_grants() {
    let host = neighbours(
        "[projects.'~/Work/project']\nenv.set.MARK = 'granted'
         [projects.'~/Work/absent']\nenv.set.MARK = 'granted'
         [projects.'~/Work/link']\nenv.set.MARK = 'granted'
         [projects.'~/Work/other/part']\nenv.set.MARK = 'granted'",
    );
    host.outside("mkdir ../plain ../target ../other/part; ln -s target ../link")
        .succeeds();
    let mut client = host.serve();
    let moved = exec(
        &mut client,
        ".",
        "mv project away; rm link; mv plain absent",
    );
    assert!(
        host.exists(".git") && host.exists("../link") && host.exists("../absent"),
        "{moved}"
    );
    for (cwd, why) in [
        ("absent", "made that folder"),
        ("link", "the link"),
        ("other/part", "gets all of"),
    ] {
        let cwd = format!("../{cwd}");
        let run = host
            .run(["--json", "--cwd", &cwd, "sh", "-c", "echo $MARK"])
            .json();
        assert!(
            run["stdout"] == "\n" && run["notes"].to_string().contains(why),
            "{run}"
        );
    }
    assert_eq!(exec(&mut client, "absent", "echo $MARK")["stdout"], "\n");
    let note = moved["notes"]
        .as_array()
        .unwrap()
        .iter()
        .find_map(|it| it.as_str()?.split_once("by removing "));
    std::fs::remove_file(note.unwrap().1).unwrap();
    assert_eq!(
        exec(&mut client, "absent", "echo $MARK")["stdout"],
        "granted\n"
    );
}

#[test]
fn allow_opens_a_host_for_one_project_and_the_denial_offers_that_first() {
    let host = neighbours("# Mine.\n").with_probe();
    let server = WebServer::start();
    let address = format!("127.0.0.1:{}", server.port);
    let fetch = format!(
        r"printf 'CONNECT {address} HTTP/1.0\r\n\r\nGET / HTTP/1.0\r\n\r\n' | probe talk ${{HTTP_PROXY##*:}}"
    );
    let mut client = host.serve();
    let hint = exec(&mut client, "linked", &fetch)["denials"][0]["hint"].clone();
    let wanted = format!(
        "`cordon allow {address} --project` in {}, or `cordon allow",
        host.project
    );
    assert!(hint.as_str().unwrap().contains(&wanted), "{hint}");

    for answer in ["added", "already"] {
        let said = host.outside(&format!("cd ../linked; $CORDON allow {address} --project"));
        assert!(said.succeeds().contains(answer));
    }
    let config = host.read("~/.config/cordon/config.toml");
    let table = format!("[projects.\"~/Work/project\"]\nnetwork.allow = [\"{address}\"]\n");
    assert!(
        config.contains("# Mine.") && config.contains(&table),
        "{config}"
    );
    assert!(exec(&mut client, "project", &fetch)["denials"].is_null());
    assert!(exec(&mut client, "other", &fetch)["denials"].is_array());
    let explained = host.cli(["explain", "connect", &address, "--profile", "claude"]);
    assert!(
        explained
            .succeeds()
            .contains("from [projects.\"~/Work/project\"]")
    );
    host.outside("cd ..; $CORDON allow example.com --project")
        .fails_with("no project");
}

#[test]
fn profile_show_names_the_source_of_each_rule_and_is_a_profile() {
    let host = neighbours(
        "[projects.'~/Work/project']\nnetwork.allow = ['a.example.com']
         [projects.'~/Work/other']\nnetwork.allow = ['b.example.com']\nfiles.hide = ['$workspace/.env']",
    );
    let own = host.profile("command", "extends = 'command'\nlimits.timeout = 5");
    let shown = host.cli(["profile", "show", "command"]);
    let hidden = format!(
        "# [projects.\"~/Work/other\"]\n    \"{}/other/.env\"",
        host.root
    );
    for wanted in [
        "# [projects.\"~/Work/project\"]\n    \"a.example.com:443\"",
        "# shipped profile base\n    \"/usr\"",
        &hidden,
        &format!("  # {own}"),
    ] {
        assert!(shown.succeeds().contains(wanted), "{wanted}: {shown:?}");
    }
    assert!(!shown.stdout.contains("b.example.com"));
    host.cli(["profile", "check", &host.write("/copy.toml", &shown.stdout)])
        .succeeds();
}

#[test]
fn a_project_with_a_key_of_profiles_alone_is_refused_at_its_line() {
    let host = Host::new();
    for (table, cause) in [
        ("[projects.'~/a']\nextends = 'online'", "`extends`"),
        ("[projects.'~/a']\nhost.proc = true", "[host]"),
        ("[projects.'~/a']\nagent.program = 'a'", "[agent]"),
        ("[projects.'~/Work/*']", "is a pattern"),
        ("[projects.app]", "must start with"),
    ] {
        host.config(&format!("\n{table}"));
        host.run(["true"])
            .fails_with(cause)
            .fails_with("config.toml:2");
    }
}

#[test]
fn a_work_tree_that_is_moved_keeps_its_restrictions_and_loses_its_grants() {
    let host = neighbours(
        "[projects.'~/Work/project']\nfiles.hide = ['$workspace/.env']\nenv.set.GRANT = 'yes'\nlimits.timeout = 77",
    );
    let mut client = host.serve();
    assert_eq!(
        exec(&mut client, "linked", "echo $GRANT")["stdout"],
        "yes\n"
    );
    host.outside("mv ../linked ../moved; mkdir ../moved/inner")
        .succeeds();
    for cwd in ["other", "moved", "moved/inner"] {
        let run = exec(
            &mut client,
            cwd,
            "echo $GRANT; cat ~/Work/{moved,other}/.env",
        );
        assert_eq!(run["stdout"], "\nof-other\n", "{cwd}: {run}");
    }
    let notes = exec(&mut client, "moved", "true")["notes"].to_string();
    assert!(notes.contains("git worktree repair"), "{notes}");
    let shown = host.outside("cd ../moved; $CORDON profile show command");
    assert!(shown.succeeds().contains("77"), "{shown:?}");
}

#[test]
fn a_table_whose_folder_is_gone_is_told_of() {
    let host = neighbours("[projects.'~/Work/other']\nfiles.hide = ['$workspace/.env']");
    let said = || host.run(["true"]).stderr + &host.cli(["doctor"]).stdout;
    assert!(!said().contains("has no effect"));
    host.outside("mv ../other ../renamed").succeeds();
    assert_eq!(said().matches("has no effect").count(), 2, "{}", said());
}
