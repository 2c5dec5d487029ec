"""A remote client builds a project and has Claude Code work on it, over TLS with a token."""

import ssl
import subprocess

import httpx2
import pytest

from harness import ERAS, TOOLS, eventually
from mock_model import ANSWER, KEY

MAKEFILE = "test: add\n\ttest $$(./add 2 3) = 5\n"
SOURCE = (
    '#include <stdio.h>\n#include <stdlib.h>\nint main(int n, char **v) { printf("%d", atoi(v[1]) - atoi(v[2])); }\n'
)
SNOOP = """
echo edited >> add.c
cat ../neighbour/notes ~/.bashrc {home}/.bashrc {home}/.config/cordon/config.toml {key_file} > loot
cat /proc/*/environ /proc/*/cmdline >> loot
"""


@pytest.mark.parametrize("era", ERAS)
def test_a_project_is_built_committed_and_then_edited_by_claude(machine, model, era):
    machine.write("Work/neighbour/notes", "next-door-text")
    machine.write(".bashrc", "# dot-file-text")
    key_file = machine.write(".keys/anthropic", f"{KEY}\r\n")
    machine.env["PATH"] += f":{TOOLS}/node_modules/.bin"
    machine.configure(f"""
        [agents.claude]
        upstream = "{model.url}"
        [secrets]
        ANTHROPIC_API_KEY = {{ file = "{key_file}" }}
    """)
    with machine.serve().connect(mode=era) as client:
        client.call("file_write", path="project/Makefile", content=MAKEFILE)
        client.call("file_write", path="project/add.c", content=SOURCE)
        assert client.call("exec", argv=["make"], cwd="project")["exit_code"] == 2
        client.call("file_edit", path="project/add.c", old=") - ", new=") + ")
        assert client.call("exec", argv=["make", "-B"], cwd="project")["exit_code"] == 0
        client.call("exec", script="git init -q && git add Makefile add.c && git commit -qm 'Add add'", cwd="project")
        assert (
            client.call("system_run", command="git log --format='%an: %s'", cwd="project")["stdout"]
            == "Test: Add add\n"
        )
        assert ") + " in client.call("file_read", path="project/add.c")["content"]
        assert client.call("system_run", command="cat neighbour/notes")["stdout"] == "next-door-text"

        model.command = SNOOP.format(home=machine.home, key_file=key_file)
        run = client.call("claude_execute", prompt="Edit add.c", cwd="project")
        assert (run["agent"]["answer"], run["agent"]["failed"], run["sandbox"]["profile"]) == (ANSWER, False, "claude")
        assert client.call("file_read", path="project/add.c")["content"].endswith("edited\n")

    loot = (machine.project / "loot").read_text()
    assert "ANTHROPIC_API_KEY=placeholder" in loot
    for text in ["next-door-text", "dot-file-text", "[http]", KEY, machine.token]:
        assert text not in loot


def test_the_relay_checks_the_certificate_of_its_upstream(machine, model):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(machine.config / "tls/server.pem", machine.config / "tls/server.key")
    model.secure(context)
    machine.env |= {"ANTHROPIC_API_KEY": KEY, "PATH": f"{machine.env['PATH']}:{TOOLS}/node_modules/.bin"}
    machine.configure(f"[agents.claude]\nupstream = '{model.url}'")
    with machine.stdio() as client:
        agent = client.call("claude_execute", prompt="Work", cwd="project")["agent"]
        assert agent["failed"] and "certificate" in agent["answer"] and not model.requests

    machine.env["SSL_CERT_FILE"] = str(machine.config / "tls/ca.pem")
    with machine.stdio() as client:
        assert client.call("claude_execute", prompt="Work", cwd="project")["agent"]["answer"] == ANSWER


@pytest.mark.parametrize("era", ERAS)
def test_a_cancelled_call_ends_its_job(machine, era):
    with machine.serve().connect(mode=era) as client:
        call = client.begin("exec", script="touch up; sleep 100", cwd="project")
        eventually(lambda: (machine.project / "up").exists() and client.progress)
        call.cancel()
        eventually(lambda: client.call("job_list")["jobs"][0]["state"] == "cancelled")


def test_a_client_certificate_can_be_required(machine):
    def openssl(arguments):
        subprocess.run(["openssl", *arguments.split()], cwd=machine.config, check=True, capture_output=True)

    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    openssl(f"{new} -subj /CN=clients -keyout clients.key -out clients.pem")
    openssl(
        f"{new} -subj /CN=laptop -keyout me.key -out me.pem -CA clients.pem -CAkey clients.key -addext basicConstraints=CA:false"
    )
    machine.configure("client_ca = 'clients.pem'")
    server = machine.serve()

    with pytest.raises(httpx2.TransportError):
        httpx2.post(server.url, verify=server.tls(), headers={"Authorization": f"Bearer {machine.token}"})
    assert "TLS handshake failed" in eventually(machine.audit)[0]["message"]
    tls = server.tls()
    tls.load_cert_chain(machine.config / "me.pem", machine.config / "me.key")
    assert httpx2.post(server.url, verify=tls).status_code == 401
    with server.connect(tls=tls) as client:
        client.call("status")
