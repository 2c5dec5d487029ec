"""Where the HTTP server can be reached."""

import json
import os
import ssl
import subprocess

import httpx2

from harness import BINARY, daemon, eventually


def is_healthy(url, tls):
    try:
        return httpx2.get(f"{url}/healthz", verify=tls, trust_env=False).status_code == 200
    except httpx2.ConnectError:
        return False


def test_a_named_server_takes_ipv4_and_ipv6(machine):
    (machine.config / "config.toml").unlink()
    machine.cordon("setup", "--name", "vm.example.com", "--name", "six.example.com")
    tls = machine.serve().tls()
    assert is_healthy("https://vm.example.com:8911", tls)
    assert is_healthy("https://six.example.com:8911", tls)


def test_the_server_starts_before_its_address_is_up(machine):
    machine.cordon("setup", "--listen", "203.0.113.99:8911")
    server = machine.serve()
    assert "not one of this machine's addresses yet" in server.log.read_text()
    # Only root can bring it up.
    if os.geteuid() == 0:
        subprocess.run(["ip", "address", "add", "203.0.113.99", "dev", "lo"], check=True)
        with server.connect() as client:
            assert client.call("exec", script="echo up")["stdout"] == "up\n"


def test_omarchy_takes_a_certificate_with_only_a_common_name(machine):
    key, certificate = (machine.write(f"omarchy/{name}.pem", "") for name in ["key", "cert"])
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=vm.example.com"]
    subprocess.run(["openssl", *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = {"OMARCHY_MCP_TOKEN": "made-up", "BIND": "0.0.0.0", "TLS_CERT": certificate, "TLS_KEY": key}
    tls = ssl.create_default_context(cafile=certificate)
    tls.check_hostname = False

    def greet(host):
        client = {"name": "test", "version": "0"}
        greeting = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
        return httpx2.post(
            f"https://{host}:8911/mcp",
            content=json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": greeting}),
            headers={"Authorization": "Bearer made-up", "Content-Type": "application/json"},
            verify=tls,
            trust_env=False,
        ).status_code

    (machine.config / "config.toml").unlink()
    with daemon(BINARY, "serve", "--compat", "omarchy", env=machine.env | settings, cwd=key.parent):
        eventually(lambda: is_healthy("https://vm.example.com:8911", tls))
        hosts = ["vm.example.com", "203.0.113.7", "localhost", "other.example.com"]
        assert [greet(host) for host in hosts] == [200, 200, 200, 403]
