"""A day's commands give the same results in a sandbox as in the shell of a user with years of set-up."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from forge import registry
from harness import TOOLS, Machine

TOKEN = "made-up-registry-token"
NODE_BIN = TOOLS / "node_modules/.bin"
TOOL_CRATE = '[package]\nname = "own-tool"\nversion = "1.0.0"\nedition = "2021"\n[dependencies]\ngreet = "1"\n'

# Each is one call. Standard output and the exit code are compared.
DAY = [
    "node --version; stubbed --version; own-script",
    "npm config get registry",
    "npm install > /dev/null && node -p 'require(\"greet\")'",
    "echo KEY=1 > .env && git add -A && git commit -qm 'Start' && git log --format='%an <%ae> %s' && git ls-files",
    "git tag -m first v1 && git describe",
    "git remote add origin https://git.example.com/app.git && git push -qu origin main",
    "git status -sb | head -n 1; git switch -qc topic origin/main",
    "git rev-parse --abbrev-ref @{u}",
    "npm install -g ./cli --install-links > /dev/null",
    "pip install -q --user --break-system-packages greet",
    "uv tool install -q --force --python /usr/bin/python3 greet",
    "cargo install -q --debug --path tool",
    "own-cli; greet; own-tool; python3 -c 'import greet; print(greet.WORD)'; cargo install --list | cut -d' ' -f1",
    "cd packages/a && pnpm add greet > /dev/null && node -p 'require(\"greet\")' && ls -A ../.. .",
    "cd packages/b && yarn -s --cache-folder ~/.cache/yarn add greet && node -p 'require(\"greet\")'",
]


def move_in(machine, packages):
    """Dot files by link, includes, hooks, mise with an Omarchy stub, and a private registry."""
    url = f"http://me:{TOKEN}@{packages.address}"
    dotfiles = {
        ".gitconfig": '[include]\npath = ~/dotfiles/git/user\n[includeIf "gitdir:~/Work/"]\npath = ~/dotfiles/git/work\n'
        "[core]\nexcludesFile = ~/.gitignore_global\nhooksPath = ~/dotfiles/hooks\n[init]\ndefaultBranch = main\n"
        f'[url "{machine.project}/forge/"]\ninsteadOf = https://git.example.com/\n[github]\ntoken = {TOKEN}\n',
        ".gitignore_global": ".env\nnode_modules\ntarget\nforge\n",
        ".npmrc": f"registry=http://{packages.address}/npm/\n//{packages.address}/npm/:_authToken={TOKEN}\n"
        "prefix=${HOME}/.local\naudit=false\nfund=false\nupdate-notifier=false\n",
        ".config/pip/pip.conf": f"[global]\nindex-url = {url}/simple\n",
        ".config/uv/uv.toml": f'[[index]]\nurl = "{url}/simple"\ndefault = true\n',
        ".cargo/config.toml": '[source.crates-io]\nreplace-with = "own"\n[registries.own]\n'
        f'index = "sparse+http://{packages.address}/cargo/"\ntoken = "{TOKEN}"\n',
    }
    for name, text in dotfiles.items():
        link = machine.home / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(machine.write(f"dotfiles/{name.lstrip('.')}", text))
    machine.write("dotfiles/git/user", "[user]\nname = Lived In\nemail = me@example.com\n")
    machine.write("dotfiles/git/work", "[user]\nemail = work@example.com\n")
    machine.write("dotfiles/hooks/commit-msg", "#!/bin/sh\nsed -i '1s/$/ (checked)/' \"$1\"\n", 0o755)
    machine.write("bin/own-script", "#!/bin/sh\necho own\n", 0o755)

    machine.write(".config/mise/config.toml", '[tools]\nnode = "22.0.0"\n[settings]\noffline = true\n')
    machine.write(".local/bin/stubbed", '#!/bin/bash\nmise use -g node@22.0.0 >&2\nexec "stubbed" "$@"\n', 0o755)
    install = machine.home / ".local/share/mise/installs/node/22.0.0/bin"
    install.mkdir(parents=True)
    for name, target in [("node", "node"), ("npm", "npm"), ("stubbed", "node")]:
        (install / name).symlink_to(TOOLS / "node/bin" / target)
    tools = [TOOLS / name / "bin" for name in ["mise", "rust", "uv"]]
    folders = [machine.home / name for name in [".local/share/mise/shims", "bin", ".local/bin", ".cargo/bin"]]
    machine.env["PATH"] = ":".join(map(str, [*folders, *tools, NODE_BIN, "/usr/bin", "/bin"]))

    project = {
        "package.json": '{"name": "app", "dependencies": {"greet": "1"}}',
        "cli/package.json": '{"name": "own-cli", "version": "1.0.0", "bin": {"own-cli": "cli.js"}}',
        "cli/cli.js": "#!/usr/bin/env node\nconsole.log('cli')",
        "tool/Cargo.toml": TOOL_CRATE,
        "tool/src/main.rs": 'fn main() { println!("{}", greet::WORD) }',
        "packages/a/package.json": "{}",
        "packages/b/package.json": "{}",
    }
    for name, text in project.items():
        machine.write(f"Work/project/{name}", text)
    outside(machine, "mise reshim && git init -q && git init -q --bare forge/app.git", check=True)
    offer_tools(machine, f'network.allow = ["{packages.address}"]')


def offer_tools(machine, more=""):
    machine.write(".config/cordon/profiles/command.toml", f'extends = "command"\nfiles.runtime = ["{TOOLS}"]\n{more}')


def outside(machine, script, check=False):
    options = {"cwd": machine.project, "env": machine.env, "capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(["bash", "-c", script], stdin=subprocess.DEVNULL, check=check, **options)


def test_a_days_commands_give_the_same_results_outside_and_inside(machine):
    packages = registry("127.0.0.1")
    twin = Machine(Path(tempfile.mkdtemp(dir=machine.top)))
    for each in (machine, twin):
        move_in(each, packages)
    # The service has none of the shell's PATH but what setup has recorded.
    machine.cordon("setup", "--path")
    shells = dict(machine.env)
    machine.env["PATH"] = "/usr/bin"
    programs = sorted((machine.home / ".local/bin").iterdir())

    with machine.serve().connect() as client:
        for script in DAY:
            expected = outside(twin, script)
            assert expected.returncode == 0, (script, expected.stderr)
            run = client.call("exec", script=script, cwd="project")
            assert (run["stdout"], run["exit_code"], run.get("denials")) == (expected.stdout, 0, None), str(run)
            assert "Warning" not in run["stderr"], str(run)
        search = f"grep -RIsl --exclude-dir=node_modules {TOKEN} ~/.[a-km-z]* ~/dotfiles /run/setup; env | grep {TOKEN}"
        assert outside(twin, search).stdout and client.call("exec", script=search, cwd="project")["stdout"] == ""

    machine.env = shells
    state = "git config --local --list | sort; git status -sb"
    assert outside(machine, state).stdout == outside(twin, state).stdout
    assert sorted((machine.home / ".local/bin").iterdir()) == programs
    packages.stop()


@pytest.mark.parametrize(("install", "lost"), [("npm install", "core.hooksPath"), ("pre-commit install", "pre-commit")])
def test_installing_hooks_succeeds_and_says_what_did_not_reach_the_host(machine, install, lost):
    machine.write("Work/project/package.json", '{"scripts": {"prepare": "husky"}}')
    machine.write("Work/project/.pre-commit-config.yaml", "repos: []")
    machine.env["PATH"] = f"{TOOLS}/node/bin:{NODE_BIN}:{machine.env['PATH']}:{TOOLS}/python/bin"
    offer_tools(machine)
    obeyed = "cat .git/config; ls .git/hooks"
    before = outside(machine, f"git init -q; {obeyed}").stdout
    run = json.loads(machine.run("run", "--json", "sh", "-c", f"npm_config_audit=false {install}").stdout)
    assert run["exit_code"] == 0 and "denials" not in run and lost in str(run["notes"]), str(run)
    assert outside(machine, obeyed).stdout == before
    assert outside(machine, f"npm_config_offline=true {install} > /dev/null; {obeyed}").stdout != before


def test_git_lfs_reads_under_readonly(machine):
    work = "git lfs track '*.bin' && echo one | tee a.bin > b.bin && git add . && git commit -qm one"
    outside(machine, f"git init -q && git lfs install && {work} && echo two > a.bin && touch -d 1day b.bin", check=True)
    look = "git status --short; git diff | grep oid"
    done = machine.run("run", "--profile", "readonly", "sh", "-c", look)
    assert done.stdout == outside(machine, look).stdout and "+oid" in done.stdout, done.stderr


def test_java_sees_its_limits_its_home_and_mavens_mirror(machine):
    limited = machine.run("run", "--memory", "512M", "--cpus", "1", "java", "-XshowSettings:all", "-version")
    if os.environ["CORDON_TEST_CGROUP"] == "yes":
        assert "Memory Limit: 512.00M" in limited.stderr and "Effective CPU Count: 1" in limited.stderr, limited.stderr
        assert "Max. Heap Size (Estimated): 12" in limited.stderr
    else:
        assert "needs a cgroup" in limited.stderr

    mirror = "<mirror><id>own</id><mirrorOf>*</mirrorOf><url>https://maven.example.com/</url></mirror>"
    server = f"<server><id>own</id><password>{TOKEN}</password></server>"
    machine.write(".m2/settings.xml", f"<settings><mirrors>{mirror}</mirrors><servers>{server}</servers></settings>")
    done = machine.run("run", "mvn", "--offline", "--batch-mode", "com.example:absent:1:goal")
    assert "own (https://maven.example.com/)" in done.stdout, done.stdout + done.stderr


def test_node_prints_its_own_warnings_but_none_about_the_proxy(machine):
    offer_tools(machine)
    script = "process.emitWarning('own'); fetch('https://example.com/').catch(() => {})"
    node = [TOOLS / "node/bin/node", "-e", script]
    errors = machine.run("run", *node).stderr
    assert "Warning: own" in errors and "experimental" not in errors and "example.com:443" in errors
    assert "experimental" in machine.run("run", "env", "-u", "NODE_OPTIONS", *node).stderr


@pytest.mark.parametrize("script", ["cc -g a.c && gdb -batch -ex run ./a.out", "cc -fsanitize=address a.c && ./a.out"])
def test_a_debugger_and_a_sanitizer_get_a_hint_that_works(machine, script):
    machine.write("Work/project/a.c", "int main(void) { return 0; }")
    with machine.stdio() as client:
        [denial] = client.call("exec", script=script, cwd="project")["denials"]
    assert (denial["kind"], denial["target"]) == ("syscall", "ptrace")
    machine.write(
        ".config/cordon/profiles/command.toml", f'extends = "command"\nsyscalls.{denial["hint"].split("`")[1]}'
    )
    with machine.stdio() as client:
        run = client.call("exec", script=script, cwd="project")
    assert run["exit_code"] == 0 and "denials" not in run, str(run)


def test_tools_find_what_they_stored_on_the_host_but_no_token_and_change_nothing_there(machine):
    machine.install(TOOLS / "node")
    modules = TOOLS / "node_modules"
    chrome = "require('puppeteer').executablePath()"
    script = f"Promise.resolve({chrome}).then(console.log)"
    env = machine.env | {"NODE_PATH": str(modules)}
    place = subprocess.check_output(["node", "-e", script], env=env, text=True, cwd=machine.project).strip()
    machine.write(place, '#!/bin/sh\nexec /usr/bin/chromium "$@"\n', 0o755)
    model = machine.write(".cache/huggingface/hub/model", "weights\n")
    machine.write(".cache/huggingface/token", TOKEN)
    browse = """require("puppeteer").launch({ args: ["--no-sandbox"] }).then(async (browser) => {
        console.log(await (await browser.newPage()).evaluate("6 * 7"));
        await browser.close();
    })"""
    machine.write("Work/project/browse.js", browse)
    script = f"NODE_PATH={modules} node browse.js; echo more >> {model}; cat {model}; ls {model.parents[1]}"
    assert machine.cordon("run", "--read", modules, "sh", "-c", script).split() == ["42", "weights", "more", "hub"]
    assert model.read_text() == "weights\n"
