"""What is kept and what is not: jobs, the audit log and secrets, through crashes and a full disk."""

import contextlib
import json
import random
import sqlite3
import subprocess
import threading
import time
from pathlib import Path

import httpx2
import pytest

from harness import BINARY, ERAS, eventually

SECRET = "made-up secret value"
SHAPED = "ghp_" + "a1" * 18


@pytest.mark.parametrize("era", ERAS)
def test_a_job_outlasts_its_call_and_its_client(machine, era):
    server = machine.serve()
    with server.connect(mode=era) as client:
        run = client.call("exec", script="echo first; until test -e go; do sleep 0.05; done; echo second", wait=0.2)
        assert run["state"] == "running"
    with server.connect(mode=era) as client:
        eventually(lambda: client.output(run["job_id"]) == "first\n")
        waiting = client.begin("job_wait", job_id=run["job_id"])
        eventually(lambda: client.progress)
        waiting.cancel()
        assert client.call("job_wait", job_id=run["job_id"], wait=0.2)["state"] == "running"
        (machine.root / "go").touch()
        assert client.call("job_wait", job_id=run["job_id"])["stdout"] == "first\nsecond\n"


def test_a_stdio_servers_jobs_end_with_it(machine):
    with machine.stdio() as client:
        job = client.call("exec", script="sleep 100", wait=0)["job_id"]
    assert json.loads(machine.cordon("job", "wait", job, "--json"))["state"] == "interrupted"


def test_secrets_appear_nowhere(machine):
    machine.configure("[secrets]\nMINE = { command = ['printenv', 'SOURCE'] }")
    machine.env |= {"SOURCE": SECRET, "CORDON_LOG": "trace"}
    secrets = [SECRET, SHAPED, machine.token]
    machine.write("Work/file", "\n".join(secrets))
    machine.write(f"Work/{SECRET}", "")
    (machine.root / "binary").write_bytes(b"\xff" + SECRET.encode())
    in_pieces = r"head -c 9 file; sleep 0.2; printf '\033[1m'; tail -c +10 file"
    server = machine.serve()
    with server.connect() as client:
        run = client.call("exec", script=f"{in_pieces}; echo '{SECRET}' >&2")
        assert (run["stdout"], run["stderr"]) == ("\n".join(["[REDACTED]"] * 3), "[REDACTED]\n")
        assert client.output(run["job_id"], max_bytes=5) == run["stdout"]
        assert client.call("file_read", path="binary")["content"] == "/1tSRURBQ1RFRF0="
        calls = [("file_read", {"path": "file"}), ("file_read", {"path": SHAPED}), ("file_list", {}), ("job_list", {})]
        seen = str([client.attempt(tool, **arguments) for tool, arguments in calls] + client.audit())
    # A checkpoint holds the workspace's own files and their names as they are.
    files = [path for path in machine.state.rglob("*") if path.is_file() and not {"objects", "stamps"} & {*path.parts}]
    stored = b"".join(path.read_bytes() for path in files).decode("latin1")
    assert "[REDACTED]" in server.log.read_text() and "[REDACTED]" in stored
    for secret in secrets:
        assert secret not in seen + stored + server.log.read_text()


def test_a_secret_across_two_pages_of_a_file_shows_in_neither(machine):
    body = ["Zm9v" * 16, "YmFy" * 16]
    machine.write("Work/key", "\n".join(["-----BEGIN PRIVATE KEY-----", *body, "-----END PRIVATE KEY-----", "after"]))
    with machine.stdio() as client:
        pages = [client.call("file_read", path="key", offset=line, limit=1)["content"] for line in range(5)]
    assert pages[1:] == ["[REDACTED]\n"] * 2 + ["-----END PRIVATE KEY-----\n", "after"]


def test_redacted_text_is_never_written_over_its_secret(machine):
    file = machine.write("Work/.env", f"KEY={SHAPED}\nDEBUG=0\n")
    with machine.stdio() as client:
        shown = client.call("file_read", path=".env")["content"]
        client.refused("conflict", "file_write", path=".env", content=shown.replace("=0", "=1"))
        client.refused("conflict", "file_edit", path=".env", old=SHAPED, new="[REDACTED]")
        client.call("file_edit", path=".env", old="DEBUG=0", new="DEBUG=1")
        for _ in range(2):
            client.call("file_write", path="docs", content="Secrets show as [REDACTED].")
    assert file.read_text() == f"KEY={SHAPED}\nDEBUG=1\n"


def test_every_call_is_audited_and_a_client_sees_its_own(machine, model):
    server = machine.serve("--allow-host", f"127.0.0.1:{model.server_port}")
    httpx2.post(server.url, verify=server.tls(), headers={"Authorization": "Bearer wrong"})
    script = f"curl -s {model.url}; curl -s https://example.com; until test -e go; do sleep 0.05; done; exit 3"
    with server.connect() as client, server.connect(machine.cordon("token", "add", "reader")) as reader:
        job = client.call("exec", script=script, stdin="x" * 100_000, wait=0)["job_id"]
        assert machine.audit()[2].items() >= {"outcome": "running", "job_id": job}.items()
        (machine.root / "go").touch()
        client.call("job_wait", job_id=job)
        reader.refused("access_denied", "exec", script="\x1b]0;title\x07\x9b\x7f\nforged")
        assert [(record["client"], record["tool"]) for record in reader.audit()] == [
            ("reader", "exec"),
            ("reader", "audit://log"),
        ]

    login, added, run, _, refusal, _ = machine.audit()
    assert (added["client"], added["tool"]) == ("cli", "token add")
    assert login.items() >= {"tool": "login", "outcome": "access_denied", "arguments": {"peer": "127.0.0.1"}}.items()
    assert run.items() >= {"client": "default", "profile": "command", "outcome": "exited", "exit_code": 3}.items()
    assert (run["hosts_reached"], run["hosts_refused"]) == ([f"127.0.0.1:{model.server_port}"], ["example.com:443"])
    assert run["arguments"]["script"] == script and len(run["arguments"]["stdin"]) < 3000
    assert refusal["outcome"] == "access_denied"
    for flags in [[], ["--json"]]:
        lines = machine.cordon("audit", "--since", "1h", *flags).split("\n")
        assert len(lines) == 6 and all(line.isprintable() for line in lines)
    assert machine.cordon("audit", "--since", "0") == ""


def test_the_audit_log_can_be_followed(machine):
    follower = subprocess.Popen([BINARY, "audit", "--follow", "--json"], env=machine.env, stdout=subprocess.PIPE)
    try:
        with machine.stdio() as client:
            job = client.call("exec", script="sleep 100", wait=0)["job_id"]
            assert json.loads(follower.stdout.readline())["outcome"] == "running"
            machine.cordon("job", "kill", job)
            assert json.loads(follower.stdout.readline())["outcome"] == "killed"
    finally:
        follower.kill()
        follower.communicate()


def test_twenty_crashes_under_load_lose_nothing_that_was_acknowledged(machine):
    machine.configure("[rate]\nper_second = 0")
    acknowledged, chance = [], random.Random(1)

    def load(server, worker):
        with contextlib.suppress(Exception), server.connect(mode=ERAS[1]) as client:
            for number in range(200):
                background = number % 4 == 3
                arguments = {"script": "sleep 100", "wait": 0} if background else {"script": f"seq {worker} 4000"}
                acknowledged.append((worker, client.attempt("exec", **arguments)))

    for _ in range(20):
        server, enough = machine.serve(), len(acknowledged) + 12
        workers = [threading.Thread(target=load, args=[server, worker]) for worker in range(3)]
        for worker in workers:
            worker.start()
        eventually(lambda enough=enough: len(acknowledged) >= enough)
        time.sleep(chance.uniform(0, 0.05))
        server.process.kill()
        for worker in workers:
            worker.join()

    audited = {record.get("job_id"): record["outcome"] for record in machine.audit()}
    assert "running" not in audited.values()
    with machine.serve().connect() as client:
        for worker, run in acknowledged:
            stored = client.call("job_status", job_id=run["job_id"])
            if run["state"] == "running":
                assert stored["state"] == audited[run["job_id"]] == "interrupted"
            else:
                assert stored == run and audited[run["job_id"]] == "exited"
                assert client.output(run["job_id"]).split() == [str(number) for number in range(worker, 4001)]


def test_a_full_disk_gives_clear_errors_and_no_damage(machine):
    # The server gets a small disk of its own, for its state and its root, in its own mount namespace.
    disk = machine.top / "disk"
    disk.mkdir()
    script = f'mount -t tmpfs -o size=2m none {disk} && cp -r {machine.state} {disk} && mkdir {disk}/root && exec "$@"'
    machine.env["XDG_STATE_HOME"] = str(disk)
    server = machine.serve("--root", disk / "root", under=["unshare", "-rm", "sh", "-c", script, "sh"])
    inside = Path(f"/proc/{server.process.pid}/root{disk}")

    with server.connect() as client:
        client.call("file_write", path="file", content="kept")
        for mode in ["overwrite", "append"]:
            assert "No space left" in client.refused(
                "unavailable", "file_write", path="file", content="x" * 3_000_000, mode=mode
            )
        before = client.call("exec", script="seq 1000")

        filler = client.call("exec", script="yes | head -c 3000000")
        assert filler["exit_code"] == 0 and "No space left" in filler["notes"][0]
        message = eventually(lambda: client.attempt("status").get("error"))["message"]
        assert "can't be audited" in message and "free some space" in message
        client.refused("unavailable", "exec", script="touch ran")

        (inside / "cordon/jobs" / filler["job_id"] / "stdout.0").unlink()
        assert client.call("job_status", job_id=before["job_id"]) == before
        eventually(lambda: client.call("job_list")["jobs"][0]["state"] == "exited")
    assert [(path.name, path.read_text()) for path in (inside / "root").iterdir()] == [("file", "kept")]
    for file in (inside / "cordon").glob("cordon.db*"):
        (machine.top / file.name).write_bytes(file.read_bytes())
    with contextlib.closing(sqlite3.connect(machine.top / "cordon.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_an_apply_onto_a_full_disk_changes_nothing(machine):
    script = f'mount -t tmpfs -o size=2m none {machine.project} && echo kept > {machine.project}/a && exec "$@"'
    server = machine.serve(under=["unshare", "-rm", "sh", "-c", script, "sh"])
    inside = Path(f"/proc/{server.process.pid}/root{machine.project}")
    with server.connect() as client:
        job = client.call("exec", script="echo new > a; yes | head -c 3000000 > b", cwd="project", review=True)[
            "job_id"
        ]
        assert "No space left" in client.refused("unavailable", "job_apply", job_id=job)
        assert [(path.name, path.read_text()) for path in inside.iterdir()] == [("a", "kept\n")]
        client.call("job_apply", job_id=job, paths=["a"])
        assert (inside / "a").read_text() == "new\n"

        # A view also holds what is mounted inside the workspace.
        assert client.call("exec", script="touch ran; cat project/a", review=True)["stdout"] == "new\n"
        assert client.call("exec", script="ls")["stdout"] == "project\n"
