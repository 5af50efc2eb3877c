"""A program that is used again and again, with its small reductions computed once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from contractile.dask_interop import Lazy
from contractile.dask_interop.checksums import (
    Checksum,
    checksums_of,
    digest_of_array,
    verify,
)
from contractile.dask_interop.inputs import from_node
from contractile.dask_interop.operands import Blocks
from contractile.dask_interop.program import loads_of
from contractile.dask_interop.snapshots import is_copy
from contractile.driver import held_memory
from contractile.driver.persisting import persisted
from contractile.ir import Load, Node, in_order
from contractile.ir.signatures import exchanged
from contractile.scheduler_config import find_resources
from contractile.storage import Source
from contractile.storage.input_changes import Inputs
from contractile.storage.pinning import pinned

# The results that are kept may take this share of the budget, and so many bytes.
_SHARE, _MOST_BYTES = 1 / 16, 2**26


class Invariants:
    """The values of a program's small reductions, for as long as their inputs last.

    Files are watched by their times, and arrays in memory by their checksums.
    """

    def __init__(self, caller: str, lazy: Lazy) -> None:
        budget = find_resources(lazy.memory).memory
        room = min(_SHARE * budget, _MOST_BYTES, held_memory.room(budget))
        small = _small_results(lazy.node, room)
        self._loads = loads_of(small)
        files = [x.origin for x in self._loads if _is_file(x)]
        for source in files:
            pinned(source)  # After this, any change gives a file another time.
        self._files, self._digests = Inputs([], files), self._live_digests()
        values = []
        if small:
            values = persisted(caller, list(map(from_node, small)), lazy.memory)
        (root,) = exchanged([lazy.node], dict(zip(small, values, strict=True)))
        self.program = root if small else None
        """The program with loads in the place of those results, if it has any."""

    def are_current(self) -> bool:
        """Tell whether the inputs are as they were. Raises if an operand may not
        change, and has."""
        verify(*checksums_of(self._loads))
        return self._files.spoilt() is None and self._digests == self._live_digests()

    def _live_digests(self) -> list[bytes]:
        return [digest_of_array(x.origin) for x in self._loads if _is_live(x)]


def _small_results(root: Node, room: float) -> list[Node]:
    """Find the uppermost nodes that come from a reduction, and fit in so many bytes."""
    nodes: Sequence[Node] = in_order([root])
    reduced, unwatched = set[Node](), set[Node]()
    for node in nodes:
        if node.reduces or not reduced.isdisjoint(node.operands):
            reduced.add(node)
        if not (_can_be_watched(node) and unwatched.isdisjoint(node.operands)):
            unwatched.add(node)
    found, needed = [], {root}
    for node in reversed(nodes):
        if node not in needed or node not in reduced:
            continue
        if node.is_view or node in unwatched or node.nbytes > room:
            needed.update(node.operands)
        else:
            found.append(node)
            room -= node.nbytes
    return found


def _can_be_watched(node: Node) -> bool:
    """Tell whether a change to the values that a node brings in would be noticed."""
    if not isinstance(node, Load):
        return True
    origin = node.origin
    if isinstance(origin, Blocks):
        return origin.held
    if isinstance(origin, np.ndarray) or isinstance(node.key, Checksum):
        return True
    return _is_file(node) or (origin.portable and not origin.is_opaque)


def _is_file(load: Load) -> bool:
    return isinstance(load.origin, Source) and bool(load.origin.locations())


def _is_live(load: Load) -> bool:
    """Tell whether it is an array that the user may change between two jobs."""
    fixed = load.key is held_memory.PERSISTED or isinstance(load.key, Checksum)
    return isinstance(load.origin, np.ndarray) and not (fixed or is_copy(load))
