//! The names of jobs, requests and checkpoints: a prefix, a dash and eight hexadecimal digits.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::text::KEYWORD;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal, $noun:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
        #[serde(into = "String", try_from = "String")]
        #[schemars(extend("format" = KEYWORD))]
        pub struct $name(#[schemars(with = "String")] pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}{:08x}", $prefix, self.0)
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                parse(text, $prefix, $noun).map(Self)
            }
        }

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.to_string()
            }
        }
    };
}

id!(
    /// `j-` and eight hexadecimal digits.
    JobId, "j-", "job"
);
id!(RequestId, "r-", "request");
id!(CheckpointId, "cp-", "checkpoint");

fn parse(text: &str, prefix: &str, noun: &str) -> Result<u32, String> {
    text.trim()
        .to_ascii_lowercase()
        .strip_prefix(prefix)
        .filter(|digits| digits.len() == 8)
        .and_then(|digits| u32::from_str_radix(digits, 16).ok())
        .ok_or_else(|| format!("{text:?} is not a {noun} id; they look like {prefix}3fa91c07"))
}
