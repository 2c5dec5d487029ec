//! Runs git for review's own ends. It obeys the repository's config, so it gets a sandbox that
//! holds nothing else.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::config::{Roots, Settings};
use cordon_policy::git::Repository;
use cordon_policy::paths::Resolved;
use cordon_policy::planner::{PlanContext, Purpose, ViewLayers};
use cordon_sandbox::plan::{Access, Overlay, Source};

use super::super::views::View;
use crate::api::text::abridged;
use crate::api::{Code, Context, Result};
use crate::run::{ProgramSpec, RunSpec, Runner, ShortRun};
use crate::store::remove_tree;

const TIMEOUT: Duration = Duration::from_secs(300);
/// Each sandbox takes longer to start than git, so related commands share one.
const PRELUDE: &str = r#"set -e
git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor=false "$@"; }
scratch() { GIT_INDEX_FILE=/tmp/index git -c core.splitIndex=false -c core.sparseCheckout=false -c index.sparse=false "$@"; }
"#;

#[derive(Clone, Copy)]
pub struct Git<'a> {
    pub runner: &'a Arc<Runner>,
    pub settings: &'a Arc<Settings>,
}

/// A repository, as one sandbox shows it.
#[derive(Clone)]
pub struct Place<'a> {
    git: Git<'a>,
    pub(super) context: PlanContext,
    pub git_dir: PathBuf,
    /// Holds the upper layers, if what git writes goes there and not to the host.
    pub scratch: Option<PathBuf>,
}

/// A file in one of git's trees.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Blob {
    pub mode: String,
    pub id: String,
}

/// What each changed path was, and what it becomes.
pub type Delta = BTreeMap<PathBuf, [Option<Blob>; 2]>;

impl<'a> Git<'a> {
    /// The host's repository. Its files are read-only, and `history` is the access to its git folder.
    pub(super) fn on_host(self, view: &View, git_dir: &Path, history: Access) -> Result<Place<'a>> {
        let repository = Repository::with_git_folder(view.workspace(), git_dir.to_owned());
        let common = Resolved::new(&repository.common);
        if !common.links.is_empty() || !git_dir.join("HEAD").exists() {
            return Err(Code::NotFound
                .because(format_args!("the git folder {} is gone", git_dir.display())));
        }
        let mut place = self.place(view.workspace(), git_dir, Access::Read)?;
        place.context.grants.push((common, history));
        Ok(place)
    }

    pub(super) fn on_view(
        self,
        view: &View,
        layers: ViewLayers,
        git_dir: &Path,
    ) -> Result<Place<'a>> {
        // The overlays take the place of the grants.
        let mut place = self.place(view.workspace(), git_dir, Access::Write)?;
        place.context.view = Some(layers);
        Ok(place)
    }

    /// The host's repository, with all that is written going to `folder`.
    pub(super) fn in_scratch(
        self,
        view: &View,
        git_dir: &Path,
        folder: PathBuf,
    ) -> Result<Place<'a>> {
        self.on_host(view, git_dir, Access::Read)?;
        let source = |name: String| {
            fs::create_dir_all(folder.join(&name)).cannot("create a folder for git")?;
            Result::<_>::Ok(Source::at(folder.join(name))?)
        };
        let mut overlays = Vec::new();
        for layer in view.layers() {
            let upper = Some((
                source(layer.upper.into())?,
                source(format!("work/{}", layer.upper))?,
            ));
            let lower = vec![Source::at(&layer.host)?];
            overlays.push((layer.host, Overlay { lower, upper }));
        }
        let layers = ViewLayers {
            overlays,
            ..view.bare_layers()?
        };
        Ok(Place {
            scratch: Some(folder),
            ..self.on_view(view, layers, git_dir)?
        })
    }

    fn place(self, workspace: &Path, git_dir: &Path, access: Access) -> Result<Place<'a>> {
        let profile = self.settings.profile("base")?.without_data();
        let roots = Roots::new(&[workspace.to_owned()], &self.settings.account)?;
        let context = PlanContext {
            purpose: Purpose::Helper,
            grants: vec![(Resolved::new(workspace), access)],
            ..PlanContext::in_folder(self.settings, profile.into(), roots, workspace)?
        };
        Ok(Place {
            git: self,
            context,
            git_dir: git_dir.to_owned(),
            scratch: None,
        })
    }
}

impl Place<'_> {
    /// The same, with the files in `folder` laid over the workspace's.
    pub fn with_files(&self, folder: &Path) -> Result<Self> {
        let mut place = self.clone();
        for (_, overlay) in place
            .context
            .view
            .iter_mut()
            .flat_map(|view| view.overlays.first_mut())
        {
            overlay.lower.insert(0, Source::at(folder)?);
        }
        Ok(place)
    }

    /// Runs a shell script in which `git` works on this repository, and `scratch` is git with an
    /// index of its own. Returns its output.
    pub async fn run(&self, script: &str, args: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let args: Vec<_> = args.iter().map(OsStr::new).collect();
        self.run_with(
            script,
            &args,
            ShortRun {
                input,
                ..ShortRun::within(TIMEOUT)
            },
            None,
        )
        .await
    }

    /// For a script that needs no input, and prints text.
    pub async fn text(&self, script: &str, args: &[&str]) -> Result<String> {
        Ok(text(&self.run(script, args, &[]).await?))
    }

    pub async fn run_on_paths(
        &self,
        script: &str,
        paths: &[&OsStr],
        input: &[u8],
    ) -> Result<Vec<u8>> {
        self.run_with(
            script,
            paths,
            ShortRun {
                input,
                ..ShortRun::within(TIMEOUT)
            },
            None,
        )
        .await
    }

    pub async fn run_into(&self, script: &str, input: &[u8], output: &File) -> Result<()> {
        let run = ShortRun {
            timeout: TIMEOUT,
            input,
            output: Some(output),
        };
        self.run_with(script, &[], run, None).await.map(drop)
    }

    pub async fn run_from(&self, script: &str, input: File) -> Result<()> {
        self.run_with(script, &[], ShortRun::within(TIMEOUT), Some(input))
            .await
            .map(drop)
    }

    async fn run_with(
        &self,
        script: &str,
        args: &[&OsStr],
        run: ShortRun<'_>,
        input: Option<File>,
    ) -> Result<Vec<u8>> {
        let overlays = self.context.view.iter().flat_map(|view| &view.overlays);
        for (_, work) in overlays.filter_map(|(_, overlay)| overlay.upper.as_ref()) {
            // The kernel leaves a mark there that keeps the layer from being mounted again.
            remove_tree(&work.path.join("work")).cannot("clear an overlay's work folder")?;
        }
        let script = format!("{PRELUDE}{script}");
        let shell = ["sh", "-c", &script, "git"].map(OsStr::new);
        let program = ProgramSpec {
            variables: vec![
                ("GIT_DIR".into(), self.git_dir.clone().into()),
                // A submodule's own may have moved.
                (
                    "GIT_WORK_TREE".into(),
                    self.context.workspace.path.clone().into(),
                ),
                ("GIT_NO_REPLACE_OBJECTS".into(), OsString::from("1")),
            ],
            trusted_path_only: true,
            ..ProgramSpec::new(shell.iter().chain(args))
        };
        let planned = RunSpec::program(self.context.clone(), program)
            .plan()
            .await?;
        let output = run
            .collect_with(self.git.runner, planned, "git", input.map(Into::into))
            .await?;
        if output.run.exit_code != Some(0) {
            let cause = abridged(output.stderr.trim(), 500).into_owned();
            return Err(Code::Unavailable.because(format_args!("git failed: {cause}")));
        }
        Ok(output.stdout)
    }

    /// Between two commits or trees.
    pub async fn delta(&self, from: &str, to: &str) -> Result<Delta> {
        let script = r#"git diff-tree -r -z --no-renames --ignore-submodules=none "$1" "$2""#;
        Ok(changes_in(&self.run(script, &[from, to], &[]).await?).collect())
    }

    /// What each of `commits` changes. A line of two stands for the way from the second to the first.
    pub async fn changes_of(&self, commits: &[u8]) -> Result<Vec<(PathBuf, [Option<Blob>; 2])>> {
        let script = "git diff-tree --stdin -r -z --root --diff-merges=first-parent --no-commit-id \
                      --no-renames --ignore-submodules=none";
        Ok(changes_in(&self.run(script, &[], commits).await?).collect())
    }

    /// The commit that `name` stands for, if there is one.
    pub async fn commit(&self, name: &str) -> Result<Option<String>> {
        let id = self
            .text(
                r#"git rev-parse --verify --quiet "$1^{commit}" || true"#,
                &[name],
            )
            .await?;
        Ok(Some(id).filter(|id| !id.is_empty()))
    }

    pub async fn empty_tree(&self) -> Result<String> {
        self.text("git hash-object -t tree /dev/null", &[]).await
    }
}

impl Blob {
    pub fn is_gitlink(&self) -> bool {
        self.mode == "160000"
    }
}

pub fn text(output: &[u8]) -> String {
    String::from_utf8_lossy(output).trim().to_owned()
}

/// One line for each of `items`, which starts with `prefix`.
pub fn lines<'a>(prefix: &str, items: impl IntoIterator<Item = &'a String>) -> String {
    items
        .into_iter()
        .map(|item| format!("{prefix}{item}\n"))
        .collect()
}

/// Git in a view can print anything, and these become its arguments elsewhere.
pub fn is_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Reads what `git diff-tree -z` prints.
fn changes_in(listing: &[u8]) -> impl Iterator<Item = (PathBuf, [Option<Blob>; 2])> {
    let mut fields = listing.split(|byte| *byte == 0);
    std::iter::from_fn(move || {
        let header = str::from_utf8(fields.next()?).ok()?.strip_prefix(':')?;
        let words: Vec<_> = header.split(' ').collect();
        let blob = |side: usize| {
            let (mode, id) = (*words.get(side)?, *words.get(side + 2)?);
            (mode != "000000" && is_id(id)).then(|| Blob {
                mode: mode.into(),
                id: id.into(),
            })
        };
        Some((OsStr::from_bytes(fields.next()?).into(), [blob(0), blob(1)]))
    })
}
