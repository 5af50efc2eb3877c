"""A small program as a flat list of NumPy calls, with no tasks and no slices."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from contractile.dask_interop.checksums import checksums_of, verify
from contractile.driver.out_arrays import is_dense
from contractile.ir import Contract, Load, Node, View, in_order, transform
from contractile.ir.passes.pipeline import rewrite
from contractile.ir.signatures import blanks_for, exchanged, signature_of
from contractile.kernels.numpy.whole_arrays import (
    Function,
    Whole,
    is_supported,
    summed_length,
    whole,
)
from contractile.partition import current_options
from contractile.partition.order.pairwise_steps import pairwise
from contractile.partition.order.paths import bare
from contractile.partition.plan_cache import REPEATED
from contractile.recipe import needs_blocks
from contractile.scheduler_config import Resources
from contractile.scheduler_config.blas import blas_of_one_caller, blas_threads

# Tasks start in about this time, and then gain on whole arrays by threads and slices.
SMALL_SECONDS = 2e-3
# So many steps cost tasks as much as their start does.
_STEPS_A_START = 80
# BLAS's own threads keep up with tasks for longer, where products are most of the work.
_THREADED_STARTS = 20
# Rough costs on one core: a byte read or written, a matrix of a stack, and a
# multiply-add in BLAS and outside it.
_BYTE, _MATRIX, _BLAS_POINT, _PLAIN_POINT = 1e-10, 1e-7, 4e-11, 1e-9
# A byte of a matrix that BLAS's threads multiply by a vector.
_VECTOR_BYTE = 4e-11
# A tighter budget is for the planner to meet or refuse.
_SPARE_BYTES = 2**24
_ROOMY = 2**17


class _Call(NamedTuple):
    function: Function
    operands: Callable[[list[Any]], Sequence[Any]]
    register: int


@dataclass(frozen=True)
class Prepared:
    """It keeps nothing from one call to the next, so threads can share it."""

    calls: tuple[_Call, ...]
    registers: tuple[np.ndarray | None, ...]
    """Those after the arguments': the constants, and places for intermediates."""
    rooms: tuple[slice, ...]
    """Parts of a block of bytes, which fill the last registers."""
    results: tuple[tuple[int, np.dtype, bool | None], ...]
    """Each one's register and dtype, and ``copy`` as ``np.array`` takes it."""
    memory: int
    """The least budget."""
    needs_threads: bool
    """Whether it is small only with BLAS's threads, and with dense arguments."""

    def __call__(self, arrays: Sequence[np.ndarray], threads: int) -> list[np.ndarray]:
        values = [*arrays, *self.registers]
        if self.rooms:
            block = np.empty(max(x.stop for x in self.rooms), np.uint8)
            values += [block[x] for x in self.rooms]
        with blas_of_one_caller(threads), np.errstate(all="ignore"):
            for function, operands, register in self.calls:
                values[register] = function(*operands(values))
        return [
            np.array(values[register], dtype, copy=copy, order="C")
            for register, dtype, copy in self.results
        ]


def run_if_small(
    results: Sequence[Node], resources: Resources
) -> list[np.ndarray] | None:
    """The values of a small program on NumPy arrays, and None for any other. Each is
    its entry of ``outs``, or a new array."""
    if not current_options().eager:
        return None
    if resources.distributed or (signature := signature_of(results)) is None:
        return None
    arrays = [load.origin for load in signature.loads]
    if any(type(x) is not np.ndarray for x in arrays):
        return None

    def make() -> Prepared | None:
        if not _may_be_small(results, sum(x.nbytes for x in arrays)):
            return None
        blanks = blanks_for(signature.loads)
        return prepare(paired(exchanged(results, blanks)), list(blanks.values()))

    prepared = REPEATED.get((signature.key, resources.threads), make)
    if prepared is None or prepared.memory > resources.memory:
        return None
    verify(*checksums_of(signature.loads))
    if not prepared.needs_threads:
        # Waiting for BLAS's threads on busy cores would take many times as long.
        return prepared(arrays, threads=1)
    suits = all(map(is_dense, arrays)) and blas_threads() == resources.threads
    return prepared(arrays, resources.threads) if suits else None


def _may_be_small(results: Sequence[Node], nbytes: int) -> bool:
    """A quick look at a program that reads so many bytes."""
    if nbytes * _BYTE <= SMALL_SECONDS:
        return True
    longest = _THREADED_STARTS * SMALL_SECONDS
    return nbytes * _VECTOR_BYTE < longest and all(map(_is_with_a_vector, results))


def _is_with_a_vector(node: Node) -> bool:
    """Whether it is one matrix times a vector, and so a pass over the matrix."""
    if not isinstance(node, Contract) or len(node.operands) != 2:
        return False
    size = node.contraction.size
    short, long = sorted((bare(x, size) for x in node.contraction.inputs), key=len)
    small, large = sorted(x.size for x in node.operands)
    return (
        node.dtype.char in "fdFD"
        and small * node.size == large
        and node.size > 1 < small
        and set(short) in (set(long[: len(short)]), set(long[-len(short) :]))
    )


def paired(results: Sequence[Node]) -> list[Node]:
    """After the rewrites, with each contraction as the planner's pairwise steps."""

    def rule(node: Node, operands: tuple[Node, ...]) -> Node:
        node = node.with_operands(operands)
        if not isinstance(node, Contract):
            return node
        return pairwise(node, node.paths[0], lambda x: range(x.ndim))

    return transform(rewrite(results), rule)


def prepare(roots: Sequence[Node], arguments: Sequence[Node]) -> Prepared | None:
    """None if tasks would do better. A load that is no argument is a constant array."""
    nodes = in_order(roots)
    steps = [x for x in nodes if not isinstance(x, Load)]
    if not all(map(is_supported, steps)):
        return None
    passes = set(filter(_is_with_a_vector, steps))
    if max(_time_left(steps, roots, passes)) <= 0:
        return None
    probes = {x: np.empty(x.shape, x.dtype) for x in arguments}
    probes |= {x: x.origin for x in nodes if isinstance(x, Load) and x not in probes}
    constants = list(probes.values())[len(arguments) :]
    register = {x: n for n, x in enumerate(probes)}
    made: dict[Node, Whole] = {}
    for node in steps:
        made[node] = whole(node, [probes[x] for x in node.operands])
        probes[node] = made[node].probe
    passes = {x for x in passes if made[x].in_place and made[x].matrices == 1}
    alone, threaded = _time_left(steps, roots, passes)
    if (calling := _MATRIX * sum(x.matrices for x in made.values())) >= max(
        alone, threaded
    ):
        return None
    rooms = _rooms(made, roots)
    calls = _calls(made, roots, register, list(rooms))
    spare = max(register.values()) + 1 - len(constants) - len(arguments)
    fresh = {node for node, call in made.items() if call.fresh}
    return Prepared(
        calls,
        (*constants, *[None] * spare),
        tuple(rooms.values()),
        tuple(
            # A result that is asked for twice is copied, so that the two are apart.
            (register[x], x.dtype, None if x in fresh and x not in roots[:n] else True)
            for n, x in enumerate(roots)
        ),
        _SPARE_BYTES + sum(map(_bytes, steps)),
        calling >= alone,
    )


def _calls(
    made: dict[Node, Whole],
    roots: Sequence[Node],
    register: dict[Node, int],
    roomed: list[Node],
) -> tuple[_Call, ...]:
    """Adds each step's register to those of the loads. Rooms count from the end."""
    last = {x: node for node in made for x in node.operands if x not in roots}
    room = {node: [n] for n, node in enumerate(roomed, -len(roomed))}
    calls, free, count = [], list[int](), len(register)
    for node, call in made.items():
        # Filling the register of a value that is done with lets go of its memory.
        free += {register[x] for x in node.operands if last.get(x) is node}
        register[node], count = (free.pop(), count) if free else (count, count + 1)
        operands = [register[x] for x in node.operands] + room.get(node, [])
        calls.append(_Call(call.function, _getter(operands), register[node]))
    return tuple(calls)


def _rooms(made: dict[Node, Whole], roots: Sequence[Node]) -> dict[Node, slice]:
    """Where the larger products lie in one block of memory.

    The allocator keeps one block for the next call. Several it hands back to the
    system, and touching their pages anew takes as long as the products do.
    """
    ends = {root: len(made) for root in roots}
    for turn, (node, call) in reversed(list(enumerate(made.items()))):
        for x in node.operands:  # What may be a view keeps its operands in use.
            ends[x] = max(ends.get(x, 0), turn if call.fresh else ends[node])
    rooms: dict[Node, slice] = {}
    for turn, node in enumerate(made):
        if isinstance(node, Contract) and node.nbytes >= _ROOMY and node not in roots:
            start = 0
            live = [x for each, x in rooms.items() if ends[each] >= turn]
            for taken in sorted(live, key=lambda x: x.start):
                if start + node.nbytes > taken.start:
                    start = -(-taken.stop // 64) * 64
            rooms[node] = slice(start, start + node.nbytes)
    return rooms


def _getter(registers: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    first = registers[0]
    return itemgetter(*registers if registers[1:] else [slice(first, first + 1)])


def _bytes(node: Node) -> int:
    """Those that a step reads and writes, which is also the most that it allocates."""
    return (
        0 if isinstance(node, View) else sum(x.nbytes for x in (node, *node.operands))
    )


def _time_left(
    steps: Sequence[Node], roots: Sequence[Node], passes: Collection[Node]
) -> tuple[float, float]:
    """How much longer the program could take and still be small, on one thread and
    with BLAS's. Those read the operands of the ``passes`` too."""
    blas, other = 0.0, _BYTE * (sum(map(_bytes, steps)) + sum(x.nbytes for x in roots))
    for node in steps:
        points = node.size * summed_length(node) * isinstance(node, Contract)
        if node.dtype.char in "fdFD":
            blas += _BLAS_POINT * points
        else:
            other += _PLAIN_POINT * points
    left = SMALL_SECONDS * (1 + len(steps) / _STEPS_A_START) - other
    read = sum(map(_bytes, passes))
    long = blas + read * _VECTOR_BYTE >= _THREADED_STARTS * SMALL_SECONDS
    if long or any(needs_blocks(x.size, 1, summed_length(x), x.dtype) for x in steps):
        return left - blas, 0.0
    return left - blas, left + blas / 2 + read * _BYTE
