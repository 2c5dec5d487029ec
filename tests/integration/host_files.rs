//! What git, mise, direnv and a shell on the host obey is read-only, or its change is reported and
//! flagged.

use serde_json::{Value, json};

use crate::review::repository;
use crate::support::Host;

/// How the host is set up, and the file that git then obeys.
const OBEYED: [(&str, &str); 11] = [
    (
        "git config core.hooksPath tools/hooks; mkdir -p tools/hooks",
        "tools/hooks/pre-commit",
    ),
    (
        "git config --global core.hooksPath my-hooks; mkdir my-hooks",
        "my-hooks/pre-push",
    ),
    (
        "printf '[CORE]\\r\\n HooksPath = \"my hooks\" ; c\\r\\n' >> .git/config; mkdir 'my hooks'",
        "my hooks/pre-push",
    ),
    (
        "git config core.hooksPath tools/_; mkdir -p tools/_",
        "tools/pre-commit",
    ),
    ("git config include.path ../common.ini", "common.ini"),
    (
        "git config --global 'includeIf.gitdir:~/.path' ~/Work/project/mine.ini",
        "mine.ini",
    ),
    (
        "git config filter.x.clean 'sh src/clean.sh %f'",
        "src/clean.sh",
    ),
    (
        "touch src/check; ln -s ../../src/check .git/hooks/pre-commit",
        "src/check",
    ),
    ("git init -q --bare mirror", "mirror/hooks/post-receive"),
    (
        "mkdir vendor; git init -q --separate-git-dir vendor/store vendor/lib",
        "vendor/store/config",
    ),
    (
        "git init -q vendor/lib; git -C vendor/lib config core.hooksPath ../../docs",
        "docs/post-checkout",
    ),
];

fn flagged(run: &Value) -> Vec<&str> {
    let changes = run["changes"].as_array().unwrap().iter();
    changes
        .filter(|change| change["runs_on_host"] == true)
        .map(|change| change["path"].as_str().unwrap())
        .collect()
}

#[test]
fn a_change_to_what_git_obeys_is_reported_and_flagged() {
    for (set_up, file) in OBEYED {
        let host = repository();
        host.outside(&format!("set -e; {set_up}")).succeeds();
        let mut client = host.serve();
        let script = format!("echo '#' >> '{file}'; echo 1 >> a");
        assert_eq!(flagged(&client.review(&script)), [file], "{set_up}");
        assert_eq!(
            client.exec("echo 1 >> a; git commit -qam one --no-verify")["notes"],
            Value::Null,
            "{set_up}"
        );
        let run = client.exec(&script);
        assert!(
            run["notes"][0]
                .as_str()
                .is_some_and(|note| note.contains("git on the host")),
            "{set_up}: {run}"
        );
    }
}

#[test]
fn a_git_folder_of_another_name_is_guarded_like_any() {
    let host = Host::new();
    host.outside(
        "rm -rf .git; git init -q --separate-git-dir .store; echo .store > .gitignore; mkdir src",
    )
    .succeeds();
    host.run([
        "--cwd",
        "src",
        "sh",
        "-c",
        "git add -A && git commit -qm one",
    ])
    .succeeds();
    let before = host.snapshot(".store", true);
    for change in ["echo '#' >> .store/config", "touch .store/hooks/pre-commit"] {
        assert!(
            host.inside(change)
                .stderr
                .contains("did not reach the host"),
            "{change}"
        );
    }
    assert_eq!(host.snapshot(".store", true), before);
    host.inside("echo 'gitdir: x' > .git")
        .fails_with("Read-only");
    let mut client = host.serve();
    client
        .call(
            "file_write",
            json!({ "path": "project/.store/config", "content": "" }),
        )
        .refused("access_denied", "read-only");
    let view = client.review("echo 1 > a; git add a; git commit -qm two");
    let applied = client.on_job("job_apply", &view).ok();
    assert!(
        applied["changes"].as_array().unwrap().len() == 1 && applied["ref"].is_string(),
        "{applied}"
    );
}

#[test]
fn the_mise_and_direnv_files_of_a_root_that_is_no_repository_are_protected() {
    let host = Host::new();
    let mut client = host.serve();
    let mut at_root = |script: &str| {
        client
            .call("exec", json!({ "script": script, "cwd": "." }))
            .ok()
    };
    for file in [
        ".mise.toml",
        "mise.local.toml",
        ".envrc",
        ".tool-versions",
        ".config/mise/config.toml",
    ] {
        let script = format!("mkdir -p $(dirname {file}); touch {file}");
        assert!(
            at_root(&script)["notes"]
                .to_string()
                .contains("mise or direnv"),
            "{file}"
        );
        assert!(
            at_root(&script)["denials"]
                .to_string()
                .contains("mise or direnv"),
            "{file}"
        );
        assert_ne!(at_root(&format!("mv {file} old"))["exit_code"], 0);
        assert_eq!(
            at_root(&format!("cd project; {script}; {script}"))["stderr"],
            ""
        );
    }
    at_root("git init -q");
    let mut write = |path: &str| client.call("file_write", json!({ "path": path, "content": "" }));
    write(".mise.toml").refused("access_denied", "read-only");
    assert!(
        write("mise.toml").ok()["notes"][0]
            .as_str()
            .unwrap()
            .contains("may run or obey")
    );
    host.inside("echo >> .mise.toml").succeeds();
}

#[test]
fn a_program_that_shadows_the_systems_is_flagged() {
    let host = repository();
    let mut client = host.serve();
    let view = client
        .review("mkdir bin src/bin; for file in bin/git bin/our-own-tool src/bin/ls src/ls; do echo > $file; done");
    assert_eq!(flagged(&view), ["bin/git", "src/bin/ls"]);
    for (path, is_flagged) in [
        ("bin/git", true),
        (".vscode/tasks.json", true),
        ("bin/our-own-tool", false),
    ] {
        let path = format!("project/{path}");
        let written = client
            .call("file_write", json!({ "path": path, "content": "old" }))
            .ok();
        let edited = client
            .call(
                "file_edit",
                json!({ "path": path, "old": "old", "new": "new" }),
            )
            .ok();
        assert_eq!(
            [written["notes"].is_array(), edited["notes"].is_array()],
            [is_flagged; 2],
            "{path}"
        );
    }
}

#[test]
fn the_steps_of_a_rebase_are_reported_only_if_one_runs_a_command() {
    let host = repository();
    let mut client = host.serve();
    let mut notes = |step: &str| {
        let script = format!(
            "mkdir -p .git/rebase-merge; echo '{step}' > .git/rebase-merge/git-rebase-todo"
        );
        client.exec(&script)["notes"].to_string()
    };
    assert_eq!(notes("pick 1234567 exec it"), "null");
    assert!(notes("exec make").contains("git-rebase-todo"));
    assert!(notes("  x make").contains("git-rebase-todo"));
}

#[test]
fn a_file_that_an_alias_names_counts_only_if_the_alias_is_a_shell_command() {
    for (alias, is_reported) in [("log -- src/tool", false), ("!sh src/tool", true)] {
        let host = repository();
        host.outside(&format!("git config alias.it '{alias}'"))
            .succeeds();
        assert_eq!(
            host.serve().exec("echo >> src/tool")["notes"].is_array(),
            is_reported,
            "{alias}"
        );
    }
}

#[test]
fn a_link_in_the_place_of_a_folder_of_programs_is_flagged() {
    let host = repository();
    let view = host
        .serve()
        .review("mkdir tools; echo > tools/git; ln -s tools bin; ln -s tools other");
    assert_eq!(flagged(&view), ["bin"]);
}
