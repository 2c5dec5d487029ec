//! Carries an agent's requests to its one API, and adds the key that the sandbox never holds.

use std::io;
use std::sync::{Arc, LazyLock};

use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue, Method, Request, StatusCode};
use hyper::body::Incoming;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use secrecy::{ExposeSecret, SecretString};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::forward::{self, Background, Reply, plain};
use super::gate::Gate;
use crate::policy::Origin;
use crate::wire::{Code, Result};

pub struct Relay {
    upstream: Origin,
    header: HeaderName,
    credential: HeaderValue,
}

impl Relay {
    pub fn new(upstream: Origin, header: &str, key: &SecretString) -> Result<Self> {
        let header = HeaderName::try_from(header.trim())
            .map_err(|_| Code::InvalidArgument.because(format_args!("{header:?} is not the name of an HTTP header")))?;
        let scheme = if header == AUTHORIZATION { "Bearer " } else { "" };
        let mut credential = HeaderValue::try_from(format!("{scheme}{}", key.expose_secret()))
            .map_err(|_| Code::InvalidArgument.because("the API key holds a line break or a control character"))?;
        credential.set_sensitive(true);
        Ok(Self { upstream, header, credential })
    }

    pub(super) async fn serve(self: Arc<Self>, inside: TcpStream, gate: Arc<Gate>) {
        let background = Background::default();
        forward::serve_http(inside, |request| self.answer(request, &gate, &background)).await;
    }

    async fn answer(&self, mut request: Request<Incoming>, gate: &Gate, background: &Background) -> Reply {
        // TRACE asks a server to repeat the request, key included.
        if [Method::TRACE, Method::CONNECT].contains(request.method()) {
            return plain(StatusCode::METHOD_NOT_ALLOWED, "the relay carries only API requests");
        }
        let headers = request.headers_mut();
        forward::strip_hop_by_hop(headers);
        headers.remove(AUTHORIZATION);
        headers.insert(&self.header, self.credential.clone());

        let host = self.upstream.authority();
        let exchange = async {
            let outside = gate.dial_trusted(&self.upstream.target).await?;
            Ok::<_, io::Error>(match self.upstream.tls {
                true => forward::send(request, self.secure(outside).await?, &host, background).await,
                false => forward::send(request, outside, &host, background).await,
            })
        };
        exchange.await.unwrap_or_else(|error| {
            plain(StatusCode::BAD_GATEWAY, format_args!("can't reach {}: {error}", self.upstream))
        })
    }

    async fn secure(&self, outside: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        static ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            roots.into()
        });
        let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
        let connector =
            TlsConnector::from(Arc::new(builder.with_root_certificates(ROOTS.clone()).with_no_client_auth()));
        let name = ServerName::try_from(self.upstream.target.host.to_string()).map_err(io::Error::other)?;
        connector.connect(name, outside).await
    }
}
