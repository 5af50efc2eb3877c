"""A stage: ops that run together in each task, with their tiling and instructions."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Literal

from contractile.contraction import Chunks, Label, equation
from contractile.kernels import Backend
from contractile.partition.cost.memory import selection_bytes
from contractile.partition.cost.slice_model import Sliced
from contractile.partition.cost.sums import Method
from contractile.partition.cost.teams import team_parts
from contractile.partition.cost.tile_model import TileModel
from contractile.partition.cost.time import Times
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.report.stage_text import stage_text
from contractile.partition.tiling.tile_shapes import Tiling
from contractile.recipe import Instruction, Recipe

Keeping = Literal["output", "memory", "blocks", "scratch"]
_MOST_TERMS = 8


@dataclass(frozen=True, eq=False)
class Stage:
    """A tiled stage with its estimates. Print one to see what it runs."""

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
    bytes_sent: int
    """The bytes that go from one worker to another."""
    times: Times
    """What its ``seconds`` are spent on."""
    hidden_reading: float
    """The seconds of reading that go on beside the kernels, and so add no time."""
    repetition: float
    """The arithmetic that its tasks do, over that with each value computed once."""
    room: int
    """The bytes of a selection that a task may hold."""
    unbroken: frozenset[Label]
    """The labels of which its recipe can take only the whole."""
    threads: int
    """The threads of each task. A team shares panels, and has a worker to itself."""
    team_parts: dict[Label, int]
    """Into how many parts those threads divide each side of a panel."""
    adding: Method
    """How a tile's partial sums are added."""
    band: dict[Label, int]
    """Unless that is in a tree, the length of a band along one label."""
    seated: bool
    """Whether each task is given its worker: for bands, or in one wave of teams."""
    link_rate: float
    """The bytes a second that its worker can send to remote storage."""
    fan_in: int
    """The most partial sums that one task adds."""
    grouped: bool
    """Whether each worker is given a run of the tasks, and adds their partial sums."""
    pieces: int
    """About how many pieces are cut from its inputs' blocks before they move."""
    reads_ahead: bool
    """Whether a task fetches its next panels while it works on the present ones."""
    tiling: Tiling
    """What the search chose, of which ``tile`` and ``panel`` are parts."""
    keepings: tuple[Keeping, ...] = ()
    """Where each result goes."""
    held_bytes: int = 0
    """The intermediates in a worker's memory while it runs, with its own results."""
    queued: bool = False
    """Whether a cluster's scheduler gives each task to whichever worker has room."""
    refinement: float = 1.0
    """How many tasks it has for each that even workers would need."""

    def __str__(self) -> str:
        return stage_text(self)

    def parts(self, label: Label) -> int:
        """Return the number of tiles along a label."""
        return -(
            -self.stage_ir.size[label]
            // self.tile.get(label, self.stage_ir.size[label])
        )

    @property
    def shares(self) -> int:
        """How many tasks each compute a partial sum of one tile."""
        return prod(map(self.parts, self.stage_ir.summed))

    @property
    def follows_blocks(self) -> bool:
        """Whether the plan counts on its tasks going to the blocks that they read."""
        return not self.queued and self.bytes_sent < self.stage_ir.block_bytes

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
        """Return a result's tiles, as Dask writes chunks."""
        size, found = self.stage_ir.size, []
        for label in self.stage_ir.results[result].output:
            side = self.tile[label] if label in self.stage_ir.parallel else size[label]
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
    """Make the stage that runs with this tiling."""
    stage_ir, nest_builder = model.stage_ir, model.nest_builder
    estimate = model.estimate(tiling)
    sums, is_one_wave = estimate.sums, model.tile_count(tiling) <= model.machine.slots
    tile, panel = (
        dict(zip(nest_builder.outer, lengths, strict=False)) for lengths in tiling[:2]
    )
    reads = sorted(nest_builder.reads, key=lambda item: item.slot)
    terms = [tuple(item.labels[n] for n in item.places) for item in reads]
    if len(terms) > _MOST_TERMS:
        terms[_MOST_TERMS:] = [("...",)]
    outputs = [
        tuple(x for x in each.output if stage_ir.size[x] > 1)
        for each in stage_ir.results
    ]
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
        estimate.bytes_sent,
        estimate.times,
        estimate.hidden_reading,
        _repetition(model, estimate.sliced, panel),
        selection_bytes(stage_ir, model.machine),
        frozenset(
            label
            for label, length in zip(nest_builder.outer, tiling[2], strict=False)
            if label in nest_builder.whole
            or (length >= stage_ir.size[label] and not stage_ir.ragged)
        ),
        model.machine.team,
        team_parts(nest_builder, model.machine.team, panel, model.named(tiling.slice)),
        sums.method,
        sums.band,
        bool(sums.band) or (model.machine.seated and is_one_wave),
        model.machine.link_rate,
        sums.fan_in,
        sums.grouped,
        estimate.pieces,
        estimate.reads_ahead,
        tiling,
    )


def _repetition(model: TileModel, sliced: Sliced, panel: dict[Label, int]) -> float:
    """Return the arithmetic of all tasks, over that with each value computed once."""
    stage_ir, nest, done = model.stage_ir, sliced.nest, 0.0
    for item, times in zip(nest.items, sliced.times, strict=True):
        if item.slot >= len(stage_ir.inputs):
            op, points = stage_ir.op(item.slot), 1
            for label in item.labels:
                lengths = (
                    model.nest_builder.size if label in item.loops else sliced.lengths
                )
                points *= lengths[nest.knob[label]]
            done += times * stage_ir.op_flops(op) * points / prod(op.sizes)
    done *= model.machine.team * prod(stage_ir.size[x] / panel[x] for x in panel)
    return done / max(1, sum(map(stage_ir.op_flops, stage_ir.ops)))
