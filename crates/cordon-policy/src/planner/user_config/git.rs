//! Copies one of the user's git configs, and the files that it leads to.
//!
//! Those copies go into the set-up folder, and the config is rewritten to name them there. So git
//! itself still decides which conditional includes apply.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cordon_sandbox::plan::SETUP_FOLDER;

use super::scrub::Scrubber;
use super::{FileCopy, Reader};
use crate::git::{Entry, OPTIONAL, expand_path};
use crate::host;
use crate::paths::Resolved;

/// Git's own limit.
const MAX_DEPTH: usize = 10;
const MAX_COPIES: usize = 100;
const WITHHELD: &[u8] =
    b"echo 'cordon has withheld this command, since it seems to hold a secret' >&2; false";

/// What a key's value is the path of.
#[derive(Clone, Copy, PartialEq)]
enum Named {
    Config,
    Text,
    Folder,
}

pub(super) struct GitCopier<'a, 'r> {
    reader: &'a mut Reader<'r>,
    scrubber: &'a Scrubber<'a>,
    depth: usize,
    /// Whether it only wants to know where the config leads.
    is_tracing: bool,
}

impl<'a, 'r> GitCopier<'a, 'r> {
    pub fn new(reader: &'a mut Reader<'r>, scrubber: &'a Scrubber<'a>) -> Self {
        Self {
            reader,
            scrubber,
            depth: 0,
            is_tracing: false,
        }
    }

    /// `text` is that of the config at `path`. `None` if it can't be parsed.
    pub fn copy(&mut self, path: &Path, text: &[u8]) -> Option<Vec<u8>> {
        let real = Resolved::new(path).path;
        let is_users_own = self.is_tracing || !self.reader.writable.holds(&real);
        let home = self.reader.context.account().home.path.clone();
        let mut entries = Vec::new();
        let mut required = Vec::new();
        for mut entry in Entry::parse_all(text)?
            .into_iter()
            .filter_map(|entry| self.scrub(entry))
            .collect::<Vec<_>>()
        {
            if let ("includeif", Some(condition)) =
                (entry.key.section.as_str(), &mut entry.key.subsection)
            {
                *condition = absolute_condition(condition, &real, &home);
            }
            if let Some((kind, mut named)) = named_path(&entry, path, &home) {
                if is_users_own {
                    named = self.follow(kind, named);
                } else {
                    self.trace(kind, named.clone());
                    self.reader.found.unfollowed.push(named.clone());
                }
                let mark = Some(OPTIONAL).filter(|mark| entry.text().starts_with(mark));
                entry.value =
                    Some([mark.unwrap_or_default(), named.as_os_str().as_bytes()].concat());
            }
            // Git passes over a filter that fails, and would then store what that was to keep out.
            if entry.key.section == "filter" && entry.text() == WITHHELD {
                required.push(Entry {
                    key: entry.key.sibling("required"),
                    value: None,
                });
            }
            entries.push(entry);
        }
        entries.append(&mut required);
        self.reader
            .found
            .git_keys
            .extend(entries.iter().map(|entry| entry.key.clone()));
        Entry::write_all(&entries)
    }

    fn scrub(&self, mut entry: Entry) -> Option<Entry> {
        // As in `[url "https://TOKEN@example.com/"]`. In a condition, a user's name says where it
        // applies.
        if let Some(middle) = &mut entry.key.subsection
            && let Ok(text) = str::from_utf8(middle)
            && (entry.key.section != "includeif" || has_password(text))
        {
            *middle = self.scrubber.without_sign_in(text).into_bytes();
        }
        let path = entry.key.to_string();
        if !self.scrubber.admits(&path, &entry.key.name.spelling) || !self.scrubber.keeps(&path) {
            return None;
        }
        if let Some(value) = &mut entry.value {
            let text = String::from_utf8_lossy(value);
            let Some(clean) = self.scrubber.value(&text) else {
                // A command must fail and say why, not go missing.
                *value = match entry.key.section.as_str() {
                    "filter" => WITHHELD.to_vec(),
                    "alias" => [b"!", WITHHELD].concat(),
                    _ => return None,
                };
                return Some(entry);
            };
            // Otherwise it stays as it is, in whatever encoding.
            if clean != text {
                *value = clean.into_bytes();
            }
        }
        Some(entry)
    }

    /// Returns the path by which a run finds `named`.
    fn follow(&mut self, kind: Named, named: PathBuf) -> PathBuf {
        if kind == Named::Folder {
            self.grant_folder(&named);
            return named;
        }
        if self.depth == MAX_DEPTH || self.reader.found.git_copies.len() >= MAX_COPIES {
            self.reader
                .note_left_out(&named, "the includes go in a circle, or are too many");
            return "/dev/null".into();
        }
        let Some((source, text)) = self.reader.read(&named) else {
            return named;
        };
        self.depth += 1;
        let content = match kind {
            Named::Config => self.copy(&named, &text),
            _ => Some(
                self.reader
                    .context
                    .settings
                    .redactor
                    .part(&text, 0..text.len()),
            ),
        };
        self.depth -= 1;
        let Some(content) = content else {
            self.reader.note_unparsed(&named);
            return named;
        };
        let copies = &mut self.reader.found.git_copies;
        let name = named.file_name().unwrap_or_default().display();
        let place = PathBuf::from(format!("{SETUP_FOLDER}/git/{}-{name}", copies.len()));
        copies.push((
            place.clone(),
            FileCopy {
                source: Some(source),
                content,
            },
        ));
        place
    }

    /// Notes the sources that a run elsewhere would get through `named`, and copies none.
    fn trace(&mut self, kind: Named, named: PathBuf) {
        let found = std::mem::take(&mut self.reader.found);
        self.is_tracing = true;
        self.follow(kind, named);
        self.is_tracing = false;
        let traced = std::mem::replace(&mut self.reader.found, found);
        self.reader.found.sources.extend(traced.sources);
    }

    fn grant_folder(&mut self, named: &Path) {
        let Some(folder) = self.reader.resolve(named) else {
            return;
        };
        self.reader.found.git_grants.push(named.to_owned());
        // Git passes over a hook that is a link to nowhere, and says nothing.
        for folder in [folder.join("hooks"), folder] {
            let entries = host::entries(&folder).into_iter();
            for link in entries.filter(|entry| host::is_link(entry) && host::is_file(entry)) {
                self.reader.found.sources.push(Resolved::new(&link));
                self.reader.found.git_grants.push(link);
            }
        }
    }
}

/// The paths that a repository's own config leads to. None is granted, since the config lies in a
/// root.
pub fn unfollowed_in(config: &Path, entries: &[Entry], home: &Path) -> Vec<PathBuf> {
    let named = entries
        .iter()
        .filter_map(|entry| named_path(entry, config, home));
    named.map(|(_, path)| path).collect()
}

/// A path that starts at the work tree needs no care, and gives `None`.
fn named_path(entry: &Entry, config: &Path, home: &Path) -> Option<(Named, PathBuf)> {
    let kind = match entry.key.parts() {
        ("include" | "includeif", "path") => Named::Config,
        ("core", "excludesfile" | "attributesfile") | ("commit", "template") => Named::Text,
        ("core", "hookspath") | ("init", "templatedir") => Named::Folder,
        _ => return None,
    };
    let mut path = expand_path(entry.text(), home);
    if kind == Named::Config && !entry.text().is_empty() {
        path = config.with_file_name(path);
    }
    path.is_absolute().then_some((kind, path))
}

/// A copy lies elsewhere than `config`, and a run's `$HOME` may be another folder than `home`.
fn absolute_condition(condition: &[u8], config: &Path, home: &Path) -> Vec<u8> {
    let folder = config.parent().unwrap_or(config);
    for kind in ["gitdir:", "gitdir/i:"] {
        for (start, meant) in [("~/", home), ("./", folder)] {
            if let Some(rest) = condition.strip_prefix(format!("{kind}{start}").as_bytes()) {
                return [kind.as_bytes(), meant.as_os_str().as_bytes(), b"/", rest].concat();
            }
        }
    }
    condition.to_vec()
}

fn has_password(address: &str) -> bool {
    let sign_in = address
        .split_once("://")
        .and_then(|(_, rest)| rest.split_once('@'));
    sign_in.is_some_and(|(user, _)| user.contains(':'))
}
