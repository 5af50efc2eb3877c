"""Which intermediates get a stage of their own. All others are fused into readers."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from math import inf, prod
from typing import NamedTuple

from contractile.ir import (
    Contract,
    Map,
    Node,
    Recursion,
    Reduce,
    View,
    in_order,
    unwind,
)
from contractile.ir.formula import formula_of, in_place
from contractile.ir.labels import labels_of, reduces
from contractile.partition.lowering.op_builder import Ends

_WORTH_FUSING = 2**20
_SMALL_POINTS = 10**6
_FEW_BYTES = 2**23
_DEPTHS = (5, 2, 1, 0)
# In a long chain fewer choices are weighed.
_LONG_CHAIN = 12
_DEPTHS_IN_A_LONG_CHAIN = (1, 0)
# A short stage is not weighed against cuts whose arrays alone cost so much of it.
_SHORT_SECONDS, _HOPELESS_SHARE = 0.5, 0.2
_NOTABLY_LESS = 0.95

Cuts = frozenset[Node]


class Weights(NamedTuple):
    stage: Callable[[Node, Cuts], float]
    """The seconds of the stage that makes a node, and reads those others."""
    keeping: Callable[[Node], float]
    """The seconds that it costs to keep a node."""
    reluctance: Callable[[Node], float]
    """The factor by which keeping it must be faster than the other choices."""
    least: Callable[[Node, Cuts], float]
    """About the least that it can take to make a node from those others."""
    suffice: Callable[[Node, float], bool]
    """Whether no other choice could gain much on so many seconds for a node."""


class Fusion:
    """``kept`` are nodes that have a stage in any case."""

    def __init__(
        self, roots: Sequence[Node], kept: Collection[Node], weights: Weights
    ) -> None:
        self._roots, self._kept, self._weights = roots, kept, weights
        self._ends = Ends(kept.__contains__)
        self._best: dict[Node, tuple[float, Cuts]] = {}
        self._nodes = in_order(roots)
        self.points: dict[Node, float] = {}
        """The work beneath each node, with what is used twice counted twice."""
        self._peak: dict[Node, int] = {}
        self._height: dict[Node, int] = {}
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self._nodes:
            self._survey(node)
        self.cuttable = {x for x in self._nodes if self._is_cuttable(x)}

    def _survey(self, node: Node) -> None:
        below = [x for x in node.operands if x not in self._ends]
        points = prod(labels_of(node).size.values()) if reduces(node) else node.size
        own = 0 if isinstance(node, View) else min(points, 1e30)
        self.points[node] = min(own + sum(self.points[x] for x in below), 1e30)
        sizes = (self._peak[x] if x in below else x.nbytes for x in node.operands)
        self._peak[node] = max([node.nbytes, *sizes])
        height = max((self._height[x] for x in below), default=0)
        self._height[node] = height + reduces(node)
        for operand in node.operands if not isinstance(node, View) else ():
            moved = isinstance(operand, View) and not operand.selects
            self._readers[operand.operands[0] if moved else operand].append(node)

    def _is_cuttable(self, node: Node) -> bool:
        """A reduction, or the last of the maps that follow one at its own size."""
        if node in self._ends or not self._height[node]:
            return False
        if not isinstance(node, Map):
            return node.reduces and node.has_known_shape
        return any(reduces(x) or x.size > node.size for x in self._readers[node])

    def cuts(self) -> set[Node]:
        """All nodes that have a stage, other than the roots."""
        found = set(self._kept)
        waiting = [*self._roots, *self._kept]
        while waiting:
            new = self.chosen(waiting.pop()) - found
            found |= new
            waiting += new
        return found

    def chosen(self, node: Node) -> Cuts:
        choices = self.choices(node)
        return choices[0] if len(choices) == 1 else unwind(self._cheapest(node))[1]

    def seconds(self, node: Node) -> float:
        """Of the best stages for a node, from those that are kept in any case."""
        return unwind(self._cheapest(node))[0]

    @property
    def has_weighed(self) -> bool:
        return bool(self._best)

    def _cheapest(self, node: Node) -> Recursion[tuple[float, Cuts]]:
        if node not in self._best:
            choices = self.choices(node)
            best = inf, choices[-1]
            for cuts in choices:
                seconds = sum(map(self._weights.keeping, cuts))
                if best[0] < _SHORT_SECONDS and seconds > _HOPELESS_SHARE * best[0]:
                    continue
                if best[0] < inf and self._is_beaten(node, cuts, best[0] - seconds):
                    continue
                if seconds < best[0]:
                    seconds += self._weights.stage(node, cuts)
                for cut in sorted(cuts, key=self.points.__getitem__):
                    if seconds < best[0]:
                        made = yield self._cheapest(cut)
                        seconds += made[0] * self._weights.reluctance(cut)
                if seconds < best[0]:
                    best = seconds, cuts
                    if cuts is not choices[-1] and self._weights.suffice(node, seconds):
                        break
            self._best[node] = best
        return self._best[node]

    def _is_beaten(self, node: Node, cuts: Cuts, seconds: float) -> bool:
        """Whether stages with these cuts cannot take notably less than so long."""
        least = self._weights.least(node, cuts)
        for cut in cuts:
            known = self._best.get(cut)
            least += known[0] if known else self._weights.least(cut, frozenset())
        return least > _NOTABLY_LESS * seconds

    def choices(self, root: Node) -> list[Cuts]:
        """From the most fused to the least."""
        if self._height[root] <= reduces(root) or self._is_small(root):
            return [frozenset()]
        depths = (
            _DEPTHS if self._height[root] <= _LONG_CHAIN else _DEPTHS_IN_A_LONG_CHAIN
        )
        own = self._own_reduction(root)
        met = [x for x, _ in self._cone(root, own, depths[0], lambda _: False)]
        # Keeping arrays this small costs less than weighing the choice.
        light = {x for x in met if self._peak[x] < _WORTH_FUSING}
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

    def _is_small(self, node: Node) -> bool:
        return self.points[node] < _SMALL_POINTS and self._peak[node] < _WORTH_FUSING

    def _own_reduction(self, root: Node) -> Node | None:
        """The one reduction that a root is a map of, at its own size."""

        def inlined(node: Node) -> bool:
            return node is root or not (node in self._ends or node in self.cuttable)

        leaves = formula_of(in_place(root), inlined)[1]
        found = [x for x, _ in leaves if x in self.cuttable and x.size == root.size]
        return found[0] if len(found) == 1 and reduces(found[0]) else None

    def _cone(
        self, root: Node, own: Node | None, deepest: int, cut: Callable[[Node], bool]
    ) -> Iterator[tuple[Node, bool]]:
        """The cuttable nodes that a stage reaches, and whether it ends at each."""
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
                    deeper = reduces(operand) or len(self._readers[operand]) > 1
                    waiting.append((operand, depth + deeper))
