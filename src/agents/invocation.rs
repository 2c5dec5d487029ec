//! Puts together one run of an agent: its install, state, credential and arguments.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_policy::config::{Agent, InnerPath, OutputFormat, Steering, VariableName};
use cordon_policy::planner::{AGENT_STATE, AgentFolder, PlanContext};
use cordon_policy::redact::Redactor;
use cordon_sandbox::plan::{Access, ListenerRole, Source};

use super::dialogue::STATE_EVENTS;
use super::own_servers::OwnServer;
use super::servers::{Server, announce};
use super::slash_commands::SlashCommands;
use super::transcript::Transcript;
use super::{Credential, Dialogue, Install, LoginFile, import, state};
use crate::api::text::listed;
use crate::api::{AgentReport, Code, Context, Result};
use crate::net::{Relay, Uplink};
use crate::run::{ProgramSpec, RunSpec};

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
    pub spec: RunSpec,
    pub stdin: Option<String>,
    pub dialogue: Option<Dialogue>,
    /// Must be lent to the run before it starts.
    pub login: Option<LoginFile>,
    /// Knows the agent's credentials too.
    pub redactor: Arc<Redactor>,
    pub servers: Vec<Server>,
}

/// An invocation while it is being put together.
struct Builder {
    context: PlanContext,
    program: ProgramSpec,
    uplink: Option<Uplink>,
    login: Option<LoginFile>,
    notes: Vec<String>,
}

impl<'a> Request<'a> {
    pub fn plain(mode: Mode<'a>) -> Self {
        Self {
            mode,
            model: None,
            resume: None,
            extra_args: &[],
        }
    }

    /// The model that is named now, else the one that the conversation had.
    pub fn model(&self) -> Option<&str> {
        self.model
            .or_else(|| self.resume.as_ref()?.model.as_deref())
    }

    fn resume_args<'b>(&self, agent: &'b Agent) -> &'b [String] {
        match (self.mode, &agent.interactive_resume_args[..]) {
            (Mode::Interactive, own @ [_, ..]) => own,
            _ => &agent.resume_args,
        }
    }

    /// The operator's own arguments are meant for `args`, so such a run does without steering.
    fn uses_steer_args(&self, agent: &Agent) -> bool {
        let can = agent.steer.is_some() && !agent.steer_args.is_empty();
        can && matches!(self.mode, Mode::Unattended(_)) && self.extra_args.is_empty()
    }

    /// How the agent is talked with, if it is.
    fn dialogue(&self, agent: &Agent, cwd: &Path) -> Option<Dialogue> {
        let Mode::Unattended(prompt) = self.mode else {
            return None;
        };
        let is_whole = self.uses_steer_args(agent);
        let steering = agent
            .steer
            .filter(|_| is_whole || agent.steer_args.is_empty());
        let session = || self.resume.as_ref()?.session.clone();
        (steering.is_some() || agent.output == OutputFormat::Acp).then(|| Dialogue {
            steering,
            prompt: prompt.to_owned(),
            commands: SlashCommands::of(agent),
            servers: Vec::new(),
            cwd: cwd.to_owned(),
            model: self
                .model()
                .filter(|_| is_whole || agent.model_args.is_empty())
                .map(String::from),
            session: session().filter(|_| is_whole || agent.resume_args.is_empty()),
            resumes_latest: self.resume.is_some()
                && session().is_none()
                && agent.resume_args.is_empty(),
        })
    }

    /// What follows the agent's output, with all that is known before it starts.
    pub fn transcript(
        &self,
        agent: &Agent,
        dialogue: Option<&Dialogue>,
        redactor: &Arc<Redactor>,
    ) -> Transcript {
        let mut so_far = AgentReport {
            model: self.model().map(String::from),
            ..AgentReport::default()
        };
        // A person may begin other sessions, so theirs is looked for only when it is resumed.
        if self.mode == Mode::Interactive {
            return Transcript::new(OutputFormat::Text, so_far, Arc::clone(redactor));
        }
        // So that it can be resumed again, even if it is ended before it has said anything.
        so_far.session_id = self
            .resume
            .as_ref()
            .and_then(|resume| resume.session.clone());
        so_far.steerable = Some(dialogue.is_some_and(|dialogue| dialogue.steering.is_some()));
        Transcript::new(agent.output, so_far, Arc::clone(redactor))
    }

    /// Refuses what the agent can't be given, before any work is done.
    pub fn check(&self, name: &str, agent: &Agent) -> Result<()> {
        let refuse = |what: &str| Err(Code::InvalidArgument.because(format_args!("{name} {what}")));
        let dialogue = self.dialogue(agent, Path::new("/"));
        // Claude's input has only the messages.
        let has_protocol =
            dialogue.is_some_and(|dialogue| dialogue.steering != Some(Steering::Claude));
        match self.model {
            Some(_) if agent.model_args.is_empty() && !has_protocol => {
                return refuse("can't be given a model");
            }
            Some(model) if model.starts_with('-') || model.contains('\0') => {
                return refuse("has no model of that name");
            }
            _ => {}
        }
        if let Some(resume) = &self.resume {
            let args = self.resume_args(agent);
            if args.is_empty() && !has_protocol {
                return refuse("can't resume a conversation");
            }
            let needs_session = (has_protocol && agent.output != OutputFormat::Acp)
                || args.iter().any(|arg| arg.contains("{session}"));
            if resume.session.is_none() && needs_session {
                return refuse("did not get as far as starting a conversation in that job");
            }
        }
        let Mode::Unattended(prompt) = self.mode else {
            return Ok(());
        };
        let as_argument = agent
            .prompt_args
            .iter()
            .find(|arg| arg.contains("{prompt}"));
        let limit = as_argument.map_or(MAX_PROMPT_BYTES, |arg| {
            MAX_ARGUMENT_BYTES - 1 - arg.replace("{prompt}", "").len()
        });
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
    /// `state` is an empty folder, which becomes the conversation's. This copies files, so it can
    /// block.
    pub fn new(
        mut context: PlanContext,
        install: Install,
        credential: Credential<'_>,
        request: &Request<'_>,
        state: &Path,
    ) -> Result<Self> {
        let profile = Arc::clone(&context.profile);
        let agent = profile.agent()?;
        let redactor = Arc::new(
            context
                .settings
                .redactor
                .with(credential.secrets()?.iter().map(String::as_str)),
        );
        context.has_installs = !install.searches_installs;
        context.grants = install
            .files
            .into_iter()
            .map(|files| (files, Access::Read))
            .collect();
        let program = ProgramSpec {
            starts_at_home: matches!(request.mode, Mode::Login | Mode::Version),
            ..ProgramSpec::new(install.command)
        };
        let mut this = Builder {
            context,
            program,
            uplink: None,
            login: None,
            notes: Vec::new(),
        };
        let program_words = this.program.argv.len();
        this.give_state(agent, request, state, &redactor)?;
        let mut dialogue = request.dialogue(agent, &this.context.workspace.cwd);
        if dialogue.as_ref().and_then(|dialogue| dialogue.steering) == Some(Steering::Claude) {
            this.program
                .variables
                .push((STATE_EVENTS.into(), "1".into()));
        }
        let uses_steer_args = request.uses_steer_args(agent);
        match (request.mode, &agent.login) {
            _ if uses_steer_args => this.add_args(&agent.steer_args, None),
            (Mode::Unattended(_), _) => this.add_args(&agent.args, None),
            (Mode::Interactive, _) => {
                let cwd = this.quoted_cwd();
                this.add_args(&agent.interactive_args, Some(("{cwd}", &cwd)))
            }
            (Mode::Version, _) => this.program.argv.push("--version".into()),
            (Mode::Login, Some(login)) => {
                this.add_args(&login.args, None);
                this.uplink = Some(Uplink::Direct(login.hosts.clone()));
            }
            (Mode::Login, None) => {
                return Err(
                    Code::InvalidArgument.because(format_args!("{} has no login", profile.name))
                );
            }
        }
        this.connect(credential, state)?;
        let mut servers = Vec::new();
        if !matches!(request.mode, Mode::Login | Mode::Version) {
            servers = this.give_servers(agent, request, state);
        }
        if let Some(dialogue) = dialogue.as_mut().filter(|_| agent.mcp.is_none()) {
            dialogue.servers = servers
                .iter()
                .map(|it| (it.name.clone(), it.url.clone()))
                .collect();
        }
        if !uses_steer_args {
            this.add_task(agent, request, program_words);
        }
        let has_prompt =
            dialogue.is_some() || agent.prompt_args.iter().any(|arg| arg.contains("{prompt}"));
        let stdin = match request.mode {
            Mode::Unattended(prompt) if !has_prompt => {
                Some(SlashCommands::of(agent).escape(prompt))
            }
            _ => dialogue.as_ref().map(|_| String::new()),
        };
        let Builder {
            context,
            program,
            uplink,
            login,
            notes,
        } = this;
        Ok(Self {
            spec: RunSpec {
                uplink,
                notes,
                ..RunSpec::program(context, program)
            },
            stdin,
            dialogue,
            login,
            redactor,
            servers,
        })
    }
}

impl Builder {
    fn set_variable(&mut self, name: &VariableName, value: impl Into<OsString>) {
        self.program
            .variables
            .push((name.as_str().into(), value.into()));
    }

    fn add_args(&mut self, args: &[String], value: Option<(&str, &str)>) {
        let fill = |arg: &String| {
            value.map_or_else(|| arg.clone(), |(name, value)| arg.replace(name, value))
        };
        self.program
            .argv
            .extend(args.iter().map(fill).map(OsString::from));
    }

    fn add_task(&mut self, agent: &Agent, request: &Request<'_>, program_words: usize) {
        if let Some(model) = request.model() {
            self.add_args(&agent.model_args, Some(("{model}", model)));
        }
        self.program.argv.extend_from_slice(request.extra_args);
        if let Some(Resume { session, .. }) = &request.resume {
            self.add_args(
                request.resume_args(agent),
                session.as_deref().map(|session| ("{session}", session)),
            );
        }
        if let Mode::Unattended(prompt) = request.mode {
            let prompt = SlashCommands::of(agent).escape(prompt);
            self.add_args(&agent.prompt_args, Some(("{prompt}", &prompt)));
            self.add_report(program_words, &agent.report_args);
        }
    }

    /// Has a shell run the agent and then its report. Only the profile's own words go into the
    /// script.
    fn add_report(&mut self, program_words: usize, report_args: &[String]) {
        let Ok(report) = shlex::try_join(report_args.iter().map(String::as_str)) else {
            return;
        };
        if !report.is_empty() {
            let program: String = (1..=program_words)
                .map(|number| format!("\"${{{number}}}\" "))
                .collect();
            let script = format!("\"$@\"; code=$?; {program}{report}; exit $code");
            self.program
                .argv
                .splice(..0, ["/bin/sh", "-c", &script, "sh"].map(OsString::from));
        }
    }

    fn give_state(
        &mut self,
        agent: &Agent,
        request: &Request<'_>,
        state: &Path,
        redactor: &Redactor,
    ) -> Result<()> {
        let Some(settings) = &agent.state else {
            return Ok(());
        };
        self.context.agent_state = Some(AgentFolder {
            source: Source::at(state)?,
            usual: settings.folder.0.clone(),
        });
        if let Some(name) = &settings.env {
            self.set_variable(name, AGENT_STATE);
        }
        match (&request.resume, request.mode) {
            (Some(resume), _) => return state::copy(&resume.state, state),
            (None, Mode::Login | Mode::Version) => {}
            (None, _) => self.notes = import::import(settings, &self.context, redactor, state),
        }
        self.seed(state, &settings.seed)
    }

    fn give_servers(&mut self, agent: &Agent, request: &Request<'_>, state: &Path) -> Vec<Server> {
        let context = &self.context;
        let own = request
            .resume
            .is_none()
            .then(|| OwnServer::missing(agent, &context.settings, Some(&context.workspace.path)));
        let names = Vec::from_iter(own.into_iter().flatten().map(|it| it.name));
        if !names.is_empty() {
            self.notes.push(format!(
                "the agent did not get the user's own MCP servers: {}; `cordon doctor` prints the entries that add them",
                listed(&names)
            ));
        }
        let servers = Server::all_for(context, &mut self.notes);
        if let Some(mcp) = &agent.mcp
            && let Err(error) = announce(&servers, mcp, state)
        {
            self.notes.push(format!(
                "the agent got no MCP server, since its {} can't be written: {error}",
                mcp.file
            ));
        }
        servers
    }

    fn connect(&mut self, credential: Credential<'_>, state: &Path) -> Result<()> {
        match credential {
            Credential::NotNeeded => {}
            Credential::File(file) => {
                self.add_args(&file.settings.run_args, None);
                match file.subscription() {
                    Some(subscription) => self.use_relay(Relay::of_subscription(subscription)),
                    None => self.uplink = Some(Uplink::Direct(file.settings.hosts.clone())),
                }
                self.login = Some(file);
            }
            Credential::Key { api, key, value } => {
                let relay = self.context.address_of(ListenerRole::ApiRelay);
                let url = format!(
                    "http://{relay}{}",
                    key.url_path.as_ref().unwrap_or(&api.url_path)
                );
                self.set_variable(key.env.as_ref().unwrap_or(&key.secret), PLACEHOLDER);
                api.url_env
                    .iter()
                    .for_each(|name| self.set_variable(name, &url));
                self.add_args(&api.args, Some(("{url}", &url)));
                self.add_args(&key.args, None);
                self.seed(state, &api.seed)?;

                let context = &self.context;
                let real = api.upstream_of(key);
                let agents = &context.settings.config.agents;
                let configured = context
                    .profile
                    .agent_names(|other| other.sends(&key.secret, real))
                    .find_map(|name| agents.get(name)?.upstream.as_ref());
                // The key may be that gateway's, and must then not go to the maker.
                let own_url = api
                    .url_env
                    .as_ref()
                    .and_then(|name| Some((name, name.value()?)));
                if let (None, Some((name, _))) = (
                    configured,
                    own_url.filter(|(_, url)| !url.starts_with(&api.upstream.to_string())),
                ) {
                    let error = Code::Conflict.because(format_args!(
                        "{name} names another API, which cordon does not follow"
                    ));
                    return Err(error.fix(format_args!(
                        "set `upstream` under [agents.{}] in the config, or unset it",
                        context.profile.name
                    )));
                }
                let upstream = configured.unwrap_or(real).clone();
                let mut relay =
                    Relay::new(upstream, key.header.as_deref(), key.secret.as_str(), &value)?;
                relay.name = api.by_name.then(|| real.target.clone());
                self.use_relay(relay);
            }
        }
        Ok(())
    }

    fn use_relay(&mut self, relay: Relay) {
        self.context.has_named_relay = relay.name.is_some();
        self.uplink = Some(Uplink::Relay(relay.into()));
    }

    /// As a string of JSON, which means the same in TOML.
    fn quoted_cwd(&self) -> String {
        serde_json::json!(self.context.workspace.cwd.to_string_lossy()).to_string()
    }

    fn seed(&self, state: &Path, files: &BTreeMap<InnerPath, String>) -> Result<()> {
        files.iter().try_for_each(|(name, content)| {
            let content = content.replace("{cwd}", &self.quoted_cwd());
            state::create_file(&state.join(&name.0), content.as_bytes(), false)
                .cannot(format_args!("create the agent's {name}"))
        })
    }
}
