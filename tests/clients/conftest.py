import shutil
import socket
import tempfile
from pathlib import Path

import pytest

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
