"""An output that would be written in place, but might also be an input."""

from __future__ import annotations

import numpy as np

from contractile.contraction import Shape
from contractile.storage.base import extent
from contractile.storage.journal import Journal
from contractile.storage.outputs import targets
from contractile.storage.outputs.destinations import GUARD, Destination
from contractile.storage.places import Local, Place
from contractile.storage.regions import cut, whole

COPY = "copy"
"""The folder of the staged result, which is also where ``final`` does its work."""


class CopiedIn(Destination):
    """Built beside ``final``, which stays untouched until every task has finished."""

    def __init__(self, final: Destination, shape: Shape, dtype: np.dtype) -> None:
        self.final, self.shape, self.dtype = final, shape, dtype
        self.place, self.cells = final.place, final.cells
        self._metadata = targets.zarr_metadata(shape, dtype, self.cells, False)
        staging = targets.writing_overhead(self.place or Local("/"), self._metadata)
        self.overhead = max(final.overhead, staging)

    @property
    def direct(self) -> Destination:
        return self.final

    def exists(self) -> bool:
        return self.final.exists()

    def check_replaceable(self) -> None:
        self.final.check_replaceable()

    def check_nothing_else_lost(self) -> None:
        self.final.check_nothing_else_lost()

    def holds(self, job: str) -> bool:
        return self.final.holds(job)

    def identity(self) -> str:
        return f"{self.final.identity()}, copied in"

    def begin(self, work: Place) -> None:
        self.final.check_may_begin()
        (work / COPY).make_folder()
        (work / COPY / "data").make_folder()
        (work / COPY / GUARD).write(b"")

    def intact(self, work: Place) -> bool:
        return (work / COPY / GUARD).exists()

    def forget_lost(self, work: Place, journal: Journal) -> bool:
        return journal.forget_lost(self.target(work).survey())

    def target(self, work: Place) -> targets.NewZarrTarget:
        return targets.NewZarrTarget(work / COPY / "data", self._metadata, work / GUARD)

    def seal(self, work: Place, job: str) -> None:
        self.final.seal(work / COPY, job)

    def publish(self, work: Place) -> None:
        staged, everything = self.target(work), whole(self.shape)
        if not staged.survey()(everything):
            raise OSError(
                f"a part of the result in {staged.folder} has been removed. Delete "
                "that job's staging folder to start again"
            )
        self.final.begin(work / COPY)
        target = self.final.target(work / COPY)
        for cell in cut(everything, self.cells):
            values = np.empty(extent(cell), self.dtype)
            staged.read(cell, values)
            target.write(cell, values)
        target.flush([everything])
        self.final.publish(work / COPY)
        self.final.note_copied_in(work / COPY)
