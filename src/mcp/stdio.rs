//! MCP over standard input and output.
//!
//! rmcp's own transport passes over a malformed line in silence, and takes seconds to report the
//! end of input.

use std::io;
use std::sync::Arc;

use rmcp::model::{
    ClientJsonRpcMessage, ClientRequest, ErrorData, JsonRpcMessage, JsonRpcRequest,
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

use super::handler::principal;
use super::outline::{MAX_MESSAGE_BYTES, Outline};
use super::output::Output;
use super::{Server, envelope};
use crate::blocking::sleep_for;

/// The rest of an oversized line is read in pieces of this size.
const PIECE_BYTES: u64 = 1 << 20;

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
    pipes: Pipes,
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
            Line::Refusal(refusal) => pipes.output.write(refusal, None).await?,
        }
    }
    Ok(())
}

pub(super) enum Line<T> {
    Message(T),
    /// The answer to a line that is no message.
    Refusal(Vec<u8>),
}

/// `None` at the end of input.
pub(super) async fn next_line<T: DeserializeOwned>(
    input: &mut BufReader<StdioReader>,
) -> io::Result<Option<Line<T>>> {
    loop {
        let mut line = Vec::new();
        let mut outline = Outline::default();
        let mut room = MAX_MESSAGE_BYTES as u64 + 1;
        loop {
            line.clear();
            let bytes = input.take(room).read_until(b'\n', &mut line).await?;
            outline.push(line.strip_suffix(b"\n").unwrap_or(&line));
            if line.ends_with(b"\n") || (bytes as u64) < room {
                break;
            }
            room = PIECE_BYTES;
        }
        let message = match outline.check_limits() {
            Err(error) => Err(ErrorData::invalid_request(error.message, None)),
            Ok(()) if line.is_empty() => return Ok(None),
            Ok(()) if line.trim_ascii().is_empty() => continue,
            Ok(()) => envelope::read(&line),
        };
        drop(line);
        let not_mcp = |_| ErrorData::invalid_request("this is not a JSON-RPC message of MCP", None);
        return Ok(Some(
            match message.and_then(|message| serde_json::from_value(message).map_err(not_mcp)) {
                Ok(message) => Line::Message(message),
                Err(error) => Line::Refusal(outline.refuse(&error)),
            },
        ));
    }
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
