//! The URLs of `file_transfer`. The secret in one stands in for the bearer token.

use std::sync::Arc;

use axum::Extension;
use axum::body::{Body, HttpBody};
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use cordon_policy::config::AccessLevel;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use http::header::{self, CONTENT_TYPE};
use http::{Method, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde_json::{Map, Value, json};
use tokio::sync::{mpsc, oneshot};

use super::Endpoint;
use super::connections::Connection;
use super::guard::check_names;
use crate::api::name::shown;
use crate::api::{Code, Error, Redacted, Result};
use crate::broker::{Answer, Call, Caller, Client, Direction, Ticket, ToolSpec};
use crate::console::refusal;
use crate::tools::transfer::{self, Download, MAX_BYTES};

pub async fn answer(
    State(endpoint): State<Arc<Endpoint>>,
    Extension(connection): Extension<Connection>,
    Path(secret): Path<String>,
    request: Request,
) -> Response {
    let headers = request.headers();
    // `curl -F` would have its envelope stored.
    let is_form = headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"multipart/"));
    let direction = match *request.method() {
        Method::GET => Some(Direction::Download),
        Method::PUT | Method::POST if !is_form => Some(Direction::Upload),
        _ => None,
    };
    let admit = async {
        check_names(headers, &endpoint.identity().names)?;
        let unknown = || {
            Code::NotFound
                .because("this transfer URL has been used, has expired, or never was one")
                .fix("call file_transfer again")
        };
        let ticket = endpoint
            .broker
            .transfers
            .redeem(&secret, direction)
            .ok_or_else(unknown)?;
        let caller = endpoint
            .logins
            .holder_of(ticket.token)
            .await?
            .ok_or_else(unknown)?;
        Result::<_>::Ok((ticket, caller))
    };
    let (ticket, caller) = match admit.await {
        Ok(admitted) => admitted,
        Err(error) => {
            endpoint
                .logins
                .audit_failure("", error.summary(), connection.peer)
                .await;
            return failure(&error);
        }
    };
    if direction != Some(ticket.direction) {
        let error = Code::InvalidArgument.because(match ticket.direction {
            Direction::Download => "this URL is for GET",
            Direction::Upload => "this URL is for PUT, with the file itself as the body",
        });
        return refusal(StatusCode::METHOD_NOT_ALLOWED, &error);
    }
    if let Err(error) = endpoint.connections.take(&caller.owner, &connection) {
        return failure(&error);
    }
    let outcome = match ticket.direction {
        Direction::Download => download(endpoint, caller, ticket).await,
        Direction::Upload => upload(endpoint, caller, ticket, request.into_body()).await,
    };
    outcome.unwrap_or_else(|error| failure(&error))
}

async fn download(endpoint: Arc<Endpoint>, caller: Caller, ticket: Ticket) -> Result<Response> {
    let name = ticket
        .path
        .file_name()
        .unwrap_or_default()
        .as_encoded_bytes();
    let disposition = format!(
        "attachment; filename*=UTF-8''{}",
        percent_encode(name, NON_ALPHANUMERIC)
    );
    let (tell_size, size) = oneshot::channel();
    let (sender, mut pieces) = mpsc::channel(2);
    let outcome = as_call(endpoint, caller, ticket, |call, ticket| {
        async move {
            let download = Download::begin(call, &ticket).await?;
            let _ = tell_size.send(download.size);
            Redacted::reshaped(&download.send(call, Some(sender)).await?)
        }
        .boxed()
    });
    let Ok(size) = size.await else {
        return outcome
            .await
            .map(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response());
    };
    let headers = [
        (header::CONTENT_LENGTH, &*size.to_string()),
        (header::CACHE_CONTROL, "no-store"),
        // A run may have written it, so no browser must take it for a page of this server's.
        (CONTENT_TYPE, "application/octet-stream"),
        (header::CONTENT_DISPOSITION, &disposition),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (
            header::CONTENT_SECURITY_POLICY,
            "sandbox; default-src 'none'",
        ),
    ];
    // After a failure it ends short of its length, which the client notices.
    let body = stream::poll_fn(move |context| pieces.poll_recv(context)).map(Ok::<_, Error>);
    Ok((headers, Body::from_stream(body)).into_response())
}

async fn upload(
    endpoint: Arc<Endpoint>,
    caller: Caller,
    ticket: Ticket,
    body: Body,
) -> Result<Response> {
    let written = as_call(endpoint, caller, ticket, |call, ticket| {
        async move {
            if body.size_hint().lower() > MAX_BYTES {
                return Err(transfer::too_large());
            }
            let broke_off = |error| {
                Code::InvalidArgument.because(format_args!("the upload broke off: {error}"))
            };
            let written =
                transfer::upload(call, &ticket, body.into_data_stream().map_err(broke_off)).await?;
            Redacted::of(&call.settings.redactor, &written)
        }
        .boxed()
    });
    Ok((
        [(CONTENT_TYPE, "application/json")],
        written.await?.to_string(),
    )
        .into_response())
}

/// A transfer takes the path of every call. It has a task of its own, so that it cleans up and
/// completes its record even if the connection drops.
fn as_call<F>(
    endpoint: Arc<Endpoint>,
    caller: Caller,
    ticket: Ticket,
    act: F,
) -> impl Future<Output = Result<Value>>
where
    F: for<'a> FnOnce(&'a mut Call, Ticket) -> BoxFuture<'a, Result<Redacted>> + Send + 'static,
{
    let client = Client {
        // The person was asked before the URL was given out.
        ask: Box::new(|_, _| std::future::ready(Answer::Yes).boxed()),
        ..Client::unattended(caller.into())
    };
    let spec = ToolSpec::new(transfer::NAME, AccessLevel::Observe, Some("files"));
    let arguments = Map::from_iter([
        ("path".into(), json!(shown(&ticket.path))),
        ("direction".into(), json!(ticket.direction)),
        ("url".into(), json!("used")),
    ]);
    let task = tokio::spawn(async move {
        endpoint
            .broker
            .call(client, &spec, arguments, |call, _| act(call, ticket))
            .await
    });
    task.map(|joined| joined.unwrap_or_else(|error| Err(Code::Internal.because(error))))
}

fn failure(error: &Error) -> Response {
    let status = match error.code {
        Code::AccessDenied | Code::NotAllowed | Code::Declined => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Code::RateLimited | Code::Busy => StatusCode::TOO_MANY_REQUESTS,
        Code::Conflict => StatusCode::CONFLICT,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    };
    refusal(status, error)
}
