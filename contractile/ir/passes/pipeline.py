"""From the graph that a user wrote to the one that is planned."""

from __future__ import annotations

from collections.abc import Sequence

from contractile.ir.ops.base import Node
from contractile.ir.passes import rules
from contractile.ir.passes.algebra import lighten
from contractile.ir.passes.known_gathers import as_gathers
from contractile.ir.passes.maps_into_joins import into_pieces
from contractile.ir.passes.reshapes import untangle
from contractile.ir.passes.shared_windows import share_windows
from contractile.ir.passes.slice_pushdown import push_slices
from contractile.ir.passes.sorted_ends import top_of_sort
from contractile.ir.passes.sparse.lowering import lower_sparse
from contractile.ir.passes.sparse.offsets import carry_offsets
from contractile.ir.passes.sparse.patterns import Patterns
from contractile.ir.passes.sparse_products import skip_zeros
from contractile.ir.passes.symmetrised_sums import add_before_transposing
from contractile.ir.walking import in_order, transform

_RULES = (
    rules.of_nothing,
    top_of_sort,
    rules.sum_of_product,
    rules.casts_first,
    rules.sums_cast_first,
    rules.sum_of_one_term,
    rules.groups_of_a_constant,
    rules.squares,
    rules.moves_last,
)


def rewrite(roots: Sequence[Node]) -> list[Node]:
    """Run all the passes.

    Afterwards only a root may be empty, and a contraction has operands of its dtype.
    """
    if any(not x.operands and x.is_sparse for x in in_order(roots)):
        roots, patterns = push_slices(transform(roots, _by_rules)), Patterns()
        roots = lower_sparse(carry_offsets(roots, patterns), patterns)
    roots = _simplified(roots)
    if any(map(top_of_sort, in_order(roots))):  # A slice has come down to a sort.
        roots = _simplified(roots)
    roots = add_before_transposing(roots)
    if (fewer_zeros := skip_zeros(roots)) != roots:
        roots = _simplified(fewer_zeros)
    return as_gathers(into_pieces(share_windows(roots)))


def _simplified(roots: Sequence[Node]) -> list[Node]:
    roots = transform(roots, _by_rules)
    return push_slices(lighten(untangle(roots)))


def _by_rules(node: Node, operands: tuple[Node, ...]) -> Node:
    node = node.with_operands(operands)
    for rule in _RULES:
        node = rule(node) or node
    return node
