//! Reads the certificates in a PEM file.

use std::fmt::Display;
use std::net::IpAddr;
use std::path::Path;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::extensions::GeneralName;

use super::document::Document;
use crate::wire::{Code, Error, Result, Timestamp};

/// The host names and addresses that the first certificate in `file` is for.
pub fn certificate_names(file: &Path) -> Result<Vec<String>> {
    let chain = read_certificates(file)?;
    let (_, certificate) = x509_parser::parse_x509_certificate(&chain[0])
        .map_err(|error| unusable_for_tls(file, error))?;
    let extension = certificate
        .subject_alternative_name()
        .map_err(|error| unusable_for_tls(file, error))?;
    let name = |name: &GeneralName<'_>| match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(&[a, b, c, d]) => Some(IpAddr::from([a, b, c, d]).to_string()),
        GeneralName::IPAddress(bytes) => {
            Some(IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_string())
        }
        _ => None,
    };
    Ok(extension
        .iter()
        .flat_map(|extension| &extension.value.general_names)
        .filter_map(name)
        .collect())
}

pub fn certificate_expiry(file: &Path) -> Result<Timestamp> {
    let chain = read_certificates(file)?;
    let (_, certificate) = x509_parser::parse_x509_certificate(&chain[0])
        .map_err(|error| unusable_for_tls(file, error))?;
    Ok(Timestamp(
        certificate.validity().not_after.timestamp() * 1000,
    ))
}

/// Never empty.
pub fn read_certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(Document::read(file)?.text.as_bytes())
        .collect::<Result<Vec<_>, _>>()
    {
        Ok(chain) if chain.is_empty() => Err(unusable_for_tls(file, "it holds no PEM certificate")),
        other => other.map_err(|error| unusable_for_tls(file, error)),
    }
}

pub fn unusable_for_tls(file: &Path, cause: impl Display) -> Error {
    Code::InvalidArgument.because(format_args!(
        "can't use {} for TLS: {cause}",
        file.display()
    ))
}
