//! Arguments as models really send them.

use serde_json::json;

use crate::support::{Client, Host};

#[test]
fn a_value_with_one_reading_is_taken_and_recorded_as_used() {
    let host = Host::new();
    let mut client = host.serve();
    let sent = json!({
        "argv": r#"["printenv", "N"]"#, "script": "", "env": r#"{"N": 1}"#, "timeout": " 10", "review": "False",
        "resume": "", "cwd": ["project"], "wait": "null", "service": 0, "tty": "",
    });
    assert_eq!(client.call("exec", sent).ok()["stdout"], "1\n");
    let used = json!({ "argv": ["printenv", "N"], "env": { "N": "1" }, "timeout": 10, "review": false, "cwd": "project", "service": false });
    assert_eq!(host.cli(["audit", "--json"]).json()["arguments"], used);

    assert_eq!(
        client
            .call("exec", json!({ "argv": "true", "env": [] }))
            .ok()["exit_code"],
        0
    );
    assert_eq!(
        client
            .call("exec", json!({ "argv": ["echo", 1, true] }))
            .ok()["stdout"],
        "1 true\n"
    );
    for content in ["true", "", "[1]\n", "null"] {
        let write = json!({ "path": "project/a", "content": content, "mode": "APPEND", "encoding": "", "permissions": 640 });
        client.call("file_write", write).ok();
    }
    host.outside("stat -c %a a").succeeds_with("640");
    let read = json!({ "path": "project/a", "offset": "0", "limit": 1.0, "text": "yes" });
    assert_eq!(client.call("file_read", read).ok()["content"], "true[1]\n");
}

#[test]
fn what_is_ambiguous_or_narrows_is_refused_by_name() {
    let host = Host::new();
    let mut client = host.serve();
    let id = client.review("touch made")["job_id"].clone();
    for (tool, arguments, name) in [
        ("exec", json!({ "argv": "ls -l" }), "argv"),
        ("exec", json!({ "argv": ["echo", 1.10] }), "argv[1]"),
        (
            "exec",
            json!({ "argv": ["true"], "review": "maybe" }),
            "review",
        ),
        ("exec", json!({ "argv": ["true"], "reveiw": "" }), "reveiw"),
        ("exec", json!({ "argv": ["true"], "host": "" }), "host"),
        ("file_read", json!({ "path": "a", "limit": "1.5" }), "limit"),
        (
            "file_write",
            json!({ "path": "a", "content": { "a": 1 } }),
            "content",
        ),
        (
            "file_write",
            json!({ "path": "a", "content": "", "permissions": 420 }),
            "permissions",
        ),
        ("job_apply", json!({ "job_id": id, "paths": "" }), "paths"),
        ("job_apply", json!({ "job_id": id, "paths": "[]" }), "paths"),
        (
            "job_apply",
            json!({ "job_id": id, "paths": "null" }),
            "paths",
        ),
        ("job_apply", json!({ "job_id": id, "paths": [""] }), "paths"),
    ] {
        client
            .call(tool, arguments)
            .refused("invalid_argument", name);
    }
    assert!(!host.exists("made"));
    client
        .call("job_apply", json!({ "job_id": id, "paths": "made" }))
        .ok();
    assert!(host.exists("made"));
}

#[test]
fn a_drop_in_takes_them_too() {
    let host = Host::new();
    let mut client = Client::start(&mut host.cordon(["serve", "--compat", "stoat"]));
    let arguments = json!({ "vm": "local", "argv": r#"["echo", "a"]"#, "timeout_seconds": "5" });
    assert_eq!(
        client.call("exec", arguments).0["structuredContent"]["stdout"],
        "a\n"
    );
}
