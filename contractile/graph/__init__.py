"""Dask in and Dask out. The only package that knows Dask's graph format."""

from contractile.graph.inputs import as_lazy
from contractile.graph.lazy import Lazy

__all__ = ["Lazy", "as_lazy"]
