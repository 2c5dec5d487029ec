//! Files as people really save and name them.

use std::fs;

use serde_json::json;

use crate::support::Host;

#[test]
fn latin_1_and_utf_16_are_read_as_text_on_request() {
    let host = Host::new();
    host.config(&format!(
        "secrets.KEY.file = '{}'",
        host.write("/secret", "made-up-secret")
    ));
    let units = "\u{feff}one\r\ncafé made-up-secret\r\n".encode_utf16();
    host.write(
        "little",
        Vec::from_iter(units.clone().flat_map(u16::to_le_bytes)),
    );
    host.write("big", Vec::from_iter(units.flat_map(u16::to_be_bytes)));
    host.write("latin", b"one\r\ncaf\xe9 made-up-secret\r\n");
    let mut client = host.serve();
    for (name, letter) in [("little", 'é'), ("big", 'é'), ("latin", '\u{fffd}')] {
        let path = host.path(name);
        assert!(
            client.call("file_read", json!({ "path": path })).ok()["notes"]
                .to_string()
                .contains("`text: true`")
        );
        let page = client
            .call(
                "file_read",
                json!({ "path": path, "text": true, "offset": 1 }),
            )
            .ok();
        assert_eq!(page["content"], format!("caf{letter} [REDACTED]\r\n"));
        assert_eq!(
            (page.get("encoding"), &page["total_lines"]),
            (None, &json!(2))
        );
    }

    let edit = |name| json!({ "path": host.path(name), "old": "o", "new": "0" });
    client
        .call("file_edit", edit("little"))
        .refused("invalid_argument", "UTF-16");
    client.call("file_edit", edit("latin")).ok();
    assert_eq!(
        fs::read(host.path("latin")).unwrap(),
        b"0ne\r\ncaf\xe9 made-up-secret\r\n"
    );
}

#[test]
fn a_name_is_found_however_its_accents_are_composed() {
    let host = Host::new();
    host.write("cafe\u{301}/r\u{e9}sum\u{e9}", "old");
    let mut client = host.serve();
    let path = "project/caf\u{e9}/re\u{301}sume\u{301}";
    client
        .call("file_write", json!({ "path": path, "content": "new" }))
        .ok();
    assert_eq!(
        client.call("file_read", json!({ "path": path })).ok()["content"],
        "new"
    );
    let listing = json!({ "script": "cat *", "cwd": "project/caf\u{e9}" });
    assert_eq!(client.call("exec", listing).ok()["stdout"], "new");
    let id = client.review("echo viewed > caf*/r*")["job_id"].clone();
    client
        .call("job_apply", json!({ "job_id": id, "paths": ["caf\u{e9}"] }))
        .ok();
    assert_eq!(host.read("cafe\u{301}/r\u{e9}sum\u{e9}"), "viewed\n");

    host.write("A\u{30a}", "");
    host.write("\u{212b}", "");
    client
        .call("file_read", json!({ "path": "project/\u{c5}" }))
        .refused("not_found", "");
}

#[test]
fn every_name_that_is_printed_can_be_given_back() {
    let host = Host::new();
    let script = r#"mkdir ../~ d; cd d; for name in 'a\351' 'a\350' '"q"' ' s ' 'n\nl' 'b\\s' ../../~/t; do
        name=$(printf "$name"); printf %s "$name" | od -An -tx1 > "$name"; done"#;
    host.outside(script).succeeds();
    let mut client = host.serve();
    let listed = client
        .call("file_list", json!({ "path": "project/d" }))
        .ok();
    let listed = listed["entries"]
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| json!(format!("project/d/{}", entry["name"].as_str().unwrap())));
    let found = client.call("file_search", json!({})).ok();
    let found = found["matches"]
        .as_array()
        .unwrap()
        .iter()
        .map(|found| found["path"].clone());
    for (paths, count) in [(Vec::from_iter(listed), 6), (Vec::from_iter(found), 7)] {
        let read =
            |path| client.call("file_read", json!({ "path": path })).ok()["content"].to_string();
        assert_eq!(
            std::collections::BTreeSet::from_iter(paths.iter().map(read)).len(),
            count
        );
    }
}
