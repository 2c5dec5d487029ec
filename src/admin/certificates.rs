//! A private certificate authority, and the server certificate that it signs.

use std::path::Path;

use cordon_policy::config::Document;
use cordon_policy::tls::{authority_parameters, server_parameters};
use rcgen::{Issuer, KeyPair};

use crate::api::{Code, Error, Result};
use crate::store::write_atomically;

/// Writes `server.pem` and `server.key` into `folder`. An authority that is there is kept, so
/// clients still trust it.
pub fn issue(folder: &Path, names: &[String]) -> Result<()> {
    let authority = folder.join("ca.pem");
    let authority_key = folder.join("ca.key");
    if !authority.exists() {
        let params = authority_parameters("cordon authority").map_err(failure)?;
        let key = KeyPair::generate().map_err(failure)?;
        write_atomically(&authority_key, &key.serialize_pem(), 0o600)?;
        write_atomically(
            &authority,
            &params.self_signed(&key).map_err(failure)?.pem(),
            0o644,
        )?;
    }
    let signer = KeyPair::from_pem(&Document::read(&authority_key)?.text).map_err(failure)?;
    let issuer =
        Issuer::from_ca_cert_pem(&Document::read(&authority)?.text, signer).map_err(failure)?;

    // Keeping the key means that the pair on disk matches at every moment.
    let key_file = folder.join("server.key");
    if !key_file.exists() {
        write_atomically(
            &key_file,
            &KeyPair::generate().map_err(failure)?.serialize_pem(),
            0o600,
        )?;
    }
    let key = KeyPair::from_pem(&Document::read(&key_file)?.text).map_err(failure)?;
    let params = server_parameters(names).map_err(failure)?;
    write_atomically(
        &folder.join("server.pem"),
        &params.signed_by(&key, &issuer).map_err(failure)?.pem(),
        0o644,
    )
}

fn failure(error: rcgen::Error) -> Error {
    Code::InvalidArgument.because(format_args!("can't make the certificate: {error}"))
}
