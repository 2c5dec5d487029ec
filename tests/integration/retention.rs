//! No process removes what another's settings keep, and the state stays bounded all the same.

use serde_json::json;

use crate::review::repository;
use crate::support::{Client, Host, eventually};

/// Makes every record a year older.
fn age(host: &Host) {
    let year = "366 * 24 * 3600 * 1000";
    let sql =
        format!("UPDATE jobs SET ended = ended - {year}; UPDATE audit SET time = time - {year}");
    host.database().execute_batch(&sql).unwrap();
}

#[test]
fn what_a_server_keeps_for_ever_outlasts_every_other_command() {
    let host = repository();
    let config = host.write("/keep/config.toml", "jobs.keep = 0\naudit.keep = 0");
    let serve =
        || Client::start(&mut host.cordon(["serve", "--root", &host.root, "--config", &config]));
    let mut server = serve();
    let old = server.exec("echo from-long-ago")["job_id"].take();
    let view = server.review("echo 2 > a")["job_id"].take();
    drop(server);
    age(&host);

    host.cli(["doctor"]);
    host.cli(["job", "diff", view.as_str().unwrap()]).succeeds();
    host.serve().exec("true");
    host.run(["--review", "true"]).succeeds();
    assert!(host.jobs().contains(&old) && host.cli(["audit"]).succeeds().contains("from-long-ago"));

    // The control: once that config keeps less, they go.
    host.write("/keep/config.toml", "");
    let _server = serve();
    eventually("they are gone", || {
        !host.jobs().contains(&old) && !host.cli(["audit"]).stdout.contains("from-long-ago")
    });
}

#[test]
fn without_a_server_old_jobs_and_clean_views_go_and_pending_ones_stay() {
    let host = repository();
    let review = |script| host.run(["--review", "--json", "sh", "-c", script]).json();
    let pending = review("echo 2 > a");
    for script in ["true", "touch a; git status", "echo 1 > build.log"] {
        assert_eq!(review(script)["review"], "clean", "{script}");
    }
    // A crash leaves a view of which no stock has been taken.
    host.outside("$CORDON run --review -- sh -c 'echo up; sleep 60' > ../up & until test -s ../up; do sleep 0.02; done; kill -9 $!").succeeds();
    eventually("it is interrupted", || {
        host.cli(["job", "list"]).stdout.contains("interrupted")
    });
    // Its age counts from when its end is recorded, which the next run does.
    review("true");
    age(&host);
    let latest = review("true");
    assert_eq!(
        host.jobs(),
        [latest["job_id"].clone(), pending["job_id"].clone()]
    );
    host.outside("ls ~/.local/state/cordon/views | wc -l")
        .succeeds_with("2");
}

#[test]
fn a_clean_view_can_be_resumed_and_a_commit_is_not_clean() {
    let host = repository();
    let mut client = host.serve();
    let view = client.review("echo kept > build.log");
    assert_eq!(client.on_job("job_status", &view).ok()["review"], "clean");
    let mut resume = |script| {
        client
            .call(
                "exec",
                json!({ "script": script, "resume": view["job_id"] }),
            )
            .ok()["review"]
            .take()
    };
    assert_eq!(resume("cp build.log new"), "pending");
    assert_eq!(resume("rm new"), "clean");
    assert_eq!(resume("git commit -qm two --allow-empty"), "pending");
    assert_eq!(client.on_job("job_apply", &view).ok()["review"], "applied");
}

#[test]
fn a_cache_that_one_config_has_room_for_is_not_evicted_by_another() {
    let host = Host::new();
    host.config("cache.max_bytes = '50K'");
    let roomy = host.write("/roomy/config.toml", "");
    host.run([
        "--config",
        &roomy,
        "sh",
        "-c",
        "head -c 100000 /dev/zero > ~/.cache/pip/large",
    ])
    .succeeds();
    host.inside("touch ~/.cache/pip/small").succeeds();
    host.inside("ls ~/.cache/pip").succeeds_with("large\nsmall");
}
