"""A node, with the name, chunks and tasks that it has as a Dask array."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task

from contractile.contraction import Chunks, Shape
from contractile.dask_interop.checksums import checksums_of, verify
from contractile.dask_interop.chunking import auto_chunks, regular_chunks, was_rechunked
from contractile.dask_interop.layers import LazyGraph, LazyLayer, new_name
from contractile.dask_interop.operands import Blocks
from contractile.dask_interop.own_graph import (
    own_tasks,
    planned_chunks,
    resources_for_later,
)
from contractile.ir import Load, Node, in_order
from contractile.ir.walking import Flat, flatten, unflatten
from contractile.storage import Source
from contractile.worker.arrays import Grid, read_block

Rule = Callable[..., Chunks]
"""Gives a result's chunks from those of its inputs."""


class Chunking:
    """Chunks that are worked out when they are first asked for.

    ``regular`` chunks have one length along each axis, which ``to_zarr`` requires.
    By default they are regular if those of any input are. ``asked`` chunks come from
    the user's ``rechunk``, and so an output gets them.
    """

    def __init__(
        self,
        rule: Rule,
        inputs: Sequence[Chunking] = (),
        regular: bool | None = None,
        asked: bool = False,
    ) -> None:
        self.asked = asked
        self.regular: bool = (
            any(x.regular for x in inputs) if regular is None else regular
        )
        self._pending: tuple[Rule, Sequence[Chunking]] | None = rule, inputs
        self._chunks: Chunks = ()

    def get(self) -> Chunks:
        waiting = [self]
        while waiting:
            last = waiting[-1]
            if (pending := last._pending) is None:
                waiting.pop()
            elif unknown := [x for x in pending[1] if x._pending is not None]:
                waiting += unknown
            else:
                chunks = pending[0](*(x._chunks for x in pending[1]))
                last._chunks = regular_chunks(chunks) if last.regular else chunks
                last._pending = None
        return self._chunks


class _Ours:
    """The Dask side of a node whose tasks we make."""

    def __init__(
        self,
        name: str,
        node: Node,
        memory: int | None,
        chunking: Chunking,
        planned: bool,
    ) -> None:
        self.name, self.chunking, self.planned = name, chunking, planned
        notes = dict(dask.get_annotations())
        self.graph = LazyGraph(
            partial(_layer, name, node, memory, chunking, planned, notes)
        )


class _Theirs:
    """The Dask side of a node that a plain Dask array computes."""

    def __init__(self, make: Callable[[], da.Array]) -> None:
        self._make = make

    @cached_property
    def array(self) -> da.Array:
        return self._make()

    @property
    def name(self) -> str:
        return self.array.name

    @property
    def graph(self) -> HighLevelGraph:
        return self.array.dask

    @property
    def chunking(self) -> Chunking:
        return Chunking(lambda: self.array.chunks, asked=was_rechunked(self.array))


Settle = Callable[[Node, int | None], Node]
"""Runs a selection's search within a budget, and gives a node of known shape for it."""


class _Unsettled:
    """The Dask side of a selection, which is that of its values once they are found."""

    def __init__(self, node: Node, memory: int | None, settle: Settle) -> None:
        self._node, self._memory, self.settle = node, memory, settle
        self.found: Lazy | None = None

    def settled(self) -> Lazy:
        if self.found is None:
            node = self.settle(self._node, self._memory)
            chunking = Chunking(partial(auto_chunks, node.shape, node.dtype))
            self.found = derived("selection", node, chunking, self._memory)
        return self.found

    @property
    def name(self) -> str:
        return self.settled().name

    @property
    def graph(self) -> HighLevelGraph:
        return self.settled().graph

    @property
    def chunking(self) -> Chunking:
        return self.settled().chunking


@dataclass(frozen=True, eq=False)
class Lazy:
    """What a lazy array is. Make one with ``derived``, ``adopted`` or ``as_lazy``."""

    node: Node
    memory: int | None
    """The smallest budget that any operation beneath it was given."""
    cells: Shape | None
    """The chunk shape that the caller asked for, if there is one for all chunks."""
    _side: _Ours | _Theirs | _Unsettled

    @property
    def name(self) -> str:
        return self._side.name

    @property
    def chunking(self) -> Chunking:
        return self._side.chunking

    @property
    def chunks(self) -> Chunks:
        return self._side.chunking.get()

    @property
    def graph(self) -> HighLevelGraph:
        return self._side.graph

    @property
    def planned(self) -> bool:
        """Whether the planner chooses its chunks, as it does for our contractions."""
        return isinstance(self._side, _Ours) and self._side.planned

    @property
    def shape(self) -> Shape:
        return self.settled().node.shape

    def settled(self, run: bool = True) -> Lazy:
        """Return this array with a known length, for which a selection runs its search.

        Without ``run``, a selection whose search has not yet run is left as it is.
        """
        if not isinstance(side := self._side, _Unsettled):
            return self
        return side.settled() if run else side.found or self

    @property
    def meta(self) -> np.ndarray:
        return np.empty((0,) * self.node.ndim, self.node.dtype)

    def plain(self) -> da.Array:
        return da.Array(self.graph, self.name, self.chunks, meta=self.meta)

    def __reduce__(self) -> tuple[Any, ...]:
        node, side = self.node, self._side
        verify(*checksums_of(in_order([node])))  # The pickle does not keep them.
        common = flatten(node), self.memory
        if isinstance(side, _Ours):
            return _unpickled, (
                *common,
                self.cells,
                self.name,
                self.chunks,
                side.planned,
            )
        if isinstance(side, _Unsettled):
            return _unpickled_selection, (*common, side.settle)
        if isinstance(node, Load) and isinstance(node.origin, Blocks):
            return _unpickled_theirs, (*common, side.array)
        # Dask's graph would say the same again, and hold a second copy of the data.
        name = new_name(self.name.partition("-")[0])
        return _unpickled, (*common, None, name, self.chunks, False)


def derived(
    operation: str,
    node: Node,
    chunking: Chunking | None,
    memory: int | None = None,
    cells: Shape | None = None,
) -> Lazy:
    """Make the ``Lazy`` of a node.

    Without a ``chunking``, the planner chooses its chunks.
    """
    if da.array_expr_enabled():
        raise RuntimeError(
            "contractile needs Dask's setting array.query-planning to be off"
        )
    planned = chunking is None
    chunking = chunking or Chunking(partial(planned_chunks, node, memory))
    side = _Ours(new_name(operation), node, memory, chunking, planned)
    return Lazy(node, memory, cells, side)


def adopted(node: Node, memory: int | None, make: Callable[[], da.Array]) -> Lazy:
    """Make the ``Lazy`` of a node whose tasks come from Dask.

    ``make`` returns a plain Dask array of the node's values, which nobody changes.
    """
    return Lazy(node, memory, None, _Theirs(make))


def unsettled(node: Node, memory: int | None, settle: Settle) -> Lazy:
    """Make the ``Lazy`` of a selection, whose length is found when it is needed."""
    return Lazy(node, memory, None, _Unsettled(node, memory, settle))


def least(budgets: Iterable[int | None]) -> int | None:
    return min([x for x in budgets if x is not None], default=None)


def _layer(
    name: str,
    node: Node,
    memory: int | None,
    chunking: Chunking,
    planned: bool,
    annotations: dict[str, Any],
) -> LazyLayer:
    chunks = chunking.get()
    source = node.origin if isinstance(node, Load) else None
    if isinstance(source, Source) and source.portable:
        tasks = partial(_reading_tasks, source, name, chunks)
    else:
        tasks = partial(
            own_tasks, node, name, chunks, resources_for_later(memory), planned
        )
    layer = LazyLayer(
        name, chunks, node, memory, partial(_verifying, name, node, tasks)
    )
    layer.annotations = annotations or None  # Those of the call, not those of now.
    return layer


def _verifying(
    name: str, node: Node, make: Callable[[], dict[Any, Any]]
) -> dict[Any, Any]:
    """Make the tasks, whose blocks wait for a check of the operands' checksums."""
    tasks, checksums = make(), checksums_of(in_order([node]))
    if not checksums:
        return tasks
    check = Task(f"verify-{name}", verify, *checksums)
    return {check.key: check} | {
        key: Task(key, _second, check.ref(), task) if key[0] == name else task
        for key, task in tasks.items()
    }


def _second(_: object, value: Any) -> Any:
    return value


def _reading_tasks(source: Source, name: str, chunks: Chunks) -> dict[Any, Any]:
    grid = Grid(chunks)
    keys = (((name, *index), grid.region(index)) for index in grid)
    return {key: Task(key, read_block, source, region) for key, region in keys}


def _unpickled(
    flat: Flat,
    memory: int | None,
    cells: Shape | None,
    name: str,
    chunks: Chunks,
    planned: bool,
) -> Lazy:
    node = unflatten(flat)
    side = _Ours(name, node, memory, Chunking(lambda: chunks), planned)
    return Lazy(node, memory, cells, side)


def _unpickled_theirs(flat: Flat, memory: int | None, array: da.Array) -> Lazy:
    return adopted(unflatten(flat), memory, lambda: array)


def _unpickled_selection(flat: Flat, memory: int | None, settle: Settle) -> Lazy:
    return unsettled(unflatten(flat), memory, settle)
