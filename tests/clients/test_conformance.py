"""The MCP project's own checkers."""

import asyncio
import json
import subprocess

import pytest
from anyio.from_thread import start_blocking_portal

from harness import TOOLS

LEGACY = ["server-initialize", "server-session-lifecycle", "ping", "server-sse-polling"]
EITHER = ["tools-list", "resources-list", "server-sse-multiple-streams", "dns-rebinding-protection"]
STATELESS = ["http-header-validation", "sep-2164-resource-not-found"]
SCENARIOS = [(name, "2025-11-25") for name in LEGACY + EITHER] + [(name, "2026-07-28") for name in EITHER + STATELESS]


def node(machine, program, *args):
    env = machine.env | {"PATH": f"{TOOLS}/node/bin:/usr/bin:/bin"}
    command = [TOOLS / "node_modules/.bin" / program, *args]
    return subprocess.run(command, env=env, cwd=machine.top, capture_output=True, text=True, timeout=120, check=False)


@pytest.fixture
def url(machine):
    """Plain HTTP through a relay that adds the token, since the suite can send no header."""
    (machine.config / "config.toml").write_text("roots = ['~/Work']\nhttp.listen = '127.0.0.1:0'")
    port = int(machine.serve().url.split(":")[2].removesuffix("/mcp"))
    line = b" /mcp HTTP/1.1\r\n"

    async def copy(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data.replace(line, line + f"Authorization: Bearer {machine.token}\r\n".encode()))
        finally:
            writer.close()

    async def relay(reader, writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, server_writer), copy(server_reader, writer), return_exceptions=True)

    with start_blocking_portal() as portal:
        listener = portal.call(asyncio.start_server, relay, "127.0.0.1", 0)
        yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/mcp"
        portal.call(listener.close)


def checks(machine, url, scenario, version):
    results = machine.top / "results"
    done = node(
        machine, "conformance", "server", "--url", url, "--scenario", scenario, "--spec-version", version, "-o", results
    )
    found = [check for file in results.rglob("checks.json") for check in json.loads(file.read_text())]
    assert found, done.stdout + done.stderr
    return {check["id"]: check.get("errorMessage") for check in found if check["status"] == "FAILURE"}


@pytest.mark.parametrize(("scenario", "version"), SCENARIOS)
def test_a_scenario_passes(machine, url, scenario, version):
    assert checks(machine, url, scenario, version) == {}


def test_the_stateless_scenario_fails_only_where_it_needs_fixture_tools(machine, url):
    failures = checks(machine, url, "server-stateless", "2026-07-28")
    assert all("test_" in message for message in failures.values()), failures


def test_the_inspector_finds_nothing_to_say_about_the_schemas(machine, url):
    done = node(machine, "mcp-inspector", "--cli", url, "--transport", "http", "--method", "tools/list", "--strict")
    assert (done.returncode, done.stderr) == (0, "")
    assert len(json.loads(done.stdout)["tools"]) >= 15
