//! Downloads last from run to run, for one workspace, and never reach the host's own caches.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::{Host, eventually};
use crate::warm::warm_up;

const LIST: &str = "cd ~/.cache/pip && echo $(find . -type f | sort | xargs -r cat)";

#[test]
fn a_run_sees_the_hosts_downloads_and_those_of_its_own_workspace() {
    for host_has_one in [true, false] {
        let host = Host::new();
        host.write("../other/file", "");
        let first = if host_has_one {
            host.write("~/.cache/pip/a/host", "host\n");
            "host "
        } else {
            ""
        };
        let before = host.outside("find ~/.cache -type f | xargs -r cat").stdout;

        host.inside("cd ~/.cache/pip; mkdir -p a b/locked; echo 1 > a/one; echo 2 > b/locked/two; chmod 555 b/locked; touch ../scratch").succeeds();
        host.inside(LIST).succeeds_with(&format!("{first}1 2"));
        host.inside("cat ~/.cache/scratch")
            .fails_with("No such file");
        host.run(["--cwd", "../other", "sh", "-c", LIST])
            .succeeds_with(first.trim());

        host.inside("cd ~/.cache/pip; rm -r a; mkdir a; echo 3 > a/three; echo 4 >> b/locked/two")
            .succeeds();
        host.inside(LIST).succeeds_with("3 2 4");
        assert_eq!(
            host.outside("find ~/.cache -type f | xargs -r cat").stdout,
            before
        );

        assert_eq!(
            host.cli(["cache", "list", "--json"]).json()["caches"][0]["workspace"],
            host.project
        );
        host.cli(["cache", "clear"]).succeeds();
        host.inside(LIST).succeeds_with(first.trim());
    }
}

#[test]
fn parallel_runs_of_any_process_share_their_downloads_at_once() {
    for host_has_one in [true, false] {
        let host = Host::new();
        if host_has_one {
            host.write("~/.cache/pip/empty", "");
        }
        let mut first = host.serve();
        let mut second = host.serve();
        // Each looks for the other's file before that is there, and an overlay remembers that.
        let wait = |own: u8, other: u8| {
            format!(
                "cd ~/.cache/pip; cat {other}; touch ~/Work/project/ready{own}; until test -e ~/Work/project/go; do sleep 0.02; done; \
                echo {own} > {own}; until test -s {other}; do sleep 0.02; done; {LIST}"
            )
        };
        let jobs = [
            first.background(&wait(1, 2)),
            second.background(&wait(2, 1)),
        ];
        eventually("both have started", || {
            host.exists("ready1") && host.exists("ready2")
        });
        host.cli(["cache", "clear"]).succeeds();
        host.inside("echo 0 > ~/.cache/pip/0").succeeds();
        host.cli(["cache", "clear"]).fails_with("a run is using");
        host.write("go", "");
        for (client, job) in [&mut first, &mut second].into_iter().zip(jobs) {
            let run = client.call("job_wait", json!({ "job_id": job })).ok();
            assert_eq!(run["stdout"], "0 1 2\n", "{run}");
        }
    }
}

#[test]
fn an_overlay_is_mounted_once_and_outlasts_the_process_that_mounted_it() {
    let host = Host::new();
    host.write("~/.cache/pip/host", "");
    // Each mount of an overlay has a device number of its own.
    let device = "stat -c %d ~/.cache/pip";
    let mut first = host.serve();
    first.background("sleep 60");
    let mounted = first.exec(device)["stdout"].clone();
    let mut second = host.serve();
    second.background("sleep 60");
    assert_eq!(second.exec(device)["stdout"], mounted);

    first.server.signal(Signal::SIGKILL);
    drop(first);
    assert_eq!(host.inside(device).stdout, mounted);
    host.inside("echo 1 > ~/.cache/pip/host").succeeds();
    assert_eq!(second.exec(LIST)["stdout"], "1\n");
    assert_ne!(
        host.run(["--cwd", "..", "sh", "-c", device]).stdout,
        mounted,
        "the control"
    );
}

#[test]
fn a_kept_overlay_shows_what_the_host_has_changed_since() {
    let host = Host::new();
    host.write("~/.cache/pip/d/a", "old\n");
    let mut client = host.serve();
    client.background("sleep 60");
    let look = format!("test -e ~/.cache/pip/d/b; {LIST}");
    for (change, seen) in [
        ("true", "old\n"),
        ("echo new > a; mv a pip/d/a", "new\n"),
        ("echo added > pip/d/b", "new added\n"),
        ("rm -r pip/d; mkdir pip/d; echo again > pip/d/a", "again\n"),
        ("rm -r pip; mkdir pip; echo whole > pip/a", "whole\n"),
    ] {
        host.outside(&format!("cd ~/.cache; {change}")).succeeds();
        assert_eq!(client.exec(&look)["stdout"], seen, "{change}");
    }
    // What marked a removal must not show once there is no overlay.
    client.exec("cd ~/.cache/pip; rm a; touch own");
    host.outside("rm -r ~/.cache/pip").succeeds();
    assert_eq!(client.exec("ls ~/.cache/pip")["stdout"], "own\n");
}

#[test]
fn a_program_that_the_host_upgrades_is_new_while_another_run_has_the_old_one_open() {
    let host = Host::new();
    host.write("~/.local/lib/python/tool/module", "old\n");
    let mut client = host.serve();
    client.background(
        "cd ~/.local/lib/python/tool; exec 3< module; touch ~/Work/project/ready; sleep 60",
    );
    eventually("it has started", || host.exists("ready"));
    let read = "cat ~/.local/lib/python/tool/module";
    assert_eq!(warm_up(&mut client, read).0["stdout"], "old\n");

    host.outside("cd ~/.local/lib/python; rm -r tool; mkdir tool; echo new > tool/module")
        .succeeds();
    assert_eq!(client.exec(read)["stdout"], "new\n");
    host.inside(read).succeeds_with("new");
}

#[test]
fn a_secret_in_a_folder_that_another_run_keeps_outdated_never_shows() {
    let host = Host::new();
    host.profile(
        "command",
        "extends = 'command'\n[settings.files]\n'~/.cache/pip/*/token' = { format = 'withheld' }",
    );
    host.write("~/.cache/pip/d/other", "");
    let mut client = host.serve();
    let first = client.background("cd ~/.cache/pip/d; touch ~/Work/project/ready; sleep 60");
    eventually("it has started", || host.exists("ready"));
    host.outside("cd ~/.cache/pip; rm -r d; mkdir d; echo secret > d/token; echo plain > d/other")
        .succeeds();

    let read = "cat ~/.cache/pip/d/token ~/.cache/pip/d/other";
    let second = client.begin_paused(&host, "true", read);
    client.call("job_kill", json!({ "job_id": first })).ok();
    eventually("the control: a new run sees the folder", || {
        client.exec(read)["stdout"] == "plain\n"
    });
    let run = client.resume(&host, second);
    assert_eq!(run["stdout"], "", "{run}");
    assert!(
        run["notes"].to_string().contains("another run is using"),
        "{run}"
    );
}

#[test]
fn a_run_that_joins_a_view_leaves_its_services_caches_working() {
    let host = crate::review::repository();
    host.write("~/.cache/pip/file", "host\n");
    let mut client = host.serve();
    let script = "until test -e go; do sleep 0.02; done; echo own >> ~/.cache/pip/file; cat ~/.cache/pip/file";
    let service =
        json!({ "script": script, "cwd": "project", "review": true, "service": true, "wait": 0 });
    let id = client.call("exec", service).ok()["job_id"].clone();
    client
        .call("exec", json!({ "script": "touch go", "resume": id }))
        .ok();
    let run = client.call("job_wait", json!({ "job_id": id })).ok();
    assert_eq!(run["stdout"], "host\nown\n", "{run}");
}

#[test]
fn profiles_that_hide_different_things_share_no_downloads() {
    let host = Host::new();
    host.write(".env", "secret\n");
    host.profile(
        "hiding",
        "extends = 'command'\nfiles.hide = ['$workspace/.env']",
    );
    host.profile("other", "extends = 'command'");
    host.inside("cp .env ~/.cache/pip/copy").succeeds();
    host.run(["--profile", "other", "sh", "-c", LIST])
        .succeeds_with("secret");
    host.run(["--profile", "hiding", "sh", "-c", LIST])
        .succeeds_with("");
}

#[test]
fn a_run_that_cannot_write_sees_the_latest_downloads_and_keeps_none() {
    for host_has_one in [true, false] {
        let host = Host::new();
        if host_has_one {
            host.write("~/.cache/pip/empty", "");
        }
        host.config("tools.exec.profile = 'readonly'");
        let mut client = host.serve();
        let script = format!("echo 9 >> ~/.cache/pip/9; {LIST}");
        assert_eq!(warm_up(&mut client, &script).0["stdout"], "9\n");
        host.inside("echo 0 > ~/.cache/pip/0").succeeds();
        let run = client.exec(&script);
        assert_eq!(
            [&run["stdout"], &run["notes"]],
            [&json!("0 9\n"), &json!(null)]
        );
        host.inside(LIST).succeeds_with("0");
    }
}

#[test]
fn a_stack_of_an_earlier_release_is_kept_whole_once_that_has_let_go() {
    let host = Host::new();
    host.inside("touch ~/.cache/pip/new").succeeds();
    let caches = "~/.local/state/cordon/caches";
    let script = format!(
        "cd {caches}; s=kept/$(ls workspaces); p='~%2F.cache%2Fpip'; mkdir -p $s/0/$p $s/2/$p $s/10/$p $s/11/$p
        echo a > $s/0/$p/a; echo old > $s/0/$p/b; echo superseded > $s/2/$p/x
        echo b > $s/10/$p/b; touch $s/10/squashed; echo c > $s/11/$p/c; echo $PWD/$s/11"
    );
    let top = host.outside(&script).stdout;
    let pin = std::fs::File::open(top.trim()).unwrap();
    pin.lock_shared().unwrap();
    host.inside(LIST).succeeds_with("");
    assert!(std::path::Path::new(top.trim()).exists());

    pin.unlock().unwrap();
    host.profile(
        "hiding",
        "extends = 'command'\nfiles.hide = ['$workspace/.env']",
    );
    host.run(["--profile", "hiding", "sh", "-c", LIST])
        .succeeds_with("a b c");
    host.inside(&format!("{LIST}; ls new"))
        .succeeds_with("a b c\nnew");
    host.outside(&format!("ls {caches}"))
        .succeeds_with("workspaces");
}

#[test]
fn a_server_keeps_the_caches_within_their_bound() {
    let host = Host::new();
    host.config("cache.max_bytes = '250K'");
    let mut client = host.serve();
    client.exec("head -c 100000 /dev/zero > ~/.cache/pip/a");
    let listed = || host.cli(["cache", "list", "--json"]).json()["caches"].clone();
    assert_eq!(listed()[0]["bytes"], 100_000);
    client.exec("head -c 200000 /dev/zero > ~/.cache/pip/b");
    eventually("it is dropped", || listed() == json!([]));
}

#[test]
fn only_a_run_that_can_write_the_workspace_adds_to_its_cache() {
    let host = Host::new();
    let mut client = host.serve();
    client.exec("echo 0 > ~/.cache/pip/0");
    host.run([
        "--profile",
        "readonly",
        "sh",
        "-c",
        "echo 1 > ~/.cache/pip/1",
    ])
    .succeeds();
    let view = client.review("echo 2 > ~/.cache/pip/2");
    assert_eq!(
        client
            .call("exec", json!({ "script": LIST, "resume": view["job_id"] }))
            .ok()["stdout"],
        "0 2\n"
    );
    client.on_job("job_apply", &view).ok();
    assert_eq!(client.exec(LIST)["stdout"], "0\n");
}

#[test]
fn past_the_bound_the_least_recently_used_goes() {
    let host = Host::new();
    host.config("cache.max_bytes = '250K'");
    for (workspace, script) in [
        ("a", "head -c 100000 /dev/zero >f"),
        ("b", "head -c 100000 /dev/zero >f"),
        ("a", "test -e f"),
        ("c", "head -c 100000 /dev/zero >f"),
    ] {
        let folder = host
            .write(&format!("../{workspace}/file"), "")
            .replace("/file", "");
        host.run([
            "--cwd",
            &folder,
            "sh",
            "-c",
            &format!("cd ~/.npm/_cacache && {script}"),
        ])
        .succeeds();
    }
    let listed = host.cli(["cache", "list", "--json"]).json();
    let names = listed["caches"].as_array().unwrap().iter().map(|cache| {
        cache["workspace"]
            .as_str()
            .unwrap()
            .rsplit('/')
            .next()
            .unwrap()
    });
    assert_eq!(names.collect::<Vec<_>>(), ["a", "c"]);
}

#[test]
fn a_cache_shows_nothing_that_is_hidden_or_that_a_run_has_linked() {
    let host = Host::new();
    host.write("~/.gradle/caches/secret", "secret");
    host.profile(
        "own",
        "extends = 'command'\nfiles.cache = ['~/.gradle/caches']",
    );
    host.profile(
        "hiding",
        "extends = 'own'\nfiles.hide = ['~/.gradle/caches/secret']",
    );
    let read = |profile, cwd| {
        host.run([
            "--profile",
            profile,
            "--cwd",
            cwd,
            "sh",
            "-c",
            "cat ~/.gradle/caches/secret",
        ])
    };
    read("own", ".").succeeds_with("secret");
    read("own", &host.home).succeeds_with("secret");
    read("hiding", ".").fails_with("No such file");

    let outside = host.write("/outside/file", "kept").replace("/file", "");
    host.inside(&format!("ln -s {outside} ~/.cache/pip/link"))
        .succeeds();
    host.inside("cd ~/.cache/pip; rm link; mkdir link; echo changed > link/file")
        .succeeds();
    assert_eq!(host.read("/outside/file"), "kept");

    host.profile("bad", "files.cache = ['$workspace/target']");
    host.run(["--profile", "bad", "true"])
        .fails_with("can't have $workspace/target as a cache");
}

#[test]
fn no_download_is_lost_while_runs_overlap_without_a_pause() {
    let host = Host::new();
    host.write("~/.cache/pip/of-the-host", "");
    host.inside("touch ~/.cache/pip/first").succeeds();
    host.inside("rm ~/.cache/pip/of-the-host").succeeds();
    let mut keeper = host.serve();
    keeper.background("sleep 600");
    std::thread::scope(|scope| {
        for name in ["a", "b", "c", "d"] {
            let mut client = host.serve();
            scope.spawn(move || {
                for number in 0..25 {
                    let run = client.exec(&format!(
                        "mkdir -p ~/.cache/pip/d; touch ~/.cache/pip/d/{name}{number}; sleep 0.05"
                    ));
                    assert_eq!(run["notes"], serde_json::Value::Null);
                }
            });
        }
    });
    let check = "cd ~/.cache/pip; echo * $(ls d | wc -l); touch first";
    host.inside(check).succeeds_with("d first 100");
    drop(keeper);
    for _ in 0..2 {
        host.inside(check).succeeds_with("d first 100");
    }
}

#[test]
fn what_an_install_leaves_in_its_tools_store_is_there_in_the_next_call() {
    let host = Host::new();
    let stores = "~/.cache/puppeteer ~/.cache/Cypress ~/.cache/pypoetry ~/.local/share/virtualenvs";
    let each = |command: &str| format!("set -e; for store in {stores}; do {command}; done");
    host.inside(&each("mkdir -p $store; touch $store/installed"))
        .succeeds();
    host.inside(&each("test -e $store/installed")).succeeds();
    host.outside(&each("test ! -e $store")).succeeds();
}
