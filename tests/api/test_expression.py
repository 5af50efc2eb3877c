"""Expressions, ``compute(out=)``, and plain calls that repeat."""

import gc
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import dask.array as da
import numpy as np
import pytest
from forcing import forced, smallest_tiles
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import contractile as ct
from contractile.driver import eager, in_memory, tiled_plans
from contractile.partition import forget_plans
from contractile.partition.plan_cache import Recent
from contractile.scheduler_config.blas import blas_of_one_caller

rng = np.random.default_rng(0)
DTYPES = ["f8", "f4", "c16", "f2", "i8", "u1", "?"]


@contextmanager
def counted(module, name):
    with mock.patch.object(module, name, wraps=getattr(module, name)) as spy:
        yield spy


@pytest.fixture(params=["eager", "tasks"])
def route(request):
    """Runs a test each way, and checks that it went that way."""
    with forced(eager=request.param == "eager"), counted(in_memory, "run_tiles") as run:
        yield request.param
    assert run.called == (request.param == "tasks")


def layouts(array):
    """The same values in other arrangements of memory."""
    spaced = np.repeat(array[..., None], 2, -1)[..., 0]
    swapped = array.astype(array.dtype.newbyteorder())
    flipped = np.flip(np.flip(array).copy()) if array.ndim else array.copy()
    cropped = np.pad(array, 1)[(slice(1, -1),) * array.ndim] if array.ndim else array
    return [array.copy(), array.copy("F"), spaced, swapped, flipped, cropped]


def random_case(pick):
    size = {x: pick.choice([1, 2, 3, 5, 17]) for x in "abcde"}
    terms = [
        "".join(pick.choices("abcde", k=pick.randint(0, 3)))
        for _ in range(pick.randint(1, 4))
    ]
    labels = sorted(set("".join(terms)))
    output = "".join(pick.sample(labels, pick.randint(0, min(3, len(labels)))))
    shapes = [tuple(size[x] for x in term) for term in terms]
    return f"{','.join(terms)}->{output}", shapes


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_expressions_agree_with_numpy(dtype, monkeypatch):
    monkeypatch.setattr(eager, "_POOLED_BYTES", 100)
    pick = random.Random(dtype)
    for _ in range(60):
        equation, shapes = random_case(pick)
        arrays = [np.array(rng.integers(0, 3, x)).astype(dtype) for x in shapes]
        fixed = [n for n in range(len(shapes)) if pick.random() < 0.2]
        given = [x if n in fixed else x.shape for n, x in enumerate(arrays)]
        planned = ct.expression(equation, *given, dtype=dtype, constants=fixed)
        wide = [x.astype("f4") if dtype == "f2" else x for x in arrays]
        with np.errstate(over="ignore"):
            expected = np.einsum(equation, *wide).astype(dtype)
        arrays = [pick.choice(layouts(x)) for x in arrays]
        for result in (
            planned(*(x for n, x in enumerate(arrays) if n not in fixed)),
            ct.compute(ct.einsum(equation, *arrays, dtype=dtype)),
        ):
            assert type(result) is np.ndarray and result.flags.c_contiguous
            assert result.flags.writeable
            assert not any(np.shares_memory(result, x) for x in arrays)
            assert_array_equal(result, expected, equation, strict=True)


def test_any_layout_and_out(route):
    a, b = rng.random((19, 3, 18)), rng.random((3, 7))
    planned = ct.expression("ikj,kl->ilj", a.shape, b.shape)
    for x, out in zip(layouts(a), layouts(np.zeros((19, 7, 18))), strict=True):
        assert planned(x, b, out=out) is out
        assert_allclose(out, np.einsum("ikj,kl->ilj", a, b))


def test_integers_wrap_exactly(route):
    a = rng.integers(-(2**62), 2**62, (5, 5))
    assert_array_equal(ct.expression("ik,kj", (5, 5), (5, 5), dtype=int)(a, a), a @ a)


def test_steps_among_constants_are_done_once():
    a, b, x = rng.random((4, 90)), rng.random((90, 3)), rng.random((3, 200))
    planned = ct.expression("ij,jk,kl->il", a, b, x.shape, constants=[0, 1])
    expected = a @ b @ x
    a[:] = 0
    assert "as 1 NumPy call " in str(planned._executable.explain())
    for each in (planned, pickle.loads(pickle.dumps(planned))):
        assert_allclose(each(x), expected)


def test_a_constant_result_is_a_new_array_each_time():
    planned = ct.expression("ij,jk", np.eye(2), np.eye(2), constants=[0, 1])
    planned()[:] = 7
    assert_array_equal(planned(), np.eye(2))


def test_a_large_expression_plans_once_and_keeps_its_budget():
    shapes = (1500, 20), (20, 1500), (1500, 1500)
    planned = ct.expression("ik,kj,ij->i", *shapes, memory="12MB")
    with (
        counted(tiled_plans, "plan_for_budget") as planning,
        counted(in_memory, "run_tiles") as run,
    ):
        for _ in range(2):
            a, b, c = map(rng.random, shapes)
            assert_allclose(planned(a, b, c), (a @ b * c).sum(1))
            forget_plans()
    assert (planning.call_count, run.call_count) == (1, 2)
    assert run.call_args.args[1].pipeline.peak_memory <= 12e6
    with pytest.raises(ValueError, match="expression: the memory budget.*too small"):
        ct.expression("ik,kj->ij", *shapes[:2], memory="1kB")(a, b)


def test_many_threads_share_an_expression(route):
    planned = ct.expression("ij,jk,kl->il", *[(70, 70)] * 3)
    arrays = rng.random((24, 70, 70))
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: planned(x, x, x), arrays))
    assert_allclose(results, arrays @ arrays @ arrays)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtype", "direct"),
    [
        ("ij,jk->ik", [(500, 500)] * 2, "f8", True),
        ("ij,j->i", [(2000, 2000), (2000,)], "f8", True),
        ("ijk,j->ik", [(200, 100, 200), (100,)], "f8", False),
        ("ij,i->j", [(50_000, 160), (50_000,)], "f4", False),  # It would drift.
    ],
)
def test_an_expression_leaves_a_brief_product_to_the_threads_of_blas(
    subscripts, shapes, dtype, direct
):
    arrays = [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]
    planned = ct.expression(subscripts, *shapes, dtype=dtype)
    with counted(in_memory, "run_tiles") as run:
        assert_array_equal(planned(*arrays), np.einsum(subscripts, *arrays))
    assert run.called != direct


def test_only_one_caller_has_threaded_blas():
    def count():
        return max(
            x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"
        )

    def call(threads, seen):
        with blas_of_one_caller(threads):
            seen.append(count())

    with threadpool_limits(2, "blas"):
        seen, full = [], count()
        with blas_of_one_caller(2):
            other = threading.Thread(target=call, args=(2, seen))
            other.start()
            other.join()
        call(1, seen)
        call(2, seen)
    assert seen == [1, 1, full]


@pytest.mark.parametrize(
    ("operands", "error", "words"),
    [
        ([np.ones((3, 5))], ValueError, r"operand 1 has shape \(3, 5\).*as \(3, 4\)"),
        ([np.ones((3, 4), "f4")], TypeError, "operand 1 has dtype float32.*float64"),
        ([np.ma.ones((3, 4))], TypeError, "operand 1 must be a plain NumPy array"),
        ([da.ones((3, 4))], TypeError, "operand 1 must be a plain NumPy array"),
        ([], TypeError, r"not constant \(1\), but got 0"),
    ],
)
def test_wrong_operands_are_named(operands, error, words):
    planned = ct.expression("ik,kj->ij", np.ones((2, 3)), (3, 4), constants=[0])
    with pytest.raises(error, match=words):
        planned(*operands)


@pytest.mark.parametrize(
    ("first", "keywords", "error", "words"),
    [
        (np.ones((2, 3)), {}, ValueError, "shape 0 must be a tuple"),
        ((2, 5), {}, ValueError, "label 'k' has length 5 in operand 0"),
        ((2, 3), {"constants": [2]}, ValueError, "constants must be positions"),
        ((2, 3), {"constants": [0]}, TypeError, "operand 0 is constant"),
        (np.ones((2, 3), "D"), {"constants": [0]}, TypeError, "cannot cast operand 0"),
        ((2, 3), {"dtype": "U1"}, TypeError, "only booleans"),
    ],
)
def test_wrong_expressions_are_refused(first, keywords, error, words):
    with pytest.raises(error, match=words):
        ct.expression("ik,kj->ij", first, (3, 4), **keywords)


def test_out_takes_any_strides(route):
    a = rng.random((40, 30))
    for out in layouts(np.zeros((40, 40))):
        assert ct.compute(ct.matmul(a, a.T) + 1, out=out) is out
        assert_allclose(out, a @ a.T + 1)


def test_the_method_takes_out_too():
    x, out = ct.asarray(np.ones(3)).sum(), np.empty(())
    assert x.compute(out=out) is out and out == 3
    with pytest.raises(TypeError, match="out=, memory= and progress= are for"):
        x.compute(out=out, scheduler="sync")


def test_several_outs(route):
    a = rng.random((6, 6))
    x, outs = ct.matmul(a, a), (np.empty((6, 6)), None, np.empty((6, 6)), np.empty(()))
    results = ct.compute(x, x.max(0), x, x.sum(), out=outs)
    assert [n for n in range(4) if results[n] is outs[n]] == [0, 2, 3]
    for pair in zip(
        results, (a @ a, (a @ a).max(0), a @ a, (a @ a).sum()), strict=True
    ):
        assert_allclose(*pair)


def test_out_for_selections_and_for_what_only_dask_computes():
    a, out = np.arange(5.0), np.empty(2)
    for x in (ct.asarray(a), da.from_array(a, 2)):
        out[:] = 0
        assert_array_equal(ct.compute(x[x > 2], out=out), [3, 4])
        with pytest.raises(
            ValueError, match=r"shape \(2,\), but the result has \(3,\)"
        ):
            ct.compute(x[x > 1], out=out)


@pytest.mark.parametrize("kind", ["array", "view", "function", "dask", "map", "file"])
def test_out_may_overlap_an_input(kind, tmp_path):
    out = rng.random((12, 12))
    expected = out @ out.T
    if kind in ("map", "file"):
        np.save(tmp_path / "a.npy", out)
        out = np.load(tmp_path / "a.npy", mmap_mode="r+")
    x = {
        "view": lambda: out[:, ::-1],
        "function": lambda: ct.from_function(out.__getitem__, out.shape, out.dtype),
        "dask": lambda: da.Array({("x", 0, 0): out}, "x", ((12,), (12,)), dtype=float),
        "file": lambda: ct.open(tmp_path / "a.npy"),
    }.get(kind, lambda: out)()
    with smallest_tiles():
        ct.compute(ct.einsum("ik,jk->ij", x, x), out=out)
    assert_allclose(out, expected)


def test_tasks_write_into_out_with_no_second_array():
    a = rng.random((12, 12))
    for out in layouts(np.zeros((12, 12))):
        with smallest_tiles(), counted(in_memory, "run_tiles") as run:
            ct.compute(ct.matmul(a, a), out=out)
        assert run.call_args.args[2][0].target.array is out
        assert_allclose(out, a @ a)


@pytest.mark.parametrize(
    ("out", "error", "words"),
    [
        (np.empty((3, 2)), ValueError, r"shape \(3, 2\), but the result has \(2, 3\)"),
        (
            np.empty((2, 3), "f4"),
            TypeError,
            "dtype float32, but the result has float64",
        ),
        (np.broadcast_to(0.0, (2, 3)), ValueError, "read-only"),
        (np.ndarray((2, 3), float, bytearray(24), 0, (0, 8)), ValueError, "broadcast"),
        ([[0.0] * 3] * 2, TypeError, "must be a plain NumPy array, not list"),
        ((None, None), ValueError, "each of the 1 results, but gives 2"),
    ],
)
def test_a_wrong_out_is_refused(out, error, words):
    with pytest.raises(error, match=words):
        ct.compute(ct.asarray(np.ones((2, 3))) + 1, out=out)


def test_outs_may_not_overlap_each_other():
    x, out = ct.asarray(np.ones(4)), np.empty(6)
    with pytest.raises(ValueError, match="out 0 and out 1 overlap"):
        ct.compute(x + 1, x + 2, out=(out[:4], out[2:]))


def program(a, b):
    product = np.exp(a[1:, ::-2].T @ b[1:] / 4)
    joined = np.concatenate([product, np.diagonal(b)[None, :] * 2])
    return (joined - joined.max(1, keepdims=True)).reshape(-1, 2).sum(0)


def test_a_repeated_program_is_planned_once_and_holds_no_data(route):
    making = (
        (tiled_plans, "plan_for_budget") if route == "tasks" else (eager, "_prepared")
    )
    real, calls = getattr(*making), []
    with mock.patch.object(*making, lambda *x: calls.append(1) or real(*x)):
        for _ in range(3):
            a, b = rng.random((6, 8)), rng.random((6, 6))
            assert_allclose(ct.compute(program(ct.asarray(a), b)), program(a, b))
        assert len(calls) == 1
        forget_plans()
        ct.compute(program(ct.asarray(a), b))
        assert len(calls) == 2
    if route == "tasks":
        in_memory.run_tiles.call_args_list.clear()
        in_memory.run_tiles.mock_calls.clear()
        in_memory.run_tiles.call_args = None
    held = weakref.ref(a), weakref.ref(b)
    del a, b
    gc.collect()
    assert [x() for x in held] == [None, None]


def test_products_that_are_still_in_use_keep_their_room(monkeypatch):
    def chain(a):
        first = a @ a
        view = first.T[::-1]
        second = first @ a
        third = second @ a
        return third @ a @ a @ view, second[1:], third.real

    monkeypatch.setattr(eager, "_POOLED_BYTES", 0)
    forget_plans()
    a = rng.random((5, 5))
    for pair in zip(ct.compute(*chain(ct.asarray(a))), chain(a), strict=True):
        assert_allclose(*pair)


def test_calls_that_only_look_alike_share_no_plan(route):
    a, b = rng.random((2, 5, 5))
    for x, y in [(a, a), (a, b), (a, a.T), (b.T, a), (a, b.astype("f4"))]:
        for scale in (2, 3):
            assert_allclose(ct.compute(ct.matmul(x, y) * scale), x @ y * scale)


def test_forced_plans_run_as_tasks():
    x = ct.matmul(np.eye(4), np.eye(4))
    ct.compute(x)
    with smallest_tiles(), counted(in_memory, "run_tiles") as run:
        ct.compute(x)
    assert run.call_args.args[1].pipeline.tasks > 1


def test_the_cache_drops_what_was_used_least_recently():
    recent, made = Recent(2), []
    for key in "abacab":
        recent.get(key, lambda key=key: made.append(key))
    assert made == list("abcb")
