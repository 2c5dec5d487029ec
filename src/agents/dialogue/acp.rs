//! The Agent Client Protocol. cordon offers the agent neither files nor terminals, so it does all
//! that itself, in its sandbox.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use agent_client_protocol_schema::ProtocolVersion;
use agent_client_protocol_schema::v1::{
    ContentBlock, InitializeRequest, InitializeResponse, LoadSessionRequest, McpServer,
    McpServerHttp, NewSessionRequest, NewSessionResponse, PermissionOptionKind, PromptRequest,
    PromptResponse, RequestPermissionOutcome, RequestPermissionRequest, RequestPermissionResponse,
    ResumeSessionRequest, SelectedPermissionOutcome, SessionId, SessionNotification, SessionUpdate,
    StopReason, ToolCall, ToolCallStatus, ToolKind,
};
use cordon_policy::config::Steering;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::retries::Retries;
use super::{Break, Dialogue, Heard, Peer, answered, result_of};
use crate::agents::slash_commands::SlashCommands;
use crate::agents::transcript::{Findings, subject_of};
use crate::api::StepKind;
use crate::api::text::name_of;

/// Grok begins a turn of its own for a message that has just missed one. By then it has said so.
const LATE_TURN_TIMEOUT: Duration = Duration::from_secs(1);
/// An agent lists its commands soon after it has opened a session, but need not do so at all.
const COMMAND_LIST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MESSAGE_BYTES: usize = 1 << 20;
const MAX_PENDING_CALLS: usize = 64;

struct Session {
    id: SessionId,
    commands: SlashCommands,
    /// The requests that await an answer: prompts, and Grok's interjections.
    prompts: BTreeSet<u64>,
    interjections: BTreeMap<u64, String>,
    /// What Grok has said of its own turns: the one that runs, and whether any wait.
    running_turn: Option<String>,
    has_queue: bool,
    /// The agent's message, which comes in pieces.
    message: String,
    /// Whether it has said anything since its last tool call.
    has_answered: bool,
    retries: Retries,
    /// Tool calls that have been announced, perhaps without their input.
    pending: Vec<ToolCall>,
    /// Whether tokens are told as they are used, and not only at the end of a turn.
    counts_as_it_goes: bool,
}

pub async fn talk(peer: &mut Peer<'_, '_>, mut task: Dialogue) -> Result<(), Break> {
    let mut session = Session::open(peer, &mut task).await?;
    let deadline = tokio::time::Instant::now() + COMMAND_LIST_TIMEOUT;
    while session.commands.needs_list(&task.prompt)
        && let Ok(heard) = tokio::time::timeout_at(deadline, peer.hear(false)).await
    {
        if let Heard::Agent(message) = heard? {
            session.take(peer, message)?;
        }
    }
    let is_builtin = session.commands.is_builtin(&task.prompt);
    session.prompt(peer, task.prompt);
    let mut has_interjected = false;
    loop {
        let is_working = !session.prompts.is_empty()
            || !session.interjections.is_empty()
            || (has_interjected && (session.running_turn.is_some() || session.has_queue));
        let heard = match (is_working, has_interjected) {
            (true, _) => peer.hear(task.steering.is_some()).await?,
            (false, true) => {
                match tokio::time::timeout(LATE_TURN_TIMEOUT, peer.hear(false)).await {
                    Ok(heard) => heard?,
                    Err(_) => break,
                }
            }
            (false, false) => break,
        };
        match heard {
            Heard::Caller(text) if task.steering == Some(Steering::Interject) => {
                let request = peer.request(
                    "_x.ai/interject",
                    json!({ "sessionId": session.id, "text": text }),
                );
                session.interjections.insert(request, text);
                has_interjected = true;
            }
            Heard::Caller(text) => session.prompt(peer, text),
            Heard::Agent(message) => session.take(peer, message)?,
        }
    }
    session.end_message(peer.findings());
    if (session.has_answered || is_builtin) && !session.retries.have_failed() {
        return Ok(());
    }
    Err(Break::Refused(format!(
        "{}\nit has ended without an answer; the model's reply may have been blocked, cut or \
         malformed",
        peer.findings().report.answer
    )))
}

impl Session {
    async fn open(peer: &mut Peer<'_, '_>, task: &mut Dialogue) -> Result<Self, Break> {
        let mut commands = std::mem::take(&mut task.commands);
        let mut note = |message: &Value| note_commands(&mut commands, message);
        let greeting = peer
            .call("initialize", InitializeRequest::new(ProtocolVersion::V1))
            .await?;
        let abilities = parse::<InitializeResponse>(&greeting)?.agent_capabilities;
        if task.resumes_latest {
            let listed = match abilities.session_capabilities.list {
                Some(_) => {
                    peer.call("session/list", json!({ "cwd": task.cwd }))
                        .await?
                }
                None => Value::Null,
            };
            let none = || {
                Break::Refused(
                    "it did not get as far as starting a conversation in that job".into(),
                )
            };
            task.session = Some(
                listed["sessions"][0]["sessionId"]
                    .as_str()
                    .ok_or_else(none)?
                    .into(),
            );
        }
        let servers = task
            .servers
            .iter()
            .filter(|_| abilities.mcp_capabilities.http);
        let servers = Vec::from_iter(
            servers.map(|(name, url)| McpServer::Http(McpServerHttp::new(name, url))),
        );
        let (id, opened) = match task.session.clone().map(SessionId::from) {
            None => {
                let opened = peer
                    .call_noting(
                        "session/new",
                        NewSessionRequest::new(&task.cwd).mcp_servers(servers),
                        &mut note,
                    )
                    .await?;
                (parse::<NewSessionResponse>(&opened)?.session_id, opened)
            }
            // Unlike a load, this does not repeat the whole conversation.
            Some(id) if abilities.session_capabilities.resume.is_some() => (
                id.clone(),
                peer.call_noting(
                    "session/resume",
                    ResumeSessionRequest::new(id, &task.cwd).mcp_servers(servers),
                    &mut note,
                )
                .await?,
            ),
            Some(id) if abilities.load_session => (
                id.clone(),
                peer.call_noting(
                    "session/load",
                    LoadSessionRequest::new(id, &task.cwd).mcp_servers(servers),
                    &mut note,
                )
                .await?,
            ),
            Some(_) => return Err(Break::Refused("it can't resume a conversation".into())),
        };
        peer.findings().set_session(Some(&id.0));

        if let Some(model) = &task.model {
            let mut options = opened["configOptions"].as_array().into_iter().flatten();
            let (method, params) = match options.find(|option| option["category"] == "model") {
                Some(option) => (
                    "session/set_config_option",
                    json!({ "sessionId": id, "configId": option["id"], "value": model }),
                ),
                None => (
                    "session/set_model",
                    json!({ "sessionId": id, "modelId": model }),
                ),
            };
            peer.call_noting(method, params, note).await?;
        }
        Ok(Self {
            id,
            commands,
            prompts: BTreeSet::new(),
            interjections: BTreeMap::new(),
            running_turn: None,
            has_queue: false,
            message: String::new(),
            has_answered: false,
            retries: Retries::default(),
            pending: Vec::new(),
            counts_as_it_goes: false,
        })
    }

    fn prompt(&mut self, peer: &mut Peer<'_, '_>, text: String) {
        let text = self.commands.escape(&text);
        let mut request = PromptRequest::new(self.id.clone(), vec![text.into()]);
        // Otherwise Grok cuts a long prompt short.
        request.meta = json!({ "verbatim": true }).as_object().cloned();
        self.prompts.insert(peer.request("session/prompt", request));
    }

    fn take(&mut self, peer: &mut Peer<'_, '_>, message: Value) -> Result<(), Break> {
        match answered(&message) {
            Some(id) if self.prompts.contains(&id) => {
                // Its turn had all earlier prompts before it. OpenCode can leave one of those
                // unanswered.
                self.prompts.retain(|other| *other > id);
                return self.end_turn(peer.findings(), &result_of(message)?);
            }
            Some(id) if let Some(text) = self.interjections.remove(&id) => {
                // The caller has been told that it is delivered, so it gets a turn of its own.
                if result_of(message).is_err() {
                    self.prompt(peer, text);
                }
                return Ok(());
            }
            _ => {}
        }
        let params = &message["params"];
        match message["method"].as_str().unwrap_or_default() {
            "session/request_permission" => {
                peer.send(&json!({ "jsonrpc": "2.0", "id": message["id"], "result": permit(&parse(params)?) }));
            }
            _ if message.get("id").is_some() => peer.decline(&message),
            // Its helpers have sessions of their own.
            _ if params["sessionId"] != *self.id.0 => {}
            "session/update" => {
                note_commands(&mut self.commands, &message);
                self.note_retry(&params["update"]["_meta"]);
                // A later version of the protocol may have more kinds.
                if let Ok(SessionNotification { update, .. }) = parse(params) {
                    self.update(peer.findings(), update);
                }
            }
            "_x.ai/queue/changed" => {
                self.running_turn = params["runningPromptId"].as_str().map(String::from);
                self.has_queue = !params["entries"][0].is_null();
            }
            // After a turn that it began by itself, it does not say that its queue is empty.
            "_x.ai/session_notification"
                if params["update"]["sessionUpdate"] == "turn_completed" =>
            {
                self.running_turn
                    .take_if(|turn| params["update"]["prompt_id"] == **turn);
            }
            "_x.ai/session_notification"
                if params["update"]["sessionUpdate"] == "response_completed" =>
            {
                let usage = &params["update"]["usage"];
                self.counts_as_it_goes = true;
                self.end_message(peer.findings());
                peer.findings().add_tokens(
                    usage["input_tokens"].as_u64(),
                    usage["output_tokens"].as_u64(),
                );
            }
            _ => {}
        }
        Ok(())
    }

    /// Gemini CLI announces a retry, and then marks the first text of the new attempt.
    fn note_retry(&mut self, marks: &Value) {
        if marks["reset"] == true {
            self.message.clear();
        } else if marks["retry"] == true {
            self.message.clear();
            self.retries.note_retry();
        }
    }

    fn update(&mut self, findings: &mut Findings, update: SessionUpdate) {
        match update {
            SessionUpdate::AgentMessageChunk(chunk) => {
                if let ContentBlock::Text(piece) = chunk.content {
                    self.message += &piece.text;
                }
                if self.message.len() > MAX_MESSAGE_BYTES {
                    self.end_message(findings);
                }
            }
            SessionUpdate::ToolCall(call) => {
                self.end_message(findings);
                self.has_answered = false;
                self.retries = Retries::default();
                self.pending.push(call);
            }
            SessionUpdate::ToolCallUpdate(change) => {
                let mut calls = self.pending.iter_mut();
                if let Some(call) = calls.find(|call| call.tool_call_id == change.tool_call_id) {
                    call.update(change.fields);
                }
            }
            SessionUpdate::UsageUpdate(usage) => {
                self.retries.note_usage();
                let cost = usage
                    .cost
                    .filter(|cost| cost.currency == "USD" && cost.amount > 0.0);
                findings.report.cost_usd =
                    cost.map(|cost| cost.amount).or(findings.report.cost_usd);
            }
            _ => {}
        }
        let is_full = self.pending.len() > MAX_PENDING_CALLS;
        for call in self
            .pending
            .extract_if(.., |call| is_full || call.status != ToolCallStatus::Pending)
        {
            let place = || Some(call.locations.first()?.path.to_string_lossy().into_owned());
            let subject = call
                .raw_input
                .as_ref()
                .and_then(subject_of)
                .map(String::from)
                .or_else(place);
            let kind = match call.kind {
                ToolKind::Execute => StepKind::Command,
                ToolKind::Edit | ToolKind::Delete | ToolKind::Move => StepKind::Edit,
                ToolKind::Read | ToolKind::Search => StepKind::Read,
                _ => StepKind::Tool,
            };
            findings.step(
                kind,
                subject
                    .filter(|_| kind != StepKind::Tool)
                    .unwrap_or(call.title),
            );
        }
    }

    fn end_message(&mut self, findings: &mut Findings) {
        self.has_answered |= !self.message.trim().is_empty();
        findings.say(std::mem::take(&mut self.message));
    }

    fn end_turn(&mut self, findings: &mut Findings, answer: &Value) -> Result<(), Break> {
        let PromptResponse {
            stop_reason, usage, ..
        } = parse(answer)?;
        self.end_message(findings);
        // Prompts that have shared a turn report the same tokens.
        if let Some(usage) = usage.filter(|_| !self.counts_as_it_goes && self.prompts.is_empty()) {
            findings.add_tokens(Some(usage.input_tokens), Some(usage.output_tokens));
        }
        match stop_reason {
            StopReason::EndTurn => Ok(()),
            other => Err(Break::Refused(format!(
                "{}\nit has stopped early: {}",
                findings.report.answer,
                name_of(other)
            ))),
        }
    }
}

fn note_commands(commands: &mut SlashCommands, message: &Value) {
    if let Some(listed) = message["params"]["update"]["availableCommands"].as_array() {
        let names = listed.iter().filter_map(|command| command["name"].as_str());
        commands.listed = Some(names.map(String::from).collect());
    }
}

/// The sandbox takes the place of the agent's own questions.
fn permit(request: &RequestPermissionRequest) -> RequestPermissionResponse {
    let find = |kind| request.options.iter().find(|option| option.kind == kind);
    let option = find(PermissionOptionKind::AllowOnce).or(find(PermissionOptionKind::AllowAlways));
    RequestPermissionResponse::new(
        option.map_or(RequestPermissionOutcome::Cancelled, |option| {
            RequestPermissionOutcome::Selected(SelectedPermissionOutcome::new(
                option.option_id.clone(),
            ))
        }),
    )
}

fn parse<T: DeserializeOwned>(message: &Value) -> Result<T, Break> {
    Deserialize::deserialize(message).map_err(|error| {
        Break::Refused(format!(
            "it does not keep to the Agent Client Protocol: {error}"
        ))
    })
}
