"""Dask layers that remember what they compute, and make their tasks when asked."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer

from contractile.contraction import Chunks
from contractile.dask_interop.operands import Blocks
from contractile.ir import Load, Node, in_order

_BENEATH: WeakKeyDictionary[Node, tuple[Blocks, ...]] = WeakKeyDictionary()


def new_name(operation: str) -> str:
    return f"{operation}-{os.urandom(16).hex()}"


class LazyLayer(Layer):
    """The driver reads ``node`` and ``memory``, and never needs the tasks."""

    def __init__(
        self,
        name: str,
        chunks: Chunks,
        node: Node,
        memory: int | None,
        build: Callable[[], Mapping[Any, Any]],
    ) -> None:
        super().__init__()
        self.name, self.chunks, self.node, self.memory = name, chunks, node, memory
        self._build = build

    @cached_property
    def _tasks(self) -> Mapping[Any, Any]:
        return self._build()

    def __getitem__(self, key: Any) -> Any:
        return self._tasks[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    def is_materialized(self) -> bool:
        return "_tasks" in vars(self)

    def get_output_keys(self) -> set[Any]:
        return set(product([self.name], *(range(len(x)) for x in self.chunks)))

    def __reduce__(self) -> tuple[Any, ...]:
        state = (dict(self._tasks), self.annotations, self.collection_annotations)
        return MaterializedLayer, state


class LazyGraph(HighLevelGraph):
    """A layer over the graphs of all the blocks that it reads.

    To tell whether an object is a collection, Dask asks for its graph, and xarray
    has it do so at every step. So even the list of layers waits until it is used.
    """

    def __init__(self, top: Callable[[], LazyLayer]) -> None:
        self._top = top
        self.key_dependencies = {}

    @cached_property
    def _parts(self) -> tuple[dict[str, Any], dict[str, set[str]]]:
        top = self._top()
        layers: dict[str, Any] = {}
        dependencies: dict[str, set[str]] = {}
        used: set[str] = set()
        for below in _blocks_beneath(top.node):
            theirs = below.graph.layers
            layers.update(theirs)
            dependencies.update(below.graph.dependencies)
            used |= {below.name} if below.name in theirs else set(theirs)
        return layers | {top.name: top}, dependencies | {top.name: used}

    @property
    def layers(self) -> dict[str, Any]:  # type: ignore[override]
        return self._parts[0]

    @property
    def dependencies(self) -> dict[str, set[str]]:  # type: ignore[override]
        return self._parts[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return HighLevelGraph, self._parts


def _blocks_beneath(root: Node) -> tuple[Blocks, ...]:
    """Return the Dask operands beneath a node.

    The answer is cached, since a chain that Dask looks at after each step would
    otherwise take quadratic time.
    """
    found: dict[Blocks, None] = {}
    for node in in_order([root], _BENEATH):
        found.update(dict.fromkeys(_BENEATH.get(node, ())))
        if isinstance(node, Load) and isinstance(node.origin, Blocks):
            found[node.origin] = None
    _BENEATH[root] = tuple(found)
    return tuple(found)
