"""Reading, writing and resuming on a real S3 server."""

import fsspec
import h5py
import numpy as np
import pytest
import scipy.io
import zarr
from storage_support import (
    FORMATS,
    JOB,
    assert_reads,
    assert_same,
    copied,
    finish,
    fresh,
    load,
    output_for,
    read,
    sample,
    save,
    start,
    stopped,
    tiles,
    upload,
    write_tiles,
)

from contractile.storage import expand_paths, open_source, wrap_source
from contractile.storage.outputs.destinations import ZarrObjects

VALUES = sample((3, 10))


@pytest.fixture
def folder(s3_bucket):
    return fresh(s3_bucket)


def names(folder):
    found = fsspec.filesystem("s3").ls(folder, refresh=True)
    return sorted(name.rpartition("/")[2] for name in found)


def stored(url):
    return zarr.open_array(url, mode="r")[...]


@pytest.mark.parametrize(
    "kind",
    [
        "npy-fortran",
        "npz",
        "npz-compressed",
        "zarr2-group",
        "zarr3-shards",
        "hdf5",
        "netcdf-zlib",
        "safetensors",
    ],
)
def test_reading(kind, folder, tmp_path):
    path, _ = save(kind, tmp_path / "my é 1:2", VALUES)
    source = open_source(upload(path, folder) + FORMATS[kind][1])
    assert source.portable
    assert_reads(copied(source), VALUES, regions=1)


@pytest.mark.parametrize("kind", ["npy", "zarr3"])
def test_rewritten_and_removed_objects(kind, folder, tmp_path):
    url = upload(save(kind, tmp_path / "a", VALUES)[0], folder)
    source = open_source(url)
    before = source.fingerprint()
    assert open_source(f"{url}/").fingerprint() == before
    assert_same(read(source), VALUES)
    if kind == "npy":
        upload(save(kind, tmp_path / "a", VALUES + 1)[0], folder)
    else:
        zarr.open_array(url, mode="r+")[...] = VALUES + 1
    assert_same(read(source), VALUES + 1)
    assert source.fingerprint() != before
    fsspec.filesystem("s3").rm(url, recursive=True)
    with pytest.raises(FileNotFoundError):
        read(source)
    with pytest.raises(FileNotFoundError, match="no such file"):
        open_source(url)


def test_containers_list_their_arrays(folder, tmp_path):
    for kind in ("npz", "zarr3-group"):
        url = upload(save(kind, tmp_path / "a", VALUES)[0], folder)
        with pytest.raises(ValueError, match=r"it holds: .*x"):
            open_source(url)


def test_netcdf3_and_matlab_by_pattern(folder, tmp_path):
    with scipy.io.netcdf_file(tmp_path / "a10.nc", "w") as file:
        file.createDimension("y", None)
        file.createDimension("z", 10)
        file.createVariable("x", "f8", ("y", "z"))[:] = VALUES
    scipy.io.savemat(tmp_path / "a2.mat", {"x": VALUES})
    urls = [
        upload(f"{tmp_path}/{name}", folder) + ":x" for name in ("a2.mat", "a10.nc")
    ]
    assert expand_paths(f"{folder}/a*:x") == urls
    for url in urls:
        assert_same(load(url), VALUES)


def test_hdf5_values_in_other_files_are_refused(folder, tmp_path):
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    layout[...] = h5py.VirtualSource("b.h5", "x", VALUES.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = VALUES
        file.create_virtual_dataset("virtual", layout)
        file["linked"] = h5py.ExternalLink("b.h5", "x")
        file["group"] = h5py.ExternalLink("b.h5", "/")
        file["alias"] = h5py.SoftLink("group/x")
    url = upload(f"{tmp_path}/a.h5", folder)
    for name in ("virtual", "linked", "group/x", "alias"):
        with pytest.raises(ValueError, match=r"in another file, b\.h5"):
            open_source(f"{url}:{name}")


def test_an_open_zarr_2_array(folder):
    array = zarr.create_array(f"{folder}/a.zarr", data=VALUES, zarr_format=2)
    assert_same(read(copied(wrap_source(array))), VALUES)


def test_stopping_and_resuming(folder):
    url = f"{folder}/out.zarr"
    stopped(url, VALUES)
    with pytest.raises(ValueError, match="unfinished"):
        open_source(url)
    with pytest.raises((FileNotFoundError, ValueError)):
        stored(url)
    with pytest.raises(FileExistsError, match="unfinished job"):
        start(url, VALUES)
    with pytest.raises(ValueError, match="not the same job"):
        start(url, VALUES, {**JOB, "input 0": "second"}, resume=True)
    assert finish(start(url, VALUES, resume=True), VALUES) == tiles(VALUES)[2:]
    assert_same(stored(url), VALUES)
    assert names(folder) == ["out.zarr"]
    assert start(url, VALUES, resume=True).complete


def test_removed_chunks_are_computed_again(folder):
    url = f"{folder}/out.zarr"
    stopped(url, VALUES)
    fsspec.filesystem("s3").rm(url, recursive=True)
    finish(start(url, VALUES, resume=True), VALUES)
    assert_same(stored(url), VALUES)


@pytest.mark.parametrize("name", ["out[1].zarr", "out*.zarr"])
def test_overwriting_removes_that_output_alone(name, folder):
    neighbour, url, new = f"{folder}/out1.zarr", f"{folder}/{name}", VALUES[:, :4] + 1
    zarr.create_array(neighbour, data=VALUES)
    finish(start(url, VALUES), VALUES)
    with pytest.raises(FileExistsError, match="already exists"):
        start(url, new)
    finish(start(url, new, overwrite=True), new)
    assert_same(load(url), new)
    assert names(f"{url}/c/0") == ["0"]
    assert_same(stored(neighbour), VALUES)
    assert names(folder) == sorted([name, "out1.zarr"])


def test_the_later_of_two_jobs_wins(folder):
    url = f"{folder}/out.zarr"
    first, second = start(url, VALUES + 1), start(url, VALUES, overwrite=True)
    with pytest.raises(FileNotFoundError, match="taken over"):
        write_tiles(first, VALUES + 1, tiles(VALUES))
    with pytest.raises(OSError, match="taken over"):
        first.commit()
    first.close()
    finish(second, VALUES)
    assert_same(stored(url), VALUES)


def test_interrupted_publishing_keeps_its_own_metadata(folder, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    url = f"{folder}/out.zarr"
    output = start(url, VALUES)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ZarrObjects, "publish", interrupt)
        finish(output, VALUES)
    output.close()
    with pytest.raises(FileExistsError, match="already exists"):
        start(url, sample((20, 20), "i8"))
    assert_same(stored(url), VALUES)


def test_partial_sums(folder):
    journal = start(f"{folder}/out.zarr", VALUES).journal
    worker, region = copied(journal), ((0, 3), (0, 10))
    worker.save_partial("tile", "task", region, [((0, 5),)], VALUES)
    (partial,) = journal.partials("tile")
    assert_same(read(partial.source), VALUES)
    worker.drop_partials("tile", ["task", "absent"])
    assert journal.partials("tile") == []


def test_existing_array(folder):
    url = f"{folder}/group.zarr"
    array = zarr.create_array(
        url, name="x", shape=VALUES.shape, dtype="f8", chunks=(4, 4)
    )
    assert output_for(array, VALUES).touches(open_source(f"{url}/x"))
    stopped(array, VALUES)
    assert finish(start(array, VALUES, resume=True), VALUES) == tiles(VALUES)[2:]
    assert_same(read(copied(wrap_source(array))), VALUES)
    assert names(url) == ["x", "zarr.json"]


def test_npy_output_is_refused(folder):
    with pytest.raises(ValueError, match=r"object store.*use \.zarr"):
        output_for(f"{folder}/out.npy", np.ones(3))
