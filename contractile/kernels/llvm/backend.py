"""The back end of generated code. Most of its calls are replayed without Python."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from contractile.ir.formula import Formula
from contractile.kernels.base import Backend, InFile, RunReader
from contractile.kernels.command_buffers import (
    Commands,
    Native,
    NeedsPythonError,
    Queue,
)
from contractile.kernels.executor import Executor
from contractile.kernels.llvm import code_cache, formula_kernel, rates, reads, replay
from contractile.kernels.llvm.crosses import CrossLoop
from contractile.kernels.llvm.executors import Encoder, MixedInterpreter
from contractile.kernels.llvm.formula_kernel import FusedLoop
from contractile.kernels.llvm.formula_parts import compiles
from contractile.kernels.llvm.gathers import GatherLoop
from contractile.kernels.llvm.loading import compiler
from contractile.kernels.llvm.pairwise import PairwiseSums
from contractile.kernels.llvm.product_kernels import (
    CalledBlas,
    RegisterTiles,
    SmallProducts,
)
from contractile.kernels.llvm.row_factors import FactorByTiles
from contractile.kernels.llvm.scatters import ScatterInBlocks, ScatterLoop
from contractile.kernels.llvm.sliding import SlidingByNumPy, SlidingLoop
from contractile.kernels.llvm.sparse_kernels import SparseFoldLoop, SparseTimesDenseLoop
from contractile.kernels.numpy.backend import NumPyBackend
from contractile.kernels.workspace import Workspace
from contractile.recipe import PIECE_POINTS

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import StageIR

_LOG = logging.getLogger(__name__)
_LIBRARY_BYTES = 42 * 10**6
_COMPILING_BYTES = 48 * 10**6  # For some dozens of loops.
_LEAST_WORKING_BYTES = 60 * 10**6


@dataclass(frozen=True)
class GeneratedBackend(Backend):
    cache: str | None = None
    """The folder that the user chose for compiled code, if any."""
    has_library: bool = False
    """Whether the process that runs the job has loaded LLVM's library already."""

    name = "generated code"
    kernels = (
        RegisterTiles(),
        CalledBlas(),
        SmallProducts(),
        CrossLoop(),
        FusedLoop(),
        SlidingLoop(),
        SlidingByNumPy(),
        PairwiseSums(),
        GatherLoop(),
        FactorByTiles(),
        ScatterLoop(),
        ScatterInBlocks(),
        SparseTimesDenseLoop(),
        SparseFoldLoop(),
    )
    fuses_maps = True
    piece_points = 2 * PIECE_POINTS  # A loop has no temporaries to keep in cache.

    @property
    def load_bytes(self) -> int:
        return _COMPILING_BYTES + (0 if self.has_library else _LIBRARY_BYTES)

    @property
    def least_memory(self) -> int:
        return self.load_bytes + _LEAST_WORKING_BYTES

    @property
    def fallback(self) -> NumPyBackend:
        return NumPyBackend(self.processor)

    def for_stage(
        self, stage_ir: StageIR, threads: int, load_seconds: float
    ) -> Backend:
        if stage_ir.input_backend == self:
            load_seconds /= 5  # The compiler is loaded anyway, so less work repays it.
        seconds = self.fallback.stage_seconds(stage_ir, threads)
        streamed = sum(x.nbytes for x in stage_ir.inputs if x.layout.streams)
        seconds += streamed * rates.STREAMING_GAIN
        chosen = self if seconds > load_seconds else self.fallback
        _LOG.debug(
            "back end %s: NumPy would take %.3g s, and compiling pays from %.3g s",
            *(chosen.name, seconds, load_seconds),
        )
        return chosen

    def for_formula(self, formula: Formula) -> Backend:
        return self if compiles(formula, None) else self.fallback

    def element_seconds(self, formula: Formula) -> float:
        return formula_kernel.element_seconds(formula, None)

    def formula_bytes(self, formula: Formula, elements: int) -> int:
        return formula_kernel.workspace_bytes(formula, None, elements)

    def executor(self, workspace: Workspace) -> Executor:
        if not self._load():
            return self.fallback.executor(workspace)
        return MixedInterpreter(workspace)

    def encode(
        self, work: Callable[[Executor], None], workspace: Workspace
    ) -> Commands | None:
        if not self._load():
            return None
        try:
            work(Encoder(workspace, commands := Commands()))
        except NeedsPythonError:
            return None
        return commands

    def replayer(self) -> Native | None:
        return replay.replayer() if self._load() else None

    def run_reader(self) -> RunReader | None:
        return reads.read_runs if self._load() else None

    def read_slice(self, place: InFile, out: np.ndarray, queue: Queue) -> None:
        reads.read_slice(place, out, queue)

    def _load(self) -> bool:
        """Load the compiler, and tell whether this process has one that it may use."""
        code_cache.keep_in(self.cache)
        return compiler() is not None
