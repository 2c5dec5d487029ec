//! Downloads last from run to run, for one workspace, and never reach the host's own caches.

use serde_json::json;

use crate::support::{Host, eventually};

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
fn parallel_runs_keep_apart_until_they_end_and_nothing_is_lost() {
    let host = Host::new();
    let mut client = host.serve();
    client.exec("echo 0 > ~/.cache/pip/0");
    let long = client.background(&format!(
        "echo 9 > ~/.cache/pip/9; touch ready; until test -e go; do sleep 0.02; done; {LIST}"
    ));
    eventually("it has started", || host.exists("ready"));
    let calls = [1, 2, 3, 4].map(|n| {
        client.begin(
            "exec",
            json!({ "script": format!("cd ~/.cache/pip; mkdir -p d; echo {n} > d/{n}"), "cwd": "project" }),
        )
    });
    calls
        .into_iter()
        .for_each(|call| assert_eq!(client.finish(call).ok()["exit_code"], 0));
    assert_eq!(client.exec(LIST)["stdout"], "0 1 2 3 4\n");

    host.write("go", "");
    assert_eq!(
        client.call("job_wait", json!({ "job_id": long })).ok()["stdout"],
        "0 9\n"
    );
    assert_eq!(client.exec(LIST)["stdout"], "0 9 1 2 3 4\n");
    client.background("sleep 60");
    host.cli(["cache", "clear"]).fails_with("a run is using");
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
    host.outside("$CORDON run -- sh -c 'echo 3 > ~/.cache/pip/3; touch ready; sleep 60' & until test -e ready; do sleep 0.02; done; kill -9 $!").succeeds();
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
    // It pins the oldest layers throughout.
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
    host.outside("ls ~/.local/state/cordon/caches/kept/* | wc -l")
        .succeeds_with("2");
}
