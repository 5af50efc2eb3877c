"""How the kernels' slices come out of a task's sources."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from contractile.contraction import Label, Region
from contractile.kernels import Workspace
from contractile.recipe import Box, Read, Recipe
from contractile.runtime.arrays import SparseSource, bare_view
from contractile.storage import extent


def region_of(term: Sequence[Label | None], box: Box) -> Region:
    return tuple([box.get(label, (0, 1)) for label in term])  # type: ignore[arg-type]


class Panels:
    """Reads each stored input a panel at a time, and again only when it changes."""

    def __init__(
        self, recipe: Recipe, sources: Sequence[Any], workspace: Workspace
    ) -> None:
        self._recipe, self._sources, self._workspace = recipe, sources, workspace
        self._own: dict[int, tuple[Region, np.ndarray]] = {}
        self._held: list[tuple[Region, np.ndarray]] = []

    def move_to(self, box: Box) -> None:
        self._held = []
        first: dict[Hashable, int] = {}
        for number, (slot, term, order) in enumerate(self._recipe.panels):
            source = self._sources[slot]
            pairs = zip(term, source.shape, strict=True)
            region = tuple([(0, n) if x is None else box[x] for x, n in pairs])
            twin = first.setdefault((slot, region), number)
            if twin != number and self._recipe.symmetric:
                self._held.append(self._held[twin])
                continue
            if number not in self._own or self._own[number][0] != region:
                self._own.pop(number, None)
                self._own[number] = (
                    region,
                    self._read(("panel", number), slot, region, order),
                )
            self._held.append(self._own[number])

    def fetch(self, read: Read, here: Box) -> Any:
        source, region = self._sources[read.source], region_of(read.term, here)
        if read.panel is not None:
            held, values = self._held[read.panel]
            pairs = zip(region, held, strict=True)
            values = values[
                (*[slice(a - at, b - at) for (a, b), (at, _) in pairs], ...)
            ]
        elif read.value.buffer is not None:
            labels = [read.value.labels[axis] for axis in read.value.order]
            places = [-1 if x is None else labels.index(x) for x in read.term]
            order = sorted(range(len(places)), key=places.__getitem__)
            values = self._read(
                ("value", read.value.buffer), read.source, region, order
            )
        elif isinstance(source, SparseSource):
            return source.entries(region, read.term, read.value.dtype)
        else:
            values = source.view(region)
        return bare_view(values, read.term)

    def _read(
        self, name: Hashable, slot: int, region: Region, order: Sequence[int]
    ) -> np.ndarray:
        source = self._sources[slot]
        values = self._workspace.take(name, extent(region), source.dtype, order)
        source.read(region, values)
        return values
