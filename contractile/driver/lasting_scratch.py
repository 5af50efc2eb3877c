"""Arrays in scratch storage that outlive the job which wrote them."""

from __future__ import annotations

import os
import threading
import weakref

import numpy as np

from contractile.contraction import Shape
from contractile.storage import Scratch, Source, Target
from contractile.storage.places import Local, Place

_ON_STORES: set[weakref.finalize] = set()
"""What will remove each folder that lies on an object store."""


def lasting_array(
    folder: Place, shape: Shape, dtype: np.dtype, several_hosts: bool
) -> tuple[Target, Source]:
    """Make an array in a folder of its own, which goes when the source is freed."""
    scratch = Scratch.new(folder)
    try:
        target, source, _ = scratch.array("", shape, dtype, several_hosts)
    except BaseException:
        scratch.remove()
        raise
    remove_with(scratch, source)
    return target, source


def remove_with(scratch: Scratch, owner: object) -> None:
    """Remove scratch storage when ``owner`` is freed, or else at exit."""
    removal = weakref.finalize(owner, _remove, scratch, os.getpid())
    if not isinstance(scratch.folder, Local):
        _ON_STORES.difference_update([x for x in _ON_STORES.copy() if not x.alive])
        _ON_STORES.add(removal)
        # A client looks up its store's name on a thread pool, and Python shuts those
        # down before ``atexit``. This hook runs first, if it is the last to be given.
        if len(_ON_STORES) == 1:
            threading._register_atexit(_remove_from_stores)  # type: ignore[attr-defined]


def _remove_from_stores() -> None:
    for removal in _ON_STORES.copy():
        removal()


def _remove(scratch: Scratch, process: int) -> None:
    if os.getpid() != process:  # A forked child has only a copy of the owner.
        return
    if threading.current_thread().name == "fsspecIO":
        # The collector has interrupted the very thread that makes the requests.
        threading.Thread(target=scratch.remove, daemon=False).start()
    else:
        scratch.remove()
