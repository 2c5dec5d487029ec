//! The path that a file tool has been given, and the sandbox in which it is used.
//!
//! The sandbox decides what can be reached. The checks here only make the refusals clearer.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cordon_policy::config::{Account, Roots};
use cordon_policy::paths::{Resolved, as_meant};
use cordon_policy::planner::{PlanContext, Purpose};
use cordon_sandbox::plan::{Access, MountKind, Plan};
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;

use super::checkpoints::{before_write, wants_checkpoint};
use super::launch;
use crate::api::files::{FileAction, FileOp};
use crate::api::{CheckpointId, Code, Context, JobId, Result};
use crate::blocking::unblock;
use crate::broker::Call;
use crate::review::ViewSet;
use crate::run::{CommandOutput, PlannedRun, RunSpec, ShortRun, Work};

const TIMEOUT: Duration = Duration::from_secs(60);

const TRANSFER_TIMEOUT: Duration = Duration::from_secs(12 * 3600);

pub struct Target {
    /// With its links resolved.
    pub path: PathBuf,
    /// As the caller has it, for messages. They must not tell where a link leads.
    given: PathBuf,
    context: PlanContext,
    /// The view that it is in, if any.
    view: Option<JobId>,
    /// The checkpoint before its write, or the note that says why there is none.
    checkpoint: OnceLock<Result<CheckpointId, String>>,
}

/// What a tool does with its path.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Read,
    /// Like reading, but a link at the end is not followed.
    Inspect,
    Write,
}

impl Target {
    /// `describe` gives what a person who must agree is shown besides the path.
    pub async fn new(
        call: &mut Call,
        given: &str,
        usage: Use,
        describe: impl FnOnce() -> String,
    ) -> Result<Self> {
        Self::of_job(call, None, given, usage, describe).await
    }

    /// With `job`, the path is in that job's view.
    pub async fn of_job(
        call: &mut Call,
        job: Option<JobId>,
        given: &str,
        usage: Use,
        describe: impl FnOnce() -> String,
    ) -> Result<Self> {
        let settings = Arc::clone(&call.settings);
        let mut profile = call.choose_profile(None)?;
        if !profile.host.is_closed() {
            // A log is a file like any other, so what is hidden from file_read is hidden here.
            let files = settings.profile(
                settings
                    .config
                    .tool("file_read")
                    .profile
                    .as_deref()
                    .unwrap_or("files"),
            )?;
            Arc::make_mut(&mut profile)
                .files
                .hide
                .extend(files.files.hide.iter().cloned());
        }
        let roots = call.roots()?;
        let as_written = PathBuf::from(given);
        let given = launch::absolute(&settings, &roots, given)?;
        let history = call.history()?;
        let target = unblock(move || {
            let purpose = |path: &Path| match usage {
                Use::Write => Purpose::WriteFile(path.to_owned()),
                Use::Read | Use::Inspect => Purpose::ReadFile,
            };
            let Some(job) = job else {
                let path = resolve(&as_meant(&given), usage, &roots, &settings.account);
                let context =
                    PlanContext::at_file(&settings, profile, roots, &path, purpose(&path))?;
                return Ok(Self {
                    path,
                    given,
                    context,
                    view: None,
                    checkpoint: OnceLock::new(),
                });
            };
            let record = if usage == Use::Write {
                history.own_record(job)
            } else {
                history.record(job)
            };
            let view = ViewSet::peek(&history.store, record?.require_view()?)?;
            view.require_kept()?;
            let projects = view.projects();
            let given = view.meant_by(&as_written, given)?;
            let path = view.follow_links(&given, usage != Use::Inspect)?;
            let context = PlanContext::in_folder(&settings, profile, roots, view.workspace())?;
            let context = context.for_purpose(purpose(&path)).with_also(&projects)?;
            Result::<_>::Ok(Self {
                path,
                given,
                context,
                view: Some(view.id),
                checkpoint: OnceLock::new(),
            })
        })
        .await?;
        let PlanContext {
            profile,
            chosen_profile,
            ..
        } = &target.context;
        if usage == Use::Write && job.is_none() && profile.demands_review() {
            let error = match chosen_profile.demands_review() {
                true => format!("the profile {} writes only under review", profile.name),
                false => "that project is written only under review".into(),
            };
            let fix = "use exec with `review`, and then pass its `job_id`";
            return Err(Code::NotAllowed.because(error).fix(fix));
        }
        if call.needs_consent() {
            // Nobody is asked about what would be refused anyway.
            target.plan(call, target.spec(FileAction::Stat)).await?;
            call.confirm(|| format!("Path: {:?}\n{}", target.path, describe()))
                .await?;
        }
        Ok(target)
    }

    pub async fn operate<T: DeserializeOwned>(&self, call: &Call, action: FileAction) -> Result<T> {
        // The place comes first and the plan after it, as for a job.
        let _slot = call
            .unless_cancelled(call.broker.file_slots.acquire())
            .await?;
        let writes = matches!(action, FileAction::Write { .. } | FileAction::Edit { .. });
        let mut spec = self.spec(action);
        let views = call.broker.views();
        let visit = match self.view {
            Some(id) => Some(views.visit(id, &mut spec, launch::onlooker(call)).await?),
            None => None,
        };
        let outcome = async {
            let run = self.plan(call, spec).await?;
            if writes {
                self.take_checkpoint(call, &run).await;
            }
            operate(call, run, &self.path).await
        };
        let outcome = outcome.await;
        if outcome.is_err() {
            self.withdraw_checkpoint(call);
        }
        if let Some(visit) = visit {
            visit.end().await;
        }
        outcome
    }

    /// Runs `action` while `pump` has the other end of its data channel. Returns how each has
    /// ended.
    pub async fn stream<T, F: Future<Output = Result<T>>>(
        &self,
        call: &Call,
        action: FileAction,
        pump: impl FnOnce(UnixStream) -> F,
    ) -> Result<(Result<()>, Result<T>)> {
        let _slot = call
            .unless_cancelled(call.broker.transfers.slots.acquire())
            .await?;
        let writes = matches!(action, FileAction::Receive);
        let run = self.plan(call, self.spec(action)).await?;
        if writes {
            self.take_checkpoint(call, &run).await;
        }
        let connect = || {
            let (outside, inside) = std::os::unix::net::UnixStream::pair()?;
            outside.set_nonblocking(true)?;
            UnixStream::from_std(outside).map(|outside| (outside, inside))
        };
        let (outside, inside) = connect().cannot("make a channel to the sandbox")?;
        let name = format!("the transfer of {}", self.path.display());
        let operation = ShortRun::within(TRANSFER_TIMEOUT).collect_with(
            &call.broker.runner,
            run,
            &name,
            Some(inside.into()),
        );
        // A cancel only closes the channel. The operation then cleans up, and ends by itself.
        let (output, pumped) = tokio::join!(operation, call.unless_cancelled(pump(outside)));
        Ok((answer_in(&output?, &self.path), pumped.flatten()))
    }

    pub fn checkpoint(&self) -> Option<CheckpointId> {
        self.checkpoint.get()?.clone().ok()
    }

    pub fn note_on_checkpoint(&self) -> Option<String> {
        self.checkpoint.get()?.clone().err()
    }

    async fn take_checkpoint(&self, call: &Call, run: &PlannedRun) {
        if self.view.is_none() && wants_checkpoint(&self.context) {
            let _ = self
                .checkpoint
                .set(before_write(call, run, &self.path).await);
        }
    }

    /// A write that fails changes nothing, and needs no place in the list.
    fn withdraw_checkpoint(&self, call: &Call) {
        if let Some(id) = self.checkpoint() {
            drop(
                call.broker
                    .jobs
                    .writer
                    .submit(move |store| store.remove_checkpoints(&[id])),
            );
        }
    }

    /// Those of its view.
    pub fn further_projects(&self) -> impl Iterator<Item = &Path> {
        self.context.also.iter().map(|it| &*it.path)
    }

    pub fn is_in_view(&self) -> bool {
        self.view.is_some()
    }

    fn spec(&self, action: FileAction) -> RunSpec {
        RunSpec::new(
            self.context.clone(),
            Work::File(FileOp::new(&self.path, action)),
        )
    }

    async fn plan(&self, call: &Call, spec: RunSpec) -> Result<PlannedRun> {
        let run = call.unless_cancelled(spec.plan()).await??;
        self.check(&run.planned().plan).map(|()| run)
    }

    fn check(&self, plan: &Plan) -> Result<()> {
        let context = &self.context;
        let access = if context.purpose == Purpose::ReadFile {
            Access::Read
        } else {
            Access::Write
        };
        let in_roots = context
            .roots
            .holding(&self.path, context.account())
            .is_some();
        let is_in_git = self
            .path
            .iter()
            .any(|part| part.eq_ignore_ascii_case(".git"));
        let name = self.given.display();
        let profile = &context.profile.name;
        let kind = plan.covering(&self.path).map(|mount| &mount.kind);
        let granted = match kind {
            Some(MountKind::Host(_, granted) | MountKind::Pin(granted)) => Some(*granted),
            Some(MountKind::Overlay(_)) => Some(Access::Write),
            _ => None,
        };
        match kind {
            _ if granted.is_some() && access == Access::Write && is_in_git => Err(Code::NotAllowed
                .because(format_args!(
                    "{name} is under .git, which file tools don't write"
                ))
                .fix("use git, through exec")),
            _ if granted >= Some(access) => Ok(()),
            _ if granted.is_some() => Err(Code::AccessDenied
                .because(format_args!("{name} is read-only in the profile {profile}"))),
            Some(MountKind::Mask { .. }) if in_roots => Err(Code::AccessDenied
                .because(format_args!("{name} is hidden from the profile {profile}"))),
            // The top of a home folder that is a root. What is there to see, the sandbox shows.
            _ if in_roots && access == Access::Read => Ok(()),
            _ if in_roots => Err(Code::AccessDenied
                .because(format_args!("the profile {profile} can't write {name}"))),
            _ => Err(context.roots.outside(&self.given)),
        }
    }
}

/// Runs a file operation on `path`. It is not cancelled: a write that is cut short would leave its
/// temporary file behind.
pub async fn operate<T: DeserializeOwned>(call: &Call, run: PlannedRun, path: &Path) -> Result<T> {
    let name = format!("the work on {}", path.display());
    let output = ShortRun::within(TIMEOUT)
        .collect(&call.broker.runner, run, &name)
        .await?;
    answer_in(&output, path)
}

fn answer_in<T: DeserializeOwned>(output: &CommandOutput, path: &Path) -> Result<T> {
    postcard::from_bytes(&output.stdout).unwrap_or_else(|_| {
        Err(Code::Unavailable.because(format_args!(
            "the sandbox was killed while it worked on {}, perhaps at its memory limit",
            path.display()
        )))
    })
}

fn resolve(given: &Path, usage: Use, roots: &Roots, account: &Account) -> PathBuf {
    let parts = given
        .parent()
        .zip(given.file_name())
        .filter(|_| usage == Use::Inspect);
    let unfollowed = parts.map(|(parent, name)| Resolved::new(parent).path.join(name));
    unfollowed
        .filter(|path| roots.holding(path, account).is_some())
        .unwrap_or_else(|| Resolved::new(given).path)
}
