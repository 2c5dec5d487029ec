//! What the tests share: a scratch machine, MCP clients, and mocks on loopback.

mod host;
mod http;
mod mcp;
mod process;
mod pty;
mod web;

use std::time::{Duration, Instant};

pub use host::{Host, Outcome, binary, has_cgroup};
pub use http::{HttpServer, Response};
pub use mcp::{Client, Reply, modern_meta};
pub use process::{Process, children_of, status_of};
use proptest::test_runner::{Config, RngSeed, TestRunner};
pub use pty::Terminal;
pub use web::WebServer;

/// Generous, because the guest emulates its processor. Nothing waits this long unless it is
/// failing.
pub const TIMEOUT: Duration = Duration::from_secs(45);

/// Waits for something that sends no word when it happens.
#[track_caller]
pub fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(start.elapsed() < TIMEOUT, "it never happened that {what}");
        // Ever slower, so that asking a server stays within its rate limit.
        let pause = start.elapsed() / 20;
        std::thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(100)));
    }
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// Tries the same cases on every run.
pub fn seeded(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(1);
    TestRunner::new(Config {
        cases,
        rng_seed,
        max_shrink_iters: 100,
        failure_persistence: None,
        ..Config::default()
    })
}
