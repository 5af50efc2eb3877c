"""Reductions by NumPy's less common ufuncs, such as ``bitwise_or`` and ``hypot``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.ir.reducers.base import UfuncReducer


@dataclass(frozen=True)
class ByUfunc(UfuncReducer):
    """Reduces by a ufunc that has an identity, and so may combine in any order."""

    ufunc_name: str

    name = "ufunc"

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return (np.array(self.ufunc(dtype).identity).astype(dtype)[()],)

    def ufunc(self, dtype: np.dtype) -> np.ufunc:
        return getattr(np, self.ufunc_name)

    @property
    def full_name(self) -> str:
        return self.ufunc_name
