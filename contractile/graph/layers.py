"""Dask layers that remember what they compute, and make their tasks when asked."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer

from contractile.graph.arrays import Chunks
from contractile.graph.operands import Job
from contractile.storage import Source


class LazyLayer(Layer):
    """The driver reads ``origin`` and never needs the tasks."""

    def __init__(
        self,
        name: str,
        chunks: Chunks,
        origin: Job | Source,
        build: Callable[[], Mapping[Any, Any]],
    ) -> None:
        super().__init__()
        self.origin = origin
        self._name, self._chunks, self._build = name, chunks, build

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
        return set(product([self._name], *(range(len(x)) for x in self._chunks)))

    def __reduce__(self) -> tuple[Any, ...]:
        state = (dict(self._tasks), self.annotations, self.collection_annotations)
        return MaterializedLayer, state


def lazy_array(
    name: str,
    chunks: Chunks,
    dtype: np.dtype,
    layer: LazyLayer,
    beneath: Mapping[str, HighLevelGraph],
) -> da.Array:
    """An array whose top layer uses the named layers of other graphs."""
    if da.array_expr_enabled():
        raise RuntimeError(
            "contractile needs Dask's setting array.query-planning to be off"
        )
    layers: dict[str, Any] = {}
    dependencies: dict[str, set[str]] = {}
    for graph in beneath.values():
        layers.update(graph.layers)
        dependencies.update(graph.dependencies)
    layers[name], dependencies[name] = layer, set()
    for below, graph in beneath.items():
        dependencies[name] |= {below} if below in graph.layers else set(graph.layers)
    meta = np.empty((0,) * len(chunks), dtype)
    return da.Array(HighLevelGraph(layers, dependencies), name, chunks, meta=meta)
