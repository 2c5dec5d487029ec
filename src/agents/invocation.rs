//! Puts together one run of an agent: its plan, state, environment and arguments.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::{Credential, Install, LoginFile, import, state};
use crate::egress::{Relay, Uplink};
use crate::plan::{Access, Source};
use crate::policy::{Agent, Environment, InnerPath, Planned, Planner, Purpose};
use crate::redact::Redactor;
use crate::wire::{Code, Context, Result};

const PLACEHOLDER: &str = "placeholder-cordon-adds-the-real-key";
const MAX_PROMPT_BYTES: usize = 1 << 20;
/// The kernel's limit on one argument, with its final NUL.
const MAX_ARGUMENT_BYTES: usize = 128 << 10;

pub struct Request<'a> {
    pub mode: Mode<'a>,
    pub model: Option<&'a str>,
    pub resume: Option<Resume>,
    /// From the operator, never from an MCP client.
    pub extra_args: &'a [OsString],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode<'a> {
    Unattended(&'a str),
    Interactive,
    Login,
    Version,
}

/// The conversation to go on with.
pub struct Resume {
    pub session: Option<String>,
    pub model: Option<String>,
    pub state: PathBuf,
}

pub struct Invocation {
    pub planned: Planned,
    /// Never empty.
    pub argv: Vec<OsString>,
    pub environment: Environment,
    pub stdin: Option<String>,
    pub uplink: Option<Uplink>,
    /// Must be lent to the run before it starts.
    pub login: Option<LoginFile>,
    pub notes: Vec<String>,
}

impl<'a> Request<'a> {
    pub fn plain(mode: Mode<'a>) -> Self {
        Self { mode, model: None, resume: None, extra_args: &[] }
    }

    /// The model that is named now, else the one that the conversation had.
    pub fn model(&self) -> Option<&str> {
        self.model.or_else(|| self.resume.as_ref()?.model.as_deref())
    }

    /// Refuses what the agent can't be given, before any work is done.
    pub fn check(&self, name: &str, agent: &Agent) -> Result<()> {
        let refuse = |what: &str| Err(Code::InvalidArgument.because(format_args!("{name} {what}")));
        match self.model {
            Some(_) if agent.model_args.is_empty() => return refuse("can't be given a model"),
            Some(model) if model.starts_with('-') || model.contains('\0') => {
                return refuse("has no model of that name");
            }
            _ => {}
        }
        if let Some(resume) = &self.resume {
            if agent.resume_args.is_empty() {
                return refuse("can't resume a conversation");
            }
            if resume.session.is_none() && agent.resume_args.iter().any(|arg| arg.contains("{session}")) {
                return refuse("did not get as far as starting a conversation in that job");
            }
        }
        let Mode::Unattended(prompt) = self.mode else { return Ok(()) };
        let as_argument = agent.prompt_args.iter().find(|arg| arg.contains("{prompt}"));
        let limit =
            as_argument.map_or(MAX_PROMPT_BYTES, |arg| MAX_ARGUMENT_BYTES - 1 - arg.replace("{prompt}", "").len());
        if prompt.trim().is_empty() {
            refuse("needs a prompt that is not empty")
        } else if prompt.len() > limit {
            let limit = if as_argument.is_some() {
                format!("{limit} bytes, as it takes it as an argument")
            } else {
                "1 MiB".into()
            };
            Err(Code::TooLarge
                .because(format_args!("{name}'s limit on a prompt is {limit}"))
                .fix("put the material in a file"))
        } else if as_argument.is_some() && prompt.contains('\0') {
            refuse("takes its prompt as an argument, which can't hold a NUL character")
        } else {
            Ok(())
        }
    }
}

impl Invocation {
    /// `state` is an empty folder, which becomes the conversation's.
    pub fn new(
        planner: &Planner<'_>,
        install: Install,
        credential: Credential<'_>,
        request: &Request<'_>,
        state: &Path,
        redactor: &Redactor,
    ) -> Result<Self> {
        let agent = planner.profile.agent()?;
        let files: Vec<_> = install.files.into_iter().map(|files| (files, Access::Read)).collect();
        let planner = Planner { extra: &files, ..*planner };
        let planned = planner.plan(Purpose::Program)?;
        let environment = Environment::new(&planner, &planned);
        let (argv, notes) = (install.command, Vec::new());
        let mut this = Self { planned, argv, environment, stdin: None, uplink: None, login: None, notes };

        let program_words = this.argv.len();
        this.give_state(&planner, request, state, redactor)?;
        match (request.mode, &agent.login) {
            (Mode::Unattended(_), _) => this.add_args(&agent.args, None),
            (Mode::Interactive, _) => this.add_args(&agent.interactive_args, None),
            (Mode::Version, _) => this.argv.push("--version".into()),
            (Mode::Login, Some(login)) => {
                this.add_args(&login.args, None);
                this.uplink = Some(Uplink::Direct(login.hosts.clone()));
            }
            (Mode::Login, None) => {
                return Err(Code::InvalidArgument.because(format_args!("{} has no login", planner.profile.name)));
            }
        }
        this.connect(&planner, credential, state)?;
        if let Some(model) = request.model() {
            this.add_args(&agent.model_args, Some(("{model}", model)));
        }
        this.argv.extend_from_slice(request.extra_args);
        if let Some(Resume { session, .. }) = &request.resume {
            this.add_args(&agent.resume_args, session.as_deref().map(|session| ("{session}", session)));
        }
        if let Mode::Unattended(prompt) = request.mode {
            this.add_args(&agent.prompt_args, Some(("{prompt}", prompt)));
            this.stdin = agent.prompt_args.iter().all(|arg| !arg.contains("{prompt}")).then(|| prompt.to_owned());
            this.add_report(program_words, &agent.report_args);
        }
        Ok(this)
    }

    fn add_args(&mut self, args: &[String], value: Option<(&str, &str)>) {
        let fill = |arg: &String| value.map_or_else(|| arg.clone(), |(name, value)| arg.replace(name, value));
        self.argv.extend(args.iter().map(fill).map(OsString::from));
    }

    /// Has a shell run the agent and then its report. Only the profile's own words go into the script.
    fn add_report(&mut self, program_words: usize, report_args: &[String]) {
        let Ok(report) = shlex::try_join(report_args.iter().map(String::as_str)) else { return };
        if !report.is_empty() {
            let program: String = (1..=program_words).map(|number| format!("\"${{{number}}}\" ")).collect();
            let script = format!("\"$@\"; code=$?; {program}{report}; exit $code");
            self.argv.splice(..0, ["/bin/sh", "-c", &script, "sh"].map(OsString::from));
        }
    }

    fn give_state(
        &mut self,
        planner: &Planner<'_>,
        request: &Request<'_>,
        state: &Path,
        redactor: &Redactor,
    ) -> Result<()> {
        let Some(settings) = &planner.profile.agent()?.state else { return Ok(()) };
        let inside = self.planned.add_agent_state(Source::at(state)?, &settings.folder.0);
        if let Some(name) = &settings.env {
            self.environment.set(name.as_str(), inside);
        }
        match (&request.resume, request.mode) {
            (Some(resume), _) => return state::copy(&resume.state, state),
            (None, Mode::Login | Mode::Version) => {}
            (None, _) => self.notes = import::import(settings, planner, redactor, state),
        }
        seed(state, &settings.seed)
    }

    fn connect(&mut self, planner: &Planner<'_>, credential: Credential<'_>, state: &Path) -> Result<()> {
        match credential {
            Credential::NotNeeded => {}
            Credential::File(file) => {
                self.add_args(&file.settings.run_args, None);
                self.uplink = Some(Uplink::Direct(file.settings.hosts.clone()));
                self.login = Some(file);
            }
            Credential::Key { api, key, value } => {
                let url = format!("http://{}{}", self.planned.relay(), key.url_path.as_ref().unwrap_or(&api.url_path));
                self.environment.set(key.env.as_ref().unwrap_or(&key.secret).as_str(), PLACEHOLDER);
                api.url_env.iter().for_each(|name| self.environment.set(name.as_str(), &url));
                self.add_args(&api.args, Some(("{url}", &url)));
                seed(state, &api.seed)?;

                let configured =
                    planner.config.agents.get(planner.profile.name.as_str()).and_then(|agent| agent.upstream.as_ref());
                // The key may be that gateway's, and must then not go to the maker.
                let own_url = api.url_env.as_ref().and_then(|name| Some((name, std::env::var(name.as_str()).ok()?)));
                if let (None, Some((name, _))) = (
                    configured,
                    own_url.filter(|(_, url)| !url.is_empty() && !url.starts_with(&api.upstream.to_string())),
                ) {
                    let error =
                        Code::Conflict.because(format_args!("{name} names another API, which cordon does not follow"));
                    return Err(error.fix(format_args!(
                        "set `upstream` under [agents.{}] in the config, or unset it",
                        planner.profile.name
                    )));
                }
                let upstream = configured.or(key.upstream.as_ref()).unwrap_or(&api.upstream).clone();
                self.uplink = Some(Uplink::Relay(
                    Relay::new(upstream, key.header.as_deref(), key.secret.as_str(), &value)?.into(),
                ));
            }
        }
        Ok(())
    }
}

fn seed<'a>(state: &Path, files: impl IntoIterator<Item = (&'a InnerPath, &'a String)>) -> Result<()> {
    files.into_iter().try_for_each(|(name, content)| {
        state::create_file(&state.join(&name.0), content.as_bytes(), false)
            .cannot(format_args!("create the agent's {name}"))
    })
}
