"""Views that follow their base, and writes that reach it, as they do in NumPy.

Nodes never change, so a write gives a *buffer* a new node. A buffer stands for the
memory that NumPy would share between an array and its views. Each view has a
*window*, which says where in the buffer it lies, and catches up when it is next used.

Some views have no window. NumPy's ``reshape``, for one, is a view or a copy depending
on a layout that lazy arrays do not have. Such a result gets its own buffer in the same
*family*, and a write to one buffer of a family makes the others raise when used.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import dask.array as da

from contractile.api.array import Array, as_array
from contractile.api.numpy.assignment import assigned, viewed
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.internals import record_of, take_values
from contractile.dask_interop.lazy import derived, least
from contractile.ir import Load, Node, View
from contractile.ir.ops.parameter import parameter

Sharing = Literal["view", "read-only view", "view or copy"]
"""How NumPy's result of an operation shares memory with its argument."""


@dataclass
class _Family:
    writes: int = 0


@dataclass
class _Buffer:
    values: Array
    family: _Family
    writes: int
    """The family's write count when these values were last known to be current."""
    overwritten: Node | None = None
    """The window last written, if that write copied another view of this buffer."""

    def require_current(self) -> None:
        if self.writes != self.family.writes:
            raise ValueError(
                "this array may share memory with one that has been written to since, "
                "as after reshape, ravel or real, and a lazy array cannot follow such "
                "a write. Call copy() on the array that you write to, or write to the "
                "base and take the view afterwards"
            )


@dataclass
class _Alias:
    buffer: _Buffer
    window: Node | None
    """The view, applied to a placeholder for the buffer. None for the owner."""
    writable: bool
    seen: int
    """The buffer's count of writes when the array last caught up."""

    def refresh(self, array: Array) -> None:
        if self.seen == self.buffer.family.writes:
            return
        self.buffer.require_current()
        values = self.buffer.values
        if self.window is not None:
            base, own = as_lazy(values, "the base of a view"), array._record
            assert own is not None
            node = base.node
            node = viewed(node, self.window) if isinstance(self.window, View) else node
            values = as_array(derived("view", node, own.chunking, base.memory))
        take_values(array, values)
        self.seen = self.buffer.writes

    def leave(self) -> None:
        self.buffer.family.writes += 1


def is_scalar(array: Array) -> bool:
    """Tell whether NumPy would hold this value as a scalar, which is immutable."""
    if array.shape or array._alias is not None:
        return False
    return array._record is None or not isinstance(array._record.node, Load)


def require_array(array: Array) -> None:
    if is_scalar(array):
        raise TypeError("this is a scalar in NumPy, and cannot be written to")


def allow_writes(array: Array) -> None:
    """Make a scalar an array without axes, which can be written to."""
    if array._record is not None and not array._record.node.ndim:
        _alias_of(array)


def link(
    view: Any,
    source: Any,
    sharing: Sharing,
    window_of: Callable[[Node], Node] | None = None,
) -> None:
    """Register ``view`` as sharing memory with ``source``, the array it came from.

    ``window_of`` applies the same operation to the source's window.
    """
    if not (isinstance(view, Array) and isinstance(source, Array)):
        return
    if is_scalar(source) or 0 in view.shape:
        return
    alias, writable = _alias_of(source), sharing != "read-only view"
    buffer, window = alias.buffer, None
    if window_of is not None and sharing != "view or copy":
        whole = parameter(0, source.shape, source.dtype)
        window = window_of(alias.window or whole)
    if window is None or not all(
        isinstance(x, View | Load) for x in (window, *window.operands)
    ):
        own = _Buffer(view.copy(), buffer.family, buffer.writes)
        view._alias = _Alias(own, None, writable, buffer.writes)
    else:
        view._alias = _Alias(buffer, window, writable and alias.writable, 0)
        # After writes, rebuild the view from the written pieces.
        view._alias.refresh(view)


def write(array: Array, values: Any) -> None:
    """Overwrite an array, and update its base and all its views.

    ``values`` must have the array's shape and dtype.
    """
    require_array(array)
    alias = _alias_of(array)
    if not alias.writable:
        raise ValueError("assignment destination is read-only")
    buffer = alias.buffer
    if alias.window is None:
        buffer.values = _private_copy(values)
    else:
        new = as_lazy(values, "what is written to a view")
        buffer.values = as_array(_written(buffer.values, alias.window, new))
    buffer.family.writes += 1
    buffer.writes, buffer.overwritten = buffer.family.writes, None
    alias.refresh(array)


def refuse_swap(source: Any) -> None:
    """Raise for the second half of ``x[i], x[j] = x[j], x[i]``, where both are views.

    On views that line copies one row over the other. NumPy's ``shuffle`` uses it for
    any array but its own.
    """
    alias = source._alias if isinstance(source, Array) else None
    if (
        isinstance(alias, _Alias)
        and alias.window is not None
        and alias.window is alias.buffer.overwritten
        and alias.seen != alias.buffer.writes
    ):
        raise ValueError(
            "swapping two views has copied one over the other. Swap rows with "
            "x[[i, j]] = x[[j, i]], and shuffle them with x[rng.permutation(len(x))]"
        )


def note_copy(view: Array, source: Any) -> None:
    """Remember, for `refuse_swap`, that a view has just been assigned from another."""
    ours, theirs = view._alias, source._alias if isinstance(source, Array) else None
    if isinstance(ours, _Alias) and isinstance(theirs, _Alias):
        moved = ours.buffer is theirs.buffer and ours.window is not theirs.window
        ours.buffer.overwritten = ours.window if moved else None


def may_share_memory(a: Array, b: Array) -> bool:
    return _alias_of(a).buffer.family is _alias_of(b).buffer.family


def _written(values: Array, window: Node, new: Lazy) -> Lazy:
    base, node = as_lazy(values, "the base of a view"), new.node
    if isinstance(window, View):
        node = assigned(base.node, window.picks, node)
    return derived("setitem", node, base.chunking, least([base.memory, new.memory]))


def _private_copy(values: da.Array) -> Array:
    return values.copy() if isinstance(values, Array) else as_array(values.copy())


def _alias_of(array: Array) -> _Alias:
    """Get an array's alias, up to date. An array without one gets a new buffer."""
    record_of(array)
    if not isinstance(array._alias, _Alias):
        array._alias = _Alias(_Buffer(array.copy(), _Family(), 0), None, True, 0)
    return array._alias
