"""Writes programs and formulas as readable text, for debugging and logs."""

from __future__ import annotations

from collections.abc import Container, Sequence

from contractile.ir.formula import Formula
from contractile.ir.ops.base import Node
from contractile.ir.walking import in_order


def program_text(roots: Sequence[Node], inputs: Container[Node] = ()) -> str:
    """Write a program with one node on each line, each after its operands.

    Nodes in ``inputs`` are shown without what lies beneath them, so that one stage can
    be printed alone. The text of ``(x * 2).sum(0)`` is::

        %0: float64[3, 4] = load ndarray
        %1: float64[3, 4] = multiply(%0, 2)
        %2: float64[4] = sum of %1 over axes [0]
        return %2
    """
    names: dict[Node, str] = {}
    lines = []
    for node in in_order(roots, inputs):
        names[node] = f"%{len(names)}"
        expanded = node not in inputs or node in roots
        if expanded and all(x in names for x in node.operands):
            operation = node.text([names[x] for x in node.operands])
        else:
            operation = "input"
        lines.append(f"{names[node]}: {node.dtype}{list(node.shape)} = {operation}")
    return "\n".join([*lines, f"return {', '.join(names[x] for x in roots)}"])


def formula_text(formula: Formula, inputs: Sequence[str]) -> str:
    """Write a formula on one line, such as ``t0 = subtract(a, b); exp(t0)``."""
    names = [*inputs, *(f"t{n}" for n in range(len(formula.operations)))]
    calls = [operation.call.text(names) for operation in formula.operations]
    if not calls:
        return inputs[0]
    steps = [f"t{n} = {call}" for n, call in enumerate(calls[:-1])]
    return "; ".join([*steps, calls[-1]])
