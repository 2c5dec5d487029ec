//! How far a caller has read a job's output.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::text::KEYWORD;

/// Callers only pass it back.
#[derive(Clone, Copy, Debug, Default, PartialEq, SerializeDisplay, DeserializeFromStr)]
pub struct Cursor {
    pub stdout: u64,
    pub stderr: u64,
    /// Into an agent's stored steps.
    pub steps: u64,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "c-{}-{}", self.stdout, self.stderr)?;
        match self.steps {
            0 => Ok(()),
            steps => write!(f, "-{steps}"),
        }
    }
}

impl FromStr for Cursor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let mut offsets = text.trim().strip_prefix("c-")?.splitn(3, '-');
            Some(Self {
                stdout: offsets.next()?.parse().ok()?,
                stderr: offsets.next()?.parse().ok()?,
                steps: offsets.next().unwrap_or("0").parse().ok()?,
            })
        };
        parse().ok_or_else(|| format!("{text:?} is not the `cursor` of a job's result"))
    }
}

impl JsonSchema for Cursor {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Cursor".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "string", "format": KEYWORD })
    }
}
