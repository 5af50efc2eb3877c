"""The tiling search, the fallbacks for a tight budget, and what a developer sees."""

import gc
import logging
import re
import weakref
from math import inf, log

import dask
import numpy as np
import pytest
from forcing import forced, pipeline_behind, planning_with, stages_of

import contractile as ct
from contractile.partition import current_options, using_options
from contractile.partition.tiling.descent import Descent


@pytest.fixture(autouse=True)
def two_threads():
    with dask.config.set(num_workers=2), forced():
        yield


def unwritten(path, *shape):
    np.lib.format.open_memmap(path, "w+", "float32", shape)
    return ct.open(path)


class Slope:
    """Numbers stand for tilings. Each is a little better than the last, up to 500."""

    def __init__(self, gain):
        self.gain, self.tried = gain, []

    def cost(self, n):
        self.tried.append(n)
        return log(1 + abs(500 - n) / 10) if n > 490 else 10 - n / 100

    def possible_gain(self, n):
        return self.gain


def descend(objective, most=10**4):
    def steps(n):
        return n - 1, n + 1

    return Descent(objective, 1, most).run([0, 3], lambda _: [steps])


def test_a_search_with_nothing_to_gain_takes_its_first_candidate():
    assert descend(objective := Slope(gain=-0.1)) == 0
    assert objective.tried == [0]


def test_a_search_tries_more_the_more_it_can_gain():
    assert 3 < descend(Slope(0.05)) < descend(Slope(0.5)) < descend(Slope(50)) == 500


@pytest.mark.parametrize("gain", [50, inf])
def test_a_search_has_a_limit_even_if_nothing_fits(gain):
    descend(objective := Slope(gain), most=100)
    assert len(set(objective.tried)) == len(objective.tried) <= 100


def test_reductions_of_materialised_scores_get_stages_of_their_own(tmp_path):
    q = unwritten(tmp_path / "q.npy", 256, 64)
    k, v = (unwritten(tmp_path / f"{x}.npy", 500_000, 64) for x in "kv")
    scores = q @ k.T / 8
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    stages = stages_of(weights / weights.sum(-1, keepdims=True) @ v, memory="12GB")
    # The scores, their maxima, the sums and the product: no op has a loop of its own.
    assert [any(x.loops for x in stage.steps) for stage in stages] == [False] * 4


def test_options_end_with_their_block_and_are_not_served_from_a_cache():
    x = ct.asarray(np.empty((3000, 3000))).sum(0)
    before, (usual,) = current_options(), stages_of(x)
    with using_options(tiling=lambda sizes: [(1000, 1000)] * 3):
        assert stages_of(x)[0].tasks > 9 > usual.tasks
    assert current_options() is before
    assert stages_of(x)[0].tile == usual.tile


def test_a_plan_holds_no_array_and_no_stage():
    values = np.ones((3000, 3000))
    plan = ct.explain(ct.asarray(values).sum(0))
    alive = weakref.ref(values)
    del values
    gc.collect()
    assert alive() is None
    assert "Stage(" not in repr(vars(plan))
    assert "Stage 1" in repr(plan)


def test_a_stage_prints_its_ops_tiling_and_instructions():
    a, b = ct.asarray(np.ones((40, 30))), ct.asarray(np.ones((30, 20)))
    with planning_with(lambda sizes: [[n // d for n in sizes] for d in (1, 2, 10)]):
        (stage,) = stages_of(ct.einsum("ik,kj->ij", abs(a), b))
    text = re.sub(r"estimate: .*", "estimate", str(stage))
    text = text.replace(stage.steps[-1].kernel.describe(stage.steps[-1]), "product")
    assert text.splitlines() == [
        "stage ik,kj->ij",
        "  %0: float64[40, 30] = input (memory)",
        "  %1: float64[30, 20] = input (memory)",
        "  %2: float64[i, j] = absolute(%0[i, j])",
        "  %3: float64[i, j] = product(%2[i, k], %1[k, j]) over [k]",
        "  accumulator 0[i, j]: %3 over [k], as float64",
        "  result 0: float64[i, j] from accumulator 0, to memory",
        "  tile i=40 k=30 j=20; panel i=20 k=15 j=10",
        "  tasks: 1, threads in each: 1, partial sums of each tile: 1",
        "  estimate",
        "  for each slice i=4 k=3 j=2:",
        "    $0[i, k] = view of %0",
        "    $1[i, k] = elementwise (NumPy) of $0, in buffer 0",
        "    $2[k, j] = view of %1",
        "    $3[i, j] = product of $1, $2, into accumulator 0",
    ]


def test_the_log_says_why_a_tiling_and_a_kernel_were_chosen(caplog):
    with caplog.at_level(logging.DEBUG, "contractile"):
        ct.plan("ik,kj->ij", (4000, 4000), (4000, 4000), memory="100MB")
    for expected in (
        r"chose tile .* s, .* MB\), against an ideal of .* tried: ",
        r"refused tile .*: over the .* MB that the stage has",
        r"chose \w+ of the back end NumPy for %2",
        r"tiled stage ik,kj->ij\n",
    ):
        assert re.search(expected, caplog.text), expected


def test_threads_are_given_up_by_halves_and_the_log_says_so(caplog):
    job = "ij,j->i", (10**6, 10**6), (10**6,)
    with caplog.at_level(logging.DEBUG, "contractile.partition.budget"):
        pipeline = pipeline_behind(ct.plan, *job, threads=64, memory="40MB")
    assert pipeline.machine.threads in (2, 4, 8)
    assert pipeline.peak_memory <= 40e6
    assert re.search(
        r"try fewer threads: its one stage, ij,j->i needs \d+", caplog.text
    )


def test_no_stage_is_put_into_words_while_the_log_is_off(monkeypatch):
    monkeypatch.delattr("contractile.partition.stage.stage_text")
    monkeypatch.delattr("contractile.partition.cost.tile_model.TileModel.describe")
    assert ct.plan("ik,kj->ij", (4000, 4000), (4000, 4000)).tasks > 1


def test_a_longer_pass_takes_no_more_memory(tmp_path):
    def planned_bytes(rows):
        x = unwritten(tmp_path / f"x{rows}.npy", rows, 200)
        return stages_of(np.linalg.qr(x, "r"), memory="400MB")[0].task_memory

    assert planned_bytes(15_000_000) <= 1.1 * planned_bytes(1_500_000)
