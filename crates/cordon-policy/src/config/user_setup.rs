//! The tables of a profile that say how the user's own set-up reaches a run: `[settings]` and
//! `[installs]`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use gix_ignore::glob::wildmatch;
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::patterns::{Anchor, PathSpec};

/// The user's settings for other programs. A run gets copies without the secrets.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct UserSettings {
    /// The names that hold a secret, in any file.
    pub secret: Names,
    /// Those of cordon's own variables that are settings.
    pub variables: Names,
    /// The tables whose keys the user has named, so that `secret` says nothing of them.
    pub name_tables: Names,
    pub files: BTreeMap<UserPath, SettingsFile>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SettingsFile {
    pub format: SettingsFormat,
    /// Where the user's file may be instead. The first of these that exists is taken.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub from: Vec<Location>,
    /// If there are any, no other key is copied.
    #[serde(default, skip_serializing_if = "Names::is_empty")]
    pub keep: Names,
    #[serde(default, skip_serializing_if = "Names::is_empty")]
    pub drop: Names,
    /// Text that the copy starts with, whether or not the user has the file.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub defaults: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SettingsFormat {
    /// The files that it leads to are copied too.
    Git,
    /// `key = value` lines, perhaps under `[headings]`.
    Ini,
    /// Java's. A space can stand for the `=`.
    Properties,
    Toml,
    Yaml,
    Xml,
    /// Groovy or Kotlin.
    Script,
    /// It has no keys.
    Text,
    /// None of it is copied.
    Withheld,
}

/// Where runs can install programs. What they write is kept for the workspace, as in a cache.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Installs {
    pub folders: Vec<PathSpec>,
    /// Links in the run's home, each with its target. They lead an installer's records into one of
    /// the folders.
    pub links: BTreeMap<UserPath, PathBuf>,
}

/// Names with `*` for any text. Letter case does not count.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Names(Vec<String>);

/// A path that starts with `/` or `~`, and has no `..`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct UserPath {
    /// Relative if it starts at the home folder.
    path: PathBuf,
}

#[derive(Clone, Debug, SerializeDisplay, DeserializeFromStr)]
pub enum Location {
    Path(UserPath),
    /// `$NAME/rest`, which starts at the value of one of cordon's variables.
    Variable(String, PathBuf),
    /// `$(name)/rest`, which starts at the real file of a program on the user's `PATH`.
    Program(String, PathBuf),
}

impl UserSettings {
    pub(super) fn add_secrets(&mut self, other: &Self) {
        self.secret.0.extend_from_slice(&other.secret.0);
    }

    pub(super) fn extend(&mut self, child: Self) {
        self.secret.0.extend(child.secret.0);
        self.variables.0.extend(child.variables.0);
        self.name_tables.0.extend(child.name_tables.0);
        self.files.extend(child.files);
    }
}

impl Installs {
    pub(super) fn extend(&mut self, child: Self) {
        self.folders.extend(child.folders);
        self.links.extend(child.links);
    }
}

impl Names {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, name: &str) -> bool {
        let mode = wildmatch::Mode::IGNORE_CASE;
        self.0
            .iter()
            .any(|pattern| wildmatch(pattern.trim().into(), name.into(), mode))
    }
}

impl UserPath {
    pub fn join(&self, name: &OsStr) -> Self {
        Self {
            path: self.path.join(name),
        }
    }

    pub fn has_wildcard(&self) -> bool {
        self.path.as_os_str().as_encoded_bytes().contains(&b'*')
    }

    /// With `home` for the `~`.
    pub fn under(&self, home: &Path) -> PathBuf {
        home.join(&self.path)
    }
}

impl FromStr for UserPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let PathSpec { anchor, rest } = text.parse()?;
        let is_plain = rest.file_name().is_some()
            && rest
                .components()
                .all(|part| matches!(part, Component::Normal(_)));
        match anchor {
            Anchor::Home if is_plain => Ok(Self { path: rest }),
            Anchor::Top if is_plain => Ok(Self {
                path: Path::new("/").join(rest),
            }),
            _ => Err(format!(
                "the path {text:?} must start with / or ~/, and have no `..`"
            )),
        }
    }
}

impl fmt::Display for UserPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.under(Path::new("~")).display().fmt(f)
    }
}

impl FromStr for Location {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some(named) = text.trim().strip_prefix('$') else {
            return text.parse().map(Self::Path);
        };
        let (name, rest) = named.split_once('/').unwrap_or((named, ""));
        Ok(
            match name
                .strip_prefix('(')
                .and_then(|name| name.strip_suffix(')'))
            {
                Some(program) => Self::Program(program.into(), rest.into()),
                None => Self::Variable(name.into(), rest.into()),
            },
        )
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (start, rest) = match self {
            Self::Path(path) => return path.fmt(f),
            Self::Variable(name, rest) => (format!("${name}"), rest),
            Self::Program(name, rest) => (format!("$({name})"), rest),
        };
        PathBuf::from_iter(Path::new(&start).iter().chain(rest))
            .display()
            .fmt(f)
    }
}
