"""The planner's result: the stages that run, and the nodes that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from contractile.ir import Node
from contractile.partition.cost import rates
from contractile.partition.lowering.stage_builder import Bindings
from contractile.partition.plan import Plan
from contractile.partition.report.description import details_of
from contractile.partition.request import Machine
from contractile.partition.stage import Stage

_LONG_WAIT_SECONDS, _LONG_WAIT_SHARE = 1.5, 0.2


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A job's stages, in the order in which they run.

    The driver runs a pipeline. Users see only the ``Plan`` that ``explain`` returns,
    which holds no node and so no data.
    """

    stages: tuple[Stage, ...]
    bindings: tuple[Bindings, ...]
    """For each stage, the nodes that its inputs and results stand for."""
    machine: Machine
    """What it was planned for, which under a tight budget may have fewer threads."""
    peak_memory: int
    """The most bytes that one worker holds."""
    frugal: bool = False
    """Whether it was planned so that a cluster's workers keep no intermediate."""
    marked: tuple[tuple[Node, Node], ...] = ()
    """The request's stored and begun nodes, each with the node that it has become."""

    @property
    def seconds(self) -> float:
        """The estimated time of the job."""
        return sum(stage.seconds for stage in self.stages)

    @property
    def flops(self) -> int:
        return sum(stage.stage_ir.flops for stage in self.stages)

    @property
    def tasks(self) -> int:
        return sum(stage.tasks for stage in self.stages)

    @property
    def bytes_read(self) -> int:
        return sum(stage.bytes_read for stage in self.stages)

    @property
    def bytes_moved(self) -> int:
        return sum(stage.bytes_moved for stage in self.stages)

    @property
    def bytes_sent(self) -> int:
        return sum(stage.bytes_sent for stage in self.stages)

    @property
    def waits_for_pieces(self) -> bool:
        """Whether the scheduler spends much of the job on pieces of blocks."""
        seconds = rates.PIECE * sum(stage.pieces for stage in self.stages)
        return seconds > max(_LONG_WAIT_SECONDS, _LONG_WAIT_SHARE * self.seconds)

    @property
    def scratch_bytes(self) -> int:
        return sum(stage.scratch_bytes for stage in self.stages)

    @property
    def places(self) -> dict[int, tuple[int, int]]:
        """For each of the job's results that is not empty, the number of the stage
        that makes it and its number among that stage's results."""
        return {
            output: (stage, n)
            for stage, bindings in enumerate(self.bindings)
            for n, output in enumerate(bindings.outputs)
            if output is not None
        }

    def explain(self, files: Sequence[str] = (), notes: Sequence[str] = ()) -> Plan:
        """Describe the job for a user, naming the ``files`` that it reads."""
        return Plan(
            self.flops,
            self.tasks,
            self.bytes_moved,
            self.peak_memory,
            self.bytes_read,
            self.scratch_bytes,
            self.seconds,
            self.bytes_sent,
            details_of(self.stages, self.machine, files, notes),
        )
