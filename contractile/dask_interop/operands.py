"""Loads: where the values of a program come from."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph

from contractile.contraction import Chunks, Shape
from contractile.ir import Node, build
from contractile.ir.operators import Symbol
from contractile.ir.ops.concat import MOST_PIECES
from contractile.storage import Source
from contractile.storage.decoding import Decoding, chosen_decoding
from contractile.worker.arrays import Grid
from contractile.worker.ranges import RangeSource

_MOST_FACTORS = 2**17
LONGEST_HELD_RANGE = 2**16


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


def load_source(
    source: Source, key: Hashable = None, decode: bool | None = None
) -> Node:
    """Return the node for a source's values. Every source enters a program here."""
    node = build.load(source, key)
    return _decoded(node, chosen_decoding(source.decoding, decode, source))


def load_joined(
    sources: Sequence[Source], axis: int, stack: bool, decode: bool | None
) -> Node:
    """Return the node for sources side by side.

    Each is a load with its own decoding, unless many can share one.
    """
    decodings = [chosen_decoding(x.decoding, decode, x) for x in sources]
    shared = None
    if all(decodings) and len(sources) > MOST_PIECES:
        shared = _shared_decoding(sources, axis, stack)
    parts = [load_source(x, decode=False if shared else decode) for x in sources]
    if stack:
        shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
        parts = [build.reshape(x, shape) for x in parts]
    return _decoded(build.concat(parts, axis) if len(parts) > 1 else parts[0], shared)


def _shared_decoding(
    sources: Sequence[Source], axis: int, stack: bool
) -> Decoding | None:
    """Find one decoding for all sources.

    Where only scales and offsets differ, those become arrays along the axis.
    """
    first, *others = decodings = [x.decoding for x in sources]
    if first is None or any(x.dtype != sources[0].dtype for x in sources):
        return None
    if all(x == first for x in others):
        return first
    lengths = [1 if stack else x.shape[axis] for x in sources]
    if sum(lengths) > _MOST_FACTORS or not all(map(first.is_like, others)):
        return None
    after = (1,) * (len(sources[0].shape) + stack - axis - 1)

    def along(name: str) -> Symbol | None:
        if getattr(first, name) is None:
            return None
        each = np.array([getattr(x, name) for x in decodings])
        return Symbol(build.load(each.repeat(lengths).reshape(-1, *after)))

    return replace(first, scale=along("scale"), offset=along("offset"))


def _decoded(stored: Node, decoding: Decoding | None) -> Node:
    return stored if decoding is None else decoding.apply(Symbol(stored)).node


def load_wrapped(source: Source, wrapped: object, decode: bool = True) -> Node:
    """Return the node for a source over another library's array, which is the same
    load for as long as that array is unchanged."""
    state = pickle.dumps(source) if source.portable else None
    return load_source(source, (Same(wrapped), state), None if decode else False)


def load_blocks(blocks: Blocks) -> Node:
    return build.load(blocks, blocks.identity)


def load_range(start: int, length: int) -> Node:
    """Load ``start + np.arange(length)``. A long one is made as it is read."""
    if length > LONGEST_HELD_RANGE:
        return build.load(RangeSource(start, length))
    return build.load(start + np.arange(length))
