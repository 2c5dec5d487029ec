//! Notices the unsigned commits of a run whose user signs theirs.
//!
//! Git stores a new commit as a loose object, whichever way it keeps its refs.

use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use cordon_policy::git::Repository;
use cordon_policy::paths::open_plain_file;
use cordon_policy::planner::{PlanContext, Planned};
use flate2::read::ZlibDecoder;
use rustix::fs::CWD;
use rustix::time::{ClockId, Timespec, clock_gettime};

use super::config::SigningConfig;
use super::object::Object;

const HEADER_BYTES: u64 = 16 << 10;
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
        let mut repositories = context.workspaces().flat_map(|it| &it.repository);
        let is_asked_for = |it: &Repository| {
            SigningConfig::read(context, Some(&it.own)).is_ok_and(|it| it.is_asked_for)
        };
        repositories.find(|it| self.has_any(context, it) && is_asked_for(it))?;
        let how = match context.view {
            Some(_) => "the operator's apply with --branch or --commits signs them, and so does",
            None => "on the host, `git rebase --force-rebase BASE` signs them. For later runs, add",
        };
        Some(format!(
            "git's config asks for signatures, but this run's commits are unsigned; {how} `sign = true` under [git] in the profile {}",
            context.profile.name
        ))
    }

    fn has_any(&self, context: &PlanContext, repository: &Repository) -> bool {
        let locate = |path: PathBuf| match &context.view {
            Some(view) => Some(view.find(&path)?.0),
            None => Some(path),
        };
        // Each commit takes a lock in there.
        if !locate(repository.own.clone()).is_some_and(|folder| self.is_new(&folder)) {
            return false;
        }
        let objects = locate(repository.common.join("objects"));
        let folders = objects.iter().flat_map(|objects| self.new_in(objects));
        let mut files = folders.flat_map(|folder| Vec::from_iter(self.new_in(&folder)));
        files.any(|file| self.is_unsigned_commit(&file).unwrap_or(false))
    }

    fn is_unsigned_commit(&self, file: &Path) -> Option<bool> {
        let mut object = ZlibDecoder::new(open_plain_file(CWD, file).ok()?).take(HEADER_BYTES);
        let mut kind = [0; 7];
        object
            .read_exact(&mut kind)
            .ok()
            .filter(|()| kind == *b"commit ")?;
        let mut rest = Vec::new();
        object.read_to_end(&mut rest).ok()?;
        let commit = Object::parse(rest.split_once_str("\0")?.1)?;
        let is_exempt = NEVER_SIGNED
            .iter()
            .any(|start| commit.subject.starts_with_str(start));
        // An older one has been fetched.
        Some(commit.time >= self.0.tv_sec && !is_exempt)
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
