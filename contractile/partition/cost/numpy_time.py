"""The least time that NumPy itself would take for a stage, on whole arrays.

A cost is left out where NumPy may avoid it, and the rates are those of AVX-512 cores.
``python -m benchmarks threshold`` holds the outcome to NumPy's real time.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import groupby
from math import prod

from contractile.ir import astype
from contractile.kernels import formulas
from contractile.kernels.numpy import dots
from contractile.partition.cost import rates
from contractile.partition.lowering.gemm import volume
from contractile.partition.lowering.stage_ir import Op, StageIR, passes_of
from contractile.recipe import DIRECT_POINTS, Axes

# Seconds for each byte: reading it, touching it first, rearranging it inside BLAS,
# gathering it across an array's rows, and mapping it from a cached file.
_READ, _NEW, _PACK, _GATHER, _MAP = 5.5e-11, 1.25e-10, 5.5e-11, 1.8e-10, 3e-11
# Seconds for each multiply-add of plain einsum, and for each run of an inner loop.
_POINT, _RUN = 7e-10, 2e-9
# Seconds for each matrix of a stack. A complex one takes a buffer under a lock.
_MATRIX, _COMPLEX_MATRIX = 1.2e-8, 7e-8
# The best times of BLAS and of ufuncs, over those that the planner counts on.
_BLAS_BEST, _UFUNC_BEST = 0.5, 0.55
# OpenBLAS takes a thread for so many multiply-adds. Memory keeps only a few busy.
_POINTS_A_THREAD, _MEMORY_THREADS = 2**18, 4
_TILE = 8


def numpy_seconds(stage_ir: StageIR, threads: int) -> float:
    mapped = sum(x.nbytes for x in stage_ir.inputs if x.layout.streams)
    return mapped * _MAP + sum(_seconds(stage_ir, x, threads) for x in stage_ir.ops)


def _seconds(stage_ir: StageIR, op: Op, threads: int) -> float:
    operands = dict(zip(op.slots, op.terms, strict=True)).items()
    read = sum(volume(x, op.sizes) * _itemsize(stage_ir, slot) for slot, x in operands)
    made = prod(op.sizes[: op.rank]) * op.dtype.itemsize
    if op.formula is not None:
        return _formula(op, read) + made * (_NEW + _GATHER * _gathers(stage_ir, op))
    one_pass = read * _READ + made * _NEW
    if op.kind != "product":
        return one_pass * (3 if op.kind == "cross" else 1)
    stacked = product_seconds(op, read, made, threads)
    for slot, term in zip(op.slots, op.terms, strict=True):
        # A map's result can be made in any order.
        if slot < len(stage_ir.inputs) or stage_ir.op(slot).formula is None:
            stacked += _copy(op, term)
    if op is stage_ir.ops[-1] and _is_shuffled(op):
        across = all(op.rank - 1 in term for term in op.terms)
        stacked += made * (_READ + _NEW + _GATHER * across)
    looped = op.points * _POINT * (4 if op.dtype.kind == "c" else 1)
    return min(stacked, one_pass + looped)


def _itemsize(stage_ir: StageIR, slot: int) -> int:
    sparse = (
        slot < len(stage_ir.inputs) and stage_ir.inputs[slot].layout.home == "sparse"
    )
    return 0 if sparse else stage_ir.dtype(slot).itemsize


def _gathers(stage_ir: StageIR, op: Op) -> bool:
    """Whether a map must read across an operand's rows."""
    assert op.formula is not None
    if op.reducer is not None:
        return False
    if not op.formula.operations:
        return op.labels[-1:] != stage_ir.results[0].output[-1:]
    return len({x[-1] for x in op.terms if len(x) == op.rank > 0}) > 1


def _formula(op: Op, read: int) -> float:
    assert op.formula is not None
    each = sum(formulas.element_seconds(*x, False) for x in passes_of(op))
    seconds = max(read * _READ, op.points * each * _UFUNC_BEST)
    if op.reducer is None:
        return seconds + op.points / _run(op) * _RUN * len(op.terms)
    if op.reducer.name == "var":  # It makes the deviations, and then their squares.
        seconds += op.points * op.formula.dtype.itemsize * (2 * _READ + _NEW)
    if op.reducer.name == "sum" and dots.is_product(op.formula):
        return seconds  # Plain einsum makes no array between.
    # The values are made before they are combined, which casts them on the way.
    values = (x for call, x in op.formula.operations if call.function is not astype)
    return seconds + op.points * min((x.itemsize for x in values), default=0) * _NEW


def _run(op: Op) -> int:
    """The elements of the last labels, of which each operand has either all or none."""
    held = [[x in term for term in op.terms] for x in range(op.rank)]
    start = max((n + 1 for n, x in enumerate(held) if x != held[-1]), default=0)
    return prod(op.sizes[start:])


def product_seconds(op: Op, read: int, made: int, threads: int) -> float:
    """As a stack of matrices, which take turns. It reads and makes so many bytes."""
    count, m, n = _stack(op)
    wide, real = min(m, n) > 1, op.dtype.kind != "c"
    arithmetic = op.points * rates.multiply_add(op.dtype) * _BLAS_BEST
    arithmetic /= 2 if len(set(op.slots)) == 1 else 1
    memory = read * _READ + made * _NEW
    busy: float = max(1, min(threads, op.points // count // _POINTS_A_THREAD))
    if wide and real and op.points // count <= DIRECT_POINTS:
        busy = 1
    elif wide:  # BLAS also clears the result, and reads it again to add to it.
        memory += read * _PACK + 2 * made * _READ
    if wide and count > 1:  # The threads wait for each other after every matrix.
        busy -= (busy - 1) / 4
    elif wide and real and max(m, n) < _TILE:  # It is one tile, on one thread.
        arithmetic, busy = arithmetic * _TILE**2 / (m * n), 1
    each = _RUN if m == n == 1 else _COMPLEX_MATRIX if wide and not real else _MATRIX
    return arithmetic / busy + memory / min(busy, _MEMORY_THREADS) + count * each


def _stack(op: Op) -> tuple[int, int, int]:
    """How many matrices the result has, and their sides."""
    a, b = ({x for x in term if x < op.rank} for term in op.terms)
    count, m, n = (volume(tuple(x), op.sizes) for x in (a & b, a - b, b - a))
    return count, m, n


def _copy(op: Op, term: Axes) -> float:
    """Of a factor that is no stack of matrices as it lies."""
    a, b = op.terms
    roles = [
        "sum" if x >= op.rank else "stack" if x in a and x in b else "own" for x in term
    ]
    _, *sides = _stack(op)
    nbytes = volume(term, op.sizes) * op.dtype.itemsize
    if roles[-1:] == ["stack"] and max(sides) > 1:
        return nbytes * (_READ + _NEW + _GATHER)
    # With a vector, a loop over the matrices does as well.
    return nbytes * (_READ + _NEW) if min(sides) > 1 and _interleave(roles) else 0.0


def _is_shuffled(op: Op) -> bool:
    """Whether the result's axes are not the stack's, one factor's and the other's."""
    a, b = op.terms
    owners = [(x in a, x in b) for x in range(op.rank)]
    return _interleave([(True, True), *owners])


def _interleave(roles: Sequence[Hashable]) -> bool:
    return len(list(groupby(roles))) > len(set(roles))
