"""OAuth behind nginx, set up as docs/hosted-clients.md says, with the official SDK's client and Chromium."""

import base64
import hashlib
import json
import queue
import re
import socket
import sqlite3
import ssl
import threading
from contextlib import asynccontextmanager, closing
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client
from playwright.sync_api import expect

from company import authority
from harness import connected, daemon, eventually
from mock_model import Handler, MockModel
from test_console import HOSTILE, SPELLED, look

PUBLIC = "https://vm.example.com"
CALLBACK = "https://client.example.com:8443/callback"
VERIFIER = "v" * 50


def example(language):
    return re.search(f"```{language}\n(.*?)```", Path("docs/hosted-clients.md").read_text(), re.DOTALL)[1]


class Site(Handler):
    """The client's own server."""

    def do_GET(self):
        self.server.requests.append(self.path)
        if not self.headers["User-Agent"]:
            return self.reply(403, {})
        document = {"client_id": "https://client.example.com:8443/client.json", "client_name": "Published"}
        self.reply(200, document | {"redirect_uris": [CALLBACK, "http://127.0.0.1/cimd/callback"]})


@pytest.fixture
def http(machine):
    """A client of the public address."""
    folder = machine.top / "nginx"
    certificate, context = authority(folder)
    (machine.config / "config.toml").write_text(f"{example('toml')}[network]\nca_file = '{certificate}'")
    site = example("nginx").replace("/etc/letsencrypt/live/vm.example.com", str(folder))
    site = site.replace("fullchain.pem", "server.pem").replace("privkey.pem", "server.key")
    scratch = "".join(f"{kind}_temp_path {folder};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
    (folder / "conf").write_text(f"daemon off; master_process off; pid pid; events {{}} http {{ {scratch} {site} }}")
    machine.serve()
    tls = ssl.create_default_context(cafile=certificate)
    with (
        daemon("/usr/sbin/nginx", "-p", folder, "-c", "conf", "-e", "stderr"),
        MockModel(("203.0.113.7", 8443), Site, context) as site,
        httpx2.Client(base_url=PUBLIC, verify=tls, trust_env=False) as http,
        socket.socket() as probe,
    ):
        eventually(lambda: probe.connect_ex(("vm.example.com", 443)) == 0)
        http.tls, http.site = tls, site
        yield http


def sign_in(machine, page):
    page.goto(machine.cordon("console"))
    expect(page.get_by_role("heading", level=1)).to_have_text("Jobs")


def register(http, name="Tester"):
    return http.post("/oauth/register", json={"client_name": name, "redirect_uris": [CALLBACK]}).json()["client_id"]


def authorization(client_id, **changes):
    challenge = base64.urlsafe_b64encode(hashlib.sha256(VERIFIER.encode()).digest()).decode().rstrip("=")
    fields = {"response_type": "code", "client_id": client_id, "redirect_uri": CALLBACK, "state": "a b&c"}
    fields |= {"code_challenge": challenge, "code_challenge_method": "S256", "resource": f"{PUBLIC}/mcp"}
    return f"{PUBLIC}/oauth/authorize?{urlencode(fields | changes)}"


def answer(page, button):
    page.get_by_role("button", name=button).click()
    page.wait_for_url(f"{CALLBACK}?*")
    fields = dict(parse_qsl(urlsplit(page.url).query))
    assert (fields.pop("state"), fields.pop("iss")) == ("a b&c", PUBLIC)
    return fields


def redeem(http, client_id, **fields):
    kind = {"grant_type": "refresh_token" if "refresh_token" in fields else "authorization_code"}
    usual = {"client_id": client_id, "code_verifier": VERIFIER, "redirect_uri": CALLBACK}
    return http.post("/oauth/token", data=kind | usual | fields).json()


def works(http, tokens):
    return http.get("/mcp", headers={"Authorization": f"Bearer {tokens['access_token']}"}).status_code != 401


def age(machine, change, table="oauth"):
    with closing(sqlite3.connect(machine.state / "cordon.db")) as database, database:
        database.execute(f"UPDATE {table} SET {change}")


@pytest.mark.parametrize("document", [None, "https://client.example.com:8443/client.json"])
def test_the_sdk_signs_in_streams_refreshes_and_is_revoked(machine, http, page, document):
    urls, sessions, finished = queue.Queue(), queue.Queue(), threading.Event()

    async def open_url(url):
        urls.put(url)

    def web(**options):
        return httpx2.AsyncClient(verify=http.tls, trust_env=False, timeout=60, **options)

    @asynccontextmanager
    async def sdk():
        redirect = "http://127.0.0.1:5000/{issuer_hash}/callback"
        auth = BrowserAuth(
            "Tester", redirect_uri=redirect, client_metadata_url=document, http_client_factory=web, open_url=open_url
        )
        async with (
            web(auth=auth) as inner,
            Client(streamable_http_client(f"{PUBLIC}/mcp", http_client=inner)) as client,
        ):
            yield client

    def hold():
        with connected(sdk) as session:
            sessions.put(session)
            finished.wait(120)

    threading.Thread(target=hold, daemon=True).start()
    page.goto(urls.get(timeout=30))
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    assert http.site.requests == []
    sign_in(machine, page.context.new_page())
    expect(page.get_by_text("127.0.0.1:5000", exact=True)).to_be_visible()
    expect(page.get_by_label("observe")).to_be_checked()
    look(page, "grant")
    page.get_by_label("exec").check()
    page.get_by_label("In these folders").fill("/etc")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#notice")).to_contain_text("not a folder within")
    page.get_by_label("In these folders").fill("project")
    page.get_by_role("button", name="Approve").click()
    client = sessions.get(timeout=30)

    call = client.begin("exec", script="until test -e go; do sleep 0.05; done; pwd")
    eventually(lambda: client.progress)
    (machine.project / "go").touch()
    run = call.result().structured_content
    assert run["stdout"] == f"{machine.project}\n"
    machine.write("Work/project/data", "content")
    assert http.get(client.call("file_transfer", path="data", direction="download")["url"]).text == "content"

    age(machine, "expires = 0 WHERE kind = 'access'")
    assert client.call("job_status", job_id=run["job_id"])["exit_code"] == 0 and urls.empty()
    [token] = [
        token for token in json.loads(machine.cordon("token", "list", "--json"))["tokens"] if "oauth" in token["name"]
    ]
    assert token["name"].startswith("oauth-published-" if document else "oauth-tester-")
    assert ("exec", token["name"]) in [(record["tool"], record["client"]) for record in machine.audit()]
    job = client.call("exec", argv=["sleep", "100"], wait=0)["job_id"]
    machine.cordon("token", "revoke", token["name"])
    assert json.loads(machine.cordon("job", "wait", job, "--json"))["state"] != "exited"
    finished.set()


def test_reuse_revokes_the_grant_and_a_retry_does_not(machine, http, page):
    def approved():
        page.goto(authorization(client))
        return answer(page, "Approve")["code"]

    sign_in(machine, page)
    client = register(http)
    code = approved()
    for wrong in [
        {"code_verifier": "w" * 50},
        {"redirect_uri": f"{CALLBACK}/"},
        {"resource": "https://example.com/mcp"},
    ]:
        assert "error" in redeem(http, client, code=code, **wrong)
    assert "error" in redeem(http, register(http, "Other"), code=code)
    first = redeem(http, client, code=code)
    assert works(http, first) and not works(http, {"access_token": first["refresh_token"]})
    assert (
        http.get("/console/api/jobs", headers={"Authorization": f"Bearer {first['access_token']}"}).status_code == 401
    )
    assert redeem(http, client, code=code)["error"] == "invalid_grant" and not works(http, first)

    first = redeem(http, client, code=approved())
    second = redeem(http, client, refresh_token=first["refresh_token"])
    assert second["refresh_token"] != first["refresh_token"] and works(http, second)
    assert redeem(http, client, refresh_token=first["refresh_token"]) == second and works(http, second)
    age(machine, "used = used - 31000")
    assert redeem(http, client, refresh_token=first["refresh_token"])["error"] == "invalid_grant"
    assert not works(http, second) and "error" in redeem(http, client, refresh_token=second["refresh_token"])
    assert machine.cordon("token", "list").count("revoked by a replay") == 2

    late = approved()
    age(machine, "expires = expires - 121000")
    assert "error" in redeem(http, client, code=late) and works(http, {"access_token": machine.token})


def test_a_replay_leaves_the_jobs_to_the_operator(machine, http, page):
    def approved(takes_over=None):
        page.goto(authorization(client))
        page.get_by_label("exec").check()
        if takes_over:
            page.get_by_label("takes over the jobs").select_option(takes_over)
            look(page, "takes-over")
        return answer(page, "Approve")["code"]

    def connect(tokens):
        return machine.servers[0].connect(tokens["access_token"], tls=http.tls)

    def replay(tokens):
        assert works(http, redeem(http, client, refresh_token=tokens["refresh_token"]))
        age(machine, "used = used - 31000")
        assert redeem(http, client, refresh_token=tokens["refresh_token"])["error"] == "invalid_grant"
        assert not works(http, tokens)

    def start(tokens):
        """Returns a job, its grant's name and a transfer URL."""
        with connect(tokens) as session:
            job = session.call("exec", argv=["sleep", "1000"], wait=0)["job_id"]
            url = session.call("file_transfer", path="project/data", direction="download")["url"]
        return job, next(record["client"] for record in machine.audit() if record.get("job_id") == job), url

    def end(name, job):
        machine.cordon("token", "revoke", name)
        assert json.loads(machine.cordon("job", "wait", job, "--json"))["state"] == "cancelled"

    machine.write("Work/project/data", "content")
    sign_in(machine, page)
    signed_in = {"Authorization": "Bearer " + page.evaluate("localStorage['cordon-sign-in']")}
    client = register(http)
    first = redeem(http, client, code=approved())
    job, name, url = start(first)
    replay(first)
    # After a month, one without a job is forgotten.
    for _ in range(2):
        age(machine, "expires = expires - 31 * 86400000", "tokens")
        replay(redeem(http, client, code=approved()))
        listed = machine.cordon("token", "list")
        assert name in listed and listed.count("revoked by a replay") == 2

    unrelated = redeem(http, client, code=approved())
    with connect(unrelated) as session:
        session.refused("not_found", "job_status", job_id=job)
    left, unrelated_name, live_url = start(unrelated)
    assert http.get(live_url).text == "content"
    stealing = {"approve": {"access": "exec", "roots": ["project"], "takes_over": unrelated_name}}
    grant = authorization(client).replace("/oauth/authorize", "/console/api/grant")
    assert "has no jobs to pass on" in http.post(grant, json=stealing, headers=signed_in).text

    codes = [approved(takes_over=name), approved(takes_over=name)]
    heir, rival = [redeem(http, client, code=code) for code in codes]
    assert rival["error"] == "invalid_grant" and not works(http, first) and http.get(url).is_client_error
    assert name not in machine.cordon("token", "list")

    # Another grant's revocation makes the server look for jobs that have no token.
    replay(unrelated)
    end(unrelated_name, left)
    with connect(heir) as session:
        assert session.call("job_status", job_id=job)["state"] == "running"
    end(start(heir)[1], job)


def test_a_stranger_gets_nothing_stored_fetched_or_redirected(machine, http, page):
    def stored():
        with closing(sqlite3.connect(machine.state / "cordon.db")) as database:
            return list(database.iterdump())

    before = stored()
    client = [register(http, HOSTILE) for _ in range(50)][-1]
    assert http.get(authorization(client)).status_code == 200
    for wrong in [
        {"redirect_uri": f"{CALLBACK}x"},
        {"code_challenge_method": "plain"},
        {"resource": "https://example.com"},
    ]:
        assert http.get(authorization(client, **wrong)).status_code == 400
    for uri in ["javascript:alert(1)", "http://client.example.com/", f"{CALLBACK}#x"]:
        assert http.post("/oauth/register", json={"redirect_uris": [uri]}).status_code == 400
    assert (
        http.post(authorization(client).replace("/oauth/authorize", "/console/api/grant"), json="deny").status_code
        == 401
    )
    assert stored() == before

    sign_in(machine, page)
    with socket.create_server(("127.0.0.1", 0)) as private:
        private.setblocking(False)
        for host in ["127.0.0.1", "localhost"]:
            page.goto(authorization(f"https://{host}:{private.getsockname()[1]}/client.json"))
            expect(page.locator("#notice")).to_contain_text("not a public address")
        pytest.raises(BlockingIOError, private.accept)
    page.goto(authorization("https://client.example.com:8443/other.json"))
    expect(page.locator("#notice")).to_contain_text("names another client_id")
    page.goto(authorization(client))
    expect(page.locator("main")).to_contain_text(SPELLED)
    assert answer(page, "Deny") == {"error": "access_denied"}


def test_a_resource_may_be_repeated_and_no_level_above_the_servers_is_offered(machine, http, page):
    client = register(http)
    assert http.get(f"{authorization(client)}&resource={PUBLIC}").status_code == 200
    assert http.get(f"{authorization(client)}&resource=https://example.com").status_code == 400

    config = machine.config / "config.toml"
    config.write_text(config.read_text().replace("[http]", "[http]\noauth_documents = false"))
    machine.close()
    machine.serve("--access", "observe")
    assert not http.get("/.well-known/oauth-authorization-server").json()["client_id_metadata_document_supported"]
    sign_in(machine, page)
    page.goto(authorization(client))
    expect(page.get_by_role("radio")).to_have_count(1)
    code = answer(page, "Approve")["code"]
    assert works(http, redeem(http, client, code=code, resource=[PUBLIC, f"{PUBLIC}/mcp"]))
