"""The official SDK with terminals, large files and a list of tools that changes."""

import hashlib
import subprocess
import threading

import pytest
from mcp import Client, StdioServerParameters
from mcp.types import ElicitResult

from harness import BINARY, ERAS, TIMEOUT, connected


@pytest.mark.parametrize("era", ERAS)
def test_a_debugger_and_a_pager(machine, era):
    machine.write("Work/project/sum.py", "total = 6 * 7\nbreakpoint()\nprint('over')\n")
    with machine.stdio(mode=era) as client:
        job = client.call("exec", argv=["python3", "sum.py"], cwd="project", tty=True)
        assert job["stdout"].endswith("(Pdb) ")
        assert "42" in client.call("job_input", job_id=job["job_id"], text="p total\n", until="(Pdb) ")["stdout"]
        assert client.call("job_input", job_id=job["job_id"], text="c\n", until="never")["exit_code"] == 0

        job = client.call("exec", script="seq 500 | less", tty=True)
        assert job["screen"].split()[:2] == ["1", "2"]
        assert client.call("job_input", job_id=job["job_id"], text="G", until="(END)")["screen"].split()[-2] == "500"
        assert client.call("job_input", job_id=job["job_id"], text="q", until="never")["exit_code"] == 0


def test_curl_carries_a_file_both_ways_after_consent(machine):
    questions = []

    async def agree(_, request):
        questions.append(request.message)
        return ElicitResult(action="accept", content={})

    machine.configure("[tools.file_write]\nconfirm = true")
    source = machine.top / "source"
    source.write_bytes(hashlib.shake_128().digest(20 << 20))
    curl = ["curl", "-sSf", "--cacert", machine.config / "tls/ca.pem"]
    with machine.serve().connect(elicitation_callback=agree) as client:
        up = client.call("file_transfer", path="project/data", direction="upload")["url"]
        subprocess.run([*curl, "-T", "-", up], input=source.read_bytes(), check=True, capture_output=True)
        down = client.call("file_transfer", path="project/data", direction="download")["url"]
        assert subprocess.run([*curl, down], check=True, capture_output=True).stdout == source.read_bytes()
    assert len(questions) == 1 and "project/data" in questions[0]


@pytest.mark.parametrize("way", ["http", "bridge"])
def test_a_session_hears_of_changed_tools_and_of_nothing_else(machine, way):
    changes = threading.Semaphore(0)

    async def hear(message):
        if getattr(message, "method", "") == "notifications/tools/list_changed":
            changes.release()

    server = machine.serve()
    arguments = ["connect", server.url, "--ca", str(machine.config / "tls/ca.pem")]
    bridge = StdioServerParameters(command=BINARY, args=arguments, env=machine.env | {"CORDON_TOKEN": machine.token})
    through_bridge = connected(lambda: Client(bridge, mode="legacy", message_handler=hear))
    with through_bridge if way == "bridge" else server.connect(message_handler=hear) as client:
        assert "exec" in client.tools()
        server.reload()
        assert not changes.acquire(timeout=0.5)
        machine.configure("[tools.exec]\nenabled = false")
        server.reload()
        assert changes.acquire(timeout=TIMEOUT) and "exec" not in client.tools()


def test_a_subscription_hears_of_changed_tools(machine):
    server = machine.serve()
    with server.connect(mode="2026-07-28") as client:
        with client.portal.wrap_async_context_manager(client.client.listen(tools_list_changed=True)) as events:
            machine.configure("[tools.exec]\nenabled = false")
            server.reload()
            assert "ToolsListChanged" in repr(client.portal.start_task_soon(anext, aiter(events)).result(TIMEOUT))
        assert "exec" not in client.tools()
