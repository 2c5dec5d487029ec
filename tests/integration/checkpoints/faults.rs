//! Checkpoints through crashes and damage.

use std::time::Duration;

use nix::sys::signal::Signal;
use proptest::prelude::*;

use super::*;
use crate::support::{eventually, seeded};

fn with_many_files() -> Host {
    let host = lived_in();
    host.outside("mkdir many; cd many; for n in $(seq 1 300); do echo $n > $n; done")
        .succeeds();
    host
}

fn kill(client: &mut Client) {
    client.server.signal(Signal::SIGKILL);
    client.server.exit_code();
}

/// The same each time, and up to `most` long.
fn delays(most: Duration) -> impl Iterator<Item = Duration> {
    let mut runner = seeded(1);
    (0..8).map(move |_| most.mul_f64(runner.rng().random()))
}

#[test]
fn a_job_can_be_undone_after_its_server_was_killed() {
    let host = lived_in();
    let before = state(&host);
    for is_warm in [false, true] {
        let mut client = host.serve();
        is_warm.then(|| change(&mut client, "true"));
        let job = json!({ "job_id": client.background("git commit -qam run; rm -r src .env; sleep 600") });
        eventually("the job has done its damage", || !host.exists(".env"));
        kill(&mut client);
        let mut client = host.serve();
        assert!(
            client.on_job("job_diff", &job).ok()["diff"]
                .as_str()
                .unwrap()
                .contains("-KEY=1")
        );
        let later = change(&mut client, "touch later");
        assert_noted(&undo(&mut client, &job), "was not recorded");
        undo(&mut client, &later);
        assert_eq!(state(&host), before);
    }
}

#[test]
fn a_kill_during_a_checkpoint_or_a_prune_harms_no_other() {
    let host = with_many_files();
    host.config("checkpoints.max_bytes = '8M'");
    for delay in delays(Duration::from_millis(400)) {
        // Enough new content for a prune to follow the checkpoint.
        host.outside(
            "head -c 1M /dev/urandom > blob; for file in many/1*; do echo more >> $file; done",
        )
        .succeeds();
        let before = state(&host);
        let mut client = host.serve();
        client.begin(
            "exec",
            json!({ "script": "touch .git/began", "cwd": "project" }),
        );
        std::thread::sleep(delay);
        kill(&mut client);
        let mut client = host.serve();
        let run = change(&mut client, "rm -r many blob");
        undo(&mut client, &run);
        assert_eq!(state(&host), before, "{delay:?}");
    }
}

#[test]
fn a_kill_during_an_undo_leaves_all_of_it_or_none() {
    let host = with_many_files();
    let before = state(&host);
    let mut client = host.serve();
    let is_staging = || host.outside("ls -A").stdout.contains(".cordon-");
    let mut cut_short = 0;
    for delay in delays(Duration::from_millis(150)) {
        let run = change(
            &mut client,
            "git commit -qam run; for file in many/*; do echo x >> $file; done",
        );
        let damaged = state(&host);
        client.begin("job_undo", json!({ "job_id": run["job_id"] }));
        eventually("the undo has begun", || {
            is_staging() || host.outside("cat many/1").stdout == "1\n"
        });
        std::thread::sleep(delay);
        kill(&mut client);
        cut_short += usize::from(is_staging());
        client = host.serve();
        let recovered = state(&host);
        assert!(recovered == before || recovered == damaged, "{delay:?}");
        undo(&mut client, &run);
        assert_eq!(state(&host), before);
    }
    assert!(cut_short > 0);
}

#[test]
fn damaged_content_is_never_restored_and_is_stored_anew() {
    let host = lived_in();
    host.write("twin", "KEY=1\n");
    let mut client = host.serve();
    let run = change(&mut client, "rm .env untracked");
    host.outside("grep -rlx KEY=1 ~/.local/state/cordon/objects | xargs sed -i s/1/2/")
        .succeeds();
    let damaged = state(&host);
    let refusal = client.on_job("job_undo", &run).0["structuredContent"].to_string();
    assert!(
        refusal.contains(".env") && refusal.contains("damaged"),
        "{refusal}"
    );
    assert_eq!(state(&host), damaged);
    // Another file has the same content.
    undo(&mut client, &run);
    assert_eq!(host.read(".env"), "KEY=1\n");
}
