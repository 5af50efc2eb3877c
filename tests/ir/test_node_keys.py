"""Scalars that differ make different nodes, whatever NumPy's print options are."""

import numpy as np
import pytest
from nodes import node_of

import contractile as ct
from contractile.ir.digests import Digests

PRINT_OPTIONS = [{}, {"legacy": "1.25"}, {"legacy": "1.13"}, {"precision": 1}]
SCALARS = [
    *(0.1, np.float16(0.1), np.float32(0.1), np.float64(0.1), 0.1 + 0j),
    *(np.float64(0.1) + 2**-55, np.complex64(0.1), np.complex128(0.1)),
    *(1, 1.0, True, np.True_, np.int8(1), np.uint8(1), np.int64(1), 0.0, -0.0),
    *(np.longdouble(1), np.nextafter(np.longdouble(1), 2)),
    *(np.clongdouble(1), np.clongdouble(np.nextafter(np.longdouble(1), 2))),
]


def digests_of(results):
    return [Digests(lambda load: "").of(node_of(x)) for x in results]


@pytest.mark.parametrize("options", PRINT_OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
def test_each_scalar_has_a_node_and_a_plan_of_its_own(options, dtype):
    values = np.array([1, 3, -7], dtype)
    x = ct.asarray(values)
    with np.printoptions(**options):
        results = [x * scalar for scalar in SCALARS]
        found = [ct.compute(result) for result in results]
    assert len(set(map(node_of, results))) == len(SCALARS)
    for scalar, ours in zip(SCALARS, found, strict=True):
        expected = values * scalar
        np.testing.assert_array_equal(ours, expected, strict=True)
        assert (np.signbit(ours.real) == np.signbit(expected.real)).all()


def test_equal_scalars_share_a_node():
    x = ct.asarray(np.ones(3))
    for make in (np.float32, np.longdouble, np.clongdouble, float):
        assert node_of(x + make("0.3")) is node_of(x + make("0.3"))
    assert node_of(x + float("nan")) is node_of(x + float("nan"))


@pytest.mark.parametrize("options", PRINT_OPTIONS[1:], ids=str)
def test_digests_do_not_follow_the_print_options(options):
    x = ct.asarray(np.ones((4, 6)))
    results = [x * scalar for scalar in SCALARS]
    one, two = np.int64(1), np.int64(2)
    results += [
        x[one:, ::two].sum(one),
        x.reshape(two, 6 * two).transpose(one, 0).topk(two),
        np.concatenate([x, x], one).var(one, ddof=one),
        np.broadcast_to(x, (two, 4, 6)).round(one),
    ]
    with np.printoptions(**options):
        found = digests_of(results)
    assert found == digests_of(results)
