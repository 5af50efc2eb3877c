"""Reducers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from contractile.contraction import Shape


@dataclass(frozen=True)
class Reducer:
    """An associative way to reduce values.

    ``argmin`` and ``argmax`` count in C order over the reduced axes, and give the
    first of equals, a NaN before all. ``topk`` and ``argtopk`` reduce one axis to
    the ``k`` largest in falling order or, if ``k`` is negative, the ``-k`` smallest
    in rising order. For them NaN is the largest, and equals come by rising index.
    ``sumexp`` is ``exp(x - x.max()).sum()``, which it finds in one pass.
    """

    name: Literal[
        "sum",
        "prod",
        "min",
        "max",
        "argmin",
        "argmax",
        "var",
        "topk",
        "argtopk",
        "sumexp",
    ]
    skip_nan: bool = False
    """For ``min``, ``max`` and ``var``."""
    ddof: float = 0
    k: int = 0

    @property
    def extra(self) -> Shape:
        """The axis that it adds after those that are kept."""
        return (abs(self.k),) if self.name in ("topk", "argtopk") else ()
