//! Agents as profiles, with shell scripts for agents. The real four are in tests/clients.

use serde_json::{Value, json};

use crate::support::{Client, Host, Outcome, WebServer};

pub const STATE: &str = "[agent.state]\nenv = 'MINE_HOME'\nfolder = '.mine'\nomit = ['endpoint']\n\
    import = ['NOTES.md', 'skills', 'settings.json', 'config.toml', 'config.yaml', 'broken.json', 'planted']";

/// Makes `mine` an agent. `agent` goes on from its `[agent]` table.
fn host_with(agent: &str) -> Host {
    let host = Host::new();
    host.profile(
        "mine",
        &format!("files.write = ['$workspace']\n[agent]\nprogram = 'mine'\n{agent}"),
    );
    host
}

/// An agent whose prompt is a script for it to run.
pub fn obedient(agent: &str) -> Host {
    let host = host_with(agent);
    host.script("~/.local/bin/mine", "exec sh -s -- \"$@\"");
    host
}

pub fn prompt(client: &mut Client, arguments: Value) -> Value {
    let mut all = json!({ "cwd": "project" });
    all.as_object_mut()
        .unwrap()
        .extend(arguments.as_object().unwrap().clone());
    client.call("mine_execute", all).ok()
}

#[test]
fn the_fifth_agent_of_the_docs_works() {
    let docs = include_str!("../../docs/agent-profiles.md");
    let example = docs
        .split("```toml\n")
        .find_map(|block| block.strip_prefix("# ~/.config/cordon/profiles/aider.toml"));
    let host = Host::new();
    host.profile("aider", example.unwrap().split("```").next().unwrap());
    host.script(
        "~/.local/bin/aider",
        "test \"$1\" = --version && echo 'aider v1.2.3' || echo \"$OPENAI_API_BASE $*\"",
    );

    let mut client = Client::start(host.cordon(["serve"]).env("OPENAI_API_KEY", "made-up-key"));
    let run = client
        .call(
            "aider_execute",
            json!({ "prompt": "-$(x) {model}", "model": "m" }),
        )
        .ok();
    let answer = run["agent"]["answer"].as_str().unwrap();
    assert!(
        answer.starts_with("http://127.0.0.1:")
            && answer.ends_with("--model=m --message=-$(x) {model}"),
        "{run}"
    );
    assert_eq!(
        client.call("status", json!({})).ok()["agents"]["aider"],
        json!({ "available": true, "version": "1.2.3", "credentials": true })
    );
    client
        .call("aider_execute", json!({ "prompt": "x".repeat(128 << 10) }))
        .refused("too_large", "takes it as an argument");
    client
        .call(
            "aider_execute",
            json!({ "prompt": "x", "resume": run["job_id"] }),
        )
        .refused("invalid_argument", "can't resume");
}

#[test]
fn the_real_program_is_found_and_its_whole_install_is_read_only() {
    let report =
        "cd \"$(dirname \"$(readlink -f \"$0\")\")\" && cat $beside && ! touch new 2> /dev/null";
    for layout in [
        "link",
        "npm",
        "venv",
        "wrapper",
        "pnpm",
        "mise stub",
        "mise shim",
        "npx stub",
    ] {
        let host = host_with("");
        let install = |program: &str, data: &str| {
            host.script(
                program,
                &format!("beside={}; {report}", host.write(data, "found")),
            )
        };
        let link = |target: &str| {
            host.outside(&format!(
                "mkdir -p ~/.local/bin && ln -s {target} ~/.local/bin/mine"
            ))
            .succeeds_with("")
        };
        let mise = || {
            let program = install(
                "~/.local/share/mise/installs/mine/1/bin/mine",
                "~/.local/share/mise/installs/mine/1/data",
            );
            host.script(
                "~/.local/bin/mise",
                &format!("test \"$PWD $*\" = '/ which mine' && echo {program}"),
            )
        };
        match layout {
            "link" => link(&host.script("~/.tools/mine-1.0", "echo found")),
            "npm" => {
                host.script("~/.local/bin/fake-node", "exec sh \"$@\"");
                let program = install(
                    "~/.npm-global/node_modules/mine/cli",
                    "~/.npm-global/node_modules/mine-linux/data",
                );
                host.outside(&format!(
                    "sed -i '1s|.*|#!/usr/bin/env fake-node|' {program}"
                ))
                .succeeds();
                link(&program);
            }
            "venv" | "wrapper" => {
                let origin = json!({ "url": format!("file://{}", host.path("~/.source")), "dir_info": { "editable": true } });
                host.write(
                    "~/.venv/lib/python3/site-packages/mine-1.dist-info/direct_url.json",
                    origin.to_string(),
                );
                host.write(
                    "~/.venv/pyvenv.cfg",
                    format!("home = {}\n", host.path("~/.python/bin")),
                );
                let program = install(
                    "~/.venv/bin/mine",
                    if layout == "venv" {
                        "~/.python/lib/data"
                    } else {
                        "~/.source/data"
                    },
                );
                if layout == "venv" {
                    link(&program)
                } else {
                    drop(host.script("~/.local/bin/mine", &format!("exec \"{program}\" \"$@\"")))
                }
            }
            "pnpm" => {
                install(
                    "~/.local/store/node_modules/mine/cli",
                    "~/.local/store/node_modules/data",
                );
                host.script(
                    "~/.local/bin/mine",
                    "basedir=$(dirname $0)\nexec sh \"$basedir/../store/node_modules/mine/cli\"",
                );
            }
            "mise stub" => drop((
                mise(),
                host.script(
                    "~/.local/bin/mine",
                    "mise use -g npm:mine\nexec mine \"$@\"",
                ),
            )),
            "mise shim" => link(&mise()),
            _ => {
                install(
                    "~/.npm/_npx/1a/node_modules/.bin/mine",
                    "~/.npm/_npx/1a/node_modules/data",
                );
                host.script("~/.local/bin/mine", "exec npx --prefer-online mine \"$@\"");
            }
        }
        let outcome = host.cli(["agent", "mine", "work"]);
        assert_eq!(
            (outcome.code, outcome.stdout.as_str()),
            (Some(0), "found\n"),
            "{layout}: {outcome:?}"
        );
    }
}

#[test]
fn an_agent_that_a_run_could_have_planted_is_not_used() {
    let host = host_with("");
    let planted = host.script("bin/mine", "echo planted");
    let path = format!("{}:/usr/bin:/bin", host.path("bin"));
    Outcome::of(host.cordon(["agent", "mine", "work"]).env("PATH", path))
        .fails_with("there is no mine")
        .exits(125);
    host.config(&format!("agents.mine.program = '{planted}'"));
    host.cli(["agent", "mine", "work"])
        .fails_with("lies in a root");
}

#[test]
fn the_users_files_are_copied_in_without_credentials_and_never_back() {
    let host = obedient(STATE);
    host.write("~/.mine/NOTES.md", format!("notes ghp_{}", "a".repeat(36)));
    host.write(
        "~/.mine/settings.json",
        "\u{feff}{\"theme\": \"dark\", \"env\": {\"A\": \"lost\"}, \"apiKey\": \"lost\"}",
    );
    host.write(
        "~/.mine/config.toml",
        "max_tokens = 5\r\nendpoint = 'lost'\r\n[a]\r\nbearer_token = 'lost'\r\n[mcp_servers.b]\r\nurl = '?k=lost'\r\n",
    );
    host.write(
        "~/.mine/config.yaml",
        "model:\n  default: m\n  api_key: lost\n",
    );
    for name in [
        "~/.mine/broken.json",
        "~/.mine/auth.json",
        "/shared/skill/.env",
        "/outside/secret",
    ] {
        host.write(name, "lost");
    }
    host.script("/shared/skill/run", "echo skill");
    let skill = host.path("/shared/skill");
    let secret = host.path("/outside/secret");
    let link = host.path("link");
    host.outside(&format!("cd ~/.mine && mkdir skills && ln -s {skill} skills/a && ln -s . skills/loop && ln -s {secret} {link} && ln -s {link} planted")).succeeds();

    let script = "cd ~/.mine && skills/a/run && cat NOTES.md settings.json config.* && ! grep -r lost . && echo changed > $MINE_HOME/NOTES.md";
    let run = prompt(&mut host.serve(), json!({ "prompt": script }));
    assert_eq!(
        run["agent"]["answer"],
        "skill\nnotes [REDACTED]{\"theme\":\"dark\"}max_tokens = 5\n\n[a]\nmodel:\n  default: m",
        "{run}"
    );
    assert!(
        run["exit_code"] == 0 && run["notes"].as_array().unwrap().len() == 2,
        "{run}"
    );
    assert!(host.read("~/.mine/NOTES.md").starts_with("notes"));
}

#[test]
fn state_belongs_to_one_conversation_and_goes_with_its_job() {
    let host = obedient(&format!("resume_args = ['--again']\n{STATE}"));
    let outside = host.write("/outside/file", "kept");
    let mut client = host.serve();
    let first = prompt(
        &mut client,
        json!({ "prompt": format!("cd $MINE_HOME; echo one > hook; ln -s {outside} link") }),
    )["job_id"]
        .take();
    assert_eq!(
        prompt(&mut client, json!({ "prompt": "ls $MINE_HOME" }))["agent"]["answer"],
        ""
    );
    for _ in 0..2 {
        let resumed = json!({ "prompt": "cd $MINE_HOME; echo $1 >> hook; cat *", "resume": first });
        assert_eq!(
            client.call("mine_execute", resumed).ok()["agent"]["answer"],
            "one\n--again"
        );
    }

    let running = prompt(&mut client, json!({ "prompt": "sleep 100", "wait": 0 }))["job_id"].take();
    let other = client.exec("true")["job_id"].take();
    client
        .call(
            "mine_execute",
            json!({ "prompt": "true", "resume": running }),
        )
        .refused("busy", "still running");
    client
        .call("mine_execute", json!({ "prompt": "true", "resume": other }))
        .refused("invalid_argument", "not a conversation");
    client
        .call(
            "mine_execute",
            json!({ "prompt": "true", "resume": first, "cwd": "." }),
        )
        .refused("invalid_argument", "works in");

    let state = format!(
        "~/.local/state/cordon/jobs/{}/agent/hook",
        first.as_str().unwrap()
    );
    assert!(host.exists(&state));
    host.config("jobs.keep = 0.001");
    let _pruner = host.serve();
    crate::support::eventually("the state is removed", || !host.exists(&state));
    assert_eq!(host.read("/outside/file"), "kept");
}

#[test]
fn an_agent_that_keeps_retrying_a_refused_key_is_stopped_with_the_cause() {
    let web = WebServer::answering(|_| (401, String::new()));
    let host = obedient(&format!(
        "[agent.api]\nupstream = 'http://{}'\nurl_env = 'URL'\nkeys = [{{ secret = 'KEY' }}]",
        web.address
    ))
    .with_probe();
    let retry = r"for try in $(seq 50); do printf 'POST / HTTP/1.0\r\n\r\n' | probe talk ${URL##*:} > /dev/null; sleep 0.2; done";
    let mut client = Client::start(
        host.cordon(["serve", "--root", &host.root])
            .env("KEY", "made-up-key"),
    );
    let run = prompt(&mut client, json!({ "prompt": retry }));
    assert!(
        run["state"] == "killed"
            && run["agent"]["answer"]
                .as_str()
                .unwrap()
                .contains("refused KEY (HTTP 401)"),
        "{run}"
    );
    assert!(web.requests()[0].contains("authorization: bearer made-up-key"));
    let once = prompt(
        &mut client,
        json!({ "prompt": retry.replace("seq 50", "seq 1") }),
    );
    assert!(
        once["exit_code"] == 0 && once["agent"]["failed"] == true,
        "{once}"
    );
    let probes = prompt(
        &mut client,
        json!({ "prompt": retry.replace("seq 50", "seq 4").replace("POST", "GET") }),
    );
    assert_eq!(probes["state"], "exited");

    let mut elsewhere = host.cordon(["agent", "mine", "true"]);
    Outcome::of(
        elsewhere
            .env("KEY", "made-up-key")
            .env("URL", "https://example.com"),
    )
    .fails_with("set `upstream`");
}

#[test]
fn a_profile_that_extends_an_agents_keeps_its_program_and_its_gateway() {
    let [maker, gateway, own] = [(); 3].map(|()| WebServer::answering(|_| (200, String::new())));
    let api = |key: &str| {
        format!(
            "[agent.api]\nupstream = 'http://{}'\nurl_env = 'URL'\nkeys = [{{ secret = '{key}' }}]",
            maker.address
        )
    };
    let host = host_with(&api("KEY")).with_probe();
    let program = host.script("~/.tools/mine", "exec sh");
    host.script("~/.local/bin/other", "echo other; exec sh");
    let with_table = |program, key| {
        format!(
            "extends = 'mine'\n[agent]\nprogram = '{program}'\n{}",
            api(key)
        )
    };
    host.profile("careful", "extends = 'mine'\nlimits.timeout = 99");
    host.profile("deeper", "extends = 'careful'");
    host.profile("moved", "extends = 'careful'");
    host.profile("copied", &with_table("mine", "KEY"));
    host.profile("unlike", &with_table("other", "OTHER_KEY"));
    host.config(&format!(
        "agents.mine = {{ program = '{program}', upstream = 'http://{}' }}\nagents.moved.upstream = 'http://{}'",
        gateway.address, own.address
    ));
    for (profile, server, answer) in [
        ("careful", &gateway, "done"),
        ("deeper", &gateway, "done"),
        ("copied", &gateway, "done"),
        ("moved", &own, "done"),
        ("unlike", &maker, "other\ndone"),
    ] {
        let script = format!(
            r"printf 'POST /{profile} HTTP/1.0\r\n\r\n' | probe talk ${{URL##*:}} > /dev/null; echo done"
        );
        let mut agent = host.cordon(["agent", profile, &script]);
        Outcome::of(
            agent
                .env("KEY", "made-up-key")
                .env("OTHER_KEY", "made-up-other"),
        )
        .succeeds_with(answer);
        assert!(
            server
                .requests()
                .concat()
                .contains(&format!("post /{profile} ")),
            "{profile}"
        );
    }
}

#[test]
fn an_agent_that_lingers_after_its_final_answer_is_ended_but_its_helpers_are_awaited() {
    let host = obedient("output = 'claude'");
    let script = r#"
        tasks() { echo '{"type":"system","subtype":"background_tasks_changed","tasks":[{"task_type":"'$1'"}]}'; }
        result() { echo '{"type":"result","is_error":false,"result":"'$1'"}'; }
        tasks local_agent; result early; sleep 6
        tasks local_bash; result final; sleep 600"#;
    host.cli(["agent", "mine", script, "--timeout", "40"])
        .succeeds_with("final");
}

#[test]
fn cordon_agent_runs_a_prompt_as_a_job() {
    let host = obedient(&format!("resume_args = ['--again']\n{STATE}"));
    let run = host
        .outside(
            "echo 'echo \"$@\" | tee $MINE_HOME/said' | $CORDON agent mine - --json -- --extra",
        )
        .json();
    assert_eq!(run["agent"]["answer"], "--extra");
    let resume = [
        "agent",
        "mine",
        "cat $MINE_HOME/said; pwd",
        "--resume",
        run["job_id"].as_str().unwrap(),
    ];
    Outcome::of(host.cordon(resume).current_dir("/"))
        .succeeds_with(&format!("--extra\n{}", host.project));
    host.cli(["agent", "mine", "echo broken >&2; exit 3"])
        .fails_with("the agent failed: broken")
        .exits(1);
    host.cli(["agent", "mine", "- x 2> /dev/null; echo dash"])
        .succeeds_with("dash");
    host.cli(["agent", "mine", "--jsno"])
        .fails_with("no such flag");
    assert!(
        host.cli(["agent", "mine", "seq 30000; echo last"])
            .succeeds()
            .ends_with("\n30000\nlast")
    );
    host.cli(["agent", "mine", "sleep 30", "--timeout", "0.2"])
        .exits(124);
    host.cli(["agent", "command", "work"])
        .fails_with("has no [agent] table")
        .exits(125);
    assert!(
        host.cli(["audit"])
            .succeeds()
            .contains("cli mine_execute exited")
    );
}
