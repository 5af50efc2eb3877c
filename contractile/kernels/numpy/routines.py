"""A formula as NumPy calls that write into a few reused buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from contractile.ir import Call, Slot, astype
from contractile.ir.formula import Formula, Operation

_BOOL = np.dtype(bool)
# What a function that takes no ``out`` may hold, in arrays of its widest dtype.
_TEMPORARIES = 6
# NumPy 2.4 misplaces their results in an output that is not contiguous.
_WRONG_WITH_GAPS = (np.isnan, np.isinf, np.isfinite, np.signbit)


class Step(NamedTuple):
    run: Callable[[Sequence[np.ndarray], np.ndarray], object]
    """Fills an output array, given all the values so far.

    The output may be one of the arrays that the step reads, if that has the same dtype
    or is the formula's output.
    """
    reads: tuple[int, ...]
    dtype: np.dtype
    temporary: int = 0
    """Bytes per element that it allocates."""


@dataclass(frozen=True, eq=False)
class Routine:
    """Holds a formula as a list of steps, each with a buffer to fill.

    Values are numbered as in a formula: the inputs, and then the steps.
    """

    inputs: tuple[np.dtype, ...]
    steps: tuple[Step, ...]
    sources: tuple[frozenset[int], ...]
    """The inputs that each step depends on, which give it its shape."""
    buffers: tuple[int, ...]
    """The number of the buffer that each step fills."""
    widths: tuple[int, ...]
    """Each buffer's bytes per element."""

    def unstored(self) -> Routine:
        """Drop the buffers of the values that go straight into the output."""
        used = set(self.buffers[: -2 if self.ends_in_place else -1])
        widths = (width * (n in used) for n, width in enumerate(self.widths))
        return replace(self, widths=tuple(widths))

    @cached_property
    def ends_in_place(self) -> bool:
        """Whether the last step reads only the one before, which has its dtype."""
        before = len(self.inputs) + len(self.steps) - 2
        return (
            len(self.steps) > 1
            and set(self.steps[-1].reads) == {before}
            and self.steps[-2].dtype == self.steps[-1].dtype
            and len(self.sources[-1]) == len(self.inputs)
        )

    @property
    def temporary(self) -> int:
        return max((step.temporary for step in self.steps), default=0)


def slots(call: Call) -> tuple[int, ...]:
    return tuple(int(x) for x in call.arguments if type(x) is Slot)


def dtypes_of(formula: Formula) -> list[np.dtype]:
    return [*formula.inputs, *(each.dtype for each in formula.operations)]


@lru_cache(maxsize=1024)
def cast(formula: Formula, dtype: np.dtype) -> Formula:
    """Return the formula with a cast at its end, which is a copy if the dtype stays."""
    last = Slot(len(formula.inputs) + len(formula.operations) - 1)
    operation = Operation(Call(astype, (last, dtype)), dtype)
    return Formula(formula.inputs, (*formula.operations, operation))


@lru_cache(maxsize=1024)
def simplified(formula: Formula) -> Formula:
    """Drop unused operations, and expand ``nan_to_num`` of reals.

    Afterwards, each ``where`` has a boolean condition, and choices of its own dtype.
    """
    dtypes, operations = list(formula.inputs), list[Operation]()

    def add(dtype: np.dtype, function: Any, *given: Any, keywords: Any = ()) -> Slot:
        operations.append(Operation(Call(function, given, keywords), dtype))
        dtypes.append(dtype)
        return Slot(len(dtypes) - 1)

    def as_dtype(x: Slot, dtype: np.dtype) -> Slot:
        return x if dtypes[x] == dtype else add(dtype, astype, x, dtype)

    def where(call: Call, dtype: np.dtype) -> Slot:
        ones = [np.ones(1, x) for x in dtypes]
        choices = [
            as_dtype(x, dtype)
            if type(x) is Slot
            else Call(np.where, ([first], *call.arguments[1:]))(ones)[0]
            for x, first in zip(call.arguments[1:], (True, False), strict=True)
        ]
        return add(dtype, np.where, as_dtype(call.arguments[0], _BOOL), *choices)

    def finite(call: Call, dtype: np.dtype) -> Slot:
        x, limit = call.arguments[0], np.finfo(dtype).max
        nan, high, low = call({x: np.array([np.nan, np.inf, -np.inf], dtype)})
        if (low, high) == (-limit, limit):
            y = add(dtype, np.clip, x, low, high)
        else:
            y = add(dtype, np.where, add(_BOOL, np.equal, x, np.inf), high, x)
            y = add(dtype, np.where, add(_BOOL, np.equal, x, -np.inf), low, y)
        return add(dtype, np.where, add(_BOOL, np.isnan, x), nan, y)

    new = {n: Slot(n) for n in range(len(dtypes))}
    for n in _used(formula):
        old, dtype = formula.operations[n - len(formula.inputs)]
        given = tuple(new[x] if type(x) is Slot else x for x in old.arguments)
        call = Call(old.function, given, old.keywords)
        leads = type(given[0]) is Slot
        with np.errstate(all="ignore"):
            if call.function is np.where and leads:
                new[n] = where(call, dtype)
            elif (
                call.function is np.nan_to_num
                and dtype.kind == "f"
                and (leads and len(slots(call)) == 1)
            ):
                new[n] = finite(call, dtype)
            else:
                new[n] = add(dtype, call.function, *given, keywords=call.keywords)
    return Formula(formula.inputs, tuple(operations))


def _used(formula: Formula) -> list[int]:
    first = len(formula.inputs)
    used = {first + len(formula.operations) - 1}
    for n in reversed(range(len(formula.operations))):
        if first + n in used:
            used.update(slots(formula.operations[n].call))
    return sorted(n for n in used if n >= first)


@lru_cache(maxsize=1024)
def routine(formula: Formula) -> Routine:
    formula = simplified(formula)
    dtypes, first = dtypes_of(formula), len(formula.inputs)
    steps: list[Step] = []
    new = list(range(first))
    for old, dtype in formula.operations:
        given = tuple(Slot(new[x]) if type(x) is Slot else x for x in old.arguments)
        call = Call(old.function, given, old.keywords)
        if call.function is np.where and type(given[0]) is Slot and dtype.itemsize <= 8:
            steps += _select(given, dtype, first + len(steps))
        else:
            steps.append(numpy_step(call, dtype, [dtypes[n] for n in slots(old)]))
        new.append(first + len(steps) - 1)
    return arranged(steps, formula.inputs)


def arranged(steps: Sequence[Step], dtypes: tuple[np.dtype, ...]) -> Routine:
    """Give each step a buffer, reusing those whose values are no longer read."""
    inputs = len(dtypes)
    sources = [frozenset([n]) for n in range(inputs)]
    last_read = {x: n for n, step in enumerate(steps) for x in step.reads}
    buffers: list[int] = []
    widths: list[int] = []
    free: list[int] = []
    for n, step in enumerate(steps):
        sources.append(frozenset().union(*(sources[x] for x in step.reads)))
        ended = sorted({x for x in step.reads if x >= inputs and last_read[x] == n})
        alike = [
            buffers[x - inputs]
            for x in ended
            # The last value is excluded, since it has the whole piece's shape.
            if n < len(steps) - 1
            and (steps[x - inputs].dtype, sources[x]) == (step.dtype, sources[-1])
        ]
        fitting = alike + [x for x in free if widths[x] == step.dtype.itemsize]
        if not fitting:
            fitting.append(len(widths))
            widths.append(step.dtype.itemsize)
        buffers.append(fitting[0])
        free += [buffers[x - inputs] for x in ended]
        free = [x for x in free if x != fitting[0]]
    return Routine(
        dtypes, tuple(steps), tuple(sources[inputs:]), tuple(buffers), tuple(widths)
    )


def numpy_step(call: Call, dtype: np.dtype, read: Sequence[np.dtype]) -> Step:
    function: Any = call.function
    arguments, reads = call.arguments, slots(call)
    if function is astype:
        x = reads[0]
        return Step(lambda values, out: _copy(values[x], out), reads, dtype)
    takes_out = isinstance(function, np.ufunc) or function is np.clip
    if not takes_out or function in _WRONG_WITH_GAPS:
        held = _TEMPORARIES * max(8, *(x.itemsize for x in (dtype, *read)))
        return Step(lambda values, out: _copy(call(values), out), reads, dtype, held)
    if function is np.negative:
        return _negation(call, dtype)
    keywords: dict[str, Any] = dict(call.keywords) | {"order": "C"}
    places = [(n, int(x)) for n, x in enumerate(arguments) if type(x) is Slot]

    def run(values: Sequence[np.ndarray], out: np.ndarray) -> None:
        given = list(arguments)
        for place, x in places:
            given[place] = values[x]
        function(*given, out=out, **keywords)

    return Step(run, reads, dtype)


def _negation(call: Call, dtype: np.dtype) -> Step:
    """Negate through a temporary, unless the output's rows are contiguous.

    NumPy 2.4 otherwise misreads an input whose stride is 8 items, or 4 narrow ones.
    """
    (x,), keywords = slots(call), dict(call.keywords)

    def run(values: Sequence[np.ndarray], out: np.ndarray) -> None:
        rows = out.squeeze()
        if rows.ndim and rows.strides[-1] != rows.itemsize:
            _copy(call(values), out)
        else:
            np.negative(values[x], out=out, order="C", **keywords)

    return Step(run, (x,), dtype, dtype.itemsize)


def _copy(values: np.ndarray, out: np.ndarray) -> None:
    if out.dtype.kind not in "cb" and values.dtype.kind == "c":
        values = values.real
    np.copyto(out, values, casting="unsafe")


def _select(arguments: tuple[Any, ...], dtype: np.dtype, number: int) -> list[Step]:
    """Do ``where`` as ``b ^ ((a ^ b) * condition)`` on bits, which has no branch."""
    condition, a, b = arguments
    bits = np.dtype(f"u{dtype.itemsize}")
    steps: list[Step] = []

    def add(ufunc: np.ufunc, x: Any, y: Any) -> Any:
        if type(x) is not Slot and type(y) is not Slot:
            return ufunc(x.view(bits), y.view(bits)).view(dtype)
        x, y = (z if type(z) is Slot else z.view(bits) for z in (x, y))
        y_dtype = np.dtype(np.uint8) if ufunc is np.multiply else bits

        def run(values: Sequence[np.ndarray], out: np.ndarray) -> None:
            left = values[x].view(bits) if type(x) is Slot else x
            right = values[y].view(y_dtype) if type(y) is Slot else y
            ufunc(left, right, out=out.view(bits), order="C")

        steps.append(Step(run, tuple(int(z) for z in (x, y) if type(z) is Slot), dtype))
        return Slot(number + len(steps) - 1)

    def is_zero(x: Any) -> bool:
        return type(x) is not Slot and not x.view(bits)

    if is_zero(b):
        add(np.multiply, a, condition)
    elif is_zero(a):
        steps.append(numpy_step(Call(np.logical_not, (condition,)), _BOOL, [_BOOL]))
        add(np.multiply, b, Slot(number))
    else:
        add(np.bitwise_xor, add(np.multiply, add(np.bitwise_xor, a, b), condition), b)
    return steps
