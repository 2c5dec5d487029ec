//! Which of an agent's credentials is to be used.

use cordon_policy::config::{Agent, Api, ApiKey, Profile, Secrets};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use super::LoginFile;
use crate::api::{Code, Result};
use crate::store::Logins;

/// The strings in a credential file that are long enough to be tokens.
const SHORTEST_TOKEN: usize = 20;

pub enum Credential<'a> {
    NotNeeded,
    /// Stays in the broker, which adds it to each request.
    Key {
        api: &'a Api,
        key: &'a ApiKey,
        value: SecretString,
    },
    /// Goes into the sandbox, unless the broker knows its provider.
    File(LoginFile),
}

impl<'a> Credential<'a> {
    /// A configured key comes first, then what `cordon login` has stored.
    pub fn find(profile: &'a Profile, secrets: &Secrets, logins: &Logins) -> Result<Self> {
        let name = &profile.name;
        let agent = profile.agent()?;
        let keys = || {
            agent
                .api
                .iter()
                .flat_map(|api| api.keys.iter().map(move |key| (api, key)))
        };
        if let Some((api, key, value)) =
            keys().find_map(|(api, key)| Some((api, key, secrets.get(&key.secret)?)))
        {
            return Ok(Self::Key {
                api,
                key,
                value: value.clone(),
            });
        }
        let token_key = keys().find(|(_, key)| key.token_prefix.is_some());
        // A login is not lent to a profile that would send it elsewhere.
        let shares_login = |other: &Agent| {
            other.login == agent.login
                && token_key.is_none_or(|(api, key)| other.sends(&key.secret, api.upstream_of(key)))
        };
        for owner in profile.agent_names(shares_login) {
            if let (Some((api, key)), Some(token)) = (token_key, logins.token(owner)?) {
                return Ok(Self::Key {
                    api,
                    key,
                    value: token.trim().into(),
                });
            }
            if let (Some(file), Some(_)) =
                (LoginFile::of(owner, agent, logins), logins.file(owner)?)
            {
                return Ok(Self::File(file));
            }
        }

        let names: Vec<_> = keys().map(|(_, key)| key.secret.as_str()).collect();
        let login = agent
            .login
            .as_ref()
            .map(|_| format!("run `cordon login {name}`"));
        let key = (!names.is_empty()).then(|| {
            format!(
                "set {} in cordon's environment or under [secrets]",
                names.join(" or ")
            )
        });
        match login.into_iter().chain(key).collect::<Vec<_>>() {
            ways if ways.is_empty() => Ok(Self::NotNeeded),
            ways => Err(Code::Unavailable
                .because(format_args!("{name} has no credentials"))
                .fix(ways.join(", or "))),
        }
    }

    /// What must be redacted from the agent's output.
    pub fn secrets(&self) -> Result<Vec<String>> {
        fn collect(value: Value, found: &mut Vec<String>) {
            match value {
                Value::String(text)
                    if text.len() >= SHORTEST_TOKEN && !text.starts_with("http") =>
                {
                    found.push(text)
                }
                Value::Array(items) => items.into_iter().for_each(|item| collect(item, found)),
                Value::Object(fields) => fields
                    .into_iter()
                    .for_each(|(_, field)| collect(field, found)),
                _ => {}
            }
        }
        let mut found = Vec::new();
        match self {
            Self::NotNeeded => {}
            Self::Key { value, .. } => found.push(value.expose_secret().to_owned()),
            Self::File(file) => collect(
                serde_json::from_str(&file.stored()?).unwrap_or_default(),
                &mut found,
            ),
        }
        Ok(found)
    }
}
