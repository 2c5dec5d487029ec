//! A small MCP client over stdio, which can also send what no real client would.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, channel};

use serde_json::{Value, json};

use super::{Host, Process, TIMEOUT, eventually};

pub struct Client {
    pub server: Process,
    messages: Receiver<Value>,
    unclaimed: VecDeque<Value>,
    last_id: u64,
}

/// A tool's result.
#[derive(Debug)]
pub struct Reply(pub Value);

pub fn modern_meta() -> Value {
    json!({
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
        "io.modelcontextprotocol/clientInfo": { "name": "test", "version": "0" },
    })
}

impl Host {
    pub fn serve(&self) -> Client {
        Client::start(&mut self.cordon(["serve", "--root", &self.root]))
    }
}

impl Client {
    pub fn start(command: &mut Command) -> Self {
        let mut client = Self::uninitialized(command);
        client.initialize();
        client
    }

    pub fn uninitialized(command: &mut Command) -> Self {
        let mut server = Process::spawn(
            command
                .env("CORDON_LOG", "error")
                .stdin(Stdio::piped())
                .stdout(Stdio::piped()),
        );
        let output = BufReader::new(server.0.stdout.take().unwrap());
        let (sender, messages) = channel();
        std::thread::spawn(move || {
            output
                .lines()
                .try_for_each(|line| sender.send(serde_json::from_str(&line.unwrap()).unwrap()))
        });
        Self {
            server,
            messages,
            unclaimed: VecDeque::new(),
            last_id: 0,
        }
    }

    pub fn initialize(&mut self) {
        let params = json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": { "name": "test", "version": "0" } });
        assert_eq!(
            self.request("initialize", params)["result"]["protocolVersion"],
            "2025-06-18"
        );
        self.notify("notifications/initialized", json!({}));
    }

    pub fn send_line(&mut self, line: impl AsRef<[u8]>) {
        self.server
            .0
            .stdin
            .as_mut()
            .unwrap()
            .write_all(&[line.as_ref(), b"\n"].concat())
            .unwrap();
    }

    pub fn notify(&mut self, method: &str, params: Value) {
        self.send_line(json!({ "jsonrpc": "2.0", "method": method, "params": params }).to_string());
    }

    pub fn send(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        self.send_line(
            json!({ "jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params })
                .to_string(),
        );
        self.last_id
    }

    #[track_caller]
    pub fn receive(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            if let Some(position) = self.unclaimed.iter().position(&wanted) {
                return self.unclaimed.remove(position).unwrap();
            }
            self.unclaimed
                .push_back(self.messages.recv_timeout(TIMEOUT).unwrap());
        }
    }

    #[track_caller]
    pub fn request(&mut self, method: &str, params: Value) -> Value {
        let id = self.send(method, params);
        self.receive(|message| message["id"] == id)
    }

    pub fn begin(&mut self, tool: &str, arguments: Value) -> u64 {
        self.send(
            "tools/call",
            json!({ "name": tool, "arguments": arguments }),
        )
    }

    #[track_caller]
    pub fn finish(&mut self, id: u64) -> Reply {
        Reply(self.receive(|message| message["id"] == id)["result"].take())
    }

    #[track_caller]
    pub fn call(&mut self, tool: &str, arguments: Value) -> Reply {
        let id = self.begin(tool, arguments);
        self.finish(id)
    }

    /// Runs a script in the project.
    #[track_caller]
    pub fn exec(&mut self, script: &str) -> Value {
        self.call("exec", json!({ "script": script, "cwd": "project" }))
            .ok()
    }

    /// Runs a script in the project under review. It must succeed.
    #[track_caller]
    pub fn review(&mut self, script: &str) -> Value {
        let run = self
            .call(
                "exec",
                json!({ "script": format!("set -e; {script}"), "cwd": "project", "review": true }),
            )
            .ok();
        assert_eq!(run["exit_code"], 0, "{run:#}");
        run
    }

    /// Runs `before` in the project, and returns. `after` waits for [`Self::resume`].
    #[track_caller]
    pub fn begin_paused(&mut self, host: &Host, before: &str, after: &str) -> u64 {
        let script = format!(
            "{before}; touch .git/began; until rm .git/go 2> /dev/null; do sleep 0.02; done; {after}"
        );
        let call = self.begin("exec", json!({ "script": script, "cwd": "project" }));
        eventually("the run has begun", || {
            std::fs::remove_file(host.path(".git/began")).is_ok()
        });
        call
    }

    #[track_caller]
    pub fn resume(&mut self, host: &Host, call: u64) -> Value {
        host.write(".git/go", "");
        self.finish(call).ok()
    }

    /// Calls a tool that takes only the id of `run`.
    #[track_caller]
    pub fn on_job(&mut self, tool: &str, run: &Value) -> Reply {
        self.call(tool, json!({ "job_id": run["job_id"] }))
    }

    /// Starts a script in the project as a background job, and returns its id.
    #[track_caller]
    pub fn background(&mut self, script: &str) -> String {
        let run = self
            .call(
                "exec",
                json!({ "script": script, "cwd": "project", "wait": 0 }),
            )
            .ok();
        run["job_id"].as_str().unwrap().to_owned()
    }
}

impl Reply {
    #[track_caller]
    pub fn ok(mut self) -> Value {
        assert_eq!(self.0["isError"], false, "{:#}", self.0);
        let text: Value =
            serde_json::from_str(self.0["content"][0]["text"].as_str().unwrap()).unwrap();
        assert_eq!(text, self.0["structuredContent"]);
        self.0["structuredContent"].take()
    }

    #[track_caller]
    pub fn refused(self, code: &str, reason: &str) {
        let error = &self.0["structuredContent"]["error"];
        let message = error["message"].as_str().unwrap_or_default();
        assert!(
            self.0["isError"] == true && error["code"] == code && message.contains(reason),
            "wanted {code} {reason:?}: {:#}",
            self.0
        );
    }
}
