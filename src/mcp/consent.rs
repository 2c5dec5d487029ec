//! Asks the person behind a client, through MCP elicitation.
//!
//! Before 2026-07-28 the server sends a request and waits. Since then the question is the call's
//! result, and the client repeats the call with the answer and a ticket.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rmcp::model::{
    CallToolRequestParams, ElicitRequest, ElicitRequestParams, ElicitResult, ElicitationAction,
    ElicitationSchema, InputRequest, InputRequiredResult, ProtocolVersion,
};
use rmcp::service::{RequestContext, ServiceError};
use rmcp::{Peer, RoleServer};
use sha2::{Digest, Sha256};

use crate::broker::{Answer, Caller};

const QUESTION_KEY: &str = "confirm";
const MAX_OPEN_QUESTIONS: usize = 256;

/// The questions that await a repeated call, for each owner.
#[derive(Default)]
pub struct Tickets(Mutex<HashMap<String, VecDeque<Ticket>>>);

struct Ticket {
    id: String,
    /// A hash of the call and the question, so that the answer fits no other.
    subject: [u8; 32],
    deadline: Instant,
}

/// One call's means of asking.
pub struct Consent {
    tickets: Arc<Tickets>,
    owner: String,
    peer: Peer<RoleServer>,
    can_ask: bool,
    by_repeating: bool,
    call: Sha256,
    /// The ticket and the answer that came with this call.
    reply: Option<(String, Option<ElicitResult>)>,
    question: Mutex<Option<InputRequiredResult>>,
}

impl Consent {
    pub fn new(
        tickets: &Arc<Tickets>,
        caller: &Caller,
        request: &CallToolRequestParams,
        context: &RequestContext<RoleServer>,
    ) -> Self {
        let elicitation = context
            .client_capabilities()
            .and_then(|capabilities| capabilities.elicitation);
        let answer = || {
            serde_json::from_value(request.input_responses.as_ref()?.get(QUESTION_KEY)?.clone())
                .ok()
        };
        let mut arguments = serde_json::Value::from(request.arguments.clone().unwrap_or_default());
        arguments.sort_all_objects();
        Self {
            tickets: Arc::clone(tickets),
            owner: caller.owner.clone(),
            peer: context.peer.clone(),
            can_ask: elicitation.is_some_and(|elicitation| elicitation.supports_form()),
            by_repeating: context
                .protocol_version()
                .is_some_and(|version| version >= ProtocolVersion::V_2026_07_28),
            call: Sha256::new_with_prefix(arguments.to_string()),
            reply: request
                .request_state
                .clone()
                .map(|ticket| (ticket, answer())),
            question: Mutex::new(None),
        }
    }

    pub fn ask(self: Arc<Self>, question: String, timeout: Duration) -> BoxFuture<'static, Answer> {
        async move {
            if !self.can_ask {
                return Answer::CannotAsk;
            }
            if self.by_repeating {
                return self.ask_by_repeating(question, timeout);
            }
            match self
                .peer
                .create_elicitation_with_timeout(form(question), Some(timeout))
                .await
            {
                Ok(result) => verdict(Some(&result)),
                Err(ServiceError::Timeout { .. }) => Answer::Silence,
                Err(_) => Answer::CannotAsk,
            }
        }
        .boxed()
    }

    fn ask_by_repeating(&self, question: String, timeout: Duration) -> Answer {
        let subject = self.call.clone().chain_update(&question).finalize().into();
        let mut tickets = self.tickets.0.lock();
        let open = tickets.entry(self.owner.clone()).or_default();

        if let Some((id, result)) = &self.reply {
            // Showing a ticket uses it up, whether or not it fits.
            let ticket = open
                .iter()
                .position(|ticket| ticket.id == *id)
                .and_then(|position| open.remove(position));
            return match ticket {
                Some(ticket) if ticket.subject != subject => Answer::Stale,
                Some(ticket) if ticket.deadline < Instant::now() => Answer::Silence,
                Some(_) => verdict(result.as_ref()),
                None => Answer::Stale,
            };
        }

        let (Ok(high), Ok(low)) = (getrandom::u64(), getrandom::u64()) else {
            return Answer::CannotAsk;
        };
        let id = format!("{high:016x}{low:016x}");
        if open.len() == MAX_OPEN_QUESTIONS {
            open.pop_front();
        }
        open.push_back(Ticket {
            id: id.clone(),
            subject,
            deadline: Instant::now() + timeout,
        });
        let requests = [(
            QUESTION_KEY.to_owned(),
            InputRequest::Elicitation(ElicitRequest::new(form(question))),
        )];
        *self.question.lock() = Some(InputRequiredResult::new(Some(requests.into()), Some(id)));
        Answer::Later
    }

    /// The question that is to be this call's result, if there is one.
    pub fn take_question(&self) -> Option<InputRequiredResult> {
        self.question.lock().take()
    }
}

/// A form with no fields: accepting it is the answer.
fn form(message: String) -> ElicitRequestParams {
    ElicitRequestParams::FormElicitationParams {
        meta: None,
        message,
        requested_schema: ElicitationSchema::new([].into()),
    }
}

fn verdict(result: Option<&ElicitResult>) -> Answer {
    match result {
        Some(result) if result.action == ElicitationAction::Accept => Answer::Yes,
        _ => Answer::No,
    }
}
