"""Tables, genotypes and sparse matrices at URLs are read with requests in flight."""

import numpy as np
import pytest
from object_store import object_store

import contractile as ct
from contractile.storage import open_source
from contractile.storage.places import lookahead, prefetching, ranges, remote_file

pa = pytest.importorskip("pyarrow")

X = np.random.default_rng(0).random((6000, 4))
REGIONS = [((0, 6000), (0, 4)), ((700, 5100), (1, 4)), ((5999, 6000), (2, 3))]


@pytest.fixture
def bucket(monkeypatch):
    """A store of which small ranges are read, and a few of them at a time."""
    monkeypatch.setattr(remote_file, "_BLOCK", 256)
    monkeypatch.setattr(remote_file, "HEAD", slice(0, 256))
    monkeypatch.setattr(remote_file, "_SHORT_READ", 1024)
    monkeypatch.setattr(lookahead, "_PIECE_BYTES", 3000)
    monkeypatch.setattr(ranges, "MERGED_BYTES", 6000)
    monkeypatch.setattr(prefetching, "LEAST_WINDOW", 40_000)
    with object_store() as bucket:
        yield bucket


def upload(bucket, folder):
    for file in (x for x in folder.rglob("*") if x.is_file()):
        bucket.objects[f"b/{file.relative_to(folder)}"] = file.read_bytes()


def read(source, region):
    source.read(region, out := np.empty([b - a for a, b in region], source.dtype))
    return out


def write_table(table, path):
    import pyarrow.feather
    import pyarrow.parquet

    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=500)
    elif path.suffix == ".feather":
        pyarrow.feather.write_feather(table, path, chunksize=500)
    else:
        with pa.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table, 500)


@pytest.mark.parametrize("has_lists", [False, True])
@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrows"])
def test_tables(bucket, tmp_path, name, has_lists):
    columns = {"x": list(X)} if has_lists else dict(zip("abcd", X.T, strict=True))
    write_table(pa.table(columns), tmp_path / name)
    upload(bucket, tmp_path)
    source = open_source(f"objects://b/{name}" + ":x" * has_lists)
    with bucket.holding_reads(4, lambda path, start, stop: stop - start > 2000):
        np.testing.assert_array_equal(read(source, REGIONS[0]), X)
    for region in REGIONS[1:]:
        expected = X[tuple(slice(*x) for x in region)]
        np.testing.assert_array_equal(read(source, region), expected)


def test_genotypes(bucket, tmp_path):
    counts = np.random.default_rng(0).integers(0, 3, (4001, 800), "i1")
    pytest.importorskip("bed_reader").to_bed(tmp_path / "a.bed", counts)
    upload(bucket, tmp_path)
    source = open_source("objects://b/a.bed")
    assert source.is_concurrent
    np.testing.assert_array_equal(read(source, ((0, 4001), (0, 800))), counts)
    found = ct.compute(ct.open("objects://b/a.bed")[3:1001, 5:].sum(0))
    np.testing.assert_array_equal(found, counts[3:1001, 5:].sum(0))


def test_sparse_indices_and_values_are_fetched_together(bucket, tmp_path):
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.csr_array(np.where(X > 0.9, X, 0))
    sparse.save_npz(tmp_path / "a.npz", matrix, compressed=False)
    upload(bucket, tmp_path)
    source, sizes = open_source("objects://b/a.npz"), {4 * matrix.nnz, 8 * matrix.nnz}
    with bucket.holding_reads(2, lambda path, start, stop: stop - start in sizes):
        np.testing.assert_array_equal(read(source, REGIONS[0]), matrix.toarray())
