//! The HTTP proxy that a sandbox's proxy variables point at: `CONNECT`, and plain HTTP.

use std::io;
use std::sync::{Arc, Weak};

use cordon_policy::config::{GIT_ROUTE, Origin, Target};
use cordon_sandbox::Interior;
use futures_util::future::BoxFuture;
use http::header::PROXY_AUTHORIZATION;
use http::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use secrecy::ExposeSecret;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::net::connections::splice;
use crate::net::credentials::git::Remotes;
use crate::net::credentials::intercept;
use crate::net::credentials::intercept::Exits;
use crate::net::credentials::mask::Mask;
use crate::net::credentials::signatures::{self, Signatures};
use crate::net::dialer::Payload;
use crate::net::forward;
use crate::net::forward::{Background, Body, Reply, plain};
use crate::net::networks::Networks;
use crate::net::rules::gate::{DialError, Gate};

/// A server's name follows.
pub const MCP_ROUTE: &str = "/mcp/";

pub type McpHandler = Arc<dyn Fn(Request<Body>) -> BoxFuture<'static, Reply> + Send + Sync>;

pub type PackageHandler =
    Arc<dyn Fn(Request<Body>, Weak<Interior>) -> BoxFuture<'static, Reply> + Send + Sync>;

/// What the broker itself answers at the proxy's address.
pub struct Routes {
    pub remotes: Remotes,
    pub signatures: Arc<Signatures>,
    pub mcp: Option<McpHandler>,
    pub packages: Option<PackageHandler>,
    pub interior: Weak<Interior>,
}

pub async fn serve(inside: TcpStream, exits: Exits, routes: Arc<Routes>) {
    let background = Background::default();
    forward::serve_http(inside, |request| {
        answer(request, &exits, &routes, &background)
    })
    .await;
    background.finish().await;
}

async fn answer(
    request: Request<Body>,
    exits: &Exits,
    routes: &Routes,
    background: &Background,
) -> Reply {
    let gate = &exits.gate;
    match request.uri().path() {
        _ if request.uri().authority().is_some() => {}
        path if path.starts_with(GIT_ROUTE) => {
            return routes.remotes.answer(request, gate, background).await;
        }
        signatures::ROUTE => return Arc::clone(&routes.signatures).answer(request, gate).await,
        "/packages" if let Some(add) = &routes.packages => {
            return add(request, Weak::clone(&routes.interior)).await;
        }
        path if path.starts_with(MCP_ROUTE)
            && let Some(mcp) = &routes.mcp =>
        {
            return mcp(request).await;
        }
        _ => {}
    }
    let target = match target_of(&request) {
        Ok(target) => target,
        Err(reason) => return plain(StatusCode::BAD_REQUEST, reason),
    };
    let reply = if request.method() == Method::CONNECT {
        open_tunnel(request, &target, exits, background).await
    } else if request.uri().scheme_str() == Some("https") {
        pass_with_tls(request, &target, exits, background).await
    } else {
        pass_request(request, &target, gate, background).await
    };
    // Few programs show the body of a proxy's answer.
    if let Err(DialError::Unreachable(cause)) = &reply {
        gate.note_unreachable(&target, cause);
    }
    reply.unwrap_or_else(|error| forward::failure(&target, error))
}

async fn open_tunnel(
    request: Request<Body>,
    target: &Target,
    exits: &Exits,
    background: &Background,
) -> Result<Reply, DialError> {
    let upgrade = hyper::upgrade::on(request);
    if exits.decrypts(target) {
        let target = target.clone();
        let exits = exits.clone();
        background.spawn(async move {
            if let Ok(inside) = upgrade.await {
                intercept::serve(TokioIo::new(inside), target, exits).await;
            }
        });
    } else {
        let mut outside = match Networks::of_process().own_server(&exits.gate, target).await {
            Some(own) => own,
            None => exits.gate.dial(target, Payload::Bytes).await?,
        };
        background.spawn(async move {
            // A client need not wait for the answer, so some of its bytes may have been read.
            if let Ok(Ok(inside)) = upgrade
                .await
                .map(|inside| inside.downcast::<TokioIo<TcpStream>>())
                && outside.write_all(&inside.read_buf).await.is_ok()
            {
                drop(inside.read_buf);
                splice(inside.io.into_inner(), outside, None).await;
            }
        });
    }
    Ok(Response::new(forward::body(String::new())))
}

/// Some clients, such as axios, leave TLS to the proxy.
async fn pass_with_tls(
    mut request: Request<Body>,
    target: &Target,
    Exits { gate, .. }: &Exits,
    background: &Background,
) -> Result<Reply, DialError> {
    if gate.credentials.cover(target) {
        return Ok(intercept::one_request(request, target, gate, background).await);
    }
    let outside = gate.dial(target, Payload::Bytes).await?;
    let outside = gate.dialer.secure(target, outside, &[]).await?;
    let target = target.clone();
    forward::strip_hop_by_hop(request.headers_mut());
    forward::address_to(&mut request, &Origin { tls: true, target })?;
    Ok(forward::send(request, outside, background).await?)
}

async fn pass_request(
    mut request: Request<Body>,
    target: &Target,
    gate: &Gate,
    background: &Background,
) -> Result<Reply, DialError> {
    if let Err(denial) = gate.credentials.check_plain(&request, target) {
        gate.note_refusal(denial.clone());
        return Err(DialError::Refused(denial));
    }
    let origin = Origin {
        tls: false,
        target: target.clone(),
    };
    forward::strip_hop_by_hop(request.headers_mut());
    forward::address_to(&mut request, &origin)?;
    if let Some(own) = Networks::of_process().own_server(gate, target).await {
        return Ok(forward::send(request, own, background).await?);
    }
    let outside = gate.dial(target, Payload::Request).await?;
    let Some(proxy) = gate.dialer.proxy_for(target) else {
        return Ok(forward::send(request, outside, background).await?);
    };

    *request.uri_mut() = format!("{origin}{}", request.uri())
        .parse()
        .map_err(io::Error::other)?;
    let Some(login) = proxy.authorization() else {
        return Ok(forward::send(request, outside, background).await?);
    };
    let login = login.try_into().map_err(io::Error::other)?;
    request.headers_mut().insert(PROXY_AUTHORIZATION, login);
    // A proxy's error page can repeat the request's headers.
    let mask = Mask::new(proxy.encoded_login().map(ExposeSecret::expose_secret));
    Mask::prepare(request.headers_mut());
    let reply = forward::send(request, outside, background).await?;
    Ok(mask.reply(reply, target, gate))
}

pub fn target_of<B>(request: &Request<B>) -> Result<Target, String> {
    let uri = request.uri();
    let default_port = match uri.scheme_str() {
        None if request.method() == Method::CONNECT => 443,
        Some("http") => 80,
        Some("https") => 443,
        _ => {
            return Err(
                "this proxy takes CONNECT, or a request for an http:// or https:// URL".to_owned(),
            );
        }
    };
    let authority = uri.authority().ok_or("the request names no host")?.as_str();
    Target::parse(
        authority.rsplit('@').next().unwrap_or(authority),
        default_port,
    )
}
