"""The machine's limits: the BLAS peak and the copy bandwidth, on all cores."""

from __future__ import annotations

import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits


@cache
def flops_per_second(dtype: str) -> float:
    """One product per core, which is as fast as BLAS gets."""
    n = 1536
    jobs = [np.ones((3, n, n), dtype) for _ in range(CPU_COUNT)]
    with threadpool_limits(1, user_api="blas"):
        seconds = _best(lambda job: np.matmul(job[0], job[1], out=job[2]), jobs)
    return CPU_COUNT * 2 * n**3 / seconds


@cache
def bytes_per_second() -> float:
    """Bytes read plus bytes written, far outside the caches."""
    jobs = [np.ones((2, 2**25 // CPU_COUNT)) for _ in range(CPU_COUNT)]
    seconds = _best(lambda job: np.copyto(job[1], job[0]), jobs)
    return sum(job.nbytes for job in jobs) / seconds


def _best(work, jobs: list[np.ndarray]) -> float:
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        return min(timeit.repeat(lambda: list(pool.map(work, jobs)), number=1))


def share(flops: float, nbytes: int, dtype: str, seconds: float) -> dict[str, object]:
    """How near ``seconds`` is to the tighter of the two limits."""
    # Small integers can go through float32, so that is their limit too.
    peak = flops_per_second("float64" if dtype == "float64" else "float32")
    least, limit = max((flops / peak, "BLAS"), (nbytes / bytes_per_second(), "copy"))
    return {"% of limit": round(100 * least / seconds), "limit": limit}


def summary() -> dict[str, float]:
    return {
        "BLAS peak, float32 GFLOP/s": flops_per_second("float32") / 1e9,
        "BLAS peak, float64 GFLOP/s": flops_per_second("float64") / 1e9,
        "copy bandwidth, GB/s": bytes_per_second() / 1e9,
    }
