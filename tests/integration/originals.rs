//! The answers that omarchy-mcp and mcp-command-server give to ordinary and mistaken calls. Their
//! drop-ins must give the same.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Client, Host, HttpServer};

const TOKEN: &str = "made-up-token";

struct Omarchy {
    server: HttpServer,
    host: Host,
}

impl Omarchy {
    fn new() -> Self {
        let host = Host::new();
        let mut command = host.cordon(["serve", "--compat", "omarchy"]);
        command.envs([
            ("OMARCHY_MCP_TOKEN", TOKEN),
            ("PORT", "0"),
            ("OMARCHY_USER_HOME", &host.project),
        ]);
        let server = HttpServer::start(&host, &mut command, TOKEN);
        Self { server, host }
    }

    /// The text, with `W` for the folder of the files.
    fn say(&self, tool: &str, arguments: Value) -> String {
        let result = self.server.call_as(TOKEN, tool, arguments).0;
        let text = result["content"][0]["text"].as_str().unwrap();
        if result["isError"] != true {
            assert_eq!(result["structuredContent"], json!({ "result": text }));
        }
        text.replace(&self.host.project, "W")
    }

    fn ask(&self, tool: &str, arguments: Value) -> Value {
        serde_json::from_str(&self.say(tool, arguments)).unwrap()
    }
}

#[test]
fn omarchy_reads_lines_as_python_does() {
    let omarchy = Omarchy::new();
    omarchy.host.write("five", "1\n2\n3\n4\n5\n");
    for (offset, limit, content, truncated) in [
        (json!(0), json!("2"), "1\n2\n", true),
        (json!("1"), json!(2.0), "2\n3\n", true),
        (json!(0), json!(true), "1\n", true),
        (json!(3), json!(1e20), "4\n5\n", false),
        (json!(-2), json!(2000), "4\n5\n", false),
        (json!(-2), json!(1), "4\n", true),
        (json!(-2), json!(2), "", true),
        (json!(-9), json!(2000), "1\n2\n3\n4\n5\n", false),
        (json!(0), json!(0), "", true),
        (json!(0), json!(-1), "1\n2\n3\n4\n", true),
        (json!(9), json!(2000), "", false),
    ] {
        let arguments = json!({ "path": "five", "offset": offset, "limit": limit });
        let page = omarchy.ask("file_read", arguments);
        assert_eq!(
            json!([page["content"], page["returned_lines"], page["truncated"]]),
            json!([content, content.lines().count(), truncated]),
            "{offset} {limit}"
        );
    }
    for (bytes, content, lines) in [
        (&b"a\r\nb\r\nc"[..], r"a\nb\nc", 3),
        (b"a\rb\r\rc\n", r"a\nb\n\nc\n", 4),
        (b"\xef\xbb\xbfx\n", r"\ufeffx\n", 1),
        (b"caf\xe9\n\xff\xfe", r"caf\ufffd\n\ufffd\ufffd", 2),
        ("é😀\x7f\x0c".as_bytes(), r"\u00e9\ud83d\ude00\u007f\f", 1),
        (b"\x89PNG\r\n\x1a\nxx", r"\ufffdPNG\n\u001a\nxx", 3),
        (b"", "", 0),
    ] {
        omarchy.host.write("file", bytes);
        assert_eq!(
            omarchy.say("file_read", json!({ "path": "file" })),
            format!(
                r#"{{"content": "{content}", "total_lines": {lines}, "offset": 0, "returned_lines": {lines}, "truncated": false}}"#
            )
        );
    }
}

#[test]
fn omarchy_keeps_a_large_answer_within_one_event() {
    let omarchy = Omarchy::new();
    let line = format!("{}\n", "é".repeat(500));
    omarchy.host.write("large", line.repeat(400) + "end");
    for (tool, arguments) in [
        ("file_read", json!({ "path": "large" })),
        ("system_run", json!({ "command": "cat large" })),
    ] {
        let result = omarchy.server.call_as(TOKEN, tool, arguments).0;
        assert!((900 << 10..1 << 20).contains(&result.to_string().len()));
    }
    let page = omarchy.ask("file_read", json!({ "path": "large" }));
    let returned = page["returned_lines"].as_u64().unwrap() as usize;
    assert!(page["content"] == line.repeat(returned) && page["truncated"] == true);
    let run = omarchy.ask("system_run", json!({ "command": "cat large" }));
    assert!(run["output"].as_str().unwrap().ends_with("é\nend"));

    let huge = omarchy.host.write("huge", "a\r\nb\r\n");
    let file = fs::File::options().write(true).open(huge).unwrap();
    file.set_len(65 << 20).unwrap();
    let arguments = json!({ "path": "huge", "offset": 1, "limit": 1 });
    assert_eq!(omarchy.ask("file_read", arguments)["content"], "b\n");
}

#[test]
fn omarchy_lists_writes_and_fails_as_the_original() {
    let omarchy = Omarchy::new();
    let make = "mkdir d; cd d; printf 22 >a; mkfifo fifo; touch -d @1700000000.25 a fifo
        ln -s a link; ln -s absent broken; ln -s loop loop";
    omarchy.host.outside(make).succeeds();
    let file =
        |name, size| json!({ "name": name, "type": "file", "size": size, "mtime": 1700000000.25 });
    let unknown = |name| json!({ "name": name, "type": "unknown", "size": 0, "mtime": 0 });
    assert_eq!(
        omarchy.ask("file_list", json!({ "path": "d" }))["entries"],
        json!([
            file("a", 2),
            unknown("broken"),
            file("fifo", 0),
            file("link", 2),
            unknown("loop")
        ])
    );
    assert_eq!(
        omarchy.say(
            "file_write",
            json!({ "path": "new", "content": "é😀", "mode": "" })
        ),
        r#"{"ok": true, "path": "W/new", "mode": "", "bytes": 2}"#
    );
    for (tool, path, error) in [
        (
            "file_read",
            "d/a/x",
            "[Errno 20] Not a directory: 'W/d/a/x'",
        ),
        ("file_read", "d/broken", "File not found: d/broken"),
        (
            "file_read",
            "d/loop",
            "[Errno 40] Too many levels of symbolic links: 'W/d/loop'",
        ),
        ("file_read", "a\0b", "cannot resolve path: a\0b"),
        ("file_list", "d/a/x", "Not a directory: d/a/x"),
        ("file_write", "d", "[Errno 21] Is a directory: 'W/d'"),
        ("file_write", "d/a/x", "[Errno 17] File exists: 'W/d/a'"),
        (
            "file_write",
            "d/a/x/y",
            "[Errno 20] Not a directory: 'W/d/a/x'",
        ),
    ] {
        let answer = omarchy.ask(tool, json!({ "path": path, "content": "" }));
        assert_eq!(answer, json!({ "error": error }));
    }
    assert_eq!(omarchy.say("nonesuch", json!({})), "Unknown tool: nonesuch");
    assert_eq!(
        omarchy.say("file_read", json!({ "limit": null })),
        "Error executing tool file_read: 2 validation errors for file_readArguments\n\
         path\n  Field required [type=missing]\n\
         limit\n  Input should be a valid integer [type=int_type]"
    );
}

#[test]
fn omarchy_runs_commands_as_the_original() {
    let omarchy = Omarchy::new();
    let host = &omarchy.host;
    host.script("mixed", "printf 0; printf 1 >&2; printf 2; printf 3 >&2");
    host.script("slow", "echo begun; exec sleep 60");
    host.write("red", "\x1b[31mred\x1b[0m \rb\r\n");
    let outcome = |arguments| {
        let run = omarchy.ask("system_run", arguments);
        json!([run["output"], run["exit_code"], run["error"]])
    };
    for (command, output) in [
        ("git -c alias.x=!./mixed x", "0123"),
        ("cat red", "red \rb"),
        (r#"echo 'a  b' "c\"\d" e\ f"#, r#"a  b c"\d e f"#),
        ("echo a\r\nb * ~", "a b * ~"),
        ("echo a\\\nb", "a\nb"),
    ] {
        assert_eq!(
            outcome(json!({ "command": command })),
            json!([output, 0, null])
        );
    }
    assert_eq!(
        outcome(json!({ "command": "git -c alias.x=!./slow x", "timeout": 1 })),
        json!(["Command timed out after 5s ()", -1, "timeout"])
    );
    for (command, cwd, error) in [
        (
            "grok",
            "",
            "Command not found: [Errno 2] No such file or directory: 'grok'",
        ),
        (
            "pwd",
            "x",
            "Command not found: [Errno 2] No such file or directory: 'W/x'",
        ),
        ("pwd", "red", "[Errno 20] Not a directory: 'W/red'"),
        ("echo a\0b", "", "embedded null byte"),
    ] {
        assert_eq!(
            outcome(json!({ "command": command, "cwd": cwd })),
            json!([error, -1, error])
        );
    }
    assert_eq!(
        omarchy.say("system_run", json!({ "command": "echo 'a" })),
        "Error executing tool system_run: No closing quotation"
    );
    assert!(omarchy.say("system_run", json!({ "command": "rm" })).starts_with(
        r#"{"error": "Command 'rm' is not in the whitelist", "whitelist": ["git", "python3", "ls""#
    ));
    assert_eq!(
        omarchy.say("claude_execute", json!({ "prompt": "x" })),
        "Command not found: [Errno 2] No such file or directory: 'claude'\n\n---\nExited -1"
    );
}

#[test]
fn omarchy_answers_at_any_address_but_not_to_a_web_page() {
    let omarchy = Omarchy::new();
    let status = |headers: &[(&str, &str)]| {
        omarchy
            .server
            .call_modern(headers, "status", json!({}))
            .status
    };
    assert_eq!(status(&[("Host", "192.0.2.5:8911")]), 200);
    assert_eq!(status(&[("Host", "other.example.com")]), 403);
    assert_eq!(
        status(&[("Host", "192.0.2.5"), ("Origin", "http://192.0.2.5")]),
        403
    );
}

#[test]
fn command_server_names_the_cause_of_each_refusal() {
    let host = Host::new();
    host.config("tools.system_run.confirm = false");
    host.write("file", "");
    let mut command = host.cordon(["serve", "--compat", "command-server", "--root", &host.root]);
    let client = &mut Client::start(&mut command);
    for (command, args, path, is_allowed, error) in [
        ("rm", &["x"][..], "", false, "Command 'rm' is not allowed"),
        (
            "ls;x",
            &[],
            "",
            false,
            "Command contains disallowed characters",
        ),
        (
            "/bin/ls",
            &[],
            "",
            false,
            "Command contains disallowed characters",
        ),
        ("", &[], "", false, "Command contains disallowed characters"),
        (
            "rm",
            &["*"],
            "",
            false,
            "Arguments contain disallowed characters",
        ),
        (
            "ls",
            &[""],
            "",
            false,
            "Arguments contain disallowed characters",
        ),
        (
            "ls",
            &["-l", "-R"],
            "",
            false,
            "Argument '-R' is not allowed for command 'ls'",
        ),
        (
            "git",
            &["log"],
            "",
            false,
            "Argument 'log' is not allowed for command 'git'",
        ),
        (
            "python",
            &["-m", "x"],
            "",
            false,
            "Argument 'x' is not allowed for command 'python'",
        ),
        (
            "cd",
            &["x"],
            "",
            false,
            "Argument 'x' is not allowed for command 'cd'",
        ),
        (
            "git",
            &["status"],
            "/etc",
            false,
            "Path '/etc' is not allowed for command 'git'",
        ),
        (
            "ls",
            &[],
            "a;b",
            false,
            "Invalid path: Path contains disallowed characters",
        ),
        (
            "cd",
            &[],
            "",
            true,
            "[Errno 2] No such file or directory: 'cd'",
        ),
        (
            "ls",
            &[],
            "absent",
            true,
            "[Errno 2] No such file or directory: 'W/absent'",
        ),
        (
            "ls",
            &[],
            "file",
            true,
            "[Errno 20] Not a directory: 'W/file'",
        ),
        (
            "ls",
            &["x"],
            "",
            true,
            "Command '['ls', 'x']' returned non-zero exit status 2.",
        ),
    ] {
        let path = std::path::Path::new(&host.project).join(path);
        let arguments = json!({ "command": command, "args": args, "path": path });
        let checked = client.call("check_command_allowed", arguments.clone()).0;
        assert_eq!(
            checked["content"][0]["text"],
            is_allowed.to_string(),
            "{error}"
        );
        let result = client.call("execute_command", arguments).0;
        let text = result["content"][0]["text"].as_str().unwrap();
        assert_eq!(result["isError"], true);
        assert_eq!(
            text.lines().next().unwrap().replace(&host.project, "W"),
            format!("Error executing tool execute_command: {error}")
        );
    }
    let listed = client.call(
        "execute_command",
        json!({ "command": "ls", "args": ["file"], "path": host.project }),
    );
    assert_eq!(listed.0["content"][0]["text"], "file\n");
}
