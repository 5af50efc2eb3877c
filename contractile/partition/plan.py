"""The planner's answer."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any, Literal, NamedTuple

from contractile.contraction import Label, Shape, equation
from contractile.partition import page, text
from contractile.partition.facts import Machine
from contractile.partition.work import Work
from contractile.recipe import Recipe

Keeping = Literal["output", "memory", "blocks", "scratch"]


class Origin(NamedTuple):
    """An input of a stage: an earlier stage's result, or else a request's operand."""

    stage: int | None
    operand: int = 0


@dataclass(frozen=True, eq=False)
class Stage:
    """Steps that run together in each task, and how their work is cut."""

    request: int
    final: bool
    """Whether this stage makes the request's result."""
    key: str
    """Names what it computes, whatever the budget and the tiles."""
    origins: tuple[Origin, ...]
    """One for each input, and then one for the bias."""
    work: Work
    shape: Shape
    keeping: Keeping
    recipe: Recipe
    gathered: frozenset[int]
    """The inputs whose slices are put together from several blocks."""
    tile: dict[Label, int]
    panel: dict[Label, int]
    tasks: int
    seconds: float
    task_memory: int
    """Bytes that one worker's tasks hold at once."""
    bytes_moved: int

    def parts(self, label: Label) -> int:
        return -(-self.work.size[label] // self.tile.get(label, 1))

    @property
    def shares(self) -> int:
        """How many tasks share the sum for each tile of the result."""
        return prod(map(self.parts, self.work.summed))

    @property
    def schedule(self) -> Literal["map", "reduce"]:
        return "reduce" if self.shares > 1 else "map"

    @property
    def equation(self) -> str:
        return equation(tuple(each.term for each in self.work.inputs), self.work.output)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.work.result_dtype.itemsize

    @property
    def chunks(self) -> tuple[tuple[int, ...], ...]:
        """The result's tiles, as Dask writes chunks."""
        sides = (self.tile.get(label, 1) for label in self.work.output)
        return tuple(
            (side,) * (length // side) + (length % side,) * (length % side > 0) or (0,)
            for length, side in zip(self.shape, sides, strict=True)
        )

    @property
    def kernels(self) -> list[str]:
        """The kernel of each step, in words."""
        work, library = self.work, "Numba" if self.recipe.compiled else "NumPy"
        names = {
            "matmul": "BLAS, exact" if work.dtype.kind in "biu" else "BLAS",
            "tiny": f"tiny matrices ({library})",
            "loop": "NumPy loop",
            "cross": f"cross ({library})",
            "skipna": f"sums without NaN ({library})",
            "sparse": "sparse (SciPy)",
        }
        half = ", symmetric" if work.mirror else ""
        return [names[step.kernel] + half for step in self.recipe.steps] or ["none"]


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How a job would run. Print it, or show it in a notebook.

    Attributes
    ----------
    flops
        Multiplications and additions, counting a symmetric result in full.
    tasks
        The Dask tasks that do the arithmetic.
    bytes_moved
        Bytes read from storage, written to it, or sent between processes.
    peak_memory
        The most bytes that one worker holds, beyond the idle interpreter, the arrays
        that the user holds and the array that ``compute`` returns.
    """

    flops: int
    tasks: int
    bytes_moved: int
    peak_memory: int
    _stages: tuple[Stage, ...]
    _machine: Machine
    _frugal: bool = False
    _notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return text.describe(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def _html_page(self) -> str:
        return page.document(self)

    def _as_dict(self) -> dict[str, Any]:
        return {
            "flops": self.flops,
            "tasks": self.tasks,
            "bytes_moved": self.bytes_moved,
            "peak_memory": self.peak_memory,
            "memory": self._machine.memory,
            "workers": self._machine.workers,
            "threads": self._machine.threads,
            "stages": [
                {
                    "equation": stage.equation,
                    "schedule": stage.schedule,
                    "kernels": stage.kernels,
                    "tile": stage.tile,
                    "tasks": stage.tasks,
                    "result": stage.keeping,
                }
                for stage in self._stages
            ],
            "notes": list(self._notes),
        }
