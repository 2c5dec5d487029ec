//! MCP over Streamable HTTP, at `/mcp`, and files at `/transfer/`. `/healthz` says only that the
//! server is up.

mod body;
mod connections;
mod guard;
mod omarchy;
mod sessions;
mod stream;
mod tls;
mod transfer;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use axum::Router;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::tokens::Logins;
use crate::broker::Broker;
use crate::config::{Host, Settings, Target};
use crate::mcp::Server;
use crate::mcp::bounds::MAX_MESSAGE_BYTES;
use crate::wire::{Code, Context, Result};

/// Many clients don't start a new session when theirs has gone, so one is kept for long.
const SESSION_IDLE: Duration = Duration::from_secs(24 * 3600);

/// The part of the config that a reload can change without closing the socket.
pub struct Identity {
    tls: Option<TlsAcceptor>,
    /// The accepted values of `Host`.
    names: Vec<Host>,
}

pub struct Endpoint {
    pub address: SocketAddr,
    broker: Arc<Broker>,
    logins: Arc<Logins>,
    identity: ArcSwap<Identity>,
    sessions: sessions::Sessions,
    connections: connections::ClientConnections,
    bodies: body::Bodies,
}

impl Identity {
    pub fn load(settings: &Settings, address: SocketAddr) -> Result<Self> {
        let http = &settings.config.http;
        let (tls, certified) = tls::load(settings)?.unzip();
        if tls.is_none() && !address.ip().is_loopback() {
            let error = Code::NotAllowed.because(format_args!(
                "{address} is not a loopback address, so it needs TLS"
            ));
            return Err(error.fix("run `cordon setup`, or set `cert` and `key` under [http]"));
        }
        let mut names = Vec::new();
        for name in &http.names {
            let invalid = |error| {
                Code::InvalidArgument.because(format_args!("`names` under [http]: {error}"))
            };
            names.push(
                Target::parse(name.trim(), address.port())
                    .map_err(invalid)?
                    .host,
            );
        }
        if names.is_empty() {
            let defaults = certified
                .into_iter()
                .flatten()
                .chain(["127.0.0.1".into(), "::1".into()]);
            names.extend(defaults.filter_map(|name| name.parse().ok()));
            names.extend(
                address
                    .ip()
                    .is_loopback()
                    .then(|| Host::Address(address.ip())),
            );
        }
        Ok(Self { tls, names })
    }
}

impl Endpoint {
    /// Starts serving. It stops when `stop` is cancelled.
    pub async fn start(
        server: Server,
        logins: Arc<Logins>,
        address: SocketAddr,
        identity: Identity,
        stop: CancellationToken,
    ) -> Result<Arc<Self>> {
        let listener = TcpListener::bind(address)
            .await
            .cannot(format_args!("listen on {address}"))?;
        let mut manager = LocalSessionManager::default();
        manager.session_config.keep_alive = Some(SESSION_IDLE);
        // A dropped stream cancels its call, so there is nothing to resume.
        manager.session_config.sse_retry = None;
        manager.session_config.completed_cache_ttl = Duration::ZERO;
        let manager = Arc::new(manager);
        let endpoint = Arc::new(Self {
            address: listener.local_addr().cannot("find the listening address")?,
            broker: Arc::clone(&server.broker),
            logins,
            identity: ArcSwap::from_pointee(identity),
            sessions: sessions::Sessions::new(Arc::clone(&manager)),
            connections: connections::ClientConnections::default(),
            bodies: body::Bodies::default(),
        });

        // The guard checks Host and Origin, against names that a reload can change.
        let config = StreamableHttpServerConfig::default()
            .disable_allowed_hosts()
            .with_sse_retry(None);
        let service = StreamableHttpService::new(
            move || Ok(server.for_session()),
            manager,
            config.with_max_request_body_bytes(MAX_MESSAGE_BYTES),
        );
        let guard = axum::middleware::from_fn_with_state(Arc::clone(&endpoint), guard::admit);
        let router = Router::new()
            .route_service("/mcp", service)
            .route_layer(guard)
            .route(
                &format!("{}{{secret}}", crate::tools::transfer::ROUTE),
                axum::routing::any(transfer::answer).with_state(Arc::clone(&endpoint)),
            )
            .route("/healthz", axum::routing::get("ok\n"));
        tokio::spawn(stop.run_until_cancelled_owned(connections::accept(
            listener,
            Arc::clone(&endpoint),
            router,
        )));
        Ok(endpoint)
    }

    pub fn url(&self) -> String {
        format!("{}://{}/mcp", self.scheme(), self.address)
    }

    fn scheme(&self) -> &'static str {
        if self.identity().tls.is_some() {
            "https"
        } else {
            "http"
        }
    }

    pub fn reload(&self, identity: Identity) {
        self.identity.store(Arc::new(identity));
    }

    fn identity(&self) -> Arc<Identity> {
        self.identity.load_full()
    }
}
