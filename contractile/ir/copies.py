"""A node that the planner adds so that a slow input is fetched only once."""

from __future__ import annotations

import numpy as np

from contractile.ir.calls import Call, Slot
from contractile.ir.ops.base import Node
from contractile.ir.ops.map import Map


def local_copy(values: np.ndarray) -> np.ndarray:
    return values


def local_copy_of(node: Node) -> Node:
    """Make a copy of a slow input, which `is_copy` tells from any other map."""
    return Map(node.shape, node.dtype, (node,), Call(local_copy, (Slot(0),)))


def is_copy(node: Node) -> bool:
    return isinstance(node, Map) and node.call.function is local_copy
