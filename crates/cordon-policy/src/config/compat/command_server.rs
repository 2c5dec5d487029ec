//! mcp-command-server's settings: `ALLOWED_COMMANDS`, `CONFIRMATION_TIMEOUT`, and the YAML at
//! `COMMAND_CONFIG`.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use serde::Deserialize;

use super::{DropIn, bare, path};
use crate::api::{ByteSize, Code, Result};
use crate::config::account::Account;
use crate::config::commands::{CommandRule, Commands};
use crate::config::document::Document;
use crate::config::file::Config;
use crate::config::roots::Roots;
use crate::host;

const BUILT_IN: &str =
    "commands: { ls: { allowed_flags: [-l, -a, -h] }, cd: , npm run: , npm install: , npm test: ,
    python -m pytest: , pip install: , pip list: , pip freeze: ,
    git status: , git pull: , git push: , git checkout: }";

/// What the adapter sees to, since the broker's rules don't.
#[derive(Clone, Default)]
pub struct Extras {
    pub max_file_size: Option<ByteSize>,
    pub working_dir: Option<PathBuf>,
    pub max_entries: Option<usize>,
    pub description: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    commands: Option<BTreeMap<String, Option<Entry>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Entry {
    allowed_flags: Option<Vec<String>>,
    allowed_paths: Option<Vec<String>>,
    excluded_paths: Option<Vec<String>>,
    max_file_size: Option<ByteSize>,
    working_dir: Option<String>,
    max_entries: Option<usize>,
    description: Option<String>,
}

pub fn load(config: &mut Config, account: &Account) -> Result<DropIn> {
    let setting = |name| env::var(name).ok().filter(|value| !bare(value).is_empty());
    let own = config
        .tools
        .entry(toml::Spanned::new(0..0, "system_run".to_owned()))
        .or_default();
    own.confirm.get_or_insert(true);
    if let Some(seconds) = setting("CONFIRMATION_TIMEOUT") {
        let invalid =
            |error| Code::InvalidArgument.because(format_args!("CONFIRMATION_TIMEOUT: {error}"));
        own.confirm_timeout = bare(&seconds).parse().map_err(invalid)?;
    }

    let names = env::var("ALLOWED_COMMANDS").ok();
    let is_built_in = names.is_none() && setting("COMMAND_CONFIG").is_none();
    let document = match setting("COMMAND_CONFIG") {
        Some(file) => Document::read(&path(&file, account))?,
        None => Document {
            text: if is_built_in { BUILT_IN } else { "" }.to_owned(),
            ..Document::default()
        },
    };
    let invalid =
        |error| Code::InvalidArgument.because(format_args!("{}: {error}", document.path.display()));
    let file: Option<File> = yaml_serde::from_str(&document.text).map_err(invalid)?;
    config
        .other_files
        .extend(setting("COMMAND_CONFIG").map(|_| document.path.clone()));

    let mut rules = BTreeMap::new();
    let mut extras = BTreeMap::new();
    let mut folders = Vec::new();
    for (name, entry) in file.and_then(|file| file.commands).into_iter().flatten() {
        let Entry {
            allowed_flags,
            allowed_paths,
            excluded_paths,
            max_file_size,
            working_dir,
            max_entries,
            description,
        } = entry.unwrap_or_default();
        let absolute = |texts: Vec<String>| {
            texts
                .iter()
                .map(|text| path(text.trim_end_matches('*'), account))
                .collect::<Vec<_>>()
        };
        let paths = allowed_paths.map(absolute);
        let working_dir = working_dir.map(|folder| path(&folder, account));
        folders.extend(paths.iter().flatten().chain(&working_dir).cloned());
        let paths = paths.map(|paths| {
            paths
                .iter()
                .map(|path| path.to_string_lossy().into_owned())
                .collect()
        });
        let excluded = excluded_paths
            .into_iter()
            .flatten()
            .map(|text| match bare(&text) {
                name if !name.starts_with(['/', '~', '$']) => {
                    format!("$roots/**/{}", name.trim_start_matches("./")).parse()
                }
                _ => path(&text, account).to_string_lossy().parse(),
            });
        let hide = excluded
            .collect::<Result<_, _>>()
            .map_err(|error: String| Code::InvalidArgument.because(error))?;
        rules.insert(
            spelt_out(&name),
            CommandRule {
                subcommands: None,
                flags: allowed_flags,
                paths,
                hide,
            },
        );
        extras.insert(
            spelt_out(&name),
            Extras {
                max_file_size,
                working_dir,
                max_entries,
                description,
            },
        );
    }
    if let Some(names) = names {
        let all = Commands(std::mem::take(&mut rules));
        let all_extras = extras.clone();
        for name in names
            .split([',', '\n'])
            .map(|name| spelt_out(name.trim_start_matches('\u{feff}')))
            .filter(|name| !name.is_empty())
        {
            let words: Vec<_> = name.split(' ').map(String::from).collect();
            let own = all.find(&words[0], &words[1..]);
            // `git` stands for the subcommands that the file has rules for, and `git log` has the
            // rules for `git`.
            let mut narrower = all
                .0
                .iter()
                .filter(|(key, _)| key.starts_with(&format!("{name} ")))
                .peekable();
            if own.is_some() || narrower.peek().is_none() {
                rules.insert(
                    name.clone(),
                    own.map(|(_, rule)| rule.clone()).unwrap_or_default(),
                );
                extras.extend(
                    own.and_then(|(key, _)| Some((name.clone(), all_extras.get(key)?.clone()))),
                );
            }
            rules.extend(narrower.map(|(key, rule)| (key.clone(), rule.clone())));
        }
    }

    if config.roots.is_empty() {
        let start = env::current_dir()
            .ok()
            .filter(|folder| folders.is_empty() || !document.path.starts_with(folder));
        let mut offered: Vec<_> = start
            .into_iter()
            .chain(folders)
            .filter(|folder| Roots::new(std::slice::from_ref(folder), account).is_ok())
            .collect();
        offered.extend(offered.is_empty().then(|| account.home.path.clone()));
        config.roots = offered
            .iter()
            .map(|folder| folder.to_string_lossy().into_owned())
            .collect();
    }
    Ok(DropIn {
        commands: Some(Commands(rules)),
        is_built_in,
        extras,
        ..DropIn::default()
    })
}

/// `git-status` stands for `git status`, unless there is a program of that name, or none called
/// `git`.
fn spelt_out(name: &str) -> String {
    let is_program = |name: &str| {
        env::var_os("PATH")
            .iter()
            .flat_map(env::split_paths)
            .any(|folder| host::is_file(&folder.join(name)))
    };
    match bare(name).split_once('-') {
        Some((program, subcommand)) if !is_program(bare(name)) && is_program(program) => {
            format!("{program} {subcommand}")
        }
        _ => bare(name).split_whitespace().collect::<Vec<_>>().join(" "),
    }
}
