//! An undo is careful with what is not its job's: guarded files, other jobs and other projects.

use super::*;

#[test]
fn what_is_hidden_is_never_stored_and_what_is_protected_never_changed() {
    let host = lived_in();
    host.profile("base", "extends = 'base'\nfiles.hide = ['$workspace/**/*.key']\nfiles.protect = ['$workspace/docs']");
    host.write("src/first.key", "hidden-first\n");
    let mut client = host.serve();
    let call = client.begin_paused(&host, "echo run > src/a", "true");
    host.outside("echo hidden-later > later.key; echo mine >> docs/d")
        .succeeds();
    let run = client.resume(&host, call);
    assert_eq!(listed(&run), ["modified src/a"]);
    assert_noted(&undo(&mut client, &run), "docs/d");
    host.outside("cat src/first.key later.key docs/d")
        .succeeds_with("hidden-first\nhidden-later\ndoc\nmine");
    assert!(is_stored(&host, "uncommitted") && !is_stored(&host, "hidden-"));
}

#[test]
fn a_rule_that_came_after_the_job_holds_for_its_diff_and_its_undo() {
    let host = lived_in();
    let mut client = host.serve();
    let run = change(&mut client, "rm .env docs/d untracked");
    assert!(
        client.on_job("job_diff", &run).ok()["diff"]
            .as_str()
            .unwrap()
            .contains("KEY=1")
    );
    host.profile(
        "base",
        "extends = 'base'\nfiles.hide = ['$workspace/.e*']\nfiles.protect = ['$workspace/docs/*']",
    );
    let mut client = host.serve();
    assert!(
        !client
            .on_job("job_diff", &run)
            .ok()
            .to_string()
            .contains("KEY=1")
    );
    assert_eq!(listed(&undo(&mut client, &run)), ["added untracked"]);
}

#[test]
fn a_client_names_paths_if_another_job_has_overlapped_but_not_for_a_service() {
    let host = lived_in();
    let mut client = host.serve();
    let service = client
        .call(
            "exec",
            json!({ "script": "sleep 600", "cwd": "project", "service": true, "wait": 0 }),
        )
        .ok();
    let alone = change(&mut client, "touch alone");
    undo(&mut client, &alone);

    let call = client.begin_paused(&host, "touch first", "true");
    change(&mut client, "touch second");
    let run = client.resume(&host, call);
    assert_noted(&run, "other calls");
    client
        .on_job("job_undo", &run)
        .refused("conflict", "`paths`");
    undo_with(&mut client, &run, json!({ "paths": ["first"] })).ok();
    assert_eq!([host.exists("first"), host.exists("second")], [false, true]);
    host.cli(["job", "undo", run["job_id"].as_str().unwrap()])
        .succeeds();
    assert!(!host.exists("second"));
    client.on_job("job_kill", &service).ok();
}

#[test]
fn a_client_can_not_undo_the_operators_job() {
    let host = lived_in();
    let run = host
        .run(["--checkpoint", "--json", "--", "touch", "new"])
        .json();
    assert_eq!(host.serve().on_job("job_undo", &run).0["isError"], true);
    assert!(host.exists("new"));
    host.cli(["job", "undo", "last"]).succeeds();
    assert!(!host.exists("new"));
}

#[test]
fn a_call_in_the_folder_of_the_projects_stores_none_of_them() {
    let host = lived_in();
    host.write("~/Work/notes", "the-notes");
    let mut client = host.serve();
    let run = client.call("exec", json!({ "script": "rm notes" })).ok();
    undo(&mut client, &run);
    let written = client
        .call("file_write", json!({ "path": "notes", "content": "" }))
        .ok();
    host.cli([
        "checkpoint",
        "restore",
        written["checkpoint"].as_str().unwrap(),
    ])
    .succeeds();
    assert_eq!(host.read("~/Work/notes"), "the-notes");
    assert!(host.exists("src/a") && !is_stored(&host, "uncommitted"));
}

#[test]
fn a_clients_own_write_during_its_job_is_not_lost() {
    let host = lived_in();
    let mut client = host.serve();
    let call = client.begin_paused(&host, "touch run", "true");
    let write = json!({ "path": "project/written", "content": "" });
    client.call("file_write", write).ok();
    let run = client.resume(&host, call);
    assert_noted(
        &undo_with(&mut client, &run, json!({ "dry_run": true })).ok(),
        "`paths`",
    );
    client
        .on_job("job_undo", &run)
        .refused("conflict", "`paths`");
}

#[test]
fn another_projects_checkpoint_is_not_restored_from_here() {
    let host = lived_in();
    host.outside("git init -q ../other").succeeds();
    let run = change(&mut host.serve(), "touch new");
    let restore = ["checkpoint", "restore", run["checkpoint"].as_str().unwrap()];
    let mut elsewhere = host.command(crate::support::binary());
    elsewhere
        .current_dir(host.path("~/Work/other"))
        .args(restore);
    let outcome = crate::support::Outcome::of(&mut elsewhere);
    assert!(outcome.stderr.contains("Work/project") && host.exists("new"));
    host.cli(restore).succeeds();
    assert!(!host.exists("new"));
}
