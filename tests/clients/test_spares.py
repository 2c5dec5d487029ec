"""What a sandbox that was built ahead must notice, and only a server with mounts of its own can be shown."""

import subprocess
import time


def test_a_mount_that_appears_on_the_host_is_seen_by_the_next_call(machine):
    (machine.project / "disk").mkdir()
    server = machine.serve(under=["unshare", "-rm"])
    beside = ["nsenter", "--target", str(server.process.pid), "--user", "--mount", "--preserve-credentials", "sh", "-c"]
    with server.connect() as client:
        for script, expected in [("mount -t tmpfs none disk; touch disk/file", "file\n"), ("umount disk", "")]:
            assert client.call("exec", script="ls disk", cwd="project")["stdout"] != expected
            time.sleep(0.5)  # For the spare to be built. It gives no sign, and the test passes without it.
            subprocess.run([*beside, f"set -e; cd {machine.project}; {script}"], check=True)
            assert client.call("exec", script="ls disk", cwd="project")["stdout"] == expected
