"""One step on one slice: which kernel, which matrices, and what must be copied."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from contractile.kernels.llvm.gemm_calls import ROOM_BYTES, suits_tiles, tile_seconds
from contractile.partition.cost import rates
from contractile.recipe import (
    Axes,
    Kernel,
    Matrices,
    drifts,
    needs_blocks,
    strip_height,
    with_padding,
    worth_copying,
)

Lengths = Sequence[int]

_TINY_SIDE = 8
_UNROLLED_SIDE = 16
_MOST_UNROLLED = 512
_CACHE_BYTES = 2**20
BLAS_BUFFERS = 34 * 2**20
"""The most bytes that BLAS itself holds for one thread."""


class Lying(NamedTuple):
    """How a slice lies in memory. Labels of length 1 are left out."""

    runs: tuple[Axes, ...]
    """Its labels from slowest to fastest, grouped where they merge into one axis."""
    unit: bool
    """Whether the fastest label steps from one element to the next."""


class Lowered(NamedTuple):
    seconds: float
    kernel: Kernel
    matrices: Matrices | None
    buffers: tuple[int, ...]
    """The bytes of its copy of each input, of the result, and of all else."""
    copies: tuple[float, ...] = (0.0, 0.0)
    """Seconds to copy each input, paid only when that input has changed."""
    compiled: bool = False


class Means(NamedTuple):
    compiled: bool
    strips: bool
    symmetric: bool
    """Whether it is a matrix times its transpose, of which BLAS copies one half."""


class _Option(NamedTuple):
    matrices: Matrices
    copied: tuple[bool, ...]
    runs: tuple[Axes, ...]
    """For each array, the labels of one inner loop of its copy, or of a view's run."""
    transposed: tuple[bool, ...]


def volume(term: Axes, lengths: Lengths) -> int:
    total = 1
    for label in term:
        total *= lengths[label]
    return total


def lying(order: Axes, lengths: Lengths, held: Lengths) -> Lying:
    """A slice of ``lengths`` out of a dense array whose lengths are ``held``."""
    runs: list[Axes] = []
    joined = False
    for label in order:
        length = lengths[label]
        if length > 1:
            if joined and length >= held[label]:
                runs[-1] += (label,)
            else:
                runs.append((label,))
            joined = True
        elif held[label] > 1:
            joined = False
    return Lying(tuple(runs), joined or not runs)


def lower(
    arrays: Sequence[Lying],
    lengths: Lengths,
    dtype: np.dtype,
    means: Means,
) -> Lowered:
    """The cheapest way from the first two ``arrays`` to the third."""
    terms = [sum(array.runs, ()) for array in arrays]
    sizes = [volume(term, lengths) for term in terms]
    options, compiled = _options(*arrays), means.compiled
    if not compiled and dtype.char in "fdFD":
        options += _with_looped_sums(*arrays)
    found = [_products(x, sizes, lengths, dtype, means) for x in options]
    if compiled and (loop := _generated(arrays, sizes, lengths, dtype)):
        found.append(loop)
    # NumPy's loops keep running sums.
    if not (found and (compiled or drifts(prod(lengths) // sizes[2], dtype))):
        found.insert(0, _loop(arrays, sizes, lengths, dtype))
    return min(found, key=lambda x: x.seconds + sum(x.copies))


def inner_loop(
    arrays: Sequence[Lying], lengths: Lengths, item: int
) -> tuple[int, float]:
    """The length of a loop along the largest array, and the seconds for each element
    that it loses on the arrays that it crosses."""
    terms = [sum(array.runs, ()) for array in arrays]
    sizes = [volume(term, lengths) for term in terms]
    runs = arrays[sizes.index(max(sizes))].runs
    run: Axes = runs[-1] if runs else ()
    lost = 0.0
    for array, term, size in zip(arrays, terms, sizes, strict=True):
        if run and run[-1] in term:
            theirs = next(each for each in array.runs if run[-1] in each)
            run = _common_end(run, theirs[: theirs.index(run[-1]) + 1])
            if run[-1] != term[-1] or not array.unit:
                lost += rates.LOOP_ELEMENT + 32 * rates.reach(size * item)
        elif run:
            met = [n for n, label in enumerate(run) if label in term]
            run = run[met[-1] + 1 :] if met else run
    return volume(run, lengths), lost


def _loop(
    arrays: Sequence[Lying], sizes: list[int], lengths: Lengths, dtype: np.dtype
) -> Lowered:
    """NumPy's own loops."""
    stage_ir = prod(lengths)
    run, lost = inner_loop(arrays, lengths, dtype.itemsize)
    element = rates.LOOP_ELEMENT * (6 if dtype.kind == "c" else 1) + lost
    start = rates.EINSUM_RUN if stage_ir > sizes[-1] else rates.SHORT_RUN
    if stage_ir > max(sizes):  # einsum then goes through its buffers.
        start *= 4
    # Its buffers for casting and gathering hold 8192 elements of each array.
    spare = 3 * min(stage_ir, 8192) * dtype.itemsize
    return Lowered(stage_ir * (element + start / run), "loop", None, (0, 0, 0, spare))


def _generated(
    arrays: Sequence[Lying], sizes: list[int], lengths: Lengths, dtype: np.dtype
) -> Lowered | None:
    """A generated loop, if each element is used only a few times or only once."""
    stage_ir = prod(lengths)
    unrolled = prod(n for n in lengths if n <= _UNROLLED_SIDE)
    once = stage_ir == max(sizes)
    terms = [sum(array.runs, ()) for array in arrays]
    long = [x for x, n in enumerate(lengths) if n > _UNROLLED_SIDE]
    largest = terms[sizes.index(max(sizes))]
    if not once and (unrolled > _MOST_UNROLLED or not set(long) <= set(largest)):
        return None
    fastest = [lengths[term[-1]] for term in terms if term]
    run, lost = inner_loop(arrays, lengths, dtype.itemsize)
    lanes = min(run, max(1, 16 // dtype.itemsize))
    if max(fastest, default=1) <= _UNROLLED_SIDE:
        lanes, lost = lanes if run >= 8 else 1, 0.0
    element = rates.GENERATED_PRODUCT * (2 if dtype.kind == "c" else 1) / lanes + lost
    seconds = stage_ir * (element + rates.GENERATED_RUN / max(run, unrolled))
    for term, other, size in zip(terms, terms[1::-1], sizes, strict=False):
        # A factor is gone through again for each value of a label that it lacks.
        if lacked := [n for n, label in enumerate(other) if label not in term]:
            between = size // volume(other[: lacked[0]], lengths) * dtype.itemsize
            if stage_ir <= _UNROLLED_SIDE * size:  # The loop goes a piece at a time.
                between = min(between, _CACHE_BYTES)
            elif not once and size * dtype.itemsize > _CACHE_BYTES:
                return None
            seconds += (stage_ir - size) * dtype.itemsize * rates.reach(between)
    return Lowered(seconds, "generated", None, (0, 0, 0, 2**18), (), True)


def _products(
    option: _Option,
    sizes: list[int],
    lengths: Lengths,
    dtype: np.dtype,
    means: Means,
) -> Lowered:
    groups, item = option.matrices, dtype.itemsize
    compiled, strips, symmetric = means
    count = volume(groups.loops, lengths)
    m, n = volume(groups.rows, lengths), volume(groups.columns, lengths)
    k = volume(groups.inner, lengths)
    kernel: Kernel = "matmul"
    spare, compiled = 0, compiled and not needs_blocks(m, n, k, dtype)
    register = 64 if strips else 32
    if compiled and suits_tiles(m, n, k, symmetric, dtype, register):
        kernel, spare = "tiles", ROOM_BYTES
        each = _in_tiles(option, count, (m, n, k), sizes, dtype, register)
    elif dtype.kind in "iu" and max(m, n, k) <= _TINY_SIDE:
        kernel, each = "tiny", 5e-9 + m * n * k * 6e-10
    elif m == 1 or n == 1:
        # BLAS reads several of a matrix's runs at once, but is slow to start each.
        along = option.runs[n > 1][-1:] == groups.inner[-1:]
        each = rates.BLAS_CALL / 3 + (m * n if along else k) * rates.SHORT_RUN
        each += m * n * k * item * rates.READ_BYTE / (2 if m * n > 1 else 1)
        spare = min(2 * max(m, n, k) * item, BLAS_BUFFERS)
    else:
        each = rates.BLAS_CALL if strips else rates.LOCKING_BLAS_CALL
        each += (m + 2) * (n + 2) * k * rates.multiply_add(dtype)
        packing = ((m + n) * k * rates.PACK_BYTE + m * n * rates.READ_BYTE) * item
        # BLAS clears the result and then adds to it, in two passes.
        packing += m * n * item * rates.reach(m * n * item)
        panels = (max(m, n) + min(m, n, 1024)) * min(k, 512) * max(item, 8)
        spare = min(panels + 2**17, BLAS_BUFFERS)
        if strips and not compiled and strip_height(k, min(m, n), dtype):
            saved, small_copy = _in_strips(option, sizes, m, n)
            # Nothing fetches the result ahead of the direct kernel.
            waiting = m * n * item * rates.reach(sizes[2] * item) / 2
            packing += saved * (waiting - packing)
            spare += small_copy * item
        each += packing
    if symmetric and min(m, n) > 1 and kernel != "tiny":
        each += m * n * 2 * rates.TRANSPOSE_ELEMENT
    seconds = count * each
    if count * m * n > sizes[2]:  # The products are made apart, and then added.
        seconds += count * (rates.SHORT_RUN + m * n * rates.LOOP_ELEMENT)
        spare += count * m * n * item
    spare += 2**19 * (drifts(k, dtype) and not compiled)  # the sums of its blocks
    if dtype.kind in "biu" and kernel == "matmul":
        seconds += 3 * rates.PYTHON
        seconds += sum(size * (1e-9 + 16 * rates.reach(8 * size)) for size in sizes)
        spare += 16 * sum(sizes)
    copies, buffers = [], []
    for size, used, copied, run, transposed in zip(
        sizes, (m * k, k * n, m * n), *option[1:], strict=True
    ):
        nbytes = size * item
        far, length = rates.reach(nbytes), volume(run, lengths)
        # Tiles read a factor as they go, even one that has not changed.
        seconds += (
            (count * used - size * (0.5 if kernel == "tiles" else 1)) * item * far
        )
        buffers.append(nbytes if copied else 0)
        if copied:
            start = rates.GENERATED_RUN if compiled else rates.SHORT_RUN
            element = item * (rates.COPY_BYTE + 2 * far) + start / length
            element += transposed * (rates.TRANSPOSE_ELEMENT + item * far)
            copies.append(rates.PYTHON / (1 + 9 * compiled) + size * element)
        else:
            seconds += size * far * rates.SCATTER / length
            copies.append(0.0)
    seconds += copies.pop()
    buffers[-1] = with_padding(buffers[-1])
    return Lowered(seconds, kernel, groups, (*buffers, spare), tuple(copies), compiled)


def _in_tiles(
    option: _Option,
    count: int,
    sides: tuple[int, int, int],
    sizes: list[int],
    dtype: np.dtype,
    register_bytes: int,
) -> float:
    """One product by the generated kernel, whichever way round is the faster."""
    (_, rows, columns, _), k = option.matrices, sides[2]
    fastest = [run[-1:] for run in option.runs]
    ways = []
    for left, (m, n), across in ((0, sides[:2], columns), (1, sides[1::-1], rows)):
        along = across[-1:]
        dense = (
            fastest[left] == option.matrices.inner[-1:],
            fastest[1 - left] == along,
            fastest[2] == along,
        )
        uses = count * k * n // sizes[1 - left]
        far = sizes[left] * dtype.itemsize > _CACHE_BYTES
        ways.append(tile_seconds((m, n, k), dense, uses, dtype, register_bytes, far))
    return min(ways)


def _in_strips(option: _Option, sizes: list[int], m: int, n: int) -> tuple[float, int]:
    """The share of BLAS's rearranging that strips save, and the elements they copy."""
    groups = option.matrices
    tall, small, side = (0, 1, groups.columns) if m >= n else (1, 0, groups.rows)
    copied = sizes[small] if worth_copying(sizes[small], sizes[tall]) else 0
    dense = option.runs[small][-len(groups.inner + side) :] == groups.inner + side
    if not (dense or copied):
        return 0.0, 0
    if option.runs[2][-1:] == side[-1:]:
        return 0.75, copied
    # A result written column by column gains only if it is narrow.
    gains = min(m, n) <= 64 and option.runs[tall][-1:] == groups.inner[-1:]
    return 0.5 * gains, copied


@lru_cache(4096)
def _options(a: Lying, b: Lying, c: Lying) -> tuple[_Option, ...]:
    """For each choice of arrays to copy, the largest matrices that the rest allow."""
    arrays = (a, b, c)
    terms = [sum(array.runs, ()) for array in arrays]
    in_a, in_b, in_c = map(set, terms)
    inner = in_a & in_b - in_c
    if not inner:
        return ()
    sides = (
        ((0, 2), in_a & in_c - in_b),
        ((1, 2), in_b & in_c - in_a),
        ((0, 1), inner),
    )
    groups = [_groups(arrays, terms, pair, labels) for pair, labels in sides]
    found: dict[Matrices, _Option] = {}
    for copied in product((False, True), repeat=3):
        choices = [
            each[copied[first], copied[second]]
            for each, ((first, second), _) in zip(groups, sides, strict=True)
        ]
        for rows, columns, summed in product(*choices):
            if len(summed) < len(inner):
                continue
            held = ((rows, summed), (summed, columns), (rows, columns))
            viewed = [_is_view(x, *pair) for x, pair in zip(arrays, held, strict=True)]
            if all(map(max, viewed, copied)):
                loops = tuple(x for x in terms[2] if x not in rows + columns)
                matrices = Matrices(loops, rows, columns, summed)
                if matrices not in found:
                    found[matrices] = _option(matrices, arrays, held, viewed)
                if all(viewed) and len(loops) == len(in_a & in_b & in_c):
                    return (found[matrices],)  # No copy could give larger ones.
    return tuple(found.values())


def _with_looped_sums(*arrays: Lying) -> tuple[_Option, ...]:
    """A product with a vector would not repay a copy that joins its summed axes."""
    terms = [sum(array.runs, ()) for array in arrays]
    small, large = sorted(terms[:2], key=len)
    summed = [x for x in large if x not in terms[2]]
    if len(summed) < 2 or not set(summed) <= set(small) <= set(large):
        return ()
    last = _pieces(arrays[terms.index(large)].runs, set(summed))[-1]
    looped = tuple(x for x in summed if x not in last)
    if not looped:
        return ()
    kept = Lying((looped, *arrays[2].runs), arrays[2].unit)
    return tuple(
        x._replace(matrices=x.matrices._replace(loops=_last(looped, x.matrices.loops)))
        for x in _options(*arrays[:2], kept)
        if not any(x.copied)
    )


def _last(some: Axes, labels: Axes) -> Axes:
    return (*(x for x in labels if x not in some), *some)


def _groups(
    arrays: Sequence[Lying],
    terms: list[Axes],
    pair: tuple[int, int],
    labels: set[int],
) -> dict[tuple[bool, bool], list[Axes]]:
    """The candidates for one matrix side, by which of its two arrays are copied."""
    first, second = (_pieces(arrays[n].runs, labels) for n in pair)
    after = {run[n]: run[n + 1] for run in second for n in range(len(run) - 1)}
    both: list[Axes] = []
    for run in first:
        both.append(run[:1])
        for label in run[1:]:
            if after.get(both[-1][-1]) == label:
                both[-1] += (label,)
            else:
                both.append((label,))
    orders = (tuple(x for x in terms[n] if x in labels) for n in pair)
    return {
        (False, False): both or [()],
        (False, True): first or [()],
        (True, False): second or [()],
        (True, True): list(dict.fromkeys(orders)),
    }


def _pieces(runs: tuple[Axes, ...], labels: set[int]) -> list[Axes]:
    pieces: list[Axes] = []
    for run in runs:
        for n, label in enumerate(run):
            if label in labels and n and run[n - 1] in labels:
                pieces[-1] += (label,)
            elif label in labels:
                pieces.append((label,))
    return pieces


def _is_view(array: Lying, first: Axes, second: Axes) -> bool:
    for side in (first, second):
        if len(side) > 1:
            run = next(run for run in array.runs if side[0] in run)
            start = run.index(side[0])
            if run[start : start + len(side)] != side:
                return False
    if not first or not second:
        return True
    return array.unit and array.runs[-1][-1] in (first[-1], second[-1])


def _option(
    matrices: Matrices,
    arrays: Sequence[Lying],
    held: Sequence[tuple[Axes, Axes]],
    viewed: list[bool],
) -> _Option:
    runs, transposed = [], []
    for array, (first, second), view in zip(arrays, held, viewed, strict=True):
        term = sum(array.runs, ())
        speed = [max(map(term.index, side), default=-1) for side in (first, second)]
        laid = second + first if speed[0] > speed[1] else first + second
        run = _common_end(laid, array.runs[-1]) if laid and array.unit else ()
        transposed.append(not run)
        if view and run and len(run) == len(laid):  # The matrices follow each other.
            run = array.runs[-1]
        runs.append(run if run or view else laid[-1:])
    copied = tuple(not view for view in viewed)
    return _Option(matrices, copied, tuple(runs), tuple(transposed))


def _common_end(one: Axes, other: Axes) -> Axes:
    count = 0
    while count < min(len(one), len(other)) and one[-count - 1] == other[-count - 1]:
        count += 1
    return one[len(one) - count :]


def forget_options() -> None:
    _options.cache_clear()
