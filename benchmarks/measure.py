"""Time several ways to one result, in turn, and check that they agree."""

from __future__ import annotations

import ctypes
import gc
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dask.config
import numpy as np

from benchmarks.options import Options

IN_MEMORY = ("numpy", "torch", "jax", "tblis")
SAMPLES = 100_000


@dataclass
class Side:
    """One way to the result. Sides of the same name are variants; the best counts."""

    name: str
    run: Callable[[], Any]
    prepare: Callable[[], None] = lambda: None
    once: bool = False
    seconds: list[float] = field(default_factory=list)
    peak: int = 0


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_mb: float
    """Resident memory above that at the call, the result included."""


def ours(run: Callable[[], Any], options: Options, name: str = "contractile") -> Side:
    """A side of contractile's, which plans afresh in every round."""
    from contractile.partition import forget_plans

    compiled = options.fast and name != "plain"

    def configured() -> Any:
        with dask.config.set({"contractile.compiled": False}):
            return run()

    side = Side(name, run if compiled else configured)
    if not options.cached_plans:
        side.prepare = forget_plans
    return side


def race(
    sides: list[Side], check: Callable[[Any], None], rounds: int
) -> dict[str, Timing]:
    """Run the sides in turn, checking every result, and give each name's best."""
    gc.freeze()  # Or each collection below would walk all that PyTorch imported.
    for _ in range(rounds):
        for side in sides:
            if not (side.seconds and (side.once or _outclassed(side, sides))):
                _run(side, check)
    gc.unfreeze()
    slowest_first = sorted(sides, key=lambda side: -min(side.seconds))
    return {s.name: Timing(min(s.seconds), s.peak / 1e6) for s in slowest_first}


def _run(side: Side, check: Callable[[Any], None]) -> None:
    side.prepare()
    settle()
    with peak_memory() as peak:
        start = time.perf_counter()
        result = side.run()
        side.seconds.append(time.perf_counter() - start)
        side.peak = peak()
    try:
        check(result)
    except AssertionError as error:
        raise AssertionError(f"{side.name} gave a wrong result: {error}") from None


def _outclassed(side: Side, sides: list[Side]) -> bool:
    """Whether more rounds could not make this the variant that is compared with."""
    kin = IN_MEMORY if side.name in IN_MEMORY else (side.name,)
    best = min(min(other.seconds) for other in sides if other.name in kin)
    return min(side.seconds) > 1.5 * best + 0.2


def settle() -> None:
    """Wait until the last side's BLAS or OpenMP threads have stopped spinning."""
    gc.collect()
    for _ in range(30):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def status_bytes(field: str) -> int:
    """A figure of this process from Linux: VmRSS, or its highest value, VmHWM."""
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024


@contextmanager
def peak_memory() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the highest resident memory gained so far."""
    ctypes.CDLL(None).malloc_trim(0)  # Freed pages would hide new ones.
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    before = status_bytes("VmRSS")
    yield lambda: max(0, status_bytes("VmHWM") - before)


def assert_close(actual: np.ndarray, expected: np.ndarray) -> None:
    assert actual.dtype == expected.dtype, f"{actual.dtype}, not {expected.dtype}"
    assert actual.shape == expected.shape, f"{actual.shape}, not {expected.shape}"
    tolerance = {"f": 2e-4, "d": 1e-11}.get(expected.dtype.char.lower(), 0)
    error, allowed = np.abs(actual - expected).max(), tolerance * np.abs(expected).max()
    assert error <= allowed, f"off by {error}, where rounding allows {allowed}"


class Agreement:
    """Holds each result to the first, at the same random entries and the corners."""

    def __init__(self, c_order: bool = False) -> None:
        self.c_order = c_order
        self.shape: tuple[int, ...] | None = None

    def __call__(self, result: np.ndarray) -> None:
        assert isinstance(result, np.ndarray), f"a {type(result).__name__}"
        assert result.flags.c_contiguous or not self.c_order, "not in C order"
        if self.shape is None:
            rng = np.random.default_rng(0)
            flat = np.r_[0, rng.integers(result.size, size=SAMPLES), result.size - 1]
            self.shape = result.shape
            self.where = np.unravel_index(np.sort(flat), result.shape)
            self.expected = result[self.where]
        assert result.shape == self.shape, f"shape {result.shape}, not {self.shape}"
        assert_close(result[self.where], self.expected)


def chosen(sides: Iterable[Side], options: Options) -> list[Side]:
    """The peers asked for. The first is the reference, so it runs at least once."""
    first, *rest = sides
    first.once = first.once or first.name not in options.peers
    return [first, *(side for side in rest if side.name in options.peers)]


def fastest_in_memory(timings: dict[str, Timing]) -> float:
    return min(timings[name].seconds for name in IN_MEMORY if name in timings)
