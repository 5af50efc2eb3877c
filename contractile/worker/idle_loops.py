"""Slice loops that outlast their tasks, for the next task with the same recipe.

Such a loop has its buffers and its captured panels, so the task starts by replaying.
That serves the other tiles of a stage, and the later rounds of a user's loop, which get
the same recipe from the plan cache. An idle loop holds no input and no result, and its
recipe has only generated code, so it holds no function of the user's either.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from contractile.kernels import SliceLoop, Workspace
from contractile.recipe import Recipe

# Beside its buffers, a loop has about so many bytes of Python objects and commands.
_OBJECT_BYTES = 2**15


class _Idle(NamedTuple):
    key: Hashable
    loop: SliceLoop
    nbytes: int


_IDLE: list[_Idle] = []
"""From the longest idle to the latest."""
_LOCK = threading.Lock()


@contextmanager
def borrowed_loop(recipe: Recipe, streams: Hashable, room: int) -> Iterator[SliceLoop]:
    """Lend a loop to one thread, and keep it afterwards if it can replay.

    ``streams`` tells which inputs the task gets as places in files. All idle loops
    together may take ``room`` bytes, and any beyond that are freed first.
    """
    if not room:
        yield SliceLoop(recipe, Workspace())
        return
    key = id(recipe), streams  # The loop keeps its recipe alive.
    with _LOCK:
        found = (n for n, idle in enumerate(_IDLE) if idle.key == key)
        place = next(found, None)
        loop = None if place is None else _IDLE.pop(place).loop
        _shrink_to(room)
    loop = loop or SliceLoop(recipe, Workspace())
    with loop.for_one_task():
        yield loop
    nbytes = loop.workspace.nbytes + _OBJECT_BYTES
    if loop.can_replay and nbytes <= room:
        with _LOCK:
            _IDLE.append(_Idle(key, loop, nbytes))
            _shrink_to(room)


def _shrink_to(room: int) -> None:
    excess = sum([idle.nbytes for idle in _IDLE]) - room
    while excess > 0:
        excess -= _IDLE.pop(0).nbytes
