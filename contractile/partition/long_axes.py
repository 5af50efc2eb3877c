"""Other forms for nodes that hold whole axes, where the budget makes that too costly.

Such a node reads its operand in *strips*: the whole axes, and a part of the others. A
strip may not fit at all. Or it may be so narrow that storage delivers several times
its values, as it does for a few columns of a file of rows.

    A scan        is made in blocks, from their carries: two passes
    A quantile    is found between limits in two passes, or else by a radix selection,
                  with a pass for each 8 to 16 bits
    A scatter     whose groups fit only for a few columns reads a copy by columns
    Any other     reads a copy of its operand, laid out to suit it, if strips fit at all

Likewise a result goes through scratch storage if its strips would be written to an
output a few bytes at a time.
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
from contractile.ir.along_axis.brackets import Sampling, by_brackets, sampling_for
from contractile.ir.along_axis.keys import has_keys
from contractile.ir.along_axis.quantiles import quantile
from contractile.ir.along_axis.selection import by_selection
from contractile.ir.formula import formula_of, in_place
from contractile.ir.ops.scatter import Scatter, scatter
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
_BLOCKS_PASSES, _BRACKET_PASSES, _COPY_PASSES = 2, 2, 4
# Larger blocks take longer to sort for each value.
_MOST_BLOCK_BYTES = 2**24
# A task holds a scatter's state, a checkpoint of it, and what it is finished as.
_STATE_COPIES = 3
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
        """Give a stage to each node whose strips do not suit this result's sink."""
        if not (self._copying and root.has_known_shape):
            return
        for node, places in formula_of(in_place(root), lambda x: x.is_elementwise)[1]:
            if isinstance(node, Apply | Scatter) and node.size == root.size:
                axes = [n for n in places[_loop_rank(node) :] if n is not None]
                is_last = sorted(axes) == list(range(root.ndim - len(axes), root.ndim))
                passes = self._passes(root, read_back(root, sink), axes)
                if passes > _COPY_PASSES and not is_last:
                    self.stages.append(node)

    def _rewritten(self, old: Node, operands: tuple[Node, ...]) -> Node:
        node = old if operands == old.operands else replace(old, operands=operands)
        if not isinstance(node, Scan | Apply | Scatter):
            return node
        largest = max(range(len(operands)), key=lambda n: operands[n].nbytes)
        if operands[largest].nbytes * _SCAN_COPIES <= self._room:
            return node
        layout = self.layout(old.operands[largest])
        if isinstance(node, Scan) and has_blocks(node):
            new = self._scan(node, layout)
        elif isinstance(node, Scatter):
            new = node if largest else self._by_columns(node, layout)
        elif isinstance(node, Apply) and not largest:
            new = self._selection(node, layout) or self._on_a_copy(node, 0, layout)
        else:
            new = self._on_a_copy(node, largest, layout)
        _log.debug("%s %s", "keep whole axes for" if new is node else "rewrite", node)
        return new

    def _scan(self, node: Node, layout: Layout | None = None) -> Node:
        """Without a ``layout``, the operand is totals that an earlier stage has made by
        rows, and put in scratch storage or in Dask's blocks if they are large."""
        if not isinstance(node, Scan):
            return node
        by_rows = tuple(range(node.ndim))
        layout = layout or Layout("stored", node.dtype, by_rows, gap=_SCRATCH_GAP)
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
        """Return a quantile as a selection in passes, if that is the better form."""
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
        sampling = self._sampling(node, layout) if passes > _BRACKET_PASSES else None
        if row_bytes * _QUANTILE_COPIES <= self._room:
            whole = self._passes(rows, layout, axes)
            whole = min(whole, _COPY_PASSES) if self._copying else whole
            if whole <= _COUNTING_PASSES * (_BRACKET_PASSES if sampling else passes):
                return None
            if digits < 2**_FEWEST_BITS and not sampling:
                return None
        if sampling:
            found, stages = by_brackets(sampling)
        else:
            found, stages = by_selection(node, ceil(width / passes))
        self.stages += stages
        return found

    def _sampling(self, node: Apply, layout: Layout) -> Sampling | None:
        """Choose blocks along the slowest axis of a quantile's rows, if any fit."""
        rows, room = node.operands[0], self._room // _QUANTILE_COPIES
        core = range(rows.ndim - node.core_ranks[0], rows.ndim)
        long = [n for n in layout.order if n in core and rows.shape[n] > 1]
        if layout.home != "stored" or not (layout.spread and long):
            return None
        sides = {n: rows.shape[n] for n in core} | {long[0]: 1}
        line = prod(read_unit(rows, layout, sides, layout.gap)) * rows.dtype.itemsize
        side = min(room, _MOST_BLOCK_BYTES) // line
        chunk = layout.chunks[long[0]] if layout.chunks else 1
        if side < chunk:
            return None
        return sampling_for(node, long[0], side // chunk * chunk, room)

    def _by_columns(self, node: Scatter, layout: Layout) -> Node:
        """Let a scatter read a copy, if each few columns would read all short rows."""
        values, labels = node.operands
        axes = range(node.axis, node.axis + labels.ndim)
        columns = values.size // labels.size
        state = sum(x.itemsize for x, _ in node.slice_function().parts(node.dtype))
        passes = min(columns, node.size * state * _STATE_COPIES / self._room)
        if (
            layout.home != "stored"
            or not (layout.spread and self._may_copy(values))
            or prod(layout.chunks) > 1
            or layout.order[0] not in axes
            or columns * values.dtype.itemsize > layout.gap
            or passes <= _COPY_PASSES
        ):
            return node
        if labels.operands:  # Each tile needs them all.
            self.stages.append(labels := copy_of(labels))
        order = sorted(range(values.ndim), key=axes.__contains__)
        self.stages.append(copy := copy_of(build.transpose(values, order)))
        last, size = node.ndim - 1, node.shape[node.axis]
        found = scatter(copy, labels, size, last, node.reducer, node.dtype)
        return build.transpose(
            found, [*range(node.axis), last, *range(node.axis, last)]
        )

    def _on_a_copy(self, node: Node, number: int, layout: Layout) -> Node:
        """Let a node read a copy of this operand, if that saves passes."""
        operand, labels = node.operands[number], node.labels()
        axes = [n for n, x in enumerate(labels.inputs[number]) if x in labels.whole]
        if not (axes and self._may_copy(operand)):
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
        self.stages.append(copy := copy_of(build.transpose(operand, order)))
        operands = list(node.operands)
        operands[number] = build.transpose(
            copy, list(map(order.index, range(len(order))))
        )
        return node.with_operands(operands)

    def _may_copy(self, node: Node) -> bool:
        # A copy of overlapping windows or of repeated values would dwarf its source.
        stored = sum(x.size for x in in_order([node]) if not x.operands)
        return self._copying and node.size <= 2 * stored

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


def _loop_rank(node: Apply | Scatter) -> int:
    """Return how many axes of a result come before those that its tiles keep whole."""
    if isinstance(node, Scatter):
        return node.axis
    labels = node.labels()
    return sum(x not in labels.whole for x in labels.output)
