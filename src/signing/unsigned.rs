//! Notices the unsigned commits and tags of a run whose user signs theirs.
//!
//! Git stores a new commit as a loose object, whichever way it keeps its refs.

use std::collections::BTreeSet;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use cordon_policy::config::Workspace;
use cordon_policy::git::{Repository, outermost_repositories};
use cordon_policy::paths::open_plain_file;
use cordon_policy::planner::{PlanContext, Planned};
use flate2::read::ZlibDecoder;
use rustix::fs::CWD;
use rustix::time::{ClockId, Timespec, clock_gettime};

use super::config::SigningConfig;
use super::object::Object;

const HEADER_BYTES: u64 = 16 << 10;
/// How far down repositories are looked for, in a workspace that is none.
const MAX_DEPTH: usize = 3;
/// Git never signs the commits of a stash or of notes.
const NEVER_SIGNED: [&str; 5] = [
    "WIP on ",
    "On ",
    "index on ",
    "untracked files on ",
    "Notes ",
];

/// When the run began, by the clock that stamps files.
pub struct UnsignedCommits(Timespec);

impl UnsignedCommits {
    /// `None` if there is no cause to look afterwards.
    pub fn expect(context: &PlanContext, planned: &Planned) -> Option<Self> {
        let is_due = planned.git.may_sign && !context.profile.signs();
        is_due.then(|| Self(clock_gettime(ClockId::RealtimeCoarse)))
    }

    /// Call it when the run has ended. It blocks.
    pub fn note(&self, context: &PlanContext) -> Option<String> {
        let is_unsigned = |(own, common): &(PathBuf, PathBuf)| {
            let kinds = self.kinds_made(context, own, common);
            let config = || SigningConfig::read(context, Some(own));
            !kinds.is_empty() && config().is_ok_and(|it| kinds.iter().any(|kind| it.asks_for(kind)))
        };
        context
            .workspaces()
            .flat_map(git_folders)
            .find(is_unsigned)?;
        let how = match context.view {
            Some(_) => {
                "the operator's apply with --branch or --commits signs commits, but for a submodule's"
            }
            None => "on the host, `git rebase --force-rebase BASE` signs commits",
        };
        Some(format!(
            "git's config asks for signatures, but what this run has committed or tagged is unsigned; {how}. \
             For later runs, add `sign = true` under [git] to the rules of each of its projects, or to the profile {}",
            context.profile.name
        ))
    }

    /// `commit`, `tag`, or both.
    fn kinds_made(
        &self,
        context: &PlanContext,
        own: &Path,
        common: &Path,
    ) -> BTreeSet<&'static str> {
        let locate = |path: PathBuf| match &context.view {
            Some(view) => Some(view.find(&path)?.0),
            None => Some(path),
        };
        // Each commit or tag takes a lock in one of these.
        let locks = [
            own.to_owned(),
            common.join("refs/tags"),
            common.join("reftable"),
        ];
        if !locks
            .into_iter()
            .filter_map(locate)
            .any(|folder| self.is_new(&folder))
        {
            return BTreeSet::new();
        }
        let objects = locate(common.join("objects"));
        let folders = objects.iter().flat_map(|objects| self.new_in(objects));
        let files = folders.flat_map(|folder| Vec::from_iter(self.new_in(&folder)));
        files.filter_map(|file| self.unsigned_kind(&file)).collect()
    }

    fn unsigned_kind(&self, file: &Path) -> Option<&'static str> {
        let mut object = ZlibDecoder::new(open_plain_file(CWD, file).ok()?).take(HEADER_BYTES);
        let mut start = [0; 4];
        object.read_exact(&mut start).ok()?;
        [b"comm", b"tag "].contains(&&start).then_some(())?;
        let mut rest = Vec::new();
        object.read_to_end(&mut rest).ok()?;
        let object = Object::parse(rest.split_once_str("\0")?.1)?;
        let is_exempt = NEVER_SIGNED
            .iter()
            .any(|start| object.subject.starts_with_str(start));
        // An older one has been fetched.
        (object.time >= self.0.tv_sec && !is_exempt).then_some(object.kind)
    }

    fn new_in(&self, folder: &Path) -> impl Iterator<Item = PathBuf> {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        entries
            .map(|entry| entry.path())
            .filter(|path| self.is_new(path))
    }

    fn is_new(&self, path: &Path) -> bool {
        path.symlink_metadata()
            .is_ok_and(|it| (it.mtime(), it.mtime_nsec()) >= (self.0.tv_sec, self.0.tv_nsec))
    }
}

/// For each repository of `workspace`, the folders of its `HEAD` and of its objects.
fn git_folders(workspace: &Workspace) -> Vec<(PathBuf, PathBuf)> {
    let mut repositories = Vec::from_iter(workspace.repository.clone());
    if repositories.is_empty() {
        let is_near = |it: &Path| {
            it.ancestors()
                .take(MAX_DEPTH + 1)
                .any(|it| it == workspace.path)
        };
        let tops = outermost_repositories(&workspace.path, &is_near);
        repositories.extend(tops.iter().filter_map(|top| Repository::at(top)));
    }
    let of = |repository: Repository| {
        let folders = repository.git_folders();
        let with_objects = move |folder: PathBuf| match folder == repository.own {
            true => (folder, repository.common.clone()),
            false => (folder.clone(), folder),
        };
        folders.into_iter().map(with_objects)
    };
    repositories.into_iter().flat_map(of).collect()
}
