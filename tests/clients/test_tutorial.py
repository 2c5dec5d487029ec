"""The commands of docs/tutorial.md and of the README's first screen, with the real Claude Code and the mock model.

The package and its service need a machine of their own, so tests/guest/package.sh runs those commands from the README.
Here, `sudo` only records them, and the test starts and reloads the server in the service's place.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import BINARY, TOOLS
from mock_model import KEY, shell_call

EXAMPLE_JOBS = ["j-3fa91c07", "j-77c0d2e1"]
# What the model does, by its prompt.
WORK = {
    "Make test.sh pass": "sed -i s/Helo/Hello/ greet.sh",
    "Write a README.md": "echo Greets. > README.md",
    "Delete the test": "git rm -q test.sh && git commit -qm 'Delete the test'",
}
INSTALL = "sudo pacman -U"
STAND_INS = """
sudo() { echo "sudo $*"; }
scp() { cp ~/"${1#*:}" "$2"; }
"""


def blocks(page):
    """The language and the text of each block of commands."""
    return re.findall(r"^```(sh|console)\n(.*?)^```", Path(page).read_text(), re.DOTALL | re.MULTILINE)


def block(page, start):
    (text,) = (text for _, text in blocks(page) if text.startswith(start))
    return text


class Reader:
    """Types what a page says into one shell, and compares what it prints with the page."""

    def __init__(self, machine):
        self.machine = machine
        self.saved_shell = machine.top / "shell"
        self.saved_shell.touch()
        # What the reader puts in the place of the page's examples.
        self.own = {"/home/me": str(machine.home)}

    def adapt(self, text):
        for example, own in self.own.items():
            text = re.sub(rf"(?<!\w){example}\b", own, text)
        return text

    def type(self, commands, must_succeed=True):
        script = f"""{STAND_INS}
            source {self.saved_shell}
            trap '(export -p; echo "cd $PWD") > {self.saved_shell}' EXIT
            {self.adapt(commands)}"""
        done = subprocess.run(
            ["bash", "-ec", script],
            env=self.machine.env,
            cwd=self.machine.home,
            # Only the command that asks for the key is given it.
            input=f"{KEY}\n" if "read -r" in commands else "",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=100,
            check=False,
        )
        assert done.returncode == 0 or not must_succeed, done.stdout
        if found := re.search(r"Token: +(\S+)", done.stdout):
            self.own["TOKEN"] = found[1]
        if "--detach" in commands:
            self.own[next(it for it in EXAMPLE_JOBS if it not in self.own)] = done.stdout.split()[0]
        return done.stdout

    def compare(self, transcript):
        """A line of `…` stands for any lines, and `…` within a line for any text."""
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", transcript, re.MULTILINE):
            # The page shows failures too, and their output tells them apart.
            printed = self.type(command, must_succeed=not shown)
            # Whether there is a cgroup depends on who runs the tests.
            printed = re.sub(r"(?m)^WARN .*\bcgroup\b.*\n", "", printed)
            lines = self.adapt(shown).splitlines(keepends=True)
            pattern = "".join("(.*\n)*" if line == "…\n" else re.escape(line).replace("…", ".*") for line in lines)
            assert re.fullmatch(pattern, printed), f"$ {command}\n{printed}"


@pytest.fixture
def reader(machine):
    """On a machine with an empty home folder, on which cordon and Claude Code are installed."""
    shutil.rmtree(machine.home)
    machine.home.mkdir()
    programs = machine.top / "bin"
    programs.mkdir()
    (programs / "cordon").symlink_to(BINARY)
    machine.env["PATH"] += f":{programs}:{TOOLS}/node_modules/.bin:{TOOLS}/node/bin"
    machine.env["USER"] = "me"
    return Reader(machine)


def test_the_tutorial_installs_with_the_commands_that_the_guest_runs():
    assert block("docs/tutorial.md", INSTALL) == block("README.md", INSTALL)


def test_the_tutorial_leads_past_two_agents_and_an_undo_to_a_connected_client(machine, model, reader):
    def choose(body):
        asked = [command for prompt, command in WORK.items() if prompt in json.dumps(body)]
        return asked and shell_call(body, asked[0])

    model.choose = choose
    (_, build), *steps = blocks("docs/tutorial.md")
    # It needs the internet. .ci/package builds the package, and .ci/install has installed Claude Code.
    assert build.endswith("makepkg -s\n")

    for language, text in steps:
        if language == "console":
            reader.compare(text)
            continue
        if "claude --print" in text:
            # The laptop's Claude Code has a model and a key of its own.
            model.exec = {"script": "echo result-$(sh test.sh)", "cwd": "app"}
            text = f"export ANTHROPIC_BASE_URL={model.url} ANTHROPIC_API_KEY={KEY} ENABLE_TOOL_SEARCH=false\n{text}"
        printed = reader.type(text)
        if "sudo systemctl enable --now cordon@me\n" in printed:
            with (machine.config / "config.toml").open("a") as config:
                config.write(f"\n[agents.claude]\nupstream = '{model.url}'\n")
            server = machine.serve()
        if "sudo systemctl reload cordon@me\n" in printed:
            assert server.reload().startswith("reloaded")

    assert reader.type("git status --short; git show readme:README.md; head -c 8 greet.sh") == "Greets.\n# Greets"
    assert "result-passed" in json.dumps(model.requests)


def test_the_readme_shows_real_output_and_its_line_for_claude_code_works(machine, model, reader):
    reader.type("git init -q clone; cd clone")
    reader.compare(block("README.md", "$ cargo run").replace("cargo run -q --", "cordon"))

    # .ci/cargo-install tries the first line.
    _, add, _ = block("README.md", "cargo install").splitlines()
    reader.type(add)
    model.exec = {"script": "echo from-$((6 * 7))"}
    reader.type(
        f"ANTHROPIC_BASE_URL={model.url} ANTHROPIC_API_KEY={KEY} ENABLE_TOOL_SEARCH=false "
        "claude --print --allowedTools=mcp__cordon__exec 'Run the tests with cordon'"
    )
    assert "from-42" in json.dumps(model.requests)
