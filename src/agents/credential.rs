//! Which key an agent is to use, and the placeholder that it gets instead.

use secrecy::SecretString;

use crate::egress::Relay;
use crate::policy::{Api, ApiKey, Config, Environment, Origin, Planned, Profile, Secrets};
use crate::wire::{Code, Result};

const PLACEHOLDER: &str = "placeholder-cordon-adds-the-real-key";

pub struct Credential<'a> {
    api: &'a Api,
    key: &'a ApiKey,
    value: &'a SecretString,
    upstream: &'a Origin,
}

impl<'a> Credential<'a> {
    /// `None` for an agent that needs no key.
    pub fn find(profile: &'a Profile, config: &'a Config, secrets: &'a Secrets) -> Result<Option<Self>> {
        let Some(api) = &profile.agent()?.api else { return Ok(None) };
        let Some((key, value)) = api.keys.iter().find_map(|key| Some((key, secrets.get(&key.secret)?))) else {
            let names: Vec<_> = api.keys.iter().map(|key| key.secret.as_str()).collect();
            let error = Code::Unavailable.because(format_args!("{} has no credentials", profile.name));
            return Err(error.fix(format_args!(
                "set {} in cordon's environment, or under [secrets] in its config",
                names.join(" or ")
            )));
        };
        let configured = config.agents.get(profile.name.as_str()).and_then(|agent| agent.upstream.as_ref());
        Ok(Some(Self { api, key, value, upstream: configured.unwrap_or(&api.upstream) }))
    }

    /// Points the agent at the relay, and returns that.
    pub fn connect(self, planned: &Planned, environment: &mut Environment) -> Result<Relay> {
        environment.set(self.key.secret.as_str(), PLACEHOLDER);
        environment.set(self.api.url_env.as_str(), format!("http://{}", planned.relay()));
        Relay::new(self.upstream.clone(), &self.key.header, self.value)
    }
}
