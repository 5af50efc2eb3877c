"""Small inputs that other libraries have got wrong, one test for each kind of fault."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from strategies import assert_same

import contractile as ct


@pytest.fixture(params=["x.compute", "ct.compute"])
def compute(request):
    return da.Array.compute if request.param == "x.compute" else ct.compute


@pytest.fixture(params=["planned", "small tiles"])
def any_tiles(request):
    if request.param == "small tiles":
        request.getfixturevalue("small_tiles")


def chunked(values, chunks, dtype=None):
    return da.from_array(np.asarray(values, dtype), chunks=chunks)


@pytest.mark.usefixtures("any_tiles")
class TestValues:
    @pytest.mark.parametrize("c", [1, 2, 4])
    def test_negative_axes(self, compute, c):
        a, b = chunked(np.arange(8.0).reshape(2, 4), c), chunked(np.ones(4), c)
        assert_same(compute(ct.tensordot(a, b, ([-1], [0]))), [6.0, 22.0])

    @pytest.mark.parametrize("c", [1, 2, 4])
    def test_booleans_are_or_of_and(self, compute, c):
        x = chunked([True] * 4, c)
        assert_same(compute(ct.matmul(x, x)), True)

    @pytest.mark.parametrize("c", [1, 2, 4])
    def test_integers_wrap_with_a_warning(self, compute, c):
        x = chunked([10] * 4, c, "int8")
        with pytest.warns(RuntimeWarning, match="int8.*dtype="):
            wrapped = ct.matmul(x, x)
        assert_same(compute(wrapped), np.int8(-112))
        assert_same(compute(ct.matmul(x, x, dtype="int32")), np.int32(400))

    def test_a_chunked_integer_sum_keeps_its_dtype(self, compute):
        x = np.arange(8, dtype="int32").reshape(2, 4)
        assert_same(compute(ct.matmul(chunked(x, 2), chunked(x.T, 2))), x @ x.T)

    def test_an_operand_is_promoted_before_its_own_sum(self, compute):
        result = ct.einsum("ij,i->i", np.ones((2, 4), bool), np.ones(2))
        assert_same(compute(result), [4.0, 4.0])

    @pytest.mark.parametrize("optimize", ["auto", False, [(0, 1), (0, 1)]])
    def test_a_pair_is_promoted_to_the_dtype_of_all(self, compute, optimize):
        true = np.ones(4, bool)
        result = ct.einsum("i,i,j->j", true, true, np.ones(2), optimize=optimize)
        assert_same(compute(result), [4.0, 4.0])

    def test_half_precision_is_rounded_once(self, compute):
        a, b = chunked([300, 300], 1, "float16"), chunked([300, -300], 1, "float16")
        assert_same(compute(ct.matmul(a, b)), np.float16(0))

    def test_casting_is_checked(self, compute):
        x = np.ones((2, 2))
        with pytest.raises(TypeError, match="float64 to float32.*casting='same_kind'"):
            ct.einsum("ij,jk", x, x, dtype="f4")
        result = ct.einsum("ij,jk", x, x, dtype="f4", casting="same_kind")
        assert_same(compute(result), np.full((2, 2), 2, "f4"))

    def test_a_diagonal_of_oblong_chunks(self, compute):
        x = chunked(np.arange(16.0).reshape(4, 4), (2, 4))
        assert_same(compute(ct.einsum("ii->i", x)), [0.0, 5.0, 10.0, 15.0])

    @pytest.mark.parametrize("unroll_dim", [None, 0, 1])
    def test_all_three_expand(self, compute, unroll_dim):
        x = np.array([1.0, 2.0, 3.0])
        kept = ct.trilinear(x, x, x, [0], [0], [0], [], unroll_dim)
        summed = ct.trilinear(x, x, x, [0], [0], [0], [0], unroll_dim)
        assert_same(compute(kept), [[1.0, 8.0, 27.0]])
        assert_same(compute(summed), [1.0, 8.0, 27.0])

    @pytest.mark.parametrize("unroll_dim", [0, 1])
    def test_an_unroll_axis_that_one_operand_broadcasts(self, compute, unroll_dim):
        x, column = np.arange(1.0, 7.0).reshape(2, 3), np.array([[1.0], [2.0]])
        result = ct.trilinear(x, x, column, [], [], [], [1], unroll_dim)
        assert_same(compute(result), [14.0, 154.0])

    def test_a_batch_of_three_vectors_is_crossed_along_the_last_axis(self, compute):
        a = np.arange(9.0).reshape(3, 3)
        assert_same(compute(ct.cross(a, a**2)), np.cross(a, a**2, axis=-1))

    def test_chunked_components(self, compute):
        a, b = np.arange(12.0).reshape(4, 3), np.array([2.0, 3.0, 5.0])
        assert_same(compute(ct.cross(chunked(a, 1), b)), np.cross(a, b))

    def test_transpose_and_adjoint_differ(self, compute):
        x, y = [[1j, 2]], [[1j, 1]]
        assert_same(compute(ct.batch_dot(x, y, transpose_y=True)), [[1 + 0j]])
        assert_same(compute(ct.batch_matmul(x, y, adj_y=True)), [[3 + 0j]])

    @pytest.mark.parametrize("together", [dask.compute, ct.compute])
    def test_an_array_and_its_transpose_share_bytes_but_not_results(self, together):
        x, y = np.arange(9.0).reshape(3, 3), np.arange(6.0).reshape(3, 2)
        plain, flipped = together(ct.matmul(x, y), ct.matmul(x.T, y))
        assert_same(plain, x @ y)
        assert_same(flipped, x.T @ y)


def test_an_inner_length_of_one_does_not_broadcast():
    with pytest.raises(ValueError, match="inner lengths.*length 1 but.*length 4"):
        ct.matmul(da.ones((2, 1), chunks=1), da.ones((4, 2), chunks=1))


def test_unknown_chunk_sizes(compute):
    x = chunked([1.0, 2.0, 3.0, 4.0], 2)
    a, b = x[x != 2], x[x != 4]
    with pytest.raises(ValueError, match="einsum: operand 0.*compute_chunk_sizes"):
        ct.einsum("i,i", a, b)
    result = ct.einsum("i,i", a.compute_chunk_sizes(), b.compute_chunk_sizes())
    assert_same(compute(result), 19.0)


def test_a_chain_is_contracted_pairwise():
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-3, 4, (60, 60)) * 1.0 for _ in range(4)]
    operands = [chunked(array, 10).map_blocks(np.copy) for array in arrays]
    result = ct.einsum("ab,bc,cd,de->ae", *operands)
    given = set().union(*(operand.dask for operand in operands))
    assert len(set(result.dask) - given) <= 3 * 6**3
    assert ct.explain(result).flops <= 3 * 2 * 60**3
    assert_same(result.compute(), np.linalg.multi_dot(arrays))


def test_a_small_result_is_one_block():
    x = da.ones((100, 2), chunks=-1)
    assert ct.einsum("ik,jk->ij", x, x).numblocks == (1, 1)


def test_a_broadcast_operand_is_not_replicated():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, s) * 1.0 for s in [(512, 16, 1, 64), (16, 64, 64)])
    ct.compute(ct.matmul(a, b))  # Whatever is imported on first use is not counted.
    tracemalloc.start()
    try:
        result = ct.compute(ct.matmul(a, b))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(result, a @ b)
    # One copy of b for each of the 512 batches would be 64 times the result.
    assert peak < 5 * result.nbytes


def test_concurrent_tasks_keep_their_own_values(compute):
    rows = np.repeat([1.0, 2.0, 3.0, 4.0], 100_000)[:, None] * np.ones(3)
    x = chunked(rows, (100_000, 3))
    with dask.config.set(scheduler="threads", num_workers=4):
        for _ in range(20):
            result = ct.linear(x, np.eye(3), chunks=x.chunks)
            assert np.array_equal(compute(result), rows)
