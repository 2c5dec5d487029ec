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

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        return b"".join(self.chunks())

    def chunks(self):
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size + 2)[:-2]
        self.rfile.readline()

    def has_token(self):
        """Asks for it, if it is in neither of the usual forms."""
        scheme, _, value = self.headers.get("Authorization", "").partition(" ")
        token = base64.b64decode(value).decode().partition(":")[2] if scheme == "Basic" else value
        if token != GIT_TOKEN:
            self.body()
            self.reply(401, b"", [("WWW-Authenticate", 'Basic realm="test"')])
        return token == GIT_TOKEN

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in [*headers, ("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


class Running(ThreadingHTTPServer):
    def __init__(self, host, handler, port=0, tls=None):
        super().__init__((host, port), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.address = f"{host}:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.stop()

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


def registry(host, tls=None):
    """Each package is called greet, and yields "hello". Over TLS, it wants the token."""

    class Handler(Quiet):
        def do_GET(self):
            if tls and not self.has_token():
                return
            body = pages.get(self.path)
            kind = "text/html" if self.path.startswith("/simple") else "application/json"
            self.reply(200 if body else 404, body or b"", [("Content-Type", kind), ("Cache-Control", "max-age=3600")])

        do_HEAD = do_GET

    server = Running(host, Handler, tls=tls)
    url = f"{'https' if tls else 'http'}://{server.address}"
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


def git_server(folder, host="127.0.0.1", tls=None):
    """Serves the bare repositories in `folder`, with Git LFS, to whoever has the token. Like GitLab, it
    redirects an address that lacks `.git`."""
    large_files = {}

    class Handler(Quiet):
        def large_file(self):
            place, name = self.path.rsplit("/", 1)
            if name == "batch":
                asked = json.loads(self.body())
                for entry in asked["objects"]:
                    address = f"https://{self.headers['Host']}{place}/{entry['oid']}"
                    entry["actions"] = {asked["operation"]: {"href": address}}
                answer = json.dumps({"objects": asked["objects"]}).encode()
                return self.reply(200, answer, [("Content-Type", "application/vnd.git-lfs+json")])
            if self.command == "PUT":
                large_files[name] = self.body()
            return self.reply(200 if name in large_files else 404, large_files.get(name, b""))

        def do_GET(self):
            if not self.has_token():
                return None
            if "/info/lfs/" in self.path:
                return self.large_file()
            if tls and ".git/" not in self.path:
                return self.reply(301, b"", [("Location", self.path.replace("/info/", ".git/info/"))])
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

        do_POST = do_PUT = do_GET

    return Running(host, Handler, tls=tls)
