"""Products and sums of sparse matrices in memory, beside SciPy on its one thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import contractile as ct
from benchmarks import comparison
from benchmarks.cases import random
from benchmarks.measure import Side, assert_close, ours, race
from benchmarks.options import Options
from benchmarks.report import Row

# The rows, the columns, and the entries in each row.
_MATRICES = {"counts": (100_000, 3000, 400), "graph": (2_000_000, 2_000_000, 10)}


def rows(options: Options) -> Iterator[Row]:
    for (kind, sizes), form in product(_MATRICES.items(), ("csr", "csc")):
        matrix = _matrix(*sizes, options.scale).asformat(form)
        for name, program in _programs(*matrix.shape).items():
            lazy = program(ct.asarray(matrix), ct.asarray)
            theirs = partial(program, matrix, np.asarray)
            sides = [ours(partial(ct.compute, lazy), options), Side("scipy", theirs)]
            check = partial(assert_close, expected=theirs())
            timings = race(sides, check, options.rounds)
            ratio = timings["scipy"].seconds / timings["contractile"].seconds
            row = {"name": f"{kind} {form} {name}", **comparison.seconds(timings)}
            yield row | {"times as fast": ratio}


def _matrix(height: int, width: int, each: int, scale: float) -> Any:
    from scipy.sparse import csr_array

    height, rng = max(2, round(height * scale)), np.random.default_rng(0)
    step = width // each
    columns = rng.integers(0, step, (height, each), "i4")
    columns += np.arange(each, dtype="i4") * step
    starts = np.arange(height + 1, dtype="i4") * each
    arrays = random((height * each,), "float32"), columns.ravel(), starts
    return csr_array(arrays, (height, width))


def _programs(height: int, width: int) -> dict[str, Callable[..., Any]]:
    """Each takes the matrix, and the function that makes an operand of an array."""
    v, w = random((width,), "float32"), random((height,), "float32")
    right, left = random((width, 20), "float32"), random((height, 20), "float32")
    return {
        "matvec": lambda x, array: x @ array(v),
        "transposed matvec": lambda x, array: x.T @ array(w),
        "matmat": lambda x, array: x @ array(right),
        "transposed matmat": lambda x, array: x.T @ array(left),
        "row sums": lambda x, array: x.sum(1),
        "column sums": lambda x, array: x.sum(0),
    }
