"""The real agents as cordon's clients, set up by `cordon install --url`."""

import json
import re
import shlex
import subprocess

import httpx2
import pytest

from harness import TOOLS
from mock_model import KEY

COMMANDS = {
    "claude-code": "claude --print --allowedTools=mcp__cordon__exec Work",
    "codex": "codex exec --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox -c openai_base_url={url}/v1 Work",
    "hermes": "hermes chat --quiet --provider openrouter --model mock-model --query Work",
}


@pytest.mark.parametrize("client", COMMANDS)
def test_a_client_calls_a_tool_over_tls(machine, model, client):
    server = machine.serve()
    done = machine.run("install", client, "--url", server.url, "--ca", machine.config / "tls/ca.pem")
    exports = dict(re.findall(r"export (\w+)=(\S+)", done.stderr))
    assert done.returncode == 0 and exports["CORDON_TOKEN"] == "TOKEN", done

    model.exec = {"script": "echo from-$((6 * 7))"}
    env = machine.env | exports | {"CORDON_TOKEN": machine.token}
    env |= dict.fromkeys(["ANTHROPIC_API_KEY", "CODEX_API_KEY", "OPENROUTER_API_KEY"], KEY)
    env |= {"ANTHROPIC_BASE_URL": model.url, "OPENROUTER_BASE_URL": f"{model.url}/v1", "ENABLE_TOOL_SEARCH": "false"}
    env["PATH"] += f":{TOOLS}/node_modules/.bin:{TOOLS}/node/bin:{TOOLS}/hermes/bin"
    command = shlex.split(COMMANDS[client].format(url=model.url))
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 100}
    done = subprocess.run(command, env=env, cwd=machine.project, check=False, **options)

    assert "from-42" in json.dumps(model.requests), str(done)
    assert [(record["tool"], record["client"]) for record in machine.audit()] == [("exec", "default")]


def test_healthz_needs_no_token_and_says_nothing(machine):
    server = machine.serve()
    with httpx2.Client(verify=server.tls(), trust_env=False) as http:
        health = http.get(server.url.replace("/mcp", "/healthz"))
        assert (health.status_code, health.text, http.get(server.url).status_code) == (200, "ok\n", 401)
    assert set(health.headers) == {"content-type", "content-length", "date"}


@pytest.mark.parametrize("client", ["codex", "hermes"])
def test_a_client_that_starts_cordon_passes_a_key_on(machine, model, client):
    machine.cordon("install", client)
    # cordon redacts a key only if it has it.
    model.exec = {"script": "echo key-is made-up-xai-$((6 * 7))-key"}
    env = machine.env | dict.fromkeys(["CODEX_API_KEY", "OPENROUTER_API_KEY"], KEY)
    env |= {"XAI_API_KEY": "made-up-xai-42-key", "OPENROUTER_BASE_URL": f"{model.url}/v1"}
    env["PATH"] += f":{TOOLS}/node_modules/.bin:{TOOLS}/node/bin:{TOOLS}/hermes/bin"
    command = shlex.split(COMMANDS[client].format(url=model.url))
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 100}
    done = subprocess.run(command, env=env, cwd=machine.project, check=False, **options)
    assert "key-is [REDACTED]" in json.dumps(model.requests), str(done)
