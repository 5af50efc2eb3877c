"""Random programs over sparse sources, against NumPy on the dense array."""

import os
import warnings
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from forcing import forced, forced_plans
from nodes import interpreted, node_of
from sparse_cases import random_dense, untidy

import contractile as ct
from contractile.dask_interop.inputs import from_node
from contractile.ir.passes.pipeline import rewrite
from contractile.partition import using_options
from contractile.partition.lowering.stage_ir import Input

SEEDS = int(os.environ.get("CONTRACTILE_SPARSE_SEEDS", 60))


class Drawn:
    """Applies the same random steps to a lazy array and to its dense twin."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick(["f8", "f8", "f4", "f4", "i8", "u1", "c16", "?"])
        self.text = []

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def source(self, shape):
        dense = random_dense(self.rng, shape, self.dtype)
        form = self.pick(["csr", "csc", "coo"])
        matrix = scipy.sparse.coo_array(dense).asformat(form)
        if self.rng.random() < 0.5:
            matrix = untidy(self.rng, dense, form, self.pick(["i4", "i8"]))
        return ct.asarray(matrix), dense

    def dense(self, *shape):
        dtype = self.pick(["f4", "f8", "i2"])
        return (2 ** self.rng.integers(0, 3, shape)).astype(dtype)

    def index(self, length):
        start = int(self.rng.integers(length))
        listed = self.rng.integers(0, length, self.rng.integers(2, 2 * length + 1))
        steps = slice(start, None, self.pick([1, 2, -1, -3]))
        return self.pick([steps, listed, np.sort(listed), listed[:1].repeat(3)])

    def step(self, rows, columns):
        """Return a function from a matrix to a matrix, and its second operand."""
        down, across = self.dense(rows, 1), self.dense(columns)
        i, j = self.index(rows), self.index(columns)
        other, picked = self.source((rows, columns)), self.rng.integers(-rows, rows, 5)
        full = self.dense(rows, columns)
        return self.pick(
            [
                lambda x, y: x.T,
                lambda x, y: x[i],
                lambda x, y: x[:, j],
                lambda x, y: x[lazily(x, picked)],
                lambda x, y: x.T[:, lazily(x, picked)],
                lambda x, y: x * down,
                lambda x, y: x / across,
                lambda x, y: across * x / down,
                lambda x, y: x * x,
                lambda x, y: np.log2(1 + abs(x)),
                lambda x, y: np.where(abs(x) > 1, x * across, 0),
                lambda x, y: x != 0,
                lambda x, y: x == 0,
                lambda x, y: x * 2.0 - across,
                lambda x, y: down - x * 0.5,
                lambda x, y: x + 0.5 - (x + 0.5).sum(0) / 4,
                lambda x, y: (x + 0.5) ** 2,
                lambda x, y: np.clip(x.real - 0.5, -1, 1),
                lambda x, y: x * 1.0 + y,
                lambda x, y: x * y,
                lambda x, y: x * full,
                lambda x, y: x * x[:1],
                lambda x, y: np.concatenate([x, y], 0),
                lambda x, y: np.concatenate([y, x, x], 1),
                lambda x, y: x.reshape(columns, rows),
                lambda x, y: x.astype(np.result_type(x.dtype, "f8")),
            ]
        ), other

    def ending(self, rows, columns):
        axis, width = self.pick([0, 1, None]), self.pick([2, 5, 20, 70])
        right, left = self.dense(columns, width), self.dense(width, rows)
        cube, labels = self.dense(2, columns, 3), self.rng.integers(-1, 4, rows)
        name = self.pick(
            ["sum", "mean", "var", "max", "min", "any", "argmax", "argmin", "nansum"]
        )
        how = self.pick(["sum", "mean", "var", "max", "count", "nanmean"])
        inexact = lambda x: x * 1.0  # noqa: E731
        # A tie between rounded values may go either way.
        exact = lambda x: np.round(x.real * 64.0) if "arg" in name else x  # noqa: E731
        return self.pick(
            [
                lambda x, y: x,
                lambda x, y: x[0],
                lambda x, y: x.diagonal(-1),
                lambda x, y: np.einsum("ij,ji->j", inexact(x), x.T),
                lambda x, y: np.einsum("ij,ij->i", x, x),
                lambda x, y: x[:, -1].sum(),
                lambda x, y: getattr(np, name)(exact(x), axis),
                lambda x, y: getattr(np, name)(exact(x), axis),
                lambda x, y: getattr(np, name)(exact(x), axis),
                lambda x, y: x @ right,
                lambda x, y: left @ x,
                lambda x, y: x @ right[:, 0],
                lambda x, y: x.T @ (x @ right),
                lambda x, y: inexact(x).T @ x,
                lambda x, y: (x := inexact(x)).T @ x,
                lambda x, y: inexact(x) @ y.T,
                lambda x, y: np.einsum("ij,ij->i", inexact(x), y),
                lambda x, y: np.einsum("ij,ajb->bia", x, cube),
                lambda x, y: np.einsum("ij,ki,jk->k", x, left, right),
                lambda x, y: np.einsum("ij,ki,jk->ij", x, left, right),
                lambda x, y: (inexact(x).T @ x).diagonal(),
                lambda x, y: grouped(x.real, labels, how),
                lambda x, y: grouped(x.real, labels, how),
            ]
        ), self.source((rows, columns))

    def program(self):
        ours, theirs = self.source(tuple(self.rng.integers(1, 12, 2)))
        for draw in [self.step] * self.rng.integers(4) + [self.ending]:
            function, (other, twin) = draw(*theirs.shape)
            self.text.append(function.__code__.co_firstlineno)
            ours, theirs = function(ours, other), function(theirs, twin)
        return ours, np.asarray(theirs)


def lazily(like, indices):
    return ct.asarray(indices) + 0 if isinstance(like, ct.Array) else indices


def grouped(x, labels, how):
    if isinstance(x, ct.Array):
        return ct.group_reduce(x, labels, how, size=5).astype("f8")
    empty = np.full(x.shape[1], 0.0 if how in ("sum", "count") else np.nan)
    reduce = getattr(np, how, lambda rows, _: empty + len(rows))
    groups = [x[labels == n].astype("f8") for n in range(5)]
    return np.stack([reduce(rows, 0) if len(rows) else empty for rows in groups])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program(seed):
    drawn = Drawn(seed)
    ours, expected = drawn.program()
    with ExitStack() as stack:
        stack.enter_context(forced_plans(seed) if seed % 3 else forced())
        if seed % 4 == 0:
            stack.enter_context(using_options(compile_seconds=0))
        if seed % 2:  # Slices come in several pieces, and most lines are too long.
            room = mock.patch.object(
                Input, "room_for_entries", return_value=1 + seed % 5
            )
            stack.enter_context(room)
        found = np.asarray(ct.compute(ours))
    (rewritten,) = rewrite([node_of(ours)])
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        defined = interpreted(from_node(rewritten))
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), drawn.text
    scale = 1e-5 * np.abs(np.nan_to_num(expected * 1.0)).max(initial=1)
    for each in (found, defined):
        np.testing.assert_allclose(each, expected, 1e-5, scale, err_msg=str(drawn.text))
