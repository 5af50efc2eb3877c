"""Steps that run together in each task, and how their work is cut."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Literal

from contractile.contraction import Chunks, Label, equation
from contractile.kernels import Backend
from contractile.partition.cost.memory import selection_bytes
from contractile.partition.cost.tile_model import TileModel
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.tiling.tile_shapes import Tiling
from contractile.recipe import Instruction, Recipe

Keeping = Literal["output", "memory", "blocks", "scratch"]
_MOST_TERMS = 8


@dataclass(frozen=True, eq=False)
class Stage:
    stage_ir: StageIR
    recipe: Recipe
    epilogues: tuple[Recipe | None, ...]
    """For each result, what runs on a tile once its totals are complete."""
    equation: str
    tile: dict[Label, int]
    panel: dict[Label, int]
    tasks: int
    seconds: float
    task_memory: int
    """Bytes that one worker's tasks hold at once."""
    bytes_read: int
    bytes_moved: int
    repetition: float
    """The arithmetic that its tasks do, over that with each value computed once."""
    room: int
    """The bytes of a selection that a task may hold."""
    unbroken: frozenset[Label]
    """The labels of which its recipe can take only the whole."""
    threads: int
    """Of each task. Several share its panels, and their worker runs no other task."""
    team_parts: dict[Label, int]
    """Into how many parts those threads divide each side of a panel."""
    band: dict[Label, int]
    """If a tile's shares are added a band at a time, its length along one label."""
    seated: bool
    """Whether each task is given its worker."""
    keepings: tuple[Keeping, ...] = ()

    def parts(self, label: Label) -> int:
        return -(
            -self.stage_ir.size[label]
            // self.tile.get(label, self.stage_ir.size[label])
        )

    @property
    def shares(self) -> int:
        """How many tasks share the totals of each tile."""
        return prod(map(self.parts, self.stage_ir.summed))

    @property
    def schedule(self) -> Literal["map", "reduce"]:
        return "reduce" if self.shares > 1 else "map"

    def nbytes(self, result: int) -> int:
        each = self.stage_ir.results[result]
        return prod(self.stage_ir.shape(each)) * each.dtype.itemsize

    @property
    def scratch_bytes(self) -> int:
        kept = enumerate(self.keepings)
        return sum(self.nbytes(n) for n, keeping in kept if keeping == "scratch")

    def chunks(self, result: int) -> Chunks:
        """A result's tiles, as Dask writes chunks."""
        size, found = self.stage_ir.size, []
        for label in self.stage_ir.results[result].output:
            side = self.tile[label] if label in self.stage_ir.kept else size[label]
            count, rest = divmod(size[label], side)
            found.append((side,) * count + (rest,) * (rest > 0))
        return tuple(found)

    @property
    def steps(self) -> list[Instruction]:
        recipes = (self.recipe, *filter(None, self.epilogues))
        return [
            x for recipe in recipes for x in recipe.steps if isinstance(x, Instruction)
        ]

    @property
    def backend(self) -> Backend:
        """The back end that its tasks load, for its kernels or for its inputs."""
        used = [x.backend for x in (self.recipe, *self.epilogues) if x is not None]
        return self.stage_ir.input_backend or max(used, key=lambda x: x.load_bytes)


def stage_of(model: TileModel, tiling: Tiling) -> Stage:
    stage_ir, unrolling, estimate = (
        model.stage_ir,
        model.unrolling,
        model.estimate(tiling),
    )
    tile, panel = (
        dict(zip(unrolling.outer, lengths, strict=False)) for lengths in tiling[:2]
    )
    reads = sorted(unrolling.reads, key=lambda item: item.slot)
    terms = [tuple(item.labels[n] for n in item.places) for item in reads]
    if len(terms) > _MOST_TERMS:
        terms[_MOST_TERMS:] = [("...",)]
    outputs = [
        tuple(x for x in each.output if stage_ir.size[x] > 1)
        for each in stage_ir.results
    ]
    sliced, done = estimate.sliced, 0.0
    for item, times in zip(sliced.unrolled.items, sliced.times, strict=True):
        if item.slot >= len(stage_ir.inputs):
            op, knobs = (
                stage_ir.op(item.slot),
                map(sliced.unrolled.knob.get, item.labels),
            )
            sides = (
                unrolling.size[knob] if x in item.loops else sliced.lengths[knob]
                for x, knob in zip(item.labels, knobs, strict=True)
                if knob is not None
            )
            done += times * stage_ir.op_flops(op) * prod(sides) / prod(op.sizes)
    done *= model.machine.team * prod(stage_ir.size[x] / panel[x] for x in panel)
    return Stage(
        stage_ir,
        *model.recipes(tiling),
        equation(tuple(terms), *outputs),
        tile,
        panel,
        estimate.tasks,
        estimate.seconds,
        estimate.memory,
        estimate.bytes_read,
        estimate.bytes_moved,
        done / max(1, sum(map(stage_ir.op_flops, stage_ir.ops))),
        selection_bytes(stage_ir, model.machine),
        frozenset(
            label
            for label, length in zip(unrolling.outer, tiling[2], strict=False)
            if label in unrolling.whole
            or (length >= stage_ir.size[label] and not stage_ir.ragged)
        ),
        model.machine.team,
        model.slices.team_parts(panel),
        estimate.band,
        model.machine.seated,
    )
