//! Every request that has an id gets an answer with it, over stdio, HTTP and the bridge.

use serde_json::{Value, json};

use crate::connect::{bridge, serve};
use crate::support::{Client, Host};

/// `ask` sends one message and returns the next answer.
fn check(host: &Host, mut ask: impl FnMut(&str) -> Value) {
    // The id comes last, where the TypeScript SDK puts it.
    let call = |params: &str| {
        format!(r#"{{"method":"tools/call","params":{params},"jsonrpc":"2.0","id":7}}"#)
    };
    let write = |content: &str, more: &str| {
        call(&format!(
            r#"{{"name":"file_write","arguments":{{"path":"project/a","content":{content}}}{more}}}"#
        ))
    };

    host.write("a", "kept");
    let quoted = json!(r#"{"path":"project/a","content":"\ud83d"}"#);
    let deep = "[".repeat(200) + &"]".repeat(200);
    let many = format!("[{}0]", "0,".repeat(100_000));
    for (message, code, cause) in [
        (write(r#""cut \ud83d""#, ""), -32602, "arguments.content"),
        (write(r#""\ude00 cut""#, ""), -32602, "surrogate"),
        (
            call(&format!(r#"{{"name":"file_write","arguments":{quoted}}}"#)),
            -32602,
            "arguments",
        ),
        (
            call(r#"{"name":"status","arguments":5}"#),
            -32602,
            "arguments",
        ),
        (call("[1]"), -32602, "params"),
        (write("NaN", ""), -32700, "not JSON"),
        (write("1e999", ""), -32700, "not JSON"),
        (write("\"a\tb\"", ""), -32700, "not JSON"),
        (write(r#""\x""#, ""), -32700, "not JSON"),
        (write(&deep, ""), -32700, "not JSON"),
        (write(&many, ""), -32600, "100,000"),
        (
            r#"{"id":7,"method":"ping","params":{"a":"#.into(),
            -32700,
            "not JSON",
        ),
        (r#"{"id":7,"method":5}"#.into(), -32600, ""),
        (r#"{"id":7}"#.into(), -32600, ""),
    ] {
        let answer = ask(&message);
        let error = &answer["error"];
        assert!(
            answer["id"] == 7
                && error["code"] == code
                && error["message"].to_string().contains(cause),
            "{message:.200}: {answer}"
        );
    }
    assert_eq!(host.read("a"), "kept");

    for id in [json!(1.5), json!(u64::MAX), json!(true)] {
        let answer = ask(&json!({ "jsonrpc": "2.0", "id": id, "method": "ping" }).to_string());
        assert_eq!(
            [&answer["id"], &answer["error"]["code"]],
            [&id, &json!(-32600)]
        );
    }
    let batch = ask(r#"[{"id":1,"method":"ping"},{"method":"a"},{"method":"ping","id":"b"}]"#);
    assert_eq!([&batch[0]["id"], &batch[1]["id"]], [&json!(1), &json!("b")]);
    // This id is the server's own, so an answer with it would be taken for another request's.
    assert_eq!(ask(r#"{"id":7,"result":NaN}"#)["id"], Value::Null);

    let quoted = json!(r#"{"path":"project/a","content":"quoted"}"#);
    for (message, content) in [
        (
            write(
                r#""\ud83d\ude00 \\ud83d""#,
                r#","_meta":{"title":"\ud83d"}"#,
            ),
            r"😀 \ud83d",
        ),
        (
            call(&format!(r#"{{"name":"file_write","arguments":{quoted}}}"#)),
            "quoted",
        ),
        (
            write(
                r#""nulls""#,
                r#","_meta":{"progressToken":null},"requestState":null"#,
            ),
            "nulls",
        ),
    ] {
        let answer = ask(&message);
        assert_eq!(host.read("a"), content, "{answer}");
    }
    for message in [
        call(r#"{"name":"job_list","arguments":null,"_meta":null}"#),
        call(r#"{"name":"job_list","arguments":""}"#),
        call(r#"{"name":"job_list","arguments":[]}"#),
        call(&json!(r#"{"name":"job_list"}"#).to_string()),
        r#"{"jsonrpc":"2.0","id":7,"method":"tools/list","params":null}"#.into(),
        "\u{feff}{\"id\":7.0,\"method\":\"ping\",\"params\":[]}".into(),
    ] {
        let answer = ask(&message);
        let result = &answer["result"];
        assert!(
            answer["id"] == 7 && result.is_object() && result["isError"] != true,
            "{message}: {answer}"
        );
    }
}

fn check_lines(host: &Host, mut client: Client) {
    let mut ask = |line: &[u8]| {
        client.send_line(line);
        client.receive(|message| message.get("method").is_none())
    };
    let huge = "x".repeat(17 << 20);
    let id_in_the_middle =
        format!(r#"{{"params":{{"a":"{huge}"}},"id":8,"method":"{huge:.999}"}}"#);
    assert_eq!(ask(id_in_the_middle.as_bytes())["id"], 8);
    assert_eq!(ask(b"{\"method\":\"caf\xe9\",\"id\":9}")["id"], 9);
    check(host, |message| ask(message.as_bytes()));
}

#[test]
fn over_stdio() {
    let host = Host::new();
    check_lines(&host, host.serve());
}

#[test]
fn over_the_bridge() {
    let host = Host::new();
    let setup = host.cli(["setup", "--json"]).json();
    let (_server, url) = serve(&host, "127.0.0.1:0");
    let mut command = bridge(&host, &url, setup["token"].as_str().unwrap());
    check_lines(&host, Client::start(&mut command));
}

#[test]
fn over_http() {
    let host = Host::new();
    let server = host.serve_http();
    let session = server.initialize("2025-11-25");
    let close = ("Connection", "close");
    let ours = ("Mcp-Session-Id", session.as_str());
    check(&host, |message| {
        server.send("POST", &[close, ours], message).answer()
    });

    for (headers, status) in [
        (&[close, ours][..], 200),
        (&[close], 400),
        (&[close, ("Mcp-Session-Id", "gone")], 404),
        (&[close, ours, ("Accept", "text/html")], 406),
        (&[close, ours, ("Content-Type", "text/plain")], 415),
        (&[close, ours, ("MCP-Protocol-Version", "1")], 400),
    ] {
        let response = server.send(
            "POST",
            headers,
            r#"{"jsonrpc":"2.0","id":7,"method":"ping"}"#,
        );
        assert_eq!(
            (response.status, &response.answer()["id"]),
            (status, &json!(7))
        );
    }
}
