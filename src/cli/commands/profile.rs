//! `cordon profile`.

use std::path::{Path, PathBuf};

use cordon_policy::config::file::Config;
use cordon_policy::config::{Account, Catalog, Profile};
use serde_json::json;

use crate::api::{Code, Result};
use crate::cli::output::print;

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
    /// Print a profile, with all that it extends merged in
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
        let catalog = Config::load(config, &Account::current()?)?.catalog()?;
        match &self.action {
            Action::List => self.list(&catalog),
            Action::Show { name } => self.show(catalog.get(name)?),
            Action::Check { file } if self.json => self.show(catalog.check(file)?),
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

    fn show(&self, mut profile: Profile) -> Result<()> {
        profile.limits = profile.limits.or_defaults();
        if self.json {
            print::json(&profile);
        } else {
            print::line(
                toml::to_string_pretty(&profile)
                    .map_err(|error| Code::Internal.because(error))?
                    .trim_end(),
            );
        }
        Ok(())
    }
}
