"""Other hosts, through a real sshd and a real single-node Slurm on loopback. Both need root."""

import base64
import fcntl
import getpass
import os
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress

import pytest

from harness import BINARY, Machine, daemon, eventually

LINGER = """flock lock sh -c 'setsid sh -c "trap : TERM; sleep 100; sleep 100" & sleep 100'"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_held(machine):
    with (machine.project / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Wire(socket.socket):
    """Carries connections to a port, until it is told to drop what they send or to close them."""

    def __init__(self, target):
        super().__init__()
        self.bind(("127.0.0.1", 0))
        self.listen()
        self.port, self.ends, self.muted = self.getsockname()[1], [], []
        threading.Thread(target=self.serve, args=[target], daemon=True).start()

    def serve(self, target):
        with suppress(OSError):
            while near := self.accept()[0]:
                far = socket.create_connection(("127.0.0.1", target))
                self.ends += [near, far]
                for pair in [(near, far), (far, near)]:
                    threading.Thread(target=self.carry, args=pair, daemon=True).start()

    def carry(self, source, sink):
        with suppress(OSError):
            while (data := source.recv(65536)) and source not in self.muted:
                sink.sendall(data)
            if source not in self.muted:
                sink.shutdown(socket.SHUT_WR)

    def cut(self, silently):
        self.muted += self.ends
        for end in [] if silently else self.ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def far(machine):
    """Another machine, which `machine` knows as the host vm."""
    far, keys, port = Machine(machine.top / "far"), machine.top, free_port()
    for name in ["host", "user", "other"]:
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", keys / name], check=True)
    # The login shell is the machine's real one, so it is kept away from the real home folder.
    settings = f"""ListenAddress 127.0.0.1:{port}
        HostKey {keys}/host
        AuthorizedKeysFile {keys}/user.pub
        SetEnv HOME={far.home}
        StrictModes no
        PermitUserRC no
        PidFile none"""
    (keys / "sshd_config").write_text(settings)
    with daemon("/usr/sbin/sshd", "-Df", keys / "sshd_config"), Wire(port) as far.wire:
        eventually(lambda: answers(port))
        (keys / "known").write_text(f"[127.0.0.1]:{far.wire.port} {(keys / 'host.pub').read_text()}")
        options = ["-F", "none", "-o", f"UserKnownHostsFile={keys}/known", "-o", "IdentitiesOnly=yes"]
        entry = f"ssh = '{getpass.getuser()}@127.0.0.1'\nidentity = '{keys}/user'\nssh_options = {options}"
        machine.write(
            ".config/cordon/hosts.toml",
            f"""[hosts.vm]\n{entry}\nport = {far.wire.port}\nprogram = '{BINARY}'\nlink_timeout = 4
            [hosts.bare]\n{entry}\nport = {far.wire.port}
            [hosts.off]\n{entry}\nport = {free_port()}""",
        )
        yield far


def test_words_and_bytes_arrive_intact(machine, far):
    folder, words = 'it\'s "a" $(touch x) `b`', ["a  b", "'", '"', "$(touch y)", "; touch z", "\n", "*", "-n"]
    (far.root / folder).mkdir()
    data = os.urandom(200_000)
    with machine.serve().connect() as client:
        run = client.call("exec", host="vm", cwd=folder, argv=["sh", "-c", 'pwd; printf "<%s>" "$@"', "sh", *words])
        assert run["stdout"] == f"{far.root / folder}\n" + "".join(f"<{word}>" for word in words)
        assert "landlock" in run["sandbox"]["enforced"]

        client.call("file_write", host="vm", path="binary", content=base64.b64encode(data).decode(), encoding="base64")
        page = client.call("file_read", host="vm", path="binary", byte_offset=0)
        rest = client.call("file_read", host="vm", path="binary", byte_offset=page["next_byte_offset"])
        assert base64.b64decode(page["content"]) + base64.b64decode(rest["content"]) == data
        assert (far.root / "binary").read_bytes() == data

        assert "pacman -U" in client.refused("unavailable", "exec", host="bare", script="true")
        assert "Connection refused" in client.refused("unavailable", "exec", host="off", script="true")


@pytest.mark.parametrize("ending", ["cancel", "closed link", "silent link"])
def test_nothing_is_left_on_the_far_side(machine, far, ending):
    with machine.serve().connect() as client:
        call = client.begin("exec", host="vm", script=f"echo >> ran; {LINGER}", cwd="project")
        eventually(lambda: is_held(far))
        if ending == "cancel":
            call.cancel()
        else:
            far.wire.cut(silently=ending == "silent link")
            assert "was not sent again" in call.result().structured_content["error"]["message"]
        eventually(lambda: not is_held(far))
        assert client.call("exec", host="vm", script="wc -l < ran", cwd="project")["stdout"] == "1\n"


def test_a_changed_or_unknown_host_key_is_refused(machine, far):
    known = machine.top / "known"
    for text in [f"[127.0.0.1]:{far.wire.port} {(machine.top / 'other.pub').read_text()}", ""]:
        known.write_text(text)
        with machine.stdio() as client:
            assert "Host key verification failed" in client.refused("unavailable", "exec", host="vm", script="true")
    assert far.audit() == []


def test_slurm_places_each_call(machine):
    top, name = machine.top, socket.gethostname().split(".")[0]
    (top / "slurm.conf").write_text(f"""ClusterName=test
        SlurmctldHost={name}(127.0.0.1)
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        AuthType=auth/munge
        AuthInfo=socket={top}/munge
        CommunicationParameters=NoAddrCache
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        MpiDefault=none
        StateSaveLocation={top}
        SlurmdSpoolDir={top}/spool
        SlurmctldPidFile={top}/slurmctld.pid
        SlurmdPidFile={top}/slurmd.pid
        NodeName={name} NodeAddr=127.0.0.1 CPUs=1
        PartitionName=all Nodes=ALL Default=YES State=UP""")
    (top / "munge.key").write_bytes(os.urandom(64))
    (top / "munge.key").chmod(0o600)
    machine.env["SLURM_CONF"] = str(top / "slurm.conf")
    machine.write(".config/cordon/profiles/command.toml", "extends = 'command'\nenv.pass = ['SLURM_JOB_ID']")
    machine.write(
        ".config/cordon/hosts.toml",
        f"[hosts.cluster]\ncommand = ['srun', '--unbuffered', '--quiet', '{BINARY}', 'serve']\nper_call = true",
    )
    munge = [
        f"--{key}={top}/munge{end}"
        for key, end in [("socket", ""), ("key-file", ".key"), ("pid-file", ".pid"), ("seed-file", ".seed")]
    ]
    with ExitStack() as daemons:
        daemons.enter_context(daemon("/usr/sbin/munged", "--foreground", "--force", *munge))
        eventually((top / "munge").exists)
        for program in ["slurmctld", "slurmd"]:
            daemons.enter_context(daemon(f"/usr/sbin/{program}", "-D", env=machine.env))
        queue = ["sinfo", "--noheader", "--format=%t"]
        eventually(lambda: subprocess.run(queue, env=machine.env, capture_output=True, check=False).stdout == b"idle\n")

        with machine.serve().connect() as client:
            calls = [client.begin("exec", host="cluster", script="echo $SLURM_JOB_ID") for _ in range(2)]
            assert sorted(call.result().structured_content["stdout"] for call in calls) == ["1\n", "2\n"]
            long = "x" * 300_000
            client.call("file_write", host="cluster", path="long", content=long)
            assert (machine.root / "long").read_text() == long
