"""Makes, merges, finishes and saves the states of a tile's accumulators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from contractile.buffers import allocate
from contractile.contraction import Region, Term
from contractile.kernels import Workspace, backend_for, copy
from contractile.kernels.numpy import reducer_states
from contractile.partition.lowering.stage_ir import Accumulator, StageIR
from contractile.recipe import Box, padded_row
from contractile.storage import Partial, extent, intersect
from contractile.storage.regions import batches, within

State = tuple[np.ndarray, ...]
_PIECE_BYTES = 2**19


def spans_of(stage_ir: StageIR, labels: Term, box: Box) -> Region:
    """Return a tile's span along each label, which is whole unless it is kept."""
    return tuple(
        [box[x] if x in stage_ir.parallel else (0, stage_ir.size[x]) for x in labels]
    )


def turned(
    array: np.ndarray, labels: Sequence[str], wanted: Sequence[str]
) -> np.ndarray:
    """Transpose the array so that those of the wanted labels that it has come first."""
    first = [labels.index(label) for label in wanted if label in labels]
    return array.transpose(first + [n for n in range(array.ndim) if n not in first])


def new_states(stage_ir: StageIR, box: Box, padded: bool = False) -> list[State]:
    """Allocate states of zeros, each laid out like the result that it feeds."""
    states = []
    for number, accumulator in enumerate(stage_ir.accumulators):
        output = next(x.output for x in stage_ir.results if number in x.accumulators)
        laid = tuple(label for label in output if label in accumulator.labels)
        shape, state = extent(spans_of(stage_ir, laid, box)), []
        for dtype, extra in accumulator.parts:
            if padded:
                array = allocate((*shape[:-1], padded_row(shape[-1], dtype)), dtype)
                array = array[..., : shape[-1]]
            else:
                array = allocate(shape + extra, dtype)
            state.append(turned(array, laid, accumulator.labels))
        states.append(tuple(state))
    return states


def reset(stage_ir: StageIR, states: Sequence[State]) -> None:
    """Fill new states, which are zeros, with their reducers' identities."""
    for accumulator, state in zip(stage_ir.accumulators, states, strict=True):
        if accumulator.reducer is not None and not accumulator.reducer.adds:
            accumulator.reducer.reset(state)


def touch(stage_ir: StageIR, states: Sequence[State]) -> None:
    """Write to the pages of new states before anything reads them.

    A page that is read first must be replaced when it is written, and for that the
    system interrupts all of the process's cores.
    """
    for accumulator, state in zip(stage_ir.accumulators, states, strict=True):
        for part in state if accumulator.parts else ():
            part[...] = 0


def added(
    stage_ir: StageIR, box: Box, first: Sequence[Any], second: Sequence[Any]
) -> list[Any]:
    """Merge two partials into new arrays, since a retried task may get them again."""
    if not stage_ir.accumulators[0].parts:
        return [first[0].with_more(second[0])]
    states = new_states(stage_ir, box)
    for accumulator, state, one, other in zip(
        stage_ir.accumulators, states, first, second, strict=True
    ):
        if accumulator.reducer is None:
            np.add(one[0], other[0], out=state[0])
            continue
        for ours, theirs in zip(state, one, strict=True):
            copy(ours, theirs)
        reducer_states.merge(accumulator.reducer, state, other)
    return states


def blank_like(stage_ir: StageIR, states: Sequence[State]) -> list[State]:
    """Allocate states that are laid out like these, and that hold nothing yet."""
    blanks = [tuple(map(np.zeros_like, state)) for state in states]
    reset(stage_ir, blanks)
    return blanks


def add_into(
    stage_ir: StageIR, states: Sequence[State], others: Sequence[State]
) -> None:
    """Merge a partial into the states."""
    for accumulator, state, other in zip(
        stage_ir.accumulators, states, others, strict=True
    ):
        if accumulator.reducer is None:
            copy(state[0], other[0], add=True)
        else:
            reducer_states.merge(accumulator.reducer, state, other)


def part_of(
    stage_ir: StageIR, states: Sequence[State], box: Box, part: Box
) -> list[State]:
    """Return views of a part of the states, which cover ``box``."""
    views = []
    for accumulator, state in zip(stage_ir.accumulators, states, strict=True):
        spans = (spans_of(stage_ir, accumulator.labels, x) for x in (part, box))
        index = within(*spans)
        views.append(tuple(array[index] for array in state))
    return views


def final(stage_ir: StageIR, accumulator: Accumulator, state: State) -> np.ndarray:
    """Return an accumulator's final values."""
    if stage_ir.is_plain(accumulator):
        return state[0]
    extra = accumulator.reducer.extra if accumulator.reducer else ()
    values = allocate(
        state[0].shape[: len(accumulator.labels)] + extra,
        stage_ir.dtype(accumulator.slot),
    )
    if accumulator.reducer is None:
        copy(values, state[0])
    else:
        backend_for().executor(Workspace()).finish(accumulator.reducer, state, values)
    return values[..., 0] if extra == (1,) else values


def packed(stage_ir: StageIR, states: Sequence[State]) -> np.ndarray:
    """Pack the states into one array along the kept labels, for a checkpoint.

    Several arrays are laid side by side as bytes, along one more axis.
    """
    parts = list(_by_kept(stage_ir, states))
    if not stage_ir.is_packed:
        return parts[0]
    rank = len(stage_ir.parallel)
    block = allocate((*parts[0].shape[:rank], _row_bytes(parts, rank)), np.uint8)
    for part, place in zip(parts, _unpacked(block, parts), strict=True):
        copy(place, part)
    return block


def add_saved(
    stage_ir: StageIR, saved: Partial, states: Sequence[State], kept: Region
) -> None:
    """Merge a checkpoint into the states, where it overlaps the region ``kept``."""
    rank, source = len(kept), saved.source
    common = intersect(saved.region[:rank], kept)
    row = source.shape[rank:]
    limit = max(1, _PIECE_BYTES // source.dtype.itemsize // prod(row))
    for piece in () if common is None else batches(common, (1,) * rank, limit):
        block = np.empty(extent(piece) + row, source.dtype)
        origins = zip(piece, saved.region, strict=False)
        local = tuple((a - at, b - at) for (a, b), (at, _) in origins)
        source.read(local + saved.region[rank:], block)
        ours = [part[within(piece, kept)] for part in _by_kept(stage_ir, states)]
        theirs = (
            [x.copy() for x in _unpacked(block, ours)]
            if stage_ir.is_packed
            else [block]
        )
        for accumulator in stage_ir.accumulators:
            count = len(accumulator.parts)
            if accumulator.reducer is None:
                copy(ours[0], theirs[0], add=True)
            else:
                reducer_states.merge(
                    accumulator.reducer, tuple(ours[:count]), tuple(theirs[:count])
                )
            ours, theirs = ours[count:], theirs[count:]


def _by_kept(stage_ir: StageIR, states: Sequence[State]) -> Iterator[np.ndarray]:
    for accumulator, state in zip(stage_ir.accumulators, states, strict=True):
        yield from (
            turned(part, accumulator.labels, stage_ir.parallel) for part in state
        )


def _row_bytes(parts: Sequence[np.ndarray], rank: int) -> int:
    return sum(prod(part.shape[rank:]) * part.itemsize for part in parts)


def _unpacked(block: np.ndarray, like: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    start = 0
    for part in like:
        stop = start + _row_bytes([part], block.ndim - 1)
        yield block[..., start:stop].view(part.dtype).reshape(part.shape, copy=False)
        start = stop
