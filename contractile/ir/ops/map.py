"""The node for elementwise functions, casts among them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from contractile.contraction import Label, Shape
from contractile.ir.calls import Call, Slot, astype, scalar_digest
from contractile.ir.labels import UNIT, Labels, axis_labels
from contractile.ir.ops.base import Describe, Node, native
from contractile.ir.ops.reshape import reshape


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """An elementwise function of operands that broadcast as in NumPy."""

    call: Call

    has_labels = True
    is_elementwise = True
    recompute_limit = 16

    def facts(self) -> Hashable:
        return self.call

    def digest_facts(self, describe: Describe) -> Any:
        name = self.call.known_name or describe(self)
        keywords = [(key, scalar_digest(value)) for key, value in self.call.keywords]
        return "map", name, list(map(scalar_digest, self.call.arguments)), keywords

    def evaluate(self, *operands: np.ndarray) -> Any:
        return self.call(operands)

    def text(self, operands: Sequence[str]) -> str:
        return self.call.text(operands)

    def labels(self) -> Labels:
        output = axis_labels(self.ndim)
        size = dict(zip(output, self.shape, strict=True))
        inputs = []
        for operand in self.operands:
            pairs = zip(output[self.ndim - operand.ndim :], operand.shape, strict=True)
            inputs.append(tuple(x if n == size[x] else UNIT for x, n in pairs))
        return Labels(tuple(inputs), output, size | {UNIT: 1})

    @property
    def may_hold_data(self) -> bool:
        return not self.call.is_stateless

    @property
    def function_call(self) -> Call:
        return self.call

    def split(self, operands: Sequence[Node], factors: Mapping[Label, Shape]) -> Node:
        labels = self.labels()
        aligned = []
        for operand, term in zip(operands, labels.inputs, strict=True):
            # An axis that broadcasts becomes one unit axis for each new axis.
            pairs = zip(term, labels.output[self.ndim - len(term) :], strict=True)
            lengths = (
                factors[x] if x == y else (1,) * len(factors[y]) for x, y in pairs
            )
            aligned.append(reshape(operand, sum(lengths, ())))
        shape = sum((factors[x] for x in labels.output), ())
        return replace(self, shape=shape, operands=tuple(aligned))


def elementwise(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Node:
    """Map a function over nodes and scalars. A trial call gives the dtype or error."""
    operands = tuple(dict.fromkeys(x for x in arguments if isinstance(x, Node)))
    given = (Slot(operands.index(x)) if isinstance(x, Node) else x for x in arguments)
    call = Call(function, tuple(given), tuple(sorted(keywords.items())))
    shapes = {x.shape for x in operands}
    shape = (
        shapes.pop()
        if len(shapes) == 1
        else np.broadcast_shapes(*(x.shape for x in operands))
    )
    trial = _dtype_of_ufunc if isinstance(function, np.ufunc) else _dtype_of
    return Map(shape, trial(call, *[x.dtype for x in operands]), operands, call)


def _dtype_of(call: Call, *dtypes: np.dtype) -> np.dtype:
    with np.errstate(all="ignore"):
        return native(call([np.ones(1, x) for x in dtypes]).dtype)


_dtype_of_ufunc = lru_cache(1024)(_dtype_of)


def cast(node: Node, dtype: DTypeLike) -> Node:
    if (dtype := native(dtype)) == node.dtype:
        return node
    return Map(node.shape, dtype, (node,), Call(astype, (Slot(0), dtype)))
