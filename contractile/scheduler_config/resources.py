"""The workers, threads and memory budget that a plan may count on."""

from __future__ import annotations

import ipaddress
import math
from collections import Counter
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

import dask

from contractile.scheduler_config import machine
from contractile.scheduler_config.clients import active_client
from contractile.scheduler_config.sizes import parse_count, parse_memory
from contractile.scheduler_config.workers import assumed, traits_of
from contractile.system import processor

if TYPE_CHECKING:
    from distributed import Client

# The memory limit assumed for a worker that has not started and is not described.
_UNSEEN_WORKER_LIMIT = 2_000_000_000

# The workers to plan for on a cluster that may grow and has no known maximum.
_UNBOUNDED_WORKERS = 64

_SYNCHRONOUS = ("sync", "synchronous", "single-threaded")


@dataclass(frozen=True)
class Resources:
    """Describes the workers, threads and memory that a job runs on.

    ``threads`` and ``memory`` (the budget, in bytes) are those of one worker process.
    Where workers differ they are the most threads and the least memory, so that the
    tasks of any worker fit.

    ``avx512`` is whether every process that runs tasks is known to have AVX-512.

    ``on_demand`` of the ``workers`` start only if a cluster grows for the job. Cut
    the work for them, but do not count on their memory to hold anything.

    ``queued`` of the others have been asked for, and have not started yet.

    ``workers_compile`` is false if some worker is known not to run generated code.
    """

    workers: int
    threads: int
    memory: int
    hosts: int
    distributed: bool
    avx512: bool = False
    on_demand: int = 0
    workers_compile: bool = True
    queued: int = 0


class Imagined(NamedTuple):
    """Resources to plan for in place of those at hand, which fill in what is None.

    Each of the ``workers`` is taken to have a machine of its own.
    """

    workers: int | None = None
    threads: int | None = None

    @classmethod
    def checked(cls, caller: str, workers: object, threads: object) -> Imagined:
        return cls(
            parse_count(f"{caller}: workers", workers),
            parse_count(f"{caller}: threads", threads),
        )

    def instead_of(self, found: Resources) -> Resources:
        if count := self.workers:
            found = replace(found, on_demand=0, queued=0)
            found = replace(found, workers=count, hosts=count, distributed=True)
        return replace(found, threads=self.threads) if self.threads else found


AT_HAND = Imagined()


def find_resources(memory: int | str | None = None) -> Resources:
    """Return the resources of the active client's cluster, or of the local threads."""
    client = active_client()
    if client is None:
        return local_resources(memory)
    return _cluster_resources(client, chosen_budget(memory))


def local_resources(memory: int | str | None = None) -> Resources:
    return Resources(
        workers=1,
        threads=_local_threads(),
        memory=chosen_budget(memory) or machine.memory_limit() // 2,
        hosts=1,
        distributed=False,
        avx512=processor.has_avx512(),
    )


def chosen_budget(memory: int | str | None) -> int | None:
    """Return the budget that the user set, by argument or in Dask's configuration."""
    if memory is not None:
        return parse_memory(memory)
    setting = dask.config.get("contractile.memory", None)
    try:
        return None if setting is None else parse_memory(setting)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"contractile.memory in Dask's configuration: {error}"
        ) from None


def chosen_link_rate() -> int | None:
    """Return the bytes a second of a worker's link, if Dask's configuration has it."""
    setting = dask.config.get("contractile.link-rate", None)
    try:
        return None if setting is None else parse_memory(setting)
    except (TypeError, ValueError):
        raise ValueError(
            "contractile.link-rate in Dask's configuration must be a positive number "
            f"of bytes a second, such as '100MB' or 1.25e9, not {setting!r}"
        ) from None


def _local_threads() -> int:
    scheduler = dask.config.get("scheduler", None)
    if scheduler is dask.get or str(scheduler).lower() in _SYNCHRONOUS:
        return 1
    pool = scheduler if isinstance(scheduler, Executor) else dask.config.get("pool", 0)
    # Dask sizes its own work by this attribute of a pool.
    count = getattr(pool, "_max_workers", None) or dask.config.get("num_workers", None)
    return parse_count("num_workers", count or None) or machine.cores()


def _cluster_resources(client: Client, budget: int | None) -> Resources:
    info = client.scheduler_info(n_workers=-1)
    workers = list(info.get("workers", {}).values())
    traits = traits_of(client, info["workers"]) if workers else [assumed()]
    on_host = Counter(worker["host"] for worker in workers)
    if workers:
        threads = max(worker["nthreads"] for worker in workers)
        limits = [
            worker["memory_limit"] or own.host_memory // on_host[worker["host"]]
            for worker, own in zip(workers, traits, strict=True)
        ]
    else:
        threads, *limits = _expected_worker(client.cluster)
    budgets = (
        own.thresholds.budget_within(limit)
        for own, limit in zip(traits, limits, strict=True)
    )
    local = _is_local(info.get("address", ""))
    certain = max(info["n_workers"], len(getattr(client.cluster, "plan", ())))
    most = _most_workers(client.cluster, certain)
    if most == math.inf:
        most = machine.cores() // threads if local else _UNBOUNDED_WORKERS
    count = max(int(most), certain, 1)
    # Workers still to come may each start on another host.
    to_come = 0 if local else count - len(workers)
    return Resources(
        workers=count,
        threads=threads,
        memory=budget or min(budgets),
        hosts=max(len(on_host) + to_come, 2 if to_come else 1),
        distributed=True,
        avx512=all(own.avx512 for own in traits),
        on_demand=count - max(certain, 1),
        workers_compile=all(own.compiles for own in traits),
        queued=certain - len(workers),
    )


def _most_workers(cluster: Any, certain: int) -> float:
    """Return the most workers that a cluster may grow to.

    Dask adds workers only for tasks that wait, so a plan for the workers of the moment
    would keep an adaptive cluster as small as it is.
    """
    adaptive = getattr(cluster, "_adaptive", None)  # Where `Cluster.adapt` keeps it.
    if getattr(adaptive, "state", None) in ("starting", "running"):
        return float(cluster._adaptive.maximum)
    # With no workers and none requested, something unknown to us must be adding them.
    return certain or math.inf


def _expected_worker(cluster: Any) -> tuple[int, int]:
    """Return the threads and memory limit of a cluster manager's future workers."""
    from distributed.deploy.utils import nprocesses_nthreads

    options = (getattr(cluster, "new_spec", None) or {}).get("options", {})
    if "config_name" in options:  # dask-jobqueue, which describes a whole batch job
        job = dask.config.get(f"jobqueue.{options['config_name']}", {})
        job = job | {key: value for key, value in options.items() if value is not None}
        cores = job.get("cores") or 1
        processes = job.get("processes") or nprocesses_nthreads(cores)[0]
        return max(1, cores // processes), _limit(job.get("memory")) // processes
    return options.get("nthreads") or 1, _limit(options.get("memory_limit"))


def _limit(setting: Any) -> int:
    try:
        limit = parse_memory(setting)
    except (TypeError, ValueError):  # Dask also takes None, "auto" and fractions.
        return _UNSEEN_WORKER_LIMIT
    return limit if limit > 1 else _UNSEEN_WORKER_LIMIT


def _is_local(address: str) -> bool:
    """Tell whether only this machine can reach a scheduler."""
    url = urlsplit(address)
    try:
        return (
            url.scheme == "inproc"
            or ipaddress.ip_address(url.hostname or "").is_loopback
        )
    except ValueError:
        return url.hostname == "localhost"
