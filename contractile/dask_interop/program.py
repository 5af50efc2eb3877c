"""From a program's loads to what the planner is told of them."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from math import inf, prod
from typing import Any
from weakref import WeakKeyDictionary

import dask
import numpy as np

from contractile import limits
from contractile.contraction import Shape
from contractile.dask_interop.operands import Blocks
from contractile.extras import can_compile
from contractile.ir import Load, Node, Parameter
from contractile.ir.walking import program_nodes
from contractile.kernels import backend_for
from contractile.partition import Layout, Machine, Sink, in_blocks
from contractile.partition.request import DEFAULT_LINK_RATE, Sparsity
from contractile.scheduler_config import Resources
from contractile.scheduler_config.resources import chosen_link_rate
from contractile.storage import Scratch, Source
from contractile.storage.formats.sparse.compressed import SparseSource
from contractile.storage.raw import LOCAL_GAP
from contractile.storage.scratch import Form
from contractile.worker.arrays import ArraySource, BlockSource

_STORED_SHARES: WeakKeyDictionary[Source, float] = WeakKeyDictionary()


def machine_of(resources: Resources) -> Machine:
    wanted = bool(dask.config.get("contractile.compiled", True))
    generated = wanted and resources.workers_compile and can_compile()
    cache = dask.config.get("contractile.cache", None)
    backend = backend_for(
        generated=generated,
        avx512=resources.avx512,
        cache=os.path.abspath(os.path.expanduser(str(cache))) if cache else None,
        has_library=not resources.distributed and "llvmlite.binding" in sys.modules,
    )
    # Threads here have only remote storage behind their link, which has its own rates.
    assumed_rate = DEFAULT_LINK_RATE if resources.distributed else inf
    return Machine(
        resources.workers,
        resources.threads,
        resources.memory,
        resources.distributed,
        backend,
        resources.on_demand,
        all_running=not (resources.on_demand or resources.queued),
        several_hosts=resources.hosts > 1,
        link_rate=chosen_link_rate() or assumed_rate,
    )


def scratch_sink(form: Form, shape: Shape, dtype: np.dtype) -> Sink:
    cells, overhead = Scratch.layout(shape, dtype, form)
    is_file, is_remote = form == "file", form == "objects"
    return Sink("stored", cells, overhead, is_file, LOCAL_GAP, remote=is_remote)


def loads_of(roots: Sequence[Node]) -> list[Load]:
    """Return a program's loads, or raise ValueError if it is too large to plan."""
    return loads_among(program_nodes(roots))


def loads_among(nodes: Sequence[Node]) -> list[Load]:
    """Return the loads that are not empty, or raise as ``loads_of`` does."""
    loads = [x for x in nodes if isinstance(x, Load) and x.size]
    for blocks in (x.origin for x in loads if isinstance(x.origin, Blocks)):
        count, what = prod(map(len, blocks.chunks)), f"Dask chunks in {blocks.name}"
        limits.require(count, limits.BLOCKS, what, "make it with larger chunks")
    return loads


def source_of(load: Load) -> Any:
    """Return what a task reads: a source, or else ``Blocks``."""
    origin = load.origin
    return ArraySource(origin) if isinstance(origin, np.ndarray) else origin


def layout_of(load: Load) -> Layout:
    """Return where a load lies now. A parameter is taken to be in C order."""
    origin, rank = load.origin, tuple(range(load.ndim))
    if isinstance(origin, np.ndarray):
        return _in_memory(origin)
    if isinstance(load, Parameter):
        return Layout("memory", load.dtype, rank)
    if isinstance(origin, Blocks):
        return in_blocks("tasks", origin.chunks, load.dtype)
    if isinstance(origin, SparseSource):
        return _sparse(origin)
    if isinstance(origin, BlockSource):
        layout = in_blocks("blocks", origin.grid.chunks, load.dtype)
        return replace(layout, order=origin.order)
    return Layout(
        "stored",
        origin.dtype,
        origin.order,
        chunks=origin.chunks,
        overhead=origin.overhead,
        read_rate=origin.read_rate,
        request_seconds=origin.request_seconds,
        concurrent=origin.is_concurrent,
        gap=origin.gap,
        spread=float(bool(origin.locations())),
        streams=load.size * origin.streams,
        stored_share=_stored_share(origin),
    )


def _stored_share(source: Source) -> float:
    """Ask a remote source once how far it is compressed, if the link's rate is set."""
    if not (source.is_concurrent and chosen_link_rate()):
        return 1.0
    if source not in _STORED_SHARES:
        _STORED_SHARES[source] = source.stored_share()
    return _STORED_SHARES[source]


def _sparse(source: SparseSource) -> Layout:
    sparsity = Sparsity(
        entries=source.count,
        scanned=source.count,
        seconds=source.scan_seconds,
        call_seconds=source.request_seconds,
        stored_bytes=source.scan_bytes,
        entry_bytes=source.entry_bytes,
    )
    given = source.dtype, source.order, source.chunks
    return Layout("sparse", *given, overhead=source.overhead, sparsity=sparsity)


def _in_memory(array: np.ndarray) -> Layout:
    order, cropped = ArraySource(array).order, list[int]()
    dense, faster = array.itemsize, None
    for axis in reversed([n for n in order if array.shape[n] > 1]):
        stride = array.strides[axis]
        if stride > dense and faster is not None:
            cropped.append(faster)
        elif stride != dense:
            return Layout("memory", array.dtype, order, strided=True)
        dense, faster = stride * array.shape[axis], axis
    return Layout(
        "memory",
        array.dtype,
        order,
        strided=not array.flags.aligned,
        cropped=tuple(cropped),
    )
