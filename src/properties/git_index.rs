//! An index that a run has written.

use std::path::{Component, Path};

use cordon_policy::git::Index;

use super::{SEPARATOR, spell};

const NAMES: &[&str] = &["a", "b", "/", "..", ".git", "é"];
const EXTENSIONS: &[&str] = &[
    "TREE", "link", "REUC", "UNTR", "FSMN", "EOIE", "IEOT", "sdir", "\0\0\0", "\0",
];
/// Git takes zeroes for a checksum that was left out.
const END: [u8; 20] = [0; 20];

/// Whatever can be read names only files inside the work tree, and can be changed and written.
/// Returns whether it had such a file.
pub fn git_index(input: &[u8]) -> bool {
    let mut fields = input.split(|byte| *byte == SEPARATOR);
    let names = [fields.next(), fields.next()].map(|name| spell(name.unwrap_or_default(), NAMES));
    let extensions = spell(&fields.collect::<Vec<_>>().join(&SEPARATOR), EXTENSIONS);
    let entries = names.map(|name| entry(&name)).concat();
    let plausible = [b"DIRC\0\0\0\x02\0\0\0\x02", &entries[..], &extensions, &END].concat();
    holds(&plausible) | holds(&[b"DIRC\0\0\0", input, &END].concat())
}

fn entry(name: &[u8]) -> Vec<u8> {
    let mode = 0o100_644_u32.to_be_bytes();
    let length = (name.len().min(0xfff) as u16).to_be_bytes();
    let mut entry = [&[1; 24][..], &mode, &[1; 32], &length, name, &[0]].concat();
    entry.resize(entry.len().next_multiple_of(8), 0);
    entry
}

fn holds(bytes: &[u8]) -> bool {
    let read = |bytes: &[u8]| Index::read_with(Path::new("index"), |_| Ok(bytes.to_vec()));
    let (Ok(index), Ok(mut emptied)) = (read(bytes), read(bytes)) else {
        return false;
    };
    let files = Vec::from_iter(index.tracked(Path::new("")).map(|it| it.path.to_owned()));
    for file in &files {
        assert!(
            file.components()
                .all(|part| matches!(part, Component::Normal(_)))
        );
    }
    emptied.take_back(None, Some(&index));
    assert!(Index::stages_the_same(Some(&emptied), None));
    let mut written = Vec::new();
    if index.write(&mut written).is_ok() {
        drop(read(&written));
    }
    !files.is_empty()
}
