//! `hosts.toml`: the other machines that this server passes calls to.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use serde::Deserialize;
use toml::Spanned;

use super::document::nearest;
use super::{AccessLevel, Account, Config, Document};
use crate::api::{Code, Result, Span};
use crate::host;

/// The name of this machine.
pub const LOCAL: &str = "local";
const LINK_TIMEOUT: Span = Span::seconds(60);

/// By name, in lower case. `local` is always among them.
pub struct Machines(pub BTreeMap<String, Machine>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Machine {
    pub name: String,
    /// Yields the stdio of a `cordon serve`. Empty for this machine.
    pub command: Vec<String>,
    /// What `ssh` was set to.
    pub destination: Option<String>,
    pub per_call: bool,
    pub link_timeout: Span,
    /// The most that any client may do there, if its entry says.
    pub access: Option<AccessLevel>,
    pub has_entry: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    hosts: BTreeMap<Spanned<String>, Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Entry {
    ssh: Option<String>,
    port: Option<NonZeroU16>,
    identity: Option<String>,
    ssh_options: Vec<String>,
    program: Option<String>,
    command: Vec<String>,
    per_call: bool,
    link_timeout: Option<Span>,
    agent_access: Option<AccessLevel>,
    allow_exec: Option<bool>,
}

impl Machines {
    pub fn load(config: &Config, account: &Account) -> Result<Self> {
        let path = config.hosts_file();
        let document = if host::entry(&path).is_ok() {
            Document::read(&path)?
        } else {
            Document::default()
        };
        let mut machines = BTreeMap::new();
        for (key, entry) in document.parse::<File>()?.hosts {
            let name = key.get_ref().trim().to_lowercase();
            let machine = entry
                .into_machine(&name, config, account)
                .map_err(|error| document.error_at(key.span().start, error))?;
            if machines.insert(name, machine).is_some() {
                return Err(
                    document.error_at(key.span().start, "there is another host of this name")
                );
            }
        }
        if let Ok(local) = Entry::default().into_machine(LOCAL, config, account) {
            machines.entry(LOCAL.to_owned()).or_insert(Machine {
                has_entry: false,
                ..local
            });
        }
        Ok(Self(machines))
    }

    pub fn has_others(&self) -> bool {
        self.0.len() > 1
    }

    pub fn get(&self, name: &str) -> Result<&Machine> {
        self.0.get(&name.trim().to_lowercase()).ok_or_else(|| {
            let nearest = nearest(name, self.0.keys().map(String::as_str)).unwrap_or(LOCAL);
            Code::NotFound.because(format_args!(
                "there is no host {name:?}; the nearest is `{nearest}`"
            ))
        })
    }
}

impl Machine {
    pub fn is_local(&self) -> bool {
        self.command.is_empty()
    }
}

impl Entry {
    fn into_machine(
        self,
        name: &str,
        config: &Config,
        account: &Account,
    ) -> Result<Machine, &'static str> {
        if !name.starts_with(|first: char| first.is_ascii_alphanumeric())
            || !name
                .chars()
                .all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
        {
            return Err("a host's name is letters, digits and . _ -");
        }
        let has_ssh_keys = self.port.is_some()
            || self.identity.is_some()
            || self.program.is_some()
            || !self.ssh_options.is_empty();
        let destination = self
            .ssh
            .as_ref()
            .map(|destination| destination.trim().to_owned());
        let command = match (&destination, &self.command[..]) {
            (None, _) if has_ssh_keys => {
                return Err("`port`, `identity`, `ssh_options` and `program` go with `ssh`");
            }
            (None, []) if name == LOCAL => Vec::new(),
            _ if name == LOCAL => {
                return Err("`local` is this machine, so it takes neither `ssh` nor `command`");
            }
            (Some(destination), []) => self.ssh_command(destination, config, account)?,
            (None, [program, args @ ..]) => [
                &[account
                    .absolute(program, "".as_ref())
                    .to_string_lossy()
                    .into_owned()],
                args,
            ]
            .concat(),
            _ => return Err("a host needs either `ssh` or `command`"),
        };
        let legacy = self.allow_exec.map(|allowed| {
            if allowed {
                AccessLevel::Exec
            } else {
                AccessLevel::Manage
            }
        });
        let link_timeout = self
            .link_timeout
            .unwrap_or(LINK_TIMEOUT)
            .max(Span::seconds(1));
        Ok(Machine {
            name: name.to_owned(),
            command,
            destination,
            per_call: self.per_call,
            link_timeout,
            access: self.agent_access.or(legacy),
            has_entry: true,
        })
    }

    /// The remote login shell sees only cordon's own path. All that a caller says travels as MCP.
    fn ssh_command(
        &self,
        destination: &str,
        config: &Config,
        account: &Account,
    ) -> Result<Vec<String>, &'static str> {
        if destination.is_empty()
            || destination.starts_with('-')
            || destination.contains(char::is_whitespace)
        {
            return Err("`ssh` is one word, like user@vm.example.com");
        }
        let program = self.program.as_deref().map_or("cordon", str::trim);
        let (home, rest) = program
            .strip_prefix("~/")
            .map_or(("", program), |rest| ("~/", rest));
        let program = shlex::try_quote(rest).map_err(|_| "`program` holds a NUL character")?;

        // Of two settings of one option, ssh takes the first.
        let mut command: Vec<String> = [
            "ssh",
            "-T",
            "-a",
            "-x",
            "-oBatchMode=yes",
            "-oClearAllForwardings=yes",
        ]
        .map(String::from)
        .into();
        command.extend(self.port.map(|port| format!("-p{port}")));
        command.extend(self.identity.iter().flat_map(|file| {
            [
                "-i".to_owned(),
                config.path(file, account).to_string_lossy().into_owned(),
            ]
        }));
        // A list of flags and their values is taken as it is.
        let are_flags = self
            .ssh_options
            .first()
            .is_some_and(|first| first.trim().starts_with('-'));
        command.extend(
            self.ssh_options
                .iter()
                .map(|option| format!("{}{}", if are_flags { "" } else { "-o" }, option.trim())),
        );
        command.extend(
            [
                "-oConnectTimeout=10",
                "--",
                destination,
                &format!("{home}{program} serve"),
            ]
            .map(String::from),
        );
        Ok(command)
    }
}
