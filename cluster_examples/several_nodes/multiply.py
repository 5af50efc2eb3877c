"""Multiply FOLDER/A.npy by FOLDER/B.npy into FOLDER/C.zarr on a running cluster.

Run it with DASK_CONFIG=KEYS/dask.json, which gives the client its key.
"""

import argparse
from pathlib import Path

from distributed import Client

import contractile as ct


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", type=Path, help="the folder from make_keys.py")
    parser.add_argument("folder", type=Path, help="on a disk that all nodes share")
    parser.add_argument("--workers", type=int, default=1, help="how many to wait for")
    parser.add_argument("--memory", help="per worker; default: from Dask's limit")
    args = parser.parse_args()

    with Client(scheduler_file=str(args.keys / "scheduler-file")) as client:
        client.wait_for_workers(args.workers, timeout=120)
        a, b = args.folder / "A.npy", args.folder / "B.npy"
        product = ct.matmul(a, b, memory=args.memory)
        print(ct.explain(product))
        ct.store(product, args.folder / "C.zarr", memory=args.memory, resume=True)


if __name__ == "__main__":
    main()
