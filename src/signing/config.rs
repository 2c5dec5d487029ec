//! What the user's git config says about signatures.
//!
//! Git on the host reads it, so that conditional includes count as they do for the user. Listing a
//! config runs nothing that the config names.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use bstr::ByteSlice;
use cordon_policy::config::output_within;
use cordon_policy::planner::PlanContext;

use crate::api::{Code, Context, Result};

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct SigningConfig {
    /// The system's and the user's keys. A repository's can choose neither a program nor a key.
    own: BTreeMap<String, String>,
    /// The keys of every config, as git goes by them.
    all: BTreeMap<String, String>,
}

impl SigningConfig {
    /// As it holds for the repository of `git_dir`. It blocks.
    pub fn read(context: &PlanContext, git_dir: Option<&Path>) -> Result<Self> {
        let git = context.trusted_program("git");
        let mut git =
            Command::new(git.ok_or_else(|| Code::Unavailable.because("there is no git"))?);
        git.args(["config", "--list", "--show-scope", "--null"]);
        git.env_remove("GIT_DIR")
            .envs(git_dir.map(|folder| ("GIT_DIR", folder)));
        let output = output_within(git.current_dir("/").stderr(Stdio::null()), TIMEOUT);
        let output = output.cannot("read git's config")?;
        if !output.status.success() {
            let error = Code::Unavailable.because("git can't read its config");
            return Err(error.fix("see `git config --list`"));
        }
        let mut this = Self {
            own: BTreeMap::new(),
            all: BTreeMap::new(),
        };
        let mut fields = output.stdout.split_str("\0").map(ByteSlice::to_str_lossy);
        while let Some((scope, entry)) = fields.next().zip(fields.next()) {
            let (key, value) = entry.split_once('\n').unwrap_or((&entry, "true"));
            this.all.insert(key.into(), value.into());
            if ["system", "global"].contains(&&*scope) {
                this.own.insert(key.into(), value.into());
            }
        }
        Ok(this)
    }

    /// Whether any config wants each `commit` or `tag` signed.
    pub fn asks_for(&self, kind: &str) -> bool {
        let is_set = |key| {
            self.all
                .get(&format!("{kind}.{key}"))
                .is_some_and(|it| is_true(it))
        };
        is_set("gpgsign") || is_set("forcesignannotated")
    }

    /// Whether it is the user's own config that asks for signed commits, and that has their key.
    pub fn is_users_wish(&self) -> bool {
        self.get("commit.gpgsign").is_some_and(is_true) && self.require_own_key().is_ok()
    }

    /// A run can have written a repository's config. But to sign with another key than the one that
    /// it names would be wrong too.
    pub(super) fn require_own_key(&self) -> Result<()> {
        let differs = |key: &&str| self.all.get(*key) != self.own.get(*key);
        let Some(key) = ["user.signingkey", "gpg.format"].into_iter().find(differs) else {
            return Ok(());
        };
        Err(Code::NotAllowed.because(format_args!(
            "the repository's own config sets {key}, which cordon takes only from ~/.gitconfig or a file that it includes, as with `includeIf`"
        )))
    }

    /// `key` is in lower case.
    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.own
            .get(key)
            .map(String::as_str)
            .filter(|it| !it.is_empty())
    }

    /// The user, as a committer's line has it: `Name <address>`.
    pub fn identity(&self) -> Option<String> {
        let part = |name: &str| {
            let variable = format!("GIT_COMMITTER_{}", name.to_uppercase());
            let of = |section: &str| self.get(&format!("{section}.{name}")).map(String::from);
            std::env::var(variable)
                .ok()
                .or(of("committer"))
                .or(of("user"))
        };
        let address = part("email").or(std::env::var("EMAIL").ok())?;
        Some(format!("{} <{}>", part("name")?.trim(), address.trim()))
    }
}

fn is_true(value: &str) -> bool {
    let is_word = |word: &&str| value.eq_ignore_ascii_case(word);
    ["true", "yes", "on"].iter().any(is_word) || value.parse().is_ok_and(|number: i64| number != 0)
}
