"""The console, in Chromium."""

import hashlib
import json
import os
import re
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import httpx2
import pytest
from playwright.sync_api import expect

from forge import Quiet, Running
from harness import BINARY, daemon, eventually
from mock_model import ANSWER
from test_agents import equip

HOSTILE = "<img src=x onerror=alert(1)><b id=planted>\x07\u202egnp.exe\u200f"
SPELLED = r"<img src=x onerror=alert(1)><b id=planted>\u{7}\u{202e}gnp.exe\u{200f}"


@pytest.fixture
def server(machine, page):
    """With `page` signed in to it."""
    machine.write(".config/cordon/profiles/command.toml", "extends = 'command'\nnetwork.ask = true")
    server = machine.serve()
    page.goto(machine.cordon("console"))
    expect(page.get_by_text("No job has run yet")).to_be_visible()
    server.console = page.url
    return server


def press(within, name, confirm=None):
    """`within` is a page, or a part of one."""
    button = within.get_by_role("button", name=name, exact=True).first
    page = button.page
    # What is under the pointer waits for it to leave, and may then move the rest.
    page.mouse.move(0, 0)
    page.wait_for_function("() => !document.querySelector('main').style.translate")
    button.click()
    if confirm:
        page.get_by_role("dialog").get_by_role("button", name=confirm).click()


def says(page, text):
    expect(page.locator("#notice")).to_contain_text(text)


def look(page, name):
    """Checks that it fits a phone. With CORDON_TEST_SCREENSHOTS, pictures go to that folder."""
    for width, height, scheme in [(375, 740, "dark"), (1100, 720, "light")]:
        page.set_viewport_size({"width": width, "height": height})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ["CORDON_TEST_SCREENSHOTS"]:
            page.screenshot(path=f"{folder}/{name}-{width}.png")


def outside(machine, script):
    return subprocess.check_output(script, shell=True, cwd=machine.project, env=machine.env, text=True).strip()


def actions(machine):
    return [record["tool"] for record in machine.audit() if record["client"] == "console" and record["outcome"] == "ok"]


def test_a_link_works_once_and_signing_out_ends_every_sign_in(machine, server, page, chromium):
    link = machine.cordon("console")
    for is_first in True, False:
        with chromium.new_context(ignore_https_errors=True) as other:
            tab = other.new_page()
            tab.goto(link)
            expect(tab.get_by_role("heading", level=1)).to_have_text("Jobs" if is_first else "Sign in")
            assert "#" not in tab.url and other.cookies() == []
    machine.cordon("console", "--sign-out")
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    page.goto(machine.cordon("console"))
    expect(page.get_by_role("heading", level=1)).to_have_text("Jobs")


def test_without_a_server_the_command_serves_a_stdio_servers_jobs(machine, page):
    with (
        machine.stdio() as client,
        daemon(BINARY, "console", "--json", env=machine.env, stdout=subprocess.PIPE) as command,
    ):
        client.call("exec", script="echo new > new", cwd="project", review=True)
        page.goto(json.loads(command.stdout.readline())["url"])
        page.get_by_role("link", name="echo new").first.click()
        press(page, "Apply all")
        says(page, "Applied")
        secret = page.evaluate("localStorage['cordon-sign-in']")
    assert (machine.project / "new").exists()
    expect(page.get_by_role("alert")).to_contain_text("connection to cordon is lost")
    server = machine.serve()
    with httpx2.Client(verify=server.tls(), trust_env=False, headers={"Authorization": f"Bearer {secret}"}) as http:
        assert http.get(server.url.replace("/mcp", "/console/api/jobs")).status_code == 401


def test_a_job_is_followed_and_ended_by_keyboard_and_found_again(machine, server, page):
    with server.connect() as client:
        client.call("exec", script="echo failing >&2; exit 3")
        client.call("exec", script="echo one; until test -e go; do sleep 0.05; done; echo t''wo; sleep 100", wait=0)
        expect(page.get_by_role("heading", name="Running")).to_be_visible()
        page.get_by_role("link", name="echo one").first.press("Enter")
        expect(page.locator(".output")).to_have_text("one")
        page.get_by_role("button", name="End job").focus()
        (machine.root / "go").touch()
        expect(page.locator(".output")).to_contain_text("two")
        look(page, "job")
        for key in ["Enter", "Escape", "Enter", "Tab", "Enter"]:
            page.keyboard.press(key)
        expect(page.locator(".badge", has_text="killed")).to_be_visible()
        expect(page.get_by_text("MiB at most")).to_be_visible()
    page.goto(server.console)
    page.get_by_label("State").select_option("exited")
    page.get_by_role("searchbox").fill("ECHO")
    press(page, "Search")
    expect(page).to_have_url(re.compile(r"\?q=ECHO&state=exited$"))
    expect(page.get_by_role("listitem")).to_have_text([re.compile("failing.*exited 3")])
    assert actions(machine) == ["sign-in", "job kill"]


def test_requests_are_answered_and_a_denial_is_allowed_later(machine, server, page):
    class Hello(Quiet):
        def do_GET(self):
            self.reply(200, b"hello")

    profile = machine.config / "profiles/command.toml"
    site = Running("api.example.com", Hello)
    with server.connect() as client:
        for name, choice, is_kept in [
            ("api", "Allow once", False),
            ("db", "Always everywhere", True),
            ("other", "Deny", False),
        ]:
            target = site.address.replace("api", name)
            job = client.call("exec", argv=["curl", "-sf", f"http://{target}/"], wait=0)["job_id"]
            expect(page).to_have_title(re.compile(r"^\(1\) "))
            expect(page.get_by_role("button", name=choice)).to_be_visible()
            look(page, "waiting")
            press(page, choice)
            assert (client.call("job_wait", job_id=job)["stdout"] == "hello") == (choice != "Deny")
            assert (target in profile.read_text()) == is_kept
            expect(page).to_have_title(re.compile(r"^[^(]"))
            page.goto(f"{server.console}/requests")
            expect(page.get_by_text("No job is waiting")).to_be_visible()
        page.goto(f"{server.console}/jobs/{job}")
        press(page, "Allow everywhere", confirm="Allow")
        says(page, "now allowed in the profile command")
        assert client.call("exec", argv=["curl", "-sf", f"http://{target}/"])["stdout"] == "hello"

        fetch = ["curl", "-sf", f"http://{site.address.replace('api', 'proxy')}/"]
        job = client.call("exec", argv=fetch, cwd="project", wait=0)["job_id"]
        page.goto(f"{server.console}/requests")
        press(page, "Always in this project")
        assert client.call("job_wait", job_id=job)["stdout"] == "hello"
        assert "proxy.example.com" in (machine.config / "config.toml").read_text()
        assert "proxy.example.com" not in profile.read_text()
    site.stop()


def test_review_from_the_first_look_to_the_undo(machine, server, page):
    def review(script):
        job = client.call("exec", script=script, cwd="project", review=True)["job_id"]
        page.goto(f"{server.console}/jobs/{job}/review")
        expect(page.locator(".added").first).to_be_visible()
        return job

    machine.write("Work/project/price.py", "def total(items):\n    return sum(item.price for item in items)\n")
    outside(machine, "git init -qb main && seq 20 > lines && git add . && git commit -qm first")
    with server.connect() as client:
        job = review(
            "sed -i 's/item.price/& * item.count/' price.py; mkdir -p tools; echo 'export DEBUG=1' > tools/.envrc"
        )
        expect(page.locator(".card").first).to_contain_text("tools/.envrcruns on the host")
        expect(page.get_by_role("button", name="Apply all")).to_be_enabled()
        look(page, "review")
        page.get_by_label("price.py").check()
        press(page, "Apply 1 chosen")
        says(page, "Applied")
        assert outside(machine, "git status --short") == "M price.py"
        press(page, "Undo the apply", confirm="Undo")
        says(page, "Undone")
        assert outside(machine, "git status --short") == ""

        # The page can't learn of this change, so it is the server that refuses.
        expect(page.get_by_text("2 changed")).to_be_visible()
        page.mouse.move(0, 0)
        expect(page.get_by_role("button", name="Apply all")).to_be_enabled()
        page.route("**/api/jobs/**", lambda route: route.abort())
        client.call("exec", script="echo unseen > unseen", resume=job)
        press(page, "Apply all")
        says(page, "has changed since it was shown")
        page.unroute("**/api/jobs/**")
        expect(page.get_by_text("since you began to read it")).to_be_visible()
        assert outside(machine, "git status --short") == "" and page.get_by_text("+unseen").count() == 0
        press(page, "Read it again")
        expect(page.get_by_text("+unseen")).to_be_visible()
        press(page, "Put on a branch")
        page.get_by_label("Name of the branch").fill("work")
        page.keyboard.press("Enter")
        says(page, "on the branch work")
        assert outside(machine, "git show work:unseen") == "unseen"

        review("sed -i 20s/20/view/ lines")
        outside(machine, "sed -i 1s/1/host/ lines")
        press(page, "Apply all")
        says(page, "the host has changed: lines")
        press(page, "Merge all")
        says(page, "Merged lines")
        assert outside(machine, "grep '[a-z]' lines") == "host\nview"

        job = review("echo x > x")
        press(page, "Discard all", confirm="Cancel")
        assert client.call("job_status", job_id=job)["review"] == "pending"
        press(page, "Discard all", confirm="Discard")
        expect(page.get_by_text("The view is gone")).to_be_visible()


def test_a_job_is_undone_in_part_and_a_checkpoint_is_restored_from_the_time_line(machine, server, page):
    outside(machine, "git init -qb main && seq 20 > lines && echo old > other && git add . && git commit -qm first")
    with server.connect() as client:
        job = client.call("exec", script="echo run >> lines; rm other", cwd="project")["job_id"]
    page.goto(f"{server.console}/jobs/{job}")
    page.get_by_role("link", name="Changes and undo").click()
    expect(page.locator(".added")).to_contain_text("run")
    look(page, "changes")
    page.get_by_label("other").check()
    press(page, "Undo 1 chosen", confirm="Undo")
    says(page, "Taken back")
    assert outside(machine, "git status --short") == "M lines"

    page.get_by_role("link", name="Checkpoints").click()
    expect(page.get_by_role("link", name=f"undo of {job}")).to_be_visible()
    look(page, "checkpoints")
    page.get_by_role("link", name="echo run >> lines; rm other").click()
    expect(page.get_by_text("1 changed")).to_be_visible()
    press(page, "Restore all", confirm="Restore")
    says(page, "Taken back")
    assert outside(machine, "git status --short") == ""
    assert actions(machine) == ["sign-in", "job undo", "checkpoint restore"]


def test_a_token_is_revoked_and_the_audit_log_has_it(machine, server, page):
    token = machine.cordon("token", "add", "laptop", "--tool", "file_read", "--root", machine.project)
    page.get_by_role("link", name="Access").click()
    row = page.get_by_role("listitem").filter(has_text="laptop")
    expect(row).to_contain_text("only file_read")
    look(page, "access")
    press(row, "Revoke", confirm="Revoke")
    expect(row).to_have_count(0)
    with httpx2.Client(verify=server.tls(), trust_env=False, headers={"Authorization": f"Bearer {token}"}) as http:
        assert http.post(server.url).status_code == 401
    page.goto(f"{server.console}/audit?q=LAPTOP")
    expect(page.get_by_role("listitem")).to_contain_text(["token revoke by console", "token add by cli"])
    look(page, "audit")


def test_hostile_text_stays_text(machine, model, page):
    def shows_it(count):
        expect(page.locator("main")).to_contain_text(SPELLED)
        text = page.locator("main").inner_text()
        assert text.count(r"\u{202e}gnp.exe") >= count and not re.search("[\x07\u202e\u200f]", text), text
        assert page.locator("img, #planted").count() == 0

    equip(machine, model.url)
    machine.write("Work/project/text", HOSTILE)
    model.command = 'cp text "$(cat text)"'
    with machine.serve().connect() as client:
        agent = client.call("claude_execute", prompt=HOSTILE, cwd="project", review=True, wait=100)["job_id"]
        plain = client.call("exec", script=f"echo '{HOSTILE}' | tee /dev/stderr")["job_id"]
    with closing(sqlite3.connect(machine.state / "cordon.db")) as database, database:
        database.execute("UPDATE jobs SET client = ?", [HOSTILE])
    page.goto(machine.cordon("console"))
    shows_it(4)
    look(page, "jobs")
    console = page.url
    for path, count in [(f"jobs/{plain}", 4), (f"jobs/{agent}/review", 2), (f"jobs/{agent}", 2)]:
        page.goto(f"{console}/{path}")
        shows_it(count)
    expect(page.get_by_role("listitem")).to_contain_text(["command", ANSWER])
    look(page, "agent")
    page.goto(f"{console}/audit")
    expect(page.locator("main")).to_contain_text(r"\u{202e}gnp.exe")
    assert page.locator("img, #planted").count() == 0


def test_a_page_that_a_run_publishes_can_neither_read_nor_act(machine, page):
    machine.write(".config/cordon/profiles/command.toml", "extends = 'command'\nnetwork.publish = [5173]")
    (machine.config / "config.toml").write_text(f"roots = ['{machine.root}']\nhttp.listen = '127.0.0.1:0'")
    server = machine.serve()
    page.goto(machine.cordon("console"))
    expect(page.get_by_text("No job has run yet")).to_be_visible()
    console, secret = page.url, page.evaluate("localStorage['cordon-sign-in']")
    attempt = """async ([url, secret, mode]) => {
        const headers = {authorization: `Bearer ${secret}`, "content-type": "application/json"};
        const body = JSON.stringify({action: "token revoke", name: "default", owner: "OWNER"});
        return fetch(url, {method: "POST", headers, body, mode, credentials: "include"}).then(reply => reply.status, () => 0);
    }""".replace("OWNER", f"token:{hashlib.sha256(machine.token.encode()).hexdigest()[:16]}")
    with server.connect() as client:
        job = client.call("exec", argv=["/usr/bin/python3", "-m", "http.server", "5173"], wait=0)["job_id"]
        eventually(lambda: client.call("job_status", job_id=job).get("published"))
        theirs = page.context.new_page()
        theirs.goto("http://127.0.0.1:5173/")
        assert theirs.evaluate("localStorage.length + document.cookie.length") == 0
        # Not even with the secret.
        for mode in "cors", "no-cors":
            assert theirs.evaluate(attempt, [f"{console}/api/actions", secret, mode]) == 0
        theirs.set_content(f"<iframe src='{console}'></iframe>")
        assert theirs.frames[1].get_by_text("Requests").count() == 0
    assert "default" in machine.cordon("token", "list")
    assert page.evaluate(attempt, [f"{console}/api/actions", secret, "cors"]) == 200


def test_a_lost_connection_is_shown_and_recovers(machine, server, page):
    server.process.send_signal(signal.SIGTERM)
    server.process.wait()
    expect(page.get_by_role("alert")).to_be_visible()
    with machine.serve(re.search(r"//(.*)/", server.url)[1]).connect() as client:
        client.call("exec", script="echo back again")
    expect(page.get_by_role("link", name="back again")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_large_pages_show_only_their_first_screen(machine, server, page):
    """With `-s` and a release build, it prints the times that docs/performance.md gives."""

    def first_screen(path, text):
        began = time.monotonic()
        page.goto(server.console + path)
        page.wait_for_function("text => document.body.textContent.includes(text)", arg=text)
        print(f"{path or '/'}: {time.monotonic() - began:.2f} s")
        assert len(page.content()) < 200_000

    with server.connect() as client:
        many = client.call(
            "exec", script="seq 10000 | split -l 1 -a 4; seq 9999 > a", cwd="project", review=True, wait=100
        )
        loud = client.call("exec", script="yes 'a line of output' | head -c 256M; echo the-$((1 + 1))nd", wait=100)
        client.call("exec", script="echo filler")
    with closing(sqlite3.connect(machine.state / "cordon.db")) as database, database:
        database.execute("""WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100000)
            INSERT OR IGNORE INTO jobs SELECT NULL, i, owner, client, tool, 'filler ' || i, cwd, view, server, started, ended, 0, run
            FROM n, jobs WHERE command = 'echo filler'""")
    first_screen("", "filler 100000")
    page.get_by_role("link", name="Older").click()
    expect(page.get_by_role("link", name="filler 99950")).to_be_visible()
    first_screen("?q=a+line+of", "head -c 256M")
    first_screen("?state=killed", "No job matches")
    first_screen(f"/jobs/{loud['job_id']}", "the-2nd")
    page.get_by_role("link", name="Start").click()
    expect(page.get_by_role("link", name="Later")).to_be_visible()
    first_screen(f"/jobs/{many['job_id']}/review", "Files 1 to 25 of 10001")
    page.get_by_role("link", name="more lines").click()
    expect(page.get_by_text("+2900", exact=True)).to_be_attached()
