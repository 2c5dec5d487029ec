//! The proxy, listed loopback ports and the key relay, against servers that the tests start on
//! loopback.

use serde_json::json;

use crate::support::{Client, Host, Outcome, WebServer};

fn through_proxy(host: &Host, flags: &[&str], request: &str) -> Outcome {
    host.run(
        [
            flags,
            &[
                "sh",
                "-c",
                "printf \"$0\" | probe talk ${HTTP_PROXY##*:}",
                request,
            ],
        ]
        .concat(),
    )
}

fn get(address: &str) -> String {
    format!(
        "GET http://{address}/page?q HTTP/1.1\r\nHost: other.example.com\r\nProxy-Authorization: x\r\nConnection: close\r\n\r\n"
    )
}

#[test]
fn the_hosts_loopback_is_out_of_reach_unless_listed() {
    let host = Host::new().with_probe();
    let web = WebServer::start();
    let script = format!(r"printf 'GET / HTTP/1.0\r\n\r\n' | probe talk {}", web.port);
    host.inside(&script).fails_with("ECONNREFUSED");
    assert!(web.requests().is_empty());
    for rule in [web.address.clone(), format!("localhost:{}", web.port)] {
        assert!(
            host.run(["--allow-host", &rule, "sh", "-c", &script])
                .succeeds()
                .ends_with("hello")
        );
    }
    host.inside("tail -n +3 /proc/net/dev | grep -c ' lo:'; tail -n +2 /proc/net/route")
        .succeeds_with("1");
}

#[test]
fn plain_http_goes_to_the_listed_host_under_its_own_name() {
    let host = Host::new().with_probe();
    let web = WebServer::start();
    assert!(
        through_proxy(&host, &["--allow-host", &web.address], &get(&web.address))
            .succeeds()
            .ends_with("hello")
    );
    assert_eq!(
        web.requests(),
        [format!("get /page?q http/1.1\nhost: {}", web.address)]
    );
}

#[test]
fn connect_opens_a_tunnel() {
    let host = Host::new().with_probe();
    let web = WebServer::start();
    let request = format!(
        "CONNECT {} HTTP/1.1\r\n\r\nGET /inner HTTP/1.0\r\n\r\n",
        web.address
    );
    assert!(
        through_proxy(&host, &["--allow-host", &web.address], &request)
            .succeeds()
            .ends_with("hello")
    );
    assert_eq!(web.requests(), ["get /inner http/1.0"]);
}

#[test]
fn another_port_of_an_allowed_host_is_refused_by_name() {
    let host = Host::new().with_probe();
    let allowed = WebServer::start();
    let other = WebServer::start();
    let run = through_proxy(
        &host,
        &["--json", "--allow-host", &allowed.address],
        &get(&other.address),
    )
    .json();
    assert!(run["stdout"].as_str().unwrap().starts_with("HTTP/1.1 403"));
    assert_eq!(
        [&run["denials"][0]["kind"], &run["denials"][0]["target"]],
        ["network", &other.address]
    );
    assert!(
        through_proxy(&host, &[], &get(&other.address))
            .stderr
            .contains(&format!("--allow-host {}", other.address))
    );
    assert!(other.requests().is_empty());
}

#[test]
fn a_wildcard_does_not_reach_loopback() {
    let host = Host::new().with_probe();
    let web = WebServer::start();
    let outcome = through_proxy(
        &host,
        &["--allow-host", &format!("*:{}", web.port)],
        &get(&web.address),
    );
    assert!(
        outcome.stdout.contains("must itself be listed") && web.requests().is_empty(),
        "{outcome:?}"
    );
}

#[test]
fn the_proxy_refuses_what_is_no_proxy_request() {
    let host = Host::new().with_probe();
    for request in [
        "GET / HTTP/1.1\r\nConnection: close\r\n\r\n",
        "nonsense\r\n\r\n",
    ] {
        assert!(
            through_proxy(&host, &[], request)
                .stdout
                .starts_with("HTTP/1.1 400")
        );
    }
}

#[test]
fn the_relay_adds_the_key_that_the_sandbox_never_sees() {
    let host = Host::new().with_probe();
    let web = WebServer::start();
    let body = r#"cat > prompt; env > seen; cat /proc/*/environ >> seen
        for method in GET TRACE; do
            printf "$method http://example.com/v1/x HTTP/1.1\r\nx-api-key: $MY_KEY\r\nConnection: close\r\n\r\n" | probe talk ${MY_URL##*:} | tail -n 1
        done"#;
    let program = host.script("/tools/agent", body);
    let api = format!(
        "upstream = 'http://{}'\nurl_env = 'MY_URL'\nkeys = [{{ secret = 'MY_KEY', header = 'x-api-key' }}]",
        web.address
    );
    host.profile(
        "mine",
        &format!(
            "files.write = ['$workspace']\n[agent]\nprogram = '{program}'\n[agent.api]\n{api}"
        ),
    );

    let prompt = json!({ "prompt": "--a task", "cwd": "project" });
    host.serve()
        .call("mine_execute", prompt.clone())
        .refused("unavailable", "MY_KEY");
    let mut client = Client::start(
        host.cordon(["serve", "--root", &host.root])
            .env("MY_KEY", "made-up-key"),
    );
    let run = client.call("mine_execute", prompt).ok();

    assert_eq!(
        run["agent"],
        json!({ "answer": "hellocordon: the relay carries only API requests", "failed": false })
    );
    assert_eq!(
        web.requests(),
        [format!(
            "get /v1/x http/1.1\nx-api-key: made-up-key\naccept-encoding: identity\nhost: {}",
            web.address
        )]
    );
    assert_eq!(host.read("prompt"), "--a task");
    assert!(
        host.read("seen").contains("MY_KEY=placeholder")
            && !host.read("seen").contains("made-up-key")
    );
}
