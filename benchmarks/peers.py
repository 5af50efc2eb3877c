"""Each peer's reasonable ways to compute a case."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import opt_einsum
from threadpoolctl import threadpool_limits

from benchmarks.cases import Case
from benchmarks.measure import Side
from benchmarks.options import Options

# da.einsum forms every combination of blocks at once: on these it takes from 15 s to
# over 40 s, and many gigabytes.
TOO_SLOW_FOR_DA_EINSUM = ("bilinear", "ao2mo")
# With its default cap on intermediates, np.einsum falls back to a plain loop.
UNLIMITED = ("optimal", 2**62)


def in_memory(
    case: Case, arrays: list[np.ndarray], options: Options, c_order: bool = False
) -> Iterator[Side]:
    finish = np.ascontiguousarray if c_order else np.asarray
    for way in _numpy_ways(case):
        yield Side("numpy", lambda way=way: finish(way(*arrays)))
    if "torch" not in options.peers:
        return
    import torch

    tensors = [torch.from_numpy(array) for array in arrays]
    arrange = torch.Tensor.contiguous if c_order else torch.Tensor.detach
    for way in _torch_ways(case, torch):
        yield Side("torch", lambda way=way: arrange(way(*tensors)).numpy())


def compiled(case: Case, arrays: list[np.ndarray], options: Options) -> Iterator[Side]:
    """JAX, with its compiling and its copy of the operands done before, and TBLIS."""
    if "jax" in options.peers:
        import jax

        jax.config.update("jax_enable_x64", True)
        placed = jax.block_until_ready([jax.device_put(array) for array in arrays])
        einsum = jax.jit(partial(jax.numpy.einsum, case.equation, optimize="optimal"))
        function = einsum.lower(*placed).compile()
        yield Side("jax", lambda: np.asarray(function(*placed), order="C"))
    if "tblis" in options.peers:
        import pytblis

        path, _ = np.einsum_path(case.equation, *arrays, optimize=UNLIMITED)
        tblis = partial(pytblis.einsum, case.equation, *arrays, optimize=path)
        yield Side("tblis", lambda: np.asarray(tblis(), order="C"))


def _numpy_ways(case: Case) -> list[Callable[..., np.ndarray]]:
    if case.op in ("matmul", "cross"):
        return [getattr(np, case.op)]
    if case.same_operand:
        return [lambda a, b: a.T @ b]  # NumPy sees the symmetry and calls syrk.
    return [
        partial(np.einsum, case.equation, optimize=UNLIMITED),
        partial(opt_einsum.contract, case.equation),
    ]


def _torch_ways(case: Case, torch: Any) -> list[Callable[..., Any]]:
    if case.op == "matmul":
        return [torch.matmul]
    if case.op == "cross":
        return [torch.linalg.cross]
    ways: list[Callable[..., Any]] = [partial(torch.einsum, case.equation)]
    if case.op == "bilinear":
        ways.append(lambda a, w, b: torch.nn.functional.bilinear(a, b, w))
    return ways


def tuned_dask(case: Case, operands: list[da.Array]) -> Iterator[Side]:
    def run(way: Callable[..., da.Array]) -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=da.PerformanceWarning):
            result = way(*operands).compute()
        return result.astype(case.dtype, copy=False)  # Dask sums int32 in int64.

    for way in _dask_ways(case):
        yield Side("dask", on_one_blas_thread(partial(run, way)))


def on_one_blas_thread(run: Callable[[], Any]) -> Callable[[], Any]:
    def tuned() -> Any:
        with threadpool_limits(1, user_api="blas"):
            return run()

    return tuned


def _dask_ways(case: Case) -> list[Callable[..., da.Array]]:
    einsum = partial(da.einsum, case.equation, optimize=True)
    # For two matrices this is da.tensordot.
    pairwise = partial(opt_einsum.contract, case.equation, backend="dask")
    if case.op == "cross":
        return [partial(da.map_blocks, np.cross, dtype=case.dtype)]
    if case.op == "matmul":
        return [da.matmul, pairwise if len(case.shapes[0]) == 2 else einsum]
    if case.name in TOO_SLOW_FOR_DA_EINSUM:
        return [pairwise]
    if case.same_operand:
        return [lambda a, b: a.T @ b, pairwise, einsum]
    return [pairwise, einsum]
