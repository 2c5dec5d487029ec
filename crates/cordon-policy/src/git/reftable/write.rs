//! Writes the plainest table that git reads: no shared prefixes and no indexes. git adds both when
//! it next compacts the stack.

use std::collections::BTreeMap;
use std::io::{self, Write};

use bstr::ByteSlice;
use flate2::Compression;
use flate2::write::ZlibEncoder;

use super::{DELETION, LOG_BLOCK, REF_BLOCK, STASH_KEY, SYMBOLIC, VALUE};
use super::{Reftable, crc32, ensure, invalid};

const DEFAULT_BLOCK_SIZE: usize = 4096;
/// Room in a block for all but its records: headers, a restart point and a longer update index.
const BLOCK_OVERHEAD: usize = 48;

impl Reftable {
    /// The name and content of one more table, to be put at the end of `tables.list`. It sets each
    /// of `changes` (`None` deletes the ref), and with `stash` makes that the whole reflog of
    /// `refs/stash`. Other reflogs stay as they are.
    pub fn table_for(
        &self,
        changes: &BTreeMap<Vec<u8>, Option<Vec<u8>>>,
        stash: Option<&[Vec<u8>]>,
    ) -> io::Result<(String, Vec<u8>)> {
        let newest = self
            .newest
            .ok_or_else(|| invalid("no table tells which hash is in use"))?;
        let block_size = match newest.block_size {
            0 => DEFAULT_BLOCK_SIZE,
            size => size,
        };
        // Each entry of a reflog needs an update index of its own.
        let count = stash.map_or(0, <[_]>::len).max(1) as u64;
        let max = newest.max_update_index.checked_add(count);
        let max = max.ok_or_else(|| invalid("no update index is left"))?;
        let min = newest.max_update_index + 1;

        let refs = changes
            .iter()
            .map(|(name, value)| ref_record(name, value.as_deref(), newest.id_len));
        let refs = refs.collect::<io::Result<Vec<_>>>()?;
        let logs = stash.map(|lines| self.stash_records(lines, min, newest.id_len));
        let logs = logs.transpose()?.unwrap_or_default();
        // git could read a longer one, but would fail to compact the stack.
        let fits = |record: &Vec<u8>| record.len() + BLOCK_OVERHEAD <= block_size;
        ensure(
            refs.iter().chain(&logs).all(fits),
            "a ref or a stash entry is too long",
        )?;

        let (magic, hash): (&[u8], &[u8]) = match newest.id_len {
            20 => (b"REFT\x01", b""),
            _ => (b"REFT\x02", b"s256"),
        };
        let size = uint24(block_size)?;
        let header = [magic, &size, &min.to_be_bytes(), &max.to_be_bytes(), hash].concat();
        let mut table = header.clone();

        // The first block starts at 0, and so includes the header.
        let mut start = 0;
        let per_block = block_size.saturating_sub(BLOCK_OVERHEAD);
        for (number, records) in pack(&refs, per_block).iter().enumerate() {
            table.resize(table.len().max(number * block_size), 0);
            put_block(&mut table, number * block_size, REF_BLOCK, records)?;
            start = table.len();
        }
        let mut log_position = 0;
        if !logs.is_empty() {
            log_position = start as u64;
            // A log block may exceed the block size, and a single one needs no index.
            put_block(&mut table, start, LOG_BLOCK, &logs.concat())?;
        }

        let positions = [0, 0, 0, log_position, 0].map(u64::to_be_bytes);
        let footer = [&header, positions.as_flattened()].concat();
        let name = format!("0x{min:012x}-0x{max:012x}-{:08x}.ref", crc32(&table));
        table.extend(&footer);
        table.extend(crc32(&footer).to_be_bytes());
        Ok((name, table))
    }

    /// Deletes every entry of the stash's reflog, and adds `lines` from the update index `min` on.
    fn stash_records(
        &self,
        lines: &[Vec<u8>],
        min: u64,
        id_len: usize,
    ) -> io::Result<Vec<Vec<u8>>> {
        let mut records = BTreeMap::new();
        for key in &self.stash_keys {
            records.insert(key.clone(), record(key, DELETION, &[]));
        }
        for (line, index) in lines.iter().zip(min..=u64::MAX) {
            let key = [STASH_KEY, &(!index).to_be_bytes()].concat();
            let value =
                log_value(line, id_len).ok_or_else(|| invalid("a stash entry is ill-formed"))?;
            records.insert(key.clone(), record(&key, VALUE, &value));
        }
        Ok(records.into_values().collect())
    }
}

/// Joins `records` into runs of at most `most` bytes.
fn pack(records: &[Vec<u8>], most: usize) -> Vec<Vec<u8>> {
    let mut runs: Vec<Vec<u8>> = Vec::new();
    for record in records {
        match runs.last_mut() {
            Some(run) if run.len() + record.len() <= most => run.extend(record),
            _ => runs.push(record.clone()),
        }
    }
    runs
}

/// Appends a block whose offsets count from `start`. Its first record is its only restart point.
pub(super) fn put_block(
    table: &mut Vec<u8>,
    start: usize,
    block_type: u8,
    records: &[u8],
) -> io::Result<()> {
    let first_record = table.len() - start + 4;
    let body = [records, &uint24(first_record)?, &1u16.to_be_bytes()].concat();
    table.push(block_type);
    table.extend(uint24(first_record + body.len())?);
    if block_type == REF_BLOCK {
        return table.write_all(&body);
    }
    let mut zlib = ZlibEncoder::new(table, Compression::default());
    zlib.write_all(&body)?;
    zlib.try_finish()
}

fn ref_record(name: &[u8], value: Option<&[u8]>, id_len: usize) -> io::Result<Vec<u8>> {
    ensure(
        !name.is_empty() && !name.contains(&0),
        "a ref's name is ill-formed",
    )?;
    let (kind, value) = match value {
        None => (DELETION, Vec::new()),
        Some(value) => match (value.strip_prefix(b"ref: "), id(value, id_len)) {
            (Some(target), _) => (SYMBOLIC, string(target)),
            (_, Some(id)) => (VALUE, id),
            _ => return Err(invalid("a ref's value is ill-formed")),
        },
    };
    // The update index is the table's lowest.
    Ok(record(name, kind, &[varint(0), value].concat()))
}

fn log_value(line: &[u8], id_len: usize) -> Option<Vec<u8>> {
    (!line.contains(&b'\n')).then_some(())?;
    let (old, rest) = line.split_once_str(" ")?;
    let (new, rest) = rest.split_once_str(" ")?;
    let (name, rest) = rest.split_once_str(" <")?;
    let (email, rest) = rest.split_once_str("> ")?;
    let (date, message) = rest.split_once_str("\t").unwrap_or((rest, b""));
    let (time, zone) = date.to_str().ok()?.split_once(' ')?;
    let fields = [
        id(old, id_len)?,
        id(new, id_len)?,
        string(name),
        string(email),
        varint(time.parse().ok()?),
        zone.parse::<i16>().ok()?.to_be_bytes().into(),
        // git shows a message without its last byte, which it takes for a newline.
        string(&[message, b"\n"].concat()),
    ];
    Some(fields.concat())
}

fn record(key: &[u8], kind: u8, value: &[u8]) -> Vec<u8> {
    let shared_prefix = varint(0);
    let len_and_kind = varint((key.len() as u64) << 3 | u64::from(kind));
    [&shared_prefix, &len_and_kind, key, value].concat()
}

fn id(digits: &[u8], id_len: usize) -> Option<Vec<u8>> {
    hex::decode(digits).ok().filter(|id| id.len() == id_len)
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&varint(bytes.len() as u64), bytes].concat()
}

fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = vec![number as u8 & 0x7f];
    while number > 0x7f {
        number = (number >> 7) - 1;
        bytes.insert(0, number as u8 | 0x80);
    }
    bytes
}

fn uint24(number: usize) -> io::Result<[u8; 3]> {
    ensure(number < 1 << 24, "a block is too long")?;
    let [.., high, middle, low] = number.to_be_bytes();
    Ok([high, middle, low])
}
