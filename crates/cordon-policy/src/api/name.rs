//! A path as text that leads back to the same bytes, whatever they are.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fmt::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

/// Written as it is, unless it is not UTF-8 or begins with a quote. Then it is quoted as git would.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Name(pub PathBuf);

/// With every byte that could mislead a reader of a patch spelt out in octal.
pub fn quoted(path: &Path) -> String {
    let mut text = String::from('"');
    for &byte in path.as_os_str().as_bytes() {
        match byte {
            b'"' | b'\\' => text.extend(['\\', byte.into()]),
            b' '..=b'~' => text.push(byte.into()),
            _ => drop(write!(text, "\\{byte:03o}")),
        }
    }
    text + "\""
}

pub fn unquoted(text: &str) -> Option<PathBuf> {
    let mut rest = text.strip_prefix('"')?.strip_suffix('"')?;
    let mut bytes = Vec::new();
    while let Some((plain, escaped)) = rest.split_once('\\') {
        let (byte, length) = match escaped.bytes().next()? {
            byte @ (b'"' | b'\\') => (byte, 1),
            _ => (u8::from_str_radix(escaped.get(..3)?, 8).ok()?, 3),
        };
        bytes.extend(plain.bytes().chain([byte]));
        rest = &escaped[length..];
    }
    bytes.extend(rest.bytes());
    Some(OsString::from_vec(bytes).into())
}

/// How the file tools print a path: quoted only if it is not UTF-8.
pub fn shown(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    path.to_str().map_or_else(|| quoted(path), String::from)
}

/// Whether a reader could not tell `name` from `text`: the same letters, however their accents are
/// composed, and U+FFFD for what is not UTF-8.
pub fn looks_like(name: &OsStr, text: &OsStr) -> bool {
    name.to_string_lossy()
        .nfc()
        .eq(text.to_string_lossy().nfc())
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.to_str() {
            Some(text) if !text.starts_with('"') => f.write_str(text),
            _ => f.write_str(&quoted(&self.0)),
        }
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        Self(unquoted(&text).unwrap_or_else(|| text.into()))
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.to_string()
    }
}

impl std::borrow::Borrow<Path> for Name {
    fn borrow(&self) -> &Path {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn any_bytes_come_back(bytes in proptest::collection::vec(proptest::sample::select(&b"\"\\\xff\n07a/"[..]), 0..9)) {
            let name = Name(OsString::from_vec(bytes.clone()).into());
            assert_eq!(Name::from(name.to_string()).0.into_os_string().into_vec(), bytes);
        }
    }
}
