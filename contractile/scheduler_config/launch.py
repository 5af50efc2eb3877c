"""``cluster``: a scheduler in this process, and workers that end with it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import dask

from contractile.scheduler_config.resources import chosen_budget
from contractile.scheduler_config.sizes import parse_count

if TYPE_CHECKING:
    from distributed import Client


@contextmanager
def cluster(
    *,
    workers: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    slurm: bool = False,
    status_pages: bool = False,
) -> Iterator[Client]:
    """Start Dask workers, yield their ``Client``, and stop them on leaving.

    Every connection requires TLS, with a key made for this cluster, so other users
    cannot connect. On one machine everything listens on loopback.

    Parameters
    ----------
    workers
        Worker processes in all. By default, enough to use every core.
    threads
        Threads in each worker. By default, its share of the cores.
    memory
        The budget of each worker, such as ``"2GB"``. By default, what its share of
        the machine or the allocation allows.
    slurm
        Start the workers with ``srun`` on all nodes of the current Slurm allocation.
    status_pages
        Serve Dask's dashboard and status pages on loopback, at the client's
        ``dashboard_link``. Every user of the machine can read them.

    Examples
    --------
    >>> with cluster(workers=2, threads=1, memory="500MB") as client:
    ...     sorted(client.nthreads().values())
    [1, 1]
    """
    # These import distributed, which takes most of a second.
    from contractile.scheduler_config import arrangement, processes

    budget = chosen_budget(memory)
    arrange = arrangement.across_allocation if slurm else arrangement.on_this_machine
    arranged = arrange(
        parse_count("workers", workers), parse_count("threads", threads), budget
    )
    with ExitStack() as stack:
        if budget is not None:
            stack.enter_context(dask.config.set({"contractile.memory": budget}))
        yield stack.enter_context(processes.running(arranged, status_pages))
