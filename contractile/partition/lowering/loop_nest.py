"""Builds the loop nest that a stage runs, once it is known which labels are cut.

An op becomes one step for each set of labels under which it is used: ``y + y.T`` needs
two slices of ``y``. Where its axes are not cut, those steps coincide, and the uses
share one value.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from math import inf, prod

from contractile.contraction import Label, Term
from contractile.ir import Recursion, unwind
from contractile.ir.formula import Places
from contractile.partition.lowering.stage_ir import Op, StageIR
from contractile.recipe import Axes

_INNER = "\0"
"""The prefix of a knob that is not a label of the stage's iteration space."""
_MOST_LASTING = 24
"""In a stage of more ops, cheap values are recomputed instead of being held."""


class TangledError(Exception):
    """Raised if some ops cannot share a stage, or would become far too many steps."""


@dataclass(slots=True)
class LoopOp:
    """A step of a loop nest, before the lengths of slices are known.

    Its first ``rank`` labels are those of its value, and it reduces the others.
    """

    slot: int
    labels: Term
    rank: int
    places: Axes
    """Where each label of its op, or each long axis of its input, is among those."""
    operands: tuple[int, ...] = ()
    terms: tuple[Axes, ...] = ()
    depends: frozenset[Label] = frozenset()
    """The labels whose next slice changes its value."""
    loops: Term = ()
    """The reduced labels that this step loops over by itself."""
    owner: int | None = None
    """The step in whose loop it runs, if any."""
    order: Axes = ()
    """The axes of its value in memory, from slowest to fastest."""
    accumulator: int | None = None
    twin: int | None = None
    """In a symmetric stage, an earlier step that has its value on the diagonal."""
    body: list[int] = field(default_factory=list)

    def node_axes(self, op: Op) -> tuple[Places, ...]:
        """Return the op's ``node_axes`` as positions among this step's labels."""
        return tuple(
            tuple(None if x is None else self.places[x] for x in axes)
            for axes in op.node_axes
        )


@dataclass
class LoopNest:
    items: list[LoopOp]
    body: list[int]
    """The steps that lie in no other step's loop."""
    knob: dict[Label, Label]
    """For each label, the knob that sets the length of its slices."""


class LoopNestBuilder:
    """Builds and caches a stage's loop nest for each set of labels that are cut.

    A *knob* is a length that the tiling search chooses. Each label of the stage's
    iteration space, ``box``, is one. The labels that steps reduce by themselves share
    one knob for each size.
    """

    def __init__(self, stage_ir: StageIR) -> None:
        self.stage_ir = stage_ir
        self._made: dict[frozenset[Label], LoopNest] = {}
        self.box = frozenset(stage_ir.parallel + stage_ir.summed)
        self.heights = [0] * len(stage_ir.inputs)
        for op in stage_ir.ops:
            self.heights.append(1 + max(self.heights[x] for x in op.slots))
        self.size = dict(stage_ir.size)
        self.reference = self.of(self.box)
        """The nest in which just the labels of the iteration space are cut."""

    def of(self, cut: frozenset[Label]) -> LoopNest:
        cut = cut | self.box if self.stage_ir.ragged else cut
        if cut not in self._made:
            self._made[cut] = _Nesting(self, cut).nest()
        return self._made[cut]

    def knobs_of(self, item: LoopOp, axes: Axes) -> list[Label]:
        """Return the knobs of some labels of an op, given its step in ``reference``."""
        return [self.reference.knob[item.labels[item.places[x]]] for x in axes]

    @cached_property
    def computed(self) -> list[tuple[LoopOp, Op]]:
        items, stage_ir = self.reference.items, self.stage_ir
        return [
            (x, stage_ir.op(x.slot)) for x in items if x.slot >= len(stage_ir.inputs)
        ]

    @cached_property
    def reads(self) -> list[LoopOp]:
        return [x for x in self.reference.items if x.slot < len(self.stage_ir.inputs)]

    @cached_property
    def halved(self) -> set[Label]:
        return {x for item, op in self.computed for x in self.knobs_of(item, op.halved)}

    @cached_property
    def whole(self) -> set[Label]:
        return {x for item, op in self.computed for x in self.knobs_of(item, op.whole)}

    @cached_property
    def outer(self) -> Term:
        """The stage's loops, outermost first, ordered to read large inputs once."""

        def weight(item: LoopOp) -> float:
            each = self.stage_ir.inputs[item.slot]
            return float("inf") if each.layout.home == "sparse" else prod(each.shape)

        items = sorted(self.reads, key=lambda x: (-weight(x), x.slot))
        met = [item.labels[n] for item in items for n in item.order]
        labels = dict.fromkeys((*met, *self.stage_ir.parallel, *self.stage_ir.summed))
        inside = (label for label in labels if label in self.box)
        return tuple(sorted(inside, key=lambda label: label not in self.halved))

    @cached_property
    def knobs(self) -> Term:
        inner = (x for x in self.reference.knob.values() if x.startswith(_INNER))
        return (*self.outer, *dict.fromkeys(inner))


class _Nesting:
    """Builds the loop nest for one set of labels that are cut."""

    def __init__(self, builder: LoopNestBuilder, cut: frozenset[Label]) -> None:
        self._stage_ir, self._cut = builder.stage_ir, cut
        self._size, self._heights = builder.size, builder.heights
        self._box = builder.box
        self._items: list[LoopOp] = []
        self._known: dict[tuple[int, tuple[Label | int, ...]], int] = {}
        self._first: dict[tuple[int, Axes], int] = {}
        self._knob = {label: label for label in self._stage_ir.size}
        self._owners: dict[Label, int] = {}
        # Other cuts add one loop at most to what the reference has.
        self._most = 12 * len(self._heights) + 64 if cut == self._box else inf

    def nest(self) -> LoopNest:
        stage_ir, items = self._stage_ir, self._items
        for number, accumulator in enumerate(stage_ir.accumulators):
            op, output = stage_ir.op(accumulator.slot), self._output(number)
            given = output[0] if op.rank else ()
            stored = op.formula is not None and op.reducer is None
            if stored and set(given) == self._box:
                index = unwind(self._visit(accumulator.slot, given))
            else:
                index = unwind(
                    self._computed(accumulator.slot, given, accumulator.reduced)
                )
            item = items[index]
            item.accumulator, item.twin = number, None
            item.order = tuple(
                sorted(range(item.rank), key=lambda n: output[1].index(given[n]))
            )
        top: list[int] = []
        for index, item in enumerate(items):
            owners = [self._owners[x] for x in item.depends if x in self._owners]
            item.owner = min(owners, default=None)
            (top if item.owner is None else items[item.owner].body).append(index)
            if item.twin is not None and (
                owners or items[item.twin].accumulator is not None
            ):
                item.twin = None
        if len(stage_ir.ops) > _MOST_LASTING:
            self._repeat_cheap_steps()
        return LoopNest(items, top, self._knob)

    def _repeat_cheap_steps(self) -> None:
        """Have reads and maps made again whenever a step that uses them runs.

        If they lasted from slice to slice, each term of a long sum would need a buffer.
        """
        items, stage_ir = self._items, self._stage_ir
        for index in reversed(range(len(items))):
            consumer = items[index]
            for item in map(items.__getitem__, consumer.operands):
                op = (
                    None if item.slot < len(stage_ir.inputs) else stage_ir.op(item.slot)
                )
                if op is None or (op.formula is not None and op.reducer is None):
                    near = item.owner in (consumer.owner, index)
                    varying = consumer.depends.union(
                        consumer.loops * (item.owner == index)
                    )
                    item.depends |= varying if near else varying & self._box

    def _output(self, number: int) -> tuple[Term, Term]:
        """Return an accumulator's final labels, and those of its first result."""
        result = next(x for x in self._stage_ir.results if number in x.accumulators)
        return result.terms[result.accumulators.index(number)], result.output

    def _visit(self, slot: int, given: Term) -> Recursion[int]:
        """Return the step for a slot whose axes have these labels."""
        cut, knob = self._cut, self._knob
        key = slot, tuple([x if knob[x] in cut else given.index(x) for x in given])
        if key in self._known:
            return self._known[key]
        if slot < len(self._stage_ir.inputs):
            index = self._read(slot, given)
        else:
            index = yield self._computed(slot, given, None)
        self._known[key] = index
        item = self._items[index]
        if self._stage_ir.mirror and item.depends <= self._box:
            first = self._first.setdefault((slot, item.places), index)
            item.twin = None if first == index else first
        return index

    def _read(self, slot: int, given: Term) -> int:
        each, labels = self._stage_ir.inputs[slot], tuple(dict.fromkeys(given))
        places = tuple(map(labels.index, given))
        place = dict(zip(each.axes, places, strict=True))
        order = dict.fromkeys(place[x] for x in each.layout.order if x in place)
        depends = frozenset(x for x in labels if self._knob[x] in self._cut)
        return self._add(
            LoopOp(
                slot, labels, len(labels), places, depends=depends, order=tuple(order)
            )
        )

    def _computed(self, slot: int, given: Term, reduced: Term | None) -> Recursion[int]:
        """Add the step for an op, after those of its operands.

        ``reduced`` are the stage's labels that an accumulator reduces. If it is None,
        the step gets loops of its own for what it reduces.
        """
        op = self._stage_ir.op(slot)
        # No diagonal can be taken along a whole label, or of a function's result.
        distinct = range(op.rank) if op.function is not None else op.whole
        if any(given.count(given[axis]) > 1 for axis in distinct):
            raise TangledError
        own = reduced is None
        if reduced is None:
            reduced = tuple(self._inner(op, n) for n in range(op.rank, len(op.sizes)))
        names, kept = given + reduced, tuple(dict.fromkeys(given))
        labels = kept + reduced
        theirs = [tuple([names[axis] for axis in term]) for term in op.terms]
        operands = [0] * len(op.slots)
        # The deepest operand comes first, so that few values are held meanwhile.
        for n in sorted(
            range(len(operands)), key=lambda n: -self._heights[op.slots[n]]
        ):
            operands[n] = yield self._visit(op.slots[n], theirs[n])
        cut = [x for x in labels if self._knob[x] in self._cut]
        loops = tuple(x for x in cut if own and x in reduced)
        item = LoopOp(
            slot,
            labels,
            len(kept),
            tuple(map(labels.index, names)),
            tuple(operands),
            tuple(tuple(map(labels.index, dict.fromkeys(term))) for term in theirs),
            frozenset(cut) - set(loops),
            loops,
        )
        item.order = self._order(item, op)
        index = self._add(item)
        self._owners |= dict.fromkeys(loops, index)
        return index

    def _order(self, item: LoopOp, op: Op) -> Axes:
        """Return the memory order of a value. A map's follows its largest operand."""
        if op.formula is None or op.reducer is not None:
            return tuple(range(item.rank))
        term, operand = max(
            zip(item.terms, item.operands, strict=True),
            key=lambda x: prod(self._size[self._knob[item.labels[n]]] for n in x[0]),
        )
        met = [term[axis] for axis in self._items[operand].order]
        return (*(n for n in range(item.rank) if n not in met), *met)

    def _inner(self, op: Op, axis: int) -> Label:
        wish = op.labels[axis]
        choices = (wish, f"{wish}'", f"{wish}''", f"{wish}'{len(self._knob)}")
        label = next(x for x in choices if x not in self._knob)
        # Uses under labels of one length are one step in the reference nest, from which
        # the whole knobs are read. So those labels must share their knob.
        self._knob[label] = f"{_INNER}{op.sizes[axis]}"
        self._size[self._knob[label]] = op.sizes[axis]
        return label

    def _add(self, item: LoopOp) -> int:
        reducing = len(self._knob) > len(self._stage_ir.size)
        if reducing and len(self._items) > self._most:
            raise TangledError
        self._items.append(item)
        return len(self._items) - 1
