"""Says when Dask's blocks are cut before they move between workers.

Dask moves whole values. If one stage cuts an array by rows and the next by columns,
each task of the second needs a little of every block, and would fetch them all. So the
worker that holds a block first cuts out a *piece* for each such task. The planner's
models and the builder of the tasks both go by the rule here.
"""

from __future__ import annotations

from math import inf, prod

from contractile.partition.lowering.loop_nest import LoopNestBuilder, LoopOp
from contractile.partition.request import Machine

# A piece is a copy, so it must spare this share of its block the journey.
_LEAST_SAVED_SHARE = 1 / 8
# Blocks of this size deserve a task each, where that lets all but a few stay put.
_HEAVY_BLOCK_BYTES, _STRAY_SHARE = 2**20, 1 / 8


def is_worth_cutting(
    machine: Machine, blocks: float, block_bytes: float, wanted_bytes: float
) -> bool:
    """Tell whether a task that wants so much of one of its ``blocks`` gets a piece.

    A task that needs a single block runs where that is, and moves nothing.
    """
    least = max(machine.options.saved_by_a_piece, _LEAST_SAVED_SHARE * block_bytes)
    return machine.workers > 1 and blocks > 1 and block_bytes - wanted_bytes >= least


def enough_sent(nest: LoopNestBuilder, machine: Machine) -> float:
    """Return the bytes between workers that no tiling needs to exceed.

    A stage's largest input in blocks moves once, or hardly at all if each block can
    have its own tasks, and every other input goes to every worker. There is no such
    bound unless the result's own loops can share out that input.
    """
    stage_ir = nest.stage_ir
    reads = [x for x in nest.reads if stage_ir.inputs[x.slot].layout.home == "tasks"]
    if machine.workers == 1 or not reads:
        return inf
    largest = max((x.slot for x in reads), key=lambda n: stage_ir.inputs[n].nbytes)
    first, *again = (x for x in reads if x.slot == largest)
    labels = set(first.labels).intersection(stage_ir.parallel) - nest.whole
    if again or prod(nest.size[x] for x in labels) < machine.slots:
        return inf
    others = sum(x.nbytes for n, x in enumerate(stage_ir.inputs) if n != largest)
    share = _STRAY_SHARE if _can_stay(first, nest, machine) else 1
    return share * stage_ir.inputs[largest].nbytes + machine.workers * others


def _can_stay(read: LoopOp, nest: LoopNestBuilder, machine: Machine) -> bool:
    """Tell whether an input's blocks are heavy, enough for all threads, and each within
    reach of a tile that needs no other."""
    stage_ir, blocks = nest.stage_ir, 1
    each = stage_ir.inputs[read.slot]
    for axis, place in zip(each.axes, read.places, strict=True):
        label, count = read.labels[place], len(each.layout.edges[axis])
        if count > 1 and (
            label not in stage_ir.parallel
            or label in nest.whole
            or each.layout.chunks[axis] % stage_ir.cell(label)
        ):
            return False
        blocks *= count
    return machine.slots <= blocks <= each.nbytes / _HEAVY_BLOCK_BYTES
