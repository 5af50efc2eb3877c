"""Helpers for the handlers of functions that work along whole axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from contractile.ir import Node, build


def is_index(value: Any) -> bool:
    """Tell whether a value is a plain integer, and so neither lazy nor a boolean."""
    return type(value) is int or isinstance(value, np.integer)


def tiny(node: Node) -> np.ndarray:
    """Make an array of the node's rank and dtype, with one value unless it has none.

    NumPy's function is tried on it, to raise its errors and to give its dtype.
    """
    return np.ones([min(length, 1) for length in node.shape], node.dtype)


def moved_last(node: Node, axes: Sequence[int]) -> Node:
    """Move these axes to the end, where they are the core axes of an ``Apply``."""
    others = [axis for axis in range(node.ndim) if axis not in axes]
    return build.transpose(node, [*others, *axes])


def last_moved_to(node: Node, axis: int) -> Node:
    last = node.ndim - 1
    return build.transpose(node, [*range(axis), last, *range(axis, last)])
