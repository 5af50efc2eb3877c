"""Sparse jobs on two worker processes, and stopped and resumed."""

import json
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import anndata
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from forcing import smallest_tiles
from sparse_cases import random_dense, untidy, write_group
from test_resuming import failing_after

import contractile as ct
from contractile.kernels import SliceLoop

EXAMPLE = Path(__file__).parents[2] / "cluster_examples" / "single_cell_pca.py"
RNG = np.random.default_rng(0)
DENSE = random_dense(RNG, (60, 40))


def standardised(x):
    z = (x - x.mean(0)) / (x.std(0) + 1)
    return z.T @ (z @ np.arange(120.0).reshape(40, 3))


def test_on_two_worker_processes(client, tmp_path):
    matrix = untidy(RNG, DENSE, "csr")
    scipy.io.mmwrite(tmp_path / "a.mtx", scipy.sparse.coo_array(DENSE))
    write_group(tmp_path / "held.h5", matrix)
    with h5py.File(tmp_path / "held.h5", "r+") as held:
        for x in (
            ct.open(write_group(tmp_path / "a.h5", matrix, compression="gzip")),
            ct.open(tmp_path / "a.mtx"),
            ct.asarray(untidy(RNG, DENSE, "coo")),
            ct.asarray(held["X"]),
        ):
            found = ct.compute(np.sqrt(abs(x))[::2].sum(0))
            np.testing.assert_allclose(found, np.sqrt(abs(DENSE))[::2].sum(0))

    # The example runs here too, since starting workers takes longer than its job.
    rates = RNG.gamma(0.3, 2, (3, 80))[RNG.integers(0, 3, 300)]
    counts = RNG.poisson(rates).astype("f4")
    counts[7] = 0
    anndata.AnnData(scipy.sparse.csr_array(counts)).write_h5ad(tmp_path / "a.h5ad")
    arguments = ["", str(tmp_path / "a.h5ad"), str(tmp_path / "scores.npy"), "2"]
    with (
        mock.patch.object(sys, "argv", arguments),
        mock.patch.object(ct, "cluster", return_value=nullcontext()) as cluster,
    ):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    cluster.assert_called_once_with(workers=2)
    assert len(EXAMPLE.read_text().splitlines()) < 15
    x = np.log1p(counts / np.maximum(1, counts.sum(1, keepdims=True)) * 1e4)
    u, s, _ = np.linalg.svd(x - x.mean(0))
    scores = np.load(tmp_path / "scores.npy")
    np.testing.assert_allclose(np.linalg.norm(scores, axis=0), s[:20], 1e-3)
    np.testing.assert_allclose(abs(scores[:, :2]), abs(u[:, :2] * s[:2]), atol=1e-2)


def test_stop_and_resume(tmp_path):
    path = write_group(tmp_path / "a.h5", untidy(RNG, DENSE, "csr"))

    def panels_to_store(name):
        run = SliceLoop.run
        with mock.patch.object(SliceLoop, "run", autospec=True, side_effect=run) as spy:
            ct.store(standardised(ct.open(path)), tmp_path / name, resume=True)
        return spy.call_count

    with smallest_tiles():
        panels = panels_to_store("whole.npy")
        with failing_after(panels - 3), pytest.raises(ZeroDivisionError):
            panels_to_store("out.npy")
        assert panels_to_store("out.npy") < panels
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), standardised(DENSE))


def test_a_file_that_has_changed_is_not_resumed(tmp_path):
    path = write_group(tmp_path / "a.h5", scipy.sparse.csr_array(DENSE))
    with smallest_tiles(), failing_after(3), pytest.raises(ZeroDivisionError):
        ct.store(ct.open(path).sum(1), tmp_path / "out.npy", resume=True)
    write_group(tmp_path / "a.h5", scipy.sparse.csr_array(DENSE * 2))
    with pytest.raises((ValueError, FileExistsError), match="input 0"):
        ct.store(ct.open(path).sum(1), tmp_path / "out.npy", resume=True)


def test_a_stopped_job_is_described_as_released_versions_describe_it(tmp_path):
    """The digest, which covers the operands' own, is that of a released version."""
    a = np.arange(30 * 400.0).reshape(30, 400) % 7 - 3
    a[a < 2] = 0
    x = np.arange(400 * 3000.0).reshape(400, 3000) % 5
    factors = scipy.sparse.csr_array(a[:20]), scipy.sparse.csc_array(a), x
    with smallest_tiles(), failing_after(4), pytest.raises(ZeroDivisionError):
        ct.store(ct.einsum("ij,kj,jl->ikl", *factors), tmp_path / "a.npy", resume=True)
    (record,) = (tmp_path / "a.npy.partial").glob("*.json")
    fingerprint = json.loads(record.read_text())["fingerprint"]
    assert fingerprint["the program"] == "fc9485e7dbe473baa4ddbfb9"
