//! Mixed calls from several clients, with services, terminals, requests, cancels, dropped
//! connections, time-outs and killed launchers.
//!
//! Each call must get its own answer or a clear error, and in the end the server must hold no more
//! than it did. `CORDON_SOAK_CALLS` sets the number of calls.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Value, json};

use crate::support::{
    Host, HttpServer, Reply, TIMEOUT, children_of, eventually, has_cgroup, status_of,
};

const CLIENTS: u8 = 6;
/// Enough to start the server's threads, and to fill the database's caches.
const WARM_UP_CALLS: usize = 800;
const ROUNDS: u8 = 9;
/// In the round with the second least growth. New peaks and SQLite's caches add in many rounds, and a
/// leak in all.
const MOST_BYTES_A_CALL: u64 = 4000;

thread_local! {
    /// How many launchers had been replaced when this client began its current piece of work.
    static REPLACED: Cell<usize> = const { Cell::new(0) };
}

struct Soak {
    server: HttpServer,
    host: Host,
    calls: AtomicUsize,
    /// Every launcher so far. The last may be dead already.
    launchers: Mutex<Vec<i32>>,
    /// How many launchers have been killed, and how many of those have been replaced.
    kills: [AtomicUsize; 2],
    tally: Mutex<BTreeMap<&'static str, usize>>,
}

#[derive(Debug, PartialEq)]
struct Holdings {
    /// What each leads to, without its number.
    descriptors: Vec<String>,
    processes: usize,
    cgroups: usize,
    running_jobs: Value,
}

impl Soak {
    fn pid(&self) -> i32 {
        self.server.process.0.id() as i32
    }

    fn count(&self, what: &'static str) {
        *self.tally.lock().unwrap().entry(what).or_default() += 1;
    }

    /// `None` if it fell victim to a launcher's death, and said so.
    fn call(&self, session: Option<&str>, tool: &str, arguments: Value) -> Option<Value> {
        self.calls.fetch_add(1, SeqCst);
        let result = match session {
            Some(session) => self
                .server
                .call_in_session(&[], session, tool, arguments)
                .result(),
            None => self.server.call_modern(&[], tool, arguments).result(),
        };
        let said = result["structuredContent"].to_string();
        if self.kills[0].load(SeqCst) > REPLACED.get()
            && [
                "killed from outside",
                "went away while it was starting",
                "was killed while",
                "has ended",
            ]
            .iter()
            .any(|words| said.contains(words))
        {
            self.count("victim");
            return None;
        }
        Some(Reply(result).ok())
    }

    fn play(&self, random: &mut TestRng, session: &str, file: &str) -> Option<&'static str> {
        REPLACED.set(self.kills[1].load(SeqCst));
        let word = format!("{:x}", random.next_u64());
        let code = random.next_u32() % 100;
        let moment = Duration::from_micros(random.next_u64() % 30_000);
        let own = code.is_multiple_of(2).then_some(session);
        let sleep = || json!({ "argv": ["sleep", "600"], "cwd": "project" });
        Some(match random.next_u32() % 200 {
            0..6 => {
                let port = 20_000 + self.calls.fetch_add(1, SeqCst) % 10_000;
                let script = format!("probe serve {port}");
                let service = self.call(
                    own,
                    "exec",
                    json!({ "script": script, "service": true, "cwd": "project" }),
                )?;
                let run = self.call(
                    own,
                    "exec",
                    json!({ "script": format!("probe talk {port}"), "cwd": "project" }),
                );
                self.call(own, "job_kill", json!({ "job_id": service["job_id"] }))?;
                assert_eq!(run?["stdout"], "served\n");
                "service"
            }
            6..12 => {
                let script = "read line; echo \"got $line\"";
                let run = self.call(
                    own,
                    "exec",
                    json!({ "script": script, "tty": true, "wait": 0 }),
                )?;
                let id = &run["job_id"];
                let typed = json!({ "job_id": id, "text": format!("{word}\n"), "wait": 0 });
                self.call(own, "job_input", typed)?;
                let run = self.call(own, "job_wait", json!({ "job_id": id }))?;
                assert_eq!(run["stdout"], format!("{word}\ngot {word}\n"));
                "terminal"
            }
            12..16 => self.deny_a_request(own)?,
            16..80 => {
                let script = format!("cat; echo {word} >&2; exit {code}");
                let run = self.call(
                    own,
                    "exec",
                    json!({ "script": script, "stdin": word, "cwd": "project" }),
                )?;
                assert_eq!(
                    json!([run["stdout"], run["stderr"], run["exit_code"]]),
                    json!([word, format!("{word}\n"), code]),
                    "{run}"
                );
                "exec"
            }
            80..110 => {
                self.call(own, "file_write", json!({ "path": file, "content": word }))?;
                assert_eq!(
                    self.call(own, "file_read", json!({ "path": file }))?["content"],
                    word
                );
                "file"
            }
            110..125 => {
                let run = self.call(
                    own,
                    "system_run",
                    json!({ "command": format!("echo {word}") }),
                )?;
                assert_eq!(
                    self.call(own, "job_output", json!({ "job_id": run["job_id"] }))?["content"],
                    format!("{word}\n")
                );
                "output"
            }
            125..140 => {
                let run = self.call(
                    own,
                    "exec",
                    json!({ "argv": ["sleep", "600"], "timeout": 0.001 + moment.as_secs_f64() }),
                )?;
                assert_eq!(run["state"], "timed_out", "{run}");
                "time-out"
            }
            140..155 => {
                let run = self.call(own, "exec", json!({ "argv": ["sleep", "600"], "wait": 0 }))?;
                let run = self.call(own, "job_kill", json!({ "job_id": run["job_id"] }))?;
                assert_eq!(run["state"], "killed", "{run}");
                "job_kill"
            }
            155..175 => {
                self.calls.fetch_add(1, SeqCst);
                let _connection = self.server.begin_modern(&[], "exec", sleep());
                std::thread::sleep(moment);
                "disconnect"
            }
            175..199 => {
                self.calls.fetch_add(1, SeqCst);
                let session = self.server.initialize("2025-11-25");
                let response = self.server.call_in_session(
                    &[("Connection", "close")],
                    &session,
                    "exec",
                    sleep(),
                );
                std::thread::sleep(moment);
                if code.is_multiple_of(2) {
                    self.server.notify(
                        &session,
                        "notifications/cancelled",
                        json!({ "requestId": 1 }),
                    );
                    response.text();
                }
                assert_eq!(
                    self.server
                        .send("DELETE", &[("Mcp-Session-Id", &session)], "")
                        .status,
                    202
                );
                "cancel"
            }
            _ => {
                self.kill_launcher();
                "launcher"
            }
        })
    }

    fn deny_a_request(&self, session: Option<&str>) -> Option<&'static str> {
        let script =
            r"printf 'CONNECT db.example.com:5432 HTTP/1.0\r\n\r\n' | probe talk ${HTTP_PROXY##*:}";
        let mut run = self.call(
            session,
            "exec",
            json!({ "script": script, "profile": "asking", "wait": 0 }),
        )?;
        while run["state"] == "running" && run.get("requests").is_none() {
            run = self.call(
                session,
                "job_wait",
                json!({ "job_id": run["job_id"], "wait": 0.02 }),
            )?;
        }
        let denied = self.host.cli([
            "request",
            "deny",
            run["requests"][0]["request_id"].as_str().unwrap(),
        ]);
        let run = self.call(session, "job_wait", json!({ "job_id": run["job_id"] }))?;
        denied.succeeds();
        assert!(run["stdout"].as_str().unwrap().contains("403"), "{run}");
        Some("request")
    }

    fn kill_launcher(&self) {
        let mut launchers = self.launchers.lock().unwrap();
        let old = *launchers.last().unwrap();
        self.kills[0].fetch_add(1, SeqCst);
        kill(Pid::from_raw(old), Signal::SIGKILL).unwrap();
        let new = || {
            children_of(self.pid())
                .into_iter()
                .find(|launcher| *launcher != old)
        };
        eventually("another launcher serves", || {
            self.call(None, "exec", json!({ "argv": ["true"] }))
                .is_some()
                && new().is_some()
        });
        launchers.extend(new());
        self.kills[1].fetch_add(1, SeqCst);
    }

    fn run(&self, seed: u8, calls: usize) {
        self.calls.store(0, SeqCst);
        let client = |number: u8| {
            let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed + number; 32]);
            let session = self.server.initialize("2025-06-18");
            while self.calls.load(SeqCst) < calls {
                self.play(&mut random, &session, &format!("project/file-{number}"))
                    .inspect(|what| self.count(what));
            }
            self.server
                .send("DELETE", &[("Mcp-Session-Id", &session)], "");
        };
        std::thread::scope(|scope| {
            (0..CLIENTS).for_each(|number| drop(scope.spawn(move || client(number))))
        });
    }

    fn cgroups(&self) -> usize {
        let table = fs::read_to_string(format!("/proc/{}/cgroup", self.pid())).unwrap();
        let prefixes: Vec<_> = self
            .launchers
            .lock()
            .unwrap()
            .iter()
            .map(|pid| format!("cordon-{pid}-"))
            .collect();
        let folders = table
            .lines()
            .map(|line| line.split_once(':').unwrap().1.replacen(':', "", 1));
        let entries = folders.flat_map(|folder| {
            fs::read_dir(
                Path::new("/sys/fs/cgroup").join(
                    folder
                        .trim_start_matches('/')
                        .trim_end_matches("supervisor"),
                ),
            )
        });
        let names = entries
            .flatten()
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into_owned());
        names
            .filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
            .count()
    }

    fn descriptors(&self) -> Vec<String> {
        let links = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap();
        let targets = links.flatten().flat_map(|link| fs::read_link(link.path()));
        let mut names = Vec::from_iter(
            targets.map(|target| target.to_string_lossy().replace(char::is_numeric, "")),
        );
        names.sort();
        names
    }

    /// What the server holds once it has come to rest. A reload has it drop its warm sandboxes.
    ///
    /// Work in the background can have a file open for a moment, so it looks again until there are at most
    /// `descriptors`. A leak would stay.
    fn holdings(&self, descriptors: usize) -> Holdings {
        let look = || {
            self.server.process.signal(Signal::SIGHUP);
            let running_jobs = self.call(None, "status", json!({})).unwrap()["running_jobs"].take();
            std::thread::sleep(Duration::from_millis(300));
            Holdings {
                descriptors: self.descriptors(),
                processes: children_of(self.pid())
                    .into_iter()
                    .map(|launcher| 1 + children_of(launcher).len())
                    .sum(),
                cgroups: self.cgroups(),
                running_jobs,
            }
        };
        let began = Instant::now();
        let mut before = look();
        loop {
            let now = look();
            if now == before
                && now.descriptors.len() <= descriptors
                && now.processes == 1
                && now.cgroups == 0
                && now.running_jobs == 0
            {
                return now;
            }
            assert!(
                began.elapsed() < TIMEOUT,
                "it does not come to rest with {descriptors} descriptors: {now:?}"
            );
            before = now;
        }
    }
}

#[test]
fn every_call_gets_its_own_answer_and_nothing_is_left_over() {
    let calls = std::env::var("CORDON_SOAK_CALLS").map_or(1200, |calls| calls.parse().unwrap());
    let host = Host::new().with_probe();
    host.config("rate.per_second = 0\ntools.exec.profiles = ['asking']");
    host.profile("asking", "extends = 'command'\nnetwork.ask = true");
    let token = host
        .cli(["token", "add", "test", "--access", "exec"])
        .succeeds()
        .to_owned();
    let mut command = host.cordon(["serve", "--root", &host.root, "--http", "127.0.0.1:0"]);
    // Each thread keeps some memory, and by default there is one for each core.
    command.env("TOKIO_WORKER_THREADS", "2");
    // Each thread's cache of freed blocks takes thousands of calls to fill, and would look like a leak.
    command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
    let server = HttpServer::start(&host, &mut command, &token);
    let launchers = server.process.children().into();
    let soak = Soak {
        host,
        server,
        launchers,
        calls: 0.into(),
        kills: Default::default(),
        tally: Mutex::default(),
    };
    let host = &soak.host;
    let memory = || status_of(soak.pid(), "RssAnon").unwrap();

    let job = soak
        .call(None, "exec", json!({ "argv": ["sleep", "600"], "wait": 0 }))
        .unwrap();
    assert_eq!(
        soak.cgroups() > 0,
        has_cgroup(),
        "the control: cgroups are seen while they are there"
    );
    soak.call(None, "job_kill", json!({ "job_id": job["job_id"] }));

    soak.run(0, WARM_UP_CALLS);
    let before = soak.holdings(usize::MAX);
    let mut memories = vec![memory()];
    let calls_a_round = calls / usize::from(ROUNDS);
    for round in 1..=ROUNDS {
        soak.run(round * CLIENTS, calls_a_round);
        soak.holdings(before.descriptors.len());
        memories.push(memory());
    }

    let tally = soak.tally.lock().unwrap();
    println!("{tally:?}\n{before:?}\nKiB after each round: {memories:?}");
    assert!(
        tally.keys().filter(|what| **what != "victim").count() == 11,
        "{tally:?}"
    );
    let mut growths = Vec::from_iter(
        memories
            .windows(2)
            .map(|pair| pair[1].saturating_sub(pair[0])),
    );
    growths.sort();
    assert!(growths[1] * 1024 < MOST_BYTES_A_CALL * calls_a_round as u64);
    assert!(
        !host
            .cli(["audit", "--json"])
            .succeeds()
            .contains(r#""running""#)
    );
    assert!(
        !host.read("/server.log").contains("ERROR"),
        "{}",
        host.read("/server.log")
    );
}
