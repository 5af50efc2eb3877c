"""The planned route: from the arguments of a call to a new array's node.

A *handler* takes the arguments of the call, with a `Lazy` for each Dask array among
them, and returns a node, or a `Shared` where NumPy's result is a view. If it raises
`Unsupported`, or lacks a parameter that the call uses, the call takes another route.
"""

from __future__ import annotations

import array
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import dask.array as da
import numpy as np

from contractile.api.array import Array, as_array, lazy_if_possible
from contractile.api.numpy import aliases
from contractile.api.numpy.table import (
    Unsupported,
    call_if_it_fits,
    entry,
    leaves,
    replaced,
    require,
)
from contractile.callers import calling_module
from contractile.contraction import Chunks
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.chunking import auto_chunks, common_chunks, stand_in
from contractile.dask_interop.dask_reductions import BUILDERS
from contractile.dask_interop.inputs import from_node, is_scipy_sparse
from contractile.dask_interop.lazy import Chunking, derived, least
from contractile.ir import Node, build
from contractile.storage import wrap_source

Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

SCALARS = (bool, int, float, complex, np.number, np.bool)
_TRANSPOSES = ("transpose", "T", "swapaxes", "moveaxis")
_ALIASES = {"amin": "min", "amax": "max"}


class Shared(NamedTuple):
    """A handler's result that, in NumPy, shares memory with the first lazy argument."""

    node: Node
    sharing: aliases.Sharing = "view"


@dataclass(frozen=True)
class Operation:
    name: str
    handler: Handler
    in_dask: Callable[..., Any] | None = None
    """Dask's equivalent, which determines the chunks. None if it is elementwise."""

    def __call__(self, *given: Any, **keywords: Any) -> Any:
        inputs: list[Lazy] = []
        arguments = replaced(given, partial(_recorded, inputs))
        named = replaced(keywords, partial(_recorded, inputs)) if keywords else {}
        made = call_if_it_fits(self.handler, arguments, named)
        if isinstance(made, Node):
            return self._array(made, inputs, arguments, named)
        if not isinstance(made, Shared):
            return made
        view = self._array(made.node, inputs, arguments, named)
        if not called_by_dask():
            source = next(
                x for x in leaves((given, keywords)) if isinstance(x, da.Array)
            )
            window_of = partial(self._window, inputs[0], arguments, named)
            aliases.link(view, source, made.sharing, window_of)
        return view

    def _array(
        self, node: Node, inputs: list[Lazy], arguments: Any, keywords: Any
    ) -> Array:
        require(node.dtype.kind in "biufc")
        if len(inputs) == 1 and node is inputs[0].node and self.name != "rechunk":
            return as_array(inputs[0])  # Nothing has changed, so no task is added.
        if self.in_dask is None:
            rule = partial(common_chunks, node.shape)
        else:
            rule = partial(_replay, self.in_dask, node, arguments, keywords)
        regular = False if self.name == "rechunk" else None  # The user's chunks stand.
        keeps_chunks = self.in_dask is None or self.name in _TRANSPOSES
        asked = self.name == "rechunk" or (
            keeps_chunks
            and any(x.chunking.asked and x.node.size == node.size for x in inputs)
        )
        chunking = Chunking(rule, [x.chunking for x in inputs], regular, asked)
        memory = least(x.memory for x in inputs)
        return as_array(derived(self.name, node, chunking, memory))

    def _window(
        self, source: Lazy, arguments: Any, keywords: Any, window: Node
    ) -> Node:
        """Apply this view operation to the source's window instead of its values."""
        arguments, keywords = replaced(
            (arguments, keywords),
            lambda x: replace(x, node=window) if x is source else x,
        )
        return self.handler(*arguments, **keywords).node


PLANNED_METHODS: dict[str, Operation] = {}
"""The planned methods, properties and operators of `Array`, by name."""


def function(*targets: Callable[..., Any], maps: bool = False) -> Callable[[H], H]:
    """Register a handler for these NumPy functions; ``maps`` marks elementwise ones."""

    def register(handler: H) -> H:
        for target in targets:
            name = _ALIASES.get(target.__name__, target.__name__)
            in_dask = None if maps else partial(call_in_dask, target)
            entry(target).planned = Operation(name, handler, in_dask)
            BUILDERS[target] = partial(_on_node, handler)
        return handler

    return register


def method(*names: str, maps: bool = False) -> Callable[[H], H]:
    """Register a handler for these methods or properties, with Dask's parameters."""

    def register(handler: H) -> H:
        for name in names:
            in_dask = None if maps else dasks_method(name)
            PLANNED_METHODS[name] = Operation(name.strip("_"), handler, in_dask)
        return handler

    return register


def dasks_method(name: str) -> Callable[..., Any]:
    """Get the function behind a method or a property of Dask's arrays."""
    inherited = getattr(da.core.Array, name)
    return getattr(inherited, "fget", inherited)


def called_by_dask() -> bool:
    """Tell whether the caller is Dask's own code, which expects Dask's conventions."""
    return calling_module().startswith("dask.")


def node_of(value: Any) -> Node:
    """Turn a handler's argument into a node."""
    if isinstance(value, Lazy):
        return value.node
    if is_scipy_sparse(value):
        return as_lazy(value, "an operand", check="all").node
    if isinstance(value, (list, tuple, range, *SCALARS)):
        require(
            all(isinstance(x, (range, *SCALARS)) or is_plain(x) for x in leaves(value))
        )
        require((values := np.array(value)).dtype.kind in "biufc")
        return build.load(values)
    if isinstance(value, memoryview | array.array):
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        require(is_plain(value) and value.dtype.kind in "biufc")
        return as_lazy(np.asarray(value), "an operand", check="all").node
    source = wrap_source(value)
    require(source is not None and source.dtype.kind in "biufc")
    return as_lazy(value, "an operand").node


def is_plain(value: object) -> bool:
    """Tell whether a value is an ndarray, or a subclass with the same arithmetic."""
    return isinstance(value, np.ndarray) and all(
        getattr(type(value), name) is getattr(np.ndarray, name)
        for name in ("__array_ufunc__", "__array_function__", "__mul__")
    )


def as_ours(value: Any) -> Array:
    """Turn an argument of a composed function into an `Array`."""
    if isinstance(value, Array):
        return value
    return as_array(
        _recorded([], value)
        if isinstance(value, da.Array)
        else from_node(node_of(value))
    )


def as_planned(value: Any) -> Any:
    """As `as_ours`, and require that the planner knows its shape and can read it."""
    require(lazy_if_possible(ours := as_ours(value)) is not None)
    return ours


def result_of(name: str, node: Node, *operands: Any) -> Array:
    """Make a composed function's result, with the least budget of its lazy operands."""
    lazies = [lazy_if_possible(x) for x in operands if isinstance(x, da.Array)]
    memory = least(x.memory for x in lazies if x is not None)
    chunking = Chunking(partial(auto_chunks, node.shape, node.dtype))
    return as_array(derived(name, node, chunking, memory))


def _on_node(handler: Handler, node: Node, **keywords: Any) -> Node:
    try:
        return handler(from_node(node), **keywords)
    except Unsupported:
        raise ValueError("it is left to Dask") from None


def _recorded(inputs: list[Lazy], value: Any) -> Any:
    if isinstance(value, da.Array) and (value := lazy_if_possible(value)) is None:
        raise Unsupported
    if isinstance(value, Lazy):
        inputs.append(value)
    return value


def call_in_dask(
    target: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    """Call Dask's function of the same name as one of NumPy's."""
    name = _ALIASES.get(target.__name__, target.__name__)
    path = f"{target.__module__}.{name}".removeprefix("numpy.")
    return attrgetter(path)(da)(*arguments, **keywords)


def _replay(
    in_dask: Callable[..., Any], node: Node, arguments: Any, keywords: Any, *_: Chunks
) -> Chunks:
    """Return the chunks that Dask would give the result, or else automatic ones."""
    arguments, keywords = replaced((arguments, keywords), _standing_in)
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        theirs = in_dask(*arguments, **keywords)
        if theirs.shape == node.shape:
            return theirs.chunks
    return auto_chunks(node.shape, node.dtype)


def _standing_in(value: Any) -> Any:
    if isinstance(value, Lazy):
        return stand_in(value.chunks, value.node.dtype)
    if isinstance(value, np.ndarray) and (value.ndim > 1 or value.dtype.kind in "fc"):
        # This array is not an index, and Dask would copy and hash it.
        return stand_in(auto_chunks(value.shape, value.dtype), value.dtype)
    return value
