//! A run leaves nothing that git on the host would run without being asked.

use std::path::Path;

use serde_json::{Value, json};

use crate::review::repository;
use crate::support::{Client, Host, eventually};

/// `arm DIR` and `hook DIR` set up the git folder `DIR` to leave a mark in the home folder.
const TOOLS: &str = r#"set -e
    arm() { git config -f "$1/config" core.fsmonitor 'touch ~/ran; false'; }
    hook() { mkdir -p "$1/hooks"; printf '#!/bin/sh\ntouch ~/ran\n' > "$1/hooks/pre-commit"; chmod +x "$1/hooks/pre-commit"; }
    nest() { git init -q "$1"; git -C "$1" commit -qm one --allow-empty; }"#;

/// The host's set-up, what the run does, and the work tree in which the user then uses git.
const PLANTS: [(&str, &str, &str); 14] = [
    ("rm -r .git/hooks", "hook .git", "."),
    (
        ":",
        "cp -rL .git other; arm other; echo ../other > .git/commondir",
        ".",
    ),
    (":", "nest lib; git add lib 2> /dev/null; arm lib/.git", "."),
    (
        ":",
        "nest target/lib; git add -f target/lib 2> /dev/null; arm target/lib/.git",
        ".",
    ),
    (
        ":",
        "nest d/e/e/p/e/r; hook d/e/e/p/e/r/.git",
        "d/e/e/p/e/r",
    ),
    (":", "echo '*' > .gitignore; nest lib; arm lib/.git", "lib"),
    (
        ":",
        "nest lib; mv lib/.git store; echo 'gitdir: ../store' > lib/.git; arm store",
        "lib",
    ),
    (
        ":",
        "nest lib; hook .; rm -r lib/.git/hooks; ln -s ../../hooks lib/.git/hooks",
        "lib",
    ),
    (
        ":",
        "nest lib; arm .; git -C lib config include.path ../../config",
        "lib",
    ),
    (
        ":",
        "nest lib; hook .; git -C lib config core.hooksPath ../hooks",
        "lib",
    ),
    ("nest lib", "hook lib/.git; chmod 111 lib/.git/hooks", "lib"),
    ("nest lib", "arm lib/.git; mv lib moved", "moved"),
    (
        "git config extensions.worktreeConfig true",
        "arm .; mv config .git/config.worktree",
        ".",
    ),
    (
        ":",
        "git worktree add -q side; cp -rL .git other; arm other; echo ../../../other > .git/worktrees/side/commondir",
        "side",
    ),
];

fn runs_marker(host: &Host, top: &str) -> bool {
    host.outside(&format!(
        "cd {top}; git status; git commit -qm mine --allow-empty"
    ));
    host.exists("~/ran")
}

#[test]
fn what_a_run_plants_is_not_run() {
    for (set_up, plant, top) in PLANTS {
        let [control, host] = [repository(), repository()];
        control
            .outside(&format!("{TOOLS}; {set_up}; {plant}"))
            .succeeds();
        assert!(runs_marker(&control, top), "{plant}");

        host.outside(&format!("{TOOLS}; {set_up}")).succeeds();
        let run = host.serve().exec(&format!("{TOOLS}; {plant}"));
        assert!(
            run["exit_code"] == 0 && run["notes"].is_array(),
            "{plant}: {run:#}"
        );
        assert!(!runs_marker(&host, top), "{plant}: {run:#}");
        host.outside("git status").succeeds();
    }
}

#[test]
fn the_workspaces_repository_is_disarmed_before_the_run_ends() {
    let host = repository();
    let mut client = host.serve();
    let plant = "cp -rL .git other; arm other; echo ../other > .git/commondir";
    let call = client.begin_paused(&host, &format!("{TOOLS}; {plant}"), "true");
    eventually("it is set aside", || !host.exists(".git/commondir"));
    assert!(!runs_marker(&host, "."));
    let run = client.resume(&host, call);
    assert!(
        run["notes"]
            .to_string()
            .contains("commondir is set aside as"),
        "{run:#}"
    );
}

#[test]
fn the_users_own_hooks_and_settings_stay_and_the_runs_are_kept_aside() {
    let host = repository();
    host.outside(&format!(
        "{TOOLS}; nest lib; git -C lib config core.pager mine"
    ))
    .succeeds();
    host.script("lib/.git/hooks/pre-push", "echo mine");
    let run = host.serve().exec(
        "cd lib; git config user.name Run; git config core.pager theirs; git config gc.recentObjectsHook x; \
         echo 'echo theirs' >> .git/hooks/pre-push",
    );
    assert!(
        run["notes"].to_string().contains("gc.recentObjectsHook"),
        "{run:#}"
    );
    host.outside("cd lib; git config user.name; git config core.pager; .git/hooks/pre-push; ! git config gc.recentObjectsHook")
        .succeeds_with("Run\nmine\nmine");
    host.outside("grep -l theirs lib/.git/*.set-aside-* | wc -l")
        .succeeds_with("2");
}

#[test]
fn a_work_tree_a_clone_and_a_copy_that_the_run_made_keep_working() {
    let host = repository();
    host.outside("git remote add origin https://example.com/app")
        .succeeds();
    let run = host.serve().exec(
        "set -e; git worktree add -q side; git clone -q . clone; mkdir copy; cp -r .git src copy",
    );
    assert!(run["exit_code"] == 0 && run["notes"].is_null(), "{run:#}");
    for top in ["side", "clone", "copy"] {
        host.outside(&format!("git -C {top} commit -qm two --allow-empty"))
            .succeeds();
    }
    host.outside(
        "git -C copy remote set-url origin x; git -C copy remote; git remote get-url origin",
    )
    .succeeds_with("origin\nhttps://example.com/app");
}

#[test]
fn a_lock_that_the_run_has_left_on_the_config_is_set_aside() {
    let host = repository();
    host.inside("touch .git/config.lock").succeeds();
    host.outside("git config a.b c; ls .git/config.lock.set-aside-*")
        .succeeds();
}

#[test]
fn a_config_that_the_repository_includes_is_read_only() {
    for (named, file) in [
        ("../common.ini", "common.ini"),
        ("~/Work/project/src/common.ini", "src/common.ini"),
        ("../first.ini", "second.ini"),
    ] {
        let host = repository();
        host.write("first.ini", "[include]\npath = second.ini\n");
        host.write(file, "[user]\nname = Shared\n");
        host.outside(&format!("git config include.path '{named}'"))
            .succeeds();
        host.inside(&format!("echo >> {file}"))
            .fails_with("Read-only");
        host.inside(&format!("mv {file} other")).fails_with("busy");
        host.inside("echo >> a").succeeds();
    }
}

#[test]
fn an_include_that_was_absent_gets_no_key_that_runs_something() {
    let host = repository();
    host.outside("git config include.path ../later.ini")
        .succeeds();
    host.inside(&format!(
        "{TOOLS}; arm .; git config -f config user.name Run; mv config later.ini"
    ))
    .succeeds();
    assert!(!runs_marker(&host, "."));
    host.outside("git config user.name").succeeds_with("Run");
}

#[test]
fn each_way_to_write_a_path_is_followed() {
    let user = nix::unistd::User::from_uid(nix::unistd::geteuid())
        .unwrap()
        .unwrap();
    let depth = |folder: &Path| "../".repeat(folder.iter().count());
    let starts = [
        ":(optional)".to_owned(),
        format!("%(prefix)/{}", depth(Path::new("/usr/local"))),
        format!("~{}/{}", user.name, depth(&user.dir)),
    ];
    // The home folder of `nobody` is not there.
    for start in &starts[..if user.dir.is_dir() { 3 } else { 2 }] {
        let host = repository();
        let hooks = host.path("src");
        host.outside(&format!("git config core.hooksPath '{start}{hooks}'"))
            .succeeds();
        let run = host.serve().exec("touch src/pre-commit");
        assert!(
            run["notes"].to_string().contains("git on the host"),
            "{start}: {run:#}"
        );
    }
}

#[test]
#[ignore = "needs git 2.54 or later, installed in the folder that CORDON_TEST_GIT names"]
fn a_hook_in_the_config_does_not_run_in_cordons_own_git() {
    let git = std::env::var("CORDON_TEST_GIT").unwrap();
    let host = repository();
    host.profile(
        "base",
        &format!("extends = 'base'\nfiles.runtime = ['{git}']"),
    );
    let path = format!("{git}/bin:/usr/bin:/bin");
    host.outside(
        "git config hook.stop.command 'echo ran >&2; false'; git config hook.stop.event reference-transaction",
    )
    .succeeds();
    host.outside(&format!("PATH={path} git branch control"))
        .fails_with("ran");

    let mut client = Client::start(
        host.cordon(["serve", "--root", &host.root])
            .env("PATH", path),
    );
    let view = client.review("echo 2 > a; git -c hook.stop.enabled=false commit -qam two");
    let applied = client
        .call(
            "job_apply",
            json!({ "job_id": view["job_id"], "branch": "landed" }),
        )
        .ok();
    assert_eq!(applied["notes"], Value::Null, "{applied:#}");
    host.outside("git show landed:a").succeeds_with("2");
}

#[test]
fn what_the_user_has_git_obey_during_a_run_is_guarded_or_reported() {
    let include = format!(
        "{}; arm inner 2>&1",
        crate::displaced::covered("inner/config")
    );
    for (on_host, in_run, said) in [
        ("git config include.path ../inner/config", &*include, "busy"),
        (
            "git config core.hooksPath inner/hooks",
            "hook inner",
            "git on the host will obey it",
        ),
        (
            "rm -r .git/hooks; ln -s ../inner/hooks .git/hooks",
            "hook inner",
            "git on the host will obey it",
        ),
    ] {
        let host = repository();
        host.outside("mkdir -p inner/hooks; touch inner/config")
            .succeeds();
        let mut client = host.serve();
        let call = client.begin_paused(&host, TOOLS, in_run);
        host.outside(on_host).succeeds();
        let run = client.resume(&host, call);
        assert!(run.to_string().contains(said), "{on_host}: {run:#}");
    }
}
