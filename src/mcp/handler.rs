//! Answers MCP requests, by passing each to the broker.

use std::sync::Arc;

use cordon_policy::config::AccessLevel;
use futures_util::FutureExt;
use rmcp::model::{
    CacheScope, CallToolRequestParams, CallToolResponse, CallToolResult, ClientCapabilities,
    ContentBlock, Implementation, ListResourcesResult, ListToolsResult, PaginatedRequestParams,
    ReadResourceRequestParams, ReadResourceResponse, ReadResourceResult, Resource,
    ResourceContents, ServerCapabilities, ServerConfig, SubscriptionFilter,
};
use rmcp::service::{NotificationContext, RequestContext, SubscriptionContext};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::consent::{Consent, Tickets};
use super::offer::{Changes, Reader, ToolList};
use super::{compat, progress};
use crate::api::text::abridged;
use crate::api::{Code, Redacted, Result};
use crate::broker::{Broker, Caller, Client, Route, ToolSpec};
use crate::fleet::{CAPABILITY, Principal};
use crate::jobs::History;
use crate::store::AuditQuery;

const INSTRUCTIONS: &str = "cordon runs commands and coding agents on a Linux machine, each call in a fresh sandbox. \
     Call status first: it names the roots, the only folders that you can work in. Files in the \
     workspace last from call to call. Processes, variables, $HOME and /tmp do not. For long \
     work, pass wait: 0, and then each result's cursor as since to job_wait. To see changes \
     before they touch a project, pass review: true, then use job_diff and job_apply.";
const AUDIT_URI: &str = "audit://log";
const AUDIT_RECORDS: u32 = 200;

#[derive(Clone)]
pub struct Server {
    pub broker: Arc<Broker>,
    offer: watch::Sender<Arc<ToolList>>,
    /// Its token fires when the session has gone.
    session: Arc<DropGuard>,
    tickets: Arc<Tickets>,
    /// Over HTTP there is none, and each request brings its own.
    stdio_caller: Option<Arc<Caller>>,
}

impl Server {
    pub fn new(broker: Arc<Broker>, offer: ToolList, stdio_caller: Option<Caller>) -> Self {
        Self {
            broker,
            offer: watch::Sender::new(Arc::new(offer)),
            session: CancellationToken::new().drop_guard().into(),
            tickets: Arc::default(),
            stdio_caller: stdio_caller.map(Arc::new),
        }
    }

    pub fn set_offer(&self, offer: ToolList) {
        self.offer.send_replace(Arc::new(offer));
    }

    pub fn for_session(&self) -> Self {
        Self {
            session: CancellationToken::new().drop_guard().into(),
            ..self.clone()
        }
    }

    fn reader(&self, context: &RequestContext<RoleServer>) -> Result<Reader, ErrorData> {
        Ok(Reader {
            caller: self.caller(context)?,
            is_over_http: self.stdio_caller.is_none(),
        })
    }

    fn caller(&self, context: &RequestContext<RoleServer>) -> Result<Arc<Caller>, ErrorData> {
        match (exchange(context), &self.stdio_caller) {
            (Some(exchange), _) => Ok(Arc::clone(&exchange.caller)),
            (None, Some(caller)) => Ok(
                match context.client_capabilities().as_ref().and_then(principal) {
                    Some(principal) => caller.acting_for(&principal).into(),
                    None => Arc::clone(caller),
                },
            ),
            (None, None) => Err(ErrorData::internal_error("the request has no caller", None)),
        }
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let info = ServerConfig::new(
            ServerCapabilities::builder()
                .enable_tools()
                .enable_tool_list_changed()
                .enable_resources()
                .build(),
        );
        let named = |name| Implementation::new(name, env!("CARGO_PKG_VERSION"));
        match self.broker.settings().drop_in.kind {
            Some(kind) => {
                let mut info = info.with_server_info(named(compat::server_name(kind)));
                info.instructions = compat::instructions(kind).map(String::from);
                info
            }
            None => info
                .with_server_info(named("cordon"))
                .with_instructions(INSTRUCTIONS),
        }
    }

    /// Before 2026-07-28, a session hears of changes without asking.
    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let over_http = exchange_in(&context.extensions).map(|exchange| &exchange.caller);
        let Some(caller) = over_http.or(self.stdio_caller.as_ref()) else {
            return;
        };
        let reader = Reader {
            caller: Arc::clone(caller),
            is_over_http: over_http.is_some(),
        };
        let mut changes = Changes::new(&self.offer, reader);
        let peer = context.peer;
        tokio::spawn(
            self.session
                .token()
                .clone()
                .run_until_cancelled_owned(async move {
                    while changes.next().await && peer.notify_tool_list_changed().await.is_ok() {}
                }),
        );
    }

    fn accepted_subscription_filter(
        &self,
        requested: &SubscriptionFilter,
    ) -> Option<SubscriptionFilter> {
        Some(requested.clone())
    }

    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let mut changes = Changes::new(&self.offer, self.reader(context.request_context())?);
        let tell = async {
            while changes.next().await {
                // This fails for a client that has not asked to hear of tools.
                let _ = context.sink().notify_tool_list_changed().await;
            }
        };
        tokio::select! {
            () = tell => {}
            () = context.cancelled() => {}
        }
        Ok(())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let offer = Arc::clone(&self.offer.borrow());
        let tools = offer.definitions(&self.reader(&context)?);
        let mut result = ListToolsResult::with_all_items(tools);
        result.cache_scope = Some(CacheScope::Private);
        Ok(result)
    }

    async fn call_tool(
        &self,
        mut request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let caller = self.caller(&context)?;
        let settings = self.broker.settings();
        let offer = Arc::clone(&self.offer.borrow());
        let Some(tool) = offer.get(&request.name) else {
            let unknown = ToolSpec::new(
                &abridged(&settings.redactor.text(&request.name), 100),
                AccessLevel::None,
                None,
            );
            let refusal = Code::NotFound
                .because(format_args!("there is no tool {:?}", unknown.name))
                .fix("see tools/list");
            let client = Client::unattended(caller);
            let arguments = request.arguments.unwrap_or_default();
            let outcome = self
                .broker
                .call(client, &unknown, arguments, |_, _| {
                    async { Err(refusal) }.boxed()
                })
                .await;
            let message = outcome.err().map(|error| error.message).unwrap_or_default();
            let kind = settings.drop_in.kind;
            return kind
                .and_then(|kind| compat::unknown_tool(kind, &unknown.name))
                .map(CallToolResponse::Complete)
                .ok_or_else(|| ErrorData::invalid_params(message, None));
        };

        let arguments = request.arguments.get_or_insert_default();
        tool.conform(arguments);
        let validated = compat::validate(settings.drop_in.kind, tool, arguments);

        let (progress, steps) = mpsc::channel(64);
        let mut client = Client {
            progress,
            route: exchange(&context).map(|exchange| exchange.route.clone()),
            ..Client::unattended(Arc::clone(&caller))
        };
        let asks = |name: &String| settings.config.tool(name).asks();
        let consent = (asks(&tool.spec.name) || tool.spec.stands_for.iter().any(asks))
            .then(|| Arc::new(Consent::new(&self.tickets, &caller, &request, &context)));
        if let Some(consent) = consent.clone() {
            client.ask =
                Box::new(move |question, timeout| Arc::clone(&consent).ask(question, timeout));
        }
        let cancel = client.cancel.clone();
        exchange(&context).inspect(|exchange| exchange.begun.notify_one());

        let arguments = request.arguments.unwrap_or_default();
        let call = self.broker.call(
            client,
            &tool.spec,
            arguments,
            |call, arguments| match validated {
                Ok(()) => tool.act(call, arguments),
                Err(refusal) => async { Err(refusal) }.boxed(),
            },
        );
        // The call itself is never dropped: it has a sandbox to end and a record to complete.
        let outcome = tokio::select! {
            biased;
            never = relay_cancellation(&context, cancel) => match never {},
            outcome = call => outcome,
            never = progress::report(&context, steps, &settings.redactor) => match never {},
        };
        Ok(match consent.and_then(|consent| consent.take_question()) {
            Some(question) => CallToolResponse::InputRequired(question),
            None => CallToolResponse::Complete(match settings.drop_in.kind {
                Some(kind) => compat::result(kind, tool.name(), outcome),
                None => tool_result(outcome),
            }),
        })
    }

    async fn list_resources(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListResourcesResult, ErrorData> {
        let log = Resource::new(AUDIT_URI, "audit log")
            .with_description("This client's latest calls, one JSON object a line");
        Ok(ListResourcesResult::with_all_items(vec![
            log.with_mime_type("application/x-ndjson"),
        ]))
    }

    async fn read_resource(
        &self,
        request: ReadResourceRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<ReadResourceResponse, ErrorData> {
        if request.uri != AUDIT_URI {
            return Err(ErrorData::resource_not_found(
                format!("the only resource is {AUDIT_URI}"),
                Some(json!({ "uri": request.uri })),
            ));
        }
        // Every client may read its own calls, whichever tools its token names.
        let mut caller = Caller::clone(&*self.caller(&context)?);
        caller.grant.tools.clear();
        let spec = ToolSpec::new(AUDIT_URI, AccessLevel::None, None);
        let records = self.broker.call(
            Client::unattended(caller.into()),
            &spec,
            [].into_iter().collect(),
            |call, _| {
                async {
                    let owner = call.client.caller.owner.clone();
                    let latest = move |history: &History| {
                        history
                            .store
                            .audit(AuditQuery::Latest { owner: &owner }, AUDIT_RECORDS)
                    };
                    let records = call.history()?.read(latest).await?;
                    Redacted::of(&call.settings.redactor, &records)
                }
                .boxed()
            },
        );
        let records = records
            .await
            .map_err(|error| ErrorData::internal_error(error.message, None))?;
        let kind = self.broker.settings().drop_in.kind;
        let lines: String = records
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|record| compat::audit_record(kind, record))
            .map(|record| format!("{record}\n"))
            .collect();
        let contents =
            ResourceContents::text(lines, AUDIT_URI).with_mime_type("application/x-ndjson");
        Ok(ReadResourceResponse::Complete(
            ReadResourceResult::new(vec![contents]).with_cache_scope(CacheScope::Private),
        ))
    }
}

fn exchange(context: &RequestContext<RoleServer>) -> Option<&Exchange> {
    exchange_in(&context.extensions)
}

fn exchange_in(extensions: &rmcp::model::Extensions) -> Option<&Exchange> {
    extensions.get::<http::request::Parts>()?.extensions.get()
}

/// rmcp reports an explicit cancel, but not a connection that drops under a session.
async fn relay_cancellation(
    context: &RequestContext<RoleServer>,
    cancel: CancellationToken,
) -> std::convert::Infallible {
    match exchange(context) {
        Some(exchange) => drop(
            exchange
                .closed
                .run_until_cancelled(context.ct.cancelled())
                .await,
        ),
        None => context.ct.cancelled().await,
    }
    cancel.cancel();
    std::future::pending().await
}

fn tool_result(outcome: Result<Value>) -> CallToolResult {
    let mut value = match outcome {
        Ok(value) => value,
        Err(error) => return CallToolResult::structured_error(json!({ "error": error })),
    };
    let image = value.as_object_mut().and_then(|fields| {
        let media_type = fields.get("media_type")?.as_str()?.to_owned();
        fields.shift_remove("encoding")?;
        Some(ContentBlock::image(
            fields.shift_remove("content")?.as_str()?,
            media_type,
        ))
    });
    let mut result = CallToolResult::structured(value);
    result.content.extend(image);
    result
}
/// What the handler learns of the HTTP request behind a message.
#[derive(Clone)]
pub struct Exchange {
    pub caller: Arc<Caller>,
    pub route: Route,
    /// Fires when the response is dropped: it is complete, or the client has gone.
    pub closed: CancellationToken,
    /// The handler's word that the request was valid, and a tool is at work.
    pub begun: Arc<Notify>,
}

/// What the client says of its own client, if it is another cordon.
pub(super) fn principal(capabilities: &ClientCapabilities) -> Option<Principal> {
    serde_json::from_value(
        capabilities
            .experimental
            .as_ref()?
            .get(CAPABILITY)?
            .clone()
            .into(),
    )
    .ok()
}
