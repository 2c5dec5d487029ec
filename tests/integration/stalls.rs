//! A client that is slow, silent or deaf is cut off in the end, and holds nobody else up meanwhile.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::{
    Host, HttpServer, Process, Reply, Response, TIMEOUT, eventually, modern_meta,
};

#[track_caller]
fn serves(server: &HttpServer, headers: &[(&str, &str)]) {
    let run = Reply(
        server
            .call_modern(headers, "exec", json!({ "argv": ["echo", "served"] }))
            .result(),
    )
    .ok();
    assert_eq!(run["stdout"], "served\n");
}

fn is_closed(mut stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    loop {
        match stream.read(&mut [0; 4096]) {
            Ok(1..) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
            _ => return true,
        }
    }
}

#[test]
fn strangers_are_bounded_in_number_and_time_and_keep_no_client_out() {
    let host = Host::new();
    let server = host.serve_http();
    let known = server.begin("GET", &[], "");
    known.peek(&mut [0]).unwrap();

    let openings = [
        "",
        "POST /mcp HTTP/1.1\r\nHost: local",
        "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n",
    ];
    let stranger = |opening: &&str| {
        let mut stream = TcpStream::connect(&server.address).unwrap();
        stream
            .write_all(opening.as_bytes())
            .map(|()| stream)
            .unwrap()
    };
    let mut strangers: Vec<_> = openings.iter().cycle().take(700).map(stranger).collect();
    strangers.push(server.begin("POST", &[("Authorization", "Bearer wrong")], "{}"));
    serves(&server, &[]);
    assert!(strangers.iter().filter(|stream| !is_closed(stream)).count() <= 512);

    // A byte now and then buys no time.
    eventually("all are closed", || {
        let _ = (&strangers[697]).write(b"x");
        strangers.iter().all(is_closed)
    });
    assert!(!is_closed(&known));
}

#[test]
fn a_handshake_that_never_ends_is_cut_off() {
    let host = Host::new();
    host.cli(["setup", "--root", &host.root]).succeeds();
    let server = HttpServer::start(
        &host,
        &mut host.cordon(["serve", "--http", "127.0.0.1:0"]),
        "",
    );
    let mut stream = TcpStream::connect(&server.address).unwrap();
    stream.write_all(b"\x16\x03\x01\x02\x00").unwrap();
    assert!(!is_closed(&stream));
    eventually("it is closed", || is_closed(&stream));
}

#[test]
fn a_body_that_trickles_is_refused_and_one_that_merely_pauses_is_not() {
    let host = Host::new();
    let server = host.serve_http();
    let mut trickling = server.begin("POST", &[("Content-Length", "1000000")], "{");
    let ping = r#"{"jsonrpc": "2.0", "id": 1, "method": "ping"}"#;
    let session = server.initialize("2025-06-18");
    let length = ping.len().to_string();
    let mut pausing = server.begin(
        "POST",
        &[("Mcp-Session-Id", &session), ("Content-Length", &length)],
        &ping[..9],
    );
    serves(&server, &[]);
    pausing.write_all(&ping.as_bytes()[9..]).unwrap();
    assert_eq!(Response::read(pausing).result(), json!({}));

    trickling
        .set_read_timeout(Some(Duration::from_millis(300)))
        .unwrap();
    eventually("it is answered", || {
        trickling.peek(&mut [0]).is_ok() || trickling.write(b" ").is_err()
    });
    trickling.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(Response::read(trickling).status, 408);
}

#[test]
fn large_bodies_that_stall_take_bounded_memory_and_hold_up_no_small_one() {
    let host = Host::new();
    let server = host.serve_http();
    serves(&server, &[]);
    let before = server.process.peak_memory_bytes();
    let most = vec![b' '; 15 << 20];
    let stall = || {
        let mut stream = server.begin("POST", &[("Content-Length", "16000000")], "");
        stream
            .set_write_timeout(Some(Duration::from_secs(1)))
            .unwrap();
        let _ = stream.write_all(&most);
        stream
    };
    let stalled = std::thread::scope(|scope| {
        [(); 12]
            .map(|()| scope.spawn(stall))
            .map(|thread| thread.join().unwrap())
    });
    serves(&server, &[]);
    assert!(server.process.peak_memory_bytes() < before + (120 << 20));

    drop(stalled);
    let write = json!({ "path": "file", "content": "x".repeat(1 << 20) });
    Reply(server.call_modern(&[], "file_write", write).result()).ok();
}

#[test]
fn one_tokens_connections_are_bounded_and_keep_no_other_out() {
    let host = Host::new();
    let server = host.serve_http();
    let other = format!(
        "Bearer {}",
        host.cli(["token", "add", "other", "--access", "exec"])
            .succeeds()
    );
    let mut open: Vec<_> = (0..1024).map(|_| server.send("GET", &[], "")).collect();
    assert!(open.iter().all(|response| response.status != 429));

    let refused = server.send("GET", &[("Connection", "close")], "");
    assert!(refused.status == 429 && refused.text().contains("1024 connections"));
    serves(&server, &[("Authorization", &other)]);
    open.pop();
    eventually("there is room again", || {
        server.send("GET", &[], "").status != 429
    });
}

#[test]
fn a_client_that_stops_reading_blocks_nobody_else() {
    let host = Host::new();
    host.write("large", "x".repeat(200_000));
    let server = host.serve_http();
    let read = json!({ "path": "project/large" });
    let session = server.initialize("2025-06-18");

    // Far more than the sockets' buffers take is asked for, in the very session that then goes on.
    let call = |id| json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": { "name": "file_read", "arguments": read } });
    let mut deaf = server.begin(
        "POST",
        &[("Mcp-Session-Id", &session)],
        &call(100).to_string(),
    );
    rustix::net::sockopt::set_socket_recv_buffer_size(&deaf, 64 << 10).unwrap();
    for id in 101..140 {
        let body = call(id).to_string();
        let HttpServer { address, token, .. } = &server;
        let head = format!(
            "POST /mcp HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\nMcp-Session-Id: {session}\r\n\
             Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\nContent-Length: {}",
            body.len()
        );
        write!(deaf, "{head}\r\n\r\n{body}").unwrap();
    }
    let answered = || {
        host.cli(["audit", "--json"])
            .succeeds()
            .matches("file_read")
            .count()
    };
    let mut counts = vec![0];
    eventually("the server waits for it to read", || {
        counts.push(answered());
        counts
            .last_chunk()
            .is_some_and(|&[earlier, .., now]: &[usize; 10]| earlier > 0 && earlier == now)
    });
    assert!(answered() < 40, "{counts:?}");

    serves(&server, &[]);
    assert_eq!(
        Reply(
            server
                .call_in_session(&[], &session, "file_read", read)
                .result()
        )
        .ok()["total_lines"],
        1
    );
}

#[test]
fn over_stdio_such_a_client_holds_up_neither_its_jobs_nor_a_stop() {
    let host = Host::new();
    host.write("large", "x".repeat(200_000));
    let mut server = Process::spawn(
        host.cordon(["serve"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null()),
    );
    let read = ("file_read", json!({ "path": "large" }));
    for (id, (name, arguments)) in [
        read.clone(),
        read,
        ("exec", json!({ "script": "sleep 1; seq 100000" })),
    ]
    .into_iter()
    .enumerate()
    {
        let params = json!({ "name": name, "arguments": arguments, "_meta": modern_meta() });
        let request =
            json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params });
        writeln!(server.0.stdin.as_mut().unwrap(), "{request}").unwrap();
    }
    eventually("the job has ended", || {
        host.cli(["job", "list", "--json"]).json()["jobs"][0]["state"] == "exited"
    });
    server.signal(Signal::SIGTERM);
    assert_eq!(server.exit_code(), Some(0));
}
