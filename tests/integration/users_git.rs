//! A run's housekeeping leaves the user's other work trees and submodules in working order.

use crate::displaced::covered;
use crate::review::repository;

const HOUSEKEEPING: &str = "git worktree prune --expire now; git -c gc.worktreePruneExpire=now gc -q --prune=now; \
    git reflog expire --all; git worktree remove --force side; git prune";

#[test]
fn housekeeping_keeps_a_work_tree_that_the_run_does_not_see() {
    for place in ["../side", "~/side", "../../../side"] {
        let host = repository();
        let add = format!(
            "set -e; git worktree add -q --detach {place}; cd {place}; git commit -qm detached --allow-empty; \
             echo staged > new; git add new; rm new"
        );
        let check =
            format!("cd {place}; git show :new; git log -1 --format=%s; git fsck --no-dangling");
        host.outside(&add).succeeds();
        host.inside(HOUSEKEEPING).succeeds();
        host.outside(&check).succeeds_with("staged\ndetached");
    }
}

#[test]
fn housekeeping_keeps_a_work_tree_that_the_user_adds_during_the_run() {
    let host = repository();
    let mut client = host.serve();
    let after = format!("{}; {HOUSEKEEPING}", covered(".git/worktrees/side"));
    let call = client.begin_paused(&host, "true", &after);
    host.outside("git worktree add -q ../side; cd ../side; echo staged > new; git add new")
        .succeeds();
    client.resume(&host, call);
    host.outside("git -C ../side status -s")
        .succeeds_with("A  new");
}

#[test]
fn a_run_can_remove_and_prune_the_work_trees_in_its_workspace() {
    let host = repository();
    host.outside("git worktree add -q one; git worktree add -q two")
        .succeeds();
    host.inside("git worktree remove one && rm -r two && git worktree prune")
        .succeeds();
    host.outside("git worktree list | wc -l").succeeds_with("1");
}

#[test]
fn a_submodule_can_be_moved() {
    for new in ["new", "src/deeper/new"] {
        let host = repository();
        host.outside(
            "set -e; git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib old; git commit -qm two",
        )
        .succeeds();
        host.inside(&format!("mkdir -p src/deeper; git mv old {new}"))
            .succeeds();
        host.outside(&format!(
            "git status -s; git -C {new} rev-parse --show-toplevel"
        ))
        .succeeds_with(&format!(
            "M  .gitmodules\nR  old -> {new}\n{}",
            host.path(new)
        ));
    }
}

#[test]
fn the_branch_of_another_work_tree_stays() {
    for script in [
        "git branch -m side renamed",
        "git pack-refs --all; git update-ref -d refs/heads/side",
    ] {
        let host = repository();
        host.outside("git worktree add -q ../side").succeeds();
        assert!(
            host.inside(script).stderr.contains("That branch is back"),
            "{script}"
        );
        host.outside("git -C ../side status -sb")
            .succeeds_with("## side");
        let control = host.inside("git gc -q");
        assert_eq!(control.code, Some(0));
        assert!(!control.stderr.contains("That branch"), "{control:?}");
    }
}

#[test]
#[ignore = "needs git 2.46 or later, for `git refs`"]
fn refs_can_be_migrated() {
    let host = repository();
    for format in ["reftable", "files"] {
        host.inside(&format!(
            "rm -rf .git/logs; git refs migrate --ref-format={format}"
        ))
        .succeeds();
        host.outside("git rev-parse --show-ref-format; git log --format=%s")
            .succeeds_with(&format!("{format}\nfirst"));
    }
}
