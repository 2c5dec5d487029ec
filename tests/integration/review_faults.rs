//! An apply loses nothing: not to the user's own edits, not to odd sequences of changes, not to a
//! crash.

use nix::sys::signal::Signal;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;

use crate::review::repository;
use crate::support::{eventually, seeded};

/// What the run does, what the user does, and the path that is then in conflict.
const CLASHES: [(&str, &str, &str); 8] = [
    ("echo run > a", "echo user > a", "a"),
    ("rm a", "echo user >> a", "a"),
    ("echo run >> a", "rm a", "a"),
    ("echo run > a", "chmod +x a", "a"),
    ("echo run > new", "echo user > new", "new"),
    ("rm -r docs", "echo user > docs/mine", "docs"),
    (
        "echo run > src/deep/c",
        "mv src ../old && mv ../spare src",
        "src/deep/c",
    ),
    (
        "echo run > src/deep/new",
        "mv src ../old && ln -s ../spare src",
        "src/deep/new",
    ),
];

#[test]
fn a_path_that_the_user_has_changed_during_or_after_the_run_is_a_conflict() {
    for ((by_run, by_user, path), during) in CLASHES
        .iter()
        .flat_map(|clash| [(clash, true), (clash, false)])
    {
        let host = repository();
        host.outside("cp -r src ../spare && echo user > ../spare/deep/c")
            .succeeds();
        let mut client = host.serve();
        let script = format!("{by_run}; echo fine >> .gitignore; echo ready; sleep 60");
        let run = client
            .call(
                "exec",
                json!({ "script": script, "cwd": "project", "review": true, "wait": 0 }),
            )
            .ok();
        eventually("it has made its change", || {
            client.on_job("job_status", &run).ok()["stdout"] == "ready\n"
        });
        during.then(|| host.outside(by_user).succeeds_with(""));
        client.on_job("job_kill", &run).ok();
        (!during).then(|| host.outside(by_user).succeeds_with(""));

        let before = host.snapshot("..", true);
        client.on_job("job_apply", &run).refused("conflict", path);
        assert_eq!(host.snapshot("..", true), before, "{by_run}; {by_user}");
        client
            .call(
                "job_apply",
                json!({ "job_id": run["job_id"], "paths": [".gitignore"] }),
            )
            .ok();
    }
}

#[test]
fn what_the_user_does_between_two_runs_or_after_an_apply_is_a_conflict_too() {
    let host = repository();
    let mut client = host.serve();
    for (first, by_user) in [
        ("touch new", "echo user > a"),
        ("rm -r docs", "echo user > docs/mine"),
    ] {
        let run = client.review(first);
        host.outside(by_user).succeeds();
        client
            .call(
                "exec",
                json!({ "resume": run["job_id"], "script": "echo run >> a" }),
            )
            .ok();
        client
            .on_job("job_apply", &run)
            .refused("conflict", by_user.rsplit(' ').next().unwrap());
    }
    let run = client.review("echo run | tee a src/b");
    host.write("src/unrelated", "");
    client.on_job("job_apply", &run).ok();
    host.write("a", "later");
    client.on_job("job_undo", &run).refused("conflict", "a");
    assert_eq!(
        (host.read("a"), host.read("src/b")),
        ("later".into(), "run\n".into())
    );
}

#[test]
fn the_changes_of_a_run_whose_server_was_killed_can_be_applied() {
    let host = repository();
    let mut client = host.serve();
    let script = "echo run > a; chmod 0 a; echo ready; sleep 60";
    let run = client
        .call(
            "exec",
            json!({ "script": script, "cwd": "project", "review": true, "wait": 0 }),
        )
        .ok();
    eventually("it has made its change", || {
        client.on_job("job_status", &run).ok()["stdout"] == "ready\n"
    });
    client.server.signal(Signal::SIGKILL);
    client.server.exit_code();
    host.serve().on_job("job_apply", &run).ok();
    assert_eq!(host.read("a"), "run\n");
}

#[test]
fn an_apply_that_is_killed_at_any_step_is_finished_or_rolled_back_at_the_next_start() {
    let host = repository().with_probe();
    let script = "echo new > a; rm -r docs src/deep; echo file > src/deep; mkdir -p x/y; ln -s a x/y/z; chmod 750 src";
    let before = host.snapshot("", false);
    let run = host.serve().review(script);
    let id = run["job_id"].as_str().unwrap();
    host.cli(["job", "apply", id]).succeeds();
    let after = host.snapshot("", false);
    host.cli(["job", "undo", id]).succeeds();

    let mut half_done = 0;
    let mut rolled_back = 0;
    let mut finished = 0;
    for step in 0.. {
        assert_eq!(host.snapshot("", false), before);
        if host
            .outside(&format!("probe kill-at {step} $CORDON job apply {id}"))
            .succeeds()
            == "exited 0"
        {
            break;
        }
        half_done += usize::from(!host.exists("a"));
        if host.serve().on_job("job_status", &run).ok()["review"] == "applied" {
            assert_eq!(host.snapshot("", false), after, "step {step}");
            host.cli(["job", "undo", id]).succeeds();
            finished += 1;
        } else {
            rolled_back += 1;
        }
    }
    assert_eq!(host.snapshot("", false), after);
    assert!(
        half_done > 0 && rolled_back > 15 && finished > 5,
        "{half_done} {rolled_back} {finished}"
    );
}

#[test]
fn a_save_at_any_step_of_an_apply_is_kept_and_the_answer_is_true() {
    // The last writes through a descriptor that was opened before the apply.
    for save in [
        "echo user > a",
        "echo user > ../draft; mv ../draft a",
        "echo user > new",
        "echo user >&3",
    ] {
        let host = repository().with_probe();
        let mut client = host.serve();
        let mut conflicts = 0;
        for step in 0.. {
            host.outside("git checkout -q . && git clean -qfd && rm -f ../saved")
                .succeeds();
            let run = client.review("echo run | tee a new src/b");
            let script = format!("{save}; git status --short | grep -v cordon- > ../saved");
            let apply = format!(
                "probe run-at {step} '{script}' $CORDON job apply {} 3>> a",
                run["job_id"].as_str().unwrap()
            );
            let outcome = host.outside(&apply);
            if !host.exists("../saved") || (outcome.succeeds() == "exited 0" && save.ends_with('3'))
            {
                break;
            }
            let context = format!("{save} at step {step}: {outcome:?}");
            assert!(
                host.read(if save.ends_with("new") { "new" } else { "a" })
                    .contains("user"),
                "{context}"
            );
            if outcome.succeeds() != "exited 0" {
                conflicts += 1;
                assert_eq!(host.read("src/b"), "two\n", "{context}");
                assert!(
                    !host.exists("a.before-cordon") || outcome.stderr.contains("a.before-cordon"),
                    "{context}"
                );
                let changed = host.outside("git status --short").stdout.lines().count();
                assert!(
                    changed == 1 || !outcome.stderr.contains("nothing was changed"),
                    "{context}"
                );
            }
        }
        assert!(conflicts > 10, "{save}: {conflicts}");
    }
}

fn operation() -> impl Strategy<Value = String> {
    let path = || {
        prop::collection::vec(select(&["a", "src", "deep", "b"][..]), 1..4)
            .prop_map(|parts| parts.join("/"))
    };
    let templates = [
        "echo $N > $P",
        "echo $N >> $P",
        "rm -f $P",
        "rm -rf $P",
        "mkdir -p $P",
        "rm -rf $P; mkdir -p $P; echo $N > $P/b",
        "rm -rf $P; echo $N > $P",
        "ln -sfT $Q $P",
        "test -d $P || mv -T $P $Q",
        "cp -T $P $Q",
        "chmod 7$((N % 8))$((N / 8)) $P",
        "truncate -s $N $P",
        "touch $P",
    ];
    (select(templates.to_vec()), path(), path(), 0..64)
        .prop_map(|(template, p, q, n)| format!("P={p} Q={q} N={n}; {template}"))
}

#[test]
fn random_changes_under_review_give_the_same_tree_as_making_them_directly() {
    let scripts = prop::collection::vec(
        prop::collection::vec(operation(), 1..20).prop_map(|lines| lines.join("\n")),
        1..4,
    );
    let host = repository();
    host.outside("cp -a . ../original").succeeds();
    let client = std::cell::RefCell::new(host.serve());
    let outcome = seeded(40).run(&(scripts, any::<bool>()), |(scripts, applies_each)| {
        let mut client = client.borrow_mut();
        host.outside(
            "cd .. && rm -rf project direct && cp -a original project && cp -a original direct",
        )
        .succeeds();
        let view = client.review("true");
        for script in &scripts {
            client
                .call("exec", json!({ "script": script, "cwd": "direct" }))
                .ok();
            client
                .call(
                    "exec",
                    json!({ "script": script, "resume": view["job_id"] }),
                )
                .ok();
            applies_each.then(|| client.on_job("job_apply", &view).ok());
        }
        client.on_job("job_apply", &view).ok();
        prop_assert_eq!(host.snapshot("", false), host.snapshot("../direct", false));
        client.on_job("job_undo", &view).ok();
        prop_assert_eq!(
            host.snapshot("", false),
            host.snapshot("../original", false)
        );
        Ok(())
    });
    outcome.unwrap();
}
