"""Threads that fill a task's panels from slow storage while the task computes."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import numpy as np

from contractile.contraction import Region
from contractile.kernels import interrupts
from contractile.partition.cost.read_ahead import window_bytes
from contractile.scheduler_config import single_threaded_blas
from contractile.scheduler_config.pools import ReleasingPool
from contractile.storage import Source
from contractile.storage.places import prefetching
from contractile.worker.meters import Meter
from contractile.worker.virtual_sources import VirtualSource


class Readers:
    def __init__(self, pool: ReleasingPool) -> None:
        self._pool, self._interrupt = pool, interrupts.current()

    def start(
        self, source: Source, region: Region, out: np.ndarray, meter: Meter
    ) -> Future[None]:
        """Begin to fill ``out``, with the room that the plan has counted for that."""
        return self._pool.submit(self._read, source, region, out, meter)

    def _read(
        self, source: Source, region: Region, out: np.ndarray, meter: Meter
    ) -> None:
        with (
            self._interrupt.heeded(),
            meter.fetching(out.nbytes),
            single_threaded_blas(),
            np.errstate(all="ignore"),
            prefetching.room_for(window_bytes(out.nbytes)),
        ):
            if isinstance(source, VirtualSource):
                source.expect(region)
            source.read(region, out)


@contextmanager
def readers(threads: int) -> Iterator[Readers]:
    """Give readers, and wait at the end until none is still filling a buffer."""
    with ReleasingPool(threads, "contractile-reads") as pool:
        yield Readers(pool)
