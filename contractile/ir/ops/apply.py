"""The node for a function of whole core axes, as in a generalised ufunc.

A node is one array. So a function with several results becomes one node of bytes, in
which the results lie side by side, and a further node that takes out each of them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from contractile.contraction import Shape
from contractile.ir.calls import Call, Slot, scalar_digest
from contractile.ir.labels import UNIT, Labels, axis_labels
from contractile.ir.ops.base import Describe, Node
from contractile.ir.slice_functions import SliceFunction

F = TypeVar("F", bound=Callable[..., Any])

# The seconds for each element of the arguments and the result, where a function states
# none. They are set high enough that the planner avoids calling it twice.
_FUNCTION_SECONDS = 2e-8
# A function may use three times the bytes of its arguments and results. One more
# multiple is for the copies that convert its results.
_WORKSPACE_SHARES = 4


class Output(NamedTuple):
    """The shape and the dtype of an array: one result of a function for one position
    of the loop axes, or a stand-in for a slice of an operand."""

    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class _Costs(NamedTuple):
    workspace: Callable[..., float]
    seconds: Callable[..., float]
    takes_out: bool
    advice: str


_STATED: dict[Callable[..., Any], _Costs] = {}


def costs(
    *,
    workspace: Callable[..., float],
    seconds: Callable[..., float],
    takes_out: bool = False,
    advice: str = "",
) -> Callable[[F], F]:
    """State the memory and the time that one call of a function of ours takes.

    Both are functions of the same arguments as it, with an `Output` in place of each
    array. The workspace is all that the call allocates, in bytes, and so includes the
    arrays that it returns. With ``takes_out``, the function has one result, which it
    writes into its keyword argument ``out``, of any strides. ``advice`` says what to
    do if its core axes do not fit the budget.
    """

    def register(function: F) -> F:
        _STATED[function] = _Costs(workspace, seconds, takes_out, advice)
        return function

    return register


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Node):
    """A function of each operand's last axes, over the loop axes before those."""

    call: Call
    core_ranks: tuple[int, ...]
    """The number of core axes of each operand."""
    outputs: tuple[Output, ...]

    has_labels = True
    reduces = True

    def facts(self) -> Hashable:
        return self.call, self.core_ranks, self.outputs

    def digest_facts(self, describe: Describe) -> Any:
        name = self.call.known_name or describe(self)
        arguments = list(map(scalar_digest, self.call.arguments))
        keywords = [(key, scalar_digest(value)) for key, value in self.call.keywords]
        outputs = [(shape, dtype.name) for shape, dtype in self.outputs]
        return "apply", name, arguments, keywords, self.core_ranks, outputs

    def evaluate(self, *operands: np.ndarray) -> Any:
        result = np.empty(self.shape, self.dtype)
        self.slice_function().run(operands, [result], False)
        return result

    def text(self, operands: Sequence[str]) -> str:
        return f"apply {self.call.text(operands)}, core ranks {list(self.core_ranks)}"

    def labels(self) -> Labels:
        # Each core axis has a label of its own, since one that an operand had twice
        # would stand for its diagonal.
        output = axis_labels(self.ndim)
        size = dict(zip(output, self.shape, strict=True))
        loops = output[: self.ndim - len(_stored(self.outputs).shape)]
        inputs = []
        for operand, rank in zip(self.operands, self.core_ranks, strict=True):
            first = operand.ndim - rank
            pairs = zip(loops[len(loops) - first :], operand.shape, strict=False)
            term = [x if length == size[x] else UNIT for x, length in pairs]
            for length in operand.shape[first:]:
                term.append(axis_labels(len(size) + 1)[-1])
                size[term[-1]] = length
            inputs.append(tuple(term))
        whole = tuple(label for label in size if label not in loops)
        return Labels(tuple(inputs), output, size | {UNIT: 1}, whole)

    @property
    def points(self) -> int:
        return max(x.size for x in (self, *self.operands))

    @property
    def may_hold_data(self) -> bool:
        return not self.call.is_stateless

    @property
    def function_call(self) -> Call:
        return self.call

    def slice_function(self) -> SliceFunction:
        dtypes = tuple(x.dtype for x in (*self.operands, self))
        return _CoreFunction(self.call, self.outputs, dtypes)


def apply(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    core_ranks: Sequence[int],
    outputs: Sequence[Output],
    **keywords: Any,
) -> list[Node]:
    """Make a node for each result of a function of nodes and scalars.

    ``core_ranks`` has an entry for each node among the arguments. Their core axes are
    not empty, and their loop axes broadcast.
    """
    operands = tuple(x for x in arguments if isinstance(x, Node))
    slots = map(Slot, range(len(operands)))
    given = tuple(next(slots) if isinstance(x, Node) else x for x in arguments)
    call = Call(function, given, tuple(sorted(keywords.items())))
    pairs = zip(operands, core_ranks, strict=True)
    loops = np.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in pairs))
    core, dtype = _stored(outputs)
    node = Apply(loops + core, dtype, operands, call, tuple(core_ranks), tuple(outputs))
    if len(outputs) == 1:
        return [node]
    starts = accumulate((x.nbytes for x in outputs), initial=0)
    return [
        apply(unpacked, [node, start, output.dtype, *output.shape], [1], [output])[0]
        for start, output in zip(starts, outputs, strict=False)
    ]


@costs(workspace=lambda x, *_: x.nbytes, seconds=lambda x, *_: 1e-10 * x.size)
def unpacked(
    packed: np.ndarray, start: int, dtype: np.dtype, *shape: int
) -> np.ndarray:
    """Return the one of several results whose bytes begin at ``start``."""
    stop = start + Output(shape, dtype).nbytes
    values = np.ascontiguousarray(packed[..., start:stop]).view(dtype)
    return values.reshape(packed.shape[:-1] + shape)


def origin_of(node: Apply) -> tuple[Apply, int]:
    """Return the node that calls a result's function, and the result's number."""
    if node.call.function is not unpacked:
        return node, 0
    (packed,), start = node.operands, node.call.arguments[1]
    assert isinstance(packed, Apply)
    starts = accumulate((x.nbytes for x in packed.outputs), initial=0)
    return packed, list(starts).index(start)


def _stored(outputs: Sequence[Output]) -> Output:
    """Return the core shape and the dtype of the node that holds these results."""
    if len(outputs) == 1:
        return outputs[0]
    return Output((sum(x.nbytes for x in outputs),), np.dtype(np.uint8))


@dataclass(frozen=True)
class _CoreFunction(SliceFunction):
    call: Call
    outputs: tuple[Output, ...]
    dtypes: tuple[np.dtype, ...]
    """Of each operand, and last of the node."""

    @property
    def name(self) -> str:
        function = getattr(self.call.function, "func", self.call.function)  # partial
        return str(getattr(function, "__name__", type(function).__name__))

    @property
    def _stated(self) -> _Costs | None:
        # A user's function need not be hashable.
        return _STATED.get(self.call.function) if self.call.known_name else None

    @property
    def advice(self) -> str:
        return "" if self._stated is None else self._stated.advice

    def workspace_bytes(self, shapes: Sequence[Shape]) -> int:
        slices = list(map(Output, shapes, self.dtypes))
        if self._stated is None:
            return _WORKSPACE_SHARES * sum(x.nbytes for x in slices)
        packing = slices[-1].nbytes if len(self.outputs) > 1 else 0
        stated = replace(self.call, function=self._stated.workspace)
        return int(stated(slices)) + packing

    def seconds(self, shapes: Sequence[Shape]) -> float:
        if self._stated is None:
            return _FUNCTION_SECONDS * sum(map(prod, shapes))
        stated = replace(self.call, function=self._stated.seconds)
        return stated(list(map(Output, shapes, self.dtypes)))

    def run(
        self, operands: Sequence[np.ndarray], state: Sequence[np.ndarray], add: bool
    ) -> None:
        (out,) = state
        if self._stated is not None and self._stated.takes_out:
            self.call(operands, out=out)
            return
        returned = self.call(operands)
        if len(self.outputs) == 1:
            if isinstance(returned, tuple) and len(returned) == 1:
                (returned,) = returned
            out[...] = self._checked(returned, 0, out.shape, operands)
            return
        if not isinstance(returned, tuple | list) or len(returned) != len(self.outputs):
            raise self._miscounted(returned)
        loops, start = out.shape[:-1], 0
        for number, (core, dtype) in enumerate(self.outputs):
            values = self._checked(returned[number], number, loops + core, operands)
            rows = np.ascontiguousarray(values, dtype).reshape(*loops, prod(core))
            stop = start + self.outputs[number].nbytes
            out[..., start:stop], start = rows.view(np.uint8), stop

    def _checked(
        self, returned: Any, number: int, shape: Shape, operands: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Return one result as an array, if its shape and dtype are as declared."""
        if isinstance(returned, tuple):
            raise self._miscounted(returned)
        values, dtype = np.asarray(returned), self.outputs[number].dtype
        which = f"result {number}" if len(self.outputs) > 1 else "a result"
        start = f"apply_gufunc: {self.name} returned {which}"
        if np.ma.is_masked(returned):
            raise TypeError(f"{start} with masked values: fill them first")
        if values.shape != shape:
            given = " and ".join(str(x.shape) for x in operands)
            raise ValueError(
                f"{start} of shape {values.shape} for arguments of shape {given}, but "
                f"the signature calls for {shape}; the function must work on the last "
                "axes, and keep those before them"
            )
        rule: Any = "same_kind" if dtype.kind in "fc" else "safe"
        if not np.can_cast(values.dtype, dtype, rule):
            raise TypeError(
                f"{start} of dtype {values.dtype}, which {dtype} in output_dtypes "
                "cannot hold: change output_dtypes, or convert in the function"
            )
        return values

    def _miscounted(self, returned: Any) -> ValueError:
        count = len(returned) if isinstance(returned, tuple | list) else 1
        return ValueError(
            f"apply_gufunc: {self.name} returned {count} result(s), but the signature "
            f"has {len(self.outputs)}"
        )
