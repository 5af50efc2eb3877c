"""``ct.array_api`` beside array-api-strict, the standard's minimal implementation."""

# ruff: noqa: E501  A call is easier to read on one line.

import inspect
import operator
import random
import re
import warnings

import array_api_strict as strict
import numpy as np
import pytest
from allocations import traced
from nodes import opaque
from numpy_calls import spellings

import contractile as ct
from contractile.array_api._data_types import DTYPES

xp = ct.array_api
# These are array-api-strict's own, or of a later version of the standard.
NOT_OURS = re.compile(
    r"(?i).*strict_?flags|Device|__version__|isin|broadcast_shapes|eig(vals)?"
)
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -3.0, np.inf, -np.inf, np.nan]
ANY = "{x|v|z|e|t}"
AXIS = "{|, axis=0|, axis=-1}"
KEEP = "{|, keepdims=True}"
MADE = "{|, dtype=x.dtype}"

# In a call, {a|b} stands for either spelling: see `operands` for the names.
CALLS = re.split(
    r"; |\n",
    f"""\
xp.arange({{4|0|1, 9, 2|5, 0, -2|2.5}}{MADE}); xp.linspace(0, {{1|-2.5|1j}}, {{0|1|5}}{{|, endpoint=False}})
xp.{{zeros|ones}}({{3|()|(2, 0)}}{MADE}); xp.full({{()|(2, 3)}}, {{True|2|2.5|1j|xp.nan}}); xp.full(2, 1{MADE})
xp.eye({{0|3|2, 4}}{{|, k=1|, k=-5}}{MADE}); xp.{{zeros_like|ones_like}}({ANY}{{|, dtype=xp.int8}})
xp.full_like({ANY}, True); xp.{{empty(2, dtype=x.dtype)|empty_like(x)}}.dtype == x.dtype
xp.asarray({{x|z|[[1, 2]]|[]|2.5|True|[1j]}}{{|, dtype=xp.complex128}}{{|, copy=True}}); xp.from_dlpack({ANY})
xp.meshgrid({{|v|v, v[:2]|v, v[:2], v[:0]}}); xp.meshgrid(v, v[:2], indexing="ij"); xp.{{tril|triu}}({{x|t|e}}{{|, k=-1}})
xp.astype({ANY}, {{xp.bool|xp.complex64|x.dtype}}{{|, copy=False}}); xp.result_type(x, {{x|x.dtype|1|1.5|1j}}) == x.dtype
xp.isdtype(x.dtype, {{"bool"|"integral"|"numeric"|("real floating", xp.int8)}}); xp.can_cast({{x|x.dtype}}, x.dtype)
xp.finfo({{x|x.dtype}}).{{bits|eps|max|min|smallest_normal}}; xp.iinfo({{x|x.dtype}}).{{bits|max|min}}
xp.broadcast_arrays({{|x|x, v|z, e}}); xp.broadcast_to({{v|z}}, {{(4,)|(0, 4)|(3, 4)}}); xp.unstack({{x|v|e}}{AXIS})
xp.{{concat|stack}}({{[x, y]|(v,)|[e, e]}}{AXIS}); xp.concat([z, x, e], axis=None); xp.stack([z, z])
xp.expand_dims({ANY}, axis={{0|-1}}); xp.squeeze(x[:1, :1], axis={{0|(0, -1)|()}}); xp.flip({ANY}{AXIS})
xp.moveaxis(t, {{0, 2|(0, 1), (-1, 0)}}); xp.permute_dims({{t, (2, 0, 1)|z, ()}}); xp.reshape({ANY}, (-1,){{|, copy=True}})
xp.repeat({ANY}, {{0|2|k[:1]|k|xp.astype(k, xp.uint64)}}{AXIS}); xp.roll({ANY}, {{1|-6}}{AXIS}); xp.roll(x, (1, 2), axis=(0, 1))
xp.tile({ANY}, {{()|(2,)|(0, 1)|(2, 1, 1, 2)}}); xp.take({{x|v}}, {{k|k[:0]|-k}}{AXIS}); xp.take_along_axis(x, k[None, :]{AXIS})
xp.{{all|any|count_nonzero|max|min|mean|sum|prod}}({ANY}{{|, axis=0|, axis=(0, -1)|, axis=()}}{KEEP})
xp.{{argmax|argmin}}({ANY}{AXIS}{KEEP}); xp.{{sum|prod}}({ANY}, dtype=x.dtype); xp.{{std|var}}({ANY}{AXIS}{{|, correction=1.5}}{KEEP})
xp.{{cumulative_sum|cumulative_prod}}({{x|v|e}}{AXIS}{MADE}{{|, include_initial=True}})
xp.diff({{x|e}}{AXIS}{{|, n=2|, n=0}}{{|, prepend=y}}{{|, append=y}}); xp.clip({ANY}{{|, 2|, None, 3|, z|, min=v, max=4}})
xp.nonzero({{x|v|e}}); xp.where({{m|m[0, 0]}}, {{x, y|x, 1|2.5, z}}); xp.searchsorted(xp.sort(v), {{x|z|e}}{{|, side="right"}})
xp.searchsorted(v, x, sorter=xp.argsort(v)); xp.{{sort|argsort}}({{x|v|e}}{AXIS}{{|, descending=True}})
xp.{{unique_all|unique_counts|unique_inverse}}({ANY}); xp.sort(xp.unique_values({ANY}))
xp.{{matmul|linalg.matmul}}({{x|v|e}}, {{y.T|v}}); xp.{{|linalg.}}matrix_transpose({{x|t|e}})
xp.{{|linalg.}}tensordot({{x, y|x, y.T, axes=1|z, v, axes=0|x, y, axes=([0], [0])}}); xp.{{|linalg.}}vecdot({{x|v|e}}, {{y|v}})
xp.linalg.{{cholesky|det|eigvalsh|inv|matrix_rank|pinv|slogdet|svdvals|trace|diagonal}}({{q|q[None, ...]|q[:0, :0]}})
xp.linalg.cholesky(q, upper=True); xp.linalg.{{pinv|matrix_rank}}(x, rtol={{0.2|xp.asarray(0.2)}}); xp.linalg.matrix_power(q, {{0|3|-1}})
xp.linalg.solve(q, {{v|x.T}}); xp.linalg.eigh(q).eigenvalues; abs(xp.linalg.qr({{x|x.T}}{{|, mode="complete"}}).R)
xp.linalg.svd({{x|t}}{{|, full_matrices=False}}).{{S|U.shape|Vh.shape}}; xp.linalg.outer(v, v[:2]); xp.linalg.cross(x[:, :3], y[:1, 1:])
xp.linalg.vector_norm({ANY}{{|, axis=0|, axis=(0, -1)}}{KEEP}{{|, ord=0|, ord=xp.inf|, ord=3}})
xp.linalg.matrix_norm({{x|t}}{KEEP}{{|, ord=1|, ord=-2|, ord="nuc"}}); xp.linalg.{{trace|diagonal}}(t, offset=1)
xp.fft.{{fft|ifft|rfft|irfft|hfft|ihfft}}({{x|v}}{{|, n=3}}{AXIS}{{|, norm="ortho"}}); xp.fft.{{fftshift|ifftshift}}(x{{|, axes=0}})
xp.fft.{{fftn|ifftn|rfftn|irfftn}}(t{{|, axes=(2, 0)|, s=(2, 5), axes=(0, 1)}}); xp.fft.{{fftfreq|rfftfreq}}({{1|4|5}}{{|, d=0.5}}{{|, dtype=xp.float32}})
x[{{0, 1|1:, ...|None, ::-1, 0|m|m[:, 0]|m[0, 0]|k, k|k[0], :}}]; z[{{()|...|None|m[0, 0]}}]; e[{{:, 0|e == e}}]
{{bool|int|float|complex|operator.index}}(z); {{x.T|t.mT|t.size|t.ndim|z.shape|x[m].shape|x.to_device(x.device)}}
{{x|z}} {{+|-|*|/|//|%|**|<|==|&|>>}} {{y|z|2}}; 2 {{+|-|/|**|>=|^}} x; {{-|+|~}}{{x|z}}; x @ y.T""",
)


def operands(namespace, dtype):
    rng = np.random.default_rng(0)

    def draw(*shape):
        values = rng.integers(0, 2 if dtype == "bool" else 5, shape) + (dtype != "bool")
        if dtype.startswith("complex"):
            values = values + 1j * rng.integers(0, 3, shape)
        return np.asarray(values, dtype)

    shapes = {"x": (3, 4), "y": (3, 4), "v": (4,), "z": (), "e": (0, 4), "t": (2, 3, 4)}
    values = {name: draw(*shape) for name, shape in shapes.items()}
    values["q"] = (np.eye(4) * 5 + 1).astype(dtype)
    values |= {"k": np.array([2, 0, 2, 1]), "m": rng.random((3, 4)) < 0.5}
    arrays = {name: namespace.asarray(x) for name, x in values.items()}
    return arrays | {"xp": namespace, "operator": operator}


@pytest.fixture(autouse=True)
def same_version():
    with (
        warnings.catch_warnings(action="ignore"),
        strict.ArrayAPIStrictFlags(api_version=xp.__array_api_version__),
    ):
        yield


def assert_same(ours, theirs, note):
    if isinstance(theirs, tuple | list):
        assert isinstance(ours, tuple) == isinstance(theirs, tuple), note
        assert getattr(ours, "_fields", ()) == getattr(theirs, "_fields", ()), note
        for a, b in zip(ours, theirs, strict=True):
            assert_same(a, b, note)
    elif hasattr(theirs, "__array_namespace__"):
        assert isinstance(ours, ct.Array) and not opaque(ours), note
        expected = np.from_dlpack(theirs)
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype), note
        exact = expected.dtype.kind not in "fc"
        tolerance = 0 if exact else 100 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(
            np.asarray(ours), expected, tolerance, tolerance, err_msg=note, strict=True
        )
    else:
        assert (type(ours), ours) == (type(theirs), theirs), note


@pytest.mark.parametrize("name", ["", "linalg", "fft"])
def test_the_names_and_signatures_are_the_standards(name):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(x.name, x.kind, x.default is x.empty) for x in found]

    ours, theirs = (getattr(x, name, x) for x in (xp, strict))
    assert set(ours.__all__) == {x for x in theirs.__all__ if not NOT_OURS.fullmatch(x)}
    for each in ours.__all__:
        # The standard gives expand_dims a default that array-api-strict has dropped.
        if inspect.isfunction(getattr(ours, each)) and each != "expand_dims":
            assert parameters(getattr(ours, each)) == parameters(getattr(theirs, each))


def cases_of(call, count):
    """Yield seeded spellings and dtypes that the standard defines, with their results.
    There are ``count`` or more, and one at least for each function."""
    cases = [(text, dtype) for text in spellings(call) for dtype in DTYPES]
    random.Random(call).shuffle(cases)
    names = {dtype: operands(strict, dtype) for dtype in DTYPES}
    missing = {re.match(r"[\w.]*", text)[0] for text, _ in cases}
    for text, dtype in cases:
        name = re.match(r"[\w.]*", text)[0]
        if count > 0 or name in missing:
            try:
                expected = eval(text, names[dtype])
            except (TypeError, ValueError, IndexError, np.linalg.LinAlgError):
                continue
            yield text, dtype, expected
            count, missing = count - 1, missing - {name}
    assert not missing


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[:40])
def test_a_call_gives_the_standards_values_and_dtype(call):
    for text, dtype, expected in cases_of(call, 4):
        assert_same(eval(text, operands(xp, dtype)), expected, f"{text} of {dtype}")


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float32", "complex128"])
def test_elementwise_functions_of_special_values(dtype):
    values = np.array(SPECIAL if dtype[0] in "fc" else [0, 1, 2, 7, 127]).astype(dtype)
    if dtype[0] == "c":
        values.imag = SPECIAL[3:] + SPECIAL[:3]
    for name in xp._elementwise.__all__[1:]:
        arity = len(inspect.signature(getattr(xp, name)).parameters)
        given = [values, values[:, None]][:arity]
        try:
            expected = getattr(strict, name)(*map(strict.asarray, given))
        except (TypeError, ValueError):  # The standard leaves this dtype out.
            continue
        found = getattr(xp, name)(*map(xp.asarray, given))
        assert_same(found, expected, name)
        if found.dtype.kind == "f":
            zeros = (expected := np.from_dlpack(expected)) == 0
            signs = (np.signbit(np.asarray(x)[zeros]) for x in (found, expected))
            np.testing.assert_array_equal(*signs, name)


@pytest.mark.parametrize(
    "statement",
    [
        "x[{0, 1|1:, ...|m|...}] = {7|z}",
        "{x|z} {+=|*=|//=|**=|>>=} {2|z}",
        "z[{()|...|z == z}] = 3",
        "z = xp.{sum(x)|zeros(())|asarray(z + z, copy=True)}\nz[()] = 2",
        "x = xp.{zeros_like(x)|eye(3)|asarray(y, copy=True)}\nx[0, :] = 9",
        "x = xp.{asarray(y, copy=False)|astype(y, y.dtype, copy=False)}\nx[0, :] = 9",
    ],
)
def test_writes(statement):
    for text in spellings(statement):
        ours, theirs = operands(xp, "int32"), operands(strict, "int32")
        exec(text, ours)
        exec(text, theirs)
        for name in "xyz":
            assert_same(ours[name], theirs[name], text)


def test_asarray_copies_as_it_is_told():
    values = np.zeros(3)
    made = [xp.asarray(values, copy=copy) for copy in (None, True, False)]
    values[0] = 1
    assert [float(x[0]) for x in made] == [0, 0, 1]
    with pytest.raises(ValueError, match="copy"):
        xp.asarray([1.0], copy=False)
    with pytest.raises(ValueError, match="copy"):
        xp.asarray(made[0], dtype=xp.float32, copy=False)
    assert np.from_dlpack(made[0]).flags.writeable
    assert not np.from_dlpack(made[0], copy=False).flags.writeable


def test_the_namespace_and_its_device():
    x = ct.asarray([1.0])
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is xp
    info = xp.__array_namespace_info__()
    assert list(info.devices()) == [x.device] and info.dtypes() == DTYPES
    with pytest.raises(ValueError, match="2031.12"):
        x.__array_namespace__(api_version="2031.12")
    for call in (lambda: x.to_device("gpu"), lambda: xp.ones(1, device="gpu")):
        with pytest.raises(ValueError, match="gpu"):
            call()


def test_clip_keeps_large_integers_exact():
    x = xp.asarray([2**64 - 1, 1], dtype=xp.uint64)
    assert xp.clip(x, xp.asarray([-1, 5])).tolist() == [2**64 - 1, 5]


def test_creation_takes_no_memory():
    n = 10**9
    with traced() as memory:
        line = xp.arange(n)
        made = [
            xp.zeros((n, n)),
            xp.full((n, n), 2),
            xp.eye(n),
            xp.tril(xp.ones((n, n))),
        ]
        made += [*xp.meshgrid(line, xp.linspace(0, n - 1, n)), xp.ones_like(made[0])]
        corners = [x[-1, -2:].tolist() for x in made]
    assert memory.peak < 10**7
    last = n - 1
    assert corners == [
        [0, 0],
        [2, 2],
        [0, 1],
        [1, 1],
        [last - 1, last],
        [last] * 2,
        [1, 1],
    ]


@pytest.mark.parametrize("dtype", [None, "float32", "int64"])
def test_long_progressions_are_numpys_exactly(dtype):
    for bounds in (0.3, 7e4), (5, -5), (2, 2):
        for endpoint in (True, False):
            found = xp.linspace(*bounds, 70_001, dtype=dtype, endpoint=endpoint)
            expected = np.linspace(*bounds, 70_001, endpoint, dtype=dtype)
            np.testing.assert_array_equal(found.compute(), expected, strict=True)
    for bounds in (70_000,), (10**6, -7, -3), (0.1, 9e4, 1.3):
        found, expected = (x.arange(*bounds, dtype=dtype) for x in (xp, np))
        np.testing.assert_array_equal(found.compute(), expected, strict=True)
