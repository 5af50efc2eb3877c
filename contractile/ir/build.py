"""The functions that make nodes in their simplest form, from checked arguments.

Most are defined beside their kind of node. Those for loads are here, since they need
views, which in turn need loads.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from contractile.contraction import Shape
from contractile.ir.indices import Index, as_array, as_index, compose
from contractile.ir.ops.base import Node, native
from contractile.ir.ops.concat import concat
from contractile.ir.ops.contract import contract
from contractile.ir.ops.load import Load
from contractile.ir.ops.map import cast, elementwise
from contractile.ir.ops.reduce import reduce
from contractile.ir.ops.reshape import reshape
from contractile.ir.ops.view import broadcast_to, move, separated, take, transpose, view

__all__ = [
    "Index",
    "as_array",
    "as_index",
    "broadcast_to",
    "cast",
    "compose",
    "concat",
    "contract",
    "elementwise",
    "full",
    "load",
    "move",
    "native",
    "reduce",
    "reshape",
    "separated",
    "take",
    "transpose",
    "view",
]


def load(origin: Any, key: Hashable = None) -> Node:
    """Load anything with a shape and a dtype. An array's transposes share its load."""
    if not isinstance(origin, np.ndarray):
        return Load(tuple(origin.shape), native(origin.dtype), (), origin, key)
    order = sorted(range(origin.ndim), key=lambda n: -abs(origin.strides[n]))
    laid = origin.transpose(order)
    node = Load(laid.shape, native(laid.dtype), (), laid)
    return transpose(node, [order.index(n) for n in range(origin.ndim)])


def full(shape: Shape, value: Any, dtype: DTypeLike) -> Node:
    return broadcast_to(load(np.array(value, dtype)), shape)
