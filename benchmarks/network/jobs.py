"""The jobs: their data, our program and Dask's, the answer and the least traffic.

A job's ``base`` is the URL of the folder that holds its inputs. Dask's programs are
written to move few bytes in few tasks, with one block for each worker.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

import contractile as ct
from benchmarks.cases import random

_ROWS, _COLUMNS, _CHUNK_ROWS = 240_000, 128, 1500
_QUERIES, _NEIGHBOURS = 100, 10
_SIDE, _CHUNKS_A_SIDE = 2560, 8
_ORBITALS = 64
_SVD_ROWS, _SVD_COLUMNS, _SVD_CHUNK_ROWS, _COMPONENTS = 32_000, 1024, 200, 10
_TOLERANCE = 1e-4

Inputs = dict[str, np.ndarray]


class Job(NamedTuple):
    inputs: Callable[[float], dict[str, tuple[np.ndarray, tuple[int, ...]]]]
    """Takes a scale, and gives the values and the chunks of each input."""
    ours: Callable[[str], Any]
    """Takes the base, and gives a lazy array."""
    dask: Callable[[str, int], Any]
    """Takes the number of workers too."""
    answer: Callable[[Inputs], np.ndarray]
    least_bytes: Callable[[int, int], float]
    """Takes the bytes of the largest input and the number of workers. Gives the bytes
    that the busiest link must carry one after another, as the README derives them."""
    chunks: Callable[[int], tuple[int, ...]] | None = None
    """If the result goes to the store, gives our chunks for the length of its sides."""


def _open(base: str, name: str) -> Any:
    return ct.open(f"{base}/{name}.zarr")


def _rows_by_dask(base: str, name: str, blocks: int) -> Any:
    """Open an array in about so many blocks, each a run of whole chunks."""
    import zarr

    stored = zarr.open_array(f"{base}/{name}.zarr", mode="r")
    rows = math.ceil(stored.cdata_shape[0] / blocks) * stored.chunks[0]
    return da.from_zarr(stored, chunks=(rows, *stored.shape[1:]), inline_array=True)


def _share(nbytes: int, workers: int) -> float:
    return nbytes / workers


def _points(scale: float) -> dict[str, Any]:
    points = random((round(_ROWS * scale), _COLUMNS), "f4") + 1
    return {"points": (points, (math.ceil(_CHUNK_ROWS * min(1, scale)), _COLUMNS))}


def _covariance(base: str) -> Any:
    x = _open(base, "points")
    centred = x - x.mean(0)
    return centred.T @ centred / (len(x) - 1)


def _covariance_by_dask(base: str, workers: int) -> Any:
    x = _rows_by_dask(base, "points", workers)
    centred = x - x.mean(0, split_every=workers + 1)
    return _gram_by_dask(centred) / (len(x) - 1)


def _gram_by_dask(x: Any) -> Any:
    shape = 1, x.shape[1], x.shape[1]
    grams = x.map_blocks(_gram, new_axis=2, chunks=shape, dtype=x.dtype)
    return grams.sum(0, split_every=x.npartitions + 1)


def _gram(block: np.ndarray) -> np.ndarray:
    return (block.T @ block)[None]


def _queries() -> np.ndarray:
    return np.random.default_rng(0).random((_QUERIES, _COLUMNS), np.float32) + 0.5


def _distances(points: Any) -> Any:
    """Return the squares of the distances from each query, less its own square."""
    return (points**2).sum(1) - 2 * _queries() @ points.T


def _nearest(points: Any) -> Any:
    return _distances(points).argtopk(-_NEIGHBOURS, axis=1)


def _nearest_by_dask(base: str, workers: int) -> Any:
    points = _rows_by_dask(base, "points", workers)
    squares = points.map_blocks(
        lambda x: _distances(x).T,
        chunks=(points.chunks[0], _QUERIES),
        meta=points._meta,
    )
    return squares.argtopk(-_NEIGHBOURS, axis=0, split_every=workers + 1).T


def _factors(scale: float) -> dict[str, Any]:
    chunk = round(_SIDE / _CHUNKS_A_SIDE * scale**0.5)
    side = chunk * _CHUNKS_A_SIDE
    return {name: (random((side, side), "f4"), (chunk, chunk)) for name in "ab"}


def _product_by_dask(base: str, workers: int) -> Any:
    """Give each worker one tile, whose task reads a strip of each factor."""
    import zarr

    a, b = (zarr.open_array(f"{base}/{name}.zarr", mode="r") for name in "ab")
    down = 2 ** (workers.bit_length() // 2)
    rows, columns = a.shape[0] // down, b.shape[1] // max(1, workers // down)
    tiles = da.empty(a.shape, dtype=a.dtype, chunks=(rows, columns))

    def multiply(block_info: Any) -> np.ndarray:
        rows, columns = (slice(*x) for x in block_info[None]["array-location"])
        return a[rows] @ b[:, columns]

    return da.map_blocks(multiply, chunks=tiles.chunks, meta=tiles._meta)


def _least_of_product(nbytes: int, workers: int) -> float:
    return nbytes * (3 / workers ** (2 / 3) - 1 / workers)


def _integrals(scale: float) -> dict[str, Any]:
    n = round(_ORBITALS * scale**0.25)
    return {"integrals": (random((n, n, n, n), "f4"), (1, n, n, n))}


def _coefficients(n: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((n, n), np.float32)


def _transformed(integrals: Any, einsum: Callable[..., Any] = ct.einsum) -> Any:
    c = _coefficients(len(integrals))
    return einsum("pqrs,pi,qj,rk,sl->ijkl", integrals, c, c, c, c, optimize=True)


def _transformed_by_dask(base: str, workers: int) -> Any:
    """Transform three indices, exchange the blocks, and transform the fourth."""
    x = _rows_by_dask(base, "integrals", workers)
    c = _coefficients(len(x))

    def einsum(block: np.ndarray, equation: str) -> np.ndarray:
        return np.einsum(equation, block, *[c] * equation.count(","), optimize=True)

    x = x.map_blocks(einsum, "pqrs,qj,rk,sl->pjkl", meta=x._meta)
    x = x.rechunk((-1, x.chunks[0], -1, -1), threshold=workers, method="tasks")
    return x.map_blocks(einsum, "pjkl,pi->ijkl", meta=x._meta)


def _least_of_transform(nbytes: int, workers: int) -> float:
    if workers == 1:
        return 2 * nbytes
    return nbytes / workers * (2 + (workers - 1) / workers)


def _samples(scale: float) -> dict[str, Any]:
    """Make ten components of falling weight, in noise."""
    rows, rng = round(_SVD_ROWS * scale), np.random.default_rng(0)
    scores = rng.standard_normal((rows, _COMPONENTS), np.float32)
    loadings = rng.standard_normal((_COMPONENTS, _SVD_COLUMNS), np.float32)
    weights = np.geomspace(1, 0.2, _COMPONENTS, dtype=np.float32)
    values = scores * weights @ loadings
    values += rng.standard_normal(values.shape, np.float32)
    chunk = math.ceil(_SVD_CHUNK_ROWS * min(1, scale))
    return {"samples": (values, (chunk, _SVD_COLUMNS))}


def _components(base: str) -> Any:
    x = _open(base, "samples")
    _, s, vt = ct.linalg.truncated_svd(x, _COMPONENTS, tol=_TOLERANCE)
    return s[:, None] * vt


def _components_by_dask(base: str, workers: int) -> Any:
    (x,) = dask.persist(_rows_by_dask(base, "samples", workers))
    _, s, vt = da.linalg.svd_compressed(x, _COMPONENTS, n_power_iter=2, seed=0)
    return s[:, None] * vt


def _exact_components(inputs: Inputs) -> np.ndarray:
    x = inputs["samples"].astype(float)
    squares, vectors = np.linalg.eigh(x.T @ x)
    return (vectors * np.sqrt(squares.clip(0))).T[: -_COMPONENTS - 1 : -1]


def _nearest_exactly(inputs: Inputs) -> np.ndarray:
    squares = _distances(inputs["points"].astype(float))
    return np.argpartition(squares, range(_NEIGHBOURS), axis=1)[:, :_NEIGHBOURS]


def check(name: str, result: np.ndarray, answer: np.ndarray) -> None:
    assert result.shape == answer.shape, f"the shape is {result.shape}"
    if name == "search":  # Rounding may swap neighbours that are as good as tied.
        error = np.mean(np.sort(result) != np.sort(answer))
        assert error <= 0.01, f"{error:.0%} of the neighbours are wrong"
    elif name == "svd":  # A row is a value times a vector, which may have either sign.
        values, exact = (np.linalg.norm(x, axis=1) for x in (result, answer))
        np.testing.assert_allclose(values, exact, _TOLERANCE)
        cosines = abs((result * answer).sum(1)) / (values * exact)
        np.testing.assert_allclose(cosines, 1, 10 * _TOLERANCE)
    else:
        np.testing.assert_allclose(result, answer, 0, _TOLERANCE * abs(answer).max())


JOBS = {
    "covariance": Job(
        _points,
        _covariance,
        _covariance_by_dask,
        lambda inputs: np.cov(inputs["points"], rowvar=False),
        _share,
    ),
    "search": Job(
        _points,
        lambda base: _nearest(_open(base, "points")),
        _nearest_by_dask,
        _nearest_exactly,
        _share,
    ),
    "product": Job(
        _factors,
        lambda base: _open(base, "a") @ _open(base, "b"),
        _product_by_dask,
        lambda inputs: inputs["a"] @ inputs["b"],
        _least_of_product,
        lambda n: (n // _CHUNKS_A_SIDE,) * 2,
    ),
    "transform": Job(
        _integrals,
        lambda base: _transformed(_open(base, "integrals")),
        _transformed_by_dask,
        lambda inputs: _transformed(inputs["integrals"], np.einsum),
        _least_of_transform,
        lambda n: (n, math.ceil(n / 16), n, n),
    ),
    "svd": Job(_samples, _components, _components_by_dask, _exact_components, _share),
}
