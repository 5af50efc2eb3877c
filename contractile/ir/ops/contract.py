"""The node for sums of products, as einsum states them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from contractile.contraction import Contraction, Label, Path, Shape
from contractile.ir.labels import Labels
from contractile.ir.ops.base import Describe, Node


@dataclass(frozen=True, eq=False, repr=False)
class Contract(Node):
    """A contraction. Each operand is first cast to the contraction's dtype."""

    contraction: Contraction
    paths: tuple[Path, ...]
    """The orders of pairwise steps to choose from."""
    operation: str = "einsum"
    """The function that the user called, for messages and the names of tasks."""

    has_labels = True
    reduces = True
    may_hold_data = False

    def facts(self) -> Hashable:
        return self.contraction, self.paths, self.operation

    def digest_facts(self, describe: Describe) -> Any:
        stated = self.contraction
        terms = (*stated.inputs, stated.output, (stated.component,))
        number = {x: n for n, x in enumerate(dict.fromkeys(sum(terms, ())))}
        numbered = [[number[label] for label in term] for term in terms]
        return "contract", numbered, sorted(stated.conjugate)

    def evaluate(self, *operands: np.ndarray) -> Any:
        stated = self.contraction
        number = {label: n for n, label in enumerate(stated.size)}
        arrays = [x.astype(stated.dtype).astype(stated.work_dtype) for x in operands]
        arguments: list[Any] = []
        for n, (array, term) in enumerate(zip(arrays, stated.inputs, strict=True)):
            arguments += [
                array.conj() if n in stated.conjugate else array,
                [number[label] for label in term],
            ]
        output = [number[x] for x in stated.output if stated.size[x] != 1]
        if stated.component is not None:
            i, j = number[stated.component], len(number)
            arguments[3] = [j if n == i else n for n in arguments[3]]
            rest = [n for n in output if n != i]
            outer = np.einsum(*arguments, [i, j, *rest])
            crossed = outer[[1, 2, 0], [2, 0, 1]] - outer[[2, 0, 1], [1, 2, 0]]
            return np.moveaxis(crossed, 0, output.index(i)).reshape(self.shape)
        return np.einsum(*arguments, output).reshape(self.shape)

    def text(self, operands: Sequence[str]) -> str:
        stated = self.contraction
        given = (
            f"conj({name})" if n in stated.conjugate else name
            for n, name in enumerate(operands)
        )
        return f"contract({', '.join(given)}) as {stated}"

    def labels(self) -> Labels:
        stated = self.contraction
        whole = () if stated.component is None else (stated.component,)
        return Labels(stated.inputs, stated.output, stated.size, whole)

    def resized(self, operands: Sequence[Node], size: Mapping[Label, int]) -> Node:
        sizes = tuple((label, size[label]) for label in self.contraction.size)
        stated = replace(self.contraction, sizes=sizes)
        operands = tuple(operands)
        return replace(self, shape=stated.shape, operands=operands, contraction=stated)

    def split(self, operands: Sequence[Node], factors: Mapping[Label, Shape]) -> Node:
        names = {
            x: tuple(f"{x}.{n}" for n in range(len(lengths)))
            if len(lengths) > 1
            else (x,)
            for x, lengths in factors.items()
        }
        stated = self.contraction
        split = replace(
            stated,
            inputs=tuple(sum((names[x] for x in term), ()) for term in stated.inputs),
            output=sum((names[x] for x in stated.output), ()),
            sizes=tuple(
                pair for x in factors for pair in zip(names[x], factors[x], strict=True)
            ),
            unroll=stated.unroll and names[stated.unroll][0],
            batch_limit=None,
        )
        return contract(split, operands, self.paths, self.operation)

    def combining_ufunc(self) -> np.ufunc | None:
        return None if self.dtype == np.float16 else np.add

    def value_of_nothing(self) -> Any:
        return 0


def contract(
    contraction: Contraction,
    operands: Sequence[Node],
    paths: tuple[Path, ...] = (((0, 1),),),
    operation: str = "einsum",
) -> Node:
    shape, dtype = contraction.shape, contraction.dtype
    return Contract(shape, dtype, tuple(operands), contraction, paths, operation)
