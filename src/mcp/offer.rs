//! The tools that clients see under one set of settings: cordon's own, or a drop-in's.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use cordon_policy::config::Settings;
use rmcp::model::ToolAnnotations;
use serde_json::json;
use tokio::sync::watch;

use super::compat;
use crate::agents::is_offered;
use crate::api::Result;
use crate::broker::Caller;
use crate::tools::{Effect, Entry, Toolbox, transfer};

pub struct ToolList {
    entries: Vec<Entry>,
    settings: Arc<Settings>,
    /// The tools of the optional agents that are not installed. They are looked for when a client
    /// first asks.
    absent: OnceLock<BTreeSet<String>>,
}

/// Someone who is shown the list.
pub struct Reader {
    pub caller: Arc<Caller>,
    pub is_over_http: bool,
}

impl ToolList {
    /// Also checks the parts of the config that concern tools.
    pub fn new(settings: &Arc<Settings>) -> Result<Self> {
        let toolbox = Toolbox::new(settings)?;
        Ok(Self {
            entries: match settings.drop_in.kind {
                Some(kind) => compat::tools(kind, &toolbox, settings)?,
                None => toolbox.into_entries(),
            },
            settings: Arc::clone(settings),
            absent: OnceLock::new(),
        })
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|tool| tool.name() == name)
    }

    /// For `tools/list`.
    pub fn definitions(&self, reader: &Reader) -> Vec<rmcp::model::Tool> {
        let find_absent = || {
            let agents = self
                .settings
                .agents()
                .filter(|profile| !is_offered(&self.settings, profile));
            agents.map(|profile| profile.tool_name()).collect()
        };
        let absent = tokio::task::block_in_place(|| self.absent.get_or_init(find_absent));
        let is_usable = |tool: &&Entry| {
            let works_here =
                tool.is_listed && (reader.is_over_http || tool.name() != transfer::NAME);
            works_here
                && !absent.contains(tool.name())
                && reader.caller.may_use(&tool.spec, &self.settings).is_ok()
        };
        let usable = self.entries.iter().filter(is_usable);
        usable.map(|tool| define(tool, &self.settings)).collect()
    }
}

/// Follows the reloads for one reader.
pub struct Changes {
    lists: watch::Receiver<Arc<ToolList>>,
    known: Arc<ToolList>,
    reader: Reader,
}

impl Changes {
    pub fn new(lists: &watch::Sender<Arc<ToolList>>, reader: Reader) -> Self {
        let mut lists = lists.subscribe();
        let known = Arc::clone(&lists.borrow_and_update());
        Self {
            lists,
            known,
            reader,
        }
    }

    /// Returns true when the reader's tools have changed, and false if they never will.
    pub async fn next(&mut self) -> bool {
        let revoked = &self.reader.caller.revoked;
        while let Some(Ok(())) = revoked.run_until_cancelled(self.lists.changed()).await {
            let before =
                std::mem::replace(&mut self.known, Arc::clone(&self.lists.borrow_and_update()));
            if before.definitions(&self.reader) != self.known.definitions(&self.reader) {
                return true;
            }
        }
        false
    }
}

fn define(entry: &Entry, settings: &Settings) -> rmcp::model::Tool {
    let mut description = (entry.describe)();
    if entry.travels && settings.machines.has_others() {
        // host_list describes it, once for all tools.
        description.input["properties"]["host"] = json!({ "type": "string" });
    }
    let reads = entry.effect == Effect::Reads;
    let annotations = ToolAnnotations::new()
        .read_only(reads)
        .destructive(!reads)
        .idempotent(reads)
        .open_world(entry.effect == Effect::Runs);
    let text = format!("{}{}", entry.preface, description.text);
    let mut tool = rmcp::model::Tool::new(entry.name().to_owned(), text, description.input);
    let of_drop_in = || compat::output_schema(settings.drop_in.kind?);
    tool.output_schema = description.output.or_else(of_drop_in).map(Arc::new);
    tool.with_annotations(annotations)
}
