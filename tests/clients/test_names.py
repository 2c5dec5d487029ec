"""What look-ups inside a run give to real programs, and what a name server outside gets to see."""

import json
import socketserver
import threading

import dns.message
import dns.rcode
import dns.rrset
import pytest

from forge import Running
from harness import TOOLS
from test_agents import equip
from test_plain_tcp import Hello

CLUSTER = "cluster.example.com"
SHARDS = [f"shard-{number}.example.com" for number in range(3)]
LONG = [f"{number:0200}" for number in range(10)]
ZONE = {
    (f"_mongodb._tcp.{CLUSTER}.", "SRV"): [f"0 0 27017 {shard}." for shard in SHARDS],
    (f"{CLUSTER}.", "TXT"): ['"replicaSet=main"'],
    (f"{CLUSTER}.", "MX"): ["10 mail.example.com."],
    ("long.example.com.", "TXT"): LONG,
}


@pytest.fixture
def asked():
    """A name server runs meanwhile. These are the questions that it has got."""
    questions = []

    def answer(message, most):
        reply = dns.message.make_response(dns.message.from_wire(message))
        name, kind = str(reply.question[0].name), reply.question[0].rdtype.name
        questions.append((name, kind))
        if records := ZONE.get((name, kind)):
            reply.answer.append(dns.rrset.from_text(name, 60, "IN", kind, *records))
        else:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        return reply.to_wire(max_size=most, prefer_truncation=True)

    def over_udp(request, asker, _):
        request[1].sendto(answer(request[0], 512), asker)

    def over_tcp(stream, *_):
        reply = answer(stream.recv(1000)[2:], 65535)
        stream.sendall(len(reply).to_bytes(2) + reply)

    socketserver.TCPServer.allow_reuse_address = True
    address = ("203.0.113.7", 53)
    with socketserver.UDPServer(address, over_udp) as udp, socketserver.TCPServer(address, over_tcp) as tcp:
        for server in udp, tcp:
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield questions
        udp.shutdown()
        tcp.shutdown()


def run(machine, hosts, *command):
    flags = [f"--allow-host={host}" for host in hosts] + [f"--read={TOOLS / it}" for it in ["python", "node"]]
    return json.loads(machine.run("run", "--json", *flags, *command).stdout)


def test_mongodbs_driver_finds_a_cluster_once_its_name_is_allowed(machine, asked):
    script = f"""from pymongo.uri_parser import parse_uri
found = parse_uri("mongodb+srv://{CLUSTER}")
print(*sorted(host for host, _ in found["nodelist"]), found["options"]["replicaSet"])"""
    refused = run(machine, [], TOOLS / "python/bin/python", "-c", script)
    assert refused["exit_code"] == 1 and [it["target"] for it in refused["denials"]] == [CLUSTER] and not asked
    for rule in CLUSTER, "*.example.com:27017":
        assert run(machine, [rule], TOOLS / "python/bin/python", "-c", script)["stdout"].split() == [*SHARDS, "main"]


def test_only_questions_about_an_allowed_name_leave_and_only_in_lower_case(machine, asked):
    def look_up(kind, name):
        script = "dns.promises.resolve(...process.argv.slice(1)).catch(it => it.code).then(it => console.log(JSON.stringify(it)))"
        return json.loads(
            run(machine, [CLUSTER, "long.example.com"], TOOLS / "node/bin/node", "-e", script, name, kind)["stdout"]
        )

    for kind, name in [
        ("TXT", f"data.{CLUSTER}"),
        ("TXT", f"_data._tcp.{CLUSTER}"),
        ("SRV", f"_longer-than-any-service._tcp.{CLUSTER}"),
        ("SRV", f"_data._data.{CLUSTER}"),
        ("SRV", "_mongodb._tcp.example.com"),
        ("NS", CLUSTER),
    ]:
        assert look_up(kind, name) == "ENODATA" and not asked, name
    assert look_up("MX", CLUSTER.upper())[0]["exchange"] == "mail.example.com" and asked == [(f"{CLUSTER}.", "MX")]
    assert len(look_up("SRV", f"_mongodb._tcp.{CLUSTER}")) == len(SHARDS)
    assert look_up("SRV", f"_other._tcp.{CLUSTER}") == "ENOTFOUND"
    assert sorted(text for (text,) in look_up("TXT", "long.example.com")) == LONG


def test_without_a_name_server_a_question_fails_and_is_not_taken_for_an_answer(machine):
    script = f"dns.promises.resolveTxt('{CLUSTER}').catch(it => console.log(it.code))"
    assert run(machine, [CLUSTER], TOOLS / "node/bin/node", "-e", script)["stdout"] == "ESERVFAIL\n"


def test_a_name_passes_for_public_but_its_address_is_never_dialled(machine):
    script = """import ipaddress, socket
address = ipaddress.ip_address(socket.gethostbyname("api.example.com"))
print(address.is_global, address + 1)"""
    is_global, unused = run(machine, [], "python3", "-c", script)["stdout"].split()
    (denial,) = run(machine, ["*"], "curl", f"https://{unused}")["denials"]
    assert is_global == "True" and "not a public address" in denial["hint"]


def test_geminis_web_fetch_reads_an_allowed_host(machine, model):
    class Page(Hello):
        def do_GET(self):
            fetched.append(self.path)
            super().do_GET()

    fetched = []
    equip(machine, model.url)
    model.choose = lambda _: ("web_fetch", {"prompt": "Read http://api.example.com:8080/page"})
    with Running("api.example.com", Page, 8080):
        machine.cordon("allow", "api.example.com:8080", "--profile", "gemini")
        machine.cordon("agent", "gemini", "--timeout", "60", "Work")
    assert fetched == ["/page"]
