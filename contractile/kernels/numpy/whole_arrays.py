"""One node as a NumPy call on whole arrays, with every choice made beforehand.

A call is right for operands of any layout, and quickest for that of its probes:
arrays that have the expected strides, and whose values are never used.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from contractile.contraction import Label, Term
from contractile.ir import Concat, Contract, Map, Node, Positions, Reduce, Reshape, View
from contractile.kernels.matrix_views import Stacking

Function = Callable[..., Any]
_FOLDS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
_FOLDS_WITHOUT_NAN = {"min": np.fmin, "max": np.fmax}
# Tasks keep a sum of this length in double precision.
_LONG_SUM = 2**16
# With a shorter side, a copy costs less than a BLAS call for each matrix.
_SHORTEST_SIDE = 16


class Whole(NamedTuple):
    function: Function
    probe: np.ndarray
    """Laid out as the result is."""
    fresh: bool
    """Whether the result is sure to share no memory with the operands."""
    matrices: int = 0
    in_place: bool = False
    """Whether BLAS reads the larger factor where it lies."""


def summed_length(node: Node) -> int:
    if isinstance(node, Contract):
        return prod(node.contraction.size.values()) // node.size
    return node.operands[0].size // node.size if isinstance(node, Reduce) else 1


def is_supported(node: Node) -> bool:
    """Whether a plain call gives it as accurately as tasks do. Products are pairs."""
    if not node.size:
        return False
    if isinstance(node, View):
        return not any(isinstance(pick.index, Positions) for pick in node.picks)
    if isinstance(node, Contract) and node.contraction.component is not None:
        return False
    if isinstance(node, Reduce) and node.reducer.name not in ("sum", "prod"):
        return node.reducer.name in _FOLDS
    if isinstance(node, Contract | Reduce):
        narrow = node.dtype.char in "fF" and summed_length(node) >= _LONG_SUM
        return not narrow and node.dtype != np.float16
    return isinstance(node, Map | Reshape | Concat)


def whole(node: Node, probes: Sequence[np.ndarray]) -> Whole:
    if isinstance(node, Contract):
        return _product(node, *probes)
    if isinstance(node, View | Reshape):
        reshape = methodcaller("reshape", node.shape)
        view = _view(node) if isinstance(node, View) else reshape
        return Whole(view, view(*probes), False)
    full = (x for x in probes if x.shape == node.shape)
    probe = np.empty_like(next(full, probes[0]), node.dtype, shape=node.shape)
    if isinstance(node, Map):
        call = node.call
        fresh = isinstance(call.function, np.ufunc)
        return Whole(lambda *values: call(values), probe, fresh)
    if isinstance(node, Concat):
        axis = node.axis
        return Whole(lambda *values: np.concatenate(values, axis), probe, True)
    assert isinstance(node, Reduce)
    folds = _FOLDS_WITHOUT_NAN if node.reducer.skip_nan else _FOLDS
    fold = folds[node.reducer.name].reduce
    return Whole(partial(fold, axis=node.axes, dtype=node.dtype), probe, True)


def _view(node: View) -> Function:
    steps: list[Function] = []
    places = [pick.axis for pick in node.picks if pick.axis is not None]
    if node.selects or len(places) < len(node.picks):
        steps.append(itemgetter((*map(_index, node.picks), ...)))
    if len(named := sorted(set(places))) < len(places):
        steps.append(_diagonal(places, named))
    elif places != named:
        steps.append(methodcaller("transpose", [places.index(x) for x in named]))
    if len(named) < node.ndim:
        index = (slice(None) if x in named else None for x in range(node.ndim))
        steps.append(itemgetter(tuple(index)))
    if prod(node.shape[x] for x in named) < node.size:
        steps.append(partial(np.broadcast_to, shape=node.shape))
    return _chained(steps)


def _index(pick: Any) -> int | slice:
    axis, index = pick
    stop = index.stop if index.stop >= 0 else None
    return index[0] if axis is None else slice(index.start, stop, index.step)


def _diagonal(term: Sequence[Any], result: Sequence[Any]) -> Function:
    given, kept = ([result.index(x) for x in each] for each in (term, result))
    return lambda array: np.einsum(array, given, kept)


def _chained(steps: Sequence[Function]) -> Function:
    def chain(array: Any) -> Any:
        for step in steps:
            array = step(array)
        return array

    return steps[0] if len(steps) == 1 else chain


class _Factor:
    """An operand of a product, with the labels that are longer than 1."""

    def __init__(self, term: Term, probe: np.ndarray) -> None:
        self._term = tuple(dict.fromkeys(term))
        self._steps = [_diagonal(term, self._term)] * (self._term != term)
        self.probe = _chained(self._steps)(probe)
        self._size = dict(zip(self._term, self.probe.shape, strict=True))
        stride = dict(zip(self._term, map(abs, self.probe.strides), strict=True))
        long = (x for x in self._term if self._size[x] > 1)
        self.order = sorted(long, key=lambda x: -stride[x])

    def is_stack(self, *groups: list[Any]) -> bool:
        """Whether BLAS can read it, as loops over matrices, without a copy."""
        term: Any = self._term
        return Stacking(term, *map(tuple, groups)).view(self.probe) is not None

    def reader(
        self, loops: list[Label], rows: list[Label], columns: list[Label]
    ) -> Function:
        # Keeping the fastest axis fastest turns a transposition into block copies.
        turned = bool(self.order) and self.order[-1] in rows and bool(columns)
        sides = (columns, rows) if turned else (rows, columns)
        labels = dict.fromkeys((*loops, *sides[0], *sides[1], *self._term))
        axes = [self._term.index(x) for x in labels if x in self._term]
        shape = [self._size.get(x, 1) for x in loops]
        shape += [prod(self._size[x] for x in side) for side in sides]

        def read(array: np.ndarray) -> np.ndarray:
            stack = array.transpose(axes).reshape(shape)
            return stack.mT if turned else stack

        return _chained([*self._steps, read])


def _product(node: Contract, *probes: np.ndarray) -> Whole:
    output, size = node.contraction.output, node.contraction.size
    factors = list(map(_Factor, node.contraction.inputs, probes))
    small, large = sorted(factors, key=lambda x: x.probe.size)
    loops = [x for x in output if x in small.order and x in large.order]
    inner = [x for x in large.order if x not in output]
    rows = [x for x in large.order if x not in small.order]
    columns = [x for x in small.order if x not in large.order]
    for count in range(len(rows)):  # A loop over the slowest labels may save a copy.
        long = prod(size[x] for x in rows[count:]) >= _SHORTEST_SIDE
        if long and large.is_stack(loops + rows[:count], rows[count:], inner):
            loops, rows = loops + rows[:count], rows[count:]
            break
    in_place = large.is_stack(loops, rows, inner)
    left, right = large, small
    if any(x in rows for x in [x for x in output if size[x] > 1][-1:]):
        left, right, rows, columns = small, large, columns, rows
    labels = list(dict.fromkeys((*loops, *rows, *columns, *output)))
    shape, axes = [size[x] for x in labels], [labels.index(x) for x in output]
    read_a, read_b = (
        left.reader(loops, rows, inner),
        right.reader(loops, inner, columns),
    )
    matmul, swapped = np.matmul, left is factors[1]

    sides = (prod(size[x] for x in side) for side in (rows, columns))
    stack, dtype = (*(size[x] for x in loops), *sides), node.dtype

    def multiply(a: np.ndarray, b: np.ndarray, room: Any = None) -> np.ndarray:
        """Multiply two arrays into ``room``, which is bytes for the result."""
        if swapped:
            a, b = b, a
        out = None if room is None else np.ndarray(stack, dtype, room)
        return matmul(read_a(a), read_b(b), out).reshape(shape).transpose(axes)

    probe = np.empty(shape, node.dtype).transpose(axes)
    return Whole(multiply, probe, True, prod(size[x] for x in loops), in_place)
