//! What checkpoints may take, and what happens beyond that.

use super::*;
use crate::support::eventually;

fn stored_kilobytes(host: &Host) -> u64 {
    let usage = host
        .outside("find ~/.local/state/cordon/objects -type f -printf '%s\n'")
        .stdout;
    usage
        .lines()
        .map(|size| size.parse::<u64>().unwrap())
        .sum::<u64>()
        >> 10
}

#[test]
fn equal_content_is_stored_once_privately_and_shares_no_inode() {
    let host = lived_in();
    host.outside("head -c 1M /dev/urandom > one; cp one two")
        .succeeds();
    change(&mut host.serve(), "cp one three");
    assert!((1024..1300).contains(&stored_kilobytes(&host)));
    host.outside("cd ~/.local/state/cordon; stat -c %a objects; find objects -type f -links +1")
        .succeeds_with("700");
}

#[test]
fn the_oldest_go_first_but_never_that_of_a_running_job() {
    let host = lived_in();
    host.config("checkpoints.max_bytes = '3M'");
    host.outside("git init -q ../other; echo needed > ../other/file")
        .succeeds();
    let mut client = host.serve();
    let running = client
        .call(
            "exec",
            json!({ "script": "rm file; sleep 600", "cwd": "other", "wait": 0 }),
        )
        .ok();
    eventually("the job has begun", || !host.exists("../other/file"));
    let runs = [(); 8].map(|()| change(&mut client, "head -c 700K /dev/urandom > blob"));
    assert!(stored_kilobytes(&host) <= 3 << 10);
    client
        .on_job("job_undo", &runs[0])
        .refused("not_found", "past retention");
    undo(&mut client, &runs[7]);
    client.on_job("job_kill", &running).ok();
    undo(&mut client, &running);
    assert_eq!(host.read("../other/file"), "needed\n");
}

#[test]
fn one_that_is_too_old_goes_and_the_next_is_whole_again() {
    let host = lived_in();
    let before = state(&host);
    host.config("checkpoints.keep = '1s'");
    let mut client = host.serve();
    change(
        &mut client,
        "touch new; sleep 0.1; rm new; echo once > docs/d",
    );
    eventually("its content has gone", || !is_stored(&host, "uncommitted"));
    host.write("docs/d", "doc\n");
    // Another config that shares the state keeps them from here on.
    let lasting = host.write("/lasting.toml", "");
    host.cli([
        "--config",
        &lasting,
        "run",
        "--checkpoint",
        "--cwd",
        "..",
        "--profile",
        "readonly",
        "true",
    ])
    .succeeds();
    let run = change(&mut client, "rm -r src");
    undo(&mut client, &run);
    assert_eq!(state(&host), before);
}

#[test]
fn a_workspace_that_does_not_fit_runs_without_one_and_doctor_says_what_to_set() {
    let host = lived_in();
    host.config("checkpoints.max_bytes = '1M'");
    host.outside("head -c 2M /dev/urandom > large").succeeds();
    let mut client = host.serve();
    let run = change(&mut client, "rm large");
    assert_noted(&run, "has no checkpoint");
    assert!(stored_kilobytes(&host) < 100);
    let doctor = || host.cli(["doctor"]).stdout;
    assert!(doctor().contains("`max_bytes` under [checkpoints]"));
    eventually("it fits again", || client.exec("true")["notes"].is_null());
    assert!(!doctor().contains("`max_bytes` under [checkpoints]"));

    // What a job adds beyond that does not stop the undo of the rest.
    let run = change(&mut client, "head -c 2M /dev/urandom > large; rm -r src");
    assert_noted(&undo(&mut client, &run), "large");
    assert!(host.exists("src/a"));
}

#[test]
fn a_home_folder_has_none() {
    let host = lived_in();
    let mut client = Client::start(&mut host.cordon(["serve", "--root", &host.home]));
    let run = client
        .call("exec", json!({ "script": "touch Work/new", "cwd": "." }))
        .ok();
    assert_noted(&run, "holds the home folder");
    assert!(
        host.exists("~/Work/new")
            && host
                .cli(["doctor"])
                .stdout
                .contains("holds the home folder")
    );
    assert!(
        client
            .call(
                "exec",
                json!({ "script": "touch new", "cwd": "Work/project" })
            )
            .ok()["checkpoint"]
            .is_string()
    );
}
