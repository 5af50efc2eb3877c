"""The density-fitted MP2 energy, whose integrals are far larger than the budget.

FOLDER holds the fitted three-index integrals [i, a, Q] and the orbital energies, as
make_inputs.py writes them.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import contractile as ct


def energy(folder: Path) -> ct.Array:
    b, occupied, virtual = (
        ct.open(folder / f"{name}.npy") for name in ("fitted", "occupied", "virtual")
    )
    v = ct.einsum("iaQ,jbQ->iajb", b, b)
    gap = occupied[:, None] - virtual
    return (v * (2 * v - v.transpose(0, 3, 2, 1)) / (gap[:, :, None, None] + gap)).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--memory", default="200MB", help="of each process")
    parser.add_argument("--workers", type=int, help="default: this process's threads")
    args = parser.parse_args()

    result = energy(args.folder)
    with ct.cluster(workers=args.workers) if args.workers else nullcontext():
        print(ct.explain(result, memory=args.memory))
        print(f"MP2 correlation energy: {result.compute(memory=args.memory):.12g}")


if __name__ == "__main__":
    main()
