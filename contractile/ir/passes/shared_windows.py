"""Windows of several maps of one array become maps of its windows, read only once.

A rolling mean that skips NaN is written as the windows of the values with NaN filled
in, over the windows of a mask. Each may be padded with what its map makes of NaN.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from contractile.contraction import Shape
from contractile.ir import build
from contractile.ir.ops.base import Node
from contractile.ir.ops.concat import Concat
from contractile.ir.ops.load import Load
from contractile.ir.ops.map import Map
from contractile.ir.ops.window import Window
from contractile.ir.walking import in_order, transform

# Maps that fill NaN in or find it are at most so many deep.
_DEEPEST = 4


class _Source(NamedTuple):
    """An array of floats, with so many NaN before and after it along one axis."""

    values: Node
    axis: int
    before: int
    after: int

    def padded(self) -> Node:
        def pad(length: int) -> Node:
            shape = list(self.values.shape)
            shape[self.axis] = length
            return build.full(tuple(shape), np.nan, self.values.dtype)

        return build.concat([pad(self.before), self.values, pad(self.after)], self.axis)


def share_windows(roots: Sequence[Node]) -> list[Node]:
    """Move the maps above each set of windows that can then be one node."""
    alike: dict[tuple[_Source, Shape, Hashable], list[tuple[Window, Node]]] = (
        defaultdict(list)
    )
    for node in in_order(roots):
        if isinstance(node, Window):
            for source, top in _sources_of(node.operands[0]):
                alike[source, node.shape, node.facts()].append((node, top))
    shared = {key: group for key, group in alike.items() if len(group) > 1}
    if not shared:
        return list(roots)
    new: dict[Node, Node] = {}
    for (source, *_), group in shared.items():
        operands, dtype = (source.padded(),), source.values.dtype
        windows = replace(group[0][0], operands=operands, dtype=dtype)
        new |= {node: _mapped(top, source.values, windows) for node, top in group}
    return transform(roots, lambda x, operands: new.get(x) or x.with_operands(operands))


def _sources_of(node: Node) -> Iterator[tuple[_Source, Node]]:
    """Yield each padded array that a node is, or is a map of, with the unpadded map."""
    pieces = node.operands if isinstance(node, Concat) else (node,)
    axis = node.axis if isinstance(node, Concat) else 0
    varying = [n for n, x in enumerate(pieces) if _constant(x) is None]
    if len(varying) != 1:
        return
    top = pieces[varying[0]]
    pads: list[Any] = [_constant(x) for x in pieces if x is not top]
    before = sum(x.shape[axis] for x in pieces[: varying[0]])
    after = node.shape[axis] - before - top.shape[axis]
    for values in (top if top.dtype.kind == "f" else None, _tested_for_nan(top)):
        of_nan = None if values is None else _value(top, values, _DEEPEST)
        if values is None or of_nan is None:
            continue
        if all(np.array_equal(x, of_nan, equal_nan=True) for x in pads):
            yield _Source(values, axis, before, after), top


def _tested_for_nan(top: Node) -> Node | None:
    """Return the array of the nearest ``isnan`` among the maps beneath a node."""
    level = [top]
    for _ in range(_DEEPEST):
        maps = [x for x in level if isinstance(x, Map) and x.shape == top.shape]
        for node in maps:
            if node.call.function is np.isnan and node.operands[0].dtype.kind == "f":
                return node.operands[0]
        level = [x for node in maps for x in node.operands]
    return None


def _constant(node: Node) -> np.ndarray | None:
    """Return the one value that a node repeats, if that is known now."""
    load = node.operands[0] if node.only_moves_axes else node
    is_known = isinstance(load, Load) and isinstance(load.origin, np.ndarray)
    return load.origin.reshape(()) if is_known and load.size == 1 else None  # type: ignore[attr-defined]


def _value(node: Node, values: Node, depth: int) -> np.ndarray | None:
    """Evaluate a node where ``values`` is NaN. It must read no other array."""
    if node is values:
        return np.array(np.nan, values.dtype)
    if not isinstance(node, Map) or not depth or not node.call.known_name:
        return _constant(node)
    operands = [_value(x, values, depth - 1) for x in node.operands]
    if any(x is None for x in operands):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(node.call(operands))


def _mapped(node: Node, values: Node, windows: Node) -> Node:
    """Apply to the windows the maps by which a node is made from ``values``."""
    if node is values:
        return windows
    if not isinstance(node, Map):
        return build.reshape(node.operands[0] if node.is_view else node, ())
    operands = tuple(_mapped(x, values, windows) for x in node.operands)
    shape = max((x.shape for x in operands), key=len)
    return replace(node, shape=shape, operands=operands)
