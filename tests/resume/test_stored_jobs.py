"""Jobs of many kinds that the second release stopped, or finished, still resume."""

import os
from pathlib import Path

import numpy as np
import pytest
from stored_jobs import CASES, HOME, A, facts, setting, store, store_afresh, unpack

import contractile as ct

pytestmark = pytest.mark.skipif(
    os.path.realpath(HOME) != str(HOME), reason="the records hold another path"
)
# That release left no sign of which job had finished an existing array.
FINISHED = [name for name in CASES if not name.startswith("existing")]


def assert_stored(case):
    for target, expected in zip(case.targets, case.expected(), strict=True):
        path = f"{target}:result" if target.endswith(".nc") else target
        found = ct.compute(ct.open(path))
        np.testing.assert_allclose(found, expected, 1e-12, 1e-12, strict=True)
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("name", CASES)
def test_a_stopped_job_repeats_none_of_its_work(name):
    case, then = CASES[name], facts(name)
    with setting(name):
        everything = store_afresh(case)
    with setting(name):
        unpack(name, "stopped")
        left = store(case)
        assert_stored(case)
    assert 0 < left < everything
    # Today's plan may have a step more than that release's.
    assert left <= then["left"] + max(0, everything - then["all"])


def test_a_stopped_job_no_longer_replaces_the_rest_of_a_netcdf_file():
    with setting("netcdf-overwritten"):
        unpack("netcdf-overwritten", "stopped")
        store(CASES["netcdf-overwritten"])
        np.testing.assert_array_equal(ct.compute(ct.open("d.nc:a")), A)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_job_computes_nothing(name):
    with setting(name):
        unpack(name, "finished")
        assert store(CASES[name]) == 0
        assert_stored(CASES[name])


@pytest.mark.parametrize("state", ["stopped", "finished"])
@pytest.mark.parametrize("name", ["from-npy", "from-memory-map", "from-web"])
def test_a_stored_job_is_not_taken_for_one_with_another_input(name, state):
    with setting(name):
        unpack(name, state)
        np.save("a.npy", np.load("a.npy") + 1)
        with pytest.raises(
            (ValueError, FileExistsError), match="not th(e same|is) job"
        ):
            store(CASES[name])
