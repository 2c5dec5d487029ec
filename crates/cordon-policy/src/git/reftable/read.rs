//! Reads every table from start to end, and trusts no length in it. Indexes are not consulted.

use std::collections::BTreeMap;
use std::io;

use flate2::{Decompress, FlushDecompress, Status};

use super::{DELETION, LOG_BLOCK, PEELED, REF_BLOCK, STASH_KEY, SYMBOLIC, VALUE};
use super::{Header, Reftable, crc32, ensure, invalid};

/// Deflation and shared prefixes both let a small table stand for a huge one. This bounds what a
/// whole stack expands to, and has room for a million refs.
const MAX_EXPANDED_BYTES: usize = 256 << 20;
/// About what an entry of a map costs, beyond its bytes.
const ENTRY_BYTES: usize = 128;

impl Reftable {
    /// `tables` are the contents of the files that `tables.list` names, in its order.
    pub fn parse(tables: &[Vec<u8>]) -> io::Result<Self> {
        Self::parse_within(tables, MAX_EXPANDED_BYTES)
    }

    pub(super) fn parse_within(tables: &[Vec<u8>], budget: usize) -> io::Result<Self> {
        let mut reader = Reader {
            budget,
            ..Reader::default()
        };
        let mut newest: Option<Header> = None;
        for table in tables {
            let header = reader.table(table)?;
            let same_hash = newest.is_none_or(|last| last.id_len == header.id_len);
            ensure(same_hash, "the tables use different hashes")?;
            newest = Some(header);
        }
        let stash_keys = reader.stash.keys().cloned().collect();
        let entries = reader.stash.into_values().rev();
        let stash: Vec<_> = entries.filter(|line| !is_marker(line)).collect();
        // In a reflog file, such an entry would pass for two.
        let splits = stash.iter().any(|line| line.contains(&b'\n'));
        ensure(!splits, "a stash entry has several lines")?;
        Ok(Self {
            refs: reader.refs,
            stash,
            stash_keys,
            newest,
        })
    }
}

/// An entry from the null id to the null id only says that the reflog exists.
fn is_marker(line: &[u8]) -> bool {
    let mut ids = line.split(|&byte| byte == b' ').take(2).flatten();
    ids.all(|&digit| digit == b'0')
}

#[derive(Default)]
struct Reader {
    refs: BTreeMap<Vec<u8>, Vec<u8>>,
    stash: BTreeMap<Vec<u8>, Vec<u8>>,
    budget: usize,
}

impl Reader {
    fn table(&mut self, table: &[u8]) -> io::Result<Header> {
        let mut input = Input(table);
        let header = input.header()?;
        let header_bytes = &table[..table.len() - input.0.len()];
        // The footer repeats the header, and adds five positions and a checksum.
        let checksum = Input(input.take_last(4)?).number(4)?;
        let footer = input.take_last(header_bytes.len() + 5 * 8)?;
        ensure(u64::from(crc32(footer)) == checksum, "a checksum is wrong")?;
        ensure(
            footer.starts_with(header_bytes),
            "a footer and its header differ",
        )?;

        // The length of the first block counts the table's header too.
        let mut overhead = header_bytes.len() + 4;
        while !input.0.is_empty() {
            let block_type = input.number(1)? as u8;
            let len = (input.number(3)? as usize).checked_sub(overhead);
            let len = len.ok_or_else(|| invalid("a block is shorter than its header"))?;
            match block_type {
                REF_BLOCK => self.block(REF_BLOCK, input.take(len)?, header.id_len)?,
                LOG_BLOCK => {
                    self.spend(len)?;
                    self.block(LOG_BLOCK, &input.inflate(len)?, header.id_len)?;
                }
                // Index and object blocks only speed up searches.
                b'i' | b'o' => _ = input.take(len)?,
                _ => return Err(invalid("a block has an unknown type")),
            }
            let padding = input.0.iter().take_while(|&&byte| byte == 0).count();
            input.take(padding)?;
            overhead = 4;
        }
        Ok(header)
    }

    fn block(&mut self, block_type: u8, block: &[u8], id_len: usize) -> io::Result<()> {
        let mut input = Input(block);
        let restarts = Input(input.take_last(2)?).number(2)?;
        input.take_last(3 * restarts as usize)?;
        let mut key = Vec::new();
        while !input.0.is_empty() {
            let kind = input.next_key(&mut key)?;
            let (map, value) = match block_type {
                REF_BLOCK => (&mut self.refs, input.ref_value(kind, id_len)?),
                _ if key.starts_with(STASH_KEY) => (&mut self.stash, input.log_line(kind, id_len)?),
                _ => {
                    input.log_line(kind, id_len)?;
                    continue;
                }
            };
            let cost = ENTRY_BYTES + key.len() + value.as_ref().map_or(0, Vec::len);
            match value {
                Some(value) => map.insert(key.clone(), value),
                None => map.remove(&key),
            };
            self.spend(cost)?;
        }
        Ok(())
    }

    fn spend(&mut self, bytes: usize) -> io::Result<()> {
        ensure(bytes <= self.budget, "the tables expand to too many bytes")?;
        self.budget -= bytes;
        Ok(())
    }
}

/// The bytes that are still to be read.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, len: usize) -> io::Result<&'a [u8]> {
        let taken = self.0.split_off(..len);
        taken.ok_or_else(|| invalid("a table is cut short"))
    }

    fn take_last(&mut self, len: usize) -> io::Result<&'a [u8]> {
        let start = self.0.len().checked_sub(len);
        let taken = start.and_then(|start| self.0.split_off(start..));
        taken.ok_or_else(|| invalid("a table is cut short"))
    }

    fn number(&mut self, len: usize) -> io::Result<u64> {
        let bytes = self.take(len)?.iter();
        Ok(bytes.fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn varint(&mut self) -> io::Result<u64> {
        let mut byte = self.number(1)?;
        let mut number = byte & 0x7f;
        while byte & 0x80 != 0 {
            ensure(number < u64::MAX >> 7, "a number is too large")?;
            byte = self.number(1)?;
            number = (number + 1) << 7 | byte & 0x7f;
        }
        Ok(number)
    }

    fn string(&mut self) -> io::Result<&'a [u8]> {
        let len = self.varint()?;
        self.take(len as usize)
    }

    fn inflate(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let mut block = vec![0; len];
        let mut zlib = Decompress::new(true);
        let status = zlib.decompress(self.0, &mut block, FlushDecompress::Finish);
        let whole = matches!(status, Ok(Status::StreamEnd)) && zlib.total_out() == len as u64;
        ensure(whole, "a log block does not inflate to its length")?;
        self.take(zlib.total_in() as usize)?;
        Ok(block)
    }

    fn header(&mut self) -> io::Result<Header> {
        ensure(self.take(4)? == b"REFT", "a file is not a table")?;
        let version = self.number(1)?;
        let block_size = self.number(3)? as usize;
        let _min_update_index = self.number(8)?;
        let max_update_index = self.number(8)?;
        let id_len = match version {
            1 => 20,
            2 => match self.take(4)? {
                b"sha1" => 20,
                b"s256" => 32,
                _ => return Err(invalid("a table has an unknown hash")),
            },
            _ => return Err(invalid("a table has an unknown version")),
        };
        Ok(Header {
            id_len,
            block_size,
            max_update_index,
        })
    }

    /// Turns the key of one record into that of the next, and returns that record's kind.
    fn next_key(&mut self, key: &mut Vec<u8>) -> io::Result<u8> {
        let shared = self.varint()? as usize;
        ensure(shared <= key.len(), "a prefix is longer than its key")?;
        let len_and_kind = self.varint()?;
        key.truncate(shared);
        key.extend(self.take((len_and_kind >> 3) as usize)?);
        Ok(len_and_kind as u8 & 7)
    }

    fn ref_value(&mut self, kind: u8, id_len: usize) -> io::Result<Option<Vec<u8>>> {
        let _update_index = self.varint()?;
        Ok(match kind {
            DELETION => None,
            VALUE => Some(hex::encode(self.take(id_len)?).into()),
            PEELED => Some(hex::encode(&self.take(2 * id_len)?[..id_len]).into()),
            SYMBOLIC => Some([b"ref: ", self.string()?].concat()),
            _ => return Err(invalid("a ref has an unknown type")),
        })
    }

    fn log_line(&mut self, kind: u8, id_len: usize) -> io::Result<Option<Vec<u8>>> {
        if kind == DELETION {
            return Ok(None);
        }
        ensure(kind == VALUE, "a log entry has an unknown type")?;
        let old = hex::encode(self.take(id_len)?);
        let new = hex::encode(self.take(id_len)?);
        let name = self.string()?;
        let email = self.string()?;
        let time = self.varint()?;
        // git stores +0130 as 130, though the format's description says minutes.
        let zone = self.number(2)? as i16;
        let message = self.string()?;
        let message = message.strip_suffix(b"\n").unwrap_or(message);

        let ids = format!("{old} {new} ");
        let tab = if message.is_empty() { "" } else { "\t" };
        let date = format!("> {time} {zone:+05}{tab}");
        let line = [ids.as_bytes(), name, b" <", email, date.as_bytes(), message].concat();
        Ok(Some(line))
    }
}
