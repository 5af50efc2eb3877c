"""Carry centring beside a sparse matrix, through sums and products.

``(x - m) / s`` is the sparse ``x / s`` plus the row ``-m / s``, and a product of it is
the sum of their products. This is the one rewrite that moves terms across a sum: it
loses the digits by which a column's mean exceeds its spread. Squares would lose twice
as many, so they are taken in double precision.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from contractile.contraction import Contraction, Path, Term
from contractile.ir import build
from contractile.ir.calls import Slot
from contractile.ir.formula import in_place, through_moves
from contractile.ir.ops.base import Node
from contractile.ir.ops.contract import Contract
from contractile.ir.ops.map import Map
from contractile.ir.ops.reduce import Reduce
from contractile.ir.ops.scatter import Scatter, scatter
from contractile.ir.ops.view import View
from contractile.ir.passes.sparse.patterns import Patterns
from contractile.ir.passes.sparse.products import as_one_factor, reassociated
from contractile.ir.reducers import Mean, Min, Sum, Variance
from contractile.ir.reducers.base import double_of
from contractile.ir.walking import transform

_MOST_TERMS = 8
# Half precision would round the parts of a sum, and the others cannot hold -1.
_TOO_NARROW = "e" + np.typecodes["UnsignedInteger"]
# These keep a finite value finite, and no larger than their other arguments.
_BOUNDED = (np.absolute, np.clip, np.minimum, np.maximum, np.nan_to_num)

Outer = tuple[Node, Node]
"""A column and a row, which are multiplied. Either may have the shape (1, 1)."""


class Carried(NamedTuple):
    """A matrix as a sum of sparse ones and of outer products, all of one dtype."""

    dtype: np.dtype
    sparse: tuple[Node, ...]
    offsets: tuple[Outer, ...]

    def cast(self, dtype: np.dtype) -> Carried:
        sparse = tuple(build.cast(x, dtype) for x in self.sparse)
        offsets = (
            (build.cast(x, dtype), build.cast(y, dtype)) for x, y in self.offsets
        )
        return Carried(dtype, sparse, tuple(offsets))

    def scaled(self, function: np.ufunc, by: Node) -> Carried:
        """Multiply or divide by a row, a column or a scalar of this dtype."""
        scale = partial(build.elementwise, function)
        offsets = (
            (scale(column, by), row) if by.shape[0] > 1 else (column, scale(row, by))
            for column, row in self.offsets
        )
        sparse = (scale(x, by) for x in self.sparse)
        return Carried(self.dtype, tuple(sparse), tuple(offsets))

    def negated(self) -> Carried:
        return self.scaled(np.multiply, build.full((1, 1), -1, self.dtype))

    def transposed(self) -> Carried:
        turn = partial(build.transpose, axes=[1, 0])
        offsets = tuple((turn(row), turn(column)) for column, row in self.offsets)
        return Carried(self.dtype, tuple(map(turn, self.sparse)), offsets)


def carry_offsets(roots: Sequence[Node], patterns: Patterns) -> list[Node]:
    """Rewrite the sums and products of matrices that are sparse but for offsets."""
    return transform(roots, _Carrying(patterns))


class _Carrying:
    def __init__(self, patterns: Patterns) -> None:
        self._patterns = patterns
        self._carried: dict[Node, Carried] = {}

    def __call__(self, node: Node, operands: tuple[Node, ...]) -> Node:
        node = node.with_operands(operands)
        if isinstance(node, Contract) and node.contraction.component is None:
            return (
                self._product(node)
                or as_one_factor(node, self._patterns)
                or reassociated(node, self._patterns)
                or node
            )
        if isinstance(node, Reduce | Scatter):
            return self._reduction(node) or node
        self._note(node)
        return node

    def _note(self, node: Node) -> None:
        if node.ndim != 2 or 1 in node.shape or self._patterns.is_sparse(node):
            return
        found = self._of_map(node) if isinstance(node, Map) else None
        if isinstance(node, View) and not node.selects and node.is_one_to_one:
            below = self._carried.get(node.operands[0])
            found = below and below.transposed()
        if found and found.sparse and len(found.sparse + found.offsets) <= _MOST_TERMS:
            self._carried[node] = found

    def _of_map(self, node: Map) -> Carried | None:
        call, dtype, first = node.call, node.dtype, node.operands[0]
        if call.is_cast and first.dtype == bool and dtype.char not in _TOO_NARROW:
            pattern = self._patterns.of(first)
            if pattern is None or pattern.absent is None:
                return None
            # A mask that is true at the absent entries is counted by where it is not.
            one = build.full((1, 1), 1, dtype)
            less_one = build.elementwise(np.subtract, node, 1)
            return Carried(dtype, (less_one,), ((one, one),))
        if dtype.char not in "fdFD":
            return None
        if call.keywords and call.function is not np.nan_to_num:
            return None
        if not any(map(self._has_entries, node.operands)):
            return None
        if call.is_cast:
            below = self._form(first, node)
            return below and below.cast(np.promote_types(below.dtype, dtype))
        if call.function in (np.add, np.subtract):
            return self._sum(node)
        if call.function is np.negative:
            return (below := self._form(first, node)) and below.negated()
        if len(node.operands) == 1 and (call.function in _BOUNDED or _squares(node)):
            return self._at_offset(node)
        if call.function in (np.multiply, np.divide):
            return self._scaled(node)
        return None

    def _has_entries(self, node: Node) -> bool:
        return node in self._carried or self._patterns.is_matrix(node)

    def _form(self, operand: Any, node: Map) -> Carried | None:
        """Express an operand of a map, or a scalar, in at least the map's dtype."""
        dtype = node.dtype
        if type(operand) is Slot:
            operand = node.operands[operand]
        if not isinstance(operand, Node):
            operand = build.full((1, 1), operand, dtype)
        if not np.can_cast(operand.dtype, dtype, "same_kind"):
            return None
        if (carried := self._carried.get(operand)) is not None:
            wide = np.promote_types(carried.dtype, dtype)
            return carried.cast(wide) if operand.dtype.kind in "fc" else None
        if operand.shape == node.shape and self._patterns.is_matrix(operand):
            return Carried(dtype, (build.cast(operand, dtype),), ())
        if (vector := _as_vector(operand)) is None:
            return None
        vector, one = build.cast(vector, dtype), build.full((1, 1), 1, dtype)
        outer = (vector, one) if vector.shape[0] > 1 else (one, vector)
        return Carried(dtype, (), (outer,))

    def _pair(self, node: Map) -> tuple[Carried, Carried] | None:
        left, right = (self._form(x, node) for x in node.call.arguments)
        if left is None or right is None:
            return None
        dtype = np.promote_types(left.dtype, right.dtype)
        return left.cast(dtype), right.cast(dtype)

    def _sum(self, node: Map) -> Carried | None:
        if (pair := self._pair(node)) is None:
            return None
        left, right = pair
        right = right.negated() if node.call.function is np.subtract else right
        sparse, offsets = left.sparse + right.sparse, left.offsets + right.offsets
        return Carried(left.dtype, sparse, offsets)

    def _scaled(self, node: Map) -> Carried | None:
        if (pair := self._pair(node)) is None:
            return None
        function: Any = node.call.function
        matrix, factor = pair if pair[0].sparse or function is np.divide else pair[::-1]
        if factor.sparse:
            return None
        return matrix.scaled(
            function, build.elementwise(np.multiply, *factor.offsets[0])
        )

    def _at_offset(self, node: Map) -> Carried | None:
        """Express ``f(x + b)`` as ``f(b)`` and the entries' differences from that."""
        below = self._carried.get(node.operands[0])
        if below is None or node.operands[0].dtype != node.dtype:
            return None
        if (len(below.sparse), len(below.offsets)) != (1, 1):
            return None
        below = below.cast(double_of(below.dtype)) if _squares(node) else below
        (matrix,), (outer,) = below.sparse, below.offsets
        if 1 not in (offset := build.elementwise(np.multiply, *outer)).shape:
            return None

        def mapped(x: Node) -> Node:
            return Map(x.shape, below.dtype, (x,), node.call)

        if _squares(node):
            shifted = mapped(build.elementwise(np.add, matrix, offset))
        else:  # As it was written, since ``x / 0 - m / 0`` is not ``(x - m) / 0``.
            shifted = build.cast(node, below.dtype)
        stored, offset = build.elementwise(np.not_equal, matrix, 0), mapped(offset)
        if node.call.function is np.nan_to_num:
            # A constant column's offset becomes huge, and no absent entry needs it.
            axes = [n for n in range(2) if offset.shape[n] == 1]
            is_full = build.reduce(stored, axes, Min(), bool)
            is_full = build.reshape(is_full, offset.shape)
            offset = build.elementwise(np.where, is_full, 0, offset)
        change = build.elementwise(np.subtract, shifted, offset)
        one = build.full((1, 1), 1, below.dtype)
        outer = (offset, one) if offset.shape[0] > 1 else (one, offset)
        sparse = build.elementwise(np.where, stored, change, 0)
        return Carried(below.dtype, (sparse,), (outer,))

    def _reduction(self, node: Reduce | Scatter) -> Node | None:
        (values, *labels), reducer = node.operands, node.reducer
        if reducer == Sum() and values.dtype == bool:
            self._note(values := build.cast(values, node.dtype))
        carried = self._carried.get(values)
        if carried is None or any(x.ndim != 1 for x in labels):
            return None
        axes = node.axes if isinstance(node, Reduce) else (node.axis,)
        if isinstance(reducer, Variance):  # A constant along the axes changes none.
            constant = all(x[n].size == 1 for x in carried.offsets for n in axes)
            if not constant or len(carried.sparse) > 1 or not carried.offsets:
                return None
            spread = node.with_operands([*carried.cast(values.dtype).sparse, *labels])
            # Zero times the offset is NaN wherever that is not finite.
            parts = [spread, *(_nan_or_zero(x, node) for x in carried.offsets)]
            return build.cast(_total(parts), node.dtype)
        if reducer not in (Sum(), Mean()):
            return None
        dtype = np.promote_types(carried.dtype, node.dtype)

        def reduced(x: Node, along: Sequence[int]) -> Node:
            """Reduce some of the node's axes, and keep them."""
            if isinstance(node, Scatter):
                size = node.shape[node.axis]
                return scatter(x, labels[0], size, node.axis, reducer, dtype)
            shape = tuple(1 if n in along else x.shape[n] for n in range(2))
            return build.reshape(build.reduce(x, along, reducer, dtype), shape)

        carried = carried.cast(dtype)
        parts = [reduced(x, axes) for x in carried.sparse]
        for outer in carried.offsets:
            factors = [
                reduced(_along(x, n, values.shape[n]), [n]) if n in axes else x
                for n, x in enumerate(outer)
            ]
            parts.append(build.elementwise(np.multiply, *factors))
        return build.cast(build.reshape(_total(parts), node.shape), node.dtype)

    def _product(self, node: Contract) -> Node | None:
        stated = node.contraction
        factors = [
            self._carried.get(x, x) if len(set(term)) == 2 else x
            for x, term in zip(node.operands, stated.inputs, strict=True)
        ]
        if not (dtypes := [x.dtype for x in factors if isinstance(x, Carried)]):
            return None
        dtype = np.result_type(*dtypes)
        if len(dtypes) > 1 and dtype.kind in "fc":
            dtype = double_of(dtype)
        stated = replace(stated, dtype=dtype, unroll=None, batch_limit=None)
        contract = partial(build.contract, operation=node.operation)
        return build.cast(_expanded(stated, factors, node.paths, contract), node.dtype)


def _expanded(
    stated: Contraction,
    factors: Sequence[Any],
    paths: tuple[Path, ...],
    contract: Callable[..., Node],
) -> Node:
    """Multiply out the carried matrices among a contraction's factors."""
    n = next((n for n, x in enumerate(factors) if isinstance(x, Carried)), None)
    if n is None:
        return contract(stated, [build.cast(x, stated.dtype) for x in factors], paths)

    def with_factor(factor: Node, term: Term, output: Term) -> Node:
        inputs = (*stated.inputs[:n], term, *stated.inputs[n + 1 :])
        given = [*factors[:n], factor, *factors[n + 1 :]]
        return _expanded(_restated(stated, inputs, output), given, paths, contract)

    carried, term = factors[n].cast(stated.dtype), stated.inputs[n]
    parts = [with_factor(x, term, stated.output) for x in carried.sparse]
    others = {x for each in stated.inputs[:n] + stated.inputs[n + 1 :] for x in each}
    for outer in carried.offsets:
        # The vector that is summed goes first, so that no large array lies between.
        first, last = sorted(range(2), key=lambda axis: term[axis] in stated.output)
        vectors = [
            build.reshape(_along(x, axis, stated.size[label]), (stated.size[label],))
            for axis, (x, label) in enumerate(zip(outer, term, strict=True))
        ]
        needed = dict.fromkeys((*stated.output, term[last]))
        kept = tuple(x for x in needed if x in others or x == term[first])
        inner = with_factor(vectors[first], (term[first],), kept)
        rest = _restated(stated, ((term[last],), kept), stated.output)
        parts.append(
            contract(replace(rest, conjugate=frozenset()), [vectors[last], inner])
        )
    return _total(parts)


def _restated(
    stated: Contraction, inputs: tuple[Term, ...], output: Term
) -> Contraction:
    used = {x for term in (*inputs, output) for x in term}
    sizes = tuple(x for x in stated.sizes if x[0] in used)
    return replace(stated, inputs=inputs, output=output, sizes=sizes)


def _total(parts: Sequence[Node]) -> Node:
    return reduce(partial(build.elementwise, np.add), parts)


def _squares(node: Map) -> bool:
    twice = node.call.arguments == (0, 0) and type(node.call.arguments[1]) is Slot
    twice &= type(node.call.arguments[0]) is Slot
    return node.call.function is np.square or (
        node.call.function is np.multiply and twice
    )


def _along(vector: Node, axis: int, length: int) -> Node:
    """Give a column, or a row, its whole length."""
    return build.broadcast_to(vector, (1, length) if axis else (length, 1))


def _as_vector(node: Node) -> Node | None:
    """Return an operand of a matrix as a row, a column or a scalar, if it is one."""
    shift = 2 - node.ndim
    placed = tuple(None if x is None else x + shift for x in in_place(node)[1])
    leaf, places = through_moves(node, placed)
    if len(axes := set(places) - {None}) > 1:
        return None
    shape = tuple(node.shape[n - shift] if n in axes else 1 for n in range(2))
    return build.move(leaf, places, shape)


def _nan_or_zero(outer: Outer, node: Node) -> Node:
    offset = build.elementwise(np.absolute, build.elementwise(np.multiply, *outer))
    zeros = build.elementwise(np.multiply, offset, 0)
    return zeros if node.ndim == 2 else build.reshape(zeros, (zeros.size,)[: node.ndim])
