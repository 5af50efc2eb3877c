"""The sizes past which a job is refused at once. docs/limits.md lists them."""

from __future__ import annotations

OPERANDS = 10_000
LABELS = 40_000
AXES = 48
"""The most axes longer than 1 in one step. NumPy's einsum has only 52 labels."""
SEARCHED_OPERANDS = 16
"""The most operands for a strategy that tries every contraction order."""
SEARCH_SECONDS = 1.5
"""The time limit of a strategy whose time can grow exponentially with the operands."""
NODES = 200_000
BLOCKS = 2_000_000


def require(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} are past the limit of {limit:,}: {remedy}")
