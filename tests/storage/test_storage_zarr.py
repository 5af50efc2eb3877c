"""Zarr in zip files, in other stores and on the web; and what is assumed of Zarr."""

import json
import os
import re
import shutil
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import zarr
from storage_support import (
    FORMATS,
    assert_reads,
    assert_same,
    copied,
    load,
    read,
    sample,
    save,
)
from web_fixture import serving
from zarr.abc.codec import BytesBytesCodec

import contractile as ct
from contractile.storage import open_source, wrap_source
from contractile.storage.formats.zarr import private_names, transfers

VALUES = sample((7, 10))


def zipped(folder, path, method=zipfile.ZIP_STORED, prefix=""):
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in Path(folder).rglob("*"):
            archive.write(file, prefix + str(file.relative_to(folder)))
    return path


@pytest.mark.parametrize("kind", ["zarr2-blosc", "zarr3-shards", "zarr3-group"])
@pytest.mark.parametrize(
    ("method", "prefix"), [(zipfile.ZIP_STORED, ""), (zipfile.ZIP_DEFLATED, "a.zarr/")]
)
def test_zipped_zarr(kind, method, prefix, tmp_path):
    folder, _ = save(kind, tmp_path / "a", VALUES)
    path, name = zipped(folder, f"{folder}.zip", method, prefix), FORMATS[kind][1]
    source = open_source(path + name)
    assert source.locations() == (path,)
    assert_reads(copied(source), VALUES)
    if name:
        assert_same(load(f"{path}:{name}"), VALUES)
        with pytest.raises(ValueError, match="it holds: group/x"):
            open_source(path)
    before = source.fingerprint()
    zipped(save(kind, tmp_path / "a", VALUES + 1)[0], path, method, prefix)
    assert_same(read(source), VALUES + 1)
    assert source.fingerprint() != before


@pytest.mark.parametrize("where", ["memory", "zip"])
def test_an_open_zarr_2_array_in_any_store(where, tmp_path):
    store = zarr.storage.MemoryStore()
    if where == "zip":
        store = zarr.storage.ZipStore(tmp_path / "a.zip", mode="w")
    array = zarr.create_array(
        store, name="g/x", data=VALUES, chunks=(4, 4), zarr_format=2
    )
    assert_reads(wrap_source(array), VALUES)
    if (
        where == "zip"
    ):  # Dask copies the store, and a copy for writing empties the file.
        store.close()
        store = zarr.storage.ZipStore(tmp_path / "a.zip", mode="r")
        array = zarr.open_array(store, path="g/x", mode="r")
    np.testing.assert_allclose(
        ct.compute(ct.einsum("ij->i", da.from_zarr(array))), VALUES.sum(1)
    )
    store.close()


@pytest.mark.parametrize("kind", ["zarr2", "zarr3", "zarr3-plain", "zarr3-shards"])
def test_bfloat16_is_read_exactly_as_float32(kind, tmp_path):
    values = (VALUES - 60).astype(ml_dtypes.bfloat16)
    path, _ = save(kind, tmp_path / "a", values.view("u2"))
    is_old = kind == "zarr2"
    document = Path(path, ".zarray" if is_old else "zarr.json")
    changes = {"dtype" if is_old else "data_type": "bfloat16", "fill_value": 1.5}
    document.write_text(json.dumps(json.loads(document.read_text()) | changes))
    os.unlink(Path(path, "0.0" if is_old else "c/0/0"))
    side = 8 if "shards" in kind else 4
    values[:side, :side] = 1.5
    assert_reads(copied(open_source(path)), values.astype("f4"))


@pytest.mark.parametrize("region", [None, ((0, 4), (0, 4))], ids=["whole", "part"])
def test_a_blosc_chunk_cut_short_inside_a_shard(region, tmp_path):
    codecs = [zarr.codecs.BytesCodec(), zarr.codecs.BloscCodec()]
    shards = zarr.codecs.ShardingCodec(
        chunk_shape=(4, 4), codecs=codecs, index_codecs=codecs[:1]
    )
    values, options = sample((8, 8)), {"serializer": shards, "compressors": None}
    zarr.create_array(tmp_path / "a", data=values, chunks=(8, 8), **options)
    assert_same(load(tmp_path / "a"), values)
    data = np.fromfile(tmp_path / "a/c/0/0", "u1")
    data[-64:].view("<u8")[1] -= 10  # The index has each chunk's offset and length.
    data.tofile(tmp_path / "a/c/0/0")
    with pytest.raises(OSError, match="Blosc chunk is truncated"):
        read(open_source(tmp_path / "a"), region)


def test_pickled_chunks_are_never_loaded(tmp_path):
    path, _ = save("zarr2", tmp_path / "a", VALUES)
    document = Path(path, ".zarray")
    changes = {"filters": [{"id": "pickle"}]}
    document.write_text(json.dumps(json.loads(document.read_text()) | changes))
    with pytest.raises(ValueError, match=r"a\.zarr is a pickle"):
        open_source(path)


@pytest.fixture
def site(tmp_path):
    """Serves what lies in a folder named ``signed`` only with the query ``key=1``."""

    def status_for(request):
        is_refused = "/signed/" in request.path and not request.path.endswith("?key=1")
        return 404 if is_refused else None

    with serving(tmp_path) as server:
        server.status_for = status_for
        yield f"http://{server.host}"


@pytest.mark.parametrize(
    "kind", ["npy", "npz-compressed", "hdf5-gzip", "zarr2-group", "zarr3-shards"]
)
def test_a_web_server_without_listings(kind, site, tmp_path):
    (tmp_path / "signed").mkdir()
    _, plain = save(kind, tmp_path / "a", VALUES)
    _, signed = save(kind, tmp_path / "signed/a", VALUES)
    texts = [plain, f"{signed}?key=1"]
    if ":" in (name := FORMATS[kind][1]):
        texts.append(f"{signed.removesuffix(name)}?key=1{name}")
    for text in texts:
        source = open_source(text.replace(str(tmp_path), site))
        assert_reads(copied(source), VALUES, regions=1)
        assert (source.fingerprint() is None) == kind.startswith("zarr")


@pytest.mark.parametrize("name", ["a.npy?download=true", "a.zarr", "b.zip"])
def test_storing_a_job_with_an_input_on_the_web(name, site, tmp_path):
    save("npy", tmp_path / "a", VALUES)
    zipped(save("zarr3", tmp_path / "a", VALUES)[0], tmp_path / "b.zip")
    ct.store(ct.einsum("ij->i", ct.open(f"{site}/{name}")), tmp_path / "out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), VALUES.sum(1))


def test_a_group_on_the_web(site, tmp_path):
    path, _ = save("zarr2-group", tmp_path / "a", VALUES)
    with pytest.raises(ValueError, match="its server lists no arrays"):
        open_source(f"{site}/a.zarr")
    zarr.consolidate_metadata(path)
    with pytest.raises(ValueError, match="it holds: group/x"):
        open_source(f"{site}/a.zarr")
    source = wrap_source(zarr.open_array(f"{site}/a.zarr/group/x", mode="r"))
    assert_same(read(source), VALUES)
    shutil.rmtree(path)
    with pytest.raises(FileNotFoundError):
        read(source)
    with pytest.raises(FileNotFoundError, match="no such file"):
        open_source(f"{site}/a.zarr")


def test_what_is_assumed_of_private_names():
    from zarr.core.sync import sync

    async def answer():
        return 42

    store = zarr.storage.MemoryStore()
    assert getattr(zarr.storage.WrapperStore(store), "_store", None) is store, (
        "a WrapperStore no longer keeps its store in _store"
    )
    assert sync(answer()) == 42, "zarr.core.sync.sync no longer runs a coroutine"
    assert hasattr(BytesBytesCodec, "_decode_single"), (
        "a codec no longer decodes a chunk in _decode_single"
    )


def test_private_names_are_used_in_one_module():
    private = re.compile(r"zarr\.core\b|\._store\b|\._is_open\b|_decode_single")
    modules = Path(ct.__file__).parent.rglob("*.py")
    users = [path.name for path in modules if private.search(path.read_text())]
    assert users == ["private_names.py"]


@pytest.mark.parametrize("writes", [False, True])
def test_threads_may_be_the_first_to_use_a_store_together(tmp_path, writes):
    class Slow(zarr.storage.LocalStore):
        async def _open(self):
            time.sleep(0.1)
            await super()._open()

    made = zarr.create_array(tmp_path / "a", data=np.arange(4.0), chunks=(2,))
    store = Slow(tmp_path / "a")
    assert not private_names.is_open(store), "Zarr no longer opens stores lazily"
    array = zarr.Array(zarr.AsyncArray(made.metadata, zarr.storage.StorePath(store)))
    values = np.full(4, 7.0)

    def move(at):
        work = transfers.write if writes else transfers.read
        work(array, ((at, at + 2),), values[at : at + 2])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(move, [0, 2]))
    assert private_names.is_open(store)
    assert_same(made[...], values)
    assert values.tolist() == ([7] * 4 if writes else [0, 1, 2, 3])
