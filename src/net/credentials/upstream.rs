//! One request to a server that the operator chose, and that gets a secret.

use std::io;

use cordon_policy::config::Origin;
use http::Request;
use http::header::SET_COOKIE;

use super::mask::Mask;
use crate::net::forward;
use crate::net::forward::{Background, Body, Reply};
use crate::net::rules::gate::Gate;

/// For a request whose reply goes to a run.
pub async fn relay(
    origin: &Origin,
    mut request: Request<Body>,
    mask: Mask,
    gate: &Gate,
    background: &Background,
) -> io::Result<Reply> {
    Mask::prepare(request.headers_mut());
    let mut reply = exchange(origin, request, gate, background).await?;
    // A session would let the run in without the broker.
    reply.headers_mut().remove(SET_COOKIE);
    Ok(mask.reply(reply, &origin.target, gate))
}

pub async fn exchange(
    origin: &Origin,
    mut request: Request<Body>,
    gate: &Gate,
    background: &Background,
) -> io::Result<Reply> {
    forward::address_to(&mut request, origin)?;
    let outside = gate.dial_trusted(&origin.target).await?;
    if origin.tls {
        let outside = gate.dialer.secure(&origin.target, outside, &[]).await?;
        forward::send(request, outside, background).await
    } else {
        forward::send(request, outside, background).await
    }
}
