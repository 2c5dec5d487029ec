//! The HTTP proxy that a sandbox's proxy variables point at: `CONNECT`, and plain HTTP.

use std::sync::Arc;

use http::{Method, Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::forward;
use super::forward::{Background, Reply, plain};
use super::gate::{DialError, Gate};
use super::git::Remotes;
use crate::config::{GIT_ROUTE, Origin, Target};

pub async fn serve(inside: TcpStream, gate: Arc<Gate>, remotes: Arc<Remotes>) {
    let background = Background::default();
    forward::serve_http(inside, |request| {
        answer(request, &gate, &remotes, &background)
    })
    .await;
    background.finish().await;
}

async fn answer(
    mut request: Request<Incoming>,
    gate: &Gate,
    remotes: &Remotes,
    background: &Background,
) -> Reply {
    if request.uri().authority().is_none() && request.uri().path().starts_with(GIT_ROUTE) {
        return remotes.answer(request, gate, background).await;
    }
    let target = match target_of(&request) {
        Ok(target) => target,
        Err(reason) => return plain(StatusCode::BAD_REQUEST, reason),
    };
    let mut outside = match gate.dial(&target).await {
        Ok(outside) => outside,
        Err(DialError::Refused(denial)) => return plain(StatusCode::FORBIDDEN, denial.hint),
        Err(error) => {
            return plain(
                StatusCode::BAD_GATEWAY,
                format_args!("can't reach {target}: {error}"),
            );
        }
    };
    if request.method() != Method::CONNECT {
        forward::strip_hop_by_hop(request.headers_mut());
        let host = Origin { tls: false, target }.authority();
        let reply = forward::send(request, outside, &host, background).await;
        return reply.unwrap_or_else(|error| {
            plain(
                StatusCode::BAD_GATEWAY,
                format_args!("{host} gave no answer: {error}"),
            )
        });
    }
    background.spawn(async move {
        if let Ok(inside) = hyper::upgrade::on(request).await {
            forward::splice(&mut TokioIo::new(inside), &mut outside).await;
        }
    });
    Response::new(Either::Right(Full::default()))
}

pub fn target_of<B>(request: &Request<B>) -> Result<Target, String> {
    let uri = request.uri();
    let default_port = match uri.scheme_str() {
        None if request.method() == Method::CONNECT => 443,
        Some("http") => 80,
        _ => return Err("this proxy takes CONNECT, or a request for an http:// URL".to_owned()),
    };
    let authority = uri.authority().ok_or("the request names no host")?.as_str();
    Target::parse(
        authority.rsplit('@').next().unwrap_or(authority),
        default_port,
    )
}
