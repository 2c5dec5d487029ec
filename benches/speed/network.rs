//! What the ways out of a sandbox and into a service cost.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use serde_json::json;

use crate::client::{Piped, Server};
use crate::machine::{Machine, cordon};
use crate::report::race;
use crate::scale::{GIBIBYTE, megabytes, own_memory};

const ECHO: &str = "
import socket, sys, threading
def echo(peer):
    while data := peer.recv(64):
        peer.send(data)
listener = socket.create_server(('127.0.0.1', int(sys.argv[1])), backlog=1024)
while True:
    threading.Thread(target=echo, args=[listener.accept()[0]]).start()
";
/// Takes turns between a server in its own sandbox and the service.
const ROUND_TRIPS: &str = "
import socket, time
peers = [socket.create_connection(('127.0.0.1', port)) for port in [7001, 7000]]
times = [[], []]
for _ in range(10000):
    for peer, taken in zip(peers, times):
        start = time.perf_counter()
        peer.send(b'x'), peer.recv(1)
        taken.append((time.perf_counter() - start) * 1e3)
for name, taken in zip(['within a run', 'to a service'], map(sorted, times)):
    print(f'{name}: median {taken[5000]:.3f} ms, p99 {taken[9900]:.3f} ms', end='; ')
";
const MANY: &str = "
import socket, time
peers = [socket.create_connection(('127.0.0.1', 7000)) for _ in range(1000)]
[(peer.send(b'x'), peer.recv(1)) for peer in peers]
open('connected', 'w'), time.sleep(60)
";

pub fn all() {
    downloads();
    services();
}

fn downloads() {
    let machine = Machine::new("downloads");
    let source = TcpListener::bind("203.0.113.7:0").expect("this section needs benches/run");
    let address = source.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let block = vec![0; 1 << 20];
        for mut stream in source.incoming().flatten() {
            let _ = stream.read(&mut [0; 4096]);
            write!(
                stream,
                "HTTP/1.1 200 OK\r\nContent-Length: {GIBIBYTE}\r\n\r\n"
            )
            .unwrap();
            (0..1024).for_each(|_| stream.write_all(&block).unwrap());
        }
    });
    let serve =
        || Piped::start(&mut machine.command(&[&cordon(), "serve", "--allow-host", &address]));
    let download = |client: &mut Piped, flags: &str| {
        let script = format!("curl -sf {flags} -o /dev/null http://{address}/");
        client.call("exec", json!({ "script": script }));
    };
    let mut proxied = serve();
    let mut plain = serve();
    let medians = race(
        9,
        &mut [
            ("1 GiB, plain TCP", 1, &mut || {
                download(&mut plain, "--noproxy '*'")
            }),
            ("1 GiB, proxy", 1, &mut || {
                download(&mut proxied, "--proxytunnel")
            }),
        ],
    );
    for ((name, time), client) in medians.iter().zip([plain, proxied]) {
        println!(
            "{name}: {:.0} MB/s; the server's peak is {:.1} MB",
            GIBIBYTE as f64 / time / 1e3,
            megabytes(client.server.0.id(), "status", "VmHWM:")
        );
    }
}

fn services() {
    let machine = Machine::new("services");
    machine.write("Work/project/echo.py", ECHO);
    machine.write("Work/project/trips.py", ROUND_TRIPS);
    machine.write("Work/project/many.py", MANY);
    let mut client = Piped::cordon(&machine);
    let service = "ulimit -n 2048; python3 echo.py 7000";
    client.call("exec", json!({ "script": service, "service": true }));

    let cores = std::thread::available_parallelism().unwrap().get();
    for busy in [0, cores] {
        let spin = |_| {
            Server(
                machine
                    .command(&["/usr/bin/timeout", "60", "yes"])
                    .spawn()
                    .unwrap(),
            )
        };
        let _load: Vec<_> = (0..busy).map(spin).collect();
        let script = "python3 echo.py 7001 & sleep 1; python3 trips.py";
        let run = client.call("exec", json!({ "script": script }));
        println!(
            "round trip, {busy} cores busy: {}",
            run["stdout"].as_str().unwrap()
        );
    }

    let before = own_memory(client.server.0.id());
    client.call(
        "exec",
        json!({ "script": "ulimit -n 2048; python3 many.py", "wait": 0 }),
    );
    let is_connected = |_| {
        std::thread::sleep(Duration::from_millis(100));
        machine.project.join("connected").exists()
    };
    assert!((0..300).any(is_connected));
    println!(
        "1,000 open connections: {:.1} MB",
        own_memory(client.server.0.id()) - before
    );
}
