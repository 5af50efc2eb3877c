"""contractile as opt_einsum's backend, and opt_einsum's optimizers as its own."""

from itertools import pairwise

import cotengra
import dask.array as da
import numpy as np
import opt_einsum as oe
import pytest
from opt_einsum.testing import rand_equation
from strategies import assert_same

import contractile as ct

CHAIN = "ab,bc,cd->ad"
CHAIN_SHAPES = [(50, 2), (2, 60), (60, 3)]


def arrays_of(shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape) * 1.0 for shape in shapes]


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        (CHAIN, CHAIN_SHAPES),
        ("ab,bc->ca", [(2, 3), (3, 5)]),  # tensordot, then a transpose
        ("a,b->ab", [(2,), (3,)]),
        ("bij,bjk,bk->bi", [(7, 2, 3), (7, 3, 5), (7, 5)]),
        ("aab,...b->...a", [(2, 2, 3), (5, 7, 3)]),
        ("ab,ab,->", [(2, 3), (2, 3), ()]),
        ("ab->b", [(2, 3)]),
    ],
)
@pytest.mark.parametrize("lazy", [False, True])
def test_as_a_backend(subscripts, shapes, lazy):
    arrays = arrays_of(shapes)
    operands = [da.from_array(array, chunks=4) if lazy else array for array in arrays]
    result = oe.contract(subscripts, *operands, backend="contractile")
    assert isinstance(result, da.Array)
    assert_same(ct.compute(result), np.einsum(subscripts, *arrays))


def test_a_reusable_expression_on_files(tmp_path):
    arrays = arrays_of(CHAIN_SHAPES)
    for number, array in enumerate(arrays):
        np.save(tmp_path / f"{number}.npy", array)
    expression = oe.contract_expression(CHAIN, *CHAIN_SHAPES)
    operands = [ct.open(tmp_path / f"{number}.npy") for number in range(3)]
    result = expression(*operands, backend="contractile")
    assert_same(ct.compute(result), np.einsum(CHAIN, *arrays))


def test_the_backend_passes_keywords_on():
    x = np.full((2, 4), 10, "int8")
    # opt_einsum gives keywords to einsum only, which use_blas=False makes it call.
    options = {"backend": "contractile", "use_blas": False, "dtype": "int32"}
    result = oe.contract("ik,jk->ij", x, x, **options)
    assert_same(ct.compute(result), np.full((2, 2), 400, "int32"))


def test_opt_einsums_symbols_are_labels():
    symbols = [oe.get_symbol(number) for number in range(45, 115)]
    terms = [a + b for a, b in pairwise(symbols)]
    subscripts = f"{','.join(terms)}->{symbols[0]}{symbols[-1]}"
    result = ct.einsum(subscripts, *[np.array([[1, 1], [0, 1]])] * len(terms))
    assert_same(ct.compute(result), np.array([[1, len(terms)], [0, 1]]))


OPTIMIZERS = {
    **{str(name): lambda name=name: name for name in (True, False, "auto-hq", "dp")},
    **{name: lambda name=name: name for name in ("greedy", "optimal", "branch-2")},
    "opt_einsum random": lambda: oe.RandomGreedy(max_repeats=4),
    "opt_einsum dynamic": lambda: oe.DynamicProgramming(minimize="size"),
    "cotengra greedy": cotengra.GreedyOptimizer,
    "cotengra optimal": cotengra.OptimalOptimizer,
    "cotengra hyper": lambda: cotengra.HyperOptimizer(
        methods=["greedy"], max_repeats=4, parallel=False, optlib="random"
    ),
    "cotengra reusable": lambda: cotengra.ReusableHyperOptimizer(
        methods=["greedy"], max_repeats=4, parallel=False, optlib="random"
    ),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_gives_the_same_values(optimizer):
    subscripts, shapes = rand_equation(6, 3, n_out=2, d_max=3, seed=0)
    arrays = arrays_of(shapes)
    result = ct.einsum(subscripts, *arrays, optimize=OPTIMIZERS[optimizer]())
    expected = np.einsum(subscripts, *arrays)
    assert_same(result.compute(), expected)
    assert_same(ct.compute(result), expected)


class Fixed(oe.paths.PathOptimizer):
    def __init__(self, path):
        self.path = path

    def __call__(self, inputs, output, size_dict, memory_limit=None):
        return self.path


LEFT_FIRST = 2 * (50 * 2 * 60 + 50 * 60 * 3)
RIGHT_FIRST = 2 * (2 * 60 * 3 + 50 * 2 * 3)


@pytest.mark.parametrize(
    ("optimize", "flops"),
    [
        ("auto", RIGHT_FIRST),
        (False, LEFT_FIRST),
        ([(0, 1), (0, 1)], LEFT_FIRST),
        ([(1, 2), (0, 1)], RIGHT_FIRST),
        (["einsum_path", (0, 1), (0, 1)], LEFT_FIRST),
        (Fixed([(0, 1), (0, 1)]), LEFT_FIRST),
        (cotengra.OptimalOptimizer(), RIGHT_FIRST),
    ],
)
def test_optimize_decides_the_order(optimize, flops):
    result = ct.einsum(CHAIN, *arrays_of(CHAIN_SHAPES), optimize=optimize)
    assert ct.explain(result).flops == flops


def test_each_kind_of_array_keeps_its_backend():
    """opt_einsum remembers a backend for each class that it has met."""
    ours, dasks = ct.asarray(np.eye(3)), da.eye(3)
    for x in (dasks, ours, dasks, ours):
        assert type(oe.contract("ij,jk->ik", x, x)) is type(x)
