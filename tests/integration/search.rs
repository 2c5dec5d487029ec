//! `file_search`.

use serde_json::{Value, json};

use crate::support::{Client, Host};

/// Each match as grep would print it.
pub fn search(client: &mut Client, arguments: Value) -> Vec<String> {
    let show = |found: &Value| match found["text"].as_str() {
        Some(text) => format!(
            "{}:{}:{text}",
            found["path"].as_str().unwrap(),
            found["line"]
        ),
        None => found["path"].as_str().unwrap().to_owned(),
    };
    let result = client.call("file_search", arguments).ok();
    let lines = result["matches"].as_array().unwrap().iter().map(show);
    lines.map(|line| line.replace("project/", "")).collect()
}

#[test]
fn text_and_files_are_found_at_the_observe_level() {
    let host = Host::new();
    host.write(".gitignore", "\u{feff}built/\r\n*.log\r\n");
    host.write("src/a.rs", "one\r\nNeedle\r\nthree\r\n");
    host.write(".github/b.yml", b"caf\xe9 needle\n");
    host.write("wide.txt", b"\xff\xfen\0e\0e\0d\0l\0e\0");
    for (name, content) in [
        ("built/c.rs", "needle"),
        ("d.log", "needle"),
        (".git/e", "needle"),
        ("f.bin", "needle\n\0"),
    ] {
        host.write(name, content);
    }
    std::os::unix::fs::symlink(host.write("/outside", "needle"), host.path("link")).unwrap();
    let client = &mut Client::start(
        &mut host.cordon(["serve", "--root", &host.root, "--access", "observe"]),
    );

    assert_eq!(
        search(client, json!({ "pattern": "needle$", "ignore_case": true })),
        [
            ".github/b.yml:1:caf\u{fffd} needle",
            "src/a.rs:2:Needle",
            "wide.txt:1:needle"
        ]
    );
    assert_eq!(
        search(client, json!({ "pattern": "^N", "context": 1 })),
        ["src/a.rs:1:one", "src/a.rs:2:Needle", "src/a.rs:3:three"]
    );
    for glob in [
        "*.rs",
        "**/*.{rs,c}",
        "src/*",
        "./src/a.rs",
        "src",
        "src/",
        &host.path("src/*.rs"),
    ] {
        assert_eq!(
            search(client, json!({ "glob": glob, "path": "project" })),
            ["src/a.rs"],
            "{glob}"
        );
    }
    assert_eq!(
        search(client, json!({ "pattern": "e", "path": "project/d.log" })),
        ["d.log:1:needle"]
    );
    assert_eq!(search(client, json!({ "pattern": "caf.*needle" })).len(), 1);
    assert_eq!(search(client, json!({ "glob": "#*#" })).len(), 0);
    client
        .call("file_search", json!({ "pattern": "a(" }))
        .refused("invalid_argument", "`pattern`");
    client
        .call("file_search", json!({ "glob": "a[" }))
        .refused("invalid_argument", "`glob`");
    client
        .call("file_search", json!({ "path": "absent" }))
        .refused("not_found", "absent");
    client
        .call("file_search", json!({ "path": "project/link" }))
        .refused("access_denied", "");
}

#[test]
fn pages_follow_each_other_and_long_lines_are_cut_around_the_match() {
    let host = Host::new();
    host.outside("for n in $(seq 100 249); do seq 3 > $n; done")
        .succeeds();
    host.write("long", format!("{0}needle{0}", "é".repeat(100_000)));
    let client = &mut host.serve();
    let mut all = Vec::new();
    for is_last in [false, false, true] {
        let arguments = json!({ "pattern": r"^\d", "offset": all.len() });
        assert_eq!(
            client.call("file_search", arguments.clone()).ok()["truncated"],
            !is_last
        );
        all.extend(search(client, arguments));
    }
    let wanted =
        (100..250).flat_map(|name| (1..=3).map(move |line| format!("{name}:{line}:{line}")));
    assert_eq!(all, Vec::from_iter(wanted));
    let long = &search(client, json!({ "pattern": "needle" }))[0];
    assert!(
        long.contains("éneedleé") && long.len() < 400 && !long.contains('\u{fffd}'),
        "{long}"
    );
}

#[test]
fn neither_a_hidden_file_nor_a_secret_can_be_guessed_at() {
    let host = Host::new();
    host.write("app/.env", "hidden");
    host.write("private/note", "hidden");
    host.write("settings", "key=made-up-secret\n");
    host.write("made-up-secret.txt", "");
    let guesses = [
        json!({ "pattern": "hidden" }),
        json!({ "glob": ".env" }),
        json!({ "glob": "note" }),
        json!({ "pattern": "key=m" }),
        json!({ "glob": "made-u*" }),
    ];
    let mut open = host.serve();
    host.config(&format!(
        "secrets.KEY.file = '{}'",
        host.write("/secret", "made-up-secret")
    ));
    host.profile(
        "base",
        "extends = 'base'\nfiles.hide = ['$workspace/**/.env', '$workspace/private']",
    );
    let mut closed = host.serve();
    for guess in guesses {
        assert_ne!(search(&mut open, guess.clone()).len(), 0, "{guess}");
        assert_eq!(search(&mut closed, guess), [""; 0]);
    }
    assert_eq!(
        search(&mut closed, json!({ "pattern": r"=\[RED" })),
        ["settings:1:key=[REDACTED]"]
    );
}

#[test]
fn it_obeys_the_settings_of_file_read() {
    let host = Host::new();
    host.write("note", "text");
    host.profile(
        "narrow",
        "extends = 'files'\nfiles.hide = ['$workspace/note']",
    );
    let arguments = json!({ "pattern": "text" });
    assert_eq!(search(&mut host.serve(), arguments.clone()).len(), 1);
    host.config("tools.file_read.profile = 'narrow'");
    assert_eq!(search(&mut host.serve(), arguments.clone()).len(), 0);
    for (setting, code) in [
        ("enabled = false", "not_allowed"),
        ("confirm = true", "declined"),
        ("per_second = 0.001", "rate_limited"),
    ] {
        host.config(&format!("tools.file_read.{setting}"));
        let mut client = host.serve();
        client.call("file_read", json!({ "path": "project/note" }));
        client
            .call("file_search", arguments.clone())
            .refused(code, "");
    }
}
