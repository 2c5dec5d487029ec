//! Decides whether a connection may leave a sandbox, makes it, and keeps count.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Health;
use crate::config::{Host, HostRule, Profile, Target, allow_command, is_public};
use crate::wire::{Denial, DenialKind, Run};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How many hosts of each kind are remembered. A run can name any number.
const MAX_REMEMBERED: usize = 64;

pub struct Gate {
    /// For the hints.
    profile: String,
    /// Whether the hints can name a flag.
    takes_flags: bool,
    rules: Vec<HostRule>,
    /// Allowed too. Whether they can be reached is the health of the agent's API.
    api_hosts: Vec<HostRule>,
    pub health: Health,
    pub traffic: watch::Sender<Traffic>,
}

/// What one sandbox has reached and published, and what it was refused.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Traffic {
    pub reached: BTreeSet<String>,
    pub refused: BTreeMap<String, Denial>,
    pub published: BTreeSet<u16>,
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("{}", .0.hint)]
    Refused(Denial),
    #[error(transparent)]
    Unreachable(#[from] io::Error),
}

impl Traffic {
    pub fn show_in(&self, run: &mut Run) {
        run.denials.splice(..0, self.refused.values().cloned());
        run.published = self.published.iter().copied().collect();
    }
}

impl Gate {
    pub fn new(profile: &Profile, takes_flags: bool, api_hosts: Vec<HostRule>) -> Self {
        Self {
            profile: profile.name.clone(),
            takes_flags,
            rules: [&profile.network.allow[..], &api_hosts].concat(),
            api_hosts,
            health: Health::default(),
            traffic: watch::Sender::default(),
        }
    }

    /// Connects to `target` if the rules allow it.
    pub async fn dial(&self, target: &Target) -> Result<TcpStream, DialError> {
        let began = Instant::now();
        let outcome = self.dial_vetted(target).await;
        if self.api_hosts.iter().any(|rule| rule.matches(target)) {
            match &outcome {
                Ok(_) => self.health.note_success(),
                Err(error) => self
                    .health
                    .note_failure(began, format!("can't reach {target}: {error}")),
            }
        }
        outcome
    }

    async fn dial_vetted(&self, target: &Target) -> Result<TcpStream, DialError> {
        match vet(&self.rules, &self.profile, target, resolve(target)).await {
            Ok(addresses) => Ok(self.connect(target, &addresses).await?),
            Err(DialError::Refused(mut denial)) => {
                if self.takes_flags {
                    denial.hint += &format!(", or pass --allow-host {}", denial.target);
                }
                self.note_refusal(denial.clone());
                Err(DialError::Refused(denial))
            }
            Err(error) => Err(error),
        }
    }

    pub fn note_refusal(&self, denial: Denial) {
        self.traffic.send_if_modified(|traffic| {
            traffic.refused.len() < MAX_REMEMBERED
                && traffic
                    .refused
                    .insert(denial.target.clone(), denial)
                    .is_none()
        });
    }

    /// Connects to a host that the operator chose, rather than the sandbox.
    pub async fn dial_trusted(&self, target: &Target) -> io::Result<TcpStream> {
        self.connect(target, &resolve(target).await?).await
    }

    async fn connect(&self, target: &Target, addresses: &[SocketAddr]) -> io::Result<TcpStream> {
        // Each address gets its share of the time, so a dead IPv6 route leaves IPv4 a chance.
        let timeout = CONNECT_TIMEOUT / addresses.len().clamp(1, 4) as u32;
        let mut outcome = Err(io::Error::other("the name has no address"));
        for address in addresses {
            outcome = tokio::time::timeout(timeout, TcpStream::connect(address))
                .await
                .unwrap_or_else(|late| Err(late.into()));
            if outcome.is_ok() {
                break;
            }
        }
        let stream = outcome?;
        stream.set_nodelay(true)?;
        let is_full = self.traffic.borrow().reached.len() >= MAX_REMEMBERED;
        if is_full
            || self
                .traffic
                .send_if_modified(|traffic| traffic.reached.insert(target.to_string()))
        {
            tracing::info!("a sandbox reached {target}");
        }
        Ok(stream)
    }
}

async fn resolve(target: &Target) -> io::Result<Vec<SocketAddr>> {
    match &target.host {
        Host::Address(address) => Ok(vec![SocketAddr::new(*address, target.port)]),
        Host::Name(name) => Ok(tokio::net::lookup_host((name.as_str(), target.port))
            .await?
            .collect()),
    }
}

/// The addresses of `target` that may be dialled. A name is resolved once, and only if it is
/// allowed: a look-up would carry data out.
pub async fn vet(
    rules: &[HostRule],
    profile: &str,
    target: &Target,
    resolution: impl Future<Output = io::Result<Vec<SocketAddr>>>,
) -> Result<Vec<SocketAddr>, DialError> {
    let refuse = |what: &dyn std::fmt::Display, why| {
        let hint = format!(
            "{what} {why}; the operator can run `{}`",
            allow_command(profile, what)
        );
        Err(DialError::Refused(Denial::new(
            DenialKind::Network,
            what,
            hint,
        )))
    };
    if !rules.iter().any(|rule| rule.matches(target)) {
        return refuse(target, "is not on the allow-list");
    }
    let resolved = resolution
        .await?
        .into_iter()
        .map(|address| SocketAddr::new(address.ip().to_canonical(), address.port()));
    let (allowed, refused): (Vec<_>, Vec<_>) = resolved.partition(|address| {
        is_public(address.ip()) || rules.iter().any(|rule| rule.address() == Some(*address))
    });
    match refused.first() {
        Some(address) if allowed.is_empty() => refuse(
            address,
            "is not a public address, so it must itself be listed",
        ),
        _ => Ok(allowed),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Vets `target` as if it resolved to `answers`. Nothing is dialled.
    async fn vetted(rules: &[&str], target: &str, answers: &[&str]) -> Result<Vec<String>, String> {
        let rules: Vec<HostRule> = rules.iter().map(|rule| rule.parse().unwrap()).collect();
        let resolution = async {
            Ok(answers
                .iter()
                .map(|answer| answer.parse().unwrap())
                .collect())
        };
        let addresses = vet(
            &rules,
            "command",
            &Target::parse(target, 443).unwrap(),
            resolution,
        )
        .await;
        addresses
            .map(|addresses| addresses.iter().map(SocketAddr::to_string).collect())
            .map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn a_name_that_is_not_allowed_is_never_resolved() {
        let target = Target::parse("example.org", 443).unwrap();
        let refusal = vet(
            &["example.com".parse().unwrap()],
            "command",
            &target,
            async { panic!("resolved") },
        )
        .await;
        assert!(
            refusal
                .unwrap_err()
                .to_string()
                .contains("cordon allow example.org:443")
        );
    }

    #[tokio::test]
    async fn a_private_address_must_itself_be_listed() {
        let private = ["10.1.2.3:443"];
        assert!(
            vetted(&["example.com"], "example.com", &private)
                .await
                .unwrap_err()
                .contains("not a public address")
        );
        assert!(
            vetted(&["*", "10.1.2.3:80"], "example.com", &private)
                .await
                .is_err()
        );
        assert_eq!(
            vetted(&["example.com", "10.1.2.3"], "example.com", &private)
                .await
                .unwrap(),
            private
        );
    }

    #[tokio::test]
    async fn only_the_public_answers_of_a_mixed_set_are_dialled() {
        let answers = [
            "[::ffff:127.0.0.1]:443",
            "203.0.113.7:443",
            "169.254.169.254:443",
        ];
        assert_eq!(
            vetted(&["*"], "example.com", &answers).await.unwrap(),
            ["203.0.113.7:443"]
        );
    }

    #[test]
    fn special_addresses_are_not_public() {
        let special = "0.0.0.0 127.8.8.8 10.0.0.1 172.31.0.1 192.168.0.1 169.254.169.254 \
                       100.100.100.200 224.0.0.1 255.255.255.255 198.18.0.1 :: ::1 ::7f00:1 \
                       fe80::1 fd00:ec2::254 ff02::1 64:ff9b::a00:1 2002:7f00:1:: 2001::1";
        for address in special.split_whitespace() {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
        for address in [
            "203.0.113.7",
            "172.32.0.1",
            "2001:db8::1",
            "64:ff9b::cb00:7107",
        ] {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
    }
}
