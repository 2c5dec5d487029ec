//! Git works in a repository of which files are hidden, and leaves those alone.

use serde_json::json;

use crate::support::{Host, eventually};

const WORK: &str = "echo two > a; git diff --name-only; git stash -q; cat a; git stash pop -q; git add -A; \
    git commit -qm second; git status --short; ! cat .env 2> /dev/null";

fn repository(set_up: &str) -> Host {
    let host = Host::new();
    let files = "mkdir keys; echo committed | tee .env keys/id > /dev/null; echo one > a; git add .; git commit -qm first";
    host.outside(&format!(
        "set -e; {set_up}; {files}; echo local > .env; echo untracked > 'new key'"
    ))
    .succeeds();
    host.profile("base", "extends = 'base'\nfiles.hide = ['$workspace/.env', '$workspace/keys', '$workspace/new key']");
    host
}

#[test]
fn diff_stash_and_add_work_and_keep_the_committed_content() {
    let linked = "git commit -qm zero --allow-empty; mv ../project ../main; git -C ../main worktree add -q ../project; cd ../project";
    for set_up in [
        ":",
        "git config index.version 4",
        "rm -rf .git; git init -q --object-format=sha256",
        linked,
    ] {
        let host = repository(set_up);
        host.inside(&format!("set -e; {WORK}"))
            .succeeds_with("a\none");
        host.outside("git show HEAD:.env HEAD:keys/id HEAD:a; cat .env")
            .succeeds_with("committed\ncommitted\ntwo\nlocal");
        host.outside("git status --short; git ls-files -v | grep -v ^H; git fsck --no-dangling")
            .succeeds_with(" M .env\n?? \"new key\"");
    }
}

#[test]
fn a_run_that_does_not_write_the_repository_leaves_its_index_as_it_is() {
    let host = repository(":");
    host.write("a", "changed\n");
    let before = host.snapshot("", true);
    host.run(["--profile", "readonly", "git", "diff", "--name-only"])
        .succeeds_with("a");
    let mut client = host.serve();
    let view = client.review(WORK);
    assert_eq!(
        (&view["stdout"], host.snapshot("", true)),
        (&json!("a\none\n"), before)
    );
    assert_eq!(
        client
            .call(
                "exec",
                json!({ "script": "git diff --stat", "resume": view["job_id"] })
            )
            .ok()["exit_code"],
        0
    );
    let reference = client.on_job("job_apply", &view).ok()["ref"].take();
    host.outside(&format!("git show {}:.env", reference.as_str().unwrap()))
        .succeeds_with("committed");
}

#[test]
fn the_marks_last_while_any_run_needs_them_and_only_cordons_own_are_taken_back() {
    let host = repository(":");
    host.outside("git update-index --skip-worktree keys/id")
        .succeeds();
    let marked = || host.outside("git ls-files -v | grep ^S").stdout;
    let mut client = host.serve();
    let long = client.background("until test -e .git/go; do sleep 0.02; done; git diff --stat");
    assert_eq!(client.exec("git diff --stat")["exit_code"], 0);
    host.write(".git/go", "");
    assert_eq!(
        client.call("job_wait", json!({ "job_id": long })).ok()["exit_code"],
        0
    );
    assert_eq!(marked(), "S keys/id\n");

    client.background("sleep 60");
    client.server.signal(nix::sys::signal::Signal::SIGKILL);
    client.server.exit_code();
    assert_eq!(marked(), "S .env\nS keys/id\n");
    let _next = host.serve();
    eventually("the next server has taken it back", || {
        marked() == "S keys/id\n"
    });
}

#[test]
fn marks_are_taken_back_after_a_crash_though_the_state_is_lost_and_the_repository_has_moved() {
    let host = repository(":");
    let mut client = host.serve();
    client.background("touch .git/began; sleep 60");
    eventually("it runs", || host.exists(".git/began"));
    client.server.signal(nix::sys::signal::Signal::SIGKILL);
    client.server.exit_code();
    host.outside("rm -r ~/.local/state/cordon; cp -a ../project ../moved")
        .succeeds();
    let marked = || {
        host.outside("git -C ../moved ls-files -v | grep -c ^S")
            .stdout
    };
    assert_eq!(marked(), "2\n");
    host.run(["--cwd", "../moved", "true"]).succeeds();
    assert_eq!(marked(), "0\n");
}

#[test]
fn a_note_says_when_git_can_not_be_made_to_pass_over_a_hidden_file() {
    let host = Host::new();
    host.profile("base", "extends = 'base'\nfiles.hide = ['$workspace/.env']");
    host.write(".env", "secret");
    assert!(host.serve().exec("git add -A")["notes"].is_null());
    host.outside("rm -r .git/info").succeeds();
    assert!(
        host.serve().exec("true")["notes"]
            .to_string()
            .contains("info/exclude")
    );
}
