"""Slices of one file that a stage reads once, under any tiles, panels and slices."""

import numpy as np
import pytest
import zarr
from allocations import saved
from forcing import forced, forced_plans, stages_of
from numpy.testing import assert_array_equal

import contractile as ct
from contractile.partition.lowering import fused_joins

X = np.random.default_rng(0).integers(-9, 9, (60, 12)).astype("f8")

CALLS = [
    "x[:, 0] * x[:, 1] + x[:, 11]",
    "(x[:, :6] * x[:, 6:]).sum(0)",
    "x[:, ::-1] - x",
    "x[:, [0, 5, 7]] * x[:, [9, 1, 1]] - x[:, 2:5]",
    "x[:, :-1].T @ x[:, -1]",
    "(x[:, 1:] * x[:, :1]).T @ (x[:, 1:] * x[:, :1])",
    "x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] - 3 * x[1:-1, :-2]",
    "(x[::2] * x[1::2]).max(1)",
    "(x[7:] * x[:-7]).sum()",
    "np.column_stack([x[:, 0], x[:, 3] * x[:, 4]])",
    "np.hstack([x, x**2]).sum(0)",
    "np.gradient(x, axis=0)",
    "np.gradient(x, 0.5, axis=1, edge_order=2)",
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    zarr.create_array(folder / "x.zarr", data=X, chunks=(7, 12), compressors=None)
    return [
        saved(folder / "rows.npy", X),
        saved(folder / "columns.npy", np.asfortranarray(X.astype(">f8"))),
        ct.open(folder / "x.zarr"),
        np.concatenate(
            [saved(folder / "a.npy", X[:25]), saved(folder / "b.npy", X[25:])]
        ),
    ]


@pytest.fixture(autouse=True)
def joins_of_any_size(monkeypatch):
    monkeypatch.setattr(fused_joins, "_LEAST_BYTES", 1)


@pytest.mark.parametrize("text", CALLS)
def test_slices_share_one_pass(text, files):
    call = eval(f"lambda x: {text}")
    assert ct.explain(call(files[0])).bytes_read <= 1.1 * X.nbytes
    for seed, x in enumerate(files, len(text)):
        with forced_plans(seed):
            assert_array_equal(ct.compute(call(x)), call(X))


def test_results_on_several_columns_share_a_stage(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f8", (10**7, 10))
    x = ct.open(tmp_path / "x.npy")
    assert ct.explain(x[:, 0].mean(), x[:, 1].std()).bytes_read < 1.1 * x.nbytes


@pytest.mark.parametrize(
    "text", ["x[:, 0, None] * x[:, 1]", "x[:30] * x[30:]", "x[::-1] * x"]
)
def test_slices_that_do_not_move_together_are_read_apart(text, tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f8", (60, 1000))
    (stage,) = stages_of(eval(text, {"x": ct.open(tmp_path / "x.npy")}))
    assert not any(x.share for x in stage.stage_ir.inputs)


def padded_round(u):
    p = np.pad(u, 1)
    return p[2:, 1:-1] + p[:-2, 1:-1] - p[1:-1, 2:] - p[1:-1, :-2]


def assigned_round(u):
    u = u.copy()
    u[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:] - u[1:-1, :-2]
    return u


@pytest.mark.parametrize("step", [padded_round, assigned_round])
def test_each_round_of_a_stencil_takes_about_a_pass(step, files, tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f8", (5000, 8000))
    large, small, expected = ct.open(tmp_path / "x.npy"), files[0], X
    for _ in range(4):
        large, small, expected = map(step, (large, small, expected))
    assert ct.explain(large.max(), memory="80MB").bytes_read < 10 * large.nbytes
    assert_array_equal(ct.compute(small), expected)


def test_on_two_worker_processes(client, files, tmp_path):
    def call(x):
        return np.gradient(x, axis=0)[:, [0, 5, 7]] * x[:, 3:6]

    with forced(eager=False):
        assert_array_equal(ct.compute(call(files[3])), call(X))
    values = np.random.default_rng(0).standard_normal(100_003)
    with forced(whole_axes_room=2**19):
        median = np.median(saved(tmp_path / "v.npy", values))
        assert any("between limits" in str(x) for x in stages_of(median))
        assert ct.compute(median) == np.median(values)
