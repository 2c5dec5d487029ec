//! The network allow-list: which hosts and ports a rule stands for.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

const DEFAULT_PORT: u16 = 443;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    /// In lower case, without a final dot.
    Name(String),
    Address(IpAddr),
}

/// Where a connection is meant to go.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

/// `HOST`, `*.DOMAIN` or `*`, each with an optional `:PORT`.
#[derive(Clone, Debug, PartialEq, SerializeDisplay, DeserializeFromStr)]
pub enum HostRule {
    Exactly(Target),
    /// Any name beneath this domain, though not the domain itself.
    Beneath(String, u16),
    Anywhere(u16),
}

impl HostRule {
    pub fn matches(&self, target: &Target) -> bool {
        self.port() == target.port && self.covers(&target.host)
    }

    /// Whether it allows `host`, on its own port.
    pub fn covers(&self, host: &Host) -> bool {
        match self {
            Self::Exactly(listed) => listed.host == *host,
            Self::Beneath(domain, _) => host.is_beneath(domain),
            Self::Anywhere(_) => true,
        }
    }

    /// The same, but `*` does not count.
    pub fn names(&self, host: &Host) -> bool {
        !matches!(self, Self::Anywhere(_)) && self.covers(host)
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Exactly(Target { port, .. }) | Self::Beneath(_, port) | Self::Anywhere(port) => {
                *port
            }
        }
    }

    /// The one address that this rule names, if it is that kind of rule.
    pub fn address(&self) -> Option<SocketAddr> {
        match self {
            Self::Exactly(Target {
                host: Host::Address(address),
                port,
            }) => Some(SocketAddr::new(*address, *port)),
            _ => None,
        }
    }
}

impl Host {
    pub fn is_beneath(&self, domain: &str) -> bool {
        matches!(self, Self::Name(name) if name.strip_suffix(domain).is_some_and(|labels| labels.ends_with('.')))
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let bare = text
            .strip_prefix('[')
            .and_then(|text| text.strip_suffix(']'))
            .unwrap_or(&name);
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        let is_label = |label: &str| {
            // A hint puts the name in a command, where it must not pass for a flag.
            (1..=63).contains(&label.len())
                && !text.starts_with('-')
                && label
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        if name == "localhost" {
            Ok(Self::Address(Ipv4Addr::LOCALHOST.into()))
        } else if name.len() <= 253 && name.split('.').all(is_label) {
            Ok(Self::Name(name))
        } else {
            Err(format!("{text:?} is not a host name or an address"))
        }
    }
}

impl Target {
    /// Parses `HOST` or `HOST:PORT`.
    pub fn parse(text: &str, default_port: u16) -> Result<Self, String> {
        let (host, port) = split_port(text)?;
        Ok(Self {
            host: host.parse()?,
            port: port.unwrap_or(default_port),
        })
    }
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        Self {
            host: Host::Address(address.ip().to_canonical()),
            port: address.port(),
        }
    }
}

pub(super) fn split_port(text: &str) -> Result<(&str, Option<u16>), String> {
    match text.rsplit_once(':') {
        // The colons of an IPv6 address are no port, unless it is in brackets.
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => match port.parse() {
            Ok(port @ 1..) => Ok((host, Some(port))),
            _ => Err(format!("{text:?} does not end in a port from 1 to 65535")),
        },
        _ => Ok((text, None)),
    }
}

impl FromStr for HostRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('/') {
            return Err(format!(
                "{text:?} is not a host; write one like example.com or example.com:8443"
            ));
        }
        let (host, port) = split_port(text.trim())?;
        let port = port.unwrap_or(DEFAULT_PORT);
        match host.strip_prefix("*.").map(str::parse) {
            None if host == "*" => Ok(Self::Anywhere(port)),
            None => Ok(Self::Exactly(Target {
                host: host.parse()?,
                port,
            })),
            Some(Ok(Host::Name(domain))) => Ok(Self::Beneath(domain, port)),
            Some(_) => Err(format!(
                "{text:?} needs a domain after the *, as in *.example.com"
            )),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host {
            Host::Address(address) => SocketAddr::new(address, self.port).fmt(f),
            Host::Name(ref name) => write!(f, "{name}:{}", self.port),
        }
    }
}

impl fmt::Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exactly(target) => target.fmt(f),
            Self::Beneath(domain, port) => write!(f, "*.{domain}:{port}"),
            Self::Anywhere(port) => write!(f, "*:{port}"),
        }
    }
}

/// A scheme, host and port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct Origin {
    pub tls: bool,
    pub target: Target,
}

impl Origin {
    /// The value of a `Host` header for it.
    pub fn authority(&self) -> String {
        let full = self.target.to_string();
        full.strip_suffix(if self.tls { ":443" } else { ":80" })
            .unwrap_or(&full)
            .to_owned()
    }
}

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().trim_end_matches('/').to_ascii_lowercase();
        let origin = match lower.split_once("://") {
            Some((scheme @ ("https" | "http"), host)) if !host.contains('/') => {
                let tls = scheme == "https";
                Self {
                    tls,
                    target: Target::parse(host, if tls { 443 } else { 80 })?,
                }
            }
            _ => {
                return Err(format!(
                    "{text:?} is not an origin; write one like https://example.com, with no path"
                ));
            }
        };
        if !origin.tls
            && !matches!(origin.target.host, Host::Address(address) if address.is_loopback())
        {
            return Err(format!(
                "{text:?} would send a secret in the clear; only a loopback address may use http"
            ));
        }
        Ok(origin)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}://{}",
            if self.tls { "https" } else { "http" },
            self.authority()
        )
    }
}

/// In a run, the addresses after this one stand for names. Programs that guard against request
/// forgery refuse every reserved range, so these are from a public one that has no hosts in use.
pub const BEFORE_NAMES: Ipv4Addr = Ipv4Addr::new(28, 198, 0, 0);

/// Any other address must itself be on the allow-list.
pub fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => is_public_v4(address),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

fn is_public_v4(address: Ipv4Addr) -> bool {
    let special = matches!(
        address.octets(),
        [0 | 224.., ..]             // this host; multicast and reserved
        | [28, 198, 0..32, _]       // those that stand for names
        | [100, 64..=127, ..]       // carrier NAT, and many VPNs
        | [192, 0, 0, _]            // protocol assignments
        | [198, 18 | 19, ..]        // benchmarks
        | [168, 63, 129, 16] // one cloud's host services
    );
    !(special || address.is_private() || address.is_loopback() || address.is_link_local())
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    let embedded =
        |high: u16, low: u16| is_public_v4(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)));
    match address.segments() {
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => embedded(high, low), // NAT64 and 6to4
        [0x2001, 0, ..] => false, // Teredo
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(rule: &str, target: &str) -> bool {
        rule.parse::<HostRule>()
            .unwrap()
            .matches(&Target::parse(target, 443).unwrap())
    }

    #[test]
    fn a_rule_matches_whole_labels_and_its_port() {
        assert!(allows(" Example.COM ", "example.com.:443"));
        assert!(!allows("example.com", "example.com:80"));
        assert!(!allows("example.com", "www.example.com"));
        assert!(!allows("example.com", "example.com.example.org"));
        assert!(allows("*.example.com:8443", "a.b.example.com:8443"));
        assert!(!allows("*.example.com", "example.com"));
        assert!(!allows("*.example.com", "notexample.com"));
        assert!(allows("*", "example.org") && !allows("*", "example.org:22"));
        assert!(allows("localhost:5432", "[::ffff:127.0.0.1]:5432"));
        assert!(allows("::1", "[::1]:443"));
    }

    #[test]
    fn what_is_no_rule_is_refused() {
        for text in [
            "",
            "https://example.com",
            "a*.example.com",
            "*.*.com",
            "example.com:0",
            "a..b",
            "a b",
            "*.127.0.0.1",
        ] {
            assert!(text.parse::<HostRule>().is_err(), "{text}");
        }
    }
}
