//! The files through which a run's programs find names and trust certificates.

use std::net::IpAddr;
use std::path::Path;

use cordon_sandbox::plan::RESOLVER;

use super::TreeBuilder;
use crate::api::Result;
use crate::config::HostRule;
use crate::host;
use crate::paths::Resolved;
use crate::planner::planned::{TRUST_BUNDLE, TRUST_KEYSTORE};
use crate::tls::Authority;

const HOSTS: &str = "/etc/hosts";
const RESOLV_CONF: &str = "/etc/resolv.conf";
/// For the programs that no variable reaches, such as those built on GnuTLS.
const SYSTEM_BUNDLES: [&str; 2] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
];

impl TreeBuilder<'_> {
    /// Only the stub resolver's answers tell the gate which name a connection is for.
    pub(super) fn point_names_at_resolver(&mut self) {
        // With `ndots:0`, no domain is added to a short name.
        let resolver = format!("nameserver {}\noptions ndots:0\n", RESOLVER.ip());
        self.cover(&Resolved::new(Path::new(RESOLV_CONF)), resolver.as_bytes());

        let rules: Vec<_> = self.context.profile.allowed_hosts().cloned().collect();
        let text = host::read(Path::new(HOSTS)).unwrap_or_default();
        if let Some(own) = loopback_only(&String::from_utf8_lossy(&text), &rules) {
            self.cover(&Resolved::new(Path::new(HOSTS)), own.as_bytes());
        }
    }

    pub(super) fn place_authorities(&mut self) -> Result<()> {
        if !self.context.has_own_trust() {
            return Ok(());
        }
        let broker = self
            .context
            .must_trust_broker()
            .then(Authority::of_process)
            .transpose()?;
        let files = self.context.settings.trust.files(broker);
        self.place_file(Path::new(TRUST_BUNDLE), &files.pem);
        self.place_file(Path::new(TRUST_KEYSTORE), &files.keystore);
        for bundle in SYSTEM_BUNDLES {
            self.cover(&Resolved::new(Path::new(bundle)), &files.pem);
        }
        Ok(())
    }
}

/// `hosts` with only the names that stand for the run's own loopback, if it has any others.
fn loopback_only(hosts: &str, rules: &[HostRule]) -> Option<String> {
    let is_listed = |name: &str| {
        name != "localhost"
            && name
                .parse()
                .is_ok_and(|host| rules.iter().any(|rule| rule.names(&host)))
    };
    let mut own = String::new();
    let mut has_others = false;
    for line in hosts.lines() {
        let mut words = line
            .split('#')
            .next()
            .unwrap_or_default()
            .split_whitespace();
        let Some(Ok(address)) = words.next().map(str::parse::<IpAddr>) else {
            continue;
        };
        // No connection goes to a multicast address. Debian lists two.
        for name in words.filter(|_| !address.is_multicast()) {
            if address.is_loopback() && !is_listed(name) {
                own += &format!("{address} {name}\n");
            } else {
                has_others = true;
            }
        }
    }
    has_others.then_some(own)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_file_keeps_only_the_runs_own_names() {
        let rules =
            ["db.example.com:5432", "localhost:5432", "*"].map(|rule| rule.parse().unwrap());
        let own = "127.0.0.1 localhost\n::1 app.example.com\n";
        assert_eq!(loopback_only(own, &rules), None);
        for other in [
            "203.0.113.7 www.example.com # a note",
            "127.0.0.1\tDB.example.com",
        ] {
            assert_eq!(
                loopback_only(&format!("{other}\n{own}"), &rules).unwrap(),
                own
            );
        }
    }
}
