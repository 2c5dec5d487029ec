//! The variables of a run. Nothing of cordon's own environment gets in unless it is named.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fmt};

use super::{Planned, Planner, Resolved};
use crate::plan::Access;

/// Hold a bearer token, so no profile or flag can pass them on.
pub const NEVER_PASSED: [&str; 3] = ["CORDON_SERVE_TOKEN", "CORDON_TOKEN", "OMARCHY_MCP_TOKEN"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct VariableName(String);

#[derive(Debug)]
pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn new(planner: &Planner<'_>, planned: &Planned) -> Self {
        let settings = &planner.profile.env;
        let mut this = Self(BTreeMap::new());
        this.set("TERM", "dumb");
        this.set("LANG", "C.UTF-8");
        for (name, value) in env::vars_os() {
            let Some(text) = name.to_str() else { continue };
            let usual = matches!(text, "TERM" | "LANG" | "TZ") || text.starts_with("LC_");
            let listed = settings.pass.iter().any(|listed| listed.0 == text) && !NEVER_PASSED.contains(&text);
            if usual || listed {
                this.set(name, value);
            }
        }
        this.set("USER", planner.account.name());
        this.set("HOME", &planned.home);

        this.set_path(planner.search_path());

        // Set even when no host is allowed, so that a refusal is quick and has a name.
        for name in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"] {
            this.set(name, format!("http://{}", planned.proxy()));
        }
        for name in ["NO_PROXY", "no_proxy"] {
            this.set(name, "localhost,127.0.0.1,::1");
        }
        this.set("NODE_USE_ENV_PROXY", "1");

        for (name, value) in &settings.set {
            this.set(name.as_str(), value);
        }
        for (number, remote) in planner.profile.git.remotes.keys().enumerate() {
            remote
                .rewrites(planned.proxy(), number)
                .into_iter()
                .for_each(|(key, value)| this.add_git_setting(key, value));
        }
        this
    }

    fn add_git_setting(&mut self, key: String, value: String) {
        let count =
            self.0.get(OsStr::new("GIT_CONFIG_COUNT")).and_then(|count| count.to_str()?.parse().ok()).unwrap_or(0_u64);
        self.set(format!("GIT_CONFIG_KEY_{count}"), key);
        self.set(format!("GIT_CONFIG_VALUE_{count}"), value);
        self.set("GIT_CONFIG_COUNT", count.saturating_add(1).to_string());
    }

    pub fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn set_path(&mut self, mut folders: Vec<PathBuf>) {
        folders.retain(|folder| env::join_paths([folder]).is_ok());
        // An empty PATH would stand for the working folder.
        let path = env::join_paths(folders).ok().filter(|path| !path.is_empty());
        self.set("PATH", path.unwrap_or_else(|| "/usr/bin:/bin".into()));
    }

    /// Leaves on the `PATH` only the folders in which no run can have put a program.
    pub fn keep_trusted_path(&mut self, planner: &Planner<'_>, planned: &Planned) {
        let mut path: Vec<_> = self.0.get(OsStr::new("PATH")).into_iter().flat_map(env::split_paths).collect();
        path.retain(|folder| {
            planner.is_trusted_folder(folder) && planned.plan.access(&Resolved::new(folder).path) == Some(Access::Read)
        });
        self.set_path(path);
    }

    pub fn into_pairs(self) -> Vec<(OsString, OsString)> {
        self.0.into_iter().collect()
    }
}

impl Planner<'_> {
    /// cordon's own `PATH`, followed by the profile's additions.
    pub fn search_path(&self) -> Vec<PathBuf> {
        let mut path: Vec<PathBuf> = env::var_os("PATH").iter().flat_map(env::split_paths).collect();
        for folder in self.profile.env.path.iter().flat_map(|spec| self.expand(spec)) {
            if !path.contains(&folder) && folder.is_dir() {
                path.push(folder);
            }
        }
        path
    }

    /// Whether programs in this `PATH` entry can be trusted not to come from a workspace.
    pub fn is_trusted_folder(&self, folder: &Path) -> bool {
        folder.is_absolute() && {
            let Resolved { path, links, .. } = Resolved::new(folder);
            !links.iter().map(|(link, _)| link).chain([&path]).any(|place| self.is_in_a_root(place))
        }
    }
}

impl VariableName {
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

super::serde_as_text!(VariableName);
