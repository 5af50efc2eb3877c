"""Large programs are planned, and those past a stated limit are refused by name."""

import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

import dask.array as da
import numpy as np
import pytest
from opt_einsum import contract_path, get_symbol
from strategies import assert_same

import contractile as ct
from contractile import limits


def chain(count, matrix, **keywords):
    terms = ",".join(get_symbol(n) + get_symbol(n + 1) for n in range(count))
    output = get_symbol(0) + get_symbol(count)
    return ct.einsum(f"{terms}->{output}", *[matrix] * count, **keywords)


def lattice(side):
    def bond(i, j, direction):
        return get_symbol(2 * (i % side * side + j % side) + direction)

    terms = [
        bond(i, j, 0) + bond(i, j, 1) + bond(i + 1, j, 0) + bond(i, j + 1, 1)
        for i, j in np.ndindex(side, side)
    ]
    return ct.einsum(",".join(terms) + "->", *[np.ones((2,) * 4)] * len(terms))


@pytest.mark.parametrize("count", [511, 2000])
def test_a_long_chain_of_matrices(count):
    assert_same(ct.compute(chain(count, np.eye(4)), progress=True), np.eye(4))


def test_a_lattice_is_planned():
    assert ct.explain(lattice(14), memory="8GB").peak_memory <= 8e9
    assert ct.compute(lattice(4)) == 2.0**32


def test_a_sum_of_a_thousand_terms():
    a, rng = np.arange(12.0).reshape(3, 4), np.random.default_rng(0)
    factors = rng.integers(-2, 3, (1000, 4, 5)) * 1.0
    total = sum(k * ct.matmul(a, each) for k, each in enumerate(factors))
    assert_same(
        ct.compute(total), np.einsum("t,ik,tkj->ij", np.arange(1000), a, factors)
    )


def test_reductions_that_feed_each_other_again_and_again():
    expected = np.random.default_rng(0).random((5, 7))
    x = ct.asarray(expected)
    for _ in range(40):
        x, expected = (y / y.sum(0) / y.sum(1)[:, None] * 5 for y in (x, expected))
        x, expected = (
            np.concatenate([y[1:], y[:1]]) / y.max() + 1 for y in (x, expected)
        )
    np.testing.assert_allclose(ct.compute(x), expected)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: chain(10_001, np.eye(2)), "10,001 operands .* 10,000"),
        (
            lambda: chain(20, np.eye(2), optimize="optimal"),
            "20 operands with optim.* 16",
        ),
        (lambda: lattice(40), "labels in one step .* 48"),
        (
            lambda: da.ones((10**4, 10**3), chunks=1) @ ct.asarray(np.ones(1000)),
            "Dask chunks .* 2,000,000",
        ),
    ],
    ids=["operands", "search", "labels", "chunks"],
)
def test_past_a_limit(build, words):
    with pytest.raises(ValueError, match=words):
        ct.explain(build())


@pytest.mark.parametrize("run", [ct.explain, ct.compute, np.asarray])
def test_too_many_operations(run):
    with (
        mock.patch.object(limits, "NODES", 100),
        pytest.raises(ValueError, match="operations are past the limit of 100"),
    ):
        run(sum(range(101), ct.asarray(np.ones(3))))


def ring(count):
    terms = (get_symbol(n) + get_symbol((n + 1) % count) for n in range(count))
    return ",".join(terms) + "->", *[np.eye(2)] * count


def test_the_optimal_order_of_many_operands_is_a_cheapest_one():
    sides = [30, 1, 40, 10, 25, 2, 50, 3, 20]
    matrices = [np.ones(shape) for shape in pairwise(sides)]
    subscripts = "ab,bc,cd,de,ef,fg,gh,hi->ai"
    path, _ = contract_path(subscripts, *matrices, optimize="optimal")
    ours, theirs = (
        ct.einsum(subscripts, *matrices, optimize=x) for x in ("optimal", path)
    )
    assert ct.explain(ours).flops <= ct.explain(theirs).flops
    assert_same(ct.compute(ours), np.linalg.multi_dot(matrices))


@pytest.mark.parametrize(
    ("name", "count"),
    [("optimal", 16), ("branch-all", 16), ("branch-2", 200), ("dp", 2000)],
)
def test_a_search_that_takes_too_long_is_refused(name, count):
    began = time.monotonic()
    with (
        mock.patch.object(limits, "SEARCH_SECONDS", 0.1),
        pytest.raises(ValueError, match=f"optimize='{name}' found no order"),
    ):
        ct.einsum(*ring(count), optimize=name)
    assert time.monotonic() - began < 5


def test_auto_hq_settles_for_a_greedy_order_when_its_time_is_up():
    terms = ",".join("a" + get_symbol(n + 1) for n in range(16))
    with mock.patch.object(limits, "SEARCH_SECONDS", 0):
        total = ct.einsum(terms + "->", *[np.ones((2, 2))] * 16, optimize="auto-hq")
    assert ct.compute(total) == 2**17


def test_too_many_labels():
    terms = [[5 * n + axis for axis in range(5)] for n in range(8001)]
    arguments = [x for term in terms for x in (np.ones((1,) * 5), term)]
    with pytest.raises(ValueError, match=r"40,005 labels .* 40,000"):
        ct.einsum(*arguments, [])


def test_the_manual_states_each_limit():
    manual = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    for name in filter(str.isupper, vars(limits)):
        assert f"| {getattr(limits, name):,} |" in manual, name
