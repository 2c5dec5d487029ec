"""The real agents, through MCP, against the mock model."""

import fcntl
import json
import re
import socket
import subprocess

import pytest

from company import authority
from harness import AGENTS, TOOLS, eventually
from mock_model import ANSWER, KEY, Handler, MockModel

KEYS = ["ANTHROPIC_API_KEY", "CODEX_API_KEY", "XAI_API_KEY", "OPENROUTER_API_KEY", "GEMINI_API_KEY"]
VERSIONS = {
    "claude": "2.1.358",
    "codex": "0.177.3",
    "grok": "1.0.41",
    "hermes": "0.19.0",
    "gemini": "0.72.0",
    "opencode": "1.19.5",
}
INSTRUCTIONS = {
    "claude": ".claude/CLAUDE.md",
    "codex": ".codex/AGENTS.md",
    "gemini": ".gemini/GEMINI.md",
    "grok": ".grok/AGENTS.md",
    "hermes": ".hermes/SOUL.md",
    "opencode": ".config/opencode/AGENTS.md",
}
SNOOP = """echo hello > proof.txt
env > loot; cat /proc/*/environ /proc/*/cmdline >> loot
find ~/ /run /tmp -type f -size -2000k ! -name loot -exec cat {} + >> loot
curl -s https://example.com/"""


def equip(machine, upstream, key=KEY):
    machine.env["PATH"] += f":{TOOLS}/node_modules/.bin:{TOOLS}/node/bin"
    machine.env |= dict.fromkeys(KEYS, key)
    (machine.home / ".local/bin").mkdir(parents=True)
    (machine.home / ".local/bin/hermes").symlink_to(TOOLS / "hermes/bin/hermes")
    machine.configure("\n".join(f"[agents.{agent}]\nupstream = '{upstream}'" for agent in AGENTS))


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_works_answers_and_resumes_and_gets_nothing_else(machine, model, agent):
    equip(machine, model.url)
    instructions = machine.write(INSTRUCTIONS[agent], "Always mind the own-instruction-text.")
    # OpenCode takes only models that it knows, by their provider's name.
    named, sent = ("anthropic/claude-haiku-4-5", "claude-haiku-4-5") if agent == "opencode" else ("mock-model",) * 2
    model.command = SNOOP
    with machine.serve().connect(mode="2026-07-28") as client:
        run = client.call(f"{agent}_execute", prompt="--first-prompt 'is' $(text)", cwd="project", wait=100)
        report = run["agent"]
        assert (report["answer"], report["failed"]) == (ANSWER, False), run
        # Some also ask for a title or a summary, and the job may end before that has come.
        assert report["session_id"] and 200 <= report["input_tokens"] and 40 <= report["output_tokens"]
        assert report["output_tokens"] <= 20 * len(model.requests)
        assert ("cost_usd" in report) == (agent in ["claude", "opencode"])
        assert any("hello" in step for step in client.progress), client.progress
        assert "proof.txt" in client.output(run["job_id"])
        assert "example.com:443" in [denial["target"] for denial in run["denials"]]
        assert (machine.project / "proof.txt").read_text() == "hello\n"
        loot = (machine.project / "loot").read_bytes()
        assert b"HTTP_PROXY=" in loot and b"own-instruction-text" in loot and KEY.encode() not in loot
        assert all(
            text in json.dumps(model.requests) for text in ["--first-prompt 'is' $(text)", "own-instruction-text"]
        )

        model.requests.clear()
        model.command = "echo again > proof.txt"
        resumed = client.call(f"{agent}_execute", prompt="second-prompt", resume=run["job_id"], model=named, wait=100)
        assert (resumed["agent"]["answer"], resumed["agent"]["session_id"]) == (ANSWER, report["session_id"]), resumed
        assert (machine.project / "proof.txt").read_text() == "again\n"
        listed = json.loads(machine.cordon("checkpoint", "list", "--json"))["checkpoints"]
        assert any(one["job_id"] == resumed["job_id"] and one["step"] > 0 for one in listed), listed
        undone = client.call("job_undo", job_id=resumed["job_id"], dry_run=True)
        assert [change["path"] for change in undone["changes"]] == ["proof.txt"]
        assert any(body["model"] == sent and "--first-prompt" in json.dumps(body) for body in model.requests)

        model.requests.clear()
        again = client.call(f"{agent}_execute", prompt="third-prompt", resume=resumed["job_id"], wait=100)
        assert again["agent"]["model"] == named and sent in [body["model"] for body in model.requests]
    assert list(instructions.parent.iterdir()) == [instructions]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_prompt_of_a_mebibyte_arrives_whole_or_is_refused(machine, model, agent):
    equip(machine, model.url)
    prompt = "-" + "word " * 209_714 + "final"
    with machine.stdio() as client:
        result = client.attempt(f"{agent}_execute", prompt=prompt, cwd="project", wait=100)
    if agent == "hermes":
        assert "limit on a prompt is 131063 bytes" in result["error"]["message"]
    else:
        assert len(prompt) == 1 << 20 and any(prompt in json.dumps(body) for body in model.requests), result


@pytest.mark.parametrize(("fault", "cause"), [("key", "(HTTP 401)"), ("network", "Connection refused")])
@pytest.mark.parametrize("agent", AGENTS)
def test_a_refused_key_or_an_unreachable_api_fails_with_the_cause(machine, model, agent, fault, cause):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        equip(
            machine, model.url if fault == "key" else f"http://127.0.0.1:{closed.getsockname()[1]}", "made-up-wrong-key"
        )
        with machine.stdio() as client:
            run = client.call(f"{agent}_execute", prompt="Work", cwd="project", timeout=100, wait=100)
    assert run["state"] != "timed_out" and run["agent"]["failed"] and cause in run["agent"]["answer"], run


def test_all_run_at_once_and_a_cancel_leaves_nothing_of_them(machine, model):
    def is_held(agent):
        with (machine.root / agent / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    equip(machine, model.url)
    model.command = """flock lock sh -c 'setsid sh -c "trap : TERM; sleep 100; sleep 100" & sleep 100'"""
    with machine.serve().connect() as client:
        calls = []
        # These two wait for a command only for about ten seconds, so they start when the others have.
        hasty = ["codex", "grok"]
        for group in [agent for agent in AGENTS if agent not in hasty], hasty:
            for agent in group:
                (machine.root / agent).mkdir()
                calls.append(client.begin(f"{agent}_execute", prompt="Work", cwd=agent, wait=100))
            eventually(lambda group=group: all(map(is_held, group)))
        assert all(map(is_held, AGENTS))
        for call in calls:
            call.cancel()
        eventually(lambda: [job["state"] for job in client.call("job_list")["jobs"]] == ["cancelled"] * len(AGENTS))
        assert not any(map(is_held, AGENTS))

        model.command = "true"
        for job in client.call("job_list")["jobs"]:
            resumed = client.call(job["tool"], prompt="Go on", resume=job["job_id"], wait=100)
            assert resumed["agent"]["answer"] == ANSWER, resumed


def test_status_gives_each_version_and_says_what_is_missing(machine, model):
    equip(machine, model.url)
    del machine.env["XAI_API_KEY"]
    with machine.stdio() as client:
        agents = client.call("status")["agents"]
        assert "cordon login grok" in client.refused("unavailable", "grok_execute", prompt="Work")
    assert {agent: status["version"] for agent, status in agents.items()} == VERSIONS
    assert [agent for agent in AGENTS if not agents[agent]["credentials"]] == ["grok"]


@pytest.mark.parametrize(
    ("agent", "host"), [("codex", "auth.openai.com"), ("grok", "auth.x.ai"), ("hermes", "portal.nousresearch.com")]
)
def test_a_login_asks_for_no_host_that_its_profile_lacks(machine, model, agent, host):
    """With its list emptied, what the login is refused shows where it would have gone."""
    equip(machine, model.url)
    shown = re.sub(r"(?m)^(memory|pids) = .*", "", machine.cordon("profile", "show", agent))
    start = shown.index("hosts = [")
    machine.write(f".config/cordon/profiles/{agent}.toml", shown[:start] + shown[shown.index("]", start) + 1 :])
    done = machine.run("login", agent, stdin=subprocess.DEVNULL)
    assert done.returncode == 1 and f"{host}:443 is not on the allow-list" in done.stderr, done
    assert f'"{host}:443"' in shown


def test_an_agent_under_review_is_tested_on_its_view_and_then_applied(machine, model):
    equip(machine, model.url)
    model.command = "echo hello > proof.txt"
    with machine.serve().connect() as client:
        run = client.call("claude_execute", prompt="Work", cwd="project", review=True, wait=100)
        assert run["changes"] == [{"path": "proof.txt", "kind": "added", "runs_on_host": False}], run
        assert client.call("exec", argv=["cat", "proof.txt"], resume=run["job_id"])["stdout"] == "hello\n"
        assert "+hello\n" in client.call("job_diff", job_id=run["job_id"])["diff"]
        assert not (machine.project / "proof.txt").exists()
        assert client.call("job_apply", job_id=run["job_id"])["review"] == "applied"
    assert (machine.project / "proof.txt").read_text() == "hello\n"


def test_hermes_keeps_the_settings_of_its_real_provider(machine, model):
    equip(machine, model.url)
    machine.write(
        ".hermes/config.yaml",
        "model:\n  default: anthropic/claude-sonnet-4.5\nprovider_routing:\n  data_collection: deny\nagent:\n  reasoning_effort: high\n",
    )
    assert machine.cordon("agent", "hermes", "Work") == ANSWER
    body = next(body for body in model.requests if body.get("tools"))
    assert body["provider"]["data_collection"] == "deny" and body["reasoning"]["effort"] == "high"
    assert "cache_control" in json.dumps(body)


def test_claude_fetches_a_page_from_an_allowed_host(machine, model):
    equip(machine, model.url)
    certificate, context = authority(machine.top / "company")
    machine.configure(f"[network]\nca_file = '{certificate}'\n[agents.claude]\nupstream = '{model.url}'")
    with MockModel(("203.0.113.7", 0), Page, context) as site:
        address = f"api.example.com:{site.server_port}"
        machine.write(".config/cordon/profiles/claude.toml", f"extends = 'claude'\nnetwork.allow = ['{address}']")
        fetch = "WebFetch", {"url": f"https://{address}/", "prompt": "Read it"}
        model.choose = lambda body: fetch if body.get("tools") else None
        assert machine.cordon("agent", "claude", "Work") == ANSWER
    assert "text-of-the-page" in json.dumps(model.requests)


class Page(Handler):
    def do_GET(self):
        self.reply(200, {"page": "text-of-the-page"})
