"""Sliding windows, which are read with a halo and are not formed."""

from itertools import count

import dask
import numpy as np
import pytest
from allocations import reads_of, saved, traced
from forcing import all_compiled, forced_plans, planning_with
from nodes import interpreted, opaque
from numpy.lib.stride_tricks import sliding_window_view as windows
from numpy.testing import assert_allclose, assert_array_equal
from test_resuming import failing_after

import contractile as ct

RNG = np.random.default_rng(0)
X = RNG.integers(-9, 9, (23, 11)).astype("f8")

CALLS = [
    "w(x, 4, 0)",
    "w(x, (3, 5))",
    "w(x, (2, 3, 4), (0, -1, 0)).sum((2, 4))",
    "w(x, 11, 1).argmax(-1)",
    "w(x, 1, 0)",
    "w(x, 0, 0)",
    "w(x.T + 1, 3, 1).max(-1)",
    "w(x, 6, 0)[1::4, ::-2, 2:]",
    "w(x, 3, 0)[::7][1:]",
    "w(x, 6, 0)[::2, :, 3]",
    "w(x, 6, 0)[::-1, :, ::2]",
    "w(x, 6, 0)[[5, 0, 17, 5]]",
    "w(x, 6, 0)[x.argmax(1)]",
    "w(x, (3, 3)).reshape(-1, 9) @ np.arange(9.0)",
    "np.einsum('ijkl,kl->ij', w(x, (3, 4)), x[:3, :4])",
    "w(x[:, 0], 5).T @ w(x[:, 0], 5)",
    "w(w(x, 4, 0), 2, 2).min(0)",
    "w(x @ x.T, 5, 1).sum(-1)",
    "w(x.sum(1), 5) - w(x[:, 1], 5)",
    "w(np.concatenate([x, x]), 30, 0).sum(1)",
]


def called(text, x):
    return eval(text, {"np": np, "w": windows, "x": x})


@pytest.mark.parametrize("text", CALLS)
def test_values_are_numpys_under_any_plan(text, tmp_path):
    expected = called(text, X)
    for seed, x in enumerate([ct.asarray(X), saved(tmp_path / "x.npy", X)]):
        lazy = called(text, x)
        assert isinstance(lazy, ct.Array) and not opaque(lazy)
        assert_array_equal(interpreted(lazy), expected, strict=True)
        assert_array_equal(lazy.compute(), expected, strict=True)
        with forced_plans(f"{text} {seed}"):
            assert_array_equal(ct.compute(lazy), expected, strict=True)
        with all_compiled(), forced_plans(f"{seed} {text}"):
            assert_array_equal(ct.compute(lazy), expected, strict=True)


def test_dasks_own_functions_can_run_the_graph():
    lazy = windows(ct.asarray(X), 4, 0).sum(-1)
    (found,) = dask.compute(lazy.map_blocks(np.negative), scheduler="sync")
    assert_array_equal(found, -windows(X, 4, 0).sum(-1))


@pytest.mark.parametrize("arguments", [(24, 0), (-1, 0), (3,), ((2, 2), 0), (2, 2)])
def test_bad_arguments_raise_numpys_errors(arguments):
    with pytest.raises(ValueError) as expected:
        windows(X, *arguments)
    with pytest.raises(type(expected.value)) as found:
        windows(ct.asarray(X), *arguments)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("length", [1, 3])
def test_windows_are_read_only(length):
    with pytest.raises(ValueError, match="read-only"):
        windows(ct.asarray(X), length, 0)[0] = 1


@pytest.mark.parametrize(
    ("shape", "text"),
    [
        ((3_000_000,), "w(x, 40).mean(-1)"),
        ((3_000_000,), "w(x * 2, 1000)[::250].mean(-1)"),
        ((3000, 1000), "w(x, 30, 0).mean(-1)"),
        ((3000, 1000), "w(x, (3, 3)).mean((2, 3))"),
        ((300_000, 10), "w(x @ np.arange(10.0), 50).mean(-1)"),
    ],
)
def test_a_mean_over_windows_reads_its_file_about_once(shape, text, tmp_path):
    values = RNG.random(shape)
    lazy = called(text, saved(tmp_path / "x.npy", values))
    with traced() as memory, reads_of(tmp_path / "x.npy") as sizes:
        ct.store(lazy, tmp_path / "out.npy", memory="24MB")
    assert_allclose(np.load(tmp_path / "out.npy"), called(text, values))
    assert memory.peak < 24e6 and values.size <= sum(sizes) < 1.25 * values.size


def test_windows_that_another_virtual_source_reads_are_formed_in_pieces(tmp_path):
    values, text = RNG.integers(0, 9, (1500, 700)), "w(x, 3, 0)[::2].reshape(-1)[5:]"
    lazy = called(text, saved(tmp_path / "x.npy", values))
    assert_array_equal(lazy.compute(), called(text, values))


def test_on_two_worker_processes(client, tmp_path):
    text = "w(x, (3, 4)).sum((2, 3)) + w(x @ x.T, 3, 0)[:, :8].max(-1)"
    for seed, x in enumerate([ct.asarray(X), saved(tmp_path / "x.npy", X)]):
        with forced_plans(seed):
            assert_array_equal(ct.compute(called(text, x)), called(text, X))


def test_a_stopped_job_goes_on_with_its_work(tmp_path):
    values = RNG.integers(0, 9, 206)
    lazy = windows(saved(tmp_path / "x.npy", values), 7).sum(0)

    def lengths(sizes):
        return sizes, *[[20 if n == 200 else n for n in sizes]] * 2

    for stops in count():
        assert stops < 10  # No run could finish alone.
        try:
            with planning_with(lengths), failing_after(4):
                ct.store(lazy, tmp_path / "out.npy", resume=True)
            break
        except ZeroDivisionError:
            pass
    assert stops
    assert_array_equal(np.load(tmp_path / "out.npy"), windows(values, 7).sum(0))
