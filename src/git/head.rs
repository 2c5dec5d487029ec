//! Reads where a work tree's `HEAD` is.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::read_text;
use super::repository::Repository;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Head {
    pub branch: Option<String>,
    pub commit: Option<String>,
}

impl Head {
    pub fn read(workspace: &Path) -> Option<Self> {
        let Repository { common, own, .. } = Repository::of_work_tree(workspace)?;
        let text =
            |path: PathBuf| Some(String::from_utf8(read_text(&path)?).ok()?.trim().to_owned());
        let head = text(own.join("HEAD"))?;
        let branch = head
            .strip_prefix("ref: refs/heads/")
            .filter(|name| !name.contains(".."))
            .map(|name| format!("refs/heads/{name}"));
        let commit = match &branch {
            None => Some(head),
            Some(branch) => text(common.join(branch)).or_else(|| {
                let packed = text(common.join("packed-refs"))?;
                packed
                    .lines()
                    .find_map(|line| Some(line.strip_suffix(branch)?.strip_suffix(' ')?.to_owned()))
            }),
        };
        let commit = commit.filter(|name| name.bytes().all(|byte| byte.is_ascii_hexdigit()));
        Some(Self { branch, commit })
    }
}
