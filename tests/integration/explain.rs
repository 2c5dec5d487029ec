//! `cordon explain` says what a real sandbox then does.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use crate::support::{Host, seeded};

const FOLDERS: [&str; 8] = [
    "~/Work/project",
    "~/Work/project/a",
    "~/Work/project/a/b",
    "~/Work/project/.git/hooks",
    "~/Work/other",
    "~/data",
    "~/data/inner",
    "~/.ssh",
];

#[test]
fn each_answer_names_its_rule() {
    let host = Host::new();
    host.write("deploy/key", "");
    host.write("a/.env", "");
    let files = "files = { protect = ['$workspace/deploy'], hide = ['$workspace/**/.env'] }";
    host.profile(
        "command",
        &format!("extends = 'command'\n{files}\nnetwork.allow = ['*.example.com', '*:8443']"),
    );
    for (question, code, rule) in [
        ("write new", 0, r#"write = ["$workspace"]"#),
        ("read /bin/sh", 0, r#"runtime = ["/usr"]"#),
        ("write deploy/key", 1, r#"protect = ["$workspace/deploy"]"#),
        ("read a/.env", 1, r#"hide = ["$workspace/**/.env"]"#),
        ("write .git/config", 1, "git on the host"),
        ("write /usr/new", 1, "no entry of `write`"),
        ("read ~/.config/cordon/config.toml", 1, "never shown"),
        ("write ~/.cache/pip/x", 0, r#"cache = ["~/.cache/pip"]"#),
        ("write ~/new", 0, "is lost"),
        ("connect a.example.com", 0, "*.example.com:443"),
        (
            "connect a.example.com:22",
            1,
            "cordon allow a.example.com:22",
        ),
        ("connect 10.0.0.1:8443", 1, "not public"),
        ("read x --profile nonesuch", 2, ""),
    ] {
        let answer = host.cli(["explain"].into_iter().chain(question.split(' ')));
        assert!(
            answer.exits(code).stdout.contains(rule),
            "{question}: {answer:?}"
        );
    }
}

#[test]
fn for_random_profiles_and_paths_the_answer_is_what_a_sandbox_does() {
    let host = Host::new();
    for folder in FOLDERS {
        host.write(&format!("{folder}/file"), "host\n");
    }
    host.outside(
        "ln -s ~/data out; ln -s a/b in; ln -s ../.ssh ~/data/keys; ln -s data/inner ~/linked",
    )
    .succeeds();
    let linked = [
        "~/Work/project/out",
        "~/Work/project/in",
        "~/data/keys",
        "~/linked",
        "~/Work/project/in/..",
        "~/.ssh/../data",
    ];
    let places: Vec<_> = FOLDERS.into_iter().chain(linked).collect();
    let some = || subsequence([&places[..12], &["~", "~/Work"]].concat(), 0..3);
    let narrowing = || subsequence(places[1..12].to_vec(), 0..3);
    let questions =
        prop::collection::vec((select(places.clone()), select(&["read", "write"][..])), 8);

    let seen = std::cell::Cell::new([0, 0]);
    let outcome = seeded(30).run(
        &(some(), some(), narrowing(), narrowing(), questions),
        |(read, write, protect, hide, questions)| {
            let files = format!("[files]\nread = {read:?}\nwrite = {write:?}\nprotect = {protect:?}\nhide = {hide:?}");
            host.profile("random", &files);
            for (place, verb) in questions {
                let path = host.path(&format!("{place}/file"));
                let before = std::fs::read(&path).unwrap();
                let script = if verb == "read" { "grep -q host \"$0\"" } else { "echo more >> \"$0\"" };
                let succeeded = host.run(["--profile", "random", "sh", "-c", script, &path]).code == Some(0);
                let did = succeeded && (verb == "read" || std::fs::read(&path).unwrap() != before);
                let answer = host.cli(["explain", "--profile", "random", verb, &path]);
                prop_assert_eq!(answer.code, Some(i32::from(!did)), "{} {}: {:?}", verb, path, answer);
                seen.update(|mut counts| {
                    counts[usize::from(did)] += 1;
                    counts
                });
            }
            Ok(())
        },
    );
    outcome.unwrap();
    assert!(seen.get().iter().all(|count| *count > 20), "{seen:?}");
}
