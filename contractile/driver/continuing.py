"""A plan that uses what earlier runs have left, where the best plan would not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from contractile.dask_interop.program import loads_of
from contractile.driver.job import Job
from contractile.ir import Contract, Map, Node, in_order
from contractile.partition import Pipeline, Sink
from contractile.resume.identity import Identity
from contractile.resume.migrations.version1_work import Find, Legacy, take_up
from contractile.storage import Output, Scratch


def continuing(
    job: Job,
    plan: Pipeline,
    files: Sequence[Output],
    scratch: Scratch,
    identity: Identity,
) -> Pipeline:
    """``plan`` is the one for a job that starts from nothing."""
    begun = (x.complete or x.journal.has_work() for x in files)
    if all(x.complete for x in files) or not (any(begun) or scratch.has_work()):
        return plan
    find, roots = scratch.begun(job.several_hosts), job.roots
    legacies = _legacies(job, files, find, identity)
    stored = {node for node, legacy in legacies.items() if legacy.key}
    for node in in_order(job.roots):
        if node.operands and find(identity.of_array(node), node.shape, node.dtype):
            stored.add(node)
    sinks = [_sink(plan, n) for n in range(len(files))]
    planned = partial(job.plan, sinks, beside=job.shares_scratch)
    first = plan
    try:
        plan = planned(stored=frozenset(stored), begun=frozenset(legacies), ragged=True)
    except ValueError:  # The budget cannot hold that plan, but the job must go on.
        _set_roots(job, roots)
        return planned()
    # The run before may well have had the first plan, whose checkpoints must fit.
    would_do = not legacies and stored <= _in_scratch(first)
    if would_do and _keys(first, identity) != _keys(plan, identity):
        return planned()
    identity.inherit({y: legacies[x] for x, y in plan.marked if x in legacies})
    return plan


def _set_roots(job: Job, roots: list[Node]) -> None:
    job.roots, job.loads = roots, loads_of(roots)


def _keys(plan: Pipeline, identity: Identity) -> list[str]:
    return list(map(identity.of_totals, plan.stages, plan.bindings))


def _in_scratch(plan: Pipeline) -> set[Node]:
    return {
        node
        for stage, bindings in zip(plan.stages, plan.bindings, strict=True)
        for node, keeping in zip(bindings.results, stage.keepings, strict=True)
        if keeping == "scratch"
    }


def _sink(plan: Pipeline, goal: int) -> Sink:
    if goal not in plan.places:
        return Sink("stored")
    stage, result = plan.places[goal]
    return plan.stages[stage].stage_ir.results[result].sink


def _legacies(
    job: Job, files: Sequence[Output], find: Find, identity: Identity
) -> dict[Node, Legacy]:
    """By rewritten node. The job's roots become ones that have all those nodes."""
    record = next((file.taken_up for file in files if file.taken_up), None)
    wordings = identity.older(job.results, True) if record else ()
    wording = next((x for x in wordings if x.fingerprint == record), None)
    if wording is None:
        return {}
    journals = [file.journal if file.taken_up == record else None for file in files]
    results, left = take_up(wording, journals, find)
    nodes = job.rewritten([*results, *left])
    _set_roots(job, nodes[: len(results)])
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
