//! `file_search` skips what git ignores, unless the caller names it.

use proptest::collection::vec;
use proptest::sample::select;
use serde_json::json;

use crate::search::search;
use crate::support::{Host, seeded};

const FILES: &str = "a.js b.log A.JS {a,b} 'a ' '#c' '!d' out/a.js out/b.log out/deep/a.js src/a.js \
    src/out/a.js src/deep/b.log lib/a.js lib/out/b.log";
const LINES: [&str; 24] = [
    "out",
    "out/",
    "/out",
    "out/*",
    "!out/a.js",
    "!out/",
    "*.js",
    "!a.js",
    "*.{js,log}",
    "{a,b}",
    "**/deep",
    "out/**",
    "*",
    "!*/",
    "/*",
    "!/src",
    "[[:upper:]]*",
    "a\\ ",
    "b.log  ",
    "b.log\t",
    "\\#c",
    "\\!d",
    "src/*.js\r",
    "[!a].*",
];

#[test]
fn it_lists_what_git_lists() {
    let host = Host::new();
    let make = format!(
        "for file in {FILES}; do mkdir -p \"$(dirname \"$file\")\"; echo > \"$file\"; done"
    );
    host.outside(&format!(
        "{make}; git add out/deep b.log; git init -q lib; echo '*' > ../.gitignore"
    ))
    .succeeds();
    let client = std::cell::RefCell::new(host.serve());
    let lines = || vec(select(&LINES[..]), 0..4);
    let settings = select(
        &[
            "update-index --split-index",
            "update-index --no-split-index",
            "config core.ignoreCase true",
            "config core.ignoreCase false",
        ][..],
    );
    let compare = |(lists, setting): ([Vec<&str>; 4], &str)| {
        let names = [
            ".gitignore",
            "src/.gitignore",
            "lib/.gitignore",
            ".git/info/exclude",
        ];
        for (name, lines) in names.iter().zip(&lists) {
            host.write(name, lines.join("\n"));
        }
        let listed = host.outside(&format!(
            "git {setting}; git rm -q --cached b.log; git add -f b.log
            git ls-files -co --exclude-standard | grep -v /$
            git check-ignore -q lib || git -C lib ls-files -co --exclude-standard | sed s,^,lib/,"
        ));
        let mut listed: Vec<_> = listed.stdout.lines().collect();
        let mut found = search(&mut client.borrow_mut(), json!({ "path": "project" }));
        listed.sort_unstable();
        found.sort_unstable();
        proptest::prop_assert_eq!(found, listed);
        Ok(())
    };
    seeded(150)
        .run(&([(); 4].map(|()| lines()), settings), compare)
        .unwrap();
}

#[test]
fn the_literal_start_of_a_glob_overrides_ignore_rules_but_not_hide() {
    let host = Host::new();
    for name in ["out/a.js", "out/private/b.js", "out/c.map.js"] {
        host.write(name, "text");
    }
    host.profile(
        "base",
        "extends = 'base'\nfiles.hide = ['$workspace/out/private']",
    );
    let client = &mut host.serve();
    for (file, rule) in [
        (".gitignore", "out"),
        (".gitignore", "out/**"),
        (".ignore", "out/"),
        ("out/.gitignore", "*"),
    ] {
        let path = host.write(file, format!("{rule}\n*.map.js"));
        assert_eq!(search(client, json!({ "glob": "*.js" })), [""; 0]);
        for arguments in [
            json!({ "glob": "project/out/**/*.js" }),
            json!({ "path": "project", "glob": "out/*.js" }),
            json!({ "path": "project/out", "glob": "*.js" }),
        ] {
            assert_eq!(search(client, arguments), ["out/a.js"], "{rule}");
        }
        assert_eq!(
            search(client, json!({ "glob": "project/out/private/*" })),
            [""; 0]
        );
        std::fs::remove_file(path).unwrap();
    }
}
