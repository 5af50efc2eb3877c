"""Saves a chain's small intermediates, so that a stopped job goes on where it was.

They lie in memory while the job runs, and the driver holds on to those that later
stages need. It writes them at a stop and at each checkpoint, as finished arrays in
scratch storage, which is where the next run looks. A job that ends first writes none.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf

import numpy as np

from contractile.contraction import Region
from contractile.dask_interop.builder import Place
from contractile.ir import Node, in_order
from contractile.partition import Pipeline
from contractile.storage import Scratch
from contractile.storage.regions import volume, whole
from contractile.worker.arrays import index_of

# Together they may take this share of the budget, which is within any plan's margin.
_BUDGET_SHARE = 1 / 32
# Fetching one from a cluster may take this share of the job's time, or a moment.
_TIME_SHARE, _MOMENT_SECONDS = 0.01, 0.05


class SmallIntermediates:
    """``key_of`` names a node in scratch storage, and ``interval`` is in seconds."""

    def __init__(
        self,
        pipeline: Pipeline,
        scratch: Scratch,
        several_hosts: bool,
        key_of: Callable[[Node], str],
        interval: float,
    ) -> None:
        self._scratch, self._several_hosts = scratch, several_hosts
        self._key_of, self._interval = key_of, interval
        self._due = time.monotonic() + interval
        self._room = int(_BUDGET_SHARE * pipeline.machine.memory)
        largest = min(self._room, _worth_fetching(pipeline))
        self.nodes = {
            (number, n): node
            for number, stage in enumerate(pipeline.stages)
            for n, node in enumerate(pipeline.bindings[number].results)
            if stage.keepings[n] in ("memory", "blocks") and node.nbytes <= largest
        }
        """The intermediates that are wanted."""
        self._readers = _readers(pipeline, set(self.nodes.values()))
        self._values: dict[Place, np.ndarray] = {}
        self._lacking: dict[Place, int] = {}
        """For each that has begun to arrive, the number of values still to come."""

    def receive(self, place: Place, region: Region, values: np.ndarray) -> None:
        """Take a finished part of an intermediate. No part may come twice."""
        node = self.nodes[place]
        if place not in self._lacking:
            self._lacking[place] = node.size
            self._values[place] = np.empty(node.shape, node.dtype)
        self._values[place][index_of(region)] = values
        self._lacking[place] -= volume(region)
        if self._lacking[place]:
            return
        for other in [x for x in self._values if self._is_superseded(x)]:
            del self._values[other]
        held = sum(x.nbytes for x in self._values.values())
        if held > self._room or time.monotonic() >= self._due:
            self._save()

    @contextmanager
    def saved_at_a_stop(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(OSError):  # The first error is the one to report.
                self._save()
            raise

    def _is_finished(self, place: Place) -> bool:
        return self._lacking.get(place) == 0

    def _is_superseded(self, place: Place) -> bool:
        """Tell whether all that is made from an intermediate is saved or held."""
        made = [place, *self._readers[self.nodes[place]]]
        return all(map(self._is_finished, made))

    def _save(self) -> None:
        for place in list(filter(self._is_finished, self._values)):
            node = self.nodes[place]
            target, _, journal = self._scratch.array(
                self._key_of(node), node.shape, node.dtype, self._several_hosts
            )
            target.write(whole(node.shape), self._values[place])
            journal.mark([whole(node.shape)])
            del self._values[place]
        self._due = time.monotonic() + self._interval


def _worth_fetching(pipeline: Pipeline) -> float:
    """Return the most bytes of an intermediate that the driver can afford to get."""
    if not pipeline.machine.distributed:
        return inf
    seconds = max(_MOMENT_SECONDS, _TIME_SHARE * pipeline.seconds)
    return seconds * pipeline.machine.link_rate


def _readers(pipeline: Pipeline, wanted: set[Node]) -> dict[Node, list[Place]]:
    """List, for each wanted node, the results of the stages that read it."""
    found: dict[Node, list[Place]] = defaultdict(list)
    for number, bindings in enumerate(pipeline.bindings if wanted else ()):
        virtual = [x for x in bindings.reads if x.is_virtual_source]
        for node in wanted.intersection(bindings.reads + in_order(virtual, wanted)):
            found[node] += [(number, n) for n in range(len(bindings.results))]
    return found
