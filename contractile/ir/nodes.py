"""The graph of a program. Equal nodes are one node, so identity is equality."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from contractile.contraction import Contraction, Path, Shape


class Slot(int):
    """Among a call's arguments, stands for the operand with this number."""

    def __repr__(self) -> str:
        return f"${self:d}"


@dataclass(frozen=True, eq=False)
class Call:
    """An elementwise function with its scalars, which keep their Python types."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()

    def __call__(self, values: Any, **more: Any) -> Any:
        given = [values[x] if type(x) is Slot else x for x in self.arguments]
        return self.function(*given, **dict(self.keywords), **more)

    @property
    def is_cast(self) -> bool:
        return self.function is astype

    @cached_property
    def _key(self) -> Hashable:
        return self.function, _exact_key(self.arguments), _exact_key(self.keywords)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _exact_key(value: Any) -> Hashable:
    """Return a key that only values of the same type and the same bits share.

    Python's ``==`` confuses 1, 1.0 and True, and the two zeros. NumPy's ``repr``
    follows the print options, which may hide a scalar's type or its last digits.
    """
    kind: Any = type(value)
    if kind in (Slot, int, bool, str) or value is None:
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *map(_exact_key, value)
    if not isinstance(value, float | complex | np.generic | np.ndarray):
        return kind, repr(value)
    array = np.asarray(value)
    if array.dtype.char in "gG":  # A long double's bytes include arbitrary padding.
        parts = (*array.real.flat, *array.imag.flat)
        return kind, array.dtype, array.shape, *map(np.format_float_scientific, parts)
    return kind, array.dtype, array.shape, array.tobytes()


def astype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The function of a cast."""
    return np.asarray(values).astype(dtype, copy=False)


class Positions:
    """The indices of a gather, compared by value."""

    def __init__(self, indices: Any) -> None:
        self.indices = np.array(indices, np.int64)
        self.indices.flags.writeable = False
        self.digest = hashlib.sha256(self.indices.data).hexdigest()[:24]

    def __len__(self) -> int:
        return len(self.indices)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Positions) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"positions {self.digest}"


class Pick(NamedTuple):
    """At ``i`` along a view's ``axis``, an axis of its operand is at ``index[i]``.

    With no axis, the index has one entry.
    """

    axis: int | None
    index: range | Positions  # type: ignore[assignment]  # It hides tuple.index.


@dataclass(frozen=True)
class Reducer:
    """An associative way to reduce values.

    ``argmin`` and ``argmax`` count in C order over the reduced axes, and give the
    first of equals, a NaN before all. ``topk`` and ``argtopk`` reduce one axis to
    the ``k`` largest in falling order or, if ``k`` is negative, the ``-k`` smallest
    in rising order. For them NaN is the largest, and equals come by rising index.
    ``sumexp`` is ``exp(x - x.max()).sum()``, which it finds in one pass.
    """

    name: Literal[
        "sum",
        "prod",
        "min",
        "max",
        "argmin",
        "argmax",
        "var",
        "topk",
        "argtopk",
        "sumexp",
    ]
    skip_nan: bool = False
    """For ``min``, ``max`` and ``var``."""
    ddof: float = 0
    k: int = 0

    @property
    def extra(self) -> Shape:
        """The axis that it adds after those that are kept."""
        return (abs(self.k),) if self.name in ("topk", "argtopk") else ()


_NODES: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
_LOCK = threading.RLock()


class _Interned(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        node = super().__call__(*arguments, **keywords)
        key = (cls, node.shape, node.dtype, *map(id, node.operands), node.facts())
        with _LOCK:
            return _NODES.setdefault(key, node)


@dataclass(frozen=True, eq=False, repr=False)
class Node(metaclass=_Interned):
    """An array. Its dtype is in native byte order. Make nodes with ``ir.build``."""

    shape: Shape
    dtype: np.dtype
    operands: tuple[Node, ...]

    def facts(self) -> Hashable:
        """What tells it from another of its kind, shape, dtype and operands."""
        return None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape}, {self.dtype})"


@dataclass(frozen=True, eq=False, repr=False)
class Load(Node):
    """Values from outside: an array in memory, a source, a sparse array, or the
    blocks of a Dask array."""

    origin: Any
    key: Hashable = None
    """Equal for loads of the same values. By default the origin's identity or, for a
    NumPy array, its memory."""

    def facts(self) -> Hashable:
        if isinstance(array := self.origin, np.ndarray):
            address = array.__array_interface__["data"][0]
            return address, array.strides, array.dtype, self.key
        return id(self.origin) if self.key is None else self.key


@dataclass(frozen=True, eq=False, repr=False)
class View(Node):
    """Slices, gathers, transposes and diagonals. Along an axis that no pick names,
    the values repeat."""

    picks: tuple[Pick, ...]
    """One for each axis of the operand."""

    def facts(self) -> Hashable:
        return self.picks

    @cached_property
    def selects(self) -> bool:
        """Whether it takes some axis of its operand other than whole and in order."""
        pairs = zip(self.picks, self.operands[0].shape, strict=True)
        return any(pick.index != range(length) for pick, length in pairs)


@dataclass(frozen=True, eq=False, repr=False)
class Reshape(Node):
    """A view that merges or splits axes, in C order."""


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """An elementwise function of operands that broadcast as in NumPy."""

    call: Call

    def facts(self) -> Hashable:
        return self.call


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Node):
    """Operands of its own dtype, side by side."""

    axis: int

    def facts(self) -> Hashable:
        return self.axis


@dataclass(frozen=True, eq=False, repr=False)
class Contract(Node):
    """Each operand is cast to the contraction's dtype first."""

    contraction: Contraction
    paths: tuple[Path, ...]
    """The orders of pairwise steps to choose from."""
    operation: str = field(default="einsum")
    """The function that the user called, for messages and the names of tasks."""

    def facts(self) -> Hashable:
        return self.contraction, self.paths, self.operation


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """It has the operand's other axes, and then the reducer's extra one.

    A sum or product casts its operand to its own dtype first.
    """

    axes: tuple[int, ...]
    """In rising order."""
    reducer: Reducer

    def facts(self) -> Hashable:
        return self.axes, self.reducer


@dataclass(frozen=True, eq=False, repr=False)
class Select(Node):
    """What a mask picks, in C order. No node reads it, and its shape is the largest
    that it may have. The operands are the mask and, for ``values``, an array of the
    same shape."""

    form: Literal["values", "argwhere"] | int
    """A number stands for that one of the arrays of ``np.nonzero``."""

    def facts(self) -> Hashable:
        return self.form
