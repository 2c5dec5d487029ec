//! The authority under which the broker answers for the hosts that have a credential.
//!
//! Its key is never stored, and only this process's runs trust it.

use std::collections::HashMap;
use std::sync::LazyLock;

use parking_lot::Mutex;
use rcgen::{CertifiedIssuer, KeyPair};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::CertificateDer;

use super::parameters::{authority_parameters, server_parameters};
use crate::api::{Code, Error, Result};

/// A credential for `*.domain` lets a run name any number of hosts.
const MAX_SERVERS: usize = 256;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// A browser that is told to accept a certificate connects again, and wants the same one.
    servers: Mutex<HashMap<String, ServerConfig>>,
}

impl Authority {
    /// It is made at its first use.
    pub fn of_process() -> Result<&'static Self> {
        static AUTHORITY: LazyLock<Result<Authority>> = LazyLock::new(|| {
            let params = authority_parameters("cordon broker").map_err(failure)?;
            let key = KeyPair::generate().map_err(failure)?;
            Ok(Authority {
                issuer: CertifiedIssuer::self_signed(params, key).map_err(failure)?,
                servers: Mutex::default(),
            })
        });
        AUTHORITY.as_ref().map_err(Error::clone)
    }

    pub fn certificate(&self) -> &CertificateDer<'static> {
        self.issuer.der()
    }

    /// `host` is a name or an address, and `protocol` is as TLS names it.
    pub fn server_for(&self, host: String, protocol: &[u8]) -> Result<ServerConfig> {
        let mut servers = self.servers.lock();
        let mut config = match servers.get(&host) {
            Some(known) => known.clone(),
            None => self.new_server(host.clone())?,
        };
        if servers.len() < MAX_SERVERS {
            servers.insert(host, config.clone());
        }
        config.alpn_protocols = vec![protocol.to_vec()];
        Ok(config)
    }

    fn new_server(&self, host: String) -> Result<ServerConfig> {
        let key = KeyPair::generate().map_err(failure)?;
        let certificate = server_parameters(&[host])
            .and_then(|params| params.signed_by(&key, &self.issuer))
            .map_err(failure)?;
        ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(failure)?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], key.into())
            .map_err(failure)
    }
}

fn failure(error: impl std::error::Error) -> Error {
    Code::Internal.because(format_args!("can't make a certificate: {error}"))
}
