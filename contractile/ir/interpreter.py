"""Runs a program in plain NumPy on whole arrays, as the reference for tests."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from contractile.ir.ops.base import Node
from contractile.ir.ops.load import Load
from contractile.ir.walking import in_order


def evaluate(root: Node, read: Callable[[Any], Any] = np.asarray) -> np.ndarray:
    """Compute a node. ``read`` gives the values of a load's origin."""
    values: dict[Node, np.ndarray] = {}
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for node in in_order([root]):
            if isinstance(node, Load):
                found = read(node.origin)
            else:
                found = node.evaluate(*(values[x] for x in node.operands))
            values[node] = np.asarray(found, node.dtype)
    return values[root]
