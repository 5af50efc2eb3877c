"""The plan that users see. What runs is a ``Pipeline``."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, fields
from math import isfinite
from typing import Any

from contractile.partition.report import html_page, text
from contractile.partition.report.description import Description, Details, describe


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How a job would run. Print it, or show it in a notebook.

    Attributes
    ----------
    flops
        Multiplications, additions and other operations on elements, counting each
        value once and a symmetric result in full.
    tasks
        The Dask tasks that do the arithmetic.
    bytes_moved
        Bytes read from storage, written to it, or sent between processes.
    peak_memory
        The most bytes that one worker holds, beyond the idle interpreter, the arrays
        that the user holds and the array that ``compute`` returns.
    bytes_read
        Bytes read from storage, as they are once decompressed.
    scratch_bytes
        Bytes of intermediates that are written to scratch storage.
    seconds
        The expected time, by the planner's model of a recent processor and of links at
        the rate of the setting ``contractile.link-rate``.
    bytes_sent
        Bytes that go from one worker to another.
    """

    flops: int
    tasks: int
    bytes_moved: int
    peak_memory: int
    bytes_read: int
    scratch_bytes: int
    seconds: float
    bytes_sent: int
    _details: Details
    """The rest of its text. It holds only words and numbers."""

    def __repr__(self) -> str:
        return text.lines(self._description)

    def _repr_html_(self) -> str:
        return html_page.fragment(self._description)

    def _html_page(self) -> str:
        """Return the plan as a whole page, for the command's ``--html``."""
        return html_page.document(self._description)

    def _as_dict(self) -> dict[str, Any]:
        """Return the plan as plain data, for the command's ``--json``."""
        details = self._details
        return {
            **self._figures(),
            "memory": details.memory,
            "workers": details.workers,
            "threads": details.threads,
            "link_rate": details.link_rate if isfinite(details.link_rate) else None,
            "stages": deepcopy(details.stages),
            "files": list(details.files),
            "notes": list(details.notes),
        }

    @property
    def _description(self) -> Description:
        return describe(self._figures(), self._details)

    def _figures(self) -> dict[str, Any]:
        names = (x.name for x in fields(self) if not x.name.startswith("_"))
        return {name: getattr(self, name) for name in names}
