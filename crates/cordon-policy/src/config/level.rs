//! How much a client may do.

use std::fmt;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

/// Each level includes those before it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr,
)]
pub enum AccessLevel {
    None,
    Observe,
    Manage,
    Exec,
}

impl AccessLevel {
    const NAMES: [(Self, &str); 4] = [
        (Self::None, "none"),
        (Self::Observe, "observe"),
        (Self::Manage, "manage"),
        (Self::Exec, "exec"),
    ];
}

impl FromStr for AccessLevel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = Self::NAMES
            .into_iter()
            .find(|(_, name)| text.trim().eq_ignore_ascii_case(name));
        named
            .map(|(level, _)| level)
            .ok_or_else(|| format!("{text:?} is not none, observe, manage or exec"))
    }
}

impl fmt::Display for AccessLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}
