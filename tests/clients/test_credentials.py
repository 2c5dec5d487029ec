"""Real programs sign in to HTTPS servers with a secret that they never hold."""

import gzip
import json
import subprocess

import pytest

from company import authority
from forge import GIT_TOKEN, Quiet, Running, git_server, registry
from harness import TOOLS

CURL = 'curl -sS -H "Authorization: Bearer $GH_TOKEN"'
API = "https://api.example.com"
JAVA = """
import java.net.http.*;
class Get {
    public static void main(String[] words) throws Exception {
        var request = HttpRequest.newBuilder(java.net.URI.create(words[0]))
            .header("Authorization", "Bearer " + System.getenv("GH_TOKEN")).build();
        System.out.println(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""
PYTHON = """
import os, sys, urllib.request as web
print(web.urlopen(web.Request(sys.argv[1], headers={"Authorization": "Bearer " + os.environ["GH_TOKEN"]})).read().decode())
"""
NODE = """
fetch(process.argv[2], { headers: { authorization: `Bearer ${process.env.GH_TOKEN}` } })
  .then((reply) => reply.text()).then(console.log);
"""
# Each side waits for the other's piece before it sends its next, so nothing may be held back.
DUPLEX = r"""
import os, socket, ssl
stream = ssl.create_default_context().wrap_socket(
    socket.create_connection(("api.example.com", 443)), server_hostname="api.example.com").makefile("rwb", 0)
def exchange(text, wanted):
    stream.write(text.encode())
    seen = b""
    while wanted not in seen:
        seen += stream.read(1)
head = f"HTTP/1.1\r\nHost: api.example.com\r\nAuthorization: Bearer {os.environ['GH_TOKEN']}\r\n"
exchange(f"POST /app/stream {head}Transfer-Encoding: chunked\r\n\r\n3\r\none\r\n", b"ONE")
exchange("3\r\ntwo\r\n", b"TWO")
exchange("0\r\n\r\n", b"0\r\n\r\n")
exchange(f"GET /app/socket {head}Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n", b"\r\n\r\n")
exchange("frame\n", b"FRAME")
print("done")
"""


class Api(Quiet):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append(str(self.headers))
        if self.path == "/app/moved":
            self.reply(302, b"", [("Location", "/admin")])
        elif self.path == "/app/echo":
            self.reply(200, str(self.headers).encode(), [("X-Echo", self.headers["Authorization"])])
        elif self.path == "/app/packed":
            self.reply(200, gzip.compress(str(self.headers).encode()), [("Content-Encoding", "gzip")])
        elif self.path == "/app/earlier":
            self.reply(200, "".join(self.server.seen).encode())
        elif self.path == "/app/key":
            self.reply(200, str(self.headers["X-Api-Key"] == GIT_TOKEN).encode())
        elif not self.has_token():
            pass
        elif self.path == "/app/stream":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            for chunk in self.chunks():
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk.upper()))
            self.wfile.write(b"0\r\n\r\n")
        elif self.headers["Upgrade"] == "websocket":
            self.wfile.write(b"HTTP/1.1 101 X\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
            self.wfile.write(self.rfile.readline().upper())
        else:
            self.reply(200, b"signed in")

    do_POST = do_DELETE = do_GET


@pytest.fixture
def tls(machine):
    certificate, context = authority(machine.top / "company")
    machine.install(TOOLS / "network")
    secret = machine.write(".keys/token", f"{GIT_TOKEN}\r\n")
    machine.configure(f"[network]\nca_file = '{certificate}'\n[secrets]\nGH_TOKEN = {{ file = '{secret}' }}")
    return context


@pytest.fixture
def api(machine, tls):
    grant(machine, "hosts = ['api.example.com', 'api.github.com']\npaths = ['/app/*']\nmethods = ['get', 'POST']")
    with Running("api.example.com", Api, 443, tls) as server:
        server.seen = []
        yield server


def grant(machine, credential):
    profile = f"extends = 'command'\nnetwork.allow = ['other.example.com']\n[credentials.GH_TOKEN]\n{credential}"
    machine.write(".config/cordon/profiles/command.toml", profile)


def run(machine, script):
    """Not through a server, whose redaction would hide a leak."""
    return json.loads(machine.run("run", "--json", "sh", "-ec", script).stdout)


@pytest.mark.parametrize(
    "script",
    [
        f"{CURL} {API}/app/x",
        f"{CURL} --noproxy '*' {API}/app/x",
        f'curl -sS -u "me:$GH_TOKEN" {API}/app/x',
        "gh api /app/x",
        f"python3 get.py {API}/app/x",
        f"node get.js {API}/app/x",
        f"{TOOLS}/node/bin/node get.js {API}/app/x",
        f"java Get.java {API}/app/x",
        f"{CURL} -H Host:api.example.com --request-target {API}/app/x $HTTP_PROXY",
    ],
    ids=["curl", "no-proxy", "basic", "gh", "python", "node-20", "node-22", "java", "as-axios"],
)
def test_a_program_signs_in(machine, api, script):
    for name, text in {"Get.java": JAVA, "get.py": PYTHON, "get.js": NODE}.items():
        machine.write(f"Work/project/{name}", text)
    assert machine.cordon("run", "--read", TOOLS / "node", "sh", "-c", script) == "signed in"


def test_the_proxy_does_tls_for_an_allowed_host_only(machine, tls):
    grant(machine, "hosts = ['api.example.com']")
    with Running("other.example.com", Api, 443, tls) as server:
        server.seen = []
        for name, answer in [("other", "False"), ("db", "not on the allow-list")]:
            assert (
                answer
                in run(machine, f"curl -s --request-target https://{name}.example.com/app/key $HTTP_PROXY")["stdout"]
            )
        assert len(server.seen) == 1


def test_a_runs_own_server_is_reached_through_the_proxy_too(machine):
    script = """echo own > page; python3 -m http.server 8000 2> /dev/null >&2 &
        until curl -so /dev/null localhost:8000; do sleep 0.05; done
        for host in 127.0.1.1 127.9.9.9 $(uname -n); do curl -s $host:8000/page; curl -sp $host:8000/page; done"""
    result = run(machine, script)
    assert result["stdout"] == "own\n" * 6 and "denials" not in result
    assert "allow-list" in run(machine, "curl -s 127.0.1.1:8000")["stdout"]


def test_an_upload_waits_until_the_server_wants_it(machine, tls):
    class Choosy(Quiet):
        protocol_version = "HTTP/1.1"

        def handle_expect_100(self):
            if self.path == "/silent":
                return True
            return self.send_error(413) if self.path == "/full" else super().handle_expect_100()

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(200, b"")

    grant(machine, "hosts = ['api.example.com']")
    upload = f"{CURL} --expect100-timeout 30 --data-binary @/tmp/big -o /dev/null -w '%{{http_code}}:%{{size_upload}} '"
    with Running("api.example.com", Choosy, 443, tls):
        script = f"head -c 30000000 /dev/zero > /tmp/big; for it in full free silent; do {upload} {API}/$it; done"
        assert run(machine, script)["stdout"] == "413:0 200:30000000 200:30000000 "


def test_a_compressed_echo_is_withheld(machine, api):
    result = run(machine, f"{CURL} --compressed {API}/app/packed")
    assert GIT_TOKEN in api.seen[0] and GIT_TOKEN not in json.dumps(result)
    assert "is withheld" in result["stdout"] and "compressed" in result["denials"][0]["hint"]


def test_other_requests_never_get_the_secret(machine, api):
    for arguments, reason in [
        (f"{API}/admin", "`paths`"),
        (f"{API}/application", "`paths`"),
        (f"--path-as-is {API}/app/../admin", "another path"),
        (f"{API}/app/%2e%2e/admin", "another path"),
        (f"{API}/app/..%2fadmin", "another path"),
        (f"-L {API}/app/moved", "`paths`"),
        (f"-X DELETE {API}/app/x", "`methods`"),
        (f"-H 'X-HTTP-Method-Override: DELETE' {API}/app/x", "another request"),
        (f"-H 'Host: other.example.com' {API}/app/x", "Host header"),
        ("http://other.example.com:443/app/x", "only over https"),
    ]:
        api.seen.clear()
        (denial,) = run(machine, f"{CURL} {arguments}")["denials"]
        assert denial["kind"] == "credential" and reason in denial["hint"], arguments
        assert len(api.seen) == ("moved" in arguments)


def test_another_host_is_not_decrypted_and_gets_the_placeholder(machine, api):
    issuer = "curl -sv https://{}.example.com 2>&1 | grep issuer"
    assert "Company" in run(machine, issuer.format("other"))["stdout"]
    assert "cordon" in run(machine, issuer.format("api"))["stdout"]
    run(machine, f"{CURL} https://other.example.com/app/x")
    assert "placeholder" in api.seen[-1] and GIT_TOKEN not in api.seen[-1]


def test_neither_the_run_nor_an_echo_holds_the_secret(machine, api):
    seen = run(machine, f'env; {CURL} -i {API}/app/echo; curl -si -u "me:$GH_TOKEN" {API}/app/echo')["stdout"]
    sent = [line.split()[-1] for head in api.seen for line in head.splitlines() if "authorization" in line.lower()]
    assert sent[0] == GIT_TOKEN and seen.lower().count("x-echo") == 2
    seen += run(machine, f"curl -s --compressed {API}/app/earlier")["stdout"]
    assert not any(text[4:-4] in seen for text in sent) and "gzip" not in api.seen[-1]


def test_a_server_that_is_not_trusted_gets_no_request(machine, api):
    machine.configure(f"[secrets]\nGH_TOKEN = {{ file = '{machine.home}/.keys/token' }}")
    (denial,) = run(machine, f"{CURL} {API}/app/x")["denials"]
    assert "ca_file" in denial["hint"] and not api.seen


def test_another_header(machine, api):
    grant(machine, "hosts = ['api.example.com']\nheader = 'X-Api-Key'")
    assert run(machine, f'curl -s -H "x-api-key: $GH_TOKEN" {API}/app/key')["stdout"] == "True"


def test_bodies_stream_both_ways_and_websockets_pass(machine, api):
    assert machine.cordon("run", "--timeout", "30", "python3", "-c", DUPLEX) == "done"


def test_npm_and_pip(machine, tls):
    with registry("api.example.com", tls) as server:
        grant(machine, f"hosts = ['{server.address}']")
        npmrc = f"registry=https://{server.address}/npm/\n//{server.address}/:_authToken=${{GH_TOKEN}}\n"
        machine.write("Work/project/.npmrc", npmrc)
        machine.write("Work/project/package.json", "{}")
        script = f"""
            npm install --silent --no-audit greet && node -p 'require("greet")'
            pip install -q --target lib --index-url "https://me:$GH_TOKEN@{server.address}/simple" greet
            PYTHONPATH=lib python3 -c 'import greet; greet.main()'
        """
        done = run(machine, script)
        assert done["stdout"] == "hello\nhello\n", done


def test_git_with_lfs(machine, tls):
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", machine.top / "app.git"], check=True)
    with git_server(machine.top, "api.example.com", tls) as server:
        grant(machine, f"hosts = ['{server.address}']\npaths = ['/app.git/*']")
        script = f"""
            git lfs install --skip-repo >&2; cd /tmp; git init -qb main one; cd one
            git lfs install >&2; git lfs track '*.bin' >&2; echo large > a.bin; git add .; git commit -qm one
            git remote add origin https://{server.address}/app.git; git push -q origin main >&2
            git clone -q https://{server.address}/app.git ../two; cat ../two/a.bin
        """
        done = run(machine, script)
        assert done["stdout"] == "large\n", done


def test_a_remote_that_redirects_to_its_dot_git_form(machine, tls):
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", machine.top / "app.git"], check=True)
    with git_server(machine.top, "api.example.com", tls) as server:
        url = f"https://{server.address}/app"
        machine.write(".config/cordon/profiles/command.toml", f"extends = 'command'\ngit.remotes.'{url}' = 'GH_TOKEN'")
        script = f"git init -qb main; git commit -q --allow-empty -m one; git push -q {url} main; git ls-remote {url}"
        done = run(machine, script)
        assert "refs/heads/main" in done["stdout"], done
