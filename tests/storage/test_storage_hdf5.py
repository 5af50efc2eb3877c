"""HDF5 beyond a plain dataset: other files, plugins, array dtypes, and MATLAB."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from storage_support import assert_reads, assert_same, copied, load, read, sample

from contractile.storage import open_source, wrap_source

VALUES = sample((4, 6))


def write_virtual(folder):
    """``a.h5`` has a virtual dataset over two files, and a link to one of them."""
    names = ("top.h5", "bottom.h5")
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    for name, rows in zip(names, (slice(0, 2), slice(2, 4)), strict=True):
        with h5py.File(folder / name, "w") as file:
            file["x"] = VALUES[rows]
        layout[rows] = h5py.VirtualSource(name, "x", (2, 6))
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file["x"] = np.zeros((2, 6))
        file["linked"] = h5py.ExternalLink(names[0], "x")
        file["alias"] = h5py.SoftLink("/linked")
    return folder / "a.h5"


@pytest.mark.parametrize("sources_beside", ["the link", "the file"])
def test_other_files_are_found_through_a_symbolic_link(sources_beside, tmp_path):
    (tmp_path / "there").mkdir()
    path, link = write_virtual(tmp_path), tmp_path / "there/a.h5"
    if sources_beside == "the link":
        path, link = path.rename(tmp_path / "there/blob"), path
    link.symlink_to(path)
    with h5py.File(link) as file:
        assert_same(file["virtual"][...], VALUES)
        wrapped = wrap_source(file["virtual"])
    for source in (open_source(f"{link}:virtual"), wrapped):
        assert_reads(copied(source), VALUES)
        assert f"{tmp_path}/top.h5" in source.locations()
    assert_same(load(f"{link}:alias"), VALUES[:2])


def test_a_missing_source_is_named(tmp_path):
    path = write_virtual(tmp_path)
    source = open_source(f"{path}:virtual")
    os.unlink(tmp_path / "top.h5")
    assert_same(read(source, ((2, 4), (0, 6))), VALUES[2:])
    for use in (source.check, lambda: read(source), lambda: load(f"{path}:virtual")):
        with pytest.raises(ValueError, match=r"source file top\.h5 is missing"):
            use()
    with pytest.raises(ValueError, match=r"link to top\.h5:x, which is missing"):
        open_source(f"{path}:alias")
    with h5py.File(path, "a") as file, pytest.raises(ValueError, match=r"top\.h5"):
        wrap_source(file["virtual"])

    h5py.File(tmp_path / "top.h5", "w").close()
    with pytest.raises(ValueError, match=r"top\.h5 lacks its source 'x'"):
        read(source)
    os.truncate(tmp_path / "top.h5", 100)
    with pytest.raises(ValueError, match=r"top\.h5 cannot be opened"):
        read(source)


def test_a_source_that_is_virtual_itself_is_followed(tmp_path):
    write_virtual(tmp_path)
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    layout[...] = h5py.VirtualSource("a.h5", "virtual", VALUES.shape)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert_same(load(f"{tmp_path}/b.h5:x"), VALUES)
    os.unlink(tmp_path / "bottom.h5")
    with pytest.raises(ValueError, match=r"bottom\.h5 is missing"):
        open_source(f"{tmp_path}/b.h5:x")


def test_a_virtual_dataset_that_grows_with_its_source(tmp_path):
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file.create_dataset("x", data=VALUES, maxshape=(None, 6))
    layout = h5py.VirtualLayout((1, 6), "f8", maxshape=(None, 6))
    part = h5py.VirtualSource("part.h5", "x", (1, 6), maxshape=(None, 6))
    layout[: h5py.h5s.UNLIMITED] = part[: h5py.h5s.UNLIMITED]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert_reads(open_source(f"{tmp_path}/a.h5:x"), VALUES)


def test_other_files_are_refused_behind_a_file_object(tmp_path):
    with open(write_virtual(tmp_path), "rb") as stream, h5py.File(stream) as file:
        with pytest.raises(ValueError, match=r"another file, bottom\.h5"):
            wrap_source(file["virtual"])
        assert_same(read(wrap_source(file["x"])), np.zeros((2, 6)))


@pytest.mark.parametrize("chunks", [None, (3,)], ids=str)
def test_an_array_dtype_gives_the_last_axes(chunks, tmp_path):
    values = sample((5, 2, 3), "i2")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (5,), np.dtype((">i2", (2, 3))), chunks=chunks)
        file["x"][...] = values
    assert_reads(open_source(f"{tmp_path}/a.h5:x"), values)


def test_a_user_block_needs_no_suffix(tmp_path):
    with h5py.File(tmp_path / "blob", "w", userblock_size=2048) as file:
        file["x"] = VALUES
    assert_same(load(f"{tmp_path}/blob:x"), VALUES)


def test_ragged_and_compound_data_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("f4"))
        file["structured"] = np.zeros(2, "i4,f8")
    for name in ("ragged", "structured"):
        with pytest.raises(TypeError, match=f"a.h5:{name} holds {name}"):
            open_source(f"{tmp_path}/a.h5:{name}")


def test_plugins_are_loaded_by_the_process_that_reads(tmp_path):
    values = np.arange(4000.0).reshape(40, 100)
    hdf5plugin.register()  # in place of netCDF4's, with which h5py cannot write
    filters = {"blosc": hdf5plugin.Blosc(), "zstd": hdf5plugin.Zstd()}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, plugin in filters.items():
            file.create_dataset(name, data=values, **plugin)
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        axes = [
            file.createDimension(x, n) for x, n in zip("yx", (40, 100), strict=True)
        ]
        for name in ("blosc_lz4", "zstd"):
            file.createVariable(name, "f8", axes, compression=name)[...] = values
    names = ["a.h5:blosc", "a.h5:zstd", "a.nc:blosc_lz4", "a.nc:zstd"]
    sources = [open_source(f"{tmp_path}/{name}") for name in names]
    assert {source.read_rate for source in sources} == {2e8}
    code = """if True:
        import pickle, sys, numpy as np
        for source in pickle.load(sys.stdin.buffer):
            source.read(((0, 40), (0, 100)), out := np.empty((40, 100)))
            assert (out.ravel() == np.arange(4000)).all()
    """
    # Importing netCDF4 points HDF5 to plugins that are built for another copy of it.
    bare = {key: x for key, x in os.environ.items() if key != "HDF5_PLUGIN_PATH"}
    for first in ("", "import netCDF4\n"):
        command = [sys.executable, "-c", first + code]
        subprocess.run(command, input=pickle.dumps(sources), env=bare, check=True)


def test_an_unknown_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"compression": 400, "allow_unknown_filter": True, "chunks": (4,)}
        file.create_dataset("skipped", data=np.arange(4), **options)
        applied = file.create_dataset("applied", (4,), "i8", **options)
        applied.id.write_direct_chunk((0,), b"anything")
    assert_same(load(f"{tmp_path}/a.h5:skipped"), np.arange(4))
    with pytest.raises(ValueError, match=r"a\.h5:applied .* filter 400"):
        open_source(f"{tmp_path}/a.h5:applied")


SPARSE = scipy.sparse.csc_array(np.where(VALUES > 70, VALUES, 0))
MATLAB = {
    "dense": sample((3, 4, 5)),
    "single": sample((2, 3), "f4"),
    "whole": sample((2, 3), "i2"),
    "logical": sample((2, 3), "?"),
    "complex": sample((2, 3), "c16"),
    "empty": np.zeros((0, 3)),
    "sparse": SPARSE.toarray(),
    "record/field": VALUES,
}


def write_matlab_73(path):
    """Laid out as MATLAB does it: reversed axes, and the class in an attribute."""
    classes = {"f8": "double", "c16": "double", "f4": "single", "i2": "int16"}
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in MATLAB.items():
            stored = {
                "logical": (values.T != 0).astype("u1"),
                "complex": np.rec.fromarrays(
                    [values.T.real, values.T.imag], names="real,imag"
                ),
                "empty": np.array(values.shape, "u8"),
            }.get(name, values.T)
            if name == "sparse":
                node = file.create_group(name)
                node.update(data=SPARSE.data, ir=SPARSE.indices, jc=SPARSE.indptr)
                node.attrs["MATLAB_sparse"] = values.shape[0]
            else:
                chunks = (2, 3, 2) if name == "dense" else None
                node = file.create_dataset(name, data=stored, chunks=chunks)
            kind = classes.get(values.dtype.str[1:], "logical")
            node.attrs["MATLAB_class"] = np.bytes_(kind)
        file["empty"].attrs["MATLAB_empty"] = 1
        file["record"].attrs["MATLAB_class"] = np.bytes_("struct")
        file["text"] = np.array([[104], [105]], "u2")
        file["text"].attrs["MATLAB_class"] = np.bytes_("char")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def write_matlab_5(path, **options):
    variables = {name: x for name, x in MATLAB.items() if "/" not in name}
    variables |= {"sparse": SPARSE, "record": {"field": VALUES}, "text": "hi"}
    scipy.io.savemat(path, variables, **options)


@pytest.mark.parametrize("version", ["5", "5 compressed", "7.3"])
def test_matlab_variables_are_as_matlab_shows_them(version, tmp_path):
    path = tmp_path / "a.mat"
    if version == "7.3":
        write_matlab_73(path)
    else:
        write_matlab_5(path, do_compression=version != "5")
    for name, expected in MATLAB.items():
        source = open_source(f"{path}:{name}")
        assert_reads(copied(source), expected, regions=3)
        assert ("read whole" in (source.note or "")) == (version != "7.3")
    with pytest.raises(TypeError, match=r"a\.mat:text holds a MATLAB char"):
        open_source(f"{path}:text")
    with pytest.raises(ValueError, match=r"it holds: .*field"):
        open_source(f"{path}:record")
    os.truncate(path, path.stat().st_size - 9)
    with pytest.raises(ValueError, match=r"a\.mat is truncated"):
        open_source(f"{path}:dense")


def test_a_matlab_file_named_h5_is_as_h5py_shows_it(tmp_path):
    write_matlab_73(tmp_path / "a.h5")
    assert_same(load(f"{tmp_path}/a.h5:dense"), MATLAB["dense"].T)


def test_files_that_matlab_wrote():
    """SciPy ships them: versions 4 to 7.3, in both byte orders."""
    folder = Path(scipy.io.matlab.__file__).parent / "tests/data"
    kinds = ["testdouble", "testcomplex", "test3dmatrix", "testsparsecomplex"]
    files = [(path, kind) for kind in kinds for path in folder.glob(f"{kind}_*.mat")]
    if not files:
        pytest.skip("this SciPy was installed without its tests")
    for path, name in files:
        expected = scipy.io.loadmat(path)[name]
        expected = expected.toarray() if "sparse" in name else expected
        dtype = "c16" if "complex" in name else "f8"
        assert_same(load(f"{path}:{name}"), expected.astype(dtype))
    newest = load(f"{folder}/testhdf5_7.4_GLNX86.mat:testdouble")
    assert_same(newest, load(f"{folder}/testdouble_7.4_GLNX86.mat:testdouble"))
