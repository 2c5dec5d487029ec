//! Each tool of the four servers that cordon stands in for, in that server's own shapes.

use std::process::Command;

use serde_json::{Value, json};

use crate::hosts::link;
use crate::support::{Client, Host, HttpServer, Reply, eventually};

fn drop_in(host: &Host, name: &str) -> Command {
    host.cordon(["serve", "--compat", name, "--root", &host.root])
}

fn names(listing: &Value) -> String {
    listing["tools"]
        .as_array()
        .unwrap()
        .iter()
        .map(|tool| tool["name"].as_str().unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}

#[track_caller]
fn text(client: &mut Client, tool: &str, arguments: Value) -> String {
    client.call(tool, arguments).0["content"][0]["text"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[test]
fn omarchy_serves_its_nine_tools_to_its_own_clients() {
    let host = Host::new();
    let token = "made-up $token#1";
    let second = host.write("/second/file", "").replace("/file", "");
    let settings = format!(
        "\u{feff}# mine\r\nexport OMARCHY_MCP_TOKEN = '{token}'\r\nPORT=0 # any\r\nOMARCHY_FILE_ROOTS=\"~: {second}\"\r\nXAI_API_KEY=made-up-key\r\n"
    );
    host.write("~/omarchy/.env", settings);
    for agent in ["claude", "codex", "hermes", "grok"] {
        host.profile(
            agent,
            &format!("files.write = ['$workspace']\nagent.program = '{agent}'"),
        );
        host.script(&format!("~/.local/bin/{agent}"), "exec sh");
    }
    let server = HttpServer::start(
        &host,
        host.cordon(["serve", "--compat", "omarchy"])
            .current_dir(host.path("~/omarchy")),
        token,
    );
    for (header, reason) in [
        ("", "missing Bearer token"),
        ("Bearer wrong", "invalid token"),
    ] {
        let refused = server.send(
            "POST",
            &[("Authorization", header), ("Connection", "close")],
            "{}",
        );
        assert_eq!(
            (refused.status, refused.text()),
            (401, format!(r#"{{"error":"Unauthorized: {reason}"}}"#))
        );
    }

    let post = |session: &str, method, params| {
        let message = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        server.send(
            "POST",
            &[("Accept", "*/*"), ("Mcp-Session-Id", session)],
            &message.to_string(),
        )
    };
    let greeting = json!({ "protocolVersion": "2026-07-28", "capabilities": {}, "clientInfo": { "name": "t", "version": "0" } });
    let mut greeted = post("", "initialize", greeting);
    assert_eq!(greeted.result()["serverInfo"]["name"], "omarchy-mcp");
    let session = greeted.header("mcp-session-id");
    let tools = post(session, "tools/list", json!({})).result();
    for tool in tools["tools"].as_array().unwrap() {
        assert_eq!(tool["outputSchema"]["required"], json!(["result"]));
    }
    let listed = names(&tools);
    assert_eq!(
        listed,
        "claude_execute codex_execute hermes_execute grok_execute system_run file_read file_write file_list status"
    );
    let raw = |name: &str, arguments| {
        post(
            session,
            "tools/call",
            json!({ "name": name, "arguments": arguments }),
        )
        .result()
    };
    let say = |name: &str, arguments| {
        raw(name, arguments)["content"][0]["text"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let ask = |name, arguments| serde_json::from_str::<Value>(&say(name, arguments)).unwrap();
    assert_eq!(
        (
            &raw("nonesuch", json!({}))["isError"],
            &raw("file_read", json!({}))["isError"]
        ),
        (&json!(true), &json!(true))
    );

    for agent in ["claude", "codex", "hermes", "grok"].map(|agent| format!("{agent}_execute")) {
        assert_eq!(
            say(
                &agent,
                json!({ "prompt": "pwd", "cwd": null, "timeout": 1 })
            ),
            host.home
        );
        assert!(
            say(&agent, json!({ "prompt": "echo bad >&2; exit 3" }))
                .ends_with("bad\n\n---\nExited 3")
        );
    }

    let written = ask(
        "file_write",
        json!({ "path": "new/é", "content": "1\n2\n" }),
    );
    assert_eq!(
        written,
        json!({ "ok": true, "path": host.path("~/new/é"), "mode": "overwrite", "bytes": 4 })
    );
    ask(
        "file_write",
        json!({ "path": "new/é", "content": "3\n", "mode": "append" }),
    );
    let page = json!({ "content": "2\n", "total_lines": 3, "offset": 1, "returned_lines": 1, "truncated": true });
    assert_eq!(
        ask(
            "file_read",
            json!({ "path": "~/new/é", "offset": 1, "limit": 1 })
        ),
        page
    );
    host.outside("ln -s ../Work ~/new/link").succeeds();
    let listing = ask("file_list", json!({ "path": "new" }));
    assert_eq!(
        (
            &listing["count"],
            &listing["entries"][0]["type"],
            &listing["entries"][1]["size"]
        ),
        (&json!(2), &json!("dir"), &json!(6))
    );
    for (tool, path, error) in [
        (
            "file_read",
            "/etc/passwd",
            "path must be under allowed roots",
        ),
        ("file_read", "absent", "File not found: absent"),
        ("file_read", "new", "Path is a directory: new"),
        ("file_list", "absent", "Directory not found: absent"),
        ("file_list", "new/é", "Not a directory: new/é"),
    ] {
        assert_eq!(
            ask(tool, json!({ "path": path })),
            json!({ "error": error })
        );
    }
    assert_eq!(
        ask("file_read", json!({ "path": "omarchy/.env" }))["error"],
        "File not found: omarchy/.env"
    );

    let run = |command: &str| ask("system_run", json!({ "command": command, "cwd": "Work" }));
    let echoed = run("echo #a > 'b c'");
    assert_eq!(
        (&echoed["ok"], &echoed["output"], &echoed["error"]),
        (&json!(true), &json!("#a > b c"), &Value::Null)
    );
    assert_eq!(run("ls absent")["error"], "exit code 2");
    assert_eq!(run(&format!("git init -q {second}/made"))["exit_code"], 0);
    assert_eq!(run(" ")["error"], "empty command");
    assert_eq!(run("rm x; y")["whitelist"].as_array().unwrap().len(), 23);
    assert!(
        run("echo ';'")["error"]
            .as_str()
            .unwrap()
            .starts_with("Shell metacharacters")
    );
    let status = ask("status", json!({}));
    assert_eq!(
        (
            &status["platform"],
            &status["claude_available"],
            &status["version"]
        ),
        (&json!("linux"), &json!(true), &json!("1.0.0"))
    );
    assert!(
        host.cli(["audit"])
            .succeeds()
            .contains("system_run not_allowed")
            && host.exists("/second/made")
    );

    host.cli(["serve", "--compat", "omarchy"])
        .exits(1)
        .fails_with("OMARCHY_MCP_TOKEN is not set");
}

#[test]
fn stoat_has_its_tools_inside_a_machine() {
    let near = Host::new();
    let far = Host::new();
    link(
        &near,
        &far,
        "allow_exec = true\n[hosts.local]\nagent_access = 'Observe'\n[hosts.plain]\nssh = 'vm.example.com'",
    );
    let mut client = Client::start(&mut drop_in(&near, "stoat"));
    assert_eq!(
        names(&client.request("tools/list", json!({}))["result"])
            .split(' ')
            .count(),
        19
    );
    let machines = client.call("list_vms", json!({})).ok()["vms"].take();
    assert_eq!(
        [0, 1, 2].map(|index| machines[index]["agent_access"].as_str().unwrap()),
        ["exec", "observe", "manage"]
    );
    let refused = client
        .call(
            "job_status",
            json!({ "vm": "plain", "job_id": "j-00000000" }),
        )
        .0;
    assert_eq!(
        refused["content"][0]["text"],
        r#"vm "plain" has agent_access = manage; needs exec"#
    );
    assert_eq!(
        refused["_meta"]["io.github.novusedge.stoat/error"]["code"],
        "access_denied"
    );

    let mut attempt = |tool: &str, mut arguments: Value| {
        arguments["vm"] = "far".into();
        client.call(tool, arguments)
    };
    let path = far.path("file");
    let usage = |reply: Reply| {
        reply.0["content"][1]["text"]
            .as_str()
            .unwrap()
            .contains("usage")
    };
    assert!(
        usage(attempt("stat", json!({ "path": "relative" })))
            && usage(attempt("stat", json!({ "path": path, "more": 1 })))
    );
    assert!(
        usage(attempt("svc", json!({ "name": "-x", "action": "stop" })))
            && usage(attempt("pkg_install", json!({ "packages": ["-x"] })))
    );
    assert!(usage(attempt("svc_status", json!({ "name": "-x" }))));
    assert_eq!(
        attempt(
            "write_file",
            json!({ "path": far.path("no/parent"), "content": "" })
        )
        .0["isError"],
        true
    );
    let mut call = |tool: &str, arguments| attempt(tool, arguments).ok();

    assert_eq!(
        call(
            "write_file",
            json!({ "path": path, "content": "one\n", "mode": "0750" })
        ),
        json!({ "stdout": "", "stderr": "", "exit_code": 0 })
    );
    call(
        "write_file",
        json!({ "path": path, "content": "two\n", "append": true }),
    );
    assert_eq!(
        call(
            "read_file",
            json!({ "path": path, "offset": 1, "max_bytes": 4 })
        ),
        json!({ "content": "ne\nt", "size": 8, "truncated": true })
    );
    let entry = call("stat", json!({ "path": path }));
    assert_eq!(
        (&entry["name"], &entry["type"], &entry["mode"]),
        (&json!(path), &json!("regular file"), &json!("81e8"))
    );
    assert_eq!(
        call("list_dir", json!({ "path": far.project }))["entries"][1],
        entry
    );
    assert_eq!(
        call("tail_log", json!({ "path": path, "unit": "x", "lines": 1 })),
        json!({ "lines": ["two"] })
    );
    assert!(
        call("ps", json!({}))["processes"]
            .as_array()
            .unwrap()
            .iter()
            .any(|process| process["pid"] == std::process::id())
    );

    let done = call(
        "exec",
        json!({ "argv": ["sh", "-c", "cat; seq 20000; echo $A >&2; exit 3"], "stdin": "in\n", "env": { "A": "b" } }),
    );
    assert_eq!(
        (
            done["stdout"].as_str().unwrap().lines().count(),
            &done["stderr"],
            &done["exit_code"]
        ),
        (20001, &json!("b\n"), &json!(3))
    );
    assert_eq!(
        call(
            "exec",
            json!({ "argv": ["sleep", "60"], "timeout_seconds": 1 })
        )["timed_out"],
        true
    );
    let job = call(
        "exec_bg",
        json!({ "argv": ["sh", "-c", "echo up; exec sleep 60"], "cwd": far.project }),
    )["job_id"]
        .take();
    let waited = call("job_wait", json!({ "job_id": job, "timeout_seconds": 1 }));
    assert_eq!(
        (&waited["timed_out"], &waited["state"]),
        (&json!(true), &json!("running"))
    );
    eventually("it is up", || {
        call("job_output", json!({ "job_id": job }))
            == json!({ "content": "up\n", "size": 3, "truncated": false })
    });
    assert_eq!(call("job_kill", json!({ "job_id": job }))["signaled"], true);
    assert_eq!(
        call("job_status", json!({ "job_id": job })),
        json!({ "job_id": job, "state": "exited", "exit_code": 143 })
    );
    let jobs = call("list_jobs", json!({}))["jobs"].take();
    assert_eq!(
        jobs.as_array()
            .unwrap()
            .iter()
            .find(|listed| listed["job_id"] == job)
            .unwrap()["argv"][2],
        "echo up; exec sleep 60"
    );

    link(&near, &far, "agent_access = 'manage'");
    let mut client = Client::start(&mut drop_in(&near, "stoat"));
    near.outside("head -c 700000 /dev/urandom > binary")
        .succeeds();
    let remote = far.path("binary");
    assert_eq!(
        client
            .call(
                "copy_to",
                json!({ "vm": "far", "local": near.path("binary"), "remote": remote })
            )
            .ok()["to_remote"],
        true
    );
    assert_eq!(
        client
            .call(
                "read_file",
                json!({ "vm": "far", "path": remote, "max_bytes": 99 })
            )
            .ok()["encoding"],
        "base64"
    );
    client
        .call(
            "copy_from",
            json!({ "vm": "far", "local": near.path("back"), "remote": remote }),
        )
        .ok();
    near.outside("cmp binary back").succeeds();
    assert!(
        near.cli(["audit"])
            .succeeds()
            .contains("stdio copy_from ok")
    );
}

#[test]
fn sympathy_answers_in_text() {
    let near = Host::new();
    let far = Host::new();
    link(&near, &far, "");
    let client = &mut Client::start(&mut drop_in(&near, "sympathy"));
    let mut exec = |command: &str, timeout: u64| {
        text(
            client,
            "vm_exec",
            json!({ "vm": "far", "command": command, "timeout": timeout }),
        )
    };
    assert_eq!(
        exec("printf %s $PWD; printf e >&2; exit 3", 60),
        format!("STDOUT:\n{}\nSTDERR:\ne\nEXIT CODE: 3", far.root)
    );
    assert_eq!(exec("true", 60), "EXIT CODE: 0");
    assert_eq!(exec(" ", 60), "ERROR: Command cannot be empty");
    assert_eq!(
        exec("sleep 60", 1),
        "ERROR: SSH command timed out after 1s on far"
    );
    let listed = text(client, "vm_list", json!({}));
    assert!(
        listed.starts_with(&format!("{:20} Status", "Name"))
            && listed.contains(&format!("{}\nfar ", "-".repeat(66)))
    );

    assert!(
        text(
            client,
            "vm_file_write",
            json!({ "vm": "far", "path": "project/f", "content": "text\n" })
        )
        .starts_with("Successfully")
    );
    assert!(
        text(
            client,
            "vm_file_write",
            json!({ "vm": "far", "path": "no/parent", "content": "" })
        )
        .starts_with("ERROR")
    );
    assert_eq!(
        text(
            client,
            "vm_file_read",
            json!({ "vm": "far", "path": "project/f" })
        ),
        "text\n"
    );
    assert!(
        text(client, "vm_file_read", json!({ "vm": "far", "path": "g" }))
            .starts_with("ERROR: Failed to read g from far: ")
    );

    let copy = |local: &str, remote: &str| json!({ "vm": "far", "local_path": local, "remote_path": remote });
    assert!(
        text(client, "vm_file_pull", copy("new/f", "project/f")).starts_with("Successfully pulled")
    );
    assert_eq!(
        text(client, "vm_file_push", copy("new/f", "project/g")),
        "Successfully pushed new/f -> far:project/g"
    );
    assert_eq!(far.read("g"), "text\n");
    assert!(
        text(client, "vm_file_push", copy("~/.gitconfig", "h")).starts_with("ERROR pushing file")
    );
    far.write("key", format!("ghp_{}", "a1".repeat(18)));
    assert!(
        text(client, "vm_file_pull", copy("key", "project/key")).contains("holds a secret")
            && !near.exists("../key")
    );
}

#[test]
fn command_server_honours_every_key_of_its_yaml() {
    let host = Host::new();
    for (name, size) in [
        ("a", 1),
        ("b", 1),
        ("large", 2000),
        ("private/key", 1),
        ("../other/file", 1),
    ] {
        host.write(name, "x".repeat(size));
    }
    let yaml = format!(
        "\u{feff}commands:\n  ls:\n    allowed_flags: [-l, -a]\n    max_entries: 2\n    description: Lists files\n    working_dir: {0}\n  \
         cat:\n    allowed_paths: ['{0}']\n    excluded_paths: [private, {0}/b]\n    max_file_size: 1KB\n  git-status:\n    allowed_flags: [-s]\n  pwd:\n",
        host.project
    );
    let mut command = drop_in(&host, "command-server");
    command
        .env(
            "COMMAND_CONFIG",
            host.write("/rules.yaml", yaml.replace('\n', "\r\n")),
        )
        .env("ALLOWED_COMMANDS", "ls, cat , git,echo");
    let line = |words: &str| {
        let words: Vec<_> = words.split(' ').collect();
        json!({ "command": words[0], "args": words[1..], "path": (words[0] != "ls").then_some(&host.project) })
    };
    assert!(
        text(
            &mut Client::start(&mut command),
            "execute_command",
            line("ls")
        )
        .contains("needs a person's consent")
    );

    host.config("tools.system_run.confirm = false");
    let client = &mut Client::start(&mut command);
    assert!(
        client.request("tools/list", json!({}))["result"]["tools"][0]["description"]
            .as_str()
            .unwrap()
            .contains("ls: Lists files")
    );
    assert_eq!(
        text(client, "list_allowed_commands", json!({})),
        r#"["cat","echo","git-status","ls"]"#
    );
    for (words, output) in [
        ("ls", "a\nb\n"),
        ("cat a", "x"),
        ("git status -s a", "?? a\n"),
        ("git-status -s a", "?? a\n"),
        ("echo -n 1", "1"),
    ] {
        assert_eq!(text(client, "check_command_allowed", line(words)), "true");
        assert_eq!(text(client, "execute_command", line(words)), output);
    }
    assert_eq!(
        client.call("execute_command", line("ls -la")).0["isError"],
        false
    );
    for (words, reason, is_foreseen) in [
        (
            "pwd",
            "Command 'pwd' is not in the allowed commands list",
            true,
        ),
        (
            "git push",
            "Argument 'push' is not allowed for command 'git': 'git push' is not in the allowed",
            true,
        ),
        (
            "echo a;b",
            "Invalid argument format: contains unsafe characters",
            true,
        ),
        (
            "ls -R",
            "Argument '-R' is not allowed for command 'ls'",
            true,
        ),
        ("cat large", "larger than max_file_size", true),
        ("cat private/key", "Permission denied", false),
        ("cat ../other/file", "No such file", false),
    ] {
        assert_eq!(
            text(client, "check_command_allowed", line(words)),
            (!is_foreseen).to_string(),
            "{words}"
        );
        let result = client.call("execute_command", line(words)).0;
        assert!(
            result["isError"] == true
                && result["content"][0]["text"]
                    .as_str()
                    .unwrap()
                    .contains(reason),
            "{result}"
        );
    }

    let log =
        client.request("resources/read", json!({ "uri": "audit://log" }))["result"]["contents"][0]
            ["text"]
            .take();
    let records: Vec<Value> = log
        .as_str()
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(
        (
            &records[2]["command"],
            &records[2]["arguments"],
            &records[2]["status"]
        ),
        (&json!("cat"), &json!(["a"]), &json!("success"))
    );
    assert!(
        records.last().unwrap()["status"] == "failed"
            && records.last().unwrap()["error"].is_string()
    );

    let built_in = &mut Client::start(&mut drop_in(&host, "command-server"));
    assert_eq!(
        [line("git status"), line("git log")].map(|line| text(
            built_in,
            "check_command_allowed",
            line
        )),
        ["true", "false"]
    );
}
