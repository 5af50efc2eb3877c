"""Where a warning should point."""

from __future__ import annotations

import inspect


def callers_level() -> int:
    """The ``stacklevel`` of the first frame that is the user's own code."""
    level, frame = 0, inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("contractile", "opt_einsum", "xarray"):
            break
        level, frame = level + 1, frame.f_back
    return level
