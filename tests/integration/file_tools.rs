//! The file tools.

use std::fs::{self, File};

use serde_json::json;

use crate::support::{Client, Host};

#[test]
fn a_file_is_read_in_pages_of_lines() {
    let host = Host::new();
    host.write("file", "zero\r\none\ntwo");
    let mut client = host.serve();
    let mut read = |offset: u64, limit: u64| {
        client
            .call(
                "file_read",
                json!({ "path": "project/file", "offset": offset, "limit": limit }),
            )
            .ok()
    };
    assert_eq!(
        read(0, 2),
        json!({ "content": "zero\r\none\n", "total_lines": 3, "offset": 0, "returned_lines": 2, "truncated": true })
    );
    assert_eq!(
        read(2, 2),
        json!({ "content": "two", "total_lines": 3, "offset": 2, "returned_lines": 1, "truncated": false })
    );
    assert_eq!(read(9, 2)["returned_lines"], 0);
}

#[test]
fn a_page_ends_at_a_line_or_else_at_a_character() {
    let host = Host::new();
    host.write("lines", format!("{}\n", "x".repeat(999)).repeat(300));
    host.write("line", format!("x{}\nnext", "é".repeat(200_000)));
    let mut client = host.serve();
    assert_eq!(
        client
            .call("file_read", json!({ "path": "project/lines" }))
            .ok()["returned_lines"],
        262
    );
    let page = client
        .call("file_read", json!({ "path": "project/line" }))
        .ok();
    assert_eq!(
        (
            page["content"].as_str().unwrap().len(),
            page.get("encoding")
        ),
        ((256 << 10) - 1, None)
    );
    assert_eq!(page["line_cut"], true);
    assert_eq!(
        client
            .call("file_read", json!({ "path": "project/line", "offset": 1 }))
            .ok()["content"],
        "next"
    );
}

#[test]
fn binary_content_makes_the_round_trip_and_an_image_comes_as_one() {
    let host = Host::new();
    let mut client = host.serve();
    assert_eq!(
        client
            .call(
                "file_write",
                json!({ "path": "bin", "content": "AP8K\n/g==", "encoding": "base64" })
            )
            .ok()["bytes"],
        4
    );
    let page = client.call("file_read", json!({ "path": "bin" })).ok();
    assert_eq!(
        [&page["content"], &page["encoding"]],
        ["AP8K/g==", "base64"]
    );

    host.write("image", b"\x89PNG\r\n\x1a\n");
    let reply = client.call("file_read", json!({ "path": "project/image" }));
    assert_eq!(
        reply.0["content"][1],
        json!({ "type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png" })
    );
}

#[test]
fn a_fifo_a_folder_and_ten_gigabytes_are_no_trouble() {
    let host = Host::new();
    host.outside("mkfifo fifo && ln -s loop loop").succeeds();
    File::create(host.path("huge"))
        .unwrap()
        .set_len(10 << 30)
        .unwrap();
    let mut client = host.serve();
    client
        .call("file_read", json!({ "path": "project/fifo" }))
        .refused("invalid_argument", "not a regular file");
    client
        .call(
            "file_write",
            json!({ "path": "project/fifo", "content": "" }),
        )
        .refused("invalid_argument", "not a regular file");
    client
        .call("file_read", json!({ "path": "project" }))
        .refused("invalid_argument", "file_list");
    client
        .call("file_write", json!({ "path": "new/", "content": "" }))
        .refused("invalid_argument", "names a folder");
    client
        .call("file_read", json!({ "path": "absent" }))
        .refused("not_found", "absent");
    client
        .call("file_read", json!({ "path": "a\0b" }))
        .refused("invalid_argument", "NUL");
    client
        .call("file_read", json!({ "path": "project/loop" }))
        .refused("unavailable", "symbolic links");
    client
        .call(
            "file_edit",
            json!({ "path": "project/huge", "old": "a", "new": "b" }),
        )
        .refused("too_large", "64M");
    let page = client
        .call("file_read", json!({ "path": "project/huge" }))
        .ok();
    assert!(
        page["truncated"] == true
            && page.to_string().len() < 300_000
            && page.get("total_lines").is_none()
    );
}

#[test]
fn a_link_is_followed_within_the_roots_and_never_out_of_them() {
    let host = Host::new();
    let secret = host.write("/outside/secret", "secret");
    host.write("real", "old");
    host.outside(&format!(
        "ln -s real in && ln -s {secret} out && ln -s {secret}-new dangling"
    ))
    .succeeds();
    let mut client = host.serve();

    assert_eq!(
        client
            .call(
                "file_write",
                json!({ "path": "project/in", "content": "new" })
            )
            .ok()["path"],
        host.path("real")
    );
    assert_eq!(
        client
            .call("file_read", json!({ "path": "project/in" }))
            .ok()["content"],
        "new"
    );
    assert_eq!(
        client
            .call("file_stat", json!({ "path": "project/out" }))
            .ok()["type"],
        "symlink"
    );
    for path in [
        "project/out",
        "project/dangling",
        "../.gitconfig",
        &secret,
        "/etc/passwd",
        "/tmp/cordon-test-absent",
        "~/new",
    ] {
        client
            .call("file_read", json!({ "path": path }))
            .refused("access_denied", "outside the roots");
    }
    for path in [
        "project/out",
        "project/dangling",
        "../.gitconfig",
        &secret,
        "~/new",
    ] {
        client
            .call("file_write", json!({ "path": path, "content": "x" }))
            .refused("access_denied", "outside the roots");
    }
    assert!(host.read("/outside/secret") == "secret" && !host.exists("/outside/secret-new"));
}

#[test]
fn a_write_makes_parents_keeps_permissions_and_can_append() {
    let host = Host::new();
    let mut client = host.serve();
    let mut write = |content: &str, mode: &str| {
        client.call(
            "file_write",
            json!({ "path": "project/a/b/file", "content": content, "mode": mode }),
        )
    };
    write("one", "append").ok();
    host.outside("chmod 750 a/b/file").succeeds();
    write("é", "overwrite").ok();
    write("!", "append").ok();
    host.outside("stat -c %a a/b/file; ls -A a/b; cat a/b/file")
        .succeeds_with("750\nfile\né!");

    host.outside("chmod 440 a/b/file").succeeds();
    write("lost", "overwrite").refused("access_denied", "Permission denied");
    client
        .call(
            "file_write",
            json!({ "path": "project/.git/hooks/x", "content": "" }),
        )
        .refused("not_allowed", "under .git");
    client
        .call(
            "file_write",
            json!({ "path": "new/.git/config", "content": "" }),
        )
        .refused("not_allowed", "under .git");
}

#[test]
fn an_edit_changes_exactly_what_it_is_asked_to_or_nothing() {
    let host = Host::new();
    host.write("file", "a\r\nb\r\nb\r\n");
    let mut client = host.serve();
    let mut edit = |old: &str, new: &str, all: bool| {
        client.call(
            "file_edit",
            json!({ "path": "project/file", "old": old, "new": new, "all": all }),
        )
    };
    edit("c", "x", false).refused("not_found", "does not occur");
    edit("b", "x", false).refused("invalid_argument", "2 times");
    edit("", "x", true).refused("invalid_argument", "empty");
    assert_eq!(host.read("file"), "a\r\nb\r\nb\r\n");
    assert_eq!(edit("a\nb", "c\nb", false).ok()["replacements"], 1);
    assert_eq!(edit("b", "x", true).ok()["replacements"], 2);
    assert_eq!(host.read("file"), "c\r\nx\r\nx\r\n");
}

#[test]
fn parallel_edits_of_one_file_all_land() {
    let host = Host::new();
    host.write(
        "file",
        (0..20)
            .map(|number| format!("<{number}>"))
            .collect::<String>(),
    );
    let mut client = host.serve();
    let edits: Vec<_> = (0..20)
        .map(|number| {
            client.begin(
                "file_edit",
                json!({ "path": "project/file", "old": format!("<{number}>"), "new": "." }),
            )
        })
        .collect();
    for id in edits {
        client.finish(id).ok();
    }
    assert_eq!(host.read("file"), ".".repeat(20));
}

#[test]
fn a_listing_comes_in_pages() {
    let host = Host::new();
    fs::create_dir_all(host.path("many/zz")).unwrap();
    (0..2000).for_each(|number| fs::write(host.path(&format!("many/{number:04}")), "12").unwrap());
    let mut client = host.serve();
    let first = client
        .call("file_list", json!({ "path": "project/many" }))
        .ok();
    assert_eq!(
        (
            &first["count"],
            &first["truncated"],
            &first["entries"][7]["name"]
        ),
        (&json!(2000), &json!(true), &json!("0007"))
    );
    assert_eq!(
        first["entries"][0],
        client
            .call("file_stat", json!({ "path": "project/many/0000" }))
            .ok()
    );
    assert_eq!(
        (&first["entries"][0]["size"], &first["entries"][0]["type"]),
        (&json!(2), &json!("file"))
    );
    let second = client
        .call(
            "file_list",
            json!({ "path": "project/many", "offset": 2000 }),
        )
        .ok();
    assert_eq!(
        (&second["truncated"], &second["entries"][0]["type"]),
        (&json!(false), &json!("dir"))
    );
    assert_eq!(
        client.call("file_list", json!({})).ok()["entries"][0]["name"],
        "project"
    );
}

#[test]
fn with_home_as_the_root_only_its_dot_entries_are_out_of_reach() {
    let host = Host::new();
    host.write("~/.bashrc", "kept");
    host.write("~/old", "old");
    host.outside("ln -s .bashrc ~/link").succeeds();
    let mut client = Client::start(&mut host.cordon(["serve", "--root", "~"]));
    for path in ["new", "old", "folder/new", "Work/.hidden"] {
        client
            .call("file_write", json!({ "path": path, "content": "new" }))
            .ok();
        assert_eq!(host.read(&format!("~/{path}")), "new");
    }
    for path in [".bashrc", ".profile", ".config/new", "link"] {
        client
            .call("file_write", json!({ "path": path, "content": "x" }))
            .refused("access_denied", "dot file");
        client
            .call("file_read", json!({ "path": path }))
            .refused("access_denied", "dot file");
    }
    let listing = client.call("file_list", json!({})).ok();
    let names: Vec<_> = listing["entries"]
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| &entry["name"])
        .collect();
    assert_eq!(names, ["Work", "folder", "link", "new", "old"]);
}

#[test]
fn what_base_hides_or_protects_holds_for_the_file_tools() {
    let host = Host::new();
    host.write(".env", "made up");
    host.write("deploy/run", "kept");
    host.profile(
        "base",
        "extends = 'base'\n[files]\nhide = ['$workspace/**/.env']\nprotect = ['$workspace/deploy']",
    );
    let mut client = host.serve();
    client
        .call("file_read", json!({ "path": "project/deploy/run" }))
        .ok();
    client
        .call("file_read", json!({ "path": "project/.env" }))
        .refused("access_denied", "hidden");
    client
        .call(
            "file_write",
            json!({ "path": "project/deploy/run", "content": "" }),
        )
        .refused("access_denied", "read-only");
}
