"""Conversion of the work saved under a version 1 record, for today's stages.

Finished regions are marked as they were. Intermediates and partial sums were keyed by
operand numbers and labels, and every later run reads them in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, permutations, product

import numpy as np

from contractile.contraction import Path, Shape, Term, equation
from contractile.ir import Contract, Node, Reduce, build, transform
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.order.paths import Pairing, bare, pairings
from contractile.resume.migrations.version1 import Call, Wording
from contractile.storage import Journal, Partial
from contractile.storage.places import digest

Find = Callable[[str, Shape, np.dtype], Journal | None]
"""Gives the journal of an array in scratch storage, if it has work."""

# Only digests of the keys are on the disk, so the orders of labels must be tried.
_MOST_TRIED = 5040


@dataclass(frozen=True)
class Legacy:
    """The work that version 1 has saved for one node."""

    key: str | None = None
    """The key of the node's array in scratch storage."""
    product: Contract | None = None
    """The node as it was written, if it was a stage's sum."""
    sizes: tuple[tuple[str, int], ...] = ()
    """The labels of the partial sums' boxes, with their lengths."""
    partials: tuple[Partial, ...] = ()


def take_up(
    wording: Wording,
    journals: Sequence[Journal | None],
    find: Find,
) -> tuple[list[Node], dict[Node, Legacy]]:
    """Find the work that version 1 saved, given the results' own ``journals``.

    Return the results, rebuilt with the contraction order that version 1 began, and the
    saved work of their nodes.
    """
    written = dict(zip(wording.outputs, journals, strict=True))
    products: dict[Node, tuple[int, Call, Journal | None]] = {}
    keys: dict[Node, str] = {}
    for number, call in enumerate(wording.calls):
        key = _key(number, range(len(call.stated.inputs)), call.stated.output)
        if number in written:
            journal = written[number]
        elif journal := find(key, call.result.shape, call.result.dtype):
            keys[call.result] = key
        if call.product is not None:
            products[call.product] = number, call, journal
    legacies: dict[Node, Legacy] = {}

    def rule(old: Node, operands: tuple[Node, ...]) -> Node:
        node = old.with_operands(operands)
        if old in products and isinstance(node, Contract):
            number, call, journal = products[old]
            tries = (_Steps(node, call, number, x, journal, find) for x in node.paths)
            steps = max(tries, key=lambda x: len(x.found))
            node, left = steps.rebuilt()
            legacies.update(left)
            if number in written:
                legacies.setdefault(node, Legacy())
        if old in keys:
            legacies[node] = replace(legacies.get(node, Legacy()), key=keys[old])
        return node

    return transform(wording.results, rule), legacies


class _Steps:
    """Finds the saved work of a contraction, for one order of pairwise steps.

    Slots number the operands, and then the steps.
    """

    def __init__(
        self,
        node: Contract,
        call: Call,
        number: int,
        path: Path,
        journal: Journal | None,
        find: Find,
    ) -> None:
        self._node, self._number, self._size = node, number, node.contraction.size
        stated, count = call.stated, len(node.operands)
        self._steps = {count: Pairing(tuple(range(count)), frozenset(), frozenset())}
        plain = stated.component is None and stated.dtype == stated.work_dtype
        if count > 2 and plain and not any(x.is_sparse for x in node.operands):
            self._steps = dict(enumerate(pairings(stated, path), count))
        self._root = max(self._steps)
        self._terms = {**dict(enumerate(stated.inputs)), self._root: stated.output}
        self.found: dict[int, Legacy] = {}
        for slot in list(self._steps)[:-1]:
            for term in self._orders(slot):
                key = _key(number, self._leaves(slot), term)
                shape = tuple(self._size[label] for label in term)
                if inner := find(key, shape, node.dtype):
                    self._terms[slot] = term
                    self.found[slot] = replace(self._sums(slot, inner), key=key)
                    break
        if journal and (legacy := self._sums(self._root, journal)).partials:
            self.found[self._root] = legacy

    def rebuilt(self) -> tuple[Node, dict[Node, Legacy]]:
        """Return the contraction with a node for each step, if any has saved work."""
        whole, stated = self._node, self._node.contraction
        nodes: dict[int, Node] = {**dict(enumerate(whole.operands)), self._root: whole}
        terms = dict(enumerate(stated.inputs))
        for slot, step in self._steps.items():
            if self.found and len(self._steps) > 1:
                terms[slot] = next(self._orders(slot))
                inputs = tuple(terms[x] for x in step.slots)
                labels = dict.fromkeys(sum(inputs, ()) + terms[slot])
                turned = (n for n, x in enumerate(step.slots) if x in stated.conjugate)
                pair = replace(
                    stated,
                    inputs=inputs,
                    output=terms[slot],
                    sizes=tuple((label, self._size[label]) for label in labels),
                    conjugate=frozenset(turned),
                    unroll=stated.unroll if stated.unroll in labels else None,
                )
                operands = [nodes[x] for x in step.slots]
                paths = ((((0, 1),) if len(operands) == 2 else ()),)
                nodes[slot] = build.contract(pair, operands, paths, whole.operation)
        left: dict[Node, Legacy] = {
            node: replace(legacy, product=node)
            for slot, legacy in self.found.items()
            if isinstance(node := nodes[slot], Contract)
        }
        return nodes[self._root], left

    def _orders(self, slot: int) -> Iterator[Term]:
        if slot in self._terms:
            return iter([self._terms[slot]])
        labels = bare(tuple(sorted(self._steps[slot].result)), self._size)
        return islice(permutations(labels), _MOST_TRIED)

    def _leaves(self, slot: int) -> list[int]:
        if slot not in self._steps:
            return [slot]
        return sorted(x for each in self._steps[slot].slots for x in self._leaves(each))

    def _sources(self, slot: int) -> Iterator[list[int]]:
        """Yield each set of slots that a stage ending in this slot may have read."""
        choices = (
            [[x], *(self._sources(x) if x in self._steps else ())]
            for x in self._steps[slot].slots
        )
        for parts in islice(product(*choices), _MOST_TRIED):
            yield sorted(x for part in parts for x in part)

    def _sums(self, slot: int, journal: Journal) -> Legacy:
        saved, output = journal.keys(), self._terms[slot]
        stage = _key(self._number, self._leaves(slot), output)
        for sources in self._sources(slot) if saved else ():
            for inputs in islice(product(*map(self._orders, sources)), _MOST_TRIED):
                key = f"{stage} by {equation(inputs, output)}"
                if digest(key) in saved:
                    labels = sorted(bare(sum(inputs, output), self._size))
                    sizes = tuple({x: self._size[x] for x in labels}.items())
                    return Legacy(sizes=sizes, partials=tuple(journal.partials(key)))
        return Legacy()


def _key(number: int, leaves: Sequence[int], term: Term) -> str:
    return f"{number}: {list(leaves)} to {term}"


def converted(legacy: Legacy, node: Node, stage_ir: StageIR) -> list[Partial]:
    """Return the partial sums for a stage whose first accumulator is ``node``."""
    accumulator = stage_ir.accumulators[0]
    if (
        legacy.product is None
        or stage_ir.is_packed
        or stage_ir.parallel != accumulator.labels
    ):
        return []
    stated = legacy.product.contraction
    if isinstance(node, Contract):
        stated = node.contraction
    elif not isinstance(node, Reduce) or len(stated.inputs) > 1:
        return []
    theirs = tuple(dict.fromkeys(bare(sum(stated.inputs, stated.output), stated.size)))
    ours, size = accumulator.labels + accumulator.reduced, dict(legacy.sizes)
    if [size.get(x) for x in theirs] != [stage_ir.size[x] for x in ours]:
        return []
    places = [list(size).index(x) for _, x in sorted(zip(ours, theirs, strict=True))]
    inner = [(n, size[x]) for n, x in enumerate(size) if x not in theirs]
    return [
        replace(each, boxes=tuple(tuple(box[n] for n in places) for box in each.boxes))
        for each in legacy.partials
        # No stage can leave out a part of a label that one of its steps reduces.
        if all(box[n] == (0, length) for box in each.boxes for n, length in inner)
    ]
