"""What a job is, and the threads that its block loop runs on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

import contractile as ct

Inputs = dict[str, tuple[tuple[int | float, ...], str]]


class Job:
    """``size`` multiplies the rows, which are the float among an input's lengths.

    ``program``, ``loop`` and ``products`` take the inputs in order. The last runs the
    loop's matrix products and nothing else.
    """

    group = "main"
    memory = 400 * 10**6
    lengths: ClassVar[Inputs]
    program: Callable[..., Any]
    loop: Callable[..., Any]
    products: Callable[..., None]

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def arrays(self, size: float = 1) -> Iterator[tuple[str, np.ndarray]]:
        rng = np.random.default_rng(0)
        for name, (lengths, dtype) in self.lengths.items():
            shape = [
                max(2, round(n * size)) if isinstance(n, float) else n for n in lengths
            ]
            if dtype == "int8":  # Genotypes, where -1 is a missing call.
                yield name, rng.integers(-1, 3, shape, dtype)
            else:
                yield name, rng.standard_normal(shape, dtype)

    def write(self, folder: Path, size: float = 1) -> None:
        for name, values in self.arrays(size):
            np.save(folder / f"{name}.npy", values)

    def lazy(self, folder: Path) -> Any:
        return self.program(*(ct.open(folder / f"{x}.npy") for x in self.lengths))

    def mapped(self, folder: Path) -> list[np.ndarray]:
        return [np.load(folder / f"{x}.npy", mmap_mode="r") for x in self.lengths]


def spans(length: int, step: int, start: int = 0) -> list[slice]:
    return [slice(at, min(at + step, length)) for at in range(start, length, step)]


def in_blocks(work: Callable[[slice], Any], length: int, step: int) -> list[Any]:
    """``work`` on each span of an axis, on a thread per core, with BLAS on one."""
    with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
        return list(pool.map(work, spans(length, step)))


def times_transpose(a: np.ndarray, b: np.ndarray, rows: int, columns: int) -> None:
    """The products of ``a @ b.T``, block by block into one buffer."""

    def work(span: slice) -> None:
        left = a[span]
        room = np.empty((len(left), columns), a.dtype)
        for part in spans(len(b), columns):
            np.matmul(left, b[part].T, out=room[:, : part.stop - part.start])

    in_blocks(work, len(a), rows)
