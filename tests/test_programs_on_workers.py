"""Whole programs and selections on real workers, of which some die."""

from unittest import mock

import numpy as np
import pytest
from forcing import forced_plans, planning_with
from programs import random_program
from slow_job import lengths_of
from strategies import assert_same

import contractile as ct
from contractile.storage import Scratch

RANDOM = np.random.default_rng(0)


def mp2(library, b, occupied, virtual):
    v = library.einsum("iaq,jbq->iajb", b, b)
    gap = occupied[:, None] - virtual - 10
    pairs = gap[:, :, None, None] + gap
    return (v * (2 * v - v.transpose(0, 3, 2, 1)) / pairs).sum()


def neighbours(library, queries, points):
    scores = library.matmul(queries, points.T)
    return np.sort(scores)[:, :-11:-1] if library is np else scores.topk(10, axis=1)


def kinship(library, genotypes):
    g = np.where(genotypes < 0, np.float32("nan"), genotypes.astype("f4"))
    z = (g - np.nanmean(g, axis=1, keepdims=True)) / np.nanstd(g, axis=1, keepdims=True)
    z = np.where(np.isnan(z), np.float32(0), z)
    return library.matmul(z.T, z) / len(genotypes)


INPUTS = {
    mp2: [RANDOM.random(shape) for shape in ((4, 12, 9), 4, 12)],
    neighbours: [RANDOM.random((n, 16), "f4") for n in (30, 900)],
    kinship: [RANDOM.integers(-1, 3, (600, 40), "i1")],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for program, arrays in INPUTS.items():
        for n, array in enumerate(arrays):
            np.save(f"{program.__name__}{n}.npy", array)


@pytest.fixture(scope="module")
def workers():
    with ct.cluster(workers=2, threads=1) as client:
        yield client


def from_files(program):
    names = (f"{program.__name__}{n}.npy" for n in range(len(INPUTS[program])))
    return program(ct, *map(ct.open, names))


def check(program, path):
    expected = program(np, *INPUTS[program])
    np.testing.assert_allclose(np.load(path), expected, 1e-5, 1e-5, strict=True)


def test_a_reduction_that_is_stopped_does_not_start_again():
    from test_kept_work import stopped_by_sigterm
    from test_resuming import points
    from test_stored_formats import counting

    result = "programs.from_files(programs.neighbours)"
    before = points(stopped_by_sigterm(result, "o.npy", 5))
    with counting() as work:
        ct.store(from_files(neighbours), "o.npy", resume=True)
    assert 0 < work() == 30 * 900 - before
    check(neighbours, "o.npy")


@pytest.mark.parametrize("memory", [None, "18MB"], ids=["in memory", "spilling"])
@pytest.mark.parametrize("where", ["threads", "workers"])
def test_selections_are_stored(where, memory, request):
    if where == "workers":
        request.getfixturevalue("workers")
    x = RANDOM.random((1500, 1000) if memory else (30, 20))
    np.save("x.npy", x)

    def selections(x):
        return [x[x > 0.2], np.argwhere(x > 0.2), *np.nonzero(x > 0.9), x[x > 2]]

    array = Scratch.array
    targets = ["0.npy", "1.zarr", "2.npy", "3.npy", "4.npy"]
    for _ in range(2):
        with mock.patch.object(
            Scratch, "array", autospec=True, side_effect=array
        ) as spy:
            ct.store(selections(ct.open("x.npy")), targets, memory=memory, resume=True)
        assert spy.called == bool(memory)
    for target, expected in zip(targets, selections(x), strict=True):
        assert_same(ct.compute(ct.open(target)), expected)


@pytest.mark.parametrize("seed", range(100, 124))
def test_random_programs(workers, seed):
    program = random_program(seed)
    results = program(map(ct.asarray, program.inputs))
    targets = [f"out{n}.npy" for n in program.results]
    with forced_plans(seed):
        if seed % 2:
            program.check(ct.compute(*results))
        else:
            ct.store(results, targets)
            program.check(map(np.load, targets))


@pytest.mark.parametrize("program", INPUTS, ids=lambda x: x.__name__)
def test_a_program_survives_a_killed_worker(workers, program, tmp_path):
    from test_lost_workers import killing_workers

    workers.wait_for_workers(2)
    with (
        planning_with(lengths_of(2, 2) if program is mp2 else lengths_of(4, 4)),
        killing_workers(workers, 1, tmp_path / "log", after=4),
    ):
        ct.store(from_files(program), "o.npy")
    check(program, "o.npy")
