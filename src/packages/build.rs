//! From a list of names to a project's new layer. Until its last step, the project has the old one.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use cordon_policy::config::Settings;

use super::manager::{Manager, host_stamp};
use super::shelf::{Contents, Layer, Package, PackageName, Refusal, Shelf};
use super::tree;
use crate::api::{Code, Context, Result, Run};
use crate::blocking::unblock;
use crate::run::Runner;
use crate::store::remove_tree;

const MAX_NAMES: usize = 500;

pub enum Change {
    /// Also brings the others up to date.
    Add(Vec<PackageName>),
    Remove(Vec<PackageName>),
    /// Only if the host's packages have changed.
    FollowHost,
}

pub struct Installer {
    pub runner: Arc<Runner>,
    pub settings: Arc<Settings>,
    pub project: PathBuf,
}

#[derive(Default)]
pub struct Installed {
    pub contents: Contents,
    /// That of the last step, with what the caller should know.
    pub run: Run,
}

impl Installed {
    /// One line for each package.
    pub fn listing(&self) -> String {
        let packages = self.contents.packages.iter();
        packages
            .map(|it| format!("{} {}\n", it.name.as_str(), it.version))
            .collect()
    }
}

impl Installer {
    pub async fn apply(&self, change: Change) -> Result<Installed> {
        let shelf = self.shelf();
        let _lock = unblock(move || shelf.lock()).await?;
        let outcome = self.replace_layer(change).await;
        let shelf = self.shelf();
        unblock(move || shelf.sweep()).await;
        outcome
    }

    fn shelf(&self) -> Shelf {
        Shelf::of(&self.settings.account)
    }

    async fn replace_layer(&self, change: Change) -> Result<Installed> {
        let old = self.shelf().layer_of(&self.project)?;
        let mut contents = old
            .as_ref()
            .map(Layer::contents)
            .transpose()?
            .unwrap_or_default();
        let host = host_stamp();
        let mut names = contents.names.clone();
        match &change {
            Change::Add(more) => names.extend(more.iter().cloned()),
            Change::Remove(fewer) => {
                if let Some(unknown) = fewer.iter().find(|it| !names.contains(it)) {
                    let error = format!("{} was not added to this project", unknown.as_str());
                    return Err(Code::NotFound.because(error).fix("see `cordon pkg list`"));
                }
                names.retain(|it| !fewer.contains(it));
            }
            // Another run has seen to it meanwhile.
            Change::FollowHost if contents.host == host => {
                return Ok(Installed {
                    contents,
                    ..Installed::default()
                });
            }
            Change::FollowHost => {}
        }
        if names.len() > MAX_NAMES {
            return Err(Code::TooLarge.because(format_args!(
                "a project can ask for {MAX_NAMES} packages at most"
            )));
        }
        if names.is_empty() {
            self.shelf()
                .give(&self.project, None)
                .cannot("remove the packages")?;
            return Ok(Installed::default());
        }

        // Its own lists lead to the versions that it has, as long as those fit the host.
        if !matches!(change, Change::Add(_))
            && let Ok(installed) = self.build(&names, old.as_ref()).await
        {
            return Ok(installed);
        }
        let outcome = self.build(&names, None).await;
        if let (Err(error), Change::FollowHost, Some(old)) = (&outcome, change, old) {
            contents.refused = Some(Refusal {
                host,
                time: SystemTime::now(),
                cause: error.summary().to_owned(),
            });
            old.describe(&contents)?;
        }
        outcome
    }

    /// With the lists of `earlier`, or else with the latest.
    async fn build(
        &self,
        names: &BTreeSet<PackageName>,
        earlier: Option<&Layer>,
    ) -> Result<Installed> {
        let (shelf, host) = (self.shelf(), host_stamp());
        let layer = shelf.new_layer()?;
        let (root, work) = (layer.root(), layer.folder.join("work"));
        fs::create_dir(&work).cannot("make a folder for the downloads")?;
        let lists = earlier.map_or(shelf.database(), Layer::database);
        let manager =
            Manager::open(Arc::clone(&self.runner), &self.settings, &lists, &work).await?;
        // A list that can't be fetched or verified is not used, and the others may well do.
        let stale = match earlier {
            None => manager.refresh().await.err(),
            Some(_) => None,
        };
        let packages = manager.resolve(names).await.map_err(|error| match &stale {
            Some(stale) => error.fix(format_args!(
                "its lists could not be renewed: {}",
                stale.message
            )),
            None => error,
        })?;

        let missing = Vec::from_iter(packages.iter().filter(|it| !shelf.unpacked(it).exists()));
        if !missing.is_empty() {
            manager.fetch(&missing).await?;
        }
        let arrival = |it: &&Package| {
            (
                work.join("unpacked").join(it.name.as_str()),
                shelf.unpacked(it),
            )
        };
        let arrivals = Vec::from_iter(missing.iter().map(arrival));
        let folders = Vec::from_iter(packages.iter().map(|it| shelf.unpacked(it)));
        let (own_shelf, own_root) = (shelf.clone(), root.clone());
        let assembled = unblock(move || {
            own_shelf.sync()?;
            arrivals
                .iter()
                .try_for_each(|(from, to)| fs::rename(from, to))?;
            tree::assemble(&own_root, &folders)
        });
        let programs = assembled.await.cannot("put the packages together")?;
        let mut run = manager.link(root.clone(), &programs).await?.run;
        run.notes = Vec::from_iter(
            stale.map(|it| format!("not every list of packages is current: {}", it.message)),
        );

        let contents = Contents {
            names: names.clone(),
            packages,
            host,
            refused: None,
        };
        layer.describe(&contents)?;
        let project = self.project.clone();
        let given = unblock(move || {
            fs::rename(work.join("ld.so.cache"), root.join("etc/ld.so.cache"))?;
            remove_tree(&work)?;
            tree::link_all(&lists, &layer.database())?;
            shelf.give(&project, Some(&layer))
        });
        given.await.cannot("store the packages")?;
        Ok(Installed { contents, run })
    }
}
