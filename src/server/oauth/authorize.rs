//! The operator's decision on a client, in the browser that the client has sent here.

use std::path::PathBuf;
use std::sync::Arc;

use axum::Json;
use axum::extract::{RawQuery, State};
use axum::response::{IntoResponse, Response};
use cordon_policy::config::{AccessLevel, Settings};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::clients::Metadata;
use super::token::{digest, is_for_us};
use crate::api::{Code, Result};
use crate::broker::{Broker, Caller};
use crate::console::{self, Reply};
use crate::operator::record_as;
use crate::store::{Approval, Grant, Store};

/// The length of a SHA-256 in base 64.
const CHALLENGE_LENGTH: usize = 43;

/// The query of an authorization URL.
#[derive(Deserialize)]
struct Request {
    response_type: String,
    client_id: String,
    redirect_uri: String,
    code_challenge: String,
    code_challenge_method: String,
    state: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Approve {
        access: AccessLevel,
        roots: Vec<String>,
        takes_over: Option<String>,
    },
    Deny,
}

/// A bad request is not sent back: anyone can register an address to be sent to.
pub async fn page(State(broker): State<Arc<Broker>>, RawQuery(query): RawQuery) -> Response {
    let status = Request::read(query, &broker.settings())
        .map_or(StatusCode::BAD_REQUEST, |_| StatusCode::OK);
    (status, console::page()).into_response()
}

pub async fn describe(State(broker): State<Arc<Broker>>, RawQuery(query): RawQuery) -> Reply {
    let settings = broker.settings();
    Reply(Request::with_client(query, &settings).await.and_then(|(request, client)| {
        Ok(json!({
            "name": client.name(),
            "document": Metadata::is_published(&request.client_id).then_some(&request.client_id),
            "redirect_uri": request.redirect_uri,
            "roots": Vec::from_iter(settings.roots.iter().map(|root| root.path.to_string_lossy())),
            "max_access": settings.max_access,
            "replayed": block_in_place(|| replayed_grants(broker.store()))?,
        }))
    }))
}

/// Those whose jobs a new grant can take over, the latest first. A client that registers again has
/// another id, so only the operator can tell which was its own.
fn replayed_grants(store: &Store) -> Result<Vec<Value>> {
    let running = store.running_jobs()?;
    let mut tokens = store.tokens()?;
    tokens.retain(|token| token.replayed);
    tokens.sort_by_key(|token| std::cmp::Reverse(token.expires));
    let described = tokens.iter().map(|token| {
        let own = running.iter().filter(|job| job.owner == token.owner());
        json!({ "name": token.name, "revoked": token.expires, "running": own.count() })
    });
    Ok(described.collect())
}

/// Answers with the address that the browser goes to next.
pub async fn decide(
    State(broker): State<Arc<Broker>>,
    RawQuery(query): RawQuery,
    Json(decision): Json<Decision>,
) -> Reply {
    let settings = broker.settings();
    let decide = async {
        let (request, client) = Request::with_client(query, &settings).await?;
        let store = broker.store();
        let mut record = json!({ "client": client.name(), "redirect_uri": request.redirect_uri });
        let (name, answer) = match decision {
            Decision::Deny => ("oauth deny", ("error", "access_denied".to_owned())),
            Decision::Approve {
                access,
                roots,
                takes_over,
            } => {
                if access > settings.max_access {
                    return Err(Code::NotAllowed.because("this server allows no such level"));
                }
                let approval = Approval {
                    label: label(&client.name()),
                    client: digest(&request.client_id),
                    redirect_uri: request.redirect_uri.clone(),
                    challenge: request.code_challenge.clone(),
                    resource: settings.config.http.resource().unwrap_or_default(),
                    grant: Grant {
                        roots: block_in_place(|| within_roots(&roots, &settings))?,
                        ..Grant::whole(access)
                    },
                    takes_over,
                };
                record["grant"] = json!(approval.grant);
                if let Some(name) = &approval.takes_over {
                    record["takes_over"] = json!(name);
                }
                (
                    "oauth approve",
                    ("code", block_in_place(|| store.approve(approval))?),
                )
            }
        };
        block_in_place(|| record_as(Caller::console(), store, name, &record, &Ok(())));
        let issuer = settings.config.http.issuer().map(ToString::to_string);
        let fields = [
            (answer.0, Some(answer.1)),
            ("state", request.state),
            ("iss", issuer),
        ];
        let query =
            serde_urlencoded::to_string(fields).map_err(|error| Code::Internal.because(error))?;
        let separator = if request.redirect_uri.contains('?') {
            '&'
        } else {
            '?'
        };
        Ok(json!({ "location": format!("{}{separator}{query}", request.redirect_uri) }))
    };
    Reply(decide.await)
}

impl Request {
    /// Checks all that needs nothing fetched.
    fn read(query: Option<String>, settings: &Settings) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            Code::InvalidArgument
                .because(format_args!("the client's request is not valid: {cause}"))
        };
        if settings.config.http.issuer().is_none() {
            return Err(Code::NotAllowed.because("OAuth is switched off"));
        }
        let query = query.unwrap_or_default();
        let request: Self = serde_urlencoded::from_str(&query).map_err(|error| invalid(&error))?;
        if request.response_type != "code" {
            return Err(invalid(&"its response_type must be code"));
        }
        if request.code_challenge_method != "S256"
            || request.code_challenge.len() != CHALLENGE_LENGTH
        {
            return Err(invalid(&"it needs PKCE with S256"));
        }
        if !is_for_us(query.as_bytes(), &settings.config.http) {
            return Err(invalid(&"its resource is another server"));
        }
        if !Metadata::is_published(&request.client_id) {
            let checked = Metadata::registered(&request.client_id)
                .and_then(|client| client.require_redirect(&request.redirect_uri));
            checked.map_err(|error| invalid(&error))?;
        }
        Ok(request)
    }

    async fn with_client(query: Option<String>, settings: &Settings) -> Result<(Self, Metadata)> {
        let request = Self::read(query, settings)?;
        let client = Metadata::find(&request.client_id, settings).await?;
        client.require_redirect(&request.redirect_uri)?;
        Ok((request, client))
    }
}

fn within_roots(folders: &[String], settings: &Settings) -> Result<Vec<PathBuf>> {
    let Settings { roots, account, .. } = settings;
    // An empty list would not narrow at all.
    if folders.is_empty() {
        return Err(Code::InvalidArgument.because("name at least one folder"));
    }
    let resolve = |folder: &String| {
        let narrowed = roots.narrowed(&[account.absolute(folder.trim(), roots.first())], account);
        let error = || {
            Code::InvalidArgument.because(format_args!(
                "{folder} is not a folder within the server's roots"
            ))
        };
        Ok(Vec::from_iter(
            narrowed
                .ok_or_else(error)?
                .iter()
                .map(|root| root.path.clone()),
        ))
    };
    Ok(folders
        .iter()
        .map(resolve)
        .collect::<Result<Vec<_>>>()?
        .concat())
}

/// What a token's name can hold of a client's.
fn label(name: &str) -> String {
    let words = name
        .split(|character: char| !character.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let label = ["oauth"]
        .into_iter()
        .chain(words)
        .collect::<Vec<_>>()
        .join("-");
    label.to_ascii_lowercase().chars().take(40).collect()
}
