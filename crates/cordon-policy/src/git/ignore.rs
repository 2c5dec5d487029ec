//! Ignore files, as git reads them.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch};

use super::read_text;
use super::repository::Repository;
use crate::host;

/// The lines of one ignore file.
#[derive(Clone)]
pub struct IgnoreFile {
    /// The folder at which its patterns start.
    base: PathBuf,
    patterns: Vec<Pattern>,
    case: Case,
}

impl IgnoreFile {
    pub fn read(file: &Path, base: &Path, ignores_case: bool) -> Self {
        // Git follows no link to a file of the work tree.
        let is_refused = file.parent() == Some(base) && host::is_link(file);
        let text = read_text(file).filter(|_| !is_refused).unwrap_or_default();
        Self::parse(text, base, ignores_case)
    }

    pub fn parse(mut text: Vec<u8>, base: &Path, ignores_case: bool) -> Self {
        // As git does, so that a last line that ends in a carriage return loses it.
        text.push(b'\n');
        let lines = gix_ignore::parse(&text, false);
        Self {
            base: base.to_owned(),
            patterns: lines.map(|(pattern, ..)| pattern).collect(),
            case: if ignores_case {
                Case::Fold
            } else {
                Case::Sensitive
            },
        }
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Whether it ignores `path`, by the last line that matches. `None` if none does.
    pub fn verdict(&self, path: &Path, is_folder: bool) -> Option<bool> {
        let fits = |pattern: &&Pattern| self.fits(pattern, path, is_folder);
        let last = self.patterns.iter().rfind(fits)?;
        Some(!last.is_negative())
    }

    /// Without the lines that ignore everything in `folder`, such as `out/**`. One that ignores
    /// everything at `top` as well stays: such a repository lists what it wants.
    pub fn opened_for(&self, folder: &Path, top: Option<&Path>) -> Self {
        let stays = |pattern: &&Pattern| {
            let empties = |folder: &Path| self.fits(pattern, &folder.join("\u{1}"), false);
            pattern.is_negative()
                || !empties(folder)
                || (top == Some(&self.base) && empties(&self.base))
        };
        Self {
            base: self.base.clone(),
            patterns: self.patterns.iter().filter(stays).cloned().collect(),
            case: self.case,
        }
    }

    fn fits(&self, pattern: &Pattern, path: &Path, is_folder: bool) -> bool {
        let base = self.base.as_os_str().as_bytes();
        let relative = path
            .as_os_str()
            .as_bytes()
            .strip_prefix(base)
            .unwrap_or_default();
        let relative = relative.strip_prefix(b"/").unwrap_or(relative);
        let name_start = memchr::memrchr(b'/', relative).map(|slash| slash + 1);
        let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
        pattern.matches_repo_relative_path(
            relative.into(),
            name_start,
            Some(is_folder),
            self.case,
            mode,
        )
    }
}

/// Reads each file once.
#[derive(Clone, Default)]
pub struct Ignores {
    files: HashMap<PathBuf, IgnoreFile>,
    /// If so, it reads no more. A run then can't hide a folder by writing a rule.
    pub is_frozen: bool,
}

impl Ignores {
    /// Judges `path` by itself, not by the folders above it.
    pub fn matches(&mut self, repository: &Repository, path: &Path, is_folder: bool) -> bool {
        let folders = path
            .ancestors()
            .skip(1)
            .take_while(|folder| folder.starts_with(&repository.top));
        let exclude = (repository.common.join("info/exclude"), &*repository.top);
        let files = folders.map(|folder| (folder.join(".gitignore"), folder));
        // The nearest file decides.
        let verdict = files.chain([exclude]).find_map(|(file, base)| {
            let read = |file: &PathBuf| IgnoreFile::read(file, base, false);
            let file = match self.is_frozen {
                true => self.files.get(&file)?,
                false => self.files.entry(file).or_insert_with_key(read),
            };
            file.verdict(path, is_folder)
        });
        verdict == Some(true)
    }

    /// Whether `file`, or a folder that holds it, is ignored.
    pub fn covers(&mut self, repository: &Repository, file: &Path) -> bool {
        let mut places = file
            .ancestors()
            .take_while(|place| *place != repository.top);
        places.any(|place| self.matches(repository, place, place != file))
    }

    /// The `text` of an `info/exclude`, with a line added for each of `files`, which start at the
    /// top.
    pub fn exclude_with(mut text: Vec<u8>, files: &[PathBuf]) -> Vec<u8> {
        for file in files {
            text.extend(b"\n/");
            for &byte in file.as_os_str().as_bytes() {
                match byte {
                    // No pattern can spell a line break.
                    b'\n' | b'\r' => text.push(b'?'),
                    b'\\' | b'*' | b'?' | b'[' | b' ' => text.extend([b'\\', byte]),
                    _ => text.push(byte),
                }
            }
        }
        text.push(b'\n');
        text
    }
}
