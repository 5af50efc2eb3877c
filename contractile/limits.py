"""The sizes past which a job is refused at once. docs/limits.md lists them."""

from __future__ import annotations

OPERANDS = 10_000
LABELS = 40_000
AXES = 48
"""Of those longer than 1 in one step. NumPy's einsum has 52 labels."""
SEARCHED_OPERANDS = 16
"""For a strategy that tries every order."""
SEARCH_SECONDS = 1.5
"""For a strategy whose time can grow exponentially with the operands."""
NODES = 200_000
BLOCKS = 2_000_000


def require(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} are past the limit of {limit:,}: {remedy}")
