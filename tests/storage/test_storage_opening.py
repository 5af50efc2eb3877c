"""Paths as people type them, files that are wrong, and files that change."""

import os
import pickle
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import safetensors.numpy
import zarr
from storage_support import FORMATS, ONE_OF_EACH, assert_same, load, read, sample, save

from contractile.storage import open_source, raw, wrap_source

SMALL = sample((3, 5))
FILES = [kind for kind in FORMATS if not kind.startswith("zarr")]


@pytest.mark.parametrize("kind", ONE_OF_EACH)
@pytest.mark.parametrize("folder", ["my data", "données é", "12:30", "a[1]#?%20"])
def test_names_of_folders_and_files(kind, folder, tmp_path):
    (tmp_path / folder).mkdir()
    (tmp_path / "12").mkdir()
    _, text = save(kind, tmp_path / folder / folder, SMALL)
    assert_same(load(text), SMALL)


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_ways_to_type_a_path(kind, tmp_path, monkeypatch):
    path, text = save(kind, tmp_path / "a", SMALL, upper=True)
    relative = text.removeprefix(f"{tmp_path}/")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    ways = [text, Path(text), relative, f"./{relative}", f"~/{relative}"]
    ways += [f"file://{text}", f"{text}/", text.replace(path, f"{path}/")]
    sources = [open_source(way) for way in ways]
    monkeypatch.chdir("/")
    for source in sources:
        assert_same(read(source), SMALL)


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_link_to_a_file_without_a_suffix(kind, tmp_path):
    path, text = save(kind, tmp_path / "a", SMALL)
    os.rename(path, tmp_path / "blob")
    os.symlink("blob", path)
    assert_same(load(text), SMALL)


def test_safetensors_that_starts_like_a_zip_file(tmp_path):
    """Its first bytes are the header's length, which can be anything."""

    def packed(padding):
        return safetensors.numpy.save({"x": SMALL}, {"note": "n" * padding})

    shortest = int.from_bytes(packed(0)[:8], "little")
    data = packed(int.from_bytes(b"PK", "little") - shortest)
    assert data.startswith(b"PK")
    (tmp_path / "blob").write_bytes(data)
    assert_same(load(f"{tmp_path}/blob:x"), SMALL)


def test_name_with_a_colon(tmp_path):
    np.savez(tmp_path / "a:b.npz", **{"dense/kernel:0": SMALL})
    assert_same(load(f"{tmp_path}/a:b.npz:dense/kernel:0"), SMALL)


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if FORMATS[kind][1]])
def test_container_lists_its_arrays(kind, tmp_path):
    path, text = save(kind, tmp_path / "a", SMALL)
    name = FORMATS[kind][1].lstrip(":/")
    with pytest.raises(ValueError, match=f"container of arrays; it holds: .*{name}"):
        open_source(path)
    for wrong in (f"{text}y", f"{path}:nothing"):
        with pytest.raises((ValueError, FileNotFoundError), match=r"it holds: .*x"):
            open_source(wrong)


def test_long_listing_is_cut_and_its_example_opens(tmp_path):
    np.savez(tmp_path / "a.npz", **{f"w{index:03}": SMALL for index in range(100)})
    with pytest.raises(ValueError, match="w029 and 70 more") as caught:
        open_source(tmp_path / "a.npz")
    assert_same(load(str(caught.value).split("'")[-2]), SMALL)


@pytest.mark.parametrize("name", ["a.npy", "a.zarr", "a.h5:/x", "no/a.npz:x"])
def test_missing_file(name, tmp_path):
    with pytest.raises(FileNotFoundError, match=f"{name}: no such file"):
        open_source(f"{tmp_path}/{name}")


def test_what_is_no_array(tmp_path):
    (tmp_path / "a.unknown").write_text("1,2,3\n4,5,6\n")
    os.mkfifo(tmp_path / "pipe.npy")
    np.save(tmp_path / "a.npy", SMALL)
    netCDF4.Dataset(tmp_path / "old.nc", "w", format="NETCDF3_CLASSIC").close()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = h5py.Empty("f4")
    for name, message in {
        "a.unknown": "no supported format",
        "pipe.npy": "not a regular file",
        "": "not a Zarr array",
        "a.npy:x": "drop ':x'",
        "old.nc:x": "holds no arrays",
        "a.h5:x": "null dataspace",
    }.items():
        with pytest.raises(ValueError, match=message):
            open_source(f"{tmp_path}/{name}")
    with pytest.raises(ValueError, match="empty"):
        open_source("")


@pytest.mark.parametrize("kind", FILES)
def test_truncated_file_is_refused_on_opening(kind, tmp_path):
    path, text = save(kind, tmp_path / "a", sample())
    size = os.path.getsize(path)
    for length in (size - 1, size // 2, 20, 3, 0):
        os.truncate(path, length)
        with pytest.raises((ValueError, OSError), match="truncated") as caught:
            open_source(text)
        assert path in str(caught.value)


@pytest.mark.parametrize("kind", FILES)
def test_file_truncated_after_opening(kind, tmp_path):
    path, text = save(kind, tmp_path / "a", sample())
    source = open_source(text)
    os.truncate(path, os.path.getsize(path) // 2)
    with pytest.raises(ValueError, match="truncated"):
        read(source)


ZARRS = [x for x in FORMATS if x.startswith("zarr") and not x.endswith("group")]


@pytest.mark.parametrize("kind", ZARRS)
@pytest.mark.parametrize("share", [0.9, 0.5, 0])
@pytest.mark.parametrize("region", [None, ((0, 2), (0, 2))], ids=["whole", "part"])
def test_truncated_zarr_chunk(kind, share, region, tmp_path):
    path, text = save(kind, tmp_path / "a", sample((8, 8)))
    chunk = Path(path, "0.0" if "zarr2" in kind else "c/0/0")
    os.truncate(chunk, int(chunk.stat().st_size * share))
    with pytest.raises(OSError, match=r"a\.zarr.*truncated"):
        read(open_source(text), region)


@pytest.mark.parametrize("kind", ZARRS)
@pytest.mark.parametrize("dtypes", [("f8", "f4"), ("f4", "f8")], ids=["short", "long"])
def test_a_chunk_of_another_zarr_array(kind, dtypes, tmp_path):
    path, other = (save(kind, tmp_path / x, sample((16, 16), x))[0] for x in dtypes)
    chunk = "1.1" if "zarr2" in kind else "c/1/1"
    os.replace(Path(other, chunk), Path(path, chunk))
    with pytest.raises(OSError, match="damaged chunk"):
        load(path)


def test_damaged_compressed_npz(tmp_path):
    path, text = save("npz-compressed", tmp_path / "a", sample((100, 100)))
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2] ^= 1
    Path(path).write_bytes(data)
    with pytest.raises(OSError, match=r"cannot read .*a\.npz:x"):
        load(text)


def test_a_flipped_bit_in_an_uncompressed_npz(tmp_path):
    path, text = save("npz", tmp_path / "a", sample((100, 100)))
    open_source(text).verify()
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2] ^= 1
    Path(path).write_bytes(data)
    with pytest.raises(OSError, match=r"a\.npz:x, which is damaged"):
        open_source(text).verify()


@pytest.mark.parametrize("order", ["forwards", "backwards"])
def test_a_compressed_npz_in_many_parts_is_not_expanded_for_each(
    order, tmp_path, monkeypatch
):
    values = sample((100, 1000))
    source = open_source(save("npz-compressed", tmp_path / "a", values)[1])
    sizes, files = [], []
    real_read, real_file = zipfile.ZipExtFile.read, tempfile.TemporaryFile

    def counted(member, size):
        sizes.append(len(data := real_read(member, size)))
        return data

    monkeypatch.setattr(zipfile.ZipExtFile, "read", counted)
    monkeypatch.setattr(
        tempfile, "TemporaryFile", lambda **x: files.append(x) or real_file(**x)
    )
    for row in range(100)[:: 1 if order == "forwards" else -1]:
        assert_same(read(source, ((row, row + 1), (0, 1000)))[0], values[row])
    assert sum(sizes) < (1.1 if order == "forwards" else 11) * values.nbytes
    assert len(files) == (order == "backwards")


def test_a_pickle_is_called_one(tmp_path):
    (tmp_path / "old.pt").write_bytes(pickle.dumps(SMALL, 2))
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:  # as torch.save writes
        archive.writestr("m/data.pkl", pickle.dumps({}))
        archive.writestr("m/data/0", SMALL.tobytes())
    for name in ("old.pt", "m.pt", "m.pt:weight"):
        with pytest.raises(ValueError, match=r"\.pt is a pickle.*safetensors"):
            open_source(f"{tmp_path}/{name}")


@pytest.mark.parametrize("kind", ["npy", "npz", "npz-compressed"])
@pytest.mark.parametrize(
    ("values", "word"),
    [
        (np.array([{}, 1], object), "Python objects"),
        (np.array(["a"]), "strings"),
        (np.zeros(2, "i4,f8"), "structured records"),
        (np.zeros(2, "M8[s]"), "dates"),
    ],
    ids=["objects", "strings", "records", "dates"],
)
def test_numpy_files_without_numbers(kind, values, word, tmp_path):
    with pytest.raises(TypeError, match=f"holds {word}"):
        open_source(save(kind, tmp_path / "a", values)[1])


def test_other_files_without_numbers(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(2,), dtype=str)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = ["a", "bc"]
    for name in ("a.zarr", "a.h5:x"):
        with pytest.raises(TypeError, match=f"{name} holds .*only booleans"):
            open_source(f"{tmp_path}/{name}")


@pytest.mark.parametrize(
    ("kind", "package", "extra"),
    [
        ("hdf5", "h5py", "hdf5"),
        ("netcdf", "h5py", "netcdf"),
        ("safetensors", "safetensors", "safetensors"),
        (None, "s3fs", "s3"),
    ],
)
def test_missing_extra(kind, package, extra, tmp_path, monkeypatch, s3_bucket):
    text = save(kind, tmp_path / "a", SMALL)[1] if kind else f"{s3_bucket}/a.zarr"
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"pip install {package}.*'{extra}'"):
        open_source(text)


@pytest.mark.parametrize("kind", FORMATS)
def test_rewritten_file(kind, tmp_path):
    _, text = save(kind, tmp_path / "a", SMALL)
    source = open_source(text)
    assert_same(read(source), SMALL)
    before = source.fingerprint()
    assert open_source(text).fingerprint() == before

    save(kind, tmp_path / "a", SMALL + 1)
    assert_same(read(source), SMALL + 1)
    assert_same(load(text), SMALL + 1)
    assert source.fingerprint() != before

    for other in (SMALL.T.copy(), SMALL.astype("i8")):
        save(kind, tmp_path / "a", other)
        assert_same(load(text), other)
        with pytest.raises(ValueError, match="has changed since it was opened"):
            read(source)


def test_remembered_header_is_dropped_when_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(raw, "_SETTLED_SECONDS", 0)
    np.savez(tmp_path / "a.npz", x=SMALL)
    source = open_source(f"{tmp_path}/a.npz:x")
    np.savez(tmp_path / "a.npz", first=np.ones(50), x=np.asfortranarray(SMALL + 1))
    assert_same(read(source), SMALL + 1)


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_removed_file_is_an_error_and_not_zeros(kind, tmp_path):
    path, text = save(kind, tmp_path / "a", SMALL)
    source = open_source(text)
    read(source)
    (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)
    for use in (source.check, source.fingerprint, lambda: read(source)):
        with pytest.raises(FileNotFoundError, match=f"cannot read {path}"):
            use()


@pytest.mark.parametrize("kind", ["zarr2-group", "zarr3-group"])
def test_fingerprint_follows_the_chunks_of_its_own_array(kind, tmp_path):
    path, text = save(kind, tmp_path / "a", sample())
    source = open_source(text)
    before = source.fingerprint()
    zarr.open_group(path, mode="r+").create_array("neighbour", data=SMALL)
    assert source.fingerprint() == before
    zarr.open_array(text, mode="r+")[5, 5, 5] = -1
    assert source.fingerprint() != before
    assert read(source)[5, 5, 5] == -1


def test_fingerprint_sees_one_value_in_a_large_file(tmp_path):
    path, _ = save("npy", tmp_path / "a", np.zeros(100_000))
    os.utime(path, (1e9, 1e9))
    before = open_source(path).fingerprint()
    with open(path, "r+b") as file:
        file.seek(400_000)
        file.write(b"\1")
    assert open_source(path).fingerprint() != before


def test_arrays_of_one_file_have_different_fingerprints(tmp_path):
    np.savez(tmp_path / "a.npz", x=SMALL, y=SMALL + 1)
    x, y = (open_source(f"{tmp_path}/a.npz:{name}") for name in "xy")
    assert x.fingerprint() != y.fingerprint()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names mapped files")
def test_fingerprint_of_a_memory_map_is_as_resume_records_hold_it(tmp_path):
    path, _ = save("npy", tmp_path / "a", SMALL)
    assert wrap_source(np.load(path, mmap_mode="r")[1:]).fingerprint() == (
        f"{open_source(path).fingerprint()} Layout(offset=168, shape=(2, 5), "
        "strides=(40, 8), stored=dtype('float64'), bfloat16=False)"
    )
