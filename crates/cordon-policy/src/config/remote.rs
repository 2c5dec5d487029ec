//! A git repository that runs reach through the broker.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::hosts::Origin;

/// Begins the path of a request to the proxy that is meant for one of these.
pub const GIT_ROUTE: &str = "/git/";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct Remote {
    pub origin: Origin,
    /// With no slash at either end. It ends in `.git` if the profile wrote that.
    pub path: String,
}

impl Remote {
    pub fn bare_path(&self) -> &str {
        self.path.strip_suffix(".git").unwrap_or(&self.path)
    }

    /// The settings that make git send each of this repository's addresses to `proxy`, as remote
    /// `number`.
    pub fn rewrites(&self, proxy: SocketAddr, number: usize) -> [(String, String); 3] {
        let host = &self.origin.target.host;
        let path = self.bare_path();
        [
            format!("{}/{path}", self.origin),
            format!("git@{host}:{path}"),
            format!("ssh://git@{host}/{path}"),
        ]
        .map(|address| {
            (
                format!("url.http://{proxy}{GIT_ROUTE}{number}/{path}.insteadOf"),
                address,
            )
        })
    }
}

impl FromStr for Remote {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || {
            "a remote is an address like https://git.example.com/me/app, with no user or password"
                .to_owned()
        };
        let (scheme, rest) = text.trim().split_once("://").ok_or_else(invalid)?;
        let (host, path) = rest
            .trim_end_matches('/')
            .split_once('/')
            .ok_or_else(invalid)?;
        let is_plain = |part: &str| {
            !matches!(part, "" | "." | "..")
                && part
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-._~%+".contains(&byte))
        };
        if host.contains('@') || !path.split('/').all(is_plain) {
            return Err(invalid());
        }
        Ok(Self {
            origin: format!("{scheme}://{host}").parse()?,
            path: path.to_owned(),
        })
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.origin, self.path)
    }
}
