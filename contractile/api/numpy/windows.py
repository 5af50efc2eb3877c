"""``np.lib.stride_tricks.sliding_window_view``."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from contractile.api.numpy.handlers import Operation, Shared, node_of
from contractile.api.numpy.table import entry, leaves, require
from contractile.dask_interop import Lazy
from contractile.ir.ops.window import window


def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Shared:
    require(not any(isinstance(item, Lazy) for item in leaves((window_shape, axis))))
    node = node_of(x)
    # NumPy checks the arguments, on a stand-in that holds no data.
    hollow = np.broadcast_to(False, node.shape)
    lengths = sliding_window_view(hollow, window_shape, axis).shape[node.ndim :]
    every = range(node.ndim)
    axes = normalize_axis_tuple(
        every if axis is None else axis, node.ndim, allow_duplicate=True
    )
    return Shared(window(node, lengths, axes), "read-only view")


entry(sliding_window_view).planned = Operation(
    "sliding_window_view",
    _sliding_window_view,
    lambda *given, **named: da.lib.stride_tricks.sliding_window_view(*given, **named),
)
