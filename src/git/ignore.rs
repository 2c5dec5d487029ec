//! Whether a repository's own ignore files match a path of the host's.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch};

use super::read_text;
use super::repository::Repository;

/// Reads each file once. So it answers the same after a run that has changed them.
#[derive(Clone, Default)]
pub struct Ignores(HashMap<PathBuf, Vec<Pattern>>);

impl Ignores {
    /// Those that it has tried to read.
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.0.keys()
    }

    /// Judges `path` by itself, not by the folders above it.
    pub fn matches(&mut self, repository: &Repository, path: &Path, is_folder: bool) -> bool {
        let folders = path
            .ancestors()
            .skip(1)
            .take_while(|folder| folder.starts_with(&repository.top));
        let files = folders.map(|folder| (folder.join(".gitignore"), folder));
        // The nearest file decides, and in it the last line that matches.
        for (file, base) in files.chain([(
            repository.common.join("info/exclude"),
            repository.top.as_path(),
        )]) {
            let relative = path
                .strip_prefix(base)
                .unwrap_or(path)
                .as_os_str()
                .as_bytes();
            let name_start = memchr::memrchr(b'/', relative).map(|slash| slash + 1);
            let fits = |pattern: &&Pattern| {
                let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
                pattern.matches_repo_relative_path(
                    relative.into(),
                    name_start,
                    Some(is_folder),
                    Case::Sensitive,
                    mode,
                )
            };
            if let Some(pattern) = self
                .0
                .entry(file)
                .or_insert_with_key(|file| read(file))
                .iter()
                .rfind(fits)
            {
                return !pattern.is_negative();
            }
        }
        false
    }

    /// Whether `file`, or a folder that holds it, is ignored.
    pub fn covers(&mut self, repository: &Repository, file: &Path) -> bool {
        let mut places = file
            .ancestors()
            .take_while(|place| *place != repository.top);
        places.any(|place| self.matches(repository, place, place != file))
    }

    /// The repository's `info/exclude`, with a line added for each of `files`, which start at the
    /// top.
    pub fn exclude_with(repository: &Repository, files: &[PathBuf]) -> Option<Vec<u8>> {
        let mut text = read_text(&repository.common.join("info/exclude"))?;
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
        Some(text)
    }
}

fn read(file: &Path) -> Vec<Pattern> {
    let text = read_text(file).unwrap_or_default();
    gix_ignore::parse(&text, false)
        .map(|(pattern, ..)| pattern)
        .collect()
}
