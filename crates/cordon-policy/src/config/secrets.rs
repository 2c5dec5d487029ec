//! Fetches the secrets that the config names. They live in the broker and nowhere else.

use std::collections::{BTreeMap, BTreeSet};

use std::process::{Command, Stdio};
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::file::SecretSource;
use super::subprocess::output_within;
use super::{Account, Config, Document, VariableName};
use crate::api::{Code, Context, Result};

/// Long enough to type a passphrase.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct Secrets(BTreeMap<VariableName, SecretString>);

/// In the clear, for another of cordon's own processes.
impl Serialize for Secrets {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, it)| (name, it.expose_secret())))
    }
}

impl<'de> Deserialize<'de> for Secrets {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let all = BTreeMap::<_, String>::deserialize(deserializer)?.into_iter();
        Ok(Self(all.map(|(name, it)| (name, it.into())).collect()))
    }
}

impl Secrets {
    /// Fetches each of `names` as `[secrets]` says, or else from the environment if it is there.
    pub fn load<'a>(
        config: &Config,
        account: &Account,
        names: impl Iterator<Item = &'a VariableName>,
    ) -> Result<Self> {
        let mut values = BTreeMap::new();
        for name in names.collect::<BTreeSet<_>>() {
            let value = fetch(
                config
                    .secrets
                    .get(name)
                    .unwrap_or(&SecretSource::Env(name.clone())),
                config,
                account,
            );
            values.insert(
                name,
                value.map_err(|error| {
                    error
                        .code
                        .because(format_args!("the secret {name}: {error}"))
                })?,
            );
        }
        let trimmed = values
            .iter()
            .map(|(name, value)| (*name, value.trim()))
            .filter(|(_, value)| !value.is_empty());
        Ok(Self(
            trimmed
                .map(|(name, value)| (name.clone(), value.into()))
                .collect(),
        ))
    }

    /// Those of `names` that can be fetched.
    pub fn load_available<'a>(
        config: &Config,
        account: &Account,
        names: impl Iterator<Item = &'a VariableName>,
    ) -> Self {
        let distinct: BTreeSet<_> = names.collect();
        let each = distinct
            .into_iter()
            .filter_map(|name| Self::load(config, account, [name].into_iter()).ok());
        Self(each.flat_map(|one| one.0).collect())
    }

    pub fn get(&self, name: &VariableName) -> Option<&SecretString> {
        self.0.get(name)
    }

    pub fn values(&self) -> impl Iterator<Item = &SecretString> {
        self.0.values()
    }
}

fn fetch(source: &SecretSource, config: &Config, account: &Account) -> Result<String> {
    match source {
        SecretSource::Given(value) => Ok(value.expose_secret().to_owned()),
        SecretSource::Env(name) => Ok(name.value().unwrap_or_default()),
        SecretSource::File(path) => Ok(Document::read(&config.path(path, account))?.text),
        SecretSource::Command(words) => {
            let (program, args) = words
                .split_first()
                .ok_or_else(|| Code::InvalidArgument.because("its command is empty"))?;
            // Away from any workspace, whose files a program might take for its config.
            let mut command = Command::new(account.absolute(program, "".as_ref()));
            command.args(args).current_dir("/").stderr(Stdio::inherit());
            let output = output_within(&mut command, COMMAND_TIMEOUT)
                .cannot(format_args!("run {program}"))?;
            if !output.status.success() {
                return Err(Code::Unavailable
                    .because(format_args!("{program} ended with {}", output.status)));
            }
            Ok(String::from_utf8_lossy(&output.stdout).into_owned())
        }
    }
}
