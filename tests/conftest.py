import os

import pytest
from forcing import forced, smallest_tiles

import contractile as ct
from contractile.storage.places import retries

pytest_plugins = ["s3_fixture"]


def pytest_configure(config):
    """Let the scripts that tests start import the same helpers as the tests."""
    folders = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    """Requests that a test makes fail are tried again with next to no wait."""
    monkeypatch.setattr(retries, "FIRST_WAIT", 1e-5)


@pytest.fixture
def client():
    """Two real worker processes."""
    with ct.cluster(workers=2, threads=1) as client:
        yield client


@pytest.fixture
def in_tasks():
    """Small jobs too are planned and run as tasks."""
    with forced(eager=False):
        yield


@pytest.fixture
def small_tiles():
    with smallest_tiles():
        yield
