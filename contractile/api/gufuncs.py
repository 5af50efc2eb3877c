"""Functions of whole core axes, applied over the other axes."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from contractile.api.contractions.arguments import as_integer
from contractile.api.contractions.call import Call, numbered
from contractile.contraction import Shape, Term
from contractile.ir import build
from contractile.ir.ops.apply import Output, apply
from contractile.notation import describe_axis

if TYPE_CHECKING:
    from contractile.api.array import Array

_TERM = r"\((?:\w+(?:,\w+)*,?)?\)"
_TERMS = rf"{_TERM}(?:,{_TERM})*"


def apply_gufunc(
    f: Callable[..., Any],
    signature: str,
    *xs: Any,
    output_dtypes: Any,
    output_sizes: Mapping[str, int] | None = None,
) -> Any:
    """Apply a function of whole core axes, as Dask's ``apply_gufunc`` does, lazily.

    The call is planned with the rest of the program, whatever the operands' chunks.
    It stays inside the memory budget if ``f`` needs no more than three times the bytes
    of its arguments and results.

    Parameters
    ----------
    f
        A function of NumPy arrays, which are read-only. Each has an operand's core
        axes last and whole, and any part of its other axes. It returns an array, or a
        tuple of them, with those other axes first. Threads may call it at once.
    signature
        The core axes of the operands and the results, such as ``"(n),(n)->()"``.
        A number in place of a name fixes the length.
    xs
        The operands. Their other axes broadcast.
    output_dtypes
        The dtype of the result, or a list with one for each result. What ``f`` returns
        is converted to it, but only if that loses no more than rounding does.
    output_sizes
        The lengths of the core axes that only results have, by name.

    Returns
    -------
    An array, or a tuple if the signature has several results.

    Examples
    --------
    >>> import numpy as np
    >>> import contractile as ct
    >>> x = ct.asarray([[3.0, 1.0, 2.0], [9.0, 8.0, 7.0]])
    >>> ct.apply_gufunc(np.sort, "(n)->(n)", x, output_dtypes=float).compute()
    array([[1., 2., 3.],
           [7., 8., 9.]])
    """
    if not callable(f):
        raise TypeError(f"apply_gufunc: f must be a function, not {type(f).__name__}")
    inputs, results = _parsed(signature)
    if len(inputs) != len(xs):
        raise ValueError(
            f"apply_gufunc: the signature {signature!r} is for {len(inputs)} "
            f"operand(s), but {len(xs)} were given"
        )
    call = Call("apply_gufunc", numbered(*xs), None)
    size = _core_sizes(call, inputs, results, output_sizes or {})
    _require_broadcasting(call, inputs)
    outputs = [
        Output(tuple(size[name] for name in term), dtype)
        for term, dtype in zip(
            results, _dtypes(output_dtypes, len(results)), strict=True
        )
    ]
    nodes = apply(
        f if isinstance(f, Hashable) else partial(f),
        [lazy.node for lazy in call.lazies],
        [len(term) for term in inputs],
        outputs,
    )
    arrays: tuple[Array, ...] = tuple(call.finish(node, None) for node in nodes)
    return arrays if len(arrays) > 1 else arrays[0]


def _parsed(signature: str) -> tuple[list[Term], list[Term]]:
    """Return the names of the core axes of each operand, and of each result."""
    if not isinstance(signature, str):
        raise TypeError(
            "apply_gufunc: the second argument must be a signature, such as "
            f"'(n),(n)->()', not {type(signature).__name__}"
        )
    text = re.sub(r"\s*([(),]|->)\s*", r"\1", signature)
    if not re.fullmatch(f"{_TERMS}->{_TERMS}", text):
        raise ValueError(
            f"apply_gufunc: {signature!r} is not a signature: list the core axes of "
            "each operand and each result in parentheses, as in '(m,n),(n)->(m),()'"
        )
    inputs, results = (
        [tuple(re.findall(r"\w+", term)) for term in re.findall(_TERM, side)]
        for side in text.split("->")
    )
    return inputs, results


def _core_sizes(
    call: Call,
    inputs: Sequence[Term],
    results: Sequence[Term],
    given: Mapping[str, int],
) -> dict[str, int]:
    """Return the length of each core axis, and refuse lengths that disagree."""
    names = [name for term in (*inputs, *results) for name in term]
    size = {name: int(name) for name in names if name.isdecimal()}
    source = {name: f"the signature has {name}" for name in size}

    def settle(name: str, length: int, where: str) -> None:
        if size.setdefault(name, length) != length:
            raise call.error(
                f"the lengths of core axis {name!r} differ: {source[name]} but {where}"
            )
        source.setdefault(name, where)

    for position, term in enumerate(inputs):
        call.require_rank(position, len(term), f" for its core axes ({','.join(term)})")
        shape = call.shapes[position]
        for axis, name in enumerate(term, len(shape) - len(term)):
            where = describe_axis(call.names[position], shape, axis)
            if not shape[axis]:
                raise call.error(f"{where}, but an operand's core axis cannot be empty")
            settle(name, shape[axis], where)
    for name, length in given.items():
        length = as_integer(length, f"apply_gufunc: output_sizes[{name!r}]")
        if length < 0:
            raise call.error(f"output_sizes[{name!r}] is negative")
        settle(name, length, f"output_sizes has {length}")
    if missing := [name for name in names if name not in size]:
        raise call.error(
            f"no operand has the core axis {missing[0]!r}: "
            f"pass output_sizes={{{missing[0]!r}: its length}}"
        )
    return size


def _require_broadcasting(call: Call, inputs: Sequence[Term]) -> None:
    loops: list[Shape] = [
        shape[: len(shape) - len(term)]
        for shape, term in zip(call.shapes, inputs, strict=True)
    ]
    try:
        np.broadcast_shapes(*loops)
    except ValueError:
        raise call.error(
            "the axes before the core axes do not broadcast: they have the shapes "
            + " and ".join(map(str, loops))
        ) from None


def _dtypes(given: Any, count: int) -> list[np.dtype]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if len(listed) != count or any(each is None for each in listed):
        raise ValueError(
            f"apply_gufunc: the signature has {count} result(s), so output_dtypes must "
            f"give {count} dtype(s), not {given!r}"
        )
    dtypes = [build.native(each) for each in listed]
    if others := [dtype for dtype in dtypes if dtype.kind not in "biufc"]:
        raise TypeError(
            f"apply_gufunc: output_dtypes must be numeric or boolean, not {others[0]}"
        )
    return dtypes
