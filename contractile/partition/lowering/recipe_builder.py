"""Writes the kernels' instructions for the slices that the search chose."""

from __future__ import annotations

from math import prod

from contractile.contraction import Label
from contractile.partition.cost.slice_model import Named, Sliced, SliceModel, keeps_copy
from contractile.partition.lowering.loop_nest import LoopOp
from contractile.partition.lowering.stage_ir import Op, StageIR
from contractile.recipe import Cut, Instruction, Panel, Read, Recipe, Value


def recipe_of(model: SliceModel, sliced: Sliced, panel: Named) -> Recipe:
    """Return the recipe for a loop nest with these slices and this panel."""
    stage_ir, nest = model.stage_ir, sliced.nest
    size = {label: model.nest_builder.size[x] for label, x in nest.knob.items()}
    panels: dict[Panel, int] = {}

    def cut(label: Label) -> Cut:
        knob = nest.knob[label]
        return Cut(label, sliced.lengths[knob], sliced.edges[knob])

    def read(index: int, item: LoopOp, value: Value) -> Read:
        each = stage_ir.inputs[item.slot]
        along = dict(zip(each.axes, item.places, strict=True))
        axes = range(len(each.shape))
        term = tuple(item.labels[along[n]] if n in along else None for n in axes)
        if each.layout.home == "sparse":
            spans = [sliced.lengths[nest.knob[item.labels[n]]] for n in item.places]
            readers = (stage_ir.op(x.slot) for x in nest.items if index in x.operands)
            adds = all(_adds_entries(stage_ir, op) for op in readers)
            room = each.room_for_entries(spans)
            return Read(value, item.slot, term, entries=room, distinct=not adds)
        if each.layout.home != "stored" or value.buffer is not None:
            return Read(value, item.slot, term, streamed=index in sliced.streamed)
        held = panel_of(model, item, panel)
        return Read(value, item.slot, term, panels.setdefault(held, len(panels)))

    def step(index: int, item: LoopOp, value: Value) -> Instruction:
        op, estimate = stage_ir.op(item.slot), sliced.steps[index]
        return Instruction(
            value,
            estimate.kernel,
            item.operands,
            item.labels[item.rank :],
            item.terms,
            item.accumulator,
            tuple(map(cut, item.loops)),
            tuple(item.body),
            estimate.matrices,
            tuple(keeps_copy(nest, item, n) for n in range(len(item.operands))),
            op.formula,
            op.reducer,
            item.places[op.whole[0]] if op.kind == "cross" else None,
            op.conjugate,
            model.steps.parts(
                item, prod(sliced.counts[nest.knob[x]] for x in item.loops)
            ),
            op.function,
            item.node_axes(op),
            tuple(x.moved(item.places) for x in op.slides),
        )

    steps: list[Read | Instruction] = []
    for index, item in enumerate(nest.items):
        value = Value(
            item.labels[: item.rank],
            stage_ir.dtype(item.slot),
            item.order,
            tuple(sorted(item.depends)),
            sliced.buffering.buffers.get(index),
            item.twin,
        )
        given = item.slot < len(stage_ir.inputs)
        steps.append((read if given else step)(index, item, value))
    cuts = tuple(map(cut, model.nest_builder.outer))
    body, symmetric = tuple(nest.body), bool(stage_ir.mirror)
    backend = model.steps.backend
    kernels = {x.kernel for x in sliced.steps.values()}
    if not sliced.streamed and kernels.isdisjoint(backend.kernels):
        backend = backend.fallback
    return Recipe(tuple(steps), body, cuts, size, backend, tuple(panels), symmetric)


def _adds_entries(stage_ir: StageIR, op: Op) -> bool:
    """Tell whether an op gives the same for repeated entries as for their sum."""
    first, *others = stage_ir.sparse_inputs(op)
    is_linear = not others and (op.reducer is None or op.reducer.adds)
    return is_linear and {first.layout.dtype.kind, op.dtype.kind} <= {"f", "c"}


def panel_of(model: SliceModel, item: LoopOp, panel: Named) -> Panel:
    """Return the panel of a read. Reads that differ only along uncut axes share one."""
    each, nest_builder = model.stage_ir.inputs[item.slot], model.nest_builder
    cut = {
        axis: label
        for axis, label in zip(
            each.axes, map(item.labels.__getitem__, item.places), strict=True
        )
        if label in nest_builder.box and panel[label] < nest_builder.size[label]
    }
    axes = range(len(each.shape))
    first, along = each.share[:2] if each.share else (item.slot, axes)
    term = tuple(cut.get(axis) if axis in along else None for axis in axes)
    return Panel(item.slot, term, each.layout.order, first)
