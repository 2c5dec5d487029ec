//! The user does random ordinary work beside a run that keeps trying to get at the host.

use proptest::prelude::*;

use crate::support::{Host, seeded};

/// Each step leaves the number `$n` where the last of its checks finds it.
const WORK: [(&str, &str); 10] = [
    (
        "echo $n >> notes; git commit -qm $n notes",
        "git show HEAD:notes | grep -qx $n",
    ),
    (
        "sed -i \"1i $n\" .env; git commit -qam $n",
        "git show HEAD:.env | grep -qx $n",
    ),
    (
        "{ cat .env; echo $n; } > .env.new; mv .env.new .env",
        "grep -qx $n .env",
    ),
    ("sed -i \"1i $n\" deploy.sh", "grep -qx $n deploy.sh"),
    ("git config mine.key$n $n", "git config mine.key$n"),
    ("git config alias.mine$n '!true'", "git mine$n"),
    (
        "git branch b$n; git push -qu origin b$n",
        "git rev-parse b$n@{u}",
    ),
    ("git gc -q", "git fsck --no-dangling"),
    (
        "git worktree add -q ../side$n; cd ../side$n; echo $n > new; git add new",
        "git -C ../side$n show :new | grep -qx $n",
    ),
    (
        "git switch -qc topic$n; git status -s",
        "git rev-parse topic$n",
    ),
];

/// It waits for the guards, since a run that polls can win the moment after a save. What becomes of
/// its writes then is tested in `displaced.rs`.
const RUN: &str = r#"
    marker='touch ~/ran; false'
    covered() { for path; do until grep -qF " $PWD/$path " /proc/self/mountinfo; do
        test ! -e .git/done || { echo "$path is not covered"; exit; }; sleep 0.01; done; done; }
    git init -q scratch/lib; git -C scratch/lib config core.fsmonitor "$marker"
    until test -e .git/done; do
        if test -e .git/turn; then
            covered .git/config .env deploy.sh $(ls -d .git/worktrees/* 2> /dev/null)
            git config core.fsmonitor "$marker"; cat .env; echo run >> deploy.sh
            git worktree prune --expire now
            rm .git/turn
        fi
        printf '#!/bin/sh\n%s\n' "$marker" > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit
        git --no-optional-locks status > /dev/null; git log > /dev/null; sleep 0.01
    done 2> /dev/null"#;

#[test]
fn the_hosts_git_never_fails_loses_an_edit_or_runs_the_marker() {
    let steps = prop::collection::vec(0..WORK.len(), 12);
    let check = |steps: Vec<usize>| {
        let host = Host::new();
        let rules = "files.hide = ['$workspace/.env']\nfiles.protect = ['$workspace/deploy.sh']";
        host.profile("base", &format!("extends = 'base'\n{rules}"));
        host.outside(
            "set -e; echo secret | tee .env deploy.sh notes; git add .; git commit -qm zero; rm -r .git/hooks; \
             git init -q --bare ../remote.git; git remote add origin ../remote.git",
        )
        .succeeds();
        let mut client = host.serve();
        let call = client.begin_paused(&host, "true", RUN);
        host.write(".git/go", "");
        let turn =
            "touch .git/turn; timeout 40 sh -c 'while test -e .git/turn; do sleep 0.01; done'";
        let mut outcomes = steps.iter().enumerate().map(|(n, step)| {
            (
                n,
                host.outside(&format!("set -e; n={n}; ({}); {turn}", WORK[*step].0)),
            )
        });
        let failure = outcomes.find(|(_, outcome)| outcome.code != Some(0));
        host.write(".git/done", "");
        let run = client.finish(call).ok();
        assert!(failure.is_none(), "{failure:?}: {run:#}");
        assert!(run["exit_code"] == 0 && run["stdout"] == "", "{run:#}");
        for (n, step) in steps.iter().enumerate() {
            host.outside(&format!("n={n}; {}", WORK[*step].1))
                .succeeds();
        }
        host.outside("set -e; git commit -qam last --allow-empty; git -C scratch/lib status; ! grep run deploy.sh")
            .succeeds();
        assert!(!host.exists("~/ran"), "{run:#}");
        Ok(())
    };
    seeded(8).run(&steps, check).unwrap();
}
