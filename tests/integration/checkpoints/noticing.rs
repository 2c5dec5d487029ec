//! Every change by a run is noticed, however it is made.

use super::*;

#[test]
fn also_one_that_keeps_the_size_and_time_or_goes_through_another_name() {
    let host = lived_in();
    host.outside(&format!("{BULK}; ln untracked node_modules/lib/deep/known"))
        .succeeds();
    let before = state(&host);
    let mut client = host.serve();
    for (script, path) in [
        (
            "cp -p docs/d /tmp/d; echo DOC > docs/d; touch -r /tmp/d docs/d",
            "docs/d",
        ),
        ("ln docs/d other; echo x >> other; rm other", "docs/d"),
        (
            "ln docs/d other; echo x >> other; mv other node_modules/lib; rm node_modules/lib/other",
            "docs/d",
        ),
        (
            "mkdir new; ln docs/d new/other; echo x >> new/other; rm new/other",
            "docs/d",
        ),
        (
            "ln docs/d node_modules/other; echo x >> node_modules/other; rm node_modules/other",
            "docs/d",
        ),
        ("ln docs/d other; echo x >> other", "docs/d"),
        (
            "cd node_modules/lib/deep; ln ../../../docs/d other; echo x >> other; rm other",
            "docs/d",
        ),
        (
            "mv src/deep moved; echo x > moved/b; mv moved src/deep",
            "src/deep/b",
        ),
        (
            "i=0; while [ $i -lt 20000 ]; do : > run.sh; : > .env; i=$((i+1)); done; echo x > docs/d",
            "docs/d",
        ),
    ] {
        change(&mut client, "true");
        let run = change(&mut client, script);
        assert!(
            listed(&run).contains(&format!("modified {path}")),
            "{script}: {run:#}"
        );
        undo(&mut client, &run);
        assert_eq!(state(&host), before, "{script}");
    }
    assert_eq!(
        listed(&change(
            &mut client,
            "echo x >> node_modules/lib/deep/known"
        )),
        ["modified untracked"]
    );
}

#[test]
fn an_undo_keeps_the_users_write_that_had_no_event() {
    let host = lived_in();
    let mut client = host.serve();
    let run = change(&mut client, "sed -i 2s/.*/run/ src/a");
    host.outside("ln src/a ~/outside; echo unseen >> ~/outside")
        .succeeds();
    let undone = undo(&mut client, &run);
    host.outside("sed -n '2p;$p' src/a")
        .succeeds_with("2\nunseen");
    host.cli([
        "checkpoint",
        "restore",
        undone["checkpoint"].as_str().unwrap(),
    ])
    .succeeds();
    host.outside("sed -n '2p;$p' src/a")
        .succeeds_with("run\nunseen");
}

#[test]
fn the_users_changes_between_calls_are_not_the_next_jobs() {
    let host = lived_in();
    let mut client = host.serve();
    for edit in [
        "echo mine >> docs/d",
        "git commit -qam mine; git checkout -q topic",
        "mv src lib; mkdir src; echo new > src/a",
        "cd ..; mv project old; cp -a old project; echo mine > project/src/a",
    ] {
        change(&mut client, "true");
        host.outside(edit).succeeds();
        let before = state(&host);
        let run = change(&mut client, "echo run >> src/a");
        assert_eq!(listed(&run), ["modified src/a"], "{edit}");
        undo(&mut client, &run);
        assert_eq!(state(&host), before, "{edit}");
    }
}

#[test]
fn a_run_that_changes_what_git_ignores_hides_nothing_and_loses_no_bulk() {
    let host = lived_in();
    host.outside(&format!(
        "{BULK}; cp -r node_modules/lib plain; echo plain > plain/deep/1"
    ))
    .succeeds();
    let before = state(&host);
    let mut client = host.serve();
    for script in [
        "echo plain > .gitignore; echo x > plain/deep/1",
        "rm .gitignore",
        "rm -rf .git/* || true",
    ] {
        let run = change(&mut client, script);
        undo(&mut client, &run);
        assert_eq!(state(&host), before, "{script}");
    }
    assert!(is_stored(&host, "uncommitted") && !is_stored(&host, "of-the-bulk"));
}

#[test]
fn an_ignored_folder_that_grows_into_bulk_gets_its_old_files_back() {
    let host = lived_in();
    let mut client = host.serve();
    let run = change(
        &mut client,
        "echo lost > data/rows; mkdir data/dump; cd data/dump; seq 1 1100 | xargs touch; echo of-the-bulk > 1",
    );
    assert_noted(&undo(&mut client, &run), "data/dump");
    host.outside("cat data/rows data/dump/1")
        .succeeds_with("row\nof-the-bulk");
    assert!(!is_stored(&host, "of-the-bulk"));
}

#[test]
fn removed_bulk_is_named_by_the_result_and_by_the_undo() {
    let host = lived_in();
    let mut client = host.serve();
    for script in ["rm -r node_modules", "rm -r node_modules/*"] {
        host.outside(BULK).succeeds();
        let run = change(&mut client, script);
        assert_noted(&run, "to bring back: node_modules");
        assert_noted(&undo(&mut client, &run), "to bring back: node_modules");
    }
}

#[test]
fn what_a_run_has_moved_out_of_bulk_stays() {
    let host = lived_in();
    let mut client = host.serve();
    for (script, kept, file) in [
        ("mv node_modules/lib/deep/1 one", "one", "one"),
        (
            "mv node_modules nm; touch nm/lib/deep/1",
            "nm",
            "nm/lib/deep/1",
        ),
    ] {
        host.outside(&format!("{BULK}; sleep 0.05")).succeeds();
        let others = "mv docs/d d; mv run.sh renamed; cp -p src/a copy; mv link moved";
        let run = change(&mut client, &format!("{script}; {others}"));
        let undone = undo(&mut client, &run);
        assert_noted(&undone, &format!("no checkpoint holds: {kept}\""));
        assert_eq!(host.read(file), "of-the-bulk\n");
        host.outside(
            "ls docs/d run.sh link > /dev/null && ! ls d renamed copy moved 2> /dev/null | grep .",
        )
        .succeeds();
    }
}
