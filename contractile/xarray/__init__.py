"""Labelled arrays: open files, contract by dimension name, compute and store.

The data of what `open` and the contractions give is a `contractile.Array`, so that
xarray's own arithmetic, indexing and reductions on them are planned as one program.
"""

from contractile.xarray.opening import open_labelled as open
from contractile.xarray.products import cross, dot, weighted_mean
from contractile.xarray.results import compute
from contractile.xarray.storing import store

__all__ = ["compute", "cross", "dot", "open", "store", "weighted_mean"]
