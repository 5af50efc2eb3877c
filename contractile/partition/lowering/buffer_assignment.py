"""Lets steps share a buffer if their values are never needed at the same time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from contractile.contraction import Term
from contractile.partition.lowering.loop_nest import LoopNest
from contractile.partition.lowering.stage_ir import StageIR


class Room(NamedTuple):
    """The size of a buffer: one slice of an array that has these knobs."""

    knobs: Term
    itemsize: int


class Buffering:
    """Assigns a buffer to each computed value, and to the reads in ``copied``.

    An accumulator needs none, since it works in the task's state.
    """

    def __init__(
        self, stage_ir: StageIR, nest: LoopNest, copied: Container[int]
    ) -> None:
        self._stage_ir, self._nest, self._items = stage_ir, nest, nest.items
        self._copied = copied
        self.rooms: list[Room] = []
        self.buffers: dict[int, int] = {}
        self._free: dict[Room, list[int]] = defaultdict(list)
        self._last: dict[int, int] = {}
        """For each value, its last consumer, or the step in whose loop that runs."""
        self._lasting = {n for n, x in enumerate(self._items) if x.twin is not None}
        self._lasting |= {x.twin for x in self._items if x.twin is not None}
        for index, item in enumerate(self._items):
            for operand in item.operands:
                self._note_use(operand, index)
        self._assign(nest.body)

    def _note_use(self, operand: int, consumer: int) -> None:
        items, ours = self._items, self._items[operand]
        while consumer != ours.owner and (owner := items[consumer].owner) != ours.owner:
            assert owner is not None
            consumer = owner
        self._last[operand] = max(consumer, self._last.get(operand, 0))
        # A value that outlives one iteration keeps its buffer for the whole loop.
        loops = items[consumer].loops if consumer == ours.owner else ()
        if ours.depends != items[consumer].depends.union(loops):
            self._lasting.add(operand)

    def _assign(self, block: Sequence[int]) -> None:
        for index in block:
            if index in self._lasting:
                self._allocate(index)
        dying: dict[int, list[int]] = defaultdict(list)
        for index in block:
            if index not in self._lasting:
                if not self._overwrites(index, dying[index]):
                    self._allocate(index)
                dying[self._last.get(index, index)].append(index)
            self._assign(self._items[index].body)
            self._release(dying.pop(index, []))
        self._release([x for x in block if x in self._lasting])
        self._release([x for rest in dying.values() for x in rest])

    def _overwrites(self, index: int, dying: list[int]) -> bool:
        """Let a map write over an operand that nothing reads afterwards."""
        item, stage_ir = self._items[index], self._stage_ir
        if item.accumulator is not None or item.slot < len(stage_ir.inputs):
            return False
        op = stage_ir.op(item.slot)
        if op.formula is None or op.reducer is not None:
            return False
        uses = Counter(item.operands)
        for operand, term in zip(item.operands, item.terms, strict=True):
            theirs = self._items[operand]
            if (
                operand in dying
                and operand in self.buffers
                and uses[operand] == 1
                and stage_ir.dtype(theirs.slot).itemsize == op.dtype.itemsize
                and len(theirs.places) >= theirs.rank == item.rank
                and len(set(theirs.places)) == len(theirs.places)
                and tuple(term[axis] for axis in theirs.order) == item.order
            ):
                dying.remove(operand)
                self.buffers[index] = self.buffers[operand]
                return True
        return False

    def _allocate(self, index: int) -> None:
        item, stage_ir = self._items[index], self._stage_ir
        read = item.slot < len(stage_ir.inputs)
        if item.accumulator is not None or (read and index not in self._copied):
            return
        axes = item.places if read else range(item.rank)
        knobs = sorted(self._nest.knob[item.labels[axis]] for axis in axes)
        room = Room(tuple(knobs), stage_ir.dtype(item.slot).itemsize)
        if self._free[room]:
            self.buffers[index] = self._free[room].pop()
        else:
            self.buffers[index] = len(self.rooms)
            self.rooms.append(room)

    def _release(self, indices: Sequence[int]) -> None:
        for index in indices:
            if (buffer := self.buffers.get(index)) is not None:
                self._free[self.rooms[buffer]].append(buffer)
