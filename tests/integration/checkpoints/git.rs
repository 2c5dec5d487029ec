//! Taking back what a job has done in git.

use super::*;

const DAMAGE: [&str; 8] = [
    "git commit -qam run; git checkout -qb side; git commit -q --allow-empty -m side; git tag -d v1",
    "git stash clear; git branch -D topic; git commit -q --amend -m other; git reflog expire --expire=now --all; git gc -q --prune=now",
    "git stash -qu; git stash drop -q 'stash@{1}'; git checkout -q --detach",
    "git pack-refs --all; git branch -D topic; git branch topic/inner; git branch -m renamed",
    "rm -rf .git/* * .env .gitignore 2> /dev/null || true",
    "rm -rf .git/* 2> /dev/null || true; git init -q .; git add -A; git commit -qm fresh",
    "git worktree add -q inner; git -C inner commit -q --allow-empty -m inner; git clone -q . copy",
    "git rm -qrf --cached .; git update-ref -d refs/remotes/origin/main",
];

fn undo_each(set_up: &str) {
    let host = lived_in_after(set_up);
    let before = state(&host);
    let mut client = host.serve();
    for script in DAMAGE {
        let run = client.exec(script);
        assert_ne!(state(&host), before, "{script}: {run:#}");
        let undone = undo(&mut client, &run);
        assert_eq!(state(&host), before, "{script}: {run:#} {undone:#}");
    }
}

#[test]
fn branches_tags_stashes_the_index_and_their_objects_come_back() {
    undo_each(":");
    undo_each("rm -rf .git; git init -q --object-format=sha256; git config core.splitIndex true");
}

#[test]
#[ignore = "needs git 2.45 or later"]
fn they_also_come_back_in_a_reftable() {
    undo_each("rm -rf .git; git init -q --ref-format=reftable");
}

#[test]
fn a_displaced_tip_is_kept_and_a_later_commit_on_it_is_a_conflict() {
    let host = lived_in();
    let mut client = host.serve();
    let run = change(
        &mut client,
        "git commit -qm run; echo x > docs/d; git stash -q",
    );
    let tips = host.outside("git rev-parse main stash").stdout;
    host.outside("git commit -q --allow-empty -m mine")
        .succeeds();
    client
        .on_job("job_undo", &run)
        .refused("conflict", ".git/refs/heads/main");
    host.outside("git reset -q --soft HEAD^; git gc -q; echo mine > mine; git add mine")
        .succeeds();
    let kept = format!("refs/cordon/undone/{}/", run["job_id"].as_str().unwrap());
    assert_noted(&undo(&mut client, &run), &kept);
    host.outside(&format!("git rev-parse {kept}heads/main {kept}stash"))
        .succeeds_with(tips.trim());
    host.outside("git status -s; git stash list | wc -l")
        .succeeds_with("A  mine\n M src/a\nM  src/deep/b\n?? untracked\n1");
}

#[test]
fn what_a_remote_or_another_work_tree_has_stays() {
    let host = lived_in();
    host.outside("git worktree add -q ../other topic")
        .succeeds();
    let mut client = host.serve();
    let call = client.begin_paused(&host, "git commit -qm run", "true");
    host.outside(
        "cd ../other; echo mine > f; git add f; git commit -qm mine; git update-ref refs/remotes/origin/main HEAD; \
         git update-ref refs/remotes/origin/new HEAD; git worktree add -q ../third",
    )
    .succeeds();
    let run = client.resume(&host, call);
    assert_noted(&undo(&mut client, &run), "refs/heads/topic");
    host.outside("for name in main topic third origin/main origin/new; do git log -1 --format=%s $name; done; git -C ../other status -s; git -C ../third status -s")
        .succeeds_with("one\nmine\nmine\nmine\nmine");
}

#[test]
fn a_job_in_a_linked_work_tree_is_undone_beside_the_main_one() {
    let host = lived_in_after(
        "git commit -qm zero --allow-empty; mv ../project ../main; git -C ../main worktree add -q ../project; cd ../project",
    );
    let before = state(&host);
    let mut client = host.serve();
    for script in [
        DAMAGE[0],
        DAMAGE[1],
        DAMAGE[2],
        "rm -rf * ../main/.git/* 2> /dev/null || true",
    ] {
        let run = change(&mut client, script);
        let undone = undo(&mut client, &run);
        assert_eq!(state(&host), before, "{script}: {run:#} {undone:#}");
    }
    let call = client.begin("exec", json!({ "script": "git commit -qam run; touch began; until test -e go; do sleep 0.02; done", "cwd": "project" }));
    crate::support::eventually("the run has committed", || host.exists("began"));
    host.outside("cd ../main; git checkout -qb mine; echo x > x; git add x; touch ../project/go")
        .succeeds();
    let run = client.finish(call).ok();
    undo(&mut client, &run);
    host.outside("git log -1 --format=%s; git -C ../main status -sb")
        .succeeds_with("one\n## mine\nA  x");
}

#[test]
fn a_nested_repository_comes_back_with_the_users_hook_and_config() {
    let host = lived_in();
    host.outside("git init -q lib; cd lib; echo l > l; git add l; git commit -qm lib; git config core.fsmonitor ./watch").succeeds();
    host.script("lib/.git/hooks/pre-commit", "true");
    let before = host.snapshot("lib", true);
    let mut client = host.serve();
    let run = change(&mut client, "rm -rf lib");
    assert_noted(&run, "history has been removed from lib");
    undo(&mut client, &run);
    assert_eq!(host.snapshot("lib", true), before);
}

#[test]
fn no_undo_brings_back_what_another_run_had_left_for_git() {
    let host = lived_in();
    let mut client = host.serve();
    let plant = "git init -q lib; cd lib; git config core.fsmonitor ./watch; git config user.name Kept; echo true > .git/hooks/post-commit; cd ..";
    let call = client.begin_paused(&host, plant, "true");
    let run = change(&mut client, "rm -rf lib");
    client.resume(&host, call);
    let undone = undo_with(&mut client, &run, json!({ "paths": ["lib"] })).ok();
    assert_noted(&undone, "lib/.git/hooks/post-commit");
    host.outside("cd lib; git config user.name; ! git config core.fsmonitor && test ! -e .git/hooks/post-commit").succeeds_with("Kept");
}

#[test]
fn a_forged_ref_leads_to_no_other_file_and_the_users_own_hook_stays() {
    let host = lived_in();
    let mut client = host.serve();
    let forge = "for name in hooks/post-commit refs/../hooks/pre-push; do echo \"$(git rev-parse HEAD) $name\"; done > .git/packed-refs";
    change(&mut client, forge);
    let call = client.begin_paused(&host, "rm .git/packed-refs", "true");
    host.script(".git/hooks/pre-commit", "true");
    host.outside("git config core.fsmonitor ./mine").succeeds();
    let run = client.resume(&host, call);
    undo(&mut client, &run);
    host.outside("ls .git/hooks | grep -v sample; git config core.fsmonitor")
        .succeeds_with("pre-commit\n./mine");
}

#[test]
fn a_result_names_the_refs_that_have_gone_and_its_diff_all_that_have_changed() {
    let host = lived_in();
    let script = "git branch -qD topic; git commit -qm run; git stash clear; git tag v2";
    let mut client = host.serve();
    let run = change(&mut client, script);
    assert_eq!(
        run["notes"],
        json!(["in git: refs/heads/topic deleted, refs/stash deleted"])
    );
    assert_noted(
        &client.on_job("job_diff", &run).ok(),
        "in git: refs/heads/main moved, refs/heads/topic deleted, refs/stash deleted, refs/tags/v2 added",
    );
}

#[test]
fn it_is_a_conflict_if_the_user_has_moved_on_from_where_the_job_left_git() {
    let set_up = "set -e; git stash -qu; git checkout -q topic; echo t > docs/d; echo f > f; git add .; git commit -qm topic; \
        git checkout -q main; echo m > docs/d; git commit -qam main";
    let commit = "git commit -q --allow-empty -m more";
    for (first, job, user, clash) in [
        (
            ":",
            "git rm -q run.sh; git commit -qm run",
            "git checkout -q topic",
            "HEAD",
        ),
        (":", "git checkout -q topic", commit, "HEAD"),
        (
            ":",
            "git checkout -q topic",
            "git checkout -q main; git merge -q -X ours -m m topic",
            "HEAD",
        ),
        (":", commit, "! git rebase -q topic", "HEAD"),
        (
            "! git merge -q topic",
            "git merge --abort",
            "git checkout -qb other",
            "HEAD",
        ),
        (
            ":",
            "git branch -f topic topic^",
            "git checkout -q topic",
            "refs/heads/topic",
        ),
        (
            ":",
            "git branch side topic",
            "! git rebase -q main side",
            "refs/heads/side",
        ),
    ] {
        let host = lived_in();
        host.outside(&format!("{set_up}; {first}")).succeeds();
        let mut client = host.serve();
        let run = change(&mut client, job);
        host.outside(user).succeeds();
        let before = state(&host);
        client
            .on_job("job_undo", &run)
            .refused("conflict", &format!(".git/{clash}"));
        assert_eq!(state(&host), before, "{job}; {user}");
    }
}

#[test]
fn a_work_tree_inside_the_workspace_keeps_its_commits_and_what_is_staged() {
    let host = lived_in();
    host.outside("git worktree add -q data/other topic")
        .succeeds();
    let mut client = host.serve();
    let call = client.begin_paused(&host, "touch run; git worktree add -q new", "true");
    host.outside("cd data/other; touch mine; git add mine; git commit -qm mine")
        .succeeds();
    let run = client.resume(&host, call);
    host.outside("cd new; touch staged; git add staged")
        .succeeds();
    client
        .on_job("job_undo", &run)
        .refused("conflict", ".git/worktrees/new");
    host.outside("git -C new rm -qf staged").succeeds();
    assert_noted(&undo(&mut client, &run), "data/other");
    assert!(!host.exists("run") && !host.exists("new"));
    host.outside("cd data/other; git log -1 --format=%s; git status -s")
        .succeeds_with("mine");
}

#[test]
fn a_repository_that_the_job_has_made_goes_and_a_remote_that_it_has_removed_comes_back() {
    let host = lived_in();
    host.outside("git update-ref refs/remotes/fork/main HEAD")
        .succeeds();
    let before = state(&host);
    let run = change(
        &mut host.serve(),
        "git update-ref -d refs/remotes/origin/main",
    );
    undo(&mut host.serve(), &run);
    assert_eq!(state(&host), before);

    host.outside("rm -rf .git").succeeds();
    let mut client = host.serve();
    let run = change(&mut client, "git init -q; git add .; git commit -qm run");
    undo(&mut client, &run);
    assert!(!host.exists(".git") && host.exists("src/a"));
}

#[test]
fn an_undo_waits_for_the_users_git_but_not_for_a_lock_that_the_job_has_left() {
    let host = lived_in();
    let mut client = host.serve();
    let run = change(&mut client, "git commit -qam run; touch .git/index.lock");
    host.outside("sleep 0.05; touch .git/refs/heads/main.lock")
        .succeeds();
    client.on_job("job_undo", &run).refused("busy", "main.lock");
    host.outside("rm .git/refs/heads/main.lock").succeeds();
    undo(&mut client, &run);
    host.outside("git log -1 --format=%s").succeeds_with("one");
}
