"""The least time that some work can take, and whether a plan is near enough to it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from math import prod

from contractile.contraction import Shape
from contractile.ir import Contract, Node, in_order
from contractile.ir.ops.sparse import density
from contractile.kernels import processor
from contractile.kernels.backends import least_element_seconds
from contractile.partition.cost import link
from contractile.partition.cost.slice_model import repeats
from contractile.partition.lowering.loop_nest import LoopNestBuilder
from contractile.partition.lowering.op_builder import Ends
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.request import Layout, Machine
from contractile.recipe import slice_shapes

# A plan is near its bound within this share of it, or these seconds if they are less.
_NEAR, _MOST_SLACK_SECONDS = 0.25, 0.3
# About what a few more estimates take, while all threads wait.
_TRIFLE_SECONDS = 0.008
# The same for a few more stages, each with its own model.
_ROUGH_TRIFLE_SECONDS = 0.02


def least_seconds(stage_ir: StageIR) -> float:
    """Return one thread's time for the arithmetic and one pass over each array."""
    dense = (x for x in stage_ir.distinct_inputs if x.layout.home != "sparse")
    sizes = [x.nbytes for x in dense]
    sizes += [prod(stage_ir.shape(x)) * x.dtype.itemsize for x in stage_ir.results]
    seconds = sum(x * processor.reach(x) for x in sizes)
    seconds += sum(x.sparsity.seconds for x in stage_ir.inputs if x.layout.sparsity)
    for op in stage_ir.ops:
        if op.kind == "sparse":
            seconds += stage_ir.op_flops(op) * processor.multiply_add(op.dtype) / 2
        elif op.formula is not None:
            each = least_element_seconds(op.formula)
            seconds += op.least_points * each
        elif op.function is not None:
            seconds += op.function.seconds(slice_shapes(op.node_axes, op.sizes))
        elif op.kind == "product":
            half = 0.5 if stage_ir.mirror else 1
            seconds += op.points * processor.multiply_add(op.dtype) * half
    return seconds


def reading_seconds(stage_ir: StageIR, machine: Machine) -> float:
    """Return one thread's time to read each stored input once, with its share of its
    worker's link."""
    link_byte = machine.team * link.byte_seconds(machine, machine.slots)
    stored = (x for x in stage_ir.distinct_inputs if x.layout.home == "stored")
    return sum(
        max(
            x.nbytes / x.layout.read_rate,
            x.nbytes * link.read_share(x.layout, machine) * link_byte,
        )
        for x in stored
    )


def repeated_seconds(nest_builder: LoopNestBuilder, slices: Shape) -> float:
    """Return the least time of the product that such slices would repeat the most."""
    size, seconds = nest_builder.size, 0.0
    counts = {
        x: -(-size[x] // n) for x, n in zip(nest_builder.outer, slices, strict=False)
    }
    for item, op in nest_builder.computed:
        if op.kind == "product" and item.owner is None:
            own = prod([counts[x] for x in item.depends])
            times = repeats(nest_builder.outer, counts, item.depends) / own
            seconds = max(seconds, times * op.points * processor.multiply_add(op.dtype))
    return seconds / 2 if nest_builder.stage_ir.mirror else seconds


def least_for_products(
    top: Node, ends: Collection[Node], layouts: Mapping[Node, Layout]
) -> float:
    """Return one thread's time for a node's products and one pass over its arrays."""
    read = Ends(ends.__contains__)
    seconds = top.nbytes * processor.reach(top.nbytes)
    for node in in_order([top], read):
        if node is not top and node in read:
            seconds += density(node) * node.nbytes * processor.reach(node.nbytes)
            if node in layouts and layouts[node].home == "stored":
                seconds += node.nbytes / layouts[node].read_rate
        elif isinstance(node, Contract):
            points = prod(
                [*node.contraction.size.values(), *map(density, node.operands)]
            )
            seconds += points * processor.multiply_add(node.dtype)
    return seconds


def possible_gain(
    seconds: float, least: float, slots: int, rough: bool = False
) -> float:
    """Return the time that a better plan might save a job on ``slots`` threads.

    ``seconds`` and its lower bound ``least`` are one thread's. No plan reaches the
    bound, and the model cannot tell plans near it apart, so some slack does not count.
    ``rough`` seconds serve only to compare stages, and have more slack.
    """
    waiting = max(2, slots)
    slack = max(min(_NEAR * least, _MOST_SLACK_SECONDS), waiting * _TRIFLE_SECONDS)
    if rough:
        slack = max(slack, min(least, waiting * _ROUGH_TRIFLE_SECONDS))
    return (seconds - least - slack) / slots


def is_near(seconds: float, least: float, slots: int, rough: bool = False) -> bool:
    """Whether no better plan is worth looking for; see ``possible_gain``."""
    return possible_gain(seconds, least, slots, rough) < 0
