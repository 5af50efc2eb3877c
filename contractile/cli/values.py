"""The values of flags, read as people type them."""

from __future__ import annotations

import json
import re
from argparse import ArgumentTypeError

import numpy as np


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def dtype(text: str) -> np.dtype:
    try:
        return np.dtype(text)
    except (TypeError, ValueError, SyntaxError):
        raise ArgumentTypeError(
            f"{text!r} is not a NumPy dtype; try float32, float64 or int64"
        ) from None


def axis_list(text: str) -> list[int]:
    """Read axes, with or without brackets.

    >>> axis_list("1,-2"), axis_list("[1, -2]"), axis_list("")
    ([1, -2], [1, -2], [])
    """
    bare = re.sub(r"^[\[(](.*)[\])]$", r"\1", text.strip())
    try:
        return [int(word) for word in bare.replace(",", " ").split()]
    except ValueError:
        raise ArgumentTypeError(
            f"expected axes such as 1,2 or '' for none, not {text!r}"
        ) from None


def sides(text: str) -> int | list[int]:
    """Read the sides of a chunk: one length for all axes, or one for each.

    >>> sides("512"), sides("100,-1"), sides("64x32")
    (512, [100, -1], [64, 32])
    """
    try:
        lengths = axis_list(text.replace("x", ","))
    except ArgumentTypeError:
        raise ArgumentTypeError(
            f"expected lengths such as 512 or 100,-1, not {text!r}"
        ) from None
    return lengths[0] if len(lengths) == 1 else lengths


def axis_pairs(text: str) -> int | list[list[int]]:
    """Read tensordot's ``axes``: a count, or the axes of each input.

    >>> axis_pairs("2"), axis_pairs("1,2:0,1"), axis_pairs("[[1], [0]]")
    (2, [[1, 2], [0, 1]], [[1], [0]])
    """
    if text.count(":") == 1:
        return [axis_list(side) for side in text.split(":")]
    try:
        value = json.loads(text.replace("(", "[").replace(")", "]").replace(",]", "]"))
    except ValueError:
        value = None
    if type(value) is int:
        return value
    if isinstance(value, list) and len(value) == 2:
        return [axis_list(str(side)) for side in value]
    raise ArgumentTypeError(
        f"expected a count such as 2, or each input's axes such as 1,2:0,1 or "
        f"'[[1,2],[0,1]]', not {text!r}"
    )


def subscripts(text: str) -> str:
    if text.endswith("-"):
        raise ArgumentTypeError(
            f"{text!r} ends in '-': the shell took the '>' of '->' as a redirection "
            "(and made a file named after what follows it). Quote the subscripts, as "
            "in 'ik,kj->ij'"
        )
    return text.strip()


def order(text: str) -> str | bool:
    return {"true": True, "false": False}.get(text.lower(), text)
