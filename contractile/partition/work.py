"""A stage before it is cut up: its steps, and where its arrays lie."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from contractile.contraction import Label, Term
from contractile.partition.facts import Layout, Sink
from contractile.partition.order import bare
from contractile.recipe import Kernel


class Input(NamedTuple):
    term: Term
    layout: Layout
    cast: np.dtype
    conjugate: bool
    twin: int


class Link(NamedTuple):
    """A step of the stage. Its result's labels run from slowest to fastest."""

    slots: tuple[int, ...]
    result: Term
    kernel: Kernel | None = None
    """None leaves the choice to the cost model."""


@dataclass(frozen=True)
class Work:
    inputs: tuple[Input, ...]
    links: tuple[Link, ...]
    """Empty if there is nothing to sum, so that the result is zero."""
    output: Term
    sizes: tuple[tuple[Label, int], ...]
    dtype: np.dtype
    result_dtype: np.dtype
    sink: Sink
    bias: Input | None = None
    component: Label | None = None
    unroll: Label | None = None
    batch_limit: int | None = None

    @cached_property
    def size(self) -> dict[Label, int]:
        return dict(self.sizes)

    @cached_property
    def kept(self) -> Term:
        return bare(self.output, self.size)

    @cached_property
    def orders(self) -> tuple[Term, ...]:
        """The labels of every slot, from slowest to fastest in memory."""
        given = (
            bare(tuple(each.term[axis] for axis in each.layout.order), self.size)
            for each in self.inputs
        )
        return (*given, *(link.result for link in self.links))

    @cached_property
    def labels(self) -> Term:
        """All labels, outermost loop first, so that large inputs are read once."""

        def weight(slot: int) -> float:
            if self.inputs[slot].layout.home == "sparse":
                return float("inf")
            return prod(self.size[label] for label in self.orders[slot])

        slots = sorted(range(len(self.inputs)), key=weight, reverse=True)
        labels = dict.fromkeys(x for slot in slots for x in self.orders[slot])
        labels |= dict.fromkeys(self.kept)
        return tuple(sorted(labels, key=lambda label: label != self.unroll))

    @cached_property
    def summed(self) -> Term:
        return tuple(label for label in self.labels if label not in self.kept)

    @cached_property
    def flops(self) -> int:
        total = 0
        for link in self.links:
            labels = {label for slot in link.slots for label in self.orders[slot]}
            points = prod(self.size[label] for label in labels)
            if link.kernel == "sparse":
                for each, order in zip(self.inputs, self.orders, strict=False):
                    if each.layout.home == "sparse":
                        cells = prod(self.size[label] for label in order)
                        points = points // cells * each.layout.entries
            total += points * {"cross": 3, "skipna": 4}.get(
                link.kernel or "", len(link.slots)
            )
        return total

    @cached_property
    def mirror(self) -> dict[Label, Label]:
        """Output labels whose exchange changes nothing, as in ``x.T @ x``."""
        if len(self.inputs) != 2 or len(self.links) != 1 or self.bias is not None:
            return {}
        a, b = self.inputs
        if b.twin != 0 or a.conjugate != b.conjugate or self.links[0].kernel:
            return {}
        pairs = {x: y for x, y in zip(a.term, b.term, strict=True) if x != y}
        pairs = {x: y for x, y in pairs.items() if self.size[x] > 1}
        swap = pairs | {y: x for x, y in pairs.items()}
        cell = dict(zip(self.output, self.sink.cells, strict=False))
        symmetric = (
            len(swap) == 2 * len(pairs)
            and all(x in self.kept and cell.get(x) == cell.get(swap[x]) for x in swap)
            and bare(tuple(swap.get(x, x) for x in a.term), self.size)
            == bare(b.term, self.size)
            and not any(x in b.term or y in a.term for x, y in pairs.items())
        )
        return swap if symmetric else {}
