"""Which jobs are worth compiling. Their plans are made, and nothing is run."""

import sys
from unittest import mock

import dask
import numpy as np
import pytest
from forcing import stages_of

import contractile as ct


@pytest.fixture(autouse=True, params=[2, 32])
def threads(request):
    with dask.config.set(num_workers=request.param):
        yield


def compiles(array):
    return any(x.backend.load_bytes for x in stages_of(array, memory="16GB"))


# NumPy takes 25 to 48 ms for each, on two AVX-512 cores.
SHORT = [
    ("fmt,fnt->fmn", [(256, 32, 2048)] * 2, "c8"),
    ("ij,nj->ni", [(3, 3), (8_000_000, 3)], "f8"),
    ("bcx,bdx->bcd", [(32, 128, 4096)] * 2, "f4"),
    ("fbt,fab->fat", [(256, 32, 2048), (256, 32, 32)], "c8"),
    ("abc,ia,jb,kc->ijk", [(24, 24, 24), *[(300, 24)] * 3], "f8"),
    ("ik,kj->ij", [(1400, 1400)] * 2, "f8"),
    ("ni,ni->n", [(3_000_000, 12)] * 2, "f8"),
]


@pytest.mark.parametrize(("equation", "shapes", "dtype"), SHORT)
def test_a_short_contraction_is_not_compiled_and_a_long_one_is(equation, shapes, dtype):
    terms = equation.split("->")[0].split(",")
    label = equation.split("->")[1][0]

    def job(times):
        sizes = [
            [n * times if x == label else n for x, n in zip(term, shape, strict=True)]
            for term, shape in zip(terms, shapes, strict=True)
        ]
        return ct.einsum(equation, *(np.empty(x, dtype) for x in sizes))

    assert not compiles(job(1))
    assert compiles(job(40))


@pytest.mark.parametrize(
    "formula",
    [np.exp, lambda x: x.argmax(1), lambda x: (x > 0).sum(1), lambda x: x - x.mean(0)],
)
def test_a_short_formula_is_not_compiled_and_a_long_one_is(formula):
    assert not compiles(formula(ct.asarray(np.empty((12_000, 1000)))))
    assert compiles(formula(ct.asarray(np.empty((200_000, 1000)))))


def test_maps_of_single_bytes_beneath_a_join_count_for_less():
    def job(dtype):
        halves = [ct.asarray(np.empty((12_000, 10_000), dtype)) for _ in range(2)]
        return np.concatenate([halves[0] + 1, halves[1] - 1]).reshape(-1)[::2]

    def readers_compile(array):
        return any(x.stage_ir.input_backend for x in stages_of(array))

    assert readers_compile(job("f4"))
    assert not readers_compile(job("i1"))


@pytest.mark.parametrize("has_library", [False, True])
def test_less_is_set_aside_for_a_compiler_that_is_loaded_already(has_library):
    x = np.exp(ct.asarray(np.empty((200_000, 1000))))
    loaded = mock.patch.dict(sys.modules, {"llvmlite.binding": None})
    with loaded, dask.config.set(num_workers=2):
        if not has_library:
            del sys.modules["llvmlite.binding"]
        stages = stages_of(x, memory="120MB")
    assert any(stage.backend.load_bytes for stage in stages) == has_library
