//! Paths and globs as profiles write them.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use globset::{Glob, GlobBuilder, GlobMatcher};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::project_folder::ProjectFolder;

/// A path in a profile: absolute, or beginning with `~`, `$workspace` or `$roots`.
#[derive(Clone, Debug, PartialEq, SerializeDisplay, DeserializeFromStr)]
pub struct PathSpec {
    pub anchor: Anchor,
    pub rest: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Anchor {
    Top,
    Home,
    Workspace,
    Roots,
}

const ANCHORS: [(&str, Anchor); 4] = [
    ("", Anchor::Top),
    ("~", Anchor::Home),
    ("$workspace", Anchor::Workspace),
    ("$roots", Anchor::Roots),
];

impl FromStr for PathSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, rest) = text.trim().split_once('/').unwrap_or((text.trim(), ""));
        let anchor = ANCHORS
            .iter()
            .find(|(name, _)| first.eq_ignore_ascii_case(name));
        match anchor {
            Some(&(_, anchor)) if !text.trim().is_empty() && !text.contains('\0') => Ok(Self {
                anchor,
                rest: rest.trim_matches('/').into(),
            }),
            _ => Err(format!(
                "the path {text:?} must start with /, ~, $workspace or $roots"
            )),
        }
    }
}

impl fmt::Display for PathSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match ANCHORS
            .iter()
            .find(|(_, anchor)| *anchor == self.anchor)
            .map_or("", |(name, _)| name)
        {
            name if !name.is_empty() && self.rest.as_os_str().is_empty() => f.write_str(name),
            name => write!(f, "{name}/{}", self.rest.display()),
        }
    }
}

/// A [`PathSpec`] that may hold `*`, `**`, `?`, `[…]` and `{…}`.
#[derive(Clone, Debug, SerializeDisplay, DeserializeFromStr)]
pub struct Pattern {
    /// The part before the first wildcard.
    pub start: PathSpec,
    glob: Option<GlobMatcher>,
    /// The project whose rule it is. `$workspace` then stands for that one alone.
    pub project: Option<Arc<ProjectFolder>>,
}

impl Pattern {
    /// Matches only this absolute path, whatever characters it has.
    pub fn literal(path: &Path) -> Self {
        Self {
            start: PathSpec {
                anchor: Anchor::Top,
                rest: path.strip_prefix("/").unwrap_or(path).to_owned(),
            },
            glob: None,
            project: None,
        }
    }

    pub(super) fn of_project(self, project: &Arc<ProjectFolder>) -> Self {
        Self {
            project: Some(Arc::clone(project)),
            ..self
        }
    }

    /// With its project's folder in the place of `$workspace`, as a profile would write it.
    pub fn spelt_out(mut self) -> Self {
        if let (Some(project), Anchor::Workspace) = (&self.project, self.start.anchor) {
            self.start = Self::literal(&project.place.path.join(&self.start.rest)).start;
            self.start.rest = self.start.rest.components().collect();
        }
        self
    }

    /// How many folders deep beneath its start it can match. `None` if it has no wildcard.
    pub fn depth(&self) -> Option<usize> {
        let text = self.glob.as_ref()?.glob().glob();
        Some(if text.contains("**") {
            usize::MAX
        } else {
            text.split('/').count()
        })
    }

    /// What the last part of every match looks like, if that is plain to see.
    pub fn last_name(&self) -> Option<Glob> {
        let text = self.glob.as_ref()?.glob().glob();
        let (folders, name) = text.rsplit_once('/').unwrap_or(("", text));
        // Each of these can stand for a slash, or hide one.
        let is_plain = !text.contains(['[', '\\'])
            && !name.contains("**")
            && folders.matches('{').count() == folders.matches('}').count();
        Glob::new(name).ok().filter(|_| is_plain)
    }

    /// `rest` is a path beneath the place that `self.start` stands for.
    pub fn matches(&self, rest: &Path) -> bool {
        self.glob.as_ref().is_some_and(|glob| glob.is_match(rest))
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string() && self.project == other.project
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some(wildcard) = text.find(['*', '?', '[', '{']) else {
            return Ok(Self {
                start: text.parse()?,
                glob: None,
                project: None,
            });
        };
        let (start, glob) = text.split_at(
            text[..wildcard]
                .rfind('/')
                .map_or(text.len(), |slash| slash + 1),
        );
        let start = start.parse()?;
        let glob = GlobBuilder::new(glob.trim_end().trim_end_matches('/'))
            .literal_separator(true)
            .build();
        Ok(Self {
            start,
            glob: Some(glob.map_err(|error| error.to_string())?.compile_matcher()),
            project: None,
        })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.glob {
            Some(glob) => write!(
                f,
                "{}/{}",
                self.start.to_string().trim_end_matches('/'),
                glob.glob()
            ),
            None => self.start.fmt(f),
        }
    }
}
