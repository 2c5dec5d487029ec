//! One request to a server that the operator chose, and that gets a secret.

use std::io;
use std::sync::{Arc, LazyLock};

use http::Request;
use hyper::body::Incoming;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::forward;
use super::forward::{Background, Reply};
use super::gate::{CONNECT_TIMEOUT, Gate};
use crate::config::Origin;

pub async fn exchange(
    origin: &Origin,
    request: Request<Incoming>,
    gate: &Gate,
    background: &Background,
) -> io::Result<Reply> {
    let outside = timeout(CONNECT_TIMEOUT, gate.dial_trusted(&origin.target)).await??;
    let host = origin.authority();
    if origin.tls {
        forward::send(
            request,
            timeout(
                CONNECT_TIMEOUT,
                secure(origin, outside, system_authorities()),
            )
            .await??,
            &host,
            background,
        )
        .await
    } else {
        forward::send(request, outside, &host, background).await
    }
}

pub fn system_authorities() -> Arc<RootCertStore> {
    static ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.into()
    });
    Arc::clone(&ROOTS)
}

pub async fn secure(
    origin: &Origin,
    outside: TcpStream,
    authorities: Arc<RootCertStore>,
) -> io::Result<TlsStream<TcpStream>> {
    let builder =
        ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?;
    let connector = TlsConnector::from(Arc::new(
        builder
            .with_root_certificates(authorities)
            .with_no_client_auth(),
    ));
    let name = ServerName::try_from(origin.target.host.to_string()).map_err(io::Error::other)?;
    connector.connect(name, outside).await
}
