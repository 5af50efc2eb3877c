"""A Zarr chunk that cannot be read is an error with its cause, never the fill value."""

import json
import os
import uuid
from pathlib import Path

import dask.array as da
import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from web_fixture import serving

import contractile as ct
import contractile.xarray as cx
from contractile.storage.formats.zarr import marks

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = np.arange(1.0, 25).reshape(4, 6)
SECRETS = ("PASSWORD", "SIGNATURE")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server(tmp_path):
    """Fails by ``statuses``, for the ends of paths, and without its ``query``."""

    def status_for(request):
        path = request.path.partition("?")[0]
        statuses = [x for end, x in server.statuses.items() if path.endswith(end)]
        return next(iter(statuses), None) if server.query in request.path else 403

    with serving(tmp_path / "site") as server:
        server.statuses, server.query, server.status_for = {}, "", status_for
        server.url = f"http://{server.host}"
        yield server


def write(path, **options):
    return zarr.create_array(path, data=VALUES, chunks=(2, 3), **options)


def write_group(path, version):
    array = xr.DataArray(VALUES, {"time": range(4), "x": range(6)}, name="t")
    array.to_zarr(path, zarr_format=version, encoding={"t": {"chunks": (2, 3)}})
    return array


def held(url):
    """Open with Zarr, which cannot use a client that has served blocking calls."""
    protocol = url.rpartition("::")[2].partition(":")[0]
    options = {protocol: {"asynchronous": True}} if "::" in url else None
    return zarr.open_array(url, mode="r", storage_options=options)


def openings(url):
    yield ct.open(url)
    yield ct.asarray(held(url))


@pytest.mark.parametrize("status", [401, 403, 429, 503])
@pytest.mark.parametrize("chain", ["", "simplecache::", "filecache::"])
def test_a_status_on_a_chunk_is_reported(server, chain, status):
    write("site/a.zarr")
    server.statuses["c/1/1"] = status
    for array in openings(f"{chain}{server.url}/a.zarr"):
        with pytest.raises(OSError, match=f"answered {status}") as caught:
            array.compute()
        assert "damaged" not in str(caught.value)


def test_an_absent_chunk_on_the_web_is_the_fill_value(server):
    write("site/a.zarr")
    os.unlink("site/a.zarr/c/0/0")
    for array in openings(f"{server.url}/a.zarr"):
        assert_array_equal(array, zarr.open_array("site/a.zarr")[...])


@pytest.mark.parametrize("version", [2, 3])
def test_a_store_that_answers_403_for_what_it_lacks(server, version):
    server.missing = 403
    expected = write_group("site/g.zarr", version)
    write("site/bare.zarr", zarr_format=version)
    Path("site/bare.zarr/.zattrs").unlink(missing_ok=True)
    for path in ("bare.zarr", "g.zarr/t", "g.zarr:t"):
        assert_array_equal(ct.open(f"{server.url}/{path}"), VALUES)
    for path in ("g.zarr", "g.zarr/t"):
        xr.testing.assert_identical(cx.open(f"{server.url}/{path}"), expected)
    with pytest.raises(ValueError, match="it holds: t, time, x"):
        ct.open(f"{server.url}/g.zarr")
    with pytest.raises(PermissionError, match="403"):
        ct.open(f"{server.url}/none.zarr")
    os.unlink("site/bare.zarr/" + ("0.0" if version == 2 else "c/0/0"))
    with pytest.raises(PermissionError, match="403.*absent chunk.*right to list"):
        ct.open(f"{server.url}/bare.zarr").compute()


def test_attributes_that_are_refused_are_not_taken_for_absent(server):
    write("site/a.zarr", zarr_format=2, attributes={"scale_factor": 2.0})
    server.statuses[".zattrs"] = 403
    with pytest.raises(PermissionError, match="403"):
        ct.open(f"{server.url}/a.zarr")


@pytest.mark.parametrize("version", [2, 3])
def test_a_signed_group_opens_with_labels_and_shows_no_secret(server, version):
    expected = write_group("site/g.zarr", version)
    server.query = "?X-Amz-Signature=SIGNATURE"
    url = server.url.replace("//", "//me:PASSWORD@") + "/g.zarr{}" + server.query
    shown = []
    for name in ("", "/t"):
        xr.testing.assert_identical(opened := cx.open(url.format(name)), expected)
        shown += [repr(opened), str(ct.explain(opened.sum("x").data))]
    server.statuses |= {"t/c/0/0": 503, "t/0.0": 503}
    for fails in (
        opened.compute,
        lambda: cx.open(url.format(""), "none"),
        lambda: cx.open([url.format("")] * 2, concat_dim="time"),
        lambda: cx.open([url.format("")] * 2),
    ):
        with pytest.raises((OSError, ValueError), match="g.zarr") as caught:
            fails()
        shown.append(str(caught.value))
    assert not [text for text in shown for secret in SECRETS if secret in text]


@pytest.mark.usefixtures("small_tiles")
def test_a_job_resumes_with_a_renewed_signature(server):
    write("site/a.zarr")

    def run(signature):
        server.query = f"?X-Amz-Signature={signature}"
        array = ct.open(f"{server.url}/a.zarr{server.query}")
        doubled = ct.einsum("ij,->ij", array, 2.0, chunks=(2, 3))
        ct.store(doubled, "out.zarr", resume=True, job_id="one")

    server.statuses["c/1/1"] = 503
    with pytest.raises(OSError, match="503"):
        run("SIGNATURE")
    files = [x for x in Path("out.zarr.partial").rglob("*") if x.is_file()]
    assert files
    assert not any(b"SIGNATURE" in x.read_bytes() for x in files)
    server.statuses.clear()
    run("RENEWED")
    assert_array_equal(ct.open("out.zarr"), 2 * VALUES)


@pytest.mark.parametrize("cache", ["filecache", "simplecache"])
def test_a_cached_array_is_not_taken_for_a_local_folder(s3_bucket, cache):
    url = f"{s3_bucket}/{uuid.uuid4().hex}/a.zarr"
    write(url)
    write(url.removeprefix("s3://"))[...] = -1
    for array in openings(f"{cache}::{url}"):
        assert_array_equal(array, VALUES)
    ct.store(da.from_zarr(held(f"{cache}::{url}")) + 1, "out.npy")
    assert_array_equal(np.load("out.npy"), VALUES + 1)


@pytest.mark.parametrize(
    ("version", "codec", "package"),
    [
        (2, "zfpy", "zfpy"),
        (2, "imagecodecs_jpegxl", "imagecodecs"),
        (3, "numcodecs.zfpy", "zfpy"),
        (3, "numcodecs.pcodec", "pcodec"),
        (3, "unheard-of", "that provides it"),
    ],
)
def test_a_codec_that_is_not_installed_names_its_package(version, codec, package):
    write("a.zarr", zarr_format=version)
    document = Path("a.zarr", ".zarray" if version == 2 else "zarr.json")
    changes = {"compressor": {"id": codec}}
    if version == 3:
        changes = {"codecs": [{"name": codec, "configuration": {}}]}
    document.write_text(json.dumps(json.loads(document.read_text()) | changes))
    with pytest.raises(ImportError, match=f"{codec}.*install the package {package}"):
        ct.open("a.zarr")


@pytest.mark.skipif(
    "read_missing_chunks" not in zarr.config.get("array"),
    reason="this version of Zarr lacks the setting",
)
@pytest.mark.parametrize(
    "options",
    [{}, {"compressors": zarr.codecs.GzipCodec()}, {"shards": (2, 6)}],
    ids=["zstd", "gzip", "shards"],
)
@pytest.mark.parametrize("where", ["folder", "fsspec"])
def test_an_absent_chunk_under_read_missing_chunks_false(where, options):
    path = "a.zarr" if where == "folder" else f"memory://{uuid.uuid4().hex}.zarr"
    write(path, dimension_names=["y", "x"], **options)[:2] = 0
    lenient = zarr.open_array(path, mode="r")
    strict = lenient.with_config({"read_missing_chunks": False})
    with zarr.config.set({"array.read_missing_chunks": False}):
        by_path = ct.open(path)
        assert_array_equal(ct.compute(lenient)[:2], 0)
    for array in (by_path, ct.asarray(strict), ct.asarray(da.from_zarr(strict))):
        with pytest.raises(OSError, match="c/0/. is missing.*read_missing_chunks"):
            array.compute()
        assert_array_equal(array[2:].compute(), VALUES[2:])
    assert_array_equal(ct.open(path)[:2], 0)


def ways_to_read(group):
    """Yield functions that each read the variable ``t`` in another way."""
    options = {"consolidated": False}
    yield lambda: ct.open(f"{group}/t").compute()
    yield lambda: ct.compute(zarr.open_array(f"{group}/t", mode="r"))
    yield lambda: ct.compute(da.from_zarr(f"{group}/t") + 1)
    yield lambda: cx.compute(cx.open(group))
    yield lambda: cx.compute(xr.open_zarr(group, **options).t + 1)
    yield lambda: cx.compute(xr.open_dataset(group, engine="zarr", **options).t)


@pytest.fixture(params=["folder", "s3"])
def group(request):
    if request.param == "folder":
        return "g.zarr"
    return f"{request.getfixturevalue('s3_bucket')}/{uuid.uuid4().hex}/g.zarr"


@pytest.mark.parametrize("dtype", ["f8", "i4"])
def test_a_chunk_deleted_from_our_output(group, dtype):
    cx.store(xr.DataArray(VALUES.astype(dtype), dims=["y", "x"], name="t"), group)
    fs, path = fsspec.url_to_fs(group)
    fs.rm(f"{path}/t/c/0/0")
    for read in ways_to_read(group):
        with pytest.raises(OSError, match="its chunk c/0/0 is missing"):
            read()


def test_an_array_that_a_job_left_unfinished(group):
    write_group(group, 3)
    opened_before = ct.open(f"{group}/t")
    fs, path = fsspec.url_to_fs(group)
    fs.pipe_file(f"{path}/t/{marks.UNFINISHED_FILE}", b"")
    for read in (opened_before.compute, *ways_to_read(group)):
        with pytest.raises(ValueError, match="t is unfinished"):
            read()
