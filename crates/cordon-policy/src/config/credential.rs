//! `[credentials.NAME]` in a profile: which requests get the secret `NAME`.

use std::fmt;
use std::str::FromStr;

use http::header::AUTHORIZATION;
use http::{HeaderName, Method};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use sha2::{Digest, Sha256};

use super::hosts::HostRule;
use super::url_path::PathPattern;
use super::variable::VariableName;

/// The user that goes with a token where the client needs one. Most forges take any.
pub const TOKEN_USER: &str = "x-access-token";

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Credential {
    #[serde(deserialize_with = "named_hosts")]
    pub hosts: Vec<HostRule>,
    /// Empty for all, as is `methods`.
    #[serde(
        default,
        deserialize_with = "non_empty",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub paths: Vec<PathPattern>,
    #[serde(
        default,
        deserialize_with = "non_empty",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub methods: Vec<HttpMethod>,
    #[serde(default)]
    pub header: Header,
}

#[derive(Clone, Debug, PartialEq, SerializeDisplay, DeserializeFromStr)]
pub struct HttpMethod(pub Method);

#[derive(Clone, Debug, PartialEq, SerializeDisplay, DeserializeFromStr)]
pub struct Header(pub HeaderName);

/// What a run holds instead of the secret `name`. It is the same in every run, so a file that one
/// run has written it into works in the next.
pub fn placeholder(name: &VariableName) -> String {
    format!(
        "cordon-placeholder-{}",
        hex::encode(&Sha256::digest(name.as_str())[..6])
    )
}

fn non_empty<'de, D: Deserializer<'de>, T: Deserialize<'de>>(list: D) -> Result<Vec<T>, D::Error> {
    Some(Vec::deserialize(list)?)
        .filter(|list| !list.is_empty())
        .ok_or_else(|| D::Error::custom("with this list empty, no request would get the secret"))
}

fn named_hosts<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<HostRule>, D::Error> {
    let hosts: Vec<HostRule> = non_empty(list)?;
    let is_open_to_all = |host: &HostRule| match host {
        HostRule::Anywhere(_) => true,
        HostRule::Beneath(domain, _) => !domain.contains('.'),
        HostRule::Exactly(_) => false,
    };
    if hosts.iter().any(is_open_to_all) {
        return Err(D::Error::custom(
            "with a host like * or *.com, a run could send the secret to anyone; name the API's hosts",
        ));
    }
    Ok(hosts)
}

impl FromStr for HttpMethod {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_uppercase();
        let method = name.parse().ok().filter(|_| !name.contains('*'));
        method
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not an HTTP method; leave `methods` out for all"))
    }
}

impl fmt::Display for HttpMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Default for Header {
    fn default() -> Self {
        Self(AUTHORIZATION)
    }
}

impl FromStr for Header {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = |_| format!("{text:?} is not the name of an HTTP header");
        text.trim().parse().map(Self).map_err(invalid)
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
