//! Profiles and the config: how they are read, and what they grant.

use serde_json::json;

use crate::support::{Client, Host};

#[test]
fn lists_add_up_and_single_values_override() {
    let host = Host::new();
    host.profile(
        "command",
        "extends = 'command'\nnetwork.allow = ['example.com']\nlimits.timeout = 5\nenv.set.A = '1'",
    );
    host.profile(
        "build",
        "extends = 'command'\nnetwork.allow = ['example.org:80']\nlimits.timeout = '2m'",
    );
    let shown = host.cli(["profile", "show", "build", "--json"]).json();
    assert_eq!(
        shown["network"]["allow"],
        json!(["example.com:443", "example.org:80"])
    );
    assert_eq!(
        (&shown["limits"]["timeout"], &shown["files"]["write"]),
        (&json!(120), &json!(["$workspace"]))
    );
    host.run(["--profile", "build", "sh", "-c", "echo $A"])
        .succeeds_with("1");
}

#[test]
fn a_file_of_the_same_name_replaces_a_shipped_profile() {
    let host = Host::new();
    host.inside("touch file").succeeds();
    let file = host.profile("command", "files.read = ['$workspace']");
    host.inside("touch file").fails_with("Read-only");
    assert!(host.cli(["profile", "list"]).succeeds().contains(&file));
}

#[test]
fn every_shipped_profile_is_shown_in_a_form_that_can_be_read_back() {
    let host = Host::new();
    for profile in host.cli(["profile", "list", "--json"]).json()["profiles"]
        .as_array()
        .unwrap()
    {
        let file = host.write(
            "/shown.toml",
            host.cli(["profile", "show", profile["name"].as_str().unwrap()])
                .succeeds(),
        );
        host.cli(["profile", "check", &file]).succeeds();
    }
}

#[test]
fn a_mistake_is_named_with_its_file_and_line() {
    let host = Host::new();
    for (text, complaint) in [
        (
            "[files]\n\nwirte = []",
            "bad.toml:3: unknown key `wirte`; the nearest valid key is `write`",
        ),
        (
            "[limits]\nmemory = 'plenty'",
            "bad.toml:2: \"plenty\" is not a size",
        ),
        (
            "files.read = ['relative']",
            "bad.toml:1: the path \"relative\" must start with",
        ),
        ("network.allow = ['https://example.com']", "is not a host"),
        (
            "\nextends = 'comand'",
            "bad.toml:2: there is no profile `comand`; the nearest is `command`",
        ),
        (&"#".repeat((1 << 20) + 1), "larger than the limit of 1 MiB"),
    ] {
        let file = host.profile("bad", text);
        host.cli(["profile", "check", &file]).fails_with(complaint);
        host.run(["--profile", "bad", "true"])
            .fails_with(complaint)
            .exits(125);
        host.cli(["serve"]).fails_with(complaint);
    }
    host.profile("bad", "extends = 'worse'");
    host.profile("worse", "extends = 'bad'");
    host.cli(["profile", "show", "bad"])
        .fails_with("goes in a circle");
}

#[test]
fn a_mistake_in_the_config_keeps_the_server_from_starting() {
    let host = Host::new();
    for (text, complaint) in [
        (
            "root = ['~/Work']",
            "config.toml:1: unknown key `root`; the nearest valid key is `roots`",
        ),
        (
            "\n[tools.exce]",
            "config.toml:2: unknown tool `exce`; the nearest is `exec`",
        ),
        (
            "[tools.exec]\nprofile = 'absent'",
            "there is no profile `absent`",
        ),
        ("[agents.cluade]", "the nearest is `claude`"),
        (
            "agents.claude.upstream = 'http://example.com'",
            "in the clear",
        ),
        (
            "secrets.KEY = { file = '~/absent' }",
            "the secret KEY: can't read",
        ),
        ("roots = ['/']", "/ can't be a root"),
    ] {
        host.config(text);
        host.cli(["serve"]).fails_with(complaint);
    }
    host.config("roots = ['~/Work']");
    host.cli(["serve"]).succeeds();
}

#[test]
fn a_file_as_people_save_it_means_the_same() {
    let host = Host::new();
    let show = |text: &[u8]| {
        host.cli([
            "profile",
            "check",
            "--json",
            &host.write("/mine.toml", text),
        ])
        .json()
    };
    let clean = show(
        b"extends = 'command'\n[files]\nread = ['~/data']\n[network]\nallow = ['example.com']\n[limits]\ntmp = '1G'\n",
    );
    let messy = "\u{feff}extends = ' Command '\r\n[files] \r\nread = [' ~/data/ ',]\r\n[network]\r\nallow = ['Example.COM:443 ']\r\n[limits]\r\ntmp = '1 gb'";
    assert_eq!(show(messy.as_bytes()), clean);
    assert_eq!(
        show(
            &messy
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<_>>()
        ),
        clean
    );
}

#[test]
fn hide_and_protect_narrow_a_writable_tree() {
    let host = Host::new();
    for name in [
        "app/.env",
        "keys/deep/id",
        "deploy/run.sh",
        "target-of-link",
    ] {
        host.write(name, "kept");
    }
    host.outside("ln -s target-of-link link").succeeds();
    let files = "hide = ['$workspace/**/.env', '$workspace/keys/deep', '$workspace/link', '~/absent']\nprotect = ['$workspace/deploy']";
    host.profile(
        "strict",
        &format!("extends = 'command'\n[files]\nread = ['/absent']\n{files}"),
    );
    let strict = |script| host.run(["--profile", "strict", "sh", "-c", script]);

    strict("cat deploy/run.sh && touch app/new").succeeds_with("kept");
    for (script, reason) in [
        ("cat app/.env", "Permission denied"),
        ("cat keys/deep/id", "Permission denied"),
        ("cat link", "Permission denied"),
        ("touch deploy/new", "Read-only"),
        ("mv keys moved", "busy"),
    ] {
        strict(script).fails_with(reason);
        host.inside(script).succeeds();
    }
}

#[test]
fn a_link_in_the_workspace_does_not_widen_a_grant() {
    let host = Host::new();
    let secret = host.write("/outside/secret", "secret");
    host.profile(
        "data",
        "extends = 'command'\nfiles.read = ['$workspace/data', '~/trusted']",
    );
    host.inside(&format!("ln -s {} data", host.path("/outside")))
        .succeeds();
    host.run(["--profile", "data", "cat", &secret])
        .fails_with("No such file");

    host.outside(&format!("ln -s {} ~/trusted", host.path("/outside")))
        .succeeds();
    host.run(["--profile", "data", "sh", "-c", "cat ~/trusted/secret"])
        .succeeds_with("secret");
}

#[test]
fn cordons_own_folders_are_hidden_even_inside_a_grant() {
    let host = Host::new();
    host.config("");
    host.write("~/.config/other", "visible");
    let run = |script| host.run(["--write", "~/.config", "sh", "-c", script]);
    run("cat ~/.config/other").succeeds_with("visible");
    run("cat ~/.config/cordon/config.toml").fails_with("Permission denied");
    run("mv ~/.config/cordon ~/.config/moved").fails_with("busy");
    host.run(["--read", "~/.config/cordon/config.toml", "true"])
        .fails_with("would expose it");
}

#[test]
fn a_secret_or_config_inside_a_root_keeps_the_server_from_starting() {
    let host = Host::new();
    let key = host.write("private/key", "made-up-key");
    host.config(&format!("secrets.KEY = {{ file = '{key}' }}"));
    host.cli(["serve"]).fails_with("would expose it");
    host.profile("base", &format!("extends = 'base'\nfiles.hide = ['{key}']"));
    host.cli(["serve"]).fails_with("would expose it");
    host.profile(
        "base",
        &format!(
            "extends = 'base'\nfiles.hide = ['{}']",
            host.path("private")
        ),
    );
    Client::start(&mut host.cordon(["serve"]))
        .call("file_read", json!({ "path": key }))
        .refused("access_denied", "hidden");

    host.cli(["--config", &host.write("cordon.toml", ""), "serve"])
        .fails_with("would expose it");
}
