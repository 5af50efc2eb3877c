"""A gather at scattered indices, as two gathers that each read their table once.

The table is divided into *buckets* that fit in memory. The first gather takes the
indices in the order of their buckets, and otherwise in their own, and is materialised.
Any part of the result then lies in it as one run of rows for each bucket, which the
second gather reads.

The indices are put in that order by a counting sort. Each *block* of them is sorted and
counted by itself, and the counts say where the pieces of the blocks belong.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.ir import Gather, Node, build, in_order, transform
from contractile.ir.ops.apply import Output, apply, costs
from contractile.ir.ops.gather import gather, positions_inside
from contractile.ir.ops.runs import Runs
from contractile.partition.cost import rates
from contractile.partition.lowering.virtual_inputs import layout_of, needing_stages
from contractile.partition.placement import Placement, read_back
from contractile.partition.request import Layout, Machine, Sink
from contractile.partition.virtual import gather_costs
from contractile.partition.virtual.gathers import table_reads
from contractile.storage.base import extent
from contractile.storage.regions import batches, whole

_log = logging.getLogger(__name__)
_INDEX = np.dtype(np.intp)
# A batch has one index for so many bytes of an operand's room, within these limits.
_ROOM_PER_INDEX, _LEAST_BATCH, _MOST_BATCH = 64, 2**13, 2**20
# Those bytes are a part of what a task has beside the buffers of its files.
_TASK_PARTS, _BUFFERS_BYTES = 6, 2**22
_LEAST_CELL, _MOST_BUCKET_BYTES = 2**15, 2**26
_BUCKET_RANGE, _LONG_RUN = 8, 2**13
# Where scratch storage has a file or an object for each cell, those are bands of rows.
_LEAST_BAND_BYTES, _MOST_BAND_BYTES = 2**16, 2**21
# What a shuffle takes for each index, and for planning and starting its stages.
_INDEX_SECONDS, _STAGES_SECONDS = 1.2e-7, 0.1
_MOST_PASSES = 3
"""A gather that would read its table more often than this is shuffled at any cost."""


class _Sizes:
    """What gathers may hold under a budget."""

    def __init__(self, placement: Placement) -> None:
        spare = max(0, placement.task_room() - _BUFFERS_BYTES)
        self.room = room = max(1, min(placement.operand_room(), spare // _TASK_PARTS))
        """The bytes of a cell of the table, and of the arrays that sort a batch."""
        self.batch = min(max(_LEAST_BATCH, room // _ROOM_PER_INDEX), _MOST_BATCH)
        self.short_batch = min(max(_LEAST_BATCH, self.batch // 4), 2**16)
        """For indices that gain nothing by being sorted together."""

    def cell(self, itemsize: int) -> int:
        return max(_LEAST_CELL, min(self.room, _MOST_BUCKET_BYTES) // itemsize)


def with_shuffles(
    roots: Sequence[Node],
    layouts: Mapping[Node, Layout],
    placement: Placement,
    machine: Machine,
) -> list[Node]:
    """Fit the batches of virtual gathers to the budget, and shuffle where that pays.

    Return the new roots, and after them the nodes that must be materialised.
    """
    gathers = [x for x in in_order(roots) if isinstance(x, Gather) and not x.fused]
    if not gathers:
        return list(roots)
    sizes, stored = _Sizes(placement), needing_stages(roots)

    def known(node: Node) -> Layout | None:
        if node in stored:
            return read_back(node, placement.place(node, 0)[1])
        return layouts.get(node)

    def rule(old: Node, operands: tuple[Node, ...]) -> Node:
        if not isinstance(old, Gather) or old.fused or old.lookup.in_shuffle:
            return old.with_operands(operands)
        lookup = replace(
            old.lookup,
            batch=min(old.lookup.batch, sizes.batch),
            cell=min(old.lookup.cell, sizes.cell(old.dtype.itemsize)),
        )
        node = replace(old, operands=operands, lookup=lookup)
        if lookup.rising or lookup.shared or operands[1].size == 1:
            return node
        if (lengths := choice(replace(old, lookup=lookup))) is None:
            return node
        stages.append(
            first := (shuffled := _shuffled(node, sizes, *lengths)).operands[0]
        )
        keeping, sink = placement.place(first, 0)
        if keeping == "scratch" and not sink.contiguous:
            placement.cells[first] = _bands(first, sizes, shuffled.lookup.runs)
        return shuffled

    def choice(node: Gather) -> tuple[int, int] | None:
        if machine.options.shuffle is not None:
            return machine.options.shuffle()
        table = node.operands[0]
        layout = layout_of(table, known, machine.backend.fallback)
        if layout.home != "stored" or not layout.spread:
            return None
        layout = replace(layout, chunks=layout.chunks or (1,) * table.ndim)
        if (scratch := placement.shared_scratch(node)) is None:
            return None
        bucket = _bucket(node, layout, sizes, scratch)
        if _pays(node, layout, sizes, bucket, scratch):
            return bucket, 2 * sizes.batch
        return None

    stages: list[Node] = []
    return [*transform(roots, rule), *stages]


def _bucket(node: Gather, layout: Layout, sizes: _Sizes, scratch: Sink) -> int:
    """Return how many positions of the table to hold at once.

    A bucket at the edge of two panels is read twice, so buckets are only as large as it
    takes for the second gather to read long runs.
    """
    (table, indices), most = node.operands, sizes.cell(node.dtype.itemsize)
    batch_bytes = min(2 * sizes.room, sizes.batch * node.nbytes // indices.size)
    run = _LONG_RUN if scratch.contiguous else _MOST_BAND_BYTES
    cell = min(most, max(most // _BUCKET_RANGE, table.size * run // batch_bytes))
    lookup = replace(node.lookup, cell=cell)
    return gather_costs.cell_width(table.shape, layout.chunks, layout.order, lookup)


def _bands(first: Node, sizes: _Sizes, buckets: int) -> Shape:
    """Choose cells of the first gather that are about as long as the second's runs."""
    row = first.nbytes // first.shape[0]
    run = min(2 * sizes.room, sizes.batch * row) // max(1, buckets)
    nbytes = min(max(_LEAST_BAND_BYTES, run // 2), _MOST_BAND_BYTES)
    points = max(1, nbytes // first.dtype.itemsize)
    return extent(next(batches(whole(first.shape), (1,) * first.ndim, points)))


def _pays(
    node: Gather, layout: Layout, sizes: _Sizes, bucket: int, scratch: Sink
) -> bool:
    """Compare the time of a shuffle with that of reading the table directly."""
    table, indices = node.operands
    length, total = table.shape[node.lookup.axis], indices.size
    if bucket >= length:
        return False
    row = node.nbytes // total
    count = max(1, min(total, 2 * sizes.room // row))  # About what a panel will have.
    runs = row // min(row, (reads := table_reads(node, layout)).stride)
    positions = reads.positions(count) * total / count
    direct = positions * row / layout.read_rate
    direct += runs * reads.call_seconds(count) * total / count
    seeks = total * min(1, length / bucket / min(count, sizes.batch))
    shuffle = table.nbytes / layout.read_rate + node.nbytes * 3 * rates.WRITE_BYTE
    seek = gather_costs.SEEK_SECONDS
    if not scratch.contiguous:  # Each run costs a request, and at least a band.
        stored = read_back(node, scratch)
        seek += stored.request_seconds + _LEAST_BAND_BYTES / stored.read_rate
    shuffle += total * _INDEX_SECONDS + seeks * seek
    shuffle += _STAGES_SECONDS
    pays = shuffle < direct or positions > _MOST_PASSES * max(length, total)
    _log.debug(
        "%s %s: it takes %.3g s in buckets of %d, and %.3g s directly",
        *("shuffle" if pays else "do not shuffle", node, shuffle, bucket, direct),
    )
    return pays


def _shuffled(node: Gather, sizes: _Sizes, bucket: int, longest_block: int) -> Gather:
    lookup, (table, indices) = node.lookup, node.operands
    length = table.shape[lookup.axis]
    buckets = _Buckets(length, bucket, lookup.named_axis)
    in_buckets, ranks = buckets.sort(
        _in_blocks(indices, longest_block), sizes.short_batch
    )
    own = lookup.own_axes
    places = tuple(1 + own.index(n) if n in own else None for n in range(table.ndim))
    first = Gather(
        (in_buckets.size, *(table.shape[n] for n in own)),
        node.dtype,
        (table, in_buckets),
        replace(
            lookup,
            table=places,
            indices=(0,),
            rising=True,
            bucket=bucket,
            batch=sizes.short_batch,
            cell=sizes.cell(node.dtype.itemsize),
        ),
    )
    ranks = build.take(build.reshape(ranks, (ranks.size,)), [range(indices.size)])
    second = replace(
        lookup,
        axis=0,
        table=(None, *(lookup.table[n] for n in own)),
        batch=sizes.batch,
        cell=_LEAST_CELL,
        runs=buckets.count,
    )
    ranks = build.separated(build.reshape(ranks, indices.shape))
    return replace(node, operands=(first, ranks), lookup=second)


def _in_blocks(indices: Node, longest: int) -> Node:
    """Cut indices into equal blocks, and fill the last with the first few again."""
    count = -(-indices.size // longest)
    length = -(-indices.size // count)
    flat = build.reshape(indices, (indices.size,))
    if spare := count * length - flat.size:
        flat = build.concat(
            [flat, build.separated(build.take(flat, [range(spare)]))], 0
        )
    return build.reshape(flat, (count, length))


class _Buckets:
    """The buckets of ``width`` positions along an axis that errors call ``axis``."""

    def __init__(self, length: int, width: int, axis: int) -> None:
        self.count = -(-length // width)
        self._length, self._facts = length, (length, width, axis)

    def sort(self, blocks: Node, batch: int) -> tuple[Node, Node]:
        """Return the indices in the order of their buckets, and where each has gone."""
        (rows, length), facts = blocks.shape, self._facts
        counts = _along(bucket_counts, [blocks, *facts], self.count)
        totals = _along(row_sums, [_transposed(counts)], None)
        bases = _along(sums_before, [totals], self.count)
        starts = _along(sums_before, [_transposed(counts)], rows)
        starts = build.elementwise(
            np.add, starts, build.reshape(bases, (self.count, 1))
        )
        in_block = _transposed(_along(sums_before, [counts], self.count))
        firsts = _along(in_flat_blocks, [in_block, length], rows)
        each_sorted = _along(by_bucket, [blocks, *facts], length, self._length)
        order = Runs((blocks.size,), _INDEX, (starts, firsts, bases))
        found = gather(build.reshape(each_sorted, (blocks.size,)), order, 0)
        assert isinstance(found, Gather)
        lookup = replace(found.lookup, batch=batch, cell=_LEAST_CELL, runs=2 * rows)
        found = replace(found, lookup=lookup)
        given = [blocks, _transposed(starts), *facts]
        return found, _along(bucket_ranks, given, length, blocks.size)


def _along(
    function: Callable[..., Any],
    given: list[Any],
    length: int | None,
    most: int = 2**62,
) -> Node:
    """Apply a function of last axes, which gives so many integers up to ``most``."""
    dtype = np.dtype(np.int32) if most < 2**31 else _INDEX
    ranks = [1 for x in given if isinstance(x, Node)]
    output = Output(() if length is None else (length,), dtype)
    return apply(function, given, ranks, [output])[0]


def _transposed(node: Node) -> Node:
    return build.transpose(node, [1, 0])


# Stored digests hold the names of the functions below.

_of_small_rows = costs(
    workspace=lambda x, *_: 0, seconds=lambda x, *_: 3e-9 * x.size, takes_out=True
)
# These take one block at a time.
_of_blocks = partial(costs, workspace=lambda x, *_: 48 * x.shape[-1], takes_out=True)


@_of_small_rows
def row_sums(counts: np.ndarray, *, out: np.ndarray) -> None:
    np.sum(counts, -1, out=out)


@_of_small_rows
def sums_before(counts: np.ndarray, *, out: np.ndarray) -> None:
    out[..., 0] = 0
    np.cumsum(counts[..., :-1], -1, out=out[..., 1:])


@_of_small_rows
def in_flat_blocks(places: np.ndarray, length: int, *, out: np.ndarray) -> None:
    np.add(places, length * np.arange(places.shape[-1]), out=out)


@_of_blocks(seconds=lambda x, *_: 6e-9 * x.size)
def bucket_counts(
    blocks: np.ndarray, length: int, width: int, axis: int, *, out: np.ndarray
) -> None:
    for block, counts in zip(blocks, out, strict=True):
        buckets = positions_inside(block, length, axis) // width
        counts[:] = np.bincount(buckets, minlength=len(counts))


@_of_blocks(seconds=lambda x, *_: 1.5e-8 * x.size)
def by_bucket(
    blocks: np.ndarray, length: int, width: int, axis: int, *, out: np.ndarray
) -> None:
    for block, row in zip(blocks, out, strict=True):
        positions = positions_inside(block, length, axis)
        row[:] = positions[_stable_order(positions // width, length // width)]


@_of_blocks(seconds=lambda x, *_: 2e-8 * x.size)
def bucket_ranks(
    blocks: np.ndarray,
    starts: np.ndarray,
    length: int,
    width: int,
    axis: int,
    *,
    out: np.ndarray,
) -> None:
    for block, firsts, row in zip(blocks, starts, out, strict=True):
        buckets = positions_inside(block, length, axis) // width
        counts = np.bincount(buckets, minlength=len(firsts))
        ranks = np.repeat(firsts - np.cumsum(counts) + counts, counts)
        ranks += np.arange(len(ranks))
        row[_stable_order(buckets, length // width)] = ranks


def _stable_order(buckets: np.ndarray, last: int) -> np.ndarray:
    # NumPy sorts integers of one or two bytes by their digits.
    return np.argsort(buckets.astype(np.min_scalar_type(last)), kind="stable")
