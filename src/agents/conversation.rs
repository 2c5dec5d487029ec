//! An agent's part in a job: its private state, its turn with a login, and its transcript.

use std::path::PathBuf;

use cordon_policy::config::Profile;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout_at};

use super::dialogue::Dialogue;
use super::invocation::Resume;
use super::login::{LoginFile, LoginLease};
use super::state::find_session;
use super::transcript::{EXIT_TIMEOUT, Transcript};
use crate::api::{AgentReport, Code, JobId, Result, Run, State};
use crate::blocking::unblock;
use crate::jobs::{Arrival, Extension, History, Streams};
use crate::run::RunSpec;
use crate::store::StagingDir;

const WAITING_FOR_LOGIN: &str = "waiting for another run that uses the same login";

pub struct Conversation {
    /// Until the job exists, whose folder it then moves into.
    staged: Option<StagingDir>,
    folder: PathBuf,
    login: Option<LoginFile>,
    lease: Option<LoginLease>,
    /// Without one, the agent has its task from the start, and is only listened to.
    dialogue: Option<Dialogue>,
    transcript: Transcript,
}

/// What an earlier job hands on to the one that resumes it.
#[derive(Default)]
pub struct Resumption {
    /// Absent if the job was another program's run on a view.
    pub conversation: Option<Resume>,
    pub view: Option<JobId>,
    pub cwd: Option<PathBuf>,
    pub also: Vec<String>,
}

impl Resumption {
    /// What the agent of `profile` goes on with when it resumes job `id`.
    pub fn of(history: &History, id: JobId, profile: &Profile) -> Result<Self> {
        let record = history.own_record(id)?;
        let state = history.store.agent_folder(id);
        // Another program's job may be a service, which shares its view.
        let may_share = record.run.sandbox.profile != profile.name && record.view.is_some();
        if record.run.state == State::Running && !may_share {
            return Err(Code::Busy
                .because(format_args!("{id} is still running"))
                .fix("wait for it to end"));
        }
        let is_conversation = record.run.sandbox.profile == profile.name && state.exists();
        if !is_conversation && record.view.is_none() {
            return Err(Code::InvalidArgument.because(format_args!(
                "{id} is not a conversation with {}",
                profile.name
            )));
        }
        let AgentReport {
            session_id, model, ..
        } = record.run.agent.unwrap_or_default();
        // An interactive session does not say which it is.
        let pattern = profile
            .agent()?
            .state
            .as_ref()
            .and_then(|it| it.session.as_ref());
        let pattern = pattern.filter(|_| is_conversation);
        let session = session_id.or_else(|| find_session(&state, pattern?));
        let conversation = is_conversation.then_some(Resume {
            session,
            model,
            state,
        });
        Ok(Self {
            conversation,
            view: record.view,
            cwd: Some(record.cwd),
            also: record.run.also,
        })
    }
}

impl Conversation {
    /// `folder` is where the job keeps the state that is now in `staged`.
    pub fn new(
        staged: StagingDir,
        folder: PathBuf,
        login: Option<LoginFile>,
        dialogue: Option<Dialogue>,
        transcript: Transcript,
    ) -> Self {
        Self {
            staged: Some(staged),
            folder,
            login,
            lease: None,
            dialogue,
            transcript,
        }
    }
}

impl Extension for Conversation {
    fn has_files(&self) -> bool {
        true
    }

    fn before_plan<'a>(
        &'a mut self,
        spec: &'a mut RunSpec,
        waiting: &'a (dyn Fn(&str) + Sync),
    ) -> BoxFuture<'a, Result<()>> {
        async move {
            if let Some(staged) = self.staged.take() {
                let folder = self.folder.clone();
                unblock(move || staged.move_to(&folder)).await?;
            }
            if let Some(state) = &mut spec.context.agent_state {
                state.source.path.clone_from(&self.folder);
            }
            if let Some(login) = self.login.take() {
                self.lease = login
                    .lend(&self.folder, || waiting(WAITING_FOR_LOGIN))
                    .await?;
            }
            Ok(())
        }
        .boxed()
    }

    fn attend<'a>(&'a mut self, streams: &'a mut Streams<'_>) -> BoxFuture<'a, ()> {
        async move {
            match self.dialogue.take() {
                Some(dialogue) => dialogue.hold(streams, &mut self.transcript).await,
                None => listen(streams, &mut self.transcript).await,
            }
        }
        .boxed()
    }

    fn finish<'a>(
        self: Box<Self>,
        run: &'a mut Run,
        api_trouble: Option<&'a str>,
    ) -> BoxFuture<'a, ()> {
        async move {
            if let Some(lease) = self.lease {
                run.notes.extend(unblock(|| lease.settle()).await);
            }
            self.transcript.conclude(run, api_trouble.map(String::from));
        }
        .boxed()
    }

    fn abandon(self: Box<Self>) -> BoxFuture<'static, ()> {
        // Otherwise the next run would take the missing copy for a damaged one.
        unblock(|| drop(self.lease.map(LoginLease::settle))).boxed()
    }
}

/// Follows an agent that has had its task from the start.
async fn listen(streams: &mut Streams<'_>, transcript: &mut Transcript) {
    streams.end_input();
    let mut deadline = None;
    loop {
        let has_finished = transcript.findings.has_final_answer();
        deadline = has_finished.then(|| deadline.unwrap_or(Instant::now() + EXIT_TIMEOUT));
        let arrival = match deadline {
            Some(deadline) => timeout_at(deadline, streams.next(false)).await,
            None => Ok(streams.next(false).await),
        };
        match arrival {
            Ok(Some(Arrival::Output { clean, .. })) => transcript.push(&clean),
            Ok(_) => return,
            Err(_) => return transcript.dismiss(streams),
        }
        transcript.tell(streams);
    }
}
