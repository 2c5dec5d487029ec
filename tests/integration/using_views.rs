//! Naming jobs at the shell, going on with a view there, and the file tools on a view.

use serde_json::{Value, json};

use crate::landing::{go_on, paused};
use crate::review::{listed, repository};

#[test]
fn a_job_is_named_by_the_start_of_its_id_or_as_the_projects_last() {
    let host = repository();
    host.cli(["job", "diff", "last"])
        .fails_with("no job was started");
    let run = host
        .run([
            "--review",
            "--json",
            "sh",
            "-c",
            "mkdir new; echo 1 > new/file",
        ])
        .json();
    host.outside("git init -q ../other; cd ../other; $CORDON run --review touch other")
        .succeeds();
    host.serve().review("touch clients");
    let id = run["job_id"].as_str().unwrap();
    for name in ["last", "LAST", &id[..7], &id[2..7], &id[2..]] {
        assert_eq!(
            host.cli(["job", "show", "--json", name]).json()["job_id"],
            id,
            "{name}"
        );
    }
    host.run([
        "--resume",
        "last",
        "--cwd",
        "new",
        "sh",
        "-c",
        "echo 2 >> file",
    ])
    .succeeds();
    host.outside("cd src; $CORDON job apply last; cat ../new/file")
        .succeeds();
    assert_eq!(host.read("new/file"), "1\n2\n");
    host.outside("$CORDON job list | grep -c ' other  '")
        .succeeds_with("1");

    let twins = "UPDATE jobs SET id = 0xabc00000 + serial WHERE serial <= 2";
    host.database().execute(twins, []).unwrap();
    host.cli(["job", "show", "abc0"])
        .fails_with("j-abc00001, j-abc00002");
}

#[test]
fn several_views_are_discarded_at_once() {
    let host = repository();
    let mut client = host.serve();
    let runs = [1, 2, 3, 4].map(|number| client.review(&format!("touch {number}")));
    let id = |number: usize| runs[number]["job_id"].as_str().unwrap();
    host.cli(["job", "discard", id(0), "j-00000000", id(1)])
        .fails_with("j-00000000");
    let age = "UPDATE jobs SET ended = ended - 8 * 86400000 WHERE serial = 3";
    host.database().execute(age, []).unwrap();
    host.cli(["job", "discard", "--older-than", "7d"])
        .succeeds_with(&format!("added    3\n{}: discarded", id(2)));
    let states = runs.map(|run| client.on_job("job_status", &run).ok()["review"].take());
    assert_eq!(states, ["discarded", "discarded", "discarded", "pending"]);
}

#[test]
fn the_file_tools_work_on_a_view() {
    let host = repository();
    host.profile("base", "extends = 'base'\nreview = true\nfiles.hide = ['$workspace/docs']\nfiles.protect = ['$workspace/src/b']");
    let before = host.snapshot("", true);
    let mut client = host.serve();
    let clean = client.review("true");
    let run = paused(
        &mut client,
        "echo view > a; mkdir new; ln -s ../a new/link; ln -s /etc new/out",
    );
    let mut call = |tool, run: &Value, mut arguments: Value| {
        arguments["job_id"] = run["job_id"].clone();
        client.call(tool, arguments)
    };
    for path in ["project/a", "a", "new/link"] {
        assert_eq!(
            call("file_read", &run, json!({ "path": path })).ok()["content"],
            "view\n"
        );
    }
    assert_eq!(
        call("file_read", &clean, json!({ "path": "a" })).ok()["content"],
        "one\n"
    );
    assert_eq!(
        call("file_stat", &run, json!({ "path": "new/link" })).ok()["type"],
        "symlink"
    );
    assert!(
        call("file_list", &run, json!({}))
            .ok()
            .to_string()
            .contains("\"new\"")
    );
    assert_eq!(
        call("file_search", &run, json!({ "pattern": "^view" })).ok()["matches"][0]["path"],
        "project/a"
    );
    call("file_read", &run, json!({ "path": "docs/d" })).refused("access_denied", "hidden");
    call("file_read", &run, json!({ "path": "new/out/passwd" }))
        .refused("access_denied", "outside the view");
    call("file_write", &run, json!({ "path": "x", "content": "" })).refused("busy", "in use");

    go_on(&mut client, &run, "rm -r new");
    for (path, code, reason) in [
        ("src/b", "access_denied", "read-only"),
        (".git/config", "not_allowed", ".git"),
    ] {
        client
            .call(
                "file_write",
                json!({ "job_id": run["job_id"], "path": path, "content": "" }),
            )
            .refused(code, reason);
    }
    client
        .call(
            "file_write",
            json!({ "job_id": run["job_id"], "path": "made/file", "content": "" }),
        )
        .ok();
    client
        .call(
            "file_edit",
            json!({ "job_id": clean["job_id"], "path": "a", "old": "one", "new": "edited" }),
        )
        .ok();
    assert_eq!(
        listed(&client.on_job("job_diff", &run).ok()),
        "modified a, added made/file"
    );
    assert_eq!(
        client.on_job("job_status", &clean).ok()["review"],
        "pending"
    );
    assert_eq!(host.snapshot("", true), before);
}
