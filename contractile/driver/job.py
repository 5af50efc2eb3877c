"""The arrays that one call of the driver is asked for, planned together."""

from __future__ import annotations

import pickle
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from contractile.callers import callers_level
from contractile.dask_interop import as_lazy
from contractile.dask_interop.checksums import checksums_of, verify
from contractile.dask_interop.dask_memory import held_bytes
from contractile.dask_interop.handles import Handle, direct_handle
from contractile.dask_interop.inlining import GraphSource, inlined
from contractile.dask_interop.inputs import from_node
from contractile.dask_interop.lazy import least
from contractile.dask_interop.operands import Blocks
from contractile.dask_interop.program import (
    loads_among,
    loads_of,
    source_of,
)
from contractile.dask_interop.recognition import sources_beneath
from contractile.dask_interop.snapshots import copied_bytes
from contractile.driver import held_memory
from contractile.driver.cluster_runs import require_visible
from contractile.driver.selection_results import searches
from contractile.ir import (
    Contract,
    Load,
    Node,
    Parameter,
    Select,
    build,
    in_order,
    transform,
)
from contractile.ir.passes.pipeline import rewrite
from contractile.ir.signatures import exchanged, signature_of
from contractile.ir.tracing import computable
from contractile.ir.walking import program_nodes
from contractile.partition import (
    amount,
)
from contractile.resume.identity import Identity
from contractile.scheduler_config import Resources, active_client, find_resources
from contractile.scheduler_config.resources import AT_HAND, Imagined, chosen_budget
from contractile.storage import Source
from contractile.storage.at_once import for_each
from contractile.storage.formats.numpy.memory_maps import memmap_beneath
from contractile.storage.input_changes import Inputs
from contractile.storage.pinning import pinned
from contractile.storage.places import Place, memo
from contractile.storage.scratch import Form, form_of
from contractile.storage.scratch_folders import is_scratch_remote, scratch_folder

# Dask is left to compute an array once and hold it, up to this share of the budget.
_HELD_SHARE = 0.2
_INLINED_SHARE = 0.4
# Arrays below this share of the budget fit in the margin of any plan.
_MARGIN_SHARE = 1 / 16
# More are set aside in whole steps, so that a loop's rounds have the same budget.
_BUDGET_STEPS = 64


class Job:
    """The program of one call, rewritten for the planner, and the resources for it.

    ``caller`` is the function that errors name. A job for ``imagined`` resources can
    only be explained.
    """

    def __init__(
        self,
        caller: str,
        values: Sequence[Any],
        memory: int | str | None,
        resources: Resources | None = None,
        imagined: Imagined = AT_HAND,
    ) -> None:
        self.caller = caller
        self.lazies = [
            as_lazy(x, f"{caller}: array {n}", selections=True)
            for n, x in enumerate(values)
        ]
        self.results = computable([lazy.node for lazy in self.lazies], caller)
        """The results as the user wrote them, before any rewrite."""
        if memory is None:
            memory = least(lazy.memory for lazy in self.lazies)
        try:
            self.resources = resources or imagined.instead_of(find_resources(memory))
        except ValueError as error:
            raise ValueError(f"{caller}: {error}") from None
        self._budget = chosen_budget(memory)
        self.client = active_client() if self.resources.distributed else None
        self.several_hosts = self.resources.hosts > 1
        self.budget = self.resources.memory
        """The bytes of one process, before any are set aside."""
        self.nodes = program_nodes(self.results)
        """All the nodes that the user wrote."""
        self.given = loads_among(self.nodes)
        self._beside: dict[str, int] = {}
        self.set_aside("copies of operands", copied_bytes(self.given))
        self.set_aside(
            "persisted arrays", held_memory.held_bytes(self.budget, self.given)
        )
        self.default_scratch: Place | None = None
        """The folder for scratch storage that its outputs offer, if any."""
        self.stand_ins: dict[Node, Node] = {}
        """The loads that replace some of the given ones."""
        self._choose_stand_ins()
        self.goals, self.numbers = searches(self.results)
        """The nodes to compute, and for each result the number of its goal."""
        self.set_roots(self.rewritten(self.goals))
        self.pinned: dict[Node, Handle] = {}
        """For each file, how tasks read it as ``check_sources`` found it."""

    def set_roots(self, roots: list[Node]) -> None:
        """Make these rewritten nodes, one for each goal, the program to plan."""
        self.roots, self.loads = roots, loads_of(roots)
        self.signature = signature_of(roots)

    def bound(self, parameters: Sequence[np.ndarray]) -> Job:
        """Return the job with ``parameters[n]`` in the place of its parameter ``n``."""
        loads: dict[Node, Node] = {
            x: as_lazy(parameters[x.number], f"{self.caller}: an operand").node
            for x in in_order(self.results)
            if isinstance(x, Parameter)
        }
        lazies = list(map(from_node, exchanged(self.results, loads)))
        resources = replace(self.resources, memory=self.budget)
        return Job(self.caller, lazies, self._budget, resources)

    def rewritten(self, nodes: Sequence[Node]) -> list[Node]:
        def rule(node: Node, operands: tuple[Node, ...]) -> Node:
            return self.stand_ins.get(node) or node.with_operands(operands)

        return rewrite(transform(nodes, rule) if self.stand_ins else nodes)

    def set_aside(self, what: str, nbytes: int) -> None:
        """Take arrays that this process holds out of the budget, where they matter.

        They may have been made before the budget was known, so they get at most half.
        """
        self._beside[what] = self._beside.get(what, 0) + nbytes
        nbytes, step = sum(self._beside.values()), max(1, self.budget // _BUDGET_STEPS)
        if not self.resources.distributed and nbytes >= _MARGIN_SHARE * self.budget:
            nbytes = min(ceil(nbytes / step) * step, self.budget // 2)
            self.resources = replace(self.resources, memory=self.budget - nbytes)

    def _choose_stand_ins(self) -> None:
        """Read a file once if it was opened twice, and let tasks compute their own
        blocks of a Dask array that is too large to hold."""
        budget, files = self.resources.memory, dict[bytes, Node]()
        shapes = Counter(load.shape for load in self.given)
        for load in self.given:
            origin = load.origin
            if isinstance(origin, Source) and origin.portable and origin.locations():
                if shapes[load.shape] == 1:
                    continue
                if (first := files.setdefault(pickle.dumps(origin), load)) is not load:
                    self.stand_ins[load] = first
            elif not isinstance(origin, Blocks):
                continue
            elif origin.held and self.client is None:
                raise ValueError(
                    f"{self.caller}: the operand {origin.name} is persisted on a "
                    "cluster whose client is closed or is not Dask's current scheduler"
                )
            elif not origin.held and load.nbytes > _HELD_SHARE * budget:
                source = inlined(origin, int(_INLINED_SHARE * budget))
                self.stand_ins |= {load: build.load(source)} if source else {}

    @property
    def scratch_folder(self) -> Place:
        return scratch_folder(self.default_scratch, self.several_hosts)

    @property
    def scratch_form(self) -> Form:
        is_remote = is_scratch_remote(self.default_scratch, self.several_hosts)
        return form_of(is_remote, self.several_hosts)

    def selections(self, goal: int) -> list[Select]:
        """Return the results that are taken from one search."""
        pairs = zip(self.results, self.numbers, strict=True)
        return [x for x, n in pairs if n == goal and isinstance(x, Select)]

    @property
    def sources(self) -> list[Source]:
        """The sources that our tasks read themselves."""
        return [x.origin for x in self.given if isinstance(x.origin, Source)]

    @property
    def computed(self) -> list[Blocks]:
        """The Dask arrays that we cannot see into."""
        found = (load.origin for load in self.given)
        return [x for x in found if isinstance(x, Blocks) and not x.held]

    @property
    def read_by_dask(self) -> list[Source]:
        return [x for blocks in self.computed for x in sources_beneath(blocks.graph)]

    def check_sources(self, stores: bool = True) -> None:
        """Raise unless every process that will read a source is able to, and hold
        the tasks to the files as they are now.

        A job that ``stores`` nothing loses little by failing later, so it saves the
        round trip to a source whose reads make the same check.
        """
        verify(*checksums_of(self.given))
        files = [x for x in self.loads if isinstance(x.origin, Source)]
        whole = self._read_whole() if files else set()
        checked = [x.origin for x in files if stores or not x.origin.reads_check]
        for_each(lambda source: source.check(), checked)
        for load in files:
            if (source := pinned(load.origin)) is not load.origin:
                self.pinned[load] = direct_handle(source)
            if load in whole:
                load.origin.verify()
        if self.client is not None:
            places = [x for x in checked if x.portable and x.locations()]
            require_visible(self.client, places)

    def identity(self, job_id: str | None, resume: bool) -> tuple[Identity, Inputs]:
        """Return what ties the job's runs together, and what watches its inputs."""
        with memo.remembering():  # Both want a listing of each remote input.
            inputs = Inputs(self.sources, self.read_by_dask)
            given = self.results, inputs, source_of, self.describe, self.stand_ins
            return Identity(*given, job_id, resume), inputs

    def _read_whole(self) -> set[Node]:
        found = set(self.roots)
        for node in in_order(self.roots):
            if not node.is_view or node.size >= node.operands[0].size:
                found.update(node.operands)
        return found

    def files(self) -> list[str]:
        """Return the names of the files that the job reads."""
        read = [x.origin for x in self.loads if isinstance(x.origin, Source)]
        names = (str(x) for x in read + self.read_by_dask if x.locations())
        return list(dict.fromkeys(names))

    def notes(self, uncounted: Collection[Node]) -> list[str]:
        """Return what a plan's figures leave out. ``uncounted`` is as in Shipping."""
        notes = [
            f"{self.describe(load)} is outside the memory promise: {why}"
            for load in self.loads
            if (why := _why_unbounded(load, uncounted))
        ]
        notes += dict.fromkeys(x.note for x in self.sources if x.note)
        return notes + self.notes_on_budget()

    def notes_on_budget(self) -> list[str]:
        """Say what has been set aside, if the plan has less than the whole budget."""
        return [
            f"another {amount(nbytes, 'B')} holds {what}"
            for what, nbytes in self._beside.items()
            if nbytes and self.resources.memory < self.budget
        ]

    def warn(self, peak_memory: int) -> None:
        """Warn of operands that Dask computes, where those may break the budget."""
        for load in self.loads if self._budget is not None else ():
            if isinstance(blocks := load.origin, Blocks) and not blocks.held:
                nbytes = held_bytes(blocks)
                if nbytes + peak_memory > self.resources.memory and nbytes > 2**20:
                    warnings.warn(
                        f"{self.caller}: Dask computes {blocks.name}, and may hold up "
                        f"to {amount(nbytes, 'B')} for it beside the budget of "
                        f"{amount(self.resources.memory, 'B')}. Store it first, or "
                        "write it with the operations that contractile plans",
                        RuntimeWarning,
                        stacklevel=callers_level(),
                    )

    def describe(self, load: Node) -> str:
        """Name a load for the user, by the product that reads it if there is one."""
        for node in in_order(self.results):
            for n, operand in enumerate(
                node.operands if isinstance(node, Contract) else ()
            ):
                if any(
                    self.stand_ins.get(x, x) is load or x is load
                    for x in in_order([operand])
                ):
                    return f"operand {n} of {node.operation}, shape {operand.shape},"  # type: ignore[attr-defined]
        return f"an input of shape {load.shape}"


def _why_unbounded(load: Load, uncounted: Collection[Node]) -> str | None:
    origin = load.origin
    if isinstance(origin, Blocks) and not origin.held:
        return (
            f"Dask computes the blocks of {origin.name}, whose work, reading and "
            "memory the figures leave out"
        )
    if isinstance(origin, GraphSource):
        return (
            f"tasks run Dask's graph for each block of {origin}, whose work and "
            "reading the figures leave out. They allow it three blocks' memory"
        )
    if load in uncounted:
        return (
            "workers keep the blocks that they fetch, unless contractile.scratch "
            "names a folder that they share"
        )
    if isinstance(origin, np.ndarray) and memmap_beneath(origin) is not None:
        return "its memory map may differ from the file, so its pages are read"
    return None
