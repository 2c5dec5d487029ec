//! Adds hosts to the rules of a project, or to the user's own version of a profile.

use std::path::{Path, PathBuf};

use cordon_policy::config::file::Config;
use cordon_policy::config::{Account, AllowScope, HostRule, Roots, Workspace};
use cordon_policy::paths::Resolved;
use serde::Deserialize;
use toml_edit::{DocumentMut, Item, Table, value};

use super::edit::{append, parse_toml, rewrite, table};
use crate::api::{Code, Name, Result};
use crate::store::{ControlMessage, JobRecord, Store};

/// Which of a scope's two places gets the hosts.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    Project,
    Profile,
}

/// That of a run which has `profile`, and works in `folders`.
pub fn scope_of(config: &Config, profile: &str, folders: &[PathBuf]) -> Result<AllowScope> {
    let account = Account::current()?;
    let profile = config.catalog()?.get(profile)?;
    let written = |folder: &PathBuf| {
        let roots = Roots::around(folder, &account).ok()?;
        let workspace = roots.workspace(folder, &account).ok()?;
        Some(workspace).filter(|it| profile.writes(&it.path, &roots, &account))
    };
    let workspaces: Option<Vec<Workspace>> = folders.iter().map(written).collect();
    Ok(AllowScope::new(
        &profile.name,
        workspaces.iter().flatten(),
        config,
        &account,
    ))
}

pub fn scope_of_job(config: &Config, job: &JobRecord) -> Result<AllowScope> {
    let folders = Vec::from_iter([job.cwd.clone()].into_iter().chain(job.also()));
    scope_of(config, &job.run.sandbox.profile, &folders)
}

/// Returns the file, and those of `hosts` that it lacked. By then, running jobs have them.
pub fn allow(
    config: &Config,
    store: &Store,
    scope: &AllowScope,
    extent: Extent,
    hosts: &[HostRule],
) -> Result<(PathBuf, Vec<HostRule>)> {
    let outcome = match extent {
        Extent::Project => add_to_projects(config, scope, hosts)?,
        Extent::Profile => add_to_profile(config, &scope.profile, hosts)?,
    };
    // Even if nothing was added: the file may have been edited since the servers read it.
    if store.ask_servers(ControlMessage::Reload) > 0 {
        tracing::warn!("a running server has not picked it up yet; see its log");
    }
    Ok(outcome)
}

fn add_to_profile(
    config: &Config,
    name: &str,
    hosts: &[HostRule],
) -> Result<(PathBuf, Vec<HostRule>)> {
    let catalog = config.catalog()?;
    let profile = catalog.get(name)?;
    let own = catalog.user_file(&profile.name);
    let usual = || {
        config
            .folder()
            .join(format!("profiles/{}.toml", profile.name))
    };
    let path = own.map_or_else(usual, PathBuf::from);
    let mut added = hosts.to_vec();
    added.retain(|host| !profile.network.allow.contains(host));
    if !added.is_empty() {
        rewrite(&path, |text| {
            let mut document = parse_toml(text)?;
            // Another edit may have made the file since the profile was read.
            if own.is_none() && text.is_empty() {
                document["extends"] = value(&profile.name);
            }
            added = add_hosts(&mut table(&mut document, "network")["allow"], &added);
            Ok(document.to_string())
        })?;
    }
    Ok((path, added))
}

fn add_to_projects(
    config: &Config,
    scope: &AllowScope,
    hosts: &[HostRule],
) -> Result<(PathBuf, Vec<HostRule>)> {
    if scope.projects.is_empty() {
        let error = format!(
            "this is no project, or the profile {} can't write it and so gets none of its grants",
            scope.profile
        );
        return Err(Code::InvalidArgument
            .because(error)
            .fix("go to the project, or leave --project out"));
    }
    let account = Account::current()?;
    let mut added = Vec::new();
    rewrite(&config.document.path, |text| {
        let mut document = parse_toml(text)?;
        for folder in &scope.projects {
            let name = name_of(folder, &document, config, &account)?;
            let network = &mut project_table(&mut document, &name)["network"];
            if network.is_none() {
                let mut keys = Table::new();
                keys.set_dotted(true);
                *network = Item::Table(keys);
            }
            added.extend(add_hosts(&mut network["allow"], hosts));
        }
        Ok(document.to_string())
    })?;
    added.dedup();
    Ok((config.document.path.clone(), added))
}

/// What the config calls the project at `folder`, or is to call it.
fn name_of(
    folder: &Path,
    document: &DocumentMut,
    config: &Config,
    account: &Account,
) -> Result<String> {
    let projects = document.get("projects").and_then(Item::as_table_like);
    let mut names = projects
        .into_iter()
        .flat_map(|it| it.iter())
        .map(|(name, _)| name);
    // A name that leads through a link may give no grants.
    let is_folder = |name: &&str| {
        let place = Resolved::new(&config.path(name, account));
        place.path == folder && place.links.is_empty()
    };
    if let Some(name) = names.find(is_folder) {
        return Ok(name.to_owned());
    }
    let short = folder
        .strip_prefix(&account.home.path)
        .map(|rest| Path::new("~").join(rest));
    let name = short.unwrap_or_else(|_| folder.to_owned());
    let text = name.to_str().filter(|text| text.trim() == *text);
    let unfit =
        || Code::InvalidArgument.because(format_args!("TOML can't name {}", Name(name.clone())));
    text.map(String::from).ok_or_else(unfit)
}

fn project_table<'a>(document: &'a mut DocumentMut, name: &str) -> &'a mut Item {
    let projects = table(document, "projects");
    if let Some(projects) = projects.as_table_mut() {
        projects.set_implicit(true);
        projects.entry(name).or_insert(Item::Table(Table::new()));
    }
    &mut projects[name]
}

/// Returns those that `list` lacked.
fn add_hosts(list: &mut Item, hosts: &[HostRule]) -> Vec<HostRule> {
    let listed = list.as_array().into_iter().flatten();
    let listed: Vec<HostRule> = listed
        .filter_map(|host| host.as_str()?.parse().ok())
        .collect();
    let mut added = Vec::new();
    for host in hosts {
        if !listed.contains(host) && !added.contains(host) {
            let text = host.to_string();
            append(list, text.strip_suffix(":443").unwrap_or(&text));
            added.push(host.clone());
        }
    }
    added
}
