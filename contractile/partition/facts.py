"""What the planner is told: where arrays lie, where results go, and on what it runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from contractile.contraction import Contraction, Shape

Path = tuple[tuple[int, ...], ...]
"""An order of pairwise steps, written as opt_einsum writes it."""


@dataclass(frozen=True)
class Machine:
    """``threads`` and ``memory``, the budget in bytes, are those of one worker."""

    workers: int
    threads: int
    memory: int
    distributed: bool = False
    compiled: bool = False
    """Whether Numba kernels may be used."""


@dataclass(frozen=True)
class Layout:
    """Where an operand lies.

    ``memory`` is one array and ``blocks`` a grid of them, in the task's process.
    ``tasks`` are blocks that Dask delivers. ``stored`` is read by region.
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
    overhead: int = 0
    read_rate: float = 2e9
    request_seconds: float = 2e-6
    entries: int = 0
    """How many values a sparse array stores."""
    crowding: tuple[tuple[tuple[int, int], ...], ...] = ()
    """For each axis of a sparse array, ever longer spans and their most entries."""
    copies: int = 0
    """Of blocks on a cluster, the most bytes that a worker could fetch and that the
    budget must count. Dask keeps them for longer than the task that needed them."""
    after: tuple[int, ...] = ()
    """The requests whose results reading it needs."""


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


@dataclass(frozen=True)
class Request:
    """One contraction of a job."""

    contraction: Contraction
    operands: tuple[Layout | int, ...]
    """Each is a layout, or the number of the earlier request whose result it is."""
    twins: tuple[int, ...]
    """For each operand, the first that is the same array."""
    paths: tuple[Path, ...]
    """The orders to choose from."""
    sink: Sink | None
    """None if only later requests use the result."""
