"""Finds the reductions over sliding windows, which share most of their terms."""

from __future__ import annotations

from collections.abc import Sequence

from contractile.ir import Window
from contractile.ir.formula import Placed
from contractile.ir.reducers import Variance
from contractile.partition.lowering.stage_ir import Op
from contractile.recipe import Slide

# A variance of fewer values is always faster to find window by window.
_FEWEST_FOR_MOMENTS = 8


def with_slides(op: Op, leaves: Sequence[Placed]) -> Op:
    """Mark the slides of a formula on these inputs, if its reducer can use them."""
    if op.reducer is None or op.formula is None or op.reducer.extra:
        return op
    if not (slides := _slides(leaves, range(op.rank, len(op.sizes)))):
        return op
    if isinstance(op.reducer, Variance):
        is_wide = op.sizes[-1] >= _FEWEST_FOR_MOMENTS
        shares = is_wide and len(slides) == 1 and op.formula.dtype.kind == "f"
    else:
        shares = op.reducer.ufunc(op.parts[0][0]) is not None
    return op._replace(slides=slides) if shares else op


def _slides(leaves: Sequence[Placed], reduced: range) -> tuple[Slide, ...]:
    """Return a slide for each of the ``reduced`` labels, or none unless all have one.

    Each input of the formula must either be windows that slide so, or have neither of
    the two labels, as a scale for each column does.
    """
    slides = []
    for within in reduced:
        found = {_slide(*leaf, within) for leaf in leaves if within in leaf[1]}
        if len(found) != 1 or (slide := found.pop()) is None or slide.along in reduced:
            return ()
        counts = ((x.count(slide.along), x.count(within)) for _, x in leaves)
        if not set(counts) <= {(0, 0), (1, 1)}:
            return ()
        slides.append(slide)
    return tuple(slides) if len({x.along for x in slides}) == len(slides) else ()


def _slide(node: object, places: Sequence[int | None], within: int) -> Slide | None:
    if not isinstance(node, Window):
        return None
    if (number := places.index(within) - len(node.steps)) < 0:
        return None
    axis = node.axes[number]
    overlaps = node.steps[axis] < node.shape[len(node.steps) + number]
    along = places[axis]
    return (
        Slide(along, within, node.steps[axis])
        if overlaps and along is not None
        else None
    )
