"""A contraction that is planned once and called many times."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from contractile.api.contractions import dtypes
from contractile.api.contractions.arguments import Memory
from contractile.dask_interop.inputs import from_node
from contractile.driver.eager import paired
from contractile.driver.executable import Executable
from contractile.driver.in_memory import InMemory
from contractile.driver.job import Job
from contractile.driver.out_arrays import check_out
from contractile.driver.shape_plans import checked_shape
from contractile.ir import Node, build, in_order
from contractile.ir.ops.parameter import parameter
from contractile.ir.passes.pipeline import rewrite
from contractile.ir.signatures import exchanged
from contractile.notation import from_subscripts
from contractile.partition import find_paths
from contractile.partition.plan_cache import Recent
from contractile.scheduler_config.resources import local_resources

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_MOST_LAYOUTS = 16
# Products of constants are kept up to this share of the budget.
_CONSTANT_SHARE = 0.25


def expression(
    subscripts: str,
    *shapes: Any,
    dtype: DTypeLike = "float64",
    memory: Memory = None,
    constants: Iterable[int] | None = None,
) -> Expression:
    """Plan a contraction once, to call it with NumPy arrays many times.

    Parameters
    ----------
    subscripts, *shapes
        As for ``einsum``, with each operand's shape in its place.
    dtype
        The dtype of the operands and of the result.
    memory
        The budget of each call, such as ``"2GB"``.
    constants
        The positions at which an array is given in place of a shape. It is copied,
        and calls leave it out. Steps among constants are done here.

    Returns
    -------
    A function of the other operands, and of ``out=``, that gives a C-ordered array.
    It runs on this process's threads. Threads can share it, and it can be pickled.

    Examples
    --------
    >>> import numpy as np
    >>> import contractile as ct
    >>> doubled = ct.expression("ij,j->i", 2 * np.eye(2), (2,), constants=[0])
    >>> doubled(np.array([3.0, 4.0]))
    array([6., 8.])
    """
    kind = dtypes.result_dtype(
        "expression", {}, np.float64 if dtype is None else dtype, None
    )
    positions = [] if constants is None else list(constants)
    for n in positions:
        if not isinstance(n, int | np.integer) or not 0 <= n < len(shapes):
            raise ValueError(
                f"expression: constants must be positions among the {len(shapes)} "
                f"operands, counted from 0, but holds {n!r}"
            )
    operands = [
        _constant(x, n, kind) if n in positions else checked_shape(x, n, "expression")
        for n, x in enumerate(shapes)
    ]
    return Expression(subscripts, operands, kind, memory)


class Expression:
    """Made by ``expression``. ``operands`` are shapes, and arrays that it owns."""

    def __init__(
        self, subscripts: str, operands: Sequence[Any], dtype: np.dtype, memory: Memory
    ) -> None:
        self._given = subscripts, operands, dtype, memory
        self._dtype, self._memory = dtype, memory
        try:
            self._resources = local_resources(memory)
        except ValueError as error:
            raise ValueError(f"expression: {error}") from None
        variable = [n for n, x in enumerate(operands) if isinstance(x, tuple)]
        self._parameters = {
            position: parameter(number, operands[position], dtype)
            for number, position in enumerate(variable)
        }
        """The node of each operand that is not constant, by its position."""
        self._wanted = [(np.ndarray, operands[n], dtype) for n in variable]
        nodes = [
            self._parameters.get(n) or build.load(x) for n, x in enumerate(operands)
        ]
        shapes = [x.shape for x in nodes]
        contraction = from_subscripts(subscripts, shapes, dtype, "expression")
        root = build.contract(contraction, nodes, find_paths(contraction, "auto"))
        (steps,) = paired(rewrite([root]))
        if found := self._constant_steps(steps):
            values = map(build.load, Executable(self._job(found)).run())
            (root,) = exchanged([steps], dict(zip(found, values, strict=True)))
        self._shape, plans = root.shape, Recent(_MOST_LAYOUTS)
        self._executable = Executable(self._job([root]), plans, threaded_blas=True)

    def __call__(self, *operands: Any, out: np.ndarray | None = None) -> np.ndarray:
        try:
            usual = [(type(x), x.shape, x.dtype) for x in operands] == self._wanted
        except AttributeError:
            usual = False
        arrays = operands if usual else self._checked(operands)
        if out is None:
            return self._executable.run(arrays)[0]
        check_out(out, self._shape, self._dtype, "expression: out")
        (result,) = self._executable.run(arrays, InMemory([out]))
        if result is not out:
            np.copyto(out, result)
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        """It is planned again, for the machine that it arrives on."""
        return Expression, self._given

    def __repr__(self) -> str:
        shapes = ", ".join(str(x.shape) for x in self._parameters.values())
        return f"<expression {self._given[0]!r} of {self._dtype} operands {shapes}>"

    def _job(self, roots: Sequence[Node]) -> Job:
        lazies = list(map(from_node, roots))
        return Job("expression", lazies, self._memory, self._resources)

    def _constant_steps(self, root: Node) -> list[Node]:
        """Return the uppermost steps among constants whose results fit the budget."""
        variable = set[Node](self._parameters.values())
        for node in (nodes := in_order([root])):
            if not variable.isdisjoint(node.operands):
                variable.add(node)
        found, needed = [], {root}
        room = _CONSTANT_SHARE * self._resources.memory
        for node in reversed(nodes):
            if node not in needed:
                continue
            is_free = node.is_view or not node.operands
            if node in variable or is_free or node.nbytes > room:
                needed.update(node.operands)
            else:
                found.append(node)
                room -= node.nbytes
        return found

    def _checked(self, operands: Sequence[Any]) -> list[np.ndarray]:
        if len(operands) != len(self._parameters):
            positions = ", ".join(map(str, self._parameters)) or "none"
            raise TypeError(
                f"expression {self._given[0]!r}: needs an array for each operand that "
                f"is not constant ({positions}), but got {len(operands)}"
            )
        arrays = []
        for (n, node), value in zip(self._parameters.items(), operands, strict=True):
            what = f"expression {self._given[0]!r}: operand {n}"
            arrays.append(array := _in_memory(value, what))
            if array.shape != node.shape:
                raise ValueError(
                    f"{what} has shape {array.shape}, but was planned as {node.shape}"
                )
            if not np.can_cast(array.dtype, self._dtype, "equiv"):
                raise TypeError(
                    f"{what} has dtype {array.dtype}, but was planned as "
                    f"{self._dtype}: convert it with astype, or plan with dtype="
                )
        return arrays


def _in_memory(value: Any, what: str) -> np.ndarray:
    known = np.ndarray | np.generic | list | tuple | int | float | complex
    if not isinstance(value, known) or isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{what} must be a plain NumPy array, not {type(value).__name__}"
        )
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{what} is not an array: {error}") from None


def _constant(value: Any, position: int, dtype: np.dtype) -> np.ndarray:
    """Copy a constant, since a later change would reach only some of its uses."""
    name = f"operand {position}"
    if isinstance(value, tuple):
        raise TypeError(
            f"expression: {name} is constant, so give its array, not {value}"
        )
    array = _in_memory(value, f"expression: {name}")
    dtypes.result_dtype("expression", {name: array.dtype}, dtype, None)
    return np.array(array, dtype, order="C")
