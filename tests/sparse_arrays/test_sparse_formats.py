"""Each format of sparse matrices, written by its own library, and damaged."""

import gzip
import pickle
import sys
import warnings

import anndata
import fsspec
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import zarr
from sparse_cases import random_dense, untidy, write_group

import contractile as ct
from contractile.cli import main
from contractile.ir.entries import Wanted, fill
from contractile.storage import open_source, spools, wrap_source

DTYPES = ["f4", "f8", "i4", "u2", "i8", "?", "c8"]


def assert_reads(source, dense):
    """Read the whole, and a box in very small pieces, as a worker would."""
    source = open_source(source) if isinstance(source, str) else source
    source = pickle.loads(pickle.dumps(source)) if source.portable else source
    assert source.encoding != "dense"
    source.read(tuple((0, n) for n in dense.shape), out := np.ones_like(dense))
    np.testing.assert_array_equal(out, dense)
    assert (source.shape, source.dtype) == (dense.shape, dense.dtype)
    box = tuple((n // 3, n - n // 4) for n in dense.shape)
    pieces = list(source.entries(box, Wanted(7)))
    assert all(0 < len(x.values) <= 7 for x in pieces)
    fill(out := np.ones([b - a for a, b in box], dense.dtype), pieces)
    np.testing.assert_array_equal(out, dense[tuple(slice(*x) for x in box)])


def drawn(seed, forms=("csr", "csc"), dtypes=DTYPES):
    rng = np.random.default_rng(seed)
    dense = random_dense(rng, rng.integers(3, 20, 2), dtypes[seed % len(dtypes)])
    form = forms[seed % len(forms)]
    if seed % 4 > 1:
        return dense, untidy(rng, dense, form, ["i4", "i8"][seed // 4 % 2])
    return dense, scipy.sparse.coo_array(dense).asformat(form)


def annotated(matrix):
    data = anndata.AnnData(matrix, layers={"twice": matrix}, obsm={"near": matrix})
    data.obsp["graph"] = scipy.sparse.eye_array(matrix.shape[0], format="csr")
    data.raw = data
    return data


@pytest.mark.parametrize("seed", range(9))
def test_anndata_in_hdf5(seed, tmp_path):
    dense, matrix = drawn(seed)
    path = tmp_path / "a.h5ad"
    annotated(matrix).write_h5ad(path, compression=[None, "gzip", "lzf"][seed % 3])
    assert_reads(f"{path}:X", dense)
    assert_reads(f"{path}:{['layers/twice', 'obsm/near', 'raw/X'][seed // 3]}", dense)
    assert_reads(f"{path}:obsp/graph", np.eye(len(dense)))
    if seed < 2:
        with fsspec.open(url := f"memory://{tmp_path}/a.h5ad", "wb") as file:
            file.write(path.read_bytes())
        assert_reads(f"{url}:X", dense)


@pytest.mark.parametrize("seed", range(4))
def test_anndata_in_zarr(seed, tmp_path):
    dense, matrix = drawn(seed)
    group = zarr.open_group(path := tmp_path / "a.zarr", zarr_format=2 + seed % 2)
    with warnings.catch_warnings(action="ignore"):
        anndata.io.write_elem(
            group, "layers", {"x": matrix}, dataset_kwargs={"chunks": (16,)}
        )
    assert_reads(f"{path}/layers/x", dense)
    assert ct.compute(ct.open(f"{path}:layers/x").sum()) == dense.sum()
    backed = anndata.io.sparse_dataset(zarr.open_group(path, mode="r")["layers/x"])
    np.testing.assert_array_equal(ct.compute(ct.asarray(backed)), dense)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_an_open_backed_anndata(mode, tmp_path):
    dense, matrix = drawn(0)
    anndata.AnnData(matrix).write_h5ad(tmp_path / "a.h5ad")
    data = anndata.read_h5ad(tmp_path / "a.h5ad", backed=mode)
    assert wrap_source(data.X).portable == (mode == "r")
    for operand in (data, data.X, data.X.group):
        np.testing.assert_array_equal(ct.compute(ct.asarray(operand).T), dense.T)
    with pytest.raises(TypeError, match="in memory, or is a view"):
        ct.asarray(data[:2])
    data.file.close()


@pytest.mark.parametrize("seed", range(8))
def test_chunks_and_filters_of_hdf5(seed, tmp_path):
    dense, matrix = drawn(seed)
    if seed == 7:
        matrix.indices = matrix.indices.astype(">u2")
    options = {"compression": "gzip"} if seed % 2 else {}
    options |= {"shuffle": seed % 4 > 1, "fletcher32": seed == 5}
    assert_reads(write_group(tmp_path / "a.h5", matrix, chunks=(3,), **options), dense)


@pytest.mark.parametrize("group", ["matrix", "GRCh38"])
def test_the_files_of_10x(group, tmp_path, capsys):
    dense, matrix = drawn(2, ["csc"])
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file[f"{group}/barcodes"] = np.array([b"ACGT-1"] * dense.shape[1])
        file[f"{group}/shape"] = np.int32(dense.shape)
        for name in ("data", "indices", "indptr"):
            values = getattr(matrix, name).astype("i4" if name == "data" else "i8")
            file[group].create_dataset(name, data=values, compression=4, shuffle=True)
    assert_reads(f"{path}:{group}", dense)
    main(["info", str(path)])
    shown = capsys.readouterr().out
    assert f"{matrix.nnz} entries in compressed columns" in shown
    assert "features by barcodes" in shown and "indptr" not in shown


@pytest.mark.parametrize("seed", range(12))
def test_the_files_of_scipy(seed, tmp_path):
    dense, matrix = drawn(seed, ["csr", "csc", "coo"])
    scipy.sparse.save_npz(path := tmp_path / "a.npz", matrix, compressed=seed % 2)
    assert_reads(str(path), dense)
    assert ct.open(f"{path}:data").shape == matrix.data.shape


def test_other_archives_are_refused_and_never_unpickled(tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.eye_array(3))
    with pytest.raises(ValueError, match="a.npz .* format 'dia'.*tocsr"):
        ct.open(tmp_path / "a.npz")
    np.savez(tmp_path / "b.npz", format=np.array("csr", object), shape=[1, 1], data=[1])
    with pytest.raises(OSError, match="b.npz:format.*allow_pickle"):
        ct.open(tmp_path / "b.npz")


@pytest.mark.parametrize(
    "symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"]
)
@pytest.mark.parametrize("form", ["coo", "csc", "dense", "pattern"])
def test_matrix_market(form, symmetry, tmp_path):
    dtype = {"hermitian": "c16", "symmetric": "i8"}.get(symmetry, "f8")
    dense = random_dense(np.random.default_rng(0), (9, 9), dtype)
    dense = dense[:, :6] / 3 if symmetry == "general" else dense
    if symmetry != "general":
        dense = dense + dense.conj().T * (-1 if "skew" in symmetry else 1)
    options = {"symmetry": symmetry, "comment": "a\nb"}
    if form == "pattern":
        dense, options = (dense != 0) * 1.0, {"field": "pattern"}
    matrix = dense if form == "dense" else scipy.sparse.coo_array(dense)
    scipy.io.mmwrite(
        path := tmp_path / "a.mtx",
        matrix.tocsc() if form == "csc" else matrix,
        **options,
    )
    assert_reads(str(path), dense)
    windows = b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n")
    (tmp_path / "a.mtx.gz").write_bytes(gzip.compress(windows))
    assert_reads(f"{path}.gz", dense)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("2 2 2\n1 1 1,5\n2 2 1", "line 3 is '1 1 1,5'"),
        ("2 2 2\n1 1 1\n2 2", "line 4 is '2 2'"),
        ("2 2 2\n1 1 1\n2 2 1 7", "line 4 is '2 2 1 7'"),
        ("2 2 2\n1 1 1\n0 2 1", "line 4 has the row index 0"),
        ("2 2 2\n1 3 1\n1 2 1", "line 3 has the column index 3"),
        ("2 2 2\n1 1 1", "truncated, with 1 of its 2"),
        ("2 2 1\n1 1 1\n2 2 1", "line 4 follows the last"),
        ("2 2 1.5\n1 1 1", "sizes|header"),
        ("2;2;1\n1;1;1", "sizes|header"),
    ],
)
def test_bad_text_is_refused(lines, cause, tmp_path):
    path = tmp_path / "a.mtx"
    path.write_text(f"%%MatrixMarket matrix coordinate real general\n{lines}\n")
    with pytest.raises(ValueError, match=f"a.mtx .*({cause})"):
        ct.compute(ct.open(path).sum())


def test_coordinates_are_sorted_through_a_file_and_follow_changes(monkeypatch):
    monkeypatch.setattr(spools, "IN_MEMORY_BYTES", 2**10)
    rng = np.random.default_rng(0)
    places = rng.integers(0, 70_000, (2, 150_000))
    matrix = scipy.sparse.coo_array((rng.random(150_000), places), (70_000, 70_000))
    vector, x = rng.random(70_000), ct.asarray(matrix)
    np.testing.assert_allclose(ct.compute(x @ vector), matrix @ vector)
    matrix.data[5] = 100
    np.testing.assert_allclose(ct.compute(x @ vector), matrix @ vector)


@pytest.mark.parametrize(
    ("shape", "form"),
    [((9,), "csr"), ((9,), "coo"), ((3, 4, 5), "coo"), ((0, 3), "csc")],
)
def test_arrays_that_are_no_ordinary_matrix(shape, form):
    rng = np.random.default_rng(0)
    dense = rng.random(shape) * (rng.random(shape) < 0.5)
    x = ct.asarray(scipy.sparse.coo_array(dense).asformat(form))
    vector = rng.random(shape[-1])
    np.testing.assert_allclose(ct.compute(x @ vector), dense @ vector)
    np.testing.assert_array_equal(
        ct.compute(x[1:, ...][..., 2:] * 2), dense[1:, ...][..., 2:] * 2
    )


def test_offsets_and_indices_beyond_32_bits(tmp_path):
    """The first row's entries are never written, and so take no room in the file."""
    far, width = 2**32 + 5, 2**33
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": (3, width)})
        group["indptr"] = [0, far, far + 2, far + 3]
        for name, last in ("indices", [width - 1, 4, 2**32]), ("data", [1, 2, 3]):
            group.create_dataset(name, (far + 3,), "i8", chunks=(2**12,))[far:] = last
    x = ct.open(f"{path}:X")[1:]
    assert ct.compute(x[:, [width - 1, 2**32, 4]]).tolist() == [[1, 0, 2], [0, 3, 0]]


def damaged(rng, matrix):
    """Spoil one offset or index, and tell whether the matrix is still a valid one."""
    name = rng.choice(["indptr", "indices"])
    values = getattr(matrix, name).astype(rng.choice(["i4", "i8", "u8"]))
    limits, width = np.iinfo(values.dtype), matrix.shape[matrix.format == "csr"]
    bad = [limits.min, limits.max, limits.max // 2 + 1, width, matrix.nnz + 1, 0, 1]
    if rng.random() < 0.1:
        values = values[:-1] if rng.random() < 0.5 else values.astype(float)
        setattr(matrix, name, values)
        return False
    values[rng.integers(len(values))] = bad[rng.integers(len(bad))]
    setattr(matrix, name, values)
    starts, indices = matrix.indptr.tolist(), matrix.indices.tolist()
    in_order = starts == sorted(starts) and (starts[0], starts[-1]) == (0, len(indices))
    return in_order and 0 <= min(indices) <= max(indices) < width


@pytest.mark.parametrize("seed", range(40))
def test_damaged_offsets_and_indices(seed, tmp_path):
    rng = np.random.default_rng(seed)
    matrix = drawn(seed, dtypes=["f4", "f8", "i4"])[1]
    is_valid = damaged(rng, matrix)
    path = write_group(tmp_path / "a.h5", matrix, chunks=(3,) if seed % 2 else None)
    program = [
        lambda x: x @ np.ones((x.shape[1], 3), "f4"),
        lambda x: x.T @ np.ones(x.shape[0]),
        lambda x: (x * x).sum(0),
        lambda x: x[::-1] + 1,
        lambda x: x.T * 1.0 @ x,
    ][seed % 5]
    if is_valid:
        arrays = matrix.data, matrix.indices.astype(int), matrix.indptr.astype(int)
        expected = program(type(matrix)(arrays, matrix.shape).toarray())
        np.testing.assert_array_equal(ct.compute(program(ct.open(path))), expected)
        return
    with pytest.raises(ValueError, match="a.h5:X is not a valid sparse matrix: "):
        ct.store(program(ct.open(path)), tmp_path / "out.npy")
    assert [x.name for x in tmp_path.iterdir()] == ["a.h5"]


@pytest.mark.parametrize("form", ["csr", "coo"])
def test_a_damaged_array_in_memory(form):
    matrix = scipy.sparse.eye_array(3, format=form)
    (matrix.indices if form == "csr" else matrix.col)[1] = -2
    with pytest.raises(ValueError, match="index:? -2"):
        ct.compute(ct.matmul(matrix, np.ones(3)))


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [("a.h5ad", "h5py", "anndata"), ("a.mtx", "scipy", "sparse")],
)
def test_a_missing_package_names_its_extra(name, package, extra, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(b"\x89HDF\r\n\x1a\n")
    for module in (package, "scipy.io"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {package}.*'{extra}'"):
        ct.open(tmp_path / name)
