"""How many workers to start, how large, and through which command."""

from __future__ import annotations

import math
import shutil
import subprocess
from dataclasses import dataclass

import dask
from distributed.deploy.utils import nprocesses_nthreads
from distributed.system import MEMORY_LIMIT
from distributed.utils import get_ip, get_ip_interface

from contractile.scheduler_config import allocation, machine
from contractile.scheduler_config.resources import IDLE_WORKER, limit_around

LOOPBACK = "127.0.0.1"

# The driver and scheduler, and each worker's nanny, live in the same memory.
_DRIVER = 250_000_000
_NANNY = 80_000_000


@dataclass(frozen=True)
class Layout:
    """A cluster to start. ``prefix`` runs a launcher of ``nannies`` workers."""

    workers: int
    threads: int
    memory_limit: int
    nannies: int
    host: str = LOOPBACK
    across_machines: bool = False
    interface: str | None = None
    prefix: tuple[str, ...] = ()


def on_this_machine(
    workers: int | None, threads: int | None, budget: int | None
) -> Layout:
    """Share this process's cores and memory among worker processes."""
    workers, threads = _share_cores(machine.cores(), workers, threads)
    limit = _share_memory(machine.memory_limit(), workers)
    if budget is not None:
        limit = limit_around(budget)
    return Layout(workers, threads, min(limit, MEMORY_LIMIT), nannies=workers)


def across_allocation(
    workers: int | None, threads: int | None, budget: int | None
) -> Layout:
    """Share the Slurm allocation among workers, each a task of one job step."""
    job = allocation.whole_job()
    if shutil.which("srun") is None:
        raise FileNotFoundError(
            "Slurm's srun, which starts the workers, is not in PATH"
        )
    if workers is None and threads is None:
        threads = job.cores_per_task
    on_node, threads = _share_cores(
        job.cores, workers and math.ceil(workers / job.nodes), threads
    )
    if on_node * threads > job.cores:
        raise ValueError(
            f"{on_node} workers of {threads} threads on a node need "
            f"{on_node * threads} cores, but the allocation has {job.cores} on each: "
            "ask for fewer workers or threads"
        )
    workers = workers or on_node * job.nodes
    granted = allocation.node_memory(on_node * threads) or machine.memory_limit()
    interface = dask.config.get("contractile.interface", None)
    return Layout(
        workers,
        threads,
        _granted_limit(_share_memory(granted, on_node), budget),
        nannies=1,
        host=LOOPBACK if job.is_this_machine else _own_address(job, interface),
        across_machines=not job.is_this_machine,
        interface=None if job.is_this_machine else interface,
        prefix=_srun(min(job.nodes, workers), workers, on_node, threads),
    )


def _share_cores(
    cores: int, workers: int | None, threads: int | None
) -> tuple[int, int]:
    if workers is None:
        workers = cores // threads if threads else nprocesses_nthreads(cores)[0]
    workers = max(1, workers)
    return workers, threads or max(1, cores // workers)


def _share_memory(total: int, workers: int) -> int:
    return max(total - _DRIVER - workers * _NANNY, total // 2) // workers


def _granted_limit(share: int, budget: int | None) -> int:
    # Slurm kills a job that outgrows its memory, and Dask pauses at 80% of a limit.
    most = int(share * 0.8) - IDLE_WORKER
    if budget is not None and budget > most:
        raise ValueError(
            f"a budget of {budget / 1e6:,.0f} MB does not fit the allocation, which "
            f"leaves each worker {max(0, most) / 1e6:,.0f} MB: lower the budget, start "
            "fewer workers or ask Slurm for more memory"
        )
    return share


def _srun(nodes: int, workers: int, on_node: int, threads: int) -> tuple[str, ...]:
    return (
        "srun",
        "--job-name=contractile-workers",
        f"--nodes={nodes}",
        f"--ntasks={workers}",
        f"--ntasks-per-node={on_node}",
        f"--cpus-per-task={threads}",
        "--distribution=cyclic",
        "--overlap",  # The driver may itself be a step that holds these cores.
        "--mpi=none",
        "--export=ALL",  # Settings and keys travel in the environment.
        "--input=all",  # Standard input is every worker's lifeline.
        # Dask survives the loss of a worker or node, so Slurm must not end the rest.
        "--kill-on-bad-exit=0",
        "--wait=0",
        "--no-kill",
        "--quiet",
    )


def _own_address(job: allocation.Allocation, interface: str | None) -> str:
    """This machine's address on the network that leads to the job's nodes.

    Its own name will not do: on many systems that resolves to loopback.
    """
    if interface:
        return str(get_ip_interface(interface))
    listing = subprocess.run(
        ["scontrol", "show", "hostnames", job.node_list],
        capture_output=True,
        text=True,
        check=False,
    )
    if listing.returncode:
        raise OSError(f"cannot list the job's nodes: {listing.stderr.strip()}")
    addresses = (str(get_ip(node)) for node in reversed(listing.stdout.split()))
    return next((ip for ip in addresses if not ip.startswith("127.")), LOOPBACK)
