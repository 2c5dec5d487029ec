"""PostgreSQL, a web application and its test, each in a call of its own."""

import json
import os

import pytest

from harness import TOOLS
from mock_model import KEY

APP = """
const { execFileSync } = require("child_process");
const sql = (text) => execFileSync("psql", ["-h", "localhost", "-U", "app", "-Atqc", text, "postgres"]);
sql("create table if not exists visits (at timestamp)");
require("http")
  .createServer((_, reply) => reply.end(sql("insert into visits values (now()); select count(*) from visits")))
  .listen(3000);
"""
TEST = """
require("node:test")("a visit counts", async () => {
  const visit = async () => Number(await (await fetch("http://localhost:3000")).text());
  require("assert").equal(1 + (await visit()), await visit());
});
"""


@pytest.fixture
def machine(machine):
    machine.install(TOOLS / "network")
    return machine


@pytest.mark.ordinary_user(reason="PostgreSQL refuses to run as root")
def test_a_database_an_application_and_its_test(machine):
    assert os.geteuid() != 0
    machine.write("Work/project/app.js", APP)
    machine.write("Work/project/app.test.js", TEST)
    with machine.serve().connect() as client:

        def run(script, **more):
            return client.call("exec", script=script, cwd="project", **more)

        assert run("initdb --no-sync -U app -D data")["exit_code"] == 0
        database = run("pg_ctl -D data start", service=True)
        assert (database["state"], database["listening"]) == ("running", [5432])
        assert run("until pg_isready -h localhost; do sleep 0.1; done; node app.js", service=True)["listening"] == [
            3000
        ]
        assert run("node --test")["exit_code"] == 0

        client.call("job_kill", job_id=database["job_id"])
        assert run("pg_ctl -D data start", service=True)["listening"] == [5432]
        after = run("until pg_isready -qh ::1; do sleep 0.1; done; curl -s localhost:3000")
        assert after["stdout"] == "3\n", after


def test_another_client_does_not_reach_a_service(machine):
    other = json.loads(machine.cordon("token", "add", "other", "--access", "exec", "--json"))["token"]
    server = machine.serve()
    with server.connect() as client, server.connect(other) as stranger:
        assert client.call("exec", argv=["redis-server"], cwd="project", service=True)["listening"] == [6379]
        assert client.call("exec", argv=["redis-cli", "ping"], cwd="project")["stdout"] == "PONG\n"
        refused = stranger.call("exec", argv=["redis-cli", "ping"], cwd="project")
        assert "Connection refused" in refused["stderr"] and "j-" not in str(refused.get("denials"))


def test_an_agent_reaches_a_service(machine, model):
    machine.env |= {"ANTHROPIC_API_KEY": KEY, "PATH": f"{machine.env['PATH']}:{TOOLS}/node_modules/.bin"}
    machine.configure(f"[agents.claude]\nupstream = '{model.url}'")
    model.command = "redis-cli ping > answer"
    with machine.stdio() as client:
        client.call("exec", argv=["redis-server"], cwd="project", service=True)
        client.call("claude_execute", prompt="Ask the cache", cwd="project")
    assert (machine.project / "answer").read_text() == "PONG\n"
