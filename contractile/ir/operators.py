"""Python's operators as the ufuncs that NumPy's arrays call for them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from contractile.ir.build import cast, elementwise
from contractile.ir.ops.base import Node

UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}
"""The ufunc of each operator, by its special method's name without underscores."""

_POWERS = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}


def operate(name: str, *arguments: Any) -> Node:
    """Apply the operator with this name to nodes and scalars."""
    if name == "pow" and isinstance(base := arguments[0], Node):
        # These differ from np.power in the dtype of booleans, and at -inf and -0.
        short = _POWERS.get((type(arguments[1]), arguments[1]))
        if short is np.square or (short and base.dtype.kind in "fc"):
            return elementwise(short, base)
    return elementwise(UFUNCS[name], *arguments)


class Symbol(NDArrayOperatorsMixin):
    """Wraps a node, so that elementwise code written for NumPy arrays builds maps."""

    def __init__(self, node: Node) -> None:
        self.node, self.dtype = node, node.dtype

    def astype(self, dtype: np.dtype) -> Symbol:
        return Symbol(cast(self.node, dtype))

    def __array_ufunc__(
        self, ufunc: Any, method: str, *inputs: Any, **more: Any
    ) -> Any:
        return self.__array_function__(ufunc, (), inputs, more)

    def __array_function__(self, function: Any, _: Any, given: Any, more: Any) -> Any:
        arguments = (x.node if isinstance(x, Symbol) else x for x in given)
        return Symbol(elementwise(function, *arguments, **more))
