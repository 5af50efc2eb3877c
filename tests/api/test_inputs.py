"""Operands that are functions, or objects of other libraries."""

import pickle
import threading
import tracemalloc

import netCDF4
import numpy as np
import pandas as pd
import pytest
from nodes import interpreted, origins

import contractile as ct
from contractile.dask_interop.functions import FunctionSource
from contractile.dask_interop.inputs import widen_bfloat16
from contractile.dask_interop.lazy import read_block

A = np.arange(77.0).reshape(7, 11)


def test_a_function_is_called_on_unions_of_its_chunks():
    regions = []

    def part(region):
        regions.append(region)
        return A[region]

    x = ct.from_function(part, A.shape, "f8", chunks=((1, 4, 2), 3))
    assert not regions
    assert x.chunks == ((1, 4, 2), (3, 3, 3, 2))
    (source,) = origins(x)
    np.testing.assert_array_equal(read_block(source, ((2, 6), (4, 5))), A[2:6, 4:5])
    assert regions == [(slice(1, 7), slice(3, 6))]
    np.testing.assert_array_equal(x.compute(scheduler="sync"), A)
    assert source.fingerprint() is None


@pytest.mark.parametrize("chunks", [None, (300, 1000), (100, 100)])
def test_a_read_needs_no_more_than_the_overhead(chunks):
    def part(region):
        ones = np.ones([s.stop - s.start for s in region])
        return ones + ones.copy()

    (source,) = origins(ct.from_function(part, (3000, 1000), "f4", chunks=chunks))
    out = np.empty((2000, 1000), "f4")
    tracemalloc.start()
    source.read(((50, 2050), (0, 1000)), out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (out == 2).all()
    assert source.overhead / 2 < peak < 1.01 * source.overhead < 8e6


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_a_function_of_rank_0_or_of_nothing(shape):
    x = ct.from_function(lambda region: 5.0, shape, "f8")
    np.testing.assert_array_equal(interpreted(x), np.full(shape, 5.0), strict=True)


@pytest.mark.parametrize(
    ("part", "error", "words"),
    [
        (
            lambda region: A[0],
            ValueError,
            r"shape \(11,\) for the region \[0:7, 0:11\]",
        ),
        (lambda region: A[region], TypeError, "gave float64 .* says int32"),
        (lambda r: np.ma.masked_less(A[r].astype("i4"), 1), TypeError, "masked"),
    ],
)
def test_what_a_function_gives_is_checked(part, error, words):
    with pytest.raises(error, match=f"from_function: f .*{words}"):
        interpreted(ct.from_function(part, A.shape, "i4"))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((A, 3, "f8"), TypeError, "callable"),
        ((abs, (-1,), "f8"), ValueError, "negative"),
        ((abs, (1.5,), "f8"), TypeError, "shape"),
        ((abs, 3, "U1"), TypeError, "numbers"),
    ],
)
def test_bad_arguments_of_from_function(arguments, error, words):
    with pytest.raises(error, match=f"from_function: .*{words}"):
        ct.from_function(*arguments)


def test_a_function_travels_if_it_can():
    (source,) = origins(ct.from_function(lambda region: A[region], A.shape, "f8"))
    assert source.portable
    arrived = pickle.loads(pickle.dumps(source))
    np.testing.assert_array_equal(read_block(arrived, ((0, 7), (0, 11))), A)
    lock = threading.Lock()
    assert not origins(ct.from_function(lambda region: lock, 3, "f8"))[0].portable


class Sliceable:
    def __init__(self, values):
        self._values, self.shape, self.dtype = values, values.shape, values.dtype

    def __getitem__(self, region):
        return self._values[region]


class Convertible(Sliceable):
    def __array__(self, dtype=None, copy=None):
        assert self._values.size < 10**6, "a large object was read whole"
        return self._values


def test_an_object_that_can_be_sliced_is_read_by_region():
    x = Sliceable(A)
    result = ct.einsum("ij,kj", x, x)
    assert [type(origin) for origin in origins(result)] == [FunctionSource]
    np.testing.assert_array_equal(interpreted(result), A @ A.T)
    large = Convertible(np.broadcast_to(1.0, (10**6, 10**6)))
    assert isinstance(origins(ct.asarray(large))[0], FunctionSource)


def test_small_objects_and_those_in_memory_are_arrays():
    series = pd.Series(np.zeros(10**6), index=np.arange(10**6)[::-1])
    for value in (Convertible(A), series, memoryview(A)):
        (origin,) = origins(ct.asarray(value))
        assert np.shares_memory(origin, np.asarray(value))


def test_a_large_netcdf_variable_is_read_with_its_mask(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 10**6)
        variable = file.createVariable("a", "f8", "x", fill_value=-9999)
        variable[:2] = 1
        np.testing.assert_array_equal(ct.asarray(variable)[:3], [1, 1, np.nan])


def test_an_array_of_the_dask_array_package_is_refused_by_name():
    foreign = type("Array", (Sliceable,), {"__module__": "dask_array._collection"})
    with pytest.raises(TypeError, match="operand 0 is a dask-array array"):
        ct.matmul(foreign(A), A.T)


def test_bfloat16_is_the_upper_half_of_float32():
    values = np.float32([1.5, -2, np.inf, 0])
    bits = (values.view("u4") >> 16).astype("u2")
    np.testing.assert_array_equal(widen_bfloat16(bits), values, strict=True)


def test_pytorch_parameters_and_bfloat16():
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.tensor(A, dtype=torch.bfloat16).T)
    found = interpreted(ct.matmul(weight, torch.nn.Parameter(torch.ones(7))))
    np.testing.assert_array_equal(found, A.sum(0).astype("f4"), strict=True)
