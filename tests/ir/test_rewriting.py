"""Each rewrite does what it is for, and keeps the interpreter's values."""

import numpy as np
import pytest
from nodes import node_of
from programs import random_program

import contractile as ct
from contractile.ir import Concat, Contract, Load, Map, Reduce, Reshape, View, in_order
from contractile.ir.interpreter import evaluate
from contractile.ir.passes.algebra import lighten
from contractile.ir.passes.maps_into_joins import into_pieces
from contractile.ir.passes.pipeline import rewrite
from contractile.ir.passes.reshapes import untangle
from contractile.ir.passes.slice_pushdown import push_slices

RNG = np.random.default_rng(0)
A, B = (ct.asarray(RNG.integers(-3, 4, x) * 1.0) for x in [(24, 2), (2, 30)])
ODD = ct.asarray(
    np.array(
        [[np.nan, 1, 2], [-np.inf, -np.inf, -np.inf], [np.inf, 0, 1], [-np.inf, 0, 5]]
    )
)


def untangled(roots):
    return untangle(roots, large=0)


def in_pieces(roots):
    return into_pieces(push_slices(roots), least=1)


def after(rule, x):
    """The nodes that a rule gives, once they are seen to mean the same."""
    before = node_of(x)
    (root,) = rule([before])
    np.testing.assert_allclose(
        evaluate(root), evaluate(before), rtol=1e-12, strict=True
    )
    return in_order([root])


def of_kind(nodes, kind):
    return [node for node in nodes if isinstance(node, kind)]


@pytest.mark.parametrize("rule", [push_slices, untangled, lighten, in_pieces, rewrite])
def test_random_programs_keep_their_values(rule):
    for seed in range(150):
        program = random_program(seed)
        roots = [node_of(x) for x in program(map(ct.asarray, program.inputs))]
        program.check(map(evaluate, rule(roots)))


@pytest.mark.parametrize(
    "index", [np.s_[3:5, ::-7], np.s_[[5, 0, 5], 2], np.s_[1, None, 4:8]]
)
def test_a_slice_of_a_product_is_a_product_of_slices(index):
    result = np.exp(A @ B / 9)[index]
    nodes = after(push_slices, result)
    assert [x.size for x in of_kind(nodes, Contract)] == [result.size]


def test_a_gather_that_repeats_a_reduction_is_not_pushed():
    nodes = after(push_slices, A.sum(0)[np.arange(50) % 2])
    assert [x.shape for x in of_kind(nodes, Reduce)] == [(2,)]


def test_a_slice_of_a_join_drops_the_other_pieces():
    nodes = after(push_slices, np.concatenate([A, A + 1, B.T])[26:40:3])
    assert not of_kind(nodes, Concat)
    assert len(of_kind(nodes, Load)) == 1


@pytest.mark.parametrize(
    "result",
    [
        (A @ B).reshape(24, 5, 6).max(2),
        (A @ B).reshape(-1).argmax(),
        (A @ B).T.reshape(-1).topk(3),
        np.abs((A @ B).reshape(-1)) @ np.arange(720.0),
        np.concatenate([A @ B, -A @ B]).min(0),
        np.exp(np.stack([A @ B, -A @ B], 1) / 9).sum(2),
    ],
)
def test_no_reshape_or_join_stands_between_a_product_and_its_reduction(result):
    for node in of_kind(after(untangled, result), Reshape | Concat):
        assert node.size <= result.size or not of_kind(in_order([node]), Contract)


@pytest.mark.parametrize("result", [A @ B / 4, A @ B * 10, A @ B * 0, 2 / (A @ B)])
def test_a_scalar_stays_after_its_product(result):
    assert after(rewrite, result)[-1] is node_of(result)


def test_a_sum_over_a_broadcast_product_is_a_contraction():
    nodes = after(rewrite, (A[:, :, None] * B).sum(1))
    assert len(of_kind(nodes, Contract)) == 1
    assert not of_kind(nodes, Map | Reduce)


def test_a_sum_over_one_factor_alone_is_not_since_it_would_move_nan():
    result = (ct.asarray([0.0, 1])[:, None] * np.array([np.inf, 1])).sum()
    assert not of_kind(after(rewrite, result), Contract)
    assert np.isnan(ct.compute(result))


@pytest.mark.parametrize("scores", [A @ B, ODD], ids=["finite", "not"])
def test_softmax_and_log_sum_exp(scores):
    weights = np.exp(scores - scores.max(1, keepdims=True))
    values = np.ones((scores.shape[1], 2))
    softmax = (weights / weights.sum(1, keepdims=True)) @ values
    assert after(lighten, softmax)[-1] is node_of(softmax)
    reducers = [x.reducer.name for x in of_kind(after(lighten, weights.sum(1)), Reduce)]
    assert reducers == ["sumexp"]
    for result in (softmax, weights.sum(1)):
        np.testing.assert_allclose(ct.compute(result), evaluate(node_of(result)))


def test_a_map_of_a_transpose_is_the_transpose_of_the_map():
    nodes = after(rewrite, np.abs(A).T + np.abs(A.T))
    assert len(of_kind(nodes, Map)) == 2
    assert len(of_kind(nodes, View)) == 1


def test_maps_over_a_join_of_maps_go_into_its_pieces():
    joined = np.concatenate([A * 2, A[:7] + 1, B.T / 4])
    nodes = after(in_pieces, np.abs(joined - 1) * np.arange(61.0)[:, None])
    assert of_kind(nodes, Concat) == nodes[-1:]
    assert [x.shape[0] for x in nodes[-1].operands] == [24, 7, 30]


def test_a_join_that_two_results_read_stays_whole():
    joined = np.concatenate([A * 2, A + 1])
    result = np.abs(joined).sum(0) + np.exp(joined).max(0)
    assert after(in_pieces, result)[-1] is node_of(result)


def test_a_gather_from_a_join_takes_runs_of_its_pieces():
    joined = np.concatenate([A * 2, A + 1, B.T / 4])
    nodes = after(push_slices, joined[[50, 49, 70, 3, 3, 3]])
    assert [x.shape[0] for x in nodes[-1].operands] == [3, 3]


def test_a_gather_of_one_row_again_and_again_is_a_broadcast():
    nodes = after(push_slices, np.exp(A)[[5] * 40])
    assert [x.shape for x in of_kind(nodes, Map)] == [(1, 2)]
    assert not any(x.selects for x in of_kind(nodes, View))
