"""Write two random square matrices, A.npy and B.npy, for the other examples."""

import argparse
from pathlib import Path

import numpy as np

ROWS_AT_A_TIME = 256  # so that the matrices may be larger than memory


def write_matrix(path: Path, size: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    matrix = np.lib.format.open_memmap(path, "w+", np.float64, (size, size))
    for start in range(0, size, ROWS_AT_A_TIME):
        random.standard_normal(out=matrix[start : start + ROWS_AT_A_TIME])
    matrix.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=int, default=4096, help="rows and columns")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate(["A.npy", "B.npy"]):
        write_matrix(args.folder / name, args.size, seed)
        print(f"wrote {args.folder / name}")


if __name__ == "__main__":
    main()
