"""A product of several sparse factors, as nested products of one each."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from contractile.contraction import Contraction, Term
from contractile.ir import Load, Node, build, in_order
from contractile.partition import find_paths
from contractile.worker.sparse_arrays import ScipySource


class _Factor(NamedTuple):
    node: Node
    term: Term
    conjugate: bool = False


def nested(contraction: Contraction, operands: Sequence[Node], operation: str) -> Node:
    """Build a product of several sparse factors as steps with one sparse factor each.

    Each step turns absent entries into zeros, which a later NaN or infinity would turn
    into NaN. So the first step takes all the dense factors, and any sparse one that
    stores a NaN or an infinity. After that, the step with the smallest result goes
    first.
    """
    pairs = enumerate(zip(operands, contraction.inputs, strict=True))
    factors = [_Factor(*pair, n in contraction.conjugate) for n, pair in pairs]
    waiting = [x for x in factors if x.node.is_sparse]
    ready = [
        x._replace(node=build.cast(x.node, contraction.dtype))
        for x in factors
        if not x.node.is_sparse
    ]
    first = [n for n, x in enumerate(waiting) if not _is_finite(x.node)]
    if len(first) > 1:
        raise ValueError(
            f"{len(first)} sparse operands store a NaN or an infinity, but only one "
            "may: the other's absent entries would meet them"
        )
    while waiting:
        steps = {
            n: _step(contraction, ready, waiting, n)
            for n in first or range(len(waiting))
        }
        chosen = min(steps, key=lambda n: prod(steps[n].shape))
        step, nodes = steps[chosen], [x.node for x in (*ready, waiting.pop(chosen))]
        made = build.contract(step, nodes, find_paths(step, "auto"), operation)
        ready, first = [_Factor(made, step.output)], []
    return build.cast(ready[0].node, contraction.dtype)


def _step(
    whole: Contraction, ready: list[_Factor], waiting: list[_Factor], chosen: int
) -> Contraction:
    taken, later = [*ready, waiting[chosen]], waiting[:chosen] + waiting[chosen + 1 :]
    here = [label for x in taken for label in x.term]
    output = whole.output
    if later:
        needed = dict.fromkeys([*output, *(label for x in later for label in x.term)])
        output = tuple(label for label in needed if label in here)
    return Contraction(
        tuple(x.term for x in taken),
        output,
        tuple(x for x in whole.sizes if x[0] in here or x[0] in output),
        whole.work_dtype,
        frozenset(n for n, x in enumerate(taken) if x.conjugate),
    )


def _is_finite(sparse: Node) -> bool:
    """Tell whether the arrays in memory beneath a node are finite. No file is read."""
    origins = (x.origin for x in in_order([sparse]) if isinstance(x, Load))
    return all(
        np.isfinite(x.matrix.data).all() for x in origins if isinstance(x, ScipySource)
    )
