"""What every operation does between its arguments and its lazy result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from contractile.contraction import Contraction, Term
from contractile.graph import as_operand, lazy_result
from contractile.notation import describe_axis, from_terms, spare_labels
from contractile.operations import dtypes

if TYPE_CHECKING:
    from dask.array import Array
    from numpy.typing import DTypeLike

    from contractile.operations.arguments import Memory


class Call:
    """The operands of one call, under the names that its errors give them."""

    def __init__(
        self,
        operation: str,
        values: Mapping[str, object],
        dtype: DTypeLike | None,
        casting: dtypes.Casting | None = None,
    ) -> None:
        self.operation = operation
        self.names = list(values)
        self.operands = [
            as_operand(value, f"{operation}: {name}") for name, value in values.items()
        ]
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
        """The flagged positions where conjugating would change something."""
        return frozenset(
            position
            for position, flag in enumerate(flags)
            if flag and self.operands[position].dtype.kind == "c"
        )

    def state(self, terms: Sequence[Term], output: Term) -> Contraction:
        """The product of all operands, whose axes of length 1 broadcast."""
        try:
            return from_terms(terms, output, self.shapes, self.dtype, self.names)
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
        """The lazy result over all operands, or over those at ``positions``."""
        operands = self.operands
        if positions is not None:
            operands = [operands[position] for position in positions]
        result = lazy_result(
            self.operation,
            contraction,
            operands,
            memory=memory,
            chunks=chunks,
            optimize=optimize,
        )
        if self._may_warn and dtypes.wraps_easily(contraction):
            self._may_warn = False
            dtypes.warn_of_wrapping(self.operation, contraction.dtype)
        return result


def numbered(*values: object) -> dict[str, object]:
    """Names for operands that are told apart by position alone."""
    return {f"operand {position}": value for position, value in enumerate(values)}


def batch_labels(count: int) -> Term:
    """``b``, ``c``, ...: clear of the letters that stand for matrices and features."""
    return spare_labels(count, taken="aijko")


def last(count: int, labels: Term) -> Term:
    """The labels of an operand that is aligned at its last axis, as in NumPy."""
    return labels[len(labels) - count :]
