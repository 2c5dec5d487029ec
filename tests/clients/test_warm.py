"""What a warm sandbox must notice, and only a server with mounts of its own can be shown."""

import subprocess
from pathlib import Path

from harness import eventually


def children(pid):
    return {
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    }


def waits_confined(init):
    """Whether it is confined, asleep, and has run no command."""
    try:
        status = dict(line.split(":\t", 1) for line in Path(f"/proc/{init}/status").read_text().splitlines())
        reaped_faults = Path(f"/proc/{init}/stat").read_text().rsplit(") ", 1)[1].split()[8]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return status["NoNewPrivs"] == "1" and status["State"].startswith("S") and reaped_faults == "0"


def test_a_mount_that_appears_on_the_host_is_seen_by_the_next_call(machine):
    (machine.project / "disk").mkdir()
    server = machine.serve(under=["unshare", "-rm"])
    beside = ["nsenter", "--target", str(server.process.pid), "--user", "--mount", "--preserve-credentials", "sh", "-c"]
    [launcher] = children(server.process.pid)

    with server.connect() as client:

        def warm_up():
            """Returns the init of the sandbox that is built after a call."""
            before = children(launcher)
            client.call("exec", script="true", cwd="project")
            return eventually(lambda: next(filter(waits_confined, children(launcher) - before), None))

        def list_disk(warm):
            """Returns what the next call finds, and whether `warm` has served it."""
            job = client.call("exec", script="echo found $(ls disk); sleep 60", cwd="project", wait=0)["job_id"]
            found = eventually(lambda: client.output(job))
            is_served = warm in children(launcher) and bool(children(warm))
            client.call("job_kill", job_id=job)
            return found, is_served

        # The control: without a change, the warm sandbox is used.
        assert list_disk(warm_up()) == ("found\n", True)
        for script, expected in [
            ("mount -t tmpfs none disk; touch disk/file", "found file\n"),
            ("umount disk", "found\n"),
        ]:
            warm = warm_up()
            subprocess.run([*beside, f"set -e; cd {machine.project}; {script}"], check=True)
            assert list_disk(warm) == (expected, False)
