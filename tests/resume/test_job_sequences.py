"""Seeded sequences of stores, kills and edits end in the right values or a refusal."""

import os
import random
import signal
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import pytest
import zarr
from forcing import planning_with
from sampling import one_in
from slow_job import lengths_of

import contractile as ct
from contractile.kernels import SliceLoop

STORED, REFUSED, CHANGED = 0, 2, 3
STEPS = 20
TARGETS = [
    ["x.npy", "y.zarr"],
    ["x.nc", "g.zarr/y"],
    ["x.nc:p", "x.nc:q"],
    ["x.zarr", "y.npy"],
]


def in_child(function):
    """Its exit status, or minus the signal that killed it."""
    if not (child := os.fork()):
        status = 1
        try:
            status = function()
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


class Machine:
    """Two inputs, two targets, and the values that they should have."""

    def __init__(self, seed, targets):
        self.rng, self.targets = random.Random(seed), list(targets)
        self.a = np.arange(48.0).reshape(8, 6) % 5 + 1
        self.b = np.arange(24.0).reshape(6, 4) % 3 + 1
        self.array = zarr.create_array("a.zarr", data=self.a, chunks=(4, 3))
        np.save("b.npy", self.b)
        self.outcomes = set()
        self.possible = {target: [] for target in targets}

    def edit(self):
        if self.rng.random() < 0.5:
            row = self.rng.randrange(8)
            self.a[row] += 1
            self.array[row] = self.a[row]
        else:
            self.b[self.rng.randrange(6)] += 1
            np.save("b.npy", self.b)

    def swap(self):
        self.targets.reverse()

    def store(self, kill_at=None, away_at=None, **flags):
        expected = dict(zip(self.targets, self.expected(), strict=True))
        before = self.input_files()
        status = in_child(lambda: self.job(kill_at, away_at, flags))
        if os.path.exists("away"):
            os.rename("away", "a.zarr/c/1/1")
        assert status in (STORED, REFUSED, CHANGED, -signal.SIGKILL)
        assert self.input_files() == before
        self.outcomes.add(status)
        for target, values in expected.items():
            self.possible[target].append(values)
            if status == STORED:
                self.possible[target] = [values]
            found = self.read(target)
            if found is not None or status == STORED:
                assert any(np.array_equal(found, x) for x in self.possible[target])
        return status

    def expected(self):
        return [self.a @ self.b, (self.a + 1) @ self.b]

    def job(self, kill_at, away_at, flags):
        steps = count()

        def stepping(function):
            def step(*arguments, **keywords):
                if (number := next(steps)) == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                if number == away_at:
                    os.rename("a.zarr/c/1/1", "away")
                return function(*arguments, **keywords)

            return step

        a = ct.open("a.zarr")
        results = [ct.matmul(x, "b.npy", chunks=(4, 2)) for x in (a, a + 1)]
        with ExitStack() as stack:
            for owner, name in [(SliceLoop, "run"), (os, "replace")]:
                patch = mock.patch.object(owner, name, stepping(getattr(owner, name)))
                stack.enter_context(patch)
            stack.enter_context(planning_with(lengths_of(self.rng.randint(1, 2), 2)))
            try:
                ct.store(results, self.targets, **flags)
            except (FileExistsError, ValueError) as error:
                return REFUSED if "overwrite=True" in str(error) else 1
            except OSError as error:
                return CHANGED if "changed during" in str(error) else 1
        return STORED

    def read(self, target):
        try:
            source = ct.open(f"{target}:result" if target.endswith(".nc") else target)
        except FileNotFoundError:
            return None
        return ct.compute(source)

    def input_files(self):
        files = [Path("b.npy"), *Path("a.zarr").rglob("*")]
        return {path: path.read_bytes() for path in files if path.is_file()}

    def step(self):
        rng = self.rng
        flags = {"resume": rng.random() < 0.6, "overwrite": rng.random() < 0.6}
        match rng.choice(["store", "kill", "kill", "edit", "away"]):
            case "store":
                self.store(**flags)
            case "kill":
                self.store(kill_at=rng.randrange(50), **flags)
            case "away":
                self.store(rng.randrange(80), away_at=rng.randrange(20), **flags)
            case "edit":
                self.edit()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # A kill loses nothing unflushed.
    with dask.config.set({"num_workers": 1, "contractile.checkpoint-interval": 0}):
        yield


@pytest.mark.parametrize("seed", one_in(2, range(len(TARGETS))))
def test_stores_kills_and_edits(seed):
    machine = Machine(seed, TARGETS[seed % len(TARGETS)])
    for _ in range(STEPS):
        machine.step()
    assert machine.store(overwrite=True) == STORED
    assert machine.outcomes >= {STORED, REFUSED, -signal.SIGKILL}
    assert not list(Path().rglob("*.partial"))


def test_targets_are_swapped_too():
    machine = Machine(0, TARGETS[0])
    for _ in range(4):
        machine.store(resume=True, overwrite=True)
        machine.swap()
        machine.store(resume=True, overwrite=True)
        machine.step()
        machine.swap()
        machine.step()
