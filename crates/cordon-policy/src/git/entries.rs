//! A git config as a flat list of keys and values.

use std::cmp::Ordering;
use std::fmt;

use bstr::{BStr, BString};
use gix_config::File;
use gix_config::file::Metadata;
use gix_config::parse::{EventRef, Events};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// In lower case.
    pub section: String,
    pub subsection: Option<Vec<u8>>,
    pub name: Name,
}

/// The last part of a key. Git ignores its letter case, but people know it by its usual spelling.
#[derive(Clone, Debug)]
pub struct Name {
    lower: String,
    pub spelling: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub key: Key,
    /// `None` if there is no `=`, which means true.
    pub value: Option<Vec<u8>>,
}

impl From<&str> for Name {
    fn from(spelling: &str) -> Self {
        Self {
            lower: spelling.to_lowercase(),
            spelling: spelling.to_owned(),
        }
    }
}

impl Ord for Name {
    fn cmp(&self, other: &Self) -> Ordering {
        self.lower.cmp(&other.lower)
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.lower == other.lower
    }
}

impl Eq for Name {}

impl Key {
    /// In lower case and without the subsection, for matching.
    pub fn parts(&self) -> (&str, &str) {
        (&self.section, &self.name.lower)
    }

    /// Another key of the same section.
    pub fn sibling(&self, name: &str) -> Self {
        Self {
            name: name.into(),
            ..self.clone()
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.subsection {
            Some(middle) => write!(
                f,
                "{}.{}.{}",
                self.section,
                String::from_utf8_lossy(middle),
                self.name.spelling
            ),
            None => write!(f, "{}.{}", self.section, self.name.spelling),
        }
    }
}

impl Entry {
    /// In the order of the file. `None` if git would refuse it.
    pub fn parse_all(text: &[u8]) -> Option<Vec<Self>> {
        let mut entries = Vec::new();
        let mut have_signs = equals_signs(text)?.into_iter();
        for section in parse(text)?.sections() {
            let header = section.header();
            for (name, value) in section.body() {
                let key = Key {
                    section: header.name().to_string().to_lowercase(),
                    subsection: header.subsection_name().map(|middle| middle.to_vec()),
                    name: name.as_str().into(),
                };
                entries.push(Self {
                    key,
                    value: have_signs.next()?.then(|| value.into()),
                });
            }
        }
        Some(entries)
    }

    /// `None` if one of them can't be written in git's syntax.
    pub fn write_all(entries: &[Self]) -> Option<Vec<u8>> {
        let mut file = File::new(Metadata::api());
        let in_one_section = |one: &Self, next: &Self| {
            one.key.section == next.key.section && one.key.subsection == next.key.subsection
        };
        for group in entries.chunk_by(in_one_section) {
            let key = &group[0].key;
            let mut section = file
                .new_section(&key.section, key.subsection.clone().map(BString::from))
                .ok()?;
            for Self { key, value } in group {
                section
                    .push(&key.name.spelling, value.as_deref().map(BStr::new))
                    .ok()?;
            }
        }
        Some(file.to_bstring().into())
    }

    pub fn is_boolean(&self) -> bool {
        gix_config::Boolean::try_from(BStr::new(self.text())).is_ok()
    }

    pub fn is_true(&self) -> bool {
        let is_it =
            |text: &[u8]| gix_config::Boolean::try_from(BStr::new(text)).is_ok_and(bool::from);
        self.value.as_deref().is_none_or(is_it)
    }

    pub fn text(&self) -> &[u8] {
        self.value.as_deref().unwrap_or_default()
    }
}

/// Gives each key these values in `text`, and leaves the rest of it as it is.
pub(super) fn rewrite(text: &[u8], changes: &[(&Key, Vec<Option<&[u8]>>)]) -> Option<Vec<u8>> {
    // Or what is added would become part of the last line, which may be a comment.
    let ending: &[u8] = match text {
        [.., b'\\'] => b"\n\n",
        [.., b'\\', b'\n'] | [.., b'\\', b'\r', b'\n'] => b"\n",
        [] | [.., b'\n'] => b"",
        _ => b"\n",
    };
    let mut file = parse(&[text, ending].concat())?;
    for (key, values) in changes {
        let middle = key.subsection.as_deref().map(BStr::new);
        let sections = file
            .sections_and_ids_by_name(&key.section)
            .into_iter()
            .flatten();
        let matching: Vec<_> = sections
            .filter(|(section, _)| section.header().subsection_name() == middle)
            .map(|(_, id)| id)
            .collect();
        for id in matching {
            let mut section = file.section_mut_by_id(id)?;
            while section.remove(&key.name.spelling).is_some() {}
            if section.num_values() == 0 && values.is_empty() {
                file.remove_section_by_id(id);
            }
        }
        for value in values {
            let mut section = file.section_mut_or_create_new(&key.section, middle).ok()?;
            section
                .push(&key.name.spelling, value.map(BStr::new))
                .ok()?;
        }
    }
    Some(file.to_bstring().into())
}

/// For each entry, whether it has a `=`. A section tells that only of the last with each name.
fn equals_signs(text: &[u8]) -> Option<Vec<bool>> {
    let mut signs = Vec::new();
    let events = Events::from_bytes(text, None).ok()?;
    // What stands before the first section is no entry.
    for event in events.sections().flat_map(|section| section.body()) {
        match event {
            EventRef::SectionValueName(_) => signs.push(false),
            EventRef::KeyValueSeparator => *signs.last_mut()? = true,
            _ => {}
        }
    }
    Some(signs)
}

fn parse(text: &[u8]) -> Option<File> {
    File::from_bytes_no_includes(text, Metadata::api(), Default::default()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_added_whatever_the_file_ends_in() {
        for end in ["", "\n", " # note", "\\\n"] {
            let text = format!("[a]\nb = 1{end}");
            let key = Entry::parse_all(b"[a] c").unwrap().remove(0).key;
            let new = rewrite(text.as_bytes(), &[(&key, vec![Some(b"2")])]).unwrap();
            let entries = Entry::parse_all(&new).unwrap();
            assert_eq!(
                Vec::from_iter(entries.iter().map(Entry::text)),
                [b"1", b"2"],
                "{end}"
            );
        }
    }

    #[test]
    fn each_entry_of_a_repeated_key_is_bare_or_empty_by_itself() {
        let entries = Entry::parse_all(b"stray\n[a]\nb\nb =\nB \nb = x\n").unwrap();
        let values = Vec::from_iter(entries.iter().map(|it| it.value.as_deref()));
        assert_eq!(values, [None, Some(&b""[..]), None, Some(b"x")]);
    }
}
