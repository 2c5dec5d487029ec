//! Takes stock of a view when a run has ended.
//!
//! An overlay is no snapshot: the host's files show through as they change. So what the host has at
//! each touched path is kept now, and times of change tell whether that is what the run saw.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use super::View;
use super::baseline::Baseline;
use super::ignored::Patterns;
use super::manifest::Record;
use super::scan::{Scan, Stock, Touched, scan};
use super::tree::{Content, Node, Tree, is_folder};
use crate::config::Account;
use crate::git::UserConfig;
use crate::store::remove_tree;
use crate::wire::Name;
use crate::wire::{Context, Result, Review};

/// A larger file is known by its stamp, and has no diff. A sparse one could take hours to read.
const MAX_READ_BYTES: u64 = 256 << 20;

pub struct Survey {
    scan: Scan,
    /// The touched paths that an ignore pattern matches. Those that git tracks are for the caller
    /// to take out.
    pub ignored: HashSet<PathBuf>,
}

impl Survey {
    /// Each `.git` that was changed, other than the workspace's own repository.
    pub fn other_repositories(&self, view: &View) -> Vec<&Path> {
        let is_own = |path: &&PathBuf| {
            view.manifest.git_folder.is_some()
                && (*path == Path::new(".git")
                    || Some(path.as_path()) == view.manifest.inner_git_folder())
        };
        self.scan
            .git_paths
            .iter()
            .filter(|path| !is_own(path))
            .map(PathBuf::as_path)
            .collect()
    }
}

impl View {
    pub fn is_finalized(&self) -> bool {
        self.manifest.baseline.is_none()
    }

    pub fn survey(&self, account: &Account, stock: Stock) -> Result<Survey> {
        let survey = || {
            let upper = self.tree("upper")?;
            let lower = Tree::open(self.workspace())?;
            let scan = scan(&upper, &lower, self.manifest.inner_git_folder(), stock)?;
            let mut ignored = HashSet::new();
            if let Some(Name(git_folder)) = &self.manifest.git_folder {
                let config = UserConfig::read(&account.home.path, account.config_home());
                let mut patterns =
                    Patterns::new(&upper, &lower, git_folder, config.excludes_file());
                let matching = scan
                    .touched
                    .iter()
                    .filter(|touched| patterns.matches(&touched.path, touched.is_folder));
                ignored.extend(matching.map(|touched| touched.path.clone()));
            }
            io::Result::Ok(Survey { scan, ignored })
        };
        survey().cannot(format_args!(
            "list the changes to {}",
            self.workspace().display()
        ))
    }

    pub fn finalize(&mut self, Survey { scan, ignored }: Survey, stock: Stock) -> Result<()> {
        let Some(baseline) = self.manifest.baseline.clone() else {
            return Ok(());
        };
        let baseline = &baseline.allowing_for_clock().cannot("read the clock")?;
        let trees = self
            .tree("upper")
            .and_then(|upper| Ok((upper, Tree::open(self.workspace())?)));
        let (upper, host) = trees.cannot(format_args!("open {}", self.workspace().display()))?;

        // What has left the upper layer is no longer a change, but can still be undone.
        let applied = self
            .manifest
            .paths
            .iter()
            .filter(|(_, record)| record.is_applied());
        let mut paths: BTreeMap<_, _> = applied
            .map(|(name, record)| {
                (
                    name.clone(),
                    Record {
                        view: record.host.clone(),
                        stamp: None,
                        covers: false,
                        ..record.clone()
                    },
                )
            })
            .collect();
        for touched in &scan.touched {
            let record = self.record(touched, &ignored, baseline, &upper, &host);
            let record = stock
                .allow_for_run(record)
                .cannot(format_args!("record {}", touched.path.display()))?;
            let earlier = || self.manifest.paths.get(touched.path.as_path()).cloned();
            paths.extend(
                record
                    .or_else(earlier)
                    .map(|record| (Name(touched.path.clone()), record)),
            );
        }

        remove_tree(&self.folder.join("diffs")).cannot("remove the earlier diff")?;
        let is_same =
            paths == self.manifest.paths && !self.has_new_objects() && self.has_baseline_apart();
        let review = self.manifest.review;
        self.manifest.paths = paths;
        self.manifest.baseline.take_if(|_| stock == Stock::Final);
        if self.manifest.has_pending() {
            self.manifest.review = Review::Pending;
        }
        match is_same && self.manifest.review == review {
            true => self.save_state(),
            false => self.save(),
        }
    }

    fn record(
        &self,
        touched: &Touched,
        ignored: &HashSet<PathBuf>,
        baseline: &Baseline,
        upper: &Tree,
        host: &Tree,
    ) -> io::Result<Record> {
        let path = &touched.path;
        let covers = touched.covers;
        // An ignored folder can hold a whole build, but a single ignored file, such as .env,
        // deserves a diff.
        let is_bulk = path.parent().is_some_and(|parent| ignored.contains(parent));
        let ignored = ignored.contains(path);
        let is_worth_reading = |tree: &Tree| {
            io::Result::Ok(
                !is_bulk
                    && tree
                        .metadata(path)?
                        .is_some_and(|file| file.len() <= MAX_READ_BYTES),
            )
        };
        let earlier = self.manifest.paths.get(path.as_path());
        let stamp = touched.stamp.clone().filter(|_| !is_bulk);
        let view = if let Some(earlier) =
            earlier.filter(|earlier| stamp.is_some() && earlier.stamp == stamp)
        {
            earlier.view.clone()
        } else if is_worth_reading(upper)? {
            upper.read(path, &mut io::sink())?
        } else {
            upper.stat_node(path)?
        };
        let view = view.filter(|node| *node != Node::Special);

        if let Some(mut record) = earlier.cloned() {
            // Git has stopped ignoring it, so it needs a diff.
            let is_stamp = matches!(
                record.original,
                Some(Node::File {
                    content: Content::Stamp(_),
                    ..
                })
            );
            if is_stamp && is_worth_reading(host)? {
                let kept = self.keep(host, path)?;
                record.doubtful |= !host.holds(path, record.original.as_ref())?;
                record.original = kept.clone();
                record.host = kept;
            }

            return Ok(Record {
                view,
                stamp,
                ignored,
                covers,
                ..record
            });
        }

        let original = if is_worth_reading(host)? {
            self.keep(host, path)?
        } else {
            host.stat_node(path)?
        };
        let original = original.filter(|node| *node != Node::Special || view.is_some());
        // The host has put it there since an earlier run replaced the folder, and no run has seen
        // it.
        let is_unseen = original.is_some()
            && path
                .ancestors()
                .filter_map(|above| self.manifest.paths.get(above))
                .any(|above| above.covers);
        // A folder's own time moves with its entries, and those have their own records.
        let is_plain_folder = is_folder(view.as_ref()) && (original.is_none() || original == view);
        let doubtful = is_unseen
            || original == Some(Node::Special)
            || !baseline.is_same_workspace(host)?
            || (!is_plain_folder && baseline.may_have_changed(host, path)?);
        Ok(Record {
            host: original.clone(),
            original,
            original_attributes: None,
            view,
            stamp,
            ignored,
            covers,
            doubtful,
            merged: None,
        })
    }
}
