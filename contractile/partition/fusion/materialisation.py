"""Chooses the intermediates that are materialised by a stage of their own.

Every other node is fused into each stage that reads it. The nodes at which a stage
ends, and which it reads from earlier stages, are called its *cuts*.
"""

from __future__ import annotations

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from math import inf
from typing import NamedTuple

from contractile.ir import (
    Node,
    Recursion,
    in_order,
    unwind,
)
from contractile.ir.formula import formula_of, in_place
from contractile.partition.lowering.op_builder import Ends

_log = logging.getLogger(__name__)
# Materialising an array of fewer bytes costs less than weighing the choice, as long as
# all such arrays of a stage have few bytes together.
_WORTH_FUSING, _FEW_BYTES = 2**20, 2**23
# An array is small beside one that is so many times larger.
_ASIDE = 8
# Less work than this is fused whole, since planning a stage would take longer.
_SMALL_POINTS = 10**6
# The candidates fuse so many levels of reductions.
_DEPTHS = (5, 2, 1, 0)
# In a long chain fewer choices are weighed.
_LONG_CHAIN = 12
_DEPTHS_IN_A_LONG_CHAIN = (1, 0)
_NOTABLY_LESS = 0.95

Cuts = frozenset[Node]


class Weights(NamedTuple):
    """The estimates by which cuts are compared."""

    stage: Callable[[Node, Cuts], float]
    """The seconds of the stage that makes a node from those cuts."""
    storing: Callable[[Node], float]
    """The seconds that it costs to materialise a node."""
    penalty: Callable[[Node], float]
    """The factor by which materialising a node must beat the other choices."""
    least: Callable[[Node, Cuts], float]
    """A lower bound on the seconds that it takes to make a node from those cuts."""
    suffice: Callable[[Node, float], bool]
    """The stopping rule: whether no other choice could gain on so many seconds for a
    node as much as it would cost to weigh."""


class Fusion:
    """Finds the cheapest cuts for each node, by dynamic programming from the roots.

    The ``required`` nodes are materialised in any case. If ``forced`` is given, it says
    which others are, in place of the estimates.
    """

    def __init__(
        self,
        roots: Sequence[Node],
        required: Collection[Node],
        weights: Weights,
        forced: Callable[[Node], bool] | None = None,
    ) -> None:
        self._roots, self._required, self._weights = roots, required, weights
        self._forced = forced
        self._ends = Ends(required.__contains__)
        self._best: dict[Node, tuple[float, Cuts]] = {}
        self._nodes = in_order(roots)
        self.points: dict[Node, float] = {}
        """The work beneath each node, with what is used twice counted twice."""
        self._peak: dict[Node, int] = {}
        """The bytes of the largest array at or beneath each node."""
        self._height: dict[Node, int] = {}
        """The most reductions on a path from each node to what its stage must read."""
        self._users: dict[Node, list[Node]] = defaultdict(list)
        self._turned: set[Node] = set()
        """The nodes that are read through a transpose."""
        for node in self._nodes:
            self._survey(node)
        self.cuttable = {x for x in self._nodes if self._is_cuttable(x)}

    def _survey(self, node: Node) -> None:
        below = [x for x in node.operands if x not in self._ends]
        own = 0 if node.is_view else min(node.points, 1e30)
        self.points[node] = min(own + sum(self.points[x] for x in below), 1e30)
        sizes = (self._peak[x] if x in below else x.nbytes for x in node.operands)
        self._peak[node] = max([node.nbytes, *sizes])
        height = max((self._height[x] for x in below), default=0)
        self._height[node] = height + node.reduces
        for operand in node.operands if not node.is_view else ():
            moved = operand.only_moves_axes
            self._users[operand.operands[0] if moved else operand].append(node)
            if moved and operand.shape == operand.operands[0].shape:
                self._turned.add(operand.operands[0])

    def _is_cuttable(self, node: Node) -> bool:
        """Tell whether it is a reduction, or the last map of one's epilogue."""
        if node in self._ends or not self._height[node]:
            return False
        if not node.is_elementwise:
            return node.reduces and node.has_known_shape
        if node in self._turned and len(self._users[node]) > 1:
            return True  # Fused, it would be computed for each order of its axes.
        return any(x.reduces or x.size > node.size for x in self._users[node])

    def cuts(self) -> set[Node]:
        """Return all the nodes that are materialised."""
        found = set(self._required)
        waiting = [*self._roots, *self._required]
        while waiting:
            new = self.chosen(waiting.pop()) - found
            found |= new
            waiting += new
        return found

    def misjudges(self, cuts: Collection[Node]) -> bool:
        """Whether reductions that stay fused were weighed as if each had to compute one
        of these cuts for itself. With the cut in place, they may repay stages."""
        new = self.cuttable.intersection(cuts)
        fused = [x for x in self.cuttable - new if x.reduces]
        reads = Counter(y for x in fused for y in new.intersection(in_order([x], cuts)))
        return any(count > 1 for count in reads.values())

    def chosen(self, node: Node) -> Cuts:
        choices = self.choices(node)
        cuts = choices[0] if len(choices) == 1 else unwind(self._cheapest(node))[1]
        why = "the only candidate" if len(choices) == 1 else "the cheapest candidate"
        _log.debug("fuse into %s all but %s: %s", node, list(cuts), why)
        return cuts

    def seconds(self, node: Node) -> float:
        """Estimate the cheapest stages that make a node from the required ones."""
        return unwind(self._cheapest(node))[0]

    @property
    def has_weighed(self) -> bool:
        return bool(self._best)

    def _cheapest(self, node: Node) -> Recursion[tuple[float, Cuts]]:
        if node not in self._best:
            choices = self.choices(node)
            best = inf, choices[-1]
            for cuts in choices:
                seconds = sum(map(self._weights.storing, cuts))
                if best[0] < inf and self._is_beaten(node, cuts, best[0] - seconds):
                    _note(node, cuts, "refused, as its lower bound is near", best[0])
                    continue
                if seconds < best[0]:
                    seconds += self._weights.stage(node, cuts)
                for cut in sorted(cuts, key=self.points.__getitem__):
                    if seconds < best[0]:
                        made = yield self._cheapest(cut)
                        seconds += made[0] * self._weights.penalty(cut)
                if seconds >= best[0]:
                    _note(node, cuts, "refused, as it takes at least", seconds)
                    continue
                best = seconds, cuts
                _note(node, cuts, "the best so far, at", seconds)
                if cuts is not choices[-1] and self._weights.suffice(node, seconds):
                    _note(node, cuts, "accepted, as no other can gain much on", seconds)
                    break
            self._best[node] = best
        return self._best[node]

    def _is_beaten(self, node: Node, cuts: Cuts, seconds: float) -> bool:
        """Tell whether stages with these cuts cannot take notably less than so long."""
        least = self._weights.least(node, cuts)
        for cut in cuts:
            known = self._best.get(cut)
            least += known[0] if known else self._weights.least(cut, frozenset())
        return least > _NOTABLY_LESS * seconds

    def choices(self, root: Node) -> list[Cuts]:
        """List the candidate cuts for a node's stage, the most fused first."""
        if self._forced is not None:
            forced = self._cone(root, None, 2, self._forced)
            return [frozenset(node for node, cut in forced if cut)]
        if self._height[root] <= root.reduces or self._is_small(root):
            return [frozenset()]
        depths = (
            _DEPTHS if self._height[root] <= _LONG_CHAIN else _DEPTHS_IN_A_LONG_CHAIN
        )
        own = self._own_reduction(root)
        if own is not None and own is not root and self._is_reduced_again(own):
            return [frozenset([own])]
        met = [x for x, _ in self._cone(root, own, depths[0], lambda _: False)]
        light = {x for x in met if self._is_light(x, root)}
        light = light if sum(x.nbytes for x in light) < _FEW_BYTES else set()
        sizes = sorted({x.nbytes for x in met if x not in light})[:-1]
        found = [(depth, 0) for depth in depths]
        found[1:1] = [(depths[0], size) for size in (*sizes[:-1][:2], *sizes[-1:])]

        def cuts(depth: int, size: int) -> Cuts:
            cone = self._cone(
                root, own, depth, lambda x: x in light or x.nbytes <= size
            )
            return frozenset(node for node, cut in cone if cut)

        return list(dict.fromkeys(cuts(*each) for each in found))

    def _is_light(self, node: Node, root: Node) -> bool:
        """Tell whether a node is made from small arrays, or is a total of arrays that
        are small beside the root's, as the sum of a mean's weights is."""
        is_aside = node.size == 1 and self._peak[node] * _ASIDE <= self._peak[root]
        return is_aside or self._peak[node] < _WORTH_FUSING

    def _is_small(self, node: Node) -> bool:
        return self.points[node] < _SMALL_POINTS and self._peak[node] < _WORTH_FUSING

    def _is_reduced_again(self, node: Node) -> bool:
        """Tell whether another reduction reads a small one, as in ``h / h.sum()``.

        It can then be no accumulator, so only a stage of its own lets tasks share it.
        """
        return node.nbytes < _WORTH_FUSING and any(x.reduces for x in self._users[node])

    def _own_reduction(self, root: Node) -> Node | None:
        """Find the one reduction of which a root is the epilogue, if there is one."""

        def inlined(node: Node) -> bool:
            return node is root or not (node in self._ends or node in self.cuttable)

        leaves = formula_of(in_place(root), inlined)[1]
        found = [x for x, _ in leaves if x in self.cuttable and x.size == root.size]
        return found[0] if len(found) == 1 and found[0].reduces else None

    def _cone(
        self, root: Node, own: Node | None, deepest: int, cut: Callable[[Node], bool]
    ) -> Iterator[tuple[Node, bool]]:
        """Yield the cuttable nodes that a stage reaches, and whether it ends at each.

        It ends beneath ``deepest`` levels and where ``cut`` says, but not at ``own``.
        """
        waiting, seen = deque([(root, 0)]), {root}
        while waiting:
            node, depth = waiting.popleft()
            for operand in node.operands:
                if (
                    operand in seen
                    or operand in self._ends
                    or not self._height[operand]
                ):
                    continue
                seen.add(operand)
                if operand is own or operand not in self.cuttable:
                    waiting.appendleft((operand, depth))
                    continue
                ends = depth >= deepest or cut(operand)
                yield operand, ends
                if not ends:
                    deeper = operand.reduces or len(self._users[operand]) > 1
                    waiting.append((operand, depth + deeper))


def _note(node: Node, cuts: Cuts, verdict: str, seconds: float) -> None:
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("weigh %s cut at %s: %s %.3g s", node, list(cuts), verdict, seconds)
