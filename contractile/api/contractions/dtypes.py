"""The dtype of a result, and what may be cast to it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from contractile.callers import callers_level
from contractile.contraction import Contraction

Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]

_CASTINGS: tuple[Casting, ...] = get_args(Casting)
_NUMERIC_KINDS = "biufc"
_SUPPORTED = "only booleans, integers, floats and complex numbers are supported"


def result_dtype(
    operation: str,
    dtypes: Mapping[str, np.dtype],
    requested: DTypeLike | None,
    casting: Casting | None,
) -> np.dtype:
    """Choose the dtype that the named operands are cast to before any arithmetic.

    An operation without a ``casting`` argument follows ``np.matmul``: precision may
    be given up, but never an imaginary part, a fraction or a sign.
    """
    for name, dtype in dtypes.items():
        if dtype.kind not in _NUMERIC_KINDS:
            raise TypeError(f"{operation}: {name} has dtype {dtype}; {_SUPPORTED}")
    if requested is None:
        result = np.result_type(*dtypes.values())
    else:
        result = _requested_dtype(operation, requested)
    for name, dtype in dtypes.items():
        if dtype != result:
            _check_cast(f"{operation}: cannot cast {name}", dtype, result, casting)
    return result


def check_casting(operation: str, casting: object) -> None:
    if casting not in _CASTINGS:
        choices = ", ".join(map(repr, _CASTINGS))
        raise ValueError(
            f"{operation}: casting must be one of {choices}, not {casting!r}"
        )


def wraps_easily(contraction: Contraction) -> bool:
    """Tell whether the contraction sums in 8- or 16-bit integers."""
    if contraction.dtype.kind not in "iu" or contraction.dtype.itemsize > 2:
        return False
    kept = set(contraction.output)
    return any(n > 1 and label not in kept for label, n in contraction.sizes)


def warn_of_wrapping(operation: str, dtype: np.dtype) -> None:
    warnings.warn(
        f"{operation}: the sum is taken in {dtype}, which wraps around above "
        f"{np.iinfo(dtype).max}; pass dtype='int64' or another wider type, "
        f"or dtype='{dtype}' if wrapping is what you want",
        RuntimeWarning,
        stacklevel=callers_level(),
    )


def _requested_dtype(operation: str, requested: DTypeLike) -> np.dtype:
    try:
        dtype = np.dtype(requested)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(
            f"{operation}: dtype={requested!r} is not a NumPy dtype"
        ) from None
    if dtype.kind not in _NUMERIC_KINDS:
        raise TypeError(f"{operation}: dtype={requested!r}: {_SUPPORTED}")
    return dtype.newbyteorder("=")


def _check_cast(
    problem: str, source: np.dtype, result: np.dtype, casting: Casting | None
) -> None:
    if np.can_cast(source, result, casting or "same_kind"):
        return
    if casting is None:
        remedy = "if the loss is intended, convert the operand with astype first"
    else:
        enough = next(rule for rule in _CASTINGS if np.can_cast(source, result, rule))
        remedy = f"pass casting={enough!r} to allow it"
    raise TypeError(
        f"{problem} from {source} to {result} under the rule "
        f"{casting or 'same_kind'!r}; {remedy}"
    )
