//! Git works in a repository of which files are hidden, and leaves those alone.

use serde_json::json;

use crate::support::Host;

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
        "git config core.splitIndex true",
        "touch .env; chmod +x .env",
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
fn the_users_git_sees_their_own_edit_of_a_hidden_file_during_a_run() {
    let host = repository(":");
    let mut client = host.serve();
    // The new index can come before the stand-in that fits it. Git must not rewrite it meanwhile.
    let after = "until test -z \"$(git --no-optional-locks status -s 2>&1)\"; do sleep 0.05; done; echo two > a; git commit -qam run";
    let call = client.begin_paused(&host, "true", after);
    host.outside("git ls-files -v | grep -v ^H; echo a longer line > .env; git commit -qam mine")
        .succeeds_with("");
    assert_eq!(client.resume(&host, call)["exit_code"], 0);
    host.outside("git show HEAD:.env HEAD:a")
        .succeeds_with("a longer line\ntwo");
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
