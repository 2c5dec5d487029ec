//! Throughput and memory.

use std::fs;

use std::time::{Duration, Instant};

use serde_json::json;

use crate::client::Piped;
use crate::machine::{Machine, TRUE, cordon, run, tools};
use crate::report::{milliseconds, quantile, race};

const IN_FLIGHT: usize = 8;
pub const GIBIBYTE: u64 = 1 << 30;

pub fn load() {
    let machine = Machine::lived_in("load");
    let span = Duration::from_secs(2);
    let mut client = Piped::cordon(&machine);
    // It takes the workspace's first checkpoint.
    client.call("exec", json!({ "argv": [TRUE] }));
    machine.shell("sync");
    let mut counts = [0, 0];
    for _ in 0..3 {
        let start = Instant::now();
        let spawn = || {
            std::iter::repeat_with(|| run(&mut machine.bubblewrap()))
                .take_while(|()| start.elapsed() < span)
                .count()
        };
        counts[0] += std::thread::scope(|scope| {
            [(); IN_FLIGHT]
                .map(|()| scope.spawn(spawn))
                .map(|it| it.join().unwrap())
        })
        .iter()
        .sum::<usize>();
        std::thread::sleep(span / 2);

        let start = Instant::now();
        let send = |client: &mut Piped| {
            client.send(
                "tools/call",
                json!({ "name": "exec", "arguments": { "argv": [TRUE] } }),
            )
        };
        (0..IN_FLIGHT).for_each(|_| send(&mut client));
        while start.elapsed() < span {
            client.receive();
            counts[1] += 1;
            send(&mut client);
        }
        (0..IN_FLIGHT).for_each(|_| drop(client.receive()));
        std::thread::sleep(span / 2);
    }
    let [theirs, ours] = counts.map(|count| count as f64 / (3 * span).as_secs_f64());
    println!(
        "calls a second: bubblewrap {theirs:.0}, cordon {ours:.0}, ratio {:.2}",
        ours / theirs
    );
}

/// An install, a build and a test suite, from the crates that cordon's own build has fetched.
pub fn build() {
    let machine = Machine::new("build");
    let rust = format!("{}/rust", tools());
    let top = env!("CARGO_MANIFEST_DIR");
    let cargo_home = std::env::var("CARGO_HOME").unwrap();
    let manifest =
        |needs: &str| format!("[package]\nname = 'app'\nedition = '2021'\n[dependencies]\n{needs}");
    machine.write(
        "Work/project/small/Cargo.toml",
        &manifest("serde_json = '1'"),
    );
    machine.write(
        "Work/project/large/Cargo.toml",
        &manifest("rustls = '0.23'\ntokio = '1'\nrustix = '1'"),
    );
    // Each is a program of its own.
    let test = "//! ```\n//! assert_eq!(serde_json::json!([1]).to_string(), \"[1]\");\n//! ```\n";
    machine.write("Work/project/small/src/lib.rs", &test.repeat(25));
    machine.write("Work/project/large/src/lib.rs", "");
    machine.shell(&format!("cp {top}/Cargo.lock small; cp {top}/Cargo.lock large; mkdir -p ~/.cargo/registry; cp -r {cargo_home}/registry/index {cargo_home}/registry/cache ~/.cargo/registry"));
    for (work, script) in [
        (
            "install",
            "cd large; cargo tree --offline; rm -r ~/.cargo/registry/src",
        ),
        ("build", "cd small; rm -rf target; cargo build --offline"),
        ("test suite", "cd small; cargo test --offline --doc"),
    ] {
        let script = format!("PATH={rust}/bin:$PATH; {script}");
        let shell = ["/bin/sh", "-ec", &script];
        let cordon = cordon();
        let confined = [&[&cordon, "run", "--read", &rust], &shell[..]].concat();
        race(
            9,
            &mut [
                (&format!("{work}, outside"), 1, &mut || {
                    run(&mut machine.command(&shell))
                }),
                (&format!("{work}, inside"), 1, &mut || {
                    run(&mut machine.command(&confined))
                }),
            ],
        );
    }
}

pub fn bulk() {
    let machine = Machine::new("bulk");
    let mut client = Piped::cordon(&machine);
    client.call("exec", json!({ "argv": [TRUE] }));
    let line = "test parser::tokens::a_quoted_word_keeps_its_spaces ... ok (0.004 s)";
    let script = format!("yes '{line}' | head -c 1G");
    let time = milliseconds(|| drop(client.call("exec", json!({ "script": script }))));
    println!(
        "1 GiB of output: {:.0} MB/s; the server's peak is {:.1} MB",
        GIBIBYTE as f64 / time / 1e3,
        megabytes(client.server.0.id(), "status", "VmHWM:")
    );
}

pub fn jobs() {
    let machine = Machine::new("jobs");
    let mut client = Piped::start(&mut machine.command(&[
        "/bin/sh",
        "-c",
        &format!("ulimit -Sn 1024; exec {} serve", cordon()),
    ]));
    client.call("status", json!({}));
    let launch = |_| {
        milliseconds(|| drop(client.call("exec", json!({ "argv": ["sleep", "300"], "wait": 0 }))))
    };
    let mut launches: Vec<_> = (0..1000).map(launch).collect();
    let first = quantile(&mut launches[..20], 0.5);
    let last = quantile(&mut launches[980..], 0.5);
    let mut statuses: Vec<_> = (0..300)
        .map(|_| {
            milliseconds(|| assert_eq!(client.call("status", json!({}))["running_jobs"], 1000))
        })
        .collect();
    println!(
        "1,000 jobs: {:.2} MB each",
        own_memory(client.server.0.id()) / 1000.0
    );
    println!(
        "launch, median of 20: first {first:.2} ms, last {last:.2} ms, ratio {:.2}",
        last / first
    );
    println!("status: p99 {:.2} ms", quantile(&mut statuses, 0.99));
}

pub fn idle() {
    let machine = Machine::new("idle");
    let mut clients = Vec::new();
    let mut starts: Vec<_> = (0..21)
        .map(|_| milliseconds(|| clients.push(Piped::cordon(&machine))))
        .collect();
    clients.truncate(1);
    clients[0].call("exec", json!({ "argv": [TRUE] }));
    let pid = clients[0].server.0.id();
    let busy = || {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        threads
            .flat_map(|thread| fs::read_to_string(thread.path().join("schedstat")))
            .map(|text| text.split(' ').next().unwrap().parse::<i64>().unwrap())
            .sum::<i64>()
    };
    std::thread::sleep(Duration::from_secs(1));
    let before = busy();
    std::thread::sleep(Duration::from_secs(3));
    println!(
        "first answer: median {:.1} ms, slowest {:.1} ms",
        quantile(&mut starts, 0.5),
        quantile(&mut starts, 1.0)
    );
    println!(
        "idle: {:.1} MB with its launcher and a warm sandbox, and {} ns of CPU in 3 s",
        own_memory(pid),
        busy() - before
    );
}

/// The PSS of the server, its launcher and every init, but not of the commands.
pub fn own_memory(server: u32) -> f64 {
    let children = |pid: &u32| {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let lists: String = threads
            .flat_map(|thread| fs::read_to_string(thread.path().join("children")))
            .collect();
        lists
            .split_whitespace()
            .map(|child| child.parse().unwrap())
            .collect::<Vec<u32>>()
    };
    let launchers = children(&server);
    let all = launchers
        .iter()
        .flat_map(children)
        .chain(launchers.clone())
        .chain([server]);
    all.map(|pid| megabytes(pid, "smaps_rollup", "Pss:")).sum()
}

pub fn megabytes(pid: u32, file: &str, label: &str) -> f64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    text.lines()
        .find_map(|line| {
            line.strip_prefix(label)?
                .split_whitespace()
                .next()?
                .parse::<f64>()
                .ok()
        })
        .unwrap()
        * 1024.0
        / 1e6
}
