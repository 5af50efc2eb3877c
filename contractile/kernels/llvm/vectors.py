"""LLVM assembly for NumPy's arithmetic on vectors.

The vectors are explicit because LLVM's own vectoriser gives up on a minimum that keeps
NaN, and on strides that it cannot see. No instruction has a fast-math flag.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from contractile.kernels.llvm.bodies import BOOL, COMPARISONS

LINE = 64
"""The bytes of a cache line."""
INDEX = np.dtype(np.int64)
Integer = str | int
"""A register of 64 bits, or a literal."""

# The instruction for floats, for integers and for booleans.
_BINARY = {
    "add": ("fadd", "add", "or"),
    "subtract": ("fsub", "sub", "xor"),
    "multiply": ("fmul", "mul", "and"),
    "divide": ("fdiv", "", ""),
    "bitwise_and": ("", "and", "and"),
    "bitwise_or": ("", "or", "or"),
    "bitwise_xor": ("", "xor", "xor"),
}
_PREDICATES = dict(zip(COMPARISONS, ("eq", "ne", "lt", "le", "gt", "ge"), strict=True))


def element_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


class Vector(NamedTuple):
    name: str
    dtype: np.dtype
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {element_type(self.dtype)}>"

    @property
    def suffix(self) -> str:
        """Its type, as the names of intrinsics spell it."""
        if self.dtype.kind == "f":
            return f"v{self.lanes}f{8 * self.dtype.itemsize}"
        return f"v{self.lanes}{element_type(self.dtype)}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def literal(values: Sequence[Any], dtype: np.dtype) -> Vector:
    if dtype.kind == "f":
        texts = [f"0x{np.float64(x).view(np.uint64):016X}" for x in values]
    else:
        texts = [str(int(x)) for x in values]
    listed = ", ".join(f"{element_type(dtype)} {text}" for text in texts)
    return Vector(f"<{listed}>", dtype, len(values))


def filled(value: Any, like: Vector) -> Vector:
    return literal([value] * like.lanes, like.dtype)


class Code:
    """The text of one function."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.entry: list[str] = []
        self.lines: list[str] = []
        self._count = 0

    def _name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def value(self, text: str) -> str:
        name = f"%{self._name()}"
        self.lines.append(f"{name} = {text}")
        return name

    def local(self, kind: str, count: int = 1) -> str:
        name = f"%{self._name()}"
        self.entry.append(f"{name} = alloca [{count} x {kind}], align 64")
        return name

    def integer(self, operation: str, a: Integer, b: Integer) -> str:
        return self.value(f"{operation} i64 {a}, {b}")

    def at(self, address: str, offset: Integer) -> str:
        return self.value(f"getelementptr i8, ptr {address}, i64 {offset}")

    def load(self, kind: str, address: str) -> str:
        return self.value(f"load {kind}, ptr {address}, align 1")

    def prefetch(self, address: str) -> None:
        """Prefetch memory. Any address will do, even one that is not mapped."""
        given = f"ptr {address}", "i32 0", "i32 3", "i32 1"
        self.intrinsic("prefetch.p0", "void", *given)

    def store(self, kind: str, value: Integer, address: str) -> None:
        self.lines.append(f"store {kind} {value}, ptr {address}, align 1")

    def store_lanes(self, x: Vector, lanes: range, address: str) -> None:
        """Store some lanes of a vector.

        The store is volatile, since LLVM 22 joins neighbouring stores of parts of a
        vector, and takes the wrong lanes if the joint part starts at no multiple of its
        length.
        """
        part = self.shuffle(x, lanes)
        self.store("volatile " * (len(lanes) > 1) + part.type, part.name, address)

    def least(self, a: Integer, b: Integer) -> str:
        return self.value(
            f"select i1 {self.integer('icmp slt', a, b)}, i64 {a}, i64 {b}"
        )

    @contextmanager
    def loop(
        self,
        stop: Integer,
        step: Integer = 1,
        while_: str | None = None,
        interrupt: str | None = None,
    ) -> Iterator[str]:
        """Emit a loop, and yield its counter.

        It may be unrolled only if ``stop`` is an int. ``while_`` is the address of a
        flag, by which it may be left early. ``interrupt`` is the address of a byte that
        another thread sets to end it.
        """
        counter, label = self.local("i64"), self._name()
        self.lines += [f"store i64 0, ptr {counter}", f"br label %{label}", f"{label}:"]
        index = self.value(f"load i64, ptr {counter}")
        going = self.integer("icmp slt", index, stop)
        if while_ is not None:
            going = self.value(f"and i1 {going}, {self.load('i1', while_)}")
        if interrupt is not None:
            flag = self.value(f"load atomic i8, ptr {interrupt} monotonic, align 1")
            clear = self.value(f"icmp eq i8 {flag}, 0")
            going = self.value(f"and i1 {going}, {clear}")
        with self.when(going):
            yield index
            following = self.integer("add nsw", index, step)
            # Unrolling a long loop of wide vectors costs seconds and saves nothing.
            hint = "" if isinstance(stop, int) else f", !llvm.loop !{self._plain()}"
            self.lines += [
                f"store i64 {following}, ptr {counter}",
                f"br label %{label}{hint}",
                f"{self._name()}:",
            ]

    def _plain(self) -> int:
        n = self._count
        self.declarations[
            f'!{n} = distinct !{{!{n}, !{{!"llvm.loop.unroll.disable"}}}}'
        ] = None
        return n

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        yes, after = self._name(), self._name()
        self.lines += [f"br i1 {condition}, label %{yes}, label %{after}", f"{yes}:"]
        yield
        self.lines += [f"br label %{after}", f"{after}:"]

    def intrinsic(self, name: str, result: str, *arguments: object) -> str:
        """Call an intrinsic. An argument is a vector, or a scalar's type and name."""
        kinds = [
            x.type if isinstance(x, Vector) else str(x).split()[0] for x in arguments
        ]
        self.declarations[f"declare {result} @llvm.{name}({', '.join(kinds)})"] = None
        text = f"call {result} @llvm.{name}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.value(text)
        self.lines.append(text)
        return ""

    def like(self, x: Vector, text: str) -> Vector:
        return x._replace(name=self.value(text))

    def packed(self, scalars: Sequence[Integer], dtype: np.dtype) -> Vector:
        x, kind = Vector("poison", dtype, len(scalars)), element_type(dtype)
        for n, scalar in enumerate(scalars):
            x = self.like(x, f"insertelement {x}, {kind} {scalar}, i32 {n}")
        return x

    def shuffle(
        self, x: Vector, lanes: Sequence[int], y: Vector | None = None
    ) -> Vector:
        """Pick lanes. Those of ``y`` are numbered after those of ``x``."""
        if list(lanes) == list(range(x.lanes)):
            return x
        mask, other = literal(lanes, np.dtype(np.int32)), y or x._replace(name="poison")
        return Vector(
            self.value(f"shufflevector {x}, {other}, {mask}"), x.dtype, len(lanes)
        )

    def splat(self, scalar: Integer, dtype: np.dtype, lanes: int) -> Vector:
        return self.shuffle(self.packed([scalar], dtype), [0] * lanes)

    def where(self, condition: Vector, a: Vector, b: Vector) -> Vector:
        return self.like(a, f"select {condition}, {a}, {b}")

    def cast(self, x: Vector, dtype: np.dtype) -> Vector:
        old, result = x.dtype, x._replace(dtype=dtype)
        if x.type == result.type:
            return result
        if dtype.kind == "b":
            return self.apply("not_equal", x, filled(0, x))
        if old.kind == "f" and dtype.kind == "f":
            operation = "fpext" if dtype.itemsize > old.itemsize else "fptrunc"
        elif old.kind == "f":
            operation = "fptosi"
        elif dtype.kind == "f":
            operation = "sitofp" if old.kind == "i" else "uitofp"
        elif dtype.itemsize < old.itemsize:
            operation = "trunc"
        else:
            operation = "sext" if old.kind == "i" else "zext"
        return self.like(result, f"{operation} {x} to {result.type}")

    def apply(self, name: str, x: Vector, *rest: Vector) -> Vector:
        """Apply the ufunc of this name to vectors of one type."""
        if name == "where":
            return self.where(x, *rest)
        if not rest:
            return self._unary(name, x)
        (y,), kind = rest, x.dtype.kind
        if name in _BINARY:
            operation = _BINARY[name][{"f": 0, "b": 2}.get(kind, 1)]
            return self.like(x, f"{operation} {x}, {y.name}")
        if name in _PREDICATES:
            test = _PREDICATES[name]
            if kind == "f":
                test = f"fcmp {'u' if test == 'ne' else 'o'}{test}"
            else:
                sign = "" if test in ("eq", "ne") else "s" if kind == "i" else "u"
                test = f"icmp {sign}{test}"
            return Vector(self.value(f"{test} {x}, {y.name}"), BOOL, x.lanes)
        # This is the processor's own minimum or maximum: y, if either is NaN.
        wins = self.apply("less" if "min" in name else "greater", x, y)
        extreme = self.where(wins, x, y)
        if kind != "f":
            return extreme
        # Unfrozen, LLVM joins the two choices into one that takes thrice as long.
        extreme = self.like(extreme, f"freeze {extreme}")
        return self.where(self.is_nan(y if name in ("fmin", "fmax") else x), x, extreme)

    def is_nan(self, x: Vector) -> Vector:
        return self.apply("not_equal", x, x)

    def _unary(self, name: str, x: Vector) -> Vector:
        if x.dtype.kind == "f":
            if name == "negative":
                return self.like(x, f"fneg {x}")
            name = "fabs" if name == "absolute" else name
            return x._replace(name=self.intrinsic(f"{name}.{x.suffix}", x.type, x))
        if name == "invert":
            return self.apply("bitwise_xor", x, filled(1 if x.dtype == BOOL else -1, x))
        negative = self.apply("subtract", filled(0, x), x)
        if name == "negative":
            return negative
        return self.where(self.apply("less", x, filled(0, x)), negative, x)
