"""Sources whose values a function makes on demand."""

from __future__ import annotations

import os
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

import cloudpickle
import numpy as np

from contractile.contraction import Chunks, Region, Shape
from contractile.storage import Source, extent, intersect, slices
from contractile.storage.regions import batches, within

_PIECE_BYTES = 2**21
_NETCDF_LOCK = threading.Lock()
"""The NetCDF library must not be entered by two threads, even for two files."""


class FunctionSource(Source):
    """Calls ``function`` on pieces of a bounded size, which are unions of chunks."""

    read_rate = 5e8
    request_seconds = 2e-5
    is_opaque = True
    """Nothing tells what the function reads, which may even be the job's output."""

    def __init__(
        self,
        function: Callable[[tuple[slice, ...]], Any],
        shape: Shape,
        dtype: np.dtype,
        chunks: Chunks | None = None,
        what: str = "from_function: f",
    ) -> None:
        self._function, self._what = function, what
        self.shape, self.dtype = shape, dtype.newbyteorder("=")
        self.order = tuple(range(len(shape)))
        self._marks: Sequence[Sequence[int]]
        if chunks is None:
            self._marks = [range(length + 1) for length in shape]
            self.chunks = (1,) * len(shape)
            self.request_seconds = 1e-8  # One call covers many runs.
        else:
            self._marks = [sorted(set(accumulate(x, initial=0))) for x in chunks]
            self.chunks = tuple(max(1, *axis) for axis in chunks)
        # A function of narrow values often works in doubles and rounds at the end.
        width = max(8, self.dtype.itemsize)
        self._at_once = max(1, _PIECE_BYTES // width // prod(self.chunks))
        # Its result, and twice as much to make it.
        self.overhead = 3 * width * min(self._at_once * prod(self.chunks), prod(shape))

    @cached_property
    def portable(self) -> bool:  # type: ignore[override]
        try:
            with open(os.devnull, "wb") as nowhere:
                cloudpickle.dump(self._function, nowhere)
        except Exception:  # An object may refuse in any way.
            return False
        return True

    def read(self, region: Region, out: np.ndarray) -> None:
        if not out.size:
            return
        touched = tuple(
            (bisect_right(marks, start) - 1, bisect_left(marks, stop))
            for marks, (start, stop) in zip(self._marks, region, strict=True)
        )
        for batch in batches(touched, (1,) * len(region), self._at_once):
            pairs = zip(self._marks, batch, strict=True)
            piece = tuple((marks[a], marks[b]) for marks, (a, b) in pairs)
            part = intersect(piece, region)
            assert part is not None
            out[within(part, region)] = self._values(piece)[within(part, piece)]

    def _values(self, piece: Region) -> np.ndarray:
        values = np.asanyarray(self._function(slices(piece)))
        spans = ", ".join(f"{start}:{stop}" for start, stop in piece)
        if values.shape != extent(piece):
            raise ValueError(
                f"{self._what} gave shape {values.shape} for the region [{spans}], "
                f"which has shape {extent(piece)}"
            )
        if not np.can_cast(values.dtype, self.dtype, "same_kind"):
            raise TypeError(
                f"{self._what} gave {values.dtype} for the region [{spans}], "
                f"but its dtype says {self.dtype}"
            )
        if np.ma.is_masked(values):
            if self.dtype.kind not in "fc":
                raise TypeError(
                    f"{self._what} gave masked values for the region [{spans}], "
                    f"and {self.dtype} has no NaN to stand for them"
                )
            return np.ma.filled(values.astype(self.dtype), np.nan)
        return np.asarray(values)

    def __getstate__(self) -> dict[str, Any]:
        # Plain pickle knows no lambda, and names a function of __main__ in vain.
        return vars(self) | {"_function": cloudpickle.dumps(self._function)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _function=cloudpickle.loads(state["_function"]))


def read_item(value: Any, region: tuple[slice, ...]) -> Any:
    """Read a region of an object that has ``__getitem__``."""
    netcdf = type(value).__module__.partition(".")[0] == "netCDF4"
    with _NETCDF_LOCK if netcdf else nullcontext():
        return value[region]
