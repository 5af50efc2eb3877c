"""A plan as HTML, with no scripts and nothing to fetch."""

from __future__ import annotations

from html import escape

from contractile.partition.report.description import Description, Division, counted

# Text and rules take the colour around them, so that any notebook theme suits.
_STYLE = """<style>
.ct-plan { font: 14px/1.5 system-ui, sans-serif; max-width: 46em; }
.ct-plan h3, .ct-plan h4 { margin: 0 0 .4em; overflow-wrap: anywhere; }
.ct-plan section { border-top: 1px solid #8886; margin-top: 1em; padding-top: .8em; }
.ct-plan .ct-row { display: flex; flex-wrap: wrap; gap: 1em 2em; align-items: start; }
.ct-plan dl { display: grid; grid-template-columns: 5.5em 1fr; flex: 1 1 20em;
  margin: 0; }
.ct-plan dt { opacity: .75; font-weight: normal; float: none; width: auto; }
.ct-plan dd { margin: 0; float: none; width: auto; overflow-wrap: anywhere; }
.ct-plan p { overflow-wrap: anywhere; }
.ct-plan svg { flex: none; }
.ct-plan svg text { fill: currentColor; font-size: 12px; }
.ct-plan .ct-budget { background: #8884; border-radius: 4px; margin-top: .5em; }
.ct-plan .ct-peak { background: #3b82d6; border-radius: 4px; height: 12px;
  min-width: 3px; }
</style>"""
_SIDE = 150
_MOST_LINES = 40


def document(plan: Description) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        f"<title>{escape(plan.headline)}</title></head>"
        f'<body style="margin: 1.5em">{fragment(plan)}</body></html>\n'
    )


def fragment(plan: Description) -> str:
    share = 100 * plan.budget_share
    parts = [
        f'<div class="ct-plan">{_STYLE}<h3>{escape(plan.headline)}</h3>',
        _table(plan.totals),
        f'<div class="ct-budget" role="img" aria-label="{share:.0f}% of the budget">'
        f'<div class="ct-peak" style="width: {share:.1f}%"></div></div>',
    ]
    for number, (equation, rows, divisions) in enumerate(plan.sections, 1):
        parts.append(
            f"<section><h4>Stage {number}: <code>{escape(equation)}</code></h4>"
            f'<div class="ct-row">{_table(rows)}{_grid(divisions)}</div></section>'
        )
    parts += [f"<p>{plan.rest}</p>"] * bool(plan.rest)
    parts += [f"<p><b>Note:</b> {escape(note)}</p>" for note in plan.notes]
    return "".join(parts) + "</div>"


def _table(rows: dict[str, str]) -> str:
    cells = (f"<dt>{name}</dt><dd>{escape(row)}</dd>" for name, row in rows.items())
    return f"<dl>{''.join(cells)}</dl>"


def _grid(shown: list[Division]) -> str:
    """Draw the tiles along two labels, with the first tile filled."""
    if not shown:
        return ""
    lines, names, first, box = [], [], [_SIDE, 30.0], (_SIDE, 30)
    if len(shown) == 2:
        first, box = [_SIDE, _SIDE], (_SIDE, _SIDE)
    for axis, (label, parts, share, summed) in enumerate(reversed(shown)):
        step = _SIDE * share
        first[axis] = max(step, 2)
        every = -(-parts // _MOST_LINES)
        for n in range(every, parts, every):
            at = f"{n * step:.1f}"
            lines.append(f"M{at} 0V{box[1]}" if axis == 0 else f"M0 {at}H{_SIDE}")
        kind = ", reduced" if summed else ""
        names.append(escape(f"{label[:12]}: {counted(parts, 'part')}{kind}"))
    down = ""
    if len(names) == 2:
        down = (
            f'<text transform="translate(-7 {_SIDE / 2}) rotate(-90)">{names[1]}</text>'
        )
    return (
        f'<svg width="{_SIDE + 24}" height="{box[1] + 24}" role="img" '
        f'aria-label="Tiles. {"; ".join(names)}">'
        '<g transform="translate(22 22)" text-anchor="middle">'
        f'<rect width="{box[0]}" height="{box[1]}" fill="#3b82d633" stroke="#3b82d6"/>'
        f'<rect width="{first[0]:.1f}" height="{first[1]:.1f}" fill="#3b82d6"/>'
        f'<path d="{"".join(lines)}" stroke="#3b82d6" fill="none"/>'
        f'<text x="{_SIDE / 2}" y="-7">{names[0]}</text>{down}</g></svg>'
    )
