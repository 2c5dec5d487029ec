//! A table of refs that a run has written.

use std::collections::BTreeMap;
use std::io::Write;

use cordon_policy::git::Reftable;
use flate2::Compression;
use flate2::write::ZlibEncoder;

use super::{SEPARATOR, spell};

/// Version 1, no alignment, and the update indexes 1 to 1.
const HEADER: &[u8] = b"REFT\x01\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x01";
/// Whole records: an id, a symbolic ref, a deletion, and a ref that shares a prefix.
const REFS: &[&str] = &[
    "\0\x31refs/a\0aaaaaaaaaaaaaaaaaaaa",
    "\0\x23HEAD\0\x06refs/a",
    "\0\x30refs/a\0",
    "\x04\x09b\0bbbbbbbbbbbbbbbbbbbb",
];
/// A key of the stash, and its value.
const LOGS: &[&str] =
    &["\0\x61refs/stash\0\x01aaaaaaaaaaaaaaaaaaaabbbbbbbbbbbbbbbbbbbb\x01A\x01a\x01\0\0\x01m"];

/// A stack that can be read takes one more table, which changes just what it was meant to. Returns
/// whether it had a ref.
pub fn reftables(input: &[u8]) -> bool {
    let mut fields = input.splitn(2, |byte| *byte == SEPARATOR);
    let [refs, logs] = [REFS, LOGS].map(|words| spell(fields.next().unwrap_or_default(), words));
    let table = table_of(&refs, &logs);
    let Ok(before) = Reftable::parse(std::slice::from_ref(&table)) else {
        return false;
    };
    let (name, id) = (b"refs/heads/new".to_vec(), vec![b'c'; 40]);
    let changes = BTreeMap::from([(name.clone(), Some(id.clone()))]);
    let Ok((_, next)) = before.table_for(&changes, Some(&before.stash)) else {
        return false;
    };
    let after = Reftable::parse(&[table, next]).unwrap();
    let mut wanted = before.refs.clone();
    wanted.insert(name, id);
    assert_eq!((after.refs, after.stash), (wanted, before.stash));
    !before.refs.is_empty()
}

/// With the right lengths and checksum, which chance would never find.
fn table_of(refs: &[u8], logs: &[u8]) -> Vec<u8> {
    const NO_RESTARTS: [u8; 2] = [0; 2];
    let length = |bytes: usize| (bytes as u32 + 6).to_be_bytes()[1..].to_vec();
    let mut deflated = ZlibEncoder::new(Vec::new(), Compression::none());
    deflated.write_all(&[logs, &NO_RESTARTS].concat()).unwrap();
    let footer = [HEADER, &[0; 40]].concat();
    let mut checksum = flate2::Crc::new();
    checksum.update(&footer);
    let refs = [
        b"r",
        &length(HEADER.len() + refs.len())[..],
        refs,
        &NO_RESTARTS,
    ]
    .concat();
    let logs = [b"g", &length(logs.len())[..], &deflated.finish().unwrap()].concat();
    [HEADER, &refs, &logs, &footer, &checksum.sum().to_be_bytes()].concat()
}
