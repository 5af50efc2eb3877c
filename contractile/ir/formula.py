"""Several maps as one straight run of elementwise operations."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from contractile.ir.nodes import Call


class Operation(NamedTuple):
    call: Call
    """Its slots number the formula's inputs first, and then its operations."""
    dtype: np.dtype


@dataclass(frozen=True)
class Formula:
    """The last operation gives its value; if there is none, the only input does."""

    inputs: tuple[np.dtype, ...]
    operations: tuple[Operation, ...] = ()

    @property
    def dtype(self) -> np.dtype:
        return self.operations[-1].dtype if self.operations else self.inputs[0]

    @cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.operations))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Formula, (self.inputs, self.operations)  # A hash is a process's own.
