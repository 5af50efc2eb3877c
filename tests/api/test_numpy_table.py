"""NumPy's name means NumPy's answer: every entry of the table, beside NumPy."""

import inspect
import random
import re
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from nodes import opaque
from numpy.testing.overrides import get_overridable_numpy_array_functions
from numpy_calls import CALLS, DTYPES, Tagged, disagreement, operands, spellings

import contractile as ct
from contractile.api.array import as_array
from contractile.api.numpy.by_numpy import name_of
from contractile.api.numpy.table import TABLE

CASES_A_CALL = 12
# These take text, dates, records or files, and nothing that a lazy array holds.
NOT_FOR_NUMBERS = re.compile(
    r"np\.(char|strings|lib\.recfunctions)\.|busday|datetime"
    r"|np\.(frombuffer|fromfile|fromstring|genfromtxt|loadtxt)$"
)


def cases_of(call):
    """A seeded sample, which grows until it has used each keyword."""
    rng, every = random.Random(call), spellings(call)
    rng.shuffle(every)
    chosen, seen = [], set()
    for text in every:
        name = re.match(r"[\w.]*", text)[0]
        words = {(name, word) for word in ("", *re.findall(r"(\w+)=", text))}
        if len(chosen) < CASES_A_CALL or not words <= seen:
            chosen.append((text, rng.choice(DTYPES), rng.randrange(1000)))
            seen |= words
    return chosen


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[:50])
def test_a_call_gives_numpys_values_dtype_and_side_effects(call):
    with dask.config.set(scheduler="sync"):
        for text, dtype, seed in cases_of(call):
            for each in {dtype, "f8"}:
                assert disagreement(text, each, seed) is None, (text, each, seed)


def texts_by_function():
    found = {}
    for text in (text for call in CALLS for text in spellings(call)):
        name = re.match(r"[\w.]*", text)[0].replace("np.emath", "np.lib.scimath")
        found.setdefault(name, []).append(text)
    return found


def test_the_calls_cover_all_that_numpy_dispatches():
    names = {name_of(x) for x in get_overridable_numpy_array_functions()}
    wanted = {x for x in names if not NOT_FOR_NUMBERS.search(x)}
    assert wanted - texts_by_function().keys() == set()


@pytest.mark.parametrize("route", ["planned", "by_dask"])
@pytest.mark.filterwarnings("ignore")
def test_the_calls_reach_each_route_with_each_of_its_parameters(route, monkeypatch):
    def recording(function, used, *arguments, **keywords):
        result = function(*arguments, **keywords)
        used.update(parameters_of(function).bind(*arguments, **keywords).arguments)
        return result

    def parameters_of(function):
        return inspect.signature(getattr(function, "handler", function))

    texts, unused = texts_by_function(), {}
    names = {dtype: operands(dtype, 0, lazy=True) for dtype in ("f8", "i8")}
    for target, entry in TABLE.items():
        if (function := getattr(entry, route)) is None:
            continue
        wanted = parameters_of(function).parameters.values()
        missing = {
            x.name
            for x in wanted
            if x.kind is x.POSITIONAL_OR_KEYWORD or x.kind is x.KEYWORD_ONLY
        }
        used = set()
        with monkeypatch.context() as patch:
            patch.setattr(entry, route, partial(recording, function, used))
            for text in texts[name_of(target)]:
                for given in names.values():
                    if used and missing <= used:
                        break
                    try:
                        eval(
                            text,
                            {"np": np},
                            {k: copied(x) for k, x in given.items() if k in text},
                        )
                    except Exception:  # The other test judges errors.
                        continue
        if not used or missing - used:
            unused[name_of(target)] = missing - used
    assert unused == {}


def copied(value):
    return value.copy() if hasattr(value, "copy") else value


def test_a_function_that_the_table_lacks_never_reaches_dask(monkeypatch):
    def newer(a):
        return ("NumPy's", type(a))

    newer.__module__ = "numpy"
    monkeypatch.setattr(da, "newer", lambda a: "Dask's", raising=False)
    x = ct.asarray([1.0])
    assert x.__array_function__(newer, (ct.Array,), (x,), {}) == ("NumPy's", np.ndarray)


def test_cholesky_gives_the_lower_factor():
    found = np.linalg.cholesky(ct.asarray([[4.0, 2.0], [2.0, 3.0]]))
    np.testing.assert_allclose(found.compute(), [[2, 0], [1, 2**0.5]])


def test_numpys_names_stay_right_on_what_dask_has_made():
    x = ct.asarray(np.random.default_rng(0).random((3, 9)))
    for made in (np.cov(x), x.cumsum(1) @ x.cumsum(1).T):
        factor = np.linalg.cholesky(made).compute()
        np.testing.assert_allclose(factor, np.linalg.cholesky(made.compute()))


def test_out_is_filled():
    buffer = np.zeros(2)
    assert np.einsum("ij->i", ct.asarray([[1.0, 2], [3, 4]]), out=buffer) is buffer
    assert buffer.tolist() == [3, 7]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("np.linalg.svd(x)", "np.linalg.svd .*full_matrices=False"),
        ("np.linalg.svd(x[:5000])", "np.linalg.svd .*full_matrices=False"),
        ("np.linalg.qr(x[:5000], 'complete')", 'np.linalg.qr .*mode="reduced"'),
        ("np.unwrap(x, axis=0)", "np.unwrap .*ct.compute"),
    ],
)
def test_what_does_not_fit_is_refused_at_its_line(text, words):
    def unread(region):
        pytest.fail("the operand was read")

    x = ct.from_function(unread, (200_000, 10), "f8")
    with (
        dask.config.set({"contractile.memory": "10MB"}),
        pytest.raises(ValueError, match=words),
    ):
        eval(text, {"np": np, "x": x})


def test_what_dask_answers_stays_lazy_at_any_size():
    x = ct.from_function(lambda region: pytest.fail("read"), (10**6, 1000), "f8")
    with dask.config.set({"contractile.memory": "10MB"}):
        for lazy in (
            np.cumsum(x, 0),
            np.diff(x),
            np.cov(x.T),
            np.median(x, 1),
            x[x > 0],
        ):
            assert isinstance(lazy, ct.Array)


def test_a_layout_in_memory_cannot_be_asked_for():
    with pytest.raises(ValueError, match="'C' or 'F'"):
        ct.asarray(np.ones((2, 3))).T.ravel("K")
    with pytest.raises(ValueError, match="copy=False"):
        np.asarray(ct.asarray([1.0]), copy=False)


def test_a_subclass_of_ndarray_is_planned():
    w = np.arange(6.0).reshape(2, 3)
    product = ct.asarray(w.T) @ w.view(Tagged)
    assert not opaque(product)
    np.testing.assert_array_equal(product.compute(), w.T @ w)


def test_xarray_keeps_its_own_order_of_axes():
    values = np.arange(27.0).reshape(3, 3, 3)
    ours, theirs = (
        xr.DataArray(x, dims=list("abc")) for x in (ct.asarray(values), values)
    )
    for index in ({"a": 0, "c": [2, 0, 1]}, {"a": [1, 0, 2], "c": [2, 0, 1]}):
        xr.testing.assert_equal(ours.isel(index).compute(), theirs.isel(index))


def test_dasks_functions_keep_dasks_conventions():
    values, counts = np.arange(12.0).reshape(3, 4) ** 2, np.array([1, 2, 1, 3])
    x, weights = ct.asarray(values), ct.asarray(counts)
    found = da.cov(x, fweights=weights, aweights=counts / 2)
    np.testing.assert_allclose(
        found, np.cov(values, fweights=counts, aweights=counts / 2)
    )
    np.testing.assert_array_equal(x, values)
    np.testing.assert_array_equal(weights, counts)
    assert type(x.map_blocks(np.exp)) is da.Array
    square = ct.asarray([[4.0, 2.0], [2.0, 3.0]])
    assert da.linalg.cholesky(square).compute()[0, 1] == 1


def test_unknown_lengths_combine_only_where_their_blocks_match():
    x = da.arange(6.0, chunks=3)
    a, b, c = (as_array(each) for each in (x[x > 1], (2 * x)[x > 1], x[x < 4]))
    assert (a + b).compute().tolist() == [6, 9, 12, 15]
    for combined in (a + c, np.where(a > 2, c, 0)):
        with pytest.raises(ValueError, match="compute_chunk_sizes"):
            combined.compute()
