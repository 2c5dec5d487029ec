//! Seeing and taking back changes to the project's files.

use proptest::prelude::*;
use proptest::strategy::ValueTree;

use super::*;
use crate::support::{eventually, seeded};

#[test]
fn a_reset_and_a_clean_are_listed_shown_and_undone_and_so_is_the_undo() {
    let host = lived_in();
    let before = state(&host);
    let mut client = host.serve();
    let run = change(&mut client, "git reset -q --hard; git clean -qfdx");
    assert_eq!(
        listed(&run),
        [
            "deleted .env",
            "deleted empty/",
            "deleted local.db",
            "modified src/a",
            "modified src/deep/b",
            "deleted untracked"
        ]
    );
    assert_eq!(
        (
            &run["changes"][0]["runs_on_host"],
            &run["changes"][3]["runs_on_host"]
        ),
        (&json!(true), &json!(false))
    );
    assert_eq!(
        (&run["ignored_paths"], &run["review"]),
        (&json!(["data"]), &Value::Null)
    );
    let diff = client.on_job("job_diff", &run).ok();
    assert!(
        diff["diff"].as_str().unwrap().contains("\n-uncommitted\n"),
        "{diff:#}"
    );
    assert!(
        host.cli(["job", "diff", run["job_id"].as_str().unwrap(), "data"])
            .succeeds()
            .contains("-row")
    );

    let damaged = state(&host);
    let dry = undo_with(&mut client, &run, json!({ "dry_run": true })).ok();
    assert_eq!(state(&host), damaged);
    let undone = undo(&mut client, &run);
    assert_eq!(
        (state(&host), &undone["changes"]),
        (before, &dry["changes"])
    );
    assert_eq!(listed(&undo(&mut client, &run)), [""; 0]);
    host.cli([
        "checkpoint",
        "restore",
        undone["checkpoint"].as_str().unwrap(),
    ])
    .succeeds();
    assert_eq!(state(&host), damaged);
}

#[test]
fn a_run_that_changes_nothing_says_nothing_and_is_not_in_the_list() {
    let host = lived_in();
    let mut client = host.serve();
    for script in ["true", "true", "touch src/a; git status"] {
        let run = change(&mut client, script);
        assert_eq!(
            [&run["checkpoint"], &run["changes"], &run["notes"]],
            [&Value::Null; 3],
            "{run:#}"
        );
        assert_eq!(listed(&undo(&mut client, &run)), [""; 0]);
    }
    assert_eq!(checkpoints(&host), [Value::Null; 0]);
    let run = change(&mut client, "mv docs/d docs/moved");
    assert_eq!(run["changes"][1]["from"], "docs/d");
    let newest = &checkpoints(&host)[0];
    assert_eq!(
        (&newest["id"], &newest["job_id"]),
        (&run["checkpoint"], &run["job_id"])
    );
}

#[test]
fn later_edits_are_merged_around_and_a_clash_changes_nothing() {
    let host = lived_in();
    let mut client = host.serve();
    let run = change(
        &mut client,
        "sed -i 2s/.*/run/ src/a; echo run > added; printf 'x\\0' > local.db; rm docs/d",
    );
    for (clash, path, mend) in [
        (
            "sed -i 2s/.*/mine/ src/a",
            "src/a",
            "sed -i 2s/.*/run/ src/a",
        ),
        ("echo mine >> added", "added", "echo run > added"),
        (
            "printf 'y\\0' > local.db",
            "local.db",
            "printf 'x\\0' > local.db",
        ),
        ("echo mine > docs/d", "docs/d", "rm docs/d"),
    ] {
        host.outside(clash).succeeds();
        let clashing = state(&host);
        client.on_job("job_undo", &run).refused("conflict", path);
        assert_eq!(state(&host), clashing);
        host.outside(mend).succeeds();
    }
    host.outside("sed -i 15s/.*/mine/ src/a; echo mine > later")
        .succeeds();
    undo_with(&mut client, &run, json!({ "paths": ["nowhere"] })).refused("not_found", "nowhere");
    assert_eq!(
        listed(&undo_with(&mut client, &run, json!({ "paths": ["./docs/"] })).ok()),
        ["added docs/d"]
    );
    undo(&mut client, &run);
    host.outside("sed -n '2p;15p' src/a; cat later docs/d; test ! -e added")
        .succeeds_with("2\nmine\nmine\ndoc");
}

#[test]
fn what_a_run_has_closed_or_replaced_by_another_kind_comes_back() {
    let host = lived_in();
    let mut client = host.serve();
    let before = state(&host);
    for script in [
        "echo x > src/deep/b; chmod 0 src/deep/b src/deep src",
        "mkdir -p new/inner; echo x > new/inner/f; chmod -R a-w new docs; chmod 0 .env",
        "rm -r src link; ln -s /etc src; mkdir link; echo x > link/f; rm run.sh; mkfifo run.sh",
        "chmod 700 .; chmod 644 run.sh",
        "touch \"$(printf 'caf\\351\\n\"')\" ./-rf",
    ] {
        let run = change(&mut client, script);
        assert!(run["checkpoint"].is_string(), "{script}: {run:#}");
        let undone = undo(&mut client, &run);
        assert_eq!(state(&host), before, "{script}: {undone:#}");
    }
}

#[test]
fn the_diff_of_a_running_job_is_shown_and_its_undo_waits() {
    let host = lived_in();
    let mut client = host.serve();
    let job = json!({ "job_id": client.background("echo so far > docs/d; sleep 600") });
    eventually("the job has written", || host.read("docs/d") == "so far\n");
    assert!(
        client.on_job("job_diff", &job).ok()["diff"]
            .as_str()
            .unwrap()
            .contains("+so far")
    );
    client
        .on_job("job_undo", &job)
        .refused("busy", "still running");
    assert_eq!(
        listed(&client.on_job("job_kill", &job).ok()),
        ["modified docs/d"]
    );
    undo(&mut client, &job);
    assert_eq!(host.read("docs/d"), "doc\n");
}

#[test]
fn the_file_tools_take_one_and_cordon_run_only_when_asked() {
    let host = lived_in();
    let before = state(&host);
    let mut client = host.serve();
    let written = client
        .call(
            "file_write",
            json!({ "path": "project/.env", "content": "gone" }),
        )
        .ok();
    let edit = |old| json!({ "path": "project/docs/d", "old": old, "new": "edited" });
    let edited = client.call("file_edit", edit("doc")).ok();
    assert_eq!(client.call("file_edit", edit("absent")).0["isError"], true);
    eventually("the failed edit has none", || checkpoints(&host).len() == 2);
    let [first, second] = [&written, &edited].map(|it| it["checkpoint"].as_str().unwrap());
    let diff = host.cli(["checkpoint", "diff", first, second]);
    assert!(diff.succeeds().contains("+gone") && !diff.stdout.contains("edited"));
    assert!(
        host.cli(["checkpoint", "diff", first])
            .succeeds()
            .contains("+edited")
    );
    host.cli(["checkpoint", "restore", first, ".env"])
        .succeeds();
    host.outside("cat .env docs/d")
        .succeeds_with("KEY=1\nedited");
    host.cli(["checkpoint", "restore", first]).succeeds();
    assert_eq!(state(&host), before);

    host.inside("touch plain; rm plain").succeeds();
    assert_eq!(host.jobs(), [Value::Null; 0]);
    let run = host.run(["--checkpoint", "--", "rm", "-r", "src"]);
    assert!(
        run.stderr.contains("deleted  src/a") && run.stderr.contains("cordon job undo"),
        "{}",
        run.stderr
    );
    host.cli(["job", "undo", "last"]).succeeds();
    assert_eq!(state(&host), before);

    host.profile("command", "extends = 'command'\ncheckpoint = false");
    let mut client = host.serve();
    let run = change(&mut client, "touch unsaved");
    assert_eq!(run["checkpoint"], Value::Null);
    client
        .on_job("job_undo", &run)
        .refused("invalid_argument", "has no checkpoint");
}

#[test]
fn an_apply_can_be_undone_in_part_and_as_a_dry_run() {
    let host = lived_in();
    let mut client = host.serve();
    let run = client.review("touch one two");
    client.on_job("job_apply", &run).ok();
    let dry = undo_with(&mut client, &run, json!({ "dry_run": true })).ok();
    assert_eq!(listed(&dry), ["deleted one", "deleted two"]);
    undo_with(&mut client, &run, json!({ "paths": ["one"] })).ok();
    assert_eq!([host.exists("one"), host.exists("two")], [false, true]);
    undo(&mut client, &run);
    assert!(!host.exists("two"));
}

#[test]
fn an_undo_after_random_damage_gives_what_a_plain_copy_holds() {
    const DAMAGE: [&str; 30] = [
        "echo $N >> $A",
        "echo $N > $A",
        "rm -rf $A",
        "mv $A $B",
        "cp -a $A $B",
        "mkdir -p $A/x",
        "ln -sfn $B $A",
        "ln -f $A $B",
        "chmod 500 $A",
        "chmod 0 $A",
        "truncate -s 1 $A",
        "echo '*' > .gitignore",
        "git add -A",
        "git commit -qam $N",
        "git reset -q --hard",
        "git clean -qfdx",
        "git stash -qu",
        "git stash drop -q",
        "git stash clear",
        "git checkout -qb b$N",
        "git checkout -q --detach",
        "git branch -D topic; git branch topic/$N",
        "git tag -d v1; git tag v$N",
        "git commit -q --amend -m $N",
        "git pack-refs --all",
        "git reflog expire --expire=now --all; git gc -q --prune=now",
        "rm -rf .git/objects/*",
        "rm -rf .git",
        "echo $N > .git/HEAD",
        "git init -q $A",
    ];
    let path = || {
        prop::sample::select(
            &[
                "src", "src/a", "src/deep", "docs/d", "data", ".env", "link", "run.sh", "new",
            ][..],
        )
    };
    let steps = prop::collection::vec((prop::sample::select(&DAMAGE[..]), path(), path()), 1..7);
    let host = lived_in();
    let before = state(&host);
    let mut client = host.serve();
    let mut runner = seeded(1);
    // One host serves all cases, so a failure can't be shrunk.
    for _ in 0..40 {
        let steps = steps.new_tree(&mut runner).unwrap().current();
        let line =
            |(number, (damage, one, other))| format!("N={number} A={one} B={other}; {damage}\n");
        let script: String = steps.into_iter().enumerate().map(line).collect();
        let run = client.exec(&script);
        let undone = client.on_job("job_undo", &run).0["structuredContent"].take();
        assert_eq!(state(&host), before, "{script}\n{run:#}\n{undone:#}");
    }
}
