"""Jobs of many kinds that the first release stopped, or finished, still resume.

That release's code made the archive, by running this file as a script.
Never make it again. Inputs are in memory, since a file's state holds its path.
"""

import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from forcing import forced, planning_with
from slow_job import lengths_of
from strategies import assert_same
from test_resuming import every_step_kept, failing_after, points

import contractile as ct
from contractile.kernels import SliceLoop

ARCHIVE = Path(__file__).parents[1] / "formats" / "version-1-programs.zip"
A, B, C = (np.arange(n * 8.0).reshape(n, 8) % 7 - 3 for n in (12, 16, 20))
D = np.arange(16 * 10.0).reshape(16, 10) % 5 - 2
P = A @ B.T
CHUNKS = (6, 8)


@dataclass(frozen=True)
class Case:
    build: Callable[[], list]
    expected: dict[str, np.ndarray]
    """By the name of each target."""
    panels: int = 5
    """How many were computed before the job was stopped."""
    job_id: str | None = None
    in_scratch: bool = False


def product(first=A):
    return ct.einsum("ik,jk->ij", first, B, chunks=CHUNKS)


def gram():
    x = da.from_array(B.T)
    return [ct.matmul(x.T, x, chunks=(8, 8))]


def narrow():
    return [product(((da.from_array(C) - 0.25) / 2)[3:15])]


def computed():
    return [product(da.from_array(A, chunks=(6, 4)).map_blocks(np.copy))]


def three():
    return [ct.einsum("ik,jk,jl->il", A, B, D, chunks=(6, 5))]


def nested():
    return [ct.matmul(product(), D, chunks=(6, 5))]


CASES = {
    "bias": Case(
        lambda: [ct.linear(A, B, B[:, 0], chunks=CHUNKS)], {"out.npy": P + B[:, 0]}
    ),
    "gram": Case(gram, {"out.zarr": B @ B.T}, panels=3),
    "narrow": Case(narrow, {"out.npy": ((C - 0.25) / 2)[3:15] @ B.T}),
    "three": Case(three, {"out.zarr": P @ D}, panels=10),
    "nested-early": Case(nested, {"out.npy": P @ D}, in_scratch=True),
    "nested-late": Case(nested, {"out.zarr": P @ D}, panels=11, in_scratch=True),
    "divided-early": Case(lambda: [product() / 7], {"out.npy": P / 7}, in_scratch=True),
    "divided-late": Case(
        lambda: [product() / 7], {"out.npy": P / 7}, panels=10, in_scratch=True
    ),
    "two": Case(
        lambda: [product(), product(C[:12] + 1)],
        {"p.npy": P, "q.zarr": (C[:12] + 1) @ B.T},
        panels=11,
    ),
    "computed": Case(computed, {"out.zarr": P}, job_id="one"),
}
# A finished .npy file names its job by its time, which an archive does not keep.
FINISHED = ["bias", "gram", "narrow", "three", "divided-late", "two", "computed"]


@contextmanager
def intermediates_in_scratch():
    """The first release took a patch of ``_WORTH_SAVING_SECONDS`` for this."""
    with every_step_kept(), forced(materialised_share=0):
        yield


def targets(case, folder, finished=False):
    paths = [folder / name for name in case.expected]
    return [path.with_suffix(".zarr") for path in paths] if finished else paths


def store(case, paths):
    """Returns the points of work that it took."""
    spy = mock.patch.object(SliceLoop, "run", autospec=True, side_effect=SliceLoop.run)
    with spy as run:
        ct.store(case.build(), paths, resume=True, job_id=case.job_id)
    return int(points(call.args[2] for call in run.call_args_list))


def assert_stored(case, paths):
    for path, expected in zip(paths, case.expected.values(), strict=True):
        assert_same(ct.compute(ct.open(path)), expected)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    shutil.unpack_archive(ARCHIVE, folder)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_a_stopped_job_repeats_none_of_its_work(name, unpacked):
    case, folder = CASES[name], unpacked / "stopped" / name
    needed = json.loads((unpacked / "points.json").read_text())[name]
    assert 0 < store(case, targets(case, folder)) <= needed["left"] < needed["all"]
    assert_stored(case, targets(case, folder))
    assert not list(folder.glob("*.partial"))


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_job_computes_nothing(name, unpacked):
    paths = targets(CASES[name], unpacked / "finished" / name, finished=True)
    assert store(CASES[name], paths) == 0
    assert_stored(CASES[name], paths)


OTHERS = {
    "bias": lambda: [ct.linear(A, B, B[:, 1], chunks=CHUNKS)],
    "gram": lambda: [ct.matmul(B, -B.T, chunks=(8, 8))],
    "narrow": lambda: [product(((da.from_array(C) - 0.25) / 2)[4:16])],
    "three": lambda: [ct.einsum("ik,jk,jl->il", A, B, D + 1, chunks=(6, 5))],
    "divided-late": lambda: [product() * 7],
    "computed": lambda: [product()],
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_job_is_refused_and_the_work_kept(name, tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    case, folder = replace(CASES[name], build=OTHERS[name]), tmp_path / "stopped" / name
    before = {x: x.read_bytes() for x in folder.rglob("*") if x.is_file()}
    with pytest.raises(ValueError, match="earlier release.*has changed.*work is kept"):
        store(case, targets(case, folder))
    assert {x: x.read_bytes() for x in folder.rglob("*") if x.is_file()} == before
    with pytest.raises(FileExistsError, match="not this job's output"):
        store(case, targets(case, tmp_path / "finished" / name, finished=True))


@pytest.mark.parametrize("name", CASES)
def test_a_job_that_was_taken_up_may_stop_again(name, tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    case, folder = CASES[name], tmp_path / "stopped" / name
    for panels in (0, 1):
        with (
            planning_with(lengths_of(3, 3)),
            failing_after(panels),
            pytest.raises(ZeroDivisionError),
        ):
            store(case, targets(case, folder))
    needed = json.loads((tmp_path / "points.json").read_text())[name]
    assert store(case, targets(case, folder)) < needed["left"]
    assert_stored(case, targets(case, folder))


def stop(case, folder):
    def lengths(sizes):
        # The summed label is cut into panels, but not into tiles.
        summed = 16 if 10 in sizes else 8
        halves = tuple(-(-n // 2) for n in sizes)
        tile = tuple(n if n == summed else -(-n // 2) for n in sizes)
        return tile, halves, halves

    folder.mkdir(parents=True)
    with (
        planning_with(lengths),
        dask.config.set(num_workers=1),
        failing_after(case.panels),
        intermediates_in_scratch() if case.in_scratch else nullcontext(),
        suppress(ZeroDivisionError),
    ):
        store(case, targets(case, folder))
    for pointer in folder.glob("*/contractile-scratch-at"):  # It holds a path.
        pointer.unlink()


def make_archive():
    with tempfile.TemporaryDirectory() as temporary:
        kept, trial, needed = Path(temporary, "kept"), Path(temporary, "trial"), {}
        for name, case in CASES.items():
            stop(case, kept / "stopped" / name)
            shutil.copytree(kept / "stopped" / name, trial / name)
            finished = (kept if name in FINISHED else trial) / "finished" / name
            finished.mkdir(parents=True)
            needed[name] = {
                "left": store(case, targets(case, trial / name)),
                "all": store(case, targets(case, finished, finished=True)),
            }
        (kept / "points.json").write_text(json.dumps(needed, indent=2))
        shutil.make_archive(ARCHIVE.with_suffix(""), "zip", kept)


if __name__ == "__main__":
    make_archive()
