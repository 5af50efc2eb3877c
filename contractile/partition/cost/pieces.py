"""Says when Dask's blocks are cut before they move between workers.

Dask moves whole values. If one stage cuts an array by rows and the next by columns,
each task of the second needs a little of every block, and would fetch them all. So the
worker that holds a block first cuts out a *piece* for each such task. The planner's
models and the builder of the tasks both go by the rule here.
"""

from __future__ import annotations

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
