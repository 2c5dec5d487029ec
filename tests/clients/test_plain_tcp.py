"""Real programs that ignore proxy variables, against real servers."""

import getpass
import json
import socket
import subprocess

import pytest

from forge import Quiet, Running
from harness import TOOLS, daemon, eventually

BIN = TOOLS / "network/bin"
JAVA = """
class Get {
    public static void main(String[] words) throws Exception {
        java.net.URI.create(words[0]).toURL().openStream().transferTo(System.out);
    }
}
"""


class Hello(Quiet):
    def do_GET(self):
        self.reply(200, b"hello\n")


def answers(host, port):
    try:
        socket.create_connection((host, port)).close()
    except ConnectionRefusedError:
        return False
    return True


def check(machine, target, script, expected):
    """`script` is refused with a denial, and works once `target` is allowed."""
    machine.install(BIN.parent)
    script = f"unset HTTP_PROXY HTTPS_PROXY ALL_PROXY http_proxy https_proxy all_proxy; {script}"
    refused = json.loads(machine.run("run", "--json", "sh", "-c", f"exec >/dev/null 2>&1; {script}").stdout)
    assert refused["exit_code"] != 0 and [denial["target"] for denial in refused["denials"]] == [target], refused
    assert machine.cordon("run", "--allow-host", target, "sh", "-c", script) == expected


@pytest.mark.parametrize(
    "script",
    [
        "java Get.java http://api.example.com:8080/",
        """node -e 'fetch("http://api.example.com:8080").then(it => it.text()).then(console.log)'""",
        # Go's own resolver, as in a static program.
        "GODEBUG=netdns=go GH_TOKEN=none gh api http://api.example.com:8080/",
    ],
    ids=["java", "node", "go"],
)
def test_http_clients(machine, script):
    machine.write("Work/project/Get.java", JAVA)
    with Running("api.example.com", Hello, 8080):
        check(machine, "api.example.com:8080", script, "hello")


@pytest.mark.parametrize("host", ["db.example.com", "203.0.113.7", "six.example.com", "2001:db8::7"])
def test_redis(machine, host):
    with daemon(BIN / "redis-server", "--protected-mode", "no", "--save", "", stdout=subprocess.DEVNULL):
        eventually(lambda: answers(host, 6379))
        check(machine, f"[{host}]:6379" if ":" in host else f"{host}:6379", f"redis-cli -h {host} ping", "PONG")


@pytest.mark.ordinary_user(reason="PostgreSQL refuses to run as root")
def test_psql(machine):
    data = machine.top / "data"
    subprocess.run([BIN / "initdb", "--no-sync", "-U", "app", "-D", data], check=True, capture_output=True)
    (data / "pg_hba.conf").write_text("host all all all trust\n")
    with daemon(BIN / "postgres", "-D", data, "-h", "db.example.com", "-k", ""):
        eventually(lambda: subprocess.run([BIN / "pg_isready", "-qh", "db.example.com"], check=False).returncode == 0)
        check(machine, "db.example.com:5432", "psql -h db.example.com -U app -Atc 'select 6 * 7' postgres", "42")


def test_ssh(machine):
    key = machine.project / "key"
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True)
    settings = f"ListenAddress 203.0.113.7:2222\nHostKey {key}\nPidFile none\n"
    with daemon("/usr/sbin/sshd", "-Df", machine.write("sshd_config", settings)):
        eventually(lambda: answers("db.example.com", 2222))
        # The server's refusal of the login shows that the whole key exchange has passed.
        login = f"ssh -p 2222 -o BatchMode=yes -o StrictHostKeyChecking=no {getpass.getuser()}@db.example.com"
        check(machine, "db.example.com:2222", f"{login} 2>&1 | grep -o 'Permission denied'", "Permission denied")


def test_udp_stays_closed_and_no_look_up_leaves(machine):
    script = """
import socket
socket.socket(type=socket.SOCK_DGRAM).sendto(b"out", ("203.0.113.7", 5353))
socket.getaddrinfo("hidden.example.org", 80)
"""
    with socket.socket(type=socket.SOCK_DGRAM) as outside:
        outside.bind(("203.0.113.7", 5353))
        done = json.loads(machine.cordon("run", "--json", "--allow-host", "*:5353", "python3", "-c", script))
        # No resolver can be reached here, so only cordon's own can have answered.
        assert done["exit_code"] == 0, done
        outside.sendto(b"control", ("203.0.113.7", 5353))
        assert outside.recv(100) == b"control"
