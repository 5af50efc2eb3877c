"""The contractions in data/, and random operands for them."""

from __future__ import annotations

import json
import math
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import opt_einsum
from dask.array.core import normalize_chunks, slices_from_chunks

import contractile as ct
from benchmarks.options import Options

Shape = tuple[int, ...]
_rng = np.random.Generator(np.random.SFC64(0))


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    equation: str
    shapes: list[Shape]
    chunks: list[Shape]
    op: str = "einsum"
    dtype: str = "float64"
    what: str = ""
    same_operand: bool = False

    def scaled(self, work: float) -> Case:
        """Stretch every axis but those of length 3 alike, to so much of the work."""
        if work == 1:
            return self
        factor = work ** (1 / sum(n > 3 for n in self.sizes.values()))

        def stretch(shapes: list[Shape]) -> list[Shape]:
            return [
                tuple(max(4, round(n * factor)) if n > 3 else n for n in shape)
                for shape in shapes
            ]

        return replace(self, shapes=stretch(self.shapes), chunks=stretch(self.chunks))

    @property
    def sizes(self) -> dict[str, int]:
        labels = self.equation.split("->")[0].replace(",", "")
        return dict(zip(labels, (n for s in self.shapes for n in s), strict=True))

    @property
    def flops(self) -> float:
        if self.op == "cross":
            return 3 * math.prod(self.shapes[0])
        _, path = opt_einsum.contract_path(self.equation, *self.shapes, shapes=True)
        return float(path.opt_cost) / (2 if self.same_operand else 1)

    @property
    def nbytes(self) -> int:
        """The least traffic: each operand read once, the result written once."""
        result = [self.sizes[label] for label in self.equation.split("->")[1]]
        shapes = [result, *self.shapes[self.same_operand :]]
        return sum(map(math.prod, shapes)) * np.dtype(self.dtype).itemsize

    def arrays(self) -> list[np.ndarray]:
        if self.same_operand:
            return [random(self.shapes[0], self.dtype)] * 2
        return [random(shape, self.dtype) for shape in self.shapes]

    def persisted(self, arrays: list[np.ndarray]) -> list[da.Array]:
        if self.same_operand:
            return [persist(arrays[0], self.chunks[0])] * 2
        return [persist(*pair) for pair in zip(arrays, self.chunks, strict=True)]

    def lazy(self, operands: list[Any]) -> ct.Array:
        if self.op == "einsum":
            return ct.einsum(self.equation, *operands)
        if self.op == "bilinear":
            input1, weight, input2 = operands
            return ct.bilinear(input1, input2, weight)
        return getattr(ct, self.op)(*operands)

    def contractile(self, operands: list[Any]) -> np.ndarray:
        return ct.compute(self.lazy(operands))


def _read(name: str) -> list[dict[str, Any]]:
    path = Path(__file__).parent / "data" / f"{name}.json"
    return json.loads(path.read_text())["cases"]


def workloads() -> dict[str, Case]:
    # A cross product has no equation, but these labels give its shapes.
    return {
        row["name"]: Case(**row | {"equation": row["equation"] or "nc,nc->nc"})
        for row in _read("workloads")
    }


def tccg() -> dict[str, Case]:
    return _by_labels("tccg")


def field() -> dict[str, Case]:
    return _by_labels("field")


def inner_loops() -> dict[str, tuple[str, list[Shape]]]:
    """Two-site DMRG steps by bond dimension, and a network of 80 small tensors."""
    step = "awb,bstc,wusx,xvty,dyc->auvd"
    site = (5, 2, 2, 5)
    steps = {
        f"dmrg_{n}": (step, [(n, 5, n), (n, 2, 2, n), site, site, (n, 5, n)])
        for n in (16, 64, 256)
    }
    return steps | {"network_80": _ladder(40)}


def _ladder(sites: int) -> tuple[str, list[Shape]]:
    """The overlap of two periodic matrix product states, every axis of length 4."""
    terms = [
        "".join(
            map(opt_einsum.get_symbol, (at + n, n, at + (n + 1) % sites)),
        )
        for at in (sites, 2 * sites)
        for n in range(sites)
    ]
    return ",".join(terms) + "->", [(4, 4, 4)] * len(terms)


def _by_labels(name: str) -> dict[str, Case]:
    cases = {}
    for row in _read(name):
        sizes, terms = row.pop("sizes"), row["equation"].split("->")[0].split(",")
        shapes = [tuple(sizes[label] for label in term) for term in terms]
        cases[row["name"]] = Case(**row, shapes=shapes, chunks=shapes)
    return cases


def select(cases: dict[str, Case], options: Options, work: float = 1) -> list[Case]:
    return [
        case.scaled(work * options.scale)
        for case in cases.values()
        if options.wants(case.name) or options.wants(case.group)
    ]


def random(shape: Shape, dtype: str) -> np.ndarray:
    if np.dtype(dtype).kind == "i":
        return _rng.integers(100, size=shape, dtype=dtype)
    if np.dtype(dtype).kind == "c":
        parts = random((*shape, 2), np.finfo(dtype).dtype.name)
        return parts.view(dtype)[..., 0]
    values = _rng.random(shape, dtype=dtype)
    values -= 0.5  # Around zero, a misplaced term is not lost in a large mean.
    return values


def persist(array: np.ndarray, chunks: Shape) -> da.Array:
    """A persisted Dask array of contiguous blocks that share nothing with ``array``."""
    grid = normalize_chunks(tuple(chunks), array.shape)
    name = f"operand-{uuid.uuid4().hex}"
    blocks = zip(np.ndindex(*map(len, grid)), slices_from_chunks(grid), strict=True)
    graph = {(name, *index): array[region].copy() for index, region in blocks}
    return da.Array(graph, name, grid, dtype=array.dtype).persist()
