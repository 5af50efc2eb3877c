"""The kinds of operand, and how a task gets at each."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph

from contractile.contraction import Contraction, Shape
from contractile.graph.arrays import Chunks, Grid, SparseSource
from contractile.graph.expressions import Expression
from contractile.partition import Path
from contractile.storage import Source


@dataclass(eq=False)
class Operand:
    shape: Shape
    dtype: np.dtype
    identity: Hashable = field(default=None, kw_only=True)
    """Equal for two operands of one call that are the same array."""
    transposes: tuple[Operand, tuple[int, ...]] | None = field(
        default=None, kw_only=True
    )
    """If known, another operand and the axes by which this is its transpose."""

    def leaves(self) -> Iterator[Operand]:
        yield self


@dataclass(eq=False)
class Readable(Operand):
    """A file or an array in memory, which a task reads by region."""

    source: Source


@dataclass(eq=False)
class Sparse(Operand):
    source: SparseSource


@dataclass(eq=False)
class Blocks(Operand):
    """Blocks that Dask computes, or holds on workers."""

    name: str
    chunks: Chunks
    graph: HighLevelGraph
    held: bool = False
    """Whether all of them exist already."""

    @cached_property
    def grid(self) -> Grid:
        return Grid(self.chunks)

    def key(self, index: tuple[int, ...]) -> Any:
        return (self.name, *index)


@dataclass(eq=False)
class LocalBlocks(Readable):
    """A Dask array whose blocks are in this process, as after ``persist``."""

    blocks: Blocks


@dataclass(eq=False)
class Result(Operand):
    """An unmodified result of contractile's."""

    job: Job
    blocks: Blocks


@dataclass(eq=False)
class Narrow(Operand):
    """Slices, transposes and elementwise arithmetic over other operands."""

    expression: Expression
    parts: tuple[Operand, ...]

    def leaves(self) -> Iterator[Operand]:
        yield from self.parts


@dataclass(eq=False)
class Job:
    """One call of an operation."""

    operation: str
    contraction: Contraction
    operands: tuple[Operand, ...]
    paths: tuple[Path, ...]
    memory: int | None = None
    cells: Shape | None = None
    """The chunk shape that the caller asked for, if there is one for all chunks."""

    @property
    def twins(self) -> tuple[int, ...]:
        identities = [x if x.identity is None else x.identity for x in self.operands]
        first: dict[Hashable, int] = {}
        return tuple(first.setdefault(x, n) for n, x in enumerate(identities))

    def leaves(self) -> Iterator[Operand]:
        for operand in self.operands:
            yield from operand.leaves()
