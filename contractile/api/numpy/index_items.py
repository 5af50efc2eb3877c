"""Reading what stands between the brackets of ``x[...]``, by NumPy's rules."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.api.numpy import selections
from contractile.api.numpy.handlers import is_plain
from contractile.api.numpy.table import leaves, require
from contractile.contraction import Shape
from contractile.dask_interop import Lazy
from contractile.ir import Node, Pick, build
from contractile.ir.indices import require_inside

_ALL = slice(None)


@dataclass(frozen=True)
class IndexArray:
    """Integers that index some axes of a view. NumPy's have been checked already."""

    values: np.ndarray | Node
    axes: tuple[int, ...]
    """One axis, or all those of a mask, whose values then count through them."""
    named_axis: int
    """The number by which the user knows the first of them, for errors."""
    rising: bool = False
    """Whether the values are known to be in ascending order."""


@dataclass(frozen=True)
class ParsedIndex:
    """An index, as a view and the arrays that then index that view."""

    basic: tuple[int | slice | None, ...]
    """The index of the view. It takes whole each axis that an array indexes."""
    arrays: tuple[IndexArray, ...]
    shape: Shape
    """The shape to which the arrays broadcast."""
    place: int
    """The axis of the result at which that shape begins."""


def is_basic(items: Sequence[Any]) -> bool:
    """Tell whether an index has no array, list or boolean, and so gives a view."""
    return all(
        item is None or item is ... or isinstance(item, slice) or is_integer(item)
        for item in items
    )


def is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def parse(given: Sequence[Any], shape: Shape, outer: bool = False) -> ParsedIndex:
    """Check an index of an array of this shape. A lazy mask is computed now.

    With ``outer``, an array's axes stay in its place whatever integers there are.
    """
    items = list(map(normalised, given))
    spare = _axes_left_over(items, len(shape))
    basic: list[int | slice | None] = []
    arrays, axis, rank = list[IndexArray](), 0, 0  # The rank is that of the view.
    spelled: list[Any] = items if any(x is ... for x in items) else [*items, ...]
    for item in spelled:
        count = spare if item is ... else _axes_used(item)
        if _is_array(item):
            arrays.append(_index_array(item, shape[axis : axis + count], axis, rank))
            new: list[Any] = [_ALL] * count or [None]
        elif isinstance(item, int):
            require_inside(item, axis, shape[axis])
            new = [item]
        else:
            new = [_ALL] * spare if item is ... else [item]
        basic += new
        axis, rank = axis + count, rank + len(new) * (not isinstance(item, int))
    # Beside an array, integers count as arrays. If anything stands between them,
    # NumPy puts their axes first.
    advanced = [n for n, x in enumerate(items) if _is_array(x) or isinstance(x, int)]
    together = bool(arrays) and (outer or advanced[-1] - advanced[0] < len(advanced))
    place = arrays[0].axes[0] if together else 0
    index = ParsedIndex(tuple(basic), tuple(arrays), _common_shape(arrays), place)
    if 0 not in index.shape:  # Otherwise NumPy uses no index, and checks none.
        _require_arrays_inside(items, spare, shape)
    return index


def basic_view(node: Node, basic: Sequence[int | slice | None]) -> Node:
    """Apply an index that has an integer or a slice for each axis, and any None."""
    picks: list[Pick] = []
    shape: list[int] = []
    for item in basic:
        if item is None:
            shape.append(1)
            continue
        places = range(node.shape[len(picks)])
        if isinstance(item, int):
            picks.append(Pick(None, range(places[item], places[item] + 1)))
        else:
            picks.append(Pick(len(shape), places[item]))
            shape.append(len(places[item]))
    return build.view(node, picks, tuple(shape))


def normalised(item: Any) -> Any:
    """Turn one item of an index into None, an ellipsis, a slice, an int, or integers
    or booleans in a NumPy array or a `Lazy`."""
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        bounds = item.start, item.stop, item.step
        require(all(x is None or isinstance(x, int | np.integer) for x in bounds))
        return item
    if is_integer(item):
        return operator.index(item)
    if isinstance(item, list | tuple | range | bool | np.bool):
        kinds = int | float | np.generic | np.ndarray | range
        require(all(isinstance(x, kinds) for x in leaves(item)))
        item = np.array(item)
        item = item if item.size else item.astype(np.intp)
    require(isinstance(item, Lazy) or is_plain(item))
    if _dtype(item).kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    if isinstance(item, Lazy):
        return item
    return np.asarray(item) if item.ndim or item.dtype == bool else int(item)


def is_mask(item: Any) -> bool:
    return (isinstance(item, Lazy) or is_plain(item)) and _dtype(item).kind == "b"


def require_mask_fits(mask: Shape, lengths: Shape, first_axis: int = 0) -> None:
    for axis, (found, length) in enumerate(zip(mask, lengths, strict=False)):
        if found != length:
            raise IndexError(
                f"boolean index did not match indexed array along axis "
                f"{first_axis + axis}; size of axis is {length} but size of "
                f"corresponding boolean axis is {found}"
            )


def _is_array(item: Any) -> bool:
    return isinstance(item, np.ndarray | Lazy)


def _dtype(item: np.ndarray | Lazy) -> np.dtype:
    return item.node.dtype if isinstance(item, Lazy) else item.dtype


def _axes_used(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return len(item.shape) if is_mask(item) else 1


def _axes_left_over(items: Sequence[Any], rank: int) -> int:
    """Count the axes that an ellipsis stands for."""
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if (used := sum(map(_axes_used, items))) > rank:
        raise IndexError(
            f"too many indices for array: array is {rank}-dimensional, "
            f"but {used} were indexed"
        )
    return rank - used


def _index_array(
    item: np.ndarray | Lazy, lengths: Shape, axis: int, view_axis: int
) -> IndexArray:
    if not is_mask(item):
        values = item.node if isinstance(item, Lazy) else item
        return IndexArray(values, (view_axis,), axis)
    require_mask_fits(item.shape, lengths, axis)
    if isinstance(item, Lazy):
        places = selections.places_of(item.node, item.memory)
    else:
        places = np.flatnonzero(item)
    # A mask of rank 0 indexes a new axis of length 1.
    axes = tuple(range(view_axis, view_axis + max(1, len(lengths))))
    return IndexArray(places, axes, axis, rising=True)


def _common_shape(arrays: Sequence[IndexArray]) -> Shape:
    shapes = [x.values.shape for x in arrays]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(
            "shape mismatch: indexing arrays could not be broadcast together with "
            f"shapes {' '.join(map(str, shapes))}"
        ) from None


def _require_arrays_inside(items: Sequence[Any], spare: int, shape: Shape) -> None:
    axis = 0
    for item in items:
        if isinstance(item, np.ndarray) and not is_mask(item):
            require_inside(item, axis, shape[axis])
        elif isinstance(item, Lazy) and not is_mask(item) and not shape[axis]:
            raise IndexError("cannot do a non-empty take from an empty axes.")
        axis += spare if item is ... else _axes_used(item)
