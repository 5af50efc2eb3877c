"""The one-pass loop of ``argmin`` and ``argmax`` keeps NumPy's ties and NaN."""

import numpy as np
import pytest
from forcing import all_compiled, planning_with

import contractile as ct


@pytest.mark.parametrize("search", [np.argmin, np.argmax])
@pytest.mark.parametrize(
    ("dtype", "length"), [("f4", 11), ("f4", 53), ("f8", 32), ("u1", 70)]
)
def test_ties_nan_and_infinities(search, dtype, length):
    rng = np.random.default_rng(length)
    x = rng.integers(0, 20, (60, length)).astype(dtype)
    if x.dtype.kind == "f":
        for special in (np.nan, np.inf, -np.inf):
            x[rng.random(x.shape) < 0.5 / length] = special
        x[0], x[1], x[2] = np.inf, -np.inf, np.nan
    else:
        x[0], x[1] = 0, 255
    for longest in (100, 20):  # Whole rows, and rows whose parts are merged.

        def lengths(sizes, longest=longest):
            return sizes, sizes, [min(n, longest) for n in sizes]

        with all_compiled(), planning_with(lengths):
            found = ct.compute(search(ct.asarray(x), 1))
        np.testing.assert_array_equal(found, search(x, 1))
