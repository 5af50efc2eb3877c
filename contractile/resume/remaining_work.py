"""The work of one stage that remains after earlier runs of the job."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from contractile.contraction import Region, Term
from contractile.partition import Stage
from contractile.recipe import Box
from contractile.storage import Partial, subtract
from contractile.storage.regions import volume, whole
from contractile.worker.accumulators import spans_of
from contractile.worker.tiles import Checkpoints, Left, mirrored


class Earlier:
    """Works out what is left to do of each tile of a stage.

    ``finished`` has, for each result, the regions that have been written. ``inherited``
    are partial sums saved under a key other than the checkpoints' own.
    """

    def __init__(
        self,
        stage: Stage,
        finished: Sequence[Sequence[Region]],
        checkpoints: Checkpoints | None,
        inherited: Sequence[Partial] = (),
    ) -> None:
        self._stage, stage_ir = stage, stage.stage_ir
        self._finished = [_Index(regions) for regions in finished]
        self.share = min(map(_share, map(stage_ir.shape, stage_ir.results), finished))
        """The fraction written of the least complete result; 1 only if all are done."""
        self._partials = []
        if checkpoints is not None and self.share < 1:
            self._partials = checkpoints.journal.partials(checkpoints.key, inherited)
        self._partials = list(filter(self._fits, self._partials))
        rank = len(stage_ir.parallel)
        self._saved = _Index([partial.region[:rank] for partial in self._partials])
        self.has_work = any(finished) or bool(self._partials)
        """Whether earlier runs have left anything."""

    def left_of(self, box: Box) -> Left | None:
        """Return what is left to do of a tile, or None if it is finished."""
        stage_ir = self._stage.stage_ir
        if self.share == 1:
            return None
        kept = spans_of(stage_ir, stage_ir.parallel, box)
        partials = tuple(self._partials[n] for n in self._saved.meeting(kept))
        if not any(index.regions for index in self._finished):
            return Left(partials=partials)
        parts, missing = [], []
        for result, index in zip(stage_ir.results, self._finished, strict=True):
            region = spans_of(stage_ir, result.output, box)
            lacking = index.missing(region)
            if (image := mirrored(self._stage, region)) != region:
                lacking += [mirrored(self._stage, x) for x in index.missing(image)]
            parts.append(tuple(subtract(region, subtract(region, lacking))))
            missing += [self._widened(result.output, part) for part in lacking]
        if not missing:
            return None
        return Left(tuple(parts), tuple(subtract(kept, missing)), partials)

    def _fits(self, partial: Partial) -> bool:
        """Return whether this stage's plan can do the work that a partial lacks."""
        stage_ir, unbroken = self._stage.stage_ir, self._stage.unbroken
        return all(
            span == (0, stage_ir.size[label])
            for box in partial.boxes
            for label, span in zip(
                sorted(stage_ir.parallel + stage_ir.summed), box, strict=True
            )
            if label in unbroken
        )

    def _widened(self, output: Term, part: Region) -> Region:
        """Return the region of the parallel labels that a part of a result needs."""
        stage_ir, unbroken = self._stage.stage_ir, self._stage.unbroken
        return tuple(
            (0, stage_ir.size[x]) if x in unbroken else part[output.index(x)]
            for x in stage_ir.parallel
        )


def _share(shape: tuple[int, ...], finished: Sequence[Region]) -> float:
    if not finished:
        return 0.0
    left = sum(map(volume, subtract(whole(shape), finished)))
    return min(1 - left / prod(shape), 0.999999) if left else 1.0


class _Index:
    """Finds the regions that overlap a given one, without a Python loop over them."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self.regions = regions
        self._bounds = np.array(regions, np.int64) if regions else None

    def meeting(self, region: Region) -> list[int]:
        if self._bounds is None:
            return []
        bounds = self._bounds.reshape(len(self._bounds), len(region), 2)
        ours = np.array(region, np.int64).reshape(len(region), 2)
        meets = (bounds[..., 0] < ours[:, 1]) & (ours[:, 0] < bounds[..., 1])
        return np.flatnonzero(meets.all(axis=1)).tolist()

    def missing(self, region: Region) -> list[Region]:
        return subtract(region, [self.regions[n] for n in self.meeting(region)])
