"""Inputs that are made as they are read: gathers, reshapes and joins, and the maps
beneath those. To a stage each looks like an array in storage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from contractile.ir import Concat, Load, Map, Node, Reshape, View, in_order
from contractile.ir.formula import formula_of, in_place
from contractile.ir.labels import reduces
from contractile.ir.passes.reshapes import groups
from contractile.kernels import formulas
from contractile.partition.cost import rates
from contractile.partition.request import Layout
from contractile.recipe import COMPILED_PIECE_POINTS, PIECE_POINTS, skips_between

_DEEPEST = 8
_IN_MEMORY_RATE = 5e9
# NumPy takes about 0.1 s for so many operations on four bytes or more.
_WORTH_COMPILING = 2 * 10**8

Known = Callable[[Node], Layout | None]
"""Places the loads, and the results of earlier stages."""


def is_reader(node: Node) -> bool:
    return isinstance(node, Reshape | Concat) or (
        isinstance(node, View) and node.selects
    )


def needing_stages(roots: Sequence[Node]) -> set[Node]:
    """What lies beneath a reader, and is more than it can evaluate."""
    nodes = in_order(roots)
    kept: set[Node] = set()
    beneath: set[Node] = set()
    ends: set[Node] = set()  # Reductions, and the maps that are their epilogues.
    for node in nodes:
        sizes = (x.size for x in node.operands if x in ends)
        if reduces(node) or (isinstance(node, Map) and node.size in sizes):
            ends.add(node)
    for node in reversed(nodes):
        if node in beneath and node in ends:
            kept.add(node)
        elif (
            isinstance(node, View)
            and node.selects
            and isinstance(node.operands[0], Map)
        ):
            kept.add(
                node.operands[0]
            )  # Too many slices want it for each to make its own.
        elif is_reader(node) or (node in beneath and node not in kept):
            beneath.update(node.operands)
    depth: dict[Node, int] = {}
    for node in nodes if beneath else ():
        depth[node] = max((depth[x] for x in node.operands), default=0)
        if is_reader(node):  # A map may read what lies beneath it several times.
            depth[node] += 1 + any(isinstance(x, Map) for x in node.operands)
        if node in beneath and depth[node] > _DEEPEST:
            kept.add(node)
        depth[node] *= node not in kept and not reduces(node)
    return kept


def repays_compiling(roots: Sequence[Node]) -> bool:
    """Whether the maps beneath readers are enough work for generated loops."""
    beneath: set[Node] = set()
    for node in reversed(in_order(roots)):
        if is_reader(node) or (node in beneath and not reduces(node)):
            beneath.update(node.operands)
    maps = (x for x in beneath if isinstance(x, Map))
    return sum(map(_operations, maps)) > _WORTH_COMPILING


def _operations(node: Map) -> float:
    widest = max(x.dtype.itemsize for x in (node, *node.operands))
    return node.size * min(1, widest / 4)


def layout_of(node: Node, known: Known, compiled: bool) -> Layout:
    if (found := known(node)) is not None:
        return found
    assert not isinstance(node, Load)
    if not is_reader(node):
        return _mapped(node, known, compiled)
    layouts = [_read(x, known, compiled) for x in node.operands]
    if isinstance(node, Concat):
        return _joined(node, layouts)
    if isinstance(node, Reshape):
        return _reshaped(node, layouts[0])
    assert isinstance(node, View)
    return _taken(node, layouts[0])


def _read(node: Node, known: Known, compiled: bool) -> Layout:
    layout, ones = layout_of(node, known, compiled), (1,) * node.ndim
    if layout.home == "stored":
        return replace(layout, chunks=layout.chunks or ones)
    return Layout(
        "stored",
        node.dtype,
        layout.order,
        ones,
        read_rate=_IN_MEMORY_RATE,
        request_seconds=1e-8,
        copies=layout.copies,
        spread=0.0,
        fetched=2.0 * (layout.home == "tasks"),
    )


def _piece_bytes(node: Node, layout: Layout, points: int = PIECE_POINTS) -> int:
    """A piece is never less than a chunk."""
    points = max(points, prod(layout.chunks))
    return min(points, node.size) * node.dtype.itemsize


def _taken(node: View, layout: Layout) -> Layout:
    (operand,), chunks, waste = node.operands, [], 1.0
    for axis, (_, index) in enumerate(node.picks):
        chunk, length = layout.chunks[axis], operand.shape[axis]
        step = abs(index.step) if isinstance(index, range) else length / len(index)
        chunks.append(max(1, min(len(index), int(chunk / max(1, step)))))
        if chunk > 1:
            waste *= chunk / chunks[-1]
        elif not skips_between(operand.shape, layout.order, axis, node.dtype):
            waste *= max(1, step)
    plain = all(isinstance(x, range) and abs(x.step) == 1 for _, x in node.picks)
    run = int(all(isinstance(x, range) and x.step == 1 for _, x in node.picks))
    for axis in reversed(layout.order):
        run *= len(node.picks[axis].index)
        if len(node.picks[axis].index) < operand.shape[axis]:
            break
    return replace(
        layout,
        streams=min(run, layout.streams),
        chunks=tuple(chunks),
        pieces=(),
        overhead=layout.overhead + 3 * _piece_bytes(operand, layout) * (not plain),
        read_rate=1 / (waste / layout.read_rate + (not plain) / _IN_MEMORY_RATE),
        spread=layout.spread * waste,
        fetched=layout.fetched * waste,
    )


def _reshaped(node: Reshape, layout: Layout) -> Layout:
    (operand,), chunks = node.operands, [1] * node.ndim
    for old, new in groups(operand.shape, node.shape):
        # The least run of the flattened axes that is made of whole chunks.
        cut = [axis for axis in old if layout.chunks[axis] > 1]
        if not cut:
            continue
        room = layout.chunks[cut[0]] * prod(operand.shape[cut[0] + 1 : old.stop])
        for axis in reversed(new):
            chunks[axis] = max(1, min(node.shape[axis], room))
            room //= chunks[axis]
    is_c = layout.order == tuple(range(operand.ndim))
    return replace(
        layout,
        order=tuple(range(node.ndim)),
        streams=node.size * (is_c and layout.streams == node.size),
        chunks=tuple(chunks),
        pieces=(),
        overhead=layout.overhead + _piece_bytes(node, replace(layout, chunks=())),
        read_rate=layout.read_rate if is_c else min(layout.read_rate, 1e9),
        request_seconds=max(layout.request_seconds, rates.PYTHON),
    )


def _joined(node: Concat, layouts: Sequence[Layout]) -> Layout:
    shares = [x.size / node.size for x in node.operands]
    main = layouts[shares.index(max(shares))]
    pairs = list(zip(shares, layouts, strict=True))
    along = tuple(len(layouts) if n == node.axis else 1 for n in range(node.ndim))
    # Each piece that a read meets costs a call.
    calls = len(layouts) * rates.READ_CALL / node.nbytes
    return replace(
        main,
        pieces=along,
        streams=0,
        overhead=max(x.overhead for x in layouts),
        read_rate=1 / (calls + sum(share / x.read_rate for share, x in pairs)),
        spread=sum(share * x.spread for share, x in pairs),
        fetched=max(x.fetched for x in layouts),
        copies=sum(x.copies for x in layouts),
        compiled=any(x.compiled for x in layouts),
    )


def _mapped(node: Node, known: Known, compiled: bool) -> Layout:
    formula, leaves = formula_of(in_place(node), lambda x: known(x) is None)
    layouts = [_read(leaf, known, compiled) for leaf, _ in leaves]
    points = COMPILED_PIECE_POINTS if compiled else PIECE_POINTS
    compiled = compiled and formulas.compiles(formula, None)
    main = max(range(len(leaves)), key=lambda n: (leaves[n][0].size, layouts[n].spread))
    places, chunks = leaves[main][1], [1] * node.ndim
    for place, chunk in zip(places, layouts[main].chunks, strict=True):
        if place is not None:
            chunks[place] = chunk
    along = dict(zip(places, layouts[main].pieces, strict=False))
    lying = (places[x] for x in layouts[main].order)
    met = dict.fromkeys(x for x in lying if x is not None)
    order = (*(n for n in range(node.ndim) if n not in met), *met)
    shares = [min(1.0, x.size / node.size) * x.dtype.itemsize for x, _ in leaves]
    pairs = [(x / node.dtype.itemsize, y) for x, y in zip(shares, layouts, strict=True)]
    seconds = formulas.element_seconds(formula, None, compiled) / node.dtype.itemsize
    overhead = formulas.workspace_bytes(formula, None, node.size, compiled)
    overhead += sum(_piece_bytes(leaf, layouts[main], points) for leaf, _ in leaves)
    return replace(
        layouts[main],
        dtype=node.dtype,
        order=order,
        streams=0,
        chunks=tuple(chunks),
        pieces=tuple(along.get(n, 1) for n in range(node.ndim)),
        overhead=overhead + max(x.overhead for x in layouts),
        read_rate=1 / (seconds + sum(share / x.read_rate for share, x in pairs)),
        spread=sum(share * x.spread for share, x in pairs),
        fetched=sum(share * x.fetched for share, x in pairs),
        copies=sum(x.copies for x in layouts),
        compiled=compiled or any(x.compiled for x in layouts),
    )
