"""What the planner is told: where arrays lie, where results go, and on what it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from typing import Literal, NamedTuple, Protocol

import numpy as np

from contractile.contraction import Shape
from contractile.ir import Node
from contractile.kernels import Backend, backend_for
from contractile.partition.options import Options, current_options

DEFAULT_LINK_RATE = 5e8


@dataclass(frozen=True)
class Machine:
    """``threads`` and ``memory``, the budget in bytes, are those of one worker."""

    workers: int
    threads: int
    memory: int
    distributed: bool = False
    backend: Backend = field(default_factory=backend_for)
    """The best back end that every worker can run."""
    on_demand: int = 0
    """How many of the workers exist only if the cluster grows."""
    all_running: bool = True
    """Whether every worker has started. If not, tasks that are given a worker of their
    own would pile up on the others."""
    several_hosts: bool = False
    """Whether the workers reach even files over their links."""
    team: int = 1
    """The threads of each task, of which a worker runs ``threads`` at once."""
    seated: bool = False
    """Whether each task is given its worker, and no other stage need run beside it."""
    options: Options = field(default_factory=current_options)
    link_rate: float = DEFAULT_LINK_RATE
    """The bytes a second that a worker can receive from the others and from remote
    storage, and can send to them at the same time. Its threads share both."""

    @property
    def slots(self) -> int:
        """How many tasks run at once, on all workers together."""
        return self.workers * self.threads


class Scaling(Protocol):
    """The costs of a virtual source that are not in proportion to the box that is read.

    It must be hashable. ``sides`` are those of the box.
    """

    def read_factor(self, sides: Sequence[int]) -> float:
        """Return how many values are read for each value of this box."""


class Halo(Protocol):
    """The operand of sliding windows, of which a box is read for each box of them.

    It must be hashable.
    """

    @property
    def shape(self) -> Shape: ...

    @property
    def layout(self) -> Layout: ...

    def covered(self, sides: Sequence[int]) -> Shape:
        """Return the sides of the operand's box."""

    def strides(self, steps: Sequence[int]) -> Shape:
        """Return the multiples at which its boxes begin, given those of the windows'.
        Along an axis that is not cut, that is 0."""


class Sparsity(NamedTuple):
    """What a sparse array's entries cost. A box costs as much as the lines that it
    meets, which are its rows if those are its slowest axis."""

    entries: int
    scanned: int
    """How many are read to get those."""
    seconds: float
    """The time to read them all once."""
    call_seconds: float
    """What each read of a box takes besides."""
    stored_bytes: int
    """The bytes that come from storage for them all."""
    entry_bytes: int
    """The most memory for each entry of a piece, while it is read."""


@dataclass(frozen=True)
class Layout:
    """Where an operand lies.

    ``memory`` is one array and ``blocks`` a grid of them, in the task's process.
    ``tasks`` are blocks that Dask delivers. ``stored`` is read by region, and
    ``sparse`` likewise, but as entries.
    """

    home: Literal["memory", "blocks", "tasks", "stored", "sparse"]
    dtype: np.dtype
    order: tuple[int, ...]
    """The axes from slowest to fastest."""
    chunks: Shape = ()
    """The largest block or unit of storage; empty if the array is not cut."""
    edges: tuple[tuple[int, ...], ...] = ()
    """For each axis, where its blocks begin."""
    strided: bool = False
    """Whether there are gaps between the elements, so that BLAS may need a copy."""
    cropped: tuple[int, ...] = ()
    """If it is a box out of a dense array, the axes that end in a gap."""
    overhead: int = 0
    read_rate: float = 2e9
    request_seconds: float = 2e-6
    concurrent: bool = False
    """Whether its storage is slow to answer, but takes many requests at once."""
    sparsity: Sparsity | None = None
    copies: int = 0
    """Of blocks on a cluster, the most bytes that a worker could fetch and that the
    budget must count. Dask keeps them for longer than the task that needed them."""
    gap: int = 0
    """Reading uncut storage crosses unwanted stretches of up to so many bytes."""
    spread: float = 1.0
    """The bytes that come from storage for each byte of it that is read."""
    stored_share: float = 1.0
    """The share of those that is left where they are compressed, if it is known."""
    fetched: float = 0.0
    """The bytes of Dask's blocks that a task holds for each byte that it reads."""
    blocks_beneath: int = 0
    """The bytes of all the blocks that it is made from."""
    pieces: Shape = ()
    """If it is joined from others, how many lie along each axis."""
    backend: Backend | None = None
    """The back end that must be loaded to make it as it is read, if any."""
    streams: int = 0
    """If native code can read it straight from a file, the elements of each run."""
    repeats: tuple[int, ...] = ()
    """If it is a map, the axes along which its largest operand repeats."""
    scaling: Scaling | None = None
    halo: Halo | None = None

    def values_held(self, sides: Sequence[int]) -> int:
        """Return how many values a panel of this box holds."""
        return prod(self.halo.covered(sides) if self.halo else sides)

    def read_factor(self, sides: Sequence[int]) -> float:
        return self.scaling.read_factor(sides) if self.scaling else 1.0


@dataclass(frozen=True)
class Sink:
    """Where a stage's tiles go: into one array, back to Dask, to storage, or from a
    cluster's workers to the driver, which fetches each as it is finished."""

    kind: Literal["memory", "blocks", "stored", "driver"]
    cells: Shape = ()
    """Tiles must be unions of cells of this shape; empty for any."""
    overhead: int = 0
    contiguous: bool = False
    """Whether storage is one C-ordered run, so that narrow tiles write slowly."""
    gap: int = 0
    """As in ``Layout``, for reading it back."""
    largest: Shape = ()
    """The longest sides that a tile may have; empty for any."""
    remote: bool = False
    """Whether the storage is an object store, which is reached over the link."""


@dataclass(frozen=True)
class Driver:
    """What ``compute`` and ``store`` offer a plan, beyond a result's own graph."""

    scratch: Callable[[Shape, np.dtype], Sink]
    resident: int = 0
    """Bytes of operands that the driver puts on each worker."""
    shared: bool = True
    """Whether all workers can be expected to see the scratch storage."""
    frugal: bool = False
    """Whether a cluster's workers keep no intermediate, so that none is fetched."""
    copy_room: int = 0
    """The bytes of scratch storage that copies of slow inputs may take."""


@dataclass(frozen=True)
class Request:
    """A program after rewriting, with the place of each of its loads."""

    roots: tuple[Node, ...]
    sinks: tuple[Sink, ...]
    layouts: Mapping[Node, Layout]
    stored: frozenset[Node] = frozenset()
    """Intermediates that an earlier run has begun to put in scratch storage."""
    begun: frozenset[Node] = frozenset()
    """Products of which an earlier run has left partial sums."""
    ragged: bool = False
    """Whether earlier runs, on other plans, have done parts of the tiles."""
    cells: Mapping[Node, Shape] = field(default_factory=dict)
    """The cells of those in ``stored`` that lack scratch storage's usual ones."""


def in_memory(rank: int, dtype: np.dtype) -> Layout:
    return Layout("memory", dtype, tuple(range(rank)))


def in_blocks(home: str, chunks: Sequence[Sequence[int]], dtype: np.dtype) -> Layout:
    """The layout of C-ordered blocks with Dask's ``chunks``."""
    return Layout(
        "tasks" if home == "tasks" else "blocks",
        dtype,
        tuple(range(len(chunks))),
        chunks=tuple(max(1, *axis) for axis in chunks),
        edges=tuple(tuple(accumulate(axis[:-1], initial=0)) for axis in chunks),
    )
