"""Products of several sparse factors."""

import numpy as np
import pytest
from scipy.sparse import coo_array, csr_array

import contractile as ct
from contractile.dask_interop import as_lazy

HALVES = csr_array([[0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5]])
SIZES = dict(zip("ijklt", (2, 3, 5, 7, 4), strict=True))


def test_separable_regridding_keeps_a_nan_in_its_own_cell():
    field = np.arange(16.0).reshape(4, 4)
    coarse = ct.einsum("yx,Yy,Xx->YX", field, HALVES, HALVES)
    assert ct.compute(coarse).tolist() == [[2.5, 4.5], [10.5, 12.5]]
    field[0, 3] = np.nan
    coarse = ct.einsum("yx,Yy,Xx->YX", field, HALVES, HALVES)
    np.testing.assert_array_equal(coarse, [[2.5, np.nan], [10.5, 12.5]])


def test_the_factor_that_shrinks_the_most_goes_first():
    eye = csr_array(np.eye(4))
    for terms, factors in [("Yy,Xx", (eye, HALVES)), ("Xx,Yy", (HALVES, eye))]:
        result = ct.einsum(f"yx,{terms}->YX", np.ones((4, 4)), *factors)
        assert as_lazy(result, "x").node.operands[0].size == 8


@pytest.mark.parametrize("dtype", ["f8", "c8", "i4"])
@pytest.mark.parametrize(
    "equation",
    [
        "IJ,JK",
        "IJ,IJ->IJ",
        "IJ,KL->LI",
        "i,IJ,JK,k",
        "tjl,IJ,KL->tik",
        "IJ,JK,KL,t->it",
    ],
)
def test_absent_entries_meet_nothing(equation, dtype):
    """Upper case marks the sparse factors. The first of them stores a NaN, too."""
    random, terms = np.random.default_rng(1), equation.partition("->")[0].split(",")
    arrays, bad, present = [], [], []
    last = max(n for n, term in enumerate(terms) if term.isupper())
    for n, term in enumerate(terms):
        shape = [SIZES[x] for x in term.lower()]
        present.append((random.random(shape) < 0.5) | term.islower())
        arrays.append((random.integers(1, 5, shape) * present[-1]).astype(dtype))
        may = dtype != "i4" and (term.islower() or n == last)
        bad.append((random.random(shape) < 0.15) & present[-1] & may)
    plain = equation.lower()
    expected = np.einsum(plain, *arrays)
    if dtype != "i4":
        spoilt = sum(
            np.einsum(plain, *present[:n], bad[n], *present[n + 1 :])
            for n in range(len(terms))
        )
        expected = np.where(spoilt, np.nan, expected)
        arrays = [np.where(x, np.nan, y) for x, y in zip(bad, arrays, strict=True)]
    pairs = zip(arrays, terms, strict=True)
    operands = [coo_array(x) if term.isupper() else x for x, term in pairs]
    found = ct.compute(ct.einsum(plain, *operands))
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_bias_and_a_second_nan():
    found = ct.compute(ct.linear(HALVES, HALVES, [1.0, 2.0]))
    assert found.tolist() == [[1.5, 2], [1, 2.5]]
    with pytest.raises(ValueError, match="matmul: 2 sparse operands store a NaN"):
        ct.matmul(HALVES * np.nan, HALVES.T * np.inf)
