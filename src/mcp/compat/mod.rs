//! The tools of the servers that cordon can stand in for. Each only calls cordon's own, and
//! reshapes the result.

mod command_server;
mod native;
mod omarchy;
mod python;
mod stoat;
mod sympathy;

use cordon_policy::config::Settings;
use cordon_policy::config::compat::Compat;
use rmcp::model::{CallToolResult, ContentBlock};
use serde_json::{Map, Value, json};

use crate::api::{Cause, Code, Result};
use crate::tools::{Entry, Toolbox};

/// Declares a tool from its arguments, whose doc comment is its description, and the body that
/// carries it out.
macro_rules! adapter {
    (
        $(#[$attribute:meta])* $name:ident { $($(#[$field_attribute:meta])* $field:ident: $type:ty),* $(,)? }
        $effect:ident, |$call:ident| -> $output:ty $body:block
    ) => {
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        $(#[$attribute])*
        pub struct $name { $($(#[$field_attribute])* $field: $type),* }

        impl $crate::tools::Tool for $name {
            type Output = $output;
            // That of the tool that it stands on counts instead.
            const LEVEL: cordon_policy::config::AccessLevel = cordon_policy::config::AccessLevel::Exec;
            const EFFECT: $crate::tools::Effect = $crate::tools::Effect::$effect;

            async fn act(self, $call: &mut $crate::broker::Call) -> $crate::api::Result<$output> {
                let Self { $($field),* } = self;
                $body
            }

            // Its parts are redacted already, and by now some may be keys in a string of JSON.
            fn redact(output: &$output, _: &cordon_policy::redact::Redactor) -> $crate::api::Result<$crate::api::Redacted> {
                $crate::api::Redacted::reshaped(output)
            }
        }
    };
}
use adapter;

/// A drop-in's name for a tool, the tool of cordon's whose level and settings it has, and how to
/// make it.
type Listing = (&'static str, &'static str, fn(&str, &Entry) -> Entry);

pub fn tools(kind: Compat, toolbox: &Toolbox, settings: &Settings) -> Result<Vec<Entry>> {
    let listings = match kind {
        Compat::Omarchy => omarchy::TOOLS,
        Compat::Stoat => stoat::TOOLS,
        Compat::Sympathy => sympathy::TOOLS,
        Compat::CommandServer => command_server::TOOLS,
    };
    let mut tools = listings
        .iter()
        .map(|(name, own, make)| Ok(make(name, toolbox.check_name(own)?)))
        .collect::<Result<Vec<_>>>()?;
    if kind == Compat::CommandServer {
        tools[0].preface = command_server::descriptions(settings);
    }
    Ok(tools)
}

pub fn server_name(kind: Compat) -> &'static str {
    match kind {
        Compat::Omarchy => "omarchy-mcp",
        Compat::Stoat => "stoat",
        Compat::Sympathy => "sympathy",
        Compat::CommandServer => "CommandServer",
    }
}

pub fn instructions(kind: Compat) -> Option<&'static str> {
    (kind == Compat::Omarchy).then_some(omarchy::INSTRUCTIONS)
}

/// For a tool that answers in plain text.
pub fn output_schema(kind: Compat) -> Option<Map<String, Value>> {
    let schema = (kind == Compat::Omarchy).then(omarchy::output_schema);
    schema?.as_object().cloned()
}

/// The servers in Python answer with a result, where MCP has an error of the protocol.
pub fn unknown_tool(kind: Compat, tool: &str) -> Option<CallToolResult> {
    let text = ContentBlock::text(format!("Unknown tool: {tool}"));
    is_python(kind).then(|| CallToolResult::error(vec![text]))
}

/// Checks arguments that have been through [`Entry::conform`].
pub fn validate(kind: Option<Compat>, tool: &Entry, given: &mut Map<String, Value>) -> Result<()> {
    if !kind.is_some_and(is_python) {
        return Ok(());
    }
    python::validate(tool.name(), &tool.input_schema, given)
        .map_err(|error| Code::InvalidArgument.because(error))
}

fn is_python(kind: Compat) -> bool {
    matches!(kind, Compat::Omarchy | Compat::CommandServer)
}

pub fn result(kind: Compat, tool: &str, outcome: Result<Value>) -> CallToolResult {
    let text = |text: String| vec![ContentBlock::text(text)];
    match (kind, outcome) {
        (Compat::Omarchy, Ok(Value::String(answer))) => omarchy::answer(answer),
        (_, Ok(Value::String(answer))) => CallToolResult::success(text(answer)),
        (_, Ok(fields @ Value::Object(_))) => CallToolResult::structured(fields),
        (_, Ok(other)) => {
            let mut result = CallToolResult::success(text(other.to_string()));
            result.structured_content = Some(json!({ "result": other }));
            result
        }
        (Compat::Omarchy, Err(error))
            if error.code != Code::InvalidArgument || error.cause == Cause::Reworded =>
        {
            omarchy::answer(python::dumps(&json!({ "error": error.message })))
        }
        (Compat::Sympathy, Err(error)) if error.cause == Cause::Reworded => {
            CallToolResult::success(text(error.message))
        }
        (Compat::Sympathy, Err(error)) => CallToolResult::success(text(format!("ERROR: {error}"))),
        // These are as its documentation gives them.
        (Compat::CommandServer, Err(error)) if error.cause == Cause::Reworded => {
            CallToolResult::error(text(error.message))
        }
        (Compat::Stoat, Err(error)) => stoat::failure(&error),
        (Compat::Omarchy | Compat::CommandServer, Err(error)) => {
            CallToolResult::error(text(format!("Error executing tool {tool}: {error}")))
        }
    }
}

/// A record as `audit://log` has it, if it has it at all.
pub fn audit_record(kind: Option<Compat>, record: &Value) -> Option<Value> {
    if kind == Some(Compat::CommandServer) {
        command_server::audit_record(record)
    } else {
        Some(record.clone())
    }
}
