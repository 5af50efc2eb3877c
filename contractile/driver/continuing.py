"""A plan that uses what earlier runs have left, where the best plan would not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from contractile.driver.job import Job
from contractile.driver.tiled_plans import TiledPlan, plan_tiles
from contractile.ir import Contract, Map, Node, in_order
from contractile.partition import Pipeline, Sink
from contractile.partition.scratch_cells import cells_in_scratch
from contractile.resume.identity import Identity
from contractile.resume.migrations.version1_work import Find, Legacy, take_up
from contractile.storage import Output, Scratch


def continuing(
    job: Job,
    first: TiledPlan,
    files: Sequence[Output],
    scratch: Scratch,
    identity: Identity,
) -> TiledPlan:
    """Return the plan to run, given the ``first``, for a job that starts afresh."""
    begun = any(x.complete or (not x.is_new and x.journal.has_work()) for x in files)
    if all(x.complete for x in files) or not (begun or scratch.has_work()):
        return first
    find, roots = scratch.begun(job.several_hosts), job.roots
    legacies = _legacies(job, files, find, identity)
    stored = {node for node, legacy in legacies.items() if legacy.key}
    # The steps within a contraction of many operands are only in the plan.
    planned_nodes = (x for each in first.pipeline.bindings for x in each.results)
    cells_of, cells = scratch.begun_cells(job.several_hosts), {}
    for node in in_order([*job.roots, *planned_nodes]):
        array = (
            (identity.of_array(node), node.shape, node.dtype) if node.operands else ()
        )
        if array and find(*array):
            stored.add(node)
        elif array and (found := cells_of(*array)):
            stored.add(node)
            cells[node] = found
    earlier: dict[str, Any] = {
        "stored": frozenset(stored),
        "begun": frozenset(legacies),
        "cells": cells,
    }
    sinks = [_sink(first.pipeline, n) for n in range(len(files))]
    planned = partial(plan_tiles, job, sinks, first.shares_scratch)
    try:
        plan = planned(**earlier, ragged=True)
    except ValueError:  # The budget cannot hold that plan, but the job must go on.
        job.set_roots(roots)
        return first
    # The run before may well have had the first plan, whose checkpoints must fit.
    in_first, form = cells_in_scratch(first.pipeline), job.scratch_form
    would_do = not legacies and all(
        in_first.get(x) == cells.get(x, Scratch.layout(x.shape, x.dtype, form)[0])
        for x in stored
    )
    keys, first_keys = (_keys(x.pipeline, identity) for x in (plan, first))
    # But a first plan that only adds a copy to the output would redo finished tiles.
    if would_do and keys != first_keys and not (begun and set(keys) < set(first_keys)):
        return planned()
    identity.inherit({y: legacies[x] for x, y in plan.pipeline.marked if x in legacies})
    return plan


def _keys(pipeline: Pipeline, identity: Identity) -> list[str]:
    return list(map(identity.of_totals, pipeline.stages, pipeline.bindings))


def _sink(pipeline: Pipeline, goal: int) -> Sink:
    if goal not in pipeline.places:
        return Sink("stored")
    stage, result = pipeline.places[goal]
    return pipeline.stages[stage].stage_ir.results[result].sink


def _legacies(
    job: Job, files: Sequence[Output], find: Find, identity: Identity
) -> dict[Node, Legacy]:
    """Return what version 1 has left of each rewritten node, and give the job roots
    that include all those nodes."""
    record = next((file.taken_up for file in files if file.taken_up), None)
    wordings = identity.older(job.results, True) if record else ()
    wording = next((x for x in wordings if x.fingerprint == record), None)
    if wording is None:
        return {}
    journals = [file.journal if file.taken_up == record else None for file in files]
    results, left = take_up(wording, journals, find)
    nodes = job.rewritten([*results, *left])
    job.set_roots(nodes[: len(results)])
    found: dict[Node, Legacy] = {}
    for node, legacy in zip(nodes[len(results) :], left.values(), strict=True):
        product = node
        if isinstance(node, Map) and node.call.is_cast:  # to half precision
            product = node.operands[0]
        found[node] = Legacy(legacy.key)
        if legacy.product is not None and _has_same_terms(product, legacy.product):
            found[product] = replace(legacy, key=found.get(product, Legacy()).key)
    return found


def _has_same_terms(node: Node, written: Contract) -> bool:
    stated = written.contraction
    return isinstance(node, Contract) and (stated.inputs, stated.output) == (
        node.contraction.inputs,
        node.contraction.output,
    )
