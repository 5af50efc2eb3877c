"""Dask's reductions of what xarray has opened, as in ``x - x.mean("time")``.

Left to Dask, they would read whole files through xarray, outside any budget. A tree of
tasks is not taken apart: the call that may have made it is made again, and Dask gives
equal names only to equal arrays.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.blockwise import Blockwise

from contractile.dask_interop.operands import Blocks
from contractile.dask_interop.patterns import Pattern, described
from contractile.ir import Node

BUILDERS: dict[Callable[..., Any], Callable[..., Node]] = {}
"""For each of NumPy's functions, its counterpart on a node. ``api.numpy`` fills it."""

# By a word in the name of the last layer.
_CANDIDATES = {
    "mean": "mean",
    "moment": "var",
    "sum": "sum",
    "min": "min",
    "max": "max",
}


def reduction_of(blocks: Blocks) -> Pattern | None:
    graph, (label, found, _) = blocks.graph, blocks.name.partition("-aggregate-")
    name = next((y for x, y in _CANDIDATES.items() if x in label), None)
    if not found or name is None:
        return None
    first = blocks.name
    while not isinstance(layer := graph.layers.get(first), Blockwise):
        if len(below := graph.dependencies.get(first, ())) != 1:
            return None
        first = next(iter(below))
    source = described(graph, str(layer.indices[0][0]))
    if source is None or not (axis := getattr(layer.task, "kwargs", {}).get("axis")):
        return None
    given = {"axis": axis, "keepdims": len(blocks.shape) == len(source.shape)}
    if name == "var":
        last = graph.layers[blocks.name].get(blocks.key((0,) * len(blocks.shape)))
        function = last[0] if isinstance(last, tuple) else getattr(last, "func", None)
        given["ddof"] = getattr(function, "keywords", {}).get("ddof", 0)
    typed = [] if name in ("min", "max") else [given | {"dtype": blocks.dtype}]
    for each in (f"nan{name}", name):
        for keywords in (given, *typed):
            if _name_of(each, source, keywords) == blocks.name:
                return Pattern(
                    [source], partial(BUILDERS[getattr(np, each)], **keywords)
                )
    return None


def _name_of(function: str, source: Blocks, keywords: dict[str, Any]) -> str | None:
    array = da.Array(source.graph, source.name, source.chunks, source.dtype)
    try:
        with warnings.catch_warnings(action="ignore"):
            return getattr(da, function)(array, **keywords).name
    except (TypeError, ValueError):
        return None
