//! The tools. Each is a struct of arguments whose doc comment is the description that a model reads.

mod agent;
mod commands;
mod files;
mod host;
mod jobs;
mod review;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rmcp::model::ToolAnnotations;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::schema::Object;
use super::{compat, schema};
use crate::broker::{Call, Settings, ToolSpec};
use crate::host::Errand;
use crate::policy::{AccessLevel, Profile, nearest};
use crate::redact::{Redacted, Redactor};
use crate::wire::{Code, Result};

pub(super) trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    type Output: Serialize + JsonSchema + 'static;
    const LEVEL: AccessLevel;
    const EFFECT: Effect;
    /// Whether it starts a job, and takes `wait`.
    const WAITS: bool = false;
    /// Whether it must work even when its call can't be recorded first.
    const IS_WAY_OUT: bool = false;

    fn act(self, call: &mut Call) -> impl Future<Output = Result<Self::Output>> + Send;

    fn redact(output: &Self::Output, redactor: &Redactor) -> Result<Redacted> {
        redactor.result(output)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    Reads,
    Changes,
    /// Can do whatever its profile allows, which may include the network.
    Runs,
}

pub struct Entry {
    pub spec: ToolSpec,
    /// False if it can't work on this machine. A call then says why.
    pub is_listed: bool,
    act: for<'a> fn(&'a mut Call, Object) -> BoxFuture<'a, Result<Redacted>>,
    /// Whether it can be passed to another host.
    travels: bool,
    redact_result_of_host: fn(&Redactor, Value) -> Redacted,
    waits: bool,
    /// Schemas are made only when a client asks for them.
    define: fn(&Entry) -> rmcp::model::Tool,
    /// Goes before the description.
    pub(super) preface: String,
}

/// The tools of one set of settings.
pub struct Toolbox {
    own: Vec<Entry>,
    /// A client sees these instead.
    drop_ins: Option<Vec<Entry>>,
}

impl Toolbox {
    /// Also checks the parts of the config that concern tools.
    pub fn new(settings: &Settings) -> Result<Self> {
        let mut toolbox = Self::with_agents(settings.agents());
        for name in settings.config.tools.keys() {
            toolbox
                .check_name(name.get_ref())
                .map_err(|error| settings.config.document.error_at(name.span().start, error))?;
        }
        let mut profiles = std::collections::BTreeSet::new();
        for Entry { spec, .. } in &toolbox.own {
            let own = settings.config.tool(&spec.name);
            for name in own.profiles.iter().chain(own.profile.iter().filter(|_| spec.level == AccessLevel::Exec)) {
                let place =
                    settings.config.tools.get_key_value(spec.name.as_str()).map_or(0, |(key, _)| key.span().start);
                settings
                    .profile(name)?
                    .admit_any_program()
                    .map_err(|error| settings.config.document.error_at(place, error))?;
            }
            profiles
                .extend(own.profile.or(spec.profile.clone()).into_iter().chain(own.profiles).filter(|_| own.enabled));
        }
        profiles.iter().try_for_each(|profile| settings.check_privacy(profile))?;
        for tool in &mut toolbox.own {
            // Another host may have what this machine lacks.
            tool.is_listed |= settings.machines.has_others();
        }
        toolbox.drop_ins = settings.drop_in.kind.map(|kind| compat::tools(kind, &toolbox, settings)).transpose()?;
        Ok(toolbox)
    }

    pub fn with_agents<'a>(agents: impl Iterator<Item = &'a Profile>) -> Self {
        let has_systemd = crate::host::has_systemd();
        let mut tools = vec![
            Entry::new::<commands::Status>("status", None),
            Entry { is_listed: false, travels: false, ..Entry::new::<host::List>("host_list", None) },
            Entry::new::<commands::Exec>("exec", Some("command")),
            Entry::new::<commands::SystemRun>("system_run", Some("command")),
            Entry::new::<commands::ListAllowed>("list_allowed_commands", None),
            Entry::new::<files::Read>("file_read", Some("files")),
            Entry::new::<files::List>("file_list", Some("files")),
            Entry::new::<files::Stat>("file_stat", Some("files")),
            Entry::new::<files::Write>("file_write", Some("files")),
            Entry::new::<files::Edit>("file_edit", Some("files")),
            Entry::new::<jobs::Status>("job_status", None),
            Entry::new::<jobs::Wait>("job_wait", None),
            Entry::new::<jobs::Output>("job_output", None),
            Entry::new::<jobs::List>("job_list", None),
            Entry::new::<jobs::Kill>("job_kill", None),
            Entry::new::<host::Processes>("ps", Some("observe")),
            Entry::new::<host::TailLog>("tail_log", Some("observe")),
            Entry { is_listed: has_systemd, ..Entry::new::<host::UnitStatus>("svc_status", Some("observe")) },
            Entry { is_listed: Errand::Service.is_offered(), ..Entry::new::<host::Service>("svc", Some("manage")) },
            Entry {
                is_listed: Errand::Package.is_offered(),
                ..Entry::new::<host::Install>("pkg_install", Some("manage"))
            },
            Entry::new::<review::Diff>("job_diff", None),
            Entry::new::<review::Apply>("job_apply", None),
            Entry::new::<review::Undo>("job_undo", None),
            Entry::new::<review::Discard>("job_discard", None),
        ];
        tools.extend(agents.map(|profile| Entry {
            preface: format!("{}\n\n", profile.description),
            ..Entry::new::<agent::Execute>(&profile.tool_name(), Some(&profile.name))
        }));
        Self { own: tools, drop_ins: None }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.drop_ins.as_ref().unwrap_or(&self.own).iter()
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.iter().find(|tool| tool.name() == name)
    }

    /// One of cordon's own tools.
    pub fn check_name(&self, name: &str) -> Result<&Entry> {
        self.own.iter().find(|tool| tool.spec.name == name).ok_or_else(|| {
            let nearest = nearest(name, self.own.iter().map(|tool| tool.spec.name.as_str())).unwrap_or_default();
            Code::NotFound.because(format_args!("unknown tool `{name}`; the nearest is `{nearest}`"))
        })
    }
}

impl Entry {
    fn new<T: Tool>(name: &str, profile: Option<&str>) -> Self {
        let spec = ToolSpec { is_way_out: T::IS_WAY_OUT, ..ToolSpec::new(name, T::LEVEL, profile) };
        Self {
            spec,
            is_listed: true,
            act: act::<T>,
            travels: true,
            redact_result_of_host: Redactor::result_of_host::<T::Output>,
            waits: T::WAITS,
            define: define::<T>,
            preface: String::new(),
        }
    }

    /// A drop-in's tool, to which the settings for `own` apply.
    pub(super) fn drop_in<T: Tool>(name: &str, own: &Self) -> Self {
        Self {
            spec: ToolSpec { alias: Some(name.to_owned()), ..own.spec.clone() },
            travels: false,
            ..Self::new::<T>(name, None)
        }
    }

    pub fn name(&self) -> &str {
        self.spec.alias.as_ref().unwrap_or(&self.spec.name)
    }

    pub fn definition(&self, settings: &Settings) -> rmcp::model::Tool {
        let mut definition = (self.define)(self);
        if self.travels && settings.machines.has_others() {
            let host = json!({ "type": "string", "description": "One of host_list. Default: local. A job's id is good only with its host." });
            Arc::make_mut(&mut definition.input_schema)["properties"]["host"] = host;
        }
        definition
    }

    /// Carries out an admitted call, here or on the host that it names.
    pub fn act<'a>(&self, call: &'a mut Call, mut arguments: Object) -> BoxFuture<'a, Result<Redacted>> {
        let Self { act, travels, waits, redact_result_of_host, .. } = *self;
        async move {
            if travels {
                let host: Option<String> =
                    serde_json::from_value(arguments.shift_remove("host").unwrap_or_default())
                        .map_err(|error| Code::InvalidArgument.because(format_args!("host: {error}")))?;
                let machine = call.admit_host(host.as_deref())?;
                if !machine.is_local() {
                    let result = call.forward(&machine, arguments, waits).await?;
                    return Ok(redact_result_of_host(&call.settings.redactor, result));
                }
            }
            act(call, arguments).await
        }
        .boxed()
    }
}

fn act<T: Tool>(call: &mut Call, arguments: Object) -> BoxFuture<'_, Result<Redacted>> {
    async {
        let tool: T = serde_path_to_error::deserialize(Value::Object(arguments))
            .map_err(|error| Code::InvalidArgument.because(error).fix("see the tool's input schema"))?;
        let output = tool.act(call).await?;
        T::redact(&output, &call.settings.redactor)
    }
    .boxed()
}

fn define<T: Tool>(entry: &Entry) -> rmcp::model::Tool {
    let (input, description) = schema::input::<T>();
    let reads = T::EFFECT == Effect::Reads;
    let annotations = ToolAnnotations::new()
        .read_only(reads)
        .destructive(!reads)
        .idempotent(reads)
        .open_world(T::EFFECT == Effect::Runs);
    let mut tool = rmcp::model::Tool::new(entry.name().to_owned(), format!("{}{description}", entry.preface), input);
    tool.output_schema = schema::output::<T::Output>().map(Arc::new);
    tool.with_annotations(annotations)
}
