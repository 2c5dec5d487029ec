//! Making other people's text fit to show.

use std::borrow::Cow;
use std::path::Path;

use serde::Serialize;
use sha2::{Digest, Sha256};

/// As a field's `format` in its schema: a word of cordon's own, such as an id or the name of a
/// profile. Redaction leaves it alone, as it does the values of an enum.
pub const KEYWORD: &str = "keyword";
/// As a field's `format`: a page of a longer text, which has been redacted with the bytes around it
/// in view.
pub const PAGE: &str = "page";

/// Spells out whatever a terminal or a dialog would act on, or that reorders text. Keeps `\n` if
/// `multiline`.
pub fn printable(text: &str, multiline: bool) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\n' | '\t' if multiline => shown.push(character),
            _ if is_unprintable(character) => shown.extend(character.escape_default()),
            _ => shown.push(character),
        }
    }
    shown
}

pub fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Cuts `text` to about `most` bytes, and says how long it was.
pub fn abridged(text: &str, most: usize) -> Cow<'_, str> {
    if text.len() <= most {
        return text.into();
    }
    format!(
        "{}… ({} bytes)",
        &text[..text.floor_char_boundary(most)],
        text.len()
    )
    .into()
}

/// The name that a plain enum has in JSON.
pub fn name_of(variant: impl Serialize) -> String {
    serde_json::to_value(variant)
        .ok()
        .and_then(|value| value.as_str().map(String::from))
        .unwrap_or_default()
}

/// A file name that stands for `path`, whatever its length and characters.
pub fn name_for(path: &Path) -> String {
    hex::encode(&Sha256::digest(path.as_os_str().as_encoded_bytes())[..16])
}

/// The first few of `items`, which a run may have chosen, for a note.
pub fn listed(items: &[impl std::fmt::Display]) -> String {
    const MOST: usize = 12;
    let show = |item| printable(&abridged(&format!("{item}"), 600), false);
    let mut shown: Vec<_> = items.iter().take(MOST).map(show).collect();
    if items.len() > MOST {
        shown.push(format!("and {} more", items.len() - MOST));
    }
    shown.join(", ")
}
