"""A small part of a result, computed from the matching parts of its operands."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from contractile.contraction import Region
from contractile.graph.arrays import ArraySource, SparseSource, index_of
from contractile.graph.expressions import Expression, Pick
from contractile.graph.operands import Narrow, Operand, Readable, Result, Sparse
from contractile.storage import extent, slices
from contractile.storage.regions import volume, whole


def windowed(operand: Operand) -> Operand:
    """The same values, so that ``result[:5, :5]`` does not compute all of a result."""
    if not isinstance(operand, Narrow):
        return operand
    expression, parts = operand.expression, list(operand.parts)
    views = list(expression.views)
    jobs = [part.job for part in parts if isinstance(part, Result)]
    for n, region in enumerate(expression.regions(whole(operand.shape))):
        part = parts[n]
        if isinstance(part, Result) and 2 * jobs.count(part.job) * volume(
            region
        ) <= prod(part.shape):
            window = _of_result(part, region)
            if window is not None:
                picks = zip(views[n], region, strict=True)
                views[n] = tuple(x._replace(start=x.start - at) for x, (at, _) in picks)
                parts[n] = window
    expression = replace(expression, views=tuple(views))
    return Narrow(operand.shape, operand.dtype, expression, tuple(parts))


def _of_result(result: Result, region: Region) -> Result | None:
    job, contraction = result.job, result.job.contraction
    box = {label: (0, length) for label, length in contraction.sizes}
    box |= dict(zip(contraction.output, region, strict=True))
    component = contraction.component
    if component is not None and box[component] != (0, contraction.size[component]):
        return None
    if not all(contraction.size.values()) or any(
        isinstance(x, Sparse) and x.source.matrix.format == "coo" for x in job.operands
    ):
        return None
    operands = tuple(
        _of_operand(operand, tuple(box[label] for label in term))
        for operand, term in zip(job.operands, contraction.terms, strict=True)
    )
    sizes = tuple((label, stop - start) for label, (start, stop) in box.items())
    job = replace(job, contraction=replace(contraction, sizes=sizes), operands=operands)
    return Result(extent(region), result.dtype, job, result.blocks)


def _of_operand(operand: Operand, region: Region) -> Operand:
    shape, dtype = extent(region), operand.dtype
    if shape == operand.shape:
        return operand
    if isinstance(operand, Sparse):
        return Sparse(shape, dtype, SparseSource(operand.source.matrix[slices(region)]))
    if isinstance(operand, Readable) and isinstance(operand.source, ArraySource):
        return Readable(
            shape, dtype, ArraySource(operand.source.array[index_of(region)])
        )
    if not isinstance(operand, Narrow):
        view = tuple(Pick(axis, 0, 1) for axis in range(len(shape)))
        operand = Narrow(
            shape, dtype, Expression(shape, dtype, (view,), ()), (operand,)
        )
    views = tuple(
        tuple(
            x
            if x.axis is None
            else x._replace(start=x.start + x.step * region[x.axis][0])
            for x in view
        )
        for view in operand.expression.views
    )
    expression = replace(operand.expression, shape=shape, views=views)
    return Narrow(shape, dtype, expression, operand.parts)
