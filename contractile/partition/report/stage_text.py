"""A stage as text for developers: its ops, accumulators, tiling and instructions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from contractile.contraction import Label
from contractile.escaping import printable
from contractile.ir.printer import formula_text
from contractile.partition.lowering.stage_ir import Op, StageIR
from contractile.recipe import Cut, Read, Recipe

if TYPE_CHECKING:
    from contractile.partition.stage import Stage


def stage_text(stage: Stage) -> str:
    """Write a stage at each level, from what it computes to the calls on one slice.

    ``%n`` is an input or an op. ``$n`` is the slice that an instruction gives, and one
    op may need several instructions.
    """
    stage_ir = stage.stage_ir
    lines = [f"stage {stage.equation}", *_indented(_ir_lines(stage_ir))]
    lines.append(f"  tile {_lengths(stage.tile)}; panel {_lengths(stage.panel)}")
    schedule = f"  tasks: {stage.tasks}, threads in each: {stage.threads}"
    schedule += f", partial sums of each tile: {stage.shares}"
    if stage.reads_ahead:
        schedule += ", reading ahead"
    if stage.band:
        schedule += f", added in a {stage.adding} by {_lengths(stage.band)}"
    megabytes = stage.task_memory / 1e6
    lines += [schedule, f"  estimate: {stage.seconds:.3g} s, {megabytes:.3g} MB"]
    lines += _indented(_recipe_lines(stage.recipe))
    for number, epilogue in enumerate(stage.epilogues):
        if epilogue is not None:
            lines.append(f"  epilogue of result {number}:")
            lines += _indented(_indented(_recipe_lines(epilogue)))
    return "\n".join(map(printable, lines))


def _ir_lines(stage_ir: StageIR) -> Iterator[str]:
    for slot, each in enumerate(stage_ir.inputs):
        layout = each.layout
        yield f"%{slot}: {layout.dtype}{list(each.shape)} = input ({layout.home})"
    for slot, op in enumerate(stage_ir.ops, len(stage_ir.inputs)):
        yield f"%{slot}: {op.dtype}{_axes(op.labels[: op.rank])} = {_op_text(op)}"
    for number, total in enumerate(stage_ir.accumulators):
        over = f" over {_axes(total.reduced)}" if total.reduced else ""
        state = ", ".join(str(dtype) for dtype, _ in total.parts) or "a selection"
        yield (
            f"accumulator {number}{_axes(total.labels)}: "
            f"%{total.slot}{over}, as {state}"
        )
    for number, result in enumerate(stage_ir.results):
        sources = ", ".join(map(str, result.accumulators))
        yield (
            f"result {number}: {result.dtype}{_axes(result.output)} "
            f"from accumulator {sources}, to {result.sink.kind}"
        )
        if result.epilogue is not None:
            yield from _indented(_ir_lines(result.epilogue))


def _op_text(op: Op) -> str:
    operands = [
        f"%{slot}{_axes(op.labels[axis] for axis in term)}"
        for slot, term in zip(op.slots, op.terms, strict=True)
    ]
    if op.formula is not None:
        text = formula_text(op.formula, operands)
    else:
        text = f"{op.function.name if op.function else op.kind}({', '.join(operands)})"
    if op.reducer is not None:
        text = f"{op.reducer.full_name} of {text}"
    reduced = op.labels[op.rank :]
    return f"{text} over {_axes(reduced)}" if reduced else text


def _recipe_lines(recipe: Recipe) -> Iterator[str]:
    yield f"for each slice {_cuts(recipe.cuts)}:"
    yield from _indented(_step_lines(recipe, recipe.body))


def _step_lines(recipe: Recipe, body: Iterable[int]) -> Iterator[str]:
    for number in body:
        step = recipe.steps[number]
        name, buffer = f"${number}{_axes(step.value.labels)}", step.value.buffer
        into = "" if buffer is None else f", in buffer {buffer}"
        if isinstance(step, Read):
            verb = "stream" if step.streamed else "view" if buffer is None else "copy"
            panel = "" if step.panel is None else f" in panel {step.panel}"
            yield f"{name} = {verb} of %{step.source}{panel}{into}"
            continue
        if step.accumulator is not None:
            into = f", into accumulator {step.accumulator}"
        operands = ", ".join(f"${x}" for x in step.slots)
        call = f"{name} = {step.kernel.describe(step)} of {operands}{into}"
        if step.loops:
            yield f"for each slice {_cuts(step.loops)}:"
            yield from _indented([*_step_lines(recipe, step.body), call])
        else:
            yield call


def _axes(labels: Iterable[Label]) -> str:
    return f"[{', '.join(labels)}]"


def _lengths(lengths: Mapping[Label, int]) -> str:
    return " ".join(f"{label}={n}" for label, n in lengths.items()) or "(scalar)"


def _cuts(cuts: Iterable[Cut]) -> str:
    return _lengths({cut.label: cut.length for cut in cuts})


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
