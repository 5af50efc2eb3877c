"""The two interfaces of this package: a kernel, and a back end that offers kernels.

The planner holds a ``Backend`` and asks it for an ``Estimate`` of each op on a slice.
The estimate names the ``Kernel`` that it is for, which goes into the recipe. A task
then calls that kernel's ``run`` on each slice.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from contractile.contraction import Shape
from contractile.ir.formula import Formula, Places
from contractile.kernels.command_buffers import Commands, Native, Queue
from contractile.kernels.executor import Executor
from contractile.kernels.processor import Processor
from contractile.kernels.slice_layouts import Lying
from contractile.kernels.workspace import Workspace
from contractile.recipe import Axes, Instruction, Matrices

if TYPE_CHECKING:
    from contractile.kernels.calls import Call
    from contractile.partition.lowering.stage_ir import Input, Op, StageIR

RunReader = Callable[[int, int, int, Sequence[int]], int]
"""Reads runs of a file: its descriptor, an address, a run's bytes, and the offsets."""


class InFile(NamedTuple):
    """Where a slice lies in an open file, in bytes."""

    file: array[int]
    """Two words: the descriptor, and one that is set if some bytes could not be read,
    which ends all reading."""
    offset: int
    strides: Sequence[int]


class SliceOp(NamedTuple):
    """One op on one slice. Axes are positions in ``sides``, the result's first."""

    op: Op
    sides: Shape
    rank: int
    """How many of the sides the result has. The others are reduced."""
    arrays: Sequence[Lying]
    """How each operand lies in memory, and last how the result does."""
    terms: tuple[Axes, ...]
    """The axes of each operand."""
    places: Axes
    """The position of each of the op's own labels."""
    node_axes: tuple[Places, ...] = ()
    sparse: tuple[Input, ...] = ()
    """The sparse inputs that the op reads, which are its first operands."""
    alike: bool = False
    """Whether all operands are one array."""
    mirrored: bool = False
    """Whether the stage's result is symmetric, as that of ``x.T @ x`` is."""


class Estimate(NamedTuple):
    """The time and memory of one way to run an op on a slice."""

    seconds: float
    kernel: Kernel
    scratch: int = 0
    """The bytes that the call holds and that grow with the slice, but for copies."""
    matrices: Matrices | None = None
    copies: tuple[float, ...] = ()
    """The seconds to copy each operand, paid only when that operand has changed."""
    copy_bytes: tuple[int, ...] = ()
    """The bytes of each of those copies."""
    result_bytes: int = 0
    """The bytes of a stand-in for the result, if the kernel cannot write it."""
    result_share: float = 1.0
    """The share of the result's slice that the call touches."""


@dataclass(frozen=True)
class Kernel(ABC):
    """A way to run some ops: what it accepts, its workspace, its time and its code.

    A kernel has no state, and is sent to workers as part of a recipe.
    """

    replayable: ClassVar[bool] = False
    """Whether it can be native calls, which a command buffer repeats without Python."""
    adds_in_place: ClassVar[bool] = False
    """Whether it adds to a state where that lies, with no stand-in for the result."""
    adds_like_blas: ClassVar[bool] = False
    """Whether it does so for two distinct operands that have the state's dtype."""
    rereads_operands: ClassVar[bool] = False
    """Whether it reads its operands where they lie, even those that did not change."""
    reads_sparse: ClassVar[bool] = False
    """Whether it is for the ops that have a sparse operand, and for no others."""
    gathers: ClassVar[bool] = False
    """Whether its state is an object that collects values, and not arrays."""

    @abstractmethod
    def accepts(self, op: Op) -> bool:
        """Whether it can run the op, at least on some slices."""

    def always_replays(self, op: Op) -> bool:
        """Whether it leaves no part of the op to NumPy."""
        return self.replayable

    def workspace_bytes(self, op: Op) -> int:
        """Return the bytes that it holds whatever the slice. Steps share these."""
        return 0

    def row_bytes(self, op: Op) -> int:
        """Return the bytes that it holds for each element of a reduction's result."""
        return 0

    @abstractmethod
    def estimates(self, work: SliceOp, processor: Processor) -> Iterable[Estimate]:
        """Yield each way in which it could run the slice. There may be none."""

    @abstractmethod
    def run(self, call: Call) -> None:
        """Write one slice's result into the call's state, or add it."""

    @abstractmethod
    def describe(self, step: Instruction) -> str:
        """Return the words by which a plan names it."""

    def check(self, call: Call) -> None:  # noqa: B027
        """Raise for any bad value that its native calls met in the last panel."""

    def stand_in(self) -> Kernel:
        """Return the kernel that runs its steps on a worker with no native code."""
        return self


@dataclass(frozen=True)
class Backend(ABC):
    """A family of kernels, with the rates that they are timed by."""

    processor: Processor

    name: ClassVar[str]
    kernels: ClassVar[tuple[Kernel, ...]]
    """Of two equally fast kernels, the earlier is chosen."""
    fuses_maps: ClassVar[bool] = False
    """Whether it can compute maps inside the loop of a product with a vector."""
    piece_points: ClassVar[int]
    """The most elements to give to one call of ``evaluate``."""

    @property
    def load_bytes(self) -> int:
        """The memory that a process gives up, once, to use it."""
        return 0

    @property
    def least_memory(self) -> int:
        """The smallest budget in which it is worth that memory."""
        return 0

    @property
    def fallback(self) -> Backend:
        """The back end for tight budgets and for the ops that this one does not take.

        The last back end takes every op, needs no loading, and is its own fallback.
        """
        return self

    def for_stage(
        self, stage_ir: StageIR, threads: int, load_seconds: float
    ) -> Backend:
        """Return this back end, or its fallback if the stage would not repay loading.

        ``load_seconds`` is the time of a stage that just repays it.
        """
        return self

    def for_formula(self, formula: Formula) -> Backend:
        """Return this back end, or its fallback if that would do all of a formula."""
        return self

    def kernels_for(self, op: Op) -> list[Kernel]:
        """Return the kernels that accept an op: its own, or else its fallback's."""
        able = (x for x in self.kernels if x.reads_sparse == (op.kind == "sparse"))
        if own := [kernel for kernel in able if kernel.accepts(op)]:
            return own
        if self.fallback == self:
            raise NotImplementedError(f"no kernel accepts an op of kind {op.kind!r}")
        return self.fallback.kernels_for(op)

    def estimate(self, work: SliceOp) -> Estimate:
        """Return the fastest way to run an op on a slice."""
        found = [
            estimate
            for kernel in self.kernels_for(work.op)
            for estimate in kernel.estimates(work, self.processor)
        ]
        if not found and self.fallback != self:
            return self.fallback.estimate(work)
        return min(found, key=lambda x: x.seconds + sum(x.copies))

    @abstractmethod
    def element_seconds(self, formula: Formula) -> float:
        """Return the time of ``evaluate`` for each element, in cache."""

    @abstractmethod
    def formula_bytes(self, formula: Formula, elements: int) -> int:
        """Return the workspace of ``evaluate`` for up to so many elements."""

    @abstractmethod
    def executor(self, workspace: Workspace) -> Executor:
        """Return an executor that does its operations at once."""

    def encode(
        self, work: Callable[[Executor], None], workspace: Workspace
    ) -> Commands | None:
        """Return some work as native calls, or None if it needs Python.

        No value is changed in either case.
        """
        return None

    def evaluate(
        self,
        formula: Formula,
        arrays: Sequence[np.ndarray],
        out: np.ndarray,
        workspace: Workspace,
    ) -> None:
        """Compute a formula outside any recipe, for an input that is made as read."""
        self.executor(workspace).evaluate(formula, arrays, out)

    def replayer(self) -> Native | None:
        """Return the function that replays command buffers, if this process has one."""
        return None

    def run_reader(self) -> RunReader | None:
        """Return a function that reads files without the GIL, if there is one."""
        return None

    def read_slice(self, place: InFile, out: np.ndarray, queue: Queue) -> None:
        """Read a slice from a file by a native call. It needs a ``run_reader``."""
        raise NotImplementedError(f"the back end {self.name} cannot read files")
