"""A network that has a proxy with a password, and a certificate authority of its own."""

import json
from urllib.parse import quote

import pytest

from company import PASSWORD, authority, proxy
from forge import Quiet, Running
from harness import TOOLS
from mock_model import ANSWER, KEY

# Only the proxy can resolve it.
FAR = "far.example.com"


class Hello(Quiet):
    def do_GET(self):
        self.reply(200, b"hello\n")


@pytest.fixture
def company(machine):
    certificate, context = authority(machine.top / "company")
    (machine.config / "company.pem").write_bytes(b"\xef\xbb\xbf" + certificate.read_bytes().replace(b"\n", b"\r\n"))
    with proxy() as server, Running("203.0.113.7", Hello, 443, context), Running("203.0.113.7", Hello, 8080):
        server.tls = context
        server.settings = f"""
            [network]
            proxy = "http://me:{quote(PASSWORD)}@{server.address}"
            no_proxy = ["other.example.com"]
            ca_file = "company.pem"
        """
        machine.configure(server.settings)
        yield server


def test_runs_go_through_the_proxy_and_trust_the_authority(machine, company):
    script = f"""
        curl -sS https://{FAR}; curl -sS --noproxy '*' https://{FAR}; curl -sS http://{FAR}:8080/
        curl -sS https://other.example.com
    """
    allowed = ["--allow-host", "*.example.com", "--allow-host", f"{FAR}:8080"]
    assert machine.cordon("run", *allowed, "sh", "-c", script).split() == ["hello"] * 4
    assert company.seen == [f"CONNECT {FAR}:443"] * 2 + [f"GET http://{FAR}:8080/"]
    assert machine.run("run", "curl", "-sS", f"https://{FAR}").returncode != 0 and len(company.seen) == 3


def test_an_agents_api_is_reached_through_the_proxy(machine, company):
    class Model(Quiet):
        def do_POST(self):
            self.body()
            self.reply(200, ANSWER.encode() if self.headers["x-api-key"] == KEY else b"no key")

    agent = machine.write("agent", '#!/bin/sh\ncurl -sS -d "" -H "x-api-key: $MY_KEY" "$MY_URL/v1"\n', 0o755)
    with Running("203.0.113.7", Model, tls=company.tls) as model:
        profile = f"""
            [agent]
            program = "{agent}"
            [agent.api]
            upstream = "https://{FAR}:{model.server_port}"
            url_env = "MY_URL"
            keys = [{{ secret = "MY_KEY", header = "x-api-key" }}]
        """
        machine.write(".config/cordon/profiles/mine.toml", f"files.write = ['$workspace']\n{profile}")
        machine.env |= {"MY_KEY": KEY, "PATH": f"{machine.env['PATH']}:{TOOLS}/node_modules/.bin"}
        with machine.stdio() as client:
            assert client.call("mine_execute", prompt="Work", cwd="project")["agent"]["answer"] == ANSWER
        assert company.seen == [f"CONNECT {FAR}:{model.server_port}"]


def test_the_password_is_a_secret(machine, company):
    machine.write("Work/project/note", PASSWORD)
    with machine.stdio() as client:
        seen = client.call("exec", script="cat note; env", cwd="project")["stdout"]
    assert "PATH=" in seen and PASSWORD not in seen
    assert "made-up" not in machine.cordon("run", "env") + machine.run("doctor").stdout

    machine.configure(company.settings.replace("made-up", "wrong"))
    for direct in ["", "*"]:
        failed = machine.run("run", "--allow-host", FAR, "--json", "curl", "--noproxy", direct, f"https://{FAR}").stdout
        assert "HTTP 407" in failed and "wrong" not in failed


def test_doctor_notices_a_proxy_that_is_not_used(machine, company):
    def verdict():
        checks = json.loads(machine.run("doctor", "--json").stdout)["checks"]
        return {check["name"]: check["status"] for check in checks if check["name"] in ["proxy", "nftables"]}

    machine.env["HTTPS_PROXY"] = f"http://{company.address}"
    assert verdict() == {"proxy": "ok", "nftables": "ok"}
    machine.configure("")
    assert verdict() == {"proxy": "warn", "nftables": "ok"}
