"""Who may do what: levels, narrowed tokens, command rules, consent, rates and reloads."""

import re
import socket
import time

import anyio
import httpx2
import pytest
from mcp.types import ElicitResult

from harness import AGENTS, ERAS, eventually

LEVELS = ["none", "observe", "manage", "exec"]
JOB = {"job_id": "j-00000000"}
# Each tool's level, arguments, and the error that it gives once it is admitted.
TOOLS = {
    "status": ("none", {}, None),
    "file_read": ("observe", {"path": "file"}, None),
    "file_search": ("observe", {"pattern": "a"}, None),
    "file_list": ("observe", {}, None),
    "file_stat": ("observe", {"path": "file"}, None),
    "list_allowed_commands": ("observe", {}, None),
    "job_status": ("observe", JOB, "not_found"),
    "job_wait": ("observe", JOB, "not_found"),
    "job_output": ("observe", JOB, "not_found"),
    "ps": ("observe", {}, None),
    "tail_log": ("observe", {"path": "file"}, None),
    "job_list": ("observe", {}, None),
    "file_write": ("manage", {"path": "new", "content": ""}, None),
    "file_edit": ("manage", {"path": "file", "old": "a", "new": "b"}, None),
    "system_run": ("exec", {"command": "pwd"}, None),
    "exec": ("exec", {"script": "true"}, None),
    "job_input": ("exec", JOB | {"text": "x"}, "not_found"),
    "job_kill": ("exec", JOB, "not_found"),
    "job_diff": ("observe", JOB, "not_found"),
    **dict.fromkeys(["job_apply", "job_undo", "job_discard"], ("exec", JOB, "not_found")),
    **{f"{agent}_execute": ("exec", {"prompt": " "}, "invalid_argument") for agent in AGENTS},
}


@pytest.mark.parametrize("transport", ["https", "stdio"])
@pytest.mark.parametrize("level", LEVELS)
def test_every_tool_against_every_level(machine, level, transport):
    machine.write("Work/file", "a")
    token = machine.cordon("token", "add", "t", "--access", level)
    with machine.serve().connect(token) if transport == "https" else machine.stdio("--access", level) as client:
        allowed = {tool for tool, (needed, *_) in TOOLS.items() if LEVELS.index(needed) <= LEVELS.index(level)}
        # These two agents are listed only where they are installed.
        listed = allowed - {"gemini_execute", "opencode_execute"}
        assert client.tools() == listed | ({"file_transfer"} if transport == "https" and level != "none" else set())
        for tool, (_, arguments, error) in TOOLS.items():
            code = client.attempt(tool, **arguments).get("error", {}).get("code")
            assert code == (error if tool in allowed else "access_denied"), tool
    assert (machine.root / "new").exists() == ("file_write" in allowed)


def test_a_token_can_be_held_to_roots_and_tools(machine):
    other = machine.write("Work/other/file", "next door")
    (machine.project / "link").symlink_to(other)
    tools = ["--tool", "exec", "--tool", "file_read"]
    token = machine.cordon("token", "add", "t", "--access", "exec", "--root", machine.project, *tools)
    server = machine.serve()
    with server.connect() as client:
        assert client.call("exec", argv=["cat", "project/link"])["stdout"] == "next door"
    with server.connect(token) as client:
        assert client.tools() == {"exec", "file_read"}
        client.refused("access_denied", "file_list")
        client.refused("access_denied", "file_read", path="link")
        client.refused("access_denied", "exec", script="true", cwd="../other")
        assert "No such file" in client.call("exec", argv=["cat", "link"])["stderr"]


def test_a_token_never_gets_more_than_the_server_offers(machine):
    token = machine.cordon("token", "add", "t", "--access", "exec", "--root", machine.top)
    with machine.serve("--access", "observe").connect(token) as client:
        assert client.call("status")["roots"] == [str(machine.root)]
        client.refused("access_denied", "exec", script="true")


def test_a_token_expires(machine):
    server = machine.serve()
    headers = {"Authorization": f"Bearer {machine.cordon('token', 'add', 'brief', '--expires', '3s')}"}
    assert httpx2.get(server.url, verify=server.tls(), headers=headers).status_code != 401
    eventually(lambda: httpx2.get(server.url, verify=server.tls(), headers=headers).status_code == 401)
    assert (
        machine.audit()[-1].items() >= {"client": "brief", "tool": "login", "message": "the token has expired"}.items()
    )


def test_jobs_are_their_owners_and_all_jobs_only_reads(machine):
    def token(name, *flags):
        return machine.cordon("token", "add", name, "--access", "exec", *flags)

    (machine.root / "other").mkdir()
    server = machine.serve()
    with server.connect(token("owner")) as owner:
        job = {"job_id": owner.call("exec", script="sleep 100", cwd="project", wait=0)["job_id"]}
    for stranger in [token("stranger"), token("elsewhere", "--all-jobs", "--root", machine.root / "other")]:
        with server.connect(stranger) as client:
            assert client.call("job_list")["jobs"] == []
            for tool in ["job_status", "job_wait", "job_output", "job_kill"]:
                client.refused("not_found", tool, **job)
    with server.connect(token("watcher", "--all-jobs")) as client:
        assert client.call("job_list")["jobs"][0]["client"] == "owner"
        client.refused("access_denied", "job_kill", **job)
        assert client.call("job_status", **job)["state"] == "running"

        machine.cordon("token", "revoke", "owner")
        assert client.call("job_wait", **job)["state"] == "cancelled"
    with server.connect(token("owner")) as namesake:
        namesake.refused("not_found", "job_status", **job)


def test_command_rules_hold_and_paths_are_the_kernels_business(machine):
    machine.write("Work/project/inside", "inside")
    (machine.project / "link").symlink_to(machine.write("Work/other/file", "next door"))
    machine.configure("""
        [commands]
        git = { subcommands = ["version"] }
        ls = { flags = ["-l", "-a", "--color"] }
        cat = { paths = ["~/Work/project"] }
        head = {}
    """)
    with machine.stdio() as client:
        assert client.call("list_allowed_commands")["rules"]["git"] == {"subcommands": ["version"]}
        for command in ["git version", "ls -la --color=never", "cat inside", "head project/link"]:
            assert client.call("system_run", command=command)["exit_code"] == 0
        for command in ["git push", "git -c a.b=c version", "ls -lR", "echo"]:
            client.refused("not_allowed", "system_run", command=command)
        for command in ["cat link", "cat ../other/file"]:
            assert "No such file" in client.call("system_run", command=command)["stderr"]
        client.refused("access_denied", "system_run", command="cat file", cwd="../other")


class Person:
    def __init__(self, *answers, delay=0):
        self.answers, self.delay, self.questions = list(answers), delay, []

    async def __call__(self, _context, params):
        self.questions.append(params.message)
        await anyio.sleep(self.delay)
        action = self.answers.pop(0)
        return ElicitResult(action=action, content={} if action == "accept" else None)


@pytest.mark.parametrize("era", ERAS)
def test_a_call_runs_only_if_the_person_agrees(machine, era):
    machine.configure(
        "[tools.exec]\nconfirm = true\n[tools.file_write]\nconfirm = true\n[tools.job_list]\nconfirm = true"
    )
    person, server = Person("accept", "decline", "cancel", "decline", "accept"), machine.serve()
    call = {"argv": ["sh", "-c", "echo ran >> log # \x1b[2K"], "cwd": "project"}
    with server.connect(mode=era, elicitation_callback=person) as client:
        client.call("exec", **call)
        client.refused("declined", "exec", **call)
        client.refused("declined", "exec", **call)
        client.refused("declined", "file_write", path="project/log", content="lost")
        assert len(client.call("job_list")["jobs"]) == 1
    for shown in ["sh -c 'echo ran >> log # \\u{1b}[2K'", str(machine.project), "Profile: command"]:
        assert shown in person.questions[0]

    with server.connect(mode=era) as client:
        assert "can't ask" in client.refused("declined", "exec", **call)
    assert (machine.project / "log").read_text() == "ran\n"


@pytest.mark.parametrize("era", ERAS)
def test_a_late_answer_counts_for_nothing(machine, era):
    machine.configure("[tools.exec]\nconfirm = true\nconfirm_timeout = 0.3")
    with machine.stdio(mode=era, elicitation_callback=Person("accept", delay=1)) as client:
        assert "no answer came within 0.3 s" in client.refused("declined", "exec", script="touch ran")
    assert not (machine.root / "ran").exists()


def test_an_answer_is_good_for_one_call_once(machine):
    machine.configure("[tools.exec]\nconfirm = true")
    server = machine.serve()
    options = {"mode": ERAS[1], "elicitation_callback": Person()}
    other_token = machine.cordon("token", "add", "other", "--access", "exec")
    with server.connect(**options) as client, server.connect(other_token, **options) as other:

        def send(sender, script, **reply):
            call = sender.client.session.call_tool
            return sender.portal.call(lambda: call("exec", {"script": script}, allow_input_required=True, **reply))

        def accepted():
            question = send(client, "echo >> ran")
            answers = dict.fromkeys(question.input_requests, ElicitResult(action="accept", content={}))
            return {"input_responses": answers, "request_state": question.request_state}

        assert send(client, "touch other", **accepted()).is_error
        assert send(client, "echo >> ran", **(accepted() | {"request_state": "forged"})).is_error
        reply = accepted()
        assert send(other, "echo >> ran", **reply).is_error
        assert not send(client, "echo >> ran", **reply).is_error
        assert send(client, "echo >> ran", **reply).is_error
    assert (machine.root / "ran").read_text() == "\n" and not (machine.root / "other").exists()


def test_rates_are_limited_for_each_client_and_tool(machine):
    machine.configure("[rate]\nper_second = 0.001\nburst = 4\n[tools.job_list]\nper_second = 0.5\nburst = 1")
    server = machine.serve()
    with server.connect() as client:
        client.call("job_list")
        wait = re.search(
            r"job_list is reached.*retry in ([\d.]+) s", client.refused("rate_limited", "job_list"), re.DOTALL
        )
        client.call("status")
        time.sleep(float(wait[1]))
        client.call("job_list")
        client.call("status")
        assert "this client" in client.refused("rate_limited", "status")
    with server.connect(machine.cordon("token", "add", "other")) as client:
        client.call("status")


def test_a_reload_changes_settings_and_certificate_but_no_running_job(machine):
    def certified_names():
        with socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port)) as plain:
            return str(server.tls().wrap_socket(plain, server_hostname="localhost").getpeercert())

    server = machine.serve()
    with server.connect() as client:
        job = client.call("exec", script="until test -e go; do sleep 0.05; done; echo old=$NEW", wait=0)["job_id"]
        machine.write(".config/cordon/profiles/command.toml", "extends = 'command'\nenv.set.NEW = '1'")
        machine.configure("[tools.system_run]\nenabled = false")
        machine.cordon("setup", "--name", "vm.example.com")
        assert "vm.example.com" not in certified_names()
        assert "reloaded" in server.reload()
        assert "vm.example.com" in certified_names()

        machine.configure("[tools.system_run]\nenabeld = true")
        assert "the nearest valid key is `enabled`" in server.reload()
        client.refused("not_allowed", "system_run", command="pwd")
        assert client.call("exec", script="touch go; echo new=$NEW")["stdout"] == "new=1\n"
        assert client.call("job_wait", job_id=job)["stdout"] == "old=\n"


def test_the_command_server_drop_in_asks_before_each_command(machine):
    async def answer(_context, question):
        if "slow" in question.message:
            await anyio.sleep(3)
        return ElicitResult(action="accept", content={})

    machine.env |= {"ALLOWED_COMMANDS": "echo", "CONFIRMATION_TIMEOUT": " 1", "LOG_LEVEL": "WARNING"}
    with machine.stdio("--compat", "command-server", elicitation_callback=answer) as client:
        texts = [
            client.begin("execute_command", command="echo", args=[word]).result().content[0].text
            for word in ["quick", "slow"]
        ]
    assert texts == ["quick\n", "User confirmation timeout after 1 seconds"]
