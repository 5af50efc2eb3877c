"""The benchmarks' plans, so that a change of plan shows in a diff.

After a change that is meant, run this file with ``python`` to write them again.
"""

import os
import tempfile
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest

import contractile as ct
from benchmarks import cases
from benchmarks.programs import JOBS

FOLDER = Path(__file__).parents[1] / "plans"


def unwritten(name, shape, dtype):
    """A file that takes no room."""
    np.lib.format.open_memmap(f"{name}.npy", "w+", dtype, tuple(map(round, shape)))
    return ct.open(f"{name}.npy")


def programs():
    for job in JOBS.values():
        inputs = (unwritten(name, *facts) for name, facts in job.lengths.items())
        yield job.name, ct.explain(job.program(*inputs), memory=job.memory)


def contractions(group):
    for case in group.values():
        operands = [np.empty(shape, case.dtype) for shape in case.shapes]
        operands = operands[:1] * 2 if case.same_operand else operands
        yield case.name, ct.explain(case.lazy(operands), memory="8GB")


SUITES = {
    "programs": programs,
    "programs_avx2": programs,
    "workloads": lambda: contractions(cases.workloads()),
    "tccg": lambda: contractions(cases.tccg()),
    "field": lambda: contractions(cases.field()),
}


def snapshot(suite):
    """For two cores, with AVX-512 unless named, whatever this machine has."""
    lines, direct = [], "avx2" not in suite
    with (
        dask.config.set(num_workers=2),
        mock.patch("contractile.system.processor.has_avx512", return_value=direct),
    ):
        for name, plan in SUITES[suite]():
            read, scratch = plan.bytes_read, plan.scratch_bytes
            lines.append(f"{name}: {read:,} bytes read, {scratch:,} in scratch")
            for equation, rows, _ in plan._description.sections:
                kept = (x for x in ("tile", "panel", "unroll", "kernels") if x in rows)
                lines += [f"  {equation}", *(f"    {x}: {rows[x]}" for x in kept)]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("suite", SUITES)
def test_plans_are_as_recorded(suite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert snapshot(suite) == (FOLDER / f"{suite}.txt").read_text("utf-8")


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("chunks", [256, (128, -1)])
def test_a_large_product_of_small_blocks_is_left_to_blas(chunks, direct):
    x = np.broadcast_to(1.0, (4096, 4096))
    a, b = (da.from_array(x, chunks, name=False) for _ in "ab")
    a, b = dask.persist(a.map_blocks(np.copy), b.map_blocks(np.copy))
    with (
        dask.config.set(num_workers=2),
        mock.patch("contractile.system.processor.has_avx512", return_value=direct),
    ):
        plan = ct.explain(ct.matmul(a, b), memory="8GB")
    assert [rows["kernels"] for _, rows, _ in plan._description.sections] == ["BLAS"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for suite in SUITES:
            (FOLDER / f"{suite}.txt").write_text(snapshot(suite), "utf-8")
