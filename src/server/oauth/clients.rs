//! Who a client says it is, and where its codes may go.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use cordon_policy::config::{Host, Origin, Settings};
use http::{StatusCode, Uri};
use serde::Deserialize;
use serde_json::json;

use super::token::error_reply;
use crate::api::{Code, Context, Result, Timestamp};
use crate::net::fetch_public;

const MAX_ID_BYTES: usize = 2000;
const MAX_NAME_CHARACTERS: usize = 60;
const MAX_DOCUMENT_BYTES: usize = 16 << 10;
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// None of it is verified, but for the host of a `client_id` that is an address.
#[derive(Deserialize)]
pub struct Metadata {
    client_id: Option<String>,
    client_name: Option<String>,
    redirect_uris: Vec<String>,
}

pub async fn register(body: Bytes) -> Response {
    let mut client: Metadata = match serde_json::from_slice(&body) {
        Ok(client) => client,
        Err(error) => return error_reply("invalid_client_metadata", error),
    };
    // Editors also list a scheme of their own. The reply tells them which are registered.
    client.redirect_uris.retain(|uri| split(uri).is_some());
    if client.redirect_uris.is_empty() {
        return error_reply(
            "invalid_redirect_uri",
            "one at least must be https, or http on loopback, without a user or a fragment",
        );
    }
    let issued = Timestamp::now().0;
    let id = BASE64_URL_SAFE_NO_PAD
        .encode(json!([client.name(), client.redirect_uris, issued]).to_string());
    if id.len() > MAX_ID_BYTES {
        return error_reply(
            "invalid_client_metadata",
            "the redirect URIs are too many or too long",
        );
    }
    let registration = json!({
        "client_id": id,
        "client_id_issued_at": issued / 1000,
        "client_name": client.name(),
        "redirect_uris": client.redirect_uris,
        "token_endpoint_auth_method": "none",
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
    });
    (StatusCode::CREATED, Json(registration)).into_response()
}

impl Metadata {
    /// Whether `id` is the address of a metadata document.
    pub fn is_published(id: &str) -> bool {
        id.starts_with("https://")
    }

    pub fn registered(id: &str) -> Result<Self> {
        let decode = || serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(id).ok()?).ok();
        let (client_name, redirect_uris, _issued): (_, _, i64) = decode()
            .ok_or_else(|| Code::InvalidArgument.because("the client is not registered"))?;
        Ok(Self {
            client_id: None,
            client_name,
            redirect_uris,
        })
    }

    pub async fn find(id: &str, settings: &Settings) -> Result<Self> {
        if !Self::is_published(id) {
            return Self::registered(id);
        }
        let invalid = |what: &dyn std::fmt::Display| {
            Code::InvalidArgument.because(format_args!("the client's metadata document {what}"))
        };
        let is_plain = |path: &str| {
            path.len() > 1
                && !path
                    .split(['/', '?'])
                    .any(|part| part == "." || part == "..")
        };
        let (origin, path) = split(id)
            .filter(|(_, path)| is_plain(path))
            .ok_or_else(|| invalid(&"has no valid address"))?;
        let fetch = tokio::time::timeout(
            FETCH_TIMEOUT,
            fetch_public(settings, &origin, path, MAX_DOCUMENT_BYTES),
        );
        let text = fetch
            .await
            .map_err(std::io::Error::from)
            .flatten()
            .cannot("fetch the client's metadata document")
            .map_err(|error| error.fix("set `oauth_documents = false` under [http], reload, and add the connector again; it then registers instead"))?;
        let client: Self = serde_json::from_slice(&text)
            .map_err(|error| invalid(&format_args!("is not valid: {error}")))?;
        if client.client_id.as_deref() != Some(id) {
            return Err(invalid(&"names another client_id"));
        }
        Ok(client)
    }

    pub fn name(&self) -> String {
        self.client_name
            .as_deref()
            .unwrap_or("client")
            .chars()
            .take(MAX_NAME_CHARACTERS)
            .collect()
    }

    pub fn require_redirect(&self, uri: &str) -> Result<()> {
        let (origin, path) = split(uri).ok_or_else(|| {
            Code::InvalidArgument.because("its redirect_uri is not https or on loopback")
        })?;
        // A program on the person's machine can't know which port will be free (RFC 8252).
        let differs_in_port = |own: &str| {
            split(own).is_some_and(|(own, own_path)| {
                !own.tls && !origin.tls && own.target.host == origin.target.host && own_path == path
            })
        };
        if self
            .redirect_uris
            .iter()
            .any(|own| own == uri || differs_in_port(own))
        {
            return Ok(());
        }
        Err(Code::InvalidArgument
            .because("its redirect_uri is not one that the client has registered"))
    }
}

/// The origin and the rest of an address that a secret may be sent to, if a browser reads it in the
/// same way.
pub fn split(address: &str) -> Option<(Origin, &str)> {
    let uri: Uri = address
        .parse()
        .ok()
        .filter(|_| !address.contains(['#', '\\']))?;
    let authority = uri
        .authority()
        .filter(|authority| !authority.as_str().contains(['@', '%']))?;
    let origin = format!("{}://{authority}", uri.scheme_str()?);
    let rest = address.strip_prefix(&origin)?;
    let origin: Origin = origin.parse().ok()?;
    (origin.tls || matches!(origin.target.host, Host::Address(_))).then_some((origin, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_must_match_exactly_but_for_a_port_on_loopback() {
        let client = Metadata {
            client_id: None,
            client_name: None,
            redirect_uris: [
                "https://a.example.com/cb",
                "http://localhost/any",
                "http://127.0.0.1:9/one",
                "javascript:alert(1)",
            ]
            .map(String::from)
            .into(),
        };
        for uri in [
            "https://a.example.com/cb",
            "http://localhost:5000/any",
            "http://127.0.0.1:9/one",
            "http://127.0.0.1:10/one",
        ] {
            assert_eq!(client.require_redirect(uri), Ok(()));
        }
        for uri in [
            "https://a.example.com/cb/",
            "https://a.example.com/cb?x",
            "https://a.example.com/CB",
            "https://a.example.com:444/cb",
            "https://a.example.com/cb#",
            "http://a.example.com/cb",
            "https://a.example.com@b.example.com/cb",
            "http://127.0.0.2:9/one",
            "http://127.0.0.1:10/other",
            "http://localhost:1@b.example.com/any",
            "javascript:alert(1)",
            "",
        ] {
            assert!(client.require_redirect(uri).is_err(), "{uri}");
        }
    }
}
