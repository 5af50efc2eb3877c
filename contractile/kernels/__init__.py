"""NumPy on one tile. Nothing here knows of Dask or of files."""

from contractile.kernels.copying import copy
from contractile.kernels.slice_loop import SliceLoop, TileState
from contractile.kernels.workspace import Workspace

__all__ = ["SliceLoop", "TileState", "Workspace", "copy"]
