"""What an analysis is, and how its inputs are written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from benchmarks.programs.job import spans

Way = Callable[[], np.ndarray]
"""Goes from the files to the answer."""


class Analysis:
    """An analysis of files in ``folder``, whose rows ``scale`` multiplies.

    Rows beyond the usual number may repeat those, which is quicker than drawing more.
    """

    name: ClassVar[str]
    peer_name: ClassVar[str]
    usual_rows: ClassVar[int]
    tolerance: ClassVar[float]
    """How far our answer may be from the reference, as a share of its largest value."""
    imports: ClassVar[tuple[str, ...]] = ()
    """The modules that our side needs, which are no part of its time or memory."""

    def __init__(self, folder: Path, scale: float = 1) -> None:
        self.folder, self.rows = folder, max(2, round(self.usual_rows * scale))
        self.drawn_rows = min(self.rows, self.usual_rows)

    def write(self, rng: np.random.Generator) -> None:
        raise NotImplementedError

    def ours(self) -> np.ndarray:
        raise NotImplementedError

    def peers(self) -> Sequence[Way]:
        """Import the peer, and return its variants, of which the fastest counts."""
        raise NotImplementedError

    def reference(self) -> np.ndarray | None:
        """Compute the answer precisely, if the peer's is too rough to judge ours by."""
        return None

    @property
    def returned_bytes(self) -> int:
        """The size of the array with a line for each row that our side computes."""
        return 0

    def write_rows(
        self, name: str, columns: int, dtype: str, draw: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Write a tall matrix, of which ``draw(n)`` gives ``n`` rows, and map it."""
        shape = (self.rows, columns)
        matrix = np.lib.format.open_memmap(self.folder / name, "w+", dtype, shape)
        for span in spans(self.drawn_rows, 20_000):
            matrix[span] = draw(span.stop - span.start)
        for span in spans(self.rows, self.drawn_rows, self.drawn_rows):
            matrix[span] = matrix[: span.stop - span.start]
        matrix.flush()
        return matrix
