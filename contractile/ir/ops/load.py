"""The node that brings values into a program."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.ir.ops.base import Describe, Node


@dataclass(frozen=True, eq=False, repr=False)
class Load(Node):
    """An array in memory, a source, or the blocks of a Dask array."""

    origin: Any
    key: Hashable = None
    """Equal for loads of the same values. The default is the origin's identity or, for
    a NumPy array, its memory."""

    def facts(self) -> Hashable:
        if isinstance(array := self.origin, np.ndarray):
            address = array.__array_interface__["data"][0]
            return address, array.strides, array.dtype, self.key
        return id(self.origin) if self.key is None else self.key

    def digest_facts(self, describe: Describe) -> Any:
        return "load", describe(self)

    def evaluate(self, *operands: np.ndarray) -> Any:
        return np.asarray(self.origin)

    def text(self, operands: Sequence[str]) -> str:
        # An origin's own text could show a URL with its credentials.
        return "load" if self.origin is None else f"load {type(self.origin).__name__}"

    @property
    def is_sparse(self) -> bool:
        return getattr(self.origin, "is_sparse", False)
