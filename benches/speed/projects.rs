//! Work whose cost could grow with the project.

use serde_json::json;

use crate::client::Piped;
use crate::machine::{Machine, TRUE};
use crate::report::{milliseconds, quantile, race};
use crate::scale::megabytes;

fn exec(client: &mut Piped) {
    client.call("exec", json!({ "argv": [TRUE] }));
}

pub fn guards() {
    let machine = Machine::lived_in("guards");
    machine.write("Work/project/7/.env", "A=1");
    let mut plain = Piped::cordon(&machine);
    let profile = "extends = 'command'\nfiles.hide = ['$workspace/**/.env', '$workspace/**/*.pem']";
    machine.write(".config/cordon/profiles/command.toml", profile);
    let mut guarded = Piped::cordon(&machine);
    race(
        100,
        &mut [
            ("exec", 1, &mut || exec(&mut plain)),
            ("exec, two hide globs", 1, &mut || exec(&mut guarded)),
        ],
    );
}

pub fn repositories() {
    let one = Machine::new("one");
    let many = Machine::new("many");
    many.write(
        ".config/cordon/config.toml",
        "roots = ['~/Work']\nrate.per_second = 0",
    );
    many.shell("cd ..; for n in $(seq 1999); do cp -r project $n; done; sync");
    let mut in_one = Piped::cordon(&one);
    let mut at_root = Piped::cordon(&many);
    race(
        100,
        &mut [
            ("exec in a repository", 1, &mut || exec(&mut in_one)),
            ("exec at a root of 2,000", 1, &mut || exec(&mut at_root)),
        ],
    );
}

pub fn views() {
    let review = |client: &mut Piped, script: &str| {
        client.call(
            "exec",
            json!({ "script": script, "review": true, "wait": 600 }),
        )
    };
    let edit = |word: &str| format!("find . -name '*.rs' | xargs sed -i '1s/.*/{word}/'");

    let machine = Machine::new("edits");
    machine.fill(5000);
    let mut client = Piped::cordon(&machine);
    race(
        7,
        &mut [
            ("5,000 edits outside", 1, &mut || {
                drop(machine.shell(&edit("outside")))
            }),
            ("5,000 edits on a view", 1, &mut || {
                drop(review(&mut client, &edit("inside")))
            }),
        ],
    );

    let machine = Machine::new("apply");
    machine.fill(10_000);
    let mut client = Piped::cordon(&machine);
    let [mut copies, mut applies] = [Vec::new(), Vec::new()];
    for round in 0..3 {
        let job =
            json!({ "job_id": review(&mut client, &edit(&format!("round {round}")))["job_id"] });
        machine.shell("sync");
        copies.push(milliseconds(|| {
            drop(machine.shell(&format!("cp -a . ~/copy-{round}; sync")))
        }));
        applies.push(milliseconds(|| drop(client.call("job_apply", job))));
    }
    compare(
        "cp -a and sync of 10,000 files",
        quantile(&mut copies, 0.5),
        "job_apply",
        quantile(&mut applies, 0.5),
    );
}

/// What a server keeps after each call on a view of 100,000 new files.
pub fn memory() {
    let machine = Machine::new("memory");
    let mut client = Piped::cordon(&machine);
    let review = |script: &str| json!({ "script": script, "review": true, "wait": 600 });
    let used = |client: &Piped| megabytes(client.server.0.id(), "status", "RssAnon:");
    client.call("exec", review("echo > small"));
    let small = used(&client);
    let script = "for n in {1..100}; do mkdir $n; seq 1000 | split -l 1 -a 3 - $n/; done";
    let job = json!({ "job_id": client.call("exec", review(script))["job_id"] });
    for tool in ["job_status", "job_diff", "job_discard"] {
        client.call(tool, job.clone());
        let large = used(&client);
        println!(
            "after {tool}: {large:.1} MB; after a review of one file: {small:.1} MB; ratio {:.1}",
            large / small
        );
    }
}

pub fn compare(first: &str, first_ms: f64, second: &str, second_ms: f64) {
    println!(
        "{first}: {first_ms:.0} ms; {second}: {second_ms:.0} ms; ratio {:.2}",
        second_ms / first_ms
    );
}
