"""What a stop keeps of a long chain of stages with small results."""

import os
from contextlib import nullcontext
from functools import partial

import dask
import numpy as np
import pytest

import contractile as ct
from contractile.driver import small_intermediates

ROWS, STEPS = 20_000, 7


def logged_rows(log, limit, region):
    """Note the rows that are read, and fail once the log has so many."""
    i, j = np.ogrid[region]
    with open(log, "ab") as file:
        if file.tell() >= int(os.path.getsize(limit)):
            raise ConnectionError("the source has gone")
        file.write(b"." * (i.size * j.size // 1000))
    return np.cos(i + 3 * j)


def descent(x, three_factors):
    w, velocity = np.ones(10), 0
    for _ in range(STEPS):
        if three_factors:
            slope = np.einsum("ij,i,jk->k", x, np.tanh(x @ w), np.eye(10))
        else:
            slope = x.T @ np.tanh(x @ w)
        velocity = velocity / 2 + slope / ROWS
        w = w - velocity
    return w


@pytest.mark.parametrize("case", ["stop", "three factors", "kill", "cluster"])
def test_a_chain_goes_on_from_its_last_step(case, tmp_path, request, monkeypatch):
    if case == "cluster":
        request.getfixturevalue("client")
    log, limit, out = (tmp_path / name for name in ("log", "limit", "w.npy"))
    x = ct.from_function(partial(logged_rows, log, limit), (ROWS, 10), "f8")
    w, one_pass = descent(x, case == "three factors"), ROWS * 10 // 1000
    store = partial(ct.store, w, out, resume=True, job_id="a", memory="30MB")
    limit.write_bytes(b"." * one_pass * 6)
    settings = {"contractile.checkpoint-interval": 0} if case == "kill" else {}
    with monkeypatch.context() as patch, dask.config.set(settings):
        if case == "kill":  # A killed job saves nothing as it ends.
            saver = small_intermediates.SmallIntermediates
            patch.setattr(saver, "saved_at_a_stop", lambda _: nullcontext())
        with pytest.raises(ConnectionError, match="has gone"):
            store()
    log.write_bytes(b"")
    limit.write_bytes(b"." * one_pass * 100)
    store()
    assert log.stat().st_size <= (STEPS - 5) * one_pass
    dense = np.cos(np.add.outer(np.arange(ROWS), 3 * np.arange(10)))
    np.testing.assert_allclose(np.load(out), descent(dense, False))
    assert sorted(x.name for x in tmp_path.iterdir()) == ["limit", "log", "w.npy"]
