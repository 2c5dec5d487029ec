"""A scratch machine that runs cordon, and the official MCP SDK as a blocking client of it."""

import json
import os
import re
import signal
import ssl
import subprocess
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx2
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

BINARY = os.environ["CORDON_TEST_BINARY"]
TOOLS = Path(os.environ["CORDON_TEST_TOOLS"])
AGENTS = ["claude", "codex", "gemini", "grok", "hermes", "opencode"]
ERAS = ["legacy", "2026-07-28"]
TIMEOUT = 60


def eventually(check):
    """Returns the first true value of `check`."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := check()):
        assert time.monotonic() < deadline, "it never happened"
        # So that asking a server stays within its rate limit.
        time.sleep(0.025)
    return value


@contextmanager
def daemon(*command, **options):
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


class Machine:
    def __init__(self, top):
        self.top = top
        self.home = top / "home"
        self.root = self.home / "Work"
        self.project = self.root / "project"
        self.project.mkdir(parents=True)
        self.config = self.home / ".config/cordon"
        self.state = self.home / ".local/state/cordon"
        self.env = {"HOME": str(self.home), "PATH": "/usr/local/bin:/usr/bin:/bin"}
        self.write(".gitconfig", "[user]\nname = Test\nemail = test@example.com\n")
        self.token = json.loads(self.cordon("setup", "--listen", "127.0.0.1:0", "--json"))["token"]
        self.base_config = (self.config / "config.toml").read_text()
        self.servers = []

    def write(self, name, text, mode=0o644):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        return path

    def configure(self, text):
        """`text` goes on from the [http] table."""
        (self.config / "config.toml").write_text(f"{self.base_config}\n{text}\n")

    def install(self, prefix):
        """Gives runs the programs in `prefix`, before all others."""
        folder = prefix / "bin"
        self.write(".config/cordon/profiles/base.toml", f"extends = 'base'\nfiles.runtime = ['{prefix}']")
        self.env["PATH"] = f"{folder}:{self.env['PATH']}"
        self.base_config = self.base_config.replace("path = [", f'path = ["{folder}", ')
        self.configure("")

    def run(self, *args, **options):
        options = {"env": self.env, "cwd": self.project, "capture_output": True, "text": True, "timeout": 120} | options
        return subprocess.run([BINARY, *map(str, args)], check=False, **options)

    def cordon(self, *args):
        done = self.run(*args)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def audit(self):
        return [json.loads(line) for line in self.cordon("audit", "--json").splitlines()]

    def serve(self, *flags, under=()):
        self.servers.append(Server(self, flags, under))
        return self.servers[-1]

    def stdio(self, *flags, mode="legacy", **options):
        parameters = StdioServerParameters(command=BINARY, args=["serve", *flags], env=self.env)
        return connected(lambda: Client(parameters, mode=mode, **options))

    def close(self):
        for server in self.servers:
            server.process.terminate()
            server.process.wait(TIMEOUT)


class Server:
    def __init__(self, machine, flags, under):
        self.machine = machine
        self.log = machine.top / f"server-{len(machine.servers)}.log"
        with self.log.open("w") as log:
            command = [*under, BINARY, "serve", "--http", *flags]
            self.process = subprocess.Popen(command, env=machine.env, stdin=subprocess.DEVNULL, stderr=log)
        self.url = eventually(self.listening)[1]

    def listening(self):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(r"listening on (\S+)\n", self.log.read_text())

    def tls(self):
        return ssl.create_default_context(cafile=self.machine.config / "tls/ca.pem")

    def connect(self, token=None, mode="legacy", tls=None, **options):
        @asynccontextmanager
        async def client():
            headers = {"Authorization": f"Bearer {token or self.machine.token}"}
            http = httpx2.AsyncClient(headers=headers, verify=tls or self.tls(), trust_env=False, timeout=TIMEOUT * 2)
            async with http, Client(streamable_http_client(self.url, http_client=http), mode=mode, **options) as inner:
                yield inner

        return connected(client)

    def reload(self):
        """Returns the line that the server logs about it."""
        seen = len(self.log.read_text())
        self.process.send_signal(signal.SIGHUP)
        return eventually(lambda: re.search(r"(reloaded|keeping the old).*\n", self.log.read_text()[seen:]))[0]


@contextmanager
def connected(make_client):
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(make_client()) as client:
        yield Session(portal, client)


class Session:
    def __init__(self, portal, client):
        self.portal, self.client = portal, client
        self.progress = []

    def begin(self, tool, /, **arguments):
        """Returns a future of the raw result. Cancelling it cancels the call."""

        async def note(_progress, _total, message):
            self.progress.append(message)

        return self.portal.start_task_soon(lambda: self.client.call_tool(tool, arguments, progress_callback=note))

    def attempt(self, tool, /, **arguments):
        return self.begin(tool, **arguments).result().structured_content

    def call(self, tool, /, **arguments):
        result = self.attempt(tool, **arguments)
        assert "error" not in result, result
        return result

    def refused(self, code, tool, /, **arguments):
        """Returns the message."""
        result = self.begin(tool, **arguments).result()
        assert result.is_error and result.structured_content["error"]["code"] == code, result.structured_content
        return result.structured_content["error"]["message"]

    def tools(self):
        return {tool.name for tool in self.portal.call(self.client.list_tools).tools}

    def audit(self):
        text = self.portal.call(self.client.read_resource, "audit://log").contents[0].text
        return [json.loads(line) for line in text.splitlines()]

    def output(self, job_id, stream="stdout", **options):
        text, page = "", {"truncated": True, "next_offset": 0}
        while page["truncated"]:
            page = self.call("job_output", job_id=job_id, stream=stream, offset=page["next_offset"], **options)
            text += page["content"]
        return text
