"""``grad`` and ``value_and_grad``, which trace a function on lazy arrays."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import wraps
from typing import Any

import dask.array as da
import numpy as np
from dask.utils import key_split

from contractile.api.array import Array, as_array
from contractile.api.contractions.arguments import as_integers
from contractile.api.gradients.backward import pull_back
from contractile.api.numpy.table import leaves, replaced
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.layers import LazyLayer
from contractile.dask_interop.lazy import derived, least
from contractile.dask_interop.operands import Blocks
from contractile.ir import Load, Node, build, in_order, tracing

Function = Callable[..., Any]


def grad(
    f: Function, argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Function:
    """Make a function that gives the gradient of ``f``, as lazy arrays.

    It is `value_and_grad` without the value. With ``has_aux`` the new function returns
    ``(gradient, aux)``.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.grad(lambda x: (x**3).sum())(ct.asarray([1.0, 2.0])).compute()
    array([ 3., 12.])
    >>> float(ct.grad(ct.grad(lambda x: x**3))(2.0))
    12.0
    """
    both = value_and_grad(f, argnums, has_aux=has_aux)

    @wraps(f)
    def gradient(*arguments: Any, **keywords: Any) -> Any:
        value, gradients = both(*arguments, **keywords)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    f: Function, argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Function:
    """Make a function that gives ``f``'s value and its gradient, as lazy arrays.

    Compute them together, and they share their passes over the data.

    Parameters
    ----------
    f
        A function written on lazy arrays, which returns a real scalar.
    argnums
        The position of the argument to differentiate by, or several, which give a
        tuple of gradients. Such an argument is an array of floats, or nested tuples,
        lists and dictionaries of them, and its gradient has the same form.
    has_aux
        Whether ``f`` returns a pair, of the scalar and anything else. The new function
        then returns ``((value, aux), gradient)``.

    Examples
    --------
    >>> import numpy as np
    >>> import contractile as ct
    >>> x = ct.asarray([[1.0, 0.0], [1.0, 2.0]])
    >>> both = ct.value_and_grad(lambda w: ((x @ w) ** 2).sum())
    >>> value, gradient = ct.compute(*both(np.ones(2)))
    >>> float(value), gradient.tolist()
    (10.0, [8.0, 12.0])
    """
    if not callable(f):
        raise TypeError(f"grad: f must be callable, not {type(f).__name__}")
    numbers = as_integers(argnums, "grad: argnums")

    @wraps(f)
    def both(*arguments: Any, **keywords: Any) -> Any:
        trace, given = _Trace(), list(arguments)
        positions = _positions(numbers, len(given))
        marked = [trace.marked(given[n], f"grad: argument {n}") for n in positions]
        for position, variables in zip(positions, marked, strict=True):
            given[position] = replaced(variables, as_array)
        returned = f(*given, **keywords)
        if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise TypeError("grad: with has_aux=True, f must return a pair")
        loss = _as_loss(returned[0] if has_aux else returned)
        gradients = trace.gradients(loss, tuple(marked))
        value = (loss, returned[1]) if has_aux else loss
        return trace.finished((value, gradients if np.ndim(argnums) else gradients[0]))

    return both


class _Trace:
    """Holds the variables of one call of a differentiated function."""

    def __init__(self) -> None:
        self._variables: list[Node] = []

    def marked(self, argument: Any, what: str) -> Any:
        """Return the argument with the `Lazy` of a new variable for each array."""

        def mark(value: Any) -> Lazy:
            lazy = as_lazy(value, what, check="all")
            if (node := lazy.node).dtype.kind != "f":
                raise TypeError(
                    f"{what} has dtype {node.dtype}, but must hold real floating-point "
                    "numbers"
                )
            self._variables.append(variable := tracing.variable(node))
            return derived("variable", variable, lazy.chunking, lazy.memory)

        return replaced(argument, mark)

    def gradients(self, loss: Lazy, marked: Any) -> Any:
        """Return the marked arguments with each variable's gradient in its place."""
        _refuse_dask(loss.node, self._variables)
        seed = build.full((), 1, loss.node.dtype)
        found = pull_back(loss.node, seed, self._variables)
        gradients = dict(zip(self._variables, found, strict=True))
        return replaced(
            marked,
            lambda x: derived(
                "grad", gradients[x.node], x.chunking, least([x.memory, loss.memory])
            ),
        )

    def finished(self, results: Any) -> Any:
        """Return the results as arrays that no longer depend on the variables."""
        results = replaced(
            results,
            lambda x: as_lazy(x, "grad: a result") if isinstance(x, da.Array) else x,
        )
        nodes = [x.node for x in leaves(results) if isinstance(x, Lazy)]
        plain = iter(tracing.without(nodes, set(self._variables)))

        def array(x: Lazy) -> Array:
            chunking = None if x.planned else x.chunking
            return as_array(derived("grad", next(plain), chunking, x.memory))

        return replaced(results, lambda x: array(x) if isinstance(x, Lazy) else x)


def _positions(numbers: Sequence[int], count: int) -> list[int]:
    if outside := [n for n in numbers if not -count <= n < count]:
        raise TypeError(
            f"grad: argnums has {outside[0]}, but the function was called with "
            f"{count} positional argument(s)"
        )
    positions = [n % count for n in numbers]
    if len(set(positions)) < len(positions):
        raise ValueError(f"grad: argnums {numbers} names an argument twice")
    return positions


def _as_loss(value: Any) -> Lazy:
    if isinstance(value, tuple | list | dict):
        raise TypeError(
            f"grad: f returned a {type(value).__name__}, but must return a scalar; "
            "has_aux=True allows a second result"
        )
    lazy = as_lazy(value, "grad: the result of f")
    if lazy.node.ndim or lazy.node.dtype.kind != "f":
        raise TypeError(
            f"grad: f returned shape {lazy.shape} and dtype {lazy.node.dtype}, but "
            "must return a real floating-point scalar"
        )
    return lazy


def _refuse_dask(loss: Node, variables: Collection[Node]) -> None:
    """Raise if the loss reads floats that Dask makes from a variable."""
    for node in in_order([loss]):
        if not (isinstance(node, Load) and isinstance(node.origin, Blocks)):
            continue
        layers = node.origin.graph.layers
        beneath = [x.node for x in layers.values() if isinstance(x, LazyLayer)]
        if set(variables).intersection(in_order(beneath)):
            theirs = (k for k, x in layers.items() if not isinstance(x, LazyLayer))
            names = ", ".join(dict.fromkeys(map(key_split, theirs)))
            raise tracing.NoGradientError(f"what is left to Dask ({names})")
