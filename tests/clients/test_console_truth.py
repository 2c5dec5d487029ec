"""What the console says is so, and what it shows can be read and found."""

import re
import signal

import pytest
from playwright.sync_api import expect

from test_console import look, press, says, server  # noqa: F401
from test_console_clicks import client  # noqa: F401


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
