"""Says when Dask's blocks are cut before they move between workers.

Dask moves whole values. If one stage cuts an array by rows and the next by columns,
each task of the second needs a little of every block, and would fetch them all. So the
worker that holds a block first cuts out a *piece* for each such task. The planner's
models and the builder of the tasks both go by the rule here.
"""

from __future__ import annotations

from math import inf, prod

from contractile.partition.lowering.loop_nest import LoopNestBuilder
from contractile.partition.request import Machine

# A piece is a copy, so it must spare this share of its block the journey.
_LEAST_SAVED_SHARE = 1 / 8


def is_worth_cutting(
    machine: Machine, blocks: float, block_bytes: float, wanted_bytes: float
) -> bool:
    """Tell whether a task that wants so much of one of its ``blocks`` gets a piece.

    A task that needs a single block runs where that is, and moves nothing.
    """
    least = max(machine.options.saved_by_a_piece, _LEAST_SAVED_SHARE * block_bytes)
    return machine.workers > 1 and blocks > 1 and block_bytes - wanted_bytes >= least


def sent_by_one_exchange(nest: LoopNestBuilder, machine: Machine) -> float:
    """Return the bytes between workers if a stage's largest input in blocks moves once,
    and every other input goes to every worker. No tiling needs to send more.

    That is infinite unless the result's own loops can share out that input.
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
    return stage_ir.inputs[largest].nbytes + machine.workers * others
