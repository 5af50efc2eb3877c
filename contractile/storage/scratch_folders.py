"""Which folder, on a file system or an object store, holds a job's scratch storage."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping

import dask

from contractile.storage.places import Local, Place, Remote, is_url, place, place_with


def chosen_scratch() -> str | None:
    """Return the setting ``contractile.scratch``, which is a path or a URL."""
    return _text(dask.config.get("contractile.scratch", None))


def scratch_folder(beside: Place | None = None, several_hosts: bool = False) -> Place:
    """Choose the folder, given the one that an output offers ``beside`` itself.

    One host prefers its own disk to an output's object store.
    """
    if chosen := chosen_scratch():
        return scratch_place(chosen, beside)
    if isinstance(beside, Local) or (beside is not None and several_hosts):
        return beside
    temporary = _text(dask.config.get("temporary-directory", None))
    return place(temporary or tempfile.gettempdir())


def is_scratch_remote(beside: Place | None, several_hosts: bool) -> bool:
    """Tell whether ``scratch_folder`` lies on an object store, without opening that."""
    if chosen := chosen_scratch():
        return is_url(chosen)
    return several_hosts and isinstance(beside, Remote)


def scratch_place(path: str, output: Place | None) -> Place:
    """Open a path or URL for scratch storage.

    A URL gets ``contractile.scratch-options``, or else the options of an ``output``
    that has its scheme. No other options of the call reach it.
    """
    options = dask.config.get("contractile.scratch-options", None)
    if not isinstance(options, Mapping | None):
        kind = type(options).__name__
        raise TypeError(f"contractile.scratch-options must be a dict, not {kind}")
    if options is None and isinstance(output, Remote) and output.has_scheme_of(path):
        options = output.fs.storage_options
    return place_with(path, options)


def _text(setting: object) -> str | None:
    if isinstance(setting, os.PathLike):
        return os.fsdecode(setting)
    return str(setting) if setting else None
