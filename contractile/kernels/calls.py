"""What a kernel is given to run one step of a recipe on one slice."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from contractile.kernels.executor import Executor
from contractile.kernels.workspace import Workspace
from contractile.recipe import Axes, Box, Instruction, Recipe

T = TypeVar("T")
Derived = dict[int, dict[Hashable, Any]]
"""For each step's current value, the cached copies that later steps made of it."""


class Call:
    """One step's arguments. A task keeps one for each step, and updates it."""

    executor: Executor
    """A replayable kernel must touch values only through this, or its ``queue``."""

    def __init__(
        self,
        recipe: Recipe,
        slot: int,
        here: Box,
        workspace: Workspace,
        derived: Derived,
    ) -> None:
        step = recipe.steps[slot]
        assert isinstance(step, Instruction)
        self.step, self.slot, self.workspace = step, slot, workspace
        self.size = recipe.size
        """The whole length of each label."""
        self.here = here
        """The slice: its start and stop along each label."""
        self.arrays: Sequence[Any] = ()
        """The operands' slices, whose axes are those of ``step.terms``."""
        self.state: Any = ()
        """What to write: the result's slice, or the parts of a reducer's state."""
        self.add = False
        """Whether the state already holds earlier slices' work."""
        self.memo: Any = None
        """Anything that the kernel wants to keep from one slice to the next."""
        self._derived = derived
        self._broadcasts: list[tuple[Axes, tuple[Any, ...]]] | None = None

    @property
    def sides(self) -> list[int]:
        """The slice's length along the result's labels, and then the reduced ones."""
        labels = self.step.value.labels + self.step.reduced
        return [self.here[x][1] - self.here[x][0] for x in labels]

    def lined_up(self) -> list[np.ndarray]:
        """Return the operands as views that broadcast, with the reduced axes last."""
        if self._broadcasts is None:
            step = self.step
            rank = len(step.value.labels)
            extra = step.reducer is not None and step.reducer.extra > (1,)
            axes = [*range(rank - extra), *range(rank, rank + len(step.reduced))]
            self._broadcasts = [
                (
                    tuple(term.index(x) for x in axes if x in term),
                    (*(slice(None) if x in term else None for x in axes), ...),
                )
                for term in step.terms
            ]
        pairs = zip(self.arrays, self._broadcasts, strict=True)
        return [array.transpose(order)[index] for array, (order, index) in pairs]

    def derived(self, operand: int, make: Callable[[], T]) -> T:
        """Return ``make()``, which is called again only once the operand changes."""
        forms = self._derived.setdefault(self.step.slots[operand], {})
        if (self.slot, operand) not in forms:
            forms[self.slot, operand] = make()
        return forms[self.slot, operand]

    def forget_derived(self) -> None:
        """Drop what ``derived`` has kept for this step."""
        for operand, slot in enumerate(self.step.slots):
            self._derived.get(slot, {}).pop((self.slot, operand), None)

    def write(self, fill: Callable[[np.ndarray], None]) -> None:
        """Have ``fill`` overwrite the result, for a kernel that cannot add or cast.

        If adding or casting is needed, ``fill`` writes a temporary array, which is then
        added or copied to the state.
        """
        (out,), dtype = self.state, self.step.value.dtype
        if not self.add and out.dtype == dtype:
            fill(out)
        else:
            fill(room := self.workspace.like("result", out, dtype))
            self.executor.copy(out, room, self.add)
