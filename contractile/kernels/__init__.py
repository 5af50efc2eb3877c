"""The computation of one tile. Nothing here knows of Dask or of file formats.

``base`` defines kernels and back ends, and ``numpy`` and ``llvm`` are the two back
ends. ``slice_loop`` runs a recipe's kernels on one slice after another.
"""

from contractile.kernels.backends import backend_for
from contractile.kernels.base import Backend, Estimate, InFile, Kernel, SliceOp
from contractile.kernels.copying import copy
from contractile.kernels.slice_loop import SliceLoop, TileState
from contractile.kernels.workspace import Workspace

__all__ = [
    "Backend",
    "Estimate",
    "InFile",
    "Kernel",
    "SliceLoop",
    "SliceOp",
    "TileState",
    "Workspace",
    "backend_for",
    "copy",
]
