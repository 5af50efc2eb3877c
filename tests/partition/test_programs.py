"""Whole programs agree with NumPy, whatever their operands' form and their plan."""

import random
import re
from contextlib import nullcontext
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from forcing import all_compiled, forced_plans
from programs import random_program
from sampling import one_in
from strategies import assert_same

import contractile as ct
from contractile.driver import tiled_plans
from contractile.ir.passes import reshapes


def held(values, rng, path):
    """In memory, in blocks, in a file or computed, with random chunks."""
    chunks = tuple(rng.randint(max(1, n // 3), max(1, n)) for n in values.shape)
    forms = {
        "memory": lambda: values,
        "blocks": lambda: da.from_array(values, chunks),
        "computed": lambda: da.from_array(values, chunks).map_blocks(
            np.copy, dtype=values.dtype
        ),
        "zarr": lambda: zarr.create_array(
            path.with_suffix(".zarr"), data=values, chunks=chunks
        ),
        "file": lambda: np.save(path, values.copy(rng.choice("CF"))) or path,
        "function": lambda: ct.from_function(
            values.__getitem__, values.shape, values.dtype, chunks=chunks
        ),
    }
    return ct.asarray(forms[rng.choice(list(forms)) if values.size else "memory"]())


def results_of(program, seed, folder):
    rng = random.Random(seed)
    inputs = enumerate(program.inputs)
    return program([held(x, rng, folder / f"{seed}-{n}.npy") for n, x in inputs])


@pytest.mark.parametrize("first", one_in(2, range(0, 300, 50)))
def test_random_programs_under_random_plans(first, tmp_path):
    for seed in range(first, first + 50):
        program = random_program(seed)
        with (
            forced_plans(seed) if seed % 4 else nullcontext(),
            mock.patch.object(reshapes.untangle, "__defaults__", (seed % 2 * 2**20,)),
        ):
            results = results_of(program, seed, tmp_path)
            program.check(ct.compute(*results))
            if seed % 5 == 0:
                program.check(dask.compute(*results, scheduler="sync"))


def test_a_plan_serves_again_with_another_parameter():
    reused = 0
    for seed in range(120):
        program = random_program(seed)
        if "parameter" not in str(program):
            continue
        arrays = list(map(ct.asarray, program.inputs))
        with forced_plans(seed) if seed % 4 else nullcontext():
            with mock.patch.object(program, "parameter", 5):
                ct.compute(*program(arrays))
            plan = tiled_plans.plan_for_budget
            with mock.patch.object(tiled_plans, "plan_for_budget", wraps=plan) as spy:
                program.check(ct.compute(*program(arrays)))
        reused += not spy.called
    assert reused > 10


@pytest.mark.parametrize("seed", one_in(3, range(12)))
def test_larger_programs_under_the_tightest_budget(seed, tmp_path):
    program = random_program(seed, lengths=[3, 40, 97, 300], most_elements=10**6)
    rng = random.Random(seed)
    paths = [tmp_path / f"{n}.npy" for n in range(len(program.inputs))]
    for path, values in zip(paths, program.inputs, strict=True):
        np.save(path, values.copy(rng.choice("CF")))
    results = program(map(ct.open, paths))
    with pytest.raises(ValueError, match="too small for this job .*stage") as refusal:
        ct.compute(*results, memory="1MB")
    least = re.search(r"memory='(\d+MB)'", str(refusal.value))[1]
    program.check(ct.compute(*results, memory=least))


@pytest.mark.parametrize("seed", range(12))
def test_programs_in_generated_loops(seed, tmp_path):
    program = random_program(seed, lengths=[3, 40, 64], most_elements=10**5)
    with all_compiled(), forced_plans(seed) if seed % 3 else nullcontext():
        program.check(ct.compute(*results_of(program, seed, tmp_path)))


@pytest.mark.parametrize("seed", range(12))
def test_selections_are_in_c_order(seed, tmp_path):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(-3, 4, (3, 9, 4)) * 1.0, rng.integers(-3, 4, (4, 11)) * 1.0
    expected, x = (a @ b).T, (held(a, random.Random(seed), tmp_path / "a.npy") @ b).T
    limit = [2, -100, 100][seed % 3]
    with forced_plans(seed):
        found = ct.compute(
            x[x > limit], np.argwhere(x > limit), *np.nonzero(x > 4), x.max()
        )
    wanted = expected[expected > limit], np.argwhere(expected > limit)
    for ours, numpys in zip(
        found, (*wanted, *np.nonzero(expected > 4), expected.max()), strict=True
    ):
        assert_same(ours, numpys)


def test_a_selection_that_outgrows_the_budget(tmp_path):
    a = np.random.default_rng(0).integers(-3, 4, (2500, 4)) * 1.0
    x = ct.matmul(a, a.T)
    with pytest.raises(
        ValueError, match=r"outgrow the memory budget.*contractile\.store"
    ):
        ct.compute(x[x > -5], memory="20MB")
    ct.store(x[x > -5], tmp_path / "x.npy", memory="20MB")
    assert_same(np.load(tmp_path / "x.npy"), (a @ a.T)[a @ a.T > -5])
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]
