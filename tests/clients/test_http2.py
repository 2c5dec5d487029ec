"""gRPC, and other programs that speak HTTP/2, on a host that has a credential."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from forge import GIT_TOKEN
from harness import TOOLS, daemon, eventually
from test_credentials import API, CURL, JAVA, grant, run, tls  # noqa: F401
from test_plain_tcp import answers

CLIENT = """
import grpc, os, queue
from concurrent.futures import ThreadPoolExecutor
channel = grpc.secure_channel("api.example.com:443", grpc.ssl_channel_credentials())
login = {"metadata": [("authorization", "Bearer " + os.environ["GH_TOKEN"])], "timeout": 30}
def call(path, message=b""):
    try:
        return channel.unary_unary(path)(message, **login).decode()
    except grpc.RpcError as error:
        return f"{error.code().name} {error.details()}"
"""
SERVER = """
const [key, cert] = ["key", "pem"].map((it) => require("fs").readFileSync(`company/server.${it}`));
require("http2").createSecureServer({ key, cert, allowHTTP1: true }, (request, reply) => {
  const isIn = request.headers.authorization === `Bearer ${process.argv[1]}`;
  request.resume().on("end", () => reply.end(`${request.httpVersion} ${isIn} ${request.headers.authorization}\\n`));
  if (request.url === "/app/last") request.stream.session.close();
}).listen(443, "203.0.113.7");
"""


@pytest.fixture
def service(machine, tls):  # noqa: F811
    def login(context):
        seen.append(dict(context.invocation_metadata())["authorization"])
        return seen[-1]

    def packed(_, context):
        context.set_compression(grpc.Compression.Gzip)
        return login(context).encode() * 100

    seen = []
    unary = {
        "Size": lambda message, context: f"{len(message)} {login(context) == f'Bearer {GIT_TOKEN}'}".encode(),
        "Echo": lambda _, context: login(context).encode(),
        "Fail": lambda _, context: context.abort(grpc.StatusCode.NOT_FOUND, login(context)),
        "Packed": packed,
    }
    methods = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in unary.items()}
    methods["Chat"] = grpc.stream_stream_rpc_method_handler(lambda messages, _: map(bytes.upper, messages))
    server = grpc.server(
        ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler(it, methods) for it in ["app", "admin"]]
    )
    pair = [(machine.top / f"company/server.{kind}").read_bytes() for kind in ["key", "pem"]]
    server.add_secure_port("203.0.113.7:443", grpc.ssl_server_credentials([pair]))
    grant(machine, "hosts = ['api.example.com']\npaths = ['/app/*']")
    server.start()
    yield seen
    server.stop(0).wait()


def python(machine, script):
    command = [TOOLS / "python/bin/python", "-c", CLIENT + script]
    return json.loads(machine.cordon("run", "--json", "--read", TOOLS / "python", *command))


def test_grpc_signs_in_with_many_calls_at_once_and_streams_both_ways(machine, service):
    script = """
print(set(ThreadPoolExecutor(20).map(lambda _: call("/app/Size", bytes(1 << 20)), range(40))))
said = queue.Queue()
heard = channel.stream_stream("/app/Chat")(iter(said.get, None), **login)
for word in b"one", b"two":
    said.put(word)
    print(next(heard).decode())
said.put(None)
print(list(heard), heard.code().name)
"""
    assert python(machine, script)["stdout"] == "{'1048576 True'}\nONE\nTWO\n[] OK\n"


def test_grpc_keeps_to_its_paths_and_never_holds_the_secret(machine, service):
    done = python(machine, "for path in 'app/Echo', 'app/Fail', 'app/Packed', 'admin/Echo': print(call('/' + path))")
    echo, failure, packed, refused = done["stdout"].splitlines()
    blank = "Bearer " + "*" * len(GIT_TOKEN)
    assert (echo, failure) == (blank, f"NOT_FOUND {blank}") and GIT_TOKEN not in packed
    assert refused.startswith("PERMISSION_DENIED") and service == [f"Bearer {GIT_TOKEN}"] * 3
    assert "`paths`" in done["denials"][0]["hint"]


def test_a_program_gets_the_version_that_the_server_would_have_given_it(machine, tls):  # noqa: F811
    grant(machine, "hosts = ['api.example.com']\npaths = ['/app/*']")
    machine.write("Work/project/Get.java", JAVA)
    script = f"""
        {CURL} {API}/app/x {API}/app/last {API}/app/again
        head -c 30000000 /dev/zero | {CURL} --noproxy '*' --data-binary @- {API}/app/x
        java Get.java {API}/app/x
        {CURL} --http1.1 {API}/app/x
        {CURL} -H 'Host: other.example.com' {API}/app/x"""
    with daemon(TOOLS / "node/bin/node", "-e", SERVER, GIT_TOKEN, cwd=machine.top, stderr=subprocess.DEVNULL):
        eventually(lambda: answers("api.example.com", 443))
        done = run(machine, script)
    *lines, refusal = filter(None, done["stdout"].splitlines())
    assert lines == [f"{version} true Bearer {'*' * len(GIT_TOKEN)}" for version in ["2.0"] * 5 + ["1.1"]], done
    assert "another host" in refusal
