"""From plans to Dask tasks. The only package that knows Dask's graph format."""

from contractile.graph.inputs import as_operand, open_array
from contractile.graph.results import lazy_result

__all__ = ["as_operand", "lazy_result", "open_array"]
