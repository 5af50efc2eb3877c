"""Slice loops that serve several tasks, and later rounds of a loop."""

import os
import random
import threading
import weakref
from unittest import mock

import dask
import numpy as np
import pytest
from allocations import saved
from forcing import all_compiled, forced_plans, planning_with, stages_of
from programs import random_program
from sampling import slow
from strategies import assert_same

import contractile as ct
from contractile.kernels import SliceLoop, interrupts
from contractile.kernels.command_buffers import Recorder
from contractile.kernels.interrupts import StoppingError
from contractile.kernels.llvm.loading import compiler
from contractile.partition import using_options
from contractile.worker import idle_loops

RNG = np.random.default_rng(0)
X, OTHER = RNG.integers(-9, 9, (2, 6000, 48)) * 1.0


@pytest.fixture(autouse=True)
def _one_compiled_thread():
    compiler()  # Plans change once it is loaded.
    idle_loops._IDLE.clear()
    with (
        all_compiled(),
        using_options(streamed_run_bytes=1),
        planning_with(lambda sizes: (sizes, sizes, [min(n, 700) for n in sizes])),
        dask.config.set(num_workers=1),
    ):
        yield


def gradient(x, w):
    return x.T @ np.maximum(x @ w, 0)


def test_a_later_round_only_replays_with_its_own_arrays_and_files(tmp_path):
    x, other = saved(tmp_path / "x.npy", X), saved(tmp_path / "other.npy", OTHER)
    assert stages_of(gradient(x, np.ones(48)))[0].recipe.steps[0].streamed
    ct.compute(gradient(x, np.ones(48)))
    # The files get other descriptors than they had in the first round.
    with open(os.devnull, "rb"), mock.patch.object(SliceLoop, "_step") as step:
        for lazy, values in [(x, X), (other, OTHER), (x, X)]:
            w = RNG.integers(-3, 3, 48) * 1.0
            assert_same(ct.compute(gradient(lazy, w)), gradient(values, w))
    assert not step.called


def test_a_round_sees_its_own_scalars(tmp_path):
    x = saved(tmp_path / "x.npy", X)
    for scalar in (1.0, 1.0, 2.0, 1.0):
        assert_same(ct.compute(abs(x - scalar).sum(0)), abs(X - scalar).sum(0))


def test_a_scalar_that_changes_in_the_epilogue_leaves_the_loop_as_it_is(tmp_path):
    x, w = saved(tmp_path / "x.npy", X), np.ones(48)
    ct.compute(gradient(x, w) * 2.0)
    (before,) = idle_loops._IDLE
    assert_same(ct.compute(gradient(x, w) * 3.0), gradient(X, w) * 3)
    assert [idle.loop for idle in idle_loops._IDLE] == [before.loop]


@pytest.mark.parametrize("order", "CF")
def test_a_file_that_is_written_anew_between_rounds(order, tmp_path):
    x, w = saved(tmp_path / "x.npy", X), np.ones(48)
    for values in (X, OTHER.copy(order), X):
        np.save(tmp_path / "x.npy", values)
        assert_same(ct.compute(gradient(x, w)), gradient(values, w))


def test_rows_that_lie_further_apart_than_in_the_last_round():
    for width in (50, 64, 50):
        wide = RNG.integers(-9, 9, (6000, width)) * 1.0
        found = ct.compute(abs(ct.asarray(wide[:, :48])).sum(1))
        assert_same(found, abs(wide[:, :48]).sum(1))


def test_a_bad_index_is_found_in_a_later_round_and_then_forgotten():
    table, rows = ct.asarray(X[:20, 0].copy()), RNG.integers(20, size=50_000)

    def total(rows):
        return ct.compute(abs(table[ct.asarray(rows)]).sum())

    assert total(rows) == abs(X[rows, 0]).sum()
    with pytest.raises(IndexError):
        total(rows + 1)
    assert total(rows // 2) == abs(X[rows // 2, 0]).sum()


def test_an_interrupt_reaches_commands_that_an_earlier_task_captured():
    ones, out = ct.asarray(np.ones((6000, 48))), np.zeros((6000, 48))
    ct.compute(ones + 1, out=np.zeros((6000, 48)))
    replay = Recorder.replay

    def interrupted(self, *arguments):
        replay(self, *arguments)
        # Only the captured commands' own polling can now stop them.
        with mock.patch.object(interrupts.current(), "address", never.address):
            interrupts.current().request()
            self.flush()

    never = interrupts.Interrupt()
    with (
        mock.patch.object(Recorder, "replay", interrupted),
        mock.patch.object(SliceLoop, "_step") as step,
        pytest.raises(StoppingError),
    ):
        ct.compute(ones + 1, out=out)
    assert not step.called and not out.any()
    assert (ct.compute(ones + 1) == 2).all()


def test_threads_that_run_the_same_round_at_once(tmp_path):
    x, found = saved(tmp_path / "x.npy", X), {}

    def rounds(first):
        for n in range(first, first + 5):
            found[n] = ct.compute(gradient(x, np.arange(48.0) - n))

    threads = [threading.Thread(target=rounds, args=[n]) for n in (0, 5, 10)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for n in range(15):
        assert_same(found[n], gradient(X, np.arange(48.0) - n))


def test_an_idle_loop_holds_no_operand_and_no_result():
    values = X.copy()
    result = ct.compute(abs(ct.asarray(values)) + 1)
    references = weakref.ref(values), weakref.ref(result)
    del values, result
    assert idle_loops._IDLE and all(x() is None for x in references)


def test_idle_loops_have_a_limit(tmp_path):
    x = saved(tmp_path / "x.npy", X)
    for scalar in range(8):
        ct.compute(abs(x - scalar).sum(0))
    assert 0 < len(idle_loops._IDLE) < 8
    assert sum(x.nbytes for x in idle_loops._IDLE) <= 2**20


@pytest.mark.parametrize(
    "seeds", [range(4), slow((range(4, 40),))], ids=["few", "many"]
)
def test_random_programs_on_new_values_in_each_round(seeds, tmp_path):
    replayed = 0
    for seed in seeds:
        program, rng = random_program(seed, lengths=[3, 9, 20]), random.Random(seed)
        orders = [rng.choice("CF") for _ in program.inputs]
        flipped = [np.flip(x) for x in program.inputs]
        with forced_plans(seed):
            for turn, inputs in enumerate([flipped, program.inputs]):
                lazies = [
                    saved(tmp_path / f"{seed}-{turn}-{n}.npy", x.copy(orders[n]))
                    for n, x in enumerate(inputs)
                ]
                before = {idle.loop for idle in idle_loops._IDLE}
                found = ct.compute(*program(lazies))
        replayed += bool(idle_loops._IDLE) and idle_loops._IDLE[-1].loop in before
        program.check(found)
    assert replayed
