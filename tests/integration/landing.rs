//! Looking at a view while its run goes on, and landing it by a merge or on a branch.

use serde_json::{Value, json};

use crate::review::{listed, repository};
use crate::support::{Client, Host, Reply};

pub fn with_lines() -> Host {
    let host = repository();
    host.outside("seq 20 > lines && git add . && git commit -qm lines")
        .succeeds();
    host
}

pub fn merge(client: &mut Client, run: &Value) -> Reply {
    client.call(
        "job_apply",
        json!({ "job_id": run["job_id"], "merge": true }),
    )
}

pub fn branch(client: &mut Client, run: &Value, name: &str) -> Reply {
    client.call(
        "job_apply",
        json!({ "job_id": run["job_id"], "branch": name }),
    )
}

pub fn resume(client: &mut Client, run: &Value, script: &str) {
    let again = client
        .call("exec", json!({ "script": script, "resume": run["job_id"] }))
        .ok();
    assert_eq!(again["exit_code"], 0, "{again}");
}

/// Runs `script`, and then waits for a line to be typed.
pub fn paused(client: &mut Client, script: &str) -> Value {
    let script = format!("{script}; echo ready; read line; eval \"$line\"");
    let run = client
        .call(
            "exec",
            json!({ "script": script, "cwd": "project", "review": true, "tty": true, "wait": 0 }),
        )
        .ok();
    client
        .call(
            "job_wait",
            json!({ "job_id": run["job_id"], "until": "ready" }),
        )
        .ok()
}

pub fn go_on(client: &mut Client, run: &Value, script: &str) -> Value {
    client
        .call(
            "job_input",
            json!({ "job_id": run["job_id"], "text": format!("{script}\n") }),
        )
        .ok();
    client.on_job("job_wait", run).ok()
}

#[test]
fn a_diff_is_a_snapshot_while_the_run_goes_on_also_from_another_process() {
    let host = repository();
    let mut client = host.serve();
    let run = paused(&mut client, "echo early >> a; echo gone > brief");
    let id = run["job_id"].as_str().unwrap();
    let outside = host.cli(["job", "diff", id]);
    assert!(
        outside.succeeds().contains("+early") && outside.stderr.contains("snapshot"),
        "{outside:?}"
    );
    let diff = client.on_job("job_diff", &run).ok();
    assert!(
        diff["notes"].to_string().contains("snapshot")
            && listed(&diff) == "modified a, added brief",
        "{diff}"
    );
    client.on_job("job_apply", &run).refused("busy", "in use");
    client
        .call("exec", json!({ "script": "true", "resume": id }))
        .refused("busy", "");

    assert_eq!(
        listed(&go_on(&mut client, &run, "echo late >> a; rm brief")),
        "modified a"
    );
    let diff = client.on_job("job_diff", &run).ok();
    assert!(diff["diff"].as_str().unwrap().contains("+early\n+late") && diff["notes"].is_null());
}

#[test]
fn snapshots_of_a_busy_run_neither_fail_nor_change_its_result() {
    let host = repository();
    host.config("rate.per_second = 0");
    let mut client = host.serve();
    let script =
        "for n in $(seq 150); do mkdir -p t/u; seq 9 > t/u/$n; rm -r t; done; echo end > last";
    let run = client
        .call(
            "exec",
            json!({ "script": script, "cwd": "project", "review": true, "wait": 0 }),
        )
        .ok();
    while client.on_job("job_diff", &run).ok()["notes"].is_array() {}
    assert_eq!(listed(&client.on_job("job_wait", &run).ok()), "added last");
}

#[test]
fn changes_to_different_lines_are_merged_and_undone_one_by_one() {
    for lines in [
        "seq 20",
        r"seq 20 | sed 's/$/\r/'",
        r"seq 19; printf '20 caf\351'",
    ] {
        let host = repository();
        host.outside(&format!("({lines}) > lines; cp lines ../original"))
            .succeeds();
        let mut client = host.serve();
        let first = client.review("sed -i 1s/1/first/ lines; echo same > both; rm a");
        let second = client.review(
            "sed -i 20s/20/last/ lines; chmod +x lines; echo same > both; rm a; echo own > own",
        );
        client.on_job("job_apply", &first).ok();
        let after_first = host.snapshot("", false);
        client
            .on_job("job_apply", &second)
            .refused("conflict", "merge");

        let merged = merge(&mut client, &second).ok();
        assert_eq!(merged["merged"], json!(["a", "both", "lines"]));
        assert_eq!(
            (listed(&merged).as_str(), &merged["review"]),
            ("modified lines, added own", &json!("applied"))
        );
        host.outside("sed '1s/1/first/; 20s/20/last/' ../original | cmp - lines && test -x lines")
            .succeeds();

        client.on_job("job_undo", &second).ok();
        assert_eq!(host.snapshot("", false), after_first);
        client.on_job("job_undo", &first).ok();
        client.on_job("job_apply", &second).ok();
        host.outside("sed 20s/20/last/ ../original | cmp - lines")
            .succeeds();
    }
}

#[test]
fn what_cannot_be_merged_changes_nothing() {
    for (in_view, on_host) in [
        ("sed -i 5s/5/view/ lines", "sed -i 5s/5/host/ lines"),
        (r"printf '\0' >> lines", "sed -i 1d lines"),
        ("rm lines", "sed -i 1d lines"),
        ("sed -i 1d lines", "rm lines"),
        ("sed -i 1d lines", "mv lines other; ln -s other lines"),
        ("seq 3 > new", "seq 4 > new"),
    ] {
        let host = with_lines();
        let mut client = host.serve();
        let run = client.review(&format!("{in_view}; echo more >> a"));
        host.outside(on_host).succeeds();
        let before = host.snapshot("", true);
        merge(&mut client, &run).refused("conflict", "nothing was changed");
        assert_eq!(host.snapshot("", true), before, "{in_view}");
    }
}

#[test]
fn an_edit_and_an_apply_during_the_run_are_merged() {
    let host = with_lines();
    let mut client = host.serve();
    let slow = paused(&mut client, "sed -i 20s/20/last/ lines");
    host.outside("sed -i 1s/1/first/ lines").succeeds();
    let quick = client.review("sed -i 10s/10/middle/ lines");
    host.cli(["job", "apply", quick["job_id"].as_str().unwrap()])
        .succeeds();
    go_on(&mut client, &slow, "true");
    merge(&mut client, &slow).ok();
    host.outside("grep '[a-z]' lines")
        .succeeds_with("first\nmiddle\nlast");
}

#[test]
fn a_view_goes_on_after_a_merge_and_never_overwrites_what_was_merged_in() {
    let host = with_lines();
    let words = |expected| {
        host.outside("grep '[a-z]' lines | xargs")
            .succeeds_with(expected)
    };
    let mut client = host.serve();
    let run = client.review("sed -i 20s/20/v1/ lines");
    host.outside("sed -i 1s/1/h1/ lines").succeeds();
    merge(&mut client, &run).ok();
    resume(&mut client, &run, "grep h1 lines && sed -i s/v1/v2/ lines");
    client.on_job("job_apply", &run).ok();
    words("h1 v2");
    client.on_job("job_undo", &run).ok();
    words("h1");

    merge(&mut client, &run).ok();
    host.outside("sed -i 10s/10/h2/ lines").succeeds();
    resume(&mut client, &run, "sed -i s/v2/v3/ lines");
    host.cli(["job", "apply", run["job_id"].as_str().unwrap(), "--merge"])
        .succeeds();
    words("h1 h2 v3");
    client.on_job("job_undo", &run).ok();
    words("h1 h2");
}

#[test]
fn a_branch_has_the_commits_and_the_rest_and_nothing_else_moves() {
    let host = repository();
    let mut client = host.serve();
    let run = client.review(
        "echo x > .envrc; echo y > brief; git add .; git commit -qm one; git rm -q .envrc; git commit -qm two; \
         rm brief a; mkdir a; echo z > a/z; rm -r docs; ln -s src docs; echo log > out.log; echo new > '-o n'",
    );
    host.outside("echo later >> src/b; git commit -qam later; echo staged > s; git add s")
        .succeeds();
    let state = || {
        host.outside("git rev-parse HEAD; git symbolic-ref HEAD; cksum .git/index")
            .stdout
    };
    let before = (host.snapshot("", false), state());

    let landed = branch(&mut client, &run, "agent/work").ok();
    assert_eq!(
        (&landed["ref"], &landed["review"]),
        (&json!("refs/heads/agent/work"), &json!("applied"))
    );
    assert_eq!(
        listed(&landed),
        "added -o n, deleted .envrc, deleted a, added a/z, deleted brief, added docs, deleted docs/d"
    );
    assert_eq!(landed["changes"][1]["runs_on_host"], true);
    assert_eq!((host.snapshot("", false), state()), before);
    host.outside("git fsck --strict --no-dangling && git log --format=%s agent/work~")
        .succeeds_with("two\none\nfirst");
    host.outside("git ls-tree -r --name-only agent/work")
        .succeeds_with("-o n\n.gitignore\na/z\ndocs\nsrc/b\nsrc/deep/c");

    host.outside("git tag v1; git update-ref refs/remotes/origin/x HEAD")
        .succeeds();
    for name in ["agent/work", "v1", "origin/x"] {
        branch(&mut client, &run, name).refused("conflict", "exists");
    }
    for name in ["", "-f", "a..b", "HEAD", "a b", "refs/heads/x"] {
        branch(&mut client, &run, name).refused("invalid_argument", "branch");
    }
    client
        .call(
            "job_apply",
            json!({ "job_id": run["job_id"], "branch": "b", "paths": ["a"] }),
        )
        .refused("invalid_argument", "leave out");
    let clean = client.review("true");
    branch(&mut client, &clean, "b").refused("invalid_argument", "neither");
}

#[test]
fn a_branch_starts_where_the_run_did() {
    let host = repository();
    let mut client = host.serve();
    let edited = client.review("echo view >> a");
    let switched = client
        .review("git checkout -qb own && echo own > own && git add own && git commit -qm own");
    host.outside(
        "git checkout -qb other; echo host >> a; git commit -qam moved; git pack-refs --all",
    )
    .succeeds();
    for (run, name) in [(edited, "one"), (switched, "two")] {
        host.cli([
            "job",
            "apply",
            run["job_id"].as_str().unwrap(),
            "--branch",
            name,
        ])
        .succeeds();
        host.outside(&format!("git log --format=%s {name}~"))
            .succeeds_with("first");
    }

    let empty = Host::new();
    let mut client = empty.serve();
    let run = client.review("echo new > new");
    let current = empty.outside("git branch --show-current");
    branch(&mut client, &run, current.succeeds()).refused("conflict", "exists");
    branch(&mut client, &run, "begun").ok();
    empty.outside("git show begun:new").succeeds_with("new");
}

#[test]
fn a_commit_that_changes_a_guarded_path_gets_no_branch_and_leaves_no_object() {
    for (path, is_guarded) in [("secret", true), ("frozen/x", true), ("plain", false)] {
        let host = repository();
        host.profile("command", "extends = 'command'\nfiles.hide = ['$workspace/secret']\nfiles.protect = ['$workspace/frozen']");
        let mut client = host.serve();
        let run = client.review(&format!(
            "git update-index --add --cacheinfo 100644,$(echo unseen | git hash-object -w --stdin),{path} && \
             git commit -qm in && git update-index --force-remove {path} && git commit -qm out"
        ));
        assert_eq!((listed(&run).as_str(), &run["exit_code"]), ("", &json!(0)));
        let before = host.snapshot("", true);
        if is_guarded {
            branch(&mut client, &run, "b").refused("access_denied", path);
            assert_eq!(host.snapshot("", true), before);
        } else {
            assert_eq!(
                listed(&branch(&mut client, &run, "b").ok()),
                "deleted plain"
            );
        }
    }
}

#[test]
fn an_apply_copies_only_the_tags_that_the_run_made() {
    let host = repository();
    host.outside("git tag -am old old").succeeds();
    let mut client = host.serve();
    for script in [
        "git commit -q --allow-empty -m more; git tag -am new new",
        "git tag -am new new",
    ] {
        let run = client.review(script);
        client.on_job("job_apply", &run).ok();
        let id = run["job_id"].as_str().unwrap();
        host.outside(&format!(
            "git for-each-ref --format='%(refname:lstrip=4)' refs/cordon/tags/{id}"
        ))
        .succeeds_with("new");
    }
}

#[test]
fn a_branch_keeps_the_runs_commits_whatever_became_of_the_refs() {
    for (inside, outside) in [
        ("git pack-refs --all", "true"),
        ("git gc -q", "git checkout -qb other"),
        (
            "true",
            "git checkout -qb other; git commit -q --allow-empty -m later",
        ),
    ] {
        let host = repository();
        let mut client = host.serve();
        let run = client.review(&format!("echo 1 >> a; git commit -qam mine; {inside}"));
        host.outside(outside).succeeds();
        branch(&mut client, &run, "work").ok();
        host.outside("git log --format=%s work")
            .succeeds_with("mine\nfirst");
    }
}

#[test]
fn a_branch_lists_what_a_merge_brings_and_tells_of_the_hosts_uncommitted_work() {
    let host = repository();
    let side = "git checkout -qb side; echo s > s; git add s; git commit -qm s; git checkout -q -";
    host.outside(&format!(
        "{side}; echo m > m; git add m; git commit -qm m; echo mine >> a"
    ))
    .succeeds();
    let mut client = host.serve();
    let run = client.review("git merge -q --no-edit side; echo theirs >> a");
    branch(&mut client, &run, "side/more").refused("conflict", "refs/heads/side exists");
    let made = branch(&mut client, &run, "work").ok();
    assert_eq!(listed(&made), "modified a, added s");
    assert!(
        made["notes"][0]
            .as_str()
            .unwrap()
            .ends_with("hold that too: a"),
        "{made}"
    );
    let undone = client.on_job("job_undo", &run).ok();
    assert!(undone["notes"].to_string().contains("stays"), "{undone}");
}

#[test]
fn a_folder_that_both_have_removed_is_no_conflict_for_a_merge() {
    let host = repository();
    let mut client = host.serve();
    let run = client.review("rm -r src; echo 1 >> a");
    host.outside("rm -r src").succeeds();
    merge(&mut client, &run).ok();
    assert_eq!(host.read("a"), "one\n1\n");
    client.on_job("job_undo", &run).ok();
    assert_eq!(host.read("a"), "one\n");
    assert!(!host.exists("src"));
}
