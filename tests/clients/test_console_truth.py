"""What the console says is so, and what it shows can be read and found."""

import json
import re
import signal
import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from harness import BINARY, daemon, eventually
from test_agents import equip
from test_console import look, press, says, server  # noqa: F401
from test_console_clicks import client  # noqa: F401
from test_oauth import PUBLIC, http  # noqa: F401


def test_a_review_names_its_work_numbers_its_lines_and_says_where_it_went(machine, client, page):  # noqa: F811
    (machine.project / "a").write_text("".join(f"line {number} stays here\n" for number in range(1, 21)))
    machine.run("run", "sh", "-c", "git init -q; git add a; git commit -qm first")
    script = "sed -i '12s/stays/moves/' a; chmod +x a; seq 100 > b; echo last > c"
    job = client.call("exec", script=script, cwd="project", review=True)["job_id"]
    page.goto(f"{client.console}/jobs/{job}/review/")
    for text in [script, f"in {machine.project}", "new mode 100755"]:
        expect(page.get_by_text(text)).to_be_visible()
    expect(page.locator("mark")).to_have_text(["stays", "moves"])
    expect(page.locator(".added").first).to_have_attribute("data-number", "12")
    look(page, "numbers")
    page.get_by_text("Go to a file").click()
    expect(page.get_by_text("+last")).not_to_be_in_viewport()
    page.get_by_role("link", name="c", exact=True).click()
    expect(page.get_by_text("+last")).to_be_in_viewport()

    expect(page.get_by_text("conflict", exact=True)).to_have_count(0)
    (machine.project / "c").write_text("mine")
    expect(page.locator(".card:has(.badge:text-is('conflict')) code")).to_have_text(["c"])

    press(page, "Put on a branch")
    page.get_by_role("textbox").fill("fix")
    page.keyboard.press("Enter")
    expect(page.get_by_text("3 changed on fix. The workspace's files are as they were.")).to_be_visible()
    expect(page.get_by_text("put on fix", exact=True)).to_have_count(3)
    page.goto(f"{client.console}/audit?q=apply+a,+b,+c")
    expect(page.get_by_role("listitem")).to_have_text([re.compile("job apply.*a, b, c")])


def test_a_crash_and_a_failure_look_like_that_and_any_of_their_words_find_them(machine, client, page):  # noqa: F811
    client.call("exec", script="kill -SEGV $$")
    client.call("exec", script=f": {'padding ' * 60} École [a]* {'padding ' * 60}; exit 3")
    client.call("exec", script="sleep 100", wait=0)
    for words, found in [("SEGV", "crashed: SIGSEGV"), ("[A]* éCOLE", "exited 3"), ("3 exited", "exited 3")]:
        page.goto(f"{client.console}?q={words}#no-link")
        expect(page.get_by_role("listitem")).to_have_text([re.compile(found)])
        expect(page.locator("#notice")).to_be_hidden()
    page.goto(f"{client.console}/audit?q=école exec")
    expect(page.locator(".badge.bad")).to_have_text(["exited 3"])


def test_output_keeps_a_selection_and_can_be_read_from_its_start(machine, client, page):  # noqa: F811
    script = "echo first; until test -e go; do sleep 0.05; done; seq 1000; sleep 100"
    job = client.call("exec", script=script, wait=0)["job_id"]
    page.goto(f"{client.console}/jobs/{job}")
    expect(page.locator(".output")).to_have_text("first")
    page.locator(".output pre").evaluate("pre => getSelection().setBaseAndExtent(pre.firstChild, 0, pre.firstChild, 5)")
    (machine.root / "go").touch()
    expect(page.locator(".output")).to_contain_text("1000")
    assert page.evaluate("String(getSelection())") == "first"
    hidden_above = "box => box.getBoundingClientRect().top - box.firstChild.getBoundingClientRect().top"
    assert page.locator(".output").evaluate(hidden_above) > 1000
    page.goto(f"{client.console}/jobs/{job}?stdout=0")
    assert page.locator(".output").evaluate(hidden_above) <= 0


def test_a_job_whose_server_is_suspended_is_not_said_to_have_ended(machine, server, page):  # noqa: F811
    other = machine.serve()
    with other.connect() as client:  # noqa: F811
        job = client.call("exec", script="sleep 100", wait=0)["job_id"]
        page.goto(f"{server.console}/jobs/{job}")
        other.process.send_signal(signal.SIGSTOP)
        try:
            press(page, "End job", confirm="End job")
            says(page, "is still running")
        finally:
            other.process.send_signal(signal.SIGCONT)
        expect(page.locator("main .badge").first).to_have_text("killed")


@pytest.mark.parametrize("by_button", [True, False])
def test_a_sign_out_reaches_every_tab(machine, server, page, by_button):  # noqa: F811
    secret = page.evaluate("localStorage['cordon-sign-in']")
    other = page.context.new_page()
    other.goto(f"{server.console}/access")
    expect(other.get_by_role("heading", level=1)).to_have_text("Access")
    press(other, "Sign this browser out") if by_button else machine.cordon("console", "--sign-out")
    for tab in page, other:
        expect(tab.get_by_role("heading", level=1)).to_have_text("Sign in")
    assert page.request.get(f"{server.console}/api/jobs", headers={"Authorization": f"Bearer {secret}"}).status == 401


def test_each_file_says_where_it_is_after_a_partial_apply(machine, client, page):  # noqa: F811
    machine.cordon("run", "sh", "-c", "git init -q; git commit -qm first --allow-empty")
    job = client.call("exec", script="echo 1 > one; echo 2 > two", cwd="project", review=True)["job_id"]
    client.call("job_apply", job_id=job, paths=["one"])
    page.goto(f"{client.console}/jobs/{job}/review")
    places = page.locator("main .row:has(code)")
    expect(places).to_have_text(["twoaddednot applied", "oneaddedin the workspace"])
    look(page, "partial")
    client.call("job_apply", job_id=job)
    page.evaluate("sessionStorage.clear()")
    expect(places).to_have_text(["oneaddedin the workspace", "twoaddedin the workspace"])
    (machine.project / "two").unlink()
    expect(places).to_have_text(["oneaddedin the workspace", "twoaddedapplied, and changed since"])
    (machine.project / "two").write_text("2\n")
    client.call("job_undo", job_id=job)
    page.evaluate("sessionStorage.clear()")
    expect(places).to_have_text(["oneaddednot applied", "twoaddednot applied"])

    client.call("job_apply", job_id=job, paths=["one"])
    client.call("job_apply", job_id=job, branch="rest")
    page.evaluate("sessionStorage.clear()")
    expect(places).to_have_text(["twoaddedput on rest", "oneaddedin the workspace"])
    client.call("job_discard", job_id=job)
    page.evaluate("sessionStorage.clear()")
    expect(page.get_by_text("was put on rest")).to_be_visible()
    for word, count in [("discarded", 1), ("pending", 0)]:
        page.goto(f"{client.console}?q={word}+two")
        expect(page.get_by_role("listitem") if count else page.get_by_text("No job matches")).to_have_count(1)


def test_output_stays_put_while_it_is_scrolled_up_and_focus_stays_too(machine, client, page):  # noqa: F811
    script = "seq 1000; until test -e go; do sleep 0.05; done; seq 1001 20000; echo oops >&2"
    script += "; until test -e on; do sleep 0.05; done; seq 20001 40000"
    job = client.call("exec", script=script, wait=0)["job_id"]
    page.goto(f"{client.console}/jobs/{job}")
    box = page.locator(".output").first
    expect(box).to_contain_text("1000")
    box.focus()
    box.evaluate("box => box.scrollBy(0, -3000)")
    view = "box => [box.textContent.slice(0, 9), box.getBoundingClientRect().top - box.firstChild.getBoundingClientRect().top]"
    before = box.evaluate(view)
    (machine.root / "go").touch()
    expect(page.get_by_text("oops", exact=True)).to_be_visible()
    expect(page.get_by_text("More has come")).to_be_visible()
    expect(box).to_be_focused()
    assert box.evaluate(view) == before
    box.press("End")
    expect(box).to_contain_text("20000")
    (machine.root / "on").touch()
    expect(box).to_contain_text("40000")
    expect(box).to_be_focused()


@pytest.mark.parametrize(("review", "name"), [(True, "review"), (False, "changes")])
def test_selected_lines_go_to_the_agent_which_goes_on_with_its_work(machine, model, page, review, name):
    equip(machine, model.url)
    model.command = "printf 'one\\ntwo <b>\\nthree\\nfour\\n' > poem"
    with machine.serve().connect() as client:  # noqa: F811
        job = client.call("claude_execute", prompt="first-prompt", cwd="project", review=review, wait=100)["job_id"]
        page.goto(machine.cordon("console"))
        expect(page.get_by_role("heading", level=1)).to_have_text("Jobs")
        page.goto(f"{page.url}/jobs/{job}/{name}")
        expect(page.locator(".added")).to_have_count(4)
        page.locator(".added").evaluate_all("all => getSelection().setBaseAndExtent(all[1].firstChild, 2, all[3], 0)")
        model.requests.clear()
        press(page, "Follow up with claude")
        page.keyboard.type("Rhyme!")
        prompt = "In the diff of poem, from line 2:\n> +two <b>\n> +three\n\nRhyme!"
        expect(page.get_by_label("Prompt")).to_have_value(prompt)
        look(page, "follow-up")
        model.command = "cp poem seen"
        page.get_by_role("dialog").get_by_role("button", name="Send").click()
        expect(page.get_by_text("exited 0")).to_be_visible(timeout=60_000)
        assert job not in page.url and ("console", "claude_execute") in [
            (it["client"], it["tool"]) for it in machine.audit()
        ]
        assert all(json.dumps(text)[1:-1] in json.dumps(model.requests) for text in [prompt, "first-prompt"])
        assert (machine.project / "seen").exists() != review
        # From the first job's page too, the conversation goes on where it is now.
        model.requests.clear()
        page.goto(re.sub("j-.*", f"{job}/{name}", page.url))
        press(page, "Follow up with claude")
        page.keyboard.type("third-prompt")
        page.get_by_role("dialog").get_by_role("button", name="Send").click()
        expect(page.get_by_text("exited 0")).to_be_visible(timeout=60_000)
        assert "Rhyme!" in json.dumps(model.requests)
        assert not review or "b/seen" in client.call("job_diff", job_id=job)["diff"]


def test_a_follow_up_steers_an_agent_that_is_still_at_work(machine, model, page):
    equip(machine, model.url)
    model.command = "echo 1 > begun; sleep 3"
    model.loops = True
    with machine.serve().connect() as client:  # noqa: F811
        job = client.call("claude_execute", prompt="Work", cwd="project", review=True, wait=0)["job_id"]
        page.goto(machine.cordon("console"))
        expect(page.get_by_role("heading", level=1)).to_have_text("Jobs")
        page.goto(f"{page.url}/jobs/{job}/review")
        press(page, "Follow up with claude")
        page.keyboard.type("second-prompt")
        page.get_by_role("dialog").get_by_role("button", name="Send").click()
        expect(page).to_have_url(re.compile(f"{job}$"))
        eventually(lambda: "second-prompt" in json.dumps(model.requests))


def test_links_and_sign_ins_expire_behind_a_reverse_proxy(machine, http, page):  # noqa: F811
    def pass_time(seconds):
        with closing(sqlite3.connect(machine.state / "cordon.db")) as db, db:
            db.execute("UPDATE sign_ins SET expires = expires - ?", [seconds * 1000])

    heading = page.get_by_role("heading", level=1)
    for age, title in [(601, "Sign in"), (500, "Jobs")]:
        link = machine.cordon("console")
        pass_time(age)
        page.goto(link)
        expect(heading).to_have_text(title)
        assert link.startswith(PUBLIC) and (title == "Jobs" or "cordon console" in page.inner_text("#notice"))

    job = json.loads(machine.cordon("run", "--review", "--json", "touch", "new"))["job_id"]
    pass_time(29 * 24 * 3600)
    page.goto(f"{PUBLIC}/console/jobs/{job}/review")
    press(page, "Apply all")
    says(page, "Applied")
    pass_time(24 * 3600)
    expect(heading).to_have_text("Sign in")
    assert (machine.project / "new").exists() and job not in page.inner_text("main")


def test_an_answered_request_is_found_by_its_job_and_an_interrupted_job_claims_no_time(machine, server, page):  # noqa: F811
    script = "curl -s https://api.example.com; sleep 100"
    with daemon(BINARY, "run", "--review", "sh", "-c", script, env=machine.env, cwd=machine.project) as run:
        (request,) = eventually(lambda: json.loads(machine.cordon("request", "list", "--json"))["requests"])
        machine.cordon("request", "deny", request["request_id"])
        page.goto(f"{server.console}/audit?q=deny {request['job_id']}")
        expect(page.get_by_role("listitem")).to_have_text([re.compile("request deny")])
        run.kill()
    page.goto(f"{server.console}/jobs/{request['job_id']}")
    expect(page.locator("main .badge").first).to_have_text("interrupted")
    expect(page.get_by_text("0.0 s")).to_have_count(0)
