"""A formula as arithmetic on real numbers, with all of NumPy's casts written out."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import frexp
from typing import Any, NamedTuple

import numpy as np

from contractile.ir import Call, Slot, astype
from contractile.ir.formula import Formula
from contractile.kernels.numpy.routines import dtypes_of

BOOL = np.dtype(bool)
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
ELEMENTARY = ("exp", "log", "log1p", "tanh")
_OF_SCIPY = ("scipy.special.expit", "scipy.special.log_expit")
_ROUNDINGS = ("floor", "ceil", "trunc", "rint")
_EXTREMES = ("minimum", "maximum", "fmin", "fmax")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
_DIRECT = (
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt"),
    *ELEMENTARY,
    *COMPARISONS,
    *_ROUNDINGS,
    *_EXTREMES,
    *_BITWISE,
)


class ScalarOp(NamedTuple):
    name: str
    """The name of a ufunc, or ``where``, ``cast``, ``input`` or ``constant``."""
    dtype: np.dtype
    arguments: tuple[int, ...]
    """Earlier instructions; an input's number and part; or a constant's number."""


class Body(NamedTuple):
    """Holds the typed arithmetic of a loop body, without its constants' values.

    Formulas that differ only in their scalars therefore share a compiled loop.
    """

    instructions: tuple[ScalarOp, ...]
    results: tuple[int, ...]
    """The instruction that gives the result, or two for real and imaginary parts."""


class Value(NamedTuple):
    dtype: np.dtype
    parts: tuple[int, ...]


class Unsupported(Exception):
    """The operation is left to NumPy."""


def is_native(dtype: np.dtype) -> bool:
    """Tell whether processors have vector instructions for this dtype."""
    return dtype.kind in "biu" or dtype.char in "fdFD"


def part_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


@lru_cache(maxsize=1024)
def body_of(formula: Formula) -> tuple[Body, tuple[int, ...]]:
    """Return a simplified formula's typed arithmetic, and its constants' bits."""
    writer = _Writer()
    values = [writer.input(n, dtype) for n, dtype in enumerate(formula.inputs)]
    for call, dtype in formula.operations:
        values.append(writer.call(call, values, dtype))
    return Body(tuple(writer.instructions), values[-1].parts), tuple(writer.constants)


def supported(formula: Formula) -> list[bool]:
    """Tell, for each operation, whether a generated loop can do it."""
    dtypes, answers = dtypes_of(formula), []
    for call, dtype in formula.operations:
        writer = _Writer()
        try:
            reads = (x for x in call.arguments if type(x) is Slot)
            writer.call(call, {x: writer.input(x, dtypes[x]) for x in reads}, dtype)
            answers.append(True)
        except Unsupported:
            answers.append(False)
    return answers


class _Writer:
    def __init__(self) -> None:
        self.instructions: list[ScalarOp] = []
        self.constants: list[int] = []

    def add(self, name: str, *arguments: int, dtype: np.dtype | None = None) -> int:
        if dtype is None:
            last = self.instructions[arguments[-1]].dtype
            dtype = BOOL if name in COMPARISONS else last
        self.instructions.append(ScalarOp(name, dtype, arguments))
        return len(self.instructions) - 1

    def input(self, number: int, dtype: np.dtype) -> Value:
        if not is_native(dtype):
            raise Unsupported
        parts, real = range(1 + (dtype.kind == "c")), part_dtype(dtype)
        return Value(
            dtype, tuple(self.add("input", int(number), n, dtype=real) for n in parts)
        )

    def constant(self, value: Any, dtype: np.dtype) -> int:
        bits = np.zeros(1, np.int64)
        try:
            with np.errstate(all="ignore"):
                bits.view(dtype)[0] = np.array(value, dtype)
        except (OverflowError, TypeError, ValueError):
            raise Unsupported from None
        self.constants.append(int(bits[0]))
        return self.add("constant", len(self.constants) - 1, dtype=dtype)

    def cast(self, x: Any, dtype: np.dtype) -> Value:
        """Cast a value, or make a constant of a scalar."""
        real = part_dtype(dtype)
        if not is_native(dtype):
            raise Unsupported
        if not isinstance(x, Value):
            parts = (np.real(x), np.imag(x)) if dtype.kind == "c" else (x,)
            return Value(dtype, tuple(self.constant(part, real) for part in parts))
        if x.dtype == dtype:
            return x
        if x.dtype.kind in "fc" and dtype.kind in "iu":
            raise Unsupported  # Out of range, LLVM's result is undefined.
        cast = [self.add("cast", part, dtype=real) for part in x.parts]
        if dtype.kind == "c":
            return Value(dtype, (*cast, self.constant(0, real))[:2])
        if dtype.kind == "b" and len(cast) == 2:
            return Value(dtype, (self.add("bitwise_or", *cast),))
        return Value(dtype, (cast[0],))

    def call(self, call: Call, values: Any, dtype: np.dtype) -> Value:
        function = call.function
        given = [values[x] if type(x) is Slot else x for x in call.arguments]
        if not is_native(dtype):
            raise Unsupported
        if isinstance(function, np.ufunc):
            parts = self._ufunc(function, given, dict(call.keywords))
        elif call.keywords or not isinstance(given[0], Value):
            raise Unsupported
        else:
            parts = self._function(function, given, dtype)
        return Value(dtype, tuple(parts))

    def _function(
        self, function: Any, given: list[Any], dtype: np.dtype
    ) -> Sequence[int]:
        x = given[0]
        if function is astype or function is np.real:
            return self.cast(x, dtype).parts if function is astype else x.parts[:1]
        if function is np.imag:
            return x.parts[1:] or [self.constant(0, dtype)]
        if function is np.where:
            a, b = (self.cast(y, dtype).parts for y in given[1:])
            return [self.add("where", *x.parts, *p) for p in zip(a, b, strict=True)]
        if function is np.round and x.dtype.kind == "f" and given[1:] in ([], [0]):
            return [self.add("rint", *x.parts)]
        if function is np.clip and len(given) == 3 and dtype.kind != "c":
            (result,) = self.cast(x, dtype).parts
            for name, limit in zip(("maximum", "minimum"), given[1:], strict=True):
                if limit is not None:
                    result = self.add(name, *self.cast(limit, dtype).parts, result)
            return [result]
        raise Unsupported

    def _ufunc(
        self, ufunc: np.ufunc, given: list[Any], keywords: dict[str, Any]
    ) -> Sequence[int]:
        name = ufunc.__name__
        known = Call(ufunc, ()).known_name in (f"numpy.{name}", *_OF_SCIPY)
        if not known or set(keywords) - {"dtype"}:
            raise Unsupported
        kinds = [
            type(x) if type(x) in (int, float, complex) else getattr(x, "dtype", BOOL)
            for x in given
        ]
        wanted = keywords.get("dtype")
        signature = (*[None] * ufunc.nin, None if wanted is None else np.dtype(wanted))
        try:
            *loop, _ = ufunc.resolve_dtypes((*kinds, None), signature=signature)
        except TypeError:
            raise Unsupported from None
        dtype, last = loop[0], given[-1]
        if len(set(loop)) > 1:
            raise Unsupported
        if isinstance(last, int | float | np.integer | np.floating):
            if name == "power" and last == 2 and dtype.kind != "c":
                name, given = "square", given[:1]
            elif name == "divide" and dtype.kind == "f" and _has_exact_inverse(last):
                name, given = "multiply", [given[0], 1 / float(last)]
        values = [self.cast(x, dtype) for x in given]
        if name.startswith("logical_"):
            name = "invert" if name == "logical_not" else f"bitwise_{name[8:]}"
            return [self.add(name, *(self.cast(x, BOOL).parts[0] for x in values))]
        if name == "square":
            name, values = "multiply", values * 2
        if dtype.kind == "c":
            return self._complex(name, *(part for x in values for part in x.parts))
        return [self._real(name, dtype, *(x.parts[0] for x in values))]

    def _real(self, name: str, dtype: np.dtype, x: int, *rest: int) -> int:
        if name in ("positive", "conjugate") or (
            name in _ROUNDINGS and dtype.kind != "f"
        ):
            return x
        if name in _DIRECT or name == "fabs":
            return self.add("absolute" if name == "fabs" else name, x, *rest)
        if name == "isnan":
            return self.add("not_equal", x, x)
        if name in ("isinf", "isfinite"):
            if dtype.kind != "f":
                return self.constant(name == "isfinite", BOOL)
            size, top = self.add("absolute", x), self.constant(np.inf, dtype)
            return self.add("equal" if name == "isinf" else "less", size, top)
        if name == "reciprocal" and dtype.kind == "f":
            return self.add("divide", self.constant(1, dtype), x)
        if name == "expit":
            one, power = self.constant(1, dtype), self.add("negative", x)
            return self.add("divide", one, self.add("add", one, self.add("exp", power)))
        if name == "log_expit":
            lower = self.add("minimum", x, self.constant(-0.0, dtype))
            return self.add("subtract", lower, self._softplus_excess(x))
        if name == "logaddexp":
            # Equal infinities have no difference.
            equal, zero = self.add("equal", x, *rest), self.constant(0, dtype)
            gap = self.add("where", equal, zero, self.add("subtract", x, *rest))
            larger = self.add("maximum", x, *rest)
            return self.add("add", larger, self._softplus_excess(gap))
        raise Unsupported

    def _softplus_excess(self, x: int) -> int:
        """Add ``log1p(exp(-abs(x)))``."""
        power = self.add("negative", self.add("absolute", x))
        return self.add("log1p", self.add("exp", power))

    def _complex(self, name: str, a: int, b: int, *rest: int) -> Sequence[int]:
        add = self.add
        if name in ("add", "subtract"):
            return add(name, a, rest[0]), add(name, b, rest[1])
        if name == "multiply":
            c, d = rest
            real = add("subtract", add("multiply", a, c), add("multiply", b, d))
            return real, add("add", add("multiply", a, d), add("multiply", b, c))
        if name in ("negative", "conjugate"):
            return add(name, a) if name == "negative" else a, add("negative", b)
        if name == "isnan":
            return [add("bitwise_or", add("not_equal", a, a), add("not_equal", b, b))]
        raise Unsupported


def _has_exact_inverse(scalar: Any) -> bool:
    return 2.0**-100 < abs(float(scalar)) < 2.0**100 and abs(frexp(scalar)[0]) == 0.5
