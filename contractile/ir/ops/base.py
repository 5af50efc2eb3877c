"""The base class of a program's nodes, which states what each kind must provide."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike

from contractile.contraction import Label, Shape
from contractile.ir.calls import Call
from contractile.ir.indices import (
    Index,
    Part,
)
from contractile.ir.labels import Labels
from contractile.ir.slice_functions import SliceFunction

Describe = Callable[["Node"], str]
"""Returns the text that identifies a node's outside state, such as a file or a user's
function, in a digest."""

_NODES: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
_LOCK = threading.RLock()


class _Interned(type):
    """Returns the existing node, if there is one, instead of an equal new one."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        node = super().__call__(*arguments, **keywords)
        vars(node)["size"] = prod(node.shape)
        key = (cls, node.shape, node.dtype, *map(id, node.operands), node.facts())
        with _LOCK:
            return _NODES.setdefault(key, node)


def native(dtype: DTypeLike) -> np.dtype:
    """Return the dtype in this machine's byte order."""
    return np.dtype(dtype).newbyteorder("=")


@dataclass(frozen=True, eq=False, repr=False)
class Node(metaclass=_Interned):
    """An array that one operation makes from its operands.

    Equal nodes are one object, so identity is equality. The dtype is in native byte
    order. Make nodes with the functions of ``ir.build``.

    A kind of node is a subclass with the same ``dataclass`` decorator. It must define
    ``facts``, ``digest_facts``, ``evaluate`` and ``text``, and ``labels`` if it sets
    ``has_labels``. With the defaults of the rest, rewrites leave the node as it is. A
    property that is constant for a kind is a class attribute: ``reduces = True``.
    """

    shape: Shape
    dtype: np.dtype
    operands: tuple[Node, ...]
    size: ClassVar[int]
    """The number of values, which each node is given when it is made."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape}, {self.dtype})"

    # What each kind defines.

    def facts(self) -> Hashable:
        """Return what distinguishes nodes of one kind, shape, dtype and operands."""
        raise self._missing("facts")

    def digest_facts(self, describe: Describe) -> Any:
        """Return the kind's name and facts, as values whose ``repr`` never changes.

        Stopped jobs store a hash of them. They include no address, no Dask name, and
        nothing that only steers the planner.
        """
        raise self._missing("digest_facts")

    def evaluate(self, *operands: np.ndarray) -> Any:
        """Compute the node from whole arrays in plain NumPy, which defines it."""
        raise self._missing("evaluate")

    def text(self, operands: Sequence[str]) -> str:
        """Write the operation on one line, with these names for its operands."""
        raise self._missing("text")

    def labels(self) -> Labels:
        """Return the labels of the operands' and the result's axes, and their roles."""
        raise self._missing("labels")

    def _missing(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {method}")

    # What the passes and the planner ask.

    @property
    def has_labels(self) -> bool:
        """Whether the operation is a nest of loops, which ``labels`` describes."""
        return False

    @property
    def is_elementwise(self) -> bool:
        """Whether each value comes from the operands' values at the same position."""
        return False

    @property
    def reduces(self) -> bool:
        """Whether a value may come from many values of an operand, as in a sum.

        Such a node is computed by an op of its own, and never by a virtual source.
        """
        return False

    @property
    def is_view(self) -> bool:
        """Whether the node only indexes its one operand, and so does no work."""
        return False

    @property
    def only_moves_axes(self) -> bool:
        """Whether the node only transposes, broadcasts or takes a diagonal."""
        return False

    @property
    def is_virtual_source(self) -> bool:
        """Whether stages read the node as an input, a region at a time."""
        return False

    @property
    def is_sparse(self) -> bool:
        """Whether stages read the node as stored entries, and not as an array."""
        return False

    @property
    def has_known_shape(self) -> bool:
        """Whether ``shape`` is exact, and not a bound on a length that data decides."""
        return True

    @property
    def may_hold_data(self) -> bool:
        """Whether the facts may keep a user's data alive, so no cache may hold them."""
        return True

    @property
    def function_call(self) -> Call | None:
        """The call that the node makes, if its function may be a user's own."""
        return None

    @property
    def points(self) -> int:
        """The size of the iteration space, which is a measure of the arithmetic."""
        return prod(self.labels().size.values()) if self.reduces else self.size

    def slice_function(self) -> SliceFunction | None:
        """Return the function that computes a slice, if the kind brings its own."""
        return None

    # How the rewrites rebuild a node.

    def with_operands(self, operands: Sequence[Node]) -> Node:
        """Return the same operation on other operands of the same shapes and dtypes."""
        if tuple(operands) == self.operands:
            return self
        return self._rebuilt(tuple(operands))

    def _rebuilt(self, operands: tuple[Node, ...]) -> Node:
        return replace(self, operands=operands)

    def resized(self, operands: Sequence[Node], size: Mapping[Label, int]) -> Node:
        """Return the same operation on operands whose labels have other lengths."""
        shape = tuple(size[label] for label in self.labels().output)
        return replace(self, shape=shape, operands=tuple(operands))

    def split(
        self, operands: Sequence[Node], factors: Mapping[Label, Shape]
    ) -> Node | None:
        """Return the operation with each label split into axes of the given lengths.

        The operands are already split. None means that this kind cannot be split.
        """
        return None

    def combining_ufunc(self) -> np.ufunc | None:
        """Return the ufunc that combines results over two parts of a reduced label.

        None means that no ufunc does so as accurately as the operation itself.
        """
        return None

    def value_of_nothing(self) -> Any:
        """Return the value of all elements if an operand is empty, or else None."""
        return None

    # How a part of the result is computed alone. Labels give the defaults.

    @property
    def whole_part(self) -> Part:
        return tuple(map(range, self.shape))

    def can_compute_part(self, part: Part) -> bool:
        """Return whether this part can be computed without the rest of the result."""
        if not self.has_labels:
            return False
        labels = self.labels()
        fixed = set(labels.whole)
        for operand, term in zip(self.operands, labels.inputs, strict=True):
            beneath = operand.operands[0] if operand.only_moves_axes else operand
            if beneath.is_sparse and beneath.ndim != 2:  # Its parts would be dense.
                fixed.update(term)
        pairs = zip(labels.output, part, strict=True)
        return all(index == range(labels.size[x]) for x, index in pairs if x in fixed)

    def operand_parts(self, part: Part) -> list[tuple[Node, Part]]:
        """Return the parts of operands from which a part of the result is computed."""
        if not self.has_labels or part == self.whole_part:
            return [(x, x.whole_part) for x in self.operands]
        labels = self.labels()
        chosen: dict[Label, Index] = {x: range(n) for x, n in labels.size.items()}
        chosen.update(zip(labels.output, part, strict=True))
        return [
            (operand, tuple(chosen[x] for x in term))
            for operand, term in zip(self.operands, labels.inputs, strict=True)
        ]

    def part_from(self, part: Part, operands: Sequence[Node]) -> Node:
        """Return the node for a part, given one for each of its ``operand_parts``."""
        if part == self.whole_part:
            return self.with_operands(operands)
        labels = self.labels()
        lengths = dict(zip(labels.output, map(len, part), strict=True))
        return self.resized(operands, {**labels.size, **lengths})

    @property
    def recompute_limit(self) -> float:
        """How many times the whole result its separately computed parts may add up to.

        Beyond that, the result is computed once and materialised.
        """
        return 6 if self.nbytes > 2**26 else 1.5
