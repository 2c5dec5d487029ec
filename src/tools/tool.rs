//! What every tool is: a struct of arguments whose doc comment is the description that a model
//! reads.

use std::sync::LazyLock;

use cordon_policy::config::AccessLevel;
use cordon_policy::redact::Redactor;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::schema::Object;
use super::{arguments, detach, hosts, schema};
use crate::api::{Code, Redacted, Result};
use crate::broker::{Call, ToolSpec};

pub trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    type Output: Serialize + JsonSchema + 'static;
    const LEVEL: AccessLevel;
    const EFFECT: Effect;
    /// Whether it starts a job, and takes `wait`.
    const WAITS: bool = false;
    /// Whether it must work even when its call can't be recorded first.
    const IS_WAY_OUT: bool = false;
    /// Whether it does nothing before its job is recorded, unless it has called [`Call::record`].
    const IS_RECORDED_WITH_JOB: bool = false;
    /// The tools that it can do the work of. Their settings hold for it too.
    const STANDS_FOR: &[&str] = &[];

    fn act(self, call: &mut Call) -> impl Future<Output = Result<Self::Output>> + Send;

    fn redact(output: &Self::Output, redactor: &Redactor) -> Result<Redacted> {
        Redacted::of(redactor, output)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Reads,
    Changes,
    /// Can do whatever its profile allows, which may include the network.
    Runs,
}

/// A tool with its type erased, so that all can stand in one list.
pub struct Entry {
    pub spec: ToolSpec,
    /// False if it can't work on this machine. A call then says why.
    pub is_listed: bool,
    /// Whether it can be passed to another host.
    pub travels: bool,
    pub waits: bool,
    pub effect: Effect,
    /// Goes before the description.
    pub preface: String,
    act_here: for<'a> fn(&'a mut Call, Object) -> BoxFuture<'a, Result<Redacted>>,
    redact_result_of_host: fn(&Redactor, Value) -> Redacted,
    /// Schemas are made only when a client asks for them.
    pub describe: fn() -> Description,
    pub input_schema: LazyLock<Object>,
}

pub struct Description {
    pub text: String,
    pub input: Object,
    /// `None` for plain text.
    pub output: Option<Object>,
}

impl Entry {
    /// `profile` is its default one, if it uses a sandbox.
    pub fn new<T: Tool>(name: &str, profile: Option<&str>) -> Self {
        Self {
            spec: ToolSpec {
                is_way_out: T::IS_WAY_OUT,
                is_recorded_with_job: T::IS_RECORDED_WITH_JOB,
                stands_for: T::STANDS_FOR.iter().copied().map(String::from).collect(),
                ..ToolSpec::new(name, T::LEVEL, profile)
            },
            is_listed: true,
            travels: true,
            waits: T::WAITS,
            effect: T::EFFECT,
            preface: String::new(),
            act_here: act::<T>,
            redact_result_of_host: Redacted::of_host::<T::Output>,
            describe: describe::<T>,
            input_schema: LazyLock::new(|| schema::input::<T>().0),
        }
    }

    /// A drop-in's tool, to which the settings for `own` apply.
    pub fn drop_in<T: Tool>(name: &str, own: &Self) -> Self {
        Self {
            spec: ToolSpec {
                alias: Some(name.to_owned()),
                is_recorded_with_job: false,
                ..own.spec.clone()
            },
            travels: false,
            ..Self::new::<T>(name, None)
        }
    }

    pub fn listed_if(self, is_listed: bool) -> Self {
        Self { is_listed, ..self }
    }

    pub fn name(&self) -> &str {
        self.spec.alias.as_ref().unwrap_or(&self.spec.name)
    }

    /// Call it first, so that the audit record and a person who must agree see what is used.
    pub fn conform(&self, given: &mut Object) {
        arguments::conform(given, &self.input_schema);
    }

    /// Carries out an admitted call, here or on the host that it names.
    pub fn act<'a>(
        &self,
        call: &'a mut Call,
        mut arguments: Object,
    ) -> BoxFuture<'a, Result<Redacted>> {
        let Self {
            act_here,
            travels,
            waits,
            redact_result_of_host,
            ..
        } = *self;
        async move {
            if travels {
                let host: Option<String> =
                    serde_json::from_value(arguments.shift_remove("host").unwrap_or_default())
                        .map_err(|error| {
                            Code::InvalidArgument.because(format_args!("host: {error}"))
                        })?;
                let machine = hosts::admit(call, host.as_deref())?;
                if !machine.is_local() {
                    if arguments.get("detach") == Some(&Value::Bool(true)) {
                        detach::admit_elsewhere(call)?;
                    }
                    call.record().await?;
                    let result = hosts::forward(call, &machine, arguments, waits).await?;
                    return Ok(redact_result_of_host(&call.settings.redactor, result));
                }
            }
            act_here(call, arguments).await
        }
        .boxed()
    }
}

fn act<T: Tool>(call: &mut Call, arguments: Object) -> BoxFuture<'_, Result<Redacted>> {
    async {
        let tool: T =
            serde_path_to_error::deserialize(Value::Object(arguments)).map_err(|error| {
                Code::InvalidArgument
                    .because(error)
                    .fix("see the tool's input schema")
            })?;
        let output = tool.act(call).await?;
        T::redact(&output, &call.settings.redactor)
    }
    .boxed()
}

fn describe<T: Tool>() -> Description {
    let (input, text) = schema::input::<T>();
    Description {
        text,
        input: schema::for_clients(input),
        output: schema::output::<T::Output>(),
    }
}
