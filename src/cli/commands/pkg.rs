//! `cordon pkg`: the system packages of the project that you are in.

use std::path::PathBuf;
use std::sync::Arc;

use cordon_policy::config::{Account, Roots};
use cordon_policy::paths::Resolved;
use futures_util::FutureExt;
use serde_json::json;

use crate::api::Result;
use crate::cli::absolute;
use crate::cli::operator::Operator;
use crate::cli::output::print;
use crate::packages::{Change, Contents, Installer, PackageName, Refusal, Shelf};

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
    /// Fetch packages from the host's repositories, for this project's runs. Also updates the others
    Add {
        #[arg(value_parser = PackageName::parse)]
        names: Vec<PackageName>,
    },
    /// List this project's packages
    List,
    /// Take packages away again, with what only they need
    Remove {
        #[arg(required = true, value_parser = PackageName::parse)]
        names: Vec<PackageName>,
    },
}

impl Args {
    pub fn run(self, config: Option<PathBuf>) -> Result<()> {
        let account = Account::current()?;
        let here = Resolved::new(&absolute(".")?).path;
        let workspace = Roots::around(&here, &account)?.workspace(&here, &account)?;
        let project = workspace.main_folder().to_owned();
        let change = |name, names: &[PackageName], change| {
            let arguments = json!({ "packages": names, "project": project.to_string_lossy() });
            let operator = Operator::in_workspace(workspace.path.clone(), config, false)?;
            let installed = operator.call(name, arguments, |call| {
                let installer = Installer {
                    runner: Arc::clone(&call.broker.runner),
                    settings: Arc::clone(&call.settings),
                    project: project.clone(),
                };
                async move { call.unless_cancelled(installer.apply(change)).await? }.boxed()
            })?;
            installed.run.notes.iter().for_each(print::remark);
            Result::<_>::Ok(installed.contents)
        };
        let contents = match self.action {
            Action::Add { names } => change("pkg add", &names, Change::Add(names.clone()))?,
            Action::Remove { names } => {
                change("pkg remove", &names, Change::Remove(names.clone()))?
            }
            Action::List => {
                let layer = Shelf::of(&account).layer_of(&project)?;
                layer
                    .map(|it| it.contents())
                    .transpose()?
                    .unwrap_or_default()
            }
        };
        show(&contents, self.json);
        Ok(())
    }
}

fn show(
    Contents {
        names,
        packages,
        refused,
        ..
    }: &Contents,
    as_json: bool,
) {
    if let Some(Refusal { cause, .. }) = refused {
        print::remark(format_args!(
            "runs lack these, since they no longer fit the host: {cause}"
        ));
    }
    if as_json {
        return print::json(&json!({ "names": names, "packages": packages }));
    }
    let own = packages.iter().map(|it| {
        let why = if names.contains(&it.name) {
            "added"
        } else {
            "needed"
        };
        [it.name.as_str(), &it.version, why]
    });
    let others = names
        .iter()
        .filter(|name| packages.iter().all(|it| it.name != **name));
    let others = others.map(|name| {
        [
            name.as_str(),
            "-",
            "added; the host or another package has it",
        ]
    });
    print::table(
        ["PACKAGE", "VERSION", "WHY"],
        own.chain(others).map(|row| row.map(String::from)),
    );
}
