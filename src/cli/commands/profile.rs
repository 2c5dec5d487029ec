//! `cordon profile`.

use std::path::{Path, PathBuf};

use cordon_policy::config::file::Config;
use cordon_policy::config::{Account, Catalog, Origins, Profile, Projects, Roots};
use serde_json::json;
use toml_edit::{DocumentMut, Item, Table, Value};

use crate::api::text::printable;
use crate::api::{Code, Result};
use crate::cli::absolute;
use crate::cli::output::print;
use crate::operator::edit::parse_toml;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the shipped profiles and your own
    List,
    /// Print the rules of a run in this folder with that profile, and where each comes from
    Show {
        /// The profile's name, as `cordon profile list` shows it
        name: String,
    },
    /// Check a profile file
    Check {
        /// A TOML file, which need not be among the profiles yet
        file: PathBuf,
    },
}

impl Args {
    pub fn run(self, config: Option<&Path>) -> Result<()> {
        let account = Account::current()?;
        let config = Config::load(config, &account)?;
        let catalog = config.catalog()?;
        match &self.action {
            Action::List => self.list(&catalog),
            Action::Show { name } => {
                let mut origins = catalog.origins(name)?;
                let profile = with_projects(catalog.get(name)?, &config, &account, &mut origins)?;
                self.show(profile, &origins)
            }
            Action::Check { file } if self.json => {
                self.show(catalog.check(file)?, &Origins::default())
            }
            Action::Check { file } => catalog
                .check(file)
                .map(|_| print::line(format_args!("{} is valid", file.display()))),
        }
    }

    fn list(&self, catalog: &Catalog) -> Result<()> {
        let mut rows = Vec::new();
        for name in catalog.names() {
            let source = catalog
                .user_file(name)
                .map_or("shipped".into(), |file| file.display().to_string());
            rows.push([name.to_owned(), source, catalog.get(name)?.description]);
        }
        if self.json {
            let profile = |[name, source, description]: &[String; 3]| json!({ "name": name, "source": source, "description": description });
            print::json(&json!({ "profiles": rows.iter().map(profile).collect::<Vec<_>>() }));
        } else {
            print::table(["NAME", "SOURCE", "DESCRIPTION"], rows);
        }
        Ok(())
    }

    fn show(&self, mut profile: Profile, origins: &Origins) -> Result<()> {
        profile.limits = profile.limits.or_defaults();
        let text =
            toml::to_string_pretty(&profile).map_err(|error| Code::Internal.because(error))?;
        let mut document: DocumentMut = parse_toml(&text)?;
        let mut sources = Vec::new();
        annotate(document.as_table_mut(), &[], origins, &mut sources);
        if self.json {
            let mut fields = json!(profile);
            fields["sources"] = sources.into();
            print::json(&fields);
        } else {
            print::line(document.to_string().trim_end());
        }
        Ok(())
    }
}

/// As a run in the current folder gets it.
fn with_projects(
    mut profile: Profile,
    config: &Config,
    account: &Account,
    origins: &mut Origins,
) -> Result<Profile> {
    let projects = Projects::load(config, account, &[])?;
    projects.add_guards_to(&mut profile);
    let files = &mut profile.files;
    for pattern in files.hide.iter_mut().chain(&mut files.protect) {
        *pattern = pattern.clone().spelt_out();
    }
    for project in projects.iter() {
        let mut own = Profile::default();
        own.files.hide.clone_from(&files.hide);
        own.files.protect.clone_from(&files.protect);
        for list in [&mut own.files.hide, &mut own.files.protect] {
            list.retain(|pattern| pattern.project.as_ref() == Some(&project.folder));
        }
        origins.add(&project.folder, &own);
    }
    let here = absolute(".")?;
    let Ok(roots) = Roots::around(&here, account) else {
        return Ok(profile);
    };
    let Ok(workspace) = roots.workspace(&here, account) else {
        return Ok(profile);
    };
    let takes_grants = profile.writes(&workspace.path, &roots, account);
    let standing = projects.standing([&workspace].into_iter(), takes_grants, account);
    projects
        .of(&standing)
        .for_each(|it| origins.add(&it.folder, &it.grants()));
    for project in projects
        .of(&standing)
        .filter(|it| it.rules.demands_review())
    {
        origins.add(
            &project.folder,
            &Profile {
                review: Some(true),
                ..Profile::default()
            },
        );
    }
    Ok(Profile::clone(
        &projects.lay_over(&profile.into(), &standing),
    ))
}

/// Puts a comment with its source beside each value, and adds those to `sources`. In a list, one
/// comment stands for all the entries that follow it.
fn annotate(
    table: &mut Table,
    path: &[&str],
    origins: &Origins,
    sources: &mut Vec<serde_json::Value>,
) {
    for (key, item) in table.iter_mut() {
        let path = [path, &[key.get()]].concat();
        let mut source_of = |value: &Value| {
            let value: toml::Value = value.clone().decorated("", "").to_string().parse().ok()?;
            let source = origins.of(&path, &value)?;
            sources.push(json!({ "key": path, "value": value, "source": source }));
            Some(printable(source, false))
        };
        match item {
            Item::Table(inner) => annotate(inner, &path, origins, sources),
            Item::Value(Value::Array(list)) if !list.is_empty() => {
                let mut last = None;
                for entry in list.iter_mut() {
                    let source = source_of(entry);
                    let heading = source.iter().filter(|_| source != last);
                    let heading: String = heading.map(|it| format!("\n    # {it}")).collect();
                    entry.decor_mut().set_prefix(heading + "\n    ");
                    last = source;
                }
                list.set_trailing("\n");
                list.set_trailing_comma(true);
            }
            Item::Value(value) if !value.is_array() => {
                let comment = source_of(value).map(|source| format!("  # {source}"));
                value.decor_mut().set_suffix(comment.unwrap_or_default());
            }
            _ => {}
        }
    }
}
