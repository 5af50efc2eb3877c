"""The least squares beneath ``polyfit``: one small design, and many series."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.api.numpy.table import Function, require
from contractile.ir import Node, build
from contractile.ir.ops.apply import Output, apply, costs
from contractile.xarray.hooks.installing import built, hook, is_ours

_DOUBLE = np.dtype(np.float64)
_PIECE = 2**16
"""So many values are widened at once, so that they stay in the cache."""
_WORST_CONDITION = 1e6
"""Normal equations above this condition number would lose too many digits."""


@hook("xarray.compat.dask_array_ops", "least_squares")
def _least_squares(
    original: Function,
    lhs: np.ndarray,
    rhs: Any,
    rcond: Any = None,
    skipna: Any = False,
) -> tuple[Any, Any]:
    """Fit each series along the first axis, and give coefficients and residuals."""
    require(is_ours(rhs) and rhs.size and rhs.dtype.kind != "c" and rcond is not None)
    rcond, (length, order) = float(rcond), lhs.shape
    left, singular, right = np.linalg.svd(lhs, full_matrices=False)
    rank = int(np.count_nonzero(singular > rcond * singular[0]))
    inverse = (right[:rank].T / singular[:rank]) @ left[:, :rank].T
    if not skipna or rhs.dtype.kind != "f":
        coefficients = np.tensordot(inverse, rhs, 1)
        residuals = np.square(rhs - np.tensordot(lhs, coefficients, 1)).sum(0)
        # As in NumPy, a fit that is exact or not unique has no residual.
        return coefficients, residuals if rank == order < length else residuals * np.nan

    def fitted(with_residuals: bool) -> Any:
        def fit(series: Node) -> Node:
            factors = [build.load(x) for x in (lhs, inverse, left, singular)]
            output = Output((order + with_residuals,), _DOUBLE)
            arguments = [series, *factors, rcond, with_residuals]
            return apply(fit_skipping_nan, arguments, [1, 2, 2, 2, 1], [output])[0]

        return built("polyfit", fit, np.moveaxis(rhs, 0, -1))

    return np.moveaxis(fitted(False), -1, 0), fitted(True)[..., -1]


def _fit_bytes(series: Output, design: Output, *_: Any) -> int:
    """Bound the bytes for the values' doubles and masks, and for small matrices."""
    length, order = design.shape
    matrices = series.size // length * 5 * (order + 1) ** 2
    return 36 * series.size + 4 * design.nbytes + 8 * matrices


@costs(workspace=_fit_bytes, seconds=lambda series, *_: 2e-4 + 2e-9 * series.size)
def fit_skipping_nan(
    series: np.ndarray,
    design: np.ndarray,
    inverse: np.ndarray,
    basis: np.ndarray,
    singular: np.ndarray,
    rcond: float,
    with_residuals: bool,
) -> np.ndarray:
    """Fit the numbers along the last axis, and perhaps append the residual.

    ``inverse`` is the design's pseudo-inverse, ``basis`` its left singular vectors and
    ``singular`` its singular values.
    """
    length, order = design.shape
    # Series often lie across memory, and this keeps them so rather than copy them.
    columns = np.moveaxis(series, -1, 0).reshape(length, -1)
    coefficients = np.zeros((columns.shape[1], order))
    step = max(1, _PIECE // columns.shape[1])
    with np.errstate(invalid="ignore"):
        for start in range(0, length, step):
            rows = slice(start, start + step)
            coefficients += (inverse[:, rows] @ columns[rows].astype(_DOUBLE)).T
    spoiled = np.flatnonzero(np.isnan(coefficients[:, 0]))
    has_gaps = spoiled[~np.isnan(np.fmax.reduce(columns, axis=0)[spoiled])]
    is_unique = np.full(len(coefficients), singular[-1] > rcond * singular[0])
    if len(has_gaps):
        coefficients[has_gaps], is_unique[has_gaps] = _fit_with_gaps(
            columns[:, has_gaps].T, design, inverse, basis, singular, rcond
        )
    if with_residuals:
        present = ~np.isnan(columns)
        squares = np.square(columns - design @ coefficients.T).sum(0, where=present)
        residuals = np.where(is_unique & (present.sum(0) > order), squares, np.nan)
        coefficients = np.column_stack([coefficients, residuals])
    return coefficients.reshape(*series.shape[:-1], -1)


def _fit_with_gaps(
    rows: np.ndarray,
    design: np.ndarray,
    inverse: np.ndarray,
    basis: np.ndarray,
    singular: np.ndarray,
    rcond: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit rows that hold both numbers and NaN, and tell which fits are unique.

    Normal equations in the orthonormal basis solve most rows together. A row whose
    numbers are too few or too close for that is solved by itself.
    """
    present, order = ~np.isnan(rows), design.shape[1]
    weights = present.astype(_DOUBLE)
    grams = np.stack([weights @ (basis * x[:, None]) for x in basis.T], axis=1)
    spectra = np.linalg.eigvalsh(grams)
    smallest, largest = spectra[:, 0], spectra[:, -1]
    # The second test shows that ``rcond`` would drop no singular value of the row.
    is_safe = (smallest * _WORST_CONDITION > largest) & (
        smallest * singular[-1] ** 2 > largest * (rcond * singular[0]) ** 2
    )
    is_safe &= len(singular) == order
    coefficients = np.empty((len(rows), order))
    moments = np.where(present, rows, 0)[is_safe] @ basis
    solved = np.linalg.solve(grams[is_safe], moments[..., None])[..., 0]
    coefficients[is_safe] = solved @ (inverse @ basis).T
    is_unique = is_safe.copy()
    for n in np.flatnonzero(~is_safe):
        kept = present[n]
        coefficients[n], _, rank, _ = np.linalg.lstsq(
            design[kept], rows[n, kept], rcond
        )
        is_unique[n] = rank == order
    return coefficients, is_unique
