"""Inputs that compiled code reads from their files, a slice at a time."""

import gc
import os
import random
import threading
from contextlib import contextmanager
from unittest import mock

import dask
import h5py
import numpy as np
import psutil
import pytest
from forcing import all_compiled, forced_plans, stages_of
from programs import random_program
from strategies import assert_same

import contractile as ct
from contractile.kernels.llvm import backend
from contractile.kernels.llvm import reads as file_reads
from contractile.partition import using_options
from contractile.partition.fusion import materialisation
from contractile.storage.raw import RawSource

VALUES = np.random.default_rng(0).integers(-9, 9, (30_011, 96)) * 1.0


@contextmanager
def counted():
    with (
        all_compiled(),
        mock.patch.object(
            file_reads, "read_slice", wraps=file_reads.read_slice
        ) as reads,
    ):
        yield reads


def hdf5(path, values):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["x"] = values
    return f"{path}:x"


def mapped(path, values, view):
    np.save(path, values)
    return view(np.load(f"{path}.npy", mmap_mode="r"))


FORMS = {
    "npy": (True, lambda p, x: np.save(p, x) or f"{p}.npy"),
    "fortran": (True, lambda p, x: np.save(p, np.asfortranarray(x)) or f"{p}.npy"),
    "npz": (True, lambda p, x: np.savez(p, a=x[:5], x=x) or f"{p}.npz:x"),
    "hdf5": (True, hdf5),
    "map": (True, lambda p, x: mapped(p, np.vstack([x[:7], x]), lambda m: m[7:])),
    "swapped": (False, lambda p, x: np.save(p, x.astype(">f8")) or f"{p}.npy"),
    "zipped": (False, lambda p, x: np.savez_compressed(p, x=x) or f"{p}.npz:x"),
    "backwards": (False, lambda p, x: mapped(p, x[::-1], lambda m: m[::-1])),
    "gaps": (False, lambda p, x: mapped(p, np.hstack([x, x]), lambda m: m[:, :96])),
}


def open_files():
    return {(x.path, x.fd) for x in psutil.Process().open_files()}


@pytest.mark.parametrize("form", FORMS)
def test_only_bytes_that_are_the_values_are_streamed(form, tmp_path):
    streams, write = FORMS[form]
    x = ct.asarray(write(tmp_path / "x", VALUES))
    gc.collect()  # Or an earlier test's map may close meanwhile.
    before = open_files()
    with counted() as reads:
        assert_same(ct.compute((x * x).sum(1)), (VALUES * VALUES).sum(1))
    assert reads.called == streams
    assert reads.call_count < 30, "a tape plays most of them"
    assert open_files() == before or form == "zipped"


VIEWS = {
    "rows": (True, lambda x: x[7:-5]),
    "box": (True, lambda x: x[3:, 2:90]),
    "box made flat": (False, lambda x: x[:, 7:97].reshape(-1, 90 * 300)[2:]),
    "flat": (True, lambda x: x[1:].reshape(-1, 150)),
    "turned": (True, lambda x: x[4:].transpose(2, 0, 1)),
    "narrow": (False, lambda x: x[..., 1:]),
    "steps": (False, lambda x: x[::2]),
    "backwards": (False, lambda x: x[::-1]),
    "gathered": (False, lambda x: x[[5, 3, *range(9, 60)]]),
}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", VIEWS)
def test_boxes_and_reshapes_of_a_file(name, order, tmp_path):
    streams, view = VIEWS[name]
    values = VALUES.ravel()[: 96 * 100 * 300].reshape(96, 100, 300)
    np.save(tmp_path / "x.npy", values.copy(order))
    with counted() as reads:
        found = ct.compute(view(ct.open(tmp_path / "x.npy")) * 2 + 1)
    assert_same(found, view(values) * 2 + 1)
    assert reads.called == streams or order == "F"


def test_an_intermediate_streams_from_scratch_storage(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    x = ct.open(tmp_path / "x.npy")

    def unfused(self, root):
        return [frozenset(node for node, _ in self._cone(root, None, 0, bool))]

    with (
        counted(),
        using_options(materialised_share=0),
        mock.patch.object(
            materialisation.Fusion,
            "choices",
            unfused,
        ),
    ):
        result = abs(x @ np.eye(96)[::-1]).sum(1)
        assert_same(ct.compute(result), abs(VALUES).sum(1))
        first, second, *_ = stages_of(result)
    assert first.keepings == ("scratch",) and second.recipe.steps[0].streamed


@pytest.mark.parametrize("width", [96, 48])
def test_a_file_that_was_written_anew_in_another_order(width, tmp_path):
    np.save(tmp_path / "x.npy", VALUES[:12_000])
    x = ct.open(tmp_path / "x.npy").reshape(-1, width) * 2
    np.save(tmp_path / "x.npy", np.asfortranarray(VALUES[:12_000]))
    with all_compiled():
        assert stages_of(x)[0].recipe.steps[0].streamed
        assert_same(ct.compute(x), VALUES[:12_000].reshape(-1, width) * 2)


@pytest.mark.parametrize("first", [0, 20])
def test_random_programs_under_random_plans(first, tmp_path):
    with using_options(streamed_run_bytes=1), counted() as reads:
        for seed in range(first, first + 20):
            program, rng = random_program(seed, lengths=[3, 9, 20]), random.Random(seed)
            paths = [tmp_path / f"{seed}-{n}.npy" for n in range(len(program.inputs))]
            for path, values in zip(paths, program.inputs, strict=True):
                np.save(path, values.copy(rng.choice("CF")))
            with forced_plans(seed):
                program.check(ct.compute(*program(map(ct.open, paths))))
    assert reads.called


@pytest.mark.parametrize("seed", range(12))
def test_slices_of_several_runs_in_later_panels(seed, tmp_path):
    a, b = np.random.default_rng(seed).integers(-9, 9, (2, 23, 1, 17, 12)) * 1.0
    np.save(tmp_path / "a.npy", a), np.save(tmp_path / "b.npy", b)
    x, y = ct.open(tmp_path / "a.npy"), ct.open(tmp_path / "b.npy")
    with (
        using_options(streamed_run_bytes=1),
        all_compiled(),
        forced_plans(seed),
    ):
        found = ct.compute(x * y + 1, (x - y).argmax(seed % 4))
    assert_same(found[0], a * b + 1)
    assert_same(found[1], (a - b).argmax(seed % 4))


def test_a_worker_without_the_compiler_reads_the_slices_itself(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    with counted() as reads, mock.patch.object(backend, "compiler", lambda: None):
        found = ct.compute(x := abs(ct.open(tmp_path / "x.npy")).sum(1))
        assert stages_of(x)[0].recipe.steps[0].streamed
    assert_same(found, abs(VALUES).sum(1))
    assert not reads.called


@pytest.mark.parametrize(
    ("run", "message"),
    [(ct.compute, "changed during the job"), (dask.compute, "cut short")],
)
def test_a_file_that_is_cut_meanwhile_is_an_error(run, message, tmp_path):
    np.save(path := tmp_path / "x.npy", VALUES)
    real, size = RawSource.stream, os.path.getsize(path)
    lock = threading.Lock()  # Tasks would undo each other's patch.

    def cutting(source):
        unchecked = mock.patch.object(
            source, "_present_layout", lambda _: source.layout
        )
        with lock, unchecked:
            stream = real(source)
        os.truncate(path, size - 100_000)
        return stream

    with (
        all_compiled(),
        mock.patch.object(RawSource, "stream", cutting),
        pytest.raises(OSError, match=f"x.npy.*{message}"),
    ):
        run(abs(ct.open(path)).sum(1))
