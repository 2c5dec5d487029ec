//! Checkpoints of a large repository, beside git and beside a profile that takes none.

use std::cell::{Cell, RefCell};

use serde_json::json;

use crate::client::Piped;
use crate::machine::{Machine, TRUE, cordon};
use crate::projects::compare;
use crate::report::{milliseconds, quantile, race, scaled};
use crate::scale::megabytes;

const COMMIT: &str = "echo /node_modules > .gitignore; git add .; \
    git -c user.name=A -c user.email=a@example.com -c gc.auto=0 commit -qm one; git gc -q; sleep 1; git status -s; sync";

fn exec(client: &mut Piped, script: &str) {
    let run = client.call("exec", json!({ "script": script, "wait": 600 }));
    assert!(run["exit_code"] == 0 && run["notes"].is_null(), "{run}");
}

fn peak_memory(client: &Piped) -> f64 {
    megabytes(client.server.0.id(), "status", "VmHWM:")
}

pub fn all() {
    let machine = Machine::new("checkpoints");
    machine.fill(scaled(50_000));
    machine.shell(COMMIT);
    machine.write(
        "without/config.toml",
        "roots = ['~/Work/project']\nrate.per_second = 0",
    );
    machine.write(
        "without/profiles/command.toml",
        "extends = 'command'\ncheckpoint = false",
    );
    let serve = |state: &str, flags: &[&str]| {
        let mut command = machine.command(&[&cordon(), "serve"]);
        Piped::start(
            command
                .args(flags)
                .env("XDG_STATE_HOME", machine.home.join(state)),
        )
    };

    let (mut trees, mut firsts) = (Vec::new(), Vec::new());
    for round in 0..3 {
        let add = format!("git worktree add -q --detach ~/tree-{round}; rm -r .git/worktrees");
        machine.shell("sync");
        trees.push(milliseconds(|| drop(machine.shell(&add))));
        machine.shell("sync");
        let mut client = serve(&format!("state-{round}"), &[]);
        firsts.push(milliseconds(|| exec(&mut client, TRUE)));
    }
    compare(
        "git worktree add",
        quantile(&mut trees, 0.5),
        "the first checkpoint",
        quantile(&mut firsts, 0.5),
    );
    machine.shell("sync");

    let (mut statuses, mut anew) = (Vec::new(), Vec::new());
    for _ in 0..7 {
        statuses.push(milliseconds(|| drop(machine.shell("git status -s"))));
        let mut client = serve("state-0", &[]);
        anew.push(milliseconds(|| exec(&mut client, TRUE)));
    }
    let status = quantile(&mut statuses, 0.5);
    compare(
        "git status",
        status,
        "a new server's first call",
        quantile(&mut anew, 0.5),
    );

    let other = machine.home.join("without/config.toml");
    let with = RefCell::new(serve("state-0", &[]));
    let without = RefCell::new(serve("state-1", &["--config", other.to_str().unwrap()]));
    let nothing =
        |client: &RefCell<Piped>| drop(client.borrow_mut().call("exec", json!({ "argv": [TRUE] })));
    race(
        300,
        &mut [
            ("no change, without", 1, &mut || nothing(&without)),
            ("no change, with", 1, &mut || nothing(&with)),
        ],
    );

    let edit = "for n in {1..10}; do echo $RANDOM >> $n/$((n * 20))/${n}000.rs; done";
    race(
        30,
        &mut [
            ("git status", 1, &mut || {
                drop(machine.shell("git status -s"))
            }),
            ("ten edits", 1, &mut || exec(&mut with.borrow_mut(), edit)),
        ],
    );

    // As an install does, it unpacks an archive. Nothing is removed, since the disk would stay busy.
    machine.shell("git archive HEAD > .git/files.tar");
    let count = Cell::new(0);
    let install = |client: &RefCell<Piped>, times: &mut Vec<f64>| {
        machine.shell("sync");
        exec(&mut client.borrow_mut(), TRUE);
        let script = "mkdir node_modules; tar -xf .git/files.tar -C node_modules --no-same-owner";
        times.push(milliseconds(|| exec(&mut client.borrow_mut(), script)));
        machine.shell(&format!(
            "mv node_modules ~/installed-{}",
            count.replace(count.get() + 1)
        ));
    };
    let (mut plain, mut saved) = (Vec::new(), Vec::new());
    for _ in 0..5 {
        install(&without, &mut plain);
        install(&with, &mut saved);
    }
    compare(
        "an install, without",
        quantile(&mut plain, 0.5),
        "with",
        quantile(&mut saved, 0.5),
    );
    println!("peak memory: {:.0} MB", peak_memory(&with.borrow()));
}

pub fn many() {
    for files in [50_000, 500_000] {
        let machine = Machine::new("many");
        machine.fill(scaled(files));
        let mut client = Piped::cordon(&machine);
        let first = milliseconds(|| exec(&mut client, TRUE));
        let edit = milliseconds(|| exec(&mut client, "echo x >> 0/0/0.rs"));
        let walk = milliseconds(|| exec(&mut client, "mkdir new"));
        let memory = peak_memory(&client);
        println!(
            "{files} files: first {first:.0} ms, an edit {edit:.0} ms, a new folder {walk:.0} ms, peak memory {memory:.0} MB"
        );
    }
}
