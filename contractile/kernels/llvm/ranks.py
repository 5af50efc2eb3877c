"""A generated loop that keeps the top k of each row sorted as values are computed.

A whole vector of values is compared with its row's k-th at once. Only if some lane may
beat that are the lanes examined singly, and inserted as in an insertion sort.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from contractile.ir.formula import Formula
from contractile.ir.reducers import TopK
from contractile.kernels import interrupts
from contractile.kernels.command_buffers import Native, Queue
from contractile.kernels.llvm.bodies import body_of
from contractile.kernels.llvm.emitting import At, Emitter, Spot
from contractile.kernels.llvm.frames import Frame
from contractile.kernels.llvm.loading import compiled
from contractile.kernels.llvm.nests import Loop, Nest
from contractile.kernels.llvm.vectors import INDEX, Integer, Vector
from contractile.kernels.numpy.pieces import Laid, layouts, plan_walk
from contractile.kernels.processor import Processor

MOST = 64
"""The largest k, since inserting a value takes time in proportion to k."""


def rank(
    formula: Formula,
    arrays: Sequence[np.ndarray],
    axis: int,
    reducer: TopK,
    state: Sequence[np.ndarray],
    first: int,
    queue: Queue,
) -> None:
    """Rank along ``axis``, into a state with the arrays' axes and then the ranks."""
    laid = layouts(*arrays, *(x[..., 0] for x in state))
    dtypes = tuple([x.dtype for x in state])
    function, fixed = _plan(formula, laid, axis, dtypes, reducer.k > 0)
    origins = [x.ctypes.data for x in (*arrays, *state)]
    ranks = [abs(reducer.k), *(x.strides[-1] for x in state)]
    given = [0, *origins, first, interrupts.current().address, *fixed, *ranks]
    queue.call(function, given, origins, counts=True)


@lru_cache(256)
def _plan(
    formula: Formula,
    laid: tuple[Laid, ...],
    axis: int,
    targets: tuple[np.dtype, ...],
    largest: bool,
) -> tuple[Native, list[int]]:
    walk, dtypes = plan_walk(laid, (axis,)), (*formula.inputs, *targets)
    loops = [[walk.shape[n], *(x[n] for x in walk.strides), 0] for n in walk.parallel]
    steps = [x[walk.axes[0]] if walk.axes else 0 for x in walk.strides]
    loops.append([walk.shape[walk.axes[0]] if walk.axes else 1, *steps, 1])
    known = (
        x if x in (0, y.itemsize) else None for x, y in zip(steps, dtypes, strict=True)
    )
    outer = (Loop(False, None, (None,) * (len(dtypes) + 1)),) * len(walk.parallel)
    body, constants = body_of(formula)
    inner = Loop(True, None, (*known, 1))
    nest = Nest(body, None, dtypes, len(formula.inputs), outer, (inner,))
    fixed = [*(x[0] for x in loops), *(n for x in loops for n in x[1:]), *constants]
    return compiled(_assembly, (nest, largest)), fixed


def _assembly(subject: tuple[Nest, bool], processor: Processor) -> str:
    code = Frame()
    _Ranker(code, subject[0], processor.register_bytes).emit_ranks(subject[1])
    return code.text(processor)


class _Ranker(Emitter):
    def emit_ranks(self, largest: bool) -> None:
        code, self.largest = self.code, largest
        self.last = code.integer("sub", code.argument(), 1)
        self.dtypes = self.nest.dtypes[self.nest.inputs :]
        self.steps = code.arguments(len(self.dtypes))
        with self.loops(self.origin, reduced=False) as at:
            for spot, (x,) in self.values(at, self.inner[0].length):
                bar = code.shuffle(self._get(at, self.last)[0], [0] * x.lanes)
                # Without indices, a tie changes nothing. NaN on either side passes.
                test = "less" if largest else "greater"
                test += "_equal" * (len(self.dtypes) == 1)
                passes = code.apply("invert", code.apply(test, x, bar))
                if spot.tail:
                    passes = code.apply("bitwise_and", passes, spot.tail.mask)
                bits = code.value(f"bitcast {passes} to i{x.lanes}")
                with code.when(code.value(f"icmp ne i{x.lanes} {bits}, 0")):
                    self._enter_each(at, spot, x, passes)

    def _enter_each(self, at: At, spot: Spot, x: Vector, passes: Vector) -> None:
        code = self.code
        with (
            code.loop(str(x.lanes)) as lane,
            code.when(code.value(f"extractelement {passes}, i64 {lane}")),
        ):
            value = code.value(f"extractelement {x}, i64 {lane}")
            index = code.integer("add", spot.at[-1], lane)
            new = [code.packed([value], x.dtype), code.packed([index], INDEX)]
            self._enter(at, new[: len(self.dtypes)])

    def _enter(self, at: At, new: list[Vector]) -> None:
        """Insert a value, moving up from the last rank past each entry it beats."""
        code = self.code
        going = code.local("i1")
        code.store("i1", "true", going)
        with code.loop(code.integer("add", self.last, 1), while_=going) as turn:
            place = code.integer("sub", self.last, turn)
            old = self._get(at, place)
            wins = code.value(f"extractelement {self._beats(new, old)}, i64 0")
            code.store("i1", wins, going)
            with code.when(wins):
                with code.when(code.integer("icmp ne", turn, 0)):
                    self._put(at, code.integer("add", place, 1), old)
                self._put(at, place, new)

    def _beats(self, new: list[Vector], old: list[Vector]) -> Vector:
        """Compare two entries: NaN is largest, and the lower index wins a tie."""
        code, apply = self.code, self.code.apply
        high, low = (new[0], old[0]) if self.largest else (old[0], new[0])
        is_nan, other = code.is_nan(high), code.is_nan(low)
        wins = code.where(is_nan, apply("invert", other), apply("greater", high, low))
        if len(new) == 1:
            return wins
        ties = code.where(is_nan, other, apply("equal", high, low))
        return code.where(ties, apply("less", new[1], old[1]), wins)

    def _places(self, at: At, place: Integer) -> list[str]:
        pairs = zip(at[self.nest.inputs :], self.steps, strict=False)
        return [self.code.along(address, step, place) for address, step in pairs]

    def _get(self, at: At, place: Integer) -> list[Vector]:
        pairs = zip(
            self.access[self.nest.inputs :], self._places(at, place), strict=True
        )
        return [access.load(address)[0] for access, address in pairs]

    def _put(self, at: At, place: Integer, values: list[Vector]) -> None:
        each = self.access[self.nest.inputs :], self._places(at, place), values
        for access, address, x in zip(*each, strict=True):
            access.store(address, [x], None)
