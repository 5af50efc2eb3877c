"""Lowers the nodes of one stage to ops.

An elementwise node that has one consumer is inlined into that consumer's formula.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from contractile.ir import (
    Contract,
    Map,
    Node,
    Reduce,
    Reducer,
    Select,
    in_order,
)
from contractile.ir.formula import (
    Placed,
    Places,
    formula_of,
    in_place,
    operands_of,
    through_moves,
)
from contractile.ir.labels import axis_labels
from contractile.ir.slice_functions import SliceFunction
from contractile.partition.lowering.slides import with_slides
from contractile.partition.lowering.stage_ir import Op
from contractile.recipe import Axes

_MOST_OPERATIONS = 32
# All the computed values that a formula reads need buffers at the same time.
_MOST_COMPUTED_INPUTS = 4


class Ends:
    """The nodes that a stage reads, and does not compute."""

    def __init__(self, is_materialised: Callable[[Node], bool]) -> None:
        self._is_materialised = is_materialised

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        if node.only_moves_axes:
            return False
        is_input = node.is_virtual_source or not node.operands
        return is_input or self._is_materialised(node)


def bare(places: Places) -> Axes:
    """Drop the axes of length 1, which have no place."""
    return tuple([place for place in places if place is not None])


@dataclass(eq=False)
class _Group:
    """The size of one formula so far: its points, operations and computed inputs."""

    points: int
    operations: int = 0
    computed: set[Placed] = field(default_factory=set)


class OpBuilder:
    """Builds the ops that compute ``tops``, none of which is inlined.

    The stage's inputs take the first slots, beginning with the nodes in ``first``.
    """

    def __init__(
        self, tops: Sequence[Node], ends: Ends, first: Sequence[Node] = ()
    ) -> None:
        self._ends = ends
        beneath = [x for top in tops for x in (() if top in ends else [top])]
        nodes = in_order(beneath, ends)
        self._inlined = self._choose_inlined(nodes, set(tops))
        given = (x for x in (*first, *nodes, *tops) if x in ends)
        self.inputs = list(dict.fromkeys(given))
        self.ops: list[Op] = []
        self.slots = {node: slot for slot, node in enumerate(self.inputs)}
        for node in nodes:
            if not (node in ends or node in self._inlined or node.is_view):
                op = self._op(node)
                op = op._replace(kind="sparse") if node.operands[0].is_sparse else op
                self.slots[node] = self._add(op)

    def copy_of(self, node: Node) -> int:
        """Add an op that copies a node, which may be a view, and return its slot."""
        return self._add(self._formula(node, node, (), None))

    def _add(self, op: Op) -> int:
        self.ops.append(op)
        return len(self.inputs) + len(self.ops) - 1

    def _choose_inlined(self, nodes: Sequence[Node], tops: set[Node]) -> set[Node]:
        """Return the maps that go into their consumers' formulas, and get no op."""
        uses: dict[Node, set[tuple[_Group | None, Places]]] = defaultdict(set)
        inlined: set[Node] = set()
        for node in reversed(nodes):
            if node in self._ends:
                continue
            if node.is_view:
                if node in tops:
                    uses[through_moves(*in_place(node))[0]].add((None, ()))
                continue
            group: _Group | None = None
            if isinstance(node, Map):
                if node not in tops and self._is_repeated(node, uses[node]):
                    inlined.add(node)
                    for consumer, places in uses[node]:
                        assert consumer is not None
                        consumer.operations += 1
                        consumer.computed.discard((node, places))
                        for leaf in operands_of(node, places):
                            if leaf[0] not in self._ends:
                                uses[leaf[0]].add((consumer, leaf[1]))
                                consumer.computed.add(leaf)
                    continue
                if node not in tops and (joined := self._joined(node, uses[node])):
                    inlined.add(node)
                    group, places = joined
                else:
                    group, places = _Group(node.size), in_place(node)[1]
                operands = operands_of(node, places)
            else:
                if isinstance(node, Reduce):
                    group = _Group(node.operands[0].size)
                operands = [through_moves(*in_place(x)) for x in node.operands]
            for operand, places in operands:
                uses[operand].add((group, places))
                if group is not None and operand not in self._ends:
                    group.computed.add((operand, places))
        return inlined

    def _is_repeated(self, node: Map, uses: set[tuple[_Group | None, Places]]) -> bool:
        """Return whether each consumer should compute this map for itself.

        For a mask of the inputs or a scaled product, that is as quick as storing the
        values and reading them again.
        """
        whole = all(x is not None and node.size >= x.points for x, _ in uses)
        negates = node.call.function in (np.invert, np.logical_not)
        return whole and (
            self._is_mask(node)
            or (negates and self._is_mask(node.operands[0]))
            or _scales_a_product(node)
        )

    def _is_mask(self, node: Node) -> bool:
        return (
            isinstance(node, Map)
            and node not in self._ends
            and node.dtype == bool
            and isinstance(node.call.function, np.ufunc)
            and all(x in self._ends for x, _ in operands_of(node, in_place(node)[1]))
        )

    def _joined(
        self, node: Map, uses: set[tuple[_Group | None, Places]]
    ) -> tuple[_Group, Places] | None:
        """Inline a map into its only consumer, and return that formula.

        Return None if that would repeat the map's work, or overfill the formula.
        """
        (group, places), *others = uses
        if group is None or others or node.size < group.points:
            return None
        computed = group.computed - {(node, places)}
        computed |= {x for x in operands_of(node, places) if x[0] not in self._ends}
        grows = len(computed) > max(_MOST_COMPUTED_INPUTS, len(group.computed))
        if grows or group.operations >= _MOST_OPERATIONS:
            return None
        group.operations, group.computed = group.operations + 1, computed
        return group, places

    def _op(self, node: Node) -> Op:
        """Lower one node. The four kinds named here have kernels of their own."""
        if (function := node.slice_function()) is not None:
            return self._function(node, function)
        if isinstance(node, Contract):
            return self._contraction(node)
        if isinstance(node, Reduce):
            return self._formula(node, node.operands[0], node.axes, node.reducer)
        if isinstance(node, Map):
            return self._formula(node, node, (), None, node)
        if isinstance(node, Select):
            return self._selection(node)
        raise NotImplementedError(f"{type(node).__name__} has no slice function")

    def _selection(self, node: Select) -> Op:
        shape = node.operands[0].shape
        places = _numbered(shape, range(len(shape)))
        operands = [through_moves(x, places) for x in node.operands]
        sizes = tuple(length for length in shape if length > 1)
        return Op(
            "select",
            tuple(self.slots[x] for x, _ in operands),
            tuple(bare(places) for _, places in operands),
            axis_labels(len(sizes)),
            sizes,
            0,
            node.dtype,
        )

    def _function(self, node: Node, function: SliceFunction) -> Op:
        """Lower a node of any kind from its labels and its slice function."""
        stated = node.labels()
        every = (*stated.output, *(x for term in stated.inputs for x in term))
        labels = tuple(x for x in dict.fromkeys(every) if stated.size[x] > 1)
        position = {label: n for n, label in enumerate(labels)}
        node_axes = tuple(
            tuple(map(position.get, term)) for term in (*stated.inputs, stated.output)
        )
        operands = list(map(through_moves, node.operands, node_axes))
        return Op(
            "function",
            tuple(self.slots[x] for x, _ in operands),
            tuple(bare(places) for _, places in operands),
            labels,
            tuple(stated.size[label] for label in labels),
            len(bare(node_axes[-1])),
            node.dtype,
            reducer=function.reducer,
            whole=tuple(position[x] for x in stated.whole if x in position),
            function=function,
            node_axes=node_axes,
        )

    def _formula(
        self,
        node: Node,
        values: Node,
        axes: Sequence[int],
        reducer: Reducer | None,
        own: Node | None = None,
    ) -> Op:
        """Lower a node that is ``values`` reduced over ``axes``, or not reduced.

        The formula covers the maps that were inlined, and the map ``own``.
        """
        shape, names = values.shape, axis_labels(values.ndim)
        kept = [n for n in range(len(shape)) if n not in axes and shape[n] > 1]
        reduced = [n for n in axes if shape[n] > 1]
        extra = [n for n in (reducer.extra if reducer else ()) if n > 1]
        position = {
            axis: n for n, axis in enumerate([*kept, *[-1] * len(extra), *reduced])
        }
        places = tuple(position.get(axis) for axis in range(len(shape)))
        formula, leaves = formula_of(
            (values, places), lambda x: x is own or x in self._inlined
        )
        op = Op(
            "formula",
            tuple(self.slots[x] for x, _ in leaves),
            tuple(bare(places) for _, places in leaves),
            tuple(names[axis] if axis >= 0 else "top" for axis in position),
            tuple(shape[axis] if axis >= 0 else extra[0] for axis in position),
            len(kept) + len(extra),
            node.dtype,
            formula,
            reducer,
            whole=(len(kept),) * len(extra),
        )
        return with_slides(op, leaves)

    def _contraction(self, node: Contract) -> Op:
        stated, size = node.contraction, node.contraction.size
        every = (*stated.output, *(x for term in stated.inputs for x in term))
        labels = tuple(x for x in dict.fromkeys(every) if size[x] > 1)
        position = {label: n for n, label in enumerate(labels)}
        slots, terms = [], []
        for operand, term in zip(node.operands, stated.inputs, strict=True):
            places = tuple(position.get(label) for label in term)
            beneath, theirs = through_moves(operand, places)
            if set(bare(theirs)) == set(bare(places)):
                slots.append(self.slots[beneath])
                terms.append(bare(theirs))
            else:  # BLAS cannot read values that repeat along an axis.
                slots.append(self.copy_of(operand))
                terms.append(bare(places))

        def positions(*chosen: str | None) -> Axes:
            return tuple(position[x] for x in chosen if x in position)

        limit = stated.batch_limit
        return Op(
            "cross" if stated.component else "product",
            tuple(slots),
            tuple(terms),
            labels,
            tuple(size[label] for label in labels),
            len(positions(*stated.output)),
            node.dtype,
            whole=positions(*node.labels().whole),
            halved=positions(stated.unroll),
            batch=None if limit is None else (positions(*stated.output[:-2]), limit),
            conjugate=bool(stated.conjugate),
        )


def _scales_a_product(node: Map) -> bool:
    """Whether a map multiplies or divides a product by a scalar."""
    return (
        node.call.function in (np.multiply, np.divide)
        and len(node.operands) == 1
        and isinstance(node.operands[0], Contract)
    )


def _numbered(shape: Sequence[int], axes: Sequence[int]) -> Places:
    long = [axis for axis in axes if shape[axis] > 1]
    return tuple(long.index(n) if n in long else None for n in range(len(shape)))
