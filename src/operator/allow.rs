//! Adds hosts to the user's own version of a profile.

use std::path::PathBuf;

use cordon_policy::config::HostRule;
use cordon_policy::config::file::Config;
use toml_edit::value;

use super::edit::{append, parse_toml, rewrite, table};
use crate::api::Result;
use crate::store::{ControlMessage, Store};

/// Returns the profile's file, and those of `hosts` that it lacked. By then, running jobs have
/// them.
pub fn allow(
    config: &Config,
    store: &Store,
    profile: &str,
    hosts: &[HostRule],
) -> Result<(PathBuf, Vec<HostRule>)> {
    let catalog = config.catalog()?;
    let profile = catalog.get(profile)?;
    let mut added = Vec::new();
    for host in hosts {
        if !profile.network.allow.contains(host) && !added.contains(host) {
            added.push(host.clone());
        }
    }
    let own = catalog.user_file(&profile.name);
    let path = own.map_or_else(
        || {
            config
                .folder()
                .join(format!("profiles/{}.toml", profile.name))
        },
        PathBuf::from,
    );
    if !added.is_empty() {
        rewrite(&path, |text| {
            let mut document = parse_toml(text)?;
            // Another edit may have made the file, or added a host, since the profile was read.
            if own.is_none() && text.is_empty() {
                document["extends"] = value(&profile.name);
            }
            let list = &mut table(&mut document, "network")["allow"];
            let listed = list.as_array().into_iter().flatten();
            let listed: Vec<HostRule> = listed
                .filter_map(|host| host.as_str()?.parse().ok())
                .collect();
            added.retain(|host| !listed.contains(host));
            for host in added.iter().map(HostRule::to_string) {
                append(list, host.strip_suffix(":443").unwrap_or(&host));
            }
            Ok(document.to_string())
        })?;
    }
    // Even if nothing was added: the file may have been edited since the servers read it.
    if store.ask_servers(ControlMessage::Reload) > 0 {
        tracing::warn!("a running server has not picked it up yet; see its log");
    }
    Ok((path, added))
}
