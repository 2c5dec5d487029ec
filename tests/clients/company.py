"""A company's certificate authority, and its proxy."""

import base64
import socket
import ssl
import subprocess
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from forge import Quiet, Running

PASSWORD = "made-up-p@ssword"
NAMES = "DNS:*.example.com,DNS:api.github.com,DNS:chatgpt.com,DNS:*.openai.com,DNS:*.x.ai,DNS:*.grok.com,DNS:*.nousresearch.com"


def authority(folder):
    """Returns the authority's certificate, and the context of a server for NAMES that it has signed."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    script = f"""
        {new} -subj /CN=Company -addext keyUsage=keyCertSign -keyout ca.key -out ca.pem
        {new} -subj /CN=Server -CA ca.pem -CAkey ca.key -keyout server.key -out server.pem \\
            -addext subjectAltName={NAMES} -addext basicConstraints=CA:false
    """
    folder.mkdir()
    subprocess.run(["sh", "-efc", script], cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return folder / "ca.pem", context


def pump(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def proxy():
    """Wants a password, and resolves every name to 203.0.113.7. `seen` has each request."""

    class Handler(Quiet):
        def do_CONNECT(self):
            login = self.headers.get("Proxy-Authorization", "").removeprefix("Basic ")
            if base64.b64decode(login).decode() != f"me:{PASSWORD}":
                return self.reply(407, b"")
            server.seen.append(f"{self.command} {self.path}")
            address = urlsplit(self.path if "//" in self.path else f"//{self.path}")
            with socket.create_connection(("203.0.113.7", address.port)) as far:
                if self.command == "CONNECT":
                    self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    far.sendall(f"GET {address.path} HTTP/1.0\r\n\r\n".encode())
                threading.Thread(target=pump, args=[self.connection, far], daemon=True).start()
                return pump(far, self.connection)

        do_GET = do_CONNECT

    server = Running("proxy.example.com", Handler)
    server.seen = []
    return server
