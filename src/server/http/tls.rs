//! Loads the server's certificate and key, and the authority for client certificates.

use std::sync::Arc;

use cordon_policy::config::{
    Document, Settings, certificate_names, read_certificates, unusable_for_tls,
};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::api::{Code, Result};

/// The acceptor and the certificate's names, if the config asks for TLS.
pub fn load(settings: &Settings) -> Result<Option<(TlsAcceptor, Vec<String>)>> {
    let http = &settings.config.http;
    let path = |text: &Option<String>| {
        text.as_ref()
            .map(|text| settings.config.path(text, &settings.account))
    };
    let (cert, key, client_ca) = match (path(&http.cert), path(&http.key), path(&http.client_ca)) {
        (Some(cert), Some(key), client_ca) => (cert, key, client_ca),
        (None, None, None) => return Ok(None),
        _ => {
            return Err(Code::InvalidArgument
                .because("TLS needs both `cert` and `key` under [http]")
                .fix("run `cordon setup`"));
        }
    };

    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = match client_ca {
        Some(file) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(read_certificates(&file)?);
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                .build()
                .map_err(|error| unusable_for_tls(&file, error))?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let private = PrivateKeyDer::from_pem_slice(Document::read(&key)?.text.as_bytes())
        .map_err(|error| unusable_for_tls(&key, error))?;
    let builder =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder
        .map_err(|error| Code::Internal.because(error))?
        .with_client_cert_verifier(verifier);
    let mut config = builder
        .with_single_cert(read_certificates(&cert)?, private)
        .map_err(|error| unusable_for_tls(&key, error))?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Some((Arc::new(config).into(), certificate_names(&cert)?)))
}
