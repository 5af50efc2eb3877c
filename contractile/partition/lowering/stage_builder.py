"""From the nodes that a stage makes to its work: one box of labels for them all."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from math import prod
from typing import NamedTuple

from contractile.contraction import Label, Term
from contractile.ir import Combiner, Map, Node, Select, in_order
from contractile.ir.formula import Placed, formula_of, in_place, through_moves
from contractile.ir.labels import UNIT, axis_labels, labels_of
from contractile.kernels.numpy import reducer_states
from contractile.partition.fusion.symmetry import mirrored_axes
from contractile.partition.lowering.op_builder import Ends, Linking, bare
from contractile.partition.lowering.stage_ir import Head, Input, Link, Result, Work
from contractile.partition.request import Layout, Sink
from contractile.recipe import WIDER

# A short sum ends in each slice, so the maps after it find their values in cache.
_SHORT_SUM = 2048
_LARGE_RESULT = 2**18
# A long sum into few values is kept in double precision.
_LONG_SUM = 2**16
_SUM = Combiner("sum")


class Wiring(NamedTuple):
    """The nodes that a work's numbers stand for."""

    inputs: tuple[Node, ...]
    heads: tuple[Node, ...]
    results: tuple[Node, ...]
    after: tuple[tuple[Node, ...], ...]
    """For each result, the inputs of its epilogue that are not heads."""
    outputs: tuple[int | None, ...] = ()
    """For each result, which of the program's it is, if any."""

    @property
    def reads(self) -> list[Node]:
        return [*self.inputs, *(x for each in self.after for x in each)]


def top_reductions(root: Node, ends: Ends) -> list[Placed] | None:
    """The reductions that the root is a map of, if each has just the root's axes."""
    _, leaves = formula_of(in_place(root), lambda x: x not in ends)
    found = [x for x in leaves if x[0] not in ends]
    axes, nodes = sorted(bare(in_place(root)[1])), {node for node, _ in found}
    if len(nodes) < len(found) or any(sorted(bare(x)) != axes for _, x in found):
        return None
    if len(found) > 1 and nodes & set(
        in_order([x for node in nodes for x in node.operands if x not in ends], ends)
    ):
        return None
    return found


def state(
    roots: Sequence[tuple[Node, Sink]],
    ends: Ends,
    layout: Callable[[Node], Layout],
    begun: Container[Node] = (),
) -> tuple[Work, Wiring]:
    """The stage's own loops run over the reductions that end its roots, if they can."""
    tops = [_hoisted(root, ends, begun, len(roots) > 1) for root, _ in roots]
    while True:
        stating = _Stating(roots, tops, ends, layout)
        if (stray := stating.stray) is None:
            return stating.finished()
        tops[stray] = []


def _hoisted(
    root: Node, ends: Ends, begun: Container[Node], shared: bool
) -> list[Placed]:
    if isinstance(root, Select):
        return [(root, ())]
    found = top_reductions(root, ends) or []
    if len(found) == 1 and isinstance(through_moves(*in_place(root))[0], Map):
        node = found[0][0]
        short = (
            prod(labels_of(node).size.values()) <= _SHORT_SUM * node.size
            and node.size >= _LARGE_RESULT
        )
        if short and node not in begun and not shared:
            return []
    return found if len(found) <= 8 else []


class _Stating:
    def __init__(
        self,
        roots: Sequence[tuple[Node, Sink]],
        tops: Sequence[list[Placed]],
        ends: Ends,
        layout: Callable[[Node], Layout],
        first: Sequence[Node] = (),
        output: Term | None = None,
    ) -> None:
        self._roots, self._ends, self._layout = roots, ends, layout
        nodes = [
            node
            for (root, _), found in zip(roots, tops, strict=True)
            for node in ([x for x, _ in found] or [self._beneath(root)])
        ]
        self._linking = Linking(nodes, ends, first)
        self._size: dict[Label, int] = {UNIT: 1}
        self._seen: dict[tuple[int, int], Label] = {}
        self._heads: dict[Node, Head] = {}
        self._finals: dict[Node, Term] = {}
        self._several = len(nodes) > 1
        self._results: list[Result] = []
        self._after: list[tuple[Node, ...]] = []
        self._output = output
        self.stray: int | None = None
        """A root whose reductions turned out to share no loop."""
        for number, (root, sink) in enumerate(roots):
            if not tops[number]:
                self._stored(root, sink)
            elif not self._reduced(root, sink, tops[number]):
                self.stray = number
                return

    def finished(self) -> tuple[Work, Wiring]:
        linking, (root, sink) = self._linking, self._roots[0]
        output = self._results[0].output
        mirror: tuple[tuple[str, str], ...] = ()
        if len(self._roots) == 1 and self._output is None and output:
            pairs = mirrored_axes(root, self._ends)
            sides = (sink.cells, sink.largest)
            if all(x[a] == x[b] for x in sides if x for a, b in pairs):
                mirror = tuple((output[a], output[b]) for a, b in pairs)
        work = Work(
            tuple(Input(x.shape, self._layout(x)) for x in linking.inputs),
            tuple(linking.links),
            tuple(self._heads.values()),
            tuple(self._results),
            tuple(self._size.items()),
            mirror,
        )
        roots = tuple(root for root, _ in self._roots)
        heads = tuple(self._heads)
        return work, Wiring(tuple(linking.inputs), heads, roots, tuple(self._after))

    def _beneath(self, root: Node) -> Node:
        """The node that a root is a transpose of, or else the root."""
        node, places = through_moves(*in_place(root))
        return node if sorted(bare(places)) == list(bare(in_place(root)[1])) else root

    def _link(self, slot: int) -> Link:
        return self._linking.links[slot - len(self._linking.inputs)]

    def _stored(self, root: Node, sink: Sink) -> None:
        """A root of which each slice gives final values."""
        node = self._beneath(root)
        places = (in_place(root) if node is root else through_moves(*in_place(root)))[1]
        if node not in self._heads:
            own = isinstance(node, Map) and node not in self._ends
            slot = self._linking.slots[node] if own else self._linking.copy_of(node)
            output = self._output or ()
            given = {n: output[axis] for n, axis in enumerate(bare(places)) if output}
            labels = self._labels(slot, given)
            self._heads[node] = Head(slot, labels, (), ((root.dtype, ()),))
        self._add_result(root, sink, [(node, places)], [self._heads[node].labels], None)

    def _reduced(self, root: Node, sink: Sink, found: list[Placed]) -> bool:
        """A root that is made from the totals of reductions."""
        along: dict[int, Label] = {}
        terms, loops = [], set()
        for node, places in found:
            slot = self._linking.slots[node]
            link, axes = self._link(slot), bare(places)
            given = {n: along[axis] for n, axis in enumerate(axes) if axis in along}
            if node not in self._heads:
                labels = self._labels(slot, given)
                self._heads[node] = self._head(slot, labels)
                self._finals[node] = labels[: link.rank]
            terms.append(self._finals[node])
            if any(terms[-1][n] != label for n, label in given.items()):
                return False
            along |= dict(zip(axes, terms[-1], strict=True))
            loops.add(frozenset(self._heads[node].reduced))
        if len(loops) > 1:
            return False
        top = through_moves(*in_place(root))[0]
        self._add_result(
            root, sink, found, terms, root if isinstance(top, Map) else None
        )
        return True

    def _head(self, slot: int, labels: Term) -> Head:
        link = self._link(slot)
        extra = link.whole if link.combiner is not None else ()
        kept = tuple(x for n, x in enumerate(labels[: link.rank]) if n not in extra)
        parts: tuple = ((link.dtype, ()),)
        if link.kind == "select":
            parts = ()
        elif link.combiner is not None and link.formula is not None:
            parts = reducer_states.parts(link.combiner, link.formula.dtype, link.dtype)
        results, terms = prod(link.sizes[: link.rank]), prod(link.sizes[link.rank :])
        if (link.combiner or _SUM) == _SUM and parts and results <= _LONG_SUM <= terms:
            parts = ((WIDER.get(parts[0][0], parts[0][0]), ()),)
        return Head(slot, kept, labels[link.rank :], parts, link.combiner)

    def _add_result(
        self,
        root: Node,
        sink: Sink,
        found: Sequence[Placed],
        terms: Sequence[Term],
        mapped: Node | None,
    ) -> None:
        along = dict(zip(bare(found[0][1]), terms[0], strict=True))
        output = tuple(along.get(axis, UNIT) for axis in range(root.ndim))
        heads = [node for node, _ in found]
        epilogue = None
        after: tuple[Node, ...] = ()
        if mapped is not None:
            epilogue, after = self._epilogue(mapped, heads, terms, output)
        numbers = tuple(map(list(self._heads).index, heads))
        output = () if isinstance(root, Select) else output
        self._results.append(
            Result(output, root.dtype, sink, numbers, tuple(terms), epilogue)
        )
        self._after.append(after)

    def _epilogue(
        self, root: Node, heads: list[Node], terms: Sequence[Term], output: Term
    ) -> tuple[Work, tuple[Node, ...]]:
        def layout(node: Node) -> Layout:
            if node not in heads:
                return self._layout(node)
            labels = iter(terms[heads.index(node)])
            place = [output.index(next(labels)) if n > 1 else -1 for n in node.shape]
            order = tuple(sorted(range(node.ndim), key=place.__getitem__))
            return Layout("memory", node.dtype, order)

        ends = Ends(lambda x: x in heads or x in self._ends)
        stating = _Stating([(root, Sink("memory"))], [[]], ends, layout, heads, output)
        work, wiring = stating.finished()
        return work, wiring.inputs[len(heads) :]

    def _labels(self, slot: int, given: dict[int, Label]) -> Term:
        """A label that reaches an array where an earlier one did is that one, so that
        the heads share their passes over the array."""
        link, labels = self._link(slot), dict(given)
        for axis, length in enumerate(link.sizes):
            if axis not in labels:
                met = map(self._seen.get, self._reach(slot, axis) if self._seen else ())
                free = (x for x in met if x and x not in labels.values())
                labels[axis] = next(free, None) or self._fresh(link.labels[axis])
            self._size[labels[axis]] = length
        for axis, label in labels.items() if self._several else ():
            for place in self._reach(slot, axis):
                self._seen.setdefault(place, label)
        return tuple(labels[axis] for axis in range(len(labels)))

    def _fresh(self, wish: Label) -> Label:
        choices = (
            wish,
            *axis_labels(10),
            *(f"{wish}{n}" for n in range(len(self._size))),
        )
        return next(x for x in choices if x not in self._size)

    def _reach(self, slot: int, axis: int) -> Iterator[tuple[int, int]]:
        """The axes of the slots beneath a link that lie along one of its labels."""
        waiting = [(slot, axis)]
        done: set[tuple[int, int]] = set()
        while waiting:
            yield (place := waiting.pop())
            if place[0] >= len(self._linking.inputs):
                link = self._link(place[0])
                found = {
                    (operand, n)
                    for operand, term in zip(link.slots, link.terms, strict=True)
                    for n, x in enumerate(term)
                    if x == place[1]
                }
                waiting += sorted(found - done)
                done |= found
