//! A server that knows a tree, and so does not walk it, still sees every change to it.

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use serde_json::json;

use crate::review::repository;
use crate::support::{Client, Host, eventually};

const GLOBS: &str =
    "extends = 'command'\nfiles.hide = ['$workspace/**/.env', '$workspace/**/*.pem']";

/// Whether anything opens `path` during `work`.
fn is_opened(path: &str, work: impl FnOnce()) -> bool {
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
    inotify.add_watch(path, AddWatchFlags::IN_OPEN).unwrap();
    work();
    inotify.read_events().is_ok()
}

/// Starts a server, and makes calls until one does not look into `folder`.
fn learned(host: &Host, folder: &str) -> Client {
    let folder = host.path(folder);
    let mut client = None;
    let mut serve = host.cordon(["serve", "--root", &host.root]);
    // That check walks.
    serve.env_remove("CORDON_CHECK_PLANS");
    let first_call = || drop(client.insert(Client::start(&mut serve)).exec("true"));
    assert!(is_opened(&folder, first_call), "the control");
    let mut client = client.unwrap();
    eventually("it needs no walk", || {
        !is_opened(&folder, || drop(client.exec("true")))
    });
    client
}

#[test]
fn a_glob_hides_whatever_comes_after_the_walk() {
    let host = repository();
    host.config("rate.per_second = 0");
    host.profile("command", GLOBS);
    let mut client = learned(&host, "src/deep");
    for (change, file) in [
        ("echo secret > src/deep/.env", "src/deep/.env"),
        (
            "mkdir -p new/er; echo secret > new/er/key.pem",
            "new/er/key.pem",
        ),
        ("mv new moved", "moved/er/key.pem"),
        ("echo secret > moved/er/later.pem", "moved/er/later.pem"),
        (
            "mkdir -p ~/far/in; echo secret > ~/far/in/.env; mv ~/far docs",
            "docs/far/in/.env",
        ),
        (
            "echo secret > plain; mv plain docs/plain.pem",
            "docs/plain.pem",
        ),
        (
            "rm -r src; mkdir -p src/deep; echo secret > src/deep/.env",
            "src/deep/.env",
        ),
    ] {
        host.outside(change).succeeds();
        let run = client.exec(&format!("cat a {file}"));
        assert_eq!(run["stdout"], "one\n", "{change}");
        assert!(
            run["stderr"]
                .as_str()
                .unwrap()
                .contains("Permission denied"),
            "{run}"
        );
    }
}

#[test]
fn a_change_to_what_git_obeys_is_reported_without_a_look_at_every_repository() {
    for (script, file) in [
        ("echo x > lib/in/.git/hooks/pre-commit", "lib/in/.git/hooks"),
        (
            "git -C lib/in config core.fsmonitor x",
            "lib/in/.git/config",
        ),
        (
            "ln lib/in/.git/config c; echo '[core]fsmonitor=x' >> c",
            "lib/in/.git/config",
        ),
        (
            "git init -q docs/new; echo x > docs/new/.git/hooks/pre-push",
            "docs/new/.git/hooks",
        ),
    ] {
        let host = repository();
        host.config("rate.per_second = 0");
        host.outside("git init -q lib/in; mkdir -p lib/in/.git/hooks")
            .succeeds();
        let mut client = learned(&host, "lib/in/.git/hooks");
        let run = client.exec(script);
        assert!(run["notes"].to_string().contains(file), "{script}: {run}");
    }
}

#[test]
fn a_tree_too_deep_to_remember_is_walked() {
    let host = repository();
    host.profile("command", GLOBS);
    let deep = ["folder"; 200].join("/");
    host.write(&format!("{deep}/plain"), "plain\n");
    let mut client = host.serve();
    let read = format!("cat {deep}/plain {deep}/.env");
    client.exec(&read);
    host.write(&format!("{deep}/.env"), "secret\n");
    assert_eq!(client.exec(&read)["stdout"], "plain\n");
}

#[test]
fn a_resumed_view_reads_only_the_files_that_have_changed() {
    let host = repository();
    let mut client = host.serve();
    let run = client.review("echo same > same; echo aaaa > edited");
    let view = format!(
        "~/.local/state/cordon/views/{}",
        run["job_id"].as_str().unwrap()
    );
    let mut resume = |script: &str| {
        drop(
            client
                .call("exec", json!({ "script": script, "resume": run["job_id"] }))
                .ok(),
        )
    };
    let edit = "cp -p edited /tmp/time; echo bbbb > edited; touch -r /tmp/time edited";
    assert!(!is_opened(
        &host.path(&format!("{view}/tree/upper/same")),
        || resume(edit)
    ));
    client.on_job("job_apply", &run).ok();
    assert_eq!(host.read("edited"), "bbbb\n");
}
