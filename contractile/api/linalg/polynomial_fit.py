"""``np.polyfit`` of many series that share their sample points, as for detrending."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.api.numpy.table import composed, require
from contractile.callers import callers_level


@composed(np.polyfit)
def _polyfit(x: Any, y: Any, deg: Any, rcond: Any = None, *, w: Any = None) -> Array:
    """The points and weights must be in memory, so the rank is known at the line."""
    require(isinstance(y, Array) and y.ndim in (1, 2) and y.size > 0)
    require(
        all(isinstance(v, np.ndarray | list | tuple | range | None) for v in (x, w))
    )
    # A fit to zeros raises NumPy's errors, and gives the rank and the cut-off.
    _, _, rank, _, rcond = np.polyfit(x, np.zeros(len(y)), deg, rcond, True, w)
    design, y = np.vander(np.asarray(x) + 0.0, int(deg) + 1), y + 0.0
    if w is not None:
        weights = np.asarray(w) + 0.0
        design, y = design * weights[:, None], (y.T * weights).T
    if rank < design.shape[1]:
        text = "Polyfit may be poorly conditioned"
        warnings.warn(text, np.exceptions.RankWarning, stacklevel=callers_level())
    scale = np.linalg.norm(design, axis=0)
    return (np.linalg.lstsq(design / scale, y, rcond)[0].T / scale).T  # type: ignore[no-any-return]
