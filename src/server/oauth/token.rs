//! The token endpoint, where a client trades a code or a refresh token.

use std::fmt::Display;
use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use cordon_policy::config::file::Http;
use http::StatusCode;
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::api::{Code, Result};
use crate::blocking::unblock;
use crate::broker::{Broker, Caller};
use crate::operator::record_as;
use crate::store::{ACCESS_LIFETIME, Approval, Redemption, SecretKind};

#[derive(Deserialize)]
struct Request {
    grant_type: String,
    client_id: Option<String>,
    code: Option<String>,
    code_verifier: Option<String>,
    redirect_uri: Option<String>,
    refresh_token: Option<String>,
}

pub async fn exchange(State(broker): State<Arc<Broker>>, body: Bytes) -> Response {
    let request = match serde_urlencoded::from_bytes(&body) {
        Ok(request) => request,
        Err(error) => return error_reply("invalid_request", error),
    };
    if !is_for_us(&body, &broker.settings().config.http) {
        return error_reply("invalid_target", "the resource is another server");
    }
    unblock(move || redeem(&broker, &request))
        .await
        .unwrap_or_else(|error| {
            tracing::error!("{error}");
            (
                StatusCode::SERVICE_UNAVAILABLE,
                Json(json!({ "error": "temporarily_unavailable" })),
            )
                .into_response()
        })
}

fn redeem(broker: &Broker, request: &Request) -> Result<Response> {
    let http = &broker.settings().config.http;
    let (kind, secret) = match &*request.grant_type {
        "authorization_code" => (SecretKind::Code, &request.code),
        "refresh_token" => (SecretKind::Refresh, &request.refresh_token),
        _ => {
            return Ok(error_reply(
                "unsupported_grant_type",
                "use authorization_code or refresh_token",
            ));
        }
    };
    let (Some(secret), Some(client_id)) = (secret, &request.client_id) else {
        return Ok(error_reply(
            "invalid_request",
            "it needs client_id, and code or refresh_token",
        ));
    };
    let fits = |approval: &Approval| {
        let is_proven = request.code_verifier.as_deref().map(digest).as_ref()
            == Some(&approval.challenge)
            && request
                .redirect_uri
                .as_ref()
                .is_none_or(|uri| *uri == approval.redirect_uri);
        approval.client == digest(client_id)
            && Some(&approval.resource) == http.resource().as_ref()
            && (kind == SecretKind::Refresh || is_proven)
    };
    let record = |name: String, outcome: Result<()>| {
        let caller = Caller {
            name,
            owner: String::new(),
            ..Caller::of_environment()
        };
        record_as(
            caller,
            broker.store(),
            "oauth token",
            &json!({ "for": kind }),
            &outcome,
        );
    };
    Ok(match broker.store().redeem(secret, kind, fits)? {
        Redemption::Tokens {
            name,
            access,
            refresh,
        } => {
            if kind == SecretKind::Code {
                record(name, Ok(()));
            }
            let seconds = ACCESS_LIFETIME.as_secs();
            Json(json!({ "access_token": access, "token_type": "Bearer", "expires_in": seconds, "refresh_token": refresh })).into_response()
        }
        Redemption::Reused(name) => {
            let cause = "it has been used before, so the grant is revoked";
            record(name, Err(Code::AccessDenied.because(cause)));
            error_reply("invalid_grant", cause)
        }
        Redemption::Refused => error_reply(
            "invalid_grant",
            "it is unknown, expired, revoked or another client's",
        ),
    })
}

/// Whether each resource indicator in `form` names this server. Clients differ in how much of its
/// address they give.
pub fn is_for_us(form: &[u8], http: &Http) -> bool {
    let is_ours = |resource: &str| {
        let resource = resource.trim_end_matches('/');
        let origin = resource.strip_suffix("/mcp").unwrap_or(resource).parse();
        origin.ok().as_ref() == http.issuer()
    };
    let fields = serde_urlencoded::from_bytes::<Vec<(String, String)>>(form);
    fields.is_ok_and(|it| {
        it.iter()
            .all(|(name, value)| name != "resource" || is_ours(value))
    })
}

/// As PKCE's S256 makes it.
pub fn digest(text: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(text))
}

pub fn error_reply(error: &str, description: impl Display) -> Response {
    let body = json!({ "error": error, "error_description": description.to_string() });
    (StatusCode::BAD_REQUEST, Json(body)).into_response()
}
