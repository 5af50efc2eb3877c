"""Genotypes, tables and text from the command, on workers, by URL and resumed."""

import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from bed_reader import to_bed
from numpy.testing import assert_allclose, assert_array_equal
from storage_support import in_tiles_of_four
from test_resuming import failing_after
from test_stored_formats import counting

import contractile as ct
from contractile.cli import main

EXAMPLE = Path(__file__).parents[2] / "cluster_examples" / "genotype_pca.py"
A = np.random.default_rng(0).integers(3, size=(16, 6))
B = np.arange(30.0).reshape(6, 5)
NAMES = ["a.bed", "a.parquet", "a.feather", "a.csv.gz"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    to_bed("a.bed", A.astype("i1"))
    pyarrow.parquet.write_table(pa.table({"x": A.tolist()}), "a.parquet", 4)
    pyarrow.feather.write_feather(pa.table({"x": A.tolist()}), "a.feather", chunksize=4)
    np.savetxt("a.csv.gz", A, delimiter=",")
    np.save("b.npy", B)


@pytest.mark.parametrize("name", NAMES)
def test_the_command_lists_and_multiplies_it(name, capsys):
    assert main(["info", name]) == 0
    row = capsys.readouterr().out.splitlines()[1]
    assert "16 x 6" in row.replace("variant=", "")
    assert main(["matmul", name, "b.npy", "-o", "c.npy"]) == 0
    assert_array_equal(np.load("c.npy"), A @ B)


def test_workers_read_them_and_run_the_genotype_example(client):
    with in_tiles_of_four():
        for product in ct.compute(*(ct.open(name) @ B for name in NAMES)):
            assert_array_equal(product, A @ B)
    assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) >= 4

    rng = np.random.default_rng(0)
    calls = rng.binomial(2, rng.uniform(0.2, 0.8, (3, 200))[np.arange(41) % 3])
    calls = np.where(rng.random(calls.shape) < 0.02, np.nan, calls)
    to_bed("chr1.bed", calls[:, :120].copy())
    to_bed("chr2.bed", calls[:, 120:].copy())
    with (
        mock.patch.object(sys, "argv", ["", "chr*.bed", "scores.npy", "2"]),
        mock.patch.object(ct, "cluster", return_value=nullcontext()) as cluster,
    ):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    cluster.assert_called_once_with(workers=2)
    assert len(EXAMPLE.read_text().splitlines()) < 15
    p = np.nanmean(calls, axis=0) / 2
    u, s, _ = np.linalg.svd(np.nan_to_num((calls - 2 * p) / np.sqrt(2 * p * (1 - p))))
    scores = np.load("scores.npy")
    assert_allclose(np.linalg.norm(scores, axis=0), s[:10], rtol=1e-2)
    assert_allclose(abs(scores[:, :2]), abs(u[:, :2] * s[:2]), atol=0.05)


def test_they_are_read_through_fsspec(tmp_path):
    store, folder = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for name in [*NAMES, "a.fam", "a.bim"]:
        store.put_file(name, f"{folder}/{name}")
    store.put_file("a.parquet", f"{folder}/parts.parquet/0.parquet")
    for name in [*NAMES, "parts.parquet"]:
        assert_array_equal(ct.compute(ct.open(f"{folder}/{name}")), A)
    store.rm(folder, recursive=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_stopped_job_resumes_with_its_work(name):
    def store(**options):
        with in_tiles_of_four():
            ct.store(ct.matmul(ct.open(name), B, chunks=(4, 5)), "c.zarr", **options)

    with failing_after(2), pytest.raises(ZeroDivisionError):
        store()
    with counting() as work:
        store(resume=True)
    assert work() == 16 * 6 * 5 // 2
    assert_array_equal(ct.compute(ct.open("c.zarr")), A @ B)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.parquet", "pyarrow.parquet", "parquet"), ("a.csv.gz", "clevercsv", "text")],
)
def test_a_missing_extra_is_named(name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"extra '{extra}'"):
        ct.open(name)
