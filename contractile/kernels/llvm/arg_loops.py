"""Emits ``argmin`` and ``argmax`` along the innermost loop, in one pass over each row.

Each lane keeps its best value and where that was. On short rows, such as the distances
to some centres, that is several times as fast as finding the value and then its place.
"""

from __future__ import annotations

import numpy as np

from contractile.ir.reducers import Max, Min
from contractile.ir.reducers.base import NO_INDEX
from contractile.kernels.llvm.emitting import At, Cells, Emitter, Spot
from contractile.kernels.llvm.frames import Frame
from contractile.kernels.llvm.nests import Nest
from contractile.kernels.llvm.reducer_loops import PlainTotal, across
from contractile.kernels.llvm.vectors import INDEX, Integer, Vector, filled, literal
from contractile.kernels.processor import Processor

# ``launches`` cuts a row into pieces that stay in the cache, so their places are small.
_PLACE = np.dtype(np.int32)
_NOWHERE = np.iinfo(_PLACE).max


def suits(nest: Nest) -> bool:
    """Tell whether a nest searches numbers along its innermost loop alone."""
    return (
        nest.reduction is not None
        and nest.reduction.name in ("argmin", "argmax")
        and nest.dtypes[-2].kind in "iuf"
        and nest.inner[0].reduced
        and sum(loop.reduced for loop in nest.outer + nest.inner) == 1
    )


def assembly(nest: Nest, processor: Processor) -> str:
    code = Frame()
    _ArgEmitter(code, nest, processor.register_bytes).emit()
    return code.text(processor)


class _ArgEmitter(Emitter):
    def _reduce(self, at: At, length: Integer) -> None:
        code = self.code
        best, places, total = self._search(at, length)
        if total is None:
            self._finish(at, best, places)
            return
        # The search passes over NaN, which must win. The sum tells if there may be any.
        missing = code.is_nan(total)
        bits = code.value(f"bitcast {missing} to i{self.lanes}")
        with code.when(code.value(f"icmp eq i{self.lanes} {bits}, 0")):
            self._finish(at, best, places)
        with code.when(code.value(f"icmp ne i{self.lanes} {bits}, 0")):
            super()._reduce(at, length)

    @property
    def _is_least(self) -> bool:
        return self.nest.reduction == ("argmin", False)

    def _beats(self, x: Vector, y: Vector) -> Vector:
        return self.code.apply("less" if self._is_least else "greater", x, y)

    def _search(self, at: At, length: Integer) -> tuple[Vector, Vector, Vector | None]:
        """Return each lane's best value, its first place, and a float lane's sum."""
        code, dtype, here = self.code, self.nest.dtypes[-2], Spot(at)
        best, total = (Cells(code, dtype, self.lanes, 1) for _ in range(2))
        places, cursor = (Cells(code, _PLACE, self.lanes, 1) for _ in range(2))
        (worst,) = (Min() if self._is_least else Max()).identity(dtype)
        best.put(here, filled(worst, best.like))
        total.put(here, filled(0, total.like))
        for each in (places, cursor):
            each.put(here, literal(range(self.lanes), _PLACE))
        for spot, (x,) in self.values(at, length):
            if spot.tail:
                x = code.where(spot.tail.mask, x, filled(worst, x))
            old, now = best.get(here), cursor.get(here)
            wins = self._beats(x, old)
            best.put(here, code.where(wins, x, old))
            places.put(here, code.where(wins, now, places.get(here)))
            cursor.put(here, code.apply("add", now, filled(self.lanes, now)))
            total.put(here, code.apply("add", total.get(here), x))
        sums = total.get(here) if dtype.kind == "f" else None
        return best.get(here), places.get(here), sums

    def _finish(self, at: At, best: Vector, places: Vector) -> None:
        """Merge the best of the lanes, at the first of its places, into the state."""
        code, lanes = self.code, 1 << (self.lanes - 1).bit_length()
        spread = [n % self.lanes for n in range(lanes)]  # Repeats change no result.
        best, places = code.shuffle(best, spread), code.shuffle(places, spread)
        top = best
        for step in (lanes >> n for n in range(1, lanes.bit_length())):
            other = code.shuffle(top, [n ^ step for n in range(lanes)])
            top = code.where(self._beats(other, top), other, top)
        ties = code.apply("equal", best, top)
        places = code.where(ties, places, filled(_NOWHERE, places))
        first = across(code, PlainTotal("minimum", _PLACE, _NOWHERE), places)
        place = code.value(f"extractelement {code.cast(first, INDEX)}, i32 0")
        index = self._advance(at, self.inner[0], place)[-1]
        found = code.shuffle(top, [0]), code.packed([index], INDEX)
        # Most states have seen nothing yet, and a merge takes as long as a short row.
        state = list(zip(self.access, at, strict=False))[self.nest.inputs :]
        seen = code.integer("icmp ne", code.load("i64", state[-1][1]), NO_INDEX)
        with code.when(seen):
            self._write(Spot(at), found)
        with code.when(code.value(f"xor i1 {seen}, true")):
            for (access, address), x in zip(state, found, strict=True):
                access.store(address, [x], None)
