"""Rewrites a product with a banded or one-hot array to cost what its nonzeros cost.

A band becomes shifted slices, and a one-hot array a gather or a scatter. The zeros that
are left out would turn NaN and infinities into NaN, so those are counted, and the
result is NaN wherever NumPy's is.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from contractile.ir import build
from contractile.ir.calls import Call, Slot
from contractile.ir.formula import Placed, in_place, operands_of, through_moves
from contractile.ir.ops.base import Node
from contractile.ir.ops.contract import Contract
from contractile.ir.ops.gather import gather
from contractile.ir.ops.map import Map
from contractile.ir.ops.reduce import Reduce
from contractile.ir.ops.scatter import scatter
from contractile.ir.passes.zero_patterns import EQUAL, Band, Bands, OneHot, one_hot
from contractile.ir.reducers import Sum
from contractile.ir.walking import in_order, transform

# Along a shorter axis, the dense product is as fast.
SHORTEST_AXIS = 64
_ADD = Call(np.add, (Slot(0), Slot(1)))
_NEVER_NEGATIVE = (np.exp, np.square, np.absolute, np.sqrt)
_KEEPING_SIGNS = (np.add, np.multiply, np.divide, np.reciprocal, np.power)
_map = build.elementwise


def skip_zeros(roots: Sequence[Node]) -> list[Node]:
    """Rewrite each such product of a program that the other passes have been over."""
    if not any(isinstance(x, Map) and x.call == EQUAL for x in in_order(roots)):
        return list(roots)

    def rule(node: Node, operands: tuple[Node, ...]) -> Node:
        node = node.with_operands(operands)
        if not isinstance(node, Contract) or len(operands) != 2:
            return node
        return _rewritten(node, 0) or _rewritten(node, 1) or node

    return transform(roots, rule)


def _rewritten(node: Contract, number: int) -> Node | None:
    """Rewrite a product by the zeros of its operand with this number."""
    stated, output = node.contraction, node.contraction.output
    ours, theirs = stated.inputs[number], stated.inputs[1 - number]
    kept = [x for x in ours if x not in theirs]
    summed = [x for x in ours if x in theirs]
    rest = [x for x in theirs if x not in ours]
    if (
        stated.component is not None
        or any(x.is_sparse for x in node.operands)
        or not (kept and summed)
        or len(set(ours)) + len(set(theirs)) < len(ours) + len(theirs)
        or sorted(output) != sorted(kept + rest)
    ):
        return None
    pattern, other = node.operands[number], node.operands[1 - number]
    matrix = build.transpose(pattern, [ours.index(x) for x in kept + summed])
    values = build.transpose(other, [theirs.index(x) for x in summed + rest])
    result = _banded_product(matrix, values) if len(ours) == 2 else None
    result = result or _one_hot_product(matrix, values, len(kept))
    if result is not None:
        return build.transpose(result, [(kept + rest).index(x) for x in output])
    if len(ours) == 2 and (terms := _dense_and_band(pattern)):
        # The dense term has no zeros to skip, so it decides where the result is NaN.
        dense, band = terms
        band = build.transpose(band, [ours.index(x) for x in kept + summed])
        if (result := _banded_product(band, values, spreads_nan=False)) is not None:
            pair = (dense, other) if number == 0 else (other, dense)
            order = [(kept + rest).index(x) for x in output]
            return _map(
                np.add, node.with_operands(pair), build.transpose(result, order)
            )
    return None


# Bands


def _banded_product(
    matrix: Node, values: Node, spreads_nan: bool = True
) -> Node | None:
    """Multiply a matrix by the first axis of the values, if the matrix is banded."""
    (height, width), bands = matrix.shape, Bands()
    placed = through_moves(*in_place(matrix))
    if width < SHORTEST_AXIS or (band := bands.of(placed)) is None:
        return None
    spans = [
        (rows, range(rows.start + offset, rows.stop + offset))
        for offset in sorted(band.offsets)
        if (rows := range(max(0, -offset), min(height, width - offset)))
    ]
    if not spans:
        return None
    terms = []
    for rows, columns in spans:
        weights = _as_column(bands.diagonal(placed, rows, columns), values.ndim)
        product = _map(np.multiply, weights, _rows(values, columns))
        terms.append(_padded(product, rows, height))
    result = _total(terms)
    if not spreads_nan or result.dtype.kind not in "fc":
        return result
    bad = _not_finite(values)
    for factor in _factors(band, matrix, values.ndim, along_rows=False):
        bad = _map(np.logical_or, bad, _not_finite(factor))
    bad = build.cast(bad, np.intp)
    met = _total([_padded(_rows(bad, y), x, height) for x, y in spans])
    spoilt = _map(np.greater, _count(bad), met)
    for factor in _factors(band, matrix, values.ndim, along_rows=True):
        spoilt = _map(np.logical_or, spoilt, _not_finite(factor))
    return _with_nan(result, spoilt)


def _factors(band: Band, matrix: Node, ndim: int, along_rows: bool) -> list[Node]:
    """Return those of a band's factors that vary along its rows or are scalars, or
    else the others, each as a column."""
    length = matrix.shape[0 if along_rows else 1]
    return [
        _as_column(
            build.move(x, [p if p is None else 0 for p in places], (length,)), ndim
        )
        for x, places in band.factors
        if (1 not in places) == along_rows
    ]


def _dense_and_band(matrix: Node) -> tuple[Node, Node] | None:
    """Split a sum with a band, if the two terms cannot cancel.

    Where they may, as in ``kernel - eye``, separate products would lose accuracy.
    """
    node, places = through_moves(*in_place(matrix))
    if not isinstance(node, Map) or node.call != _ADD or len(node.operands) != 2:
        return None
    terms = operands_of(node, places)
    for dense, band in terms, terms[::-1]:
        found = Bands().of(band)
        if found and not found.factors and _is_never_negative(node):
            first, second = (
                build.move(build.cast(x, node.dtype), at, matrix.shape)
                for x, at in (dense, band)
            )
            return first, second
    return None


def _is_never_negative(root: Node) -> bool:
    known: dict[Node, bool] = {}
    for node in in_order([root]):
        of_operands = bool(node.operands) and all(known[x] for x in node.operands)
        if node.dtype.kind != "f":
            known[node] = node.dtype.kind == "b"
        elif isinstance(node, Map):
            call = node.call
            scalars = [x for x in call.arguments if type(x) is not Slot]
            keeps = call.is_cast or (
                call.function in _KEEPING_SIGNS and all(x >= 0 for x in scalars)
            )
            known[node] = call.function in _NEVER_NEGATIVE or (keeps and of_operands)
        else:
            sums = isinstance(node, Reduce) and node.reducer == Sum()
            known[node] = of_operands and (sums or node.is_view)
    return known[root]


# One-hot arrays


def _one_hot_product(array: Node, values: Node, kept: int) -> Node | None:
    """Contract an array's last axes with the first of the values, if it is one-hot."""
    placed, last = in_place(array), array.ndim - 1
    if kept == last and (found := _long_one_hot(array, placed, last)):
        # The row of zeros at the end is for labels that are out of range.
        size = array.shape[last]
        table = _spread_over_rows(_padded(values, range(size), size + 1))
        return gather(table, _indices(found, array, last), 0)
    if kept == 1 and array.dtype != bool and (found := _long_one_hot(array, placed, 0)):
        size = array.shape[0]
        labels = _indices(found, array, 0)
        sums = scatter(values, labels, size + 1, 0, Sum(), values.dtype)
        return _rows(_spread_over_rows(sums), range(size))
    return None


def _long_one_hot(array: Node, placed: Placed, hot: int) -> OneHot | None:
    return one_hot(placed, hot) if array.shape[hot] >= SHORTEST_AXIS else None


def _indices(found: OneHot, array: Node, hot: int) -> Node:
    """Return each label's place along the hot axis, or its length if there is none."""
    (labels, places), size = found.labels, array.shape[hot]
    inside = _map(
        np.logical_and,
        _map(np.greater_equal, labels, found.first),
        _map(np.less, labels, found.first + size),
    )
    indices = _map(np.subtract, build.cast(labels, np.intp), found.first)
    moved = [x if x is None or x < hot else x - 1 for x in places]
    shape = array.shape[:hot] + array.shape[hot + 1 :]
    return build.move(_map(np.where, inside, indices, size), moved, shape)


def _spread_over_rows(table: Node) -> Node:
    """Put NaN wherever another row of a column is not finite."""
    if table.dtype.kind not in "fc":
        return table
    bad = build.cast(_not_finite(table), np.intp)
    return _with_nan(table, _map(np.greater, _count(bad), bad))


# Nodes along a first axis


def _rows(node: Node, rows: range) -> Node:
    return build.take(node, [rows, *map(range, node.shape[1:])])


def _as_column(vector: Node, ndim: int) -> Node:
    return build.move(vector, [0], (vector.size, *[1] * (ndim - 1)))


def _padded(node: Node, rows: range, height: int) -> Node:
    """Return zeros of this height, with the node in those rows."""
    before, after = (
        build.full((length, *node.shape[1:]), 0, node.dtype)
        for length in (rows.start, height - rows.stop)
    )
    return build.concat([before, node, after], 0)


def _total(terms: Sequence[Node]) -> Node:
    return reduce(lambda x, y: _map(np.add, x, y), terms)


def _count(flags: Node) -> Node:
    return build.reduce(flags, [0], Sum(), np.intp)


def _not_finite(node: Node) -> Node:
    return _map(np.logical_not, _map(np.isfinite, node))


def _with_nan(node: Node, where: Node) -> Node:
    nan: Any = complex(np.nan, np.nan) if node.dtype.kind == "c" else np.nan
    # A sum starts from 0, so even one of a single term is never -0.
    return _map(np.where, where, nan, _map(np.add, node, 0))
