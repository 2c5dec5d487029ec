//! Nothing that the host does changes a view, and a view's tree is as good as a real work tree.

use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::landing::{go_on, paused, resume};
use crate::review::{listed, repository};
use crate::support::Host;

pub const FORMATS: [&str; 2] = ["files", "reftable"];
/// All that a run can tell of its workspace.
const LOOK: &str = "find . -name .git -prune -o -printf '%p %y %m %s %T@ %l\\n' | grep -v ' d ' | sort; \
    find . -type d -printf '%p %m\\n' | sort; git status -sb --ignored; git log --all --format='%H %d'; \
    git fsck 2>&1; cat .git/config .git/hooks/* a | cksum";

/// With a folder of bulk, and a small ignored file.
pub fn with_bulk() -> Host {
    let host = repository();
    host.outside("mkdir -p target/deps; cd target/deps; seq 1100 | xargs touch; echo built > ../app; echo old > ../../run.log")
        .succeeds();
    host
}

/// A repository whose refs are in this format, if this git has it.
pub fn in_format(format: &str) -> Host {
    let host = Host::new();
    let option = if format == "files" {
        String::new()
    } else {
        format!("--ref-format={format}")
    };
    host.outside(&format!(
        "set -e; rm -rf .git; git init -q {option}; mkdir src; seq 20 > lines; echo one > a; echo two > src/b; \
         echo '*.log' > .gitignore; git add .; git commit -qm first"
    ))
    .succeeds();
    host
}

fn trees(host: &Host) -> String {
    host.outside("find ~/.local/state/cordon -path '*/upper/src/deep/c' | wc -l")
        .succeeds()
        .into()
}

#[test]
fn a_view_shows_the_same_whatever_the_host_does() {
    let host = with_bulk();
    let mut client = host.serve();
    let run = paused(
        &mut client,
        &format!("look() {{ {LOOK}; }}; echo run > new; look > /tmp/before"),
    );
    host.outside(
        "set -e; echo host >> a; git commit -qam later --amend; git switch -qc other; git rm -qr src; git commit -qm gone; \
         git config core.pager x; echo > .git/hooks/x; git reflog expire --expire=now --all; git gc -q --prune=now; \
         rm target/deps/1* run.log; echo newer > target/new; mv target/new target/app; touch target/deps/more",
    )
    .succeeds();
    let done = go_on(&mut client, &run, "look | diff /tmp/before -");
    assert_eq!(
        (&done["exit_code"], listed(&done)),
        (&json!(0), "added new".into()),
        "{done:#}"
    );

    host.outside("find . -mindepth 1 -delete").succeeds();
    resume(
        &mut client,
        &run,
        "git fsck && test $(git log --format=%s) = first && grep built target/app",
    );
}

#[test]
fn a_view_with_nothing_pending_starts_anew_and_keeps_its_ignored_changes() {
    let host = with_bulk();
    let mut client = host.serve();
    let run = client.review("echo own > own.log; rm run.log target/deps/1; echo view > target/app; mkdir target/more; touch target/more/x");
    assert_eq!(
        (&run["review"], &run["ignored_changes"]),
        (&json!("clean"), &json!(5))
    );
    host.outside("echo later > a; git commit -qam later; touch target/deps/new")
        .succeeds();
    client.review("rm -r target; test ! -e own.log");
    resume(
        &mut client,
        &run,
        "set -e; test -z \"$(git status -s)\"; grep later a; grep own own.log; grep view target/app; ls target/more/x target/deps/new; \
         test ! -e run.log -a ! -e target/deps/1",
    );
    client
        .call(
            "job_apply",
            json!({ "job_id": run["job_id"], "paths": ["target", "own.log"] }),
        )
        .ok();
    host.outside("cat target/app own.log run.log; test ! -e target/deps/1")
        .succeeds_with("view\nown\nold");
    client.on_job("job_undo", &run).ok();
    host.outside("cat target/app target/deps/1; test ! -e own.log")
        .succeeds_with("built");
}

#[test]
fn everyday_commands_work_and_leave_the_host_as_it_was() {
    let host = with_bulk();
    let before = host.snapshot("", true);
    for script in [
        "git mv src lib; git commit -qm moved; git gc -q",
        "rm -rf target; mkdir target; test -z \"$(ls target)\"",
        "git clean -qfdx; test ! -e target -a ! -e run.log",
        "echo more >> target/app; chmod 600 target/deps/1",
        "rm -rf .git; git init -q",
    ] {
        host.serve().review(script);
        assert_eq!(host.snapshot("", true), before, "{script}");
    }
}

#[test]
fn times_are_kept_and_git_reads_no_file_again() {
    let host = with_bulk();
    host.outside(
        "touch -d '1 hour ago' a src/b src/deep/c docs/d .gitignore; git status -s; echo '* filter=seen' > .git/info/attributes; \
         git config filter.seen.clean 'echo read >&2; cat'",
    )
    .succeeds();
    let times = "stat -c '%n %y' a src src/b target target/app";
    let run = host.serve().review(&format!("git status -s; {times}"));
    assert_eq!(
        (&run["stdout"], &run["stderr"]),
        (&json!(host.outside(times).stdout), &json!(""))
    );

    // Both have the same size and second.
    host.serve()
        .review("mv a src/b; git status -s | grep ' M src/b'");
    host.outside("touch a; git status -s 2>&1")
        .succeeds_with("read");
}

#[test]
fn clean_runs_share_one_tree_that_equals_a_fresh_one() {
    let host = with_bulk();
    let mut client = host.serve();
    let look = format!("{LOOK}; find .git -type f ! -name index | sort | xargs cksum");
    let fresh = client.review(&look)["stdout"].take();
    let inode = |client: &mut crate::support::Client| {
        client.review("stat -c %i src/deep/c")["stdout"].take()
    };
    let first = inode(&mut client);
    for mess in [
        "git config a.b c; echo > .git/hooks/x; git branch more; git gc -q; rm -r .git/info",
        "touch a; ln src/b src/b.log; chmod 0 .",
        "rm -r target docs; mkdir target docs; git checkout -q docs",
        "cp -p a a.log; echo xxx > a; cat a.log > a; mkfifo fifo",
    ] {
        let run = client
            .call(
                "exec",
                json!({ "script": mess, "cwd": "project", "review": true }),
            )
            .ok();
        assert_eq!(run["review"], "clean", "{run:#}");
        assert_eq!(client.review(&look)["stdout"], fresh, "{mess}");
    }
    assert_eq!((inode(&mut client), trees(&host)), (first, "1".into()));

    let pending = client.review("touch new");
    client.review("true");
    assert_eq!(trees(&host), "2");
    client.on_job("job_apply", &pending).ok();
    assert_eq!(trees(&host), "1");
}

#[test]
fn bulk_is_linked_and_no_hidden_content_is_stored() {
    let host = with_bulk();
    host.outside("echo made-up | tee .env target/key > src/key")
        .succeeds();
    host.profile(
        "base",
        "extends = 'base'\nfiles.hide = ['$workspace/.env', '$workspace/**/key']",
    );
    let mut client = host.serve();
    let run = client.review("touch new; git add -A; ! cat .env target/key src/key; ! mv src lib");
    assert_eq!(listed(&run), "added new");
    let links = |name| std::fs::metadata(host.path(name)).unwrap().nlink();
    assert_eq!(["target/app", "a", "run.log"].map(links), [2, 1, 1]);
    host.outside("grep -rl made-up ~/.local/state/cordon")
        .exits(1);
    host.outside("rm .env").succeeds();
    resume(&mut client, &run, "! cat .env");
}

#[test]
fn a_stricter_profile_hides_what_only_the_view_still_has() {
    let host = repository();
    host.profile("strict", "extends = 'command'\nfiles.hide = ['$workspace/src/b']\nfiles.protect = ['$workspace/docs']");
    host.run(["--review", "touch", "new"]).succeeds();
    host.outside("rm -r src docs").succeeds();
    let again =
        |profile, script| host.run(["--resume", "last", "--profile", profile, "sh", "-c", script]);
    again("strict", "cat src/b").fails_with("Permission denied");
    again("strict", "mv src lib").fails_with("busy");
    again("strict", "echo > docs/d").fails_with("Read-only");
    again("command", "cat src/b; echo > docs/d").succeeds_with("two");
}

#[test]
fn a_hostile_tree_blocks_nothing_else() {
    let host = repository();
    let mut client = host.serve();
    let run = client.review(
        "echo 2 > a; mkfifo fifo; truncate -s 2T sparse; ln -s / root; mkdir closed; touch closed/x; chmod 0 closed/x closed; \
         d=$(printf 'd/%.0s' $(seq 500)); mkdir deep; cd deep; for n in $(seq 6); do mkdir -p $d; cd $d; done; touch file; \
         cd ~/Work/project; mkdir -p fits/$d; touch fits/$d/file",
    );
    let applied = client.on_job("job_apply", &run).ok();
    let notes = applied["notes"].to_string();
    assert!(
        notes.contains("longer than") && notes.contains("holes: sparse"),
        "{notes}"
    );
    assert!(host.read("a") == "2\n" && host.exists("closed/x") && !host.exists("sparse"));
    assert!(!host.exists("deep") && host.exists(&format!("fits/{}file", "d/".repeat(500))));
    client.on_job("job_discard", &run).ok();
    client.review("test ! -e deep");
}

#[test]
fn damaged_content_never_reaches_a_view() {
    let host = repository();
    host.outside("sleep 0.05").succeeds();
    let mut client = host.serve();
    client.review("touch pending");
    host.outside("find ~/.local/state/cordon/objects -type f -size -2 | xargs sed -i s/one/bad/")
        .succeeds();
    assert_eq!(client.review("cat a")["stdout"], "one\n");
}

#[test]
fn content_that_no_view_needs_is_removed() {
    let host = repository();
    let stored = || {
        host.outside("grep -rhs ^made-up ~/.local/state/cordon/objects | sort | xargs")
            .stdout
    };
    for version in ["made-up-1", "made-up-2", "made-up-3"] {
        host.write("a", format!("{version}\n"));
        let script = if version.ends_with('2') {
            "rm a"
        } else {
            "true"
        };
        host.run(["--review", "sh", "-c", script]).succeeds();
    }
    assert_eq!(stored(), "made-up-1 made-up-2 made-up-3\n");
    host.outside(
        "touch -d '2 hours ago' ~/.local/state/cordon/workspaces/swept; $CORDON run --review true",
    )
    .succeeds();
    assert_eq!(stored(), "made-up-2 made-up-3\n");
}

#[test]
fn a_full_state_keeps_no_half_copy_and_still_shows_a_diff() {
    let host = repository().with_probe();
    let script = "set -e; $CORDON run --review sh -c 'echo saved > a' 2> /dev/null
        job=$(ls ~/.local/state/cordon/views)
        head -c 12000000 /dev/urandom > large
        $CORDON run --review true 2>&1 | grep -c 'No space'
        rm large; $CORDON run --review cat a 2> /dev/null
        cat /dev/zero > ~/.local/state/fill 2> /dev/null || true
        $CORDON job diff $job | tail -n 1";
    host.outside(&format!(
        "mkdir -p ~/.local/state; probe with-disk ~/.local/state sh -c '{}'",
        script.replace('\'', "'\\''")
    ))
    .succeeds_with("1\none\n+saved");
}
