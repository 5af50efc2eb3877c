"""The values of a lazy array from its nodes alone, with no plan and no driver."""

import dask.array as da
import numpy as np

from contractile.dask_interop import as_lazy
from contractile.dask_interop.lazy import read_block
from contractile.dask_interop.operands import Blocks
from contractile.ir import Load, in_order
from contractile.ir.interpreter import evaluate
from contractile.storage import Source
from contractile.storage.regions import whole


def node_of(x):
    return as_lazy(x, "x", selections=True).node


def origins(x):
    return [node.origin for node in in_order([node_of(x)]) if isinstance(node, Load)]


def opaque(x):
    """Whether any part of it is left to Dask."""
    return any(isinstance(origin, Blocks) for origin in origins(x))


def interpreted(x):
    return evaluate(node_of(x), _read)


def _read(origin):
    if isinstance(origin, Blocks):
        array = da.Array(origin.graph, origin.name, origin.chunks, origin.dtype)
        return array.compute(scheduler="sync")
    if isinstance(origin, Source):
        return read_block(origin, whole(origin.shape))
    return np.asarray(origin)
