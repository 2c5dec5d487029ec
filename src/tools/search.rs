//! `file_search`.

use cordon_policy::config::AccessLevel;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::target::{Target, Use};
use super::{Effect, Tool};
use crate::api::JobId;
use crate::api::files::{FileAction, Match, Matches, Search};
use crate::api::{Code, Result};
use crate::broker::Call;

const MAX_CONTEXT_LINES: usize = 100;
/// The matches before a page are held in memory, to find where it begins.
const MAX_OFFSET: usize = 100_000;

/// Finds lines by regular expression, or without pattern, files by glob. Prefer it to grep or find
/// in exec. It skips ignored and binary files.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileSearch {
    pattern: Option<String>,
    /// A folder or file. Default: the first root.
    path: Option<String>,
    /// Such as *.rs, src/**/*.{c,h} or !*.lock
    glob: Option<String>,
    ignore_case: Option<bool>,
    /// Lines around each match.
    context: Option<usize>,
    /// How many matches earlier pages had.
    offset: Option<usize>,
    /// Use this review job's view.
    job_id: Option<JobId>,
}

#[derive(Serialize, JsonSchema)]
pub struct Found {
    matches: Vec<Line>,
    truncated: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct Line {
    path: String,
    /// From 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    /// It does not match, but is near a line that does.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    context: bool,
}

impl Tool for FileSearch {
    type Output = Found;
    const STANDS_FOR: &[&str] = &["file_read"];
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Found> {
        call.obey("file_read")?;
        if self.offset > Some(MAX_OFFSET) {
            return Err(Code::TooLarge
                .because(format_args!("`offset` is more than {MAX_OFFSET}"))
                .fix("narrow the search"));
        }
        let mut search = Search {
            pattern: self.pattern,
            glob: self.glob,
            ignore_case: self.ignore_case.unwrap_or(false),
            context: self.context.unwrap_or(0).min(MAX_CONTEXT_LINES),
            offset: self.offset.unwrap_or(0),
            base: call.roots()?.first().to_owned(),
            also: Vec::new(),
            secrets: call.settings.redactor.spellings(),
        };
        let describe = || {
            let [pattern, glob] =
                [&search.pattern, &search.glob].map(|text| text.as_deref().unwrap_or_default());
            format!("Pattern: {pattern:?}\nGlob: {glob:?}")
        };
        let path = self.path.unwrap_or_default();
        let target = Target::of_job(call, self.job_id, &path, Use::Read, describe).await?;
        if path.is_empty() {
            search.also = target.further_projects().map(Into::into).collect();
        }
        // Unlike a write, it can be cut short at any point, unless a view must be given back.
        let operation = target.operate(call, FileAction::Search(search));
        let found: Matches = match target.is_in_view() {
            true => operation.await?,
            false => call.unless_cancelled(operation).await??,
        };
        let note =
            |trouble| format!("not every file could be searched to its end, such as {trouble}");
        Ok(Found {
            matches: found.matches.into_iter().map(Line::from).collect(),
            truncated: found.truncated,
            notes: found.unfinished.into_iter().map(note).collect(),
        })
    }
}

impl From<Match> for Line {
    fn from(found: Match) -> Self {
        let (line, text) = found.line.unzip();
        Self {
            path: found.path,
            line,
            text,
            context: found.is_context,
        }
    }
}
