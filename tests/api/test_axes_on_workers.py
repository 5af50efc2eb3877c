"""Windows, scans and selections run on two workers, and resume when stopped."""

import time
from functools import partial

import numpy as np
import pytest
from forcing import planning_with, stages_of
from numpy.lib.stride_tricks import sliding_window_view as windows
from signalling import ReadLog

import contractile as ct

X = np.random.default_rng(0).integers(0, 99, (1536, 64)).astype("f8")
TILE = 128


def in_tiles_of_rows():
    def lengths(sizes):
        return ([TILE if n > 1000 else n for n in sizes],) * 3

    return planning_with(lengths, whole_axes_room=1)


@pytest.mark.parametrize(
    ("call", "words", "earlier_passes", "whole_job"),
    [
        (lambda x: windows(x, 31, 0).sum(-1), "sliding sum", 0, 1506 + 12 * 30),
        (lambda x: np.cumsum(x, 0), "sum of", 1, 2 * 1536),
    ],
)
def test_a_job_keeps_its_tiles_after_sigterm(
    client, tmp_path, call, words, earlier_passes, whole_job
):
    """``whole_job`` is the rows that a job reads if it is not stopped."""
    log, values = ReadLog(tmp_path), X

    def read(region):
        """Signal the driver when the pass that makes the result is a third done."""
        log.note(len(range(len(values))[region[0]]))
        if log.rows > (earlier_passes + 0.4) * len(values):
            log.stop_driver()
        time.sleep(0.05)
        return values[region]

    result = call(ct.from_function(read, X.shape, X.dtype))
    store = partial(ct.store, result, tmp_path / "o.npy", resume=True, job_id="axis")
    with in_tiles_of_rows():
        assert words in "".join(map(str, stages_of(result)))
        with pytest.raises(KeyboardInterrupt):
            store()
        assert len(log.workers) == 2 and log.rows < whole_job
        log.path.unlink()
        store()
    assert 0 < log.rows <= whole_job - 2 * TILE
    np.testing.assert_array_equal(np.load(tmp_path / "o.npy"), call(X))


def test_the_counts_of_a_selection_are_shared_by_the_workers(client, tmp_path):
    np.save(tmp_path / "x.npy", values := X[:, :2].astype("f2"))
    with in_tiles_of_rows():
        result = np.quantile(ct.open(tmp_path / "x.npy"), [0.1, 0.5], 0)
        assert stages_of(result)[0].schedule == "reduce"
        found = ct.compute(result)
    np.testing.assert_array_equal(found, np.quantile(values, [0.1, 0.5], 0))
