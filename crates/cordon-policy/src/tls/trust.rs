//! The authorities that cordon trusts, in the forms that it and its runs need.

use std::sync::{Arc, LazyLock, OnceLock};

use pem::{EncodeConfig, LineEnding, Pem};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use sha1::{Digest, Sha1};

use super::authority::Authority;

static SYSTEM: LazyLock<Vec<CertificateDer<'static>>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

/// The system's authorities, and the operator's. Most runs need none, so they are read late.
#[derive(Default)]
pub struct Trust {
    added: Vec<CertificateDer<'static>>,
    store: OnceLock<Arc<RootCertStore>>,
}

/// The same certificates for OpenSSL and for Java.
pub struct TrustFiles {
    pub pem: Vec<u8>,
    pub keystore: Vec<u8>,
}

impl Trust {
    pub fn adding(added: Vec<CertificateDer<'static>>) -> Self {
        Self {
            added,
            ..Self::default()
        }
    }

    pub fn is_only_the_systems(&self) -> bool {
        self.added.is_empty()
    }

    pub fn store(&self) -> Arc<RootCertStore> {
        let make = || {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(SYSTEM.iter().chain(&self.added).cloned());
            store.into()
        };
        Arc::clone(self.store.get_or_init(make))
    }

    /// What a run is to trust: all of these, and the `broker` if it has credentials.
    pub fn files(&self, broker: Option<&Authority>) -> TrustFiles {
        let all: Vec<&[u8]> = SYSTEM
            .iter()
            .chain(&self.added)
            .chain(broker.map(Authority::certificate))
            .map(AsRef::as_ref)
            .collect();
        let blocks: Vec<_> = all
            .iter()
            .map(|der| Pem::new("CERTIFICATE", *der))
            .collect();
        let unix = EncodeConfig::new().set_line_ending(LineEnding::LF);
        TrustFiles {
            pem: pem::encode_many_config(&blocks, unix).into_bytes(),
            keystore: java_keystore(&all),
        }
    }
}

/// In the JKS format, the only one that every Java reads without a password.
fn java_keystore(certificates: &[&[u8]]) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED_CERTIFICATE: u32 = 2;
    const CREATED: u64 = 0;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();

    let mut store = MAGIC_AND_VERSION.to_vec();
    store.extend((certificates.len() as u32).to_be_bytes());
    for (alias, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&alias.to_string()));
        store.extend(CREATED.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend(*certificate);
    }
    // A checksum, for programs that do give Java's usual password. The phrase is the format's own.
    let password: Vec<u8> = "changeit"
        .encode_utf16()
        .flat_map(u16::to_be_bytes)
        .collect();
    let checksum = Sha1::digest([&password, &b"Mighty Aphrodite"[..], &store].concat());
    store.extend(checksum);
    store
}
