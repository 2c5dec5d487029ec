//! Loads the server's certificate and key, and the authority for client certificates.

use std::fmt::Display;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;
use x509_parser::extensions::GeneralName;

use crate::broker::Settings;
use crate::policy::Document;
use crate::wire::{Code, Error, Result, Timestamp};

/// The acceptor and the certificate's names, if the config asks for TLS.
pub fn load(settings: &Settings) -> Result<Option<(TlsAcceptor, Vec<String>)>> {
    let http = &settings.config.http;
    let path = |text: &Option<String>| text.as_ref().map(|text| settings.config.path(text, &settings.account));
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
            roots.add_parsable_certificates(certificates(&file)?);
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                .build()
                .map_err(|error| unusable(&file, error))?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let private =
        PrivateKeyDer::from_pem_slice(Document::read(&key)?.text.as_bytes()).map_err(|error| unusable(&key, error))?;
    let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| Code::Internal.because(error))?.with_client_cert_verifier(verifier);
    let mut config = builder.with_single_cert(certificates(&cert)?, private).map_err(|error| unusable(&key, error))?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Some((Arc::new(config).into(), certificate_names(&cert)?)))
}

/// The host names and addresses that the first certificate in `file` is for.
pub fn certificate_names(file: &Path) -> Result<Vec<String>> {
    let chain = certificates(file)?;
    let (_, certificate) = x509_parser::parse_x509_certificate(&chain[0]).map_err(|error| unusable(file, error))?;
    let extension = certificate.subject_alternative_name().map_err(|error| unusable(file, error))?;
    let name = |name: &GeneralName<'_>| match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(&[a, b, c, d]) => Some(IpAddr::from([a, b, c, d]).to_string()),
        GeneralName::IPAddress(bytes) => Some(IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_string()),
        _ => None,
    };
    Ok(extension.iter().flat_map(|extension| &extension.value.general_names).filter_map(name).collect())
}

pub fn certificate_expiry(file: &Path) -> Result<Timestamp> {
    let chain = certificates(file)?;
    let (_, certificate) = x509_parser::parse_x509_certificate(&chain[0]).map_err(|error| unusable(file, error))?;
    Ok(Timestamp(certificate.validity().not_after.timestamp() * 1000))
}

/// Never empty.
pub fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(Document::read(file)?.text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(chain) if chain.is_empty() => Err(unusable(file, "it holds no PEM certificate")),
        other => other.map_err(|error| unusable(file, error)),
    }
}

fn unusable(file: &Path, cause: impl Display) -> Error {
    Code::InvalidArgument.because(format_args!("can't use {} for TLS: {cause}", file.display()))
}
