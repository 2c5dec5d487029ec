//! The error of an apply or an undo that has met a change of the host's.

use crate::api::Name;
use crate::api::{Code, Error};
const NAMED_CONFLICTS: usize = 30;

pub fn conflict(mut paths: Vec<Name>) -> Error {
    paths.sort();
    paths.dedup();
    let mut named: Vec<_> = paths
        .iter()
        .take(NAMED_CONFLICTS)
        .map(Name::to_string)
        .collect();
    named.extend(
        (paths.len() > named.len()).then(|| format!("and {} more", paths.len() - named.len())),
    );
    Code::Conflict.because(format_args!(
        "nothing was changed, because the host has changed: {}",
        named.join(", ")
    ))
}
