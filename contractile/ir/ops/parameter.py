"""Values that may change between the runs of one plan.

An array that changes is a ``Parameter`` node, which the planner lowers as any other
load, and which takes none of the budget, since the caller holds its values.

A scalar that changes stays among the arguments of its call, which becomes a
``ParameterCall``. It keeps its Python type, so NumPy promotes it as before, and it is
lowered as a constant of a formula, which generated loops receive at run time.

Parameters are bound to their values before a job runs. Digests, and so the keys of
checkpoints, are those of the bound program: another value makes another job.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.ir.calls import Call
from contractile.ir.ops.base import Describe, Node
from contractile.ir.ops.load import Load


class _Unbound:
    """The origin of a parameter, which refuses to be read."""

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise TypeError("a parameter has no values until it is bound")


@dataclass(frozen=True, eq=False, repr=False)
class Parameter(Load):
    """A load whose values are given at each run."""

    number: int = 0
    """Its position among the values that a run is given."""

    def facts(self) -> Hashable:
        return self.number

    def digest_facts(self, describe: Describe) -> Any:
        # Jobs with different values would otherwise share their saved work.
        raise TypeError("a parameter has no digest until it is bound")

    def text(self, operands: Sequence[str]) -> str:
        return f"parameter {self.number}"


def parameter(number: int, shape: Shape, dtype: np.dtype) -> Parameter:
    return Parameter(shape, dtype, (), _Unbound(), number=number)


@dataclass(frozen=True, eq=False)
class ParameterCall(Call):
    """A call, some of whose scalars are only examples of the values to come."""

    parameters: tuple[tuple[int, int], ...] = ()
    """For each such scalar, its position among the arguments and its number."""

    @cached_property
    def _key(self) -> Hashable:
        return Call(self.function, self.arguments, self.keywords), self.parameters

    def bound(self, values: Sequence[Any] | Mapping[int, Any]) -> Call:
        """Return the plain call, with ``values[number]`` for each parameter."""
        arguments = list(self.arguments)
        for position, number in self.parameters:
            arguments[position] = values[number]
        return Call(self.function, tuple(arguments), self.keywords)


def varying_scalars(node: Node, call: Call) -> list[tuple[int, Hashable]]:
    """Return the position and the class of each scalar of a call that may change.

    Values of one class share a plan. Besides its type, a value's class says whether it
    changes which kernels can run the call, or how much memory they need.
    """
    function: Any = call.function
    if not (isinstance(function, np.ufunc) or function in (np.where, np.clip)):
        return []
    found: list[tuple[int, Hashable]] = []
    for position, value in enumerate(call.arguments):
        if type(value) in (int, float, complex) or isinstance(value, np.number):
            found.append((position, _class_of(value, function, node)))
    return found


def _class_of(value: Any, function: Any, node: Node) -> tuple[type, str | None]:
    kind = type(value)
    if function is np.power and value == 2:
        return kind, "a square"
    if function is np.where and value == 0:  # Choosing +0 takes fewer steps than -0.
        return kind, str(value)
    if kind is int:
        # NumPy compares with an integer that is out of range. Generated loops cannot.
        dtypes = [x.dtype for x in (node, *node.operands) if x.dtype.kind in "iu"]
        for limits in [np.iinfo(x) for x in (np.dtype(np.int64), *dtypes)]:
            if not limits.min <= value <= limits.max:
                return kind, "out of range"
    return kind, None
