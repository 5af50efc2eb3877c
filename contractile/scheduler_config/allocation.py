"""The cores and memory that Slurm granted, read from its environment variables."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

MEBIBYTE = 2**20  # Slurm's unit of memory


@dataclass(frozen=True)
class Allocation:
    """Describes a Slurm job. ``cores`` has a count for each node of ``node_list``."""

    id: str
    node_list: str
    cores: tuple[int, ...]
    cores_per_task: int | None
    is_this_machine: bool


def whole_job() -> Allocation:
    """Return the allocation that this process runs in."""
    node_list = os.environ.get("SLURM_JOB_NODELIST")
    # "16(x2),8" stands for two nodes of 16 cores and one of 8.
    groups = re.findall(
        r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", "")
    )
    if not (node_list and groups and "SLURM_JOB_ID" in os.environ):
        raise ValueError(
            "this is not a Slurm allocation (SLURM_JOB_ID, SLURM_JOB_NODELIST or "
            "SLURM_JOB_CPUS_PER_NODE is not set): run it under sbatch or salloc"
        )
    return Allocation(
        id=os.environ["SLURM_JOB_ID"],
        node_list=node_list,
        cores=tuple(int(n) for n, repeats in groups for _ in range(int(repeats or 1))),
        cores_per_task=_number("SLURM_CPUS_PER_TASK"),
        is_this_machine=node_list == os.environ.get("SLURMD_NODENAME"),
    )


def node_memory(cores: int) -> int | None:
    """Return the bytes granted with ``cores`` cores of a node, or None if unknown."""
    if per_core := _number("SLURM_MEM_PER_CPU"):
        return per_core * cores * MEBIBYTE
    if per_node := _number("SLURM_MEM_PER_NODE"):
        return per_node * MEBIBYTE
    return None


def own_cores() -> int | None:
    """Return the cores granted to this process, or None outside Slurm."""
    if per_task := _number("SLURM_CPUS_PER_TASK"):
        return per_task
    on_node = _number("SLURM_CPUS_ON_NODE")
    return on_node and max(1, on_node // _tasks_on_node())


def own_memory() -> int | None:
    """Return the bytes granted to this process, or None outside Slurm."""
    granted = node_memory(_number("SLURM_CPUS_ON_NODE") or own_cores() or 1)
    return granted and granted // _tasks_on_node()


def _tasks_on_node() -> int:
    """Return the most copies of this program that srun started on one node."""
    counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE")
    return max(map(int, re.findall(r"(?:^|,)(\d+)", counts))) if counts else 1


def _number(variable: str) -> int | None:
    """Read a positive integer, or None. Slurm writes 0 for "all the node has"."""
    text = os.environ.get(variable, "")
    return (int(text) or None) if text.isdigit() else None
