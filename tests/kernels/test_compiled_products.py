"""Generated matrix products, and calls of BLAS from compiled code."""

import ctypes
from unittest import mock

import numpy as np
import pytest
from strategies import assert_same

from contractile.kernels import Workspace
from contractile.kernels.llvm import blas, gemm_calls, jit
from contractile.kernels.processor import Processor

SIDES = [1, 2, 3, 7, 8, 13, 16, 33, 70, 150]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(gemm_calls, "BLOCK_TERMS", 40)
    monkeypatch.setattr(gemm_calls, "BLOCK_BYTES", 2**14)
    forget_calls()
    yield
    forget_calls()


def forget_calls():
    gemm_calls._plan.cache_clear()
    gemm_calls._blas_works.cache_clear()


def laid_out(rng, shape, dtype):
    """In a larger array, by rows or by columns, of which a view is also given."""
    turned = rng.random() < 0.5
    *stack, rows, columns = (*shape[:-2], *shape[-2:][:: -1 if turned else 1])
    around = rng.integers(-4, 5, (2, *stack, rows + 1, columns + rng.choice([0, 3])))
    around = (around[0] + 1j * around[1] if dtype in "FD" else around[0]).astype(dtype)
    view = around[..., :rows, :columns]
    return around, view.mT if turned else view


def check(seed):
    rng = np.random.default_rng(seed)
    (m, n, k), dtype, add = rng.choice(SIDES, 3), "fdFD"[seed % 4], seed % 3 == 0
    stacks = [((), (), ()), ((3,), (1,), (3,)), ((2, 1), (2, 3), (2, 3))][
        rng.integers(3)
    ]
    (_, a), (_, b), (around, out) = (
        laid_out(rng, (*stack, *sides), dtype)
        for stack, sides in zip(stacks, [(m, k), (k, n), (m, n)], strict=True)
    )
    before, old = around.copy(), out.copy()
    gemm_calls.multiply(a, b, out, add, Workspace())
    assert_same(out, np.einsum("...ik,...kj->...ij", a, b) + old * add)
    out[...] = old
    assert_same(around, before)


@pytest.mark.parametrize("first", [0, 12])
@pytest.mark.parametrize(
    "processor", [Processor(32, 16, True), Processor(64, 32, True)], ids=["256", "512"]
)
def test_tiles_for_either_width_of_register(processor, first):
    with mock.patch.object(jit, "PROCESSOR", processor):
        for seed in range(first, first + 12):
            check(seed + processor.registers * 100)


def test_blas_on_other_processors():
    with (
        mock.patch.object(jit, "PROCESSOR", Processor(32, 16, False)),
        mock.patch.object(gemm_calls, "_by_tiles", side_effect=AssertionError),
    ):
        for seed in range(150):
            check(seed)


def test_tiles_stand_in_for_a_blas_that_cannot_be_found():
    a, b, out = np.arange(12.0).reshape(3, 4), np.ones((4, 1)), np.empty((3, 1))
    with mock.patch.object(blas, "find", return_value=None):
        gemm_calls.multiply(a, b, out, False, Workspace())
    assert_same(out, a @ b)


def test_tiles_stand_in_for_a_blas_that_gives_wrong_values():
    a, b, out = np.arange(12.0).reshape(3, 4), np.ones((4, 5)), np.zeros((3, 5))
    # The C library's getpid ignores its arguments, and so writes no result.
    idle = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value
    with (
        mock.patch.object(jit, "PROCESSOR", Processor(32, 16, False)),
        mock.patch.object(blas, "find", return_value=(idle, "i64")),
    ):
        gemm_calls.multiply(a, b, out, False, Workspace())
    assert_same(out, a @ b)


def test_what_is_not_finite_stays_in_its_row_and_column():
    a, b, out = np.ones((11, 5)), np.ones((5, 13)), np.full((11, 13), np.nan)
    a[10, 1], b[2, 12] = np.inf, np.nan
    gemm_calls.multiply(a, b, out, False, Workspace())
    with np.errstate(all="ignore"):
        assert_same(out, np.einsum("ik,kj->ij", a, b))


@pytest.mark.parametrize("dtype", "fdFD")
@pytest.mark.parametrize(
    "processor",
    [Processor(32, 16, False), Processor(32, 16, True), Processor(64, 32, True)],
    ids=["BLAS", "256", "512"],
)
def test_a_matrix_times_its_transpose(processor, dtype):
    sides = [(1, 9), (5, 9), (49, 9), (70, 9), (70, 9), (128, 90), (230, 90)]
    for seed, (side, terms) in enumerate(sides):
        rng = np.random.default_rng(seed)
        _, a = laid_out(rng, (2, side, terms), dtype)
        around, out = laid_out(rng, (2, side, side), dtype)
        before, old = around.copy(), out.copy()
        with mock.patch.object(jit, "PROCESSOR", processor):
            gemm_calls.multiply(a, a.mT, out, False, Workspace(), alike=True)
        assert_same(out, np.einsum("bik,bjk->bij", a, a))
        out[...] = old
        assert_same(around, before)


@pytest.mark.parametrize("dtype", "fdFD")
@pytest.mark.parametrize("rows", [1024, 1021, 101])
def test_a_left_factor_whose_columns_lie_pages_apart(dtype, rows):
    values = np.random.default_rng(rows).integers(-4, 5, (2, 90, 1024))
    x = (values[0] + 1j * values[1] if dtype in "FD" else values[0]).astype(dtype)
    a, b = x[:, :rows].T, x[:, 100:170].copy()
    out = np.ones((rows, 70), dtype)
    with (
        mock.patch.object(jit, "PROCESSOR", Processor(32, 16, True)),
        mock.patch.object(
            gemm_calls, "RegisterTile", wraps=gemm_calls.RegisterTile
        ) as tiling,
    ):
        gemm_calls.multiply(a, b, out, True, Workspace())
    assert_same(out, a @ b + 1)
    assert tiling.call_args.args[-1], "it gathers"
