"""What happens to one slice of a stage, as the facts that two models share.

``SliceModel`` finds these facts. ``memory`` adds up their bytes, and ``slice_time``
their seconds.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from contractile.contraction import Shape
from contractile.kernels import Estimate
from contractile.kernels.slice_layouts import Lying
from contractile.partition.lowering.loop_nest import LoopOp
from contractile.partition.lowering.stage_ir import Input


@dataclass(slots=True)
class SliceRead:
    """One slice of an input."""

    item: LoopOp
    source: Input
    sides: Shape
    runs: float
    """How often it is taken in one panel."""
    origin: Lying
    """How it lies in the array or panel that it comes from."""
    whole: Shape
    """The sides of that array or panel."""
    block: Shape = ()
    """If it is gathered from several blocks, their sides."""
    converted: bool = False
    """Whether it is copied in memory, to gather it or to swap its bytes."""
    buffered: bool = False
    """Whether it is copied or read into a buffer, and is not a view."""
    streamed: bool = False
    """Whether a kernel reads it straight from its file."""

    @property
    def value_bytes(self) -> int:
        return prod(self.sides) * self.source.layout.dtype.itemsize


@dataclass(slots=True)
class SliceCall:
    """One kernel call on a slice."""

    item: LoopOp
    estimate: Estimate
    """What its kernel says of it."""
    sides: Shape
    itemsize: int
    value_bytes: int
    """The bytes of one slice of its result."""
    result: Lying
    room: Shape
    """The sides of the array that it writes into."""
    runs: float
    """How often its value is computed in one panel."""
    times: float
    """How often it is called in one panel, which is more if it has its own loop."""
    state_bytes: int
    """The bytes of the state of its own reduction, beside its value."""
    adds_by_copy: bool
    """Whether it must write to a stand-in, which is then added to its total."""
    keeps_copy: list[bool]
    """For each operand that the kernel may copy, whether a copy outlasts the call."""
