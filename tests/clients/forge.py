"""A crate registry, an npm registry, a Python index and a git server, each with one thing in it."""

import base64
import hashlib
import io
import json
import subprocess
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

GIT_TOKEN = "made-up-git-token"


class Quiet(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in [*headers, ("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


class Running(ThreadingHTTPServer):
    def __init__(self, host, handler):
        super().__init__((host, 0), handler)
        self.address = f"{host}:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


def tarball(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return buffer.getvalue()


def wheel(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def registry(host):
    """Each package is called greet, and yields "hello"."""

    class Handler(Quiet):
        def do_GET(self):
            body = pages.get(self.path)
            kind = "text/html" if self.path.startswith("/simple") else "application/json"
            self.reply(200 if body else 404, body or b"", [("Content-Type", kind), ("Cache-Control", "max-age=3600")])

        do_HEAD = do_GET

    server = Running(host, Handler)
    url = f"http://{server.address}"
    crate = tarball(
        {
            "greet-1.0.0/Cargo.toml": '[package]\nname = "greet"\nversion = "1.0.0"\nedition = "2021"\n',
            "greet-1.0.0/src/lib.rs": 'pub const WORD: &str = "hello";',
        }
    )
    package = tarball(
        {"package/package.json": '{"name": "greet", "version": "1.0.0"}', "package/index.js": "module.exports='hello'"}
    )
    built = wheel(
        {
            "greet.py": "WORD = 'hello'\ndef main(): print(WORD)",
            "greet-1.0.0.dist-info/entry_points.txt": "[console_scripts]\ngreet = greet:main\n",
            "greet-1.0.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greet\nVersion: 1.0.0\n",
            "greet-1.0.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "greet-1.0.0.dist-info/RECORD": "",
        }
    )
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(package).digest()).decode()
    release = {"name": "greet", "version": "1.0.0", "dist": {"tarball": f"{url}/greet.tgz", "integrity": integrity}}
    listed = {"name": "greet", "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}
    documents = {
        "/cargo/config.json": {"dl": f"{url}/crates"},
        "/cargo/gr/ee/greet": listed,
        "/npm/greet": {"name": "greet", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}},
    }
    pages = {path: json.dumps(document).encode() for path, document in documents.items()} | {
        "/crates/greet/1.0.0/download": crate,
        "/greet.tgz": package,
        "/simple/greet/": b'<a href="/greet-1.0.0-py3-none-any.whl">greet-1.0.0-py3-none-any.whl</a>',
        "/greet-1.0.0-py3-none-any.whl": built,
    }
    return server


def git_server(folder):
    """Serves the bare repositories in `folder` to whoever has the token."""

    class Handler(Quiet):
        def body(self):
            if self.headers["Transfer-Encoding"] != "chunked":
                return self.rfile.read(int(self.headers["Content-Length"] or 0))
            data = b""
            while size := int(self.rfile.readline(), 16):
                data += self.rfile.read(size + 2)[:-2]
            return data

        def do_GET(self):
            login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            if not login.endswith(f":{GIT_TOKEN}"):
                return self.reply(401, b"", [("WWW-Authenticate", "Basic")])
            path, _, query = self.path.partition("?")
            env = {
                "GIT_PROJECT_ROOT": str(folder),
                "GIT_HTTP_EXPORT_ALL": "1",
                "REMOTE_USER": "test",
                "REQUEST_METHOD": self.command,
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "CONTENT_TYPE": self.headers.get("Content-Type", ""),
                "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
                "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            }
            done = subprocess.run(["git", "http-backend"], env=env, input=self.body(), capture_output=True, check=False)
            head, _, body = done.stdout.partition(b"\r\n\r\n")
            headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
            return self.reply(int(headers.pop("Status", "200")[:3]), body, headers.items())

        do_POST = do_GET

    return Running("127.0.0.1", Handler)
