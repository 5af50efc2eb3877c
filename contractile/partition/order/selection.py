"""Chooses among the orders that a contraction allows, by their estimated times."""

from __future__ import annotations

import logging
from collections.abc import Container, Iterator, Mapping, Sequence
from math import ceil, prod

from contractile.contraction import Path, Shape
from contractile.ir import Contract, Node, in_order
from contractile.partition.cost.bounds import is_near, least_for_products
from contractile.partition.fusion.weighing import Weigher
from contractile.partition.lowering.virtual_inputs import needing_stages
from contractile.partition.order.pairwise_steps import (
    in_one_pass,
    pairwise,
    reads_maps_once,
)
from contractile.partition.order.paths import pairings
from contractile.partition.request import Layout, Machine

_log = logging.getLogger(__name__)
# Products usually take so many times their least time. Once an order is within that,
# another seldom repays its planning.
_USUAL_EXCESS = 1.4


class OrderSelection:
    """Replaces each contraction with pairwise ones, as a rule for ``transform``.

    Earlier runs have ``begun`` some products, whose partial sums fit only pairwise
    steps. The intermediates of the orders that it tries are added to ``steps``.
    """

    def __init__(
        self,
        layouts: Mapping[Node, Layout],
        begun: Container[Node],
        machine: Machine,
        weigher: Weigher,
        steps: set[Node],
    ) -> None:
        self._layouts, self._begun, self._machine = layouts, begun, machine
        self._weigher, self._steps = weigher, steps

    def __call__(self, node: Node, operands: tuple[Node, ...]) -> Node:
        is_new = node not in self._begun
        node = node.with_operands(operands)
        if not isinstance(node, Contract):
            return node
        one_pass = self._machine.backend.fuses_maps and is_new and reads_maps_once(node)
        candidates = self._candidates(node, one_pass)
        if len(node.paths) == 1 and not one_pass:
            name, top = next(candidates)
            _log.debug("order %s: %s is the only candidate", node, name)
            return top
        return self._fastest(node, candidates)

    def _candidates(self, node: Contract, one_pass: bool) -> Iterator[tuple[str, Node]]:
        """Yield each way to compute a contraction, after its name for the log."""
        for path in self._shareable(node):
            top = pairwise(node, path, self._storage_order)
            if len(node.operands) > 2:
                self._steps.update(in_order([top], node.operands)[:-1])
                self._steps.difference_update(node.operands)
            yield f"the path {path}", top
        if one_pass:
            yield "one loop with its maps", in_one_pass(node)

    def _shareable(self, node: Contract) -> list[Path]:
        """Return the paths that let a cluster's workers share out the largest operand.

        If the early steps sum along the only axis that storage has cut, each worker
        reads all of the chunks, which the time of one thread does not show.
        """
        stated = node.contraction
        operand, term = max(
            zip(node.operands, stated.inputs, strict=True), key=lambda x: x[0].nbytes
        )
        chunks = self._chunks(operand) if len(node.paths) > 1 else ()
        if self._machine.workers == 1 or not chunks or not operand.size:
            return list(node.paths)

        def shares(path: Path) -> int:
            kept = pairings(stated, path)[-1].labels
            axes = zip(term, operand.shape, chunks, strict=True)
            count = prod(ceil(n / side) for label, n, side in axes if label in kept)
            return min(count, self._machine.slots)

        most = max(map(shares, node.paths))
        return [path for path in node.paths if 2 * shares(path) > most]

    def _chunks(self, node: Node) -> Shape:
        """Return the chunks of the array that a node reads, through any maps."""
        while node.is_elementwise and (
            alike := [x for x in node.operands if x.shape == node.shape]
        ):
            node = alike[0]
        return self._layouts[node].chunks if node in self._layouts else ()

    def _fastest(self, node: Contract, candidates: Iterator[tuple[str, Node]]) -> Node:
        made = {x for x in in_order(node.operands) if x.reduces}
        tried: list[tuple[float, str, Node]] = []
        for name, top in candidates:
            if not tried:
                least = least_for_products(top, node.operands, self._layouts)
            fusion = self._weigher.fusion([top], made | needing_stages([top]), True)
            seconds = fusion.seconds(top)
            tried.append((seconds, name, top))
            _log.debug("order %s: %s would take %.3g s", node, name, seconds)
            if is_near(seconds, least * _USUAL_EXCESS, self._weigher.slots, True):
                _log.debug("order %s: no other can gain much on %.3g s", node, least)
                break
        _, name, top = min(tried, key=lambda each: each[0])
        _log.debug("order %s: chose %s, the fastest of %d", node, name, len(tried))
        return top

    def _storage_order(self, node: Node) -> Sequence[int]:
        """Return the axes of an array that is read, from slowest to fastest."""
        if node in self._layouts:
            return self._layouts[node].order
        if node.is_virtual_source and node.operands[0].ndim == node.ndim:
            return self._storage_order(node.operands[0])
        return range(node.ndim)
