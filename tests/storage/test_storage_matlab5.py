"""MATLAB files of versions 5 to 7, as MATLAB stores them and SciPy does not."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from storage_support import assert_reads, assert_same, load

from contractile.storage import open_source

TYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 9}
STRUCT, DOUBLE, SINGLE, UINT32, OPAQUE, COMPLEX = 2, 6, 7, 13, 17, 1 << 11


def element(kind, data):
    return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)


def numbers(values, dtype):
    return element(TYPES[dtype], np.asarray(values, dtype).tobytes("F"))


def matrix(name, flags, shape, *parts):
    head = numbers([flags, 0], "u4") + (numbers(shape, "i4") if shape else b"")
    return element(14, head + element(1, name.encode()) + b"".join(parts))


def record(name, **fields):
    names = b"".join(key.encode().ljust(32, b"\0") for key in fields)
    width = struct.pack("<HHi", 5, 4, 32)
    return matrix(name, STRUCT, (1, 1), width, element(1, names), *fields.values())


def table(name):
    reference = numbers([0xDD000000, 2, 1, 1, 1, 1], "u4")
    texts = element(1, b"MCOS"), element(1, b"table")
    return matrix(name, OPAQUE, None, *texts, matrix("", UINT32, (6, 1), reference))


def write(path, *variables, compressed=False):
    if compressed:
        packed = map(zlib.compress, variables)
        variables = [struct.pack("<II", 15, len(data)) + data for data in packed]
    path.write_bytes(
        b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM" + b"".join(variables)
    )
    return path


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("real", "real_type", "imaginary", "imaginary_type"),
    [
        (16777217, "i4", 0.1, "f8"),
        (2**32 - 1, "u4", 2**31 - 1, "i4"),
        (0.5, "f4", 0.1, "f8"),
        (3, "u1", 0.1, "f8"),
        (0.1, "f8", -300, "i2"),
    ],
)
def test_complex_doubles_in_narrower_types_are_exact(
    real, real_type, imaginary, imaginary_type, compressed, tmp_path
):
    parts = numbers([real, 1], real_type), numbers([imaginary, 2], imaginary_type)
    path = write(
        tmp_path / "a.mat",
        matrix("z", DOUBLE | COMPLEX, (1, 2), *parts),
        record("s", z=matrix("", DOUBLE | COMPLEX, (1, 2), *parts)),
        compressed=compressed,
    )
    for name in ("z", "s/z"):
        source = open_source(f"{path}:{name}")
        assert_reads(source, np.array([[complex(real, imaginary), 1 + 2j]]))
        # Only a job that read rounded values is another job now.
        was_rounded = real_type.endswith("4")
        assert source.fingerprint().endswith("in double precision") == was_rounded


def test_a_field_has_the_dtype_of_its_class(tmp_path):
    one = numbers([1], "u1")
    fields = {
        "single": matrix("", SINGLE | COMPLEX, (1, 1), one, one),
        "double": matrix("", DOUBLE, (1, 1), numbers([1], "f4")),
        "empty": element(14, b""),
    }
    path = write(tmp_path / "a.mat", record("s", **fields))
    assert_same(load(f"{path}:s/single"), np.complex64([[1 + 1j]]))
    assert_same(load(f"{path}:s/double"), np.ones((1, 1)))
    assert_same(load(f"{path}:s/empty"), np.ones((0, 0)))


@pytest.mark.parametrize("compressed", [False, True])
def test_a_table_is_named_and_its_neighbours_open(compressed, tmp_path):
    values = (1, 2), numbers([1, 2], "u1")
    path = write(
        tmp_path / "a.mat",
        table("t"),
        record("s", t=table(""), x=matrix("", DOUBLE, *values)),
        matrix("x", DOUBLE, *values),
        matrix("", 9, *values),  # MATLAB keeps the tables' contents in a nameless one.
        compressed=compressed,
    )
    for name in ("t", "t/column", "s/t", "s/t/s0"):
        with pytest.raises(TypeError, match="t holds a MATLAB object of class table"):
            open_source(f"{path}:{name}")
    for name in ("x", "s/x"):
        assert_same(load(f"{path}:{name}"), np.array([[1.0, 2.0]]))
    with pytest.raises(ValueError, match="x is not a struct"):
        open_source(f"{path}:x/y")


@pytest.mark.parametrize("version", ["6.1_SOL2", "6.5.1_GLNX86", "7.4_GLNX86"])
@pytest.mark.parametrize("name", ["3dmatrix", "complex", "sparse", "sparsecomplex"])
def test_files_that_matlab_wrote(name, version):
    folder = Path(scipy.io.matlab.__file__).parent / "tests" / "data"
    if not (path := folder / f"test{name}_{version}.mat").exists():
        pytest.skip("this SciPy was installed without its test files")
    expected = scipy.io.loadmat(path, spmatrix=False)[f"test{name}"]
    is_sparse = scipy.sparse.issparse(expected)
    expected = expected.toarray() if is_sparse else expected
    dtype = "c16" if "complex" in name else "f8"
    source = open_source(f"{path}:test{name}")
    assert_reads(source, expected.astype(dtype))
    assert source.encoding == ("compressed columns" if is_sparse else "dense")
