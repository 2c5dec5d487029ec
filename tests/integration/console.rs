//! Who gets into the console. Its pages, and OAuth's flow, are tested with a browser in
//! tests/clients.

use std::io::Write;
use std::net::TcpStream;

use serde_json::Value;

use crate::support::{Host, Response};

/// `request` is a method and a path.
fn send(origin: &str, request: &str, secret: &str, more: &str) -> Response {
    let address = origin.trim_start_matches("http://");
    let mut stream = TcpStream::connect(address).unwrap();
    let head = format!(
        "{request} HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {secret}\r\nConnection: close\r\n{more}\r\n"
    );
    stream.write_all(head.as_bytes()).unwrap();
    Response::read(stream)
}

/// The origin and the secret.
fn link(host: &Host) -> (String, String) {
    let printed = host.cli(["console", "--json"]).json();
    let (origin, secret) = printed["url"]
        .as_str()
        .unwrap()
        .split_once("/console#")
        .unwrap();
    (origin.into(), secret.into())
}

fn sign_in(origin: &str, link: &str) -> Option<String> {
    let answer: Value =
        serde_json::from_str(&send(origin, "POST /console/api/sign-in", link, "").text()).unwrap();
    answer["secret"].as_str().map(String::from)
}

#[test]
fn only_a_sign_in_opens_the_data_and_only_from_the_consoles_own_origin() {
    let host = Host::new();
    let _server = host.serve_http();
    let token = host
        .cli(["token", "add", "other", "--access", "exec"])
        .succeeds()
        .to_owned();
    let (origin, link) = link(&host);
    let status = |request, secret: &str, more| send(&origin, request, secret, more).status;
    for secret in ["", &token, &link] {
        for request in [
            "GET /console/api/jobs",
            "POST /console/api/actions",
            "GET /console/api/",
            "GET /console/api/other",
        ] {
            assert_eq!(status(request, secret, ""), 401, "{request}");
        }
    }
    assert_eq!(sign_in(&origin, &token), None);
    let secret = sign_in(&origin, &link).unwrap();
    assert_eq!(
        (sign_in(&origin, &link), sign_in(&origin, &secret)),
        (None, None)
    );

    let own = format!("Origin: {origin}\r\n");
    assert_eq!(status("GET /console/api/jobs", &secret, &own), 200);
    assert_eq!(
        status(
            "GET /console/api/jobs",
            &secret,
            "Origin: http://127.0.0.1:5173\r\n"
        ),
        403
    );
    assert_eq!(status("POST /mcp", &secret, ""), 401);
    assert_eq!(
        status("GET /.well-known/oauth-authorization-server", "", ""),
        404
    );
    host.cli(["console", "--sign-out"]).succeeds();
    assert_eq!(status("GET /console/api/jobs", &secret, ""), 401);
}

#[test]
fn a_link_lasts_ten_minutes_and_a_sign_in_thirty_days() {
    let host = Host::new();
    let _server = host.serve_http();
    let pass = |minutes: i64| {
        host.database()
            .execute(
                "UPDATE sign_ins SET expires = expires - ?",
                [minutes * 60_000],
            )
            .unwrap()
    };
    let (origin, early) = link(&host);
    let (_, late) = link(&host);
    pass(9);
    let secret = sign_in(&origin, &early).unwrap();
    pass(1);
    assert_eq!(sign_in(&origin, &late), None);
    for (minutes, status) in [(29 * 24 * 60, 200), (24 * 60, 401)] {
        pass(minutes);
        assert_eq!(
            send(&origin, "GET /console/api/jobs", &secret, "").status,
            status
        );
    }
}

#[test]
fn no_run_publishes_a_port_at_which_a_browser_is_signed_in() {
    let host = Host::new();
    let server = host.serve_http();
    let (origin, link) = link(&host);
    sign_in(&origin, &link).unwrap();
    drop(server);
    for port in [origin.rsplit(':').next().unwrap(), "8911"] {
        host.run(["--publish", port, "true"])
            .fails_with("is the console's");
    }
    let free = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    host.run(["--publish", &free.to_string(), "true"])
        .succeeds();
}
