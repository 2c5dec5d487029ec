"""The real agents on a terminal, and with a limit on their tokens."""

import json

import pytest

from harness import AGENTS, eventually
from mock_model import ANSWER
from test_agents import equip


def named_model(agent):
    return ["--model", "mock-model"] if agent in ["gemini", "grok", "hermes"] else []


def was_sent(model, *texts):
    return any(all(text in json.dumps(body) for text in texts) for body in model.requests)


class Conversation:
    """An interactive agent, detached, so that cordon's own terminal shows its screen."""

    def __init__(self, machine, agent, *flags):
        self.machine = machine
        self.job = machine.cordon("agent", agent, "--detach", *named_model(agent), *flags)

    def show(self):
        return json.loads(self.machine.cordon("job", "show", self.job, "--json"))

    def shows(self, text):
        run = self.show()
        assert run["state"] == "running", run
        return text in (run.get("screen") or self.machine.cordon("job", "output", self.job)[-1500:])

    def type(self, keys):
        assert self.machine.run("job", "input", self.job, "-", input=keys).returncode == 0

    def say(self, text, model):
        """An agent drops keys while it starts, so they are typed until the model has them."""

        def is_sent():
            self.type(text)
            self.type("\n")
            return was_sent(model, text)

        eventually(is_sent)

    def end(self):
        print(self.show().get("screen"))
        return json.loads(self.machine.cordon("job", "kill", self.job, "--json"))


@pytest.mark.parametrize("agent", AGENTS)
def test_an_interactive_conversation_asks_nothing_is_denied_nothing_and_goes_on(machine, model, agent):
    equip(machine, model.url)
    machine.cordon("run", "git", "init")
    # Some ask for trust only where a project has settings of its own.
    for name in [".claude/settings.json", ".gemini/settings.json", ".grok/hooks/own.json"]:
        machine.write(f"Work/project/{name}", "{}")
    machine.write("Work/project/.codex/config.toml", "")
    model.command = None
    conversation = Conversation(machine, agent)
    try:
        conversation.say("first-prompt", model)
        eventually(lambda: conversation.shows(ANSWER))
    finally:
        run = conversation.end()
    assert "denials" not in run and run["agent"]["input_tokens"] >= 100, run

    conversation = Conversation(machine, agent, "--continue")
    try:
        eventually(lambda: conversation.shows(ANSWER))
        conversation.say("second-prompt", model)
        eventually(lambda: was_sent(model, "first-prompt", "second-prompt"))
    finally:
        conversation.end()

    assert machine.cordon("agent", agent, "third-prompt", "--continue") == ANSWER
    assert was_sent(model, "first-prompt", "third-prompt")


@pytest.mark.parametrize("agent", AGENTS)
def test_a_looping_agent_ends_at_its_tokens_and_can_be_resumed(machine, model, agent):
    equip(machine, model.url)
    model.loops = True
    with machine.stdio() as client:
        run = client.call(f"{agent}_execute", prompt="first-prompt", cwd="project", max_tokens=300, wait=100)
        assert [(denial["kind"], denial["target"]) for denial in run["denials"]] == [("limit", "tokens")], run
        spent = run["agent"]["input_tokens"] + run["agent"]["output_tokens"]
        assert 300 <= spent <= 120 * len(model.requests) <= 600 and run["agent"]["failed"]
        model.loops = False
        resumed = client.call(f"{agent}_execute", prompt="second-prompt", resume=run["job_id"], wait=100)
        assert resumed["agent"]["answer"] == ANSWER and was_sent(model, "first-prompt", "second-prompt"), resumed
