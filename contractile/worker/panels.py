"""Reads a task's inputs a panel at a time, and gives the kernels slices of them."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from contractile.contraction import Label, Region
from contractile.kernels import InFile, Workspace
from contractile.kernels.numpy.sparse.slices import SparseSlice
from contractile.recipe import Box, Read, Recipe
from contractile.storage import Source, Stream, extent
from contractile.storage.regions import volume, within
from contractile.system import page_cache
from contractile.worker.arrays import bare_view
from contractile.worker.meters import Meter
from contractile.worker.read_ahead import Readers, readers
from contractile.worker.virtual_sources import VirtualSource


def region_of(term: Sequence[Label | None], box: Box) -> Region:
    return tuple([box.get(label, (0, 1)) for label in term])  # type: ignore[arg-type]


class _Arriving(NamedTuple):
    """The panels for a box, and the reads that must end before they are used."""

    panels: list[tuple[Region, np.ndarray]]
    reads: list[Future[None]]


class Panels:
    """Reads each stored input a panel at a time, and again only when it changes.

    ``together`` runs up to ``threads`` calls at once.
    """

    def __init__(
        self,
        recipe: Recipe,
        sources: Sequence[Any],
        threads: int = 1,
        together: Callable[[Any], None] = lambda calls: calls[0](),
    ) -> None:
        self._recipe, self._sources, self._workspace = recipe, sources, Workspace()
        self._threads, self._together = threads, together
        self._own: dict[int, tuple[Region, np.ndarray]] = {}
        self._held: list[tuple[Region, np.ndarray]] = []
        self._streams: dict[int, tuple[Stream, array[int]]] = {}
        self._readers: Readers | None = None
        self._buffers = [0] * len(recipe.panels)
        """Which of its two buffers each panel was last read into."""
        self._reads: list[Future[None]] = []
        self._next: _Arriving | None = None
        self._advised_at: int | None = None
        self._meter = Meter()

    @contextmanager
    def streaming(self) -> Iterator[tuple[int, ...]]:
        """Hold the streamed inputs' files open, so slices can be places in them.

        Give the numbers of the inputs for which that is so.
        """
        reads = [x for x in self._recipe.steps if isinstance(x, Read) and x.streamed]
        with ExitStack() as opened:
            for read in reads if reads and self._recipe.backend.run_reader() else ():
                if stream := self._sources[read.source].stream():
                    opened.enter_context(stream.file)
                    file = array("q", [stream.file.fileno(), 0])
                    self._streams[read.source] = stream, file
            yield tuple(self._streams)

    def check(self) -> None:
        """Raise if any read from a stream has failed, or cannot be trusted."""
        for stream, (_, failed) in self._streams.values():
            stream.check()
            if failed:
                raise OSError(
                    f"cannot read {stream.file.name}: it has been cut short, or its "
                    "device has failed"
                )

    @contextmanager
    def reading_ahead(self, wanted: bool) -> Iterator[None]:
        """If ``wanted``, let other threads fill the panels during this block."""
        count = 2 * len(self._recipe.panels) * self._threads
        with readers(count) if wanted and count else nullcontext() as self._readers:
            yield

    def measure_with(self, meter: Meter, boxes: Iterable[Box]) -> int:
        """Let a meter follow the reads, and return their bytes for these boxes."""
        self._meter, nbytes, held = meter, 0, dict[int, Region]()
        for box in boxes:
            needed = set()
            for number, (slot, term, _, shared) in enumerate(self._recipe.panels):
                given = self._sources[slot]
                source, region = _compacted(given, _panel_region(given, term, box))
                is_shared = self._recipe.symmetric or source is not given
                if is_shared and (shared, region) in needed:
                    continue
                needed.add((shared, region))
                if held.get(number) != region:
                    held[number] = region
                    nbytes += volume(region) * source.dtype.itemsize
        return nbytes

    def move_to(self, box: Box, following: Box | None = None) -> None:
        """Read the panels for a part of the iteration space, unless they are held.

        If it reads ahead, the next call must be for ``following``, which is begun now.
        """
        self._held, blocks = [], page_cache.blocks_read()
        held, reads = self._next or self._begin(box)
        self._next = None
        if self._readers is not None and following is not None:
            self._next = self._begin(following)
        elif following is not None and self._was_cold(blocks):
            self._advise(following)
        for read in reads:
            read.result()
        self._held = held

    def _was_cold(self, blocks: int) -> bool:
        """Tell whether a device has been read since the last panels were advised, or
        else since there were so many ``blocks``."""
        before = blocks if self._advised_at is None else self._advised_at
        now = page_cache.blocks_read()
        self._advised_at = now if now > before else None
        return now > before

    def _advise(self, box: Box) -> None:
        """Let a slow disk fetch the panels that a box lacks while the kernels run."""
        for number, (slot, term, *_) in enumerate(self._recipe.panels):
            region = _panel_region(self._sources[slot], term, box)
            if number in self._own and self._own[number][0] != region:
                self._sources[slot].advise(region)

    def _begin(self, box: Box) -> _Arriving:
        """Read the panels that a box lacks, or with readers only begin to."""
        arriving = _Arriving([], [])
        first: dict[Hashable, int] = {}
        compacts: dict[Hashable, np.ndarray] = {}
        for number, (slot, term, order, shared) in enumerate(self._recipe.panels):
            source = self._sources[slot]
            region = _panel_region(source, term, box)
            twin = first.setdefault((slot, region), number)
            if twin != number and self._recipe.symmetric:
                arriving.panels.append(arriving.panels[twin])
                continue
            if number not in self._own or self._own[number][0] != region:
                self._own.pop(number, None)
                if isinstance(source, VirtualSource) and (of := source.compact(region)):
                    if (key := (shared, term)) not in compacts:
                        compacts[key] = self._panel(number, *of[:2], of.source.order)
                    values = of.expand(compacts[key])
                else:
                    values = self._panel(number, source, region, order)
                self._own[number] = region, values
            arriving.panels.append(self._own[number])
        arriving.reads.extend(self._reads)
        self._reads.clear()
        return arriving

    def fetch(self, room: Workspace, read: Read, here: Box) -> Any:
        """Return an input's slice. ``room`` is the calling thread's workspace."""
        source, region = self._sources[read.source], region_of(read.term, here)
        if read.streamed and (stream := self._streams.get(read.source)):
            return _place(*stream, read, region)
        if read.panel is not None:
            held, values = self._held[read.panel]
            values = values[within(region, held)]
        elif read.value.buffer is not None:
            labels = [read.value.labels[axis] for axis in read.value.order]
            places = [-1 if x is None else labels.index(x) for x in read.term]
            order = sorted(range(len(places)), key=places.__getitem__)
            name = ("value", read.value.buffer)
            values = room.take(name, extent(region), source.dtype, order)
            source.read(region, values)
        elif read.entries:
            return SparseSlice(source, region, read, room)
        elif (values := source.view(region)) is None:
            return None
        return bare_view(values, read.term)

    def _panel(
        self, number: int, source: Source, region: Region, order: Sequence[int]
    ) -> np.ndarray:
        """Read a region into the panel's buffer."""
        if isinstance(source, VirtualSource) and (compact := source.compact(region)):
            source, region, expand = compact
            return expand(self._panel(number, source, region, source.order))
        if self._readers is not None:  # The other buffer may still be in use.
            self._buffers[number] ^= 1
        name = ("panel", number, self._buffers[number])
        values = self._workspace.take(name, extent(region), source.dtype, order)
        parts = _between_chunks(source, region, self._threads)
        views = [(x, values[within(x, region)]) for x in parts]
        if self._readers is None:
            self._together([partial(self._read, source, *x) for x in views])
        else:
            self._reads += [self._readers.start(source, *x, self._meter) for x in views]
        return values

    def _read(self, source: Source, region: Region, out: np.ndarray) -> None:
        with self._meter.fetching(out.nbytes):
            source.read(region, out)


def _compacted(source: Source, region: Region) -> tuple[Source, Region]:
    """Return what is read for a panel, of which the panel may be a view."""
    while isinstance(source, VirtualSource) and (compact := source.compact(region)):
        source, region, _ = compact
    return source, region


def _panel_region(source: Source, term: Sequence[Label | None], box: Box) -> Region:
    pairs = zip(term, source.shape, strict=True)
    return tuple([(0, n) if x is None else box[x] for x, n in pairs])


def _place(stream: Stream, file: array[int], read: Read, region: Region) -> InFile:
    pairs = zip(region, stream.strides, strict=True)
    offset = stream.offset + sum([start * stride for (start, _), stride in pairs])
    strides = [
        n for n, x in zip(stream.strides, read.term, strict=True) if x is not None
    ]
    return InFile(file, offset, strides)


def _between_chunks(source: Source, region: Region, count: int) -> list[Region]:
    """Cut a region into at most ``count`` parts, along the slowest axis that has
    enough chunks."""
    if count == 1 or not region:
        return [region]
    cells = [
        (start // chunk, -(-stop // chunk))
        for (start, stop), chunk in zip(region, source.chunks, strict=True)
    ]
    axis = max(source.order, key=lambda n: min(count, cells[n][1] - cells[n][0]))
    (first, last), (start, stop) = cells[axis], region[axis]
    marks = (first + (last - first) * n // count for n in range(count + 1))
    edges = sorted({min(max(x * source.chunks[axis], start), stop) for x in marks})
    return [(*region[:axis], span, *region[axis + 1 :]) for span in pairwise(edges)]
