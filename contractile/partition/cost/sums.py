"""Chooses how a tile's partials are added, and estimates the stage that results.

A tree is the usual way. ``bands`` has the two others.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from contractile.contraction import Label
from contractile.partition.cost import bands, memory, time
from contractile.partition.cost.grouped_sums import crossing_sums
from contractile.partition.lowering.loop_nest import LoopNestBuilder
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.request import Machine

Method = Literal["tree", "ring", "scatter"]

WORTH_SCATTERING = 0.04
"""A reduce-scatter binds tasks to workers, so it must save this share of the time."""


class OneTask(NamedTuple):
    """A task that computes a partial. Its time for writing is that of a whole tile."""

    footprint: memory.Footprint
    times: time.Times
    seconds: float
    """Its time without the writing."""
    state_bytes: int
    worker_bytes: int
    """What its worker holds if the partials are added in a tree."""


class Sums(NamedTuple):
    method: Method
    times: time.Times
    """Those of the whole stage."""
    memory: int
    """The bytes in one worker."""
    tasks: int
    """Those that only add, or pass on, partials."""
    crossing: int
    """How many partials' worth of bytes go from one worker to another."""
    slots: int
    """How many tasks compute partials at once."""
    band: dict[Label, int]
    """The length of a band along the one label that is cut. A tree has none."""
    fan_in: int = 2
    """The most partials that one task of a tree adds."""
    grouped: bool = False
    """Whether each worker is given a run of the tasks, and adds their partials."""


def choose_sums(
    nest: LoopNestBuilder,
    machine: Machine,
    tile: Mapping[Label, int],
    tiles: int,
    partials: int,
    task: OneTask,
) -> Sums:
    """Take a ring if a tree does not fit, and a reduce-scatter if that is faster."""
    given = task.footprint, partials, task.worker_bytes
    if cut := bands.for_ring(nest, machine, tile, *given):
        return _ring(machine, tiles, partials, task, cut)
    tree = _tree(nest.stage_ir, machine, tiles, partials, task)
    if cut := bands.for_scatter(nest, machine, tile, tiles, partials):
        scatter = _scatter(machine, tiles, partials, task, cut)
        is_faster = sum(scatter.times) < (1 - WORTH_SCATTERING) * sum(tree.times)
        is_wanted = is_faster or machine.options.reduce_scatter
        if is_wanted and scatter.memory <= machine.memory:
            return scatter
    return tree


def _tree(
    stage_ir: StageIR, machine: Machine, tiles: int, partials: int, task: OneTask
) -> Sums:
    nbytes = 0 if stage_ir.selects else task.state_bytes
    crossing = additions = tiles * (partials - 1) * (machine.workers > 1)
    if additions:
        given = tiles, partials, nbytes, task.seconds
        crossing = crossing_sums(stage_ir, machine, *given)
    grouped = crossing < additions
    width = 2 if grouped else time.fan_in(machine, nbytes)
    return Sums(
        "tree",
        time.tree_times(machine, task.times, tiles, partials, nbytes, crossing, width),
        memory=task.worker_bytes + grouped * stage_ir.block_bytes,
        tasks=tiles * time.tree_tasks(partials, width),
        crossing=crossing,
        slots=machine.slots,
        band={},
        fan_in=width,
        grouped=grouped,
    )


def _ring(
    machine: Machine, tiles: int, partials: int, task: OneTask, cut: bands.Bands
) -> Sums:
    given = tiles, partials, task.state_bytes, cut.number
    return Sums(
        "ring",
        time.ring_times(machine, task.times, *given),
        memory=memory.ring_bytes(task.footprint, machine, partials, cut.share),
        tasks=tiles * partials * cut.number,
        crossing=tiles * (partials - 1),
        slots=machine.slots - machine.slots % partials,
        band={cut.label: cut.length},
    )


def _scatter(
    machine: Machine, tiles: int, partials: int, task: OneTask, cut: bands.Bands
) -> Sums:
    tasks = tiles * (partials * cut.number + 1)
    given = tiles * partials + tasks, partials, task.state_bytes, cut.share
    return Sums(
        "scatter",
        time.scatter_times(machine, task.times, *given),
        memory=memory.scatter_bytes(task.footprint, machine, partials, cut.share),
        tasks=tasks,
        crossing=tiles * (partials - 1),
        slots=machine.slots,
        band={cut.label: cut.length},
    )
