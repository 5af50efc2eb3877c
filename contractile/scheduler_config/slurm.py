"""Slurm's commands: what a job holds on each node, and how to start a step there."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from contractile.scheduler_config import allocation

# srun also reads most of its options from the environment, where sbatch, salloc and an
# outer srun leave theirs. This matches the prefixes of the variables that shape a step.
# The others are kept: they identify the job, its container or a site's folders.
_STEP_SETTINGS = re.compile(
    r"""
    SRUN_(?!CONTAINER) | SLURM_(?:
        CPU_BIND | MEM_BIND | HINT | DIST | HOSTFILE | ARBITRARY_NODELIST
      | NNODES | NTASKS | NPROCS | CPUS_PER_ | MEM_PER_ | THREADS_PER_CORE
      | NCORES_PER_ | NSOCKETS_PER_ | CORE_SPEC | THREAD_SPEC | CONSTRAINT
      | SPREAD_JOB | USE_MIN_NODES | EXACT | EXCLUSIVE | OVERCOMMIT
      | GPU | GRES | STEP_GRES | TRES_ | RESV_PORTS
      | STD(?:IN|OUT|ERR)MODE | LABELIO | UNBUFFEREDIO | PTY_ | DEBUG$
      | IMMEDIATE | DEPENDENCY | TIMELIMIT | SIGNAL
      | BCAST | SEND_LIBS | SRUN_MULTI | REMOTE_CWD | WORKING_DIR
    )
    """,
    re.VERBOSE,
)

_TELL_MEMORY = (
    "import os; from contractile.scheduler_config.machine import memory_limit; "
    "print('memory', os.environ['SLURMD_NODENAME'], memory_limit())"
)


@dataclass(frozen=True)
class Node:
    """The cores and bytes that a job holds on one node."""

    name: str
    cores: int
    memory: int


def nodes_of(job: allocation.Allocation) -> list[Node]:
    """List the job's nodes, with the cores and memory that it holds on each."""
    stated = allocation.node_memory(job.cores[0])
    if job.is_this_machine and stated and "SLURM_STEP_ID" not in os.environ:
        # A batch script on one node has all of this in its environment.
        return [Node(job.node_list, job.cores[0], stated)]
    names = _names(job.node_list)
    granted = _granted_memory(job.id)
    memory = {
        name: granted.get(name) or allocation.node_memory(cores) or 0
        for name, cores in zip(names, job.cores, strict=True)
    }
    if unknown := [name for name in names if not memory[name]]:
        memory |= _own_memory(unknown)
    return [Node(x, n, memory[x]) for x, n in zip(names, job.cores, strict=True)]


def step(names: Sequence[str], on_node: int, threads: int) -> tuple[str, ...]:
    """Build the srun command that runs ``on_node`` copies of a program per node."""
    return (
        "srun",
        "--job-name=contractile-workers",
        f"--nodelist={','.join(names)}",
        f"--nodes={len(names)}",
        f"--ntasks={len(names) * on_node}",
        f"--ntasks-per-node={on_node}",
        f"--cpus-per-task={threads}",
        "--mem=0",  # For a step, this means all that the job holds on the node.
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


def step_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without the settings meant for another job step."""
    return {k: v for k, v in environment.items() if not _STEP_SETTINGS.match(k)}


def import_path() -> dict[str, str]:
    """Return the PYTHONPATH that lets another Python import what this one does."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def _granted_memory(job_id: str) -> dict[str, int]:
    """Ask scontrol for the job's bytes on each node: 0 if Slurm counts no memory.

    The environment has no figure after ``--mem=0``, and under srun has the step's.
    """
    listing = _run("scontrol", "--details", "--oneliner", "show", "job", job_id)
    # The last job of a job array has the array's id, for which scontrol lists them all.
    own = [x for x in listing.stdout.splitlines() if x.startswith(f"JobId={job_id} ")]
    shares = re.findall(r" Nodes=(\S+) CPU_IDs=\S+ Mem=(\d+)", "".join(own))
    mebibytes: dict[int, list[str]] = {}
    for node_list, size in shares:
        mebibytes.setdefault(int(size), []).append(node_list)
    return {
        name: size * allocation.MEBIBYTE
        for size, lists in mebibytes.items()
        for name in _names(",".join(lists))
    }


def _own_memory(names: list[str]) -> dict[str, int]:
    """Ask the nodes what their hardware and control groups allow."""
    done = _run(*step(names, 1, 1), sys.executable, "-P", "-c", _TELL_MEMORY)
    told = dict(re.findall(r"^memory (\S+) (\d+)$", done.stdout, re.MULTILINE))
    if silent := [name for name in names if name not in told]:
        raise OSError(
            f"cannot find the memory of {', '.join(silent)}: {done.stderr.strip()}"
        )
    return {name: int(told[name]) for name in names}


def _names(node_list: str) -> list[str]:
    listing = _run("scontrol", "show", "hostnames", node_list)
    if listing.returncode:
        raise OSError(f"cannot list the job's nodes: {listing.stderr.strip()}")
    return listing.stdout.split()


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        env=step_environment(os.environ) | import_path(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
