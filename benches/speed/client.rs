//! MCP clients that add as little as they can to what is timed.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStdout, Command, Stdio};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::{Value, json};

use crate::machine::{Machine, cordon};

/// A child that is ended with TERM.
pub struct Server(pub Child);

pub struct Piped {
    pub server: Server,
    output: BufReader<ChildStdout>,
    id: u64,
}

/// One kept TLS connection, with protocol 2026-07-28.
pub struct Secure {
    stream: BufReader<StreamOwned<ClientConnection, TcpStream>>,
    token: String,
    pub server: Server,
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(self.0.id() as i32),
            nix::sys::signal::SIGTERM,
        );
        let _ = self.0.wait();
    }
}

impl Piped {
    /// For a program that answers each line with a line.
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Self {
            output: BufReader::new(child.stdout.take().unwrap()),
            server: Server(child),
            id: 0,
        }
    }

    pub fn start(command: &mut Command) -> Self {
        let mut this = Self::spawn(command);
        let client = json!({ "name": "bench", "version": "0" });
        this.send(
            "initialize",
            json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client }),
        );
        this.receive();
        this.write(json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }));
        this
    }

    pub fn cordon(machine: &Machine) -> Self {
        Self::start(&mut machine.command(&[&cordon(), "serve"]))
    }

    pub fn send(&mut self, method: &str, params: Value) {
        self.id += 1;
        self.write(json!({ "jsonrpc": "2.0", "id": self.id, "method": method, "params": params }));
    }

    pub fn receive(&mut self) -> Value {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        result_of(&line)
    }

    pub fn call(&mut self, tool: &str, arguments: Value) -> Value {
        self.send(
            "tools/call",
            json!({ "name": tool, "arguments": arguments }),
        );
        self.receive()
    }

    fn write(&mut self, message: Value) {
        self.server
            .0
            .stdin
            .as_mut()
            .unwrap()
            .write_all(format!("{message}\n").as_bytes())
            .unwrap();
    }
}

impl Secure {
    pub fn start(machine: &Machine) -> Self {
        let setup: Value =
            serde_json::from_str(&machine.shell(&format!("{} setup --json", cordon()))).unwrap();
        let mut server = Server(
            machine
                .command(&[&cordon(), "serve", "--http", "127.0.0.1:0"])
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        );
        let mut log = BufReader::new(server.0.stderr.take().unwrap())
            .lines()
            .map(Result::unwrap);
        let address = log
            .find_map(|line| Some(line.split_once("https://")?.1.replace("/mcp", "")))
            .unwrap();

        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_file(setup["ca"].as_str().unwrap()).unwrap())
            .unwrap();
        let config = ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let connection = ClientConnection::new(config.into(), "localhost".try_into().unwrap());
        let socket = TcpStream::connect(address).unwrap();
        socket.set_nodelay(true).unwrap();
        Self {
            stream: BufReader::new(StreamOwned::new(connection.unwrap(), socket)),
            token: setup["token"].as_str().unwrap().into(),
            server,
        }
    }

    pub fn call(&mut self, tool: &str, arguments: Value) -> Value {
        let meta = json!({
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {},
            "io.modelcontextprotocol/clientInfo": { "name": "bench", "version": "0" },
        });
        let params = json!({ "name": tool, "arguments": arguments, "_meta": meta });
        let body = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params })
            .to_string();
        let request = format!(
            "POST /mcp HTTP/1.1\r\nHost: localhost:{}\r\nAuthorization: Bearer {}\r\nContent-Type: application/json\r\n\
             Accept: application/json, text/event-stream\r\nMCP-Protocol-Version: 2026-07-28\r\nMcp-Method: tools/call\r\n\
             Mcp-Name: {tool}\r\nContent-Length: {}\r\n\r\n{body}",
            self.stream.get_ref().sock.peer_addr().unwrap().port(),
            self.token,
            body.len()
        );
        self.stream.get_mut().write_all(request.as_bytes()).unwrap();

        let mut lines = (&mut self.stream).lines().map(Result::unwrap);
        let head: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
        let Some(length) = head
            .iter()
            .find_map(|line| line.strip_prefix("content-length: "))
        else {
            let chunks: Vec<_> = lines.by_ref().take_while(|line| line != "0").collect();
            lines.next();
            return result_of(
                chunks
                    .iter()
                    .find_map(|line| line.strip_prefix("data: "))
                    .unwrap(),
            );
        };
        result_of(
            &std::io::read_to_string((&mut self.stream).take(length.parse().unwrap())).unwrap(),
        )
    }
}

fn result_of(message: &str) -> Value {
    let mut result = serde_json::from_str::<Value>(message).unwrap()["result"].take();
    let code = &result["structuredContent"]["exit_code"];
    assert!(
        result.is_object() && result["isError"] != true && (code.is_null() || code == 0),
        "{message}"
    );
    result["structuredContent"].take()
}
