"""Write random inputs for the other examples."""

import argparse
from pathlib import Path

import numpy as np

ROWS_AT_A_TIME = 256  # so that the matrices may be larger than memory


def write(path: Path, shape: tuple[int, ...], seed: int, mean: float = 0) -> None:
    random = np.random.default_rng(seed)
    array = np.lib.format.open_memmap(path, "w+", np.float64, shape)
    for start in range(0, len(array), ROWS_AT_A_TIME):
        rows = array[start : start + ROWS_AT_A_TIME]
        random.standard_normal(out=rows)
        rows += mean
    array.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=int, default=4096, help="rows and columns")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    size = args.size
    occupied, virtual = max(2, size // 100), size // 10
    inputs = {
        "A": ((size, size), 0),
        "B": ((size, size), 0),
        "fitted": ((occupied, virtual, size // 20), 0),
        "occupied": ((occupied,), -10),
        "virtual": ((virtual,), 10),
        "queries": ((size, 64), 0),
        "points": ((50 * size, 64), 0),
    }
    for seed, (name, (shape, mean)) in enumerate(inputs.items()):
        write(args.folder / f"{name}.npy", shape, seed, mean)
        print(f"wrote {args.folder / name}.npy")


if __name__ == "__main__":
    main()
