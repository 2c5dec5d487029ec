//! The server over stdio: the protocol, and the tools that run commands.

use serde_json::{Value, json};

use crate::support::{Client, Host, eventually, modern_meta};

#[test]
fn schemas_are_flat_and_every_tool_is_described() {
    fn check(schema: &Value) {
        assert!(schema["type"].is_string(), "{schema}");
        for key in [
            "$ref", "$defs", "$schema", "anyOf", "oneOf", "allOf", "format",
        ] {
            assert!(schema.get(key).is_none(), "{schema}");
        }
        let fields = schema["properties"]
            .as_object()
            .into_iter()
            .flat_map(|fields| fields.values());
        fields
            .chain(schema.get("items"))
            .chain(
                schema
                    .get("additionalProperties")
                    .filter(|inner| inner.is_object()),
            )
            .for_each(check);
    }
    let listing = Host::new().serve().request("tools/list", json!({}));
    let tools = listing["result"]["tools"].as_array().unwrap();
    assert!(tools.len() >= 15);
    for tool in tools {
        check(&tool["inputSchema"]);
        check(&tool["outputSchema"]);
        assert!(
            tool["description"].as_str().unwrap().len() > 40
                && tool["annotations"]["readOnlyHint"].is_boolean(),
            "{tool}"
        );
    }
}

#[test]
fn the_stateless_protocol_needs_no_handshake() {
    let host = Host::new();
    let mut client = Client::uninitialized(&mut host.cordon(["serve"]));
    let params =
        json!({ "name": "exec", "arguments": { "argv": ["pwd"] }, "_meta": modern_meta() });
    assert_eq!(
        client.request("tools/call", params)["result"]["structuredContent"]["stdout"],
        format!("{}\n", host.project)
    );
}

#[test]
fn a_malformed_message_gets_an_error_and_the_server_goes_on() {
    let host = Host::new();
    let mut client = Client::uninitialized(&mut host.cordon(["serve"]));
    client.notify("notifications/initialized", json!({}));
    client.initialize();
    let huge = "x".repeat(17 << 20);
    for (line, code, id) in [
        (b"{not json".to_vec(), -32700, Value::Null),
        (b"\xff\xfe".to_vec(), -32700, Value::Null),
        (br#"{"id": 70}"#.to_vec(), -32600, json!(70)),
        (
            format!(r#"{{"jsonrpc":"2.0","id":71,"method":"ping","params":{{"a":"{huge}"}}}}"#)
                .into_bytes(),
            -32600,
            json!(71),
        ),
        (
            format!(r#"{{"method":"ping","params":{{"a":"{huge}"}},"jsonrpc":"2.0","id":72}}"#)
                .into_bytes(),
            -32600,
            json!(72),
        ),
    ] {
        client.send_line(line);
        let reply = client.receive(|message| message.get("error").is_some());
        assert_eq!((&reply["error"]["code"], &reply["id"]), (&json!(code), &id));
    }
    assert_eq!(
        client.request("tools/call", json!({ "name": "absent" }))["error"]["code"],
        -32602
    );
    client.call("status", json!({})).ok();
}

#[test]
fn exec_passes_arguments_input_and_variables_as_they_are() {
    let host = Host::new();
    let argv = [
        "sh",
        "-c",
        "printf '%s|' \"$0\" \"$V\"; cat; exit 4",
        "$(x) 'y'",
    ];
    let run = host
        .serve()
        .call(
            "exec",
            json!({ "argv": argv, "stdin": "in", "env": { "V": "a b" }, "cwd": "~/Work" }),
        )
        .ok();
    assert_eq!(
        (&run["stdout"], &run["exit_code"]),
        (&json!("$(x) 'y'|a b|in"), &json!(4))
    );
}

#[test]
fn a_command_without_input_does_not_wait_or_take_the_servers() {
    let host = Host::new();
    let mut client = host.serve();
    assert_eq!(
        client.exec("cat; echo done > /dev/stdout")["stdout"],
        "done\n"
    );
    let unread = json!({ "argv": ["true"], "stdin": "x".repeat(1 << 20) });
    assert_eq!(client.call("exec", unread).ok()["exit_code"], 0);
}

#[test]
fn exec_reads_the_roots_and_writes_only_its_workspace() {
    let host = Host::new();
    host.write("~/Work/neighbour/file", "next door");
    let run = host
        .serve()
        .exec("cat ../neighbour/file; touch mine; touch ../neighbour/new");
    assert!(
        run["stdout"] == "next door" && run["stderr"].as_str().unwrap().contains("Read-only"),
        "{run}"
    );
    assert!(host.exists("mine"));
}

#[test]
fn bad_arguments_get_a_clear_error() {
    let host = Host::new();
    host.outside("ln -s /usr out").succeeds();
    let mut client = host.serve();
    for (arguments, code, reason) in [
        (json!({}), "invalid_argument", "either `argv` or `script`"),
        (
            json!({ "argv": ["true"], "script": "true" }),
            "invalid_argument",
            "either `argv` or `script`",
        ),
        (
            json!({ "argv": "true false" }),
            "invalid_argument",
            "argv: invalid type",
        ),
        (
            json!({ "script": "true", "cdw": "." }),
            "invalid_argument",
            "unknown field `cdw`",
        ),
        (
            json!({ "argv": ["echo", "a\0b"] }),
            "invalid_argument",
            "NUL",
        ),
        (
            json!({ "script": "true", "env": { "A=B": "" } }),
            "invalid_argument",
            "not the name of a variable",
        ),
        (
            json!({ "script": "true", "timeout": -1 }),
            "invalid_argument",
            "timeout",
        ),
        (
            json!({ "script": "true", "cwd": "absent" }),
            "not_found",
            "absent does not exist",
        ),
        (
            json!({ "script": "true", "cwd": "/usr" }),
            "access_denied",
            "outside the roots",
        ),
        (
            json!({ "script": "true", "cwd": "project/out" }),
            "access_denied",
            "outside the roots",
        ),
        (
            json!({ "script": "true", "profile": "online" }),
            "not_allowed",
            "not on offer",
        ),
        (
            json!({ "script": "#".repeat(4 << 20) }),
            "too_large",
            "128 KiB",
        ),
        (
            json!({ "argv": ["no-such-program"] }),
            "not_found",
            "can't run no-such-program",
        ),
    ] {
        client.call("exec", arguments).refused(code, reason);
    }
    assert_eq!(client.call("job_list", json!({})).ok()["jobs"], json!([]));
}

#[test]
fn a_caller_can_name_only_a_profile_on_offer() {
    let host = Host::new();
    host.config("[tools.exec]\nprofiles = ['readonly']\n[tools.file_write]\nenabled = false");
    let mut client = host.serve();
    let run = client
        .call(
            "exec",
            json!({ "script": "touch file", "profile": "readonly" }),
        )
        .ok();
    assert!(
        run["sandbox"]["profile"] == "readonly"
            && run["stderr"].as_str().unwrap().contains("Read-only")
    );
    client
        .call("file_write", json!({ "path": "f", "content": "" }))
        .refused("not_allowed", "switched file_write off");
}

#[test]
fn a_time_out_beyond_the_maximum_is_cut_and_the_result_says_so() {
    let host = Host::new();
    host.profile("command", "extends = 'command'\nlimits.max_timeout = 0.3");
    let run = host
        .serve()
        .call("exec", json!({ "script": "sleep 30", "timeout": 100 }))
        .ok();
    assert!(
        run["state"] == "timed_out"
            && run["notes"][0]
                .as_str()
                .unwrap()
                .contains("max_timeout of 0.3 s"),
        "{run}"
    );
}

#[test]
fn a_line_of_a_gibibyte_gives_a_bounded_result_in_bounded_memory() {
    let host = Host::new();
    host.profile("command", "extends = 'command'\nlimits.output = '8M'");
    let mut client = host.serve();
    client.exec("true");
    let before = client.server.peak_memory_bytes();
    let id = client.background(r"printf '\033[1mstart\377'; head -c 1G /dev/zero; printf end");
    eventually("the job ends", || {
        client
            .call("job_wait", json!({ "job_id": id, "wait": 30 }))
            .ok()["state"]
            == "exited"
    });
    let run = client.call("job_status", json!({ "job_id": id })).ok();
    let stdout = run["stdout"].as_str().unwrap();
    assert!(
        stdout.starts_with("start\u{fffd}")
            && stdout.ends_with("end")
            && stdout.len() < 11_000
            && run["truncated"] == true
    );
    assert!(client.server.peak_memory_bytes() < before + (16 << 20));
}

#[test]
fn system_run_uses_no_shell() {
    let host = Host::new();
    let mut client = host.serve();
    let mut run = |command: &str| client.call("system_run", json!({ "command": command }));
    assert_eq!(
        run(r#"echo 'a | b' "$(id)" *"#).ok()["stdout"],
        "a | b $(id) *\n"
    );
    run("echo a | wc").refused("invalid_argument", "use exec");
    run("echo 'a").refused("invalid_argument", "quotation");
    run(" ").refused("invalid_argument", "empty");
    run("rm file").refused("not_allowed", "list_allowed_commands");
    run("/bin/ls").refused("not_allowed", "not among");
    assert_eq!(
        client.call("list_allowed_commands", json!({})).ok()["commands"]
            .as_array()
            .unwrap()
            .len(),
        22
    );
}

#[test]
fn a_listed_name_is_never_looked_up_in_the_workspace() {
    let host = Host::new();
    host.script("bin/uname", "echo planted");
    host.script("uname", "echo planted");
    let path = format!(".:{}::/usr/bin:/bin", host.path("bin"));
    let mut client = Client::start(host.cordon(["serve"]).env("PATH", path));
    assert_eq!(
        client.call("exec", json!({ "argv": ["uname"] })).ok()["stdout"],
        "planted\n"
    );
    assert_eq!(
        client
            .call("system_run", json!({ "command": "uname" }))
            .ok()["stdout"],
        "Linux\n"
    );
}

#[test]
fn the_environment_can_replace_the_list_of_commands() {
    let host = Host::new();
    let mut client = Client::start(host.cordon(["serve"]).env("ALLOWED_COMMANDS", "true, id"));
    assert_eq!(
        client.call("list_allowed_commands", json!({})).ok(),
        json!({ "commands": ["id", "true"] })
    );
    client
        .call("system_run", json!({ "command": "ls" }))
        .refused("not_allowed", "not among");
}

#[test]
fn status_answers_while_fifty_long_commands_run() {
    let host = Host::new();
    // The server needs more descriptors than this. Its commands get the limit back.
    let mut command = host.command("sh");
    let mut client = Client::start(command.args(["-c", "ulimit -Sn 128; exec $CORDON serve"]));
    for number in 0..50 {
        client.begin(
            "exec",
            json!({ "script": format!("ulimit -n > {number}; exec sleep 100") }),
        );
    }
    eventually("all are running", || {
        (0..50).all(|number| {
            host.exists(&number.to_string()) && host.read(&number.to_string()) == "128\n"
        })
    });
    let status = client.call("status", json!({})).ok();
    assert_eq!(
        (
            &status["running_jobs"],
            &status["roots"],
            &status["layers"][1]
        ),
        (&json!(50), &json!([host.project]), &json!("landlock"))
    );
    assert!(status["memory"]["total_bytes"].as_u64() > Some(0));
}

#[test]
fn an_absent_agent_says_how_to_install_it() {
    let host = Host::new();
    host.config("agents.claude.program = '~/absent/claude'");
    let mut client = host.serve();
    client
        .call("claude_execute", json!({ "prompt": "hello" }))
        .refused("unavailable", "npm install -g @anthropic-ai/claude-code");
    client
        .call(
            "claude_execute",
            json!({ "prompt": "x".repeat((1 << 20) + 1) }),
        )
        .refused("too_large", "1 MiB");
    assert_eq!(
        client.call("status", json!({})).ok()["agents"]["claude"]["available"],
        false
    );
}
