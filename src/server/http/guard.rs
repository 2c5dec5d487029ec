//! What every request must get past: `Host`, `Origin`, the bearer token, and the owner of its
//! session.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use cordon_policy::config::compat::Compat;
use cordon_policy::config::{Host, Target};
use futures_util::FutureExt;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, HOST, ORIGIN, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use rmcp::model::ErrorData;
use tokio_util::sync::CancellationToken;

use super::connections::Connection;
use super::{Endpoint, answer, omarchy, stream};
use crate::api::{Code, Result};
use crate::broker::Route;
use crate::console::refusal;
use crate::mcp::outline::Outline;
use crate::mcp::{Exchange, envelope};
use crate::server::oauth;

const SESSION_ID: &str = "mcp-session-id";

pub async fn admit(
    State(endpoint): State<Arc<Endpoint>>,
    Extension(connection): Extension<Connection>,
    request: Request,
    next: Next,
) -> Response {
    let (mut head, body) = request.into_parts();
    let headers = &head.headers;
    let is_omarchy = endpoint.broker.settings().drop_in.kind == Some(Compat::Omarchy);
    let checked = if is_omarchy && omarchy::is_to_an_address(headers) {
        Ok(())
    } else {
        check_names(headers, &endpoint.identity().names)
    };
    if let Err(error) = checked {
        endpoint
            .logins
            .audit_failure("", &error.message, connection.peer)
            .await;
        return refusal(StatusCode::FORBIDDEN, &error);
    }
    let (caller, token) = match endpoint
        .logins
        .authenticate(bearer_token(headers), connection.peer)
        .await
    {
        Ok((caller, token)) => (Arc::new(caller), token),
        Err(error) if error.code == Code::AccessDenied && is_omarchy => {
            return omarchy::unauthorized(bearer_token(headers).is_some());
        }
        Err(error) if error.code == Code::AccessDenied => {
            let challenge = oauth::challenge(
                &endpoint.broker.settings().config.http,
                bearer_token(headers).is_some(),
            );
            return (
                [(WWW_AUTHENTICATE, challenge)],
                refusal(StatusCode::UNAUTHORIZED, &error),
            )
                .into_response();
        }
        Err(error) => {
            tracing::error!("{error}");
            return refusal(
                StatusCode::SERVICE_UNAVAILABLE,
                &Code::Unavailable.because("tokens can't be checked; see the server's log"),
            );
        }
    };
    if let Err(error) = endpoint.connections.take(&caller.owner, &connection) {
        return refusal(StatusCode::TOO_MANY_REQUESTS, &error);
    }

    let mut outline = Outline::default();
    let received = endpoint.bodies.receive(&caller.owner, body, &mut outline);
    let received = received.await.and_then(|body| {
        // Another client's session looks the same as one that never was.
        let mut sessions = headers.get_all(SESSION_ID).iter();
        if sessions.all(|id| endpoint.sessions.belongs_to(id, &caller.owner)) {
            return Ok(body);
        }
        let error = Code::NotFound.because("there is no such session");
        Err((StatusCode::NOT_FOUND, error.fix("initialize a new one")))
    });
    let mut body = match received {
        Ok(body) => body,
        Err((status, error)) => {
            let error = ErrorData::invalid_request(error.message, None);
            return answer::refuse(status, outline, &error);
        }
    };
    if head.method == Method::POST {
        body = match envelope::read(&body) {
            Ok(message) => message.to_string().into(),
            Err(error) => return answer::refuse(answer::status_of(&error), outline, &error),
        };
        head.headers.remove(CONTENT_LENGTH);
    }

    let route = Route {
        origin: endpoint.origin_for(&head.headers),
        token,
    };
    if is_omarchy {
        omarchy::conform(&mut head, &mut body);
    }
    let exchange = Exchange {
        caller,
        route,
        closed: CancellationToken::new(),
        begun: Arc::default(),
    };
    head.extensions.insert(exchange.clone());
    let response = next
        .run(Request::from_parts(head, body.into()))
        .then(|response| answer::with_id(response, outline));
    let mut response = stream::respond(response, &exchange).await;
    // Otherwise nginx holds a stream's events back.
    response
        .headers_mut()
        .insert("x-accel-buffering", HeaderValue::from_static("no"));
    if let Some(id) = response.headers().get(SESSION_ID) {
        endpoint.sessions.claim(id, &exchange.caller.owner).await;
    }
    response
}

/// Keeps a web page from reaching the server through its visitor's browser.
pub fn check_names(headers: &HeaderMap, names: &[Host]) -> Result<()> {
    let is_ours = |authority: &str| {
        Target::parse(authority, 443).is_ok_and(|target| names.contains(&target.host))
    };
    if !headers
        .get(HOST)
        .and_then(|host| host.to_str().ok())
        .is_some_and(is_ours)
    {
        let error = Code::AccessDenied.because("the Host header is not one of this server's names");
        return Err(
            error.fix("add the name with `cordon setup --name`, or to `names` under [http]")
        );
    }
    let is_our_origin = |origin: &HeaderValue| {
        origin
            .to_str()
            .ok()
            .and_then(|origin| origin.split_once("://"))
            .is_some_and(|(_, rest)| is_ours(rest))
    };
    if !headers.get_all(ORIGIN).iter().all(is_our_origin) {
        return Err(Code::AccessDenied.because("the Origin header names another site"));
    }
    Ok(())
}

pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
