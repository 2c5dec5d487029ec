//! Makes copies of the user's settings for other programs, without the secrets.
//!
//! `[settings]` in the profile says which files and keys. `mounts/user.rs` puts the copies in place.

mod formats;
mod git;
mod scrub;

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use gix_ignore::glob::wildmatch;
use regex_lite::Regex;
use rustix::fs::CWD;

use self::git::GitCopier;
pub use self::git::unfollowed_in;
use self::scrub::{Scrubber, has_any, pattern};
use super::context::PlanContext;
use super::remembered::SettingsId;
use super::trust::Writable;
use crate::config::{
    Document, Location, NEVER_PASSED, SettingsFile, SettingsFormat, Standing, UserPath,
};
use crate::git::{Key, MAX_TEXT_BYTES};
use crate::host::{self, Memo};
use crate::paths::{Resolved, read_plain_file, without_dots};

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

#[derive(Default, PartialEq)]
pub struct Dotfiles {
    /// Each with its place in a run.
    pub copies: Vec<(UserPath, FileCopy)>,
    /// Files among the user's tools that hold a secret, each with the content to show instead.
    pub covers: Vec<(Resolved, Vec<u8>)>,
    /// Every file and folder that the copies are made from or would be, present or not.
    pub sources: Vec<Resolved>,
    /// What git's config leads to, each with its place in the set-up folder.
    pub git_copies: Vec<(PathBuf, FileCopy)>,
    /// The hooks and templates that git's config leads to.
    pub git_grants: Vec<PathBuf>,
    /// What a git config names that a run could have written. It applies only if it is in view.
    pub unfollowed: Vec<PathBuf>,
    /// The keys that git's config sets, under any condition.
    pub git_keys: BTreeSet<Key>,
    pub variables: Vec<(String, String)>,
    pub notes: Vec<String>,
}

#[derive(PartialEq)]
pub struct FileCopy {
    /// The file that it is made from, if there is one. It holds no links.
    pub source: Option<PathBuf>,
    pub content: Vec<u8>,
}

struct Reader<'a> {
    context: &'a PlanContext,
    writable: &'a Writable,
    found: Dotfiles,
}

impl Dotfiles {
    pub fn get(context: &PlanContext, writable: &Writable) -> Arc<Self> {
        static MEMO: Memo<(SettingsId, String, Standing, Writable), Arc<Dotfiles>> = Memo::new();
        let key = (
            SettingsId::of(&context.settings),
            context.profile.name.clone(),
            context.standing.clone(),
            writable.clone(),
        );
        let read = || {
            let mut reader = Reader {
                context,
                writable,
                found: Self::default(),
            };
            for (place, rules) in &context.profile.settings.files {
                reader.copy_entry(place, rules);
            }
            reader.copy_variables();
            Arc::new(reader.found)
        };
        MEMO.get(key, read).0
    }
}

impl Reader<'_> {
    /// A folder stands for the files directly in it.
    fn copy_entry(&mut self, place: &UserPath, rules: &SettingsFile) {
        if place.has_wildcard() || rules.format == SettingsFormat::Withheld {
            let pattern = place.under(&self.context.account().home.path);
            for path in self.matches(&pattern) {
                self.cover(&path, rules);
            }
            return;
        }
        let path = self.locate(place, rules);
        if !host::is_folder(&path) {
            return self.copy_file(&path, place, rules);
        }
        let folder = self.resolve(&path);
        let entries = folder.and_then(|folder| host::list(&folder, &host::Names::All).ok());
        for (name, _) in entries.unwrap_or_default().iter() {
            self.copy_file(&path.join(name), &place.join(name), rules);
        }
    }

    /// The paths that `pattern` stands for, in which a `*` is any part of one name.
    fn matches(&mut self, pattern: &Path) -> Vec<PathBuf> {
        let mut found = vec![PathBuf::new()];
        for part in pattern {
            let part_bytes = part.as_encoded_bytes();
            if !part_bytes.contains(&b'*') {
                found.iter_mut().for_each(|path| path.push(part));
                continue;
            }
            let fits = |entry: &PathBuf| {
                let name = entry.file_name().unwrap_or_default().as_encoded_bytes();
                wildmatch(part_bytes.into(), name.into(), wildmatch::Mode::empty())
            };
            let entries = found.iter().flat_map(|folder| host::entries(folder));
            found = entries.filter(fits).collect();
        }
        found.retain(|path| host::exists(path));
        found
    }

    /// For a file that a run sees where it is. One that can't be read or parsed is shown empty.
    fn cover(&mut self, path: &Path, rules: &SettingsFile) {
        let file = Resolved::new(path);
        let original = read_plain_file(CWD, &file.path, MAX_TEXT_BYTES).ok();
        let text = original.as_deref().and_then(Document::decode);
        let scrubber = Scrubber::new(self.context, Some(rules));
        let copy = text
            .as_ref()
            .and_then(|text| formats::copy(rules.format, text, &scrubber));
        if copy.is_none() || copy != text {
            let content = rules.defaults.clone() + &copy.unwrap_or_default();
            self.found.covers.push((file, content.into()));
        }
    }

    fn copy_file(&mut self, path: &Path, place: &UserPath, rules: &SettingsFile) {
        let scrubber = Scrubber::new(self.context, Some(rules));
        let (source, text) = self.read(path).unzip();
        if source.is_none() && rules.defaults.is_empty() {
            return;
        }
        let text = text.unwrap_or_default();
        let content = match rules.format {
            SettingsFormat::Git => GitCopier::new(self, &scrubber).copy(path, &text),
            format => Document::decode(&text)
                .and_then(|text| formats::copy(format, &text, &scrubber))
                .map(String::into_bytes),
        };
        let content = content.map(|own| [rules.defaults.as_bytes(), &own].concat());
        if let (Some(source), Some(Ok(settings))) =
            (&source, content.as_deref().map(str::from_utf8))
            && has_any(settings, &[".pem", ".crt", ".cer"])
            && has_any(
                settings,
                &["~/", &self.context.account().home.path.to_string_lossy()],
            )
            && !self.writable.holds(source)
        {
            self.copy_certificates_named_in(settings);
        }
        match content {
            Some(content) => self
                .found
                .copies
                .push((place.clone(), FileCopy { source, content })),
            None => {
                // The original may lie among the user's tools.
                self.found.covers.push((Resolved::new(path), Vec::new()));
                self.note_unparsed(path);
            }
        }
    }

    /// Where the user's own shell would have the program look.
    fn locate(&mut self, place: &UserPath, rules: &SettingsFile) -> PathBuf {
        let account = self.context.account();
        for location in &rules.from {
            if let Some(path) = self
                .path_of(location)
                .filter(|path| path.is_absolute() && host::exists(path))
            {
                return path;
            }
        }
        let usual = place.under(&account.home.path);
        match usual.strip_prefix(account.home.path.join(".config")) {
            Ok(rest) => account.config_home().join(rest),
            Err(_) => usual,
        }
    }

    fn path_of(&mut self, location: &Location) -> Option<PathBuf> {
        let (start, rest) = match location {
            Location::Path(path) => return Some(path.under(&self.context.account().home.path)),
            Location::Variable(name, rest) => (PathBuf::from(env::var_os(name)?), rest),
            Location::Program(name, rest) => {
                let mut candidates = self
                    .context
                    .settings
                    .search_path
                    .iter()
                    .map(|folder| folder.join(name));
                let program = Resolved::new(
                    &candidates.find(|file| file.is_absolute() && host::exists(file))?,
                );
                if self.writable.holds_a_link_to(&program) || self.writable.holds(&program.path) {
                    return None;
                }
                (program.path, rest)
            }
        };
        Some(without_dots(&start.join(rest)))
    }

    /// A company's registry often has an authority of its own. Certificates are public, but the
    /// same file may hold a key.
    fn copy_certificates_named_in(&mut self, settings: &str) {
        static PATH: LazyLock<Regex> =
            LazyLock::new(|| pattern(r#"[\s='">](~?/[^\s'"<>=]+\.(?:pem|crt|cer))\b"#));
        for found in PATH.captures_iter(settings) {
            let Ok(place) = found[1].parse::<UserPath>() else {
                continue;
            };
            let path = place.under(&self.context.account().home.path);
            // The system's bundle is large, and in view anyway.
            let is_users = path.starts_with(&self.context.account().home.path);
            let Some((source, text)) = is_users.then(|| self.read(&path)).flatten() else {
                continue;
            };
            let text = String::from_utf8_lossy(&text);
            let blocks = text
                .split(BEGIN)
                .skip(1)
                .filter_map(|rest| rest.split_once(END));
            let content: String = blocks
                .map(|(body, _)| format!("{BEGIN}{body}{END}\n"))
                .collect();
            self.found.copies.push((
                place,
                FileCopy {
                    source: Some(source),
                    content: content.into(),
                },
            ));
        }
    }

    /// Where `path` leads, and what is in that file.
    fn read(&mut self, path: &Path) -> Option<(PathBuf, Vec<u8>)> {
        let source = self.resolve(path)?;
        // A device such as /dev/null is a usual way to say that there is no file.
        if !host::is_file(&source) {
            return None;
        }
        match read_plain_file(CWD, &source, MAX_TEXT_BYTES) {
            Ok(text) => Some((source, text)),
            Err(error) => {
                self.note_left_out(path, &error.to_string());
                None
            }
        }
    }

    /// Where `path` leads, if anything is there that may be shown.
    fn resolve(&mut self, path: &Path) -> Option<PathBuf> {
        let exists = host::exists(path);
        let source = Resolved::near(&self.context.account().home.path, path);
        self.found.sources.push(source.clone());
        if !exists {
            return None;
        }
        if self.writable.holds_a_link_to(&source) {
            self.note_left_out(path, "it goes through a link that a run could have made");
        } else if self.context.is_private(&source.path) {
            self.note_left_out(path, "it is one of cordon's own files");
        } else {
            return Some(source.path);
        }
        None
    }

    fn copy_variables(&mut self) {
        let scrubber = Scrubber::new(self.context, None);
        let listed = &self.context.profile.settings.variables;
        for (name, value) in env::vars_os() {
            if let (Some(name), Some(value)) = (name.to_str(), value.to_str())
                && listed.matches(name)
                && !NEVER_PASSED.contains(&name)
                && scrubber.admits(name, name)
                && let Some(value) = scrubber.value(value)
            {
                self.found.variables.push((name.to_owned(), value));
            }
        }
    }

    /// The parser's error is not passed on, since it would quote the file.
    fn note_unparsed(&mut self, path: &Path) {
        self.note_left_out(
            path,
            "it can't be parsed, so its secrets can't be taken out",
        );
    }

    fn note_left_out(&mut self, path: &Path, reason: &str) {
        self.found.notes.push(format!(
            "this run does not get {}: {reason}",
            path.display()
        ));
    }
}
