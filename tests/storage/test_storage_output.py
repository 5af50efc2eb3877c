"""An output is whole or absent, whatever happens to the job that writes it."""

import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from storage_support import (
    JOB,
    assert_same,
    finish,
    load,
    output_for,
    sample,
    save,
    start,
    stopped,
    tiles,
    write_tiles,
)

from contractile.storage import Scratch, disk, open_source, wrap_source
from contractile.storage.staging import Staging

NEW, OLD = sample((7, 10)), sample((3, 3), seed=1)
OTHER_JOB = {**JOB, "input 0": "second"}


@pytest.fixture(params=["out.npy", "out.zarr"])
def path(request, tmp_path):
    return tmp_path / request.param


def stored(path):
    """What the format's own library reads."""
    is_npy = path.suffix.lower() == ".npy"
    return np.load(path) if is_npy else np.asarray(zarr.open_array(path, mode="r")[...])


def staging(path):
    return Path(f"{path}.partial")


def write_old(path):
    finish(start(path, OLD, OTHER_JOB), OLD)


@pytest.mark.parametrize("several_hosts", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((7, 10), "f4"), ((5, 1, 6), "c16"), ((9,), "?"), ((), "i8"), ((0, 3), "f2")],
    ids=str,
)
def test_output_is_whole_and_alone(path, several_hosts, shape, dtype):
    values = np.array(sample(shape, dtype), order="F")
    output = start(path, values, several_hosts=several_hosts)
    finish(output, values)
    assert output.complete
    assert_same(stored(path), values)
    assert_same(load(path), values)
    assert [name for name in os.listdir(path.parent) if name[0] != "."] == [path.name]


@pytest.mark.parametrize("name", ["my é 1:2.npy", "OUT.NPY", "OUT.ZARR/", "a[1].zarr"])
def test_names_as_people_type_them(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    finish(start(f"~/{name}", NEW), NEW)
    assert_same(stored(tmp_path / name), NEW)


@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_threads_write_neighbouring_tiles(path, dtype, monkeypatch):
    def slow_mkdir(*args, mkdir=Path.mkdir, **options):
        time.sleep(0.01)  # So that the threads' first writes meet.
        mkdir(*args, **options)

    values = sample((20, 22), dtype)
    output = start(path, values)
    monkeypatch.setattr(Path, "mkdir", slow_mkdir)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda tile: write_tiles(output, values, [tile]), tiles(values)))
    output.commit()
    assert_same(stored(path), values)


@pytest.mark.parametrize("several_hosts", [False, True])
def test_tiles_larger_than_the_buffer(path, several_hosts):
    values = np.asfortranarray(sample((600, 700)))
    output = start(path, values, several_hosts=several_hosts, chunks=None)
    write_tiles(output, values, [((0, 600), (0, 512)), ((0, 600), (512, 700))])
    if output.assemble:
        output.assemble()
    output.commit()
    assert_same(stored(path), values)


@pytest.mark.parametrize(
    ("shape", "dtype", "cells"),
    [
        ((10_000, 10_000), "f8", (512, 512)),
        ((10_000, 10_000), "f4", (512, 512)),
        ((10**8, 3), "f8", (65_536, 3)),
        ((30, 20), "f8", (30, 20)),
    ],
    ids=str,
)
def test_default_chunk_grid(shape, dtype, cells, tmp_path):
    values = np.broadcast_to(np.zeros((), dtype), shape)
    assert output_for(tmp_path / "a.zarr", values).cells == cells
    assert os.listdir(tmp_path) == []


def test_bad_targets_are_refused_before_anything_is_made(tmp_path):
    for target, options, error, message in [
        (tmp_path / "a.txt", {}, ValueError, "must end in .npy or .zarr"),
        (tmp_path / "no" / "a.npy", {}, FileNotFoundError, "does not exist"),
        (tmp_path / "a.zarr", {"chunks": (2,)}, ValueError, "do not fit"),
        (np.empty(NEW.shape), {}, TypeError, "not ndarray"),
    ]:
        with pytest.raises(error, match=message):
            output_for(target, NEW, **options)
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(np.dtype("g").itemsize == 8, reason="long double is double")
@pytest.mark.parametrize("dtype", ["g", "G"])
def test_dtype_that_zarr_lacks(dtype, tmp_path):
    with pytest.raises(TypeError, match=r"Zarr has no .*\.npy"):
        output_for(tmp_path / "a.zarr", NEW.astype(dtype))


@pytest.mark.parametrize("name", ["thesis.tex", "thesis.draft"])
def test_other_folders_are_never_replaced(path, name):
    path.mkdir()
    (path / name).write_text("precious")
    with pytest.raises(OSError, match=r"not a file|not a Zarr array"):
        start(path, NEW, overwrite=True)
    assert (path / name).read_text() == "precious"


def test_zarr_group_is_never_replaced(tmp_path):
    path, _ = save("zarr3-group", tmp_path / "a", OLD)
    with pytest.raises(FileExistsError, match="never replaced"):
        start(path, NEW, overwrite=True)


@pytest.mark.timeout(5)
def test_staging_name_taken_by_a_broken_link(path):
    staging(path).symlink_to(path.parent / "nowhere")
    with pytest.raises(OSError, match=r"\.partial is not a folder"):
        start(path, NEW)


@pytest.mark.parametrize("resume", [False, True])
def test_existing_output_needs_overwrite(path, resume):
    write_old(path)
    with pytest.raises(FileExistsError, match="--overwrite"):
        start(path, NEW, resume=resume)
    assert_same(stored(path), OLD)
    assert not staging(path).exists()


def test_output_that_appears_meanwhile_is_kept(path):
    output = start(path, NEW)
    save("npy" if path.suffix == ".npy" else "zarr2", path.with_suffix(""), OLD)
    with pytest.raises(FileExistsError, match="already exists"):
        finish(output, NEW)
    output.close()
    assert_same(stored(path), OLD)
    assert finish(start(path, NEW, resume=True, overwrite=True), NEW) == []
    assert_same(stored(path), NEW)


def test_overwrite_keeps_the_old_output_until_the_new_is_whole(path):
    write_old(path)
    stopped(path, NEW, overwrite=True)
    assert_same(load(path), OLD)
    output = start(path, NEW, resume=True)
    write_tiles(output, NEW, tiles(NEW)[2:])
    assert_same(stored(path), OLD)
    output.commit()
    assert_same(stored(path), NEW)


def test_unfinished_output_never_opens(path):
    stopped(path, NEW, count=len(tiles(NEW)))
    assert not path.exists()
    (data,) = staging(path).glob("attempt-*/data")
    for place in (path, staging(path), data):
        with pytest.raises((ValueError, FileNotFoundError), match="unfinished"):
            open_source(place)
    with pytest.raises((ValueError, FileNotFoundError)):
        np.load(data) if data.is_file() else zarr.open_array(data, mode="r")


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("after", [False, True])
def test_resuming_keeps_finished_tiles_on_any_hosts(path, before, after):
    first = stopped(path, NEW, several_hosts=before)
    second = start(path, NEW, resume=True, several_hosts=after)
    assert second.attempt == first.attempt
    assert finish(second, NEW) == tiles(NEW)[2:]
    assert_same(stored(path), NEW)


def test_several_hosts_never_write_into_one_npy_file(tmp_path):
    stopped(tmp_path / "a.npy", NEW, several_hosts=True)
    (attempt,) = staging(tmp_path / "a.npy").glob("attempt-*")
    assert not any((attempt / "data").read_bytes())
    assert len(os.listdir(attempt / "tiles")) == 2


@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_a_chunk_whose_writer_was_killed_is_not_published(dtype, tmp_path):
    path, values = tmp_path / "out.zarr", sample((4, 4), dtype)
    code = f"""if True:
        import os, numpy as np
        from contractile.storage import Output
        output = Output({str(path)!r}, (4, 4), {dtype!r}, overwrite=False, resume=True)
        output.open({JOB!r})
        os.replace = lambda *_: os.kill(os.getpid(), {int(signal.SIGKILL)})
        output.target.write(((0, 4), (0, 4)), np.ones((4, 4), {dtype!r}))
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert list(staging(path).glob("*/data/c/0/*"))
    finish(start(path, values, resume=True), values)
    assert os.listdir(path / "c/0") == ["0"]


def test_killed_job_leaves_no_lock_and_resumes(path):
    code = f"""if True:
        import os, numpy as np
        from contractile.storage import Output
        output = Output(
            {str(path)!r}, (7, 10), "f8", overwrite=False, resume=True, chunks=(4, 4)
        )
        output.open({JOB!r})
        output.target.write(((0, 4), (0, 4)), np.array({NEW[:4, :4].tolist()}))
        output.journal.mark([((0, 4), (0, 4))])
        os.kill(os.getpid(), {int(signal.SIGKILL)})
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert finish(start(path, NEW, resume=True), NEW) == tiles(NEW)[1:]
    assert_same(stored(path), NEW)


@pytest.mark.parametrize("xattr", [True, False])
def test_resuming_a_finished_job_does_nothing(path, xattr, monkeypatch):
    if not xattr:
        monkeypatch.delattr(os, "setxattr", raising=False)
    finish(start(path, NEW), NEW)
    output = start(path, NEW, resume=True)
    assert output.complete
    output.commit()
    assert_same(stored(path), NEW)
    assert not staging(path).exists()
    with pytest.raises(FileExistsError, match="not this job's output"):
        start(path, NEW, OTHER_JOB, resume=True)


def test_rewritten_npy_is_no_longer_the_jobs_output(tmp_path):
    finish(start(tmp_path / "a.npy", NEW), NEW)
    np.save(tmp_path / "a.npy", NEW + 1)
    with pytest.raises(FileExistsError, match="not this job's output"):
        start(tmp_path / "a.npy", NEW, resume=True)


def test_unfinished_job_needs_resume_or_overwrite(path):
    stopped(path, NEW + 1)
    with pytest.raises(FileExistsError, match=r"--resume.*--overwrite"):
        start(path, NEW)
    assert finish(start(path, NEW, overwrite=True), NEW) == tiles(NEW)
    assert_same(stored(path), NEW)


@pytest.mark.parametrize("overwrite", [False, True])
def test_changed_job_is_refused_and_loses_nothing(path, overwrite):
    stopped(path, NEW)
    with pytest.raises(
        ValueError, match="input 0 has changed from 'first' to 'second'"
    ):
        start(path, NEW, OTHER_JOB, resume=True, overwrite=overwrite)
    for values in (NEW.astype("f4"), NEW.T):
        with pytest.raises(ValueError, match="output layout has changed"):
            start(path, values, resume=True, overwrite=overwrite)
    assert finish(start(path, NEW, resume=True), NEW) == tiles(NEW)[2:]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda record: {"version": 4, "new": record}, "has version 4, .* up to 3"),
        (lambda record: [record], "damaged"),
        (lambda record: {**record, "attempt": "../x"}, "damaged"),
        (lambda record: {**record, "fingerprint": None}, "damaged"),
        (lambda record: {**record, "state": "other"}, "damaged"),
    ],
)
def test_unreadable_record_is_refused(path, edit, message):
    stopped(path, NEW)
    record = staging(path) / "contractile-record.json"
    text = json.dumps(edit(json.loads(record.read_text())))
    record.write_text(text)
    for resume in (False, True):
        with pytest.raises(ValueError, match=message):
            start(path, NEW, resume=resume)
    assert record.read_text() == text
    assert finish(start(path, NEW, overwrite=True), NEW) == tiles(NEW)


def test_record_format(tmp_path):
    """Later releases must read what this one writes."""
    output = stopped(tmp_path / "a.zarr", NEW, count=1)
    folder = staging(tmp_path / "a.zarr")
    assert json.loads((folder / "contractile-record.json").read_text()) == {
        "version": 3,
        "taken_up": None,
        "input_digests": None,
        "attempt": output.attempt,
        "fingerprint": {**JOB, "output layout": "(7, 10) float64, chunks (4, 4)"},
        "overwrite": False,
        "state": "writing",
    }
    (done,) = folder.glob(f"attempt-{output.attempt}/journal/done-*")
    assert json.loads(done.read_text()) == [[[0, 4], [0, 4]]]


@pytest.mark.parametrize(
    ("name", "several_hosts", "lost"),
    [
        ("a.npy", False, "data"),
        ("a.npy", True, "tiles/*"),
        ("a.npy", True, "tiles"),
        ("a.zarr", False, "data"),
        ("a.zarr", False, "data/c/0/1"),
    ],
)
def test_purged_values_are_computed_again(name, several_hosts, lost, tmp_path):
    path = tmp_path / name
    stopped(path, NEW, several_hosts=several_hosts)
    victim = next(staging(path).glob(f"attempt-*/{lost}"))
    shutil.rmtree(victim) if victim.is_dir() else victim.unlink()
    finish(start(path, NEW, resume=True, several_hosts=several_hosts), NEW)
    assert_same(stored(path), NEW)


@pytest.mark.parametrize(
    ("name", "victims"), [("a.npy", "tiles/*"), ("a.zarr", "data/c/0/*")]
)
@pytest.mark.parametrize("purge", [os.unlink, lambda path: os.truncate(path, 20)])
def test_values_lost_in_mid_run_are_not_published(name, victims, purge, tmp_path):
    path = tmp_path / name
    output = start(path, NEW, several_hosts=True)
    write_tiles(output, NEW, tiles(NEW))
    purge(next(staging(path).glob(f"attempt-*/{victims}")))
    with pytest.raises(OSError, match="removed during the run"):
        output.commit()
    output.close()
    assert len(finish(start(path, NEW, resume=True), NEW)) == 1
    assert_same(stored(path), NEW)


@pytest.mark.parametrize("flags", [{}, {"resume": True}, {"overwrite": True}], ids=str)
def test_second_job_is_turned_away(path, flags):
    first = start(path, NEW)
    write_tiles(first, NEW, tiles(NEW)[:2])
    with pytest.raises(BlockingIOError, match="another job is writing it"):
        start(path, NEW, **flags)
    assert finish(first, NEW) == tiles(NEW)[2:]
    assert_same(stored(path), NEW)


def test_without_locks_the_later_job_wins(path, monkeypatch):
    def no_locks(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.warns(UserWarning, match="no locks"):
        first, second = start(path, NEW + 1), start(path, NEW, overwrite=True)
    with pytest.raises(OSError, match="taken over"):
        first.commit()
    first.close()
    finish(second, NEW)
    assert_same(stored(path), NEW)


@pytest.mark.parametrize("several_hosts", [False, True])
def test_task_that_outlives_its_job_leaves_no_trace(path, several_hosts):
    output = start(path, NEW, several_hosts=several_hosts)
    finish(output, NEW)
    with pytest.raises(FileNotFoundError, match="cannot write"):
        write_tiles(output, NEW + 1, tiles(NEW))
    with pytest.raises(FileNotFoundError, match="cannot write"):
        output.target.check()
    assert_same(stored(path), NEW)
    assert not staging(path).exists()


@pytest.mark.parametrize("step", ["first rename", "last rename", "tidying"])
def test_job_stopped_while_publishing(path, step, monkeypatch):
    monkeypatch.setattr(disk, "exchange", lambda *_: False)  # as on NFS

    def interrupt(function, when):
        def interrupted(*args):
            if when(*args):
                raise KeyboardInterrupt
            return function(*args)

        return interrupted

    def moves(source, target):
        return str(path) in ((source, target) if step == "first rename" else (target,))

    write_old(path)
    output = start(path, NEW, overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if step == "tidying":
            patch.setattr(Staging, "clear", interrupt(None, lambda _: True))
        else:
            patch.setattr(os, "rename", interrupt(os.rename, moves))
            patch.setattr(os, "replace", interrupt(os.replace, moves))
        finish(output, NEW)
    output.close()
    again = start(path, NEW, resume=True)
    assert again.complete
    again.commit()
    assert_same(stored(path), NEW)
    assert not staging(path).exists()


def test_closing_keeps_only_finished_work(path):
    start(path, NEW).close()
    assert os.listdir(path.parent) == []
    output = start(path, NEW)
    _, _, journal = Scratch(output.default_scratch, "job").array("t", (2,), "f8", False)
    journal.mark([((0, 2),)])
    output.close()
    resumed = start(path, NEW, resume=True)
    assert resumed.attempt == output.attempt
    finish(resumed, NEW)
    assert not staging(path).exists()


def test_commit_needs_open(path):
    with pytest.raises(ValueError, match="not open"):
        output_for(path, NEW).commit()


def test_npy_that_cannot_fit_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(OSError, match="needs 560 bytes, and 100 are free"):
        start(tmp_path / "a.npy", NEW)
    assert os.listdir(tmp_path) == []


def test_touches(tmp_path):
    group, text = save("zarr3-group", tmp_path / "a", NEW)
    (tmp_path / "link.zarr").symlink_to(text)
    source = open_source(text)
    assert output_for(tmp_path / "link.zarr", NEW, overwrite=True).touches(source)
    assert output_for(zarr.open_array(text), NEW).touches(source)
    neighbour = zarr.open_group(group).create_array("group/x2", data=NEW)
    assert not output_for(neighbour, NEW).touches(source)
    ours, theirs = (zarr.create_array({}, data=NEW) for _ in range(2))
    assert output_for(ours, NEW).touches(wrap_source(ours))
    assert not output_for(ours, NEW).touches(wrap_source(theirs))


@pytest.mark.parametrize(
    "options",
    [{"chunks": (4, 4), "zarr_format": 2}, {"chunks": (2, 2), "shards": (4, 4)}],
    ids=["format 2", "shards"],
)
def test_existing_zarr_array_is_written_in_place_and_resumed(options, tmp_path):
    values = NEW.copy()
    values[:4, :4] = 0
    array = zarr.create_array(
        tmp_path / "a", data=NEW + 1, attributes={"units": "K"}, **options
    )
    assert stopped(array, values).cells == (4, 4)
    assert finish(start(array, values, resume=True), values) == tiles(values)[2:]
    assert_same(array[...], values)
    assert dict(zarr.open_array(tmp_path / "a").attrs) == {"units": "K"}
    assert os.listdir(tmp_path) == ["a"]


def test_zarr_array_made_anew_is_not_resumed(tmp_path):
    options = {"shape": NEW.shape, "dtype": "f8", "chunks": (4, 4), "overwrite": True}
    array = zarr.create_array(tmp_path / "a", **options)
    os.utime(tmp_path / "a" / "zarr.json", (1e9, 1e9))
    stopped(array, NEW)
    with pytest.raises(ValueError, match="not the same job"):
        start(zarr.create_array(tmp_path / "a", **options), NEW, resume=True)


def test_zarr_array_in_memory():
    array = zarr.create_array({}, shape=NEW.shape, dtype="f8")
    output = start(array, NEW)
    assert (output.portable, output.location) == (False, None)
    output.target.write(((0, 7), (0, 10)), NEW)
    output.commit()
    assert_same(array[...], NEW)
    assert not output.journal.folder.exists()


def test_zarr_array_that_does_not_fit(tmp_path):
    array = zarr.create_array(tmp_path / "a", data=NEW)
    with pytest.raises(ValueError, match=r"shape \(7, 10\), but the result \(3, 3\)"):
        output_for(array, OLD)
    with pytest.raises(TypeError, match="dtype float64, but the result float32"):
        output_for(array, NEW.astype("f4"))
    with pytest.raises(PermissionError, match="read-only"):
        output_for(zarr.open_array(tmp_path / "a", mode="r"), NEW)
