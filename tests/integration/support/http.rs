//! `cordon serve --http` on loopback, and bare HTTP requests to it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::{Value, json};

use super::{Host, Process, Reply, TIMEOUT, eventually, modern_meta};

pub struct HttpServer {
    pub process: Process,
    pub address: String,
    pub token: String,
}

/// Dropping it drops the connection.
pub struct Response {
    pub status: u16,
    headers: Vec<String>,
    body: BufReader<TcpStream>,
}

impl Host {
    pub fn serve_http(&self) -> HttpServer {
        let token = self
            .cli(["token", "add", "test", "--access", "exec"])
            .succeeds()
            .to_owned();
        HttpServer::start(
            self,
            &mut self.cordon(["serve", "--root", &self.root, "--http", "127.0.0.1:0"]),
            &token,
        )
    }
}

impl HttpServer {
    pub fn start(host: &Host, command: &mut Command, token: &str) -> Self {
        let log = host.path("/server.log");
        let process = Process::spawn(command.stderr(File::create(&log).unwrap()));
        let address = || {
            Some(
                fs::read_to_string(&log)
                    .unwrap()
                    .split_once("://")?
                    .1
                    .split_once("/mcp")?
                    .0
                    .to_owned(),
            )
        };
        eventually("the server listens", || address().is_some());
        Self {
            process,
            address: address().unwrap(),
            token: token.to_owned(),
        }
    }

    /// Each of `headers` replaces the usual one of its name. An empty value leaves that out.
    pub fn send(&self, method: &str, headers: &[(&str, &str)], body: &str) -> Response {
        Response::read(self.begin(method, headers, body))
    }

    /// Like `send`, but reads nothing.
    pub fn begin(&self, method: &str, headers: &[(&str, &str)], body: &str) -> TcpStream {
        let bearer = format!("Bearer {}", self.token);
        let length = body.len().to_string();
        let usual = [
            ("Host", self.address.as_str()),
            ("Authorization", &bearer),
            ("Content-Type", "application/json"),
            ("Accept", "application/json, text/event-stream"),
            ("Content-Length", &length),
        ];
        let all = usual
            .iter()
            .filter(|(name, _)| headers.iter().all(|(given, _)| given != name))
            .chain(headers);
        let head: String = all
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| format!("{name}: {value}\r\n"))
            .collect();
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        // The server may answer and close before it has read a body that it refuses.
        let _ = stream.write_all(format!("{method} /mcp HTTP/1.1\r\n{head}\r\n{body}").as_bytes());

        stream
    }

    /// Calls a tool as the holder of `token`.
    #[track_caller]
    pub fn call_as(&self, token: &str, tool: &str, arguments: Value) -> Reply {
        Reply(
            self.call_modern(
                &[("Authorization", &format!("Bearer {token}"))],
                tool,
                arguments,
            )
            .result(),
        )
    }

    pub fn call_modern(&self, headers: &[(&str, &str)], tool: &str, arguments: Value) -> Response {
        Response::read(self.begin_modern(headers, tool, arguments))
    }

    pub fn begin_modern(
        &self,
        headers: &[(&str, &str)],
        tool: &str,
        arguments: Value,
    ) -> TcpStream {
        let own = [
            ("MCP-Protocol-Version", "2026-07-28"),
            ("Mcp-Method", "tools/call"),
            ("Mcp-Name", tool),
        ];
        let params = json!({ "name": tool, "arguments": arguments, "_meta": modern_meta() });
        self.begin(
            "POST",
            &[&own, headers].concat(),
            &request("tools/call", params),
        )
    }

    /// Returns the session's id.
    pub fn initialize(&self, version: &str) -> String {
        let params = json!({ "protocolVersion": version, "capabilities": {}, "clientInfo": { "name": "test", "version": "0" } });
        let mut response = self.send("POST", &[], &request("initialize", params));
        assert_eq!(response.result()["protocolVersion"], version);
        let session = response.header("mcp-session-id").to_owned();
        self.notify(&session, "notifications/initialized", json!({}));
        session
    }

    pub fn notify(&self, session: &str, method: &str, params: Value) {
        let message = json!({ "jsonrpc": "2.0", "method": method, "params": params });
        assert_eq!(
            self.send("POST", &[("Mcp-Session-Id", session)], &message.to_string())
                .status,
            202
        );
    }

    /// The request's id is 1.
    pub fn call_in_session(
        &self,
        headers: &[(&str, &str)],
        session: &str,
        tool: &str,
        arguments: Value,
    ) -> Response {
        let headers = [&[("Mcp-Session-Id", session)], headers].concat();
        self.send(
            "POST",
            &headers,
            &request(
                "tools/call",
                json!({ "name": tool, "arguments": arguments }),
            ),
        )
    }
}

fn request(method: &str, params: Value) -> String {
    json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }).to_string()
}

impl Response {
    pub fn read(stream: TcpStream) -> Self {
        let mut body = BufReader::new(stream);
        let headers: Vec<_> = (&mut body)
            .lines()
            .map(Result::unwrap)
            .take_while(|line| !line.is_empty())
            .collect();
        Self {
            status: headers[0].split(' ').nth(1).unwrap().parse().unwrap(),
            headers,
            body,
        }
    }

    /// The rest of the body. The request must have asked to close the connection.
    #[track_caller]
    pub fn text(self) -> String {
        std::io::read_to_string(self.body).unwrap()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers
            .iter()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
            .unwrap()
    }

    /// The first answer in the body, be that JSON or a stream of events. The request must have
    /// asked to close the connection.
    #[track_caller]
    pub fn answer(self) -> Value {
        let text = self.text();
        let mut lines = text.lines().map(|line| line.trim_start_matches("data:"));
        let is_answer = |message: &Value| message.is_object() || message.is_array();
        lines
            .find_map(|line| serde_json::from_str(line).ok().filter(is_answer))
            .unwrap_or_else(|| panic!("no answer in {text:?}"))
    }

    /// Reads events up to the one that holds a result.
    #[track_caller]
    pub fn result(&mut self) -> Value {
        assert_eq!(self.status, 200);
        let lines = (&mut self.body).lines().map(Result::unwrap);
        let mut messages = lines
            .filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data:")?).ok());
        messages
            .find_map(|message| message.get("result").cloned())
            .unwrap()
    }
}
