"""The eager route: a small program as a flat list of NumPy calls on whole arrays."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from contractile.ir import Contract, Map, Node, Slot, in_order, transform
from contractile.ir.ops.parameter import ParameterCall, parameter
from contractile.ir.signatures import Signature, exchanged
from contractile.kernels.numpy.whole_arrays import (
    Function,
    Whole,
    is_supported,
    summed_length,
    whole,
)
from contractile.partition.order.pairwise_steps import pairwise
from contractile.partition.order.paths import bare
from contractile.recipe import needs_blocks
from contractile.scheduler_config.blas import blas_of_one_caller

# A job is eager if it takes less time than this, which is about what tasks take to
# start. Beyond it they win, by their threads and their cache-sized slices.
_SMALL_SECONDS = 2e-3
# Each so many steps cost the tiled route as much again.
_STEPS_PER_START = 80
# With BLAS's own threads, a job that is mostly products stays eager up to this time.
_THREADED_SECONDS = 0.04
# Rough seconds on one core: a byte read or written, a matrix of a stack, and a
# multiply-add in BLAS and outside it.
_BYTE, _MATRIX, _BLAS_POINT, _PLAIN_POINT = 1e-10, 1e-7, 4e-11, 1e-9
# The seconds for a byte of a matrix that BLAS's threads multiply by a vector.
_VECTOR_BYTE = 4e-11
# The seconds of each call whatever its arrays, and of Python's work around them all.
_CALL, _RUN = 3e-6, 4e-4
# Room for BLAS's buffers and NumPy's. The planner meets or refuses a tighter budget.
_SPARE_BYTES = 2**24
# Products of at least this many bytes share one block of memory.
_POOLED_BYTES = 2**17


class _Call(NamedTuple):
    function: Function
    operands: Callable[[list[Any]], Sequence[Any]]
    """Takes the function's arguments from the registers."""
    register: int


@dataclass(frozen=True)
class EagerProgram:
    """A list of calls that read and write registers. It holds no data and keeps nothing
    from one run to the next, so threads can share it."""

    calls: tuple[_Call, ...]
    intermediates: int
    """The number of registers after those of the parameters."""
    buffers: tuple[slice, ...]
    """Parts of one block of bytes, which fill the last registers."""
    results: tuple[tuple[int, np.dtype, bool | None], ...]
    """Each result's register and dtype, and ``copy`` as ``np.array`` takes it."""
    memory: int
    """The most bytes that a run holds."""
    flops: int
    seconds: float
    """The expected time of a run on one thread."""

    def __call__(self, parameters: Sequence[Any], threads: int) -> list[np.ndarray]:
        """Run on the arrays of a signature's loads, followed by its scalars."""
        values = [*parameters, *[None] * self.intermediates]
        if self.buffers:
            block = np.empty(max(x.stop for x in self.buffers), np.uint8)
            values += [block[x] for x in self.buffers]
        with blas_of_one_caller(threads), np.errstate(all="ignore"):
            for function, operands, register in self.calls:
                values[register] = function(*operands(values))
        return [
            np.array(values[register], dtype, copy=copy, order="C")
            for register, dtype, copy in self.results
        ]

    @property
    def description(self) -> str:
        count = len(self.calls)
        calls = f"{count:,} NumPy call{'s' * (count != 1)}"
        return f"the job is small, so it runs eagerly, as {calls} on whole arrays"


def eager_program(
    roots: Sequence[Node], signature: Signature, threaded_blas: bool
) -> EagerProgram | None:
    """Prepare a rewritten program, or return None if tasks would run it better."""
    read = sum(x.nbytes for x in signature.loads)
    if not threaded_blas and read * _BYTE > _SMALL_SECONDS:
        return None
    arrays = signature.load_parameters()
    scalars = [
        parameter(number, (), np.result_type(type(value)))
        for number, value in enumerate(signature.scalars, len(arrays))
    ]
    roots = paired(exchanged(signature.with_scalar_parameters(roots), arrays))
    roots = transform(roots, partial(_with_scalar_operands, scalars))
    return _prepared(roots, [*arrays.values(), *scalars], threaded_blas)


def _with_scalar_operands(
    scalars: Sequence[Node], node: Node, operands: tuple[Node, ...]
) -> Node:
    """Make a map read its scalars from registers, where they keep their types."""
    if not isinstance(call := node.function_call, ParameterCall):
        return node.with_operands(operands)
    numbers = [number for _, number in call.parameters]
    slots = {number: Slot(n) for n, number in enumerate(numbers, len(operands))}
    operands = (*operands, *(scalars[number] for number in numbers))
    return Map(node.shape, node.dtype, operands, call.bound(slots))


def _is_with_a_vector(node: Node) -> bool:
    """Return whether a node is one matrix times a vector, so a pass over the matrix."""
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


def paired(roots: Sequence[Node]) -> list[Node]:
    """Return a rewritten program with each contraction as its pairwise steps."""

    def rule(node: Node, operands: tuple[Node, ...]) -> Node:
        node = node.with_operands(operands)
        if not isinstance(node, Contract):
            return node
        return pairwise(node, node.paths[0], lambda x: range(x.ndim))

    return transform(roots, rule)


def _prepared(
    roots: Sequence[Node], parameters: Sequence[Node], threaded_blas: bool
) -> EagerProgram | None:
    steps = [x for x in in_order(roots) if x.operands]
    if not all(map(is_supported, steps)):
        return None
    passes = set(filter(_is_with_a_vector, steps))
    if _time_left(steps, roots, passes, threaded_blas) <= 0:
        return None
    probes = {x: np.empty(x.shape, x.dtype) for x in parameters}
    register = {x: n for n, x in enumerate(parameters)}
    made: dict[Node, Whole] = {}
    for node in steps:
        made[node] = whole(node, [probes[x] for x in node.operands])
        probes[node] = made[node].probe
    passes = {x for x in passes if made[x].in_place and made[x].matrices == 1}
    calling = _MATRIX * sum(x.matrices for x in made.values())
    if calling >= _time_left(steps, roots, passes, threaded_blas):
        return None
    buffers = _buffers(made, roots)
    calls = _calls(made, roots, register, list(buffers))
    fresh = {node for node, call in made.items() if call.fresh}
    return EagerProgram(
        calls,
        max(register.values()) + 1 - len(parameters),
        tuple(buffers.values()),
        tuple(
            # A result that is asked for twice is copied, so that the two are apart.
            (register[x], x.dtype, None if x in fresh and x not in roots[:n] else True)
            for n, x in enumerate(roots)
        ),
        _SPARE_BYTES + sum(map(_bytes, steps)),
        sum(map(_flops, steps)),
        sum(_seconds(steps, roots)) + calling + _CALL * len(calls) + _RUN,
    )


def _calls(
    made: dict[Node, Whole],
    roots: Sequence[Node],
    register: dict[Node, int],
    buffered: list[Node],
) -> tuple[_Call, ...]:
    """Make the calls, and add each step's register to ``register``.

    The registers of the ``buffered`` steps' buffers count from the end.
    """
    last = {x: node for node in made for x in node.operands if x not in roots}
    buffer = {node: [n] for n, node in enumerate(buffered, -len(buffered))}
    calls, free, count = [], list[int](), len(register)
    for node, call in made.items():
        # Filling the register of a value that is done with lets go of its memory.
        free += {register[x] for x in node.operands if last.get(x) is node}
        register[node], count = (free.pop(), count) if free else (count, count + 1)
        operands = [register[x] for x in node.operands] + buffer.get(node, [])
        calls.append(_Call(call.function, _getter(operands), register[node]))
    return tuple(calls)


def _buffers(made: dict[Node, Whole], roots: Sequence[Node]) -> dict[Node, slice]:
    """Place the larger products in one block of memory.

    The allocator keeps one block for the next call. It would hand several back to the
    system, and touching their pages anew takes as long as the products do.
    """
    ends = {root: len(made) for root in roots}
    for step, (node, call) in reversed(list(enumerate(made.items()))):
        for x in node.operands:  # What may be a view keeps its operands in use.
            ends[x] = max(ends.get(x, 0), step if call.fresh else ends[node])
    buffers: dict[Node, slice] = {}
    for step, node in enumerate(made):
        if (
            isinstance(node, Contract)
            and node.nbytes >= _POOLED_BYTES
            and node not in roots
        ):
            start = 0
            live = [x for each, x in buffers.items() if ends[each] >= step]
            for taken in sorted(live, key=lambda x: x.start):
                if start + node.nbytes > taken.start:
                    start = -(-taken.stop // 64) * 64
            buffers[node] = slice(start, start + node.nbytes)
    return buffers


def _getter(registers: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    first = registers[0]
    return itemgetter(*registers if registers[1:] else [slice(first, first + 1)])


def _bytes(node: Node) -> int:
    """Return the bytes that a step reads and writes, which bound what it allocates."""
    return 0 if node.is_view else sum(x.nbytes for x in (node, *node.operands))


def _flops(node: Node) -> int:
    """Count a step's operations as the planner does."""
    if isinstance(node, Contract):
        return 2 * node.points
    if (call := node.function_call) is not None:
        return 0 if call.is_cast else node.size
    return node.points if node.reduces else 0


def _seconds(steps: Sequence[Node], roots: Sequence[Node]) -> tuple[float, float]:
    """Return one thread's time for the steps' products in BLAS, and for the rest."""
    blas, other = 0.0, _BYTE * (sum(map(_bytes, steps)) + sum(x.nbytes for x in roots))
    for node in steps:
        points = node.points if isinstance(node, Contract) else 0
        if node.dtype.char in "fdFD":
            blas += _BLAS_POINT * points
        else:
            other += _PLAIN_POINT * points
    return blas, other


def _time_left(
    steps: Sequence[Node],
    roots: Sequence[Node],
    passes: Collection[Node],
    threaded_blas: bool,
) -> float:
    """Return how much longer the program could take and still be eager.

    ``passes`` are the products with a vector, whose matrices BLAS's threads would read.
    """
    blas, other = _seconds(steps, roots)
    left = _SMALL_SECONDS * (1 + len(steps) / _STEPS_PER_START) - other
    read = sum(map(_bytes, passes))
    if (
        not threaded_blas
        or blas + read * _VECTOR_BYTE >= _THREADED_SECONDS
        or any(needs_blocks(x.size, 1, summed_length(x), x.dtype) for x in steps)
    ):
        return left - blas
    return left + blas / 2 + read * _BYTE
