//! Files that are not UTF-8.
//!
//! A caller sees U+FFFD for a byte that is not UTF-8, and can only send UTF-8. No encoding is
//! guessed, so a write that would lose such a byte, or mix two encodings, is refused.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use bstr::ByteSlice;
use encoding_rs::{DecoderResult, Encoding, UTF_8};
use rustix::fs::OFlags;

use super::open;
use crate::api::files::WriteMode;
use crate::api::{Code, Context, Error, Result};

pub const UNSEEN: &str = "\u{fffd}";

/// What a write would do to a file that is not UTF-8.
#[derive(Debug, PartialEq)]
pub enum Damage {
    LosesBytes,
    MixesEncodings,
}

impl Damage {
    pub fn explain(self, path: &Path) -> Error {
        let what = match self {
            Self::LosesBytes => "U+FFFD would be written in the place of bytes that you can't see",
            Self::MixesEncodings => "the new text would be in another encoding than the rest",
        };
        let name = path.display();
        Code::Conflict
            .because(format_args!(
                "{name} is not UTF-8, so {what}; nothing was changed"
            ))
            .fix("edit only its ASCII text, write exact bytes as base64, or use iconv through exec")
    }
}

/// UTF-16, if `start` has its byte-order mark.
pub fn by_mark(start: &[u8]) -> &'static Encoding {
    Encoding::for_bom(start).map_or(UTF_8, |(encoding, _)| encoding)
}

/// Whether `text` may be written over the file at `path`, or at its end.
pub fn admit_text(path: &Path, text: &[u8], mode: WriteMode) -> Result<()> {
    // There is nothing to damage, or the write itself will say what is wrong.
    let is_regular = |file: &File| file.metadata().is_ok_and(|found| found.is_file());
    let Some(file) = open(path, OFlags::RDONLY).ok().filter(is_regular) else {
        return Ok(());
    };
    let mut file = BufReader::new(file);
    let mut judge = || {
        io::Result::Ok(match mode {
            WriteMode::Overwrite => {
                (text.contains_str(UNSEEN) && !is_utf8(&mut file)?).then_some(Damage::LosesBytes)
            }
            WriteMode::Append => {
                let is_wide = by_mark(file.fill_buf()?) != UTF_8;
                (is_wide || (!text.is_ascii() && !is_utf8(&mut file)?))
                    .then_some(Damage::MixesEncodings)
            }
        })
    };
    let damage = judge().cannot(format_args!("read {}", path.display()))?;
    damage.map_or(Ok(()), |damage| Err(damage.explain(path)))
}

/// In constant memory, since a log can be of any size.
fn is_utf8(file: &mut impl BufRead) -> io::Result<bool> {
    let mut decoder = UTF_8.new_decoder_without_bom_handling();
    let mut discarded = [0; 16 << 10];
    loop {
        let bytes = file.fill_buf()?;
        let is_end = bytes.is_empty();
        match decoder.decode_to_utf8_without_replacement(bytes, &mut discarded, is_end) {
            (DecoderResult::Malformed(..), ..) => return Ok(false),
            _ if is_end => return Ok(true),
            (_, read, _) => file.consume(read),
        }
    }
}
