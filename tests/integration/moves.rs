//! What lands is what the diff showed, also where git ignores a part; and an undo takes all of it
//! back.

use serde_json::{Value, json};

use crate::landing::{merge, resume, with_lines};
use crate::review::{listed, repository};
use crate::support::Host;

fn diff(host: &Host, run: &Value) -> String {
    host.cli(["job", "diff", run["job_id"].as_str().unwrap()])
        .succeeds()
        .into()
}

#[test]
fn a_move_lands_whole_and_is_undone_whole() {
    for script in [
        "mv lines archive/",
        "mv lines archive/kept; echo more >> archive/old; git checkout -q archive/old 2> /dev/null || echo old > archive/old",
        "mv lines archive/; sed -i 1d archive/lines",
        "mv lines lines.log",
        "mv src lib",
        "mv src lib; echo more >> lib/.env",
        "mkdir new; git mv src/deep new/",
        "mv config settings",
        "rm kept.log",
        "git rm -q kept.log",
    ] {
        let host = with_lines();
        host.outside(
            "set -e; printf 'archive/\\n.env\\n__pycache__\\n' >> .gitignore; mkdir archive config src/deep/__pycache__; echo old > archive/old; \
             echo key > src/.env; echo other > config/.env; printf '\\0' > src/deep/__pycache__/c.pyc; ln -s b src/b.log; \
             touch kept.log; git add -f kept.log; git commit -qam more; cp -a . ../direct",
        )
        .succeeds();
        let before = host.snapshot("", false);
        host.outside(&format!("cd ../direct; {script}")).succeeds();
        let mut client = host.serve();
        let run = client.review(script);
        assert_eq!(
            client.on_job("job_apply", &run).ok()["ignored_changes"],
            Value::Null,
            "{script}"
        );
        assert_eq!(
            host.snapshot("", false),
            host.snapshot("../direct", false),
            "{script}"
        );
        client.on_job("job_undo", &run).ok();
        assert_eq!(host.snapshot("", false), before, "{script}");
    }
}

#[test]
fn a_folder_that_ignores_itself_is_no_change() {
    let host = repository();
    let make =
        |folder| format!("mkdir -p {folder}/v; echo '*' > {folder}/.gitignore; touch {folder}/v/x");
    host.outside(&make(".venv")).succeeds();
    let mut client = host.serve();
    let run = client.review(&format!(
        "{}; {}; rm -r .venv",
        make(".pytest_cache"),
        make("new/cache")
    ));
    assert_eq!(
        (&run["review"], &run["ignored_paths"]),
        (&json!("clean"), &json!([".pytest_cache", ".venv", "new"]))
    );
    resume(&mut client, &run, "echo 2 > a");
    let before = host.snapshot("", false).into_keys().collect::<Vec<_>>();
    let applied = client.on_job("job_apply", &run).ok();
    assert!(
        applied["notes"][0]
            .as_str()
            .unwrap()
            .starts_with("not applied: 6 files that git ignores"),
        "{applied}"
    );
    assert_eq!(
        host.snapshot("", false).into_keys().collect::<Vec<_>>(),
        before
    );
}

#[test]
fn a_new_rule_hides_no_change_to_a_file_that_was_there() {
    let host = repository();
    host.write("mine", "untracked");
    let run = host.serve().review(
        "echo '*' > .git/info/exclude; echo run > mine; git rm -q --cached a; echo run > a",
    );
    assert_eq!(listed(&run), "modified a, modified mine");
}

#[test]
fn a_rename_is_shown_as_one_and_git_applies_it() {
    let host = with_lines();
    host.outside("seq 100 200 > src/long; git add .; git commit -qm long; cp -a . ../copy")
        .succeeds();
    let mut client = host.serve();
    let run = client.review("mv src 'new place'; sed -i 1d 'new place/long'; mv lines renamed; sed -i 5d renamed; chmod +x renamed");
    assert_eq!(
        run["changes"][1],
        json!({ "path": "new place/b", "kind": "added", "from": "src/b", "runs_on_host": false })
    );
    let patch = diff(&host, &run);
    assert!(
        patch.matches("rename from").count() == 4 && patch.lines().count() < 45,
        "{patch}"
    );
    host.outside(&format!(
        "cd ../copy; git apply {}",
        host.write("/patch", patch + "\n")
    ))
    .succeeds();
    client.on_job("job_apply", &run).ok();
    assert_eq!(host.snapshot("", false), host.snapshot("../copy", false));
}

#[test]
fn a_merge_takes_the_hosts_edit_along_with_a_move() {
    let host = with_lines();
    let mut client = host.serve();
    let run = client.review("mv lines docs/moved; sed -i 20s/20/view/ docs/moved");
    host.outside("sed -i 1s/1/host/ lines; rm -r docs")
        .succeeds();
    let before = host.snapshot("", false);
    merge(&mut client, &run).ok();
    host.outside("test ! -e lines; grep '[a-z]' docs/moved")
        .succeeds_with("host\nview");
    client.on_job("job_undo", &run).ok();
    assert_eq!(host.snapshot("", false), before);
}

#[test]
fn a_secret_of_several_lines_is_redacted_in_a_diff() {
    let host = repository();
    host.config("secrets.KEY = { file = '~/.key' }");
    host.write("~/.key", "first-made-up-line\nsecond-made-up-line");
    let mut client = host.serve();
    let secret = r"first-made-up-line\nsecond-made-up-line";
    let run = client.review(&format!("printf 'a\\n{secret}\\nb\\n' > text; printf '\\0{secret}' > binary; printf '\\0plain' > other"));
    let page = client.on_job("job_diff", &run).ok();
    let patch = page["diff"].as_str().unwrap();
    assert!(
        page["redacted"] == true
            && !patch.contains("made-up")
            && patch.contains("+a\n+[REDACTED]\n+b\n"),
        "{patch}"
    );
    assert_eq!(patch.matches("GIT binary patch").count(), 1, "{patch}");
    assert!(diff(&host, &run).contains("+second-made-up-line"));
}

#[test]
fn an_undo_takes_back_every_apply_and_keeps_the_users_edits() {
    let host = with_lines();
    let mut client = host.serve();
    let run = client
        .review("sed -i 20s/20/first/ lines; mkdir made; touch made/file; printf '\\0' > made.pyc");
    client.on_job("job_apply", &run).ok();
    host.outside("sed -i 1s/1/between/ lines; echo mine > made/mine")
        .succeeds();
    resume(&mut client, &run, "sed -i 15s/15/second/ lines; rm -r made");
    host.outside("sed -i 5s/5/during/ lines").succeeds();
    merge(&mut client, &run).ok();
    host.outside("sed -i 10s/10/after/ lines; printf '\\0\\1' > made.pyc")
        .succeeds();

    let undone = client.on_job("job_undo", &run).ok();
    assert!(undone["notes"].to_string().contains("made.pyc"), "{undone}");
    host.outside("grep '[a-z]' lines; ls made; cat made/mine")
        .succeeds_with("between\nduring\nafter\nmine\nmine");
}

#[test]
fn an_undone_view_is_resumed_with_its_changes() {
    let host = repository();
    let mut client = host.serve();
    let run = client.review("echo 2 > a; rm -r docs; mkdir new; ln -s a new/link");
    client.on_job("job_apply", &run).ok();
    client.on_job("job_undo", &run).ok();
    let again = client
        .call(
            "exec",
            json!({ "script": "cat a", "resume": run["job_id"] }),
        )
        .ok();
    assert_eq!(
        (&again["stdout"], listed(&again)),
        (&json!("2\n"), listed(&run))
    );
}

#[test]
fn naming_half_a_move_applies_both() {
    for half in ["lines", "moved"] {
        let host = with_lines();
        let mut client = host.serve();
        let run = client.review("mv lines moved; touch other");
        let arguments = json!({ "job_id": run["job_id"], "paths": [half] });
        assert_eq!(
            listed(&client.call("job_apply", arguments).ok()),
            "deleted lines, added moved"
        );
    }
}

#[test]
fn a_new_ignored_file_keeps_its_folder_and_is_no_conflict() {
    let host = repository();
    let mut client = host.serve();
    let run = client.review("rm -r docs");
    host.outside("touch docs/new.log").succeeds();
    client.on_job("job_apply", &run).ok();
    host.outside("ls docs").succeeds_with("new.log");
}
