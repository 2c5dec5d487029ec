"""The console does what the operator chose, and does it once, however the page changes meanwhile."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from playwright.sync_api import expect

from harness import eventually
from test_console import actions, look, press, says, server  # noqa: F401

FIVE = "for name in a b c d .envrc; do echo $name > $name; done"


@pytest.fixture
def client(server):  # noqa: F811
    with server.connect() as client:
        client.console = server.console
        yield client


@pytest.fixture
def api(server, page):  # noqa: F811
    """The requests that the page makes, without the page."""
    headers = {"Authorization": "Bearer " + page.evaluate("localStorage['cordon-sign-in']")}
    with httpx2.Client(base_url=f"{server.console}/api", verify=server.tls(), trust_env=False, headers=headers) as http:
        yield http


@pytest.fixture
def sent(page):
    """The actions that the page has sent."""
    sent = []
    page.on("request", lambda request: request.url.endswith("/actions") and sent.append(request.post_data_json))
    return sent


def named(page, name):
    return page.get_by_role("button", name=name, exact=True)


def point_at(page, control):
    expect(control).to_be_enabled()
    control.hover()
    return control.bounding_box()


def click(page, count=1):
    """Where the pointer is. The second click of a double click has the count 2."""
    page.mouse.down(click_count=count)
    page.mouse.up(click_count=count)


def settle(page):
    """Returns when the page has drawn the present state, and no button is deaf for being new."""
    for _ in range(2):
        page.wait_for_event("requestfinished", lambda request: re.search("/api/(jobs|tokens)", request.url))
    expect(page.locator("[aria-disabled]")).to_have_count(0)


def review(client, page, script):
    job = client.call("exec", script=script, cwd="project", review=True)["job_id"]
    page.goto(f"{client.console}/jobs/{job}/review")
    return job


def files(machine):
    return sorted(path.name for path in machine.project.rglob("*") if path.is_file())


def ask(client, name):
    """Returns a job that waits for a host."""
    job = client.call("exec", script=f"curl -s http://{name}.example.com:9/; sleep 100", wait=0)["job_id"]
    eventually(lambda: client.call("job_status", job_id=job).get("requests"))
    return job


def allowed(machine):
    return re.findall(r"(\w+)\.example\.com", (machine.config / "profiles/command.toml").read_text())


def test_clicking_again_applies_no_more_than_was_ticked(machine, client, page, sent):
    review(client, page, FIVE)
    expect(named(page, "Apply all")).to_be_enabled()
    places = [button.bounding_box() for button in page.get_by_role("button").all()]
    for name in "ab":
        page.get_by_label(name, exact=True).check()
    point_at(page, named(page, "Apply 2 chosen"))
    assert [button.bounding_box() for button in page.get_by_role("button").all()] == places
    look(page, "chosen")
    settle(page)
    place = point_at(page, named(page, "Apply 2 chosen"))
    click(page)
    click(page, 2)
    expect(page.get_by_text("3 changed")).to_be_visible()
    settle(page)
    assert page.locator("button:hover").bounding_box() == place
    click(page)
    settle(page)
    assert files(machine) == ["a", "b"] and len(sent) == 1
    look(page, "partly-applied")
    press(page, "Apply all")
    eventually(lambda: len(files(machine)) == 5)


def test_a_discard_spares_what_is_ticked_or_applied(machine, client, page):
    job = review(client, page, FIVE)
    page.get_by_label("a", exact=True).check()
    for name in ["Discard all", "Apply all", "Merge all", "Put on a branch"]:
        expect(named(page, name)).to_be_disabled()
    press(page, "Apply 1 chosen")
    expect(page.locator("section li")).to_have_text(["aaddedin the workspace"])
    expect(named(page, "Undo the apply")).to_be_enabled()
    client.call("exec", script="rm a", resume=job)
    press(page, "Read it again")
    press(page, "Discard all", confirm="Discard")
    expect(page.get_by_text("1 kept in the workspace")).to_be_visible()
    expect(page.locator(".card")).to_have_text(["aaddedkept"])
    settle(page)
    expect(named(page, "Undo the apply")).to_be_disabled()
    look(page, "discarded")
    assert files(machine) == ["a"] and "discarded" not in page.locator("main").inner_text()


def test_a_changed_file_of_another_page_is_not_applied_unseen(machine, client, page, sent):
    job = review(client, page, "for n in $(seq 10 39); do echo first > f$n; done")
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_text("Files 26 to 30")).to_be_visible()
    client.call("exec", script="echo changed | tee f10 > f39", resume=job)
    press(page, "Read it again")
    expect(page.locator(".card").first).to_contain_text("+changed")
    press(page, "Apply all")
    expect(page.get_by_role("dialog")).to_contain_text("5 of the 30 files have not been shown")
    press(page, "Cancel")
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".card").last).to_contain_text("+changed")
    assert sent == []
    press(page, "Apply all")
    says(page, "Applied")
    assert len(files(machine)) == 30

    review(client, page, "seq 500 > long")
    press(page, "Apply all", confirm="Apply unseen")
    says(page, "Applied")
    assert "long" in files(machine)


@pytest.mark.parametrize("path", ["", "/requests"])
def test_clicking_again_allows_no_second_host(machine, client, page, sent, path):
    ask(client, "api")
    ask(client, "db")
    page.goto(client.console + path)
    place = point_at(page, named(page, "Always everywhere").first)
    click(page)
    click(page, 2)
    expect(page).to_have_title(re.compile(r"^\(1\) "))
    expect(page.locator("button:hover")).to_be_disabled()
    expect(named(page, "Always everywhere").last).to_be_enabled()
    click(page)
    assert page.locator("button:hover").bounding_box() == place
    page.mouse.move(0, 0)
    expect(named(page, "Always everywhere")).to_have_count(1)
    assert allowed(machine) == ["api"] and len(sent) == 1
    press(page, "Always everywhere")
    says(page, "db.example.com:9 is now allowed in the profile")


def test_no_request_takes_the_place_of_the_one_under_the_pointer(machine, client, page, sent):
    script = "until test -e go; do sleep 0.05; done; curl -s http://other.example.com:9/"
    client.call("exec", script=script, wait=0)
    job = ask(client, "api")
    place = point_at(page, named(page, "Always everywhere"))
    # The older job's request comes first in the list.
    (machine.root / "go").touch()
    expect(named(page, "Always everywhere")).to_have_count(2)
    expect(page.locator("li:has(button:hover)")).to_contain_text("api.example.com")
    assert page.locator("button:hover").bounding_box() == place
    other = page.locator("li:has(button)", has_text="other.example.com")
    client.call("job_kill", job_id=job)
    settle(page)
    assert page.locator("button:hover").bounding_box() == place
    click(page)
    settle(page)
    assert sent == []
    press(other, "Always everywhere")
    says(page, "other.example.com:9 is now allowed in the profile")
    assert allowed(machine) == ["other"]


def test_a_new_row_does_not_move_the_button_under_the_pointer(machine, client, page):
    machine.cordon("token", "add", "laptop")
    page.goto(f"{client.console}/access")
    place = point_at(page, named(page, "Revoke").last)
    machine.cordon("token", "add", "earlier-by-name")
    expect(page.get_by_text("earlier-by-name")).to_be_attached()
    assert page.locator("button:hover").bounding_box() == place
    click(page)
    expect(page.get_by_role("dialog")).to_contain_text("Revoke laptop?")


def test_a_button_that_has_just_come_takes_no_click(machine, client, page, sent):
    ask(client, "api")
    page.clock.install(time=0)
    page.clock.pause_at(1000)
    page.goto(f"{client.console}/requests")
    named(page, "Always everywhere").click(force=True)
    page.clock.run_for(1000)
    named(page, "Deny").click(force=True)
    says(page, "is refused api.example.com")
    assert [action["action"] for action in sent] == ["request deny"] and allowed(machine) == []


def test_the_server_does_only_what_was_shown_and_only_once(machine, client, api):
    def status(action, **fields):
        return api.post("/actions", json={"action": action} | fields).status_code

    def shown():
        return {"job_id": job, "shown": api.get(f"/jobs/{job}/review").json()["fingerprint"]}

    (machine.project / "tools").mkdir(mode=0o755)
    job = client.call("exec", script="chmod 700 tools; touch tools/.envrc a", cwd="project", review=True)["job_id"]
    first = shown()
    refusal = api.post("/actions", json={"action": "job apply", "paths": ["tools/"]} | first)
    assert "without tools/.envrc" in refusal.text and files(machine) == []
    assert status("job apply", paths=["tools/", "tools/.envrc"], **first) == 200
    second = shown()
    assert status("job apply", paths=["a"], **second) == 200
    assert status("job undo", **second) == 409 and files(machine) == [".envrc", "a"]
    assert status("job undo", **shown()) == 200
    assert status("job apply", **first) == status("job discard", **first) == 409 and files(machine) == []
    assert status("job apply", paths=["a"], **shown()) == status("job discard", **shown()) == 200
    assert status("job undo", **shown()) == 404 and files(machine) == ["a"]
    machine.cordon("job", "undo", job)
    assert files(machine) == []

    owners = []
    for _ in range(2):
        machine.run("token", "revoke", "laptop")
        machine.cordon("token", "add", "laptop")
        owners += [token["owner"] for token in api.get("/tokens").json() if token["name"] == "laptop"]
    assert [status("token revoke", name="laptop", owner=owner) for owner in owners] == [404, 200]

    ask(client, "api")
    [request] = api.get("/requests").json()
    fields = {"request_id": request["request_id"], "target": request["target"]}
    with ThreadPoolExecutor() as pool:
        answers = [
            pool.submit(status, "request deny", **fields),
            pool.submit(status, "request allow", always="profile", **fields),
        ]
    assert sorted(answer.result() for answer in answers) == [200, 404]
    assert (allowed(machine) == ["api"]) == ("request allow" in actions(machine))
