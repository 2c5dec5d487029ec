//! Merges two changes to a text file, line by line.

use std::io::{self, Read};

use similar::TextMerge;

use super::super::patch::MAX_TEXT_BYTES;
use crate::workspace::snapshot::{Content, Hash, Node, Objects};

/// `None` if the two changes can't both be had. The content of all is among the objects.
pub fn merge(
    objects: &Objects,
    [base, ours, theirs]: [Option<&Node>; 3],
) -> io::Result<Option<Node>> {
    let (
        Some(Node::File { mode, content }),
        Some(Node::File {
            mode: our_mode,
            content: our,
        }),
        Some(Node::File {
            mode: their_mode,
            content: their,
        }),
    ) = (base, ours, theirs)
    else {
        return Ok(None);
    };
    // Each bit that either has changed.
    let mode = mode ^ ((mode ^ our_mode) | (mode ^ their_mode));
    if our == content || our == their {
        return Ok(Some(Node::File {
            mode,
            content: *their,
        }));
    }
    if their == content {
        return Ok(Some(Node::File {
            mode,
            content: *our,
        }));
    }
    let [Some(base), Some(ours), Some(theirs)] =
        [base, ours, theirs].map(|node| text_of(objects, node))
    else {
        return Ok(None);
    };
    let Some(text) = merge_text(&base, &ours, &theirs) else {
        return Ok(None);
    };
    let content = Content::Sha256(objects.add(&text[..])?);
    Ok(Some(Node::File { mode, content }))
}

pub fn merge_text(base: &[u8], ours: &[u8], theirs: &[u8]) -> Option<Vec<u8>> {
    let is_text = |text: &&[u8]| text.len() <= MAX_TEXT_BYTES && !text.contains(&0);
    [base, ours, theirs].iter().all(is_text).then_some(())?;
    let lines = TextMerge::from_lines(base, ours, theirs);
    let mut text = Vec::new();
    (!lines.is_conflicted() && lines.to_writer(&mut text).is_ok()).then_some(text)
}

/// `None` for anything but a text file of which a whole copy is kept. Any encoding that has ASCII's
/// line feed will do.
pub fn text_of(objects: &Objects, node: Option<&Node>) -> Option<Vec<u8>> {
    let hash = node?.hash()?;
    let mut text = Vec::new();
    objects
        .file(hash)
        .ok()?
        .take(MAX_TEXT_BYTES as u64)
        .read_to_end(&mut text)
        .ok()?;
    (!text.contains(&0) && Hash::of(&text[..]).ok()? == hash).then_some(text)
}
