import os

import pytest
from forcing import smallest_tiles

import contractile as ct
from contractile.driver import prepared

pytest_plugins = ["s3_fixture"]


def pytest_configure(config):
    """Let the scripts that tests start import the same helpers as the tests."""
    folders = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


@pytest.fixture
def client():
    """Two real worker processes."""
    with ct.cluster(workers=2, threads=1) as client:
        yield client


@pytest.fixture
def in_tasks(monkeypatch):
    """Small jobs too are planned and run as tasks."""
    monkeypatch.setattr(prepared, "SMALL_SECONDS", 0)


@pytest.fixture
def small_tiles():
    with smallest_tiles():
        yield
