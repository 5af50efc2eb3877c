"""Builds the IR of a stage, with one iteration space for all of its results."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from contractile.contraction import Label, Term
from contractile.ir import Node, View, in_order
from contractile.ir.formula import Placed, formula_of, in_place, through_moves
from contractile.ir.labels import UNIT, axis_labels
from contractile.partition.fusion.symmetry import mirrored_axes
from contractile.partition.lowering.op_builder import Ends, OpBuilder, bare
from contractile.partition.lowering.stage_ir import (
    Accumulator,
    Input,
    Op,
    Result,
    StageIR,
)
from contractile.partition.options import current_options
from contractile.partition.request import Layout, Sink
from contractile.recipe import WIDER

# A sum of so few terms is finished within each slice, so that the maps after it find
# its values in cache.
_SHORT_SUM = 2048
_MOST_ACCUMULATORS = 8
"""The most accumulators for one result."""


class Bindings(NamedTuple):
    """The nodes that the inputs, accumulators and results of a stage IR stand for."""

    inputs: tuple[Node, ...]
    accumulators: tuple[Node, ...]
    results: tuple[Node, ...]
    after: tuple[tuple[Node, ...], ...]
    """For each result, the inputs of its epilogue that are not accumulators."""
    outputs: tuple[int | None, ...] = ()
    """For each result, its number among the program's results, if it is one."""

    @property
    def reads(self) -> list[Node]:
        return [*self.inputs, *(x for each in self.after for x in each)]


def top_reductions(root: Node, ends: Ends) -> list[Placed] | None:
    """Return the reductions of which the root is an elementwise function.

    Return None if one of them has other axes than the root, or reads another.
    """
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
) -> tuple[StageIR, Bindings]:
    """Lower a stage. Where they can, its roots' last reductions become accumulators.

    The stage's own loops then run over their reduced labels, so that tasks can share
    a reduction and save it. ``begun`` are the reductions that have saved states.
    """
    tops = [_hoisted(root, ends, begun, len(roots) > 1) for root, _ in roots]
    while True:
        builder = _StageBuilder(roots, tops, ends, layout)
        if (stray := builder.stray) is None:
            return builder.finished()
        tops[stray] = []


def _hoisted(
    root: Node, ends: Ends, begun: Container[Node], shared: bool
) -> list[Placed]:
    """Return the reductions beneath a root that should become accumulators."""
    if not root.has_known_shape:
        return [(root, ())]
    found = top_reductions(root, ends) or []
    if len(found) == 1 and through_moves(*in_place(root))[0].is_elementwise:
        node = found[0][0]
        short = (
            node.points <= _SHORT_SUM * node.size
            and node.size >= current_options().large_result
        )
        if short and node not in begun and not shared:
            return []
    return found if len(found) <= _MOST_ACCUMULATORS else []


class _StageBuilder:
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
        self._op_builder = OpBuilder(nodes, ends, first)
        self._size: dict[Label, int] = {UNIT: 1}
        self._seen: dict[Hashable, Label] = {}
        self._accumulators: dict[Node, Accumulator] = {}
        self._finals: dict[Node, Term] = {}
        self._several = len(nodes) > 1
        self._results: list[Result] = []
        self._after: list[tuple[Node, ...]] = []
        self._output = output
        self.stray: int | None = None
        """The number of a root whose reductions cannot share their loops, if any."""
        for number, (root, sink) in enumerate(roots):
            if not tops[number]:
                self._stored(root, sink)
            elif not self._reduced(root, sink, tops[number]):
                self.stray = number
                return

    def finished(self) -> tuple[StageIR, Bindings]:
        op_builder, (root, sink) = self._op_builder, self._roots[0]
        output = self._results[0].output
        mirror: tuple[tuple[str, str], ...] = ()
        if len(self._roots) == 1 and self._output is None and output:
            pairs = mirrored_axes(root, self._ends)
            sides = (sink.cells, sink.largest)
            if all(x[a] == x[b] for x in sides if x for a, b in pairs):
                mirror = tuple((output[a], output[b]) for a, b in pairs)
        stage_ir = StageIR(
            tuple(Input(x.shape, self._layout(x)) for x in op_builder.inputs),
            tuple(op_builder.ops),
            tuple(self._accumulators.values()),
            tuple(self._results),
            tuple(self._size.items()),
            mirror,
        )
        roots = tuple(root for root, _ in self._roots)
        accumulators = tuple(self._accumulators)
        return stage_ir, Bindings(
            tuple(op_builder.inputs), accumulators, roots, tuple(self._after)
        )

    def _beneath(self, root: Node) -> Node:
        """Return the node that a root is a transpose of, or else the root."""
        node, places = through_moves(*in_place(root))
        return node if sorted(bare(places)) == list(bare(in_place(root)[1])) else root

    def _op(self, slot: int) -> Op:
        return self._op_builder.ops[slot - len(self._op_builder.inputs)]

    def _stored(self, root: Node, sink: Sink) -> None:
        """Add a root for which each slice gives final values."""
        node = self._beneath(root)
        places = (in_place(root) if node is root else through_moves(*in_place(root)))[1]
        if node not in self._accumulators:
            own = node.is_elementwise and node not in self._ends
            slot = (
                self._op_builder.slots[node] if own else self._op_builder.copy_of(node)
            )
            output = self._output or ()
            given = {n: output[axis] for n, axis in enumerate(bare(places)) if output}
            labels = self._labels(slot, given)
            self._accumulators[node] = Accumulator(
                slot, labels, (), ((root.dtype, ()),)
            )
        self._add_result(
            root, sink, [(node, places)], [self._accumulators[node].labels], None
        )

    def _reduced(self, root: Node, sink: Sink, found: list[Placed]) -> bool:
        """Add a root that is made from reductions, or return False if it cannot be."""
        along: dict[int, Label] = {}
        terms, loops = [], set()
        for node, places in found:
            slot = self._op_builder.slots[node]
            op, axes = self._op(slot), bare(places)
            given = {n: along[axis] for n, axis in enumerate(axes) if axis in along}
            if node not in self._accumulators:
                labels = self._labels(slot, given)
                self._accumulators[node] = self._accumulator(slot, labels)
                self._finals[node] = labels[: op.rank]
            terms.append(self._finals[node])
            if any(terms[-1][n] != label for n, label in given.items()):
                return False
            along |= dict(zip(axes, terms[-1], strict=True))
            loops.add(frozenset(self._accumulators[node].reduced))
        if len(loops) > 1:
            return False
        top = through_moves(*in_place(root))[0]
        self._add_result(root, sink, found, terms, root if top.is_elementwise else None)
        return True

    def _accumulator(self, slot: int, labels: Term) -> Accumulator:
        op = self._op(slot)
        kept = tuple(x for n, x in enumerate(labels[: op.rank]) if n not in op.extra)
        parts = () if op.kind == "select" else op.parts
        results, terms = prod(op.sizes[: op.rank]), prod(op.sizes[op.rank :])
        # A long sum into few values is kept in double precision.
        if op.sums and parts and results <= current_options().long_sum <= terms:
            parts = ((WIDER.get(parts[0][0], parts[0][0]), ()),)
        return Accumulator(slot, kept, labels[op.rank :], parts, op.reducer)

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
        accumulators = [node for node, _ in found]
        epilogue = None
        after: tuple[Node, ...] = ()
        if mapped is not None:
            epilogue, after = self._epilogue(mapped, accumulators, terms, output)
        numbers = tuple(map(list(self._accumulators).index, accumulators))
        output = output if root.has_known_shape else ()
        self._results.append(
            Result(output, root.dtype, sink, numbers, tuple(terms), epilogue)
        )
        self._after.append(after)

    def _epilogue(
        self, root: Node, accumulators: list[Node], terms: Sequence[Term], output: Term
    ) -> tuple[StageIR, tuple[Node, ...]]:
        def layout(node: Node) -> Layout:
            if node not in accumulators:
                return self._layout(node)
            labels = iter(terms[accumulators.index(node)])
            place = [output.index(next(labels)) if n > 1 else -1 for n in node.shape]
            order = tuple(sorted(range(node.ndim), key=place.__getitem__))
            return Layout("memory", node.dtype, order)

        ends = Ends(lambda x: x in accumulators or x in self._ends)
        builder = _StageBuilder(
            [(root, Sink("memory"))], [[]], ends, layout, accumulators, output
        )
        stage_ir, bindings = builder.finished()
        return stage_ir, bindings.inputs[len(accumulators) :]

    def _labels(self, slot: int, given: dict[int, Label]) -> Term:
        """Give a stage label to each label of an op, beyond those ``given``.

        A label that runs along the same axis of an array as an earlier label gets that
        name, so that the accumulators share one pass over the array.
        """
        op, labels = self._op(slot), dict(given)
        for axis, length in enumerate(op.sizes):
            if axis not in labels:
                met = map(self._seen.get, self._reach(slot, axis) if self._seen else ())
                free = (x for x in met if x and x not in labels.values())
                labels[axis] = next(free, None) or self._fresh(op.labels[axis])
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

    def _reach(self, slot: int, axis: int) -> Iterator[Hashable]:
        """Yield the axes of the arrays beneath an op that run along a label of it."""
        waiting = [(slot, axis)]
        done: set[tuple[int, int]] = set()
        while waiting:
            yield (place := waiting.pop())
            if place[0] < len(self._op_builder.inputs):
                yield _origin(self._op_builder.inputs[place[0]], place[1])
            else:
                op = self._op(place[0])
                found = {
                    (operand, n)
                    for operand, term in zip(op.slots, op.terms, strict=True)
                    for n, x in enumerate(term)
                    if x == place[1]
                }
                waiting += sorted(found - done)
                done |= found


def _origin(node: Node, number: int) -> Hashable:
    """Name one of an input's long axes alike in all slices that take the same of it."""
    axis = bare(in_place(node)[1])[number]
    if isinstance(node, View):
        return node.operands[0], axis, node.picks[axis].index
    return node, axis, node.whole_part[axis]
