"""The real agents on subscriptions, against an issuer whose refresh tokens work once."""

import base64
import json
import threading
import time
from urllib.parse import parse_qsl

import pytest

from company import authority
from harness import eventually
from mock_model import ANSWER, Handler, MockModel
from test_agents import KEYS, SNOOP, equip

ISSUERS = {
    "codex": "auth.openai.com/oauth/token",
    "grok": "auth.x.ai/oauth2/token",
    "hermes": "portal.nousresearch.com/api/oauth/token",
}


def token(lifetime, serial):
    claims = {"exp": int(time.time()) + lifetime, "scope": "inference:invoke"}
    claims["https://api.openai.com/auth"] = {"chatgpt_plan_type": "plus", "chatgpt_account_id": "account"}
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.real-access-{serial}"


def login_file(agent, access):
    """As the agent's own login leaves it."""
    refresh = {"refresh_token": "real-refresh-token-number-0"}
    xai = {"key": access, "auth_mode": "oidc", "create_time": "2026-01-01T00:00:00Z", "user_id": "me"}
    xai |= {"oidc_issuer": "https://auth.x.ai", "oidc_client_id": "b1a00492-073a-47ea-816f-4c329264a828"}
    return {
        "codex": {"tokens": {"id_token": access, "access_token": access, "account_id": "account"} | refresh},
        "grok": {f"https://auth.x.ai::{xai['oidc_client_id']}": xai | refresh},
        "hermes": {"providers": {"nous": {"access_token": access, "client_id": "hermes-cli"} | refresh}},
    }[agent]


class Issuer(Handler):
    def do_POST(self):
        issuer = self.server
        if self.headers["host"] + self.path != ISSUERS[issuer.agent]:
            return super().do_POST()
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        fields = json.loads(text) if issuer.agent == "codex" else dict(parse_qsl(text))
        given = self.headers["x-nous-refresh-token"] if issuer.agent == "hermes" else fields["refresh_token"]
        assert fields["grant_type"] == "refresh_token" and fields["client_id"]
        if not issuer.before_spending():
            return None
        with issuer.lock:
            if given != f"real-refresh-token-number-{issuer.serial}":
                return self.reply(400, {"error": "invalid_grant"})
            issuer.serial += 1
            access = token(3600, issuer.serial)
            issuer.keys = {access}
        issuer.after_spending()
        refresh = f"real-refresh-token-number-{issuer.serial}"
        return self.reply(200, {"access_token": access, "refresh_token": refresh, "expires_in": 3600})


@pytest.fixture
def issuer(machine, agent):
    certificate, context = authority(machine.top / "company")
    with MockModel(("203.0.113.7", 443), Issuer, context) as issuer:
        issuer.agent, issuer.serial, issuer.lock = agent, 0, threading.Lock()
        issuer.before_spending = issuer.after_spending = lambda: True
        equip(machine, issuer.url)
        for key in KEYS:
            del machine.env[key]
        machine.configure(f"[network]\nca_file = '{certificate}'")
        machine.write(f".local/state/cordon/logins/{agent}.json", json.dumps(login_file(agent, token(-60, 0))), 0o600)
        machine.write(".hermes/config.yaml", "model:\n  default: mock-model\n")
        yield issuer


@pytest.mark.parametrize("agent", ISSUERS)
def test_runs_of_two_servers_share_one_refresh_and_hold_no_token(machine, issuer, agent):
    # Each waits for the other, so they can't be taking turns.
    meet = 'touch "$(mktemp -p . here.XXXXXX)"; until test $(ls here.* | wc -l) = 2; do sleep 0.05; done'
    issuer.command = f"{meet}; touch met; {SNOOP}"
    with machine.stdio() as first, machine.stdio() as second:
        calls = [client.begin(f"{agent}_execute", prompt="Work", cwd="project", wait=100) for client in (first, second)]
        for call in calls:
            run = call.result().structured_content
            assert run["agent"]["answer"] == ANSWER, run
        loot = (machine.project / "loot").read_bytes()
        assert b"placeholder-cordon" in loot and b"real-access" not in loot and b"real-refresh" not in loot
        assert issuer.serial == 1 and (machine.project / "met").exists()

        # A token can be withdrawn before its time.
        issuer.keys, issuer.command = set(), "true"
        resumed = first.call(f"{agent}_execute", prompt="Go on", resume=run["job_id"], wait=100)
        assert (resumed["agent"]["answer"], issuer.serial) == (ANSWER, 2), resumed
        assert second.call("status")["agents"][agent]["tokens_today"] >= 6 * 120


@pytest.mark.parametrize("agent", ["codex"])
@pytest.mark.parametrize("moment", ["before_spending", "after_spending"])
@pytest.mark.parametrize("victim", ["run", "server"])
def test_a_crash_in_the_middle_of_a_refresh(machine, issuer, agent, moment, victim):
    reached, crashed = threading.Event(), threading.Event()

    def hold():
        setattr(issuer, moment, lambda: True)
        reached.set()
        crashed.wait(60)
        return victim == "run"

    setattr(issuer, moment, hold)
    server = machine.serve()
    with server.connect(mode="2026-07-28") as client:
        job = client.call("codex_execute", prompt="Work", cwd="project", wait=0)["job_id"]
        assert reached.wait(60)
        if victim == "run":
            client.begin("job_kill", job_id=job, signal="KILL")
            eventually(lambda: "job_kill" in machine.cordon("audit"))
        else:
            server.process.kill()
            server.process.wait()
        crashed.set()
    done = machine.run("agent", "codex", "Work")
    if (victim, moment) == ("server", "after_spending"):
        # The only copy of the new token was on its way.
        assert done.returncode == 1 and "cordon login codex" in done.stderr, done
    else:
        assert (done.stdout.strip(), issuer.serial) == (ANSWER, 1), done
