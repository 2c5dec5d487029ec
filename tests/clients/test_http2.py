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
let isFirst = true;
require("http2").createSecureServer({ key, cert, allowHTTP1: true }, (request, reply) => {
  const isIn = request.headers.authorization === `Bearer ${process.argv[1]}`;
  const early = /^\\/app\\/(\\d+)/.exec(request.url);
  if (early) return reply.writeHead(Number(early[1])).end();
  if (request.url === "/app/old" && request.stream) return request.stream.close(13 /* HTTP_1_1_REQUIRED */);
  if (request.url === "/app/busy" && isFirst) return (isFirst = false), request.stream.close(7 /* REFUSED_STREAM */);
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


@pytest.fixture
def node(machine, tls):  # noqa: F811
    grant(machine, "hosts = ['api.example.com']")
    with daemon(TOOLS / "node/bin/node", "-e", SERVER, GIT_TOKEN, cwd=machine.top):
        eventually(lambda: answers("api.example.com", 443))
        yield


def test_an_early_answer_to_an_upload_arrives_and_a_reset_stream_is_tried_again(machine, node):
    status = f"{CURL} -o /dev/null -w '%{{http_code}}/%{{http_version}} '"
    script = f"""head -c 30000000 /dev/zero > /tmp/big
        for code in {"413 307 " * 5}; do {status} --data-binary @/tmp/big {API}/app/$code; done
        {status} {API}/app/busy; {status} {API}/app/old"""
    done = run(machine, script)
    assert done["stdout"] == "413/2 307/2 " * 5 + "200/2 200/1.1 ", done


def test_a_host_keeps_its_certificate_so_that_a_browser_can_accept_it(machine, node):
    show = "openssl s_client -connect api.example.com:443 < /dev/null 2> /dev/null | openssl x509 -noout -fingerprint"
    first, second = run(machine, f"{show}; {show}")["stdout"].splitlines()
    assert first == second


def test_grpc_sees_that_its_server_is_down_as_it_would_outside(machine, tls):  # noqa: F811
    grant(machine, "hosts = ['api.example.com']")
    script = """
try:
    channel.unary_unary("/app/Size")(b"", wait_for_ready=True, timeout=1)
except grpc.RpcError as error:
    print(error.code().name)
"""
    done = python(machine, script)
    assert done["stdout"] == "DEADLINE_EXCEEDED\n" and "refused" in str(done["notes"])
