"""A project in each of three languages, from the first refused install to the push."""

import subprocess

import httpx2
import pytest

from forge import GIT_TOKEN, git_server, registry
from harness import TOOLS, eventually

PORT = 5173
RUST_MAIN = """use std::io::{Read, Write};
fn main() {
    for mut stream in std::net::TcpListener::bind("127.0.0.1:5173").unwrap().incoming().flatten() {
        let _ = stream.read(&mut [0; 4096]);
        let _ = write!(stream, "HTTP/1.0 200 OK\\r\\n\\r\\n{}", greet::WORD);
    }
}
#[test]
fn greets() { assert_eq!(greet::WORD, "hello") }
"""
PYTHON_MAIN = """import greet, wsgiref.simple_server as web
web.make_server("", 5173, lambda _, start: (start("200 OK", []), [greet.WORD.encode()])[1]).serve_forever()
"""
# The files, and the commands that install, build and test offline from the cache alone, and serve.
PROJECTS = {
    "rust": (
        {
            "Cargo.toml": '[package]\nname = "app"\nedition = "2021"\n[dependencies]\ngreet = "1"\n',
            ".cargo/config.toml": 'net.retry = 0\nsource.crates-io.replace-with = "own"\n'
            'source.own.registry = "sparse+http://REGISTRY/cargo/"\n',
            "src/main.rs": RUST_MAIN,
        },
        ["cargo fetch", "cargo test", "cargo run"],
    ),
    "node": (
        {
            "package.json": '{"dependencies": {"greet": "1"}}',
            ".npmrc": "registry=http://REGISTRY/npm/\nfetch-retries=0\naudit=false\nupdate-notifier=false\n",
            "app.test.js": "require('assert').equal(require('greet'), 'hello')",
            "main.js": "require('http').createServer((_, reply) => reply.end(require('greet'))).listen(5173)",
        },
        ["npm install", "rm -r node_modules && npm ci && node --test", "node main.js"],
    ),
    "python": (
        {
            "pyproject.toml": '[project]\nname = "app"\nversion = "1"\ndependencies = ["greet"]\n'
            '[[tool.uv.index]]\nurl = "http://REGISTRY/simple"\ndefault = true\n',
            "main.py": PYTHON_MAIN,
        },
        ["UV_HTTP_RETRIES=0 uv sync", "rm -r .venv && uv run python -c 'import greet'", "uv run main.py"],
    ),
}


# Only 127.0.0.1 is exempt from the proxy, so the two are refused in different ways.
@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
@pytest.mark.parametrize("language", PROJECTS)
def test_install_build_serve_and_push(machine, language, host):
    def outside(script):
        return subprocess.check_output(script, shell=True, cwd=machine.project, env=machine.env, text=True)

    def answer():
        try:
            return httpx2.get(f"http://127.0.0.1:{PORT}/", trust_env=False).text
        except httpx2.TransportError:
            return None

    files, (install, build, serve) = PROJECTS[language]
    packages, forge = registry(host), git_server(machine.top)
    for name, text in files.items():
        machine.write(f"Work/project/{name}", text.replace("REGISTRY", packages.address))
    machine.write("Work/project/.gitignore", "target\nnode_modules\n.venv\n")
    outside(
        f"git init -qb main && git init -q --bare {machine.top}/me/app && git remote add origin git@127.0.0.1:me/app.git"
    )
    machine.write(
        ".config/cordon/profiles/command.toml",
        f"""extends = "command"
        files.runtime = ["{TOOLS}"]
        network.publish = [{PORT}]
        git.remotes."http://{forge.address}/me/app" = "GIT_TOKEN"
        """,
    )
    machine.env["PATH"] = f"{TOOLS}/rust/bin:{TOOLS}/node/bin:{TOOLS}/uv/bin:{machine.env['PATH']}"
    machine.env["GIT_TOKEN"] = GIT_TOKEN

    with machine.serve().connect() as client:

        def run(script, **options):
            return client.call("exec", script=script, cwd="project", **options)

        def succeeds(script):
            done = run(script)
            assert done["exit_code"] == 0 and "denials" not in done, str(done)
            return done["stdout"]

        refused = run(install)
        assert refused["exit_code"] != 0 and [denial["target"] for denial in refused["denials"]] == [packages.address]
        machine.cordon(*refused["denials"][0]["hint"].split("`")[1].split()[1:])
        succeeds(install)
        packages.stop()
        succeeds(build)

        server = run(serve, wait=0)["job_id"]
        assert eventually(answer) == "hello" and succeeds(f"curl -sS http://localhost:{PORT}/") == "hello"
        assert client.call("job_kill", job_id=server)["published"] == [PORT] and answer() is None

        # Git sends more than a mebibyte in chunks.
        succeeds("head -c 2000000 /dev/urandom > large && git add . && git commit -qm work && git push -q")
        assert outside(f"git -C {machine.top}/me/app log --format=%s main") == "work\n"
        assert succeeds("git clone -qb main git@127.0.0.1:me/app /tmp/copy && wc -c < /tmp/copy/large") == "2000000\n"
    forge.stop()
    assert not any((machine.home / cache).exists() for cache in [".cargo", ".npm", ".cache"])
