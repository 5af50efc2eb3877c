"""The manual's table of what is planned is made from the code's own table.

Run this file to rewrite it.
"""

import re
from collections import defaultdict
from pathlib import Path

import contractile  # noqa: F401  It fills the table.
from contractile.api.numpy.by_numpy import name_of
from contractile.api.numpy.table import TABLE

PAGE = Path(__file__).resolve().parents[2] / "docs" / "programs.md"
TABLE_IN_PAGE = re.compile(r"(?<=test_planned_table\.py -->\n\n)(\|.*\n)+")

# For each row: the modules whose functions it lists, and what else belongs there.
KINDS = {
    "Views and joins": ("views stacks windows", "Basic slices, `rechunk`"),
    "Rearranging": ("rearranging padding", ""),
    "Indexing": (
        "indexing taking selections",
        "All of `x[...]`, with lazy indices too",
    ),
    "Writes": ("writes", "All of `x[...] = y`, in-place operators, `out=`"),
    "Elementwise": ("elementwise", "Operators, ufuncs (SciPy's too), `ufunc.outer`"),
    "Lookups": ("searching interpolation", ""),
    "Products": ("products", "`@`, [our own](operations.md)"),
    "Reductions": (
        "reductions averages norms",
        "`ufunc.reduce`, `where=`, `initial=`, Dask's `topk` and `argtopk`",
    ),
    "Groups": (
        "histograms counting distinct",
        "[`ct.group_reduce`](#reduce-by-groups), `ufunc.at`, `ufunc.reduceat`",
    ),
    "Along an axis": (
        "sorting quantiles scans differences stencils fft",
        "`ufunc.accumulate`, [`ct.apply_gufunc`](#apply-a-function-of-your-own)",
    ),
    "Linear algebra": ("decompositions least_squares polynomial_fit square", ""),
    "Creation": (
        "constructors",
        "With `like=x`, or from [`ct.array_api`](array-api.md)",
    ),
    "Answered without values": ("queries", ""),
}


def module_of(route):
    while inner := getattr(route, "handler", None) or getattr(route, "func", None):
        route = inner
    return route.__module__.rpartition(".")[2]


def table():
    names = defaultdict(list)
    for target, entry in TABLE.items():
        if entry.planned is not None:
            names[module_of(entry.planned)].append(name_of(target).removeprefix("np."))
    rows = ["| Kind | NumPy's functions | And |", "|---|---|---|"]
    for kind, (modules, others) in KINDS.items():
        listed = sorted(name for x in modules.split() for name in names.pop(x, ()))
        rows.append(f"| {kind} | {', '.join(f'`{x}`' for x in listed)} | {others} |")
    assert not names, f"give these modules a row in KINDS: {list(names)}"
    return "\n".join(rows) + "\n"


def test_the_page_lists_what_is_planned():
    found = TABLE_IN_PAGE.search(PAGE.read_text("utf-8"))[0]
    assert found == table(), f"run python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(TABLE_IN_PAGE.sub(table(), PAGE.read_text("utf-8")), "utf-8")
