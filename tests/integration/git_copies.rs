//! A run can write git's config and hooks, but only harmless keys reach the host.
//!
//! `src/git/carry_back.rs` tries many more keys and values.

use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use crate::support::{Host, eventually};

/// `https://example.com/` leads to the root, where `lib.git` is a repository with one commit.
fn with_forge() -> Host {
    let host = Host::new();
    host.outside(
        "set -e; git config --global url.$HOME/Work/.insteadOf https://example.com/; \
         git config --global protocol.file.allow always; mkdir a b; touch a/1 b/2; git add .; git commit -qm one; \
         git clone -q --bare . ../lib.git; git init -q --bare app.git; echo app.git > .git/info/exclude",
    )
    .succeeds();
    host
}

#[track_caller]
fn notes(run: &Value) -> String {
    assert!(run["exit_code"] == 0 && run["denials"].is_null(), "{run:#}");
    run["notes"].to_string()
}

#[test]
fn remotes_and_tracking_are_carried_back_and_the_rest_is_named() {
    let host = with_forge();
    let inode = || std::fs::metadata(host.path(".git/config")).unwrap().ino();
    let before = inode();
    let mut client = host.serve();
    let said = notes(&client.exec(
        "set -e; git remote add origin https://example.com/project/app.git; git push -qu origin main; \
         git config core.fsmonitor ./evil; git remote add local ./app.git",
    ));
    let (kept, dropped) = said.split_once("not carried back").unwrap();
    assert!(
        kept.contains("remote.origin.url = https://example.com/project/app.git"),
        "{said}"
    );
    assert!(
        dropped.contains("core.fsmonitor") && dropped.contains("remote.local.url"),
        "{said}"
    );
    host.outside("git remote; git rev-parse --abbrev-ref @{u}; git config core.fsmonitor || true")
        .succeeds_with("origin\norigin/main");

    notes(
        &client.exec(
            "git branch -m main trunk && git remote set-url origin https://example.com/other",
        ),
    );
    host.outside("git config --local --get-regexp 'branch|url'").succeeds_with(
        "remote.origin.url https://example.com/project/app.git\nbranch.trunk.merge refs/heads/main\nbranch.trunk.remote origin",
    );
    assert_eq!(inode(), before);
    assert_eq!(notes(&client.exec("git status")), "null");
}

#[test]
fn submodules_and_a_sparse_checkout_work_across_runs() {
    let host = with_forge();
    host.outside(
        "git submodule -q add https://example.com/lib.git lib; git commit -qm two; git submodule -q deinit lib; rm -rf .git/modules",
    )
    .succeeds();
    let mut client = host.serve();
    assert!(notes(&client.exec("git submodule update --init")).contains("submodule.lib.url"));
    notes(&client.exec("git submodule update --init --remote && test -e lib/a/1"));
    host.outside("git config submodule.lib.active")
        .succeeds_with("true");
    assert!(notes(&client.exec("git -C lib config core.pager evil")).contains("core.pager"));
    host.outside("git -C lib config core.pager").exits(1);

    notes(&client.exec("git sparse-checkout set a"));
    host.outside("git sparse-checkout list; test ! -e b")
        .succeeds_with("a");
    notes(&client.exec("git sparse-checkout disable"));
    host.outside("git config core.sparseCheckout; ls b")
        .succeeds_with("false\n2");
}

#[test]
fn a_carry_back_leaves_the_config_covered_in_other_runs() {
    let host = with_forge();
    let mut client = host.serve();
    let script = "touch began; until test -e go; do sleep 0.02; done; git config core.pager evil";
    let call = client.begin("exec", json!({ "script": script, "cwd": "project" }));
    eventually("it runs", || host.exists("began"));
    notes(&client.exec("git remote add beside https://example.com/beside; touch done"));
    host.write("go", "");
    assert!(notes(&client.finish(call).ok()).contains("not carried back"));
    host.outside("git remote; git config core.pager || true")
        .succeeds_with("beside");
}

#[test]
fn a_hostile_copy_changes_nothing() {
    let host = with_forge();
    let secret = host.write(
        "~/.secret",
        "[remote \"secret\"]\nurl = https://example.com/secret\n",
    );
    let before = host.read(".git/config");
    let mut client = host.serve();
    for attack in [
        format!("ln -sf {secret} $copy"),
        "rm $copy; mkfifo $copy".into(),
        "rm $copy; mkdir $copy".into(),
        "rm -r $(dirname $copy)".into(),
        "head -c 2000000 /dev/zero | tr '\\0' '#' >> $copy".into(),
        "echo '[' >> $copy".into(),
        ": > $copy".into(),
    ] {
        let said = notes(&client.exec(&format!("copy=$(readlink .git/config); {attack}")));
        assert!(
            said.contains("reach") || said.contains("not carried back"),
            "{attack}: {said}"
        );
        assert!(!said.contains("secret"), "{said}");
        assert_eq!(host.read(".git/config"), before, "{attack}");
    }
}

#[test]
fn hooks_can_be_written_but_do_not_reach_the_host() {
    let host = with_forge();
    host.script(".git/hooks/pre-commit", "echo of the host");
    let before = host.snapshot(".git/hooks", true);
    let mut client = host.serve();
    let run = client.exec("cd .git/hooks; ./pre-commit; mv pre-commit pre-commit.legacy; echo 'echo own' > pre-commit; sh pre-commit");
    assert_eq!(run["stdout"], "of the host\nown\n");
    assert!(
        notes(&run).contains("did not reach the host") && notes(&run).contains("pre-commit.legacy")
    );
    assert_eq!(host.snapshot(".git/hooks", true), before);
    assert_eq!(
        client.exec(".git/hooks/pre-commit")["stdout"],
        "of the host\n"
    );
}

#[test]
fn under_review_or_protect_nothing_reaches_the_git_folder() {
    let host = with_forge();
    let before = host.snapshot(".git", true);
    let mut client = host.serve();
    let view =
        client.review("git remote add origin https://example.com/a; touch .git/hooks/x file");
    assert!(notes(&view).contains("under review") && notes(&view).contains("remote.origin.url"));
    client.on_job("job_apply", &view).ok();
    assert_eq!(host.snapshot(".git", true), before);

    host.profile(
        "command",
        "extends = 'command'\nfiles.protect = ['$workspace/.git/config', '$workspace/.git/hooks']",
    );
    host.inside("git remote add origin https://example.com/a")
        .fails_with("out of `protect`");
    host.inside("touch .git/hooks/x").fails_with("Read-only");
}

#[test]
fn a_git_folder_that_lies_elsewhere_is_guarded_once_it_is_granted() {
    let host = Host::new();
    host.outside("rm -rf .git; git init -q --separate-git-dir ../app.git")
        .succeeds();
    let script =
        "git commit -qm one --allow-empty; git config core.fsmonitor x; touch ../app.git/hooks/x";
    host.run(["--write", "../app.git", "sh", "-ec", script])
        .succeeds();
    host.outside(
        "git log --format=%s; ! git config core.fsmonitor && test ! -e ../app.git/hooks/x",
    )
    .succeeds_with("one");
}
