//! The names of environment variables.

use std::fmt;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

/// Hold a bearer token, so no profile or flag can pass them on.
pub const NEVER_PASSED: [&str; 3] = ["CORDON_SERVE_TOKEN", "CORDON_TOKEN", "OMARCHY_MCP_TOKEN"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct VariableName(String);

impl VariableName {
    /// What it is set to in cordon's own environment, unless that is nothing.
    pub fn value(&self) -> Option<String> {
        // As a client, Hermes passes the reference on as it is if the variable is not set.
        let is_set = |value: &String| !value.is_empty() && *value != format!("${{{self}}}");
        std::env::var(self.as_str()).ok().filter(is_set)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for VariableName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            name if name.is_empty() || name.contains(['=', '\0']) => {
                Err(format!("{text:?} is not the name of a variable"))
            }
            name => Ok(Self(name.to_owned())),
        }
    }
}

impl fmt::Display for VariableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
