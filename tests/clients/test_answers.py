"""The real agents: a prompt reaches the model, and a job ends with the model's final answer or says that it has none."""

import json

import pytest

from harness import AGENTS, eventually
from mock_model import ANSWER, shell_call
from test_agents import equip
from test_directing import PAUSE, STEERABLE, begin

SLASHED = {
    "claude": ["/login is broken, fix it", "/usage is wrong", "/reset is slow"],
    "codex": ["/status is broken"],
    "gemini": ["/help is broken", "$ about fails"],
    "grok": ["/context is broken", " /status is broken"],
    "hermes": ["/help is broken"],
    "opencode": ["/src/login.rs is broken", "/compact is broken"],
}
COMMANDS = {"claude": ".claude/commands", "grok": ".grok/commands", "opencode": ".config/opencode/commands"}
BACKGROUND = {"claude": "run_in_background", "gemini": "is_background", "grok": "background", "hermes": "background"}


def execute(client, agent, prompt, **more):
    return client.call(f"{agent}_execute", prompt=prompt, cwd="project", wait=100, timeout=50, **more)


@pytest.mark.parametrize("agent", AGENTS)
def test_a_prompt_that_starts_with_a_slash_reaches_the_model_unless_it_is_the_users_command(machine, model, agent):
    equip(machine, model.url)
    prompts = {prompt: prompt for prompt in SLASHED[agent]}
    if agent in COMMANDS:
        machine.write(f"{COMMANDS[agent]}/mine.md", "own-command-text $ARGUMENTS")
        prompts["/mine now"] = "own-command-text now"
    with machine.stdio() as client:
        for prompt, heard in prompts.items():
            run = execute(client, agent, prompt)
            assert run["agent"]["answer"] == ANSWER and heard in json.dumps(model.requests), (prompt, run)


@pytest.mark.parametrize("agent", STEERABLE)
def test_so_does_a_message(machine, model, agent):
    equip(machine, model.url)
    model.command = PAUSE
    with machine.stdio() as client:
        job = begin(machine, client, agent)
        client.call("job_input", job_id=job, text="/compact is broken too", wait=0)
        (machine.project / "go").touch()
        assert client.call("job_wait", job_id=job, wait=100)["agent"]["answer"] == ANSWER
    assert "/compact is broken too" in json.dumps(model.requests)


def test_so_does_a_prompt_for_grok_with_further_arguments(machine, model):
    equip(machine, model.url)
    assert machine.cordon("agent", "grok", "/status is broken", "--", "--max-turns", "9") == ANSWER
    assert "/status is broken" in json.dumps(model.requests)


def test_a_built_in_command_alone_is_still_one(machine, model):
    equip(machine, model.url)
    assert "Usage" in machine.cordon("agent", "claude", "/usage") and model.requests == []


@pytest.mark.parametrize("agent", AGENTS)
def test_a_final_answer_ends_the_job_although_a_command_still_runs(machine, model, agent):
    def in_background(body):
        if agent in BACKGROUND and (call := shell_call(body, "sleep 600")):
            return call[0], call[1] | {BACKGROUND[agent]: True}
        return None

    equip(machine, model.url)
    model.command = "sleep 600" if agent == "codex" else "sleep 600 > /dev/null 2>&1 &"
    model.choose = in_background
    with machine.stdio() as client:
        run = execute(client, agent, "first-prompt")
        assert (run["state"], run["agent"]["failed"], run["agent"]["answer"]) == ("exited", False, ANSWER), run
        model.requests.clear()
        model.choose, model.command = lambda _: None, "true"
        assert execute(client, agent, "Go on", resume=run["job_id"])["agent"]["answer"] == ANSWER
    assert any(ANSWER in text and "first-prompt" in text for text in map(json.dumps, model.requests[:2]))


def test_so_it_does_for_grok_with_further_arguments(machine, model):
    equip(machine, model.url)
    model.choose = lambda body: (call := shell_call(body, "sleep 600")) and (call[0], call[1] | {"background": True})
    assert machine.cordon("agent", "grok", "Work", "--timeout", "50", "--", "--max-turns", "9") == ANSWER


def test_claude_is_not_ended_while_its_helper_works(machine, model):
    def choose(body):
        told = json.dumps(body["messages"])
        if "first-prompt" not in told:
            return shell_call(body, f"{PAUSE}; sleep 6")
        if "helper-task" not in told:
            return "Agent", {"description": "Help", "prompt": "helper-task", "run_in_background": True}
        return None

    equip(machine, model.url)
    model.choose = choose
    with machine.stdio() as client:
        job = begin(machine, client, "claude")
        eventually(lambda: '"type":"result"' in client.output(job))
        (machine.project / "go").touch()
        assert client.call("job_wait", job_id=job, wait=100)["agent"]["answer"] == ANSWER
    assert (machine.project / "proof.txt").exists(), "it had no turn after its helper's report"


def gemini_reply(text, reason):
    candidate = {"content": {"role": "model", "parts": [{"text": text}] if text else []}}
    return [{"candidates": [candidate | ({"finishReason": reason} if reason else {})], "usageMetadata": {}}]


@pytest.mark.parametrize(
    "reply",
    [
        gemini_reply("", "SAFETY"),
        gemini_reply("Let me see.", "MALFORMED_FUNCTION_CALL"),
        [{"promptFeedback": {"blockReason": "SAFETY"}}],
    ],
    ids=["blocked", "malformed", "prompt blocked"],
)
def test_gemini_fails_if_the_model_gives_it_no_answer(machine, model, reply):
    equip(machine, model.url)
    model.alter = lambda _: reply
    done = machine.run("agent", "gemini", "Work", "--model", "mock-model")
    assert done.returncode == 1 and "without an answer" in done.stderr, done


@pytest.mark.parametrize(("cuts", "code", "answer"), [(1, 0, ANSWER), (9, 1, "")])
def test_geminis_answer_has_nothing_of_a_cut_stream(machine, model, cuts, code, answer):
    equip(machine, model.url)
    # Without a tool to call, the model answers at once.
    machine.write(".gemini/settings.json", json.dumps({"tools": {"core": ["read_file"]}}))
    model.alter = lambda events: gemini_reply("Half a sen", None) if len(model.requests) <= cuts else events
    done = machine.run("agent", "gemini", "Work", "--model", "mock-model")
    assert (done.returncode, done.stdout.strip()) == (code, answer) and len(model.requests) > 1, done
