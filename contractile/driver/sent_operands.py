"""Operands that stay on a cluster between jobs, so that a loop sends them once.

One stays until its array is freed or changed, or until another job needs its room.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from contractile.dask_interop.checksums import digest_of_array
from contractile.dask_interop.handles import Handle
from contractile.driver.held_memory import PERSISTED
from contractile.ir import Load
from contractile.partition import Layout
from contractile.worker.sparse_arrays import ScipySource, arrays_of

if TYPE_CHECKING:
    from distributed import Client

LEAST_BYTES = 2**17
"""A smaller operand is sent with every job."""


@dataclass(eq=False)
class Sent:
    """An operand that lies where the workers can read it."""

    handle: Handle
    futures: list[Any]
    nbytes: int
    """The most memory that it takes on one worker."""

    def is_lost(self) -> bool:
        return any(future.status != "finished" for future in self.futures)


class Version(NamedTuple):
    """Tells one array in the driver's memory from others, and from its own past."""

    owner: object
    """What must be alive for ``name`` to mean this array."""
    name: Hashable
    state: Hashable


_STAYING: dict[Hashable, tuple[Hashable, Sent]] = {}
"""By a version's name, which begins with the client's id, its state and its copy."""


def version_of(client: Client, load: Load, layout: Layout) -> Version | None:
    """Describe an operand as it is now, or return None if it is not worth keeping."""
    origin = load.origin
    if isinstance(origin, ScipySource):
        digests = map(digest_of_array, arrays_of(origin.matrix))
        name = client.id, id(origin.matrix)
        return Version(origin.matrix, name, (load.shape, load.dtype, *digests))
    if not isinstance(origin, np.ndarray) or load.nbytes < LEAST_BYTES:
        return None
    owner = origin
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    place = origin.ctypes.data, origin.shape, origin.strides, origin.dtype
    digest = None if load.key is PERSISTED else digest_of_array(origin)
    return Version(owner, (client.id, id(owner), place), (layout, digest))


def find(version: Version) -> Sent | None:
    """Return the copy of this very version, if the workers still have all of it."""
    state, sent = _STAYING.get(version.name, (None, None))
    return sent if sent and state == version.state and not sent.is_lost() else None


def keep(version: Version, sent: Sent) -> None:
    if version.name not in _STAYING:
        weakref.finalize(version.owner, _STAYING.pop, version.name, None).atexit = False
    _STAYING[version.name] = version.state, sent


def make_room(used: Collection[Sent], spare: int) -> None:
    """Drop the oldest copies that a job does not use, until the rest fit its ``spare``
    bytes."""
    for name, (_, sent) in reversed(list(_STAYING.items())):
        if sent not in used:
            spare -= sent.nbytes
            if (sent.nbytes and spare < 0) or sent.is_lost():
                _STAYING.pop(name, None)
