"""The last route: compute the operands and let NumPy answer, or refuse the call."""

from __future__ import annotations

from collections.abc import Sequence
from math import isnan
from operator import attrgetter
from typing import Any

import dask.array as da
import numpy as np

from contractile import driver
from contractile.api.array import Array, as_array, lazy_if_possible
from contractile.api.numpy import aliases
from contractile.api.numpy.table import Function, leaves, replaced
from contractile.dask_interop.checksums import digest_of_array
from contractile.dask_interop.inputs import from_node
from contractile.dask_interop.internals import plain
from contractile.dask_interop.lazy import least
from contractile.driver import TooLargeError
from contractile.ir import build
from contractile.ir.tracing import computable
from contractile.partition import amount
from contractile.scheduler_config import find_resources

_INSTEAD = {
    "np.histogram": "With a number or the edges as bins=, it keeps the budget",
    "np.save": "contractile.store(x, path) writes any size",
    "np.linalg.eig": "SciPy's eigs gives some eigenvalues of a matrix of any size",
    "np.linalg.eigvals": "SciPy's eigs gives some eigenvalues of a matrix of any size",
}


def call(
    name: str, function: Function, arguments: Any, keywords: Any, lazily: bool
) -> Any:
    """Call ``function`` now, with NumPy arrays in the place of the lazy ones.

    What it writes into them is written to the lazy arrays. With ``lazily``, the arrays
    that it returns are lazy too.
    """
    found = {id(x): x for x in leaves((arguments, keywords)) if isinstance(x, da.Array)}
    lazies = list(found.values())
    records = list(filter(None, (lazy_if_possible(x, selections=True) for x in lazies)))
    # Under ct.grad the job would refuse these operands too, but not name the function.
    computable([x.node for x in records], name)
    _require_room(name, lazies, least(x.memory for x in records))
    computed = (
        driver.compute(*lazies) if len(lazies) != 1 else [driver.compute(*lazies)]
    )
    values = dict(zip(found, computed, strict=True))
    before = list(map(_digest, computed))
    arguments, keywords = replaced(
        (arguments, keywords), lambda x: values.get(id(x), x)
    )
    result = function(*arguments, **keywords)
    for lazy, array, digest in zip(lazies, computed, before, strict=True):
        if _digest(array) != digest:
            store_in(lazy, _as_lazy(array))
    operands = list(zip(lazies, computed, strict=True))
    given = [x for x in leaves((arguments, keywords)) if isinstance(x, np.ndarray)]

    def returned(value: Any) -> Any:
        return _returned(value, operands, given, lazily)

    if isinstance(result, tuple) and hasattr(result, "_make"):  # a named tuple
        return result._make(map(returned, result))
    return replaced(result, returned)


def store_in(array: da.Array, values: da.Array) -> None:
    """Give new values to one of our arrays, or to a plain Dask array as Dask does."""
    if isinstance(array, Array):
        aliases.write(array, values)
    else:
        da.core.handle_out(array, plain(values))


def name_of(function: Function) -> str:
    """Spell a function as users write it, such as ``np.linalg.svd``."""
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module}.{function.__name__}".replace("numpy.", "np.", 1)


def is_in_dask(name: str) -> bool:
    """Tell whether Dask has a function of this name, whose result would be lazy."""
    try:
        attrgetter(name.removeprefix("np."))(da)
    except AttributeError:
        return False
    return True


def _returned(
    value: Any,
    operands: Sequence[tuple[da.Array, Any]],
    given: Sequence[np.ndarray],
    lazily: bool,
) -> Any:
    """Turn one of NumPy's results into what the caller gets."""
    for lazy, array in operands:
        if value is array:
            return lazy
        if _is_numbers(value) and np.may_share_memory(value, array):
            view = _as_lazy(value)
            aliases.link(
                view,
                lazy,
                "view or copy" if value.flags.writeable else "read-only view",
            )
            return view
    if isinstance(value, np.generic) and lazily and value.dtype.kind in "biufc":
        return _as_lazy(np.array([value]))[0]
    fresh = _is_numbers(value) and not any(np.may_share_memory(value, x) for x in given)
    return _as_lazy(value) if lazily and fresh else value


def _as_lazy(array: Any) -> Array:
    if not _is_numbers(array):
        return as_array(da.from_array(array))
    return as_array(from_node(build.load(array)))


def _is_numbers(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biufc"


def _digest(array: Any) -> bytes | None:
    plain_values = isinstance(array, np.ndarray) and not array.dtype.hasobject
    return digest_of_array(np.asarray(array)) if plain_values else None


def _require_room(name: str, lazies: Sequence[da.Array], memory: int | None) -> None:
    budget = find_resources(memory).memory
    operand_bytes = sum(map(_nbytes, lazies))
    if operand_bytes > budget:
        raise TooLargeError(
            f"{name} needs whole arrays in memory, but its operands take "
            f"{amount(operand_bytes, 'B')}, over the budget of {amount(budget, 'B')}. "
            f"{_advice(name)}"
        )


def _advice(name: str) -> str:
    general = "the setting contractile.memory, or call it on a slice or ct.compute(x)"
    instead = _INSTEAD.get(name)
    if instead is None and is_in_dask(name):
        theirs = name.replace("np.", "dask.array.", 1)
        instead = f"Use {theirs}, whose answer may differ from NumPy's"
    return f"{instead}. Or raise {general}" if instead else f"Raise {general}"


def _nbytes(array: da.Array) -> int:
    if not isnan(array.size):
        return int(array.nbytes)
    if lazy_if_possible(array, selections=True) is not None:
        return 0  # A selection stops by itself when it outgrows the budget.
    return int(plain(array).compute_chunk_sizes().nbytes)
