//! Each stated limit, just below and far above, with cordon's memory and processor time capped.

use std::fs::File;
use std::io::Write;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Client, Host, HttpServer, Outcome, Reply, Response};

const MEBIBYTE: usize = 1 << 20;
const PAGE: usize = 256 << 10;

/// 256 MiB and two minutes, for each of its processes. What is far above a limit is larger than
/// that.
fn capped(host: &Host, arguments: &str) -> Command {
    let mut command = host.command("sh");
    command.args([
        "-c",
        &format!("ulimit -d 262144; ulimit -t 120; exec $CORDON {arguments}"),
    ]);
    command.env("TOKIO_WORKER_THREADS", "2");
    command
}

fn sparse(path: &str, bytes: u64) {
    File::options()
        .append(true)
        .create(true)
        .open(path)
        .unwrap()
        .set_len(bytes)
        .unwrap();
}

fn error_of(message: &Value) -> &str {
    message["error"]["message"]
        .as_str()
        .unwrap_or_else(|| panic!("{message}"))
}

#[test]
fn a_message_over_stdio() {
    let host = Host::new();
    let mut client = Client::start(&mut capped(&host, "serve"));
    let start = |id| {
        format!(
            r#"{{"jsonrpc":"2.0","id":"{id}","method":"tools/call","params":{{"name":"file_write","arguments":{{"path":"file","content":""#
        )
    };
    let content = "x".repeat(16 * MEBIBYTE - start("a").len() - 4);
    client.send_line(format!(r#"{}{content}"}}}}}}"#, start("a")));
    assert_eq!(
        Reply(client.receive(|message| message["id"] == "a")["result"].take()).ok()["bytes"],
        content.len()
    );

    for (id, times) in [("b", 1), ("c", 20)] {
        let input = client.server.0.stdin.as_mut().unwrap();
        input.write_all(start(id).as_bytes()).unwrap();
        (0..times).for_each(|_| input.write_all(content.as_bytes()).unwrap());
        client.send_line(r#"y"}}}"#);
        assert!(error_of(&client.receive(|message| message["id"] == id)).contains("16 MiB"));
    }
    assert_eq!(host.read("file").len(), content.len());
}

#[test]
fn a_message_over_http() {
    let host = Host::new();
    let token = host
        .cli(["token", "add", "test", "--access", "exec"])
        .succeeds()
        .to_owned();
    let server = HttpServer::start(
        &host,
        &mut capped(&host, "serve --http 127.0.0.1:0"),
        &token,
    );
    let content = "x".repeat(16 * MEBIBYTE - 400);
    let mut written = server.call_modern(
        &[],
        "file_write",
        json!({ "path": "file", "content": content }),
    );
    assert_eq!(Reply(written.result()).ok()["bytes"], content.len());

    let mut stream = server.begin("POST", &[("Content-Length", "10000000000")], "");
    assert!(
        (0..20).any(|_| stream.write_all(content.as_bytes()).is_err()),
        "it went on reading"
    );
    assert_eq!(Response::read(stream).status, 413);
    assert_eq!(
        server
            .send("POST", &[], &format!("[{}0]", "0,".repeat(4 * MEBIBYTE)))
            .status,
        413
    );
    Reply(server.call_modern(&[], "status", json!({})).result()).ok();
}

#[test]
fn the_values_of_a_message() {
    let host = Host::new();
    let mut client = Client::start(&mut capped(&host, "serve"));
    let argv = [vec!["sh", "-c", "echo $#"], vec!["x"; 99_000]].concat();
    assert_eq!(
        client.call("exec", json!({ "argv": argv })).ok()["stdout"],
        "98999\n"
    );
    let many = "0,".repeat(4 * MEBIBYTE);
    client.send_line(format!(r#"{{"jsonrpc":"2.0","id":"a","method":"tools/call","params":{{"name":"exec","arguments":{{"argv":[{many}0]}}}}}}"#));
    assert!(error_of(&client.receive(|message| message["id"] == "a")).contains("100,000"));
}

#[test]
fn a_prompt() {
    let host = Host::new();
    host.profile("mine", "[agent]\nprogram = 'mine'");
    host.script("~/.local/bin/mine", "wc -c");
    let mut client = Client::start(&mut capped(&host, "serve"));
    let mut prompt = |bytes| client.call("mine_execute", json!({ "prompt": "x".repeat(bytes) }));
    assert_eq!(
        prompt(MEBIBYTE).ok()["agent"]["answer"],
        MEBIBYTE.to_string()
    );
    prompt(MEBIBYTE + 1).refused("too_large", "1 MiB");
    prompt(15 * MEBIBYTE).refused("too_large", "1 MiB");

    sparse(&host.path("prompt"), 10 << 30);
    Outcome::of(&mut capped(&host, "agent mine - < prompt")).fails_with("1 MiB");
}

#[test]
fn a_config_and_a_profile() {
    for (name, start) in [
        ("config.toml", "rate.burst = 9\n"),
        ("profiles/command.toml", "extends = 'command'\n"),
    ] {
        let host = Host::new();
        let text = format!("{start}{}", "# remark\n".repeat(MEBIBYTE / 9 + 1));
        let file = host.write(&format!("~/.config/cordon/{name}"), &text[..MEBIBYTE]);
        Outcome::of(&mut capped(&host, "run echo ran")).succeeds_with("ran");
        for bytes in [MEBIBYTE as u64 + 1, 10 << 30] {
            sparse(&file, bytes);
            Outcome::of(&mut capped(&host, "run echo ran")).fails_with("limit of 1 MiB");
        }
    }
}

#[test]
fn the_depth_of_extends() {
    let host = Host::new();
    host.profile("p1", "extends = 'base'");
    (2..=1000).for_each(|depth| {
        drop(host.profile(&format!("p{depth}"), &format!("extends = 'p{}'", depth - 1)))
    });
    let run = |depth| {
        Outcome::of(&mut capped(
            &host,
            &format!("run --profile p{depth} echo ran"),
        ))
    };
    run(16).succeeds_with("ran");
    run(17).fails_with("16 deep");
    run(1000).fails_with("16 deep");
}

#[test]
fn a_page_of_a_file_and_of_output() {
    let host = Host::new();
    let mut client = Client::start(&mut capped(&host, "serve"));
    let size = |page: &Value| {
        (
            page["content"].as_str().unwrap().len(),
            page["truncated"] == true,
        )
    };

    let file = host.write("file", "x".repeat(PAGE - 1));
    let read = json!({ "path": "file", "limit": 4_000_000_000_u32 });
    assert_eq!(
        size(&client.call("file_read", read.clone()).ok()),
        (PAGE - 1, false)
    );
    host.write("file", "x".repeat(2 * PAGE));
    sparse(&file, 10 << 30);
    assert_eq!(size(&client.call("file_read", read).ok()), (PAGE, true));

    for (bytes, expected) in [(PAGE - 1, (PAGE - 1, false)), (32 * MEBIBYTE, (PAGE, true))] {
        let run = client
            .call(
                "exec",
                json!({ "script": format!("head -c {bytes} /dev/zero | tr '\\0' x") }),
            )
            .ok();
        let page = client
            .call(
                "job_output",
                json!({ "job_id": run["job_id"], "max_bytes": 4_000_000_000_u32 }),
            )
            .ok();
        assert_eq!(size(&page), expected);
    }
}

#[test]
fn a_listing() {
    let host = Host::new();
    let mut client = Client::start(&mut capped(&host, "serve"));
    for (entries, offset, count, truncated) in [
        (2000, 0, 2000, false),
        (30_001, 0, 2000, true),
        (30_001, 30_000, 1, false),
    ] {
        host.outside(&format!(
            "mkdir -p many; cd many; seq {entries} | xargs touch"
        ))
        .succeeds();
        let page = client
            .call("file_list", json!({ "path": "many", "offset": offset }))
            .ok();
        assert_eq!(
            [&page["count"], &page["truncated"]],
            [&json!(count), &json!(truncated)]
        );
    }
}

#[test]
fn running_and_waiting_jobs() {
    let host = Host::new();
    host.config("jobs = { max_running = 4, wait = 600 }\nrate.per_second = 0");
    let mut client = Client::start(&mut capped(&host, "serve"));
    let wait = json!({ "script": "until test -e go; do sleep 0.2; done" });
    (0..500).for_each(|_| _ = client.begin("exec", wait.clone()));

    // The refusals come while the eight are still held up.
    let mut next = || Reply(client.receive(|_| true)["result"].take());
    (8..500).for_each(|_| next().refused("busy", "max_running"));
    host.write("go", "");
    (0..8).for_each(|_| assert_eq!(next().ok()["exit_code"], 0));
}

#[test]
fn a_stdio_client_that_stops_reading_is_made_to_wait() {
    use std::io::{BufRead, BufReader, Write};
    use std::process::Stdio;
    use std::sync::atomic::{AtomicUsize, Ordering};

    const REQUESTS: usize = 400;
    let host = Host::new();
    host.write("large", "a line\n".repeat(35_000));
    let mut server = crate::support::Process::spawn(
        host.cordon(["serve"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped()),
    );
    let mut input = server.0.stdin.take().unwrap();
    let sent = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for id in 0..REQUESTS {
                let arguments = json!({ "path": "large", "limit": 35_000 });
                let params =
                    json!({ "name": "file_read", "arguments": arguments, "_meta": crate::support::modern_meta() });
                // Long enough that the pipe can't hold them all.
                writeln!(
                    input,
                    "{}{:2000}",
                    json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params }),
                    ""
                )
                .unwrap();
                sent.fetch_add(1, Ordering::Relaxed);
            }
        });
        let mut before = 0;
        crate::support::eventually("it takes no more", || {
            std::thread::sleep(std::time::Duration::from_secs(1));
            let now = sent.load(Ordering::Relaxed);
            std::mem::replace(&mut before, now) == now && now > 0
        });
        let peak = server.peak_memory_bytes();
        let answers = BufReader::new(server.0.stdout.take().unwrap())
            .lines()
            .take(REQUESTS);
        assert_eq!(
            answers
                .filter(|line| line.as_ref().unwrap().contains("a line"))
                .count(),
            REQUESTS
        );
        assert!(
            before < REQUESTS && peak < 160 << 20,
            "{before} requests, {peak} bytes"
        );
    });
}
