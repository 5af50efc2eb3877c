"""The steps that all operations share, from checking operands to the lazy result."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from contractile.api.array import Array, as_array
from contractile.api.contractions import dtypes
from contractile.api.contractions.sparse_factors import nested
from contractile.contraction import Contraction, Term
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.chunking import asked_chunks, cells_of
from contractile.dask_interop.lazy import Chunking, derived, least
from contractile.ir import Node, build
from contractile.notation import describe_axis, from_terms, spare_labels
from contractile.partition import find_paths
from contractile.scheduler_config import parse_memory

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from contractile.api.contractions.arguments import Memory


class Call:
    """Holds one call's operands, with the names that error messages use for them."""

    def __init__(
        self,
        operation: str,
        values: Mapping[str, object],
        dtype: DTypeLike | None,
        casting: dtypes.Casting | None = None,
    ) -> None:
        self.operation = operation
        self.names = list(values)
        self.lazies = _lazies(operation, values)
        self.operands = [lazy.node for lazy in self.lazies]
        self.shapes = [operand.shape for operand in self.operands]
        found = {name: self.operands[n].dtype for n, name in enumerate(self.names)}
        self.dtype = dtypes.result_dtype(operation, found, dtype, casting)
        self._may_warn = dtype is None

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.operation}: {problem}")

    def describe(self, position: int) -> str:
        return f"{self.names[position]}, shape {self.shapes[position]}"

    def rank(self, position: int) -> int:
        return len(self.shapes[position])

    def require_rank(self, position: int, least: int, remedy: str = "") -> None:
        if self.rank(position) < least:
            raise self.error(
                f"{self.describe(position)}, has rank {self.rank(position)}, "
                f"but needs at least {least}{remedy}"
            )

    def require_equal_ranks(self, first: int, second: int, remedy: str = "") -> None:
        if self.rank(first) != self.rank(second):
            raise self.error(
                f"the ranks differ: {self.describe(first)}, has rank "
                f"{self.rank(first)} but {self.describe(second)}, has rank "
                f"{self.rank(second)}{remedy}"
            )

    def require_equal(
        self,
        lengths: str,
        first: tuple[int, int],
        second: tuple[int, int],
        remedy: str = "",
    ) -> None:
        """Refuse two axes, each ``(operand, axis)``, whose lengths differ."""
        if self.shapes[first[0]][first[1]] != self.shapes[second[0]][second[1]]:
            one, other = (
                describe_axis(self.names[n], self.shapes[n], axis)
                for n, axis in (first, second)
            )
            raise self.error(f"the {lengths} differ: {one} but {other}{remedy}")

    def complex_among(self, flags: Sequence[bool]) -> frozenset[int]:
        """Return the positions of the flagged operands that are complex."""
        return frozenset(
            position
            for position, flag in enumerate(flags)
            if flag and self.operands[position].dtype.kind == "c"
        )

    def state(self, terms: Sequence[Term], output: Term) -> Contraction:
        """Build the `Contraction` of the first operands, one for each term.

        Axes of length 1 broadcast.
        """
        shapes = self.shapes[: len(terms)]
        try:
            return from_terms(terms, output, shapes, self.dtype, self.names)
        except ValueError as error:
            raise self.error(str(error)) from None

    def result(
        self,
        contraction: Contraction,
        memory: Memory,
        chunks: Any = None,
        *,
        optimize: Any = "auto",
        positions: Sequence[int] | None = None,
    ) -> Array:
        """Build the lazy result from all operands, or from those at ``positions``.

        An operand beyond the contraction's inputs is a bias, which is added.
        """
        operands = self.operands
        if positions is not None:
            operands = [operands[position] for position in positions]
        if len(operands) > len(contraction.inputs):
            node = self._biased(contraction, operands[:-1], operands[-1])
        else:
            node = self.contract(contraction, operands, optimize)
        result = self.finish(node, memory, chunks)
        if self._may_warn and dtypes.wraps_easily(contraction):
            self._may_warn = False
            dtypes.warn_of_wrapping(self.operation, contraction.dtype)
        return result

    def contract(
        self, contraction: Contraction, factors: Sequence[Node], optimize: Any = "auto"
    ) -> Node:
        try:
            paths = find_paths(contraction, optimize)
            if contraction.component is None and sum(x.is_sparse for x in factors) > 1:
                return nested(contraction, factors, self.operation)
        except ValueError as error:
            raise self.error(str(error)) from None
        return build.contract(contraction, factors, paths, self.operation)

    def finish(self, node: Node, memory: Memory, chunks: Any = None) -> Array:
        """Wrap a result's node in an `Array`, with the caller's budget and chunks."""
        chunking = cells = None
        try:
            budget = None if memory is None else parse_memory(memory)
            if chunks is not None:
                asked = asked_chunks(chunks, node.shape, node.dtype)
                chunking, cells = Chunking(lambda: asked), cells_of(asked)
        except ValueError as error:
            raise self.error(str(error)) from None
        budget = least([budget, *(lazy.memory for lazy in self.lazies)])
        return as_array(derived(self.operation, node, chunking, budget, cells))

    def _biased(
        self, contraction: Contraction, factors: Sequence[Node], bias: Node
    ) -> Node:
        dtype, work = contraction.dtype, contraction.work_dtype
        if work != dtype:  # Half precision is rounded once, after the bias is added.
            factors = [x if x.is_sparse else build.cast(x, dtype) for x in factors]
        product = self.contract(replace(contraction, dtype=work), factors)
        total = build.elementwise(np.add, product, build.cast(bias, dtype))
        return build.cast(total, dtype)


def _lazies(operation: str, values: Mapping[str, object]) -> list[Lazy]:
    """Convert operands to `Lazy`, opening a repeated object or path only once."""
    known: dict[Hashable, Lazy] = {}
    lazies = []
    for name, value in values.items():
        key = os.fspath(value) if isinstance(value, str | os.PathLike) else id(value)
        if key not in known:
            known[key] = as_lazy(value, f"{operation}: {name}", check="sample")
        lazies.append(known[key])
    return lazies


def numbered(*values: object) -> dict[str, object]:
    """Name operands by position, for error messages: "operand 0", "operand 1"."""
    return {f"operand {position}": value for position, value in enumerate(values)}


def batch_labels(count: int) -> Term:
    """Return batch labels ``b``, ``c``, ..., skipping matrix and feature labels."""
    return spare_labels(count, taken="aijko")


def last(count: int, labels: Term) -> Term:
    """Return the last ``count`` labels, since broadcasting aligns trailing axes."""
    return labels[len(labels) - count :]
