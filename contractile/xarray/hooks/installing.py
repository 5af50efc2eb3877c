"""The wrapping of another library's function, so that it treats an `Array` apart."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from operator import attrgetter
from typing import Any, NamedTuple

from contractile.api.array import Array, as_array, lazy_if_possible
from contractile.api.numpy.handlers import node_of
from contractile.api.numpy.table import F, Function, Unsupported, call_if_it_fits
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.chunking import auto_chunks
from contractile.dask_interop.lazy import Chunking, derived, least
from contractile.importing import after_import
from contractile.ir import Node


class Hook(NamedTuple):
    module: str
    name: str
    """The name of a function, or of a class and its method."""
    handler: Function


HOOKS: list[Hook] = []


def hook(module: str, name: str) -> Callable[[F], F]:
    """Register a handler for a function, which is wrapped once its module is loaded.

    The handler takes the original function, and then the call's arguments. If it
    raises `Unsupported`, or lacks a parameter that the call uses, the original runs.
    So it does if the handler meets a release that lacks one of the names it relies on.
    """

    def register(handler: F) -> F:
        HOOKS.append(Hook(module, name, handler))
        after_import(module, partial(_install, HOOKS[-1]))
        return handler

    return register


def _install(hook: Hook) -> None:
    module = sys.modules[hook.module]
    try:
        original = attrgetter(hook.name)(module)
    except AttributeError:  # In this release, the operation is left to Dask.
        return

    @wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        with suppress(Unsupported, AttributeError):
            return call_if_it_fits(hook.handler, (original, *arguments), keywords)
        return original(*arguments, **keywords)

    owner, _, attribute = hook.name.rpartition(".")
    setattr(getattr(module, owner) if owner else module, attribute, wrapper)


def is_ours(data: object) -> bool:
    """Tell whether this is an `Array` that can be planned."""
    return isinstance(data, Array) and lazy_if_possible(data) is not None


def holds_ours(obj: Any) -> bool:
    """Tell whether the data of a DataArray, or any of a Dataset, is an `Array`."""
    variables = obj.variables.values() if hasattr(obj, "data_vars") else [obj.variable]
    return any(is_ours(x._data) for x in variables)  # ``.data`` could read a file.


def built(operation: str, make: Callable[..., Node], *operands: Any) -> Any:
    """Make an array from a function of the operands' nodes.

    Its chunks are known without planning it, since xarray asks for them as it goes.
    """
    given = [as_lazy(x, operation) if hasattr(x, "dask") else x for x in operands]
    node = make(*map(node_of, given))
    chunking = Chunking(partial(auto_chunks, node.shape, node.dtype), regular=True)
    memory = least(x.memory for x in given if isinstance(x, Lazy))
    return as_array(derived(operation, node, chunking, memory))
