//! What the certificates that cordon issues say, so that strict verifiers take them.

use rcgen::{
    BasicConstraints, CertificateParams, DnType, Error, ExtendedKeyUsagePurpose, IsCa,
    KeyUsagePurpose,
};
use time::{Duration, OffsetDateTime};

const AUTHORITY_DAYS: i64 = 3650;
/// Apple's systems refuse a server certificate that lasts longer than 825 days.
const SERVER_DAYS: i64 = 820;

pub fn authority_parameters(common_name: &str) -> Result<CertificateParams, Error> {
    let mut params = parameters(&[], common_name, AUTHORITY_DAYS)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

pub fn server_parameters(names: &[String]) -> Result<CertificateParams, Error> {
    let mut params = parameters(names, "cordon server", SERVER_DAYS)?;
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    // Python 3.13 and later insist on it.
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

fn parameters(names: &[String], common_name: &str, days: i64) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(names)?;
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
