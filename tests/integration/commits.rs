//! A view's commits land with all that they need, and with nothing of the user's own.

use serde_json::{Value, json};

use crate::frozen::{FORMATS, in_format};
use crate::landing::{branch, go_on, paused, resume, with_lines};
use crate::review::{listed, repository};
use crate::support::{Client, Host, Reply};

const PRUNE: &str = "git reflog expire --expire=now --all; git gc -q --prune=now";

pub fn commits(client: &mut Client, run: &Value) -> Reply {
    client.call(
        "job_apply",
        json!({ "job_id": run["job_id"], "commits": true }),
    )
}

/// `test` gets a repository in each ref format that this git has.
fn in_each_format(formats: &[&str], test: impl Fn(Host)) {
    formats
        .iter()
        .map(|format| in_format(format))
        .for_each(test);
}

fn outlasts_the_hosts_rewrite(host: Host) {
    let mut client = host.serve();
    let run = paused(&mut client, "echo run > a; git add a");
    host.outside(&format!(
        "echo mine > mine; git add mine; git commit -q --amend -m amended; {PRUNE}"
    ))
    .succeeds();
    assert_eq!(
        listed(&go_on(&mut client, &run, "git commit -qm run")),
        "modified a"
    );
    host.outside(PRUNE).succeeds();
    branch(&mut client, &run, "work").ok();
    host.outside(
        "git fsck --no-dangling; git log --format=%s work; git diff --name-only work~ work",
    )
    .succeeds_with("run\nfirst\na");
    commits(&mut client, &run).ok();
    host.outside("git status -s; git log --format=%s; cat mine a")
        .succeeds_with("run\namended\nmine\nrun");
}

#[test]
fn commits_outlast_a_rewrite_and_a_gc_on_the_host() {
    in_each_format(&FORMATS[..1], outlasts_the_hosts_rewrite);
}

#[test]
#[ignore = "needs git 2.45 or later, for reftable"]
fn commits_outlast_a_rewrite_and_a_gc_with_reftable() {
    in_each_format(&FORMATS[1..], outlasts_the_hosts_rewrite);
}

#[test]
fn the_users_uncommitted_work_stays_out_of_the_commits() {
    for to_branch in [true, false] {
        let host = with_lines();
        host.outside("echo private > private; echo mine >> a; rm docs/d; sed -i 1s/1/mine/ lines; echo staged > src/b; git add src/b")
            .succeeds();
        let status = host.outside("git status -s").stdout;
        let mut client = host.serve();
        let run = client.review("git add -A; git commit -qm theirs; sed -i 20s/20/run/ lines; touch new; git add -A; git commit -qm own");
        let (landed, tip) = land(&mut client, &run, to_branch);
        assert!(landed["notes"].to_string().contains("left out"), "{landed}");
        host.outside(&format!("git log -2 --format=%s {tip}; git diff --name-only {tip}~ {tip}; git show {tip}:lines | grep '[a-z]'"))
            .succeeds_with("own\nlines\nlines\nnew\nrun");
        assert_eq!(host.outside("git status -s").stdout, status);
    }
}

#[test]
fn what_the_diff_does_not_show_does_not_land() {
    let host = repository();
    let mut client = host.serve();
    let run = client.review("echo unseen > a; git commit -qam one; echo one > a; git rm -q --cached src/b; git commit -qm two");
    commits(&mut client, &run).refused("conflict", "does not show: a");
    branch(&mut client, &run, "work").ok();
    host.outside("git diff --name-status main work")
        .succeeds_with("D\tsrc/b");
}

#[test]
fn commits_go_on_top_of_the_current_branch_and_come_off_again() {
    for (on_host, log) in [
        ("true", "two\none\nlines"),
        (
            "sed -i 1s/1/host/ lines; git commit -qam host",
            "two\none\nhost",
        ),
    ] {
        let host = with_lines();
        let mut client = host.serve();
        let run = client.review("sed -i 20s/20/run/ lines; git commit -qam one; git mv a b; git commit -qm two; touch loose");
        host.outside(&format!("{on_host}; echo mine >> docs/d"))
            .succeeds();
        let state = || {
            (
                host.outside("git rev-parse HEAD; git status -s").stdout,
                host.snapshot("", false),
            )
        };
        let before = state();
        for is_applied_first in [false, true] {
            is_applied_first.then(|| {
                client
                    .call(
                        "job_apply",
                        json!({ "job_id": run["job_id"], "merge": true }),
                    )
                    .ok()
            });
            assert_eq!(commits(&mut client, &run).ok()["ref"], "refs/heads/main");
            host.outside("git log -3 --format=%s; git status -s")
                .succeeds_with(&format!("{log}\n M docs/d\n?? loose"));
            client.on_job("job_undo", &run).ok();
            assert_eq!(state(), before);
        }
    }
}

#[test]
fn commits_that_do_not_fit_change_nothing() {
    for (in_view, on_host, reason) in [
        (
            "true",
            "echo host > a; git commit -qam host",
            "clash with the current branch in: a",
        ),
        ("true", "echo host > a", "the host has changed: a"),
        (
            "true",
            "echo host > a; git add a; echo one > a",
            "index can't take",
        ),
        (
            "true",
            "git rev-parse HEAD > .git/MERGE_HEAD",
            "in the middle",
        ),
        (
            "git reset -q --soft HEAD~; git commit -q --amend -m other",
            "true",
            "rewritten",
        ),
    ] {
        let host = repository();
        let mut client = host.serve();
        let run = client.review(&format!("echo run > a; git commit -qam run; {in_view}"));
        host.outside(on_host).succeeds();
        let state = || {
            (
                host.outside("git show-ref --head; git ls-files -s").stdout,
                host.snapshot("", false),
            )
        };
        let before = state();
        commits(&mut client, &run).refused("conflict", reason);
        assert_eq!(state(), before, "{on_host}");
    }
}

#[test]
fn a_submodules_commits_come_along() {
    let host = repository();
    host.outside("set -e; git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib lib; git commit -qm lib; git clone -q ../lib plain")
        .succeeds();
    let mut client = host.serve();
    let run = client.review(
        "change() { echo $2 > $1/a; git -C $1 add a; git -C $1 commit -qm $2; }; change plain nested; \
         change lib dropped; git commit -qam one; git -C lib reset -q --hard HEAD~; change lib kept; \
         git init -q new; change new fresh; git add lib new; git commit -qm two",
    );
    branch(&mut client, &run, "work").ok();
    client.on_job("job_discard", &run).ok();
    let id = run["job_id"].as_str().unwrap();
    host.outside(&format!(
        "set -e; {PRUNE}; (cd lib; {PRUNE}); git -C lib show $(git rev-parse work:lib):a $(git rev-parse work~:lib):a; \
         git show $(git rev-parse work:new):a; git -C plain show refs/cordon/{id}:a"
    ))
    .succeeds_with("kept\ndropped\nfresh\nnested");
}

#[test]
#[ignore = "needs git-lfs"]
fn lfs_objects_come_along() {
    for how in [
        json!({ "branch": "work" }),
        json!({ "commits": true }),
        json!({}),
    ] {
        let host = repository();
        host.outside("set -e; git lfs install; git lfs track '*.bin'; echo old | tee one.bin two.bin; git add .; git commit -qm lfs").succeeds();
        let mut client = host.serve();
        let run =
            client.review("echo committed > one.bin; git commit -qam one; echo loose > two.bin");
        let mut arguments = how.clone();
        arguments["job_id"] = run["job_id"].clone();
        let tip = client.call("job_apply", arguments).ok()["ref"].take();
        client.on_job("job_discard", &run).ok();
        let tip = tip.as_str().unwrap();
        let second = if how["branch"].is_string() {
            "loose"
        } else {
            "old"
        };
        host.outside(&format!("set -e; git show {tip}:two.bin | grep -c ^oid; git worktree add -q --detach ../check {tip}; cat ../check/*.bin"))
            .succeeds_with(&format!("1\ncommitted\n{second}"));
    }
}

#[test]
fn a_repository_with_sha256_or_a_linked_work_tree_lands_too() {
    for (set_up, cwd) in [
        (
            "rm -rf .git; git init -q --object-format=sha256; git add .; git commit -qm first",
            "project",
        ),
        ("git worktree add -q ../linked", "linked"),
    ] {
        let host = repository();
        host.outside(set_up).succeeds();
        let mut client = host.serve();
        let script = "echo run > a; git commit -qam run; touch loose";
        let run = client
            .call(
                "exec",
                json!({ "script": script, "cwd": cwd, "review": true }),
            )
            .ok();
        host.outside(&format!("cd ../{cwd}; git commit -qm host --allow-empty"))
            .succeeds();
        branch(&mut client, &run, "work").ok();
        commits(&mut client, &run).ok();
        host.outside(&format!(
            "cd ../{cwd}; git log --format=%s; git status -s; git diff --name-only HEAD work"
        ))
        .succeeds_with("run\nhost\nfirst\n?? loose\nloose");
    }
}

fn land(client: &mut Client, run: &Value, to_branch: bool) -> (Value, &'static str) {
    match to_branch {
        true => (branch(client, run, "work").ok(), "work"),
        false => (commits(client, run).ok(), "HEAD"),
    }
}

#[test]
fn an_edit_between_an_apply_and_a_resume_stays_out_of_the_commits() {
    for to_branch in [true, false] {
        for script in ["echo more >> a", "sed -i 10s/10/again/ lines"] {
            let host = with_lines();
            let mut client = host.serve();
            let run = client.review("sed -i 20s/20/run/ lines");
            client.on_job("job_apply", &run).ok();
            host.outside("sed -i 1s/1/mine/ lines").succeeds();
            resume(&mut client, &run, &format!("{script}; git commit -qam run"));
            let (_, tip) = land(&mut client, &run, to_branch);
            host.outside(&format!(
                "git show {tip}:lines | sed -n '1p;20p'; head -1 lines"
            ))
            .succeeds_with("1\nrun\nmine");
        }
    }
}

#[test]
fn a_move_takes_none_of_the_users_work_into_the_commits() {
    for to_branch in [true, false] {
        let host = with_lines();
        host.outside("git mv lines src; git commit -qm in; echo private > src/private; sed -i 1s/1/mine/ src/lines").succeeds();
        let mut client = host.serve();
        let run = client.review("mv src one; git add -A; git commit -qm one; mv one two; git add -A; git commit -qm two");
        let (_, tip) = land(&mut client, &run, to_branch);
        host.outside(&format!(
            "git log -p {tip} | grep -c 'mine\\|private'; git show {tip}:two/lines | head -1"
        ))
        .succeeds_with("0\n1");
    }
}

#[test]
fn a_merge_keeps_what_the_other_branch_has_changed() {
    for on_host in [
        "git merge -q --no-ff --no-commit other",
        "git show other:a > a",
    ] {
        let host = with_lines();
        host.outside(&format!("set -e; git switch -qc other; echo other > a; git commit -qam other; git switch -q main; {on_host}"))
            .succeeds();
        let mut client = host.serve();
        let run = client.review(
            "test -e .git/MERGE_HEAD || { git checkout -q a; git merge -q --no-ff --no-commit other; }; \
             echo run >> lines; git commit -qam merged",
        );
        branch(&mut client, &run, "work").ok();
        host.outside("git merge-base --is-ancestor other work && git show work:a")
            .succeeds_with("other");
    }
}

#[test]
fn a_tracked_file_that_moves_to_an_ignored_folder_is_on_the_branch() {
    let host = with_lines();
    let mut client = host.serve();
    let run = client.review("mkdir target; mv lines target/; touch target/built");
    branch(&mut client, &run, "work").ok();
    host.outside("git diff --name-status main work")
        .succeeds_with("R100\tlines\ttarget/lines");
}

#[test]
fn commits_land_again_after_the_user_has_reverted_them() {
    let host = repository();
    let mut client = host.serve();
    let run =
        client.review("echo run > a; mkdir new; touch new/file; git add .; git commit -qm run");
    client.on_job("job_apply", &run).ok();
    for revert in ["git checkout -q a", "git reset -q --hard HEAD~"] {
        host.outside(revert).succeeds();
        commits(&mut client, &run).ok();
        host.outside("git status -s; git log --format=%s; cat a new/file")
            .succeeds_with("run\nfirst\nrun");
    }
    assert_eq!(client.on_job("job_undo", &run).ok()["notes"], Value::Null);
    host.outside("git status -s; git log --format=%s")
        .succeeds_with("first");
}

#[test]
fn an_undo_of_commits_waits_for_their_branch() {
    let host = repository();
    let mut client = host.serve();
    let run = client.review("echo run > a; git commit -qam run");
    commits(&mut client, &run).ok();
    host.outside("git switch -qc other").succeeds();
    client
        .on_job("job_undo", &run)
        .refused("conflict", "are on main");
    host.outside("git status -s; git switch -q main")
        .succeeds_with("");
    client.on_job("job_undo", &run).ok();
    host.outside("git status -s; git log --format=%s")
        .succeeds_with("first");
}

#[test]
fn an_undo_leaves_a_sparse_checkout_clean() {
    let host = repository();
    host.outside("git sparse-checkout set docs").succeeds();
    let mut client = host.serve();
    let run = client.review("git sparse-checkout add src; echo run >> src/b; git commit -qam run");
    commits(&mut client, &run).ok();
    client.on_job("job_undo", &run).ok();
    host.outside("git status -s; git log --format=%s; ls")
        .succeeds_with("first\na\ndocs");
}

fn with_submodule() -> Host {
    let host = repository();
    host.outside("set -e; git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib lib; git commit -qm lib")
        .succeeds();
    host
}

const IN_SUBMODULE: &str =
    "cd lib; echo run >> a; git add -A; git commit -qm inner; cd ..; git commit -qam outer";

#[test]
fn a_submodule_moves_with_the_commits_and_back() {
    let host = with_submodule();
    let mut client = host.serve();
    let run = client.review(IN_SUBMODULE);
    commits(&mut client, &run).ok();
    let state = "git status -s; git -C lib log -1 --format=%s";
    host.outside(state).succeeds_with("inner");
    client.on_job("job_undo", &run).ok();
    host.outside(state).succeeds_with("first");
}

#[test]
fn the_users_uncommitted_work_in_a_submodule_does_not_land_unseen() {
    for (on_host, path) in [
        ("touch lib/mine", "lib/mine"),
        ("echo mine >> lib/src/b", "lib/src/b"),
        ("rm lib/src/b", "lib/src/b"),
    ] {
        let host = with_submodule();
        host.outside(on_host).succeeds();
        let mut client = host.serve();
        let run = client.review(IN_SUBMODULE);
        branch(&mut client, &run, "work").refused("conflict", path);
        commits(&mut client, &run).refused("conflict", path);
        client.on_job("job_apply", &run).ok();
    }
    let host = with_submodule();
    host.outside("echo mine >> lib/a").succeeds();
    let mut client = host.serve();
    let run = client.review(IN_SUBMODULE);
    let notes = branch(&mut client, &run, "work").ok()["notes"].to_string();
    assert!(notes.contains("uncommitted work in: lib/a"), "{notes}");
}
