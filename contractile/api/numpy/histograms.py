"""Histograms, as a sum into bins whose numbers are computed in the same pass.

NumPy itself checks the arguments and makes the edges, from a stand-in for the sample.
If no range is given, a first pass at the line finds the stand-in's extremes.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import dask.array as da
import numpy as np

from contractile import driver
from contractile.api.array import Array
from contractile.api.numpy.bin_numbers import bin_numbers
from contractile.api.numpy.counting import totals
from contractile.api.numpy.handlers import as_planned, result_of
from contractile.api.numpy.table import composed, leaves, replaced, require
from contractile.ir import build


@composed(np.histogram_bin_edges)
def _histogram_bin_edges(
    a: Any, bins: Any = 10, range: Any = None, weights: Any = None
) -> Array:
    sample = _sample(a)
    _weights_for(sample, weights)
    return _lazy(_edges_of(sample, *_computed(bins, range)))


@composed(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Array, Array]:
    sample = _sample(a)
    weights = _weights_for(sample, weights)
    bins, range = _computed(bins, range)
    edges = _edges_of(sample, bins, range)
    limits = None if np.ndim(bins) or range is None else _widened(*range)
    numbers: Any = bin_numbers(sample, edges, limits)
    if limits is not None and sample.dtype.kind in "iu" and sample.itemsize == 8:
        # NumPy compares with the limits before it rounds such integers.
        inside = (sample >= limits[0]) & (sample <= limits[1])
        numbers = np.where(inside, numbers, -1)
    dtype = np.intp if weights is None else weights.dtype
    counts = totals(numbers, len(edges) - 1, weights, dtype)
    if density:
        counts = counts / np.array(np.diff(edges), float) / counts.sum()
    return counts, _lazy(edges)


@composed(np.histogram2d)
def _histogram2d(
    x: Any,
    y: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> tuple[Array, ...]:
    x, y = _sample(x), _sample(y)
    if len(x) != len(y):
        raise ValueError("x and y must have the same length.")
    (bins,) = _computed(bins)
    if hasattr(bins, "__len__") and np.ndim(bins[0]) == 0 and len(bins) > 2:
        bins = [bins, bins]
    counts, edges = _histogramdd([x, y], bins, range, density, weights)
    return counts, *edges


@composed(np.histogramdd)
def _histogramdd(
    sample: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> tuple[Array, list[Array]]:
    columns = _columns(sample)
    if weights is not None:
        weights = as_planned(weights)
        require(weights.shape == columns[0].shape and np.can_cast(weights.dtype, float))
    edges = _edges_of_columns(sample, columns, *_computed(bins, range))
    shape = [len(x) - 1 for x in edges]
    # A cell's number is exact in a double, and negative if any of its bins' is.
    cells: Any = 0.0
    for axis, own in enumerate(edges):
        numbers = bin_numbers(columns[axis], own).astype(float)
        stride = prod(shape[axis + 1 :])
        cells = cells + np.where(numbers < 0, -prod(shape), numbers * stride)
    flat = totals(cells, prod(shape), weights, float)
    counts = flat.reshape(shape)
    if density:
        for axis, own in enumerate(edges):
            counts = counts / np.diff(own).reshape(-1, *[1] * len(shape[axis + 1 :]))
        counts = counts / flat.sum()
    return counts, list(map(_lazy, edges))


def _sample(a: Any) -> Array:
    require((sample := as_planned(a)).dtype.kind in "biuf")
    return sample


def _weights_for(sample: Array, weights: Any) -> Array | None:
    if weights is None:
        return None
    require((weights := as_planned(weights)).dtype.kind in "iufc")
    if weights.shape != sample.shape:
        raise ValueError("weights should have the same shape as a.")
    return weights


def _computed(*arguments: Any) -> Any:
    """Compute the lazy arrays among the bins and the range, which fix the edges."""
    lazies = [x for x in leaves(arguments) if isinstance(x, da.Array)]
    found = _together(lazies)
    values = {id(x): array[()] for x, array in zip(lazies, found, strict=True)}
    return replaced(arguments, lambda x: values.get(id(x), x))


def _together(arrays: Sequence[Any]) -> Sequence[np.ndarray]:
    if len(arrays) < 2:
        return list(map(driver.compute, arrays))
    return driver.compute(*arrays)


def _edges_of(sample: Array, bins: Any, limits: Any) -> np.ndarray:
    require(not isinstance(bins, str))
    stand_in = np.empty(0, sample.dtype)
    if limits is None and not np.ndim(bins) and sample.size:
        np.histogram_bin_edges(stand_in.astype(float), bins)  # Refuse bad bins early.
        stand_in = np.array(driver.compute(sample.min(), sample.max()))
    edges = np.histogram_bin_edges(stand_in, bins, limits)
    _require_searchable(edges)
    return edges


def _widened(low: Any, high: Any) -> tuple[Any, Any]:
    return (low - 0.5, high + 0.5) if low == high else (low, high)


def _columns(sample: Any) -> list[Array]:
    """Return the coordinates of a sample: a matrix, a vector, or a list of vectors."""
    if isinstance(sample, list | tuple):
        columns = list(map(_sample, sample))
    else:
        matrix = _sample(sample)
        require(matrix.ndim in (1, 2))
        columns = list(matrix.T) if matrix.ndim == 2 else [matrix]
    require(columns and all(x.shape == (columns[0].size,) for x in columns))
    dtype = np.result_type(*columns)
    return [x.astype(dtype) for x in columns]


def _edges_of_columns(
    sample: Any, columns: Sequence[Array], bins: Any, limits: Any
) -> list[np.ndarray]:
    stand_in = np.zeros((0, len(columns)), columns[0].dtype)
    counts = list(bins) if np.iterable(bins) else [bins] * len(columns)
    ranges = [None] * len(columns) if limits is None else list(limits)
    require(len(counts) == len(ranges) == len(columns))
    pairs: list[Any] = list(zip(counts, ranges, strict=True))
    if columns[0].size and any(x is None and not np.ndim(n) for n, x in pairs):
        parts = columns if isinstance(sample, list | tuple) else [_sample(sample)]
        extremes = [find(x, axis=0) for find in (np.min, np.max) for x in parts]
        stand_in = np.reshape(_together(extremes), (2, -1))
    # One axis at a time, so that NumPy does not allocate all the cells.
    edges = [
        np.histogramdd(stand_in[:, n : n + 1], [count], [span])[1][0]
        for n, (count, span) in enumerate(pairs)
    ]
    for each in edges:
        _require_searchable(each)
    return edges


def _require_searchable(edges: np.ndarray) -> None:
    require(edges.dtype.kind in "iuf" and len(edges) > 1 and not np.isnan(edges).any())


def _lazy(edges: np.ndarray) -> Array:
    return result_of("edges", build.load(edges.copy()))
