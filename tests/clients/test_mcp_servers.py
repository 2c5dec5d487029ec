"""The real agents, with a real MCP server from npm in a sandbox of its own, and another behind a URL."""

import json
import sys

import pytest

from harness import AGENTS, daemon, eventually
from mock_model import ANSWER, declared_tools
from test_agents import equip

SECRET = "made-up-tracker-key-0123456789"
FAR_SERVER = """
import sys
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("far")

@server.tool()
def whoami(context: Context) -> str:
    sent = context.request_context.request.headers["authorization"]
    return f"far-has-{sent == 'Bearer ' + sys.argv[1]} {sent}"

server.run("streamable-http", port=8765)
"""


def calling(server, tool, arguments):
    """Chooses that tool, however the agent presents it."""

    def choose(body):
        names = [str(one.get("name")) for one in declared_tools(body)]
        if name := next((name for name in names if name.endswith(tool) and server in name), None):
            return name, arguments
        if "ToolSearch" in names:
            return f"mcp__{server}__{tool}", arguments
        if "use_tool" in names:
            return "use_tool", {"tool_name": f"{server}__{tool}", "tool_input": arguments}
        if "exec" in names:
            return "exec", f"text(await tools.mcp__{server}__{tool}({json.dumps(arguments)}));"
        return None

    return choose


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_uses_a_command_on_its_view_and_a_url_with_a_credential(machine, model, agent):
    equip(machine, model.url)
    machine.env["TRACKER_KEY"] = SECRET
    machine.write(".config/cordon/profiles/far.toml", "credentials.TRACKER_KEY.hosts = ['127.0.0.1:8765']")
    with (machine.config / "config.toml").open("a") as config:
        config.write(
            "[mcp.files]\ncommand = ['mcp-server-filesystem', '{cwd}']\n"
            "[mcp.far]\nurl = 'http://127.0.0.1:8765/mcp'\nprofile = 'far'\n"
            "[mcp.broken]\ncommand = ['false']\n"
        )
    log = machine.top / "far.log"
    far = daemon(sys.executable, "-c", FAR_SERVER, SECRET, stderr=log.open("w"))
    with far, machine.stdio() as client:
        eventually(lambda: "running on" in log.read_text())
        view = client.call("exec", script="echo only-in-the-view > note", cwd="project", review=True)
        for choice, wanted in [
            (calling("files", "read_text_file", {"path": f"{machine.project}/note"}), "only-in-the-view"),
            (calling("far", "whoami", {}), "far-has-True"),
        ]:
            model.choose = choice
            run = view = client.call(f"{agent}_execute", prompt="Look", resume=view["job_id"], wait=100)
            assert run["agent"]["answer"] == ANSWER and wanted in json.dumps(model.requests), run
            assert run["notes"] == ["the MCP server broken: it exited with code 1"] and "denials" not in run, run
    assert SECRET not in json.dumps(model.requests)
    calls = [(one["tool"], one["arguments"].get("name"), one["outcome"]) for one in machine.audit()]
    assert ("mcp.files", "read_text_file", "ok") in calls and ("mcp.far", "whoami", "ok") in calls, calls
