import shutil
import socket
import tempfile
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import Machine
from mock_model import MockModel


def pytest_configure(config):
    config.addinivalue_line("markers", "ordinary_user(reason): .ci/run leaves it out of root's tests")


def pytest_sessionstart():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("these tests run only in a network namespace with nothing but loopback; see .ci/run", 1)


@pytest.fixture
def machine():
    top = Path(tempfile.mkdtemp(prefix="cordon-test")).resolve()
    machine = Machine(top)
    yield machine
    machine.close()
    shutil.rmtree(top)


@pytest.fixture
def model():
    with MockModel() as model:
        yield model


@pytest.fixture(scope="module")
def chromium():
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as home:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), env={"HOME": home})


@pytest.fixture
def page(chromium):
    """It fails the test if a script throws."""
    errors = []
    with chromium.new_context(ignore_https_errors=True, viewport={"width": 1100, "height": 720}) as context:
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
    assert not errors
