"""Multiply FOLDER/A.npy by FOLDER/B.npy into FOLDER/C.zarr with dask-jobqueue.

Each worker is a batch job of its own, submitted from a login node.
"""

import argparse
import signal
from pathlib import Path

from distributed import Client, Security, SpecCluster

import contractile as ct


def make_cluster(args: argparse.Namespace) -> SpecCluster:
    # Importing dask-jobqueue makes Ctrl-C exit with status 0, as if the job had
    # succeeded. So import it late, and put the handler back.
    on_interrupt = signal.getsignal(signal.SIGINT)
    from dask_jobqueue import SLURMCluster
    from dask_jobqueue.local import LocalCluster

    signal.signal(signal.SIGINT, on_interrupt)

    # Dask's HTTP servers have no authentication, so they stay on loopback.
    scheduler = {"dashboard_address": "127.0.0.1:0"}
    worker = ["--dashboard-address", "127.0.0.1:0"]
    size = {"cores": args.cores, "processes": 1, "memory": args.job_memory}
    if args.local:
        return LocalCluster(
            **size,
            scheduler_options=scheduler | {"host": "127.0.0.1"},
            worker_extra_args=[*worker, "--host", "127.0.0.1"],
        )
    return SLURMCluster(
        **size,
        queue=args.queue,
        walltime=args.walltime,
        interface=args.interface,
        scheduler_options=scheduler,
        worker_extra_args=worker,
        # A Dask port without TLS runs anyone's code. The workers read the key from
        # a file in the shared folder that only this user can open.
        security=Security.temporary(),
        shared_temp_directory=str(args.folder.resolve()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="on a disk that all nodes share")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--cores", type=int, default=8, help="for each job")
    parser.add_argument("--job-memory", default="16GB", help="for each job")
    parser.add_argument("--queue", help="Slurm partition")
    parser.add_argument("--walltime", default="01:00:00")
    parser.add_argument("--interface", help="the network to use, such as ib0")
    parser.add_argument("--local", action="store_true", help="try it without a queue")
    args = parser.parse_args()

    with make_cluster(args) as cluster, Client(cluster) as client:
        cluster.scale(jobs=args.jobs)
        client.wait_for_workers(1)  # The others join in as they leave the queue.
        product = ct.matmul(args.folder / "A.npy", args.folder / "B.npy")
        print(ct.explain(product))
        ct.store(product, args.folder / "C.zarr", resume=True)


if __name__ == "__main__":
    main()
