"""Which steps of a contraction share a stage, and how intermediates are laid out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from contractile.contraction import Contraction, Shape, Term
from contractile.partition.facts import Layout, Path, Sink
from contractile.partition.order import Pairing, around_sparse, bare, flops, pairings
from contractile.partition.work import Input, Link, Work
from contractile.recipe import Kernel

_WORTH_FUSING = 2**20
_SMALL_FLOPS = 2e6

Group = tuple[int, ...]
"""The slots of the steps in one stage, in the order in which they run."""


def in_memory(rank: int, dtype: np.dtype) -> Layout:
    return Layout("memory", dtype, tuple(range(rank)))


Weighing = Callable[["Tree", Group], float]
"""The seconds that a stage would take, with those of keeping its result."""


class Tree:
    """A contraction in one order of steps. Slots number operands, then steps."""

    def __init__(
        self,
        contraction: Contraction,
        layouts: Sequence[Layout],
        twins: Sequence[int],
        path: Path,
    ) -> None:
        self.contraction = contraction
        self._layouts, self._twins = layouts, twins
        self._first = count = len(contraction.inputs)
        size = contraction.size
        sparse = [n for n, x in enumerate(layouts[:count]) if x.home == "sparse"]
        self._kernel: Kernel | None = None
        """Of the last step, if the cost model has no choice."""
        if contraction.kind != "product" or not all(size.values()):
            self._kernel = None if contraction.kind == "product" else contraction.kind
            steps = [Pairing(tuple(range(count)), frozenset(size), frozenset())]
        elif sparse:
            self._kernel, steps = "sparse", around_sparse(contraction, *sparse)
        else:
            steps = pairings(contraction, path)
        self.steps = dict(enumerate(steps, count))
        self.root = count + len(steps) - 1
        self.flops = sum(flops(step, size) for step in steps)
        self.terms: list[Term] = list(contraction.inputs)
        orders = [
            bare(tuple(term[axis] for axis in layout.order), size)
            for term, layout in zip(contraction.inputs, layouts, strict=False)
        ]
        users = {slot: step for step in steps for slot in step.slots}
        for slot in range(count, self.root):
            orders.append(self._laid_out(self.steps[slot], users[slot], slot, orders))
            self.terms.append(orders[-1])
        self.terms.append(contraction.output)

    def shape(self, slot: int) -> Shape:
        return tuple(self.contraction.size[label] for label in self.terms[slot])

    def dtype(self, slot: int) -> np.dtype:
        contraction = self.contraction
        return contraction.dtype if slot == self.root else contraction.work_dtype

    def nbytes(self, slot: int) -> int:
        return prod(self.shape(slot)) * self.dtype(slot).itemsize

    def leaves(self, slot: int) -> list[int]:
        """The operands that a slot's value is made from."""
        found, waiting = [], [slot]
        while waiting:
            if (slot := waiting.pop()) in self.steps:
                waiting += self.steps[slot].slots
            else:
                found.append(slot)
        return sorted(found)

    def sources(self, group: Group) -> list[int]:
        """The slots that a stage reads."""
        if not all(self.contraction.size.values()):
            return []
        used = (slot for made in group for slot in self.steps[made].slots)
        return sorted(set(used) - set(group))

    def groups(self, weighing: Weighing, chains: int) -> tuple[float, list[Group]]:
        """The cheapest division into stages, each a chain of at most ``chains``."""
        if self._kernel is not None:
            return 0.0, [(slot,) for slot in self.steps]
        small = self.flops < _SMALL_FLOPS and all(
            self.nbytes(slot) < _WORTH_FUSING for slot in self.steps
        )
        if small or len(self.steps) == 1 or self.contraction.unroll is not None:
            return 0.0, [tuple(self.steps)]
        best: dict[int, tuple[float, list[Group]]] = {}
        for slot in self.steps:
            choices = []
            for group in self._chains(slot, chains):
                earlier = [best[x] for x in self.sources(group) if x in best]
                seconds = sum(cost for cost, _ in earlier)
                if chains > 1:
                    seconds += weighing(self, group)
                stages = [stage for _, stages in earlier for stage in stages]
                choices.append((seconds, [*stages, group]))
            best[slot] = min(choices)
        return best[self.root]

    def work(self, group: Group, sink: Sink, made: dict[int, Layout]) -> Work:
        """The stage for a group. ``made`` says where earlier stages' results lie."""
        contraction, last = self.contraction, group[-1]
        sources = self.sources(group)
        number = {slot: n for n, slot in enumerate((*sources, *group))}
        inputs = tuple(self._input(slot, sources, made) for slot in sources)
        links = tuple(
            Link(
                tuple(number[source] for source in self.steps[slot].slots),
                bare(self.terms[slot], contraction.size),
                self._kernel if slot == self.root else None,
            )
            for slot in (group if sources else ())
        )
        bias = None
        if last == self.root and contraction.bias is not None:
            layout = self._layouts[self._first]
            bias = Input(contraction.bias, layout, contraction.dtype, False, 0)
        terms = [self.terms[last], *(x.term for x in (*inputs, bias) if x is not None)]
        labels = dict.fromkeys(label for term in terms for label in term)
        return Work(
            inputs=inputs,
            links=links,
            output=self.terms[last],
            sizes=tuple((label, max(1, contraction.size[label])) for label in labels),
            dtype=contraction.work_dtype,
            result_dtype=self.dtype(last),
            sink=sink,
            bias=bias,
            component=contraction.component,
            unroll=contraction.unroll,
            batch_limit=contraction.batch_limit if last == self.root else None,
        )

    def _input(self, slot: int, sources: list[int], made: dict[int, Layout]) -> Input:
        contraction, term = self.contraction, self.terms[slot]
        if slot in self.steps:
            layout = made.get(slot) or in_memory(len(term), self.dtype(slot))
            return Input(term, layout, self.dtype(slot), False, sources.index(slot))
        layout = self._layouts[slot]
        twin = next(
            n
            for n, other in enumerate(sources)
            if self._twins[other] == self._twins[slot]
            and _pattern(self.terms[other]) == _pattern(term)
        )
        return Input(
            term, layout, contraction.dtype, slot in contraction.conjugate, twin
        )

    def _chains(self, slot: int, longest: int) -> list[Group]:
        chains: list[Group] = [(slot,)]
        while len(chains) < longest:
            made = [x for x in self.steps[chains[-1][0]].slots if x in self.steps]
            if not made or max(map(self.nbytes, made)) < _WORTH_FUSING:
                break
            chains.append((max(made, key=self.nbytes), *chains[-1]))
        return chains

    def _laid_out(
        self, step: Pairing, user: Pairing, slot: int, orders: list[Term]
    ) -> Term:
        """The larger input's order, with new labels where the summed ones stood.

        BLAS then writes the result in place. Batch labels, this step's and the
        next one's, go first, so that each matrix of either is contiguous.
        """
        size = self.contraction.size
        *others, large = sorted(
            (orders[x] for x in step.slots), key=lambda x: prod(size[y] for y in x)
        )
        new = [x for other in others for x in other if x not in large]
        summed = [n for n, label in enumerate(large) if label not in step.result]
        place = summed[-1] if summed else 0
        order = [x for x in (*large[:place], *new, *large[place:]) if x in step.result]
        batch = (
            {x for other in others for x in other if x in large} if summed else set()
        )
        for partner in user.slots:
            if partner != slot and user.labels != user.result:
                theirs = self.steps[partner].result if partner in self.steps else None
                batch |= user.result & set(
                    orders[partner] if theirs is None else theirs
                )
        return tuple(sorted(order, key=lambda label: label not in batch))


def _pattern(term: Term) -> tuple[int, ...]:
    return tuple(term.index(label) for label in term)
