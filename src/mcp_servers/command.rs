//! A server that is a command. It starts before its agent, which may not wait for it.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::sync::Arc;

use cordon_policy::planner::PlanContext;
use futures_util::StreamExt;
use http::{Method, StatusCode};
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::task::AbortOnDropHandle;

use super::answer::{Answer, Content, MAX_MESSAGE_BYTES, is_request};
use super::requests::Requests;
use crate::api::text::{abridged, name_of};
use crate::api::{AuditDetail, State};
use crate::broker::Trail;
use crate::run::{
    Controller, Excerpt, Failure, Outcome, Pipes, ProgramSpec, RunSpec, Runner, Stop, Supervisor,
};

/// The agent is not told why, since that may quote the server's own errors.
const ENDED: &str = "the MCP server has ended; the job's notes will say why";

pub struct Command {
    /// Until it starts.
    waiting: Mutex<Option<Process>>,
    /// Gives notes when it has ended.
    task: Mutex<Option<AbortOnDropHandle<Vec<String>>>>,
    controller: Controller,
    input: mpsc::Sender<Value>,
    requests: Arc<Mutex<Requests>>,
}

struct Process {
    name: String,
    spec: RunSpec,
    runner: Arc<Runner>,
    trail: Arc<Trail>,
    supervisor: Supervisor,
    input: mpsc::Receiver<Value>,
    requests: Arc<Mutex<Requests>>,
}

impl Command {
    pub fn new(
        name: &str,
        context: PlanContext,
        argv: Vec<OsString>,
        runner: Arc<Runner>,
        trail: Arc<Trail>,
    ) -> Self {
        // Many programs load code from the folder that they start in.
        let program = ProgramSpec {
            trusted_path_only: true,
            starts_at_home: true,
            ..ProgramSpec::new(argv)
        };
        let (sender, input) = mpsc::channel(1);
        let process = Process {
            name: name.to_owned(),
            spec: RunSpec::program(context, program),
            runner,
            trail,
            supervisor: Supervisor::new(None),
            input,
            requests: Arc::default(),
        };
        Self {
            task: Mutex::default(),
            controller: process.supervisor.controller(),
            input: sender,
            requests: Arc::clone(&process.requests),
            waiting: Some(process).into(),
        }
    }

    /// It sees the view that `agent` is on, if any.
    pub fn start(&self, agent: &RunSpec) {
        if let Some(mut process) = self.waiting.lock().take() {
            process.spec.context.view.clone_from(&agent.context.view);
            process.spec.shared_view.clone_from(&agent.shared_view);
            *self.task.lock() = Some(AbortOnDropHandle::new(tokio::spawn(process.run())));
        }
    }

    pub async fn exchange(&self, method: &Method, mut message: Value) -> Result<Answer, String> {
        let stream = |mut messages: mpsc::Receiver<Value>| {
            let messages = futures_util::stream::poll_fn(move |task| messages.poll_recv(task));
            Answer::new(StatusCode::OK, Content::Messages(messages.boxed()))
        };
        let place = self.input.reserve().await.map_err(|_| ENDED.to_owned())?;
        let mut requests = self.requests.lock();
        let answer = match *method {
            _ if self.input.is_closed() => return Err(ENDED.into()),
            Method::GET => return Ok(stream(requests.listen())),
            Method::POST if !is_request(&message) => {
                requests.adapt(&mut message).then(|| place.send(message));
                return Ok(Answer::new(StatusCode::ACCEPTED, Content::Nothing));
            }
            Method::POST => match requests.known_answer(&message) {
                Some(known) => return Ok(Answer::new(StatusCode::OK, Content::Message(known))),
                None => stream(requests.open(&mut message)),
            },
            _ => {
                return Ok(Answer::new(
                    StatusCode::METHOD_NOT_ALLOWED,
                    Content::Nothing,
                ));
            }
        };
        place.send(message);
        Ok(answer)
    }

    /// Returns notes, when none of its processes is left.
    pub async fn stop(&self) -> Vec<String> {
        self.controller
            .stop(Stop::new(State::Cancelled, Signal::SIGTERM));
        let task = self.task.lock().take();
        match task {
            Some(task) => task.await.unwrap_or_default(),
            None => Vec::new(),
        }
    }
}

impl Process {
    async fn run(mut self) -> Vec<String> {
        let (name, program) = (format!("mcp.{}", self.name), self.spec.name());
        let mut detail = AuditDetail {
            profile: Some(self.spec.context.profile.name.clone()),
            ..AuditDetail::with_outcome("ok")
        };
        let record = self.trail.open(&name, &json!({ "start": program })).await;
        let outcome = match &record {
            Ok(_) => {
                converse(
                    self.spec,
                    &self.runner,
                    &mut self.supervisor,
                    &mut self.input,
                    &self.requests,
                )
                .await
            }
            Err(error) => Err(error.clone().into()),
        };
        let is_silent = {
            // Under the lock, so that no request is left between the two.
            let mut requests = self.requests.lock();
            self.input.close();
            requests.fail_all(ENDED);
            requests.is_silent
        };
        let (trouble, hints) = match outcome {
            Err(Failure::Stopped(_)) => (None, Vec::new()),
            Err(Failure::Start(error)) => (
                Some(format!("it did not start: {}", error.explain(&program))),
                Vec::new(),
            ),
            Ok((outcome, errors)) => {
                detail.exit_code = outcome.run.exit_code;
                detail.hosts_reached = outcome.traffic.reached.into_iter().collect();
                detail.hosts_refused = outcome.traffic.refused.into_keys().collect();
                let how = match (outcome.run.state, outcome.run.exit_code) {
                    (State::Cancelled, _) => {
                        is_silent.then(|| "it had not answered when the job ended".into())
                    }
                    (_, Some(code)) => Some(format!("it exited with code {code}")),
                    (state, _) => Some(format!("it has ended as {}", name_of(state))),
                };
                let errors = abridged(errors.trim(), 600);
                let quote = |how| {
                    if errors.is_empty() {
                        how
                    } else {
                        format!("{how}: {errors}")
                    }
                };
                (
                    how.map(quote),
                    outcome.run.denials.into_iter().map(|it| it.hint).collect(),
                )
            }
        };
        if let Some(trouble) = &trouble {
            (detail.outcome, detail.message) = ("error".into(), Some(trouble.clone()));
        }
        if let Ok(record) = record {
            self.trail.close(record, detail).await;
        }
        trouble.into_iter().chain(hints).collect()
    }
}

/// Also returns the server's error output.
async fn converse(
    spec: RunSpec,
    runner: &Arc<Runner>,
    supervisor: &mut Supervisor,
    input: &mut mpsc::Receiver<Value>,
    requests: &Mutex<Requests>,
) -> Result<(Outcome, String), Failure> {
    let planned = supervisor.set_up(spec.plan()).await?;
    let Pipes {
        stdin,
        stdout,
        stderr,
        inside,
    } = Pipes::new()?;
    let running = supervisor
        .start(runner, planned, inside.each_ref().map(AsFd::as_fd))
        .await?;
    drop(inside);
    let controller = supervisor.controller();
    let talk = async {
        tokio::select! { () = write(stdin, input) => {}, () = read(stdout, requests) => {} }
        // One that exits by itself has done so by then.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        controller.stop(Stop::new(State::Killed, Signal::SIGTERM));
        std::future::pending().await
    };
    let supervision = async {
        tokio::select! { biased; never = talk => never, outcome = supervisor.supervise(running, |_, _| ()) => outcome }
    };
    let (mut outcome, errors) = tokio::join!(supervision, Excerpt::of_receiver(stderr));
    let errors = errors.text();
    outcome.read_errors(&errors);
    Ok((outcome, errors))
}

async fn write(mut stdin: pipe::Sender, input: &mut mpsc::Receiver<Value>) {
    while let Some(message) = input.recv().await
        && stdin
            .write_all(format!("{message}\n").as_bytes())
            .await
            .is_ok()
    {}
}

async fn read(stdout: pipe::Receiver, requests: &Mutex<Requests>) {
    let mut lines = FramedRead::new(stdout, LinesCodec::new_with_max_length(MAX_MESSAGE_BYTES));
    while let Some(Ok(line)) = lines.next().await {
        // Some servers print a banner.
        let Ok(mut message @ Value::Object(_)) = serde_json::from_str(&line) else {
            continue;
        };
        let stream = requests.lock().route(&mut message);
        if let Some(stream) = stream {
            let _ = stream.send(message).await;
        }
    }
}
