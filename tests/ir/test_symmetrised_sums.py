"""Sums whose terms are each added to their own transposes."""

from itertools import permutations

import numpy as np
import pytest
from forcing import stages_of

import contractile as ct
from contractile.dask_interop import as_lazy
from contractile.ir import interpreter
from contractile.ir.passes import symmetrised_sums
from contractile.ir.passes.symmetrised_sums import add_before_transposing

SWAP = (1, 0, 2)


def turned(t):
    return t.transpose(SWAP)


REGROUPED = [
    lambda ts: sum(t + turned(t) for t in ts),
    lambda ts: sum(t - turned(t) for t in ts) + ts[0][0],
    lambda ts: 2 * (ts[0] + turned(ts[0])) - (turned(ts[1]) + ts[1]) / 4 + ts[2],
    lambda ts: ts[0] + ts[1] - turned(ts[1]) - turned(ts[0]) + ts[2] + turned(ts[2]),
    lambda ts: sum(t.transpose(p) for t in ts for p in permutations(range(3))),
    lambda ts: sum(t.transpose(2, 0, 1) + 2 * t.transpose(2, 1, 0) for t in ts),
    lambda ts: sum(np.abs(t) + turned(np.abs(t)) for t in ts) / 3,
]
LEFT = [
    lambda ts: sum((t + turned(t)) / 3 for t in ts),
    lambda ts: ts[0] + turned(ts[0]) + ts[1] - turned(ts[1]),
    lambda ts: sum(t + t for t in ts) + turned(ts[0]),
]


@pytest.mark.parametrize("program", REGROUPED + LEFT)
def test_whole_numbers_stay_exact(program, monkeypatch):
    monkeypatch.setattr(symmetrised_sums, "LARGE_BYTES", 0)
    arrays = np.random.default_rng(0).integers(-9, 9, (3, 4, 4, 4)).astype("f4")
    node = as_lazy(program([ct.asarray(x) ** 2 for x in arrays]), "x").node
    (found,) = add_before_transposing([node])
    assert (found is node) == (program in LEFT)
    np.testing.assert_array_equal(
        interpreter.evaluate(found), program(list(arrays**2)), strict=True
    )


def test_one_intermediate_serves_all_the_terms():
    factors = np.random.default_rng(0).standard_normal((4, 2, 2000, 300))
    products = [ct.asarray(a) @ b.T for a, b in factors]
    assert len(stages_of(sum(t + t.T for t in products), memory="400MB")) <= 2
