//! The tools that clients see under one set of settings: cordon's own, or a drop-in's.

use std::sync::Arc;

use rmcp::model::ToolAnnotations;
use serde_json::json;

use super::compat;
use crate::broker::Caller;
use crate::config::Settings;
use crate::tools::{Effect, Entry, Toolbox};
use crate::wire::Result;

pub struct ToolList(Vec<Entry>);

impl ToolList {
    /// Also checks the parts of the config that concern tools.
    pub fn new(settings: &Arc<Settings>) -> Result<Self> {
        let toolbox = Toolbox::new(settings)?;
        Ok(Self(match settings.drop_in.kind {
            Some(kind) => compat::tools(kind, &toolbox, settings)?,
            None => toolbox.into_entries(),
        }))
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.0.iter().find(|tool| tool.name() == name)
    }

    /// For `tools/list`.
    pub fn definitions(&self, caller: &Caller, settings: &Settings) -> Vec<rmcp::model::Tool> {
        let usable = self
            .0
            .iter()
            .filter(|tool| tool.is_listed && caller.may_use(&tool.spec, settings).is_ok());
        usable.map(|tool| define(tool, settings)).collect()
    }
}

fn define(entry: &Entry, settings: &Settings) -> rmcp::model::Tool {
    let mut description = (entry.describe)();
    if entry.travels && settings.machines.has_others() {
        let text = "One of host_list. Default: local. A job's id is good only with its host.";
        description.input["properties"]["host"] = json!({ "type": "string", "description": text });
    }
    let reads = entry.effect == Effect::Reads;
    let annotations = ToolAnnotations::new()
        .read_only(reads)
        .destructive(!reads)
        .idempotent(reads)
        .open_world(entry.effect == Effect::Runs);
    let text = format!("{}{}", entry.preface, description.text);
    let mut tool = rmcp::model::Tool::new(entry.name().to_owned(), text, description.input);
    tool.output_schema = description.output.map(Arc::new);
    tool.with_annotations(annotations)
}
