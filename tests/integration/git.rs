//! Git works in a sandbox, and can't be turned against the host by accident.

use crate::support::Host;

#[test]
fn a_new_branch_can_be_committed_to_and_pushed() {
    let host = Host::new();
    host.outside("git init -q --bare remote.git && git remote add origin remote.git && git config commit.gpgsign true")
        .succeeds();
    let work = host.inside(
        "echo 1 > f && git add f && git commit -qm one && git switch -qc topic && git push -q && git log --format=%an",
    );
    work.succeeds_with("Test");
    host.outside("git -C remote.git log --format=%s topic")
        .succeeds_with("one");
}

#[test]
fn a_run_leaves_no_mount_point_in_the_project() {
    let host = Host::new();
    host.profile(
        "strict",
        "extends = 'command'\n[files]\nhide = ['$workspace/.env', '$workspace/a/b']\nprotect = ['$workspace/deploy']",
    );
    host.run(["--profile", "strict", "ls", "-A"])
        .succeeds_with(".git");
    host.run(["--profile", "strict", "sh", "-c", "kill -KILL $$"])
        .exits(137);
    host.outside("ls -A").succeeds_with(".git");
}

#[test]
fn the_hosts_config_and_hooks_can_not_be_changed() {
    let host = Host::new();
    host.write(".git/modules/lib/HEAD", "");
    host.write(".git/modules/lib/config", "");
    host.inside("touch .git/other").succeeds();
    for change in [
        "echo '#' >> .git/config",
        "touch .git/hooks/pre-commit",
        "echo '#' >> .git/modules/lib/config",
    ] {
        let before = host.snapshot(".git", true);
        assert!(
            host.inside(change)
                .stderr
                .contains("did not reach the host"),
            "{change}"
        );
        assert_eq!(host.snapshot(".git", true), before);
        host.outside(change).succeeds();
    }
    for change in [
        "mv .git old",
        "mv .git/hooks .git/old",
        "rm .git/config",
        "mv .git/modules .git/old",
    ] {
        host.inside(change).fails_with("busy");
    }
}

#[test]
fn a_linked_worktree_can_commit() {
    let host = Host::new();
    let linked = host.path("/linked");
    host.write("main-only", "");
    host.outside(&format!(
        "git commit -qm one --allow-empty && git worktree add -q {linked}"
    ))
    .succeeds();
    let run = |script: &str| host.run(["--cwd", &linked, "sh", "-c", script]);

    run("git commit -qm two --allow-empty").succeeds();
    host.outside("git log -1 --format=%s linked")
        .succeeds_with("two");
    run(&format!("cat {}", host.path("main-only"))).fails_with("No such file");
    run(&format!("touch {}", host.path(".git/hooks/x"))).succeeds();
    assert!(!host.exists(".git/hooks/x"));
    run("echo 'gitdir: elsewhere' > .git").fails_with("Read-only");
}

#[test]
fn a_forged_git_file_gets_nothing() {
    let host = Host::new();
    let linked = host.path("/linked");
    let forged = host.path("/forged");
    host.outside(&format!("git commit -qm one --allow-empty && git worktree add -q {linked} && mkdir {forged} && cp {linked}/.git {forged}")).succeeds();
    let head = host.path(".git/HEAD");
    host.run(["--cwd", &linked, "cat", &head]).succeeds();
    host.run(["--cwd", &forged, "cat", &head])
        .fails_with("No such file");
}
