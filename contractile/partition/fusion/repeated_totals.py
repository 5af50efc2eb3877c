"""Finds small totals over the rows that every task of a stage computes again.

Fusion's rough estimates are for one task, to which a fused mean costs one more pass.
But a stage that is cut into many tasks makes that pass in each of them.
"""

from __future__ import annotations

from contractile.ir import Node, in_order
from contractile.partition.pipeline import Pipeline
from contractile.partition.stage import Stage

_MOST_TOTAL_BYTES = 2**20
# A stage is looked into if it makes more than so many passes over its inputs, and the
# extra ones take longer than a second plan would.
_FEW_PASSES, _PLANNING_SECONDS = 2.1, 0.03


def repeated_totals(plan: Pipeline) -> set[Node]:
    """Return the fused totals of the stages that read their inputs again and again."""
    found = set[Node]()
    for stage, bindings in zip(plan.stages, plan.bindings, strict=True):
        if _rereads(stage):
            ends = {*bindings.reads, *bindings.accumulators}
            beneath = in_order(bindings.accumulators, ends)
            found.update(x for x in beneath if x not in ends and _is_total(x))
    return found


def _rereads(stage: Stage) -> bool:
    once = stage.stage_ir.pass_bytes
    if stage.bytes_read <= _FEW_PASSES * once:
        return False
    return stage.times.reading * (1 - once / stage.bytes_read) > _PLANNING_SECONDS


def _is_total(node: Node) -> bool:
    """Tell whether a small node reduces the longest axis of a larger one."""
    if not (node.reduces and node.has_known_shape):
        return False
    largest = max(node.operands, key=lambda x: x.nbytes)
    is_small = node.nbytes <= _MOST_TOTAL_BYTES < largest.nbytes
    return is_small and max(largest.shape) not in node.shape
