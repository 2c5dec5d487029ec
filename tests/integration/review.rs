//! Review runs leave the workspace alone until their changes are applied.

use serde_json::{Value, json};

use crate::support::{Host, Terminal, eventually};

pub fn repository() -> Host {
    let host = Host::new();
    let files = "mkdir -p src/deep docs && echo one > a && echo two > src/b && echo three > src/deep/c && echo d > docs/d";
    host.outside(&format!(
        "{files} && echo 'target/\n*.log' > .gitignore && git add . && git commit -qm first"
    ))
    .succeeds();
    host
}

/// As in `modified a, added b`.
pub fn listed(result: &Value) -> String {
    let changes = result["changes"].as_array().unwrap().iter();
    let line = |change: &Value| {
        format!(
            "{} {}",
            change["kind"].as_str().unwrap(),
            change["path"].as_str().unwrap()
        )
    };
    changes.map(line).collect::<Vec<_>>().join(", ")
}

#[test]
fn three_parallel_runs_leave_the_repository_as_it_was_and_one_is_applied_and_undone() {
    let host = repository();
    let before = host.snapshot("", true);
    let mut client = host.serve();
    let calls = [1, 2, 3].map(|number| {
        let script = format!(
            "echo {number} >> a; rm -r docs; echo new > src/{number}; git add .; trap 'exit 0' INT; echo ready; while :; do sleep 0.02; done"
        );
        client.call("exec", json!({ "script": script, "cwd": "project", "review": true, "wait": 0 })).ok()
    });
    for run in &calls {
        eventually("it has made its changes", || {
            client.on_job("job_status", run).ok()["stdout"] == "ready\n"
        });
    }
    let runs = calls.map(|run| {
        client
            .call(
                "job_kill",
                json!({ "job_id": run["job_id"], "signal": "INT" }),
            )
            .ok();
        client.on_job("job_wait", &run).ok()
    });
    assert_eq!(listed(&runs[1]), "modified a, deleted docs/d, added src/2");
    assert_eq!(
        (&runs[1]["review"], host.snapshot("", true)),
        (&json!("pending"), before.clone())
    );

    assert_eq!(
        listed(&client.on_job("job_apply", &runs[1]).ok()),
        listed(&runs[1])
    );
    assert_eq!(
        (host.read("a"), host.read("src/2"), host.exists("docs")),
        ("one\n2\n".into(), "new\n".into(), false)
    );
    assert_eq!(
        client.on_job("job_status", &runs[1]).ok()["review"],
        "applied"
    );
    client
        .on_job("job_apply", &runs[0])
        .refused("conflict", "a, docs");

    assert_eq!(client.on_job("job_undo", &runs[1]).ok()["review"], "undone");
    assert_eq!(host.snapshot("", true), before);
    client
        .on_job("job_undo", &runs[1])
        .refused("invalid_argument", "nothing");
    client.on_job("job_apply", &runs[2]).ok();
    assert_eq!(host.read("a"), "one\n3\n");
    assert_eq!(
        client.on_job("job_discard", &runs[0]).ok()["review"],
        "discarded"
    );
    client
        .on_job("job_apply", &runs[0])
        .refused("not_found", "discarded");
}

#[test]
fn a_view_is_resumed_by_any_of_its_jobs_one_run_at_a_time() {
    let host = repository();
    let mut client = host.serve();
    let first = client.review("mkdir fresh; echo 1 > fresh/f; echo gone > brief");
    let resume = |run: &Value, script: &str| json!({ "resume": run["job_id"], "script": script });
    let second = client
        .call("exec", json!({ "resume": first["job_id"], "script": "cat f; rm ../brief", "cwd": "project/fresh" }))
        .ok();
    assert_eq!(
        (&second["stdout"], listed(&second)),
        (&json!("1\n"), "added fresh/f".into())
    );

    let running = client
        .call(
            "exec",
            json!({ "resume": second["job_id"], "script": "sleep 60", "wait": 0 }),
        )
        .ok();
    client
        .call("exec", resume(&first, "true"))
        .refused("busy", "in use");
    client
        .on_job("job_apply", &running)
        .refused("busy", "in use");
    client.on_job("job_kill", &running).ok();

    client.on_job("job_apply", &first).ok();
    let third = client
        .call("exec", resume(&first, "echo 2 >> fresh/f"))
        .ok();
    assert_eq!(
        (&third["review"], host.read("fresh/f")),
        (&json!("pending"), "1\n".into())
    );
    assert!(
        client.on_job("job_diff", &third).ok()["diff"]
            .as_str()
            .unwrap()
            .ends_with("\n 1\n+2\n")
    );
    client.on_job("job_apply", &third).ok();
    assert_eq!(host.read("fresh/f"), "1\n2\n");
    host.write("fresh/built", "");
    client.on_job("job_undo", &second).ok();
    assert!(!host.exists("fresh/f") && host.exists("fresh/built"));

    let plain = client.exec("true");
    client
        .call("exec", resume(&plain, "true"))
        .refused("invalid_argument", "no review run");
}

#[test]
fn git_applies_the_diff_to_the_same_effect() {
    let host = repository();
    let setup = r"printf '\0\1\2' > bin; ln -s a link; ln -s a was-link; printf 'x\r\ny\rz' > ends; : > empty; echo f > was-file
        seq 50000 > long; printf '\351t\351\n' > latin; git add . && git commit -qm more && cp -a . ../copy";
    host.outside(setup).succeeds();
    let mut client = host.serve();
    let run = client.review(
        r#"echo more >> a; chmod +x a src/b; rm -r src/deep docs empty was-link was-file; mkdir docs was-file; echo e > docs/e
        echo file > src/deep; echo g > was-file/g; echo h > was-link; ln -sfn src link; ln -s nowhere new-link; : > new-empty
        head -c 70000 /dev/urandom >> bin; printf 'x\r\nY\rz\n' > ends; sed -i 's/7$/seven/' long; printf '\351\n' >> latin
        for name in 'with space' '"quoted"' $'new\nline' $'\xff\xfe' 'café' '-dash' 'back\slash' $'tab\t'; do echo "$name" > "./$name"; done"#,
    );
    let mut patch = String::new();
    let mut offset = json!(0);
    let mut pages = 0;
    while !offset.is_null() {
        let page = client
            .call(
                "job_diff",
                json!({ "job_id": run["job_id"], "offset": offset }),
            )
            .ok();
        offset = page["next_offset"].clone();
        pages += 1;
        patch += page["diff"].as_str().unwrap();
    }
    assert!(pages > 2 && patch.contains("-7\n+seven\n"));
    assert_eq!(
        host.cli(["job", "diff", run["job_id"].as_str().unwrap()])
            .stdout,
        patch
    );
    let one = client
        .call(
            "job_diff",
            json!({ "job_id": run["job_id"], "path": "src/b" }),
        )
        .ok();
    assert_eq!(
        one["diff"],
        "diff --git a/src/b b/src/b\nold mode 100644\nnew mode 100755\n"
    );

    host.outside(&format!(
        "cd ../copy && git apply '{}'",
        host.write("/patch", patch)
    ))
    .succeeds();
    client
        .call(
            "job_apply",
            json!({ "job_id": run["job_id"], "paths": [r#""\377\376""#] }),
        )
        .ok();
    client.on_job("job_apply", &run).ok();
    assert_eq!(host.snapshot("", false), host.snapshot("../copy", false));
}

#[test]
fn ignored_files_are_counted_and_applied_only_when_named() {
    let host = repository();
    host.outside("echo 0 > kept.log && echo 0 > docs/old.log && git add -f kept.log")
        .succeeds();
    let mut client = host.serve();
    let run = client.review(
        "mkdir -p target/x; echo 1 | tee target/x/y src/z.log kept.log src/new own.tmp; echo '*.tmp' >> .gitignore; rm -r docs",
    );
    assert_eq!(
        listed(&run),
        "modified .gitignore, deleted docs/d, modified kept.log, added src/new"
    );
    assert_eq!(run["ignored_changes"], 4);
    assert_eq!(
        run["ignored_paths"],
        json!(["docs/old.log", "own.tmp", "src/z.log", "target"])
    );
    let named = client
        .call(
            "job_diff",
            json!({ "job_id": run["job_id"], "path": "docs/old.log" }),
        )
        .ok();
    assert!(named["diff"].as_str().unwrap().ends_with("\n-0\n"));
    let apply = |paths: Value| json!({ "job_id": run["job_id"], "paths": paths });

    let some = client.call("job_apply", apply(json!(["./src/"]))).ok();
    assert_eq!(
        (listed(&some), &some["review"]),
        ("added src/new".into(), &json!("pending"))
    );
    client
        .call("job_apply", apply(json!(["../x"])))
        .refused("not_found", "no change at");
    client
        .call("job_apply", apply(json!([])))
        .refused("invalid_argument", "empty");
    assert_eq!(client.on_job("job_apply", &run).ok()["review"], "applied");
    assert!(
        host.exists("docs/old.log")
            && !host.exists("docs/d")
            && !host.exists("target")
            && !host.exists("src/z.log")
    );

    client
        .call("job_apply", apply(json!(["target", "docs/old.log"])))
        .ok();
    assert_eq!(
        (host.read("target/x/y"), host.exists("docs/old.log")),
        ("1\n".into(), false)
    );
    client.on_job("job_undo", &run).ok();
    assert_eq!(
        (host.exists("target"), host.read("docs/old.log")),
        (false, "0\n".into())
    );
}

#[test]
fn files_that_the_host_may_run_are_flagged_and_never_cut_from_the_list() {
    let host = repository();
    let flagged = [
        ".Envrc",
        ".claude/settings.json",
        ".github/workflows/x.yml",
        ".mcp.json",
        "z/.vscode/tasks.json",
        "z/mise.toml",
    ];
    let script = format!(
        "for f in {} $(seq 200); do mkdir -p $(dirname $f); touch $f; done",
        flagged.join(" ")
    );
    let run = host.serve().review(&script);
    let changes = run["changes"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|change| change["runs_on_host"] == true);
    assert_eq!(
        changes
            .map(|change| change["path"].as_str().unwrap())
            .collect::<Vec<_>>(),
        flagged
    );
    assert_eq!(run["more_changes"], 106);
}

#[test]
fn commits_arrive_as_a_ref_and_nothing_else_of_git_does() {
    for place in ["project", "linked"] {
        let host = repository();
        host.outside("git worktree add -q ../linked").succeeds();
        let before = host.snapshot("", true);
        let mut client = host.serve();
        let script = "git switch -qc side && git commit -qm aside --allow-empty && git switch -q - &&
            echo 2 > a && git commit -qam inside && touch $(git rev-parse --git-common-dir)/planted && git init -q nested";
        let run = client
            .call(
                "exec",
                json!({ "script": script, "cwd": place, "review": true }),
            )
            .ok();
        assert_eq!(
            (&run["exit_code"], listed(&run)),
            (&json!(0), "modified a, added nested/".into()),
            "{run:#}"
        );
        assert_eq!(host.snapshot("", true), before);

        let id = run["job_id"].as_str().unwrap();
        let branches = host.outside("git branch -v").stdout;
        assert_eq!(
            client.on_job("job_apply", &run).ok()["ref"],
            format!("refs/cordon/{id}")
        );
        host.outside(&format!("git log --format=%s refs/cordon/{id}"))
            .succeeds_with("inside\nfirst");
        host.outside(&format!(
            "git log -1 --format=%s refs/cordon/branches/{id}/side"
        ))
        .succeeds_with("aside");
        assert_eq!(host.outside("git branch -v").stdout, branches);
        assert!(!host.exists(".git/planted") && !host.exists(&format!("../{place}/nested/.git")));
    }
}

#[test]
fn a_stash_is_kept_and_a_dropped_commit_is_not() {
    let host = repository();
    let mut client = host.serve();
    let run = client.review("echo bad > a; git commit -qam bad");
    let script = "git reset -q --hard HEAD~ && echo work > a && git stash -q";
    client
        .call("exec", json!({ "script": script, "resume": run["job_id"] }))
        .ok();
    assert!(client.on_job("job_apply", &run).ok()["ref"].is_null());
    host.outside(&format!(
        "git show refs/cordon/stash/{}:a",
        run["job_id"].as_str().unwrap()
    ))
    .succeeds_with("work");
}

#[test]
fn applying_one_run_while_another_is_at_work_is_no_conflict() {
    let host = repository();
    let mut client = host.serve();
    let script = "echo 1 | tee src/b src/new new; sleep 60";
    let slow = client
        .call(
            "exec",
            json!({ "script": script, "cwd": "project", "review": true, "wait": 0 }),
        )
        .ok();
    eventually("it has made its changes", || {
        client.on_job("job_status", &slow).ok()["stdout"] == "1\n"
    });
    let quick = client.review("echo 2 > src/other");
    client.on_job("job_apply", &quick).ok();
    client.on_job("job_kill", &slow).ok();
    assert_eq!(
        listed(&client.on_job("job_apply", &slow).ok()),
        "added new, modified src/b, added src/new"
    );
}

#[test]
fn every_other_path_is_read_only_and_the_profile_still_narrows() {
    let host = repository();
    host.write("../other/file", "");
    host.profile(
        "wide",
        "files = { write = ['$workspace', '~/Work'], hide = ['$workspace/src/deep'], protect = ['$workspace/docs'] }",
    );
    let run = |flags: &[&str], script| {
        host.run([&["--profile", "wide"], flags, &["sh", "-c", script]].concat())
    };
    run(&["--review"], "touch ../other/file").fails_with("Read-only file system");
    run(&[], "touch ../other/file").succeeds();
    run(&["--review"], "touch docs/d").fails_with("Read-only file system");
    run(&["--review"], "cat src/deep/c").fails_with("Permission denied");
    run(&["--review"], "echo 1 > src/b").succeeds();
    assert_eq!(host.read("src/b"), "two\n");

    host.run(["--profile", "readonly", "--review", "true"])
        .exits(125)
        .fails_with("writes the whole workspace");
    host.run(["--cwd", &host.home, "--review", "true"])
        .exits(125)
        .fails_with("holds the home folder");
}

#[test]
fn a_profile_can_demand_review() {
    let host = repository();
    host.profile("base", "extends = 'base'\nreview = true");
    host.profile(
        "mine",
        "files.write = ['$workspace']\nagent.program = 'mine'",
    );
    host.script("~/.local/bin/mine", "echo agent >> a; cat a");
    let before = host.snapshot("", true);
    let mut client = host.serve();

    let run = client
        .call(
            "exec",
            json!({ "script": "echo 1 > a", "cwd": "project", "review": false }),
        )
        .ok();
    let agent = client
        .call(
            "mine_execute",
            json!({ "prompt": "Go", "resume": run["job_id"] }),
        )
        .ok();
    assert_eq!(
        (&agent["agent"]["answer"], listed(&agent)),
        (&json!("1\nagent"), "modified a".into())
    );
    assert_eq!(
        listed(
            &client
                .call(
                    "system_run",
                    json!({ "command": "git rm -q a", "cwd": "project" })
                )
                .ok()
        ),
        "deleted a"
    );
    client
        .call("file_write", json!({ "path": "project/a", "content": "" }))
        .refused("not_allowed", "only under review");
    for args in [
        &["run", "rm", "a"][..],
        &["agent", "mine"],
        &["agent", "mine", "Go"],
    ] {
        assert!(
            host.cli(args.iter().copied())
                .exits(0)
                .stderr
                .contains("cordon job diff j-"),
            "{args:?}"
        );
    }
    host.run(["--profile", "readonly", "cat", "a"])
        .succeeds_with("one");
    assert_eq!(host.snapshot("", true), before);
}

#[test]
fn the_command_line_shows_applies_and_undoes() {
    let host = repository();
    let run = host
        .run([
            "--review",
            "--json",
            "sh",
            "-c",
            r"printf 'two\033[2J\n' > a; exit 3",
        ])
        .exits(3)
        .json();
    let id = run["job_id"].as_str().unwrap();
    assert!(
        host.cli(["job", "list"])
            .succeeds()
            .contains("exited 3, pending")
    );

    let terminal = Terminal::new(&host);
    terminal.press(&format!("PAGER='sed s/^/paged:/' $CORDON job diff {id}\n"));
    terminal.expect("paged:\x1b[31m-one\x1b[m");
    terminal.expect("paged:\x1b[32m+two\\u{1b}[2J\x1b[m");

    host.cli(["job", "apply", id, "a"])
        .succeeds_with(&format!("modified a\n{id}: applied"));
    assert_eq!(
        host.cli(["job", "undo", id, "--json"]).json()["review"],
        "undone"
    );
    assert_eq!(host.read("a"), "one\n");
    assert!(host.cli(["audit"]).succeeds().contains("cli job apply ok"));
    host.outside(&format!(
        "cd .. && rm -rf project && $CORDON job discard {id}"
    ))
    .succeeds();
}

#[test]
fn retention_spares_changes_until_they_are_applied_or_discarded() {
    let host = repository();
    let mut client = host.serve();
    let [pending, applied, discarded, _unchanged] =
        ["touch 1", "touch 2", "touch 3", "true"].map(|script| client.review(script));
    client.on_job("job_apply", &applied).ok();
    client.on_job("job_discard", &discarded).ok();

    host.config("jobs.keep = 0.001");
    let mut client = host.serve();
    let views = || {
        std::fs::read_dir(host.path("~/.local/state/cordon/views"))
            .unwrap()
            .count()
    };
    eventually("the others are removed", || views() == 1);
    assert_eq!(
        client.call("job_list", json!({})).ok()["jobs"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    client.on_job("job_apply", &pending).ok();
    eventually("that is removed too", || views() == 0);
    assert!(host.exists("1"));
}
