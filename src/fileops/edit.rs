//! Replacing text in a file, and keeping every other byte.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use bstr::ByteSlice;
use encoding_rs::UTF_8;
use similar::{ChangeTag, TextDiff};

use super::encoding::{self, Damage, UNSEEN};
use super::write::Folder;
use super::{Inherit, read};
use crate::api::files::WriteMode;
use crate::api::{Code, Result};

/// After this long, more of the text counts as changed than need be.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
enum Miss {
    Absent,
    Ambiguous(usize),
    Damage(Damage),
}

/// A file as a model sees it: each line ends with `\n`, and U+FFFD stands for what is not UTF-8.
#[derive(Default)]
struct AsSeen {
    text: String,
    /// The offsets in `text` and in the file, after each place where they differ.
    shifts: Vec<(usize, usize)>,
}

/// Returns the number of replacements.
pub fn run(path: &Path, old: &str, new: &str, all: bool, inherit: Inherit<'_>) -> Result<usize> {
    let name = path.display();
    let folder = Folder::lock(path, false, inherit)?;
    let content = read::whole(path)?;
    if (content.contains(&0) || encoding::by_mark(&content) != UTF_8) && !content.is_utf8() {
        return Err(Code::InvalidArgument
            .because(format_args!(
                "{name} is not UTF-8 text, but binary or UTF-16"
            ))
            .fix("replace it with file_write, or change it with exec"));
    }
    let (edited, count) = replace(&content, old, new, all).map_err(|miss| match miss {
        Miss::Absent => Code::NotFound
            .because(format_args!(
                "`old` does not occur in {name}; nothing was changed"
            ))
            .fix("read the file again and copy the text exactly"),
        Miss::Ambiguous(count) => Code::InvalidArgument
            .because(format_args!(
                "`old` occurs {count} times in {name}; nothing was changed"
            ))
            .fix("include more of the text around it, or set all"),
        Miss::Damage(damage) => damage.explain(path),
    })?;
    folder.store(&edited[..], WriteMode::Overwrite, None)?;
    Ok(count)
}

fn replace(content: &[u8], old: &str, new: &str, all: bool) -> Result<(Vec<u8>, usize), Miss> {
    // A model writes "\n", whatever the file's line ends are.
    let line_end = only_line_end(content);
    let fit = |text: &str| {
        line_end.map_or(text.into(), |end| {
            text.replace("\r\n", "\n").replace('\n', end)
        })
    };
    let (edited, count) = match count(content, &fit(old), all) {
        Err(Miss::Absent) => AsSeen::of(content).replace(content, old, new, all)?,
        count => (content.replace(fit(old), fit(new)), count?),
    };
    if !content.is_utf8() && !edited.is_utf8() {
        let before = beyond_ascii(content);
        let mut after = beyond_ascii(&edited).into_iter();
        if after.any(|(character, count)| before.get(&character) < Some(&count)) {
            return Err(Miss::Damage(Damage::MixesEncodings));
        }
    }
    Ok((edited, count))
}

/// How often each character that is not ASCII occurs in UTF-8.
fn beyond_ascii(content: &[u8]) -> BTreeMap<char, usize> {
    let mut counts = BTreeMap::new();
    let characters = <[u8]>::utf8_chunks(content).flat_map(|chunk| chunk.valid().chars());
    for character in characters.filter(|character| !character.is_ascii()) {
        *counts.entry(character).or_default() += 1;
    }
    counts
}

/// Each word whole, and every other character by itself. A byte that can't be seen is thus paired
/// only with one in the same word.
fn tokens(text: &str) -> Vec<&str> {
    let is_letter = |it: char| it.is_alphanumeric() || it == char::REPLACEMENT_CHARACTER;
    let mut tokens = Vec::new();
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        let word = rest.find(|it| !is_letter(it)).unwrap_or(rest.len());
        let token;
        (token, rest) = rest.split_at(word.max(first.len_utf8()));
        tokens.push(token);
    }
    tokens
}

/// How every line ends, if that is not `\n`.
fn only_line_end(content: &[u8]) -> Option<&'static str> {
    let count = |end: &str| content.find_iter(end).count();
    match count("\n") {
        0 => (count("\r") > 1).then_some("\r"),
        lines => (lines == count("\r\n")).then_some("\r\n"),
    }
}

fn count(content: &[u8], old: &str, all: bool) -> Result<usize, Miss> {
    match content.find_iter(old).count() {
        0 => Err(Miss::Absent),
        // Two that overlap are counted as one.
        count if !all && content.find(old) != content.rfind(old) => {
            Err(Miss::Ambiguous(count.max(2)))
        }
        count => Ok(count),
    }
}

impl AsSeen {
    fn of(content: &[u8]) -> Self {
        let mut this = Self::default();
        for (start, end, character) in content.char_indices() {
            match character {
                '\r' if content.get(end) == Some(&b'\n') => continue,
                '\r' => this.text.push('\n'),
                _ => this.text.push(character),
            }
            if character == char::REPLACEMENT_CHARACTER || content[..start].ends_with(b"\r") {
                this.shifts.push((this.text.len(), end));
            }
        }
        this
    }

    fn in_file(&self, offset: usize) -> usize {
        let before = self.shifts.partition_point(|(seen, _)| *seen <= offset);
        let (seen, real) = self.shifts[..before].last().unwrap_or(&(0, 0));
        real + (offset - seen)
    }

    /// What `old` and `new` have in common is copied from the file, since they can't spell it.
    fn replace(
        &self,
        content: &[u8],
        old: &str,
        new: &str,
        all: bool,
    ) -> Result<(Vec<u8>, usize), Miss> {
        let [old, new] = [old, new].map(|text| Self::of(text.as_bytes()).text);
        let count = count(self.text.as_bytes(), &old, all)?;
        let [old_tokens, new_tokens] = [&old, &new].map(|text| tokens(text));
        let difference = TextDiff::configure()
            .timeout(DIFF_TIMEOUT)
            .diff_slices(&old_tokens, &new_tokens);
        let is_utf8 = content.is_utf8();
        let adds_unseen = new.matches(UNSEEN).count() > old.matches(UNSEEN).count();
        let part = |start, end| &content[self.in_file(start)..self.in_file(end)];

        let mut edited = Vec::new();
        let mut position = 0;
        for (start, _) in self.text.match_indices(&old) {
            edited.extend(part(position, start));
            position = start;
            // New lines end as this one does.
            let line_end = self.text[start..].find('\n').map(|length| start + length);
            let line_end = line_end.or_else(|| self.text.rfind('\n'));
            let line_end = line_end.map_or(&b"\n"[..], |at| part(at, at + 1));
            // In a word that has changed or moved, U+FFFD can be spelled only if all stand for
            // the same.
            let spell = |(at, _)| part(start + at, start + at + UNSEEN.len());
            let spellings: BTreeSet<_> = old.match_indices(UNSEEN).map(spell).collect();
            let unseen = spellings
                .first()
                .filter(|_| spellings.len() == 1 && !adds_unseen);
            for change in difference.iter_all_changes() {
                let token = change.value();
                match change.tag() {
                    ChangeTag::Insert if token == "\n" => edited.extend(line_end),
                    ChangeTag::Insert if token.contains(UNSEEN) && !is_utf8 => {
                        let unseen = unseen.ok_or(Miss::Damage(Damage::LosesBytes))?;
                        edited.extend(token.as_bytes().replace(UNSEEN, unseen));
                    }
                    ChangeTag::Insert => edited.extend(token.bytes()),
                    ChangeTag::Equal => edited.extend(part(position, position + token.len())),
                    ChangeTag::Delete => {}
                }
                if change.tag() != ChangeTag::Insert {
                    position += token.len();
                }
            }
        }
        edited.extend(part(position, self.text.len()));
        Ok((edited, count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_other_byte_is_kept() {
        let cases: [(&[u8], _, _, &[u8]); 8] = [
            (
                b"# caf\xe9\nx = 1\n",
                "x = 1",
                "x = 2",
                b"# caf\xe9\nx = 2\n",
            ),
            (
                b"\xe9\r\na\r\nb\r\n",
                "a\nb",
                "a\nc\nb",
                b"\xe9\r\na\r\nc\r\nb\r\n",
            ),
            (b"\xe9\ra\rb\r", "a\nb", "b\na", b"\xe9\rb\ra\r"),
            (
                b"a\r\nb\nc\r\nd\n",
                "a\nb\nc",
                "a\nB\nc",
                b"a\r\nB\nc\r\nd\n",
            ),
            (b"a\nb\r\nc\r\n", "b\nc", "b\nx\nc", b"a\nb\r\nx\r\nc\r\n"),
            (
                b"x = 1 # caf\xe9 \xff!",
                "1 # caf\u{fffd} \u{fffd}!",
                "2 # caf\u{fffd} \u{fffd}?",
                b"x = 2 # caf\xe9 \xff?",
            ),
            (
                b"caf\xe9 au lait",
                "caf\u{fffd}",
                "caf\u{e9}",
                "café au lait".as_bytes(),
            ),
            (
                b"\xef\xbb\xbfa\r\r\nb\n",
                "b",
                "c",
                b"\xef\xbb\xbfa\r\r\nc\n",
            ),
        ];
        for (before, old, new, after) in cases {
            let (edited, _) = replace(before, old, new, false).unwrap();
            assert_eq!(edited.as_bstr(), after.as_bstr());
        }
        assert_eq!(
            replace(b"\xe9a \xe8a", "\u{fffd}a", "b", false),
            Err(Miss::Ambiguous(2))
        );
        assert_eq!(replace(b"\xe9a", "\u{e9}a", "b", false), Err(Miss::Absent));
    }

    #[test]
    fn bytes_that_cannot_be_seen_are_neither_lost_nor_mixed_up() {
        let edit =
            |old, new| replace(b"caf\xe9 cr\xe8me x", old, new, false).map(|(edited, _)| edited);
        let damage = |damage| Err(Miss::Damage(damage));
        assert_eq!(edit("x", "th\u{e9}"), damage(Damage::MixesEncodings));
        assert_eq!(
            edit("caf\u{fffd}", "caf\u{e9}"),
            damage(Damage::MixesEncodings)
        );
        assert_eq!(edit("x", "th\u{fffd}"), damage(Damage::MixesEncodings));
        assert_eq!(
            edit("caf\u{fffd}", "caf\u{fffd} th\u{fffd}"),
            damage(Damage::LosesBytes)
        );
        let swapped = edit("caf\u{fffd} cr\u{fffd}me", "cr\u{fffd}me caf\u{fffd}");
        assert_eq!(swapped, damage(Damage::LosesBytes));
        assert_eq!(
            edit("caf\u{fffd}", "Caf\u{fffd}s").unwrap(),
            b"Caf\xe9s cr\xe8me x"
        );
        assert_eq!(edit("caf\u{fffd} ", "").unwrap(), b"cr\xe8me x");
    }

    proptest::proptest! {
        #[test]
        fn replacing_a_file_by_itself_changes_nothing(
            content in proptest::collection::vec(proptest::sample::select(&b"a\r\n\xe9\xc3\xa9"[..]), 1..12)
        ) {
            let seen = AsSeen::of(&content).text;
            assert_eq!(replace(&content, &seen, &seen, false), Ok((content, 1)));
        }
    }
}
