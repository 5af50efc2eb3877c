"""Loads: where the values of a program come from."""

from __future__ import annotations

import pickle
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph

from contractile.contraction import Chunks, Shape
from contractile.ir import Node, build
from contractile.ir.operators import Symbol
from contractile.runtime.arrays import Grid
from contractile.storage import Source


@dataclass(eq=False)
class Blocks:
    """Blocks that Dask computes, or holds on workers."""

    shape: Shape
    dtype: np.dtype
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

    @property
    def identity(self) -> Hashable:
        """The name alone will not do: ``persist`` gives other tasks the same one."""
        return self.name, Same(self.graph.layers.get(self.name, self.graph))


class Same:
    """Equal for one object, which it holds so that no other takes its address."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self._value is other._value

    def __hash__(self) -> int:
        return id(self._value)


def load_source(source: Source, key: Hashable = None, decode: bool = True) -> Node:
    """The values of a source. Every source enters a program here."""
    node = build.load(source, key)
    return decoded(node, source) if decode else node


def decoded(stored: Node, source: Source) -> Node:
    """Numbers that are stored as the source's are."""
    decoding = source.decoding
    return stored if decoding is None else decoding.apply(Symbol(stored)).node


def load_wrapped(source: Source, wrapped: object, decode: bool = True) -> Node:
    """The source over another library's array: one load, while it is unchanged."""
    state = pickle.dumps(source) if source.portable else None
    return load_source(source, (Same(wrapped), state), decode)


def load_blocks(blocks: Blocks) -> Node:
    return build.load(blocks, blocks.identity)
