"""Weighted means, covariances and correlations."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from contractile.api.numpy.by_dask import is_concrete
from contractile.api.numpy.handlers import Operation, as_ours, as_planned, node_of
from contractile.api.numpy.table import composed, require
from contractile.callers import callers_level
from contractile.ir import Node, build


def nonzero_weight(total: np.ndarray) -> np.ndarray:
    """Pass sums of weights through, unless one is zero."""
    if not np.all(total):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return total.copy()


def valid_weights(weights: np.ndarray, name: str) -> np.ndarray:
    """Pass ``np.cov``'s ``fweights`` or ``aweights`` through, if they are valid."""
    if name == "fweights" and np.any(weights != np.round(weights)):
        raise TypeError("fweights must be integer")
    if np.any(weights < 0):
        raise ValueError(f"{name} cannot be negative")
    return weights.copy()


def _mapped(function: Any, x: Any, *scalars: Any) -> Node:
    return build.elementwise(function, node_of(x), *scalars)


_nonzero_weight = Operation("average", partial(_mapped, nonzero_weight))
_valid_weights = Operation("cov", partial(_mapped, valid_weights))


@composed(np.average)
def _average(
    a: Any,
    axis: Any = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    require(as_ours(a).size)
    if weights is None and not returned:
        return np.mean(as_ours(a), axis, keepdims=keepdims)
    a = as_planned(a)
    axes = None if axis is None else normalize_axis_tuple(axis, a.ndim)
    if weights is None:
        mean = np.mean(a, axes, keepdims=keepdims)
        return mean, np.full_like(mean, a.size / mean.size)
    spread = _along_axes(as_planned(weights), a.shape, axes)
    dtype = np.result_type(a, spread, *[np.float64] * (a.dtype.kind in "biu"))
    if is_concrete(weights):  # The error comes at the line if it can.
        own_axes = axes if np.shape(weights) == a.shape else None
        nonzero_weight(np.sum(weights, own_axes, dtype))
    total = _nonzero_weight(spread.sum(axes, dtype, keepdims=keepdims))
    terms = np.multiply(a, spread, dtype=dtype)
    mean = terms.sum(axes, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, mean.shape).copy()) if returned else mean


def _along_axes(weights: Any, shape: tuple[int, ...], axes: Any) -> Any:
    """Line up weights with an array, given either its shape or that of these axes."""
    if weights.shape == shape:
        return weights
    if axes is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    if weights.shape != tuple(shape[axis] for axis in axes):
        raise ValueError(
            "Shape of weights must be consistent with shape of a along specified axis."
        )
    lengths = [n if axis in axes else 1 for axis, n in enumerate(shape)]
    return weights.transpose(np.argsort(axes)).reshape(lengths)


@composed(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    """Take two passes: one for the means, and one for the centred product."""
    if ddof is not None and ddof != int(ddof):
        raise ValueError("ddof must be integer")
    ddof = int(not bias if ddof is None else ddof)
    variables = _variables(m, y, rowvar, dtype)
    count = variables.shape[1]
    frequencies = _weights(fweights, "fweights", count)
    reliabilities = _weights(aweights, "aweights", count)
    if fweights is None and aweights is None:
        if count <= ddof:
            message = "Degrees of freedom <= 0 for slice"
            warnings.warn(message, RuntimeWarning, stacklevel=callers_level())
        weighted = centred = variables - variables.mean(1, keepdims=True)
        scale = np.float64(1 / (count - ddof) if count > ddof else np.inf)
    else:
        weights = frequencies * reliabilities
        mean = np.average(variables, 1, weights, keepdims=True)
        centred = (variables - mean).astype(variables.dtype)
        weighted, total = centred * weights, weights.sum()
        lost = (
            ddof if aweights is None else ddof * (weights * reliabilities).sum() / total
        )
        scale = 1 / np.maximum(total - lost, 0.0)
    products = centred @ weighted.T.conj()
    return (products * scale).astype(products.dtype).squeeze()


def _variables(m: Any, y: Any, rowvar: bool, dtype: Any) -> Any:
    """Make one matrix, with a row for each variable."""
    given = [as_planned(x) for x in (m, y) if x is not None]
    for name, x in zip("my", given, strict=False):
        if x.ndim > 2:
            raise ValueError(f"{name} has more than 2 dimensions")
    dtype = np.result_type(*given, np.float64) if dtype is None else np.dtype(dtype)
    require(dtype.kind in "fc" and all(x.size for x in given))
    first, *others = (np.atleast_2d(x.astype(dtype)) for x in given)
    if not rowvar:
        first = first if given[0].ndim == 1 else first.T
        others = [x if len(x) == 1 else x.T for x in others]
    return np.concatenate([first, *others])


def _weights(given: Any, name: str, count: int) -> Any:
    if given is None:
        return 1
    weights = as_planned(given).astype(float)
    if weights.ndim > 1:
        raise RuntimeError(f"cannot handle multidimensional {name}")
    if weights.shape != (count,):
        raise RuntimeError(f"incompatible numbers of samples and {name}")
    if not is_concrete(given):
        return _valid_weights(weights, name)
    valid_weights(np.asarray(given, float), name)
    return weights


@composed(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = _cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviations = np.sqrt(covariance.diagonal().real)
    ratios = covariance / deviations[:, None] / deviations
    if ratios.dtype.kind != "c":
        return ratios.clip(-1, 1)
    return ratios.real.clip(-1, 1) + 1j * ratios.imag.clip(-1, 1)
