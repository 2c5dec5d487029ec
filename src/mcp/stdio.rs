//! MCP over standard input and output.
//!
//! rmcp's own transport passes over a malformed line in silence, and takes seconds to report the
//! end of input.

use std::io;
use std::sync::Arc;

use rmcp::model::{
    ClientJsonRpcMessage, ClientRequest, ErrorData, JsonRpcMessage, JsonRpcRequest, RequestId,
    ServerJsonRpcMessage,
};
use rmcp::service::ServerInitializeError;
use rmcp::transport::Transport;
use rmcp::transport::io::{StdioReader, stdio_pipes};
use rmcp::{RoleServer, ServiceExt};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::sync::{Mutex, mpsc};
use tokio_util::sync::CancellationToken;

use super::bounds::MAX_MESSAGE_BYTES;
use super::handler::principal;
use super::output::Output;
use super::{Server, bounds};
use crate::blocking::sleep_for;

/// How much of each end of an oversized message is searched for its id.
const ID_SEARCH_BYTES: usize = 128;

#[derive(Clone)]
struct Pipes {
    incoming: Arc<Mutex<mpsc::Receiver<ClientJsonRpcMessage>>>,
    output: Arc<Output>,
}

/// Cancels `closed` as soon as input ends, and returns when the last answer is written.
pub async fn serve(server: Server, closed: CancellationToken) {
    let (input, output) = stdio_pipes();
    let (sender, incoming) = mpsc::channel(16);
    let pipes = Pipes {
        incoming: Arc::new(incoming.into()),
        output: Arc::new(Output::new(output)),
    };
    let broken = pipes.output.broken.clone();
    let reader = read_messages(input, sender, pipes.clone());
    tokio::spawn(async move {
        let _ = closed
            .run_until_cancelled(broken.run_until_cancelled(reader))
            .await;
        closed.cancel();
    });
    loop {
        match server.clone().serve(pipes.clone()).await {
            Ok(session) => return drop(session.waiting().await),
            Err(ServerInitializeError::ConnectionClosed(_)) => return,
            // The client may yet begin properly.
            Err(error) => {
                tracing::warn!("the client's first message did not start a session: {error}")
            }
        }
    }
}

async fn read_messages(
    input: StdioReader,
    messages: mpsc::Sender<ClientJsonRpcMessage>,
    mut pipes: Pipes,
) -> io::Result<()> {
    let mut input = BufReader::with_capacity(64 << 10, input);
    let mut timeout = None;
    while let Some(line) =
        tokio::select! { line = next_line(&mut input) => line?, () = sleep_for(timeout) => None }
    {
        match line {
            Line::Message(message) => {
                if let JsonRpcMessage::Request(JsonRpcRequest {
                    request: ClientRequest::InitializeRequest(greeting),
                    ..
                }) = &message
                {
                    timeout = principal(&greeting.params.capabilities)
                        .map(|principal| principal.link_timeout.0);
                }
                if let JsonRpcMessage::Request(request) = &message {
                    tokio::select! {
                        () = pipes.output.admit(json!(request.id)) => {}
                        () = sleep_for(timeout) => break,
                    }
                }
                messages.send(message).await.map_err(io::Error::other)?;
            }
            Line::Refusal(refusal) => pipes.send(*refusal).await?,
        }
    }
    Ok(())
}

pub(super) enum Line<T> {
    Message(T),
    /// The answer to a line that is no message.
    Refusal(Box<ServerJsonRpcMessage>),
}

/// `None` at the end of input.
pub(super) async fn next_line<T: DeserializeOwned>(
    input: &mut BufReader<StdioReader>,
) -> io::Result<Option<Line<T>>> {
    loop {
        let mut line = Vec::new();
        if input
            .take(MAX_MESSAGE_BYTES as u64 + 1)
            .read_until(b'\n', &mut line)
            .await?
            == 0
        {
            return Ok(None);
        }
        let text = line
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&line)
            .trim_ascii();
        let (error, id) =
            if let Err(error) = bounds::check(line.strip_suffix(b"\n").unwrap_or(&line)) {
                (
                    ErrorData::invalid_request(error.message, None),
                    skip_rest(input, line).await?,
                )
            } else if text.is_empty() {
                continue;
            } else {
                match serde_json::from_slice(text) {
                    Ok(message) => return Ok(Some(Line::Message(message))),
                    Err(error) if error.is_data() => (
                        ErrorData::invalid_request("this is not a JSON-RPC message of MCP", None),
                        id_of(text),
                    ),
                    Err(error) => (
                        ErrorData::parse_error(format!("this line is not JSON: {error}"), None),
                        None,
                    ),
                }
            };
        return Ok(Some(Line::Refusal(
            ServerJsonRpcMessage::error(error, id).into(),
        )));
    }
}

fn id_of(message: &[u8]) -> Option<RequestId> {
    serde_json::from_value(
        serde_json::from_slice::<serde_json::Value>(message)
            .ok()?
            .get("id")?
            .clone(),
    )
    .ok()
}

/// Discards the rest of an oversized line. Returns its id if that stands before or after its
/// parameters.
async fn skip_rest(
    input: &mut BufReader<StdioReader>,
    mut line: Vec<u8>,
) -> io::Result<Option<RequestId>> {
    let start = String::from_utf8_lossy(&line[..ID_SEARCH_BYTES]).into_owned();
    loop {
        line.drain(..line.len().saturating_sub(ID_SEARCH_BYTES));
        if line.ends_with(b"\n") || input.take(1 << 20).read_until(b'\n', &mut line).await? == 0 {
            break;
        }
    }
    let end = String::from_utf8_lossy(&line);
    let before = start
        .split_once("\"params\"")
        .and_then(|(before, _)| id_of(format!("{before}\"params\":0}}").as_bytes()));
    Ok(before.or_else(|| id_of(format!("{{{}", &end[end.rfind("\"id\"")?..]).as_bytes())))
}

impl Transport<RoleServer> for Pipes {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let output = Arc::clone(&self.output);
        async move {
            let answers = match &message {
                JsonRpcMessage::Response(response) => Some(json!(response.id)),
                JsonRpcMessage::Error(error) => Some(json!(error.id)),
                _ => None,
            };
            let line = serde_json::to_vec(&message)?;
            drop(message);
            output.write(line, answers).await
        }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        self.incoming.lock().await.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}
