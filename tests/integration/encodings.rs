//! Files that are not UTF-8: no write damages them, and each can be read to its end.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::support::{Client, Host};

fn utf_16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}")
        .encode_utf16()
        .flat_map(order)
        .collect()
}

#[test]
fn a_write_that_would_damage_unseen_bytes_is_refused() {
    let host = Host::new();
    let latin = host.write("latin", b"un caf\xe9\n");
    let wide = host.write("wide", utf_16("un", u16::to_le_bytes));
    let clean = host.write("clean", "un caf\u{fffd}\n");
    let before = host.snapshot("", false);
    let mut client = host.serve();
    let seen = client
        .call("file_read", json!({ "path": latin, "text": true }))
        .ok()["content"]
        .take();
    let calls = |path: &str| {
        [
            (
                "file_edit",
                json!({ "path": path, "old": "un", "new": "thé" }),
            ),
            ("file_write", json!({ "path": path, "content": seen })),
            (
                "file_write",
                json!({ "path": path, "content": "thé", "mode": "append" }),
            ),
        ]
    };
    for (tool, arguments) in calls(&latin) {
        client
            .call(tool, arguments)
            .refused("conflict", "is not UTF-8");
    }
    let append = |path: &str| json!({ "path": path, "content": "tea", "mode": "append" });
    client
        .call("file_write", append(&wide))
        .refused("conflict", "another encoding");
    assert_eq!(host.snapshot("", false), before);

    for (tool, arguments) in calls(&clean) {
        client.call(tool, arguments).ok();
    }
    client.call("file_write", append(&latin)).ok();
    let exact = json!({ "path": latin, "content": "6Q==", "encoding": "base64", "mode": "append" });
    client.call("file_write", exact).ok();
    assert_eq!(fs::read(&latin).unwrap(), b"un caf\xe9\ntea\xe9");
    client
        .call("file_write", json!({ "path": latin, "content": "thé" }))
        .ok();
}

#[test]
fn pages_of_text_reach_the_end_and_count_the_files_own_bytes() {
    let host = Host::new();
    let mut client = host.serve();
    let text = "a\u{a00}\u{10a}é😀\n日本";
    let files: [(Vec<u8>, _); 6] = [
        (b"un caf\xe9".into(), "un caf\u{fffd}"),
        (
            b"\xff\xf0\x9f\x98a\n\xe2\x82".into(),
            "\u{fffd}\u{fffd}a\n\u{fffd}",
        ),
        (format!("\u{feff}{text}").into(), text),
        (utf_16(text, u16::to_le_bytes), text),
        (utf_16(text, u16::to_be_bytes), text),
        (b"\xff\xfea\0\0\xd8b\0c".into(), "a\u{fffd}b\u{fffd}"),
    ];
    for ((bytes, text), room) in files
        .iter()
        .flat_map(|file| [(file, 4), (file, 7), (file, 99)])
    {
        let path = host.write("file", bytes);
        let mut read = String::new();
        let mut offset = json!(0);
        for _ in 0..bytes.len() {
            let arguments =
                json!({ "path": path, "text": true, "byte_offset": offset, "max_bytes": room });
            let mut page = client.call("file_read", arguments).ok();
            assert_eq!(page["size"], bytes.len());
            read += page["content"].as_str().unwrap();
            offset = page["next_byte_offset"].take();
            if page["truncated"] == false {
                break;
            }
        }
        assert_eq!((&*read, offset), (*text, json!(null)));
        let lines = client
            .call("file_read", json!({ "path": path, "text": true }))
            .ok();
        assert_eq!(lines["total_lines"], text.lines().count());
    }
}

#[test]
fn a_page_far_into_a_file_needs_nothing_before_it() {
    let host = Host::new();
    let path = host.write("sparse", b"\xff\xfe");
    let mut file = fs::File::options().append(true).open(&path).unwrap();
    // Decoding this much would take hours.
    let far = 1_u64 << 40;
    file.set_len(far).unwrap();
    std::io::Write::write_all(&mut file, b"o\0k\0").unwrap();
    let arguments = json!({ "path": path, "text": true, "byte_offset": far });
    assert_eq!(
        host.serve().call("file_read", arguments).ok()["content"],
        "ok"
    );
}

#[test]
fn a_secret_in_utf_16_comes_back_by_no_way_and_cannot_be_overwritten() {
    let host = Host::new();
    let secret = host.write("/secret", "made-up-secret");
    host.config(&format!("secrets.KEY.file = '{secret}'"));
    let mut client = Client::start(&mut host.cordon(["serve", "--root", &host.root]));
    let text = format!("a=made-up-secret\r\nb=ghp_{}\r\n", "A1".repeat(18));
    let redacted = "a=[REDACTED]\r\nb=[REDACTED]\r\n";
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let path = host.write("wide", utf_16(&text, order));
        let read = client.call("file_read", json!({ "path": path })).ok();
        assert_eq!(
            read["content"],
            BASE64_STANDARD.encode(utf_16(redacted, order))
        );
        let log = client.call("tail_log", json!({ "path": path })).ok();
        for shown in [&client.exec("cat wide")["stdout"], &log["content"]] {
            let shown = shown.as_str().unwrap().replace(['\0', '\u{fffd}'], "");
            assert_eq!(shown, redacted);
        }
        let back = json!({ "path": path, "content": read["content"], "encoding": "base64" });
        client
            .call("file_write", back)
            .refused("conflict", "holds a secret");
    }
}
