"""The fingerprints that version 1 of the record would have held for a job.

Version 1 described a list of contractions, each over arrays or over elementwise
arithmetic on slices of them, spelled as the program spelled them. Nodes do not record
every spelling, such as ``a - b`` against ``np.subtract(a, b)``, so each possible
*wording* is tried. All of them describe this job's values, so none can match a job that
computes other values.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from contractile.contraction import Contraction, Term
from contractile.ir import Contract, Load, Map, Node, Slot, View, build, in_order
from contractile.ir.operators import UFUNCS, Symbol
from contractile.notation import spare_labels
from contractile.resume.migrations.version1_windows import windowed
from contractile.storage import Source
from contractile.storage.formats.numpy.memory_maps import WritableMapSource
from contractile.storage.raw import PlainSource
from contractile.worker.arrays import ArraySource

T = TypeVar("T")
Picks = tuple[tuple[int | None, int, int], ...]
"""For each axis of an array: the axis that it lies along, a start and a step."""

_MOST_WORDINGS = 2000
_OPERATORS = {y: getattr(operator, f"__{x}__").__name__ for x, y in UFUNCS.items()}
_POWERS = {np.square: 2, np.reciprocal: -1, np.sqrt: 0.5}
_FUNCTIONS = (np.where, np.clip, np.real, np.imag, np.nan_to_num, np.round)


class Call(NamedTuple):
    """Holds one contraction of version 1's list.

    A result that did not come straight from a contraction was listed as a copy.
    """

    result: Node
    product: Contract | None
    stated: Contraction
    """The contraction, with its operands' terms as they were before any transpose."""
    bias: Term | None
    operands: list[list[str | Node]]
    """The parts of each operand's text. A node stands for another call's result."""


class Wording(NamedTuple):
    fingerprint: dict[str, str]
    results: list[Node]
    """The job's results, with sliced products restated as smaller products."""
    calls: list[Call]
    outputs: list[int]
    """The number of the call that wrote each target."""


class _UnknownError(Exception):
    """Version 1 could not have resumed the job in these words."""


def wordings(
    results: Sequence[Node],
    state: Callable[[Load], str | None],
    job_id: str | None,
    stopped: bool,
) -> Iterator[Wording]:
    """Yield the ways in which version 1 may have described a job, likeliest first.

    ``stopped`` is true to match a stopped job, and false to match a finished output.
    """

    @cache
    def text(load: Load, axes: tuple[int, ...]) -> str | None:
        if isinstance(load.origin, np.ndarray):
            return ArraySource(load.origin.transpose(axes)).fingerprint()
        if isinstance(load.origin, WritableMapSource):
            return PlainSource.fingerprint(load.origin)
        return state(load)

    decoded = {
        load.origin.decoding.apply(Symbol(load)).node: load
        for load in in_order(results)
        if isinstance(load, Load)
        and (decoding := getattr(load.origin, "decoding", None))
        and not decoding.doubt  # Version 1 kept the zeros that this would mask.
    }
    waiting: list[dict[Hashable, int]] = [{}]
    for chosen in islice(waiting, _MOST_WORDINGS):
        writer = _Writer(chosen, text, decoded, job_id or "")
        with suppress(_UnknownError, RecursionError):
            yield (wording := writer.wording(results))
            # This job needed no job_id in version 1 but does now, so also match a
            # record without one. The record then gets the new job_id.
            if stopped and writer.unwatched and not writer.named:
                yield wording._replace(fingerprint=wording.fingerprint | {"job_id": ""})
        asked = list(writer.asked.items())
        last = max((n for n, (x, _) in enumerate(asked) if x in chosen), default=-1)
        if len(waiting) < _MOST_WORDINGS:
            waiting += [
                chosen | {question: answer}
                for question, count in asked[last + 1 :]
                for answer in range(1, count)
            ]


class _Writer:
    """Builds one wording. ``chosen`` holds the choices that are not the default."""

    def __init__(
        self,
        chosen: dict[Hashable, int],
        text: Callable[[Load, tuple[int, ...]], str | None],
        decoded: dict[Node, Load],
        job_id: str,
    ) -> None:
        self._chosen, self._text, self._decoded = chosen, text, decoded
        self._job_id = job_id
        self._calls: dict[Node, Call] = {}
        self._computed: dict[Node, bool] = {}
        self._turned: dict[Hashable, tuple[int, ...]] = {}
        self.asked: dict[Hashable, int] = {}
        self.named = self.unwatched = False
        """Whether the job_id stood for an input, and whether one is needed today."""

    def wording(self, results: Sequence[Node]) -> Wording:
        windows = list(map(windowed, results))
        results = [x or y for x, y in zip(windows, results, strict=True)]
        tops = [
            (None if window else self._call(node)) or self._copy(node)
            for node, window in zip(results, windows, strict=True)
        ]
        read = {x for call in self._in_order(tops) for x in _reads(call)}
        tops = [
            self._copy(node) if node in read or results.count(node) > 1 else call
            for node, call in zip(results, tops, strict=True)
        ]
        calls = self._in_order(tops)
        number = {id(call): n for n, call in enumerate(calls)}
        found = {"job_id": self._job_id}
        for n, call in enumerate(calls):
            where = f" of contraction {n}" if len(calls) > 1 else ""
            stated = call.stated
            found[f"the equation{where}"] = (
                f"{'cross' if stated.component else 'product'} {stated}, conjugating "
                f"{sorted(stated.conjugate)}, bias {call.bias}, "
                f"component {stated.component}"
            )
            found[f"the dtype{where}"] = str(call.result.dtype)
            for position, parts in enumerate(call.operands):
                found[f"input {position}{where}"] = "; ".join(
                    f"the result of contraction {number[id(self._calls[x])]}"
                    if isinstance(x, Node)
                    else x
                    for x in parts
                )
        return Wording(found, results, calls, [number[id(call)] for call in tops])

    def _in_order(self, tops: Sequence[Call]) -> list[Call]:
        done: dict[int, Call] = {}

        def visit(call: Call) -> None:
            if id(call) not in done:
                for node in _reads(call):
                    visit(self._calls[node])
                done[id(call)] = call

        for call in tops:
            visit(call)
        return list(done.values())

    def _choose(self, question: Hashable, answers: Sequence[T]) -> T:
        self.asked.setdefault(question, len(answers))
        return answers[self._chosen.get(question, 0) % len(answers)]

    def _copy(self, node: Node) -> Call:
        labels = spare_labels(node.ndim)
        sizes = tuple(zip(labels, node.shape, strict=True))
        stated = Contraction((labels,), labels, sizes, node.dtype)
        return Call(node, None, stated, None, [self._parts(node, node)])

    def _call(self, node: Node) -> Call | None:
        """Return the contraction call that produced the node, or None if none did."""
        if node in self._calls:
            return self._calls[node]
        product, given = _layer(node)
        if product is None or (given and self._choose(("bias", node), [0, 1]) == 1):
            return None
        stated, terms, operands = product.contraction, [], []
        factors = given or product.operands
        for operand, term in zip(factors, _terms(product, given), strict=True):
            operand, axes = self._untransposed(operand, node)
            terms.append(tuple(term[axis] for axis in axes))
            operands.append(self._parts(operand, node))
        bias = terms.pop() if given else None
        stated = replace(stated, inputs=tuple(terms))
        return self._calls.setdefault(node, Call(node, product, stated, bias, operands))

    def _untransposed(self, node: Node, call: Node) -> tuple[Node, Sequence[int]]:
        """Return an operand before it was transposed, and the order of its axes."""
        axes = _transposition(node)
        load = node.operands[0] if isinstance(node, View) else node
        whole = load.size == node.size and load.ndim == node.ndim
        if _is_array(load) and whole and not getattr(node, "selects", False):
            turned = self._as_given(load, axes, call)
            axes = tuple(axes[n] for n in turned)
        elif isinstance(node, View) and list(axes) != sorted(axes):
            axes = self._choose(("transposed", node), [axes, tuple(sorted(axes))])
        return build.transpose(node, axes), axes

    def _as_given(self, load: Node, axes: Sequence[int], call: Node) -> tuple[int, ...]:
        """Return an array's original axis order, before ``build.load`` sorted the axes.

        ``axes`` gives the positions of the axes in this use of the array.
        """
        if (load, call) not in self._turned:
            plain = tuple(range(load.ndim))
            seen = tuple(sorted(plain, key=axes.__getitem__))
            orders = list(dict.fromkeys([seen, plain, plain[::-1]]))
            self._turned[load, call] = self._choose(("given", load, call), orders)
        return self._turned[load, call]

    def _parts(self, top: Node, call: Node) -> list[str | Node]:
        leaves: list[tuple[Node, Picks]] = []
        steps: list[tuple[str, list[Any], dict[str, Any]]] = []

        @cache
        def visit(node: Node, picks: Picks) -> Slot:
            if not self._is_leaf(node):
                if isinstance(node, View):
                    return visit(node.operands[0], _composed(node, picks))
                assert isinstance(node, Map)
                slots = [visit(x, _broadcast(x, picks)) for x in node.operands]
                name, arguments, keywords = self._spelled(node)
                given = [slots[x] if type(x) is Slot else x for x in arguments]
                steps.append((name, given, keywords))
                return Slot(len(steps) - 1)
            leaves.append((node, picks))
            return Slot(-len(leaves))

        visit(top, whole := tuple((axis, 0, 1) for axis in range(top.ndim)))
        computed = [x.size for x, _ in leaves if self._is_computed(x)]
        others = [x.size for x, _ in leaves if not self._is_computed(x)]
        if not others or max(computed, default=0) > max(others):
            return [self._state(top, None)]
        parts, views = zip(*(self._leaf(*x, call) for x in leaves), strict=True)
        if not steps and leaves[0][0].size == top.size:
            same = views[0] in (whole, _broadcast(top, whole))
            if same and self._choose(("not rechunked", top), [True, False]):
                return [parts[0]]

        def named(x: Any) -> Any:
            return f"${~x if x < 0 else len(leaves) + x:d}" if type(x) is Slot else x

        listed = [(name, list(map(named, given)), more) for name, given, more in steps]
        return [*parts, f"{top.shape} {top.dtype} {list(map(list, views))} {listed}"]

    def _is_leaf(self, node: Node) -> bool:
        return (
            isinstance(node, Load)
            or node in self._decoded
            or self._is_computed(node)
            or self._call(node) is not None
        )

    def _is_computed(self, node: Node) -> bool:
        """Tell whether version 1 left the node to Dask, so that it needed a job_id."""
        if node not in self._computed:
            found = node not in self._decoded and _was_opaque(node)
            if not found and isinstance(node, Map | View):
                # A mean was one of Dask's reductions, and is now a sum and a quotient.
                found = all(map(self._is_computed, node.operands))
                found = found and self._choose(("within", node), [True, False])
            self._computed[node] = found
        return self._computed[node]

    def _spelled(self, node: Map) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        function, arguments = node.call.function, node.call.arguments
        if node.call.is_cast:
            return "astype", arguments[:1], {"astype_dtype": node.dtype}
        self.unwatched |= node.call.known_name is None
        spellings = [(function.__name__, arguments)]
        if function in _OPERATORS:
            spellings.insert(0, (_OPERATORS[function], arguments))
        if function in _POWERS:
            spellings.append(("pow", (*arguments, _POWERS[function])))
        spellings = list(dict.fromkeys(spellings))
        return *self._choose(("spelled", node), spellings), dict(node.call.keywords)

    def _leaf(self, node: Node, picks: Picks, call: Node) -> tuple[str | Node, Picks]:
        if self._is_computed(node):
            return self._state(node, None), picks
        if node in self._calls:
            return node, picks
        load, axes = self._decoded.get(node, node), tuple(range(node.ndim))
        assert isinstance(load, Load)
        if _is_array(load):
            places = [n if x is None else x for n, (x, _, _) in enumerate(picks)]
            axes = self._as_given(load, places, call)
        self.unwatched |= isinstance(load.origin, WritableMapSource)
        state = self._state(build.transpose(node, axes), self._text(load, axes))
        return state, tuple(picks[axis] for axis in axes)

    def _state(self, node: Node, text: str | None) -> str:
        if text is None and not self._job_id:
            raise _UnknownError
        self.named |= text is None
        return f"{node.shape} {node.dtype}, {text or 'as job_id names it'}"


def _reads(call: Call) -> list[Node]:
    return [x for parts in call.operands for x in parts if isinstance(x, Node)]


def _was_opaque(node: Node) -> bool:
    if isinstance(node, Load):
        return not isinstance(node.origin, np.ndarray | Source)
    if isinstance(node, View):
        along = [axis for axis, _ in node.picks if axis is not None]
        repeats = len(set(along)) < sum(length > 1 for length in node.shape)
        gathers = any(not isinstance(index, range) for _, index in node.picks)
        return repeats or gathers or len(set(along)) < len(along)
    if isinstance(node, Map):
        function = node.call.function
        simple = isinstance(function, np.ufunc) or function in _FUNCTIONS
        first = getattr(node.operands[0], "operation", None)
        return first == "weighted_mean" or not (simple or node.call.is_cast)
    return not isinstance(node, Contract)


def _is_array(node: Node) -> bool:
    return isinstance(node, Load) and isinstance(node.origin, np.ndarray)


def _layer(node: Node) -> tuple[Contract | None, list[Node]]:
    """Return a node's product and, if it is a layer with a bias, its operands."""
    if isinstance(node, Contract):
        return node, []
    half = node.dtype == np.float16
    total = _uncast(node) if half else node
    if isinstance(total, Map) and total.call.function is np.add:
        product, *others = total.operands
        layer = getattr(product, "operation", "") in ("linear", "bilinear")
        if layer and others and isinstance(product, Contract):
            factors = list(map(_uncast, product.operands)) if half else product.operands
            same = (product.shape, product.dtype) == (total.shape, total.dtype)
            if same and others[0].dtype == node.dtype:
                return product, [*factors, _uncast(others[0])]
    return None, []


def _uncast(node: Node) -> Node:
    return node.operands[0] if isinstance(node, Map) and node.call.is_cast else node


def _terms(product: Contract, given: Sequence[Node]) -> tuple[Term, ...]:
    stated = product.contraction
    if not given:
        return stated.inputs
    return (*stated.inputs, stated.output[len(stated.output) - given[-1].ndim :])


def _transposition(node: Node) -> tuple[int, ...]:
    """Return a node's axes, in the order in which the array that it views has them."""
    if not isinstance(node, View):
        return tuple(range(node.ndim))
    units = [n for n, length in enumerate(node.shape) if length == 1]
    axes = [units.pop(0) if x is None and units else x for x, _ in node.picks]
    found = [axis for axis in axes if axis is not None]
    whole = sorted(found) == list(range(node.ndim))
    return tuple(found if whole else range(node.ndim))


def _composed(view: View, picks: Picks) -> Picks:
    found = []
    for axis, index in view.picks:
        assert isinstance(index, range)
        along, start, step = (None, 0, 0) if axis is None else picks[axis]
        found.append((along, index.start + index.step * start, index.step * step))
    return tuple(found)


def _broadcast(operand: Node, picks: Picks) -> Picks:
    pairs = zip(picks[len(picks) - operand.ndim :], operand.shape, strict=True)
    return tuple(pick if length > 1 else (None, 0, 0) for pick, length in pairs)
