//! MCP over Streamable HTTP at `/mcp`, files at `/transfer/`, the console and OAuth. `/healthz`
//! says only that the server is up.

mod answer;
mod body;
mod connections;
mod console;
mod guard;
mod omarchy;
mod sessions;
mod stream;
mod tls;
mod transfer;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use axum::Router;
use cordon_policy::config::Origin;
use cordon_policy::config::{Host, Settings, Target};
use http::HeaderMap;
use http::header::HOST;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::tokens::Logins;
use crate::api::{Code, Context, Result};
use crate::broker::Broker;
use crate::mcp::Server;
use crate::mcp::outline::MAX_MESSAGE_BYTES;
use crate::store::ServerId;

/// Many clients don't start a new session when theirs has gone, so one is kept for long.
const SESSION_IDLE: Duration = Duration::from_secs(24 * 3600);

/// The part of the config that a reload can change without closing the socket.
pub struct Identity {
    tls: Option<TlsAcceptor>,
    /// The accepted values of `Host`.
    names: Vec<Host>,
    public_url: Option<Origin>,
}

pub struct Endpoint {
    pub address: SocketAddr,
    broker: Arc<Broker>,
    logins: Arc<Logins>,
    identity: ArcSwap<Identity>,
    sessions: sessions::Sessions,
    connections: connections::ClientConnections,
    bodies: body::Bodies,
    /// This process, if its sign-ins end with it.
    only_at: Option<ServerId>,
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
        if http.oauth && http.public_url.is_none() {
            let error = Code::InvalidArgument.because("`oauth` under [http] needs `public_url`");
            return Err(error
                .fix("set that to the address that clients use, such as https://vm.example.com"));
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
        names.extend(http.public_url.iter().map(|url| url.target.host.clone()));
        Ok(Self {
            tls,
            names,
            public_url: http.public_url.clone(),
        })
    }
}

impl Endpoint {
    /// Serves nothing but the console, on loopback, for as long as this process lasts.
    pub async fn for_console(broker: Arc<Broker>, logins: Arc<Logins>) -> Result<Arc<Self>> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let identity = Identity {
            tls: None,
            names: vec![Host::Address(address.ip())],
            public_url: None,
        };
        let (mut endpoint, listener) =
            Self::bind(broker, logins, address, identity, Arc::default()).await?;
        endpoint.only_at = Some(endpoint.broker.jobs.server);
        let endpoint = Arc::new(endpoint);
        tokio::spawn(connections::accept(
            listener,
            Arc::clone(&endpoint),
            console::routes(&endpoint),
        ));
        Ok(endpoint)
    }

    /// Starts serving. It stops when `stop` is cancelled.
    pub async fn start(
        server: Server,
        logins: Arc<Logins>,
        address: SocketAddr,
        identity: Identity,
        stop: CancellationToken,
    ) -> Result<Arc<Self>> {
        let mut manager = LocalSessionManager::default();
        manager.session_config.keep_alive = Some(SESSION_IDLE);
        // A dropped stream cancels its call, so there is nothing to resume.
        manager.session_config.sse_retry = None;
        manager.session_config.completed_cache_ttl = Duration::ZERO;
        let manager = Arc::new(manager);
        let (endpoint, listener) = Self::bind(
            Arc::clone(&server.broker),
            logins,
            address,
            identity,
            Arc::clone(&manager),
        )
        .await?;
        let endpoint = Arc::new(endpoint);
        endpoint.announce();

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
            .route("/healthz", axum::routing::get("ok\n"))
            .merge(console::routes(&endpoint));
        tokio::spawn(stop.run_until_cancelled_owned(connections::accept(
            listener,
            Arc::clone(&endpoint),
            router,
        )));
        Ok(endpoint)
    }

    async fn bind(
        broker: Arc<Broker>,
        logins: Arc<Logins>,
        address: SocketAddr,
        identity: Identity,
        sessions: Arc<LocalSessionManager>,
    ) -> Result<(Self, TcpListener)> {
        let listener = connections::listen(address).cannot(format_args!("listen on {address}"))?;
        let endpoint = Self {
            address: listener.local_addr().cannot("find the listening address")?,
            broker,
            logins,
            identity: ArcSwap::from_pointee(identity),
            sessions: sessions::Sessions::new(sessions),
            connections: connections::ClientConnections::default(),
            bodies: body::Bodies::default(),
            only_at: None,
        };
        Ok((endpoint, listener))
    }

    /// Where a browser finds it.
    pub fn origin(&self) -> Origin {
        let Identity {
            tls,
            names,
            public_url,
        } = &*self.identity();
        let own = Host::Address(self.address.ip());
        let is_local =
            |host: &&Host| matches!(host, Host::Address(address) if address.is_loopback());
        let mut candidates = names
            .iter()
            .filter(|name| is_local(name) == is_local(&&own));
        let host = names
            .iter()
            .find(|name| **name == own)
            .or(candidates.next())
            .or(names.first());
        let target = Target {
            host: host.cloned().unwrap_or(own),
            port: self.address.port(),
        };
        public_url.clone().unwrap_or(Origin {
            tls: tls.is_some(),
            target,
        })
    }

    /// The origin that a request names.
    fn origin_in(&self, headers: &HeaderMap) -> String {
        let host = headers.get(HOST).and_then(|host| host.to_str().ok());
        format!("{}://{}", self.scheme(), host.unwrap_or_default())
    }

    /// The origin that its sender is to use. Behind a reverse proxy, that is another one.
    fn origin_for(&self, headers: &HeaderMap) -> String {
        self.identity()
            .public_url
            .as_ref()
            .map_or_else(|| self.origin_in(headers), Origin::to_string)
    }

    fn announce(&self) {
        if let Err(error) = self
            .broker
            .store()
            .announce_origin(&self.origin().to_string())
        {
            tracing::warn!("`cordon console` won't find this server: {error}");
        }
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
        self.announce();
    }

    fn identity(&self) -> Arc<Identity> {
        self.identity.load_full()
    }
}
