"""The cores and memory that this process may use on this machine."""

from __future__ import annotations

import functools

import psutil
from dask.system import cpu_count

from contractile.scheduler_config import allocation
from contractile.system import cgroups
from contractile.system.memory import address_space_left


def cores() -> int:
    """Return the cores allowed by affinity, control groups and Slurm."""
    return _least(_system_cores(), allocation.own_cores())


def memory_limit() -> int:
    """Return the bytes allowed by the machine, control groups and Slurm."""
    return _least(_system_memory(), allocation.own_memory())


def available_memory() -> int:
    """Return the bytes that this process could still allocate now."""
    left = _least(
        psutil.virtual_memory().available,
        memory_limit() - psutil.Process().memory_info().rss,
        cgroups.memory_left(),
        address_space_left(),
    )
    return max(0, left)


@functools.cache
def _system_cores() -> int:
    return _least(cpu_count(), cgroups.cores())


@functools.cache
def _system_memory() -> int:
    return _least(psutil.virtual_memory().total, cgroups.memory_limit())


def _least(known: int, *limits: int | None) -> int:
    return min([known, *(limit for limit in limits if limit is not None)])
