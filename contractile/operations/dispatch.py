"""How methods, operators and NumPy's functions reach the code that builds nodes.

A *handler* takes the arguments of the call, with a `Lazy` for each Dask array among
them, and returns a node. If it raises `Unsupported`, or lacks a parameter that the
call uses, the call goes to Dask.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from operator import attrgetter
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import dask.array as da
import numpy as np

from contractile.array import Array, as_array, lazy_if_possible
from contractile.contraction import Chunks
from contractile.graph import Lazy, as_lazy
from contractile.graph.chunking import auto_chunks, common_chunks, stand_in
from contractile.graph.inputs import from_node
from contractile.graph.internals import DeferredArray, plain
from contractile.graph.lazy import Chunking, derived, least
from contractile.graph.reductions import BUILDERS
from contractile.ir import Node, build
from contractile.storage import wrap_source

Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

SCALARS = (bool, int, float, complex, np.number, np.bool)
# NumPy and Dask both take an array's values as they are at the call. Above this size
# a copy would matter to the budget, so the array is read later, as operands are.
_MOST_COPIED_BYTES = 2**23
_COPIES: WeakValueDictionary[Any, np.ndarray] = WeakValueDictionary()


class Unsupported(Exception):
    """The call is left to Dask."""


@dataclass(frozen=True)
class Operation:
    name: str
    handler: Handler
    in_dask: Callable[..., Any] | None
    """Dask's form of it, which says what the chunks are. None if it is elementwise."""

    def __call__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        inputs: list[Lazy] = []
        arguments = _replaced(arguments, partial(_recorded, inputs))
        if keywords:
            keywords = _replaced(keywords, partial(_recorded, inputs))
            require(keywords.pop("out", None) is None)
        try:
            made = self.handler(*arguments, **keywords)
        except TypeError:
            _require_fit(self.handler, arguments, keywords)
            raise
        if not isinstance(made, Node):
            return made
        if made.dtype.kind not in "biufc":
            raise Unsupported
        if len(inputs) == 1 and made is inputs[0].node and self.name != "rechunk":
            return as_array(inputs[0])  # Nothing has changed, so no task is added.
        if self.in_dask is None:
            rule = partial(common_chunks, made.shape)
        else:
            rule = partial(_replay, self.in_dask, made, arguments, keywords)
        chunking = Chunking(rule, [x.chunking for x in inputs])
        memory = least(x.memory for x in inputs)
        return as_array(derived(self.name, made, chunking, memory))


_ALIASES = {"amin": "min", "amax": "max"}
_FUNCTIONS: dict[Callable[..., Any], Operation] = {}


def function(*targets: Callable[..., Any], maps: bool = False) -> Callable[[H], H]:
    """Handle these functions of NumPy's; ``maps`` says that they are elementwise."""

    def register(handler: H) -> H:
        for target in targets:
            name = _ALIASES.get(target.__name__, target.__name__)
            path = f"linalg.{name}" if "linalg" in target.__module__ else name
            in_dask = None if maps else partial(_call_in_dask, path)
            _FUNCTIONS[target] = Operation(name, handler, in_dask)
            BUILDERS[target] = partial(_on_node, handler)
        return handler

    return register


def _on_node(handler: Handler, node: Node, **keywords: Any) -> Node:
    try:
        return handler(from_node(node), **keywords)
    except Unsupported:
        raise ValueError("it is left to Dask") from None


def method(*names: str, maps: bool = False) -> Callable[[H], H]:
    """Handle these methods or properties, which have Dask's parameters."""

    def register(handler: H) -> H:
        for name in names:
            inherited = getattr(DeferredArray, name)
            original = getattr(inherited, "fget", inherited)
            operation = Operation(name.strip("_"), handler, None if maps else original)
            ours = _method(operation, original)
            setattr(Array, name, ours if original is inherited else property(ours))
        return handler

    return register


def _method(operation: Operation, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        with suppress(Unsupported):
            return operation(arguments, keywords)
        return original(*for_dask(arguments), **for_dask(keywords))

    return call


def _array_function(
    self: Array, target: Any, types: Any, arguments: Any, keywords: Any
) -> Any:
    if target in (np.shape, np.ndim, np.result_type):  # They need no chunks or graph.
        return da.Array.__array_function__(self, target, types, arguments, keywords)
    if target in _FUNCTIONS:
        with suppress(Unsupported):
            return _FUNCTIONS[target](arguments, keywords)
    arguments, keywords = for_dask(arguments), for_dask(keywords)
    return da.Array.__array_function__(self, target, types, arguments, keywords)


Array.__array_function__ = _array_function  # type: ignore[method-assign, assignment]


def operation_of(target: Callable[..., Any]) -> Operation | None:
    return _FUNCTIONS.get(target)


def for_dask(value: Any) -> Any:
    """Arguments with plain Dask arrays for ours, but for one that is to be changed."""
    if isinstance(value, dict):
        return {k: x if k == "out" else for_dask(x) for k, x in value.items()}
    return _replaced(value, lambda x: plain(x) if isinstance(x, Array) else x)


def node_of(value: Any) -> Node:
    """A handler's argument as a node that is not sparse."""
    if isinstance(value, Lazy):
        return value.dense()
    if isinstance(value, (list, tuple, *SCALARS)):
        _replaced(value, _require_number)
        array = np.array(value)
    elif (source := wrap_source(value)) is not None and source.dtype.kind in "biufc":
        return as_lazy(value, "an operand").node
    elif type(value) in (np.ndarray, np.memmap):
        array = np.asarray(value)
    else:
        raise Unsupported
    if array.dtype.kind not in "biufc":
        raise Unsupported
    return build.load(_as_it_is_now(array))


def require(condition: object) -> None:
    """Leave the call to Dask unless this holds."""
    if not condition:
        raise Unsupported


def _as_it_is_now(array: np.ndarray) -> np.ndarray:
    """An array that has not changed gets the same copy, and so the same node."""
    if array.nbytes > _MOST_COPIED_BYTES:
        return array
    key = array.__array_interface__["data"][0], array.shape, array.strides, array.dtype
    known = _COPIES.get(key)
    if known is None or known.tobytes() != array.tobytes():
        _COPIES[key] = known = array.copy("K")
    return known


def _require_number(value: object) -> None:
    require(isinstance(value, SCALARS) or type(value) is np.ndarray)


def _replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([_replaced(x, change) for x in value])
    if kind is dict:
        return {key: _replaced(x, change) for key, x in value.items()}
    return change(value)


def _recorded(inputs: list[Lazy], value: Any) -> Any:
    if isinstance(value, da.Array) and (value := lazy_if_possible(value)) is None:
        raise Unsupported
    if isinstance(value, Lazy):
        inputs.append(value)
    return value


def _require_fit(handler: Handler, arguments: Any, keywords: Any) -> None:
    try:
        inspect.signature(handler).bind(*arguments, **keywords)
    except TypeError:
        raise Unsupported from None


def _call_in_dask(path: str, /, *arguments: Any, **keywords: Any) -> Any:
    return attrgetter(path)(da)(*arguments, **keywords)


def _replay(
    in_dask: Callable[..., Any], node: Node, arguments: Any, keywords: Any, *_: Chunks
) -> Chunks:
    """The chunks that Dask gives, or any good ones where it cannot do the same."""
    arguments, keywords = _replaced((arguments, keywords), _standing_in)
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        theirs = in_dask(*arguments, **keywords)
        if theirs.shape == node.shape:
            return theirs.chunks
    return auto_chunks(node.shape, node.dtype)


def _standing_in(value: Any) -> Any:
    if isinstance(value, Lazy):
        return stand_in(value.chunks, value.node.dtype)
    if isinstance(value, np.ndarray) and (value.ndim > 1 or value.dtype.kind in "fc"):
        # It is no index, and Dask would copy and hash it.
        return stand_in(auto_chunks(value.shape, value.dtype), value.dtype)
    return value
