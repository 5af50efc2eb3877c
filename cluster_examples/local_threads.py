"""Multiply FOLDER/A.npy by FOLDER/B.npy into FOLDER/C.zarr on local threads."""

import argparse
from pathlib import Path

import dask

import contractile as ct


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, help="default: every core")
    parser.add_argument("--memory", default="200MB", help="for all threads together")
    args = parser.parse_args()

    with dask.config.set(
        {"num_workers": args.threads, "contractile.memory": args.memory}
    ):
        product = ct.matmul(args.folder / "A.npy", args.folder / "B.npy")
        print(ct.explain(product))
        ct.store(product, args.folder / "C.zarr", overwrite=True)


if __name__ == "__main__":
    main()
