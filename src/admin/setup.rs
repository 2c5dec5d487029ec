//! `cordon setup`: a config, a certificate and a first token. What is there already is kept.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use cordon_policy::config::file::{Config, Listen};
use cordon_policy::config::{AccessLevel, Account, Document, Host, Roots, certificate_names};
use secrecy::ExposeSecret;
use serde::Serialize;
use toml_edit::{Array, value};

use super::{certificates, search_path};
use crate::api::{Code, Context, Result};
use crate::operator::edit::{EditedFile, append, parse_toml, table};
use crate::store::{Grant, Store};

const DEFAULT_ROOT: &str = "~/Work";
const FIRST_TOKEN: &str = "default";
const CERTIFICATE: &str = "tls/server.pem";

pub struct Setup {
    pub config: Option<PathBuf>,
    /// Absolute.
    pub root: Option<PathBuf>,
    pub names: Vec<String>,
    pub listen: Option<Listen>,
    /// Records the `PATH` even if the config has one.
    pub replaces_path: bool,
}

#[derive(Serialize)]
pub struct Prepared {
    pub config: PathBuf,
    /// What clients must trust, unless the operator brought a certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca: Option<PathBuf>,
    pub listen: SocketAddr,
    pub url: String,
    pub roots: Vec<PathBuf>,
    /// What has changed for a server that was set up before.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// Only when there was none before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

impl Setup {
    pub fn run(self) -> Result<Prepared> {
        let account = Account::current()?;
        for name in &self.names {
            name.parse::<Host>()
                .map_err(|error| Code::InvalidArgument.because(error))?;
        }
        let path = match &self.config {
            Some(path) => {
                std::path::absolute(path).cannot(format_args!("find {}", path.display()))?
            }
            None => Config::load(None, &account)?.document.path,
        };
        // The certificates and the first token too are made by only one set-up at a time.
        let file = EditedFile::open(&path)?;
        let parse = |text| {
            let path = path.clone();
            Config::parse(Document { path, text })
        };
        let before = parse(file.text.clone())?;
        let config = parse(self.edit(&before, &account)?)?;

        let roots: Vec<_> = config
            .roots
            .iter()
            .map(|root| config.path(root, &account))
            .collect();
        for root in &roots {
            fs::create_dir_all(root).cannot(format_args!("create {}", root.display()))?;
        }
        Roots::new(&roots, &account)?;

        let notes = Vec::from_iter(note_on_roots(&before, &roots, &account));

        let certificate = config.folder().join(CERTIFICATE);
        let is_ours = config
            .http
            .cert
            .as_ref()
            .is_some_and(|path| config.path(path, &account) == certificate);
        let tls = config.folder().join("tls");
        if is_ours {
            certificates::issue(&tls, &self.all_names(&config, &certificate))?;
        }
        file.save(&config.document.text)?;

        let store = Store::open(&account.state_folder)?;
        let first = store
            .tokens()?
            .is_empty()
            .then(|| store.add_token(FIRST_TOKEN, &Grant::whole(AccessLevel::Exec), None));
        let listen = config.http.listen.0;
        Ok(Prepared {
            token: first
                .transpose()?
                .map(|token| token.expose_secret().to_owned()),
            url: format!("https://{}/mcp", self.authority(listen, &certificate)),
            ca: is_ours.then(|| tls.join("ca.pem")),
            config: config.document.path,
            roots,
            notes,
            listen,
        })
    }

    /// The config's text with the flags applied and the gaps filled. Its comments stay.
    fn edit(&self, config: &Config, account: &Account) -> Result<String> {
        let mut document = parse_toml(&config.document.text)?;
        let root = self
            .root
            .as_ref()
            .map(|root| root.to_string_lossy().into_owned());
        if let Some(root) =
            root.or_else(|| config.roots.is_empty().then(|| DEFAULT_ROOT.to_owned()))
            && !config.roots.contains(&root)
        {
            append(&mut document["roots"], &root);
        }

        if self.replaces_path || config.search_path.is_empty() {
            let roots = document["roots"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|root| root.as_str());
            let roots: Vec<_> = roots.map(|root| config.path(root, account)).collect();
            document["path"] = value(Array::from_iter(search_path::to_record(account, &roots)));
        }

        let http = table(&mut document, "http");
        // Naming the machine says that clients come from elsewhere.
        let is_remote = self.names.iter().any(
            |name| !matches!(name.parse(), Ok(Host::Address(address)) if address.is_loopback()),
        );
        let everywhere = Listen(SocketAddr::new(
            Ipv6Addr::UNSPECIFIED.into(),
            config.http.listen.0.port(),
        ));
        if let Some(Listen(address)) = self
            .listen
            .or((is_remote && http.get("listen").is_none()).then_some(everywhere))
        {
            http["listen"] = value(address.to_string());
        }
        if config.http.cert.is_none() {
            http["cert"] = value(CERTIFICATE);
            http["key"] = value("tls/server.key");
        }
        if !config.http.names.is_empty() {
            self.names
                .iter()
                .filter(|name| !config.http.names.contains(name))
                .for_each(|name| append(&mut http["names"], name));
        }
        Ok(document.to_string())
    }

    /// The new names, the old certificate's, and those that the machine has anyway.
    fn all_names(&self, config: &Config, certificate: &Path) -> Vec<String> {
        let listen = config.http.listen.0.ip();
        let own = ["localhost", "127.0.0.1", "::1"]
            .map(String::from)
            .into_iter()
            .chain(hostname());
        let addresses = if listen.is_unspecified() {
            interface_addresses()
        } else {
            vec![listen]
        };
        let names = own
            .chain(addresses.iter().map(IpAddr::to_string))
            .chain(self.names.clone());
        let names = names.chain(certificate_names(certificate).unwrap_or_default());
        names
            .map(|name| name.trim_matches(['[', ']']).to_lowercase())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    fn authority(&self, listen: SocketAddr, certificate: &Path) -> String {
        let was_given = |name: &String| {
            matches!(name.parse(), Ok(Host::Name(_)))
                && hostname().is_none_or(|own| !own.eq_ignore_ascii_case(name))
        };
        let earlier = || {
            certificate_names(certificate)
                .ok()?
                .into_iter()
                .find(was_given)
        };
        match self
            .names
            .first()
            .cloned()
            .or_else(earlier)
            .or_else(|| hostname().filter(|_| listen.ip().is_unspecified()))
        {
            Some(name) => name.parse().map_or_else(
                |_| format!("{name}:{}", listen.port()),
                |ip| SocketAddr::new(ip, listen.port()).to_string(),
            ),
            None => listen.to_string(),
        }
    }
}

fn note_on_roots(before: &Config, roots: &[PathBuf], account: &Account) -> Option<String> {
    let added = roots.get(before.roots.len())?.display();
    if !before.roots.is_empty() {
        return Some(format!(
            "{added} is added to the roots, and the earlier ones stay"
        ));
    }
    // Whoever has used cordon without roots has had another folder for each project.
    (before.document.path.exists() || account.state_folder.exists()).then(|| {
        format!(
            "until now, a server offered the folder that it was started in. From now on it offers {added}, also over stdio; to keep another, run `cordon setup --root DIR`, or start that server with --root"
        )
    })
}

fn hostname() -> Option<String> {
    let system = rustix::system::uname();
    system
        .nodename()
        .to_str()
        .ok()
        .map(str::to_owned)
        .filter(|name| name.parse::<Host>().is_ok())
}

fn interface_addresses() -> Vec<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    interfaces
        .filter_map(|interface| {
            let address = interface.address?;
            // A link-local address means nothing without its interface.
            let six = address
                .as_sockaddr_in6()
                .map(|it| it.ip())
                .filter(|it| !it.is_unicast_link_local());
            six.map(IpAddr::from)
                .or_else(|| Some(address.as_sockaddr_in()?.ip().into()))
        })
        .collect()
}
