"""ct.Array: NumPy's values and errors, Dask's chunks, and Dask for all the rest."""

import copy
import operator
import pickle
import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from nodes import interpreted, node_of, opaque, origins

import contractile as ct
from contractile.dask_interop import as_lazy, lazy
from contractile.ir import Contract, Select, in_order

A = np.random.default_rng(0).integers(-3, 4, (5, 7, 3)).astype("f8")
M = A[:, :, 0].copy()
HOLES = np.where(A == 2, np.nan, A)
DTYPES = ["?", "i1", "u2", "i8", "f2", "f4", "c8"]


def chunked(values):
    return da.from_array(values, (2, 3, 2)[: values.ndim])


def assert_planned(found, expected):
    assert isinstance(found, ct.Array)
    assert not opaque(found)
    expected = np.asarray(expected)
    assert found.dtype == expected.dtype
    rtol = 4 * np.finfo(expected.dtype).eps if expected.dtype.kind in "fc" else 0
    np.testing.assert_allclose(interpreted(found), expected, rtol, strict=True)


SPELLINGS = """
x[1:, ::-2]; x[2]; x[..., None, -1]; x[:, [4, 0, 0, -1]]; x[:, A[0, :, 0] > 0]; x[[]]
x[A[:, 0, 0] > 0]; x[3:1]; x[np.int8(1), np.array(2)]; np.take(x, [2, 0], axis=1)
x.T; x.transpose(1, 0, 2); x.transpose([2, 0, 1]); np.transpose(x, (-1, 0, 1))
x.swapaxes(0, -1); np.moveaxis(x, 0, 2); np.rollaxis(x, 2); np.flip(x, 1)
x.reshape(35, 3); x.reshape((-1,)); np.reshape(x, (5, 21)); x.ravel(); x.flatten()
x[:1].squeeze(); np.expand_dims(x, 1); np.broadcast_to(x[:, :1], (2, 5, 4, 3))
np.diagonal(x); np.diagonal(x, -1, 2, 1); np.diagonal(x, 9); x.trace(); np.trace(x, 1)
x + 1; 2 - x; x * A; A / (x + 9); x // 2; 7 % (x + 9); x ** 2; 2 ** x; -x; +x; abs(x)
x > 0; 0 >= x; x == x[0]; ~(x != 1); (x > 0) & (x < 2); x + [1, 2, 3]; divmod(x, 2)[1]
x.astype("i2") << 2; x.astype("f4") * np.float64(2); x.astype("f4") * np.array(2.0)
np.exp(x); np.arctan2(A, x); scipy.special.erf(x); np.add(x, 1, dtype="f4")
np.where(x > 0, x, 0); np.where(A > 0, 1, x); np.clip(x, -1, 1); x.clip(max=A[0])
np.nan_to_num(x / x, nan=5); (x / 3).round(1); (x * 1j).real; np.imag(x * 1j); x.imag
(x * 1j).conj(); np.triu(x, 1); np.tril(x[0], -1); np.zeros_like(x)
np.concatenate([x, A, x[:0]]); np.concatenate((x, x > 0), -1); np.stack([x, -x], 2)
np.concatenate([x, x], None); x @ A[0].T; A[0] @ x[0].T; x[0, 0] @ x[0, 1]
x.dot(x[0].T); np.ones_like(x, "i1"); np.inner(x, A[0]); np.vdot(x * 1j, x + 2j)
x.diagonal(1); x.mT; np.diag(x[0], -1); np.clip(x, 0, 1, out=None)
np.dot(x, A[0, 0]); np.matmul(x, x.swapaxes(1, 2)); np.outer(x[0], x[1, 1])
np.tensordot(x, A, ([0, 2], [0, 2])); np.einsum("ijk,ljk", x, x)
np.einsum(x, [0, 1, 2], A[0], [1, 2], [2, 0]); np.einsum("ijk->ki", x, optimize=True)
x.sum(); x.sum(1, "f4"); np.sum(x, (0, 2), keepdims=True); x.mean(-1); x.prod(2)
x.var(0, ddof=1); np.std(x, 1); x.min(0); np.amax(x, 1); x.argmin(); x.argmax(1)
np.argmax(x, 0, keepdims=True); x.any(0); np.all(x, 2); np.count_nonzero(x, 1)
np.linalg.norm(x); np.linalg.norm(x, axis=1); np.linalg.norm(x[0], "fro")
np.linalg.norm(x, 1, 0); np.linalg.norm(x, -np.inf, 2, True); np.linalg.norm(x, 3, 0)
np.linalg.norm(x, 0, 0); np.linalg.norm(x * (1 + 2j), axis=0)
"""


@pytest.mark.parametrize("text", SPELLINGS.strip().replace("\n", "; ").split("; "))
@pytest.mark.filterwarnings("ignore")
def test_numpys_values_and_dasks_chunks(text):
    def spelled(x):
        return eval(text, globals(), {"x": x})

    found = spelled(ct.asarray(chunked(A)))
    assert_planned(found, spelled(A))
    try:
        theirs = spelled(chunked(A))
    except (ValueError, TypeError, NotImplementedError, AssertionError, AttributeError):
        return
    if isinstance(theirs, da.Array):
        assert found.chunks == theirs.chunks


REDUCTIONS = ["sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax"]


@pytest.mark.parametrize(
    "name", [*REDUCTIONS, *(f"nan{x}" for x in REDUCTIONS), "any", "all"]
)
@pytest.mark.filterwarnings("ignore")
def test_reductions_of_every_dtype_empty_or_of_rank_0(name):
    reduce = getattr(np, name)
    cases = [(abs(M[:3, :4]).astype(x), 0) for x in DTYPES]
    cases += [(HOLES, 1)] + [(HOLES, ())] * ("arg" not in name)
    for values in (np.zeros((0, 3)), np.zeros((0, 0), "i1"), np.array(2.0)):
        cases += [(values, axis) for axis in (None, 0, 1)]
    for values, axis in cases:
        try:
            expected = reduce(values, axis)
        except (ValueError, TypeError) as error:
            with pytest.raises(type(error)):
                reduce(ct.asarray(values), axis)
        else:
            assert_planned(reduce(ct.asarray(values), axis), expected)


def test_a_mean_in_half_precision_does_not_overflow():
    hundreds = np.full(70_000, 100, "f2")
    for mean in (np.mean, np.nanmean):
        assert_planned(mean(ct.asarray(hundreds)), np.float16(100))


def test_an_all_nan_slice_has_no_position():
    found = np.nanargmax(ct.asarray([[1, np.nan], [2, np.nan]]), axis=0)
    with pytest.raises(ValueError, match="All-NaN slice"):
        found.compute()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("exponent", [2, 2.0, 0.5, 3, True])
@pytest.mark.filterwarnings("ignore")
def test_powers_are_those_of_numpys_operator(dtype, exponent):
    values = np.array([0, 1, 3, -np.inf if dtype[0] == "f" else 2]).astype(dtype)
    assert_planned(ct.asarray(values) ** exponent, values**exponent)


def test_topk_is_dasks():
    values = np.random.default_rng(1).permutation(105).reshape(5, 7, 3)
    for name in ("topk", "argtopk"):
        for k, axis in [(2, 0), (-3, 1), (1, -1)]:
            theirs = getattr(chunked(values), name)(k, axis)
            ours = getattr(ct.asarray(chunked(values)), name)(k, axis)
            assert_planned(ours, theirs.compute())
            assert ours.chunks == theirs.chunks


MISTAKES = """
x[5]; x[0, 0, 0, 0]; x[..., ...]; x[:, [7]]; x[np.ones(4, bool)]; x[::0]; x[x[0] > 0]
x.transpose(0, 1); x.swapaxes(0, 3); x.reshape(4, -1); x.squeeze(0); x[0, 0].trace()
np.broadcast_to(x, (5, 1, 3)); x + M; x & 1; -(x > 0); x.astype("u1") + 300
x.astype(int) ** -1; x.astype(int, casting="safe"); np.add(x, 1, dtype=int); x @ x
np.concatenate([x, M]); np.concatenate([x, x[:, :2]]); np.stack([x, x[1:]]); x @ 2
np.tensordot(x, x[:, :1], ([1], [1])); np.einsum("ij", x); x.sum(3); x.sum((0, 0))
x[:0].max(0); x.argmax((0, 1)); np.concatenate([x.sum(), x.sum()]); np.stack([x], 4)
"""


@pytest.mark.parametrize("text", MISTAKES.strip().replace("\n", "; ").split("; "))
def test_numpys_errors_come_at_the_line(text):
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as theirs:
        eval(text, globals(), {"x": A})
    with pytest.raises(theirs.type):
        eval(text, globals(), {"x": ct.asarray(A)})


def test_a_plain_dask_array_on_the_left():
    ours, theirs = ct.asarray(M), chunked(M)
    for combine in (operator.sub, operator.lt, np.maximum, lambda a, b: a.T @ b):
        assert_planned(combine(theirs, ours), combine(M, M))
    assert_planned(np.concatenate([theirs, ours]), np.concatenate([M, M]))


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x.cumsum(0),
        lambda x: np.diff(x),
        lambda x: x.astype("U4"),
        lambda x: np.modf(x / 2)[0],
        lambda x: np.linalg.norm(x, 1),
        lambda x: x * np.timedelta64(1, "s"),
        lambda x: x[:, chunked(np.array([2, 0]))],
        lambda x: x + np.ma.masked_less(M, 0),
    ],
)
def test_what_dask_answers_has_dasks_chunks(other):
    found, expected = other(ct.asarray(chunked(M))), other(chunked(M))
    numbers = expected.dtype.kind == "f" and not np.ma.isMA(expected.compute())
    assert type(found) is (ct.Array if numbers else da.Array)
    assert found.chunks == expected.chunks
    np.testing.assert_array_equal(found.compute(), expected.compute(), strict=True)


def test_an_array_index_moves_its_axis_as_in_numpy():
    assert_planned(ct.asarray(A)[0, :, [2, 1]], A[0, :, [2, 1]])


def test_map_blocks_sees_the_chunks_that_were_asked_for():
    x = ct.matmul(M, M.T).rechunk((2, -1)) - 1
    assert x.chunks == ((2, 2, 1), (5,))
    assert x.rechunk({1: 3}).chunks == ((2, 2, 1), (3, 2))
    sums = x.map_blocks(lambda rows: rows.sum(1), drop_axis=1)
    np.testing.assert_array_equal(sums.compute(), (M @ M.T - 1).sum(1))
    with pytest.raises(ValueError, match="add up"):
        x.rechunk(((1, 1), (5,)))


def test_nothing_is_planned_until_dask_asks(monkeypatch):
    asked = []
    monkeypatch.setattr(
        lazy, "planned_chunks", lambda *_: asked.append(1) or ((5,),) * 2
    )
    x = ct.matmul(M, M.T)
    y = np.exp(x - x.mean(0)).rechunk(2).T[1:]
    assert dask.is_dask_collection(y)
    assert (len(y), y.nbytes, np.shape(y), np.result_type(y)) == (4, 160, (4, 5), "f8")
    y[y > 0], np.nonzero(y)
    assert not asked
    assert y.chunks == ((1, 2, 1), (2, 2, 1))
    assert asked == [1]


def test_a_long_chain_needs_no_recursion():
    x = ct.asarray(chunked(M))
    for _ in range(1500):
        x = x + 1
    assert x.chunks == chunked(M).chunks
    assert len(x.dask.layers) == 1
    assert_planned(pickle.loads(pickle.dumps(x)), M + 1500)


def test_equal_expressions_are_one_node():
    x = ct.asarray(M)
    assert node_of((x * M).sum(0)) is node_of(np.sum(np.multiply(x, M), axis=0))


def test_a_small_numpy_argument_is_taken_as_it_is_at_the_call():
    x, buffer, results = ct.asarray(M), np.zeros(7), []
    for n in range(3):
        buffer[:] = n
        results.append(x + buffer)
    for n, result in enumerate(results):
        assert_planned(result, M + n)


def test_the_smallest_budget_is_carried_along():
    x = ct.matmul(M, M.T, memory="50MB", chunks=2)
    y = ct.matmul(M, M.T, memory="70MB")
    assert as_lazy(x, "x").cells == (2, 2)
    for z in ((y + x).max(1), da.exp(x), x.cumsum(0) + y, ct.matmul(y, x.cumsum(0))):
        assert (as_lazy(z, "z").memory, as_lazy(z, "z").cells) == (50_000_000, None)


def _assign(x):
    x[1] = 9


def _assign_masked(x):
    x[x > 1] = 9


@pytest.mark.parametrize(
    "change",
    [
        _assign,
        _assign_masked,
        lambda x: np.add(x, 1, out=x),
        lambda x: np.sum(np.stack([x, x]), 0, out=x),
    ],
)
@pytest.mark.parametrize("kind", [ct.asarray, chunked])
def test_a_change_in_place_reaches_that_array_alone(change, kind):
    x = kind(M) * 2
    earlier = [ct.asarray(x) + 0, ct.asarray(x).copy(), copy.copy(x), copy.deepcopy(x)]
    stacked, expected = np.stack([ct.asarray(x)]), M * 2
    x.__dask_keys__()
    change(x), change(expected)
    for found in (x.compute(scheduler="sync"), interpreted(x), interpreted(x + 0)):
        np.testing.assert_array_equal(found, expected)
    for array in (*earlier, stacked[0]):
        np.testing.assert_array_equal(interpreted(array), M * 2)
        np.testing.assert_array_equal(array.compute(scheduler="sync"), M * 2)


def test_masking_in_place_leaves_the_array_to_dask():
    x = ct.asarray(M) + 1
    x[0] = np.ma.masked
    assert x.compute().mask[0].all()
    assert (x * 2).compute().mask[0].all()


@pytest.mark.parametrize(
    "trip",
    [
        lambda x: pickle.loads(pickle.dumps(x)),
        copy.copy,
        copy.deepcopy,
        lambda x: x.persist(scheduler="sync"),
        lambda x: dask.persist(x)[0],
        lambda x: dask.optimize(x)[0],
    ],
)
def test_it_stays_an_array(trip):
    hidden = chunked(M).cumsum(0)
    for x, expected in [
        (ct.matmul(M, M.T, chunks=2) + 1, M @ M.T + 1),
        (ct.asarray(chunked(M) * 2), M * 2),
        (ct.asarray(hidden), M.cumsum(0)),
        (ct.asarray(hidden) + 1, M.cumsum(0) + 1),
        (ct.asarray(M)[ct.asarray(M) > 0], M[M > 0]),
    ]:
        after = trip(x)
        assert type(after) is ct.Array
        np.testing.assert_equal(after.chunks, x.chunks)
        np.testing.assert_array_equal(after.compute(), expected)
        np.testing.assert_array_equal(dask.compute(after)[0], expected)


def test_a_persisted_array_is_not_taken_for_the_one_that_made_it():
    calls = []
    theirs = chunked(M).map_blocks(lambda x: calls.append(1) or x, meta=M[:0, :0])
    before = ct.asarray(theirs)
    (after,) = dask.persist(before)
    assert (after.name, opaque(before), opaque(after)) == (before.name, True, False)


def test_which_calls_use_the_driver(monkeypatch):
    calls = []

    def driver(x, **keywords):
        calls.append(keywords)
        return interpreted(x)

    monkeypatch.setattr(ct.driver, "compute", driver)
    total = ct.asarray(M).sum()
    assert total.compute(scheduler="sync") == M.sum()
    assert not calls
    assert [np.asarray(total), float(total), bool(total == M.sum())] == [
        M.sum()
    ] * 2 + [1]
    total.compute(memory="1GB", progress=False)
    assert len(calls) == 4
    assert calls[-1] == {
        "out": None,
        "memory": "1GB",
        "progress": False,
        "report": None,
    }
    with pytest.raises(TypeError, match="memory="):
        total.compute(scheduler="sync", memory="1GB")


def test_the_types_of_results_of_rank_0():
    product = ct.linear([1.0], [2.0], 3.0)
    assert type(product.compute()) is np.ndarray
    assert type((product + 1).compute()) is np.float64


@pytest.mark.parametrize(
    "select",
    [
        lambda x: x[x > 0],
        lambda x: (x + 1)[A > 0],
        lambda x: np.argwhere(x > 1),
        lambda x: np.nonzero(x)[1],
        lambda x: np.where(x < 0)[2],
        lambda x: np.flatnonzero(x),
    ],
)
def test_selections(select):
    found, expected = select(ct.asarray(chunked(A))), select(A)
    assert isinstance(node_of(found), Select)
    assert found.ndim == expected.ndim
    np.testing.assert_array_equal(ct.compute(found), expected, strict=True)
    np.testing.assert_array_equal(found.compute(scheduler="sync"), expected)
    assert type(found + 1) is ct.Array
    assert ct.einsum("...->", found + 1).compute() == (expected + 1).sum()
    assert found.compute_chunk_sizes().shape == expected.shape
    np.testing.assert_array_equal(interpreted(found * 2), expected * 2)


def test_a_sparse_array_is_planned_wherever_it_stands():
    weights = scipy.sparse.csr_array(M)
    x = ct.asarray(weights)
    for product in (x.T @ M, ct.asarray(M.T) @ weights, ct.matmul(x.T, M)):
        assert isinstance(node_of(product), Contract)
        assert_planned(product, M.T @ M)
    for other, expected in [(x + 1, M + 1), (x[1], M[1]), (da.exp(x), np.exp(M))]:
        assert_planned(ct.asarray(other), expected)
    bias = scipy.sparse.csr_array(np.ones((5, 5)))
    assert_planned(ct.linear(M, M, bias), M @ M.T + 1)


def test_a_bias_in_half_precision_is_rounded_once():
    x, weight = np.float16([[2048, 1]]), np.float16([[1, 1]])
    assert_planned(ct.linear(x, weight, np.float16([1])), np.float16([[2050]]))


def test_only_our_own_contractions_warn_of_small_integers():
    x = ct.asarray(M.astype("i1"))
    with warnings.catch_warnings(action="error"):
        for product in (x @ x.T, np.einsum("ij,kj", x, x), np.dot(x, x.T)):
            assert any(isinstance(n, Contract) for n in in_order([node_of(product)]))
    with pytest.warns(RuntimeWarning, match="wraps"):
        ct.matmul(x, x.T)


def test_an_operation_that_changes_nothing_adds_no_tasks():
    x = ct.matmul(M, M.T, chunks=2)
    for same in (x[:], x.astype("f8"), x.real, x.transpose(0, 1)):
        assert same is not x
        assert (same.name, as_lazy(same, "same").cells) == (x.name, (2, 2))


def test_arrays_on_a_cluster(client):
    made = ct.from_function(lambda region: M[region], M.shape, "f8", chunks=3)
    held = made.persist(scheduler=client)
    assert type(held) is ct.Array
    assert [origin.held for origin in origins(held + 1)] == [True]
    np.testing.assert_array_equal(client.compute(held).result(), M)
    doubled = da.exp(held) * made.cumsum(0)
    np.testing.assert_allclose(doubled.compute(), np.exp(M) * M.cumsum(0))


def test_reductions_take_dasks_arguments_too():
    x = ct.asarray(A)
    assert_planned(x.sum(1, None, True), A.sum(1, keepdims=True))
    assert_planned(x.max(1, True, 4), A.max(1, keepdims=True))
    assert_planned(x.var(1, None, True, 1), A.var(1, ddof=1, keepdims=True))
    assert_planned(x.mean(axis=[0, 1], split_every=2), A.mean((0, 1)))
