"""The accuracy of the elementary functions in generated loops."""

from unittest import mock

import numpy as np
import pytest
from formula_cases import evaluate, formula_of
from fuzzing import PROCESSORS, forget_launches
from scipy.special import expit, log_expit

from contractile.ir import Slot
from contractile.kernels import Workspace
from contractile.kernels.llvm import jit
from contractile.kernels.llvm.formula_parts import is_one_loop

LAST_PLACES = {np.exp: 2, np.log: 2, np.log1p: 2, np.tanh: 4, expit: 4, log_expit: 4}


@pytest.fixture(params=PROCESSORS[:2], ids=["avx2", "avx512"], autouse=True)
def processor(request):
    with mock.patch.object(jit, "PROCESSOR", request.param), np.errstate(all="ignore"):
        forget_launches()
        yield
    forget_launches()


def special(dtype):
    kind = np.finfo(dtype)
    sizes = np.array([np.nan, np.inf, 0, 1, kind.max, kind.tiny, kind.tiny / 8], dtype)
    return np.concatenate([sizes, -sizes])


def whole_range(dtype):
    kind, rng = np.finfo(dtype), np.random.default_rng(0)
    limits = np.log([kind.max, kind.tiny, kind.smallest_subnormal])
    near = np.append(limits, [-1, 1])[:, None] + np.linspace(-1, 1, 2001)
    powers = rng.uniform(1.05 * limits[2], -1.05 * limits[2], 20_000)
    spread = [powers, np.exp(powers), -np.exp(powers), 3 * rng.normal(size=50_000)]
    return np.concatenate([*spread, *near, special(dtype)]).astype(dtype)


def generated(function, *arrays):
    slots = map(Slot, range(len(arrays)))
    formula = formula_of([x.dtype for x in arrays], (function, *slots))
    assert is_one_loop(formula, None)
    found = np.empty_like(arrays[0])
    evaluate(formula, arrays, found, Workspace(), compiled=True)
    return found


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("function", LAST_PLACES, ids=lambda x: x.__name__)
def test_a_function_is_right_to_its_stated_last_places(function, dtype):
    x = whole_range(dtype)
    found, expected = generated(function, x), function(x.astype("g")).astype(dtype)
    if function is expit:  # SciPy gives 0 where exp(-x) overflows.
        expected[np.isinf(np.exp(-x))] = 0
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(
        found[finite], expected[finite], LAST_PLACES[function]
    )
    assert (np.signbit(found) == np.signbit(expected))[finite].all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_logaddexp_is_right_to_the_last_places_of_its_larger_term(dtype):
    values = np.append(special(dtype), whole_range(dtype)[::400])
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    found = generated(np.logaddexp, x, y)
    expected = np.logaddexp(x.astype("g"), y.astype("g")).astype(dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite])
    scale = np.maximum(abs(np.maximum(x, y)), 1) * np.finfo(dtype).eps
    assert (abs(found - expected) <= 2 * scale)[finite].all()
