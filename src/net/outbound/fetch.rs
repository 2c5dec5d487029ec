//! Fetches a small document from an address that a stranger has named.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use cordon_policy::config::{Origin, Settings, is_public};
use http::header::{ACCEPT, USER_AGENT};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};

use crate::net::dialer::{Dialer, Payload};
use crate::net::forward::{self, Background};

/// Over TLS, from a public address, and without following a redirect.
pub async fn fetch_public(
    settings: &Settings,
    origin: &Origin,
    path: &str,
    most: usize,
) -> io::Result<Bytes> {
    let target = &origin.target;
    let dialer = Dialer::new(settings.config.network.clone(), Arc::clone(&settings.trust));
    let addresses = dialer.resolve(target).await?;
    // A name that only a company's proxy can resolve may be one of the company's own.
    if addresses.is_empty()
        || !addresses
            .iter()
            .all(|address| is_public(address.ip().to_canonical()))
    {
        return Err(io::Error::other(format!(
            "{target} is not a public address"
        )));
    }
    let stream = dialer.connect(target, &addresses, Payload::Bytes).await?;
    let request = Request::get(path)
        .header(ACCEPT, "application/json")
        .header(USER_AGENT, concat!("cordon/", env!("CARGO_PKG_VERSION")))
        .body(forward::body(""));
    let mut request = request.map_err(io::Error::other)?;
    forward::address_to(&mut request, origin)?;
    let background = Background::default();
    let reply = forward::send(
        request,
        dialer.secure(target, stream, &[]).await?,
        &background,
    )
    .await?;
    if reply.status() != StatusCode::OK {
        return Err(io::Error::other(format!(
            "{target} answers {}",
            reply.status()
        )));
    }
    let body = Limited::new(reply.into_body(), most).collect().await;
    Ok(body.map_err(io::Error::other)?.to_bytes())
}
