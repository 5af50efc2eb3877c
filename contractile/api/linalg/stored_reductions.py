"""Large reductions beneath a matrix, stored once for all the passes over it."""

from __future__ import annotations

import numpy as np

from contractile import driver
from contractile.api.array import Array, as_array
from contractile.api.linalg.passes import gram_times
from contractile.api.statistics import small_reductions
from contractile.dask_interop import as_lazy
from contractile.dask_interop.inputs import from_node
from contractile.driver.job import Job
from contractile.driver.persisting import can_persist, persisted
from contractile.ir import Load, Node
from contractile.ir.signatures import exchanged
from contractile.storage import Source
from contractile.storage.places import digest


def with_reductions_stored(
    matrix: Array, block: np.ndarray, budget: int, progress: bool | None
) -> Array:
    """Persist the reductions that each pass would write to scratch storage again.

    They take no more room than one pass's plan does, so a reduction that is fused, such
    as the distances beneath a kernel matrix, is still never formed.
    """
    node = as_lazy(matrix, "truncated_svd: x").node
    if not (small_reductions(node, node.nbytes // 2) and can_persist()):
        return matrix
    one_pass = driver.executable_for(
        [gram_times(matrix, block)], budget, "truncated_svd"
    )
    room = min(one_pass.tiled_plan().pipeline.scratch_bytes, node.nbytes // 2)
    if not (large := list(small_reductions(node, room).values())):
        return matrix
    loads = persisted("truncated_svd", list(map(from_node, large)), budget, progress)
    replaced = dict(zip(large, loads, strict=True))
    for reduction, load in replaced.items():
        if isinstance(load, Load) and isinstance(load.origin, Source):
            load.origin.values_digest = _digest(reduction)
    (stored,) = exchanged([node], replaced)
    return as_array(from_node(stored))


def _digest(reduction: Node) -> str:
    """Name a reduction by its program and its files' states. A later run stores it in
    another folder, and must still resume a job that reads it."""
    job = Job("truncated_svd", [from_node(reduction)], None)
    identity, _ = job.identity(job_id=None, resume=False)
    return f"the reduction {digest(identity.fingerprints())}"
