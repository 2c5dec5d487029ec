//! OAuth 2.1 for clients that can't be given a token, as the MCP authorization specification has
//! it.
//!
//! A stranger can register and start a flow, and neither stores or fetches anything. A client's id
//! holds its registration, and a pending grant is only the address in the operator's browser.

mod authorize;
mod clients;
mod token;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use cordon_policy::config::file::Http;
use http::StatusCode;
use serde_json::{Value, json};

use crate::broker::Broker;

const RESOURCE_METADATA: &str = "/.well-known/oauth-protected-resource";
const MAX_REQUEST_BYTES: usize = 16 << 10;

/// Open to anyone.
pub fn routes(broker: Arc<Broker>) -> Router {
    Router::new()
        .route(RESOURCE_METADATA, get(resource_metadata))
        .route(&format!("{RESOURCE_METADATA}/mcp"), get(resource_metadata))
        .route(
            "/.well-known/oauth-authorization-server",
            get(server_metadata),
        )
        .route("/oauth/register", post(clients::register))
        .route("/oauth/authorize", get(authorize::page))
        .route("/oauth/token", post(token::exchange))
        .route_layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
        .route_layer(from_fn_with_state(Arc::clone(&broker), require_oauth))
        .with_state(broker)
}

/// For the signed-in console.
pub fn approval_routes(broker: Arc<Broker>) -> Router {
    Router::new()
        .route("/grant", get(authorize::describe).post(authorize::decide))
        .with_state(broker)
}

/// The value of `WWW-Authenticate`. Without OAuth it names no metadata, so that no client starts a
/// flow.
pub fn challenge(http: &Http, had_token: bool) -> String {
    let error = if had_token {
        r#", error="invalid_token""#
    } else {
        ""
    };
    match http.issuer() {
        Some(issuer) => {
            format!(r#"Bearer resource_metadata="{issuer}{RESOURCE_METADATA}/mcp"{error}"#)
        }
        None => "Bearer".into(),
    }
}

async fn require_oauth(
    State(broker): State<Arc<Broker>>,
    request: Request,
    next: Next,
) -> Response {
    if broker.settings().config.http.issuer().is_none() {
        return StatusCode::NOT_FOUND.into_response();
    }
    next.run(request).await
}

async fn resource_metadata(State(broker): State<Arc<Broker>>) -> Json<Value> {
    let http = &broker.settings().config.http;
    Json(json!({
        "resource": http.resource(),
        "resource_name": "cordon",
        "authorization_servers": [http.issuer()],
        "bearer_methods_supported": ["header"],
    }))
}

async fn server_metadata(State(broker): State<Arc<Broker>>) -> Json<Value> {
    let issuer = broker
        .settings()
        .config
        .http
        .issuer()
        .map(ToString::to_string)
        .unwrap_or_default();
    Json(json!({
        "issuer": issuer,
        "authorization_endpoint": format!("{issuer}/oauth/authorize"),
        "token_endpoint": format!("{issuer}/oauth/token"),
        "registration_endpoint": format!("{issuer}/oauth/register"),
        "response_types_supported": ["code"],
        "grant_types_supported": ["authorization_code", "refresh_token"],
        "code_challenge_methods_supported": ["S256"],
        "token_endpoint_auth_methods_supported": ["none"],
        "client_id_metadata_document_supported": broker.settings().config.http.oauth_documents.unwrap_or(true),
        "authorization_response_iss_parameter_supported": true,
    }))
}
