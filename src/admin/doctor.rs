//! The checks of `cordon doctor`. A failure's fix is a command that can be pasted, wherever there
//! is one.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::ValueEnum;
use cordon_policy::config::VariableName;
use cordon_policy::config::{Account, Proxy, Settings, certificate_expiry};
use cordon_policy::paths::Resolved;
use cordon_policy::planner::PlanContext;
use cordon_sandbox::OVERLAYS_FORBIDDEN;
use rustix::fs::{Access as Permission, access};
use serde::Serialize;

use super::{Client, selftest};
use crate::agents::{AgentStatus, OwnServer};
use crate::api::text::name_of;
use crate::api::{Cause, Error, Layer, Name, Timestamp};
use crate::broker::Broker;
use crate::jobs::notify_command;
use crate::review::{refusal_of, unfit_workspaces};
use crate::server::http::Identity;
use crate::store::Store;

const NAMESPACES: [&str; 7] = ["user", "mnt", "pid", "ipc", "uts", "cgroup", "net"];
const RENEWAL: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub status: Status,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// cordon works, but not all of it.
    Warn,
    Fail,
}

impl Check {
    pub fn ok(name: impl Display, detail: impl Display) -> Self {
        Self {
            name: name.to_string(),
            status: Status::Ok,
            detail: detail.to_string(),
            fix: None,
        }
    }

    pub fn bad(status: Status, name: impl Display, cause: impl Display, fix: impl Display) -> Self {
        Self {
            status,
            fix: Some(fix.to_string()),
            ..Self::ok(name, cause)
        }
    }

    /// `fix` is used unless `error` brings its own.
    pub fn of_error(status: Status, name: impl Display, error: &Error, fix: &str) -> Self {
        Self::bad(status, name, error.summary(), error.remedy().unwrap_or(fix))
    }

    /// Its fix opens the file at the mistake.
    pub fn of_config(error: &Error, config: &Path) -> Self {
        let (file, line) = match &error.cause {
            Cause::InFile { path, line } => (Path::new(path), *line),
            _ => (config, 1),
        };
        Self::bad(
            Status::Fail,
            "config",
            [error.summary()]
                .into_iter()
                .chain(error.remedy())
                .collect::<Vec<_>>()
                .join("; "),
            format_args!("${{EDITOR:-vi}} +{line} {}", quoted(file)),
        )
    }
}

/// Only if the command under `[notify]` can't be run.
pub fn notices(settings: &Arc<Settings>) -> Option<Check> {
    let context = PlanContext::without_data(settings, settings.profile("base").ok()?).ok()?;
    let cause = notify_command(&context).err()?;
    let fix = format!(
        "correct `command` under [notify] in {}",
        settings.config.document.path.display()
    );
    Some(Check::bad(Status::Warn, "notify", cause, fix))
}

pub fn checkpoints(settings: &Settings, store: &Store) -> Vec<Check> {
    let file = settings.config.document.path.display();
    let warn = |cause: String, fix: String| Check::bad(Status::Warn, "checkpoints", cause, fix);
    let roots = settings
        .roots
        .iter()
        .filter(|_| !settings.config.roots.is_empty());
    let refused = roots.filter_map(|root| {
        Some((
            root.path.clone(),
            refusal_of(&root.path, &settings.account)?
                .summary()
                .to_owned(),
        ))
    });
    let mut without = BTreeMap::from_iter(
        unfit_workspaces(store)
            .into_iter()
            .map(|(Name(folder), cause)| (folder, cause)),
    );
    without.extend(refused);
    let check = |(folder, cause): (PathBuf, String)| {
        let fix = match refusal_of(&folder, &settings.account) {
            Some(_) => {
                format!("work in a project's folder, and set `roots = [\"~/Work\"]` in {file}")
            }
            None => format!(
                "have git ignore its large files, free some space, or set `max_bytes` under [checkpoints] in {file}"
            ),
        };
        warn(
            format!("{} gets none, since {cause}", folder.display()),
            fix,
        )
    };
    let mut checks = Vec::from_iter(without.into_iter().map(check));
    if checks.is_empty() {
        let limits = settings.config.checkpoints;
        checks.push(Check::ok(
            "checkpoints",
            format_args!("up to {} are kept", limits.max_bytes),
        ));
    }
    checks
}

pub async fn sandbox(broker: &Broker) -> Vec<Check> {
    let script = format!(
        "cat /proc/self/status; cd /proc/self/ns && readlink {}",
        NAMESPACES.join(" ")
    );
    let (confinement, seen) = match selftest::run_script(broker, &script, Vec::new()).await {
        Ok(output) => (
            output.run.sandbox,
            String::from_utf8_lossy(&output.stdout).into_owned(),
        ),
        Err(error) => {
            return vec![Check::of_error(
                Status::Fail,
                "sandbox",
                &error,
                "CORDON_LOG=debug cordon run --profile base -- true",
            )];
        }
    };
    let verify = |name, holds, detail: &str| match holds {
        true => Check::ok(name, detail),
        false => Check::bad(
            Status::Fail,
            name,
            format_args!("a test run did not show this: {detail}"),
            "cordon run -- cat /proc/self/status",
        ),
    };
    let has = |field, value| {
        seen.lines()
            .any(|line| line.split_whitespace().eq([field, value]))
    };
    let is_own = |kind| {
        let hosts = std::fs::read_link(format!("/proc/self/ns/{kind}")).unwrap_or_default();
        seen.lines()
            .any(|line| line.starts_with(&format!("{kind}:[")) && Path::new(line) != hosts)
    };
    let none = "0000000000000000";
    vec![
        verify(
            "namespaces",
            NAMESPACES.into_iter().all(is_own),
            &format!("its own {}", NAMESPACES.join(", ")),
        ),
        verify(
            "landlock",
            confinement.enforced.contains(&Layer::Landlock),
            &format!("ABI {}", confinement.landlock_abi),
        ),
        verify("seccomp", has("Seccomp:", "2"), "a filter is in force"),
        verify(
            "capabilities",
            has("CapEff:", none) && has("CapBnd:", none) && has("NoNewPrivs:", "1"),
            "none, and no way to gain any",
        ),
        match &broker.runner.cgroups {
            Ok(_) => verify(
                "cgroup",
                confinement.enforced.contains(&Layer::Cgroup),
                "memory and processes are limited",
            ),
            Err(reason) => Check::bad(
                Status::Warn,
                "cgroup",
                format_args!("memory and CPU are not limited: {reason}"),
                "sudo loginctl enable-linger \"$USER\"   # needs systemd and cgroup v2",
            ),
        },
        match selftest::write_overlay(broker).await {
            Ok(()) => Check::ok("overlay", "review mode and caches work"),
            Err(error) => overlay_trouble(&error),
        },
        match selftest::divert_connections(broker).await {
            Ok(()) => Check::ok("nftables", "any TCP client reaches allowed hosts"),
            Err(error) => Check::bad(
                Status::Warn,
                "nftables",
                format_args!("only programs that honour HTTPS_PROXY reach allowed hosts: {error}"),
                "sudo modprobe -a nft_chain_nat nft_nat nft_reject_inet   # after a kernel \
                 upgrade, reboot first",
            ),
        },
    ]
}

fn overlay_trouble(error: &Error) -> Check {
    if error.to_string().contains(OVERLAYS_FORBIDDEN) {
        let detail = format_args!("{OVERLAYS_FORBIDDEN}, so review mode does not work");
        return Check::bad(
            Status::Warn,
            "overlay",
            detail,
            "start a kernel that allows them; on Arch, `linux` and `linux-lts` do",
        );
    }
    Check::bad(
        Status::Warn,
        "overlay",
        format_args!("review mode does not work: {error}"),
        "sudo modprobe overlay",
    )
}

/// cordon follows no proxy variable, since a service does not get the shell's.
pub fn proxy(settings: &Settings) -> Check {
    let configured = settings
        .config
        .network
        .proxy
        .as_ref()
        .map(|proxy| &proxy.target);
    let unused = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"]
        .into_iter()
        .find_map(|name| {
            let value = std::env::var(name)
                .ok()
                .filter(|value| !value.trim().is_empty())?;
            // Only its address is shown, since it may hold a password.
            let named = value.parse::<Proxy>().ok().map(|proxy| proxy.target);
            (configured.is_none()
                || named
                    .as_ref()
                    .is_some_and(|named| Some(named) != configured))
            .then_some((name, named))
        });
    let route = configured.map_or("directly".into(), |proxy| format!("through {proxy}"));
    let Some((name, named)) = unused else {
        return Check::ok("proxy", format_args!("cordon connects {route}"));
    };
    let address = named.map_or("proxy.example.com:3128".into(), |proxy| proxy.to_string());
    Check::bad(
        Status::Warn,
        "proxy",
        format_args!("{name} is set, but cordon does not use it, and connects {route}"),
        format_args!(
            "${{EDITOR:-vi}} {}   # under [network], set proxy = \"http://{address}\", with any \
             user and password",
            quoted(&settings.config.document.path)
        ),
    )
}

pub fn certificates(settings: &Settings) -> Vec<Check> {
    let config = &settings.config;
    let name = "certificate";
    let setup = format!("cordon setup --config {}", quoted(&config.document.path));
    if let Err(error) = Identity::load(settings, config.http.listen.0) {
        return vec![Check::bad(Status::Fail, name, error.summary(), setup)];
    }
    let Some(certificate) = config
        .http
        .cert
        .as_ref()
        .map(|path| config.path(path, &settings.account))
    else {
        return vec![Check::ok(name, "none, so HTTP is served on loopback only")];
    };
    let authority = Some(config.folder().join("tls/ca.pem"))
        .filter(|file| file.exists() && certificate.parent() == file.parent());
    let replace = |file: &Path| {
        format!(
            "mv {0} {0}.old && {setup}   # then copy the new one to each client",
            quoted(file)
        )
    };
    let files = [(certificate.clone(), setup.clone())]
        .into_iter()
        .chain(authority.map(|file| (file.clone(), replace(&file))));
    let check = |(file, fix): (std::path::PathBuf, String)| match certificate_expiry(&file)
        .map(|seconds| Timestamp(seconds * 1000))
    {
        Ok(end) if end > Timestamp::after(RENEWAL) => Check::ok(
            name,
            format_args!("{} is valid until {end}", file.display()),
        ),
        Ok(end) if end > Timestamp::now() => Check::bad(
            Status::Warn,
            name,
            format_args!("{} expires on {end}", file.display()),
            fix,
        ),
        Ok(end) => Check::bad(
            Status::Fail,
            name,
            format_args!("{} expired on {end}", file.display()),
            fix,
        ),
        Err(error) => Check::of_error(Status::Fail, name, &error, &fix),
    };
    files.map(check).collect()
}

/// Nobody needs every agent, so none is a failure.
pub fn agents(statuses: BTreeMap<String, AgentStatus>, settings: &Settings) -> Vec<Check> {
    let check = |(name, status): (String, AgentStatus)| {
        let install = settings
            .profile(&name)
            .ok()
            .and_then(|profile| profile.agent.as_ref()?.install.clone());
        let label = format!("agent {name}");
        let login = format!("cordon login {name}");
        match (
            status
                .problem
                .as_deref()
                .and_then(|problem| problem.lines().next()),
            status.version,
        ) {
            (Some(problem), _) if !status.available => Check::bad(
                Status::Warn,
                label,
                problem,
                install.unwrap_or(format!("cordon profile show {name}")),
            ),
            (Some(problem), _) => Check::bad(Status::Warn, label, problem, login),
            (None, Some(version)) => {
                Check::ok(label, format_args!("version {version}, with credentials"))
            }
            (None, None) => Check::bad(
                Status::Warn,
                label,
                "it gave no version in its sandbox",
                format_args!("cordon agent {name} -- --version"),
            ),
        }
    };
    statuses.into_iter().map(check).collect()
}

pub fn projects(settings: &Settings) -> Vec<Check> {
    let absent = settings.projects.iter().filter_map(|it| it.absence());
    let check = |cause| {
        Check::bad(
            Status::Warn,
            "project",
            cause,
            "rename the table, or remove it",
        )
    };
    absent.map(check).collect()
}

/// One for each server in the agents' own settings that the config lacks.
pub fn mcp_servers(settings: &Settings) -> Vec<Check> {
    let mut missing = BTreeMap::new();
    for profile in settings.agents() {
        for server in profile
            .agent
            .iter()
            .flat_map(|agent| OwnServer::missing(agent, settings, None))
        {
            missing
                .entry(server.name.clone())
                .or_insert((&profile.name, server));
        }
    }
    let check = |(name, (agent, server)): (String, (_, OwnServer))| {
        let file = settings.config.document.path.display();
        let fix = format!(
            "add this to {file}:\n{}",
            server.as_config(settings).trim_end()
        );
        let cause = format_args!("your own {agent} has it, but no agent in a sandbox");
        Check::bad(Status::Warn, format_args!("mcp {name}"), cause, fix)
    };
    missing.into_iter().map(check).collect()
}

/// The entries in the user's files, and in those of the current folder.
pub fn clients(account: &Account, variables: &BTreeSet<VariableName>) -> Vec<Check> {
    let mut checks = Vec::new();
    for &client in Client::value_variants() {
        let label = format!("client {}", name_of(client));
        let Some(user) = client.user_file(account) else {
            continue;
        };
        let project = client
            .project_file()
            .and_then(|file| std::path::absolute(file).ok())
            .filter(|file| *file != user);
        for (file, flag) in [(user, "")]
            .into_iter()
            .chain(project.map(|file| (file, " --project")))
        {
            let name = file.display();
            let install = format!("cordon install {}{flag}", name_of(client));
            let entry = match client.installed(&file) {
                Ok(Some(entry)) => entry,
                Ok(None) => continue,
                Err(error) => {
                    checks.push(Check::bad(
                        Status::Fail,
                        &label,
                        format_args!("{name}: {error}"),
                        format_args!("${{EDITOR:-vi}} {}", quoted(&file)),
                    ));
                    continue;
                }
            };
            let is_lost = |name: &&VariableName| {
                name.value().is_some() && !client.passes_on(&entry, name.as_str())
            };
            let lost: Vec<_> = variables
                .iter()
                .filter(is_lost)
                .map(VariableName::as_str)
                .collect();
            let text = |key| entry.get(key).and_then(|value| value.as_str());
            checks.push(
                match (
                    text("url"),
                    text("command").map(|command| (command, find_program(command))),
                ) {
                    (Some(url), _)
                        if std::env::var_os("CORDON_TOKEN").is_none()
                            && serde_json::json!(entry)
                                .to_string()
                                .contains("CORDON_TOKEN") =>
                    {
                        Check::bad(
                            Status::Warn,
                            &label,
                            format_args!("{name} uses {url}, but CORDON_TOKEN is not set here"),
                            "read -rs CORDON_TOKEN && export CORDON_TOKEN",
                        )
                    }
                    (Some(url), _) => Check::ok(&label, format_args!("{name} uses {url}")),
                    (_, Some((command, Some(path))))
                        if path.ends_with("cordon")
                            && std::env::current_exe().is_ok_and(|own| own != path) =>
                    {
                        Check::bad(
                            Status::Warn,
                            &label,
                            format_args!("{name} starts another cordon, {command}"),
                            install,
                        )
                    }
                    (_, Some((_, Some(_)))) if !lost.is_empty() => Check::bad(
                        Status::Warn,
                        &label,
                        format_args!("{name} does not pass {} on to cordon", lost.join(", ")),
                        install,
                    ),
                    (_, Some((command, Some(_)))) => {
                        Check::ok(&label, format_args!("{name} starts {command}"))
                    }
                    (_, Some((command, None))) => Check::bad(
                        Status::Fail,
                        &label,
                        format_args!("{name} starts {command}, which is not there"),
                        install,
                    ),
                    (None, None) => Check::bad(
                        Status::Fail,
                        &label,
                        format_args!("{name} has neither a command nor a URL for cordon"),
                        install,
                    ),
                },
            );
        }
    }
    if checks.is_empty() {
        checks.push(Check::ok(
            "clients",
            "none on this machine uses cordon; `cordon install CLIENT` sets one up",
        ));
    }
    checks
}

fn find_program(command: &str) -> Option<std::path::PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    let mut candidates =
        std::env::split_paths(&path).map(|folder| Resolved::new(&folder.join(command)).path);
    candidates.find(|file| file.is_file() && access(file, Permission::EXEC_OK).is_ok())
}

fn quoted(path: &Path) -> String {
    shlex::try_quote(&path.to_string_lossy())
        .unwrap_or_default()
        .into_owned()
}
