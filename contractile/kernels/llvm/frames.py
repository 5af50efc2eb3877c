"""The calling convention of generated functions.

Each takes one array of 64-bit integers: a flag, its arrays' addresses, and then
whatever else it needs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count

from contractile.kernels.llvm.vectors import Code, Integer
from contractile.kernels.processor import Processor


class Frame(Code):
    """Builds the code of one function, and loads its arguments in order."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers = count()

    def argument(self, kind: str = "i64") -> str:
        """Load the function's next argument."""
        return self.load(kind, self.at("%given", 8 * next(self._numbers)))

    def arguments(self, number: int, kind: str = "i64") -> list[str]:
        return [self.argument(kind) for _ in range(number)]

    @contextmanager
    def stack(self, addresses: Sequence[str], depth: int) -> Iterator[list[str]]:
        """Emit nested loops, each of which reads its length and the arrays' strides."""
        loops = [self.arguments(1 + len(addresses)) for _ in range(depth)]
        at = list(addresses)
        with ExitStack() as opened:
            for length, *strides in loops:
                index = opened.enter_context(self.loop(length))
                at = [self.along(*x, index) for x in zip(at, strides, strict=True)]
            yield at

    def along(self, address: str, stride: Integer, index: Integer) -> str:
        return self.at(address, self.integer("mul", index, stride))

    def text(self, processor: Processor) -> str:
        bits = 8 * processor.register_bytes
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        header = f"define void @LOOP(ptr %given) noinline nounwind {widths} {{"
        lines = [
            header,
            *self.entry,
            *self.lines,
            "ret void",
            "}",
            *self.declarations,
        ]
        return "\n".join(lines)


def stacked(shape: Sequence[int], *strides: Sequence[int]) -> list[int]:
    """Return the arguments that the loops of ``Frame.stack`` read."""
    return [x for loop in zip(shape, *strides, strict=True) for x in loop]
