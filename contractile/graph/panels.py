"""How the kernels' slices come out of a task's sources."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from contractile.contraction import Label, Region, Term
from contractile.graph.arrays import SparseSource, Viewable
from contractile.kernels import Workspace
from contractile.kernels.slices import Fetch
from contractile.partition import Stage
from contractile.recipe import Box
from contractile.storage import extent
from contractile.storage.regions import within


def region_of(term: Term, box: Box) -> Region:
    """A box leaves out labels of length 1."""
    return tuple([box.get(label, (0, 1)) for label in term])


def bare_view(array: np.ndarray, term: Term, size: Mapping[Label, int]) -> np.ndarray:
    """The diagonal of each repeated label, without the labels of length 1."""
    if len(set(term)) == len(term):
        return array[(*(slice(None) if size[x] > 1 else 0 for x in term), ...)]
    strides = {label: 0 for label in term if size[label] > 1}
    for label, stride in zip(term, array.strides, strict=True):
        if label in strides:
            strides[label] += stride
    shape = [array.shape[term.index(label)] for label in strides]
    return as_strided(array, shape, list(strides.values()), writeable=False)


class Panels:
    """Reads each stored input a panel at a time, and again only when it changes."""

    def __init__(
        self, stage: Stage, sources: Sequence[Any], workspace: Workspace
    ) -> None:
        self._stage, self._sources, self._workspace = stage, sources, workspace
        self._held: dict[int, tuple[Region, np.ndarray]] = {}

    def fetches(self, panel: Box) -> list[Fetch]:
        fetches: list[Fetch] = []
        for slot, each in enumerate(self._stage.work.inputs):
            source = self._sources[slot]
            if isinstance(source, SparseSource):
                fetches.append(partial(self._entries, slot))
            elif isinstance(source, Viewable):
                fetches.append(partial(self._in_memory, slot))
            else:
                values = self._read(slot, region_of(each.term, panel))
                bare = bare_view(values, each.term, self._stage.work.size)
                held = region_of(self._stage.recipe.terms[slot], panel)
                fetches.append(partial(_part, bare, held))
        return fetches

    def _read(self, slot: int, region: Region) -> np.ndarray:
        for holder in (self._stage.work.inputs[slot].twin, slot):
            if holder in self._held and self._held[holder][0] == region:
                return self._held[holder][1]
        self._held.pop(slot, None)
        self._held[slot] = (region, self._filled(slot, region))
        return self._held[slot][1]

    def _filled(self, slot: int, region: Region) -> np.ndarray:
        source, layout = self._sources[slot], self._stage.work.inputs[slot].layout
        name = ("panel", slot)
        values = self._workspace.take(name, extent(region), source.dtype, layout.order)
        source.read(region, values)
        return values

    def _region(self, slot: int, bare: Region) -> Region:
        box = dict(zip(self._stage.recipe.terms[slot], bare, strict=True))
        return region_of(self._stage.work.inputs[slot].term, box)

    def _in_memory(self, slot: int, bare: Region) -> np.ndarray:
        stage, term = self._stage, self._stage.work.inputs[slot].term
        plain = len(term) == len(bare)
        region = bare if plain else self._region(slot, bare)
        values = None if slot in stage.gathered else self._sources[slot].view(region)
        if values is None:
            values = self._filled(slot, region)
        return values if plain else bare_view(values, term, stage.work.size)

    def _entries(self, slot: int, bare: Region) -> Any:
        each, region = self._stage.work.inputs[slot], self._region(slot, bare)
        return self._sources[slot].entries(region, each.term, each.cast)


def _part(values: np.ndarray, held: Region, region: Region) -> np.ndarray:
    return values[within(region, held)]
