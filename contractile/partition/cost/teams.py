"""How the threads of a team divide each panel of their task."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod

from contractile.contraction import Label
from contractile.partition.lowering.loop_nest import LoopNestBuilder
from contractile.partition.lowering.stage_ir import StageIR


def has_own_totals(stage_ir: StageIR, team: int) -> bool:
    """Tell whether a team's threads divide the summed labels, and so cannot share their
    totals. They do if the result has too few values to give each thread one."""
    has_few = prod([stage_ir.size[x] for x in stage_ir.parallel]) < team
    return has_few and bool(stage_ir.summed) and not stage_ir.selects


def team_labels(nest_builder: LoopNestBuilder, team: int) -> list[Label]:
    """Return the labels along which a team divides its panels."""
    stage_ir = nest_builder.stage_ir
    labels = stage_ir.summed if has_own_totals(stage_ir, team) else stage_ir.parallel
    return [x for x in labels if x not in nest_builder.whole]


def team_parts(
    nest_builder: LoopNestBuilder,
    team: int,
    panel: Mapping[Label, int],
    slices: Mapping[Label, int],
) -> dict[Label, int]:
    """Return into how many parts a team divides each side of a panel.

    It cuts the longest sides, but first those where that leaves the slices whole.
    """
    parts = dict.fromkeys(team_labels(nest_builder, team), 1)
    for factor in _prime_factors(team) if parts else ():
        sides = {x: panel[x] / count for x, count in parts.items()}
        roomy = [x for x in parts if sides[x] >= factor * slices[x]]
        parts[max(roomy or parts, key=sides.__getitem__)] *= factor
    return parts


def _prime_factors(number: int) -> Iterator[int]:
    """Yield a number's prime factors, the largest first."""
    for factor in range(2, number + 1):
        if number % factor == 0:
            yield from _prime_factors(number // factor)
            yield factor
            return
