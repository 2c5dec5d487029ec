//! The user's `PATH`, which a service does not inherit: `setup` records it, and `doctor` compares
//! it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use cordon_policy::config::{Account, Anchor, Settings, own_search_path};
use cordon_policy::paths::Resolved;
use rustix::fs::{Access as Permission, access};

use super::doctor::{Check, Status};

/// What systemd gives a service.
const SERVICE_PATH: [&str; 4] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"];
const MAX_LISTED: usize = 3;

/// This process's `PATH` as the config writes it.
pub fn to_record(account: &Account, roots: &[PathBuf]) -> Vec<String> {
    let mut recorded = Vec::new();
    for folder in lasting_folders(account, roots) {
        let folder = folder
            .strip_prefix(&account.home.path)
            .map_or(folder.clone(), |rest| Path::new("~").join(rest));
        let text = folder.to_string_lossy().into_owned();
        if !recorded.contains(&text) {
            recorded.push(text);
        }
    }
    recorded
}

/// Leaves out the folders of whatever project the shell is in, such as its venv.
fn lasting_folders(account: &Account, roots: &[PathBuf]) -> Vec<PathBuf> {
    let is_a_projects = |folder: &Path| {
        roots
            .iter()
            .any(|root| folder.starts_with(root) && !account.home.path.starts_with(root))
    };
    let folders = own_search_path()
        .into_iter()
        .filter(|folder| folder.is_absolute() && !is_a_projects(folder));
    // A link there, such as fnm makes for each shell, goes with the session.
    folders
        .map(|folder| {
            if folder.starts_with("/run/user") {
                Resolved::new(&folder).path
            } else {
                folder
            }
        })
        .collect()
}

/// Whether a server's runs find the same programs as this shell.
pub fn check(settings: &Settings) -> Check {
    let Settings {
        account, config, ..
    } = settings;
    let mut servers = match config.recorded_path(account) {
        Some(recorded) => recorded,
        // Only a service needs a certificate.
        None if config.http.cert.is_some() => SERVICE_PATH.map(PathBuf::from).into(),
        None => {
            return Check::ok(
                "path",
                "a server's runs get the PATH that it is started with",
            );
        }
    };
    let added = settings
        .profile("base")
        .into_iter()
        .flat_map(|base| &base.env.path);
    servers.extend(added.map(|spec| match spec.anchor {
        Anchor::Home => account.home.path.join(&spec.rest),
        _ => Path::new("/").join(&spec.rest),
    }));

    let roots: Vec<_> = settings
        .roots
        .iter()
        .map(|root| root.path.clone())
        .collect();
    let theirs = programs(&servers);
    let mut differences = Vec::new();
    for (name, ours) in programs(&lasting_folders(account, &roots)) {
        let here = format!("{} is {} here", name.display(), ours.display());
        match theirs.get(&name) {
            Some(other)
                if *other == ours || Resolved::new(other).path == Resolved::new(&ours).path => {}
            // These come first, since a wrong program is harder to notice than a missing one.
            Some(other) => differences.insert(
                0,
                format!("{here}, but {} in a server's runs", other.display()),
            ),
            None => differences.push(format!("{here}, but missing in a server's runs")),
        }
    }
    if differences.is_empty() {
        return Check::ok(
            "path",
            "a server's runs find the same programs as this shell",
        );
    }
    if differences.len() > MAX_LISTED {
        let more = differences.split_off(MAX_LISTED).len();
        differences.push(format!("{more} more differ"));
    }
    let file = config.document.path.to_string_lossy();
    let fix = format!(
        "cordon setup --path --config {}   # then reload the server",
        shlex::try_quote(&file).unwrap_or_default()
    );
    Check::bad(Status::Warn, "path", differences.join("; "), fix)
}

/// The file that each name leads to.
fn programs(folders: &[PathBuf]) -> BTreeMap<OsString, PathBuf> {
    let mut found = BTreeMap::new();
    for entry in folders.iter().flat_map(fs::read_dir).flatten().flatten() {
        let path = entry.path();
        if path.is_file() && access(&path, Permission::EXEC_OK).is_ok() {
            found.entry(entry.file_name()).or_insert(path);
        }
    }
    found
}
