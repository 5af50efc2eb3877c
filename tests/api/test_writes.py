"""Writes, views and operands that change: NumPy's values, or an error."""

import pickle
import random
import re

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from nodes import node_of, opaque

import contractile as ct
from contractile.dask_interop import snapshots
from contractile.ir import Concat, in_order

VIEWS = [
    *("{a}[1:]", "{a}[::-1]", "{a}[..., ::2]", "{a}[0]", "{a}[:, -1]", "{a}[None]"),
    *("{a}.T", "{a}[...]", "np.flip({a})", "{a}.real", "{a}.squeeze()", "{a}[-2::-3]"),
    *("{a}.reshape(-1)", "{a}.ravel()", "{a}.reshape(2, -1)", "{a}.diagonal()"),
    *("np.broadcast_to({a}, (2, *{a}.shape))", "np.einsum('...->...', {a})"),
    *("np.split({a}, [1])[1]", "np.atleast_3d({a})", "np.unstack({a})[0]"),
    *("{a}.astype({a}.dtype, copy=False)", "np.rot90({a})", "{a}.conj()"),
]
COPIES = [
    *("{a}.copy()", "{a}.flatten()", "{a}[[1, 0]]", "{a} + {b}", "{a} * w", "w - {a}"),
    *("{a}.sum(0)", "{a} @ w", "matmul({a}, w)", "np.where(w > 2, {a}, w)"),
    *("{a}.astype('i8')", "np.cumsum({a}, 0)", "np.concatenate([{a}.ravel(), w])"),
]
WRITES = [
    *("{a} += 1", "{a} -= {b}", "{a} *= -1", "{a} += w", "{a} //= 2", "{a}[0] = 7"),
    *("{a}[1:] += 2", "{a}[..., ::2] = 3", "{a}[...] = {b}", "{a}[0][1] = 9"),
    *(
        "{a}[{a} > 3] = 0",
        "{a}[[1, 0]] = {a}[:2]",
        "{a}[..., :] = w",
        "{a}[::-1] = {a}",
    ),
    *(
        "np.subtract(0, {a}, out={a})",
        "np.add({a}, 1, out={b})",
        "np.fill_diagonal({a}, 5)",
    ),
    *("np.copyto({a}, {b})", "np.put({a}, [0], 4)", "for row in {a}: row += 1"),
]
CHANGES = ["w += 1", "w[:] = w[::-1].copy()", "w[2] = 8", "w -= {a}.reshape(-1)[0]"]
# The errors that may stand where NumPy has a value.
ALLOWED = "may share memory|has changed since the line|read-only|is a scalar"


def run(line, names):
    try:
        exec(line, {"np": np}, names)
    except (ValueError, TypeError, IndexError) as error:
        return error
    return None


def compare_sequence(seed):
    """Run random lines on both sides. Count the arrays that were compared."""
    rng, start = random.Random(seed), np.arange(24.0).reshape(6, 4) % 7
    theirs = {"a0": start.copy(), "w": np.arange(4.0), "matmul": np.matmul}
    ours = {"a0": ct.asarray(start), "w": np.arange(4.0), "matmul": ct.matmul}
    lines = []
    for number in range(1, 11):
        arrays = [x for x in theirs if x[0] == "a"]
        kind = rng.choices([VIEWS, COPIES, WRITES, CHANGES], [3, 2, 4, 1])[0]
        line = rng.choice(kind).format(a=rng.choice(arrays), b=rng.choice(arrays))
        line = f"a{number} = {line}" if kind in (VIEWS, COPIES) else line
        if run(line, theirs) is not None:
            continue
        lines.append(line)
        if (error := run(line, ours)) is not None:
            assert re.search(ALLOWED, str(error)), lines
            return 0
    compared = 0
    for name in (x for x in theirs if x[0] == "a"):
        expected, lazy = theirs[name], ours[name]
        try:
            found = dask.compute(lazy)[0] if rng.random() < 0.1 else np.asarray(lazy)
        except ValueError as error:
            assert re.search(ALLOWED, str(error)), lines
        else:
            np.testing.assert_array_equal(
                found, expected, f"{name} in {lines}", strict=True
            )
            compared += 1
    np.testing.assert_array_equal(start, np.arange(24.0).reshape(6, 4) % 7)
    return compared


@pytest.fixture
def no_copies(monkeypatch):
    """Every operand is above the size at which copying stops."""
    monkeypatch.setattr(snapshots, "LARGEST_COPY", {"all": 0, "sample": 0})


@pytest.mark.parametrize("copying", [True, False])
@pytest.mark.parametrize("first", range(0, 200, 50))
@pytest.mark.filterwarnings("ignore")
def test_random_sequences_end_in_numpys_values_or_an_error(first, copying, request):
    if not copying:
        request.getfixturevalue("no_copies")
    compared = sum(map(compare_sequence, range(first, first + 50)))
    assert compared > 100  # Most arrays have values, and no error.


A = np.arange(12.0).reshape(3, 4)


def centre(a):
    a -= a.mean(0)


def double_rows(a):
    for row in a:
        row *= 2


def set_one(a):
    a[0][1] = 9


def shift(a):
    a[1:] += a[:-1]
    a.T[::2] *= 3


def mask(a):
    a[a > 4] = -1
    np.fill_diagonal(a, 0)


@pytest.mark.parametrize("change", [centre, double_rows, set_one, shift, mask])
def test_a_write_is_planned_and_reaches_the_array_and_its_views(change, tmp_path):
    np.save(tmp_path / "a.npy", A)
    x, expected = ct.open(tmp_path / "a.npy"), A.copy()
    view, earlier = x.T[1:], x + 0
    view.__dask_keys__(), view.blocks[0]  # Dask caches these.
    change(x), change(expected)
    assert not opaque(x)
    for lazy, values in [(x, expected), (view, expected.T[1:]), (earlier, A)]:
        np.testing.assert_array_equal(lazy.compute(), values)
        np.testing.assert_array_equal(lazy.compute(scheduler="sync"), values)
    np.testing.assert_array_equal(view.blocks[0].compute(), expected.T[1:])
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), A)


@pytest.mark.usefixtures("in_tasks")
def test_a_loop_over_many_rows_stays_shallow():
    values = np.arange(1200.0).reshape(400, 3)
    x = ct.asarray(values)
    double_rows(x)
    for n in np.random.default_rng(0).permutation(len(x)):
        x[n] += n
    joins = [node for node in in_order([node_of(x)]) if isinstance(node, Concat)]
    assert max(len(node.operands) for node in joins) < 100
    np.testing.assert_array_equal(x.sum(1), (2 * values).sum(1) + 3 * np.arange(400))


def test_in_place_operators_cast_as_numpy_does():
    x = ct.asarray(A.astype("f4"))
    x += A
    assert x.dtype == np.float32
    whole = ct.asarray(A.astype("i4"))
    with pytest.raises(TypeError, match="Cannot cast ufunc 'divide' output"):
        whole /= 2
    with pytest.raises(ValueError, match="non-broadcastable output"):
        x += np.ones((2, 3, 4))


def test_a_scalar_is_never_changed_in_place():
    x = ct.asarray(np.arange(4))
    first, total = x[1], x.sum()
    kept = total
    first += 5
    total /= 4
    assert ct.compute(x.sum(), kept, total) == (6, 6, 1.5)


def test_a_write_that_cannot_be_followed_makes_the_other_array_raise():
    x = ct.asarray(A)
    flat = x.reshape(-1)
    flat[0] = 9
    assert flat.sum().compute() == A.sum() + 9
    assert x.shape == A.shape
    for use in (x.compute, x.sum, lambda: dask.compute(x), lambda: ct.matmul(x, A.T)):
        with pytest.raises(ValueError, match="may share memory.*copy()"):
            use()


def test_xarray_writes_as_it_does_on_numpy():
    ours, theirs = (xr.DataArray(x, dims=["a", "b"]) for x in (ct.asarray(A), A.copy()))
    for array in (ours, theirs):
        kept = array.copy()
        array -= 1
        array[{"b": [0, 2]}] = 5
        array.loc[{"a": 1}] = -3
        np.testing.assert_array_equal(kept, A)
    xr.testing.assert_equal(ours.compute(), theirs)


def test_views_raise_once_dask_has_changed_their_base():
    x = ct.asarray(A)
    view = x[1:]
    da.add(x, 1, out=x)
    np.testing.assert_array_equal(x, A + 1)
    with pytest.raises(ValueError, match="may share memory"):
        view += 5


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_numpys_shuffle_duplicates_no_row_in_silence():
    rng, vector = np.random.default_rng(0), ct.asarray(np.arange(6))
    rng.shuffle(vector)
    assert sorted(vector.compute()) == [0, 1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="rng.permutation"):
        rng.shuffle(ct.asarray(np.arange(12).reshape(6, 2)))
    x = ct.asarray(A)
    x[0] = x[1]
    x[2] = x[0]
    np.testing.assert_array_equal(x, A[[1, 1, 1]])


@pytest.mark.parametrize("length", [3, 1000])
def test_results_share_no_memory(length):
    values = np.ones((length, length))
    x = ct.asarray(values)
    results = [values, *ct.compute(x * 2, x * 2, (x * 2).T, x, x, x[:], x @ x, x @ x)]
    for n, a in enumerate(results):
        assert not any(np.shares_memory(a, b) for b in results[:n])


# Operands that change


CHANGED = r"float64 array of shape .* at .*test_writes.py, line \d+.*ct.asarray"


@pytest.mark.parametrize("length", [3, 2**20, 2**20 + 1])
def test_a_loop_that_updates_an_operand(length):
    x, w, losses = ct.asarray(np.ones(length)), np.ones(length), []
    for _ in range(3):
        losses.append((x * w).mean())
        w -= 0.25
    if length <= 2**20:
        assert ct.compute(*losses) == (1, 0.75, 0.5)
    else:
        with pytest.raises(ValueError, match=CHANGED):
            ct.compute(*losses)


def test_a_long_loop_keeps_copying_an_operand_that_changes():
    x, w, sums = ct.asarray(np.ones(2**17)), np.zeros(2**17), []
    for _ in range(50):
        sums.append((x * w).max())
        w += 1
    assert ct.compute(np.stack(sums)).tolist() == list(range(50))


def in_memory(values, folder):
    return values


def strided(values, folder):
    return np.repeat(values, 2, axis=1)[:, ::2]


def mapped(values, folder):
    np.save(folder / "w.npy", values)
    return np.load(folder / "w.npy", mmap_mode="r+")


@pytest.mark.parametrize("kind", [in_memory, strided, mapped])
@pytest.mark.parametrize("use", [ct.matmul, np.matmul, lambda x, w: x[0, 0] * w])
def test_a_small_operand_has_the_values_of_its_line(use, kind, tmp_path):
    w = kind(np.ones((3, 1)), tmp_path)
    y = use(ct.asarray(np.ones((2, 3))), w)
    expected = y.compute()
    w[:] = 5
    np.testing.assert_array_equal(y.compute(), expected)


@pytest.mark.parametrize("kind", [in_memory, strided, mapped])
def test_an_operator_checks_every_value_of_a_large_operand(kind, tmp_path):
    w = kind(np.ones((1100, 1000)), tmp_path)
    y = (ct.asarray(np.ones(1000)) * w).sum(0)
    w[517, 311] = 2
    for use in (
        y.compute,
        lambda: dask.compute(y),
        lambda: y.cumsum(0).compute(),
        lambda: ct.store(y, tmp_path / "y.npy"),
        lambda: pickle.dumps(y),
    ):
        with pytest.raises(ValueError, match=CHANGED):
            use()
    w[517, 311] = 1
    assert y.compute().tolist() == dask.compute(y)[0].tolist() == [1100] * 1000


@pytest.mark.parametrize("part", [np.s_[:], np.s_[517], np.s_[:, 311], np.s_[-1, -1]])
def test_our_functions_check_a_sample_that_meets_each_row_and_column(part):
    w = np.ones((1100, 1000))
    y = ct.matmul(w, np.ones(1000))
    w[part] = 2
    with pytest.raises(ValueError, match=f"matmul: .*{CHANGED}"):
        y.compute()


def test_our_functions_check_all_of_an_operand_of_a_few_megabytes():
    w = np.ones((20_000, 10))
    y = ct.matmul(w, np.ones(10))
    w[7, 3] = 2
    with pytest.raises(ValueError, match=CHANGED):
        y.compute()


def test_a_large_memory_map_is_checked_without_touching_its_pages(tmp_path):
    w = mapped(np.ones((1100, 1000)), tmp_path)
    reading = np.load(tmp_path / "w.npy", mmap_mode="r")
    products = [ct.matmul(x, np.ones(1000)) for x in (w, reading)]
    w[400:600] = 2
    for y in products:
        with pytest.raises(ValueError, match=CHANGED):
            y.compute()


@pytest.mark.parametrize("copying", [True, False])
def test_a_sparse_operand_follows_the_same_rule(copying, request):
    if not copying:
        request.getfixturevalue("no_copies")
    w = scipy.sparse.csr_array(np.eye(3))
    y = ct.matmul(w, np.ones(3))
    w *= 2
    if copying:
        assert y.compute().tolist() == [1, 1, 1]
    else:
        with pytest.raises(ValueError, match=CHANGED):
            y.compute()


@pytest.mark.parametrize("length", [3, 2**20 + 1])
def test_asarray_is_a_live_view(length):
    w = np.ones(length)
    x = ct.asarray(w)
    total = (x * 2).sum()
    w[:] = 5
    assert (x[0].compute(), total.compute()) == (5, 10 * length)


def test_a_checked_operand_on_a_cluster(client, no_copies):
    w = np.ones((4, 4))
    y = ct.asarray(A) @ w
    np.testing.assert_array_equal(y.compute(), A @ w)
    np.testing.assert_array_equal(client.compute(y).result(), A @ w)
    w[0] = 2
    with pytest.raises(ValueError, match=CHANGED):
        y.compute()
    with pytest.raises(Exception) as error:
        client.compute(y).result()
    assert "has changed since" in str(error.getrepr())
