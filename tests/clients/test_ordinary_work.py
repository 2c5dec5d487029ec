"""Python, Node and curl behave in a sandbox as they do outside."""

import json
import os

import pytest

from harness import TOOLS

NODE = TOOLS / "node/bin/node"


def test_python_can_use_several_processes(machine):
    script = "import multiprocessing as m; m.Lock(); print(m.Pool(2).map(abs, [-1, -2]))"
    assert machine.cordon("run", "python3", "-c", script) == "[1, 2]"


def test_node_starts_under_a_memory_limit(machine):
    script = "new WebAssembly.Memory({initial: 1}); console.log('ok')"
    done = machine.run("run", "--memory", "512M", "--read", TOOLS, NODE, "-e", script)
    if os.environ["CORDON_TEST_CGROUP"] == "yes":
        assert done.stdout == "ok\n", done.stderr
    else:
        assert "needs a cgroup" in done.stderr


@pytest.mark.parametrize(
    "fetch",
    [
        [NODE, "-e", "fetch(process.argv[1]).catch(() => {})"],
        ["python3", "-c", "import sys, urllib.request as r; r.urlopen(sys.argv[1])"],
        ["curl"],
        ["git", "ls-remote"],
    ],
)
def test_programs_use_the_proxy_so_a_refusal_has_a_name(machine, fetch):
    run = json.loads(machine.run("run", "--json", "--read", TOOLS, *fetch, "https://example.com/").stdout)
    assert [denial["target"] for denial in run["denials"]] == ["example.com:443"]


def test_a_name_that_leads_to_loopback_works_only_when_that_is_listed(machine, model):
    # The resolver takes this for a name, and answers 127.0.0.1 without asking anyone.
    url = f"http://127.1:{model.server_port}/"
    script = f"import urllib.request as r\ntry: r.urlopen('{url}')\nexcept r.HTTPError as e: print(e.code)"
    name = ["--allow-host", f"127.1:{model.server_port}"]
    assert machine.cordon("run", *name, "python3", "-c", script) == "403"
    assert (
        machine.cordon("run", *name, "--allow-host", f"localhost:{model.server_port}", "python3", "-c", script) == "401"
    )


def test_a_nested_sandbox_is_refused_with_a_reason(machine):
    done = machine.run("run", "bwrap", "--unshare-user", "--ro-bind", "/", "/", "true")
    assert done.returncode == 1 and "can't make a sandbox inside its own" in done.stderr


@pytest.mark.parametrize(
    ("script", "target", "hinted"),
    [
        (
            "chromium --headless --dump-dom about:blank",
            "namespaces",
            "chromium --headless --no-sandbox --dump-dom about:blank",
        ),
        ("touch a; chown 123 a", "chown", "tar c --owner 123 a | tar x --no-same-owner -C /tmp"),
        ("python3 -m http.server 80", "bind", "timeout 1 python3 -m http.server 8080; test $? = 124"),
        ("systemctl --user status", "systemd", None),
        ("chromium --no-sandbox", "display", None),
        ("ssh-add -l", "keys", None),
        ("read answer < /dev/tty", "terminal", None),
        ("cat /dev/kvm", "/dev/kvm", None),
        ("cat ../library/notes", "/library/notes", None),
        ("cd ../library", "/library", None),
    ],
)
def test_what_real_programs_miss_has_a_true_hint(machine, script, target, hinted):
    machine.write("Work/library/notes", "")
    done = json.loads(machine.run("run", "--json", "--timeout", "60", "sh", "-c", script).stdout)
    assert done["exit_code"] != 0 and done["denials"][0]["target"].endswith(target), done
    if hinted:
        machine.cordon("run", "sh", "-c", hinted)


@pytest.mark.parametrize(
    "script",
    [
        "cat ../no/such none",
        "mkdir lib sub; cd sub; cat ../lib/typo",
        "cat /dev/fd/9",
        "echo 'volumes: [/var/run/docker.sock]' >&2",
        "echo 'Error: listen EACCES: permission denied ro/x.sock' >&2",
    ],
)
def test_an_ordinary_failure_is_no_denial(machine, script):
    machine.write("Work/lib/notes", "")
    done = json.loads(machine.run("run", "--json", "sh", "-c", script).stdout)
    assert done["stderr"] and "denials" not in done, done
