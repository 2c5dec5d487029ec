//! What the proxy makes of a request.

use std::net::SocketAddr;

use cordon_policy::config::{Host, Origin};
use futures_util::FutureExt;
use http::{HeaderValue, Request};

use super::fields;
use super::host_rules::HOST_WORDS;
use crate::net::{strip_hop_by_hop, target_of, vet};

const METHODS: [&str; 3] = ["CONNECT", "GET", "POST"];
const SCHEMES: [&str; 5] = ["", "", "http://", "HTTP://", "https://"];
/// What every name resolves to. Only the last is public.
const ANSWERS: [&str; 4] = ["127.0.0.1", "::ffff:10.0.0.2", "fe80::1", "203.0.113.7"];

/// The proxy reads the same host from a request as the `http` crate does, passes on no header that
/// was meant for itself, and would dial only what is listed. Nothing is resolved or dialled.
/// Returns whether there was a host.
pub fn proxy_requests(input: &[u8]) -> bool {
    let [choice, authority, path, connection] = fields(
        input,
        [
            &["a", "b", "c", "d", "e"],
            HOST_WORDS,
            &["/", "", "", "?", "#", "@example.org", "\\"],
            &["X-One", ",", " ", "close"],
        ],
    );
    let choice = choice.bytes().map(usize::from).sum::<usize>();
    let request = Request::builder()
        .method(METHODS[choice % METHODS.len()])
        .uri(format!(
            "{}{authority}{path}",
            SCHEMES[choice % SCHEMES.len()]
        ))
        .header("connection", &connection)
        .header("proxy-authorization", "made-up")
        .header("x-one", "1");
    let Ok(mut request) = request.body(()) else {
        return false;
    };
    strip_hop_by_hop(request.headers_mut());
    assert!(request.headers().keys().all(|name| name == "x-one"));
    if connection.is_ascii() {
        assert_eq!(
            request.headers().is_empty(),
            connection
                .split(',')
                .any(|name| name.trim().eq_ignore_ascii_case("x-one"))
        );
    }

    let Ok(target) = target_of(&request) else {
        return false;
    };
    let uri = request.uri();
    assert_eq!(
        uri.host().unwrap().parse().as_ref(),
        Ok(&target.host),
        "{uri}"
    );
    assert_eq!(
        target.port,
        uri.port_u16()
            .unwrap_or(if uri.scheme_str() == Some("http") {
                80
            } else {
                443
            }),
        "{uri}"
    );
    HeaderValue::try_from(
        Origin {
            tls: false,
            target: target.clone(),
        }
        .authority(),
    )
    .unwrap();

    let rules = ["*", "*.com:80", "10.0.0.1:80"].map(|rule| rule.parse().unwrap());
    let answers = match target.host {
        Host::Address(address) => vec![address],
        Host::Name(_) => ANSWERS.map(|answer| answer.parse().unwrap()).into(),
    };
    let resolution = async {
        Ok(answers
            .into_iter()
            .map(|address| SocketAddr::new(address, target.port))
            .collect())
    };
    for address in vet(&rules, &target, resolution)
        .now_or_never()
        .unwrap()
        .unwrap()
        .unwrap_or_default()
    {
        let is_private = match address {
            SocketAddr::V4(address) => {
                address.ip().is_private()
                    || address.ip().is_loopback()
                    || address.ip().is_link_local()
            }
            SocketAddr::V6(address) => {
                !(0x2000..0x4000).contains(&address.ip().segments()[0])
                    && address.ip().segments()[0] != 0x64
            }
        };
        assert!(
            [80, 443].contains(&address.port())
                && (!is_private || address.to_string() == "10.0.0.1:80"),
            "{uri}"
        );
    }
    true
}
