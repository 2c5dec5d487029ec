//! Something that a run was refused, with what would allow it.

use std::fmt::Display;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Denial {
    pub kind: DenialKind,
    pub target: String,
    pub hint: String,
}

impl Denial {
    pub fn new(kind: DenialKind, target: impl Display, hint: impl Display) -> Self {
        Self {
            kind,
            target: target.to_string(),
            hint: hint.to_string(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DenialKind {
    Network,
    Limit,
    Rename,
    Read,
    Write,
    Publish,
    Git,
    Syscall,
    Credential,
    Package,
    Container,
    Host,
}
