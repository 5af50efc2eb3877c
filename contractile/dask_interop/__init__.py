"""Dask in and Dask out. The only package that knows Dask's graph format."""

from contractile.dask_interop.inputs import as_lazy
from contractile.dask_interop.lazy import Lazy

__all__ = ["Lazy", "as_lazy"]
