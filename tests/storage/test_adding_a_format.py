"""A new format takes one file and one line in the table, and then works everywhere.

Everything above the first fixture is that file, and the fixture adds the line.
"""

import os
import struct

import numpy as np
import pytest
from storage_support import assert_same, fresh, in_tiles_of_four, sample, upload
from test_resuming import failing_after
from test_stored_formats import counting

import contractile as ct
from contractile.cli.job import main
from contractile.storage.checks import needless_name
from contractile.storage.formats.file_format import Format, starts_with
from contractile.storage.formats.table import FORMATS
from contractile.storage.raw import RawSource
from contractile.storage.strided import Strides

HEADER = struct.Struct("<4s4sQQ")
"""The signature, the dtype, the rows and the columns. The values follow in C order."""


class MatrixSource(RawSource):
    def locate(self, file):
        file.seek(0)
        _, dtype, *shape = HEADER.unpack(file.read(HEADER.size))
        stored = np.dtype(dtype.decode().strip())
        return Strides.dense(HEADER.size, tuple(shape), stored)


def open_matrix(address):
    if address.name:
        raise needless_name(str(address.place), address.name)
    return MatrixSource(address.place)


RAW = Format("raw", open_matrix, suffixes=(".raw",), recognises=starts_with(b"RAW1"))


@pytest.fixture(autouse=True)
def _listed_in_the_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FORMATS.append(RAW)
    yield
    FORMATS.remove(RAW)


A, B = sample((16, 6), "i4"), sample((6, 5), "i4")


def save(path, values):
    dtype = values.dtype.str.ljust(4).encode()
    with open(path, "wb") as file:
        file.write(HEADER.pack(b"RAW1", dtype, *values.shape) + values.tobytes())
    return path


@pytest.mark.parametrize("name", ["a.raw", "A.RAW", "blob"])
def test_it_is_opened_by_its_suffix_or_its_signature(name):
    assert_same(ct.compute(ct.open(save(name, A.astype(">i4"))) @ B), A @ B)


def test_its_suffix_decides_even_if_the_bytes_look_like_another_format():
    with open(save("a.raw", A), "r+b") as file:
        file.write(b"PK")
    assert_same(ct.compute(ct.open("a.raw")), A)


def test_a_pattern_joins_its_files():
    for first in range(0, 16, 4):
        save(f"rows{first}.raw", A[first : first + 4])
    assert_same(ct.compute(ct.open("rows*.raw") @ B), A @ B)


def test_it_is_read_from_an_object_store(s3_bucket):
    url = upload(save("a.raw", A), fresh(s3_bucket))
    assert_same(ct.compute(ct.open(url) @ B), A @ B)


def test_the_command_describes_it(capsys):
    assert main(["info", save("a.raw", A)]) == 0
    row = capsys.readouterr().out.splitlines()[1]
    assert row.split()[:5] == ["a.raw", "16", "x", "6", "int32"]


def test_bad_files_get_the_usual_refusals():
    os.truncate(save("a.raw", A), 100)
    with pytest.raises(ValueError, match=r"a\.raw is truncated"):
        ct.open("a.raw")
    with open("a.unknown", "w") as file:
        file.write("1,2,3\n")
    with pytest.raises(ValueError, match=r"no supported format: .* raw, "):
        ct.open("a.unknown")


def test_workers_read_it(client):
    """They need the source's class, but not the table."""
    with in_tiles_of_four():
        ct.store(ct.open(save("a.raw", A)) @ B, "c.npy")
    assert_same(np.load("c.npy"), A @ B)
    assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) >= 4


def store_product(**options):
    with in_tiles_of_four():
        ct.store(ct.matmul(ct.open("a.raw"), B, chunks=(4, 5)), "c.zarr", **options)


def stop_halfway():
    with failing_after(2), pytest.raises(ZeroDivisionError):
        store_product()


def test_a_stopped_job_resumes_with_its_work():
    save("a.raw", A)
    stop_halfway()
    with counting() as work:
        store_product(resume=True)
    assert work() == 16 * 6 * 5 // 2
    assert_same(ct.compute(ct.open("c.zarr")), A @ B)


def test_a_stopped_job_is_refused_if_the_file_has_changed():
    save("a.raw", A)
    stop_halfway()
    save("a.raw", A + 1)
    with pytest.raises(ValueError, match="the state of input"):
        store_product(resume=True)
