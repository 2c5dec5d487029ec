//! Reads a TOML file that a person wrote, and points at the line when it is wrong.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::api::{Cause, Code, Context, Error, Result};
use crate::host;

const MAX_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct Document {
    pub path: PathBuf,
    pub text: String,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display();
        let mut bytes = Vec::new();
        host::open(
            path,
            File::options().read(true).custom_flags(libc::O_NONBLOCK),
        )
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .cannot(format_args!("read {name}"))?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(
                Code::TooLarge.because(format_args!("{name} is larger than the limit of 1 MiB"))
            );
        }
        let text = Self::decode(&bytes).ok_or_else(|| {
            Code::InvalidArgument
                .because(format_args!("{name} is not UTF-8 text"))
                .fix("save it as UTF-8")
        })?;
        Ok(Self {
            path: path.to_owned(),
            text,
        })
    }

    /// Undoes what editors add: a byte-order mark, UTF-16, other line ends.
    pub fn decode(bytes: &[u8]) -> Option<String> {
        let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
            char::decode_utf16(rest.as_chunks().0.iter().copied().map(unit))
                .collect::<Result<String, _>>()
                .ok()
        };
        let text = match bytes {
            [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
            [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
            _ => String::from_utf8(bytes.to_vec()).ok()?,
        };
        Some(
            text.trim_start_matches('\u{feff}')
                .replace("\r\n", "\n")
                .replace('\r', "\n"),
        )
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            self.error_at(offset, reword(error.message()))
        })
    }

    pub fn error_at(&self, offset: usize, message: impl Display) -> Error {
        let line = 1 + self
            .text
            .bytes()
            .take(offset)
            .filter(|&byte| byte == b'\n')
            .count();
        let path = self.path.to_string_lossy().into_owned();
        Code::InvalidArgument
            .because(format_args!("{path}:{line}: {message}"))
            .caused_by(Cause::InFile { path, line })
    }
}

/// serde lists every field that it knows. The one that was meant is of more use.
fn reword(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next() {
        Some(key) if message.starts_with("unknown field") => match nearest(key, quoted) {
            Some(valid) => format!("unknown key `{key}`; the nearest valid key is `{valid}`"),
            None => format!("unknown key `{key}`"),
        },
        _ => message.to_owned(),
    }
}

pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let likeness = |candidate: &&str| strsim::jaro_winkler(&word, candidate);
    candidates
        .into_iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}
