//! `file_transfer`, and its URLs.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use crate::support::{Host, HttpServer, Reply, Response, eventually};

fn ask(server: &HttpServer, path: &str, direction: &str) -> Reply {
    server.call_as(
        &server.token,
        "file_transfer",
        json!({ "path": path, "direction": direction }),
    )
}

fn url(server: &HttpServer, path: &str, direction: &str) -> String {
    ask(server, path, direction).ok()["url"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn begin(method: &str, url: &str, length: usize, body: &str) -> TcpStream {
    let (address, path) = url
        .strip_prefix("http://")
        .unwrap()
        .split_once('/')
        .unwrap();
    let mut stream = TcpStream::connect(address).unwrap();
    let head = format!(
        "{method} /{path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\nContent-Length: {length}"
    );
    let _ = stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes());
    stream
}

fn send(method: &str, url: &str, body: &str) -> Response {
    Response::read(begin(method, url, body.len(), body))
}

#[test]
fn a_url_works_once_and_is_never_logged() {
    let host = Host::new();
    let server = host.serve_http();
    for content in [
        "<script>sk</script>\n".repeat(100_000) + "sk",
        String::new(),
    ] {
        let up = url(&server, "project/new/page.html", "upload");
        assert_eq!(send("GET", &up, "").status, 405);
        assert_eq!(send("PUT", &up, &content).status, 200);
        assert_eq!(send("PUT", &up, "again").status, 404);
        assert!(host.read("new/page.html") == content);

        let down = url(&server, "project/new/page.html", "download");
        server
            .call_as(&server.token, "exec", json!({ "argv": ["echo", down] }))
            .ok();
        assert_eq!(send("HEAD", &down, "").status, 405);
        let response = send("GET", &down, "");
        assert_eq!(response.header("content-type"), "application/octet-stream");
        assert!(
            response
                .header("content-disposition")
                .starts_with("attachment")
        );
        assert!(response.text() == content);
        assert_eq!(send("GET", &down, "").status, 404);

        let records = host.cli(["audit", "--json"]).stdout + &host.read("/server.log");
        assert!(
            records.contains(r#""direction":"upload","url":"used""#),
            "{records}"
        );
        assert!(
            [up, down]
                .iter()
                .all(|url| !records.contains(&url[url.len() - 32..]))
        );
    }
}

#[test]
fn an_upload_that_breaks_off_changes_nothing() {
    let host = Host::new();
    host.write("d/file", "old");
    let server = host.serve_http();
    let stream = begin(
        "PUT",
        &url(&server, "project/d/file", "upload"),
        100,
        "half",
    );
    eventually("it is under way", || host.snapshot("d", true).len() == 2);
    assert_eq!(host.read("d/file"), "old");
    drop(stream);
    eventually("it is cleaned up", || {
        std::fs::read_dir(host.path("d")).unwrap().count() == 1
    });
    assert_eq!(host.read("d/file"), "old");
}

#[test]
fn it_is_no_way_around_a_guard_or_redaction() {
    let host = Host::new();
    host.config(&format!(
        "secrets.KEY.file = '{}'",
        host.write("/secret", "made-up-secret")
    ));
    host.profile(
        "base",
        "extends = 'base'\nfiles = { hide = ['$workspace/hidden'], protect = ['$workspace/kept'] }",
    );
    for name in ["hidden", "kept", "later", "swapped"] {
        host.write(name, "text");
    }
    host.write("key", "x".repeat((256 << 10) - 5) + "made-up-secret");
    let server = host.serve_http();
    ask(&server, "project/hidden", "download").refused("access_denied", "hidden");
    ask(&server, "project/kept", "upload").refused("access_denied", "read-only");
    ask(&server, "project/.git/config", "upload").refused("not_allowed", ".git");
    ask(&server, "project/key", "download").refused("not_allowed", "holds a secret");
    let wide = "\u{feff}made-up-secret"
        .encode_utf16()
        .flat_map(u16::to_le_bytes);
    host.write("wide", Vec::from_iter(wide));
    ask(&server, "project/wide", "download").refused("not_allowed", "holds a secret");
    ask(&server, "project", "download").refused("invalid_argument", "folder");
    ask(&server, "project", "upload").refused("invalid_argument", "folder");
    assert_eq!(
        send("GET", &url(&server, "project/kept", "download"), "").text(),
        "text"
    );
    assert_eq!(
        send("PUT", &url(&server, "project/key", "upload"), "[REDACTED]").status,
        409
    );
    assert!(host.read("key").ends_with("secret"));

    let [later, swapped] =
        ["project/later", "project/swapped"].map(|path| url(&server, path, "download"));
    host.outside("cp key later; ln -sf kept swapped").succeeds();
    assert_eq!(
        [later, swapped].map(|url| send("GET", &url, "").status),
        [403, 409]
    );
}

#[test]
fn it_obeys_the_token_and_the_settings_of_reading_and_writing() {
    let host = Host::new();
    host.write("file", "text");
    let mut server = host.serve_http();
    server.token = host.cli(["token", "add", "reader"]).succeeds().to_owned();
    ask(&server, "project/file", "upload").refused("access_denied", "manage");
    let down = url(&server, "project/file", "download");
    host.cli(["token", "revoke", "reader"]).succeeds();
    assert_eq!(send("GET", &down, "").status, 404);
    host.serve()
        .call(
            "file_transfer",
            json!({ "path": "project/file", "direction": "download" }),
        )
        .refused("unavailable", "HTTP");

    for (settings, open, closed, code) in [
        (
            "file_read.enabled = false",
            "upload",
            "download",
            "not_allowed",
        ),
        (
            "file_write.enabled = false",
            "download",
            "upload",
            "not_allowed",
        ),
        (
            "file_write.confirm = true",
            "download",
            "upload",
            "declined",
        ),
        (
            "file_write.profile = 'reviewed'",
            "download",
            "upload",
            "not_allowed",
        ),
    ] {
        let host = Host::new();
        host.write("file", "text");
        host.profile("reviewed", "extends = 'files'\nreview = true");
        host.config(&format!("tools.{settings}"));
        let server = host.serve_http();
        ask(&server, "project/file", open).ok();
        ask(&server, "project/file", closed).refused(code, "");
    }
}
