//! One request to a server that the operator chose, and that gets a secret.

use std::io;

use http::Request;

use super::forward;
use super::forward::{Background, Body, Reply};
use super::gate::Gate;
use crate::config::Origin;

pub async fn exchange(
    origin: &Origin,
    mut request: Request<Body>,
    gate: &Gate,
    background: &Background,
) -> io::Result<Reply> {
    forward::address_to(&mut request, origin)?;
    let outside = gate.dial_trusted(&origin.target).await?;
    if origin.tls {
        let outside = gate.dialer.secure(&origin.target, outside).await?;
        forward::send(request, outside, background).await
    } else {
        forward::send(request, outside, background).await
    }
}
