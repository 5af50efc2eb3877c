"""No unfinished or damaged output is read, and no finished work is thrown away."""

import os
import shutil
import subprocess
import sys
import traceback
from unittest import mock

import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr
from storage_support import in_tiles_of_four
from stored_jobs import setting, unpack
from strategies import assert_same
from test_publishing import SQUARE, after, hidden_input
from test_resuming import failing_after
from test_stored_formats import ARCHIVES, counting
from web_fixture import serving

import contractile as ct
import contractile.xarray
from contractile.storage import Output
from contractile.storage.formats.zarr import transfers

A = np.arange(1.0, 16 * 6 + 1).reshape(16, 6)
B = np.arange(6 * 5.0).reshape(6, 5) % 4
NEW, OLD = A @ B, np.full((16, 5), 99.0)
TILE = 4 * 6 * 5
"""The points of work in each of the product's four tiles."""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with in_tiles_of_four():
        yield


@pytest.fixture
def remote(s3_bucket, tmp_path):
    return f"{s3_bucket}/{tmp_path.name}"


def product(first=A):
    return ct.matmul(first, B, chunks=(4, 5))


def existing(where="o.zarr", **options):
    return zarr.create_array(where, data=OLD, **{"chunks": (4, 5), **options})


def stop(result, target, panels=2, **options):
    with failing_after(panels), pytest.raises(ZeroDivisionError):
        ct.store(result, target, **options)


def work_of(result, target, **options):
    with counting() as work:
        ct.store(result, target, resume=True, **options)
    return work()


@pytest.mark.parametrize("again", [{"resume": True}, {"overwrite": True}])
@pytest.mark.parametrize("kind", ["format 3", "format 2", "shards", "S3", "memory"])
def test_an_existing_array_is_refused_until_its_job_is_finished(kind, again, remote):
    where = {"S3": f"{remote}/o.zarr", "memory": {}}.get(kind, "o.zarr")
    options = {"format 2": {"zarr_format": 2}, "shards": {"shards": (4, 5)}}
    array = existing(where, **options.get(kind, {}))
    opened_before = ct.asarray(array)
    stop(product(), array)
    reads = [
        lambda: ct.compute(ct.matmul(array, B.T)),
        lambda: ct.compute(opened_before),
    ]
    if kind != "memory":
        reads.append(lambda: ct.open(where))
    for read in reads:
        with pytest.raises(ValueError, match="is unfinished"):
            read()
    ct.store(product(), array, **again)
    assert_same(ct.compute(ct.asarray(array)), NEW)


KILLED = """
import os, signal, numpy as np, zarr, contractile as ct
from contractile.storage.formats.zarr import transfers
def write(array, region, values, write=transfers.write):
    write(array, ((0, 4), (0, 5)), values[:4])
    os.kill(os.getpid(), signal.SIGKILL)
transfers.write = write
ct.store(np.ones((16, 5)), zarr.open_array("o.zarr"))
"""


def test_an_existing_array_is_refused_after_a_kill_even_without_its_staging():
    existing()
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -9
    os.rename("o.zarr", "moved.zarr")
    with pytest.raises(ValueError, match="delete the file .contractile-unfinished"):
        ct.open("moved.zarr")
    os.remove("moved.zarr/.contractile-unfinished")
    assert set(ct.compute(ct.open("moved.zarr")).flat) == {1, 99}


def test_an_existing_array_that_a_job_never_wrote_to_stays_readable():
    stop(product(), existing(), panels=0)
    assert_same(ct.compute(ct.open("o.zarr")), OLD)


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}, {"shards": (4, 5)}])
def test_a_lost_chunk_of_an_existing_array_is_computed_again(options):
    array = existing(**options)
    stop(product(), array, panels=2)
    written = [x for x in range(4) if array[4 * x, 0] != 99]
    os.remove(f"o.zarr/{array.metadata.encode_chunk_key((written[0], 0))}")
    assert work_of(product(), array) == 3 * TILE
    assert_same(array[...], NEW)


@pytest.mark.parametrize("fill", [0, np.nan])
def test_a_chunk_that_zarr_leaves_out_is_not_computed_again(fill):
    array, first = existing(fill_value=fill), np.full_like(A, fill)
    stop(product(first), array, panels=3)
    assert array.nchunks_initialized == 1
    assert work_of(product(first), array) == TILE
    assert_same(array[...], first @ B)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_finished_job_that_read_its_own_target_is_not_applied_twice(
    is_remote, remote
):
    result, array = hidden_input(f"{remote}/g.zarr" if is_remote else "g.zarr")
    assert work_of(result, array, job_id="one")
    assert not work_of(result, array, job_id="one")
    assert_same(array[...], (SQUARE @ SQUARE).T)
    array[...] = SQUARE + 1
    assert work_of(result, array, job_id="one")
    assert_same(array[...], ((SQUARE + 1) @ SQUARE).T)


@pytest.mark.parametrize("is_existing", [False, True])
def test_a_write_that_lands_after_a_takeover_is_noticed(is_existing, remote):
    url, tile = f"{remote}/o.zarr", ((0, 16), (0, 5))
    target = existing(url) if is_existing else url
    first, second = (
        Output(target, NEW.shape, "i8" if not is_existing else "f8", **options)
        for options in [{"overwrite": True, "resume": False}] * 2
    )
    first.open({"job": "first"})
    write = transfers.write

    def overtaken(*arguments):
        with mock.patch.object(transfers, "write", write):
            second.open({"job": "second"})
            second.target.write(tile, NEW.astype(second.dtype))
            second.journal.mark([tile])
        write(*arguments)

    with (
        mock.patch.object(transfers, "write", overtaken),
        pytest.raises(FileNotFoundError, match="taken over"),
    ):
        first.target.write(tile, OLD.astype(first.dtype))
    with pytest.raises(OSError, match="written by another job"):
        second.commit()
    with pytest.raises((ValueError, FileNotFoundError), match="unfinished"):
        ct.open(url)


@pytest.mark.parametrize(
    ("is_remote", "dtype"), [(False, "f8"), (False, "i4"), (True, "f8")]
)
@pytest.mark.parametrize("target", ["o.zarr", "g.zarr/v", "g.zarr"])
def test_a_chunk_that_is_deleted_from_an_output_is_an_error(
    target, is_remote, dtype, remote
):
    path = f"{remote}/{target}" if is_remote else target
    result = product().astype(dtype)
    if target == "g.zarr":
        contractile.xarray.store(xr.DataArray(result, name="v"), path)
        path += "/v"
    else:
        ct.store(result, path)
    assert_same(ct.compute(ct.open(path)), NEW.astype(dtype))
    fsspec.filesystem("s3" if is_remote else "file").rm_file(f"{path}/c/0/0")
    for operand in (ct.open(path), ct.asarray(zarr.open_array(path, mode="r"))):
        with pytest.raises(OSError, match="chunk c/0/0 is missing"):
            ct.compute(operand + 1)


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda x: x.stem)
def test_a_chunk_that_is_deleted_from_a_stored_output_is_an_error(archive):
    shutil.unpack_archive(archive)
    os.remove("whole.zarr/c/1/0")
    with pytest.raises(OSError, match="chunk c/1/0 is missing"):
        ct.compute(ct.open("whole.zarr"))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("group-variable", "g.zarr/c"),
        ("group-labelled", "g.zarr/p"),
        ("zarr-integers", "out.zarr"),
    ],
)
def test_a_chunk_that_is_deleted_from_a_stored_variable_is_an_error(name, path):
    with setting(name):
        unpack(name, "finished")
        os.remove(f"{path}/c/0/0")
        with pytest.raises(OSError, match="chunk c/0/0 is missing"):
            ct.compute(ct.open(path))


def test_an_output_that_a_job_has_written_into_may_lack_chunks():
    ct.store(product(), "o.zarr")
    ct.store(product(0 * A), zarr.open_array("o.zarr"))
    assert_same(ct.compute(ct.open("o.zarr")), 0 * NEW)


def hang_up(request):
    request.connection.shutdown(2)
    return 500


@pytest.mark.parametrize("panels", [2, 4], ids=["midway", "at the end"])
@pytest.mark.parametrize("failure", [503, 403, 429, hang_up, 404])
def test_work_is_kept_unless_the_server_says_that_an_input_is_gone(
    failure, panels, tmp_path, monkeypatch
):
    monkeypatch.setattr("time.sleep", lambda _: None)
    np.save("a.npy", A)
    with serving(tmp_path) as site:
        url, answering = f"http://{site.host}/a.npy", site.status_for
        site.handle_error = lambda *_: None

        def fail():
            site.status_for = failure if callable(failure) else lambda _: failure

        with after({panels: fail}), pytest.raises(OSError):
            ct.store(product(ct.open(url)), "o.npy")
        assert os.path.exists("o.npy.partial") == (failure != 404)
        with pytest.raises(OSError):
            ct.store(product(ct.open(url)), "o.npy", resume=True)
        site.status_for = answering
        left = 4 if failure == 404 else 4 - panels
        assert work_of(product(ct.open(url)), "o.npy") == left * TILE
    assert_same(np.load("o.npy"), NEW)


@pytest.mark.parametrize(
    "form",
    [
        "http://me:{0}@{1}/o.zarr",
        "http://me:{0}@{1}/o.npy?X-Amz-Signature={0}",
        "http://{1}/g.zarr/v?token={0}",
        "s3://key:{0}@bucket/o.zarr",
        "s3://key:{0}@bucket/o",
        "memory://me:{0}@host/o.npy",
        "memory://me:{0}@host/o.txt",
    ],
)
def test_a_refused_outputs_url_is_shown_without_its_secrets(form, tmp_path, s3_bucket):
    secret = "hunter" + "2"
    with serving(tmp_path) as site, pytest.raises(ValueError) as caught:
        ct.store(product(), form.format(secret, site.host))
    assert secret not in "".join(traceback.format_exception(caught.value))
