"""Analyses read their file no more often than their mathematics needs."""

import numpy as np
import pytest
import zarr

import contractile as ct


def unwritten(folder, shape, dtype):
    np.lib.format.open_memmap(folder / "x.npy", "w+", dtype, shape)
    return ct.open(folder / "x.npy")


def outliers(x):
    centred = x - x.mean(0)
    distances = ((centred @ np.linalg.inv(np.cov(x.T))) * centred).sum(1)
    return distances < np.quantile(distances, 0.975)


def held_out_error(x):
    y, is_held = np.ones(len(x)), np.arange(len(x)) % 5 == 0
    train, test = x[~is_held], x[is_held]
    train, test = ((part - train.mean(0)) / train.std(0) for part in (train, test))
    gram, moments = train.T @ train, train.T @ y[~is_held]
    fits = (np.linalg.solve(gram + n * np.eye(100), moments) for n in (1, 10, 100))
    return np.stack([((test @ w - y[is_held]) ** 2).mean() for w in fits])


@pytest.mark.parametrize("memory", ["70MB", "100MB"])
@pytest.mark.parametrize(
    ("analysis", "dtype"), [(outliers, "f8"), (held_out_error, "f4")]
)
def test_no_task_computes_the_means_for_itself(analysis, dtype, memory, tmp_path):
    x = unwritten(tmp_path, (1_600_000 // np.dtype(dtype).itemsize, 100), dtype)
    assert ct.explain(analysis(x), memory=memory).bytes_read <= 3.1 * x.nbytes


def test_counts_of_bytes_share_a_pass(tmp_path):
    genotypes = unwritten(tmp_path, (4000, 30_000), "i1")
    counts = [(genotypes == n).sum(0) for n in range(3)]
    assert ct.explain(*counts, memory="100MB").bytes_read <= 1.1 * genotypes.nbytes


def test_a_trend_at_every_place_is_fitted_in_one_pass(tmp_path):
    field = unwritten(tmp_path, (2400, 16_200), "f4")
    trends = np.polyfit(np.arange(2400), field, 1)
    assert ct.explain(trends, memory="50MB").bytes_read <= 1.1 * field.nbytes


@pytest.mark.parametrize("memory", ["38MB", "40MB", "42MB"])
def test_threads_are_given_up_before_a_chunk_is_read_row_by_row(memory, tmp_path):
    chunked = {"shape": (2 * 10**7, 100), "chunks": (5000, 100), "dtype": "f8"}
    zarr.create_array(tmp_path / "x.zarr", **chunked)
    x = ct.open(tmp_path / "x.zarr")
    distances = ((x @ np.ones((100, 100))) * x).sum(1)
    plan = ct.explain(distances, target=tmp_path / "y.npy", memory=memory, threads=8)
    assert plan.bytes_read <= 4 * x.nbytes
