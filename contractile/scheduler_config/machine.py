"""The cores and memory that this process may use on this machine."""

from __future__ import annotations

import functools

import psutil
from dask.system import cpu_count

from contractile.scheduler_config import allocation, cgroups


def cores() -> int:
    """The cores allowed by affinity, control groups and the Slurm allocation."""
    return _least(_system_cores(), allocation.own_cores())


def memory_limit() -> int:
    """The bytes allowed by the machine, control groups and the Slurm allocation."""
    return _least(_system_memory(), allocation.own_memory())


def available_memory() -> int:
    """The bytes that this process could still allocate now."""
    process = psutil.Process()
    used = process.memory_info()
    left = _least(
        psutil.virtual_memory().available,
        memory_limit() - used.rss,
        cgroups.memory_left(),
    )
    if hasattr(psutil, "RLIMIT_AS"):  # Some batch systems limit with `ulimit -v`.
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            left = min(left, address_space - used.vms)
    return max(0, left)


@functools.cache
def _system_cores() -> int:
    return _least(cpu_count(), cgroups.cores())


@functools.cache
def _system_memory() -> int:
    return _least(psutil.virtual_memory().total, cgroups.memory_limit())


def _least(known: int, *limits: int | None) -> int:
    return min([known, *(limit for limit in limits if limit is not None)])
