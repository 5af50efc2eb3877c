"""How many workers to start, how large, and through which commands."""

from __future__ import annotations

import heapq
import shutil
from dataclasses import dataclass

import dask
from distributed.deploy.utils import nprocesses_nthreads
from distributed.system import MEMORY_LIMIT
from distributed.utils import get_ip, get_ip_interface

from contractile.scheduler_config import allocation, machine, slurm
from contractile.scheduler_config.thresholds import Thresholds

LOOPBACK = "127.0.0.1"

# Bytes set aside for the driver with its scheduler, and for each worker's nanny.
_DRIVER = 250_000_000
_NANNY = 80_000_000


@dataclass(frozen=True)
class Group:
    """Describes workers of one size.

    Each launcher runs ``nannies`` workers. ``prefix`` is the command, such as srun,
    that starts the launchers.
    """

    workers: int
    threads: int
    memory_limit: int
    nannies: int
    prefix: tuple[str, ...] = ()


@dataclass(frozen=True)
class Arrangement:
    """A cluster to start, with its scheduler at ``host``."""

    groups: tuple[Group, ...]
    host: str = LOOPBACK
    across_machines: bool = False
    interface: str | None = None


def on_this_machine(
    workers: int | None, threads: int | None, budget: int | None
) -> Arrangement:
    """Share this process's cores and memory among worker processes."""
    workers, threads = _share_cores(machine.cores(), workers, threads)
    limit = _share_memory(machine.memory_limit(), workers)
    if budget is not None:
        limit = Thresholds.configured().limit_around(budget)
    return Arrangement((Group(workers, threads, min(limit, MEMORY_LIMIT), workers),))


def across_allocation(
    workers: int | None, threads: int | None, budget: int | None
) -> Arrangement:
    """Share the Slurm allocation among workers, each a task of a job step."""
    job = allocation.whole_job()
    if shutil.which("srun") is None:
        raise FileNotFoundError(
            "Slurm's srun, which starts the workers, is not in PATH"
        )
    shares = _share_nodes(job, workers, threads)
    nodes = slurm.nodes_of(job)
    # The tasks of a step are all of one size, so each size has a step of its own.
    alike: dict[tuple[int, int, int], list[str]] = {}
    for node, (count, size) in zip(nodes, shares, strict=True):
        if count:
            limit = _granted_limit(node, count, budget)
            alike.setdefault((count, size, limit), []).append(node.name)
    groups = tuple(
        Group(count * len(names), size, limit, 1, slurm.step(names, count, size))
        for (count, size, limit), names in alike.items()
    )
    if job.is_this_machine:
        return Arrangement(groups)
    interface = dask.config.get("contractile.interface", None)
    host = _own_address(nodes, interface)
    return Arrangement(groups, host, across_machines=True, interface=interface)


def _share_nodes(
    job: allocation.Allocation, workers: int | None, threads: int | None
) -> list[tuple[int, int]]:
    """Return the number of workers on each node, and the threads of each worker."""
    if threads and threads > max(job.cores):
        raise ValueError(
            f"a worker of {threads} threads needs as many cores, but the allocation "
            f"has at most {max(job.cores)} on a node: ask for fewer threads"
        )
    if workers is not None:
        counts = _deal(job.cores, workers, threads or 1)
        return [
            (count, min(cores, threads or cores // max(1, count)))
            for cores, count in zip(job.cores, counts, strict=True)
        ]
    return [
        _share_cores(cores, None, _threads_on(cores, threads, job.cores_per_task))
        for cores in job.cores
    ]


def _threads_on(cores: int, asked: int | None, per_task: int | None) -> int | None:
    if asked:
        return min(asked, cores)
    # Use the most threads, up to the job's cores per task, that leave no core idle.
    return per_task and max(n for n in range(1, per_task + 1) if cores % n == 0)


def _deal(cores: tuple[int, ...], workers: int, threads: int) -> list[int]:
    """Count each node's workers: one each, largest node first, then by cores."""
    seats = [
        (before > 0, -size / (before + 1), node)
        for node, size in enumerate(cores)
        for before in range(max(1, size // threads))
    ]
    if workers > len(seats):
        raise ValueError(
            f"{workers} workers of {threads} threads need {workers * threads} cores, "
            f"but the allocation's nodes have {sum(cores)}, with room for "
            f"{len(seats)} such workers: ask for fewer workers or threads"
        )
    counts = [0] * len(cores)
    for *_, node in heapq.nsmallest(workers, seats):
        counts[node] += 1
    return counts


def _share_cores(
    cores: int, workers: int | None, threads: int | None
) -> tuple[int, int]:
    if workers is None:
        workers = cores // threads if threads else nprocesses_nthreads(cores)[0]
    workers = max(1, workers)
    return workers, threads or max(1, cores // workers)


def _share_memory(total: int, workers: int) -> int:
    return max(total - _DRIVER - workers * _NANNY, total // 2) // workers


def _granted_limit(node: slurm.Node, workers: int, budget: int | None) -> int:
    # Slurm kills a job that outgrows its memory, so the limit cannot follow the budget.
    share = _share_memory(node.memory, workers)
    most = Thresholds.configured().most_within(share)
    if budget is not None and budget > most:
        raise ValueError(
            f"a budget of {budget / 1e6:,.0f} MB does not fit the allocation, which "
            f"leaves each worker on {node.name} {most / 1e6:,.0f} MB: lower the "
            "budget, start fewer workers or ask Slurm for more memory"
        )
    return share


def _own_address(nodes: list[slurm.Node], interface: str | None) -> str:
    """Return this machine's address on the network that leads to the job's nodes.

    The host name will not do: on many systems it resolves to loopback.
    """
    if interface:
        return str(get_ip_interface(interface))
    addresses = (str(get_ip(node.name)) for node in reversed(nodes))
    return next((ip for ip in addresses if not ip.startswith("127.")), LOOPBACK)
