//! The same random work goes to a view and to a real copy, while the host moves on. Git is the oracle.

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;

use crate::frozen::in_format;
use crate::support::{Host, seeded};

/// With these, equal work gives equal commits.
const SET_UP: &str = "export GIT_AUTHOR_DATE='1 +0000' GIT_COMMITTER_DATE='1 +0000'; GIT_AUTHOR_DATE=@$GIT_AUTHOR_DATE; \
    GIT_COMMITTER_DATE=$GIT_AUTHOR_DATE; exec 2> /dev/null";
const IN_VIEW: [&str; 10] = [
    "sed -i \"$((N + 10))s/$/ run/\" lines",
    "echo $N >> a",
    "mkdir -p new/$N; seq $N 99 > new/$N/file",
    "git mv src lib || git mv lib src",
    "git rm -qf a",
    "chmod +x lines",
    "git add -A; git commit -qm run$N",
    "git commit -qam run$N",
    "git stash -qu; git stash pop -q",
    "git gc -q",
];
const ON_HOST: [&str; 7] = [
    "sed -i \"$((N / 2 + 1))s/$/ host/\" lines; git commit -qam host$N",
    "seq $N > host$N; git add .; git commit -qm host$N",
    "echo host >> a; git add a; git commit -qm host$N",
    "git switch -qC topic$N",
    "git commit -q --amend --allow-empty -m amended$N",
    "git commit -qm more --allow-empty; git rebase -qf --root --keep-empty",
    "git reflog expire --expire=now --all; git gc -q --prune=now",
];
const STATE: &str =
    "git status -s; git log --format='%H %s'; git ls-files -s; git fsck --no-dangling";
const TREE: &str = "git add -A; git write-tree";

fn steps(templates: &'static [&str]) -> impl Strategy<Value = String> {
    let step = (select(templates), 0..10).prop_map(|(template, n)| format!("N={n}; {template}"));
    prop::collection::vec(step, 1..4)
        .prop_map(|steps| format!("{SET_UP}; {}; true", steps.join("; ")))
}

fn compare(format: &str, cases: u32) {
    let rounds = prop::collection::vec((steps(&IN_VIEW), steps(&ON_HOST)), 1..4);
    let check = |(rounds, kind): (Vec<(String, String)>, &str)| {
        let host = in_format(format);
        let on_clone = |script: &str| host.outside(&format!("cd ../clone; {script}"));
        host.outside("cp -a . ../clone; git -C ../clone tag start")
            .succeeds();
        let mut client = host.serve();
        // So that it is pending throughout.
        let run = client.review("touch pending");
        on_clone("touch pending").succeeds();
        for (in_view, on_host) in &rounds {
            host.outside(on_host).succeeds();
            let script = format!("{in_view}; {STATE}");
            let again = client
                .call("exec", json!({ "script": script, "resume": run["job_id"] }))
                .ok();
            prop_assert_eq!(again["stdout"].as_str().unwrap(), on_clone(&script).stdout);
        }

        let has_commits =
            on_clone("git rev-parse HEAD").stdout != on_clone("git rev-parse start").stdout;
        on_clone("git tag committed; git add -A; git commit -qm rest --allow-empty; git tag whole")
            .succeeds();
        let before = (host.snapshot("", false), host.outside(STATE).stdout);
        let expected = expected_tree(&host, kind);
        let mut arguments = json!({ "job_id": run["job_id"] });
        arguments[kind] = if kind == "branch" {
            json!("work")
        } else {
            json!(true)
        };
        let reply = client.call("job_apply", arguments);
        match expected.filter(|_| has_commits || kind != "commits") {
            None => prop_assert_eq!(&reply.0["isError"], true),
            Some(tree) if kind == "branch" => {
                reply.ok();
                host.outside("git rev-parse work^{tree}")
                    .succeeds_with(&tree);
                let last = on_clone("git rev-parse committed");
                host.outside(&format!(
                    "git merge-base --is-ancestor {} work",
                    last.succeeds()
                ))
                .succeeds();
            }
            Some(tree) => {
                reply.ok();
                host.outside(&format!("export GIT_INDEX_FILE=~/index; {TREE}"))
                    .succeeds_with(&tree);
                if kind == "commits" {
                    let history = "git log --format='%T %s'";
                    prop_assert_eq!(
                        host.outside(history).stdout,
                        host.outside(&format!("cd ../oracle; {history} picked"))
                            .stdout
                    );
                }
                client.on_job("job_undo", &run).ok();
            }
        }
        prop_assert_eq!(
            (host.snapshot("", false), host.outside(STATE).stdout),
            before
        );
        Ok(())
    };
    seeded(cases)
        .run(
            &(rounds, select(&["merge", "branch", "commits"][..])),
            check,
        )
        .unwrap();
}

/// What git makes of the clone's work on top of the host's. `None` for a conflict.
fn expected_tree(host: &Host, kind: &str) -> Option<String> {
    let squash = |from: &str| {
        format!("git cherry-pick -n $(git commit-tree -m all -p {from} whole^{{tree}})")
    };
    let script = match kind {
        "branch" => "git read-tree whole".into(),
        "merge" => squash("start"),
        _ => format!(
            "for commit in $(git rev-list --reverse start..committed); do git cherry-pick $commit; done; git tag picked; {}",
            squash("committed")
        ),
    };
    let outcome = host.outside(&format!(
        "set -e; cp -a . ../oracle; cd ../oracle; git fetch -q --tags ../clone; {{ {script}; }} > /dev/null; git write-tree"
    ));
    (outcome.code == Some(0)).then(|| outcome.succeeds().into())
}

#[test]
fn a_view_agrees_with_a_clone() {
    compare("files", 24);
}

#[test]
#[ignore = "needs git 2.45 or later, for reftable"]
fn a_view_agrees_with_a_clone_with_reftable() {
    compare("reftable", 40);
}
