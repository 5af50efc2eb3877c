"""A plan as text, 80 columns wide."""

from __future__ import annotations

import textwrap

from contractile.partition.report.description import Description


def lines(plan: Description) -> str:
    found = [plan.headline, *_table(plan.totals)]
    for number, section in enumerate(plan.sections, 1):
        found += _wrapped(f"Stage {number}: ", section.equation) + _table(section.rows)
    found += [plan.rest] * bool(plan.rest)
    for note in plan.notes:
        found += _wrapped("Note: ", note)
    return "\n".join(found)


def _table(rows: dict[str, str]) -> list[str]:
    return [x for name, row in rows.items() for x in _wrapped(f"  {name:10}", row)]


def _wrapped(start: str, words: str) -> list[str]:
    """Wrap words, but never inside a path, so that it can be found and copied."""
    return textwrap.wrap(
        words,
        80,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )
