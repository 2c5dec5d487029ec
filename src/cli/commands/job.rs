//! `cordon job`: the operator's view of every server's jobs.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::config::Account;

use super::attach::{FOLLOW_INTERVAL, attach, copy_output};
use super::review;
use crate::api::text::name_of;
use crate::api::{Context, JobSummary, Result, Run, Span, State, Stream};
use crate::cli::job_name::JobName;
use crate::cli::output::print;
use crate::cli::small_runtime;
use crate::fileops::PAGE_BYTES;
use crate::jobs::{History, Input, PAGE_JOBS, parse_signal};
use crate::operator;
use crate::store::{JobFilter, Store};

/// How long `input` shows a job's output at most.
const INPUT_WAIT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List jobs, newest first
    List {
        /// Pass over this many
        #[arg(long, default_value_t = 0)]
        offset: usize,
    },
    /// Show a job's state, and the start and end of its output
    Show {
        /// The job's id, its start, or `last`
        job: JobName,
    },
    /// Wait for a job to end, and show it. Exits with 124 if it is still running
    Wait {
        /// The job's id, its start, or `last`
        job: JobName,
        /// Give up after this many seconds
        #[arg(long, value_name = "S")]
        wait: Option<Span>,
    },
    /// Print a job's output. With --json, one page of it
    Output {
        /// The job's id, its start, or `last`
        job: JobName,
        /// Which of the job's two streams to print
        #[arg(long, default_value = "stdout", ignore_case = true)]
        stream: Stream,
        /// Start at this byte
        #[arg(long, default_value_t = 0)]
        offset: u64,
        /// Go on until the job ends
        #[arg(long, short, conflicts_with = "json")]
        follow: bool,
    },
    /// Follow a job until it ends. If it has a terminal, work in that, and leave with Ctrl-]
    Attach {
        /// The job's id, its start, or `last`
        job: JobName,
    },
    /// Type into a job that has a terminal, or send an agent a message
    Input {
        /// The job's id, its start, or `last`
        job: JobName,
        /// A line to type, followed by Enter; or - for standard input as it is
        #[arg(required_unless_present_any = ["eof", "keys"], allow_hyphen_values = true)]
        text: Option<String>,
        /// Then press this key, such as Down, Enter or Ctrl-C
        #[arg(long = "key", value_name = "KEY")]
        keys: Vec<crate::jobs::Key>,
        /// Then end its input, as Ctrl-D does
        #[arg(long)]
        eof: bool,
    },
    /// End a job, or send it a signal
    Kill {
        /// The job's id, its start, or `last`
        job: JobName,
        /// The signal's name, such as INT or KILL
        #[arg(long, default_value = "TERM")]
        signal: String,
    },
    #[command(flatten)]
    Review(review::Action),
}

impl Args {
    pub fn run(self, config: Option<PathBuf>) -> Result<ExitCode> {
        let account = Account::current()?;
        let store = Arc::new(Store::without_database(&account.state_folder)?);
        let history = History::whole(&store);
        match self.action {
            Action::List { offset } if self.json => {
                print::json(&history.list(&JobFilter::default(), offset, PAGE_JOBS)?)
            }
            Action::List { offset } => {
                let list = history.list(&JobFilter::default(), offset, PAGE_JOBS)?;
                print::table(
                    [
                        "JOB", "STATE", "STARTED", "PROJECT", "CLIENT", "TOOL", "TOKENS", "COMMAND",
                    ],
                    list.jobs.iter().map(|job| row(job, &account)),
                );
                if list.truncated {
                    print::remark(format_args!(
                        "there are more; pass --offset {}",
                        offset + list.jobs.len()
                    ));
                }
            }
            Action::Show { ref job } => self.show(&history.status(job.find(&store)?)?),
            Action::Wait { ref job, wait } => {
                let job = job.find(&store)?;
                let run =
                    small_runtime()?.block_on(history.wait(job, wait.map(|Span(wait)| wait)))?;
                self.show(&run);
                return Ok(ExitCode::from(if run.state == State::Running {
                    124
                } else {
                    0
                }));
            }
            Action::Output {
                job,
                stream,
                offset,
                ..
            } if self.json => {
                print::json(&history.output(job.find(&store)?, stream, offset, PAGE_BYTES)?)
            }
            Action::Output {
                job,
                stream,
                mut offset,
                follow,
            } => {
                let job = job.find(&store)?;
                while let (end, State::Running) = copy_output(&history, job, stream, offset)?
                    && follow
                {
                    offset = end;
                    std::thread::sleep(FOLLOW_INTERVAL);
                }
            }
            Action::Attach { ref job } if self.json => {
                let job = job.find(&store)?;
                print::json(&small_runtime()?.block_on(history.wait(job, None))?);
            }
            Action::Attach { ref job } => {
                if let Some(run) = attach(&history, job.find(&store)?)? {
                    let answer = run.agent.as_ref().map(|agent| &agent.answer);
                    answer
                        .filter(|it| !it.is_empty())
                        .into_iter()
                        .for_each(print::line);
                    print::aftermath(&run);
                    print::remark(heading(&run));
                }
            }
            Action::Input {
                ref job,
                ref text,
                ref keys,
                eof,
            } => {
                let job = job.find(&store)?;
                let text = match text.as_deref() {
                    Some("-") => {
                        std::io::read_to_string(std::io::stdin()).cannot("read standard input")?
                    }
                    Some(line) if !line.ends_with('\n') => format!("{line}\n"),
                    other => other.unwrap_or_default().to_owned(),
                };
                // Without its text: this command reads no config, so it can't redact.
                let arguments =
                    serde_json::json!({ "job_id": job, "bytes": text.len(), "eof": eof });
                let outcome = small_runtime()?.block_on(history.send(
                    job,
                    Input {
                        text,
                        keys: keys.clone(),
                        eof,
                    },
                    None,
                    INPUT_WAIT,
                ));
                operator::record(&store, "job input", &arguments, &outcome);
                self.show(&outcome?);
            }
            Action::Review(action) => action.run(&store, config, self.json)?,
            Action::Kill {
                ref job,
                ref signal,
            } => {
                let job = job.find(&store)?;
                let outcome = small_runtime()?.block_on(history.kill(job, parse_signal(signal)?));
                let arguments = serde_json::json!({ "job_id": job, "signal": signal });
                operator::record(&store, "job kill", &arguments, &outcome);
                self.show(&outcome?)
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    fn show(&self, run: &Run) {
        if self.json {
            return print::json(run);
        }
        print::line(heading(run));
        let answer = run.agent.as_ref().map_or("", |agent| &agent.answer);
        let steps = run.agent.iter().flat_map(|agent| &agent.steps);
        let steps: String = steps
            .map(|step| format!("{}: {}\n", name_of(step.kind), step.text))
            .collect();
        for (heading, text) in [
            if steps.is_empty() {
                ("stdout", &*run.stdout)
            } else {
                ("steps", &*steps)
            },
            ("stderr", &run.stderr),
            ("screen", run.screen.as_deref().unwrap_or_default()),
            ("answer", answer),
        ] {
            if !text.is_empty() {
                print::line(format_args!("--- {heading}\n{}", text.trim_end()));
            }
        }
        print::aftermath(run);
    }
}

fn heading(run: &Run) -> String {
    format!(
        "{}: {}, {:.1} s, profile {}{}",
        run.job_id.map(String::from).unwrap_or_default(),
        state(run.state, run.exit_code),
        run.duration_ms as f64 / 1000.0,
        run.sandbox.profile,
        print::spending(run)
    )
}

fn row(job: &JobSummary, account: &Account) -> [String; 8] {
    let project = account.project_of(job.cwd.as_ref());
    let JobSummary {
        job_id,
        started,
        client,
        tool,
        command,
        ..
    } = job;
    let waits = job
        .requests
        .first()
        .map(|it| format!(", waiting for {}", it.target));
    [
        job_id.to_string(),
        state(job.state, job.exit_code)
            + &waits.unwrap_or_default()
            + &job
                .review
                .map(|review| format!(", {}", name_of(review)))
                .unwrap_or_default(),
        started.to_string(),
        project
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
        client.clone(),
        tool.clone(),
        job.tokens.map(|it| it.to_string()).unwrap_or_default(),
        command.clone(),
    ]
}

fn state(state: State, exit_code: Option<i32>) -> String {
    match (state, exit_code) {
        (State::Exited, Some(code)) => format!("exited {code}"),
        _ => name_of(state),
    }
}
