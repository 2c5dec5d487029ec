//! A dev server in a run can be reached from the host and from its siblings, and from nowhere else.

use std::io::read_to_string;
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, Ordering};

use serde_json::json;

use crate::support::{Host, Process, eventually};

/// Below the ports that the kernel hands out, so that no other test gets it meanwhile.
fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let next =
        || 20_000 + (std::process::id() % 1000) as u16 * 10 + TAKEN.fetch_add(1, Ordering::Relaxed);
    std::iter::repeat_with(next)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

fn greeting(port: u16) -> String {
    TcpStream::connect(("127.0.0.1", port))
        .and_then(read_to_string)
        .unwrap_or_default()
}

#[test]
fn a_port_is_published_for_as_long_as_a_run_listens_on_it() {
    let host = Host::new().with_probe();
    let port = free_port();
    host.profile(
        "command",
        &format!("extends = 'command'\nnetwork.publish = [{port}]"),
    );
    host.write("../other/file", "");
    let mut client = host.serve();
    let talk = format!("probe talk {port} </dev/null");
    let earlier = client.background(&format!("until {talk} | grep served; do sleep 0.02; done"));

    for _ in 0..2 {
        let server = json!({ "job_id": client.background(&format!("probe serve {port}")) });
        eventually("the host reaches it", || greeting(port) == "served\n");
        eventually("the result says so", || {
            client.on_job("job_status", &server).ok()["published"] == json!([port])
        });
        assert_eq!(client.exec(&talk)["stdout"], "served\n");
        assert_eq!(
            client.call("job_wait", json!({ "job_id": earlier })).ok()["stdout"],
            "served\n"
        );
        host.inside(&talk).succeeds_with("served");

        let stranger = client
            .call(
                "exec",
                json!({ "script": format!("{talk} | grep served"), "cwd": "other" }),
            )
            .ok();
        assert_eq!(stranger["stdout"], "");
        assert_ne!(stranger["denials"][0]["kind"], "publish");
        host.run(["--profile", "readonly", "sh", "-c", &talk])
            .fails_with("ECONNREFUSED");

        assert_eq!(
            client.on_job("job_kill", &server).ok()["published"],
            json!([port])
        );
        assert_eq!(greeting(port), "");
    }
}

#[test]
fn a_port_in_use_is_a_clear_error_and_stays_out_of_reach() {
    let host = Host::new().with_probe();
    let port = free_port();
    let number = port.to_string();
    let owner = TcpListener::bind(("127.0.0.1", port)).unwrap();
    host.run(["--publish", &number, "true"])
        .exits(125)
        .fails_with(&format!("port {port} can't be published: it is in use"));

    host.profile(
        "web",
        &format!("extends = 'command'\nnetwork.publish = [{port}]"),
    );
    host.run(["--profile", "web", "probe", "serve", &number])
        .fails_with("EADDRINUSE")
        .fails_with("in use on the host");
    host.run(["--profile", "web", "probe", "talk", &number]);
    owner.set_nonblocking(true).unwrap();
    assert!(owner.accept().is_err());

    drop(owner);
    eventually("no fork of another test holds it", || {
        TcpListener::bind(("127.0.0.1", port)).is_ok()
    });
    let _run =
        Process::spawn(&mut host.cordon(["run", "--publish", &number, "probe", "serve", &number]));
    eventually("the host reaches it", || greeting(port) == "served\n");
}
