//! The task that sees a server's job through: it plans the run, starts it, and stores its output.

use std::os::fd::AsFd;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::redact::Redactor;
use futures_util::FutureExt;
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::capture::Capture;
use super::early_denials::ErrorTail;
use super::job::Job;
use super::line::TypedLine;
use super::screen::Screen;
use super::slots::Slot;
use super::streams::Streams;
use super::terminal::Terminal;
use crate::api::{AgentReport, Context, Cursor, Error, Result, Run, State, Step, Stream};
use crate::packages;
use crate::run::{Event, Excerpt, Failure, Outcome, Pipes, RunSpec, Runner, Running, Stop};
use crate::store::{Log, OutputWriter};

/// Every process is gone by then, so a pipe stays open only if one was passed to another sandbox.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

const MAX_STEPS_BYTES: u64 = 4 << 20;

pub struct Task {
    pub runner: Arc<Runner>,
    pub spec: RunSpec,
    pub stdin: Option<String>,
    /// For the output. An agent's knows its credentials too.
    pub redactor: Arc<Redactor>,
    /// Takes a line about each step of the work.
    pub progress: mpsc::Sender<String>,
    /// Fires when its caller has gone without the job's id, or has lost its token.
    pub cancelled: CancellationToken,
    /// Whether its caller waits for the result, so that nobody has the job's id at first.
    pub is_awaited: bool,
}

/// Tells the call that the job is under way, or why it was refused. It is empty once it has.
type Acceptance = Mutex<Option<oneshot::Sender<Result<()>>>>;

impl Job {
    /// The receiver learns whether the run was refused, in which case the job is removed. If it has
    /// stopped listening by then, the job ends with a note instead.
    pub fn spawn(self, task: Task, slot: Option<Slot>) -> oneshot::Receiver<Result<()>> {
        let (accept, accepted) = oneshot::channel();
        let jobs = Arc::clone(&self.record.jobs);
        jobs.tasks
            .spawn(self.see_through(task, slot, Mutex::new(Some(accept))));
        accepted
    }

    async fn see_through(mut self, task: Task, slot: Option<Slot>, acceptance: Acceptance) {
        let name = task.spec.name();
        let controller = self.supervisor.controller();
        let stopping = self.record.jobs.stopping.clone();
        let cancelled = task.cancelled.clone();
        let relay_stops = async {
            let state = tokio::select! {
                biased;
                () = stopping.cancelled() => State::Interrupted,
                () = cancelled.cancelled() => State::Cancelled,
            };
            controller.stop(Stop::new(state, Signal::SIGTERM));
            std::future::pending().await
        };
        // The job itself stays outside what can panic, so that it always gets its final state.
        let work = AssertUnwindSafe(self.work(task, &acceptance)).catch_unwind();
        let worked =
            tokio::select! { biased; never = relay_stops => never, worked = work => worked };
        drop(slot);

        let accept = acceptance.into_inner();
        let (run, api_trouble) = match worked {
            Ok(Ok(outcome)) => (outcome.run, outcome.api_trouble),
            Ok(Err(Failure::Stopped(stop))) => (self.record.not_started(Ok(stop)), None),
            Ok(Err(Failure::Start(error))) => {
                let error = error.explain(&name);
                if let Some(accept) = accept.filter(|accept| !accept.is_closed()) {
                    self.abandon().await;
                    return drop(accept.send(Err(error)));
                }
                return drop(self.finish_refused(error).await);
            }
            Err(_) => {
                let notes = vec![
                    "cordon hit a bug in this job, and ended it; report it with the server's log"
                        .into(),
                ];
                (
                    Run {
                        state: State::Interrupted,
                        notes,
                        ..self.record.so_far()
                    },
                    None,
                )
            }
        };
        let _ = accept.map(|accept| accept.send(Ok(())));
        self.finish(run, api_trouble.as_deref()).await;
    }

    /// For a run that was refused when its call could no longer say so.
    pub async fn finish_refused(self, error: Error) -> Run {
        let run = self.record.not_started(Err(error));
        self.finish(run, None).await
    }

    async fn work(&mut self, task: Task, acceptance: &Acceptance) -> Result<Outcome, Failure> {
        let Task {
            runner,
            mut spec,
            mut stdin,
            redactor,
            progress,
            is_awaited,
            ..
        } = task;
        let accept = || drop(acceptance.lock().take().map(|accept| accept.send(Ok(()))));
        let report = |step: &str| drop(progress.try_send(step.to_owned()));
        let output_limit = spec.context.profile.limits.output_bytes();
        self.supervisor.needs_api = !spec.has_own_terminal();
        // Before the command starts, so that a refusal leaves nothing half done.
        let typed = stdin.as_deref().filter(|_| spec.has_own_terminal());
        let line = TypedLine::default().after(typed.unwrap_or_default().as_bytes(), true)?;

        let waiting = |reason: &str| {
            report(reason);
            accept();
        };
        self.prepare(&mut spec, &waiting).await?;
        let Self {
            supervisor,
            record,
            extensions,
            deliveries,
            visitors,
        } = self;
        let mut deliveries = deliveries.take();
        let folder = record.jobs.store.job_folder(record.id);
        let is_merged = spec.merges_output();
        let _packages = supervisor
            .set_up_untimed(packages::provide(&runner, &mut spec))
            .await?;
        let planned = supervisor.set_up(spec.plan()).await?;
        let Pipes {
            stdin: input,
            stdout,
            stderr,
            inside,
        } = Pipes::new()?;
        let streams = [0, 1, if is_merged { 1 } else { 2 }].map(|end| inside[end].as_fd());
        let mut running = supervisor.start(&runner, planned, streams).await?;
        drop(inside);
        let open = |master| {
            Terminal::new(
                master,
                Screen::new(folder.clone(), Arc::clone(&redactor)),
                stdin.take(),
                line,
            )
        };
        let terminal = running
            .terminal
            .take()
            .map(open)
            .transpose()
            .cannot("read the command's terminal")?;
        let has_terminal = terminal.is_some();
        if !is_awaited {
            record.update(&running);
        }
        accept();

        let capture = |stream| {
            let writer = OutputWriter::new(folder.clone(), Log::Output(stream), output_limit);
            Capture::new(writer, Arc::clone(&redactor))
        };
        let mut out = capture(Stream::Stdout);
        let mut err = capture(Stream::Stderr);
        let steps = Mutex::new(OutputWriter::new(
            folder.clone(),
            Log::Steps,
            MAX_STEPS_BYTES,
        ));
        let controller = supervisor.controller();
        let mut outcome = {
            let record = Mutex::new(&mut *record);
            let errors = ErrorTail::default();
            let find_denials = errors.watch(running.denial_detector(), |found| {
                record.lock().add_denials(found)
            });
            let tell = |new: &[Step], so_far: &AgentReport| {
                record.lock().set_report(so_far);
                new.iter().for_each(|step| report(&step.text));
                let lines: String = new
                    .iter()
                    .map(|step| format!("{}\n", serde_json::json!(step)))
                    .collect();
                // On a full disk the output can't be stored either, and the result says that.
                let _ = steps.lock().append(lines.as_bytes());
            };
            let mut transfer = pin!(async {
                let note_errors = |bytes: &[u8]| errors.push(bytes);
                if let Some(terminal) = terminal
                    && let Some((deliveries, visitors)) = deliveries.take().zip(visitors.take())
                {
                    // Boxed, or every job would carry the room for a terminal.
                    return Box::pin(terminal.run(deliveries, visitors, &mut out, note_errors))
                        .await;
                }
                let mut streams = Streams {
                    controller,
                    tell: &tell,
                    stdin: Some(input),
                    unsent: stdin.unwrap_or_default().into_bytes().into(),
                    deliveries,
                    stdout: Some(stdout),
                    capture: &mut out,
                };
                let talk = async {
                    for extension in extensions {
                        extension.attend(&mut streams).await;
                    }
                    streams.pass().await;
                };
                tokio::join!(talk, err.run(stderr, note_errors));
            });
            let observe = |running: &Running, event| {
                if matches!(event, Event::Traffic)
                    || (is_awaited && matches!(event, Event::Lasting))
                {
                    record.lock().update(running);
                }
            };
            let mut supervision = pin!(async {
                tokio::select! {
                    biased;
                    outcome = supervisor.supervise(running, observe) => outcome,
                    never = find_denials => match never {},
                }
            });
            tokio::select! {
                _ = &mut transfer => supervision.await,
                outcome = &mut supervision => {
                    let _ = tokio::time::timeout(DRAIN_TIMEOUT, transfer).await;
                    outcome
                }
            }
        };

        Excerpt::fill(&mut outcome.run, &out.excerpt, &err.excerpt);
        outcome.run.cursor = Some(Cursor {
            stdout: out.excerpt.size(),
            stderr: err.excerpt.size(),
            steps: steps.lock().size(),
        });
        if has_terminal {
            Screen::show_in(&mut outcome.run, &folder);
        }
        let errors = if has_terminal || is_merged {
            &out
        } else {
            &err
        };
        outcome.read_errors(&errors.excerpt.text());
        record.keep_denials_in(&mut outcome.run);
        if let Err(error) = out.stored.and(err.stored) {
            outcome.run.notes.push(format!(
                "job_output has only the first part, because the rest could not be stored: {error}"
            ));
        }
        record.note_traffic(outcome.traffic.clone());
        Ok(outcome)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::BoxFuture;

    use super::*;
    use crate::api::{AuditDetail, JobId, Timestamp};
    use crate::jobs::Jobs;
    use crate::jobs::job::{Extension, NewJob};
    use crate::run::ProgramSpec;
    use crate::store::{AuditQuery, CallRecord, JobRecord, NewAudit, Store};
    use cordon_policy::planner::fixture::Machine;

    /// Panics before the run is planned, and again when the result is completed.
    struct Bug;

    impl Extension for Bug {
        fn before_plan<'a>(
            &'a mut self,
            _: &'a mut RunSpec,
            _: &'a (dyn Fn(&str) + Sync),
        ) -> BoxFuture<'a, Result<()>> {
            async { panic!("a bug") }.boxed()
        }

        fn finish<'a>(self: Box<Self>, _: &'a mut Run, _: Option<&'a str>) -> BoxFuture<'a, ()> {
            async { panic!("another") }.boxed()
        }
    }

    #[tokio::test]
    async fn a_job_whose_task_panics_reaches_a_final_state() {
        let machine = Machine::new();
        let context = machine.context("", "Work");
        let store = Arc::new(Store::open(&context.account().state_folder).unwrap());
        let control = store.announce().unwrap();
        let jobs = Jobs::new(Arc::clone(&store), control.id).unwrap();
        let call = NewAudit {
            owner: String::new(),
            client: String::new(),
            tool: String::new(),
            arguments: ().into(),
        };
        let id = JobId(1);
        let record = JobRecord {
            id,
            owner: String::new(),
            client: String::new(),
            tool: String::new(),
            command: String::new(),
            whole_command: String::new(),
            cwd: "/".into(),
            view: None,
            server: Some(control.id),
            started: Timestamp::now(),
            run: Run::default(),
        };
        let redactor = Arc::clone(&context.settings.redactor);
        let new = NewJob {
            record,
            audit: CallRecord::Unwritten(call),
            detail: AuditDetail::default(),
            checkpoint: None,
            timeout: None,
            redactor: Arc::clone(&redactor),
            extensions: vec![Box::new(Bug)],
            takes_input: false,
            has_terminal: false,
            subject: crate::jobs::Subject {
                context: context.clone().into(),
                is_unattended_agent: false,
            },
            is_attended: false,
            is_service: false,
        };
        let job = Job::add(&jobs, new).await.unwrap();
        assert_eq!(store.job(id).unwrap().unwrap().run.state, State::Running);

        let spec = RunSpec::program(context, ProgramSpec::new(["true"]));
        let progress = mpsc::channel(1).0;
        let task = Task {
            runner: Runner::exhausted(),
            spec,
            stdin: None,
            redactor,
            progress,
            cancelled: CancellationToken::new(),
            is_awaited: false,
        };
        job.spawn(task, None).await.unwrap().unwrap();
        jobs.tasks.close();
        jobs.tasks.wait().await;

        let stored = store.job(id).unwrap().unwrap();
        assert_eq!(
            (stored.run.state, stored.server, stored.run.notes.len()),
            (State::Interrupted, None, 2)
        );
        assert_eq!(
            store.audit(AuditQuery::One { id: 1 }, 1).unwrap()[0]
                .detail
                .outcome,
            "interrupted"
        );
        assert!(jobs.ids().is_empty());
    }
}
