"""The forms that NumPy's functions take only on files, long axes or large tables."""

from unittest import mock

import numpy as np
import pytest
from allocations import saved
from forcing import forced_plans
from nodes import opaque

import contractile as ct
from contractile.api.numpy import rearranging, searching

CALLS = [
    "np.roll(x, (3, -2), (0, 1))",
    "np.pad(x, ((0, 30), (2, 1)), 'reflect')",
    "np.pad(x, 2, 'edge')",
    "np.tile(x, (2, 3))",
    "np.tile(x, (3, 1)).max(0)",
    "np.repeat(x, 3, 0)",
    "np.repeat(x, np.arange(len(x)), 0)",
    "np.kron(x, x[:2, :2])",
    "np.diff(x, 1, 0)",
    "np.diff(x, 3, prepend=x[:, :1])",
    "np.trapezoid(x, axis=0)",
    "np.searchsorted(np.sort(x, None), x[:2])",
    "np.searchsorted(np.sort(x[:, 0]), x[3, 3], 'right')",
    "np.isin(x[:3], x[3:])",
    "np.isin(x, x[0], invert=True)",
    "np.logical_xor.reduce(x, None)",
]


@pytest.mark.parametrize("text", CALLS)
@pytest.mark.filterwarnings("ignore")
def test_on_a_file_under_any_plan(text, tmp_path):
    rng = np.random.default_rng(0)
    floats = rng.choice([np.nan, np.inf, -np.inf, *range(30)], (13, 7))
    samples = floats, rng.integers(0, 255, (13, 7), np.uint8), floats > 9
    for seed, values in enumerate(samples):
        with (
            mock.patch.object(searching, "_BLOCK", 8),
            mock.patch.multiple(rearranging, _JOINED_BYTES=64, _MOST_POSITIONS=8),
            forced_plans(seed),
        ):
            lazy = eval(text, {"np": np, "x": saved(tmp_path / f"{seed}.npy", values)})
            found = ct.compute(lazy)
        assert not opaque(lazy)
        expected = eval(text, {"np": np, "x": values})
        np.testing.assert_array_equal(found, expected, strict=True)


def test_item_and_tolist_are_numpys():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    x = ct.asarray(values)
    for index in (4,), (-1,), (1, -2), ((0, 2),):
        assert repr(x.item(*index)) == repr(values.item(*index))
    assert repr(x.sum().item()) == "15.0" and x.tolist() == values.tolist()
    with pytest.raises(ValueError, match="size 1"):
        x.item()
    with pytest.raises(IndexError):
        x.item(6)


def test_bad_lazy_weights_stop_the_job():
    x, weights = ct.asarray(np.eye(3)), ct.asarray([1.0, -1.0, 0.0])
    with pytest.raises(ZeroDivisionError, match="sum to zero"):
        np.average(x, 0, weights).compute()
    with pytest.raises(ValueError, match="aweights cannot be negative"):
        np.cov(x, aweights=weights + 0.5).compute()
