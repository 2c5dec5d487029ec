//! Git, with its new objects going to a folder of the view's, so that the host's stay as they are.

use std::fs::{self, File};
use std::path::PathBuf;

use super::git::Git;
use super::view::View;
use crate::plan::{Mount, MountKind, Source};
use crate::planner::PlanContext;
use crate::wire::name::quoted;
use crate::wire::{Code, Context, Name, Result};

/// Where git finds the folder that takes its new objects.
pub const SCRATCH: &str = "/run/objects";

pub struct Quarantine<'a> {
    git: &'a Git<'a>,
    context: PlanContext,
    /// Where it writes objects, and where it finds the rest.
    pub objects: PathBuf,
    pub alternate: PathBuf,
}

impl Git<'_> {
    pub(super) fn quarantine(
        &self,
        view: &View,
        part: &str,
        mut context: PlanContext,
    ) -> Result<Quarantine<'_>> {
        let Some(Name(git_folder)) = &view.manifest.git_folder else {
            let error = Code::InvalidArgument.because(format_args!(
                "{} is no git repository",
                view.workspace().display()
            ));
            return Err(error.fix("apply without a branch"));
        };
        let folder = view.folder.join("branch").join(part);
        fs::create_dir_all(folder.join("pack")).cannot("create a folder for git's objects")?;
        let kind = MountKind::Private(Source::at(folder)?);
        context.own_mounts.push(Mount {
            path: SCRATCH.into(),
            kind,
        });
        Ok(Quarantine {
            git: self,
            context,
            objects: SCRATCH.into(),
            alternate: git_folder.join("objects"),
        })
    }
}

impl Quarantine<'_> {
    pub async fn line(&self, args: &[&str]) -> Result<String> {
        let output = self.run(args, &[], None).await?;
        Ok(String::from_utf8_lossy(&output).trim().to_owned())
    }

    pub async fn run(&self, args: &[&str], input: &[u8], output: Option<&File>) -> Result<Vec<u8>> {
        let variables = vec![
            ("GIT_OBJECT_DIRECTORY".into(), self.objects.clone().into()),
            (
                "GIT_ALTERNATE_OBJECT_DIRECTORIES".into(),
                quoted(&self.alternate).into(),
            ),
            ("GIT_INDEX_FILE".into(), format!("{SCRATCH}/index").into()),
            ("GIT_NO_REPLACE_OBJECTS".into(), "1".into()),
        ];
        let args = [&["-c", "core.splitIndex=false"], args].concat();
        self.git
            .run_with(self.context.clone(), variables, &args, input, output)
            .await
    }
}
