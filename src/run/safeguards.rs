//! What is done on the host around a run so that its guards hold, and what the caller is told
//! afterwards.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::git_copies;
use crate::blocking::unblock;
use crate::git::Index;
use crate::plan::{Access, Mount, MountKind, Overlay};
use crate::planner::{HostWatch, PlanContext, Planned, Purpose, TrackedHidden};
use crate::store::Holds;
use crate::wire::{Context, Result};

pub struct Safeguards {
    context: Arc<PlanContext>,
    planned: Arc<Planned>,
    watch: Option<HostWatch>,
    /// Taken only by [`Self::end`], or when this is dropped.
    holds: Option<Holds>,
}

impl Safeguards {
    /// Only a program of the caller's choosing has any. It adds to `notes` what could not be done.
    /// A view that is mounted must not be changed from beneath, and has its service's marks.
    pub async fn begin(
        context: &Arc<PlanContext>,
        planned: &Arc<Planned>,
        is_view_mounted: bool,
        notes: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        if context.purpose != Purpose::Program {
            return Ok(None);
        }
        let context = Arc::clone(context);
        let planned = Arc::clone(planned);
        let (safeguards, troubles) =
            unblock(move || Self::begin_here(context, planned, is_view_mounted)).await?;
        notes.extend(troubles);
        Ok(Some(safeguards))
    }

    fn begin_here(
        context: Arc<PlanContext>,
        planned: Arc<Planned>,
        is_view_mounted: bool,
    ) -> Result<(Self, Vec<String>)> {
        let account = context.account();
        let plan = &planned.plan;
        let mut holds = Holds::new(account);
        for root in planned
            .guards
            .must_stay_plain
            .iter()
            .filter(|root| plan.access(root) == Some(Access::Write))
        {
            holds.keep_plain(root).cannot(format_args!(
                "record that {} is no repository",
                root.display()
            ))?;
        }
        let mut notes = Vec::new();
        for TrackedHidden { git_folder, files } in &planned.tracked_hidden {
            let marked = match plan.covering(git_folder) {
                Some(Mount {
                    kind: MountKind::Host(_, Access::Write),
                    ..
                }) => holds.mark(git_folder, files),
                Some(Mount {
                    kind:
                        MountKind::Overlay(Overlay {
                            upper: Some((upper, _)),
                            ..
                        }),
                    path,
                }) if !is_view_mounted => mark_in_view(
                    &upper.path,
                    path,
                    git_folder.strip_prefix(path).unwrap_or(git_folder),
                    files,
                ),
                _ => Ok(()),
            };
            if let Err(error) = marked {
                let folder = git_folder.display();
                notes.push(format!(
                    "git may fail on hidden files, since the index in {folder} can't be changed: \
                     {error}"
                ));
            }
        }
        Ok((
            Self {
                watch: HostWatch::begin(&planned, &context.settings),
                holds: Some(holds),
                context,
                planned,
            },
            notes,
        ))
    }

    /// Call it when no process of the run is left. It can block. Returns notes.
    pub fn end(mut self, setup_folder: Option<OwnedFd>) -> Vec<String> {
        let mut notes = self.watch.take().map(HostWatch::report).unwrap_or_default();
        if let Some(setup) = setup_folder {
            notes.extend(git_copies::settle(&self.context, &self.planned, &setup));
        }
        notes.extend(self.holds.take().iter().flat_map(Holds::notes));
        notes
    }
}

impl Drop for Safeguards {
    /// For a run that has not started. Taking its holds back can wait for git's lock.
    fn drop(&mut self) {
        if let Some(holds) = self.holds.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn_blocking(|| drop(holds));
        }
    }
}

/// Gives a view an index in which git passes over `files`. The host's stays as it is.
///
/// `git_folder` starts at `lower`, the folder that `upper` is laid over. Runs have written `upper`,
/// so no link is followed.
fn mark_in_view(
    upper: &Path,
    lower: &Path,
    git_folder: &Path,
    files: &[PathBuf],
) -> io::Result<()> {
    let path = git_folder.join("index");
    let mut index = match Index::read(CWD, &upper.join(&path)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Index::read(CWD, &lower.join(&path))?
        }
        other => other?,
    };
    if index.set_skipped(files, true).is_empty() {
        return Ok(());
    }

    let open = |parent: BorrowedFd<'_>, name: &Path| {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        rustix::fs::openat2(
            parent,
            name,
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )
    };
    let mut folder = open(CWD, upper)?;
    let mut of_host = lower.to_owned();
    for name in git_folder {
        of_host.push(name);
        let made = rustix::fs::mkdirat(&folder, name, Mode::RWXU);
        folder = open(folder.as_fd(), Path::new(name))?;
        // With another mode than the host's, the folder would count as a change.
        if made != Err(Errno::EXIST) {
            rustix::fs::fchmod(
                &folder,
                Mode::from(of_host.metadata()?.permissions().mode()),
            )?;
        }
    }
    let _ = rustix::fs::unlinkat(&folder, "index", AtFlags::empty());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    index.write_to(&rustix::fs::openat(&folder, "index", flags, Mode::from(0o600))?.into())
}
