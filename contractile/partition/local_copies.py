"""Copies a slow input to memory or scratch storage, if a job would read it again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from contractile.ir import Node, in_order
from contractile.ir.copies import local_copy_of
from contractile.partition.pipeline import Pipeline

_AGAIN = 1.4
"""A stage reads its inputs again if it reads so many times their bytes."""


def read_again(plan: Pipeline) -> set[Node]:
    """Find the slow inputs that several stages read, or one perhaps many times.

    Between hosts, only the first kind gains: where one stage's workers all need an
    input, another's copy crosses their links just as the input would.
    """
    passes: Counter[Node] = Counter()
    for stage, bindings in zip(plan.stages, plan.bindings, strict=True):
        inputs = stage.stage_ir.inputs
        rereads = stage.bytes_read > _AGAIN * sum(
            x.nbytes * x.layout.spread for x in inputs
        )
        for node, each in zip(bindings.inputs, inputs, strict=True):
            if each.layout.concurrent and each.layout.home == "stored":
                passes[node] += 1 + (rereads and not plan.machine.several_hosts)
    found = {x for x, count in passes.items() if count > 1 and not _is_inflated(x)}
    if on_a_store := _in_remote_scratch(plan):  # Their copies would lie there too.
        found = {x for x in found if on_a_store.isdisjoint(in_order([x]))}
    return found - set(in_order([x for node in found for x in node.operands]))


def with_copies(roots: Sequence[Node], inputs: Collection[Node]) -> dict[Node, Node]:
    """Return what each node becomes if these inputs are read through copies."""
    new: dict[Node, Node] = {}
    for node in in_order(roots):
        operands = [new[x] for x in node.operands]
        new[node] = (
            local_copy_of(node) if node in inputs else node.with_operands(operands)
        )
    return new


def _in_remote_scratch(plan: Pipeline) -> set[Node]:
    return {
        node
        for stage, bindings in zip(plan.stages, plan.bindings, strict=True)
        for n, node in enumerate(bindings.results)
        if stage.keepings[n] == "scratch" and stage.stage_ir.results[n].sink.remote
    }


def _is_inflated(node: Node) -> bool:
    """Tell whether a copy would dwarf its sources, as that of windows does."""
    return node.size > 2 * sum(x.size for x in in_order([node]) if not x.operands)
