"""Parquet and Arrow files, as pyarrow writes them."""

import os
from decimal import Decimal
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from budgeted import Usage
from numpy.testing import assert_array_equal

import contractile as ct
from contractile.storage.formats.arrow import columns, tables

NAN = np.nan
KINDS = ["parquet", "feather", "arrows"]
CODECS = {"parquet": ["none", "snappy", "zstd", "gzip"], "arrow": [None, "lz4", "zstd"]}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, table, rows=2**20, codec=0, **options):
    table = pa.table(table)
    if name.endswith("parquet"):
        codec = CODECS["parquet"][codec % 4]
        pq.write_table(table, name, rows, compression=codec, **options)
        return name
    new = pa.ipc.new_stream if name.endswith("arrows") else pa.ipc.new_file
    options = pa.ipc.IpcWriteOptions(compression=CODECS["arrow"][codec % 3])
    with new(name, table.schema, options=options) as writer:
        writer.write_table(table, rows)
    return name


def lists_of(values, form=0):
    fixed = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    kinds = fixed.type, *(x(fixed.type.value_type) for x in (pa.list_, pa.large_list))
    return fixed.cast(kinds[form])


def assert_read(path, expected):
    assert_array_equal(ct.compute(ct.open(path)), np.asarray(expected), strict=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(16))
def test_any_region_has_the_values_that_were_written(kind, seed, monkeypatch):
    rng = np.random.default_rng([seed, len(kind)])
    monkeypatch.setattr(tables, "PIECE_BYTES", 100)
    monkeypatch.setattr(tables, "LARGE_GROUP_BYTES", rng.choice([0, 2**20]))
    dtype = ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8"][seed // 2]
    values = rng.integers(0, 100, (rng.integers(20, 60), 5)).astype(dtype)
    table = {"text": pa.array(["a"] * len(values)).dictionary_encode()}
    if seed % 2:
        table |= {"id": np.arange(len(values)), "x": lists_of(values, rng.integers(3))}
    else:
        table |= {f"c{n}": column for n, column in enumerate(values.T)}
    name = write(f"a.{kind}", table, int(rng.choice([7, 100])), rng.integers(12))
    assert_read(name, values)
    for _ in range(3):
        index = tuple(
            slice(*np.sort(rng.integers(n + 1, size=2))) for n in values.shape
        )
        assert_array_equal(ct.compute(ct.open(name)[index]), values[index])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("statistics", [True, False])
def test_nulls_are_nan(kind, statistics):
    table = {
        "lists": [None, [1, 2], [None, 4]],
        "fixed": pa.array([[1, 2], [3, None], [5, 6]], pa.list_(pa.float32(), 2)),
        "whole": [1, 2, 2**62 + 1],
        "count": [1, 2, None],
        "flag": [True, None, False],
        "price": [Decimal("0.30"), None, Decimal("1.15")],
    }
    name = write(f"a.{kind}", table, 2, write_statistics=statistics)
    assert_read(f"{name}:lists", [[NAN, NAN], [1, 2], [NAN, 4]])
    assert_read(f"{name}:fixed", np.float32([[1, 2], [3, NAN], [5, 6]]))
    assert_read(f"{name}:whole", table["whole"])
    assert_read(
        f"{name}:price,flag,count", [[0.3, 1, 1], [NAN, NAN, 2], [1.15, 0, NAN]]
    )
    with pytest.raises(ValueError, match="it holds: fixed, lists"):
        ct.open(name)


@pytest.mark.parametrize("kind", KINDS)
def test_ragged_lists_are_refused_and_leave_no_output(kind):
    name = write(f"a.{kind}", {"x": [[1, 2], [3, 4], [5], [6, 7, 8]]}, 2)
    with pytest.raises(ValueError, match=rf"{name}:x has ragged lists: row 2 has 1 "):
        ct.store(ct.open(name) + 1, "out.npy")
    assert not os.path.exists("out.npy")


@pytest.mark.parametrize("kind", KINDS)
def test_other_bad_files_are_refused(kind):
    name = write(f"a.{kind}", {"x": np.arange(99.0), "word": ["a"] * 99})
    with pytest.raises(TypeError, match="word holds values of the type string"):
        ct.open(f"{name}:word")
    with pytest.raises(ValueError, match="has no array 'y'"):
        ct.open(f"{name}:x,y")
    x = ct.open(name)
    write(name, {"x": np.arange(98.0)})
    with pytest.raises(ValueError, match="has changed since it was opened"):
        ct.compute(x)
    os.truncate(name, os.path.getsize(name) - 200)
    with pytest.raises(OSError, match=f"cannot read .*{name}"):
        ct.open(name)


def test_the_index_of_pandas_is_not_data_and_the_plan_says_so():
    frame = pd.DataFrame({"a": [1.0, 2], "a.b": [3, 4], "s": ["x", "y"]}, [7, 3])
    frame.to_parquet("a.parquet")
    assert_read("a.parquet", [[1.0, 3], [2, 4]])
    plan = " ".join(str(ct.explain(ct.open("a.parquet").sum())).split())
    assert "without the columns __index_level_0__, s" in plan


def test_a_folder_of_parts_is_one_array():
    values = np.arange(12.0).reshape(6, 2)
    os.makedirs("table/_temporary")
    Path("table/_SUCCESS").touch()
    for name, rows in (("part.2", values[:4]), ("part.10", values[4:])):
        for folder in ("table", "table/_temporary"):
            write(f"{folder}/{name}.parquet", {"x": lists_of(rows, 1)})
    for path in ("table", "table:x", "table/*.parquet:x"):
        assert_read(path, values)


def test_files_with_other_columns_are_refused():
    write("1.parquet", {"a": [1], "b": [2]})
    write("2.parquet", {"b": [4], "a": [3]})
    with pytest.raises(ValueError, match="its column 1 is 'b', not 'a'"):
        ct.open("*.parquet")
    assert_read("*.parquet:a,b", [[1, 2], [3, 4]])


@pytest.mark.parametrize("kind", ["parquet", "feather"])
def test_one_large_group_is_decoded_once_and_in_pieces(kind):
    values = np.random.default_rng(0).random((60_000, 100))
    x = ct.open(write(f"a.{kind}", {"x": lists_of(values)}))
    before, rows, held, convert = pa.total_allocated_bytes(), [], [], columns.matrix

    def watched(lists, *others):
        rows.append(len(lists))
        held.append(pa.total_allocated_bytes() - before)
        return convert(lists, *others)

    usage = Usage(40_000_000)
    with mock.patch.object(columns, "matrix", watched), usage.measuring():
        assert_array_equal(ct.compute(x.max(1)), values.max(1))
    assert sum(rows) == len(values)
    assert usage.peak + max(held) < usage.budget


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_bytes_give_values_or_an_error_that_names_the_file(kind):
    rng, refused = np.random.default_rng(0), 0
    whole = Path(write(f"a.{kind}", {"x": [[1, 2], None, [5, 6]] * 3}, 5)).read_bytes()
    for number in range(60):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.choice([0, 3, 127, 255])
        (path := Path(f"{number}.{kind}")).write_bytes(damaged)
        try:
            ct.compute(ct.open(path))
        except (ValueError, OSError) as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 5


def test_streams_that_were_joined_as_bytes_are_refused():
    path = Path(write("a.arrows", {"x": [1, 2]}))
    path.write_bytes(2 * path.read_bytes())
    with pytest.raises(OSError, match="goes on after its stream ends"):
        ct.open(path)
