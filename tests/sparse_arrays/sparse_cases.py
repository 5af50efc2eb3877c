"""Sparse matrices in all their stored forms, and the files that hold them."""

import h5py
import numpy as np
import scipy.sparse


def random_dense(rng, shape, dtype="f8", density=0.35):
    """Small whole numbers, so that sums are exact, with an empty row and column."""
    dtype = np.dtype(dtype)
    values = rng.integers(0 if dtype.kind in "ub" else -3, 4, shape).astype(dtype)
    if dtype.kind == "c":
        values += 1j * rng.integers(-1, 2, shape)
    values *= rng.random(shape) < density
    if min(shape) > 2:
        values[rng.integers(shape[0])] = values[:, rng.integers(shape[1])] = 0
    return values


def untidy(rng, dense, form, index="i4"):
    """Store a matrix unsorted, with some entries in two parts and some stored zeros."""
    rows, columns = np.nonzero((dense != 0) | (rng.random(dense.shape) < 0.05))
    values = dense[rows, columns]
    twice = np.flatnonzero(rng.random(len(values)) < 0.3)
    parts = values[twice] if dense.dtype == bool else np.ones(len(twice), dense.dtype)
    if dense.dtype != bool:
        values[twice] -= parts
    order = rng.permutation(len(values) + len(twice))
    rows, columns = (np.append(x, x[twice])[order] for x in (rows, columns))
    values = np.append(values, parts)[order]
    if form == "coo":
        return scipy.sparse.coo_array((values, (rows, columns)), dense.shape)
    lines, others = (rows, columns) if form == "csr" else (columns, rows)
    order = np.argsort(lines, kind="stable")
    starts = np.searchsorted(lines[order], np.arange(dense.shape[form == "csc"] + 1))
    matrix = getattr(scipy.sparse, f"{form}_array")(dense.shape, dtype=dense.dtype)
    matrix.data = values[order]
    matrix.indices, matrix.indptr = others[order].astype(index), starts.astype(index)
    return matrix


def write_group(path, matrix, **options):
    """Write a matrix as AnnData does, but with its arrays exactly as they are."""
    with h5py.File(path, "w") as file:
        group = file.create_group("X")
        group.attrs["encoding-type"] = f"{matrix.format}_matrix"
        group.attrs["shape"] = matrix.shape
        for name in ("data", "indices", "indptr"):
            group.create_dataset(name, data=getattr(matrix, name), **options)
    return f"{path}:X"
