"""Other forms for nodes that hold whole axes, where the budget makes that too costly.

Such a node reads its operand in *strips*: the whole axes, and a part of the others. A
strip may not fit at all. Or it may be so narrow that storage delivers several times
its values, as it does for a few columns of a file of rows.

    A scan        is made in blocks, from their carries: two passes
    A quantile    is found by a radix selection: a pass for each 8 to 16 bits
    Any other     reads a copy of its operand, laid out to suit it, if strips fit at all

Likewise a function's result goes through scratch storage if its strips would be written
to an output a few bytes at a time.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import ceil, log2, prod

from contractile.ir import (
    Apply,
    Node,
    Scan,
    build,
    in_order,
    transform,
)
from contractile.ir.along_axis.block_scans import has_blocks, in_blocks
from contractile.ir.along_axis.keys import has_keys
from contractile.ir.along_axis.quantiles import quantile
from contractile.ir.along_axis.selection import by_selection
from contractile.ir.formula import formula_of, in_place
from contractile.kernels import Backend
from contractile.partition.lowering.virtual_inputs import layout_of, needing_stages
from contractile.partition.placement import read_back
from contractile.partition.rechunking import copy_of
from contractile.partition.request import Layout, Sink, in_memory
from contractile.partition.virtual.base import read_unit

_log = logging.getLogger(__name__)
# How many arrays as large as its strip a task holds. A scan has it as it is read,
# after any maps, as it is computed, and as it is written.
_SCAN_COPIES, _QUANTILE_COPIES, _PANEL_COPIES = 5, 4, 2
# The passes over its operand that each other form is worth.
_BLOCKS_PASSES, _COPY_PASSES = 2, 4
# A pass that counts takes about as long as so many that only read.
_COUNTING_PASSES = 1.25
# A block has so many positions, or more if each has only a few values.
_SHORTEST_BLOCK, _BLOCK_POINTS = 64, 4096
# Reading scratch storage crosses gaps of so many bytes.
_SCRATCH_GAP = 2**13
_FEWEST_BITS, _MOST_BITS = 8, 16
# The counts of a selection may take this part of a task's memory, or of their rows.
_COUNTS_PARTS = 6


class LongAxes:
    """Rewrites a program for tasks that have ``room`` bytes each.

    ``copying`` says whether there is scratch storage for copies.
    """

    def __init__(
        self,
        roots: Sequence[Node],
        layouts: Mapping[Node, Layout],
        backend: Backend,
        room: int,
        copying: bool,
    ) -> None:
        self._given, self._layouts, self._backend = roots, layouts, backend
        self._room, self._copying = room, copying
        self.stages: list[Node] = []
        """The new nodes that must each be computed by a stage of its own."""
        self.roots = transform(roots, self._rewritten)

    def stage_narrow_writes(self, root: Node, sink: Sink) -> None:
        """Give a stage to each function whose strips do not suit this result's sink."""
        if not (self._copying and root.has_known_shape):
            return
        for node, places in formula_of(in_place(root), lambda x: x.is_elementwise)[1]:
            if isinstance(node, Apply) and node.size == root.size:
                labels = node.labels()
                pairs = zip(labels.output, places, strict=True)
                axes = [n for x, n in pairs if x in labels.whole and n is not None]
                is_last = sorted(axes) == list(range(root.ndim - len(axes), root.ndim))
                passes = self._passes(root, read_back(root, sink), axes)
                if passes > _COPY_PASSES and not is_last:
                    self.stages.append(node)

    def _rewritten(self, old: Node, operands: tuple[Node, ...]) -> Node:
        node = old if operands == old.operands else replace(old, operands=operands)
        if not isinstance(node, Scan | Apply):
            return node
        largest = max(range(len(operands)), key=lambda n: operands[n].nbytes)
        if operands[largest].nbytes * _SCAN_COPIES <= self._room:
            return node
        layout = self.layout(old.operands[largest])
        if isinstance(node, Scan) and has_blocks(node):
            new = self._scan(node, layout)
        elif isinstance(node, Apply) and not largest:
            new = self._selection(node, layout) or self._on_a_copy(node, 0, layout)
        else:
            new = self._on_a_copy(node, largest, layout)
        _log.debug("%s %s", "keep whole axes for" if new is node else "rewrite", node)
        return new

    def _scan(self, node: Node, layout: Layout | None = None) -> Node:
        if not isinstance(node, Scan):
            return node
        layout = layout or in_memory(node.ndim, node.dtype)
        length = node.shape[node.axis]
        fits = length * node.dtype.itemsize * _SCAN_COPIES <= self._room
        if fits and self._passes(node, layout, [node.axis]) <= _BLOCKS_PASSES:
            return node
        block = max(_SHORTEST_BLOCK, _BLOCK_POINTS * length // node.size)
        chunk = (
            layout.chunks[node.axis] if layout.home == "stored" and layout.chunks else 1
        )
        block = chunk * ceil(block / chunk)
        return node if block >= length else in_blocks(node, block, self._scan)

    def _selection(self, node: Apply, layout: Layout) -> Node | None:
        """Return a quantile as a radix selection, if that is the better form."""
        rows = node.operands[0]
        if node.call.function is not quantile or not has_keys(rows.dtype):
            return None
        axes = range(rows.ndim - node.core_ranks[0], rows.ndim)
        row_bytes = prod(rows.shape[n] for n in axes) * rows.dtype.itemsize
        # Each quantile has two ranks, and each of those a count for every digit.
        digits = min(self._room, rows.nbytes) / (_COUNTS_PARTS * 2 * 8 * node.size)
        width = 8 * rows.dtype.itemsize
        bits = min(_MOST_BITS, int(log2(max(digits, 2**_FEWEST_BITS))))
        passes = ceil(width / bits)
        if row_bytes * _QUANTILE_COPIES <= self._room:
            whole = self._passes(rows, layout, axes)
            whole = min(whole, _COPY_PASSES) if self._copying else whole
            if digits < 2**_FEWEST_BITS or whole <= _COUNTING_PASSES * passes:
                return None
        found, stages = by_selection(node, ceil(width / passes))
        self.stages += stages
        return found

    def _on_a_copy(self, node: Node, number: int, layout: Layout) -> Node:
        """Let a node read a copy of this operand, if that saves passes."""
        operand, labels = node.operands[number], node.labels()
        axes = [n for n, x in enumerate(labels.inputs[number]) if x in labels.whole]
        # A copy of overlapping windows or of repeated values would dwarf its source.
        stored = sum(x.size for x in in_order([operand]) if not x.operands)
        if not (self._copying and axes) or operand.size > 2 * stored:
            return node
        if self._passes(operand, layout, axes) <= _COPY_PASSES:
            return node
        # The operand's own order is the quickest to write, and may do without chunks.
        order = list(layout.order)
        plain = Layout("stored", operand.dtype, layout.order, gap=_SCRATCH_GAP)
        if self._passes(operand, plain, axes) > _COPY_PASSES:
            order.sort(key=axes.__contains__)
        if order == list(layout.order) and prod(layout.chunks) == 1:
            return node
        laid = build.transpose(operand, order)
        self.stages.append(copy := copy_of(laid))
        operands = list(node.operands)
        operands[number] = build.transpose(
            copy, list(map(order.index, range(len(order))))
        )
        return node.with_operands(operands)

    def _passes(self, operand: Node, layout: Layout, axes: Sequence[int]) -> float:
        """Estimate how often storage delivers an operand that is read in strips."""
        if layout.home != "stored" or not layout.spread:
            return 1
        strip = read_unit(
            operand, layout, {n: operand.shape[n] for n in axes}, layout.gap
        )
        return prod(strip) * operand.dtype.itemsize * _PANEL_COPIES / self._room

    def layout(self, node: Node) -> Layout:
        """Return where a node of the given program lies, or its largest source."""

        def known(x: Node) -> Layout | None:
            if x.reduces or x in self._materialised:
                return in_memory(x.ndim, x.dtype)
            return self._layouts.get(x)

        return layout_of(node, known, self._backend)

    @cached_property
    def _materialised(self) -> set[Node]:
        return needing_stages(self._given)
