//! Views of a large repository, beside what git takes for the like.

use serde_json::{Value, json};

use crate::client::Piped;
use crate::machine::{Machine, TRUE};
use crate::projects::compare;
use crate::report::{milliseconds, quantile, race, scaled};
use crate::scale::megabytes;

const ROUNDS: usize = 3;

fn review(client: &mut Piped, script: &str) -> Value {
    client.call(
        "exec",
        json!({ "script": script, "review": true, "wait": 600 }),
    )
}

pub fn all() {
    let machine = Machine::new("snapshots");
    machine.fill(scaled(50_000));
    machine.shell(
        "echo /node_modules > .gitignore; git add .; git -c user.name=A -c user.email=a@example.com -c gc.auto=0 commit -qm one; \
         git gc -q; sleep 1; git status -s",
    );
    // Nothing is removed before the end, since the disk would still be busy with that.
    let timed = |script: String| {
        machine.shell("sync");
        milliseconds(|| drop(machine.shell(&script)))
    };
    let first_view = |name: String| {
        timed(format!(
            "XDG_STATE_HOME=~/{name} {} run --review true",
            crate::machine::cordon()
        ))
    };
    let medians = |one: &dyn Fn(usize) -> f64, other: &dyn Fn(usize) -> f64| {
        let (mut ones, mut others): (Vec<_>, Vec<_>) =
            (0..ROUNDS).map(|round| (one(round), other(round))).unzip();
        (quantile(&mut ones, 0.5), quantile(&mut others, 0.5))
    };
    let (work_tree, tracked) = medians(
        &|round| {
            timed(format!(
                "git worktree add -q --detach ~/tree-{round}; rm -r .git/worktrees"
            ))
        },
        &|round| first_view(format!("tracked-{round}")),
    );
    compare("git worktree add", work_tree, "a first view", tracked);

    for number in 0..scaled(100_000) {
        machine.write(
            &format!(
                "Work/project/node_modules/{}/{}/{number}.js",
                number / 1000,
                number / 20
            ),
            "x",
        );
    }
    let (links, with_bulk) = medians(
        &|round| timed(format!("cp -al node_modules ~/links-{round}")),
        &|round| first_view(format!("ignored-{round}")),
    );
    compare(
        "cp -al of the ignored",
        links,
        "what they add to a first view",
        with_bulk - tracked,
    );

    let mut client = Piped::cordon(&machine);
    let pending = review(&mut client, "for n in {1..10}; do echo x > $n/$n; done");
    let resume = json!({ "argv": [TRUE], "resume": pending["job_id"], "wait": 600 });
    let live = client.call(
        "exec",
        json!({ "script": "echo x > 1/1; sleep 600", "review": true, "wait": 1 }),
    );
    review(&mut client, "true");
    machine.shell("sync");
    let client = std::cell::RefCell::new(client);
    let call =
        |tool: &str, arguments: &Value| drop(client.borrow_mut().call(tool, arguments.clone()));
    let (clean, live) = (
        json!({ "argv": [TRUE], "review": true, "wait": 600 }),
        json!({ "job_id": live["job_id"] }),
    );
    race(
        15,
        &mut [
            ("git status", 1, &mut || {
                drop(machine.shell("git status -s"))
            }),
            ("a clean run on a spare tree", 1, &mut || {
                call("exec", &clean)
            }),
            ("a resume", 1, &mut || call("exec", &resume)),
            ("the diff of a running job", 1, &mut || {
                call("job_diff", &live)
            }),
        ],
    );
    call("job_kill", &live);
    println!(
        "peak memory: {:.0} MB",
        megabytes(client.borrow().server.0.id(), "status", "VmHWM:")
    );
}
