//! The HTTP transport: tokens, names, sessions and set-up. TLS with a real client is in
//! tests/clients.

use std::io::Read;
use std::net::TcpStream;

use serde_json::json;

use crate::support::{Host, Outcome, TIMEOUT};

#[test]
fn a_request_needs_a_valid_token() {
    let host = Host::new();
    let server = host.serve_http();
    let status = |authorization: &str| {
        server.call_modern(&[("Authorization", authorization)], "status", json!({}))
    };
    assert_eq!(status(&format!("bearer  {}", server.token)).status, 200);
    for wrong in [
        "",
        "Bearer",
        "Bearer wrong",
        &server.token,
        &format!("Bearer {}0", server.token),
    ] {
        let response = status(wrong);
        assert_eq!(
            (response.status, response.header("www-authenticate")),
            (401, "Bearer")
        );
    }
    host.outside(&format!(
        "grep -r {} ~/.local/state {}",
        server.token,
        host.path("/server.log")
    ))
    .exits(1);
    host.outside("stat -c %a ~/.local/state/cordon")
        .succeeds_with("700");
}

#[test]
fn host_and_origin_must_be_the_servers_own() {
    let host = Host::new();
    let server = host.serve_http();
    let status = |name, value| {
        server
            .call_modern(&[(name, value)], "status", json!({}))
            .status
    };
    assert_eq!(
        [
            status("Host", "LOCALHOST:1"),
            status("Origin", "http://localhost:3000")
        ],
        [200; 2]
    );
    assert_eq!(
        [
            status("Host", "example.com"),
            status("Origin", "https://example.com"),
            status("Origin", "null")
        ],
        [403; 3]
    );
}

#[test]
fn every_protocol_with_sessions_works_and_a_session_is_its_owners_alone() {
    let host = Host::new();
    let server = host.serve_http();
    let other = format!(
        "Bearer {}",
        host.cli(["token", "add", "other", "--access", "exec"])
            .succeeds()
    );
    for version in ["2025-06-18", "2025-11-25"] {
        let session = server.initialize(version);
        assert_eq!(
            server
                .call_in_session(&[("Authorization", &other)], &session, "status", json!({}))
                .status,
            404
        );
        assert_eq!(
            server
                .send(
                    "DELETE",
                    &[("Authorization", &other), ("Mcp-Session-Id", &session)],
                    ""
                )
                .status,
            404
        );
        let result = server
            .call_in_session(
                &[],
                &session,
                "exec",
                json!({ "script": "sleep 0.2; echo hi" }),
            )
            .result();
        assert_eq!(result["structuredContent"]["stdout"], "hi\n");
    }
}

#[test]
fn a_bad_body_is_refused_and_the_server_goes_on() {
    let host = Host::new();
    let server = host.serve_http();
    assert_eq!(server.send("POST", &[], "{not json").status / 100, 4);
    assert_eq!(
        server.send("POST", &[], &" ".repeat((16 << 20) + 1)).status,
        413
    );
    let write = json!({ "path": "big", "content": "x".repeat(15 << 20) });
    assert_eq!(
        server.call_modern(&[], "file_write", write).result()["structuredContent"]["bytes"],
        15 << 20
    );
}

#[test]
fn a_connection_that_shows_no_token_is_closed() {
    let host = Host::new();
    let mut server = host.serve_http();
    let mut idle = TcpStream::connect(&server.address).unwrap();
    idle.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(server.call_modern(&[], "status", json!({})).status, 200);
    assert_eq!(idle.read(&mut [0]).unwrap(), 0);
    assert!(server.process.0.try_wait().unwrap().is_none());
}

#[test]
fn the_server_refuses_to_start_unprotected() {
    let host = Host::new();
    host.cli(["serve", "--http", "127.0.0.1:0"])
        .fails_with("never runs without a token");
    Outcome::of(
        host.cordon(["serve", "--http", "0.0.0.0:0"])
            .env("CORDON_SERVE_TOKEN", "made-up"),
    )
    .fails_with("needs TLS");
    host.config("http.cert = 'absent.pem'\nhttp.key = 'absent.key'");
    host.cli(["serve", "--http", "127.0.0.1:0"])
        .fails_with("absent.key");
}

#[test]
fn setup_keeps_what_is_there() {
    let host = Host::new();
    host.config("# mine\n[rate]\nburst = 7\n");
    assert_eq!(
        host.cli(["setup", "--json"]).json()["url"],
        "https://127.0.0.1:8911/mcp"
    );
    let first = host
        .cli(["setup", "--name", "vm.example.com", "--json"])
        .json();
    assert_eq!(
        [&first["url"], &first["listen"]],
        ["https://vm.example.com:8911/mcp", "[::]:8911"]
    );
    let authority = host.read("~/.config/cordon/tls/ca.pem");
    let config = host.read("~/.config/cordon/config.toml");
    assert!(
        config.contains("# mine") && config.contains("burst = 7") && config.contains("~/Work"),
        "{config}"
    );
    host.outside("stat -c %a ~/.config/cordon/tls/*.key")
        .succeeds_with("600\n600");

    assert_eq!(host.cli(["setup", "--json"]).json().get("token"), None);
    assert_eq!(
        (
            host.read("~/.config/cordon/tls/ca.pem"),
            host.read("~/.config/cordon/config.toml")
        ),
        (authority, config)
    );
    assert_eq!(
        host.cli(["token", "list", "--json"]).json()["tokens"][0]["access"],
        "exec"
    );
}

#[test]
fn setup_says_when_it_changes_what_a_server_offers() {
    let host = Host::new();
    assert_eq!(host.cli(["setup", "--json"]).json().get("notes"), None);
    let other = host.path("~/Other");
    let added = host.cli(["setup", "--root", &other, "--json"]).json();
    assert_eq!(added["roots"], json!([host.root, other]));
    assert!(added["notes"].to_string().contains("the earlier ones stay"));

    let host = Host::new();
    host.serve().exec("true");
    let moved = host.cli(["setup"]);
    assert!(
        moved
            .exits(0)
            .stderr
            .contains("the folder that it was started in"),
        "{moved:?}"
    );
}

#[test]
fn token_commands_check_their_input() {
    let host = Host::new();
    assert_eq!(
        host.cli(["token", "add", "laptop"])
            .succeeds()
            .lines()
            .count(),
        1
    );
    assert!(
        host.cli(["token", "list"])
            .succeeds()
            .contains("laptop  observe")
    );
    host.cli(["token", "add", "laptop"]).fails_with("already");
    host.cli(["token", "add", "a b"])
        .fails_with("can't be a token's name");
    host.cli(["token", "add", "x", "--tool", "exce"])
        .fails_with("the nearest is `exec`");
    host.cli(["token", "add", "x", "--tool", "exec"])
        .fails_with("--access exec");
    host.cli(["token", "revoke", "absent"])
        .fails_with("there is no token");
}
