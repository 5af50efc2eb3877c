"""Brief contractions along a stack, which threads share out with no tasks."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import contractile as ct
from contractile.driver import computing, prepared, stacks
from contractile.partition import forget_plans

rng = np.random.default_rng(0)


@pytest.fixture
def shared_out():
    """Counts the calls that went this way, on three threads."""
    forget_plans()
    call = stacks.Stack.__call__
    with (
        dask.config.set(num_workers=3),
        mock.patch.object(stacks.Stack, "__call__", autospec=True) as spy,
    ):
        spy.side_effect = call
        yield spy
    forget_plans()


@pytest.fixture
def however_small(monkeypatch):
    monkeypatch.setattr(prepared, "SMALL_SECONDS", 1e-12)
    monkeypatch.setattr(prepared, "_STACK_STARTS", 1e12)


def integers(shape, dtype):
    values = rng.integers(-3, 4, shape).astype(dtype)
    return values + 1j * np.flip(values) if values.dtype.kind == "c" else values


def nearly_a_stack(pick):
    """Often one, and otherwise with a label moved, repeated, left out or broadcast."""
    size = {x: pick.choice([1, 2, 3, 7]) for x in "cijklm"} | {
        "b": pick.choice([3, 25])
    }
    stack, summed = pick.choice(["b", "bc"]), pick.choice(["k", "kl"])
    owns = pick.choice([("", ""), ("", "", ""), ("i", ""), ("i", "j"), ("im", "j")])
    terms = [stack + pick.choice([x + summed, summed + x]) for x in owns]
    terms.append(stack + "".join(pick.sample(owns, len(owns))))
    n = pick.randrange(len(terms))
    changes = ["".join(pick.sample(terms[n], len(terms[n]))), terms[n][:-1]]
    changes += [terms[n] + terms[n][-1]] * (n < len(owns))
    terms[n] = pick.choice([terms[n]] * 4 + changes)
    *inputs, output = terms
    output = "".join(x for x in output if x in "".join(inputs))
    shapes = [[size[x] for x in term] for term in inputs]
    if pick.random() < 0.1 and len(set(inputs[0])) == len(inputs[0]) > 0:
        shapes[0][pick.randrange(len(shapes[0]))] = 1
    return f"{','.join(inputs)}->{output}", shapes


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_stacks_and_near_misses_agree_with_numpy(dtype, shared_out, however_small):
    pick = random.Random(dtype)
    for _ in range(120):
        equation, shapes = nearly_a_stack(pick)
        arrays = [integers(x, dtype) for x in shapes]
        found = ct.compute(ct.einsum(equation, *arrays))
        assert_array_equal(found, np.einsum(equation, *arrays), equation, strict=True)
        assert found.flags.c_contiguous
    assert 15 < shared_out.call_count < 105


@pytest.mark.parametrize("length", [65, 100, 193, 6145, 100_003])
@pytest.mark.parametrize("factors", [2, 3])
def test_long_single_precision_rows_do_not_drift(
    length, factors, shared_out, however_small
):
    x = 1 + rng.random((25, length), "f4")
    x[3, -1] = np.nan
    found = ct.compute(ct.einsum(",".join(["ni"] * factors) + "->n", *[x] * factors))
    assert_allclose(found, (x.astype("f8") ** factors).sum(1), rtol=1e-6)
    assert shared_out.called


def test_only_dense_arrays_in_a_roomy_budget_go_this_way(shared_out):
    a, b = integers((2, 3000, 16, 16), "f8")
    product = ct.expression("bij,bjk->bik", a.shape, b.shape)
    tight = ct.expression("bij,bjk->bik", a.shape, b.shape, memory="30MB")
    swapped, spaced = a.astype(">f8"), np.repeat(a, 2, -1)[..., ::2]
    for run, calls in [
        (lambda: ct.compute(ct.matmul(a, b)), 1),
        (lambda: product(a, b, out=np.empty(a.shape, order="F")), 1),
        (lambda: ct.compute(ct.matmul(a, b), memory="30MB"), 0),
        (lambda: tight(a, b), 0),
        (lambda: ct.compute(ct.matmul(swapped, b)), 0),
        (lambda: ct.compute(ct.matmul(spaced, b)), 0),
        (lambda: product(swapped, b), 0),
        (lambda: product(spaced, b), 0),
    ]:
        shared_out.reset_mock()
        assert_array_equal(run(), a @ b)
        assert shared_out.call_count == calls


def test_out_is_written_directly_unless_it_is_an_operand(shared_out):
    a, b = integers((2, 3000, 16, 16), "f8")
    expected, out = a @ b, np.empty_like(a)
    with mock.patch.object(computing, "copy", wraps=computing.copy) as copy:
        assert ct.compute(ct.matmul(a, b), out=out) is out
        assert not copy.called
        assert ct.compute(ct.matmul(a, b), out=b) is b
    assert_array_equal([out, b], [expected, expected])
    assert shared_out.call_count == 2


@pytest.mark.parametrize("plain", [True, False])
def test_out_may_be_another_mapping_of_an_operands_file(plain, shared_out, tmp_path):
    a, b = integers((2, 24, 128, 128), "f8")
    np.save(path := tmp_path / "a.npy", a)
    mapped, out = (np.asarray(np.load(path, mmap_mode=x)) for x in ("r", "r+"))
    if plain:
        ct.compute(ct.matmul(mapped, b), out=out)
    else:
        ct.expression("bij,bjk->bik", a.shape, b.shape)(mapped, b, out=out)
    assert_array_equal(out, a @ b)
    assert plain or shared_out.called


@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_in_any_thread_reaches_the_caller(in_caller, shared_out):
    a, b = integers((2, 3000, 16, 16), "f8")

    def multiply(*_):
        if in_caller == (threading.current_thread() is threading.main_thread()):
            raise OSError("a part fails")

    with (
        mock.patch.object(stacks, "multiply", multiply),
        pytest.raises(OSError, match="fails"),
    ):
        ct.compute(ct.matmul(a, b))
    assert_array_equal(ct.compute(ct.matmul(a, b)), a @ b)


def test_threads_share_a_stack(shared_out):
    a, b = integers((2, 3000, 16, 16), "f8")
    product = ct.expression("bij,bjk->bik", a.shape, b.shape)
    with ThreadPoolExecutor(4) as pool:
        for n, found in enumerate(pool.map(lambda n: product(n * a, b), range(8))):
            assert_array_equal(found, n * a @ b)
    assert shared_out.call_count == 8


def test_constants_conjugates_and_casts_keep_their_values(shared_out, however_small):
    a, b = integers((2, 24, 4, 4), "c16")
    fixed = ct.expression("bij,bjk->bik", a, b.shape, dtype="c16", constants=[0])
    assert_array_equal(fixed(b), a @ b)
    assert_array_equal(ct.compute(np.vecdot(ct.asarray(a), b)), np.vecdot(a, b))
    assert_array_equal(ct.compute(ct.matmul(a.real.copy(), b)), a.real @ b)
    product = ct.matmul(a, b)
    assert_array_equal(ct.compute(product, 2 * product), [a @ b, 2 * a @ b])
    assert not shared_out.called
