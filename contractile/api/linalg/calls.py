"""What the handlers of ``np.linalg`` share: checks of operands, and lazy results."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from contractile.api.array import Array, as_array
from contractile.api.numpy.handlers import as_ours
from contractile.api.numpy.table import require
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.chunking import auto_chunks
from contractile.dask_interop.lazy import Chunking, derived, least
from contractile.driver import TooLargeError
from contractile.ir import Node, build, in_order
from contractile.partition import amount
from contractile.scheduler_config import find_resources

ITERATIVE_SVD = "ct.linalg.truncated_svd(x, k) gives the largest values and vectors"
ITERATIVE_SOLVER = "SciPy's cg, gmres and lsqr solve a system of any size"
ITERATIVE_EIGH = f"SciPy's eigsh gives some eigenvalues, and {ITERATIVE_SVD}"
# Below so many bytes, it is not worth asking a cluster for its budget.
_SURELY_FITS = 2**20


class LinalgCall:
    """One call of a function of ``np.linalg``.

    ``advice`` says what to write instead if its matrix is too large.
    """

    def __init__(self, function: Callable[..., Any], advice: str) -> None:
        self._function, self.advice = function, advice
        self._operands: list[Lazy] = []
        self._nodes: list[Node] = []

    def operand(self, value: Any) -> Node:
        """Return an argument's node. NumPy itself answers for an empty one."""
        lazy = _lazy(as_ours(value))
        require(lazy.node.size)
        self._operands.append(lazy)
        self._nodes.append(lazy.node)
        return self._nodes[-1]

    def matrices(self, value: Any, square: bool = False) -> Node:
        """Return the node of a stack of matrices, or raise NumPy's error."""
        node = self.operand(value)
        if node.ndim < 2:
            raise np.linalg.LinAlgError(
                f"{node.ndim}-dimensional array given. Array must be at least "
                "two-dimensional"
            )
        if square and node.shape[-1] != node.shape[-2]:
            raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
        return supported(node)

    def array(self, node: Node, dtype: np.dtype | None = None) -> Array:
        """Wrap a result, or refuse it if a step needs more than the budget at once."""
        memory = least(x.memory for x in self._operands)
        steps = [x for x in in_order([node], self._nodes) if x not in self._nodes]
        needed = max(map(_least_bytes, steps), default=0)
        if needed > _SURELY_FITS and needed > (room := find_resources(memory).memory):
            raise TooLargeError(
                f"np.linalg.{self._function.__name__} of a matrix of shape "
                f"{self._nodes[0].shape[-2:]} needs {amount(needed, 'B')} at once, "
                f"over the budget of {amount(room, 'B')}. {self.advice}. Or raise the "
                "setting contractile.memory"
            )
        node = node if dtype is None else build.cast(node, dtype)
        chunking = Chunking(partial(auto_chunks, node.shape, node.dtype))
        return as_array(derived(self._function.__name__, node, chunking, memory))


def supported(node: Node) -> Node:
    """Return a node, or raise NumPy's error if LAPACK has no type for it."""
    if node.dtype.char in "egG":
        raise TypeError(f"array type {node.dtype.name} is unsupported in linalg")
    return node


def _lazy(array: Array) -> Lazy:
    require(not np.isnan(array.size))
    return as_lazy(array, "the operand")


def _least_bytes(node: Node) -> int:
    """Return the bytes of the smallest slice of a function, with its workspace."""
    if (function := node.slice_function()) is None:
        return 0
    labels = node.labels()
    shapes = [
        tuple(labels.size[x] if x in labels.whole else 1 for x in term)
        for term in (*labels.inputs, labels.output)
    ]
    arrays = zip(shapes, (*node.operands, node), strict=True)
    held = sum(prod(shape) * x.dtype.itemsize for shape, x in arrays)
    return held + function.workspace_bytes(shapes)
