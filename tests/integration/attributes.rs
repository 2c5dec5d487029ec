//! A file that is replaced keeps its group, its ACL and its other extended attributes.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use rustix::fs::XattrFlags;
use serde_json::json;

use crate::review::repository;
use crate::support::{Host, is_root};

const ACL: &str = "system.posix_acl_access";
const DEFAULT_ACL: &str = "system.posix_acl_default";
const CAPABILITY: &str = "security.capability";
/// No user or group of the sandbox's.
const OTHER: u32 = 4321;

/// The owner and `OTHER` may do all, and nobody else anything.
fn acl(rights: u16) -> Vec<u8> {
    let entries = [
        (1_u16, rights, !0),
        (2, rights, OTHER),
        (4, 0, !0),
        (16, rights, !0),
        (32, 0, !0),
    ];
    let bytes = |(tag, rights, id): (u16, u16, u32)| {
        [
            &tag.to_le_bytes()[..],
            &rights.to_le_bytes(),
            &id.to_le_bytes(),
        ]
        .concat()
    };
    [vec![2, 0, 0, 0], entries.map(bytes).concat()].concat()
}

fn set(path: &str, name: &str, value: &[u8]) {
    rustix::fs::setxattr(path, name, value, XattrFlags::empty()).unwrap();
}

/// Only root is sure to have a second group.
fn decorate(path: &str) {
    let is_folder = fs::metadata(path).unwrap().is_dir();
    chown(path, None, is_root().then_some(OTHER)).unwrap();
    set(path, "user.origin", b"https://example.com");
    set(path, ACL, &acl(if is_folder { 7 } else { 6 }));
}

fn attributes(path: &str) -> (u32, u32, u32, BTreeMap<String, Vec<u8>>) {
    let mut buffer = [0; 1024];
    let length = rustix::fs::listxattr(path, &mut buffer).unwrap();
    let names = String::from_utf8(buffer[..length].to_vec()).unwrap();
    let value = |name: &str| {
        let length = rustix::fs::getxattr(path, name, &mut buffer).unwrap();
        (name.to_owned(), buffer[..length].to_vec())
    };
    let extended = names.split_terminator('\0').map(value).collect();
    let found = fs::metadata(path).unwrap();
    (found.uid(), found.gid(), found.mode(), extended)
}

#[test]
fn the_file_tools_keep_them_and_add_none() {
    let host = Host::new();
    let decorated = host.write("shared/decorated", "one");
    let plain = host.write("shared/plain", "one");
    decorate(&decorated);
    set(&host.path("shared"), DEFAULT_ACL, &acl(7));
    let mut client = host.serve();
    for path in [decorated, plain] {
        let before = attributes(&path);
        if is_root() {
            let net_raw = [0x0200_0000_u32, 1 << 13, 0, 0, 0].map(u32::to_le_bytes);
            set(&path, CAPABILITY, &net_raw.concat());
        }
        let edit = json!({ "path": path, "old": "one", "new": "two" });
        client.call("file_edit", edit).ok();
        assert_eq!(attributes(&path), before);
        client
            .call("file_write", json!({ "path": path, "content": "three" }))
            .ok();
        assert_eq!(attributes(&path), before);
        assert_eq!(fs::read_to_string(&path).unwrap(), "three");
    }
}

#[test]
fn a_file_whose_attributes_cannot_be_kept_is_left_as_it_is() {
    let host = Host::new().with_probe();
    let path = host.write("shared/file", "one");
    // There, the user that the ACL names does not exist.
    let script = format!("probe with-disk {} $CORDON serve", host.path("../disk"));
    host.outside("mkdir ../disk").succeeds();
    let mut client = crate::support::Client::start(host.command("sh").args(["-c", &script]));
    let edit = |old, new| json!({ "path": path, "old": old, "new": new });
    client.call("file_edit", edit("one", "two")).ok();
    set(&path, ACL, &acl(6));
    let before = host.snapshot("shared", false);
    client
        .call("file_edit", edit("two", "three"))
        .refused("invalid_argument", ACL);
    assert_eq!(host.snapshot("shared", false), before);
}

#[test]
fn an_apply_and_an_undo_keep_them() {
    let host = repository();
    let paths = ["a", "src/b", "docs/d", "docs"].map(|name| host.path(name));
    paths.iter().for_each(|path| decorate(path));
    set(&paths[3], DEFAULT_ACL, &acl(7));
    fs::set_permissions(&paths[3], fs::Permissions::from_mode(0o2770)).unwrap();
    // As root, a folder of another group can't be written in a view.
    chown(&paths[3], None, Some(nix::unistd::getegid().as_raw())).unwrap();
    let before = paths.clone().map(|path| attributes(&path));

    let mut client = host.serve();
    let run = client.review("echo new > b; chmod 660 b; mv b a; rm -r src/b docs");
    client.on_job("job_apply", &run).ok();
    assert_eq!(
        (host.read("a"), attributes(&paths[0])),
        ("new\n".into(), before[0].clone())
    );
    client.on_job("job_undo", &run).ok();
    assert_eq!(paths.map(|path| attributes(&path)), before);
}

#[test]
fn an_edit_of_the_operators_files_keeps_them() {
    let host = Host::new();
    let path = host.profile("command", "extends = 'command'");
    decorate(&path);
    let before = attributes(&path);
    host.cli(["allow", "example.com"]).succeeds();
    assert!(fs::read_to_string(&path).unwrap().contains("example.com"));
    assert_eq!(attributes(&path), before);
}
