//! What a request for the console must get past: `Host`, `Origin` and the sign-in.
//!
//! The sign-in is no cookie. Cookies ignore ports, and a run can publish a page on another port of
//! the same host.

use std::fs;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Router};
use http::header::{CACHE_CONTROL, ORIGIN, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderMap, StatusCode};
use serde_json::json;

use super::Endpoint;
use super::connections::Connection;
use super::guard::{bearer_token, check_names};
use crate::api::{Code, Context};
use crate::blocking::unblock;
use crate::broker::Caller;
use crate::console::{self, Reply, refusal};
use crate::operator::record_as;
use crate::server::oauth;

pub fn routes(endpoint: &Arc<Endpoint>) -> Router {
    let api = console::api(Arc::clone(&endpoint.broker))
        .merge(oauth::approval_routes(Arc::clone(&endpoint.broker)))
        .route("/sign-out", post(sign_out).with_state(Arc::clone(endpoint)))
        .fallback(async || Reply(Err(Code::NotFound.because("the console has no such data"))))
        .layer(from_fn_with_state(Arc::clone(endpoint), require_sign_in))
        .route("/sign-in", post(sign_in).with_state(Arc::clone(endpoint)))
        .layer(from_fn_with_state(Arc::clone(endpoint), require_own_page));
    console::pages()
        .nest_service("/console/api/", api)
        .merge(oauth::routes(Arc::clone(&endpoint.broker)))
        .route_layer(from_fn_with_state(Arc::clone(endpoint), require_own_name))
}

async fn require_own_name(
    State(endpoint): State<Arc<Endpoint>>,
    request: Request,
    next: Next,
) -> Response {
    if let Err(error) = check_names(request.headers(), &endpoint.identity().names) {
        return refusal(StatusCode::FORBIDDEN, &error);
    }
    let headers = [
        (CACHE_CONTROL, "no-store"),
        (REFERRER_POLICY, "same-origin"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, next.run(request).await).into_response()
}

/// Unlike the check of names, this one counts the scheme and the port.
async fn require_own_page(
    State(endpoint): State<Arc<Endpoint>>,
    request: Request,
    next: Next,
) -> Response {
    let headers = request.headers();
    let own = [endpoint.origin_in(headers), endpoint.origin_for(headers)];
    if !headers
        .get_all(ORIGIN)
        .iter()
        .all(|origin| own.iter().any(|own| origin == own))
    {
        return refusal(
            StatusCode::FORBIDDEN,
            &Code::AccessDenied.because("the request comes from another page than the console"),
        );
    }
    next.run(request).await
}

async fn require_sign_in(
    State(endpoint): State<Arc<Endpoint>>,
    Extension(connection): Extension<Connection>,
    request: Request,
    next: Next,
) -> Response {
    let secret = bearer_token(request.headers())
        .unwrap_or_default()
        .to_owned();
    let store = Arc::clone(endpoint.broker.store());
    let only_at = endpoint.only_at;
    match unblock(move || store.is_signed_in(&secret, only_at)).await {
        Ok(true) => {}
        Ok(false) => return signed_out("this browser is not signed in"),
        Err(error) => {
            tracing::error!("{error}");
            return Reply(Err(
                Code::Unavailable.because("sign-ins can't be checked; see the server's log")
            ))
            .into_response();
        }
    }
    match endpoint
        .connections
        .take(&Caller::console().owner, &connection)
    {
        Ok(()) => next.run(request).await,
        Err(error) => Reply(Err(error)).into_response(),
    }
}

/// Trades a link's secret for a sign-in's.
async fn sign_in(
    State(endpoint): State<Arc<Endpoint>>,
    Extension(connection): Extension<Connection>,
    headers: HeaderMap,
) -> Response {
    let link = bearer_token(&headers).unwrap_or_default().to_owned();
    let peer = connection.peer;
    let this = Arc::clone(&endpoint);
    let redeem = move || {
        let store = this.broker.store();
        let Some(secret) = store.redeem_link(&link, this.only_at)? else {
            return Ok(None);
        };
        if this.only_at.is_none() {
            let account = &this.broker.settings().account;
            let mark = fs::create_dir_all(account.console_marks())
                .and_then(|()| fs::write(account.console_mark(this.address.port()), ""));
            mark.cannot("keep the console's port from runs")?;
        }
        record_as(
            Caller::console(),
            store,
            "sign-in",
            &json!({ "peer": peer }),
            &Ok(()),
        );
        Ok(Some(json!({ "secret": secret })))
    };
    match unblock(redeem).await.transpose() {
        Some(outcome) => Reply(outcome).into_response(),
        None => {
            let reason = "the sign-in link has been used, or has expired";
            endpoint.logins.audit_failure("", reason, peer).await;
            signed_out(reason)
        }
    }
}

async fn sign_out(State(endpoint): State<Arc<Endpoint>>, headers: HeaderMap) -> Reply {
    let secret = bearer_token(&headers).unwrap_or_default().to_owned();
    Reply::to_the_end(unblock(move || {
        let store = endpoint.broker.store();
        let outcome = store.end_sign_in(&secret);
        record_as(Caller::console(), store, "sign-out", &json!({}), &outcome);
        outcome.map(|()| json!({}))
    }))
    .await
}

fn signed_out(reason: &str) -> Response {
    let error = Code::AccessDenied.because(reason);
    refusal(
        StatusCode::UNAUTHORIZED,
        &error.fix("run `cordon console` on the server, and open its link"),
    )
}
