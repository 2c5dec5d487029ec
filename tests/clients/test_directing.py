"""Watching, steering and resuming the real agents, and landing what they made."""

import json
import subprocess
import time

import pytest

from harness import AGENTS, eventually
from mock_model import ANSWER, shell_call
from test_agents import equip

STEERABLE = ["claude", "codex", "grok", "opencode"]
PAUSE = "touch began; until test -e go; do sleep 0.05; done"


def begin(machine, client, agent):
    job = client.call(f"{agent}_execute", prompt="first-prompt", cwd="project", wait=0)["job_id"]
    eventually((machine.project / "began").exists)
    return job


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_is_watched_and_steered_or_says_that_it_cannot_be(machine, model, agent):
    equip(machine, model.url)
    model.command = PAUSE
    with machine.stdio() as client:
        job = begin(machine, client, agent)
        assert client.call("job_status", job_id=job)["agent"]["steerable"] == (agent in STEERABLE)
        if agent in STEERABLE:
            eventually(lambda: client.call("job_status", job_id=job)["agent"].get("steps"))
            client.call("job_input", job_id=job, text="use-tabs-instead", wait=0)
        else:
            assert "resume" in client.refused("invalid_argument", "job_input", job_id=job, text="use-tabs-instead")
        seen = client.call("job_status", job_id=job)
        (machine.project / "go").touch()
        ended = client.call("job_wait", job_id=job, since=seen["cursor"], wait=100)
    steps = seen["agent"].get("steps", []) + ended["agent"]["steps"]
    assert any(step["kind"] == "command" and "touch began" in step["text"] for step in steps), steps
    assert (ended["agent"]["answer"], ended["agent"]["failed"], ended["stdout"]) == (ANSWER, False, ""), ended
    assert ("use-tabs-instead" in json.dumps(model.requests)) == (agent in STEERABLE)


@pytest.mark.parametrize("agent", STEERABLE)
def test_messages_that_race_with_the_end_of_a_turn_are_delivered_or_refused(machine, model, agent):
    equip(machine, model.url)
    model.command = PAUSE
    with machine.stdio() as client:
        job = begin(machine, client, agent)
        (machine.project / "go").touch()
        taken = []
        # Ever further apart, until one comes too late.
        while "error" not in client.attempt("job_input", job_id=job, text=f"message-{len(taken)}.", wait=0):
            taken.append(f"message-{len(taken)}.")
            assert len(taken) < 15, client.output(job)[-6000:]
            time.sleep(0.02 * 1.5 ** len(taken))
        assert not client.call("job_wait", job_id=job, wait=100)["agent"]["failed"]
    heard = json.dumps(model.requests)
    assert taken and [text for text in taken if text not in heard] == [] and f"message-{len(taken)}." not in heard


@pytest.mark.parametrize("agent", AGENTS)
def test_a_conversation_outlives_its_server(machine, model, agent):
    equip(machine, model.url)
    model.command = PAUSE
    server = machine.serve()
    with server.connect(mode="2026-07-28") as client:
        job = begin(machine, client, agent)
    server.process.kill()
    server.process.wait()
    model.requests.clear()
    model.command = "true"
    assert machine.cordon("agent", agent, "Go on", "--resume", job) == ANSWER
    assert "first-prompt" in json.dumps(model.requests)


def test_an_agent_rides_out_an_outage(machine, model):
    equip(machine, model.url)
    began = []

    def fault():
        began.append(time.monotonic())
        return (503, {"retry-after": "9"}) if began[-1] < began[0] + 17 else None

    model.fault = fault
    assert machine.cordon("agent", "claude", "Work") == ANSWER and began[-1] > began[0] + 17


def test_a_days_work(machine, model):
    def git(script):
        return subprocess.check_output(script, shell=True, cwd=machine.project, env=machine.env, text=True).strip()

    def choose(body):
        """The command for the latest of these words that the agent has been told."""
        commands = {
            "task-top": "sed -i 1s/1/top/ lines; sleep 5",
            "steer-top": "sed -i 1s/top/steered/ lines",
            "task-bottom": "sed -i 20s/20/half/ lines; sleep 100",
            "steer-bottom": "sed -i 20s/half/steered-too/ lines",
            "task-notes": "echo one > notes; git add notes; git commit -qm notes; echo two >> notes",
        }
        told = [word for word in commands if word in json.dumps(body)]
        return told and shell_call(body, commands[told[-1]])

    def shows(job, text):
        return text in client.call("job_diff", job_id=job)["diff"]

    equip(machine, model.url)
    model.choose = choose
    git("git init -qb main && seq 20 > lines && git add . && git commit -qm first")
    with machine.serve().connect() as client:
        top, bottom, notes = (
            client.call(f"{agent}_execute", prompt=task, cwd="project", review=True, wait=0)["job_id"]
            for agent, task in [("claude", "task-top"), ("codex", "task-bottom"), ("grok", "task-notes")]
        )
        eventually(lambda: shows(top, "+top"))
        client.call("job_input", job_id=top, text="steer-top", wait=0)
        eventually(lambda: shows(bottom, "+half"))
        assert client.call("job_kill", job_id=bottom)["state"] == "killed"
        bottom = client.call("codex_execute", prompt="steer-bottom", resume=bottom, wait=0)["job_id"]
        for job in top, bottom, notes:
            assert client.call("job_wait", job_id=job, wait=100)["agent"]["answer"] == ANSWER
        assert git("git status --short") == ""

        client.call("job_apply", job_id=top, merge=True)
        assert client.call("job_apply", job_id=bottom, merge=True)["merged"] == ["lines"]
        assert client.call("job_apply", job_id=notes, branch="notes")["ref"] == "refs/heads/notes"
    assert git("grep '[a-z]' lines") == "steered\nsteered-too"
    assert git("git show notes:notes") == "one\ntwo" and git("git status --short") == "M lines"
