//! Finds profiles by name, among the shipped ones and the user's, and follows `extends`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use super::document::nearest;
use super::{Document, Origins, Profile};
use crate::api::{Code, Context, Error, Result};
use crate::host;

const MAX_DEPTH: usize = 16;
const BASE: &str = "base";

macro_rules! shipped {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../profiles/", $name, ".toml")))),*]
    };
}
const SHIPPED: &[(&str, &str)] = &shipped!(
    "base", "command", "readonly", "online", "files", "observe", "manage", "mcp", "packages",
    "claude", "codex", "gemini", "grok", "hermes", "opencode"
);

/// Is shown each file of a profile with its own rules, the one that extends it last.
type Note<'a> = &'a mut dyn FnMut(&Document, &Profile);

#[derive(Debug, Default)]
pub struct Catalog {
    user: BTreeMap<String, PathBuf>,
}

impl Catalog {
    /// Notes which files `folder` holds. None is read before it is needed.
    pub fn scan(folder: &Path) -> Result<Self> {
        let mut catalog = Self::default();
        let entries = match host::list(folder, &host::Names::All) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(catalog),
            other => other.cannot(format_args!("list {}", folder.display()))?,
        };
        for (name, _) in entries.iter() {
            let path = folder.join(name);
            let name = name.to_string_lossy().to_lowercase();
            // Editors keep lock and swap files under names with a leading dot.
            let Some(name) = name
                .strip_suffix(".toml")
                .filter(|name| !name.starts_with('.'))
            else {
                continue;
            };
            if let Some(twin) = catalog.user.insert(name.trim().to_owned(), path) {
                let message = format!("two files in {} are the profile {name}", folder.display());
                return Err(Code::InvalidArgument
                    .because(message)
                    .fix(format_args!("remove or rename {}", twin.display())));
            }
        }
        Ok(catalog)
    }

    pub fn names(&self) -> BTreeSet<&str> {
        SHIPPED
            .iter()
            .map(|(name, _)| *name)
            .chain(self.user.keys().map(String::as_str))
            .collect()
    }

    pub fn user_file(&self, name: &str) -> Option<&Path> {
        self.user.get(name).map(PathBuf::as_path)
    }

    pub fn user_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.user.values()
    }

    pub fn get(&self, name: &str) -> Result<Profile> {
        self.get_noting(name, &mut |_, _| ())
    }

    /// The files that make up the profile `name`.
    pub fn origins(&self, name: &str) -> Result<Origins> {
        let mut origins = Origins::default();
        let mut note =
            |document: &Document, rules: &Profile| origins.add(document.path.display(), rules);
        self.get_noting(name, &mut note)?;
        Ok(origins)
    }

    fn get_noting(&self, name: &str, note: Note<'_>) -> Result<Profile> {
        let name = name.trim().to_lowercase();
        let document = self.find(&name)?.ok_or_else(|| self.unknown(&name))?;
        self.merge(name, &document, 0, note)
    }

    /// The profile that `file` would be if it stood among the user's.
    pub fn check(&self, file: &Path) -> Result<Profile> {
        let name = file
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase();
        self.merge(name, &Document::read(file)?, 0, &mut |_, _| ())
    }

    fn find(&self, name: &str) -> Result<Option<Document>> {
        self.user
            .get(name)
            .map_or_else(|| Ok(shipped(name)), |path| Document::read(path).map(Some))
    }

    fn merge(
        &self,
        name: String,
        document: &Document,
        depth: usize,
        note: Note<'_>,
    ) -> Result<Profile> {
        let profile = Profile {
            name,
            ..document.parse()?
        };
        let (parent, offset) = match &profile.extends {
            Some(parent) => (parent.get_ref().trim().to_lowercase(), parent.span().start),
            None if profile.name == BASE => {
                note(document, &profile);
                return Ok(profile);
            }
            None => (BASE.to_owned(), 0),
        };
        if depth == MAX_DEPTH {
            return Err(document.error_at(
                offset,
                format_args!("`extends` goes in a circle, or more than {MAX_DEPTH} deep"),
            ));
        }
        // A file that extends its own name adds to the shipped profile of that name.
        let found = if parent == profile.name {
            shipped(&parent)
        } else {
            self.find(&parent)?
        };
        let found = found.ok_or_else(|| document.error_at(offset, self.unknown(&parent)))?;
        let mut merged = self.merge(parent, &found, depth + 1, note)?;
        note(document, &profile);
        merged.extend(profile);
        Ok(merged)
    }

    pub fn unknown(&self, name: &str) -> Error {
        let others = self.names().into_iter().filter(|other| *other != name);
        let nearest = nearest(name, others).unwrap_or(BASE);
        Code::NotFound.because(format_args!(
            "there is no profile `{name}`; the nearest is `{nearest}`"
        ))
    }
}

fn shipped(name: &str) -> Option<Document> {
    let (_, text) = SHIPPED.iter().find(|(shipped, _)| *shipped == name)?;
    Some(Document {
        path: format!("shipped profile {name}").into(),
        text: (*text).to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_in_profiles_is_shipped_and_sets_no_limit_that_needs_a_cgroup() {
        let on_disk =
            Catalog::scan(&Path::new(env!("CARGO_MANIFEST_DIR")).join("profiles")).unwrap();
        assert_eq!(on_disk.user.len(), SHIPPED.len());
        for name in on_disk.names() {
            assert_eq!(
                Catalog::default()
                    .get(name)
                    .unwrap()
                    .limits
                    .needing_cgroup(),
                None
            );
        }
    }
}
