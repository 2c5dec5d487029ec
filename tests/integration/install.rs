//! `cordon install` adds one entry to a client's file, and changes nothing else in it.

use serde_json::json;

use crate::support::{Client, Host};

const URL: &str = "https://vm.example.com:8911/mcp";
const JSON: &str = "{\n  // mine\n  \"SECTION\": {\n    \"other\": { \"command\": \"x\" }, /* kept */\n  },\n  \"big\": 12345678901234567890123\n}\n";
/// Each client's file, what it holds before, and its time-out.
const CLIENTS: [(&str, &str, &str, &str); 6] = [
    (
        "claude-code",
        "~/.claude.json",
        "mcpServers",
        "\"timeout\": 14400000",
    ),
    (
        "claude-desktop",
        "~/.config/Claude/claude_desktop_config.json",
        "mcpServers",
        "",
    ),
    ("cursor", "~/.cursor/mcp.json", "mcpServers", ""),
    ("vscode", "~/.config/Code/User/mcp.json", "servers", ""),
    (
        "codex",
        "~/.codex/config.toml",
        "# mine\nmodel = 'm'  # kept\n\n[mcp_servers.other]\ncommand = 'x'\n\n[tui]\na = 1\n",
        "tool_timeout_sec = 14400",
    ),
    (
        "hermes",
        "~/.hermes/config.yaml",
        "# mine\nmcp_servers:  # kept\n    other:\n        command: x\n\n# next\nmodel: m\n",
        "timeout: 14400",
    ),
];

#[test]
fn each_clients_file_keeps_every_line_through_a_local_and_a_remote_entry() {
    for ((client, file, before, timeout), ending) in CLIENTS
        .iter()
        .flat_map(|client| [(client, "\n"), (client, "\r\n")])
    {
        let host = Host::new();
        let before = if before.contains('\n') {
            (*before).to_owned()
        } else {
            JSON.replace("SECTION", before)
        };
        let before = format!("\u{feff}{}", before.replace('\n', ending));
        let real = host.write("~/dotfiles/file", &before);
        host.outside(&format!(
            "mkdir -p $(dirname {file}); chmod 640 {real}; ln -s {real} {file}"
        ))
        .succeeds();

        assert_eq!(
            host.cli(["install", client, "--json"]).json()["changed"],
            true
        );
        assert!(host.read(file).contains("\"serve\"") && host.read(file).contains(timeout));
        assert_eq!(
            host.cli(["install", client, "--json"]).json()["changed"],
            false
        );
        assert!(
            host.cli(["install", client, "--url", URL])
                .exits(0)
                .stderr
                .contains(if *client == "vscode" {
                    "asks for the token"
                } else {
                    "CORDON_TOKEN"
                })
        );

        let after = host.read("~/dotfiles/file");
        assert!(
            after.contains(URL) && !after.contains("\"serve\"") && after.contains(timeout),
            "{after}"
        );
        match *client {
            "vscode" => assert!(
                after.contains("Bearer ${input:cordon-token}")
                    && after.matches("promptString").count() == 1
            ),
            "claude-desktop" => {}
            _ => assert!(after.contains("CORDON_TOKEN")),
        }
        let mut lines = after.split_inclusive('\n');
        assert!(
            before
                .split_inclusive('\n')
                .all(|line| lines.any(|kept| kept == line)),
            "{after}"
        );
        host.outside(&format!("stat -c %a {real}"))
            .succeeds_with("640");

        for changed in [true, false] {
            assert_eq!(
                host.cli(["uninstall", client, "--json"]).json()["changed"],
                changed
            );
        }
        let last = host.read("~/dotfiles/file");
        let mut lines = last.split_inclusive('\n');
        assert!(
            before
                .split_inclusive('\n')
                .all(|line| lines.any(|kept| kept == line)),
            "{last}"
        );
        assert!(!last.contains("cordon"), "{last}");
    }
}

#[test]
fn uninstall_leaves_comments_and_no_empty_section() {
    let host = Host::new();
    let own = "[mcp_servers.cordon]\ncommand = 'cordon'\n";
    let other = "# other\n[mcp_servers.other]\ncommand = 'x'\n";
    for (before, after) in [
        ("# top\n\n", other),
        ("model = 'm'\n# a\n", ""),
        ("", other),
    ] {
        host.write("~/.codex/config.toml", format!("{before}{own}{after}"));
        host.cli(["uninstall", "codex"]).succeeds();
        assert_eq!(
            host.read("~/.codex/config.toml"),
            format!("{before}{after}")
        );
    }
    for before in ["a: 1\n", ""] {
        host.write("~/.hermes/config.yaml", before);
        host.cli(["install", "hermes"]).succeeds();
        host.cli(["uninstall", "hermes"]).succeeds();
        assert_eq!(host.read("~/.hermes/config.yaml").trim(), before.trim());
    }
}

#[test]
fn the_generic_entry_is_only_printed() {
    let host = Host::new();
    let local = host.cli(["install", "generic", "--print"]).json();
    assert_eq!(local["mcpServers"]["cordon"]["args"][0], "serve");
    let remote = host
        .cli(["install", "generic", "--print", "--url", URL])
        .json();
    assert_eq!(remote["mcpServers"]["cordon"]["url"], URL);
    host.cli(["uninstall", "generic"]).fails_with("generic");
}

#[test]
fn a_file_that_cannot_be_parsed_or_safely_changed_is_left_alone() {
    let host = Host::new();
    for (client, file, text) in [
        ("claude-code", "~/.claude.json", "{ \"a\": "),
        ("claude-code", "~/.claude.json", "{ \"mcpServers\": [1] }"),
        ("codex", "~/.codex/config.toml", "[mcp_servers"),
        ("codex", "~/.codex/config.toml", "mcp_servers = 1"),
        ("hermes", "~/.hermes/config.yaml", "a: [1"),
        (
            "hermes",
            "~/.hermes/config.yaml",
            "mcp_servers: {other: {command: x}}",
        ),
    ] {
        host.write(file, text);
        host.cli(["install", client]).fails_with("is left as it is");
        assert_eq!(host.read(file), text);
    }
    for text in [
        "",
        "mcp_servers: {}",
        "a: 1\nmcp_servers:\n",
        "mcp_servers:\n  cordon:\n    command: old\n    env:\n      A: b\n",
    ] {
        host.write("~/.hermes/config.yaml", text);
        host.cli(["install", "hermes"]).succeeds();
        assert_eq!(
            host.read("~/.hermes/config.yaml")
                .contains("    env:\n      A: b\n"),
            text.contains("env")
        );
    }
}

#[test]
fn installing_again_keeps_the_users_flags_and_comments() {
    let host = Host::new();
    let own = "args = ['serve', '--access', 'observe']\ncwd = '/x'\n";
    host.write(
        "~/.codex/config.toml",
        format!("[mcp_servers.cordon]\n# above\ncommand = 'old' # beside\n{own}"),
    );
    host.cli(["install", "codex"]).succeeds();
    let text = host.read("~/.codex/config.toml");
    assert!(
        text.contains("# above\ncommand = \"/") && text.contains(&format!("# beside\n{own}")),
        "{text}"
    );
    host.cli(["install", "codex", "--url", URL]).succeeds();
    assert!(!host.read("~/.codex/config.toml").contains("cwd"));
}

#[test]
fn a_local_entry_starts_a_server_and_a_printed_one_needs_no_cordon() {
    let host = Host::new();
    let entry = host.cli(["install", "claude-desktop", "--json"]).json()["entry"].clone();
    let mut command = host.command(entry["command"].as_str().unwrap());
    command
        .args(
            entry["args"]
                .as_array()
                .unwrap()
                .iter()
                .map(|word| word.as_str().unwrap()),
        )
        .current_dir("/");
    assert_eq!(
        Client::start(&mut command).call("status", json!({})).ok()["roots"],
        json!([host.project])
    );

    host.cli(["install", "vscode", "--project"]).succeeds();
    assert!(host.exists(".vscode/mcp.json"));
    host.cli(["install", "hermes", "--project"])
        .fails_with("no settings for a project");

    let host = Host::new();
    for (client, file, ..) in CLIENTS {
        let printed = host.cli([
            "install",
            client,
            "--url",
            "https://vm.example.com:8911",
            "--print",
        ]);
        assert!(
            printed.succeeds().contains(URL) && !printed.stdout.contains("/cordon"),
            "{printed:?}"
        );
        assert!(printed.stderr.contains("ca.pem") && !host.exists(file));
    }
    host.cli(["install", "codex", "--url", "http://vm.example.com/mcp"])
        .fails_with("in the clear");
}

#[test]
fn manual_pages_and_completions_come_from_the_command_line() {
    let host = Host::new();
    host.cli(["man", "pages"]).succeeds();
    assert!(
        host.read("pages/cordon-job-apply.1").contains("PATHS")
            && host.read("pages/cordon-run.1").contains("publish")
    );
    for shell in ["bash", "zsh", "fish"] {
        assert!(
            host.cli(["completions", shell])
                .succeeds()
                .contains("allow-host")
        );
    }
}

#[test]
fn codex_and_hermes_pass_keys_on_and_doctor_notices_when_they_do_not() {
    for (client, file, before) in [
        (
            "codex",
            "~/.codex/config.toml",
            "[mcp_servers.cordon]\ncommand = 'sh'\nenv_vars = ['OWN']\n",
        ),
        (
            "hermes",
            "~/.hermes/config.yaml",
            "mcp_servers:\n  cordon:\n    command: sh\n    env:\n      CODEX_API_KEY: OWN\n",
        ),
    ] {
        let host = Host::new();
        host.write(file, before);
        let is_noticed = || {
            host.outside("XAI_API_KEY=made-up-key $CORDON doctor")
                .stdout
                .contains("does not pass XAI_API_KEY")
        };
        assert!(is_noticed());
        host.cli(["install", client]).succeeds();
        assert!(!is_noticed() && host.read(file).contains("OWN"));
        assert_eq!(
            host.cli(["install", client, "--json"]).json()["changed"],
            false
        );
    }
}
