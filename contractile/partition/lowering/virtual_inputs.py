"""The inputs that a stage reads as virtual sources, and what lies beneath them.

A virtual source can evaluate maps and other virtual nodes. Anything else beneath it is
materialised by an earlier stage. ``partition.virtual`` says how each kind is read.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from contractile.ir import Concat, Node, in_order
from contractile.ir.formula import formula_of, in_place
from contractile.ir.ops.sparse import SparseMap, density
from contractile.ir.passes.slice_pushdown import OVERLAPPING
from contractile.kernels import Backend
from contractile.partition.request import Layout
from contractile.partition.virtual.base import (
    IN_MEMORY_RATE,
    VirtualRead,
    lowered,
    virtual_read,
)
from contractile.partition.virtual.maps import MapRead
from contractile.partition.virtual.sparse import sparse_read

_log = logging.getLogger(__name__)
_DEEPEST = 8
# NumPy takes about 0.1 s for so many operations on four bytes or more.
_WORTH_COMPILING = 2 * 10**8
_SPARSE_KERNEL_OPERATIONS = 6

Known = Callable[[Node], Layout | None]
"""Gives the layout of a load or of an earlier stage's result, and otherwise None."""


def with_fused_forms(roots: Sequence[Node], room: int) -> list[Node]:
    """Turn virtual nodes into ops of their stages, where their kinds allow it.

    ``room`` is the bytes that each may hold whole. A node beneath a virtual source
    stays virtual, since as an op it would have to be materialised.
    """
    nodes, beneath = in_order(roots), set[Node]()
    forms: dict[Node, Node] = {}
    for node in reversed(nodes):
        form = node
        if node.is_virtual_source:
            form = lowered(node, 0 if node in beneath else room)
        if form is not node:
            forms[node] = form
        if form.is_virtual_source or (node in beneath and not node.reduces):
            beneath.update(node.operands)
    if not forms:
        return list(roots)
    new: dict[Node, Node] = {}
    for node in nodes:
        form = forms.get(node, node)
        new[node] = form.with_operands([new[x] for x in form.operands])
    return [new[root] for root in roots]


def needing_stages(roots: Sequence[Node]) -> set[Node]:
    """Find the nodes that must be materialised, since virtual sources read them."""
    nodes = in_order(roots)
    reasons: dict[Node, str] = {}
    beneath: set[Node] = set()
    reductions: set[Node] = set()  # With the maps that are their epilogues.
    for node in nodes:
        sizes = (x.size for x in node.operands if x in reductions)
        if node.reduces or (node.is_elementwise and node.size in sizes):
            reductions.add(node)
    sliced: Counter[Node] = Counter()  # How many values its slices take of each node.
    for node in reversed(nodes):
        if node.is_view and node.is_virtual_source:
            sliced[node.operands[0]] += max(node.size, sliced[node])
        elif isinstance(node, Concat):
            for piece in node.operands:
                sliced[piece] += sliced[node] * piece.size // node.size
        if node in beneath and node in reductions:
            reasons[node] = "a virtual source cannot compute a reduction"
        elif sliced[node] > OVERLAPPING * node.size and _is_stencil(node):
            reasons[node] = "each overlapping slice of it would read several others"
        elif _is_slice_of_map(node):
            # Slices go beneath a map unless they would repeat too much of its work.
            reasons[node.operands[0]] = "too many slices of it are wanted"
        elif node.is_virtual_source or (node in beneath and node not in reasons):
            beneath.update(node.operands)
    depth: dict[Node, int] = {}
    for node in nodes if beneath else ():
        depth[node] = max((depth[x] for x in node.operands), default=0)
        if node.is_virtual_source:  # A map may read what lies beneath it several times.
            depth[node] += 1 + any(x.is_elementwise for x in node.operands)
        if node in beneath and depth[node] > _DEEPEST and not node.is_sparse:
            reasons[node] = "virtual sources would nest too deeply"
        if node in reasons or node.reduces:
            depth[node] = 0
    for node, reason in reasons.items():
        _log.debug("materialise %s: %s", node, reason)
    return set(reasons)


def _is_slice_of_map(node: Node) -> bool:
    return node.is_view and node.is_virtual_source and node.operands[0].is_elementwise


def _is_stencil(node: Node) -> bool:
    """Tell whether a node is a map of several slices."""
    if not node.is_elementwise:
        return False
    leaves = formula_of(in_place(node), lambda x: x.is_elementwise)[1]
    large = (x for x, _ in leaves if x.size == node.size)
    return sum(x.is_view and x.is_virtual_source for x in large) > 1


def repays_compiling(roots: Sequence[Node]) -> bool:
    """Tell whether the maps beneath virtual nodes are worth generating loops for."""
    beneath: set[Node] = set()
    for node in reversed(in_order(roots)):
        if node.is_virtual_source or (node in beneath and not node.reduces):
            beneath.update(node.operands)
    maps = [x for x in beneath if x.is_elementwise]
    maps += [x for x in in_order(roots) if isinstance(x, SparseMap)]
    return sum(map(_operations, maps)) > _WORTH_COMPILING


def _operations(node: Node) -> float:
    widest = max(x.dtype.itemsize for x in (node, *node.operands))
    steps = 1
    if isinstance(node, SparseMap):  # The kernel that reads it gains from the compiler.
        steps = len(node.formula.operations) + _SPARSE_KERNEL_OPERATIONS
    return steps * node.size * density(node) * min(1, widest / 4)


def read_of(
    node: Node, known: Known, backend: Backend
) -> tuple[VirtualRead, Sequence[Node]]:
    """Return how a node is made as it is read, and the nodes that it is made from."""
    if node.is_sparse:
        return sparse_read(node, backend), node.operands
    if node.is_virtual_source:
        return virtual_read(node), node.operands
    assert node.operands
    formula, leaves = formula_of(in_place(node), lambda x: known(x) is None)
    places = tuple(places for _, places in leaves)
    return MapRead(formula, places, backend), [leaf for leaf, _ in leaves]


def layout_of(node: Node, known: Known, backend: Backend) -> Layout:
    """Return the layout of a stage's input, whether it is known or virtual."""
    if (found := known(node)) is not None:
        return found
    how, operands = read_of(node, known, backend)
    layouts = [_as_stored(layout_of(x, known, backend), x) for x in operands]
    layout = how.layout(node, operands, layouts)
    return replace(layout, blocks_beneath=sum(x.blocks_beneath for x in layouts))


def _as_stored(layout: Layout, node: Node) -> Layout:
    """Describe an operand as a virtual source sees it: an array to read by region."""
    ones = (1,) * node.ndim
    if layout.home == "sparse":
        return layout
    if layout.home == "stored":
        # The source above reads in pieces of its own, whose sides are not known here.
        factor = max(1, layout.read_factor(node.shape))
        return replace(
            layout,
            chunks=layout.chunks or ones,
            read_rate=layout.read_rate / factor,
            spread=layout.spread * factor,
            strided=False,
            scaling=None,
            halo=None,
        )
    return Layout(
        "stored",
        node.dtype,
        layout.order,
        ones,
        read_rate=IN_MEMORY_RATE,
        request_seconds=1e-8,
        copies=layout.copies,
        spread=0.0,
        fetched=2.0 if layout.home == "tasks" else 0.0,
        blocks_beneath=node.nbytes if layout.home == "tasks" else 0,
    )
