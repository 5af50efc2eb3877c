"""The planner's answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from contractile.ir import Node
from contractile.partition.lowering.stage_builder import Bindings
from contractile.partition.report import html_page, text
from contractile.partition.report.description import Description, describe, kernels
from contractile.partition.request import Machine
from contractile.partition.stage import Stage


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
    """

    flops: int
    tasks: int
    bytes_moved: int
    peak_memory: int
    bytes_read: int
    scratch_bytes: int
    _stages: tuple[Stage, ...]
    _bindings: tuple[Bindings, ...]
    _machine: Machine
    _frugal: bool = False
    _files: tuple[str, ...] = ()
    _notes: tuple[str, ...] = ()
    _marked: tuple[tuple[Node, Node], ...] = ()
    """The request's stored and begun nodes, each with the node that it has become."""

    def __repr__(self) -> str:
        return text.lines(self._description)

    def _repr_html_(self) -> str:
        return html_page.fragment(self._description)

    def _html_page(self) -> str:
        return html_page.document(self._description)

    @property
    def _seconds(self) -> float:
        return sum(stage.seconds for stage in self._stages)

    @property
    def _places(self) -> dict[int, tuple[int, int]]:
        """For each result that is not empty, its stage and its number."""
        return {
            output: (stage, n)
            for stage, bindings in enumerate(self._bindings)
            for n, output in enumerate(bindings.outputs)
            if output is not None
        }

    @property
    def _description(self) -> Description:
        return describe(
            self._figures(), self._stages, self._machine, self._files, self._notes
        )

    def _figures(self) -> dict[str, int]:
        names = "flops tasks bytes_moved peak_memory bytes_read scratch_bytes"
        return {name: getattr(self, name) for name in names.split()}

    def _as_dict(self) -> dict[str, Any]:
        return {
            **self._figures(),
            "memory": self._machine.memory,
            "workers": self._machine.workers,
            "threads": self._machine.threads,
            "stages": [
                {
                    "equation": stage.equation,
                    "schedule": stage.schedule,
                    "kernels": kernels(stage),
                    "tile": stage.tile,
                    "tasks": stage.tasks,
                    "result": stage.keepings[0],
                }
                for stage in self._stages
            ],
            "files": list(self._files),
            "notes": list(self._notes),
        }
