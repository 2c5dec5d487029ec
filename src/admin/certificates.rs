//! A private certificate authority, and the server certificate that it signs.

use std::path::Path;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use time::{Duration, OffsetDateTime};

use crate::config::Document;
use crate::store::write_atomically;
use crate::wire::{Code, Error, Result};

const AUTHORITY_DAYS: i64 = 3650;
/// Apple's systems refuse a server certificate that lasts longer than 825 days.
const SERVER_DAYS: i64 = 820;

/// Writes `server.pem` and `server.key` into `folder`. An authority that is there is kept, so
/// clients still trust it.
pub fn issue(folder: &Path, names: &[String]) -> Result<()> {
    let authority = folder.join("ca.pem");
    let authority_key = folder.join("ca.key");
    if !authority.exists() {
        let mut params = parameters(&[], "cordon authority", AUTHORITY_DAYS)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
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
    let mut params = parameters(names, "cordon server", SERVER_DAYS)?;
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    // Python 3.13 and later insist on it.
    params.use_authority_key_identifier_extension = true;
    write_atomically(
        &folder.join("server.pem"),
        &params.signed_by(&key, &issuer).map_err(failure)?.pem(),
        0o644,
    )
}

fn parameters(names: &[String], common_name: &str, days: i64) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names).map_err(failure)?;
    let now = OffsetDateTime::now_utc();
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    params.serial_number = Some((now.unix_timestamp_nanos() as u64).into());
    // A client's clock may be behind.
    params.not_before = now - Duration::days(1);
    params.not_after = now + Duration::days(days);
    Ok(params)
}

fn failure(error: rcgen::Error) -> Error {
    Code::InvalidArgument.because(format_args!("can't make the certificate: {error}"))
}
