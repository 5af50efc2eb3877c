"""Turn subscripts and shapes into a Contraction."""

from __future__ import annotations

import itertools
import operator
import string
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from contractile.contraction import Contraction, Label, Shape, Term, equation

_ELLIPSIS = "..."
"""A placeholder in a term until the shapes tell how many axes it covers."""

_Place = tuple[int, int]
"""An operand's position and one of its axes."""


def from_subscripts(
    subscripts: str,
    shapes: Sequence[Shape],
    dtype: np.dtype,
    operation: str = "einsum",
) -> Contraction:
    """Parse ``np.einsum``'s subscripts. Error messages start with ``operation``."""
    if not isinstance(subscripts, str):
        raise TypeError(
            f"{operation}: subscripts must be a string such as 'ik,kj->ij', "
            f"not {type(subscripts).__name__}"
        )
    try:
        return _bind(*_parse(subscripts), shapes, dtype)
    except ValueError as error:
        raise ValueError(f"{operation} {subscripts!r}: {error}") from None


def from_sublists(
    sublists: Sequence[object],
    output: object | None,
    shapes: Sequence[Shape],
    dtype: np.dtype,
) -> Contraction:
    """Read ``np.einsum``'s interleaved form, whose labels are integers."""
    inputs = tuple(
        _sublist(sublist, f"operand {position}")
        for position, sublist in enumerate(sublists)
    )
    if output is None:
        kept = (_ELLIPSIS, *sorted(_occurring_once(inputs), key=int))
    else:
        kept = _sublist(output, "the output")
    try:
        _check_terms(inputs, kept)
        return _bind(inputs, kept, shapes, dtype)
    except ValueError as error:
        raise ValueError(f"einsum {equation(inputs, kept)!r}: {error}") from None


def from_terms(
    inputs: Sequence[Term],
    output: Term,
    shapes: Sequence[Shape],
    dtype: np.dtype,
    names: Sequence[str],
) -> Contraction:
    """Build a contraction from labels that the user never saw, so errors name axes.

    Axes of length 1 broadcast. A label in the output alone has length 1.
    """
    sizes, clash = _measure(inputs, shapes)
    if clash is not None:
        first, second = (describe_axis(names[n], shapes[n], axis) for n, axis in clash)
        raise ValueError(
            f"cannot broadcast: {first} but {second}; "
            "the lengths must be equal, or one of them 1"
        )
    return _assemble(inputs, output, shapes, sizes, dtype)


def describe_axis(name: str, shape: Shape, axis: int) -> str:
    return (
        f"axis {axis % len(shape)} of {name}, shape {shape}, has length {shape[axis]}"
    )


def spare_labels(count: int, taken: Container[Label] = ()) -> Term:
    """Return labels that are not taken: single letters for as long as they last."""
    return tuple(itertools.islice(_spares(taken), count))


def _spares(taken: Container[Label]) -> Iterator[Label]:
    numbered = (f"x{number}" for number in itertools.count())
    for label in itertools.chain(string.ascii_letters, numbered):
        if label not in taken:
            yield label


@lru_cache(maxsize=1024)
def _parse(subscripts: str) -> tuple[tuple[Term, ...], Term]:
    left, arrow, right = subscripts.partition("->")
    if "->" in right:
        raise ValueError("'->' may occur only once")
    if "," in right:
        raise ValueError("the output is one term, so it cannot hold a ','")
    inputs = tuple(_term(text) for text in left.split(","))
    output = _term(right) if arrow else (_ELLIPSIS, *sorted(_occurring_once(inputs)))
    _check_terms(inputs, output)
    return inputs, output


def _term(text: str) -> Term:
    before, ellipsis, after = text.partition(_ELLIPSIS)
    if ellipsis:
        return (*_term(before), _ELLIPSIS, *_term(after))
    return tuple(_letter(char) for char in text if char not in string.whitespace)


def _letter(char: str) -> Label:
    # opt_einsum and cotengra use any Unicode character once they run out of letters.
    if char.isalpha() or not char.isascii():
        return char
    if char == ".":
        raise ValueError("a '.' must be part of an ellipsis, '...'")
    if char in "->":
        raise ValueError(f"a {char!r} must be part of the arrow, '->'")
    raise ValueError(f"{char!r} is not a label; labels are letters")


def _sublist(sublist: object, owner: str) -> Term:
    problem = (
        f"einsum: the labels of {owner} must be a list of non-negative integers "
        "and at most one Ellipsis"
    )
    if not isinstance(sublist, list | tuple | range | np.ndarray):
        raise TypeError(f"{problem}, not {type(sublist).__name__}")
    try:
        term = tuple(
            _ELLIPSIS if item is ... else str(int(operator.index(item)))
            for item in sublist
        )
    except TypeError:
        raise TypeError(f"{problem}, not {sublist!r}") from None
    if any(label.startswith("-") for label in term):
        raise ValueError(f"{problem}, not {sublist!r}")
    return term


def _occurring_once(inputs: Iterable[Term]) -> list[Label]:
    counts = Counter(itertools.chain.from_iterable(inputs))
    return [label for label, n in counts.items() if n == 1 and label != _ELLIPSIS]


def _check_terms(inputs: Sequence[Term], output: Term) -> None:
    for position, term in enumerate(inputs):
        if term.count(_ELLIPSIS) > 1:
            raise ValueError(f"operand {position} has more than one ellipsis")
    known = {_ELLIPSIS}.union(*inputs)
    for label, count in Counter(output).items():
        if count > 1:
            raise ValueError(f"{label!r} occurs {count} times in the output")
        if label not in known:
            raise ValueError(f"output label {label!r} is in no operand")


def _bind(
    inputs: Sequence[Term], output: Term, shapes: Sequence[Shape], dtype: np.dtype
) -> Contraction:
    """Match the user's terms to the shapes, expanding ellipses and checking lengths."""
    if len(inputs) != len(shapes):
        raise ValueError(
            f"the subscripts describe {_count(len(inputs), 'operand')}, "
            f"but the call has {len(shapes)}"
        )
    shapes = [tuple(shape) for shape in shapes]
    widths = [_ellipsis_width(n, inputs[n], shape) for n, shape in enumerate(shapes)]
    covered = spare_labels(max(widths), set().union(*inputs))
    inputs = [
        _expand(term, covered[len(covered) - width :])
        for term, width in zip(inputs, widths, strict=True)
    ]
    _check_diagonals(inputs, shapes)
    sizes, clash = _measure(inputs, shapes)
    if clash is not None:
        raise ValueError(_describe_clash(clash, inputs, shapes, covered))
    return _assemble(inputs, _expand(output, covered), shapes, sizes, dtype)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _ellipsis_width(position: int, term: Term, shape: Shape) -> int:
    has_ellipsis = _ELLIPSIS in term
    named = len(term) - has_ellipsis
    width = len(shape) - named
    if width < 0 or (width > 0 and not has_ellipsis):
        remedy = "; label every axis, or add '...'" if width > 0 else ""
        raise ValueError(
            f"operand {position}, shape {shape}, has rank {len(shape)}, "
            f"but its term has {_count(named, 'label')}{remedy}"
        )
    return width


def _expand(term: Term, covered: Term) -> Term:
    if _ELLIPSIS not in term:
        return term
    at = term.index(_ELLIPSIS)
    return (*term[:at], *covered, *term[at + 1 :])


def _check_diagonals(inputs: Sequence[Term], shapes: Sequence[Shape]) -> None:
    for position, (term, shape) in enumerate(zip(inputs, shapes, strict=True)):
        seen: dict[Label, int] = {}
        for label, length in zip(term, shape, strict=True):
            if seen.setdefault(label, length) != length:
                raise ValueError(
                    f"label {label!r} takes a diagonal of operand {position}, shape "
                    f"{shape}, but its axes have lengths {seen[label]} and {length}"
                )


def _measure(
    inputs: Sequence[Term], shapes: Sequence[Shape]
) -> tuple[dict[Label, int], tuple[_Place, _Place] | None]:
    """Return each label's length, and the first two axes that clash, if any do."""
    sizes: dict[Label, int] = {}
    places: dict[Label, _Place] = {}
    for position, (term, shape) in enumerate(zip(inputs, shapes, strict=True)):
        for axis, (label, length) in enumerate(zip(term, shape, strict=True)):
            if sizes.get(label, 1) == 1:
                sizes[label], places[label] = length, (position, axis)
            elif length not in (1, sizes[label]):
                return sizes, (places[label], (position, axis))
    return sizes, None


def _describe_clash(
    clash: tuple[_Place, _Place],
    inputs: Sequence[Term],
    shapes: Sequence[Shape],
    covered: Collection[Label],
) -> str:
    position, axis = clash[0]
    label = inputs[position][axis]
    if label in covered:
        first, second = (describe_axis(f"operand {n}", shapes[n], a) for n, a in clash)
        return f"cannot broadcast the axes under '...': {first} but {second}"
    first, second = (
        f"{shapes[n][a]} in operand {n}, shape {shapes[n]}" for n, a in clash
    )
    return f"label {label!r} has length {first}, but {second}"


def _assemble(
    inputs: Sequence[Term],
    output: Term,
    shapes: Sequence[Shape],
    sizes: dict[Label, int],
    dtype: np.dtype,
) -> Contraction:
    """Give each broadcast axis a label of length 1, so that a label has one length."""
    sizes = sizes | {label: 1 for label in output if label not in sizes}
    spares = _spares(sizes)
    stand_ins: dict[Label, Label] = {}

    def stand_in(label: Label) -> Label:
        if label not in stand_ins:
            # In a printed plan, "Bik,bkj->bij" shows which axis was broadcast.
            twin = label.swapcase()
            stand_ins[label] = next(spares) if twin in sizes else twin
            sizes[stand_ins[label]] = 1
        return stand_ins[label]

    terms = tuple(
        tuple(
            label if length == sizes[label] else stand_in(label)
            for label, length in zip(term, shape, strict=True)
        )
        for term, shape in zip(inputs, shapes, strict=True)
    )
    return Contraction(terms, output, tuple(sizes.items()), dtype)
