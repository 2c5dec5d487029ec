//! `also`: several projects in one run, with one diff, one apply and one undo.

use serde_json::{Value, json};

use crate::review::listed;
use crate::support::{Client, Host};

const EDIT: &str = "echo new >> app; echo new >> ../lib/lib";
const COMMIT: &str = "git commit -qam in-app; git -C ../lib commit -qam in-lib";

/// The project with the file `app`, and beside it the repositories `lib` and `third`.
fn app_and_lib() -> Host {
    let host = Host::new();
    host.outside(
        "first() { echo old > $1; git add .; git commit -qm first; }; first app
         for it in lib third; do git init -q ../$it; (cd ../$it; first $it); done",
    )
    .succeeds();
    host
}

fn in_both(client: &mut Client, script: &str, review: bool) -> Value {
    let arguments =
        json!({ "script": script, "cwd": "project", "also": ["lib"], "review": review });
    client.call("exec", arguments).ok()
}

fn contents(host: &Host) -> [String; 2] {
    [host.read("app"), host.read("../lib/lib")]
}

fn subjects(host: &Host, name: &str) -> String {
    let script = format!("git log -1 --format=%s {name}; git -C ../lib log -1 --format=%s {name}");
    host.outside(&script).stdout
}

#[test]
fn a_further_project_is_written_and_guarded_like_the_workspace() {
    let host = app_and_lib();
    host.profile(
        "command",
        "extends = 'command'\nfiles.hide = ['$workspace/.env']",
    );
    host.write("../lib/.env", "hidden");
    let mut client = host.serve();
    let script = "cd ../lib; touch new ../third/new; cat .env; git config core.fsmonitor evil
                  git config branch.main.description kept; echo evil > .git/hooks/pre-commit";
    let run = in_both(&mut client, script, false);
    assert!(
        host.exists("../lib/new") && !host.exists("../third/new"),
        "{run}"
    );
    assert!(
        run["stdout"] == "" && run["denials"].to_string().contains("`also`"),
        "{run}"
    );
    assert_eq!(run["also"], json!([host.path("~/Work/lib")]));
    assert!(
        !host.read("../lib/.git/config").contains("evil")
            && !host.exists("../lib/.git/hooks/pre-commit")
    );
    assert!(
        run["notes"]
            .to_string()
            .contains("lib/.git/hooks did not reach the host"),
        "{run}"
    );
}

#[test]
fn it_picks_among_the_roots_and_widens_no_profile() {
    let host = app_and_lib();
    host.config("tools.exec.profiles = ['readonly']");
    host.write("/outside/file", "");
    host.outside("ln -s ../../outside ../link; git worktree add -q ../linked; git init -q inner")
        .succeeds();
    let mut client = host.serve();
    let mut with = |also: &str, profile: &str| {
        let script = format!("touch {}/{also}/new", host.root);
        client.call(
            "exec",
            json!({ "script": script, "cwd": "project", "also": [also], "profile": profile }),
        )
    };
    with("link", "").refused("access_denied", "outside the roots");
    with("absent", "").refused("not_found", "does not exist");
    with("linked", "").refused("invalid_argument", "share a git folder");
    with("project/inner", "").refused("invalid_argument", "one holds the other");
    assert_eq!(with("lib", "readonly").ok()["exit_code"], 1);
    assert_eq!(with("lib", "").ok()["exit_code"], 0);
    assert!(with("project", "").ok()["also"].is_null());
}

#[test]
fn a_plain_job_has_one_diff_and_its_undo_is_whole_or_nothing() {
    let host = app_and_lib();
    let mut client = host.serve();
    let run = in_both(&mut client, &format!("{EDIT}; {COMMIT}"), false);
    assert_eq!(listed(&run), "modified app, modified ../lib/lib");
    let diff = client.on_job("job_diff", &run).ok();
    let text = diff["diff"].as_str().unwrap();
    assert!(
        text.contains("+++ b/app\n") && text.contains("+++ b/../lib/lib\n"),
        "{diff}"
    );

    host.write("../lib/lib", "old\nmine\n");
    client
        .on_job("job_undo", &run)
        .refused("conflict", "in ../lib");
    assert_eq!(host.read("app"), "old\nnew\n");
    host.write("../lib/lib", "old\nnew\n");
    assert_eq!(listed(&client.on_job("job_undo", &run).ok()), listed(&run));
    assert_eq!(contents(&host), ["old\n"; 2]);
    assert_eq!(subjects(&host, "HEAD"), "first\nfirst\n");
}

#[test]
fn a_plain_job_that_changes_one_project_leaves_later_edits_of_the_other_alone() {
    let host = app_and_lib();
    let mut client = host.serve();
    let run = in_both(
        &mut client,
        "echo new >> ../lib/lib; touch ../lib/added",
        false,
    );
    host.write("app", "mine\n");
    let named = json!({ "job_id": run["job_id"], "paths": ["../lib/added"] });
    assert_eq!(
        listed(&client.call("job_undo", named).ok()),
        "deleted ../lib/added"
    );
    assert_eq!(
        listed(&client.on_job("job_undo", &run).ok()),
        "modified ../lib/lib"
    );
    assert_eq!(contents(&host), ["mine\n", "old\n"]);
}

#[test]
fn a_view_freezes_both_and_is_applied_and_undone_whole_or_not_at_all() {
    let host = app_and_lib();
    let mut client = host.serve();
    let run = in_both(&mut client, "echo new >> app", true);
    host.write("../lib/later", "");
    let more = json!({ "script": "ls ../lib; echo new >> ../lib/lib", "resume": run["job_id"] });
    let more = client.call("exec", more).ok();
    assert_eq!(
        (&more["stdout"], &*listed(&more)),
        (&json!("lib\n"), "modified app, modified ../lib/lib")
    );
    assert_eq!(contents(&host), ["old\n"; 2]);
    let read = json!({ "job_id": run["job_id"], "path": "../lib/lib" });
    assert!(
        client
            .call("file_read", read)
            .ok()
            .to_string()
            .contains("new")
    );
    let wider = json!({ "script": "true", "resume": run["job_id"], "also": ["third"] });
    client
        .call("exec", wider)
        .refused("conflict", "the view is of");

    host.write("../lib/lib", "mine\n");
    client
        .on_job("job_apply", &run)
        .refused("conflict", "in ../lib");
    assert_eq!(host.read("app"), "old\n");
    host.write("../lib/lib", "old\n");
    assert_eq!(client.on_job("job_apply", &run).ok()["review"], "applied");
    assert_eq!(contents(&host), ["old\nnew\n"; 2]);

    host.write("../lib/lib", "old\nmine\n");
    client
        .on_job("job_undo", &run)
        .refused("conflict", "in ../lib");
    assert_eq!(host.read("app"), "old\nnew\n");
    host.write("../lib/lib", "old\nnew\n");
    assert_eq!(client.on_job("job_undo", &run).ok()["review"], "undone");
    assert_eq!(contents(&host), ["old\n"; 2]);
}

#[test]
fn a_view_stays_pending_for_one_project_and_shows_only_that() {
    let host = app_and_lib();
    let mut client = host.serve();
    let run = in_both(&mut client, EDIT, true);
    let first = client
        .call(
            "job_apply",
            json!({ "job_id": run["job_id"], "paths": ["app"] }),
        )
        .ok();
    assert_eq!(
        (&first["review"], &*listed(&first)),
        (&json!("pending"), "modified app")
    );
    assert_eq!(client.on_job("job_status", &run).ok()["review"], "pending");
    let diff = client.on_job("job_diff", &run).ok();
    assert!(
        listed(&diff) == "modified ../lib/lib" && !diff["diff"].to_string().contains("b/app"),
        "{diff}"
    );
    assert_eq!(
        listed(&client.on_job("job_discard", &run).ok()),
        "modified ../lib/lib"
    );
    assert_eq!(contents(&host), ["old\nnew\n", "old\n"]);
    client.on_job("job_undo", &run).ok();
    assert_eq!(contents(&host), ["old\n"; 2]);
}

#[test]
fn a_branch_is_made_in_each_project_that_has_work_or_in_none() {
    let host = app_and_lib();
    let script = format!("{EDIT}; {COMMIT}");
    host.run([
        "--review", "--also", "../lib", "--also", "../third", "sh", "-c", &script,
    ])
    .succeeds();
    host.outside("git -C ../lib branch taken").succeeds();
    host.cli(["job", "apply", "last", "--branch", "taken"])
        .fails_with("in ../lib");
    assert_eq!(subjects(&host, "taken"), "first\n");
    host.cli(["job", "apply", "last", "--branch", "work"])
        .succeeds();
    assert_eq!(subjects(&host, "work"), "in-app\nin-lib\n");
    host.outside("git -C ../third branch --list work")
        .succeeds_with("");
}

#[test]
fn commits_land_on_each_current_branch_or_on_none() {
    let host = app_and_lib();
    host.run(["--review", "--also", "../lib", "sh", "-c", EDIT])
        .succeeds();
    host.run(["--resume", "last", "sh", "-c", COMMIT])
        .succeeds();
    let lock = host.write("../lib/.git/refs/heads/main.lock", "");
    host.cli(["job", "apply", "last", "--commits"])
        .fails_with("nothing was changed");
    assert_eq!(contents(&host), ["old\n"; 2]);
    assert_eq!(subjects(&host, "HEAD"), "first\nfirst\n");
    std::fs::remove_file(lock).unwrap();

    host.cli(["job", "apply", "last", "--commits"]).succeeds();
    assert_eq!(subjects(&host, "HEAD"), "in-app\nin-lib\n");
    host.outside("git status --short; git -C ../lib status --short")
        .succeeds_with("");
    host.cli(["job", "undo", "last"]).succeeds();
    assert_eq!(subjects(&host, "HEAD"), "first\nfirst\n");
    assert_eq!(contents(&host), ["old\n"; 2]);
}

#[test]
fn a_write_that_review_would_refuse_is_refused_at_once() {
    let host = app_and_lib();
    host.run(["--review", "--write", "../lib", "true"])
        .fails_with("--also");
    host.run(["--review", "--read", "../lib", "true"])
        .succeeds();
}

#[test]
fn an_agent_keeps_its_further_projects_when_it_is_resumed() {
    let host = app_and_lib();
    host.script(
        "~/.local/bin/writer",
        "echo new >> ../lib/lib; ls ../third 2>&1",
    );
    host.profile(
        "writer",
        "files.write = ['$workspace']\nagent = { program = 'writer', resume_args = ['again'] }",
    );
    host.cli(["agent", "writer", "--also", "../lib", "work"])
        .fails_with("No such file");
    host.cli(["agent", "writer", "--resume", "last", "work"])
        .fails_with("No such file");
    assert_eq!(host.read("../lib/lib"), "old\nnew\nnew\n");
}

#[test]
fn an_apply_that_is_killed_at_any_step_has_happened_in_both_or_in_neither() {
    let host = app_and_lib().with_probe();
    host.run(["--review", "--also", "../lib", "sh", "-c", EDIT])
        .succeeds();
    let (mut half_done, mut finished) = (0, 0);
    for step in 0.. {
        let killed = host.outside(&format!("probe kill-at {step} $CORDON job apply last"));
        if killed.succeeds() == "exited 0" {
            break;
        }
        let [app, lib] = ["app", "../lib/lib"].map(|it| host.outside(&format!("cat {it}")).stdout);
        half_done += usize::from(app != lib);
        let is_applied = host.cli(["job", "diff", "last", "--json"]).json()["review"] == "applied";
        let wanted = if is_applied { "old\nnew\n" } else { "old\n" };
        assert_eq!(contents(&host), [wanted; 2], "step {step}");
        if is_applied {
            host.cli(["job", "undo", "last"]).succeeds();
            finished += 1;
        }
    }
    assert!(half_done > 0 && finished > 2, "{half_done} {finished}");
}

#[test]
fn the_file_tools_reach_each_project_of_a_view_and_never_guess_between_two() {
    let host = app_and_lib();
    let mut client = host.serve();
    let script = "mkdir lib project; for it in lib/lib lib/inner project/app ../lib/outer; do echo needle $it > $it; done";
    let job = in_both(&mut client, script, true)["job_id"].take();
    let mut read = |path: &str| client.call("file_read", json!({ "job_id": job, "path": path }));
    for (path, file) in [
        ("lib/inner", "lib/inner"),
        ("lib/outer", "../lib/outer"),
        ("../lib/outer", "../lib/outer"),
    ] {
        assert_eq!(read(path).ok()["content"], format!("needle {file}\n"));
    }
    for path in ["lib/lib", "lib/new", "project/app"] {
        read(path).refused("invalid_argument", "could be");
    }
    let found = client
        .call("file_search", json!({ "job_id": job, "pattern": "needle" }))
        .ok();
    assert_eq!(found["matches"].as_array().unwrap().len(), 4, "{found}");

    let script = format!(
        "$CORDON job diff {} | git apply --unsafe-paths",
        job.as_str().unwrap()
    );
    host.outside(&script).succeeds();
    assert_eq!(host.read("../lib/outer"), "needle ../lib/outer\n");
}
