"""Multiply FOLDER/A.npy by FOLDER/B.npy into FOLDER/C.zarr with dask-jobqueue.

Each worker is a batch job of its own, submitted from a login node.
"""

import argparse
import os
import signal
import tempfile
from pathlib import Path

import dask
from distributed import Client, Security, SpecCluster

import contractile as ct


def make_cluster(args: argparse.Namespace, private: str) -> SpecCluster:
    # Importing dask-jobqueue makes Ctrl-C exit with status 0, as if the job had
    # succeeded. So import it late, and put the handler back.
    on_interrupt = signal.getsignal(signal.SIGINT)
    from dask_jobqueue import SLURMCluster
    from dask_jobqueue.local import LocalCluster

    signal.signal(signal.SIGINT, on_interrupt)

    # Dask always opens HTTP ports, which ask for no key. So they stay on loopback,
    # and get no pages. The workers' jobs inherit this environment.
    http = "127.0.0.1:0"
    dask.config.set({"distributed.scheduler.http.routes": []})
    os.environ["DASK_DISTRIBUTED__WORKER__HTTP__ROUTES"] = "[]"
    # Dask imports from its local directory, which by default all users share.
    scheduler = {
        "dashboard": False,
        "dashboard_address": http,
        "local_directory": private,
    }
    worker = ["--no-dashboard", "--dashboard-address", http]
    common = {
        "cores": args.cores,
        "processes": 1,
        "memory": args.job_memory,
        # A Dask port without TLS runs anyone's code, on loopback too. The workers
        # read the key from a file in the private folder.
        "security": Security.temporary(),
        "shared_temp_directory": private,
    }
    if args.local:
        return LocalCluster(
            **common,
            local_directory=private,
            scheduler_options=scheduler | {"host": "127.0.0.1"},
            worker_extra_args=[*worker, "--host", "127.0.0.1"],
        )
    return SLURMCluster(
        **common,
        queue=args.queue,
        walltime=args.walltime,
        interface=args.interface,
        local_directory='"$(mktemp -d)"',  # Each job's shell makes its own.
        scheduler_options=scheduler,
        worker_extra_args=worker,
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
    parser.add_argument(
        "--keys",
        type=Path,
        default=Path.home(),
        help="where the key goes: a folder that all nodes see and only you can write",
    )
    args = parser.parse_args()

    with (
        tempfile.TemporaryDirectory(
            prefix=".dask-", dir=args.keys.resolve()
        ) as private,
        make_cluster(args, private) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=args.jobs)
        client.wait_for_workers(1)  # The others join in as they leave the queue.
        product = ct.matmul(args.folder / "A.npy", args.folder / "B.npy")
        print(ct.explain(product))
        ct.store(product, args.folder / "C.zarr", resume=True)


if __name__ == "__main__":
    main()
