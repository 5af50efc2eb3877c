"""What earlier runs of a job have left of one stage."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from contractile.contraction import Region
from contractile.graph.tasks import mirrored, sum_key
from contractile.partition import Stage
from contractile.storage import Journal, Partial, subtract
from contractile.storage.regions import volume, whole


class Earlier:
    def __init__(
        self, stage: Stage, journal: Journal | None, complete: bool = False
    ) -> None:
        self._stage = stage
        journal = None if complete else journal
        self._finished = journal.finished() if journal else []
        self._partials = journal.partials(sum_key(stage)) if journal else []
        self._finished_index = _Index(self._finished)
        self._partial_index = _Index([partial.region for partial in self._partials])
        self.share = float(complete)
        """The part of the result that has been written; 1 only if all has."""
        if self._finished:
            left = sum(map(volume, subtract(whole(stage.shape), self._finished)))
            self.share = min(1 - left / prod(stage.shape), 0.999999) if left else 1.0

    def left_of(
        self, region: Region
    ) -> tuple[tuple[Region, ...], tuple[Partial, ...]] | None:
        """A tile's finished regions and saved sums; None if nothing is left to do."""
        stage, work = self._stage, self._stage.work
        if self.share == 1:
            return None
        finished: list[Region] = []
        if self._finished:
            missing = self._missing(region)
            if (image := mirrored(stage, region)) != region:
                missing += [mirrored(stage, part) for part in self._missing(image)]
            if not missing:
                return None
            finished = subtract(region, missing)
        spans = dict(zip(work.output, region, strict=True))
        met = self._partial_index.meeting(tuple(spans[label] for label in work.kept))
        return tuple(finished), tuple(self._partials[n] for n in met)

    def _missing(self, region: Region) -> list[Region]:
        met = self._finished_index.meeting(region)
        return subtract(region, [self._finished[n] for n in met])


class _Index:
    """Finds the regions that meet another, without a Python loop over all of them."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._bounds = np.array(regions, np.int64) if regions else None

    def meeting(self, region: Region) -> list[int]:
        if self._bounds is None:
            return []
        bounds = self._bounds.reshape(len(self._bounds), len(region), 2)
        ours = np.array(region, np.int64).reshape(len(region), 2)
        meets = (bounds[..., 0] < ours[:, 1]) & (ours[:, 0] < bounds[..., 1])
        return np.flatnonzero(meets.all(axis=1)).tolist()
