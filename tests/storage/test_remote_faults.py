"""Requests that fail, objects that change, and the options of stores."""

import asyncio
import itertools
import logging
import socket
import struct
import subprocess
import sys
import threading
import traceback
import uuid
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pytest
import zarr
from fsspec.asyn import AsyncFileSystem
from web_fixture import serving

import contractile as ct
from contractile.storage import open_source
from contractile.storage.places import listings, place, retries, using_options, web

h5py = pytest.importorskip("h5py")
pytest.importorskip("aiohttp")

X = np.arange(1, 1 + 400 * 100, dtype="f8").reshape(400, 100)
NAMES = ["a.zarr", "shards.zarr", "a.npy", "a.h5:x"]


def write_all(folder, values=X):
    options = {"data": values, "chunks": (100, 100), "overwrite": True}
    zarr.create_array(folder / "a.zarr", **options)
    zarr.create_array(folder / "shards.zarr", shards=(400, 100), **options)
    np.save(folder / "a.npy", values)
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(100, 100))


@pytest.fixture
def site(tmp_path):
    write_all(tmp_path)
    with serving(tmp_path) as site:
        site.url = f"http://{site.host}"
        yield site


def read(source):
    source.read(((0, 400), (0, 100)), out := np.empty_like(X))
    return out


def twice_for_each():
    """Make a test that holds for the first two attempts at each request."""
    seen = Counter()

    def fails(request):
        seen[key := (request.path, request.headers["Range"])] += 1
        return seen[key] <= 2

    return fails


def reset(request):
    request.connection.setsockopt(
        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
    )
    request.connection.shutdown(socket.SHUT_RDWR)
    raise ConnectionResetError


@pytest.mark.parametrize("fault", [429, 500, 503, "reset", "cut"])
def test_failures_that_pass_are_retried(site, fault):
    fails = twice_for_each()
    if fault == "cut":
        site.cuts = fails
    elif fault == "reset":
        site.status_for = lambda request: fails(request) and reset(request)
    else:
        site.status_for = lambda request: fails(request) and fault
    for name in NAMES:
        np.testing.assert_array_equal(ct.compute(ct.open(f"{site.url}/{name}") + 0), X)


def test_a_silent_server_is_asked_again(site, monkeypatch):
    monkeypatch.setattr(web, "_SILENT_SECONDS", 0.005)
    asked_again, numbers = threading.Event(), itertools.count()

    def status_for(request):
        if next(numbers):
            asked_again.set()
            return None
        monkeypatch.setattr(web, "_SILENT_SECONDS", 30)
        return 400 if not asked_again.wait(20) else 410

    monkeypatch.setattr(retries, "ATTEMPTS", 12)  # On a busy machine, others time out.
    site.status_for = status_for
    assert place(f"{site.url}/a.zarr/zarr.json").read().startswith(b"{")


@pytest.mark.parametrize("fault", [503, "reset", "cut"])
def test_a_lasting_failure_is_an_error_and_no_missing_chunk(site, fault):
    source = open_source(f"{site.url}/a.zarr")

    def fails(request):
        return request.path.endswith("c/2/0")

    if fault == "cut":
        site.cuts = fails
    else:
        site.status_for = lambda x: fails(x) and (reset(x) if fault == "reset" else 503)
    with pytest.raises(OSError, match=r"cannot read .*a\.zarr") as raised:
        read(source)
    assert not isinstance(raised.value, FileNotFoundError)
    # aiohttp itself repeats a request once if its connection breaks.
    most = retries.ATTEMPTS * (2 if fault == "reset" else 1)
    assert retries.ATTEMPTS <= site.requests.count("/a.zarr/c/2/0") <= most


@pytest.mark.parametrize("status", [400, 403, 404, 501])
def test_a_refusal_is_not_retried(site, status):
    site.status_for = lambda request: status
    with pytest.raises(OSError, match=str(status)):
        place(f"{site.url}/a.npy").open()
    assert len(site.requests) == 1


def test_waits_grow_and_heed_the_server(monkeypatch):
    waits, asked = [], iter([0, 0, 0, 9, 1000, 0, 0])

    async def sleep(seconds):
        waits.append(seconds)

    async def attempt():
        error = retries.BusyError()
        error.wait = next(asked)
        raise error

    monkeypatch.setattr(retries, "FIRST_WAIT", 0.1)
    monkeypatch.setattr(retries, "asyncio", type("asyncio", (), {"sleep": sleep}))
    with pytest.raises(retries.BusyError):
        asyncio.run(retries.retried(attempt))
    assert 0.05 <= waits[0] <= 0.1 <= waits[1] <= 0.2 <= waits[2] <= 0.4
    assert waits[3:5] == [9, 30]


@pytest.mark.parametrize("name", ["shards.zarr", "a.npy", "a.h5:x"])
def test_an_object_that_changes_between_two_ranges_is_an_error(site, name):
    source, numbers = open_source(f"{site.url}/{name}"), itertools.count()
    site.etag = lambda path: next(numbers)
    with pytest.raises(ValueError, match="has changed"):
        read(source)


@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_is_replaced_between_jobs_is_read_as_it_is_now(
    site, tmp_path, name
):
    x = ct.open(f"{site.url}/{name}") + 0
    write_all(tmp_path, -X)
    if name == "a.zarr":
        options = {"chunks": (100, 100), "compressors": None, "overwrite": True}
        zarr.create_array(tmp_path / name, data=-X, **options)
    elif name == "a.h5:x":
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file["before"] = X
            file.create_dataset("x", data=-X, chunks=(100, 100))
    np.testing.assert_array_equal(ct.compute(x), -X)


def test_an_array_that_goes_during_a_read_is_not_read_as_zeros(site):
    source, gone = open_source(f"{site.url}/a.zarr"), threading.Event()
    described = threading.Event()

    def status_for(request):
        if request.path.endswith("zarr.json") and not gone.is_set():
            described.set()
            return None
        described.wait(20)
        gone.set()
        return 404

    site.status_for = status_for
    with pytest.raises(FileNotFoundError, match="no such Zarr array"):
        read(source)


@pytest.fixture
def on_s3(s3_bucket, tmp_path):
    write_all(tmp_path)
    url = f"{s3_bucket}/{uuid.uuid4().hex}"
    files = [x for x in tmp_path.rglob("*") if x.is_file()]
    contents = {f"{url}/{x.relative_to(tmp_path)}": x.read_bytes() for x in files}
    fsspec.filesystem("s3").pipe(contents)
    return url


@pytest.fixture
def s3_calls(monkeypatch):
    """The operations that are sent to S3, each with its key."""
    from s3fs import S3FileSystem

    calls, call = [], S3FileSystem._call_s3

    async def noting(self, method, *args, **options):
        calls.append((method, options.get("Key", options.get("Prefix"))))
        return await call(self, method, *args, **options)

    monkeypatch.setattr(S3FileSystem, "_call_s3", noting)
    return calls


def test_s3_is_read_by_get_alone(on_s3, s3_calls):
    for name in NAMES:
        source = open_source(f"{on_s3}/{name}")
        s3_calls.clear()
        np.testing.assert_array_equal(read(source), X)
        assert {method for method, _ in s3_calls} == {"get_object"}


@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": (128, 48)},
        {"chunks": (128, 48), "compression": "gzip"},
        {"chunks": (64, 16), "shards": (128, 48), "compression": "zstd"},
    ],
    ids=["plain", "compressed", "shards"],
)
def test_chunks_are_written_at_once_and_again_after_a_failure(
    s3_bucket, monkeypatch, layout
):
    from s3fs import S3FileSystem

    put, begun, together = S3FileSystem._pipe_file, set(), asyncio.Event()

    async def failing_once(fs, path, data):
        if "/c/" in path and path not in begun:
            begun.add(path)
            if len(begun) == 12:  # Zarr would send ten.
                together.set()
            await asyncio.wait_for(together.wait(), 20)
            raise ConnectionResetError
        assert together.is_set() or "/c/" not in path
        await put(fs, path, data)

    monkeypatch.setattr(S3FileSystem, "_pipe_file", failing_once)
    url = f"{s3_bucket}/{uuid.uuid4().hex}.zarr"
    ct.store(ct.asarray(X), url, **layout)
    np.testing.assert_array_equal(zarr.open_array(url, mode="r")[...], X)


@pytest.mark.parametrize(("name", "new", "again"), [("", 9, 12), ("/v", 15, 22)])
def test_the_requests_of_a_small_output(
    s3_bucket, s3_calls, monkeypatch, name, new, again
):
    monkeypatch.setattr(listings, "LIFETIME", 600)
    url, x = f"{s3_bucket}/{uuid.uuid4().hex}.zarr{name}", ct.asarray(X)
    ct.store(x.T @ x, url)
    assert len(s3_calls) <= new
    s3_calls.clear()
    ct.store(x.T @ x + 1, url, overwrite=True)
    assert len(s3_calls) <= again
    np.testing.assert_allclose(ct.compute(ct.open(url)), X.T @ X + 1)


@pytest.mark.slow
def test_no_session_is_left_open_at_exit(s3_bucket):
    url = f"{s3_bucket}/{uuid.uuid4().hex}"
    script = f"""
import dask, numpy as np, contractile as ct, contractile.xarray as cx, xarray as xr
cx.store(xr.DataArray(ct.asarray([1, 2]), {{"t": [5, 6]}}, name="v"), "{url}/g.zarr")
assert cx.open("{url}/g.zarr", variable="v").t[1] == 6
dask.config.set({{"contractile.scratch": "{url}/tmp"}})
a = ct.asarray(np.ones(3000, "f4"))
kept = ct.persist(a[:, None] * a, memory="64MB")
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert not place(f"{url}/tmp").names()


def test_an_object_on_s3_that_changes_while_it_is_open_is_an_error(on_s3):
    with (where := place(f"{on_s3}/a.npy")).open() as file:
        where.write(where.read()[::-1])
        file.seek(100_000)
        with pytest.raises(ValueError, match="has changed"):
            file.read(1)


def test_a_cut_body_from_s3_is_retried(site, s3_bucket):
    site.cuts = twice_for_each()
    options = {"endpoint_url": site.url, "anon": True}

    with using_options(options, ["s3://"], "open"):
        where = place("s3://a.zarr/zarr.json")
    assert where.read().startswith(b"{")
    assert len(site.requests) == 3


class MockStore(AsyncFileSystem):
    """Local files behind the calls that the clients of Google and Azure have."""

    protocol = "mockstore"

    async def _cat_file(self, path, start=None, end=None):
        return Path(path).read_bytes()[start:end]

    async def _info(self, path):
        stat, kind = Path(path).stat(), "directory" if Path(path).is_dir() else "file"
        return {
            "name": path,
            "size": stat.st_size,
            "type": kind,
            "etag": stat.st_mtime_ns,
        }


def test_any_asynchronous_store_is_read_and_its_changes_are_noticed(tmp_path):
    fsspec.register_implementation("mockstore", MockStore, clobber=True)
    write_all(tmp_path)
    for name in NAMES:
        source = open_source(f"mockstore://{tmp_path}/{name}")
        assert source.is_concurrent
        np.testing.assert_array_equal(read(source), X)
    write_all(tmp_path, -X)
    with pytest.raises(ValueError, match="has changed"):
        read(source)


@pytest.mark.parametrize(
    ("scheme", "module", "extra"), [("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")]
)
def test_a_missing_client_names_its_extra(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"extra '{extra}'"):
        ct.open(f"{scheme}://bucket/a.zarr")


def test_options_reach_the_server_from_workers_and_are_shown_nowhere(
    site, tmp_path, client, caplog
):
    caplog.set_level(logging.DEBUG)
    secret = uuid.uuid4().hex
    site.status_for = lambda x: 401 if x.headers["X-Key"] != secret else None
    with pytest.raises(PermissionError):
        ct.open(f"{site.url}/a.npy")
    options = {"headers": {"X-Key": secret}}
    x = sum(ct.open(f"{site.url}/{name}", storage_options=options) for name in NAMES)
    ct.store(x, tmp_path / "out.zarr")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out.zarr")[...], 4 * X)
    shown = [str(ct.explain(x)), repr(x), (tmp_path / "out.zarr/zarr.json").read_text()]
    site.status_for = lambda request: 403
    with pytest.raises(PermissionError) as raised:
        ct.compute(x)
    shown += [*traceback.format_exception(raised.value), caplog.text]
    assert secret not in "".join(shown)


def test_options_serve_outputs_and_labelled_arrays(s3_bucket, monkeypatch):
    import contractile.xarray as cx
    from contractile.storage.places.remote import Remote

    xr = pytest.importorskip("xarray")
    url, secret = f"{s3_bucket}/{uuid.uuid4().hex}", uuid.uuid4().hex
    options, write, used = {"key": "me", "secret": secret}, Remote.write, set()

    def checked(where, data):
        used.add(where.fs.secret)
        assert secret.encode() not in data
        write(where, data)

    monkeypatch.setattr(Remote, "write", checked)
    ct.store(ct.asarray(X), f"{url}/a.zarr", storage_options=options)
    labelled = xr.DataArray(ct.asarray(X), dims=("t", "x"), name="v")
    cx.store(labelled, f"{url}/g.zarr", storage_options=options)
    assert used == {secret}
    request = Remote.request
    monkeypatch.setattr(
        Remote, "request", lambda x, *part: used.add(x.fs.secret) or request(x, *part)
    )
    np.testing.assert_array_equal(
        ct.compute(cx.open(f"{url}/g.zarr", storage_options=options).data), X
    )
    assert used == {secret}


def test_options_that_nothing_would_use_are_refused(tmp_path):
    with pytest.raises(ValueError, match="storage_options are for URLs"):
        ct.open(tmp_path / "a.npy", storage_options={"anon": True})
    with pytest.raises(ValueError, match="storage_options are for URLs"):
        ct.store(ct.asarray(X), tmp_path / "a.npy", storage_options={"anon": True})
    with pytest.raises(TypeError, match="must be a dict, not str"):
        ct.open("s3://bucket/a.npy", storage_options="anon")
