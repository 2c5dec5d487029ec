//! What a run does not get unless someone asks for it.

use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::support::{Host, is_root};

#[test]
fn a_call_without_cwd_writes_no_repository_beneath_the_root() {
    let host = Host::new();
    host.outside("touch file; git init -q ../group/deep; touch ../group/deep/file; mkdir ../notes")
        .succeeds();
    let mut client = host.serve();
    for script in ["rm project/file", "rm group/deep/file"] {
        let run = client.call("exec", json!({ "script": script })).ok();
        assert!(
            run["denials"]
                .to_string()
                .contains("pass its project as `cwd`"),
            "{run:#}"
        );
    }
    for script in ["rm -r project", "mv project gone", "mv group gone"] {
        assert_ne!(
            client.call("exec", json!({ "script": script })).ok()["exit_code"],
            0
        );
    }
    assert!(host.exists("file") && host.exists("../group/deep/file"));

    let script = "set -e; cat project/file; touch notes/new; git init -q fresh; touch fresh/new";
    assert_eq!(
        client.call("exec", json!({ "script": script })).ok()["exit_code"],
        0
    );
    let whole = json!({ "script": "rm project/file group/deep/file", "cwd": "." });
    assert_eq!(client.call("exec", whole).ok()["exit_code"], 0);
}

#[test]
fn a_call_without_cwd_writes_a_root_that_is_a_repository() {
    let host = Host::new();
    host.outside("git init -q lib").succeeds();
    let mut client =
        crate::support::Client::start(&mut host.cordon(["serve", "--root", &host.project]));
    assert_eq!(
        client
            .call("exec", json!({ "script": "touch new lib/new" }))
            .ok()["exit_code"],
        0
    );
}

#[test]
fn secrets_among_the_users_tools_are_withheld() {
    let host = Host::new();
    let files = [
        (
            "~/.config/mise/config.toml",
            "[tools]\nnode = 'kept'\n[env]\nANY_NAME = 'made-up'\n",
        ),
        (
            "~/.config/mise/conf.d/work.toml",
            "[tools]\ngo = 'kept'\n[env]\nA = 'made-up'\n",
        ),
        ("~/.config/mise/.env", "A=made-up\n"),
        (
            "~/.nvm/versions/node/v24.0.0/etc/npmrc",
            "tag=kept\n//npm.example.com/:_authToken=made-up\n",
        ),
        ("~/.rbenv/vars", "A=made-up\n"),
        (
            "~/miniconda3/envs/app/conda-meta/state",
            "{\"env_vars\": {\"A\": \"made-up\"}}\n",
        ),
        ("~/.cache/ms-playwright/mcp-chrome/Cookies", "made-up"),
    ];
    files
        .iter()
        .for_each(|(path, text)| _ = host.write(path, text));
    let count = |word| {
        format!(
            "cat {} 2> /dev/null | grep -c {word}",
            files.map(|(path, _)| path).join(" ")
        )
    };
    let script = format!("{}; {}", count("made-up"), count("kept"));
    host.outside(&script).succeeds_with("7\n3");
    host.inside(&script).succeeds_with("0\n3");
}

#[test]
fn a_run_among_the_dot_files_can_not_change_what_later_runs_read() {
    let host = Host::new();
    host.write("~/secret", "[a]\nb = secret\n");
    host.outside(
        "set -e; mkdir ~/dotfiles; cd ~/dotfiles; mv ~/.gitconfig gitconfig; ln -s dotfiles/gitconfig ~/.gitconfig; \
         git config --global include.path ~/dotfiles/absent; git config --global --add include.path ~/dotfiles/more; \
         touch more npmrc bashrc; ln -s dotfiles/npmrc ~/.npmrc",
    )
    .succeeds();
    let run = |script: &str| host.run(["--cwd", &host.path("~/dotfiles"), "sh", "-c", script]);
    run("echo >> bashrc").succeeds();
    let include = format!("printf '[include]\\npath = {}\\n'", host.path("~/secret"));
    for file in ["gitconfig", "more", "npmrc"] {
        run(&format!("{include} >> $PWD/{file}")).fails_with("what later runs may read");
        run(&format!("mv {file} other")).fails_with("busy");
    }
    for plant in [
        format!("{include} > absent"),
        format!("ln -s {} absent", host.path("~/secret")),
    ] {
        assert!(run(&plant).stderr.contains("set aside"), "{plant}");
        host.inside("git config a.b").exits(1);
        host.outside("rm -f ~/dotfiles/absent").succeeds();
    }
    host.outside(&format!("{include} >> ~/dotfiles/more"))
        .succeeds();
    host.inside("git config a.b").succeeds_with("secret");
}

#[test]
fn a_run_of_root_leaves_no_setuid_file() {
    let host = Host::new();
    host.inside(
        "touch a b; chmod u+s a; chmod 2755 b; install -m 4755 a c; touch plain; chmod 755 plain",
    )
    .succeeds();
    let special = |name| std::fs::metadata(host.path(name)).map_or(0, |file| file.mode() & 0o6000);
    let expected = if is_root() {
        [0; 3]
    } else {
        [0o4000, 0o2000, 0o4000]
    };
    assert_eq!(["a", "b", "c"].map(special), expected);
    assert_eq!(
        std::fs::metadata(host.path("plain")).unwrap().mode() & 0o777,
        0o755
    );
}
