"""A copy of an array in the memory of a cluster's workers, for jobs that reread it."""

from __future__ import annotations

import uuid
from dataclasses import replace

import dask.array as da
from dask.highlevelgraph import HighLevelGraph

from contractile.dask_interop.operands import Blocks, load_blocks
from contractile.dask_interop.own_graph import own_tasks, planned_chunks
from contractile.driver.job import Job
from contractile.ir import Node


class WorkerCopy:
    """Blocks of a job's only result, each of which stays on the worker that made it.

    They come from the array's own graph, so Dask makes again what a lost worker held.
    """

    def __init__(self, job: Job) -> None:
        (node,), name = job.results, f"copy-{uuid.uuid4().hex}"
        chunks, graph = planned_chunks(node, job.budget), HighLevelGraph({}, {})
        self._job = job
        self._blocks = Blocks(node.shape, node.dtype, name, chunks, graph, held=True)
        self.stand_in = load_blocks(self._blocks)
        """A load to plan with, before the copy is made."""
        self.bytes_per_worker = node.nbytes // job.resources.workers

    def start(self) -> Node:
        """Start to make the copy, and return a load of it without waiting.

        The blocks go with the load. The caller must watch the inputs for changes.
        Raises ValueError if the graph, having no scratch storage, exceeds the budget.
        """
        job, name, chunks = self._job, self._blocks.name, self._blocks.chunks
        (node,) = job.results
        tasks = own_tasks(node, name, chunks, lambda: job.resources, planned=True)
        job.check_sources(stores=False)
        array = da.Array(tasks, name, chunks, node.dtype).persist(optimize_graph=False)
        return load_blocks(replace(self._blocks, graph=array.dask))
