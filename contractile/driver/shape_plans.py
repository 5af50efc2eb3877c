"""Plans from shapes alone, for jobs whose files do not exist yet."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from contractile.contraction import Shape
from contractile.dask_interop.inputs import from_node
from contractile.dask_interop.program import scratch_sink
from contractile.driver.executable import Executable
from contractile.driver.job import Job
from contractile.ir import build
from contractile.notation import from_subscripts
from contractile.partition import Plan, Sink, find_paths
from contractile.scheduler_config.resources import Imagined
from contractile.storage import Scratch, Source

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import DTypeLike


def plan(
    subscripts: str,
    *shapes: Sequence[int],
    dtype: DTypeLike = "float64",
    workers: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
) -> Plan:
    """Plan, from shapes alone, a job that reads files and writes a file.

    Parameters
    ----------
    subscripts, *shapes
        As for ``einsum``, with each operand's shape in its place.
    dtype
        The dtype of the operands and of the result.
    workers, threads, memory
        An imagined cluster: its worker processes, and the threads and budget of each.
        What is left out is taken from the threads or cluster at hand.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.plan("ik,kj->ij", (10**5, 10**5), (10**5, 10**5), workers=8).flops
    2000000000000000
    """
    kind = np.dtype(dtype)
    if kind.kind not in "biufc":
        raise TypeError(f"plan: dtype {kind} must hold numbers or booleans")
    lengths = [checked_shape(x, number, "plan") for number, x in enumerate(shapes)]
    contraction = from_subscripts(subscripts, lengths, kind, "plan")
    imagined, kind = Imagined.checked("plan", workers, threads), build.native(kind)
    loads = [build.load(_ImaginedFile(n, x, kind)) for n, x in enumerate(lengths)]
    try:
        result = build.contract(contraction, loads, find_paths(contraction, "auto"))
    except ValueError as error:
        raise ValueError(f"plan: {error}") from None
    job = Job("plan", [from_node(result)], memory, imagined=imagined)
    return Executable(job).explain(_ImaginedOutput())


class _ImaginedFile(Source):
    """An operand in C order, which can be planned for and not read."""

    def __init__(self, number: int, shape: Shape, dtype: np.dtype) -> None:
        self._number, self.shape, self.dtype = number, shape, dtype
        self.chunks, self.order = (1,) * len(shape), tuple(range(len(shape)))
        self.overhead = Scratch.layout(shape, dtype, "file")[1]

    def __str__(self) -> str:
        return f"operand {self._number}"

    def locations(self) -> tuple[str, ...]:
        return (str(self),)

    def read(self, *_: object) -> NoReturn:
        raise NotImplementedError(f"{self} is only a shape")


class _ImaginedOutput:
    """A destination that is laid out like scratch storage, and cannot be filled."""

    takes_arrays, offers_scratch = False, True

    def sinks(self, job: Job) -> list[Sink]:
        return [scratch_sink(job.scratch_form, x.shape, x.dtype) for x in job.goals]

    def fill(self, *_: object) -> NoReturn:
        raise NotImplementedError("the output is only a shape")


def checked_shape(shape: Any, number: int, caller: str) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, tuple | list) else [shape]
    if not all(isinstance(n, int | np.integer) and n >= 0 for n in lengths):
        raise ValueError(
            f"{caller}: shape {number} must be a tuple of lengths, such as "
            f"(1000, 500), not {shape!r}"
        )
    return tuple(map(int, lengths))
