//! Subscription logins that are a file. If the broker knows its provider, a run gets placeholders.
//!
//! Otherwise the agent must hold the file itself. A refresh token can often be used only once, so
//! two copies would log each other out. Runs therefore take turns: each borrows the file, and what
//! it has refreshed is checked and written back.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use cordon_policy::config::{Agent, InnerPath, Login};
use cordon_policy::paths::open_plain_file;
use rustix::fs::CWD;
use serde_json::Value;

use super::state::create_file;
use crate::api::{Code, Context, Result};
use crate::net::Subscription;
use crate::store::{LoginLock, Logins};

const MAX_BYTES: u64 = 256 << 10;
const SHORTEST_TOKEN: usize = 32;

pub struct LoginFile {
    agent: String,
    pub settings: Login,
    name: InnerPath,
    logins: Logins,
}

/// The file is in a run's state. Dropping this without [`LoginLease::settle`] leaves that to the
/// next borrower.
pub struct LoginLease {
    file: LoginFile,
    turn: LoginLock,
}

impl LoginFile {
    /// `owner` is the profile under whose name the login is stored.
    pub fn of(owner: &str, agent: &Agent, logins: &Logins) -> Option<Self> {
        let settings = agent.login.clone()?;
        Some(Self {
            agent: owner.to_owned(),
            name: settings.file.clone()?,
            settings,
            logins: logins.clone(),
        })
    }

    pub(super) fn stored(&self) -> Result<String> {
        self.logins.file(&self.agent)?.ok_or_else(|| {
            Code::Unavailable
                .because(format_args!("{} is not logged in", self.agent))
                .fix(format_args!("run `cordon login {}`", self.agent))
        })
    }

    /// Stores the file that the agent's login has left in `state`.
    pub async fn adopt(&self, state: &Path, waiting: impl FnOnce()) -> Result<()> {
        let (text, _) = read_json(&state.join(&self.name.0))?;
        let turn = self.logins.take_turn(&self.agent, waiting).await?;
        turn.on_loan().map(fs::remove_file);
        turn.set_on_loan(None)?;
        self.logins.store_file(&self.agent, &text, &turn)
    }

    /// If the broker holds the tokens.
    pub(super) fn subscription(&self) -> Option<Subscription> {
        let provider = self.settings.provider?;
        Some(Subscription::new(
            &self.agent,
            provider,
            self.logins.clone(),
        ))
    }

    /// Puts the file, or its placeholders, into a run's `state`. For the real one, it waits its
    /// turn.
    pub async fn lend(self, state: &Path, waiting: impl FnOnce()) -> Result<Option<LoginLease>> {
        let copy = state.join(&self.name.0);
        let give = |text: String| {
            create_file(&copy, text.as_bytes(), false).cannot("give the agent its login")
        };
        let Some(subscription) = self.subscription() else {
            let lease = self.take_turn(waiting).await?;
            give(lease.file.stored()?)?;
            lease.turn.set_on_loan(Some(&copy))?;
            return Ok(Some(lease));
        };
        // Without a `provider`, the file itself was lent, and that copy may have the only good token.
        if self.logins.is_lent(&self.agent) {
            self.take_turn(waiting).await?;
        }
        give(subscription.placeholders()?).map(|()| None)
    }

    async fn take_turn(self, waiting: impl FnOnce()) -> Result<LoginLease> {
        let lease = LoginLease {
            turn: self.logins.take_turn(&self.agent, waiting).await?,
            file: self,
        };
        if let Some(note) = lease.take_back()? {
            tracing::warn!("{note}");
        }
        Ok(lease)
    }

    /// A refresh changes values. It drops no part of the file, and keeps the account.
    fn check(&self, before: &Value, after: &Value) -> Result<()> {
        let is_kept = |pointer: &String| before.pointer(pointer) == after.pointer(pointer);
        let has_value = |(key, value): (&String, &Value)| value.is_null() || !after[key].is_null();
        if !before.as_object().into_iter().flatten().all(has_value)
            || !self.settings.unchanged.iter().all(is_kept)
        {
            return Err(Code::Conflict.because("it lacks a part, or is for another account"));
        }
        Ok(())
    }
}

impl LoginLease {
    /// Ends the turn, once no process of the run is left. Returns a note if the file could not be
    /// written back.
    pub fn settle(self) -> Option<String> {
        self.take_back()
            .unwrap_or_else(|error| Some(format!("the refreshed login is not stored yet: {error}")))
    }

    fn take_back(&self) -> Result<Option<String>> {
        let (Self { file, turn }, Some(copy)) = (self, self.turn.on_loan()) else {
            return Ok(None);
        };
        let before = file.stored()?;
        let checked = read_json(&copy).and_then(|(text, after)| {
            file.check(&serde_json::from_str(&before).unwrap_or_default(), &after)
                .map(|()| text)
        });
        if let Ok(after) = &checked
            && *after != before
        {
            file.logins.store_file(&file.agent, after, turn)?;
        }
        remove_copy(&copy);
        turn.set_on_loan(None)?;
        Ok(checked.err().map(|error| {
            format!(
                "{} changed its credential file, and the old one is kept: {error}",
                file.agent
            )
        }))
    }
}

/// The run may have put a link in place of a folder on the way.
fn remove_copy(copy: &Path) {
    if copy.parent().is_some_and(|folder| {
        folder
            .canonicalize()
            .is_ok_and(|real: PathBuf| real == folder)
    }) {
        let _ = fs::remove_file(copy);
    }
}

fn read_json(path: &Path) -> Result<(String, Value)> {
    let mut text = String::new();
    let read =
        open_plain_file(CWD, path).and_then(|file| file.take(MAX_BYTES).read_to_string(&mut text));
    read.cannot("read the agent's credential file")?;
    match serde_json::from_str(&text) {
        Ok(value @ Value::Object(_)) => Ok((text, value)),
        _ => Err(Code::InvalidArgument.because("the agent's credential file is not a JSON object")),
    }
}

/// The last token in what a login printed. One that the terminal's width has broken is joined
/// again.
pub fn find_token(screen: &str, prefix: &str) -> Option<String> {
    let in_token = |character: char| character.is_ascii_alphanumeric() || "-_".contains(character);
    let mut lines = screen[screen.rfind(prefix)?..].lines().map(str::trim);
    let first = lines.next()?;
    let token = match first.split_once(|character| !in_token(character)) {
        Some((token, _)) => token.to_owned(),
        None => [first]
            .into_iter()
            .chain(lines.take_while(|line| !line.is_empty() && line.chars().all(in_token)))
            .collect(),
    };
    (token.len() >= SHORTEST_TOKEN).then_some(token)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_found_whole_or_not_at_all() {
        let body = "a".repeat(30);
        let find = |screen: String| find_token(&screen, "pre-");
        assert_eq!(
            find(format!("Yours:\r\n pre-{body}\r\n b_c\r\n\r\n Keep\r\n")),
            Some(format!("pre-{body}b_c"))
        );
        assert_eq!(
            find(format!("pre-{body} is yours\nKeep")),
            Some(format!("pre-{body}"))
        );
        assert_eq!(find("tokens look like pre-…".into()), None);
    }
}
