//! Keys by name. Which bytes some of them send depends on the terminal's mode.

use std::fmt;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::api::text::abridged;

/// What ends each one's sequence.
const CURSOR_KEYS: [(&str, char); 6] = [
    ("up", 'A'),
    ("down", 'B'),
    ("right", 'C'),
    ("left", 'D'),
    ("home", 'H'),
    ("end", 'F'),
];
const OTHER_KEYS: [(&str, &str); 24] = [
    ("enter", "\r"),
    ("return", "\r"),
    ("tab", "\t"),
    ("space", " "),
    ("escape", "\x1b"),
    ("esc", "\x1b"),
    ("backspace", "\x7f"),
    ("shift-tab", "\x1b[Z"),
    ("insert", "\x1b[2~"),
    ("delete", "\x1b[3~"),
    ("pageup", "\x1b[5~"),
    ("pagedown", "\x1b[6~"),
    ("f1", "\x1bOP"),
    ("f2", "\x1bOQ"),
    ("f3", "\x1bOR"),
    ("f4", "\x1bOS"),
    ("f5", "\x1b[15~"),
    ("f6", "\x1b[17~"),
    ("f7", "\x1b[18~"),
    ("f8", "\x1b[19~"),
    ("f9", "\x1b[20~"),
    ("f10", "\x1b[21~"),
    ("f11", "\x1b[23~"),
    ("f12", "\x1b[24~"),
];

/// A name that [`bytes`] knows.
#[derive(Clone, Debug, SerializeDisplay, DeserializeFromStr)]
pub struct Key(String);

impl Key {
    /// As xterm sends it. Full-screen programs turn its application mode on.
    pub fn typed(&self, is_in_application_mode: bool) -> String {
        bytes(&self.0, is_in_application_mode).unwrap_or_default()
    }
}

fn bytes(name: &str, is_in_application_mode: bool) -> Option<String> {
    if name.chars().count() == 1 {
        return Some(name.to_owned());
    }
    let plain = name
        .trim()
        .to_lowercase()
        .replace('+', "-")
        .replace(['_', ' '], "");
    if let Some((_, last)) = CURSOR_KEYS
        .iter()
        .find(|(it, _)| *it == plain.trim_start_matches("arrow"))
    {
        let start = if is_in_application_mode {
            "\x1bO"
        } else {
            "\x1b["
        };
        return Some(format!("{start}{last}"));
    }
    if let Some((_, bytes)) = OTHER_KEYS.iter().find(|(it, _)| *it == plain) {
        return Some((*bytes).to_owned());
    }
    match plain.split_once('-')? {
        ("ctrl" | "control" | "c", key)
            if let [letter @ (b'a'..=b'z' | b'@' | b'['..=b'^')] = key.as_bytes() =>
        {
            Some(char::from(letter & 0x1f).into())
        }
        ("alt" | "m", key) if !key.contains('-') => {
            Some(format!("\x1b{}", bytes(key, is_in_application_mode)?))
        }
        _ => None,
    }
}

impl FromStr for Key {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        bytes(name, false).map(|_| Self(name.to_owned())).ok_or_else(|| {
            format!(
                "{:?} is no key; give one character, or a name like Down, Enter, Escape, PageUp, F5, Ctrl-C or Alt-x",
                abridged(name, 40)
            )
        })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_known_by_its_usual_spellings_and_sends_what_its_mode_needs() {
        for (name, normal, application) in [
            ("Down", "\x1b[B", "\x1bOB"),
            ("ArrowUp", "\x1b[A", "\x1bOA"),
            ("Page_Down", "\x1b[6~", "\x1b[6~"),
            ("ctrl+C", "\x03", "\x03"),
            ("Alt-Enter", "\x1b\r", "\x1b\r"),
            ("Q", "Q", "Q"),
        ] {
            let key: Key = name.parse().unwrap();
            assert_eq!([key.typed(false), key.typed(true)], [normal, application]);
        }
        for name in ["", "Dwn", "Ctrl-", "Ctrl-é", "F13"] {
            assert!(name.parse::<Key>().is_err(), "{name}");
        }
    }
}
