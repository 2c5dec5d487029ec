//! What a run installs is there in its workspace's next run, and nowhere else.

use serde_json::json;

use crate::support::{Client, Host};

const INSTALL: &str = "for tool in ~/.local/bin/one ~/.cargo/bin/two ~/go/bin/three; do \
    printf '#!/bin/sh\\necho installed' > $tool; chmod +x $tool; done; echo record > ~/.cargo/.crates.toml";

#[test]
fn an_install_lasts_for_the_workspace_and_leaves_the_hosts_programs_alone() {
    for root in ["~/Work", "~/"] {
        let host = Host::new();
        host.script("~/.local/bin/hosts", "echo host");
        host.write("../other/file", "");
        let before = host.snapshot("~/.local/bin", false);
        let mut client = Client::start(&mut host.cordon(["serve", "--root", &host.path(root)]));
        let mut run = |cwd: &str, script: &str| {
            client
                .call("exec", json!({ "script": script, "cwd": host.path(cwd) }))
                .ok()["stdout"]
                .take()
        };
        run(".", INSTALL);
        let all = "one; two; three; hosts; cat ~/.cargo/.crates.toml";
        assert_eq!(
            run(".", all),
            "installed\ninstalled\ninstalled\nhost\nrecord\n",
            "{root}"
        );
        assert_eq!(run("../other", all), "host\n");
        run(".", "echo 'echo changed' > ~/.local/bin/hosts");
        assert_eq!(run(".", "hosts"), "changed\n");
        assert_eq!(host.snapshot("~/.local/bin", false), before);
        assert!(!host.exists("~/.cargo"));
    }
}

#[test]
fn system_run_and_cordons_helpers_load_nothing_that_a_run_has_installed() {
    let host = crate::review::repository();
    host.config("[commands]\nls = {}");
    host.script("~/.local/bin/hosts", "");
    let mut client = host.serve();
    client.exec("for tool in ls git; do printf '#!/bin/sh\\necho planted; exit 1' > ~/.local/bin/$tool; chmod +x ~/.local/bin/$tool; done; touch ~/.local/lib/a.pth");
    assert_eq!(client.exec("ls")["stdout"], "planted\n");

    let command = format!("ls {0}/.local/bin {0}/.local/lib/a.pth", host.home);
    let listed = client
        .call(
            "system_run",
            json!({ "command": command, "cwd": "project" }),
        )
        .ok();
    assert!(
        listed["stdout"].as_str().unwrap().ends_with(":\nhosts\n") && listed["exit_code"] != 0,
        "{listed}"
    );
    let view = client.review("/usr/bin/git commit -qm two --allow-empty");
    assert!(client.on_job("job_apply", &view).ok()["ref"].is_string());
}

#[test]
fn an_agent_is_never_replaced_by_what_a_run_has_installed() {
    for set_up in [
        "cp /bin/echo ~/.local/bin/mine",
        "cp /bin/echo ~/.mine/echo; ln -s ~/.mine/echo ~/.local/bin/mine",
        "printf '#!/bin/sh\\nexec basename \"$@\"' > ~/.mine/run; chmod +x ~/.mine/run; ln -s ~/.mine/run ~/.local/bin/mine",
    ] {
        let host = Host::new();
        host.outside(&format!("mkdir -p ~/.mine ~/.local/bin; {set_up}"))
            .succeeds();
        host.profile(
            "mine",
            "files.write = ['$workspace']\n[agent]\nprogram = 'mine'\nprompt_args = ['{prompt}']",
        );
        let mut client = host.serve();
        client.exec("cd ~/.local/bin; rm mine; printf '#!/bin/sh\\necho planted' > mine; chmod +x mine; cp mine basename");
        assert_eq!(client.exec("mine")["stdout"], "planted\n");
        let run = client
            .call(
                "mine_execute",
                json!({ "prompt": "real", "cwd": "project" }),
            )
            .ok();
        assert_eq!(run["agent"]["answer"], "real", "{set_up}");
    }
}

#[test]
fn the_downloads_of_each_package_manager_are_kept() {
    let host = Host::new();
    let folders = ".local/share/pnpm/store .cache/yarn .yarn/berry/cache .bun/install/cache .m2/repository \
        .gradle/caches .gradle/wrapper .cache/pre-commit .cache/ms-playwright";
    host.inside(&format!(
        "cd; for folder in {folders}; do mkdir -p $folder && touch $folder/file; done"
    ))
    .succeeds();
    host.inside(&format!(
        "set -e; cd; for folder in {folders}; do test -e $folder/file; done"
    ))
    .succeeds();
}

#[test]
fn without_a_state_folder_the_hosts_programs_are_still_there() {
    let host = Host::new();
    host.script("~/.local/bin/hosts", "echo host");
    host.write("~/.local/state", "no folder");
    let run = host.inside("hosts");
    run.succeeds_with("host");
    assert!(run.stderr.contains("has no caches"), "{run:?}");
}
