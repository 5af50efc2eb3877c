"""A seeded fuzzer of generated code: ``python tests/fuzzing.py FIRST_SEED COUNT``.

A seed chooses a kind of case, a processor and the side on which arrays meet their guard
pages. Each seed is printed before it runs, so the last line names the one that crashed.
LLVM splits vectors that are too wide for the host, so any host runs every processor.
"""

import faulthandler
import sys
import tempfile
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import dask
import formula_cases
import numpy as np
from forcing import all_compiled, coarsened, planning_with
from formula_cases import check_evaluate, check_fold, pick, random_formula, random_shape
from guard_pages import Guards
from programs import random_program

import contractile as ct
from contractile.kernels import Workspace, iterations, slice_loop, workspace
from contractile.kernels.llvm import (
    code_cache,
    folds,
    gemm_calls,
    jit,
    launches,
    ranks,
    transposes,
)
from contractile.kernels.numpy import blocked_loops
from contractile.kernels.processor import Processor
from contractile.worker import accumulators

PROCESSORS = [
    Processor(32, 16, multiplies=True),
    Processor(64, 32, multiplies=True),
    Processor(32, 16, multiplies=False),  # Its products call BLAS.
]
DTYPES = [np.dtype(x) for x in "?bBhHiIlLffffddddFD"]
LENGTHS = (1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 31, 33, 64, 70, 131)


def formula(rng, guards):
    shape = random_shape(rng, LENGTHS, 20_000)
    check_evaluate(rng, random_formula(rng, DTYPES, 6), shape, compiled=True)


def reduction(
    rng, guards, names=("sum", "sum", "min", "max", "var", "argmin", "argmax")
):
    shape = random_shape(rng, LENGTHS, 20_000)
    check_fold(rng, random_formula(rng, DTYPES, 4), shape, names, True, most=2)


def rank(rng, guards):
    reduction(rng, guards, ("topk", "argtopk"))


def transpose(rng, guards):
    shape = [pick(rng, LENGTHS[3:]) for _ in range(2)] + [2, 3][: rng.integers(3)]
    values = rng.integers(-100, 100, shape).astype(pick(rng, DTYPES))
    source = formula_cases.oddly_laid(rng, values)
    order = rng.permutation(len(shape))
    room = guards.zeros([shape[n] + pick(rng, [0, 0, 3]) for n in order], values.dtype)
    out = guards.copy(room.transpose(np.argsort(order))[*map(slice, shape)])
    formula_cases.executor(compiled=True).copy(out, source)
    np.testing.assert_array_equal(out, values)


def product(rng, guards):
    dtype = np.dtype(pick(rng, "fdFD"))

    def matrices(stack, rows, columns):
        """Return whole numbers that lie by rows or by columns, perhaps with gaps."""
        turned = rng.random() < 0.5
        height, width = (columns, rows) if turned else (rows, columns)
        shape = (2, *stack, height, width + pick(rng, [0, 0, 1, 5]))
        real, imaginary = rng.integers(-4, 5, shape)
        values = (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)
        return guards.copy(values[..., :width].mT if turned else values[..., :width])

    m, n, k = (pick(rng, LENGTHS) for _ in range(3))
    stacks = pick(rng, [((), (), ()), ((3,), (1,), (3,)), ((2, 1), (2, 3), (2, 3))])
    alike, add = rng.random() < 0.25, rng.random() < 0.4
    a = matrices(stacks[2 if alike else 0], m, k)
    b = a.mT if alike else matrices(stacks[1], k, n)
    out = matrices(stacks[2], m, b.shape[-1])
    expected = np.einsum("...ik,...kj->...ij", a, b) + add * out
    gemm_calls.multiply(a, b, out, add, Workspace(), alike)
    np.testing.assert_array_equal(out, expected, strict=True)


def program(rng, guards):
    """Run a whole program with its calls captured and replayed, and again without."""
    drawn = random_program(int(rng.integers(2**32)), [3, 40, 64], 10**5)
    results = drawn([ct.asarray(guards.copy(x)) for x in drawn.inputs])
    panel, side = pick(rng, [20, 64]), pick(rng, [1, 3, 7])

    def lengths(sizes):
        cut = (coarsened([min(n, x) for n in sizes], sizes, 400) for x in (panel, side))
        return tuple(sizes), *cut

    def uncaptured(here, recorder):
        return iterations.Iterations(here, None)

    with all_compiled(), planning_with(lengths):
        captured = ct.compute(*results)
        with mock.patch.object(slice_loop, "Iterations", uncaptured):
            direct = ct.compute(*results)
    drawn.check(captured)
    for ours, theirs in zip(captured, direct, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


KINDS = [formula, reduction, rank, transpose, product, reduction, program]


def forget_launches():
    plans = (launches.plan_launch, gemm_calls._plan, ranks._plan, transposes._plan)
    for cache in (*plans, blocked_loops.plan_blocked_loop):
        cache.cache_clear()


@contextmanager
def setting(processor, guards, small_blocks):
    """Generate code for that processor, and guard the arrays that kernels allocate."""
    oddly_laid = formula_cases.oddly_laid
    changes = [
        (jit, "PROCESSOR", processor),
        (formula_cases, "oddly_laid", lambda *x: guards.copy(oddly_laid(*x))),
        (workspace, "allocate", guards.zeros),
        (accumulators, "allocate", guards.zeros),
    ]
    if small_blocks:  # Small arrays then take the paths of large ones.
        changes += [
            (launches, "_PIECE_BYTES", 8192),
            (blocked_loops, "BUFFER_BYTES", 8192),
            (folds, "_VISITS", 2),
            (gemm_calls, "BLOCK_TERMS", 40),
            (gemm_calls, "BLOCK_BYTES", 2**14),
        ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        forget_launches()
        stack.callback(forget_launches)
        yield


def run(seed):
    # The two lists' lengths have no common factor, so all pairs come in turn.
    kind, processor = KINDS[seed % len(KINDS)], PROCESSORS[seed % len(PROCESSORS)]
    print(seed, kind.__name__, processor, flush=True)
    rng = np.random.default_rng(seed)
    guards = Guards(at_end=rng.random() < 0.7)
    with setting(processor, guards, small_blocks=rng.random() < 0.5):
        kind(rng, guards)
    guards.check()


if __name__ == "__main__":
    faulthandler.enable()
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        # The fuzzer's loops would push the user's own out of the cache.
        code_cache.keep_in(folder)
        dask.config.set({"contractile.cache": folder})
        for seed in range(first, first + count):
            run(seed)
