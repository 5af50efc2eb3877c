"""The generated loop of a scatter agrees with a reduction of each group."""

from unittest import mock

import numpy as np
import pytest
from forcing import all_compiled, forced_plans, planning_with
from programs import by_groups

import contractile as ct
from contractile.kernels.command_buffers import Native

LAYOUTS = [((70,), 0), ((70, 19), 0), ((9, 70), 1), ((3, 40, 2, 9), 1)]


@pytest.mark.parametrize("how", ["sum", "nanmean", "nanvar", "min", "nanmax"])
@pytest.mark.parametrize(
    ("dtype", "labels_dtype"), [("f4", "i8"), ("f8", "i1"), ("i2", "u2"), ("?", "?")]
)
def test_values_for_any_layout_and_labels(how, dtype, labels_dtype):
    for seed, (shape, axis) in enumerate(LAYOUTS):
        rng = np.random.default_rng(seed)
        x = np.array(rng.integers(-4, 5, shape), dtype, order="CCCF"[seed])
        if x.dtype.kind == "f":
            x[rng.random(shape) < 0.03] = np.nan
        labels = rng.integers(-2 * ("i" in labels_dtype), 6, shape[axis])
        labels = labels.astype(labels_dtype)
        result = ct.group_reduce(x, ct.asarray(labels), how, size=7, axis=axis)
        with all_compiled(), forced_plans(f"{how} {dtype} {seed}"):
            assert "by group (compiled)" in " ".join(str(ct.explain(result)).split())
            found = ct.compute(result)
        expected = by_groups(x, labels, how, 7, axis)
        np.testing.assert_allclose(found, expected, 1e-6, 1e-6, strict=True)


@pytest.mark.parametrize("place", [0, 555, 999])
def test_a_bad_label_is_found_in_a_replayed_slice(place):
    labels = np.zeros(1000, "i4")
    labels[place] = 10**9
    result = ct.group_reduce(np.ones((1000, 9)), ct.asarray(labels), size=2)
    with (
        all_compiled(),
        planning_with(lambda sizes: (sizes, sizes, [min(n, 10) for n in sizes])),
        pytest.raises(IndexError, match="a label is 1000000000, but with size=2"),
    ):
        ct.compute(result)


@pytest.mark.parametrize("how", ["sum", "var"])
def test_numpy_runs_it_on_a_worker_without_the_compiler(how):
    x, labels = np.arange(70.0 * 19).reshape(70, 19) % 11, np.arange(70) % 6
    result = ct.group_reduce(x, labels, how, size=6)
    with (
        all_compiled(),
        mock.patch("contractile.kernels.llvm.backend.compiler", return_value=None),
        mock.patch.object(Native, "__call__", side_effect=AssertionError),
    ):
        assert "by group (compiled)" in " ".join(str(ct.explain(result)).split())
        np.testing.assert_allclose(ct.compute(result), by_groups(x, labels, how, 6, 0))
