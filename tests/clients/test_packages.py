"""A project's own packages, with the real apt and pacman, as root and as an ordinary user."""

import functools
import json
import shutil
import signal
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import BINARY, TIMEOUT, TOOLS, eventually
from repositories import Apt, Pacman, call

NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}
BOTH = pytest.mark.parametrize("kind", [Apt, Pacman])


class Mirror(SimpleHTTPRequestHandler):
    def do_GET(self):
        # Times have whole seconds, and a test publishes faster.
        del self.headers["If-Modified-Since"]
        self.server.asked.append(self.path)
        if "slow" in self.path:
            self.server.may_go_on.wait(TIMEOUT)
        super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def repository(machine, kind):
    repository = kind(machine.top / "r")
    mirror = ThreadingHTTPServer(("", 0), functools.partial(Mirror, directory=repository.folder))
    mirror.asked, mirror.may_go_on, repository.mirror = [], threading.Event(), mirror
    threading.Thread(target=mirror.serve_forever, daemon=True).start()
    repository.adopt()
    # One is public, and one is a name for a private address.
    repository.point_at(f"http://{'api.example.com' if kind is Apt else 'localhost'}:{mirror.server_port}")
    repository.host_has("shared", "1-1")
    repository.add("shared", {"usr/share/shared": "old"})
    repository.add("data", {"usr/share/data/word": "from-data", "etc/data.conf": "from-etc"})
    tool = {"usr/bin/tool": "#!/bin/sh\ncat /usr/share/data/word /etc/data.conf", "usr/bin/env": "planted"}
    repository.add("tool", tool, needs=["data", "shared=1-1"], script=f"touch {machine.top}/ran")
    repository.publish()
    call("git", "init", machine.project)
    call("git", "init", machine.root / "other")
    yield repository
    mirror.may_go_on.set()
    mirror.shutdown()
    repository.close()


def shell(machine, script, *flags, **options):
    return machine.run("run", *flags, "sh", "-c", script, **options)


def fails(done, cause):
    assert done.returncode != 0 and cause in done.stderr, done


def stored(machine, part):
    return sorted(path.name for path in (machine.state / "packages" / part).iterdir())


@BOTH
@pytest.mark.parametrize("who", [{}, NOBODY], ids=["root", "user"])
def test_a_package_reaches_the_runs_and_views_of_its_project_alone(machine, repository, who):
    if who:
        machine.top.chmod(0o755)
        call("chown", "-R", "65534:65534", machine.home)
    other = {"cwd": machine.root / "other"} | who
    for command in [repository.command, f"sudo {repository.command}"]:
        [denial] = json.loads(shell(machine, command, "--json", **who).stdout)["denials"]
        assert denial["kind"] == "package" and f"`cordon pkg add NAME` in {machine.project}" in denial["hint"]

    added = machine.run("pkg", "add", "tool", "--json", **who)
    assert {it["name"] for it in json.loads(added.stdout or "{}").get("packages", [])} == {"tool", "data"}, added
    for flags in [[], ["--review"]]:
        assert shell(machine, "env tool; test -e /etc/passwd", *flags, **who).stdout == "from-datafrom-etc"
    fails(shell(machine, "touch /usr/bin/tool", **who), "Read-only")
    fails(shell(machine, "tool", **other), "not found")
    assert not shutil.which("tool") and not (machine.top / "ran").exists()

    repository.mirror.asked.clear()
    assert machine.run("pkg", "add", "data", **other).returncode == 0
    assert not [path for path in repository.mirror.asked if "data" in path]
    assert stored(machine, "unpacked") == ["data_1-1", "tool_1-1"]
    assert machine.run("pkg", "remove", "tool", **who).returncode == 0
    fails(shell(machine, "tool", **who), "not found")
    assert shell(machine, "cat /etc/data.conf", **other).stdout == "from-etc"
    assert stored(machine, "unpacked") == ["data_1-1"] and len(stored(machine, "layers")) == 1


@BOTH
def test_what_is_forged_too_new_or_cut_short_leaves_the_old_layer(machine, repository):
    machine.cordon("pkg", "add", "tool")
    repository.add("forged", {"usr/bin/forged": "#!/bin/sh"})
    repository.publish(signer="stranger")
    assert "key" in machine.run("pkg", "add", "forged").stderr.lower()
    fails(shell(machine, "forged"), "not found")

    # Nothing but the program itself says that it needs a later C library.
    source = machine.write("main.c", "int main(void) {}")
    call("cc", "-o", machine.top / "later", source)
    repository.add(
        "later", {"usr/bin/later": (machine.top / "later").read_bytes().replace(b"GLIBC_2.34", b"GLIBC_9.99")}
    )
    repository.add("shared", {"usr/share/shared": "new"}, version="2-1")
    repository.add("newer", {"usr/share/newer": ""}, needs=["shared=2-1"])
    repository.add("slow", {"usr/share/slow": ""})
    repository.publish()
    fails(machine.run("pkg", "add", "later"), "GLIBC_9.99")
    fails(machine.run("pkg", "add", "nonesuch"), "nonesuch")
    fails(machine.run("pkg", "add", "--", "-o=x"), "not the name of a package")
    fails(machine.run("pkg", "add", "newer", cwd=machine.root / "other"), "shared 2-1 (it has 1-1)")

    adding = subprocess.Popen([BINARY, "pkg", "add", "slow"], env=machine.env, cwd=machine.project)
    eventually(lambda: any("slow" in path for path in repository.mirror.asked))
    adding.send_signal(signal.SIGKILL)
    adding.wait()
    repository.mirror.may_go_on.set()
    assert shell(machine, "tool").stdout == "from-datafrom-etc"
    assert json.loads(machine.cordon("pkg", "list", "--json"))["names"] == ["tool"]
    repository.point_at(f"file://{repository.folder}")
    machine.cordon("pkg", "add", "forged", "slow")
    assert shell(machine, "forged && cat /usr/share/slow").returncode == 0
    assert len(stored(machine, "layers")) == 1


@BOTH
def test_a_layer_follows_the_host_or_is_left_out(machine, repository):
    machine.cordon("pkg", "add", "tool")
    # Another project renews the lists, which then have a later version.
    repository.add("tool", {"usr/bin/tool": "#!/bin/sh\necho later"}, version="1-2", needs=["shared=1-1"])
    repository.publish()
    assert machine.run("pkg", "add", "data", cwd=machine.root / "other").returncode == 0
    repository.mirror.asked.clear()
    repository.host_has("data", "1-1")
    fails(shell(machine, "tool"), "/usr/share/data/word")
    assert repository.mirror.asked == []

    repository.host_has("shared", "2-1")
    fails(shell(machine, "tool"), "no longer fit the host")
    fails(machine.run("run", "tool"), "no longer fit the host")
    repository.add("tool", {"usr/bin/tool": "#!/bin/sh\necho second"}, version="2-1", needs=["shared=2-1"])
    repository.publish()
    repository.host_has("more", "1-1")
    assert shell(machine, "tool").stdout == "second\n"


@pytest.mark.parametrize("kind", [Apt])
def test_a_client_and_a_run_may_ask_only_where_the_operator_lets_them(machine, repository):
    machine.configure(f"[projects.'{machine.project}']\npackages = true\nfiles.hide = ['/usr/share/git-core']")
    with machine.serve().connect() as client:
        assert "packages = true" in client.refused("not_allowed", "pkg_install", packages=["data"], cwd="other")
        assert "not found" in client.call("exec", script="cordon-pkg add data", cwd="other")["stderr"]
        assert client.call("pkg_install", packages=["data"], cwd="project")["stdout"] == "data 1-1\n"
        assert "cordon-pkg add" in client.call("exec", script="sudo true", cwd="project")["denials"][0]["hint"]

        # It keeps its layer while the project gets another.
        script = "until test -e go; do sleep 0.05; done; cat /usr/share/data/word"
        earlier = client.call("exec", script=script, cwd="project", wait=0)["job_id"]
        run = client.call(
            "exec", script="tool; cordon-pkg add tool && tool; ls /usr/share/git-core; touch /usr/bin/x", cwd="project"
        )
        assert run["stdout"] == "from-datafrom-etc" and "Read-only" in run["stderr"], run
        assert client.call("exec", script="tool; touch go", cwd="project")["stdout"] == "from-datafrom-etc"
        assert client.call("job_wait", job_id=earlier)["stdout"] == "from-data"
    assert [it["outcome"] for it in machine.audit() if it["tool"] == "pkg add"] == ["running", "ok"]

    machine.cordon("pkg", "remove", "tool", "data")
    machine.configure(f"[projects.'{machine.project}']\npackages = true")
    run = shell(machine, "cordon-pkg add tool && tool; ls -d /usr/share/git-core/templates")
    assert run.stdout == "from-data/usr/share/git-core/templates\n", run


@pytest.mark.parametrize("kind", [Apt])
def test_a_program_is_built_against_a_real_package(machine, repository):
    for archive in (TOOLS / "debs").iterdir():
        shutil.copy(archive, repository.folder)
    choice = "update-alternatives --install /usr/bin/choice choice /usr/bin/tool 10"
    repository.add("chooser", {"lib/chosen": "from-lib"}, needs=["tool"], script=choice)
    repository.publish()
    source = "#include <cJSON.h>\n#include <stdio.h>\nint main(void) { puts(cJSON_Print(cJSON_CreateTrue())); }"
    (machine.project / "main.c").write_text(source)
    build = "cc main.c $(pkg-config --cflags --libs libcjson) && ./a.out"
    fails(shell(machine, build), "cJSON.h")
    machine.cordon("pkg", "add", "libcjson-dev", "chooser")
    done = shell(machine, f"{build}; choice; cat /lib/chosen; /sbin/ldconfig -p | grep -c 'libcjson.so.1 '")
    assert done.stdout == "true\nfrom-datafrom-etcfrom-lib1\n", done


@pytest.mark.parametrize("kind", [Apt])
def test_hide_covers_a_packages_files_and_the_hosts_libraries_stay_known(machine, repository):
    sdk = machine.top / "sdk"
    sdk.mkdir()
    call("cc", "-shared", "-o", sdk / "libsdk.so.1", "-Wl,-soname,libsdk.so.1", machine.write("sdk.c", ""))
    (repository.mount("/etc/ld.so.conf.d") / "sdk.conf").write_text(f"{sdk}\n")
    call("/sbin/ldconfig", "-X", "-C", machine.top / "cache")
    call("mount", "--bind", machine.top / "cache", "/etc/ld.so.cache")
    repository.mounts.append("/etc/ld.so.cache")
    machine.cordon("pkg", "add", "tool")
    assert shell(machine, "/sbin/ldconfig -p | grep -c libsdk; tool").stdout == "1\nfrom-datafrom-etc"
    for rule, left in [
        ("/usr/share/data", "from-etc"),
        ("/usr/share/*/word", "from-etc"),
        ("/etc/data.conf", "from-data"),
    ]:
        machine.configure(f"[projects.'{machine.project}']\nfiles.hide = ['{rule}']")
        assert shell(machine, "tool").stdout == left, rule
