//! Reads the certificates in a PEM file.

use std::fmt::Display;
use std::net::IpAddr;
use std::path::Path;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::extensions::GeneralName;

use super::document::Document;
use crate::api::{Code, Error, Result};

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
    Ok(match extension {
        Some(extension) => Vec::from_iter(extension.value.general_names.iter().filter_map(name)),
        // As from `openssl req -subj /CN=NAME`. OpenSSL's clients still accept that.
        None => {
            let common = certificate.subject().iter_common_name();
            let names = common.filter_map(|name| name.as_str().ok());
            let hosts = names.filter(|name| name.parse::<super::Host>().is_ok());
            hosts.map(String::from).collect()
        }
    })
}

/// In seconds since 1970.
pub fn certificate_expiry(file: &Path) -> Result<i64> {
    let chain = read_certificates(file)?;
    let (_, certificate) = x509_parser::parse_x509_certificate(&chain[0])
        .map_err(|error| unusable_for_tls(file, error))?;
    Ok(certificate.validity().not_after.timestamp())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_common_name_counts_only_without_other_names() {
        let names = |common: &str, others: &[String]| {
            let mut parameters = rcgen::CertificateParams::new(others).unwrap();
            parameters
                .distinguished_name
                .push(rcgen::DnType::CommonName, common);
            let certificate = parameters.self_signed(&rcgen::KeyPair::generate().unwrap());
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, certificate.unwrap().pem()).unwrap();
            certificate_names(file.path()).unwrap()
        };
        assert_eq!(names("vm.example.com", &[]), ["vm.example.com"]);
        assert_eq!(
            names("vm.example.com", &["a.example.com".into()]),
            ["a.example.com"]
        );
        assert!(names("My Own Server", &[]).is_empty());
    }
}
