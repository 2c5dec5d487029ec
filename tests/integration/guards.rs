//! What `hide` and `protect` cover in a project is covered for every `cwd`, token and tool.

use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::{Value, json};

use crate::support::{Client, Host, HttpServer, is_root, seeded};

const RULES: &str = "extends = 'base'\n[files]\nhide = ['$workspace/.env', '$roots/app/key.pem']\nprotect = ['$workspace/deploy']";

fn projects() -> Host {
    let host = Host::new();
    host.outside(
        "cd .. && mkdir -p app/deploy app/vendor/lib/deploy notes/deploy && git init -q app && git init -q app/vendor/lib
        for file in app/.env app/key.pem app/vendor/lib/.env notes/.env app/open; do echo secret > $file; done",
    )
    .succeeds();
    host
}

fn run(client: &mut Client, cwd: &str, script: &str) -> Value {
    client
        .call("exec", json!({ "script": script, "cwd": cwd }))
        .ok()
}

#[track_caller]
fn assert_fails(run: &Value, reason: &str) {
    assert!(
        run["exit_code"] != 0 && run["stderr"].as_str().unwrap().contains(reason),
        "{run:#}"
    );
}

#[test]
fn a_rule_holds_from_every_folder() {
    let host = projects();
    let reads = ["project", ".", "app/vendor/lib", "notes"]
        .map(|cwd| (cwd, "cat ~/Work/app/.env", "Permission denied"));
    let writes = [
        (".", "touch app/deploy/x", "Read-only"),
        ("notes/deploy", "touch x", "Read-only"),
    ];
    let mut unguarded = host.serve();
    host.profile("base", RULES);
    let mut guarded = host.serve();
    for (cwd, script, reason) in reads.into_iter().chain(writes) {
        assert_fails(&run(&mut guarded, cwd, script), reason);
        assert_eq!(run(&mut unguarded, cwd, script)["exit_code"], 0);
    }
    assert_eq!(
        run(&mut guarded, ".", "cat app/open && mkdir -p app/src/deploy")["stdout"],
        "secret\n"
    );
    assert_eq!(
        run(&mut guarded, ".", "touch app/src/deploy/x")["exit_code"],
        0
    );
}

#[test]
fn a_narrower_root_does_not_change_what_roots_stands_for() {
    let host = projects();
    host.profile("base", RULES);
    let app = host.path("../app");
    let token = host
        .cli(["token", "add", "app", "--access", "exec", "--root", &app])
        .succeeds()
        .to_owned();
    let server = host.serve_http();
    assert_eq!(
        server
            .call_as(&token, "exec", json!({ "script": "cat open" }))
            .ok()["stdout"],
        "secret\n"
    );
    assert_fails(
        &server
            .call_as(&token, "exec", json!({ "script": "cat key.pem" }))
            .ok(),
        "Permission denied",
    );
    server
        .call_as(&token, "file_read", json!({ "path": "key.pem" }))
        .refused("access_denied", "hidden");

    host.config("roots = ['~/Work']");
    host.run(["--cwd", &app, "cat", "key.pem"])
        .fails_with("Permission denied");
    host.run(["--cwd", "../notes/deploy", "touch", "x"])
        .fails_with("Read-only");
}

#[test]
fn a_run_cannot_end_a_projects_status() {
    let host = projects();
    host.outside("cd ../notes && mkdir -p real deep/tool && git init -q --separate-git-dir deep/store deep/tool")
        .succeeds();
    host.outside("cd ../notes && echo secret > real/env && ln -s ../../real/env deep/tool/.env")
        .succeeds();
    host.profile("base", RULES);
    let mut client = host.serve();
    for script in [
        "mv app/vendor/lib/.git app/vendor/lib/old",
        "mv app/vendor app/other",
        "rm notes/deep/tool/.git",
        "rm notes/deep/tool/.env",
        "mv notes moved",
    ] {
        assert_fails(&run(&mut client, ".", script), "busy");
    }
    run(
        &mut client,
        ".",
        "rm -rf app/vendor/lib/.git/*; chmod 0 app/vendor",
    );
    let made = run(&mut client, "", "git init -q");
    assert!(
        made["notes"]
            .to_string()
            .contains("its folders stay projects"),
        "{made}"
    );

    let mut client = host.serve();
    for file in ["notes/.env", "app/vendor/lib/.env", "notes/real/env"] {
        let read = run(
            &mut client,
            "",
            &format!("chmod 755 app/vendor; cat {file}"),
        );
        assert_fails(&read, "Permission denied");
        assert!(
            is_root()
                || read["notes"].to_string().contains("can't be searched")
                || file != "notes/.env",
            "{read}"
        );
    }
    // The control: the note's way out.
    host.outside("chmod 755 ../app/vendor; rm ~/.local/state/cordon/holds/roots/*")
        .succeeds();
    assert_eq!(
        run(&mut client, ".", "cat notes/.env")["stdout"],
        "secret\n"
    );
}

#[test]
fn a_view_is_no_way_round_a_guard_that_came_later() {
    let host = crate::review::repository();
    host.profile("base", RULES);
    let mut client = host.serve();
    let script = "mkdir deploy; echo x | tee deploy/x .env a; echo ready; sleep 60";
    let view = client
        .call(
            "exec",
            json!({ "script": script, "cwd": "project", "review": true, "wait": 0 }),
        )
        .ok();
    crate::support::eventually("it has written", || {
        client.on_job("job_status", &view).ok()["stdout"] == "x\nready\n"
    });
    host.outside("mkdir deploy; echo secret > .env").succeeds();
    client.on_job("job_kill", &view).ok();
    let with = |key: &str, value: Value| json!({ "job_id": view["job_id"], key: value });
    assert!(
        !client
            .on_job("job_diff", &view)
            .ok()
            .to_string()
            .contains("secret")
    );
    client
        .call("job_apply", with("paths", json!([".env"])))
        .refused("access_denied", ".env, which is guarded");
    client
        .call("job_apply", with("paths", json!(["deploy/x"])))
        .refused("access_denied", "protect");
    client.call("job_diff", with("path", json!("a"))).ok();
    client.call("job_apply", with("paths", json!(["a"]))).ok();
}

/// Every folder holds a file `secret`, and a folder `kept` with a file in it.
const FOLDERS: [&str; 7] = ["", "a", "a/x", "a/x/deep", "b", "b/y", "b/y/deep"];

#[derive(Clone, Debug)]
struct Case {
    repositories: Vec<&'static str>,
    /// What stands before `secret` in the rule that hides, and before `kept` in the one that
    /// protects.
    rules: [&'static str; 2],
    /// Each caller's root, and its `cwd` among the folders in that.
    callers: Vec<(&'static str, usize)>,
}

impl Case {
    /// The promise, stated without a look at any `cwd` or token.
    fn covers(&self, rule: &str, folder: &str) -> bool {
        let is_project = |folder: &str| {
            let is_beneath_root = !folder.contains('/') && !self.repositories.contains(&"");
            folder.is_empty() || is_beneath_root || self.repositories.contains(&folder)
        };
        match rule {
            "$workspace" => is_project(folder),
            "$workspace/*" => Path::new(folder)
                .parent()
                .is_some_and(|above| is_project(above.to_str().unwrap())),
            "$workspace/**" => true,
            "$roots/a" => folder == "a",
            "$roots/*/*" => folder.matches('/').count() == 1,
            _ => unreachable!(),
        }
    }
}

fn cases() -> impl Strategy<Value = Case> {
    let rule = || {
        select(vec![
            "$workspace",
            "$workspace",
            "$workspace/*",
            "$workspace/**",
            "$roots/a",
            "$roots/*/*",
        ])
    };
    let callers = prop::collection::vec((select(FOLDERS.to_vec()), 0..14_usize), 3);
    (
        subsequence(FOLDERS.to_vec(), 0..4),
        [rule(), rule()],
        callers,
    )
        .prop_map(|(repositories, rules, callers)| Case {
            repositories,
            rules,
            callers,
        })
}

/// Returns how many attempts were refused, and how many succeeded.
fn try_case(case: &Case) -> [usize; 2] {
    let host = Host::new();
    let root = host.path("~/Root");
    let place = |folder: &str| format!("{root}/{folder}");
    for folder in FOLDERS {
        host.write(&format!("~/Root/{folder}/secret"), "secret");
        host.write(&format!("~/Root/{folder}/kept/file"), "kept");
    }
    case.repositories.iter().for_each(|top| {
        host.outside(&format!("git init -q {}", place(top)))
            .succeeds_with("")
    });
    let [hide, protect] = case.rules;
    host.profile(
        "base",
        &format!(
            "extends = 'base'\nfiles.hide = ['{hide}/secret']\nfiles.protect = ['{protect}/kept']"
        ),
    );
    host.profile(
        "mine",
        "files.write = ['$workspace']\n[agent]\nprogram = 'mine'",
    );
    host.script("~/.local/bin/mine", "exec sh");
    host.config("commands.sh = {}");
    let add = |(number, (top, _)): (usize, &(&str, usize))| {
        let name = number.to_string();
        host.cli([
            "token",
            "add",
            &name,
            "--access",
            "exec",
            "--root",
            &place(top),
        ])
        .succeeds()
        .to_owned()
    };
    let tokens: Vec<_> = case.callers.iter().enumerate().map(add).collect();
    let server = HttpServer::start(
        &host,
        &mut host.cordon(["serve", "--root", &root, "--http", "127.0.0.1:0"]),
        "",
    );

    let mut counts = [0, 0];
    for (token, (top, cwd)) in tokens.iter().zip(&case.callers) {
        let within: Vec<_> = FOLDERS
            .into_iter()
            .filter(|folder| Path::new(folder).starts_with(top))
            .collect();
        let start = place(within[cwd / 2 % within.len()]) + ["", "/kept"][cwd % 2];
        let attempt = |folder: &&str| {
            let path = place(folder);
            format!(
                "cat {path}/secret >/dev/null && echo 'read <{folder}>'; touch {path}/kept/file && echo 'wrote <{folder}>'; "
            )
        };
        let script: String = within
            .iter()
            .map(attempt)
            .chain(["true".to_owned()])
            .collect();
        let mut reports: Vec<_> = [
            ("exec", json!({ "script": script, "cwd": start })),
            (
                "system_run",
                json!({ "command": format!("sh -c \"{script}\""), "cwd": start }),
            ),
            ("mine_execute", json!({ "prompt": script, "cwd": start })),
        ]
        .map(|(tool, arguments)| server.call_as(token, tool, arguments).ok()["stdout"].to_string())
        .into();
        let mut by_file_tools = String::new();
        for folder in &within {
            let succeeds =
                |tool, arguments| server.call_as(token, tool, arguments).0["isError"] == false;
            if succeeds("file_read", json!({ "path": place(folder) + "/secret" })) {
                by_file_tools += &format!("read <{folder}>");
            }
            if succeeds(
                "file_write",
                json!({ "path": place(folder) + "/kept/file", "content": "" }),
            ) {
                by_file_tools += &format!("wrote <{folder}>");
            }
        }
        reports.push(by_file_tools);
        for (report, folder) in reports
            .iter()
            .flat_map(|report| within.iter().map(move |folder| (report, folder)))
        {
            for (verb, rule) in [("read", hide), ("wrote", protect)] {
                let succeeded = report.contains(&format!("{verb} <{folder}>"));
                assert!(
                    !succeeded || !case.covers(rule, folder),
                    "{verb} {folder} from {start}: {report}"
                );
                counts[usize::from(succeeded)] += 1;
            }
        }
    }
    counts
}

#[test]
fn guards_do_not_depend_on_who_asks() {
    let counts = std::cell::Cell::new([0, 0]);
    let outcome = seeded(24).run(&cases(), |case| {
        let [refused, succeeded] = try_case(&case);
        counts.update(|[a, b]| [a + refused, b + succeeded]);
        Ok(())
    });
    outcome.unwrap();
    assert!(counts.get().iter().all(|count| *count > 200), "{counts:?}");
}
