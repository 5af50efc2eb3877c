"""A stack of matrix products as one compiled call, to register tiles or to BLAS."""

from __future__ import annotations

from array import array
from functools import cache, lru_cache
from itertools import takewhile
from math import prod
from typing import NamedTuple

import numpy as np

from contractile.contraction import Shape
from contractile.kernels.command_buffers import AT_ONCE, Native, NeedsPythonError, Queue
from contractile.kernels.llvm import blas, rates, register_tiles
from contractile.kernels.llvm.frames import stacked
from contractile.kernels.llvm.loading import compiled, processor
from contractile.kernels.llvm.register_tiles import BLOCK_TERMS, RegisterTile
from contractile.kernels.numpy import long_products
from contractile.kernels.numpy.long_products import COLUMNS, ROWS, TERMS
from contractile.kernels.numpy.pieces import Laid, layouts, plan_walk
from contractile.kernels.workspace import Workspace
from contractile.recipe import drifts

BLOCK_BYTES = 2**19
"""The bytes of a packed block of the right factor, which must fit in the L2 cache.

Without AVX-512, half as many are used.
"""
ROOM_BYTES = BLOCK_BYTES + 64 * BLOCK_TERMS
_MOST_ROWS = 8  # Each row takes a register for its address.
_LONGEST_SIDE = 512
_STREAMS = 32  # The streams of memory that the processor can prefetch at once.
_FEW_ROWS = 64
_LARGEST_INTEGER = 2**31 - 1


class _Matrices(NamedTuple):
    m: int
    n: int
    k: int
    a: Shape
    b: Shape
    c: Shape
    """The row stride and the column stride of each matrix."""
    swapped: bool = False

    @property
    def transposed(self) -> _Matrices:
        m, n, k, a, b, c, swapped = self
        return _Matrices(n, m, k, b[::-1], a[::-1], c[::-1], not swapped)


class _Call(NamedTuple):
    function: Native
    swapped: bool
    packs: bool
    given: list[int]


def multiply(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    add: bool,
    workspace: Workspace,
    alike: bool = False,
    queue: Queue = AT_ONCE,
) -> None:
    """Write or add ``a @ b`` into ``out``. All have one dtype and rank.

    Factors that are ``alike`` come from one array, and may be each other's transpose.
    """
    alike = alike and not add and a.ctypes.data == b.ctypes.data
    symmetric = alike and layouts(a) == layouts(b.mT)
    if not long_products.is_long(a, out):
        _multiply_at_once(a, b, out, add, workspace, symmetric, queue)
        return
    if queue.defers:  # A command buffer could not tell how the parts' addresses move.
        raise NeedsPythonError
    # Splitting only the sum keeps a symmetric result symmetric after each part.
    cut = (TERMS,) if symmetric else (ROWS, COLUMNS, TERMS)
    for part in long_products.parts(a, b, out, cut, symmetric):
        adds = add or part.terms.start > 0
        _multiply_at_once(part.a, part.b, part.out, adds, workspace, symmetric, queue)


def _multiply_at_once(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    add: bool,
    workspace: Workspace,
    symmetric: bool,
    queue: Queue,
) -> None:
    call = _plan(layouts(a, b, out), out.dtype, symmetric)
    arrays = [b, a, out] if call.swapped else [a, b, out]
    origins = [x.ctypes.data for x in arrays]
    if call.packs:
        origins.append(workspace.take("packed", (ROOM_BYTES,), np.uint8).ctypes.data)
    queue.call(call.function, [add, *origins, *call.given], origins)


@lru_cache(maxsize=1024)
def _plan(laid: tuple[Laid, ...], dtype: np.dtype, symmetric: bool) -> _Call:
    item = dtype.itemsize
    each = _matrices_of(laid, item)
    m, n, k = each[:3]
    walk = plan_walk(tuple((shape[:-2], steps[:-2]) for shape, steps in laid), ())
    depth, (size, _, fast) = len(walk.shape), processor()

    def uses(way: _Matrices) -> int:
        loops = [*zip(walk.shape, walk.strides[not way.swapped], strict=True)]
        return prod(n for n, _ in takewhile(lambda x: not x[1], reversed(loops)))

    def seconds(way: _Matrices) -> float:
        dense = way.a[1] == item, way.b[1] == item, way.c[1] == item
        return tile_seconds(way[:3], dense, uses(way), dtype, size)

    tiled = fast and suits_tiles(m, n, k, symmetric, dtype, size)
    call = None if tiled else _by_blas(each, dtype, depth, symmetric)
    if call is None:
        each = min(each, each.transposed, key=seconds)
        call = _by_tiles(each, dtype, depth, uses(each), symmetric)
    a, b, c = walk.strides
    stack = stacked(walk.shape, *((b, a) if call.swapped else (a, b)), c)
    return call._replace(given=call.given + stack)


def _matrices_of(laid: tuple[Laid, ...], item: int) -> _Matrices:
    (m, k), (_, n), _ = (shape[-2:] for shape, _ in laid)
    a, b, c = (
        tuple(step if length > 1 else item for length, step in zip(*x, strict=True))
        for x in laid
    )
    return _Matrices(m, n, k, a[-2:], b[-2:], c[-2:])


def suits_tiles(
    m: int, n: int, k: int, symmetric: bool, dtype: np.dtype, register: int
) -> bool:
    """Tell whether the generated product beats BLAS for matrices of these sides.

    BLAS is faster with a vector, and as fast on large matrices, except for double
    complex ones on AVX-512. For a symmetric result BLAS packs as much for half the
    work, so the matrices must be twice as large before it catches up.
    """
    gains = dtype.char == "D" and register == 64
    return min(m, n) > 1 and (gains or min(m, n, k) <= _LONGEST_SIDE * (1 + symmetric))


def tile_seconds(
    sides: Shape,
    dense: tuple[bool, ...],
    uses: int,
    dtype: np.dtype,
    register: int,
    far: bool = True,
) -> float:
    """Return the time of one generated product.

    ``dense`` says which matrices have contiguous rows, and ``uses`` how many
    consecutive products share the right factor. ``far`` says whether the left factor
    may be outside the cache, which adds only a penalty for strided reads.
    """
    (m, n, k), item = sides, dtype.itemsize
    whole, rest = divmod(n * item, register)
    row = whole * register + (max(32, register_tiles.padded(rest)) if rest else 0)
    height = m if m <= 4 else m + 2
    seconds = height * k * (row + 4) * (1 + (dtype.kind == "c")) * rates.TILE_MULTIPLY
    if not dense[0]:
        seconds = 1.1 * seconds + m * k * item * rates.TILE_STRIDE * (
            far and k > _STREAMS
        )
    seconds += k * row * (rates.TILE_PACK if dense[1] else 3 * rates.TILE_PACK) / uses
    storing = row * rates.TILE_PACK if dense[2] else n * rates.TILE_SCATTER
    return seconds + rates.TILE_CALL + m * storing * -(-k // BLOCK_TERMS)


def _by_tiles(
    each: _Matrices, dtype: np.dtype, depth: int, uses: int, symmetric: bool
) -> _Call:
    """Plan a generated product. ``uses`` products in a row share the right factor."""
    m, n, k, a, b, c, swapped = each
    item, parts, (size, registers, _) = (
        dtype.itemsize,
        1 + (dtype.kind == "c"),
        processor(),
    )
    lanes = size // item
    vectors = -(-n // lanes)
    usual = (5 - parts) if registers > 16 else 2
    width = 0 if vectors <= max(usual, 4 - parts) else usual * lanes
    vectors = usual if width else vectors
    most = min(_MOST_ROWS, (registers - vectors - 1) // (vectors * parts))
    # A tile of fewer rows may leave fewer over, but loads more per multiplication.
    height = min(range(1, most + 1), key=lambda x: -(-m // x) * (x + 1.0))
    height = height if m <= 8 * most else most
    rest = n % width if width else n
    whole = register_tiles.padded(rest % lanes or 1) == (rest % lanes or 1)
    packing = "rows" if b[1] == item else "columns" if b[0] == item else "elements"
    compact = whole and not width and b[0] == n * item
    if packing == "rows" and (m * uses <= 2 * height or (compact and m * uses <= 64)):
        packing = "none"
    dense = a[1] == item, c[1] == item
    half = symmetric and 0 < width < n
    # With narrow registers, copying the left factor pays only if its columns compete
    # for the same cache sets.
    crowded = item > 8 or size == 64 or a[1] % 2048 == 0
    gathers = crowded and a[0] == item != a[1] and 0 < 2 * width <= n
    tiling = RegisterTile(
        dtype,
        height,
        width,
        rest,
        packing,  # type: ignore[arg-type]
        dense,
        depth,
        half,
        gathers,
    )
    terms = BLOCK_TERMS
    if not drifts(k, dtype):  # Else adding more blocks would lose digits.
        if b[1] == item and m * uses <= _FEW_ROWS:
            # A right factor that serves few rows is fetched in few long runs.
            terms = _STREAMS * (1 if m * uses <= _FEW_ROWS // 4 else 2)
        elif gathers and size == 64:  # More panels then repay each copy.
            terms //= 2
    terms = -(-k // -(-k // terms))
    block = BLOCK_BYTES * size // 64
    columns = max(1, block // (terms * item * width)) * width if width else n
    given = [m, n, k, columns, terms, *a, *b, *c]
    return _Call(compiled(register_tiles.assembly, tiling), swapped, True, given)


def _by_blas(
    each: _Matrices, dtype: np.dtype, depth: int, symmetric: bool
) -> _Call | None:
    """Return a call of BLAS, or None if the routine is missing or fails its check."""
    vector = 1 in (each.m, each.n)
    if not _blas_works(dtype, depth, vector, symmetric and not vector):
        return None
    return _call_of_blas(each, dtype, depth, symmetric)


@cache
def _blas_works(dtype: np.dtype, depth: int, vector: bool, symmetric: bool) -> bool:
    """Check that a BLAS routine writes, and then adds, a small product correctly.

    Routines are found by name alone, and a library may use a name for something else.
    """
    values = np.arange(1, 21) * (1 - 2j if dtype.kind == "c" else 1)
    a = values[:12].reshape(3, 4).astype(dtype)
    b = a.T if symmetric else values[12:].reshape(4, 2)[:, : 2 - vector].astype(dtype)
    expected = np.einsum("ik,kj->ij", a, b)
    out = np.ones_like(expected, order="C")
    each = _matrices_of(layouts(a, b, out), dtype.itemsize)
    if (call := _call_of_blas(each, dtype, depth, symmetric)) is None:
        return False
    origins = [x.ctypes.data for x in ([b, a, out] if call.swapped else [a, b, out])]
    stack = stacked([1] * depth, *[[0] * depth] * 3)
    for add in (False, True):
        call.function(array("q", [add, *origins, *call.given, *stack]))
    return np.array_equal(out, 2 * expected)


def _call_of_blas(
    each: _Matrices, dtype: np.dtype, depth: int, symmetric: bool
) -> _Call | None:
    item = dtype.itemsize
    if each.m == 1 or (each.n > 1 and each.c[1] != item):
        each = each.transposed
    m, n, k, a, b, c, swapped = each

    def lying(rows: int, columns: int, strides: Shape) -> tuple[int, int]:
        down, across = (step // item for step in strides)
        if across == 1 and (rows == 1 or down >= columns):
            return blas.PLAIN, max(down, columns)
        return blas.TRANSPOSED, max(across, rows)

    left, leading = lying(m, k, a)
    if n == 1:
        name, sides = "gemv", [m, k] if left == blas.PLAIN else [k, m]
        given = [left, *sides, leading, b[0] // item, c[0] // item]
    elif symmetric:
        name, given = "syrk", [blas.UPPER, left, n, k, leading, max(c[0] // item, n)]
    else:
        name, (right, other) = "gemm", lying(k, n, b)
        given = [left, right, m, n, k, leading, other, max(c[0] // item, n)]
    found = blas.find(name, dtype)
    if found is None or (found[1] == "i32" and max(given) > _LARGEST_INTEGER):
        return None
    function = compiled(blas.assembly, blas.Routine(name, dtype, found[1], depth))
    return _Call(function, swapped, False, [found[0], blas.ROW_MAJOR, *given])
