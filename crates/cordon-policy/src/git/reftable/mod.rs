//! Refs in git's reftable format, as pure functions on bytes. The caller reads and writes the files.
//!
//! A repository has a stack of tables, and a record in a later table hides those with the same key
//! in earlier ones. So a change is one more table. The format is described in git's
//! `Documentation/technical/reftable`.

mod read;
#[cfg(test)]
mod tests;
mod write;

use std::collections::BTreeMap;
use std::io;

const REF_BLOCK: u8 = b'r';
const LOG_BLOCK: u8 = b'g';

// The kinds of record. A log record is a `DELETION` or a `VALUE`.
const DELETION: u8 = 0;
const VALUE: u8 = 1;
const PEELED: u8 = 2;
const SYMBOLIC: u8 = 3;

/// The key of a stash entry is this and its update index, inverted so that the newest sorts first.
const STASH_KEY: &[u8] = b"refs/stash\0";

/// What a stack of tables holds.
#[derive(Debug, Default)]
pub struct Reftable {
    /// What a loose file would hold for each ref and for `HEAD`, without the newline: the id in
    /// hex, or `ref: refs/heads/main`. Names and targets are as found, and may be ill-formed.
    pub refs: BTreeMap<Vec<u8>, Vec<u8>>,
    /// The reflog of `refs/stash`, oldest first, as lines of a reflog file without their newlines.
    pub stash: Vec<Vec<u8>>,
    /// The keys of that reflog's records, which can only be deleted one by one.
    stash_keys: Vec<Vec<u8>>,
    newest: Option<Header>,
}

#[derive(Clone, Copy, Debug)]
struct Header {
    /// The length of an object id, in bytes.
    id_len: usize,
    /// Zero if blocks are not aligned.
    block_size: usize,
    max_update_index: u64,
}

fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}

fn invalid(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("reftable: {cause}"))
}

fn ensure(holds: bool, cause: &str) -> io::Result<()> {
    holds.then_some(()).ok_or_else(|| invalid(cause))
}
