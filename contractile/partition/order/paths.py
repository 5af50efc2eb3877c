"""Finds the orders of pairwise steps that a contraction may take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import combinations
from math import prod
from numbers import Integral
from typing import Any

from opt_einsum import get_symbol

from contractile import limits
from contractile.contraction import Contraction, Label, Path, Term
from contractile.partition.order.strategies import named_strategy

# Orders this close in arithmetic are told apart by the layouts they lead to.
_NEAR_TIE, _TIE = 1.2, 1.02
_WORTH_COMPARING = 1e8


@dataclass(frozen=True)
class Pairing:
    """A step on one or two slots. Operands are numbered first, then steps."""

    slots: tuple[int, ...]
    labels: frozenset[Label]
    result: frozenset[Label]


def bare(term: Term, size: Mapping[Label, int]) -> Term:
    """Return the labels longer than 1, each once."""
    return tuple(dict.fromkeys(label for label in term if size[label] > 1))


def find_paths(contraction: Contraction, optimize: Any) -> tuple[Path, ...]:
    """List the orders that ``optimize`` allows, or raise ValueError if it is bad."""
    count, parts = len(contraction.inputs), "contract them in parts"
    limits.require(count, limits.OPERANDS, "operands", parts)
    limits.require(len(contraction.sizes), limits.LABELS, "labels", parts)
    if optimize is False or optimize is None:
        return (_left_to_right(count),)
    if optimize is True or isinstance(optimize, str):
        return _named(contraction, "auto" if optimize is True else optimize)
    if callable(optimize):
        return (_checked(_ask(optimize, contraction), count),)
    if not isinstance(optimize, list | tuple):
        raise ValueError(
            "optimize must be True, False, the name of a strategy, a path or an "
            f"optimizer, not {optimize!r}"
        )
    return (_checked([step for step in optimize if step != "einsum_path"], count),)


class _Steps:
    """Collects steps, each of which sums the labels that nothing else needs."""

    def __init__(self, contraction: Contraction) -> None:
        size = contraction.size
        self.terms = [frozenset(bare(term, size)) for term in contraction.inputs]
        self.steps: list[Pairing] = []
        self._uses = Counter(label for term in self.terms for label in term)
        self._uses.update(contraction.output)

    def result(self, *slots: int) -> frozenset[Label]:
        used = [label for slot in slots for label in self.terms[slot]]
        return frozenset([x for x in used if self._uses[x] > used.count(x)])

    def add(self, *slots: int) -> int:
        labels = frozenset().union(*(self.terms[slot] for slot in slots))
        self.terms.append(self.result(*slots))
        for slot, change in (*[(x, -1) for x in slots], (-1, 1)):
            for label in self.terms[slot]:
                self._uses[label] += change
        self.steps.append(Pairing(slots, labels, self.terms[-1]))
        return len(self.terms) - 1

    def summed_alone(self, slot: int) -> int:
        return slot if self.result(slot) == self.terms[slot] else self.add(slot)


def pairings(contraction: Contraction, path: Path) -> list[Pairing]:
    """List a path's steps, first summing the labels that only one operand has."""
    made = _Steps(contraction)
    waiting = [made.summed_alone(slot) for slot in range(len(contraction.inputs))]
    for positions in path:
        slot, *others = (waiting[position] for position in positions)
        waiting = [each for n, each in enumerate(waiting) if n not in positions]
        for other in others:
            slot = made.add(slot, other)
        waiting.append(slot)
    if not made.steps:
        made.add(0)
    return made.steps


def around_sparse(contraction: Contraction, sparse: int) -> list[Pairing]:
    """List steps among the dense operands, and a last that takes the sparse one.

    Any earlier, and its absent entries would be zeros that meet NaN. Dense operands
    whose product would be larger than any array of the job are left to that step.
    """
    made, count = _Steps(contraction), len(contraction.inputs)

    def points(labels: Iterable[Label]) -> int:
        return prod(contraction.size[label] for label in labels)

    dense = [slot for slot in range(count) if slot != sparse]
    limit = max(map(points, [contraction.output, *(made.terms[n] for n in dense)]))
    dense = [made.summed_alone(slot) for slot in dense]
    while pairs := [
        (points(made.terms[a] | made.terms[b]), a, b)
        for a, b in combinations(dense, 2)
        if made.terms[a] & made.terms[b] and points(made.result(a, b)) <= limit
    ]:
        _, a, b = min(pairs)
        dense = [*(slot for slot in dense if slot not in (a, b)), made.add(a, b)]
    made.add(sparse, *dense)
    return made.steps


def flops(step: Pairing, size: Mapping[Label, int]) -> int:
    return len(step.slots) * prod(size[label] for label in step.labels)


@lru_cache(256)
def _named(contraction: Contraction, name: str) -> tuple[Path, ...]:
    count = len(contraction.inputs)
    strategy = named_strategy(name, count)
    best = _checked(_ask(strategy, contraction), count)
    most = 2 * (count - 1) * prod(contraction.size.values())
    if name != "auto" or not 3 <= count <= 6 or most < _WORTH_COMPARING:
        return (best,)

    @cache
    def cost(path: Path) -> int:
        return sum(flops(x, contraction.size) for x in pairings(contraction, path))

    least = cost(best)
    if least < _WORTH_COMPARING:
        return (best,)
    # The likeliest comes first: the step with the largest array takes its fastest axis.
    size, terms = contraction.size, (*contraction.inputs, contraction.output)
    *sizes, made = (prod(size[x] for x in term) for term in terms)
    held = sizes.index(max(sizes))
    label_orders = [terms[held][::-1], terms[held]]
    if made > sizes[held]:
        label_orders.insert(0, terms[-1])
    others = [_absorbing(terms[:-1], held, label_order) for label_order in label_orders]
    if min(map(cost, others)) <= least * _TIE:
        best = min(others, key=cost)
    if count == 3:
        others = [(pair, (0, 1)) for pair in ((0, 1), (0, 2), (1, 2))]
    near = (path for path in others if cost(path) <= _NEAR_TIE * least)
    return tuple(dict.fromkeys((best, *near)))


def _absorbing(terms: Sequence[Term], held: int, label_order: Term) -> Path:
    """Make the path on which one operand absorbs the others, by ``label_order``."""
    waiting = list(range(len(terms)))
    others = sorted(
        (n for n in waiting if n != held),
        key=lambda n: min(
            map(label_order.index, set(label_order) & set(terms[n])),
            default=len(label_order),
        ),
    )
    path = []
    for other in others:
        path.append(tuple(sorted((waiting.index(held), waiting.index(other)))))
        waiting = [*(n for n in waiting if n not in (held, other)), held]
    return tuple(path)


def _left_to_right(count: int) -> Path:
    return (tuple(range(count)),)


def _ask(optimizer: Any, contraction: Contraction) -> Sequence[Sequence[int]]:
    if len(contraction.inputs) < 3:
        return _left_to_right(len(contraction.inputs))
    symbol = {label: get_symbol(n) for n, label in enumerate(contraction.size)}
    inputs = [frozenset(symbol[x] for x in term) for term in contraction.inputs]
    output = frozenset(symbol[x] for x in contraction.output) & set().union(*inputs)
    sizes = {symbol[label]: max(length, 1) for label, length in contraction.sizes}
    return optimizer(inputs, output, sizes)


def _checked(path: Sequence[Any], count: int) -> Path:
    left = count
    for step in path:
        valid = isinstance(step, list | tuple) and all(
            isinstance(n, Integral) and 0 <= int(n) < left for n in step
        )
        if not valid or not 0 < len(step) == len(set(step)):
            raise ValueError(
                f"the path's step {step!r} must name different positions among the "
                f"{left} operands that are left"
            )
        left -= len(step) - 1
    if left != 1:
        raise ValueError(f"the path leaves {left} operands, but must leave 1")
    return tuple(tuple(map(int, step)) for step in path)


def forget_paths() -> None:
    _named.cache_clear()
