//! A run finds the programs that the user's shell finds, and the machine as it is.

use serde_json::json;

use crate::support::{Client, Host, Outcome, is_root};

/// Runs a shell whose `PATH` starts with these folders beneath home.
fn with_path(host: &Host, folders: &[&str], script: &str) -> Outcome {
    let path: String = folders
        .iter()
        .map(|folder| format!("{}/{folder}:", host.home))
        .collect();
    Outcome::of(
        host.command("/bin/sh")
            .args(["-c", script])
            .env("PATH", path + "/usr/bin:/bin"),
    )
}

#[test]
fn a_folder_on_the_path_is_readable_in_its_order_but_not_what_lies_beside_it() {
    let host = Host::new();
    host.script("~/.first/bin/tool", "echo first");
    host.script("~/second/tool", "echo second");
    host.script("~/.private/linked", "echo linked");
    host.write("~/.first/credentials", "secret");
    host.write("~/notes", "secret");
    host.outside("ln -s ../../.private/linked ~/.first/bin; ln -s ~/.private planted; mkdir ~/elsewhere; ln -s ~/.private ~/elsewhere/bin")
        .succeeds();
    with_path(&host, &[".first/bin", "second"], "$CORDON run tool").succeeds_with("first");
    with_path(&host, &["second", ".first/bin"], "$CORDON run tool").succeeds_with("second");

    let folders = [
        ".first/bin",
        "",
        "Work/project/planted",
        "elsewhere/bin",
        ".config",
    ];
    for look in ["cat ~/.first/credentials", "cat ~/notes", "linked"] {
        with_path(&host, &folders, look).succeeds();
        with_path(&host, &folders, &format!("$CORDON run -- sh -c '! {look}'")).succeeds();
    }
    with_path(&host, &folders, "$CORDON run touch ~/.first/bin/new").fails_with("Read-only");
}

#[test]
fn version_managers_reach_the_rest_of_their_install() {
    for (shims, install, credentials) in [
        (
            ".bun/bin",
            ".bun/install/global/node_modules",
            ".bun/credentials",
        ),
        (".asdf/shims", ".asdf/installs/nodejs", ".netrc"),
        (".volta/bin", ".volta/tools/image", ".netrc"),
        (".rbenv/shims", ".gem/ruby/3.4.0", ".gem/credentials"),
        (
            ".sdkman/candidates/java/current/bin",
            ".sdkman/candidates/java/21/lib",
            ".netrc",
        ),
        (
            ".local/state/fnm_multishells/1/bin",
            ".local/share/fnm/node-versions",
            ".netrc",
        ),
        (
            ".config/composer/vendor/bin",
            ".config/composer/vendor/tool",
            ".config/composer/auth.json",
        ),
    ] {
        let host = Host::new();
        let real = host.script(&format!("~/{install}/tool"), "echo works");
        host.script(
            &format!("~/{shims}/tool"),
            &format!("test ! -e ~/{credentials} && exec {real}"),
        );
        host.write(&format!("~/{credentials}"), "secret");
        with_path(&host, &[shims], "$CORDON run tool").succeeds_with("works");
        with_path(&host, &[shims], "tool").exits(1);
    }
}

#[test]
fn setup_records_the_path_for_the_service_and_doctor_compares_it() {
    let host = Host::new();
    host.script("~/.shims/cat", "echo shim");
    let served = || {
        let mut service = host.cordon(["serve"]);
        Client::start(service.env("PATH", "/usr/bin")).exec("cat")["stdout"].take()
    };
    let check = || {
        let report = with_path(&host, &[".shims"], "$CORDON doctor --json").json();
        report["checks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|check| check["name"] == "path")
            .unwrap()
            .clone()
    };
    with_path(&host, &["Work/project/.venv/bin"], "$CORDON setup").succeeds();
    assert!(
        host.read("~/.config/cordon/config.toml")
            .contains("path = [\"/usr/bin\", \"/bin\"]")
    );
    with_path(&host, &[".shims"], "$CORDON setup").succeeds();
    assert_eq!(served(), "");

    let warning = check();
    assert!(
        warning["status"] == "warn"
            && warning["detail"]
                .as_str()
                .unwrap()
                .contains(".shims/cat here"),
        "{warning}"
    );
    let fix = warning["fix"]
        .as_str()
        .unwrap()
        .replacen("cordon", "$CORDON", 1);
    with_path(&host, &[".shims"], &fix).succeeds();
    assert_eq!(
        (served(), check()["status"].take()),
        (json!("shim\n"), json!("ok"))
    );
    // A command that is typed has the shell's own.
    with_path(&host, &[], "$CORDON run cat").succeeds_with("");
}

#[test]
fn a_stub_that_would_install_its_tool_does_not_loop() {
    for stub in [
        "mise use -g tool\nexec \"tool\" \"$@\"",
        "mise use -g tool || exit 1\nexec mise x -- tool \"$@\"",
    ] {
        let host = Host::new();
        host.script("~/.local/bin/tool", stub);
        host.script(
            "~/.local/bin/mise",
            "test $1 = which && ls ~/.local/share/mise/installs/$2/bin/$2",
        );
        let run = |script| host.run(["--timeout", "30", "sh", "-c", script]);
        assert!(!matches!(run("tool").code, Some(0 | 124)));
        assert!(!matches!(run("~/.local/bin/tool").code, Some(0 | 124)));

        host.script("~/.local/share/mise/shims/tool", "echo shim \"$@\"");
        run("tool 'a b'").succeeds_with("shim a b");
        host.script(
            "~/.local/share/mise/installs/tool/bin/tool",
            "echo real \"$@\"",
        );
        run("tool 'a b'").succeeds_with("real a b");
    }
}

#[test]
fn a_start_folder_keeps_the_name_by_which_it_was_reached() {
    let host = Host::new();
    host.outside("mkdir src; ln -s Work/project ~/link; ln -s src inner")
        .succeeds();
    for folder in ["link", "link/inner"] {
        let named = host.path(&format!("~/{folder}"));
        host.outside(&format!(
            "cd {named} && $CORDON run -- sh -c \"touch $PWD/new; pwd\""
        ))
        .succeeds_with(&named);
        assert!(host.exists(&format!("~/{folder}/new")));
    }
}

#[test]
fn the_account_has_the_runs_home_and_root_gets_each_javas_settings() {
    let host = Host::new().with_probe();
    let compare = "test \"$(getent passwd $(id -u) | cut -d: -f6)\" = \"$HOME\" && echo $HOME";
    host.inside(compare).succeeds_with(&host.home);
    host.run(["--cwd", &host.home, "sh", "-c", compare])
        .succeeds_with("/run/home");
    host.outside(compare).exits(1);

    let names = "java21-openjdk java-17-openjdk java-openjdk";
    let script =
        format!("cd /etc; mkdir {names} javascript; cd -; $CORDON run -- sh -c 'echo /etc/java*'");
    let seen = Outcome::of(
        host.command("probe")
            .args(["with-disk", "/etc", "sh", "-c", &script]),
    );
    assert!(
        names.split(' ').all(|name| seen.succeeds().contains(name)),
        "{seen:?}"
    );
    assert_eq!(seen.stdout.contains("javascript"), !is_root());
}
