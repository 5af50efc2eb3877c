"""What the command line asks of a suite."""

from __future__ import annotations

from dataclasses import dataclass, replace

# "plain" is contractile itself without the compiled kernels of the extra `fast`.
PEERS = ("numpy", "torch", "jax", "tblis", "dask", "plain", "xarray", "cubed")
WORKERS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Options:
    only: tuple[str, ...] = ()
    scale: float = 1.0
    rounds: int = 3
    peers: tuple[str, ...] = PEERS
    fast: bool = True
    cached_plans: bool = False
    cold: bool = False
    against: str | None = None
    workers: tuple[int, ...] = WORKERS

    def wants(self, name: str) -> bool:
        return not self.only or name in self.only

    @property
    def standard(self) -> bool:
        """Whether this is the run whose figures are published."""
        return self.rounds >= 3 and replace(self, rounds=3) == Options()
