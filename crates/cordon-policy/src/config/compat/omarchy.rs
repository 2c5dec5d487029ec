//! omarchy-mcp's settings: variables, from the environment or else from `.env` in the current
//! folder.

use std::collections::BTreeMap;
use std::path::Path;

use super::{DropIn, bare, path};
use crate::api::{Code, Context, Result};
use crate::config::account::Account;
use crate::config::commands::CommandRule;
use crate::config::document::Document;
use crate::config::file::{Config, Listen, SecretSource};
use crate::host;
use crate::paths::Resolved;

pub const COMMANDS: &str = "git python3 ls cat head tail grep which hermes grok whoami hostname \
                            uname date pwd echo wc find du df ps uptime free";

pub fn load(config: &mut Config, account: &Account) -> Result<DropIn> {
    let file = std::path::absolute(".env").cannot("find the current folder")?;
    let saved = if host::is_file(&file) {
        parse(&Document::read(&file)?.text)
    } else {
        BTreeMap::new()
    };
    let setting = |name: &str| {
        let set = std::env::var(name)
            .ok()
            .map(|value| value.trim().to_owned())
            .filter(|value| !value.is_empty());
        set.or_else(|| saved.get(name).cloned())
            .filter(|value| !value.is_empty())
    };
    let invalid = |name: &str, error: &dyn std::fmt::Display| {
        Code::InvalidArgument.because(format_args!("{name}: {error}"))
    };

    let mut listen = config.http.listen.0;
    if let Some(address) = setting("BIND") {
        listen.set_ip(
            bare(&address)
                .parse::<Listen>()
                .map_err(|error| invalid("BIND", &error))?
                .0
                .ip(),
        );
    }
    if let Some(port) = setting("PORT") {
        listen.set_port(
            bare(&port)
                .parse()
                .map_err(|error| invalid("PORT", &error))?,
        );
    }
    config.http.listen = Listen(listen);
    let text = |value: &str| path(value, account).to_string_lossy().into_owned();
    let mut secret_files = Vec::from_iter(host::is_file(&file).then_some(file));
    if let (Some(cert), Some(key)) = (setting("TLS_CERT"), setting("TLS_KEY")) {
        config.http.cert = Some(text(&cert));
        config.http.key = Some(text(&key));
        secret_files.push(path(&key, account));
    }

    let home =
        setting("OMARCHY_USER_HOME").map_or(account.home.path.clone(), |home| path(&home, account));
    if let Some(roots) = setting("OMARCHY_FILE_ROOTS") {
        config.roots = roots
            .split(':')
            .filter(|root| !bare(root).is_empty())
            .map(text)
            .collect();
    } else if config.roots.is_empty() {
        config.roots = vec![home.to_string_lossy().into_owned(), "/tmp".to_owned()];
    }
    config.commands.get_or_insert_with(|| {
        COMMANDS
            .split(' ')
            .map(|name| {
                (
                    toml::Spanned::new(0..0, name.to_owned()),
                    CommandRule::default(),
                )
            })
            .collect()
    });
    // The original hands these to its agents. Here the broker adds them.
    for (name, value) in saved
        .iter()
        .filter(|(name, _)| name.ends_with("_API_KEY") || name.ends_with("_TOKEN"))
    {
        if let (Ok(name), None) = (name.parse(), std::env::var_os(name)) {
            config
                .secrets
                .entry(name)
                .or_insert(SecretSource::Given(value.as_str().into()));
        }
    }

    // A folder that holds a root can't be hidden, and the secret in it then keeps the server from
    // starting.
    let roots: Vec<_> = config
        .roots
        .iter()
        .map(|root| Resolved::new(&config.path(root, account)).path)
        .collect();
    let folders = secret_files
        .iter()
        .filter_map(|file| Resolved::new(file).path.parent().map(Path::to_owned));
    let hidden = folders
        .filter(|folder| {
            !roots
                .iter()
                .chain([&account.home.path])
                .any(|root| root.starts_with(folder))
        })
        .collect();
    config.other_files = secret_files;

    let token = setting("OMARCHY_MCP_TOKEN").ok_or_else(|| {
        Code::InvalidArgument
            .because("OMARCHY_MCP_TOKEN is not set")
            .fix("set it in the environment, or in .env in this folder")
    })?;
    Ok(DropIn {
        token: Some(token.into()),
        start_folder: Some(home),
        hidden,
        ..DropIn::default()
    })
}

/// Lines of `NAME=VALUE`, perhaps after `export`. Nothing is expanded, so a `$` in a token stays.
fn parse(text: &str) -> BTreeMap<String, String> {
    let setting = |line: &str| {
        let (name, value) = line
            .split_once('=')
            .filter(|_| !line.trim_start().starts_with('#'))?;
        let value = match value.trim().split_at_checked(1) {
            Some((quote @ ("\"" | "'"), rest)) => rest.split(quote).next()?,
            _ => value.split(" #").next()?.split("\t#").next()?.trim(),
        };
        Some((
            name.split_whitespace().last()?.to_uppercase(),
            value.to_owned(),
        ))
    };
    text.lines().filter_map(setting).collect()
}
