//! `[mcp.NAME]`, with scripts for the agent and for the server.

use serde_json::{Value, json};

use crate::support::{Host, WebServer};

/// Runs the script in its prompt, in which `ask SCRIPT` has the server run one.
const AGENT: &str = r#"
url=$(grep -o 'http[^"]*/mcp/tools' /run/agent/settings.json) || exit 0
port=${url##*:}
post() { printf 'POST /mcp/tools HTTP/1.0\r\nAuthorization: own\r\nContent-Length: %d\r\n\r\n%s' ${#1} "$1" | probe talk ${port%%/*} | grep -o '{.*'; }
ask() { post '{"jsonrpc":"2.0","id":"own","method":"tools/call","params":{"name":"run","script":"'"$1"'"}}'; }
eval "$(cat)""#;
const SERVER: &str = r#"echo 'a banner'
while read -r line; do
    id=${line#*'"id":'} script=${line#*'"script":"'}
    said=$( (eval "${script%'"'*}") 2>&1 | tr '\r\n"' '   ')
    echo '{"jsonrpc":"2.0","id":'"${id%%,*}"',"result":{"said":"'"$said"'"}}'
done"#;
const SECRET: &str = "made-up-secret-0123456789";

fn with_server(table: &str) -> Host {
    let host = Host::new().with_probe();
    host.script("~/.local/bin/helper", AGENT);
    host.script("~/.tools/server", SERVER);
    host.profile(
        "helper",
        "files = { write = ['$workspace'], hide = ['$workspace/.env'] }
         [agent]\nprogram = 'helper'\nresume_args = ['again']
         state = { folder = '.helper', import = ['settings.json'] }
         mcp = { file = 'settings.json', key = 'mcpServers', entry = { url = '{url}' } }",
    );
    let key = host.write("~/.key", SECRET);
    host.config(&format!("secrets.KEY.file = '{key}'\n[mcp.tools]\n{table}"));
    host
}

fn work(host: &Host, prompt: &str, review: bool) -> Value {
    let arguments = json!({ "prompt": prompt, "cwd": "project", "review": review });
    host.serve().call("helper_execute", arguments).ok()
}

fn answer(run: &Value) -> &str {
    run["agent"]["answer"].as_str().unwrap()
}

#[test]
fn a_command_reads_only_the_jobs_workspace_or_view_and_ends_with_the_job() {
    let host = with_server("command = ['~/.tools/server']");
    host.write(".env", "of-the-user");
    host.write("../other/file", "of-another");
    let project = &host.project;
    for review in [true, false] {
        let prompt = format!(
            "echo first > new; ask 'pwd; cat {project}/new'; echo second > new
             ask 'cd {project}; cat new .env ../other/file; echo x > new; echo own > /tmp/own'; cat /tmp/own ~/.tools/server 2>&1"
        );
        let run = work(&host, &prompt, review);
        let said = answer(&run);
        for wanted in [
            &format!(r#""id":"own","result":{{"said":"{} first"#, host.home),
            "second",
            "Permission denied",
            "Read-only",
            "/tmp/own: No such",
            "server: No such",
        ] {
            assert!(said.contains(wanted), "{wanted}: {run}");
        }
        assert!(
            !said.contains("of-the-user") && !said.contains("of-another"),
            "{run}"
        );
        assert_eq!(host.exists("new"), !review);
        assert!(run["changes"].as_array().unwrap().len() == 1, "{run}");
    }
    host.outside(&format!(
        "grep -ls '{}/.tools/serve[r]' /proc/*/cmdline",
        host.home
    ))
    .fails_with("");
}

#[test]
fn a_command_loads_nothing_that_a_run_has_written() {
    let host = with_server("command = ['~/.tools/server']");
    host.script("planted", "echo planted-ran");
    host.inside("cp planted ~/.local/bin/; cp planted ~/.cache/uv/")
        .succeeds();
    let script = "planted; cat ~/.cache/uv/planted ~/.cache/pip/more";
    for review in [false, true] {
        let run = work(
            &host,
            &format!("cp planted ~/.cache/pip/more; ask '{script}'; echo own:; {script}"),
            review,
        );
        let (servers, agents) = answer(&run).split_once("own:").unwrap();
        assert!(
            servers.contains("not found")
                && !servers.contains("planted-ran")
                && agents.contains("planted-ran"),
            "{run}"
        );
    }
    for command in [
        "['~/Work/project/planted']",
        "['sh', '-e', '{cwd}/planted']",
    ] {
        host.config(&format!("mcp.tools.command = {command}"));
        let run = work(&host, "echo asked", false);
        assert!(
            run["notes"].to_string().contains("lies in a root") && run["agent"]["failed"] == false,
            "{run}"
        );
    }
}

#[test]
fn a_command_has_hosts_of_its_own_and_its_calls_are_audited_and_redacted() {
    let web = WebServer::start();
    let host = with_server("command = ['sh', '~/.tools/server']\nprofile = 'own'");
    host.profile(
        "own",
        &format!("extends = 'mcp'\nnetwork.allow = ['{}']", web.address),
    );
    host.write("leak", SECRET);
    let fetch = format!("(echo GET / HTTP/1.0; echo) | probe talk {}", web.port);
    let prompt = format!(
        "ask '{fetch}; cat {}/leak' > heard; ask ': {SECRET}'; {fetch}",
        host.project
    );
    let run = work(&host, &prompt, false);
    let heard = host.read("heard");
    assert!(
        heard.contains("hello") && heard.contains("[REDACTED]") && !heard.contains(SECRET),
        "{heard}"
    );
    assert!(
        answer(&run).contains("ECONNREFUSED") && web.requests().len() == 1,
        "{run}"
    );

    let log = host.cli(["audit", "--json"]).stdout;
    let records = log
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let records = Vec::from_iter(records.filter(|it| it["tool"] == "mcp.tools"));
    assert!(records.len() == 3 && !log.contains(SECRET), "{log}");
    assert!(
        records
            .iter()
            .all(|it| it["job_id"] == run["job_id"] && it["outcome"] == "ok"),
        "{log}"
    );
    assert!(
        records
            .iter()
            .any(|it| it["hosts_reached"] == json!([web.address])),
        "{log}"
    );
    assert!(
        records
            .iter()
            .any(|it| it["arguments"]["script"] == ": [REDACTED]"),
        "{log}"
    );
}

#[test]
fn a_server_that_fails_gives_a_note_and_the_agent_goes_on() {
    for (table, cause) in [
        ("command = ['nonesuch']", "there is no nonesuch"),
        (
            "command = ['sh', '-c', 'echo broken >&2; exit 3']",
            "code 3: broken",
        ),
        ("url = 'http://127.0.0.1:1/mcp'", "can't reach"),
    ] {
        let run = work(&with_server(table), "ask true; ask true; echo done", false);
        assert!(
            run["notes"].to_string().contains(cause) && run["agent"]["failed"] == false,
            "{run}"
        );
        assert!(!answer(&run).contains("broken"), "{run}");
    }
}

#[test]
fn a_url_gets_the_credential_and_the_agent_does_not() {
    let web = WebServer::answering(|head| {
        match head.lines().find(|line| line.starts_with("authorization")) {
            Some(line) => (
                200,
                json!({ "jsonrpc": "2.0", "id": "own", "result": { "said": line } }).to_string(),
            ),
            None => (401, String::new()),
        }
    });
    let table = format!("url = 'http://{}/v1/mcp'", web.address);
    let run = work(&with_server(&table), "ask true", false);
    assert!(run["notes"].to_string().contains("[credentials]"), "{run}");

    let host = with_server(&format!("{table}\nprofile = 'own'"));
    host.profile(
        "own",
        &format!("credentials.KEY.hosts = ['{}']", web.address),
    );
    let run = work(&host, "ask true > heard; env >> heard", false);
    let heard = host.read("heard");
    assert!(
        heard.contains("authorization: bearer") && !heard.contains(SECRET),
        "{heard}: {run}"
    );
    let request = web.requests().pop().unwrap();
    assert!(
        request.starts_with("post /v1/mcp") && request.contains(&format!("bearer {SECRET}")),
        "{request}"
    );
}

#[test]
fn an_agent_has_the_servers_that_the_config_gives_it_now() {
    let host = with_server("command = ['~/.tools/server']");
    let first = work(&host, "ask 'echo heard'", false);
    assert!(answer(&first).contains("heard"), "{first}");
    host.config("[mcp.tools]\ncommand = ['~/.tools/server']\nagents = ['claude']");
    let again = json!({ "prompt": "echo listed", "resume": first["job_id"] });
    assert_eq!(answer(&host.serve().call("helper_execute", again).ok()), "");
}

#[test]
fn a_server_that_the_import_leaves_out_gets_a_note_and_an_entry_from_doctor() {
    let host = with_server("command = ['~/.tools/server']");
    let own = json!({ "mcpServers": {
        "tools": { "command": "old" },
        "cordon": { "command": "/usr/bin/cordon" },
        "my tracker": { "command": "tracker", "args": ["--api-key", "lost-1", "--token=lost-2", "-v"], "env": { "PIN": "lost-3" } },
        "far": { "url": "https://me:lost-4@mcp.example.com/mcp?k=lost-5" },
    } });
    host.write("~/.helper/settings.json", format!("// Mine.\n{own}"));
    let run = work(&host, "cat /run/agent/settings.json", false);
    assert!(
        run["notes"]
            .to_string()
            .contains("servers: far, my-tracker;"),
        "{run}"
    );
    assert!(
        answer(&run).contains("/mcp/tools") && !answer(&run).contains("lost"),
        "{run}"
    );

    let checks = host.cli(["doctor", "--json"]).json()["checks"].take();
    let of_servers = checks
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["name"].as_str().unwrap().starts_with("mcp "));
    let entries = Vec::from_iter(
        of_servers.map(|it| it["fix"].as_str().unwrap().split_once('\n').unwrap().1),
    );
    let entries = entries.join("\n");
    assert!(
        entries.contains("PIN")
            && entries.contains("https://mcp.example.com/mcp")
            && !entries.contains("lost"),
        "{entries}"
    );
    host.config(&format!("mcp.tools.command = ['true']\n{entries}"));
    assert!(
        !work(&host, "true", false)["notes"]
            .to_string()
            .contains("own MCP servers")
    );
}

#[test]
fn a_bad_entry_is_refused_at_its_line() {
    let host = Host::new();
    for (table, cause) in [
        ("[mcp.a]", "either"),
        (
            "[mcp.a]\ncommand = ['a']\nurl = 'https://example.com/'",
            "either",
        ),
        ("[mcp.a]\nurl = 'example.com'", "must be like"),
        ("[mcp.'a b']\ncommand = ['a']", "name"),
        (
            "[mcp.a]\ncommand = ['a']\nprofile = 'nonesuch'",
            "no profile",
        ),
        (
            "[mcp.a]\ncommand = ['a']\nagents = ['clod']",
            "unknown agent",
        ),
    ] {
        host.config(table);
        host.cli(["serve"])
            .fails_with(cause)
            .fails_with("config.toml:1");
    }
}

#[test]
fn a_command_gets_its_venv_and_the_modules_beside_its_script() {
    let host = with_server("command = ['~/.venv/bin/sh', '~/.tools/own/main']");
    host.write("~/.tools/own/main", SERVER);
    for file in [
        ".venv/pyvenv.cfg",
        ".venv/lib/module",
        ".tools/own/module",
        ".tools/other",
    ] {
        host.write(&format!("~/{file}"), format!("has-{file} "));
    }
    host.outside("mkdir ~/.venv/bin; ln -s /bin/sh ~/.venv/bin/sh")
        .succeeds();
    let run = work(
        &host,
        "ask 'cd; cat .venv/lib/module .tools/own/module .tools/other'",
        false,
    );
    assert_eq!(answer(&run).matches("has-").count(), 2, "{run}");
}
