//! The tools. Each is a struct of arguments whose doc comment is the description that a model reads.

mod agent;
mod commands;
mod files;
mod host;
mod jobs;
mod review;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rmcp::model::ToolAnnotations;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::schema::{self, Object};
use crate::broker::{Call, Settings, ToolSpec};
use crate::host::Errand;
use crate::policy::{AccessLevel, Profile, nearest};
use crate::wire::{Code, Result};

trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    type Output: Serialize + JsonSchema;
    const LEVEL: AccessLevel;
    const EFFECT: Effect;

    fn act(self, call: &mut Call) -> impl Future<Output = Result<Self::Output>> + Send;
}

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Reads,
    Changes,
    /// Can do whatever its profile allows, which may include the network.
    Runs,
}

pub struct Entry {
    pub spec: ToolSpec,
    /// False if it can't work on this machine. A call then says why.
    pub is_listed: bool,
    pub act: for<'a> fn(&'a mut Call, Object) -> BoxFuture<'a, Result<Value>>,
    /// Schemas are made only when a client asks for them.
    define: fn(&Entry) -> rmcp::model::Tool,
    /// Goes before the description.
    preface: String,
}

/// The tools of one set of settings.
pub struct Toolbox(Vec<Entry>);

impl Toolbox {
    /// Also checks the parts of the config that concern tools.
    pub fn new(settings: &Settings) -> Result<Self> {
        let toolbox = Self::with_agents(settings.agents());
        for name in settings.config.tools.keys() {
            toolbox
                .check_name(name.get_ref())
                .map_err(|error| settings.config.document.error_at(name.span().start, error))?;
        }
        let mut profiles = std::collections::BTreeSet::new();
        for Entry { spec, .. } in toolbox.iter() {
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
        Ok(toolbox)
    }

    pub fn with_agents<'a>(agents: impl Iterator<Item = &'a Profile>) -> Self {
        let has_systemd = crate::host::has_systemd();
        let mut tools = vec![
            Entry::new::<commands::Status>("status", None),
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
        Self(tools)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.0.iter()
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.iter().find(|tool| tool.spec.name == name)
    }

    pub fn check_name(&self, name: &str) -> Result<&Entry> {
        self.get(name).ok_or_else(|| {
            let nearest = nearest(name, self.iter().map(|tool| tool.spec.name.as_str())).unwrap_or_default();
            Code::NotFound.because(format_args!("unknown tool `{name}`; the nearest is `{nearest}`"))
        })
    }
}

impl Entry {
    fn new<T: Tool>(name: &str, profile: Option<&str>) -> Self {
        let spec = ToolSpec { name: name.to_owned(), level: T::LEVEL, profile: profile.map(String::from) };
        Self { spec, is_listed: true, act: act::<T>, define: define::<T>, preface: String::new() }
    }

    pub fn definition(&self) -> rmcp::model::Tool {
        (self.define)(self)
    }
}

fn act<T: Tool>(call: &mut Call, arguments: Object) -> BoxFuture<'_, Result<Value>> {
    async {
        let tool: T = serde_path_to_error::deserialize(Value::Object(arguments))
            .map_err(|error| Code::InvalidArgument.because(error).fix("see the tool's input schema"))?;
        serde_json::to_value(tool.act(call).await?).map_err(|error| Code::Internal.because(error))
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
    rmcp::model::Tool::new(entry.spec.name.clone(), format!("{}{description}", entry.preface), input)
        .with_raw_output_schema(schema::output::<T::Output>().into())
        .with_annotations(annotations)
}
