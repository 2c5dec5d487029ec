//! `[network]` in the config: how cordon's own connections get through a company's network.

use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_with::DeserializeFromStr;

use super::hosts::{Host, Target, split_port};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UpstreamNetwork {
    pub proxy: Option<Proxy>,
    pub no_proxy: Vec<Bypass>,
    pub ca_file: Option<String>,
}

#[derive(Clone, Debug, DeserializeFromStr)]
pub struct Proxy {
    pub target: Target,
    login: Option<Login>,
}

#[derive(Clone, Debug)]
struct Login {
    /// As the config spells it, and with its escapes undone.
    password: [SecretString; 2],
    /// The user and password, as Basic authentication has them.
    encoded: SecretString,
}

/// An entry of `no_proxy`, as the variable of that name has them.
#[derive(Clone, Debug, DeserializeFromStr)]
pub struct Bypass {
    hosts: Hosts,
    port: Option<u16>,
}

#[derive(Clone, Debug)]
enum Hosts {
    All,
    Addresses(IpNet),
    /// This name, and all beneath it.
    Domain(String),
    Beneath(String),
}

impl UpstreamNetwork {
    /// The proxy through which `target` is reached, if any.
    pub fn proxy_for(&self, target: &Target) -> Option<&Proxy> {
        // To the proxy, that would mean the proxy's own machine.
        let is_here = matches!(target.host, Host::Address(address) if address.is_loopback());
        let is_direct = is_here || self.no_proxy.iter().any(|entry| entry.matches(target));
        self.proxy.as_ref().filter(|_| !is_direct)
    }
}

impl Proxy {
    /// The value for `Proxy-Authorization`.
    pub fn authorization(&self) -> Option<String> {
        Some(format!("Basic {}", self.encoded_login()?.expose_secret()))
    }

    pub fn encoded_login(&self) -> Option<&SecretString> {
        self.login.as_ref().map(|login| &login.encoded)
    }
    /// Each form in which its password could show.
    pub fn secrets(&self) -> impl Iterator<Item = &SecretString> {
        self.login
            .iter()
            .flat_map(|login| login.password.iter().chain([&login.encoded]))
            .filter(|secret| !secret.expose_secret().is_empty())
    }
}

impl FromStr for Proxy {
    type Err = &'static str;

    /// No error quotes `text`, which may hold a password.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        if !scheme.eq_ignore_ascii_case("http") {
            return Err("a proxy's address must start with http://, also for HTTPS hosts");
        }
        let (login, address) = rest.rsplit_once('@').unzip();
        let target = Target::parse(address.unwrap_or(rest).trim_end_matches('/'), 80)
            .map_err(|_| "a proxy's address is like http://USER:PASSWORD@proxy.example.com:3128")?;
        let login = login.map(|login| {
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            let [user, decoded] =
                [user, password].map(|part| Vec::from_iter(percent_decode_str(part)));
            Login {
                password: [
                    password.into(),
                    String::from_utf8_lossy(&decoded).as_ref().into(),
                ],
                encoded: BASE64_STANDARD.encode([user, decoded].join(&b':')).into(),
            }
        });
        Ok(Self { target, login })
    }
}

impl Bypass {
    fn matches(&self, target: &Target) -> bool {
        let is_listed = match (&self.hosts, &target.host) {
            (Hosts::All, _) => true,
            (Hosts::Addresses(range), Host::Address(address)) => range.contains(address),
            (Hosts::Domain(domain), Host::Name(name)) if name == domain => true,
            (Hosts::Domain(domain) | Hosts::Beneath(domain), host) => host.is_beneath(domain),
            (Hosts::Addresses(_), Host::Name(_)) => false,
        };
        is_listed && self.port.is_none_or(|port| port == target.port)
    }
}

impl FromStr for Bypass {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = split_port(text.trim())?;
        let domain = host.strip_prefix("*.").or(host.strip_prefix('.'));
        let hosts = if host == "*" {
            Hosts::All
        } else if let Ok(range) = host.parse() {
            Hosts::Addresses(range)
        } else {
            match domain.unwrap_or(host).parse()? {
                Host::Name(name) if domain.is_some() => Hosts::Beneath(name),
                Host::Name(name) => Hosts::Domain(name),
                Host::Address(address) => Hosts::Addresses(address.into()),
            }
        };
        Ok(Self { hosts, port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_direct(entry: &str, target: &str) -> bool {
        let network = UpstreamNetwork {
            proxy: "proxy.example.com:3128".parse().ok(),
            no_proxy: vec![entry.parse().unwrap()],
            ca_file: None,
        };
        let target = Target::parse(target, 443).unwrap();
        network.proxy_for(&target).is_none()
    }

    #[test]
    fn no_proxy_takes_the_usual_forms() {
        for (entry, direct, proxied) in [
            ("*.Example.com ", "a.example.com:22", "example.com"),
            (".example.com", "a.b.example.com", "notexample.com"),
            ("example.com", "example.com:80", "example.org"),
            ("example.com", "www.example.com", "notexample.com"),
            ("example.com:8443", "example.com:8443", "example.com"),
            ("10.0.0.0/8", "10.1.2.3:5432", "203.0.113.7"),
            ("fd00::/8", "[fd00::1]:22", "[2001:db8::1]:22"),
            ("*:22", "example.com:22", "example.com"),
            ("example.org", "localhost:5432", "example.com"),
        ] {
            assert!(is_direct(entry, direct), "{entry} {direct}");
            assert!(!is_direct(entry, proxied), "{entry} {proxied}");
        }
    }

    #[test]
    fn a_password_may_hold_any_character() {
        for address in [
            "HTTP://me:p%40s%2Fs@example.com:8/",
            "me:p@s/s@example.com:8",
        ] {
            let proxy: Proxy = address.parse().unwrap();
            assert_eq!(proxy.target.to_string(), "example.com:8");
            assert_eq!(proxy.authorization().unwrap(), "Basic bWU6cEBzL3M=");
            assert!(!format!("{proxy:?}").contains("p@s"));
        }
    }
}
